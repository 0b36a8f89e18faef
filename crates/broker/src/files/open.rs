//! Opening files and folders.

use std::sync::Arc;

use capsule_policy::gate::Access;
use capsule_policy::protected::git::GitFile;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::apply::Change;
use super::changes::check_mode;
use super::file::ONLY_GROWS;
use super::resolve::{Target, folder_ending};
use super::{File, FileType, Follow, Location, Reached, never};
use crate::audit::Area;
use crate::{Broker, Refusal};

/// How to open a path. The fields mean what `open(2)`'s flags do.
#[derive(Debug, Clone, Copy, Default)]
pub struct OpenOptions {
    /// Allow reading.
    pub read: bool,
    /// Allow writing.
    pub write: bool,
    /// Create it with this mode if it is missing.
    pub create: Option<u32>,
    /// With `create`, fail if it exists.
    pub exclusive: bool,
    /// Empty it.
    pub truncate: bool,
    /// Fail unless it is a folder.
    pub folder: bool,
}

/// What [`Broker::open`] found.
#[derive(Debug)]
pub enum Opened {
    /// A regular file.
    File(File),
    /// A folder. Whatever is done through it is checked afresh.
    Folder(Reached),
}

impl OpenOptions {
    fn changes(&self) -> bool {
        self.write || self.truncate || self.create.is_some()
    }

    fn flags(&self) -> OFlags {
        match (self.read, self.write || self.truncate) {
            (true, true) => OFlags::RDWR,
            (false, true) => OFlags::WRONLY,
            (_, false) => OFlags::RDONLY,
        }
    }
}

impl Broker {
    /// Opens a regular file or a folder. Sockets, FIFOs and devices are never opened.
    pub fn open(
        self: &Arc<Self>,
        at: impl Into<Location>,
        follow: Follow,
        options: OpenOptions,
    ) -> Result<Opened, Refusal> {
        let at = &at.into();
        if !options.changes() && self.ancestor_of_grant(&at.path).is_some() {
            return Ok(Opened::Folder(Reached::Named(at.path.clone())));
        }
        let (operation, access) = match options {
            _ if options.changes() => ("write-file", Access::Write),
            OpenOptions { folder: true, .. } | OpenOptions { read: false, .. } => ("fs-stat", Access::Stat),
            _ => ("read-file", Access::Read),
        };
        let options = OpenOptions { folder: options.folder || folder_ending(&at.path).is_some(), ..options };
        let follow = if options.exclusive { Follow::No } else { follow };
        let mut attempts = 0;
        loop {
            let target = self.deciding(operation, at, || self.admit(at, follow, access, options))?;
            self.allow(Area::Fs, operation, &target.at.path.to_string_lossy())?;
            attempts += 1;
            match self.open_target(target, options) {
                // Something else created the file between the look and the creation.
                Err(refusal) if refusal.errno() == Errno::EXIST && !options.exclusive && attempts < 3 => {}
                opened => return opened,
            }
        }
    }

    fn admit(
        &self,
        at: &Location,
        follow: Follow,
        access: Access,
        options: OpenOptions,
    ) -> Result<Target, Refusal> {
        let target = self.resolve(at, follow, access)?;
        check_mode(&at.path, false, 0, options.create.unwrap_or(0))?;
        if options.read && access == Access::Write {
            self.check_entry(&target.at.path, Access::Read, &target.node)?;
        }
        match target.git_file {
            Some(GitFile::HeadReflog) if options.truncate => {
                return Err(never(access, &target.at.path, ONLY_GROWS));
            }
            Some(GitFile::Reflog | GitFile::HeadReflog) if options.read && options.changes() => {
                return Err(never(
                    access,
                    &target.at.path,
                    "a reflog is opened to be read or written, but not both",
                ));
            }
            _ => {}
        }
        match target.node.as_ref().map(|node| node.attributes.kind) {
            Err(_) | Ok(FileType::RegularFile | FileType::Directory | FileType::Symlink) => Ok(target),
            Ok(_) => Err(never(access, &target.at.path, "sockets, FIFOs and devices are never opened")),
        }
    }

    fn open_target(self: &Arc<Self>, target: Target, options: OpenOptions) -> Result<Opened, Refusal> {
        let (mut copy, mut created) = (None, None);
        if target.git_file == Some(GitFile::Temporary) && options.create.is_some() {
            self.check_reftable_lock(&target.at.path)?;
        }
        if let (Err(Errno::NOENT), Some(mode), false) = (&target.node, options.create, options.folder) {
            self.apply_to_new(&target, Change::CreateFile(mode, options.flags(), &mut created))?;
        }
        let (Target { at, node, git_file }, is_new) = (target, created.is_some());
        let attributes = match &created {
            Some(file) => file.attributes()?,
            None => node.as_ref().map_err(|errno| *errno)?.attributes,
        };
        let original = match (node, options.create) {
            _ if let Some(file) = created => file,
            (Err(errno), _) => return Err(errno.into()),
            (Ok(_), Some(_)) if options.exclusive => return Err(Errno::EXIST.into()),
            (Ok(node), _) => match node.attributes.kind {
                FileType::Directory if options.changes() => return Err(Errno::ISDIR.into()),
                FileType::Directory => return Ok(Opened::Folder(Reached::Held(node.handle))),
                _ if options.folder => return Err(Errno::NOTDIR.into()),
                FileType::Symlink => return Err(Errno::LOOP.into()),
                _ => {
                    if let Some(kind) = git_file.filter(|_| !options.write && !options.truncate) {
                        copy = self.without_tokens(&at.path, &node, kind)?;
                    }
                    node.handle.reopen(options.flags())?.into()
                }
            },
        };
        if is_new && git_file.is_some() {
            self.begin_checkout(&at);
        }
        // Its names are counted now if that is quick, since the one that it was opened by may change.
        let is_alone = options.changes() && original.attributes()?.links == 1;
        let checked_names = if is_alone { self.check_names(&at.path, &original).unwrap_or(0) } else { 0 };
        if options.changes() {
            self.note_writer(&original);
            self.note_writable_file(&attributes);
        }
        let mut file = File {
            broker: self.clone(),
            content: copy.unwrap_or_else(|| original.clone()),
            original,
            at,
            options: OpenOptions { write: options.write || options.truncate, ..options },
            is_append_only: git_file == Some(GitFile::HeadReflog),
            checked_names: checked_names.into(),
            scanned_ctime: attributes.changed.into(),
            open_file_guard: self.calls.journal.track_open_file(attributes.identity),
        };
        match (options.truncate && !is_new, options.write && !options.read) {
            (true, _) => {
                file.set_size(0)?;
                if attributes.size > 0 {
                    file.open_file_guard.mark_rewritten(&file.at.path);
                }
            }
            // Programs look for an error here more often than after a write.
            (false, true) => _ = file.before_change()?,
            (false, false) => {}
        }
        file.options = options;
        Ok(Opened::File(file))
    }
}
