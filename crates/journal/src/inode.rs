//! File metadata, and access to files by handle.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use capsule_os::paths::by_handle;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps, UTIME_OMIT, XattrFlags,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The kernel's limit on the size of an extended attribute, and of the list of their names.
const MAX_XATTR_BYTES: usize = 64 << 10;

/// A device number and an inode number.
pub type FileId = (u64, u64);

/// A descriptor, usually opened with `O_PATH`.
pub(crate) type Handle = Arc<OwnedFd>;

/// Seconds and nanoseconds since the Unix epoch.
pub(crate) type FileTime = (i64, i64);

/// Extended attributes, as names and values.
pub(crate) type Xattrs = Vec<(Vec<u8>, Vec<u8>)>;

/// An inode number and its ctime. No program can change a file and keep this value.
pub(crate) type Version = (u64, FileTime);

/// The metadata of an inode. A directory has no size and no times, since those change with its entries.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stat {
    pub id: FileId,
    pub link_count: u64,
    pub owner: (u32, u32),
    /// Includes the file type.
    pub mode: u32,
    pub size: u64,
    pub allocated_bytes: u64,
    pub mtime: FileTime,
    /// Also `None` in a record that was migrated from format version 1.
    pub ctime: Option<FileTime>,
}

impl From<rustix::fs::Stat> for Stat {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between architectures")]
    fn from(stat: rustix::fs::Stat) -> Self {
        let (size, allocated_bytes, mtime, ctime) = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Default::default(),
            _ => (
                stat.st_size as u64,
                stat.st_blocks as u64 * 512,
                (stat.st_mtime, stat.st_mtime_nsec as i64),
                Some((stat.st_ctime, stat.st_ctime_nsec as i64)),
            ),
        };
        let (id, owner) = ((stat.st_dev, stat.st_ino), (stat.st_uid, stat.st_gid));
        Self {
            id,
            link_count: stat.st_nlink as u64,
            owner,
            mode: stat.st_mode,
            size,
            allocated_bytes,
            mtime,
            ctime,
        }
    }
}

impl Stat {
    pub fn from_handle(handle: impl AsFd) -> io::Result<Self> {
        Ok(rustix::fs::fstat(handle)?.into())
    }

    /// Does not follow a final symlink.
    pub fn from_path(path: &Path) -> io::Result<Self> {
        Ok(rustix::fs::lstat(path)?.into())
    }

    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_directory(&self) -> bool {
        self.file_type() == FileType::Directory
    }

    pub fn is_regular_file(&self) -> bool {
        self.file_type() == FileType::RegularFile
    }

    pub fn permissions(&self) -> u32 {
        self.mode & 0o7777
    }

    pub fn version(&self) -> Option<Version> {
        Some((self.id.1, self.ctime?))
    }

    /// Compares the mode, size and mtime, all of which a program can forge.
    pub fn has_same_attributes(&self, other: &Self) -> bool {
        (self.mode, self.size, self.mtime) == (other.mode, other.size, other.mtime)
    }
}

/// Versions with identical content, as a map from the later to the earlier. An undo restores an earlier state under a
/// new version, and a hard link into the journal changes a version too.
#[derive(Debug, Default, Clone)]
pub(crate) struct VersionAliases(HashMap<Version, Version>);

impl VersionAliases {
    pub fn extend(&mut self, aliases: &[(Version, Version)]) {
        self.0.extend(aliases.iter().filter(|(later, earlier)| later != earlier).copied());
    }

    /// The earliest version with the content of `version`.
    pub fn resolve(&self, version: Version) -> Version {
        let chain = std::iter::successors(Some(version), |version| self.0.get(version).copied());
        chain.take(self.0.len() + 1).last().unwrap_or(version)
    }

    /// The versions that have an earlier one.
    pub fn list_versions(&self) -> impl Iterator<Item = Version> {
        self.0.keys().copied()
    }

    /// Whether `first` and `second` describe the same state of a file.
    pub fn is_same_state(&self, first: &Stat, second: &Stat) -> bool {
        first.has_same_attributes(second)
            && first.version().zip(second.version()).is_none_or(|(a, b)| self.resolve(a) == self.resolve(b))
    }
}

/// Opens the canonical path `path` with `O_PATH`. A symlink in any parent component is an error.
pub(crate) fn open_path(path: &Path) -> io::Result<Handle> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?.into())
}

/// Returns a handle on the parent directory of `path`, and the file name.
pub(crate) fn open_parent(path: &Path) -> io::Result<(Handle, &OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    Ok((open_path(parent)?, name))
}

pub(crate) fn open_for_reading(handle: &Handle) -> io::Result<File> {
    File::open(by_handle(handle))
}

/// The content of a regular file, or the target of a symlink.
pub(crate) fn read_content(handle: &Handle, stat: &Stat) -> io::Result<Vec<u8>> {
    match stat.file_type() {
        FileType::Symlink => Ok(rustix::fs::readlinkat(handle, "", Vec::new())?.into_bytes()),
        FileType::RegularFile => std::fs::read(by_handle(handle)),
        _ => Ok(Vec::new()),
    }
}

pub(crate) fn set_mtime(handle: &Handle, (tv_sec, tv_nsec): FileTime) -> io::Result<()> {
    let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
    let times = Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec } };
    Ok(rustix::fs::utimensat(CWD, by_handle(handle), &times, AtFlags::empty())?)
}

pub(crate) fn read_xattrs(handle: &Handle) -> io::Result<Xattrs> {
    let path = by_handle(handle);
    // Most files have no attributes, and need no buffer.
    if let Ok(0) | Err(Errno::OPNOTSUPP) = rustix::fs::listxattr_query(&path) {
        return Ok(Vec::new());
    }
    let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
    rustix::fs::listxattr(&path, rustix::buffer::spare_capacity(&mut names))?;
    let read_value = |name: &[u8]| {
        let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
        rustix::fs::getxattr(&path, name, rustix::buffer::spare_capacity(&mut value))?;
        Ok((name.to_vec(), value.as_slice().to_vec()))
    };
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(read_value).collect()
}

/// Makes `expected` the extended attributes of `handle`. That removes an access control list that it has inherited.
pub(crate) fn write_xattrs(handle: &Handle, expected: &Xattrs) -> io::Result<()> {
    let (path, current) = (by_handle(handle), read_xattrs(handle)?);
    // A security module assigns its own labels, and may refuse any other.
    let is_label = |name: &[u8]| name.starts_with(b"security.");
    for (name, _) in current.iter().filter(|(name, _)| expected.iter().all(|(other, _)| other != name)) {
        if !is_label(name) {
            rustix::fs::removexattr(&path, name.as_slice())?;
        }
    }
    for (name, value) in expected.iter().filter(|attribute| !current.contains(attribute)) {
        match rustix::fs::setxattr(&path, name.as_slice(), value, XattrFlags::empty()) {
            Err(Errno::PERM | Errno::ACCESS) if is_label(name) => {}
            result => result?,
        }
    }
    Ok(())
}

/// Everything beneath `root` that is not a directory. Symlinks are not followed.
pub(crate) fn walk_files(root: &Path) -> impl Iterator<Item = io::Result<(PathBuf, Stat)>> + use<> {
    let mut pending = vec![root.to_owned()];
    let mut visit_next = move || {
        while let Some(path) = pending.pop() {
            let stat = Stat::from_path(&path)?;
            if !stat.is_directory() {
                return Ok(Some((path, stat)));
            }
            for entry in path.read_dir()? {
                pending.push(entry?.path());
            }
        }
        Ok(None)
    };
    std::iter::from_fn(move || visit_next().transpose())
}

/// The path that `path` has after `from`, which is `path` or an ancestor of it, is renamed to `to`.
pub(crate) fn rebase_path(path: &Path, from: &Path, to: &Path) -> PathBuf {
    to.components().chain(path.components().skip(from.components().count())).collect()
}

/// The bytes that an unprivileged user can still allocate on the file system of `handle`.
pub(crate) fn get_free_bytes(handle: impl AsFd) -> io::Result<u64> {
    let stat = rustix::fs::fstatvfs(handle)?;
    // A file system that has no size reports zero blocks.
    Ok(if stat.f_blocks == 0 { u64::MAX >> 8 } else { stat.f_bavail.saturating_mul(stat.f_frsize) })
}
