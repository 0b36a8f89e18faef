//! Reads and verifies one record.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;

use crate::content::{checksum_bytes, checksum_file, read_range};
use crate::error::invalid_data;
use crate::format::{
    Action, BackupLocation, DataClass, FRAME_HEADER_BYTES, Frame, FrameHeader, Header, MAGIC, Outcome,
    SLOT_BYTES, SUMMARY_BYTES, Step, StoredBackup, Summary, decode_fixed,
};
use crate::inode::{FileTime, Stat, Version};
use crate::store::{RecordName, Store};

/// The changes of one call, of calls that overlapped in one cell, of a cell between calls, or of an undo.
#[derive(Debug)]
pub struct Record {
    /// The id that the operator refers to it by.
    pub id: String,
    /// The time of its first change.
    pub time: Timestamp,
    /// Its author.
    pub header: Header,
    /// The names of its calls.
    pub calls: Vec<String>,
    /// Whether one of those used the network.
    pub used_network: bool,
    /// Whether it is still being written.
    pub is_running: bool,
    /// Whether an undo has reversed it.
    pub is_undone: bool,
    pub(crate) name: RecordName,
    pub(crate) is_finished: bool,
    /// Whether a call had not returned when the last frame was written.
    pub(crate) has_open_call: bool,
    pub(crate) is_truncated: bool,
    pub(crate) is_rolled_back: bool,
    /// The content of [`Frame::Committed`] or [`Frame::RolledBack`].
    pub(crate) consumed_backups: Option<Vec<String>>,
    /// The offset at which its last complete frame ends.
    pub(crate) length: u64,
    pub(crate) steps: Vec<RecordedStep>,
    pub(crate) final_contents: Vec<(Stat, Backup)>,
    pub(crate) version_aliases: Vec<(Version, Version)>,
    /// The contents of its [`Frame::Linking`] frames.
    pub(crate) linked_files: Vec<(String, Stat)>,
}

#[derive(Debug)]
pub(crate) struct RecordedStep {
    pub step: Step,
    pub backup: Option<Backup>,
    pub outcome: Outcome,
    pub slot_offset: u64,
}

/// A range of a file's content, as the journal has saved it.
#[derive(Debug, Clone)]
pub(crate) struct Backup {
    pub stored: StoredBackup,
    /// The record's file for an inline backup, or else the backup's own.
    pub path: Arc<Path>,
    /// Where the bytes start in that file.
    pub offset: u64,
    /// The mtime of the original file.
    pub mtime: FileTime,
    pub is_discardable: bool,
}

impl Backup {
    fn length(&self) -> u64 {
        self.stored.range.end - self.stored.range.start
    }

    /// The offsets in [`Self::path`] of the original file's `range`.
    pub fn locate_range(&self, range: &Range<u64>) -> Range<u64> {
        let start = self.offset + range.start - self.stored.range.start;
        start..start + range.end - range.start
    }

    pub fn read(&self, range: &Range<u64>) -> io::Result<Vec<u8>> {
        self.verify().map_err(invalid_data)?;
        read_range(&File::open(&self.path)?, self.locate_range(range))
    }

    /// The whole content of a file of `size` bytes, if this backup has it.
    pub fn read_whole_file(&self, size: u64) -> Option<Vec<u8>> {
        (self.stored.range == (0..size)).then(|| self.read(&self.stored.range).ok())?
    }

    /// Checks that the journal has exactly the saved bytes. The error completes "the journal's copy of PATH".
    pub fn verify(&self) -> Result<(), String> {
        let is_intact = || match (&self.stored.location, self.stored.checksum) {
            (BackupLocation::Inline, checksum) => {
                let bytes = read_range(&File::open(&self.path)?, self.locate_range(&self.stored.range))?;
                Ok(Some(checksum_bytes(&bytes)) == checksum)
            }
            (_, Some(checksum)) => {
                let file = File::open(&self.path)?;
                Ok(file.metadata()?.len() == self.length()
                    && checksum_file(&file, self.length())? == checksum)
            }
            (_, None) => {
                Stat::from_path(&self.path).map(|stat| (stat.size, stat.mtime) == (self.length(), self.mtime))
            }
        };
        match (self.stored.location != BackupLocation::Omitted).then(is_intact) {
            None => Err("did not fit in maxUndoBytes, or on the journal's disk".into()),
            Some(Ok(true)) => Ok(()),
            Some(Ok(false)) => Err("is damaged".into()),
            Some(Err(error)) => Err(format!("cannot be read: {error}")),
        }
    }
}

/// A frame, the offsets of its payload, and the content of its outcome slot if that is valid.
type DecodedFrame = (Frame, Range<u64>, Option<Outcome>);

/// Iterates over the frames of a record's file.
pub(crate) struct FrameReader<'a> {
    reader: BufReader<&'a File>,
    pub summary: Summary,
    offset: u64,
    file_size: u64,
}

impl<'a> FrameReader<'a> {
    pub fn new(mut file: &'a File) -> io::Result<Self> {
        file.rewind()?;
        let (mut reader, mut preamble) = (BufReader::new(file), [0; MAGIC.len() + SUMMARY_BYTES]);
        reader.read_exact(&mut preamble)?;
        let (magic, summary) = preamble.split_at(MAGIC.len());
        if magic != MAGIC {
            let (actual, expected) = (magic.escape_ascii(), MAGIC.escape_ascii());
            return Err(invalid_data(format!(
                "the file starts with \"{actual}\"; this build reads \"{expected}\""
            )));
        }
        let summary: Summary = decode_fixed(summary).ok_or_else(|| describe_damage(MAGIC.len() as u64))?;
        let file_size = file.metadata()?.len();
        if ![0, file_size].contains(&summary.file_size) {
            return Err(invalid_data(format!(
                "the file has {file_size} bytes; expected {}",
                summary.file_size
            )));
        }
        Ok(Self { reader, summary, offset: preamble.len() as u64, file_size })
    }

    pub fn read_header(&mut self) -> io::Result<Header> {
        match self.read_frame()? {
            Some((Frame::Header(header), ..)) => Ok(header),
            _ => Err(describe_damage(self.offset)),
        }
    }

    /// Returns `None` at the end of the file, where a crash may have left part of a frame.
    fn read_frame(&mut self) -> io::Result<Option<DecodedFrame>> {
        let (mut header, body_offset) = ([0; FRAME_HEADER_BYTES], self.offset + FRAME_HEADER_BYTES as u64);
        if body_offset > self.file_size {
            return Ok(None);
        }
        self.reader.read_exact(&mut header)?;
        let header: FrameHeader = decode_fixed(&header).ok_or_else(|| describe_damage(self.offset))?;
        let payload_offset = body_offset + u64::from(header.body_length);
        let payload = payload_offset..payload_offset + u64::from(header.payload_length);
        if payload.end > self.file_size {
            return Ok(None);
        }
        let mut body = vec![0; header.body_length as usize];
        self.reader.read_exact(&mut body)?;
        let frame = (crc32fast::hash(&body) == header.body_checksum)
            .then(|| postcard::from_bytes(&body).ok())
            .flatten()
            .ok_or_else(|| describe_damage(body_offset))?;
        self.reader.seek_relative(header.payload_length.into())?;
        let (mut slot, slot_length) =
            ([0; SLOT_BYTES], if matches!(frame, Frame::Step(_)) { SLOT_BYTES } else { 0 });
        if payload.end + slot_length as u64 > self.file_size {
            return Ok(None);
        }
        self.reader.read_exact(&mut slot[..slot_length])?;
        self.offset = payload.end + slot_length as u64;
        Ok(Some((frame, payload, decode_fixed(&slot[..slot_length]))))
    }
}

fn describe_damage(offset: u64) -> io::Error {
    invalid_data(format!("checksum mismatch at offset {offset}"))
}

impl Record {
    /// Reads the record `name` from `file`.
    pub(crate) fn read(store: &Store, name: &RecordName, file: &File) -> io::Result<Self> {
        let mut frames = FrameReader::new(file)?;
        let mut record = Self {
            id: name.id.clone(),
            time: name.time,
            header: frames.read_header()?,
            calls: Vec::new(),
            used_network: false,
            is_running: false,
            is_undone: false,
            name: name.clone(),
            is_finished: frames.summary.file_size > 0,
            has_open_call: false,
            is_truncated: false,
            is_rolled_back: false,
            consumed_backups: None,
            length: 0,
            steps: Vec::new(),
            final_contents: Vec::new(),
            version_aliases: Vec::new(),
            linked_files: Vec::new(),
        };
        let log_path: Arc<Path> = store.get_log_path(name).into();
        while let Some((frame, payload, outcome)) = frames.read_frame()? {
            let locate_backup = |stored: StoredBackup, stat: Stat, is_discardable| {
                let (path, offset) = match &stored.location {
                    BackupLocation::File(name) => (store.join(name).into(), 0),
                    _ => (log_path.clone(), payload.start),
                };
                Backup { stored, path, offset, mtime: stat.mtime, is_discardable }
            };
            match frame {
                Frame::Header(_) => return Err(describe_damage(payload.start)),
                Frame::Call(name) => {
                    record.calls.push(name);
                    record.has_open_call = true;
                }
                Frame::CallsEnded => record.has_open_call = false,
                Frame::NetworkUsed => record.used_network = true,
                Frame::FinalContent { stat, checksum, location } => {
                    let stored = StoredBackup { range: 0..stat.size, location, checksum: Some(checksum) };
                    record.final_contents.push((stat, locate_backup(stored, stat, true)));
                }
                Frame::VersionAlias(later, earlier) => record.version_aliases.push((later, earlier)),
                Frame::Linking(name, stat) => record.linked_files.push((name, stat)),
                Frame::Committed(names) => record.consumed_backups = Some(names),
                Frame::RolledBack(names) => {
                    (record.is_rolled_back, record.consumed_backups) = (true, Some(names))
                }
                Frame::Truncated => record.is_truncated = true,
                Frame::Step(mut step) => {
                    let outcome = match outcome {
                        Some(outcome) => outcome,
                        None if record.is_finished => return Err(describe_damage(payload.end)),
                        // A crash or a concurrent write can tear a slot.
                        None => Outcome::Pending(None),
                    };
                    let backup = step.backup.take().zip(step.before);
                    let backup = backup
                        .map(|(stored, stat)| locate_backup(stored, stat, step.class != DataClass::User));
                    record.steps.push(RecordedStep { step, backup, outcome, slot_offset: payload.end });
                }
            }
        }
        record.length = frames.offset;
        Ok(record)
    }

    /// Whether an undo wrote it.
    pub fn is_undo(&self) -> bool {
        !self.header.undoes.is_empty()
    }

    /// Whether an undo wrote it, stopped halfway, and has not been reversed.
    pub fn is_interrupted_undo(&self) -> bool {
        self.is_undo() && !self.is_finished && !self.is_running && !self.is_undone
    }

    /// Whether one of its calls has not returned yet.
    pub(crate) fn has_running_call(&self) -> bool {
        self.is_running && self.has_open_call
    }

    /// The steps that changed something.
    pub(crate) fn list_effective_steps(&self) -> impl Iterator<Item = &Step> {
        let completed = self.steps.iter().filter(|recorded| matches!(recorded.outcome, Outcome::Done(_)));
        completed.map(|recorded| &recorded.step).filter(|step| step.action != Action::Observe)
    }

    /// Every path that a step names.
    pub(crate) fn list_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.steps.iter().flat_map(|RecordedStep { step, .. }| {
            let source = if let Action::RenameFrom(from) = &step.action { Some(from) } else { None };
            source.into_iter().chain([&step.path])
        })
    }
}
