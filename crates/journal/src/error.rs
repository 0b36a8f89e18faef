//! The errors of recording a change and of undoing one.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;
use std::path::{Path, PathBuf};

use capsule_policy::Escaped;
use jiff::Timestamp;

/// How many conflicting paths an error message lists.
const MAX_LISTED_CONFLICTS: usize = 10;

/// The limit that keeps the journal from growing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum SpaceLimit {
    /// The setting `maxUndoBytes`, with its value.
    #[error(
        "do not fit in maxUndoBytes ({0}); raise it under [settings] in policy.toml, or set it to 0 to turn undo off"
    )]
    MaxUndoBytes(u64),
    /// The free bytes of the journal's file system.
    #[error(
        "would fill the journal's disk ({0} bytes free); free some space, or set maxUndoBytes = 0 under [settings] in policy.toml to turn undo off"
    )]
    DiskSpace(u64),
}

/// Why a change was not made.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    /// The journal has no capacity for what the change would destroy.
    #[error("the {byte_count} bytes that undo needs {limit}")]
    NoSpace {
        /// The size of the backup.
        byte_count: u64,
        /// The limit that it exceeds.
        limit: SpaceLimit,
    },
    /// The backup or the log could not be written.
    #[error(
        "cannot write the undo journal: {0}; maxUndoBytes = 0 under [settings] in policy.toml turns undo off"
    )]
    Journal(#[from] io::Error),
    /// The change was recorded, and then failed.
    #[error(transparent)]
    Change(io::Error),
}

/// A record that cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[error("record {id} of the undo journal is unreadable: {path:?}: {cause}")]
pub struct UnreadableRecord {
    /// Its id.
    pub id: String,
    /// The time of its first change.
    pub time: Timestamp,
    /// Its file.
    pub path: PathBuf,
    /// The I/O or decoding error.
    pub cause: io::Error,
}

/// How a path differs from the state that the recorded changes left.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Conflict {
    #[error("has been changed since")]
    Modified,
    #[error("has been deleted or moved since")]
    Missing,
    #[error("has been created since")]
    Occupied,
    #[error("has been added since")]
    Added,
    #[error("is no longer a directory")]
    NotADirectory,
    #[error("cannot be inspected: permission denied")]
    Inaccessible,
    #[error("was also changed by another program in between")]
    Interleaved,
    #[error("belongs to the same database, and has been written since")]
    DatabaseFile,
    #[error("has another hard link, which is outside the workspace or has been changed since")]
    UnknownHardLink,
}

/// Why an undo failed. Except for [`Self::Interrupted`], it has changed nothing.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum UndoError {
    #[error("there is nothing to undo in the workspace {0:?}; see `capsule changes`, or pass --workspace")]
    NothingToUndo(PathBuf),
    #[error("this workspace has no change `{}`; see `capsule changes`", Escaped::brief(.0))]
    UnknownRecord(String),
    #[error("{0} has been undone already")]
    AlreadyUndone(String),
    #[error("{0} is still running; try again when it has ended")]
    StillRunning(String),
    #[error("nothing is undone: {0}; other calls can be undone by their ids in `capsule changes`")]
    Unreadable(#[from] UnreadableRecord),
    #[error(
        "nothing is undone: the journal no longer has every call of that period; it is complete from --since {complete_from}"
    )]
    IncompletePeriod { complete_from: Timestamp },
    #[error("record {0} cannot be undone: some of its steps are damaged, or exceeded maxUndoBytes")]
    IncompleteRecord(String),
    #[error("the changes cannot be undone: the journal's copy of {path:?} {cause}")]
    UnusableBackup { path: PathBuf, cause: String },
    #[error("nothing is undone, since that would lose later changes:{}", format_conflicts(.0))]
    Conflicts(BTreeMap<PathBuf, Conflict>),
    #[error("nothing is undone: {path:?} is open for writing or locked in {}; close it there and try again", Escaped(.process))]
    InUse { path: PathBuf, process: String },
    #[error("nothing is undone: {0}")]
    Io(#[from] io::Error),
    #[error("the undo was interrupted, and `capsule undo` finishes it: {0}")]
    Interrupted(io::Error),
}

fn format_conflicts(conflicts: &BTreeMap<PathBuf, Conflict>) -> String {
    let mut text = String::new();
    for (path, conflict) in conflicts.iter().take(MAX_LISTED_CONFLICTS) {
        _ = write!(text, "\n  {path:?} {conflict}");
    }
    if conflicts.len() > MAX_LISTED_CONFLICTS {
        _ = write!(text, "\n  and {} more", conflicts.len() - MAX_LISTED_CONFLICTS);
    }
    text + "\nRevert or move those and try again, or see what to change by hand with `capsule changes --diff`."
}

/// Returns a function that prefixes an I/O error's message with `path`.
pub(crate) fn add_path<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("{path:?}: {error}"))
    }
}

pub(crate) fn invalid_data(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}
