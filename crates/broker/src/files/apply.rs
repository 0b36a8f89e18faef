//! The one function that changes anything in a guest's folders. Each change is authorized first.

use std::ffi::OsStr;
use std::fs;
use std::io::IoSlice;
use std::path::Path;
use std::time::Instant;

use capsule_os::paths::by_handle;
use capsule_policy::gate::Access;
use capsule_policy::protected;
use capsule_policy::protected::git::{GitFile, STAGING_PREFIX};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, Timestamps};
use rustix::io::{Errno, ReadWriteFlags};
use tempfile::NamedTempFile;

use super::resolve::{Node, Target};
use super::{Handle, Location, TimeUpdate};
use crate::audit::Area;
use crate::broker::Broker;
use crate::call_scope::Budget;
use crate::refusal::{Exceeded, Refusal};

/// A change to one real path.
pub(super) enum Change<'a> {
    /// Creates a file with this mode, and puts it in the `Option`, opened with these flags.
    CreateFile(u32, OFlags, &'a mut Option<Handle>),
    CreateFolder(u32),
    CreateSymlink(&'a Path),
    /// Makes the path a second name of this file.
    LinkTo(&'a Node),
    RenameFrom(&'a Location, RenameFlags),
    /// Puts this finished file in the place of whatever is there.
    Replace(&'a NamedTempFile, u32),
    Remove(AtFlags),
    SetMode(&'a Handle, u32),
    SetTimes(&'a Handle, TimeUpdate, TimeUpdate),
    Resize(&'a Handle, u64),
    /// Writes at an offset, or else at the end.
    Write(&'a Handle, Option<u64>, &'a [u8]),
}

impl Broker {
    /// Makes `change` to a new name, which becomes the guest's own if it is a temporary one.
    pub(super) fn apply_to_new(&self, target: &Target, change: Change<'_>) -> Result<(), Refusal> {
        let path = &target.at.path;
        // Two guests must not each add a part of a repository while neither sees the other's.
        let _alone = match protected::git::marks_repository(path) && target.git_file.is_none() {
            true => {
                let alone = self.lock_paths(&[path.with_file_name(STAGING_PREFIX)])?;
                if target.at.refreshed()?.path != *path {
                    return Err(Errno::BUSY.into());
                }
                self.refusing("write-file", &target.at, self.check_access(path, Access::MakeFolder))?;
                Some(alone)
            }
            false => None,
        };
        self.apply(&target.at, change)?;
        // In a git folder any name can be a temporary one.
        if target.git_file == Some(GitFile::Temporary)
            || path.file_name().is_some_and(protected::is_temporary_name)
        {
            self.files.own_temporaries.lock().insert(path.clone());
        }
        Ok(())
    }

    /// Puts a new file at `at` in one step, once `fill` has written it.
    pub(super) fn replace_file(
        &self,
        at: &Location,
        mode: u32,
        fill: impl FnOnce(&mut fs::File) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let (parent, _) = self.parent(at)?;
        let mut staged = tempfile::Builder::new().prefix(STAGING_PREFIX).tempfile_in(by_handle(&parent))?;
        fill(staged.as_file_mut())?;
        self.apply(at, Change::Replace(&staged, mode))?;
        staged.disable_cleanup(true);
        Ok(())
    }

    /// Counts `change` against the call's budgets, keeps what it takes to undo it, and makes it.
    pub(super) fn apply(&self, at: &Location, change: Change<'_>) -> Result<(), Refusal> {
        self.live()?;
        let step = self.refusing("write-file", at, self.before_checkout_step(at, &change))?;
        let parent = match change {
            Change::CreateFile(..)
            | Change::CreateFolder(_)
            | Change::CreateSymlink(_)
            | Change::LinkTo(_) => Some(self.parent_of_new(at)?),
            Change::RenameFrom(..) | Change::Replace(..) | Change::Remove(_) => Some(self.parent(at)?),
            Change::SetMode(..) | Change::SetTimes(..) => None,
            Change::Resize(file, size) => {
                self.charge_bytes(&at.path, size.saturating_sub(file.attributes()?.size)).map(|()| None)?
            }
            Change::Write(file, offset, bytes) => {
                let hole = offset.unwrap_or(0).saturating_sub(file.attributes()?.size);
                self.charge_bytes(&at.path, hole.saturating_add(bytes.len() as u64)).map(|()| None)?
            }
        };
        if !capsule_journal::has_log_name(&at.path) {
            *self.files.last_change.lock() = Some(Instant::now());
        }
        let written_file = match change {
            Change::Write(file, ..) | Change::Resize(file, _) | Change::SetTimes(file, ..) => {
                Some((file, file.attributes()?))
            }
            _ => None,
        };
        let intents = self.list_intents(at, &change)?;
        self.record_change(&at.path, intents, || Ok(self.make(&at.path, parent, change)?))?;
        written_file.inspect(|(file, before)| self.note_written_file(file, before));
        step.into_iter().for_each(|step| self.after_checkout_step(at, step));
        Ok(())
    }

    /// `entry` is the folder and the name of `path`, for a change to a name.
    fn make(&self, path: &Path, entry: Option<(Handle, &OsStr)>, change: Change<'_>) -> Result<(), Errno> {
        let (entry, bits) = (entry.ok_or(Errno::INVAL), Mode::from_raw_mode);
        match change {
            Change::CreateFile(mode, flags, file) => {
                let ((parent, name), new) = (entry?, OFlags::CREATE | OFlags::EXCL);
                *file =
                    Some(rustix::fs::openat(parent, name, flags | new | OFlags::CLOEXEC, bits(mode))?.into());
            }
            Change::CreateFolder(mode) => {
                entry.and_then(|(parent, name)| rustix::fs::mkdirat(parent, name, bits(mode)))?
            }
            Change::CreateSymlink(target) => {
                entry.and_then(|(parent, name)| rustix::fs::symlinkat(target, parent, name))?
            }
            Change::LinkTo(file) => {
                let (parent, name) = entry?;
                rustix::fs::linkat(CWD, by_handle(&file.handle), parent, name, AtFlags::SYMLINK_FOLLOW)?;
            }
            Change::RenameFrom(from, flags) => {
                let ((from_parent, from_name), (parent, name)) = (self.parent(from)?, entry?);
                rustix::fs::renameat_with(from_parent, from_name, parent, name, flags)?;
                self.files.own_temporaries.lock().remove(&from.path);
                self.files.anchors.lock().clear();
            }
            Change::Replace(staged, mode) => {
                let (parent, name) = entry?;
                rustix::fs::fchmod(staged, bits(mode & 0o777))?;
                rustix::fs::renameat(CWD, staged.path(), parent, name)?;
            }
            Change::Remove(flags) => {
                entry.and_then(|(parent, name)| rustix::fs::unlinkat(parent, name, flags))?;
                self.files.own_temporaries.lock().remove(path);
                // A folder may have been the root of a grant, which the guest can now create again.
                self.files.anchors.lock().retain(|_| flags.is_empty());
            }
            Change::SetMode(handle, mode) => rustix::fs::chmod(by_handle(handle), bits(mode))?,
            Change::SetTimes(handle, accessed, modified) => {
                let times = Timestamps { last_access: accessed.into(), last_modification: modified.into() };
                rustix::fs::utimensat(CWD, by_handle(handle), &times, AtFlags::empty())?;
            }
            Change::Resize(file, size) => rustix::fs::ftruncate(file, size)?,
            Change::Write(file, offset, bytes) => {
                let flags = if offset.is_some() { ReadWriteFlags::empty() } else { ReadWriteFlags::APPEND };
                let mut written = 0;
                while written < bytes.len() {
                    // An append ignores this, but `u64::MAX` would mean the descriptor's own position.
                    let start = offset.unwrap_or(0).saturating_add(written as u64).min(u64::MAX - 1);
                    written += rustix::io::pwritev2(file, &[IoSlice::new(&bytes[written..])], start, flags)?;
                }
            }
        }
        Ok(())
    }

    /// As `parent`, for something about to be created. A guest is told that the folders above a write
    /// grant exist, so if they do not, they are made now.
    fn parent_of_new<'a>(&self, at: &'a Location) -> Result<(Handle, &'a OsStr), Refusal> {
        let limit = self.config.limits.max_created_files;
        let exceeded = Exceeded { what: "the number of files created", setting: "maxCreatedFiles", limit };
        self.charge(Budget::CreatedFiles, 1, &at.path, exceeded)?;
        match (self.parent(at), at.path.parent()) {
            (Err(Errno::NOENT), Some(above)) if self.ancestor_of_grant(above).is_some() => {
                self.refusing("fs-mkdir", &above.into(), self.check_access(above, Access::MakeFolder))?;
                match self.create_folder(above, 0o755) {
                    Err(refusal) if refusal.errno() != Errno::EXIST => Err(refusal),
                    _ => Ok(self.parent(at)?),
                }
            }
            (parent, _) => Ok(parent?),
        }
    }

    pub(super) fn charge_bytes(&self, path: &Path, bytes: u64) -> Result<(), Refusal> {
        let limit = self.config.limits.max_write_bytes;
        let exceeded = Exceeded { what: "the bytes written to files", setting: "maxWriteBytes", limit };
        self.charge(Budget::WrittenBytes, bytes, path, exceeded)
    }

    fn charge(&self, budget: Budget, amount: u64, path: &Path, exceeded: Exceeded) -> Result<(), Refusal> {
        match self.calls.charge(budget, amount, exceeded.limit) {
            true => Ok(()),
            false => Err(self.exceed(Area::Fs, "write-file", &path.to_string_lossy(), exceeded)),
        }
    }
}
