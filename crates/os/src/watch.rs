//! Waiting for files to change, with inotify.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::paths::trace;

/// Tells when one of some files has been written, replaced or deleted. They need not exist yet.
pub struct FileWatcher {
    inotify: AsyncFd<OwnedFd>,
    files: Vec<PathBuf>,
    /// The names of the files, and of the folders and symlinks that lead to them.
    names: HashSet<OsString>,
}

impl FileWatcher {
    /// Starts to watch `files`, which are absolute paths.
    pub fn new(files: Vec<PathBuf>) -> io::Result<Self> {
        let inotify = crate::kernel::watch(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?;
        let mut watcher = Self { inotify, files, names: HashSet::new() };
        watcher.follow_paths().map(|()| watcher)
    }

    /// Watches the nearest existing folder above each file, and above each symlink on the way to it.
    pub fn follow_paths(&mut self) -> io::Result<()> {
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let events = events | WatchFlags::ATTRIB | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
        for path in self.files.iter().flat_map(|file| trace(file)) {
            self.names.extend(path.iter().map(Into::into));
            if let Some(folder) = path.ancestors().skip(1).find(|folder| folder.is_dir()) {
                inotify::add_watch(&self.inotify, folder, events)?;
            }
        }
        Ok(())
    }

    /// Returns after a change. Call [`Self::follow_paths`] before reading the files again.
    pub async fn changed(&self) -> io::Result<()> {
        let read = |inotify: &OwnedFd| {
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(inotify, &mut buffer);
            loop {
                let event = events.next()?;
                let is_watched =
                    |name: &std::ffi::CStr| self.names.contains(OsStr::from_bytes(name.to_bytes()));
                if event.file_name().is_none_or(is_watched) {
                    return Ok(());
                }
            }
        };
        self.inotify.async_io(Interest::READABLE, read).await
    }
}
