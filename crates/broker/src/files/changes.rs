//! Creating folders, deleting, and changing attributes.

use std::path::Path;

use capsule_policy::gate::Access;
use capsule_policy::protected::git::GitFile;
use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::apply::Change;
use super::resolve::{Node, Target, folder_ending};
use super::{FileType, Follow, Location, TimeUpdate, never};
use crate::{Broker, Refusal};

/// Fails if `mode` has a bit that a guest may not give to what is at `path`, whose mode is `old`.
pub(super) fn check_mode(path: &Path, is_folder: bool, old: u32, mode: u32) -> Result<(), Refusal> {
    const SET_ID: u32 = 0o6000;
    // A sticky folder is taken for a shared one, and is not searched for what it protects.
    const STICKY: u32 = 0o1000;
    match if is_folder { mode & !old & STICKY } else { mode & SET_ID } {
        0 => Ok(()),
        _ => Err(never(Access::Write, path, "no file is made setuid or setgid, and no folder sticky")),
    }
}

impl Broker {
    /// Creates a folder.
    pub fn create_folder(&self, at: impl Into<Location>, mode: u32) -> Result<(), Refusal> {
        let at = &at.into();
        // `mkdir -p` tries the folders above a grant too, and must hear that they exist.
        if self.ancestor_of_grant(&at.path).is_some()
            && self.check_access(&at.path, Access::MakeFolder).is_err()
        {
            return Err(Errno::EXIST.into());
        }
        self.refusing("fs-mkdir", at, check_mode(&at.path, true, 0, mode))?;
        let target = self.authorize_path("fs-mkdir", at, Follow::No, Access::MakeFolder)?;
        if target.node.is_ok() {
            return Err(Errno::EXIST.into());
        }
        self.apply_to_new(&target, Change::CreateFolder(mode))
    }

    /// Deletes a file or a symlink.
    pub fn remove_file(&self, at: impl Into<Location>) -> Result<(), Refusal> {
        self.remove("fs-unlink", &at.into(), AtFlags::empty())
    }

    /// Deletes an empty folder.
    pub fn remove_folder(&self, at: impl Into<Location>) -> Result<(), Refusal> {
        let at = &at.into();
        if folder_ending(&at.path) == Some(".") || matches!(at.via, crate::location::Via::Itself(_)) {
            return Err(Errno::INVAL.into());
        }
        self.remove("fs-rmdir", at, AtFlags::REMOVEDIR)
    }

    fn remove(&self, operation: &str, at: &Location, flags: AtFlags) -> Result<(), Refusal> {
        let Target { at, git_file, .. } = self.authorize_path(operation, at, Follow::No, Access::Delete)?;
        let list_lock = (git_file == Some(GitFile::Reftable)).then(|| self.lock_unlisted_reftable(&at.path));
        let _list_lock = self.refusing(operation, &at, list_lock.transpose())?;
        self.apply(&at, Change::Remove(flags))
    }

    /// Sets a path's times.
    pub fn set_times(
        &self,
        at: impl Into<Location>,
        follow: Follow,
        accessed: TimeUpdate,
        modified: TimeUpdate,
    ) -> Result<(), Refusal> {
        let Target { at, node, git_file } =
            self.authorize_path("fs-utimes", &at.into(), follow, Access::Touch)?;
        let node = node?;
        let checked = match (git_file, modified) {
            // Git prunes a loose object by its age.
            (Some(GitFile::Object), TimeUpdate::At(..)) => {
                Err(never(Access::Touch, &at.path, "a git object is never made older"))
            }
            // Git does this instead of storing an object again, and a local clone shares its objects.
            (Some(GitFile::Object), _) => Ok(()),
            _ => self.check_attributes_change(&at.path, &node),
        };
        self.refusing("fs-utimes", &at, checked)?;
        self.apply(&at, Change::SetTimes(&node.handle, accessed, modified))
    }

    /// Sets a path's permissions.
    pub fn set_mode(&self, at: impl Into<Location>, mode: u32) -> Result<(), Refusal> {
        const SEARCHABLE: u32 = 0o500;
        let at = &at.into();
        // Programs often set the mode that a file has already.
        let now = self.resolve(at, Follow::No, Access::Touch).ok().and_then(|target| target.node.ok());
        if now.is_some_and(|node| node.attributes.kind != FileType::Symlink && node.attributes.mode == mode) {
            return self.authorize_path("fs-chmod", at, Follow::No, Access::Touch).map(drop);
        }
        let Target { at, node, .. } = self.authorize_path("fs-chmod", at, Follow::No, Access::Write)?;
        let (node, path) = (node?, &at.path);
        let check = || {
            if mode & SEARCHABLE != SEARCHABLE && self.holds_evidence(path)? {
                return Err(never(
                    Access::Write,
                    path,
                    "its contents protect other paths, so it stays readable",
                ));
            }
            check_mode(path, node.attributes.is_folder(), node.attributes.mode, mode)?;
            self.check_attributes_change(path, &node)
        };
        self.refusing("fs-chmod", &at, check())?;
        self.apply(&at, Change::SetMode(&node.handle, mode))
    }

    fn check_attributes_change(&self, path: &Path, node: &Node) -> Result<(), Refusal> {
        match node.attributes.kind {
            FileType::RegularFile | FileType::Directory | FileType::Symlink => {
                self.check_names(path, &node.handle).map(drop)
            }
            _ => Err(Errno::PERM.into()),
        }
    }
}
