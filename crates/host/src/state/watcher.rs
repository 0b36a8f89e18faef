//! The one task that notices changes to the policy, secrets and tokens. All else waits for it.

use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use capsule_os::watch::FileWatcher;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::state::folders::Folders;

/// An editor saves a file in several steps, which are given this long to end.
const SETTLE: Duration = Duration::from_millis(20);
/// How often changes are assumed when the user has no inotify instance left.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct Watcher {
    files: Vec<PathBuf>,
    changes: watch::Sender<()>,
    /// Started for the first subscriber, so a short command never pays for it.
    task: OnceLock<AbortOnDropHandle<()>>,
}

impl Watcher {
    pub fn new(folders: &Folders) -> Self {
        // Every command that changes a secret closes the lock file afterwards.
        let files = vec![folders.policy(), folders.tokens(), folders.lock("policy")];
        Self { files, changes: watch::Sender::default(), task: OnceLock::new() }
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.task.get_or_init(|| {
            let files = FileWatcher::new(self.files.clone());
            AbortOnDropHandle::new(tokio::spawn(forward(files, self.changes.clone())))
        });
        self.changes.subscribe()
    }

    /// Announces a change that this process has made without touching those files.
    pub fn notify(&self) {
        self.changes.send_replace(());
    }
}

async fn forward(files: io::Result<FileWatcher>, changes: watch::Sender<()>) {
    let watch = async {
        let mut files = files?;
        loop {
            files.changed().await?;
            tokio::time::sleep(SETTLE).await;
            files.follow_paths()?;
            changes.send_replace(());
        }
    };
    let Err(error): io::Result<std::convert::Infallible> = watch.await;
    tracing::info!("cannot watch the policy with inotify, so it is polled: {error}");
    loop {
        changes.send_replace(());
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
