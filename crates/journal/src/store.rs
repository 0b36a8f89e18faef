//! The layout of the journal's directory, which any number of processes share.
//!
//! | Name | Content |
//! |---|---|
//! | `TIME-ID.KEY` | A record. `KEY` is a hash of its workspace, so damage to it affects no other workspace |
//! | `TIME-ID` | A record in format version 1 |
//! | `TIME-ID.kept/` | Its backups of the user's data. `N` is a copy, and `N.link` is the deleted file itself |
//! | `TIME-ID.discardable/` | Its backups of discardable data, which are evicted first |
//! | `gaps/KEY` | An empty file whose mtime is the time of the workspace's newest deleted record |

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use capsule_os::paths::create_private;
use capsule_policy::Digest;
use jiff::Timestamp;

use crate::error::add_path;

pub(crate) const USER_BACKUPS: &str = "kept";
pub(crate) const DISCARDABLE_BACKUPS: &str = "discardable";
pub(crate) const LINK_EXTENSION: &str = "link";
/// The extension of a record until its header is written.
pub(crate) const TEMPORARY_EXTENSION: &str = "tmp";
/// Held exclusively during an undo, and shared while records are evicted.
pub(crate) const UNDO_LOCK: &str = "undo.lock";
/// Exists while undo is turned off.
const DISABLED_MARKER: &str = "disabled";
const KEY_LENGTH: usize = 16;
/// The key of a gap that may concern any workspace.
const UNKNOWN_WORKSPACE: &str = "unknown";

#[derive(Debug, Clone)]
pub(crate) struct Store(Arc<Path>);

/// The parsed file name of a record.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RecordName {
    pub time: Timestamp,
    pub id: String,
    /// `None` in format version 1.
    pub workspace_key: Option<String>,
}

pub(crate) fn hash_workspace(workspace: &Path) -> String {
    format!("{:.KEY_LENGTH$}", Digest::of(workspace.as_os_str().as_encoded_bytes()))
}

impl RecordName {
    pub fn generate(workspace: &Path) -> io::Result<Self> {
        let id = format!("{:08x}", getrandom::u32().map_err(io::Error::other)?);
        let time =
            Timestamp::from_microsecond(Timestamp::now().as_microsecond()).map_err(io::Error::other)?;
        Ok(Self { time, id, workspace_key: Some(hash_workspace(workspace)) })
    }

    /// Accepts the name of any of a record's files. Its extension is returned as the key.
    fn parse(file_name: &str) -> Option<Self> {
        let (stem, extension) = file_name.split_once('.').map_or((file_name, None), |(a, b)| (a, Some(b)));
        let (time, id) = stem.split_once('-')?;
        let time = Timestamp::from_microsecond(time.parse().ok()?).ok()?;
        Some(Self { time, id: id.into(), workspace_key: extension.map(Into::into) })
    }

    fn is_log(&self) -> bool {
        self.workspace_key.as_ref().is_none_or(|key| key.len() == KEY_LENGTH)
    }

    /// The name of the record's file with this extension.
    pub fn format(&self, extension: Option<&str>) -> String {
        let separator = if extension.is_some() { "." } else { "" };
        format!("{:020}-{}{separator}{}", self.time.as_microsecond(), self.id, extension.unwrap_or_default())
    }
}

impl Store {
    pub fn new(directory: PathBuf) -> Self {
        Self(directory.into())
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn get_log_path(&self, name: &RecordName) -> PathBuf {
        self.join(&name.format(name.workspace_key.as_deref()))
    }

    /// Opens the file `name` for reading and writing. It is created, with its directory, if it is missing.
    pub fn open_file(&self, name: &str) -> io::Result<File> {
        let path = self.join(name);
        let open =
            || File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path);
        match open() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                create_private(path.parent().unwrap_or(&self.0)).and_then(|()| open())
            }
            result => result,
        }
        .map_err(add_path(&path))
    }

    /// Blocks until it has the exclusive lock on the file `name`.
    pub fn lock_file(&self, name: &str) -> io::Result<File> {
        let file = self.open_file(name)?;
        file.lock().map(|()| file)
    }

    fn list_names(&self) -> io::Result<impl Iterator<Item = RecordName>> {
        let entries = match self.0.read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            result => Some(result.map_err(add_path(&self.0))?),
        };
        Ok(entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| RecordName::parse(entry.file_name().to_str()?)))
    }

    /// The records, the oldest first.
    pub fn list_records(&self) -> io::Result<Vec<RecordName>> {
        let mut names: Vec<_> = self.list_names()?.filter(RecordName::is_log).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// The time of the oldest record, or of the oldest file that a crash has left of one.
    pub fn find_oldest_time(&self) -> io::Result<Option<Timestamp>> {
        Ok(self.list_names()?.map(|name| name.time).min())
    }

    /// Deletes every record up to `cutoff`, with the files that a crash has left of any.
    pub fn delete_until(&self, cutoff: Timestamp) -> io::Result<()> {
        for name in self.list_names()?.filter(|name| name.time <= cutoff) {
            if name.is_log() { self.delete_record(&name)? } else { self.delete_backups(&name)? }
        }
        Ok(())
    }

    /// Deletes a record, and notes the gap that this leaves in its workspace's history.
    pub fn delete_record(&self, name: &RecordName) -> io::Result<()> {
        self.record_gap(name.workspace_key.as_deref().unwrap_or(UNKNOWN_WORKSPACE), name.time)?;
        self.delete_backups(name)?;
        remove_path(&self.get_log_path(name))
    }

    fn record_gap(&self, key: &str, time: Timestamp) -> io::Result<()> {
        if self.read_gap(key) >= Some(time) {
            return Ok(());
        }
        self.open_file(&format!("gaps/{key}"))?
            .set_modified(SystemTime::try_from(time).map_err(io::Error::other)?)
    }

    /// Notes whether changes are being recorded. A period in which they were not is a gap in every workspace's history.
    pub fn set_enabled(&self, is_enabled: bool) -> io::Result<()> {
        match (is_enabled, self.join(DISABLED_MARKER).exists()) {
            (false, false) => self.open_file(DISABLED_MARKER).map(drop),
            (true, true) => {
                self.record_gap(UNKNOWN_WORKSPACE, Timestamp::now())?;
                remove_path(&self.join(DISABLED_MARKER))
            }
            _ => Ok(()),
        }
    }

    pub fn delete_backups(&self, name: &RecordName) -> io::Result<()> {
        [DISCARDABLE_BACKUPS, USER_BACKUPS, TEMPORARY_EXTENSION]
            .into_iter()
            .try_for_each(|extension| remove_path(&self.join(&name.format(Some(extension)))))
    }

    /// The time of the newest deleted record that has one of `workspace_keys`.
    pub fn find_latest_gap(&self, workspace_keys: &[String]) -> Option<Timestamp> {
        workspace_keys
            .iter()
            .map(String::as_str)
            .chain([UNKNOWN_WORKSPACE])
            .filter_map(|key| self.read_gap(key))
            .max()
    }

    fn read_gap(&self, key: &str) -> Option<Timestamp> {
        Timestamp::try_from(self.0.join("gaps").join(key).metadata().ok()?.modified().ok()?).ok()
    }
}

/// Deletes a file or a directory tree, if it exists.
pub(crate) fn remove_path(path: &Path) -> io::Result<()> {
    let result = match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(path),
        result => result,
    };
    result.or_else(
        |error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(add_path(path)(error)) },
    )
}
