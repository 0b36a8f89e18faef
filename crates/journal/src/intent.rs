//! A change that is about to be made.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// One step of a change, as its author describes it to the journal.
#[derive(Debug, Clone)]
pub struct Intent {
    pub(crate) operation: Operation,
    pub(crate) path: PathBuf,
    pub(crate) handle: Option<Arc<OwnedFd>>,
    /// For an undo: the backup that a created file is a hard link to, or that a removed file is returned to.
    pub(crate) backup_name: Option<String>,
    /// For an undo: whether to proceed when the journal has no capacity for a backup.
    pub(crate) is_backup_optional: bool,
}

/// What a step does to its path. Each variant names the inode that the step's handle refers to.
#[derive(Debug, Clone, PartialEq)]
pub enum Operation {
    /// Creates an inode. The handle, if any, is the inode that it replaces.
    Create,
    /// Creates a hard link to the handle.
    Link,
    /// Unlinks the handle.
    Remove,
    /// Moves the handle to a directory that is not journaled, where it can still be changed.
    MoveOut,
    /// Moves the handle from this path.
    RenameFrom(PathBuf),
    /// Writes to the handle.
    Write {
        /// `None` appends.
        offset: Option<u64>,
        /// The number of bytes.
        length: u64,
    },
    /// Truncates or extends the handle to this size.
    Resize(u64),
    /// Changes the mode or the times of the handle.
    SetAttributes,
}

impl Intent {
    /// A step on the canonical path `path`.
    pub fn new(operation: Operation, path: &Path, handle: Option<Arc<OwnedFd>>) -> Self {
        Self { operation, path: path.to_owned(), handle, backup_name: None, is_backup_optional: false }
    }
}

impl Operation {
    /// The bytes that it destroys in a file of `size` bytes.
    pub(crate) fn get_destroyed_range(&self, size: u64) -> Range<u64> {
        match *self {
            Self::Remove | Self::MoveOut => 0..size,
            Self::Resize(new_size) => new_size.min(size)..size,
            Self::Write { offset: Some(offset), length } => {
                offset.min(size)..offset.saturating_add(length).min(size)
            }
            _ => 0..0,
        }
    }

    /// The size that a file of `size` bytes has afterwards.
    pub(crate) fn get_new_size(&self, size: u64) -> u64 {
        match *self {
            Self::Resize(new_size) => new_size,
            Self::Write { offset, length } => size.max(offset.unwrap_or(size).saturating_add(length)),
            _ => size,
        }
    }
}
