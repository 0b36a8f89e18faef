//! The Linux cell: a process tree that Bubblewrap confines.

pub(crate) mod attest;
pub(crate) mod cells;
mod egress;
mod enter;
pub(crate) mod etc;
pub(crate) mod frames;
mod fuse;
pub(crate) mod given_programs;
mod hints;
mod plan;
pub(crate) mod programs;
mod scope;
mod shutdown;
mod stopped_calls;
pub(crate) mod trust;
mod watchdog;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use capsule_broker::files::FileMounts;
use capsule_broker::{Broker, Exceeded};
use capsule_os::cgroup::{Cgroup, Cgroups};
use capsule_os::descriptors;
use capsule_os::process::{ExitStatus, Process};
use capsule_os::stopped::StoppedCalls;
use capsule_policy::Limits;
use rustix::process::{Pid, PidfdFlags, Signal};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use self::egress::Egress;
use self::watchdog::Watchdog;
use crate::{CellError, Slot};

pub(crate) use egress::{authority_key_hash, named_addresses};
pub use enter::{ENTER_COMMAND, enter_worker};
pub(crate) use plan::{Mount, MountSource, NOBODY, Plan, Surroundings, Tag, Workload, own_ids, sealed};
pub(crate) use shutdown::ShutdownHandle;

/// Where a cell has the installed files of its server.
pub(crate) const TREE: &str = "/server";

/// How long a call waits for the kernel to drop outdated names. Only the cell's own requests can hold that up.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);

/// The broker of the call that a cell serves. Until it is set, the cell can cause no effect.
#[derive(Clone)]
struct BoundBroker {
    broker: Arc<OnceLock<Arc<Broker>>>,
    file_mounts: Arc<FileMounts>,
    /// Whether the cell has wanted a file or the network before it had a call.
    asked_early: Arc<AtomicBool>,
    caches: Arc<parking_lot::Mutex<Vec<Weak<fuse::KernelCache>>>>,
    /// Whether the cell has an inotify watch on a granted path.
    is_watching: Arc<AtomicBool>,
}

impl BoundBroker {
    fn get(&self) -> Option<&Arc<Broker>> {
        self.broker.get()
    }

    /// The broker, for something that the cell has asked for.
    fn needed(&self) -> Option<&Arc<Broker>> {
        if self.get().is_none() {
            self.asked_early.store(true, Ordering::Relaxed);
        }
        self.get()
    }

    fn caches(&self) -> Vec<Arc<fuse::KernelCache>> {
        self.caches.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// What every Linux cell of a host is started with.
pub(crate) struct Sandboxes {
    pub bubblewrap: attest::Pinned,
    /// The `capsule` program.
    pub program: PathBuf,
    pub cgroups: Option<Cgroups>,
    /// Each cell holds a receiver until it is reaped.
    pub living: watch::Sender<()>,
    pub running: Arc<Running>,
}

/// The root and the broker of each cell that is running.
#[derive(Default)]
pub(crate) struct Running(parking_lot::Mutex<Vec<(Weak<OwnedFd>, Weak<Binding>)>>);

type Binding = OnceLock<Arc<Broker>>;

impl Running {
    fn add(&self, watchdog: &Watchdog, binding: &BoundBroker) {
        let mut all = self.0.lock();
        all.retain(|(root, _)| root.strong_count() > 0);
        all.push((Arc::downgrade(&watchdog.root), Arc::downgrade(&binding.broker)));
    }

    pub fn list(&self) -> Vec<RunningCell> {
        let describe = |(root, binding): &(Weak<OwnedFd>, Weak<Binding>)| {
            let capsule = binding.upgrade()?.get().map(|broker| broker.config().capsule.to_string());
            Some(RunningCell { capsule, memory_bytes: watchdog::memory_bytes(&*root.upgrade()?) })
        };
        self.0.lock().iter().filter_map(describe).collect()
    }
}

/// A Linux cell that is running.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunningCell {
    /// Its capsule, or `None` for a spare.
    pub capsule: Option<String>,
    /// Its memory, as `maxMemoryMb` counts it.
    pub memory_bytes: u64,
}

/// A running cell. Dropping it kills every process in it.
pub(crate) struct Sandbox {
    /// The Landlock version that confines it, or 0 if none does.
    pub landlock: u8,
    /// Whether its programs can watch files.
    pub can_watch: bool,
    binding: BoundBroker,
    watchdog: Watchdog,
    tree: KillOnDrop,
}

/// Readies a cell that serves many requests for the next one.
#[derive(Clone)]
pub(crate) struct Refresher {
    binding: BoundBroker,
    woken: Arc<Notify>,
}

impl Refresher {
    /// After this the cell sees its files as they are now, and is watched closely again.
    pub async fn refresh(&self) {
        self.woken.notify_one();
        for cache in self.binding.caches() {
            if !cache.before_call(Duration::ZERO) {
                _ = tokio::task::spawn_blocking(move || cache.before_call(CATCH_UP_TIMEOUT)).await;
            }
        }
    }
}

/// Everything that must outlast the cell's processes.
struct Tree {
    bubblewrap: Process,
    /// The first process of the cell's PID namespace, whose death takes the rest with it.
    init: Option<OwnedFd>,
    cgroup: Option<Cgroup>,
    slot: Option<Slot>,
    /// What the cell runs from.
    kept: Option<Box<dyn Send + Sync>>,
    /// What serves its network and its stopped calls.
    services: JoinSet<io::Result<()>>,
    grace: Duration,
    _living: watch::Receiver<()>,
}

/// Kills its tree when dropped, and lets go of it once it is reaped.
struct KillOnDrop(Option<Tree>);

/// A cell that did not come up.
pub(crate) enum LaunchError {
    /// Bubblewrap or the launcher exited, and will have said why on standard error.
    Exited,
    Io(io::Error),
}

impl<E: Into<io::Error>> From<E> for LaunchError {
    fn from(error: E) -> Self {
        Self::Io(error.into())
    }
}

impl LaunchError {
    /// `said` is what the cell's standard error received.
    pub fn explain(self, said: &str) -> CellError {
        match self {
            Self::Exited => CellError::Unavailable(hints::for_failed_launch(said)),
            Self::Io(error) => crate::error::unavailable(error),
        }
    }
}

impl Sandboxes {
    /// Starts a cell with `streams` as its descriptors 0 to 3, bound to `broker` if there is one yet.
    pub async fn launch(
        &self,
        plan: &Plan,
        streams: [OwnedFd; 4],
        limits: &Limits,
        broker: Option<&Arc<Broker>>,
    ) -> Result<Sandbox, LaunchError> {
        let (mut control, its_control) = socket_pair()?;
        let info = std::fs::File::from(rustix::fs::memfd_create("info", rustix::fs::MemfdFlags::CLOEXEC)?);
        let (arguments, inherited) = plan.arguments(limits, info.as_fd())?;
        let numbered = streams.into_iter().chain([its_control]).collect();
        let mut tree = KillOnDrop(Some(Tree {
            bubblewrap: Process::spawn(&self.bubblewrap.path, arguments, numbered, inherited).await?,
            init: None,
            cgroup: None,
            slot: None,
            kept: None,
            services: JoinSet::new(),
            grace: Duration::from_millis(limits.process_grace_ms),
            _living: self.living.subscribe(),
        }));

        // From this byte until our answer the launcher waits, so its number cannot be reused.
        let (landlock, listeners) = descriptors::receive(&control).await.map_err(|_| LaunchError::Exited)?;
        let landlock = *landlock.first().ok_or(LaunchError::Exited)?;
        let init = init_of(&info)?;
        let ended =
            tree.get().init.insert(rustix::process::pidfd_open(init, PidfdFlags::empty())?).try_clone()?;
        let watchdog = Watchdog::new(init, limits)?;
        tree.get().cgroup = self
            .cgroups
            .as_ref()
            .map(|cgroups| cgroups.enclose(init, limits.max_memory_bytes(), limits.max_processes))
            .transpose()?;
        let binding = BoundBroker {
            broker: Arc::new(broker.cloned().map(OnceLock::from).unwrap_or_default()),
            file_mounts: plan.file_mounts.clone().into(),
            asked_early: Arc::default(),
            caches: Arc::default(),
            is_watching: Arc::default(),
        };
        if plan.is_entered() {
            let enter::Mounted { connections, owner } =
                enter::mount(&self.program, init, &plan.file_mounts.fuse_roots).await?;
            for (connection, root) in connections.into_iter().zip(&plan.file_mounts.fuse_roots) {
                let is_literal = plan.file_mounts.is_literal(root);
                fuse::serve(connection, root.clone(), is_literal, binding.clone(), owner)?;
            }
        }

        let egress = Egress::new(binding.clone(), init, &plan.named_addresses)
            .map_err(|error| io::Error::other(format!("cannot set up its network: {error}")))?;
        tree.get().services.spawn(egress.run(ended, limits.max_connections));
        let can_watch = !listeners.is_empty();
        for listener in listeners {
            tree.get().services.spawn(stopped_calls::serve(binding.clone(), StoppedCalls::new(listener)?));
        }
        control.write_u8(1).await?;
        self.running.add(&watchdog, &binding);
        Ok(Sandbox { landlock, can_watch, binding, watchdog, tree })
    }
}

impl Sandbox {
    /// Lets the cell cause effects, through `broker`.
    pub fn bind(&self, broker: &Arc<Broker>) {
        self.binding.broker.get_or_init(|| broker.clone());
    }

    /// Whether the cell has wanted a file or the network before it was bound, since this was last asked.
    pub fn take_asked_early(&self) -> bool {
        self.binding.asked_early.swap(false, Ordering::Relaxed)
    }

    /// Whether it has any granted folder.
    pub fn has_folders(&self) -> bool {
        !self.binding.file_mounts.fuse_roots.is_empty()
    }

    /// Counts the cell against its capsule's limits until it is reaped.
    pub fn hold(&mut self, slot: Slot) {
        self.tree.get().slot = Some(slot);
    }

    /// Keeps `program` until the cell is reaped.
    pub fn keep(&mut self, program: Box<dyn Send + Sync>) {
        self.tree.get().kept = Some(program);
    }

    /// Makes this a cell that waits between requests, and is watched less often while it does.
    pub fn refresher(&mut self) -> Refresher {
        let is_enclosed = self.tree.get().cgroup.is_some();
        Refresher { binding: self.binding.clone(), woken: self.watchdog.allow_slow_checks(is_enclosed) }
    }

    pub fn get_shutdown_handle(&self) -> ShutdownHandle {
        ShutdownHandle { binding: self.binding.clone(), root: Arc::downgrade(&self.watchdog.root) }
    }

    /// Stops or resumes the cell's first process, with all its threads.
    pub fn set_frozen(&mut self, frozen: bool) -> io::Result<()> {
        self.tree.get().signal(if frozen { Signal::STOP } else { Signal::CONT })
    }

    /// Returns when the cell has exited, or has taken more than its limits allow.
    pub async fn ended(&mut self) -> Result<ExitStatus, Exceeded> {
        let tree = self.tree.get();
        let status = tokio::select! {
            status = tree.bubblewrap.wait() => status,
            exceeded = self.watchdog.alarm() => return Err(exceeded),
        };
        match &tree.cgroup {
            Some(cgroup) if cgroup.ran_out_of_memory() => Err(self.watchdog.memory),
            _ => Ok(status),
        }
    }
}

impl Tree {
    fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(rustix::process::pidfd_send_signal(self.init.as_ref().ok_or(rustix::io::Errno::SRCH)?, signal)?)
    }
}

impl KillOnDrop {
    fn get(&mut self) -> &mut Tree {
        self.0.as_mut().expect("only `drop` takes the tree")
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let Some(mut tree) = self.0.take() else { return };
        // Bubblewrap exits once the namespace is empty, so waiting for it waits for them all.
        if tree.signal(Signal::KILL).is_err() {
            tree.bubblewrap.kill_group();
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        runtime.spawn(async move {
            if tokio::time::timeout(tree.grace, tree.bubblewrap.wait()).await.is_err() {
                tracing::info!("a killed cell outlived processGraceMs, and keeps its slot until it is gone");
                tree.bubblewrap.wait().await;
            }
            // What the guest sent just before its end is still on its way.
            tree.slot = None;
            _ = tokio::time::timeout(tree.grace, std::mem::take(&mut tree.services).join_all()).await;
            drop(tree);
        });
    }
}

/// Our end of a new connection, and the end for a child, which blocks.
pub(crate) fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

/// A standard input that is at its end.
pub(crate) fn no_input() -> io::Result<OwnedFd> {
    Ok(io::pipe()?.0.into())
}

/// The process number that Bubblewrap wrote to its `--info-fd`.
fn init_of(info: &std::fs::File) -> io::Result<Pid> {
    let mut json = [0; 1024];
    let length = info.read_at(&mut json, 0)?;
    let info: serde_json::Value = serde_json::from_slice(&json[..length])?;
    let pid = info["child-pid"].as_i64().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    pid.ok_or_else(|| io::Error::other("Bubblewrap did not report the cell's process"))
}
