//! The individual changes of an undo. Each is recorded first, and is made through a handle.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use capsule_os::paths::by_handle;
use rustix::fs::{AtFlags, CWD, Mode, RenameFlags};

use crate::error::{Conflict, RecordError, add_path};
use crate::format::{STAGING_PREFIX, WriteKind};
use crate::in_use::is_in_use;
use crate::inode::{FileId, Handle, Stat, open_parent, open_path};
use crate::intent::{Intent, Operation};
use crate::recorder::Recorder;

pub(super) struct Writer<'a> {
    pub recorder: &'a mut Recorder,
    pub verified_files: &'a HashMap<FileId, Stat>,
    /// Files that the journal has no capacity for. They are deleted last, so that a rollback can still restore them.
    pub deferred_deletions: Vec<PathBuf>,
    /// A rollback proceeds even if a process has opened one of its files.
    pub is_rollback: bool,
}

pub(super) fn generate_staging_path(directory: &Path) -> io::Result<PathBuf> {
    Ok(directory.join(format!("{STAGING_PREFIX}{:016x}", getrandom::u64().map_err(io::Error::other)?)))
}

fn into_io_error(path: &Path, error: RecordError) -> io::Error {
    match error {
        RecordError::Change(error) | RecordError::Journal(error) => add_path(path)(error),
        error @ RecordError::NoSpace { .. } => {
            add_path(path)(io::Error::new(io::ErrorKind::StorageFull, error))
        }
    }
}

impl Writer<'_> {
    /// Opens `path`, and fails if another program has changed the file since it was verified, or is now writing it.
    pub fn open_verified(&self, path: &Path) -> io::Result<(Handle, Stat)> {
        let handle = open_path(path).map_err(add_path(path))?;
        let stat = self.ensure_unchanged(path, &handle)?;
        self.ensure_unused(path, &handle, &stat).map(|()| (handle, stat))
    }

    fn ensure_unused(&self, path: &Path, handle: &Handle, stat: &Stat) -> io::Result<()> {
        match !self.is_rollback && stat.is_regular_file() && is_in_use(handle) {
            true => Err(io::Error::other(format!(
                "another process has opened {path:?} for writing, or locked it"
            ))),
            false => Ok(()),
        }
    }

    pub fn ensure_unchanged(&self, path: &Path, handle: &Handle) -> io::Result<Stat> {
        let stat = Stat::from_handle(handle)?;
        let expected = self.recorder.get_last_stat(stat.id).or(self.verified_files.get(&stat.id));
        match stat.is_directory()
            || expected.is_some_and(|expected| expected.ctime == stat.ctime && expected.size == stat.size)
        {
            true => Ok(stat),
            false => Err(io::Error::other(format!("{path:?} {}", Conflict::Modified))),
        }
    }

    /// Records `intents`, and calls `change` with the parent directory and the file name of `path`.
    fn change_entry<T>(
        &mut self,
        path: &Path,
        intents: Vec<Intent>,
        change: impl FnOnce(&Handle, &OsStr) -> io::Result<T>,
    ) -> Result<T, RecordError> {
        let (parent, name) = open_parent(path).map_err(RecordError::Change)?;
        self.recorder.record(intents, WriteKind::Other, None, || change(&parent, name))
    }

    /// Creates `path` with `create`, which must leave nothing behind if it fails.
    pub fn create(
        &mut self,
        path: &Path,
        backup_name: Option<String>,
        create: impl FnOnce(&Handle, &OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        let intent = Intent { backup_name, ..Intent::new(Operation::Create, path, None) };
        self.change_entry(path, vec![intent], create).map_err(|error| into_io_error(path, error))
    }

    /// Changes the inode `handle` in place. This proceeds even if the journal has no capacity for what it overwrites.
    pub fn modify(
        &mut self,
        path: &Path,
        handle: &Handle,
        operation: Operation,
        change: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        self.ensure_unchanged(path, handle)?;
        let intent =
            Intent { is_backup_optional: true, ..Intent::new(operation, path, Some(handle.clone())) };
        self.recorder
            .record(vec![intent], WriteKind::Other, None, change)
            .map_err(|error| into_io_error(path, error))
    }

    pub fn set_mode(&mut self, path: &Path, handle: &Handle, mode: u32) -> io::Result<()> {
        if Stat::from_handle(handle)?.permissions() == mode {
            return Ok(());
        }
        let chmod = || Ok(rustix::fs::chmod(by_handle(handle), Mode::from_raw_mode(mode))?);
        self.modify(path, handle, Operation::SetAttributes, chmod)
    }

    pub fn link(&mut self, source: &Path, path: &Path) -> io::Result<()> {
        let (handle, _) = self.open_verified(source)?;
        let intent = Intent::new(Operation::Link, path, Some(handle.clone()));
        self.change_entry(path, vec![intent], |parent, name| {
            Ok(rustix::fs::linkat(CWD, by_handle(&handle), parent, name, AtFlags::SYMLINK_FOLLOW)?)
        })
        .map_err(|error| into_io_error(path, error))
    }

    /// Fails if `to` exists.
    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let intent = Intent::new(Operation::RenameFrom(from.into()), to, Some(self.open_verified(from)?.0));
        let (old_parent, old_name) = open_parent(from).map_err(add_path(from))?;
        self.change_entry(to, vec![intent], |parent, name| {
            match rustix::fs::renameat_with(&old_parent, old_name, parent, name, RenameFlags::NOREPLACE) {
                // NFS and some FUSE file systems support no flags.
                Err(rustix::io::Errno::INVAL) if Stat::from_path(to).is_err() => {
                    Ok(rustix::fs::renameat(&old_parent, old_name, parent, name)?)
                }
                result => Ok(result?),
            }
        })
        .map_err(|error| into_io_error(to, error))
    }

    /// Atomically replaces `path` with `staged_path`. The arguments are otherwise those of [`Self::remove`].
    pub fn replace(
        &mut self,
        staged_path: &Path,
        path: &Path,
        backup_name: Option<String>,
    ) -> io::Result<()> {
        let ((old, old_stat), (new, new_stat)) =
            (self.open_verified(path)?, self.open_verified(staged_path)?);
        let removal = Intent {
            backup_name: backup_name.clone(),
            ..Intent::new(Operation::Remove, path, Some(old.clone()))
        };
        let intents = vec![removal, Intent::new(Operation::RenameFrom(staged_path.into()), path, Some(new))];
        let (staging_directory, staged_name) = open_parent(staged_path)?;
        let rename = |parent: &Handle, name: &OsStr| {
            Ok(rustix::fs::renameat(&staging_directory, staged_name, parent, name)?)
        };
        // Renaming one hard link of an inode over another does nothing.
        match (old_stat.id != new_stat.id).then(|| self.change_entry(path, intents, rename)) {
            // A process may have opened the old file just before the rename.
            Some(Ok(())) => self.ensure_unused(path, &old, &old_stat),
            Some(Err(error @ RecordError::Change(_))) => Err(into_io_error(path, error)),
            None | Some(Err(_)) => {
                self.remove(path, staged_path.parent().unwrap_or(staged_path), backup_name)?;
                self.rename(staged_path, path)
            }
        }
    }

    /// Removes `path`, or moves it to `staging_directory` if the journal cannot keep it. `backup_name` is the backup that
    /// an earlier undo restored it from, and that it becomes again.
    pub fn remove(
        &mut self,
        path: &Path,
        staging_directory: &Path,
        backup_name: Option<String>,
    ) -> io::Result<()> {
        match self.unlink(path, backup_name, false) {
            Err(RecordError::NoSpace { .. } | RecordError::Journal(_)) => {
                let staged_path = generate_staging_path(staging_directory)?;
                self.rename(path, &staged_path)?;
                self.deferred_deletions.push(staged_path);
                Ok(())
            }
            result => result.map_err(|error| into_io_error(path, error)),
        }
    }

    pub fn delete_deferred(&mut self) -> io::Result<()> {
        for path in std::mem::take(&mut self.deferred_deletions) {
            self.unlink(&path, None, true).map_err(|error| into_io_error(&path, error))?;
        }
        Ok(())
    }

    fn unlink(
        &mut self,
        path: &Path,
        backup_name: Option<String>,
        is_backup_optional: bool,
    ) -> Result<(), RecordError> {
        let (handle, stat) = self.open_verified(path).map_err(RecordError::Change)?;
        let flags = if stat.is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        // The content survives under another name.
        let is_backup_optional = is_backup_optional || stat.link_count > 1;
        let intent = Intent {
            backup_name,
            is_backup_optional,
            ..Intent::new(Operation::Remove, path, Some(handle.clone()))
        };
        self.change_entry(path, vec![intent], |parent, name| Ok(rustix::fs::unlinkat(parent, name, flags)?))?;
        self.ensure_unused(path, &handle, &stat).map_err(RecordError::Change)
    }
}
