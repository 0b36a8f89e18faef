//! Converts records from format version 1, which had no checksums and no ctimes, to the current format.
//!
//! A version 1 file starts with [`MAGIC_V1`]. Each frame has the lengths of its body and payload, the body in postcard's
//! encoding, and the payload. A step's frame ends in a slot whose last byte is 0 (pending), 1 (done) or 2 (failed).

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::ops::Range;
use std::path::PathBuf;

use serde::Deserialize;

use crate::content::{checksum_bytes, checksum_file};
use crate::error::invalid_data;
use crate::format::{
    Action, BackupLocation, DataClass, Frame, Header, Outcome, Step, StoredBackup, WriteKind, path_bytes,
};
use crate::inode::{FileId, FileTime, Stat};
use crate::log::LogWriter;
use crate::store::{RecordName, Store, USER_BACKUPS, hash_workspace};

const MAGIC_V1: &[u8] = b"capsule undo 1\n";
const SLOT_BYTES_V1: usize = 80;

#[derive(Deserialize)]
struct PathV1(#[serde(with = "path_bytes")] PathBuf);

#[derive(Deserialize)]
enum FrameV1 {
    Header { capsule: String, principal: String, workspace: PathV1, undoes: Vec<String> },
    Call(String),
    NetworkUsed,
    Step { action: ActionV1, path: PathV1, before: Option<StatV1>, backup: BackupV1 },
    FinalContent(StatV1),
    Truncated,
    Finished,
}

#[derive(Deserialize)]
enum ActionV1 {
    Create,
    Link,
    Remove,
    RenameFrom(PathV1),
    Modify,
    ModifyUnlinked,
}

#[derive(Deserialize)]
enum BackupV1 {
    None,
    Inline { offset: u64 },
    File { range: Range<u64>, number: u64 },
    Omitted { _reason: String },
}

#[derive(Deserialize)]
struct StatV1 {
    id: FileId,
    link_count: u64,
    owner: (u32, u32),
    mode: u32,
    size: u64,
    mtime: FileTime,
}

impl From<StatV1> for Stat {
    fn from(StatV1 { id, link_count, owner, mode, size, mtime }: StatV1) -> Self {
        Self { id, link_count, owner, mode, size, allocated_bytes: size, mtime, ctime: None }
    }
}

/// Migrates the records of one journal, the oldest first.
pub(crate) struct Migration<'a> {
    store: &'a Store,
    /// The workspace of each record that has been migrated, by its id.
    workspaces: HashMap<String, PathBuf>,
}

impl<'a> Migration<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, workspaces: HashMap::new() }
    }

    /// Replaces the version 1 record `name`. After an error the original remains.
    pub fn migrate_record(&mut self, name: &RecordName) -> io::Result<()> {
        let path = self.store.get_log_path(name);
        let file = File::open(&path)?;
        file.try_lock()
            .map_err(|_| io::Error::other("a process of an earlier release is still writing it"))?;
        let (mut reader, mut magic, metadata) = (BufReader::new(&file), Vec::new(), file.metadata()?);
        reader.by_ref().take(MAGIC_V1.len() as u64).read_to_end(&mut magic)?;
        if !MAGIC_V1.starts_with(&magic) {
            return Err(invalid_data(format!("the file starts with \"{}\"", magic.escape_ascii())));
        }
        let header = match read_frame(&mut reader)? {
            Some((FrameV1::Header { capsule, principal, workspace, undoes }, ..)) => {
                // An undo now belongs to the outermost workspace of the records that it reverses.
                let undone = undoes.iter().filter_map(|id| self.workspaces.get(id));
                let workspace = undone.chain([&workspace.0]).min().cloned().unwrap_or_default();
                Header { capsule, principal, workspace, undoes, ..Header::default() }
            }
            Some(_) => return Err(invalid_data("the first frame is not a header".into())),
            // Its writer was killed before it recorded anything.
            None => return fs::remove_file(path),
        };
        self.workspaces.insert(name.id.clone(), header.workspace.clone());
        let is_undo = !header.undoes.is_empty();
        let new_name = RecordName { workspace_key: Some(hash_workspace(&header.workspace)), ..name.clone() };
        LogWriter::create(self.store, &new_name, header, |log| {
            let mut convert_frames = || {
                while let Some((frame, payload, outcome)) = read_frame(&mut reader)? {
                    self.convert_frame(name, frame, &payload, outcome, is_undo, log)?;
                }
                io::Result::Ok(())
            };
            match convert_frames() {
                Err(error) if error.kind() == ErrorKind::InvalidData => log.append(&Frame::Truncated, &[])?,
                result => result?,
            }
            // Recovery derives a deadline from the mtime, and finishes the record.
            log.file().set_len(log.length())?;
            log.file().set_modified(metadata.modified()?)?;
            log.file().sync_data()
        })?;
        fs::remove_file(path)
    }

    fn convert_frame(
        &self,
        name: &RecordName,
        frame: FrameV1,
        payload: &[u8],
        outcome: Outcome,
        is_undo: bool,
        log: &mut LogWriter,
    ) -> io::Result<()> {
        let frame = match frame {
            FrameV1::Header { .. } => return Err(invalid_data("the file has a second header".into())),
            FrameV1::Call(name) => Frame::Call(name),
            FrameV1::NetworkUsed => Frame::NetworkUsed,
            FrameV1::Truncated => Frame::Truncated,
            FrameV1::Finished if is_undo => Frame::Committed(Vec::new()),
            FrameV1::Finished => Frame::CallsEnded,
            FrameV1::FinalContent(stat) => Frame::FinalContent {
                stat: stat.into(),
                checksum: checksum_bytes(payload),
                location: BackupLocation::Inline,
            },
            FrameV1::Step { action, path, before, backup } => {
                let before = before.map(Stat::from);
                let step = Step {
                    time: name.time.as_microsecond(),
                    action: match action {
                        ActionV1::Create => Action::Create,
                        ActionV1::Link => Action::Link,
                        ActionV1::Remove => Action::Remove,
                        ActionV1::RenameFrom(from) => Action::RenameFrom(from.0),
                        ActionV1::Modify => Action::Modify(WriteKind::Other),
                        ActionV1::ModifyUnlinked => Action::ModifyUnlinked,
                    },
                    path: path.0,
                    before,
                    class: DataClass::User,
                    backup: self.convert_backup(name, backup, payload, before.map_or(0, |stat| stat.size))?,
                    xattrs: None,
                    restored_from: None,
                };
                return log.append_step(step, payload, outcome).map(drop);
            }
        };
        log.append(&frame, payload)
    }

    fn convert_backup(
        &self,
        name: &RecordName,
        backup: BackupV1,
        payload: &[u8],
        file_size: u64,
    ) -> io::Result<Option<StoredBackup>> {
        let (range, location, checksum) = match backup {
            BackupV1::None => return Ok(None),
            BackupV1::Omitted { .. } => (0..file_size, BackupLocation::Omitted, None),
            BackupV1::Inline { offset } => {
                (offset..offset + payload.len() as u64, BackupLocation::Inline, Some(checksum_bytes(payload)))
            }
            BackupV1::File { range, number } => {
                let name = format!("{}/{number}", name.format(Some(USER_BACKUPS)));
                let checksum = match File::open(self.store.join(&name)) {
                    Err(error) if error.kind() == ErrorKind::NotFound => None,
                    result => Some(checksum_file(&result?, range.end - range.start)?),
                };
                (range, BackupLocation::File(name), checksum)
            }
        };
        Ok(Some(StoredBackup { range, location, checksum }))
    }
}

/// Returns the next frame with its payload and outcome, or `None` if the file ends before the frame does.
fn read_frame(reader: &mut impl Read) -> io::Result<Option<(FrameV1, Vec<u8>, Outcome)>> {
    let mut read_bytes = |length: usize| {
        let mut bytes = Vec::new();
        reader
            .by_ref()
            .take(length as u64)
            .read_to_end(&mut bytes)
            .map(|count| (count == length).then_some(bytes))
    };
    let decode_error = |error| invalid_data(format!("cannot decode a frame of format version 1: {error}"));
    let Some(lengths) = read_bytes(8)? else { return Ok(None) };
    let get_length = |index: usize| u32::from_le_bytes(lengths.as_chunks().0[index]) as usize;
    let Some((body, payload)) = read_bytes(get_length(0))?.zip(read_bytes(get_length(1))?) else {
        return Ok(None);
    };
    let frame = postcard::from_bytes(&body).map_err(decode_error)?;
    let Some(slot) = read_bytes(if matches!(frame, FrameV1::Step { .. }) { SLOT_BYTES_V1 } else { 0 })?
    else {
        return Ok(None);
    };
    let outcome = match slot.last() {
        None | Some(0) => Outcome::Pending(None),
        Some(1) => Outcome::Done(
            postcard::from_bytes::<Option<StatV1>>(&slot).map_err(decode_error)?.map(Into::into),
        ),
        Some(_) => Outcome::Failed,
    };
    Ok(Some((frame, payload, outcome)))
}
