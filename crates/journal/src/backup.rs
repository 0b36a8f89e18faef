//! Saves the bytes that a step destroys: in the record's file, as a hard link, or as a copy.

use std::fs::File;
use std::io;
use std::ops::Range;

use capsule_os::open_files::has_writer;
use capsule_os::paths::{by_handle, create_private};
use rustix::fs::{AtFlags, CWD};

use crate::content::{checksum_bytes, checksum_file, copy_data, find_data_ranges, read_range};
use crate::error::RecordError;
use crate::format::{BackupLocation, Frame, StoredBackup};
use crate::inode::{Handle, Stat, open_for_reading, read_content};
use crate::log::LogWriter;
use crate::quota::{Charge, Quota};
use crate::store::{DISCARDABLE_BACKUPS, LINK_EXTENSION, RecordName, USER_BACKUPS, remove_path};

/// The largest backup that is stored in the record's own file.
pub(crate) const MAX_INLINE_BYTES: u64 = 256 << 10;
/// A link keeps the inode alive, so a watcher of the file gets no `IN_DELETE_SELF`. A record therefore copies its
/// first small files, up to this total.
const PREFERRED_INLINE_BYTES: u64 = 1 << 20;
/// How many linked bytes one record reads to compute checksums.
const MAX_CHECKSUMMED_LINK_BYTES: u64 = 256 << 20;

/// What to save.
pub(crate) struct BackupRequest<'a> {
    pub handle: &'a Handle,
    pub stat: &'a Stat,
    pub range: Range<u64>,
    pub is_discardable: bool,
    /// Whether the inode is about to lose its last name.
    pub is_last_link: bool,
    /// The name to link it under, if that directory still exists.
    pub preferred_name: Option<&'a str>,
}

/// A backup, with the payload for its frame.
pub(crate) type SavedBackup = (StoredBackup, Vec<u8>);

/// Writes the backups of one record.
pub(crate) struct BackupWriter {
    pub quota: Quota,
    /// Unused bytes that the quota has accounted for. An inline backup that fits needs no further reservation.
    pub reserved_inline_bytes: u64,
    record_name: RecordName,
    /// An undo links whenever it can, so that it needs no space and can roll back to the same inodes.
    is_undo: bool,
    inline_user_bytes: u64,
    inline_discardable_bytes: u64,
    linked_bytes: u64,
    checksummed_link_bytes: u64,
    file_count: u64,
}

impl BackupWriter {
    pub fn new(quota: Quota, record_name: RecordName, is_undo: bool) -> Self {
        Self {
            quota,
            reserved_inline_bytes: 0,
            record_name,
            is_undo,
            inline_user_bytes: 0,
            inline_discardable_bytes: 0,
            linked_bytes: 0,
            checksummed_link_bytes: 0,
            file_count: 0,
        }
    }

    pub fn save(
        &mut self,
        request: &BackupRequest<'_>,
        log: &mut LogWriter,
    ) -> Result<SavedBackup, RecordError> {
        let BackupRequest { handle, stat, ref range, is_discardable, is_last_link, .. } = *request;
        if !stat.is_regular_file() {
            return Ok(create_inline_backup(0, read_content(handle, stat)?));
        }
        let (length, source) = (range.end - range.start, open_for_reading(handle));
        let is_small = length <= MAX_INLINE_BYTES;
        // Only a link preserves the owner of another user's file.
        let prefers_inline = is_small
            && !self.is_undo
            && stat.owner.0 == rustix::process::geteuid().as_raw()
            && match is_discardable {
                true => self.has_inline_allowance(length),
                false => self.inline_user_bytes + length <= PREFERRED_INLINE_BYTES,
            };
        // A process that has the file open for writing could change it after the deletion.
        let is_linkable = || is_last_link && !source.as_ref().is_ok_and(has_writer);
        if !prefers_inline
            && is_linkable()
            && let Some(backup) = self.link_file(request, source.as_ref().ok(), log)?
        {
            return Ok(backup);
        }
        let copy = match &source {
            Ok(source) => self.copy_range(request, source),
            Err(error) => Err(io::Error::new(error.kind(), format!("cannot read the file: {error}")).into()),
        };
        match copy {
            Err(error) if prefers_inline && is_linkable() => {
                self.link_file(request, source.as_ref().ok(), log)?.ok_or(error)
            }
            result => result,
        }
    }

    /// Inline data cannot be evicted separately, so a record holds only a little that is discardable.
    fn has_inline_allowance(&self, length: u64) -> bool {
        self.inline_discardable_bytes + length <= MAX_INLINE_BYTES.min(self.quota.retention.max_bytes / 1024)
    }

    fn copy_range(&mut self, request: &BackupRequest<'_>, source: &File) -> Result<SavedBackup, RecordError> {
        let (range, is_discardable) = (request.range.clone(), request.is_discardable);
        let length = range.end - range.start;
        let data_bytes = match request.stat.allocated_bytes >= request.stat.size {
            true => length,
            false => {
                find_data_ranges(source, range.clone())?.iter().map(|range| range.end - range.start).sum()
            }
        };
        let is_inline = data_bytes == length
            && length <= MAX_INLINE_BYTES
            && (!is_discardable || self.has_inline_allowance(length));
        if is_inline {
            match self.reserved_inline_bytes.checked_sub(length) {
                Some(remaining_bytes) => self.reserved_inline_bytes = remaining_bytes,
                None => {
                    self.quota.reserve(if is_discardable { Charge::Steps } else { Charge::Copy }, length)?
                }
            }
            *if is_discardable { &mut self.inline_discardable_bytes } else { &mut self.inline_user_bytes } +=
                length;
            return Ok(create_inline_backup(range.start, read_range(source, range)?));
        }
        let charge = if is_discardable { Charge::Discardable } else { Charge::Copy };
        self.quota.reserve(charge, data_bytes.next_multiple_of(4096))?;
        let name = self.generate_name(is_discardable, "")?;
        let write_copy = || {
            let copy = self.quota.store.open_file(&name)?;
            copy.set_len(length)?;
            copy_data(source, range.clone(), &copy, 0)?;
            checksum_file(&copy, length)
        };
        let checksum = write_copy().inspect_err(|_| _ = remove_path(&self.quota.store.join(&name)))?;
        Ok((
            StoredBackup { range, location: BackupLocation::File(name), checksum: Some(checksum) },
            Vec::new(),
        ))
    }

    /// Returns `None` if the file cannot be linked.
    fn link_file(
        &mut self,
        BackupRequest { handle, stat, is_discardable, preferred_name, .. }: &BackupRequest<'_>,
        source: Option<&File>,
        log: &mut LogWriter,
    ) -> io::Result<Option<SavedBackup>> {
        // An undo's links replace those that it consumes, so the journal's earlier links do not count against it.
        let record_bytes = if self.is_undo { u64::MAX } else { self.linked_bytes };
        let charge = if *is_discardable { Charge::Discardable } else { Charge::Link { record_bytes } };
        if Stat::from_handle(log.file())?.id.0 != stat.id.0
            || self.quota.reserve(charge, stat.allocated_bytes).is_err()
        {
            return Ok(None);
        }
        let is_unused_name = |name: &&str| {
            let path = self.quota.store.join(name);
            !path.exists() && path.parent().is_some_and(std::path::Path::exists)
        };
        let name = match preferred_name.filter(is_unused_name) {
            Some(name) => name.to_owned(),
            None => self.generate_name(*is_discardable, &format!(".{LINK_EXTENSION}"))?,
        };
        let is_within_checksum_limit =
            self.checksummed_link_bytes + stat.allocated_bytes <= MAX_CHECKSUMMED_LINK_BYTES;
        let source = source.filter(|_| is_within_checksum_limit && !is_discardable);
        let checksum = source.map(|source| checksum_file(source, stat.size)).transpose()?;
        self.checksummed_link_bytes += source.map_or(0, |_| stat.allocated_bytes);
        log.append(&Frame::Linking(name.clone(), **stat), &[])?;
        if rustix::fs::linkat(
            CWD,
            by_handle(handle),
            CWD,
            self.quota.store.join(&name),
            AtFlags::SYMLINK_FOLLOW,
        )
        .is_err()
        {
            return Ok(None);
        }
        self.linked_bytes += if *is_discardable { 0 } else { stat.allocated_bytes };
        Ok(Some((
            StoredBackup { range: 0..stat.size, location: BackupLocation::File(name), checksum },
            Vec::new(),
        )))
    }

    /// Returns an unused name in one of the record's backup directories, and creates that directory.
    fn generate_name(&mut self, is_discardable: bool, suffix: &str) -> io::Result<String> {
        let directory =
            self.record_name.format(Some(if is_discardable { DISCARDABLE_BACKUPS } else { USER_BACKUPS }));
        create_private(&self.quota.store.join(&directory))?;
        // The time keeps a resumed undo from reusing a name.
        self.file_count += 1;
        Ok(format!("{directory}/{}-{}{suffix}", jiff::Timestamp::now().as_microsecond(), self.file_count))
    }
}

fn create_inline_backup(offset: u64, bytes: Vec<u8>) -> SavedBackup {
    let (range, checksum) = (offset..offset + bytes.len() as u64, Some(checksum_bytes(&bytes)));
    (StoredBackup { range, location: BackupLocation::Inline, checksum }, bytes)
}
