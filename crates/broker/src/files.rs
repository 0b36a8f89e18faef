//! The file broker.
//!
//! Each operation takes a [`Location`]: a host path as the guest spelled it, or a name in a folder that
//! the guest holds. `authorize_path` finds the real path, asks the gate and records the answer. `apply`
//! then makes any change, through a handle that was opened beneath the grant with symlinks forbidden.
//! So what the gate saw is what is used, whatever else changes the folder meanwhile.

mod activity;
mod apply;
mod changes;
mod checkout;
mod file;
mod file_mounts;
mod folder;
mod git;
mod hard_links;
mod journaling;
mod locks;
mod move_locks;
mod moves;
mod open;
mod protection;
mod resolve;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use capsule_os::paths::by_handle;
use capsule_policy::gate::{self, Access};
use capsule_policy::protected::{Class, EntryKind};
use capsule_policy::{Base, Denial, Kind, Reason, ScopeRoots, WorkspaceOrigin};
use rustix::fs::inotify::{self, WatchFlags};
use rustix::io::Errno;

pub use crate::attributes::{Attributes, FileType, TimeUpdate};
pub use crate::location::{Handle, Location, Reached, WeakHandle};
pub use file::File;
pub use file_mounts::{ExactFile, ExactFileError, FileMounts, FuseRoot};
pub use folder::{Entries, Entry};
pub use locks::{LockHolder, LockKind, RangeLock};
pub use open::{OpenOptions, Opened};
pub use resolve::Follow;

use crate::audit::Area;
use crate::call_scope::Report;
pub use crate::cell_state::ServerPhase;
use crate::{Broker, Refusal};

impl Broker {
    /// The host path that a guest means by the absolute path `guest`.
    pub fn host_path(&self, guest: &Path) -> PathBuf {
        let (base, rest) = ScopeRoots::split_guest_path(guest);
        let base = self.roots.base(base);
        let mut path = if rest.as_os_str().is_empty() { base.to_owned() } else { base.join(rest) };
        path.extend(resolve::folder_ending(guest));
        path
    }

    /// The attributes of the workspace itself, or of a folder on the way to a grant. A guest needs
    /// them to get anywhere, so they are no decision; where the folder is not granted, they say
    /// only that it is a folder.
    pub fn ancestor_of_grant(&self, path: &Path) -> Option<Attributes> {
        let (authority, roots) = (&self.config.authority, &self.roots);
        let granted = gate::widest_scope(authority, roots, path, Access::Stat).is_some();
        match (granted, self.is_workspace(path)) {
            (true, true) => {
                rustix::fs::lstat(path).ok().map(|stat| Attributes::from(&stat)).filter(Attributes::is_folder)
            }
            (true, false) => None,
            (false, workspace) => (workspace || gate::is_on_the_way(authority, roots, path))
                .then(|| Attributes::bare_folder(path)),
        }
    }

    /// Whether `path` is the workspace itself.
    pub fn is_workspace(&self, path: &Path) -> bool {
        path == self.roots.base(Base::Workspace)
    }

    /// Fails, with a record, unless the gate and the file's mode would let the guest read it, or write it.
    pub fn access(&self, at: impl Into<Location>, write: bool) -> Result<(), Refusal> {
        let (access, mode) = match write {
            true => (Access::MakeFolder, rustix::fs::Access::WRITE_OK),
            false => (Access::Read, rustix::fs::Access::READ_OK),
        };
        match self.authorize_path("fs-access", &at.into(), Follow::No, access)?.node {
            Ok(node) => Ok(rustix::fs::access(by_handle(&node.handle), mode)?),
            Err(_) => Ok(()),
        }
    }

    /// What protects `path` from being written, if the capsule's grants reach it but leave it out.
    pub fn protection_of(&self, path: &Path) -> Option<Class> {
        let inside = || self.check_as(&path.join("file"), Access::Write, EntryKind::Absent).map(drop);
        let Err(Refusal::Denied(denial)) = self.check_access(path, Access::Write).and_then(|()| inside())
        else {
            return None;
        };
        if let Reason::Protected(class, _) = denial.reason { Some(class) } else { None }
    }

    /// Whether `path` is the git folder that `cwd://.git` stands for.
    pub fn is_git_folder(&self, path: &Path) -> bool {
        path.ends_with(".git") || self.files.linked_git_folder.as_deref() == Some(path)
    }

    /// Whether `cwd://.git` stands for a folder outside the workspace.
    pub fn has_linked_git_folder(&self) -> bool {
        self.files.linked_git_folder.is_some()
    }

    /// Records that a FIFO, a socket or a device is not made at `at`, and returns what the guest is to see.
    pub fn refuse_special_file(&self, at: &Location) -> Refusal {
        self.refused(
            "write-file",
            at,
            never(Access::Write, &at.path, "sockets, FIFOs and devices are made only in /tmp"),
        )
    }

    /// Adds a watch on `path` to the guest's own `inotify` instance, and returns its number. A folder that is
    /// only on the way to a grant gets none.
    pub fn watch(
        &self,
        path: PathBuf,
        inotify: impl AsFd,
        events: WatchFlags,
    ) -> Result<Option<i32>, Refusal> {
        if self.ancestor_of_grant(&path).is_some() && self.check_access(&path, Access::Read).is_err() {
            return Ok(None);
        }
        let follow = if events.contains(WatchFlags::DONT_FOLLOW) { Follow::No } else { Follow::Yes };
        let node = self.authorize_path("fs-watch", &path.into(), follow, Access::Read)?.node?;
        Ok(Some(inotify::add_watch(inotify, by_handle(&node.handle), events - WatchFlags::DONT_FOLLOW)?))
    }

    /// Records a denial if `path` is outside every grant, and so is not in a Linux cell at all.
    pub fn explain_absence(&self, path: &Path) {
        let path: PathBuf = path.components().collect();
        if gate::widest_scope(&self.config.authority, &self.roots, &path, Access::Stat).is_none() {
            _ = self.access(&path, false);
        }
    }

    /// Records a denial if a Node guest failed to reach `path` for want of a grant. Where it `has_folders`, what
    /// they hold has been judged already.
    pub fn explain_unreached(&self, path: &Path, write: bool, has_folders: bool) {
        let path = capsule_os::paths::without_dots(path);
        let (operation, access) =
            if write { ("write-file", Access::Write) } else { ("read-file", Access::Read) };
        if !has_folders
            || gate::widest_scope(&self.config.authority, &self.roots, &path, Access::Stat).is_none()
        {
            _ = self.refusing(operation, &(&path).into(), self.check_access(&path, access));
        }
    }

    /// Whether the guest may read at `at`, and nothing is there. It has been told so already, so this is no new decision.
    pub fn is_absent(&self, at: &Location) -> bool {
        self.check_name(&at.path, Access::Read).is_ok()
            && self.node_at(at).is_err_and(|errno| errno == Errno::NOENT)
    }

    /// Fails, with a record, unless something is at `at`.
    pub fn exists(&self, at: Location) -> Result<(), Refusal> {
        if self.ancestor_of_grant(&at.path).is_none() {
            self.authorize_path("fs-exists", &at, Follow::No, Access::Stat)?.node?;
        }
        Ok(())
    }

    /// Records a denial of `data://`, unless that is granted.
    pub fn explain_absent_data(&self) {
        for access in [Access::Read, Access::MakeFolder] {
            _ = self.refusing(
                "fs-access",
                &(&self.roots.data).into(),
                self.check_access(&self.roots.data, access),
            );
        }
    }

    /// A path's attributes.
    pub fn stat(&self, at: impl Into<Location>, follow: Follow) -> Result<Attributes, Refusal> {
        let at = &at.into();
        match self.ancestor_of_grant(&at.path) {
            Some(attributes) => Ok(attributes),
            None => Ok(self.authorize_path("fs-stat", at, follow, Access::Stat)?.node?.attributes),
        }
    }

    /// One step of a kernel's walk along a path: the attributes of `at`, and a handle unless it is an
    /// [ancestor of a grant](Self::ancestor_of_grant). If the step is denied, the kernel never says
    /// what the guest wanted there, so the denial is recorded as one of what `intent` returns.
    pub fn look_up(
        &self,
        at: &Location,
        intent: impl FnOnce() -> Access,
    ) -> Result<(Option<Handle>, Attributes), Refusal> {
        if let Some(attributes) = self.ancestor_of_grant(&at.path) {
            return Ok((None, attributes));
        }
        let phase = *self.files.server_phase.lock();
        let needed = if phase == Some(ServerPhase::Starting) { Access::Read } else { Access::Stat };
        let is_protected = |refusal: &Refusal| matches!(refusal, Refusal::Denied(denial) if matches!(denial.reason, Reason::Protected(..)));
        let is_there = |denial: &Refusal| {
            needed == Access::Read && !is_protected(denial) && self.check_name(&at.path, Access::Stat).is_ok()
        };
        if let Some(denial) = self.check_name(&at.path, needed).err().filter(|denial| !is_there(denial)) {
            let access = intent();
            let operation = if access == Access::Stat { "fs-stat" } else { "fs-lookup" };
            let refusal = match self.check_name(&at.path, access).err().unwrap_or(denial) {
                Refusal::Denied(denial) if self.is_for_user(operation, &denial) => {
                    return Err(Refusal::Undecided(denial));
                }
                refusal => self.refused(operation, at, refusal),
            };
            let looks_absent = match phase {
                Some(ServerPhase::Starting) => access != Access::Write,
                Some(ServerPhase::Serving) => access != Access::Write && !is_protected(&refusal),
                None => false,
            };
            return Err(if looks_absent && matches!(refusal, Refusal::Denied(_)) {
                Errno::NOENT.into()
            } else {
                refusal
            });
        }
        let node = self.authorize_path("fs-stat", at, Follow::No, Access::Stat)?.node?;
        Ok((Some(node.handle), node.attributes))
    }

    /// Says that the guest is a server, and how far it has come. Programs look for optional files, and die on any
    /// answer but "no such file". So that is what a server hears when it looks for a path outside its grants and,
    /// while it starts, when it looks for a protected file, such as a project's `.env`. Each is still recorded as denied.
    pub fn set_server_phase(&self, phase: ServerPhase) {
        *self.files.server_phase.lock() = Some(phase);
    }

    /// Where a symlink points, as it is written.
    pub fn read_link(&self, at: impl Into<Location>) -> Result<PathBuf, Refusal> {
        let at = &at.into();
        if self.ancestor_of_grant(&at.path).is_some() {
            return Err(Errno::INVAL.into());
        }
        // Where a kernel follows symlinks for a guest, this is the only look at a protected one's name.
        let protected = matches!(self.check_access(&at.path, Access::Read), Err(Refusal::Denied(denial)) if matches!(denial.reason, Reason::Protected(..)));
        let access = if protected { Access::Read } else { Access::Stat };
        Ok(self.authorize_path("fs-readlink", at, Follow::No, access)?.node?.link_target()?)
    }

    /// Resolves `at` and records the gate's decision on it.
    fn authorize_path(
        &self,
        operation: &str,
        at: &Location,
        follow: Follow,
        access: Access,
    ) -> Result<resolve::Target, Refusal> {
        let target = self.deciding(operation, at, || self.resolve(at, follow, access))?;
        self.allow(Area::Fs, operation, &target.at.path.to_string_lossy())?;
        Ok(target)
    }

    /// Runs `check` again after each question that its denials lead to, and then does as [`Self::refusing`].
    fn deciding<T>(
        &self,
        operation: &str,
        at: &Location,
        check: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        loop {
            match check() {
                Err(Refusal::Denied(denial)) if self.is_for_user(operation, &denial) => match at.thread {
                    // A FUSE mount has other requests to serve meanwhile, so it does the waiting itself.
                    Some(_) => return Err(Refusal::Undecided(denial)),
                    None => self.wait_for_answer(&denial),
                },
                outcome => return self.refusing(operation, at, outcome),
            }
        }
    }

    fn is_for_user(&self, operation: &str, denial: &Denial) -> bool {
        self.askable(denial).is_some() && !self.is_probe(operation, denial)
    }

    /// Records `outcome` if it is a denial, or an allowed look at `at` that went no further.
    fn refusing<T>(&self, operation: &str, at: &Location, outcome: Result<T, Refusal>) -> Result<T, Refusal> {
        outcome.map_err(|refusal| self.refused(operation, at, refusal))
    }

    fn refused(&self, operation: &str, at: &Location, refusal: Refusal) -> Refusal {
        match refusal {
            Refusal::Denied(denial) => {
                let report =
                    if self.is_probe(operation, &denial) { Report::OnFailure } else { Report::Always };
                let is_change = report == Report::Always && denial.capability == Kind::FsWrite;
                let refusal = self.deny_reporting(report, Area::Fs, operation, *denial);
                if is_change {
                    self.abandon_checkout(at);
                }
                refusal
            }
            Refusal::Failed(_) => self
                .allow(Area::Fs, operation, &at.path.to_string_lossy())
                .map_or_else(Refusal::from, |()| refusal),
            other => other,
        }
    }

    /// Whether the guest was only looking, or wanted to read what is not there anyway. Outside the
    /// workspace and the grants, even that much about a path is not told.
    fn is_probe(&self, operation: &str, denial: &Denial) -> bool {
        let path = Path::new(&denial.target);
        let may_tell = matches!(denial.reason, Reason::Protected(..))
            || (path.starts_with(&self.roots.workspace.path)
                && self.roots.workspace.origin != WorkspaceOrigin::ImpliedHome);
        ["fs-stat", "fs-access", "fs-exists"].contains(&operation)
            || (denial.capability == Kind::FsRead
                && may_tell
                && self.node(path).is_err_and(|errno| errno == Errno::NOENT))
    }
}

fn never(access: Access, path: &Path, why: &'static str) -> Refusal {
    Denial::never(access.kind(), path.display(), why).into()
}
