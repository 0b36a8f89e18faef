//! Detecting the other hosts that use a state directory. Each holds a shared `flock` on the directory itself.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;

use super::State;
use super::folders::Folders;
use crate::error::{Error, cannot};

/// A host's shared lock. It is `None` if the state directory did not exist when the host was opened.
pub(crate) struct UsageLock(Option<File>);

/// Proof that no other host had the state open when this was acquired.
pub struct ExclusiveAccess<'a>(&'a UsageLock);

impl UsageLock {
    /// Never blocks or fails: `CAPSULE_HOME` may be a directory that another program locks.
    pub fn acquire(directories: &Folders) -> Self {
        let [_, _, state, _] = directories.roots();
        let directory = state.is_dir().then(|| File::open(state).ok()).flatten();
        Self(directory.inspect(|directory| _ = directory.try_lock_shared()))
    }
}

impl Drop for ExclusiveAccess<'_> {
    fn drop(&mut self) {
        self.0.0.iter().for_each(|directory| _ = directory.try_lock_shared());
    }
}

impl State {
    /// Fails if another host has this state open.
    pub fn lock_exclusively(&self) -> Result<ExclusiveAccess<'_>, Error> {
        let (access, host_names) = (ExclusiveAccess(&self.usage_lock), list_serving_hosts(&self.folders));
        let is_contended = |directory: &File| matches!(directory.try_lock(), Err(TryLockError::WouldBlock));
        let users = if !host_names.is_empty() {
            format!("`capsule serve` ({})", host_names.join(", "))
        } else if self.usage_lock.0.as_ref().is_some_and(is_contended) {
            "another Capsule process, such as DSH's host".to_owned()
        } else {
            return Ok(access);
        };
        let [_, _, state, _] = self.folders.roots();
        Err(cannot("lock", state)(io::Error::new(
            ErrorKind::ResourceBusy,
            format!("it is in use by {users}"),
        )))
    }
}

/// Lists the hosts that hold a control socket, which includes those of versions that take no usage lock.
fn list_serving_hosts(directories: &Folders) -> Vec<String> {
    let is_locked = |path: &Path| {
        File::open(path).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    };
    let paths = directories.hosts().read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths
        .filter(|path| path.extension() == Some("lock".as_ref()) && path.is_file() && is_locked(path))
        .filter_map(|path| match path.file_stem()?.to_str()? {
            "uplinks" => Some("with --uplinks".to_owned()),
            process_id => Some(format!("process {}", process_id.parse::<u32>().ok()?)),
        })
        .collect()
}
