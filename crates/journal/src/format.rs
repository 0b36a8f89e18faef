//! Version 2 of a record's file format.
//!
//! A file starts with [`MAGIC`] and a [`Summary`]. Frames follow, each with a [`FrameHeader`], a [`Frame`] in postcard's
//! encoding, and a payload. A step's frame ends in a slot of fixed size, where its [`Outcome`] is written afterwards.
//! Each part has a CRC-32. Postcard is positional, so a change to any type here needs a new version.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::inode::{Stat, Version, Xattrs};

pub(crate) const MAGIC: &[u8] = b"capsule undo 2\n";
pub(crate) const SUMMARY_BYTES: usize = 16;
pub(crate) const FRAME_HEADER_BYTES: usize = 20;
pub(crate) const SLOT_BYTES: usize = 104;

/// The prefix of the temporary names that an undo creates in the user's directories.
pub(crate) const STAGING_PREFIX: &str = ".capsule-undo-";

pub(crate) fn is_staging_path(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(STAGING_PREFIX.as_bytes()))
}

/// Written when a record is finished. Until then it is the default.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// The final size of the file, which reveals a later truncation. It is 0 until then.
    pub file_size: u64,
    /// Whether any step changes something of the class [`DataClass::User`].
    pub has_user_data: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FrameHeader {
    pub body_length: u32,
    pub payload_length: u32,
    pub body_checksum: u32,
}

/// Identifies the author of a record.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Header {
    /// The capsule. It is empty for an undo.
    pub capsule: String,
    /// The principal that the changes were made for.
    pub principal: String,
    /// The workspace.
    #[serde(with = "path_bytes")]
    pub workspace: PathBuf,
    /// For an undo, the ids of the records that it reverses.
    pub undoes: Vec<String>,
    pub(crate) cell_id: Option<u64>,
    /// When the cell last went from idle to serving a call, in microseconds. A call shares this value with the
    /// background changes that follow it.
    pub(crate) call_group: Option<i64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame {
    Header(Header),
    /// The name of a call that was running during the steps that follow.
    Call(String),
    /// Every call so far has returned, and the record remains open.
    CallsEnded,
    /// One of the calls used the network.
    NetworkUsed,
    Step(Step),
    /// The content of a small file when the record was finished.
    FinalContent {
        stat: Stat,
        checksum: u32,
        location: BackupLocation,
    },
    /// The first version has the content of the second.
    VersionAlias(Version, Version),
    /// A file with this metadata is about to be hard-linked as the backup of this name.
    Linking(String, Stat),
    /// The undo has made all its changes. These backups are now the user's files, and remain to be unlinked.
    Committed(Vec<String>),
    /// As [`Self::Committed`], for an undo that failed and has reversed its own changes.
    RolledBack(Vec<String>),
    /// Later steps were not recorded, or were damaged. Only migrated records have this.
    Truncated,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    /// Microseconds since the Unix epoch. It orders the steps of concurrent records.
    pub time: i64,
    pub action: Action,
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    /// The inode of the intent's handle, before the step.
    pub before: Option<Stat>,
    pub class: DataClass,
    /// The bytes that the step destroys, unless an earlier step of the record has saved them.
    pub backup: Option<StoredBackup>,
    /// Those of an inode that is removed.
    pub xattrs: Option<Xattrs>,
    /// The backup that a created file is a hard link to.
    pub restored_from: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Action {
    Create,
    Link,
    Remove,
    RenameFrom(#[serde(with = "path_bytes")] PathBuf),
    /// Changes content, mode or times.
    Modify(WriteKind),
    /// The same, through a descriptor whose name is gone while the file has other hard links.
    ModifyUnlinked,
    /// Changes nothing. It records the state of a file that belongs to the same database as the next step's.
    Observe,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum WriteKind {
    Other,
    Append,
    /// An append to a file that the cell uses as a background log.
    LogAppend,
}

/// Determines whether a backup may be omitted or evicted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum DataClass {
    User,
    /// The cell created it, and nothing else has changed it.
    CellCreated,
    /// It is inside this cache or dependency directory.
    Regenerable(#[serde(with = "path_bytes")] PathBuf),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct StoredBackup {
    /// Where the bytes were in their file.
    pub range: Range<u64>,
    pub location: BackupLocation,
    /// `None` for a hard link to a large file, which is verified by its size and mtime.
    pub checksum: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum BackupLocation {
    /// The payload of the frame.
    Inline,
    /// A whole file, by its path relative to the journal's directory.
    File(String),
    /// The journal had no capacity for it.
    Omitted,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Outcome {
    /// The effect may or may not have happened. For a modification, these are the file's sizes without and with it.
    Pending(Option<(u64, u64)>),
    /// With the metadata of the inode afterwards, if it still has a name.
    Done(Option<Stat>),
    Failed,
}

/// Encodes `value` in exactly `N` bytes, of which the last four are a checksum.
pub(crate) fn encode_fixed<const N: usize>(value: &impl Serialize) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let (body, checksum) = bytes.split_at_mut(N - 4);
    postcard::to_slice(value, body).map_err(io::Error::other)?;
    checksum.copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    Ok(bytes)
}

/// Returns `None` if the checksum does not match.
pub(crate) fn decode_fixed<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (body, checksum) = bytes.split_last_chunk()?;
    (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then(|| postcard::from_bytes(body).ok())?
}

impl Frame {
    /// Appends the frame and its payload to `buffer`.
    pub fn encode(&self, payload: &[u8], buffer: &mut Vec<u8>) -> io::Result<()> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        let header = FrameHeader {
            body_length: body.len() as u32,
            payload_length: payload.len() as u32,
            body_checksum: crc32fast::hash(&body),
        };
        buffer.extend_from_slice(&encode_fixed::<FRAME_HEADER_BYTES>(&header)?);
        buffer.extend_from_slice(&body);
        buffer.extend_from_slice(payload);
        Ok(())
    }
}

/// Serializes a path as bytes. Serde's own implementation accepts only UTF-8.
pub(crate) mod path_bytes {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(path.as_os_str().as_bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| OsStr::from_bytes(bytes).into())
    }
}
