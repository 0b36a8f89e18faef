//! Keeps a long-running cell from losing data: flushes its shared mappings, and asks it to terminate.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Weak;
use std::time::Duration;

use capsule_os::paths::by_handle;
use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;

use super::BoundBroker;

/// Only the cell's own requests can delay a writeback.
const WRITEBACK_TIMEOUT: Duration = Duration::from_secs(10);

/// A handle on a cell that does not keep it running.
#[derive(Clone)]
pub(crate) struct ShutdownHandle {
    pub(super) binding: BoundBroker,
    /// The cell's `/`, whose `/proc` lists exactly its processes.
    pub(super) root: Weak<OwnedFd>,
}

impl ShutdownHandle {
    /// Writes the dirty pages of the cell's shared mappings to their files. Otherwise they are lost if it is killed.
    pub async fn flush_mappings(&self) {
        let caches: Vec<_> =
            self.binding.caches().into_iter().filter(|cache| cache.has_mappable_files()).collect();
        let Some(root) = self.root.upgrade().filter(|_| !caches.is_empty()) else { return };
        // A writeback also evicts the file's pages, so files that are only open are left alone.
        let mapped_inodes = list_shared_mappings(&root).ok();
        if mapped_inodes.as_ref().is_none_or(|inodes| !inodes.is_empty()) {
            let flush = move || caches.iter().for_each(|cache| cache.write_back(mapped_inodes.as_ref()));
            _ = tokio::time::timeout(WRITEBACK_TIMEOUT, tokio::task::spawn_blocking(flush)).await;
        }
    }

    /// Sends SIGTERM to the cell's program, which is the launcher's only child and so has pid 2.
    pub fn terminate(&self) -> io::Result<()> {
        let root = self.root.upgrade().ok_or(io::ErrorKind::NotFound)?;
        let process = rustix::fs::openat(root, "proc/2", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(rustix::process::pidfd_send_signal(process, Signal::TERM)?)
    }
}

/// The inode numbers of the files that any process of the cell has mapped with `MAP_SHARED`.
fn list_shared_mappings(root: &OwnedFd) -> io::Result<HashSet<u64>> {
    let mut inodes = HashSet::new();
    for process in super::watchdog::list_numeric_entries(&Path::new(&by_handle(root)).join("proc"))? {
        for line in String::from_utf8_lossy(&std::fs::read(process.join("maps"))?).lines() {
            let mut fields = line.split_ascii_whitespace();
            if fields.nth(1).is_some_and(|permissions| permissions.ends_with('s')) {
                inodes.extend(fields.nth(2).and_then(|inode| inode.parse::<u64>().ok()));
            }
        }
    }
    Ok(inodes)
}
