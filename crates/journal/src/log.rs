//! Appends frames to a record's file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use capsule_os::paths::by_handle;
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::format::{Frame, Header, MAGIC, Outcome, SLOT_BYTES, SUMMARY_BYTES, Step, Summary, encode_fixed};
use crate::inode::Stat;
use crate::store::{RecordName, Store, TEMPORARY_EXTENSION};

/// A record's file, which is locked for as long as this exists.
#[derive(Debug)]
pub(crate) struct LogWriter {
    file: File,
    length: u64,
}

/// A record's file that has no name and no header yet. Creating it between calls keeps that cost out of the next one.
#[derive(Debug)]
pub(crate) struct SpareLog(LogWriter);

impl SpareLog {
    /// Fails on a file system without `O_TMPFILE`.
    pub fn create(store: &Store) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(store.join(""), flags, Mode::RUSR | Mode::WUSR)?);
        file.lock()?;
        let mut log = LogWriter { file, length: 0 };
        log.append_preamble().map(|()| Self(log))
    }

    /// Makes it the record `name`.
    pub fn link(self, store: &Store, name: &RecordName, header: Header) -> io::Result<LogWriter> {
        let Self(mut log) = self;
        log.append(&Frame::Header(header), &[])?;
        rustix::fs::linkat(
            CWD,
            by_handle(&log.file),
            CWD,
            store.get_log_path(name),
            AtFlags::SYMLINK_FOLLOW,
        )?;
        Ok(log)
    }
}

impl LogWriter {
    /// Creates the record `name`. It becomes visible once its header is written, and `initialize` has returned.
    pub fn create(
        store: &Store,
        name: &RecordName,
        header: Header,
        initialize: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<Self> {
        let temporary_name = name.format(Some(TEMPORARY_EXTENSION));
        let mut log = Self { file: store.lock_file(&temporary_name)?, length: 0 };
        let temporary_path = store.join(&temporary_name);
        log.append_preamble()
            .and_then(|()| log.append(&Frame::Header(header), &[]))
            .and_then(|()| initialize(&mut log))
            .and_then(|()| fs::rename(&temporary_path, store.get_log_path(name)))
            .inspect_err(|_| _ = fs::remove_file(&temporary_path))?;
        Ok(log)
    }

    /// Continues `file`, which the caller has locked, after its last complete frame. That ends at `length`.
    pub fn resume(file: File, length: u64) -> io::Result<Self> {
        if file.metadata()?.len() != length {
            file.set_len(length)?;
        }
        Ok(Self { file, length })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Allocates disk space for `byte_count` more bytes, where the file system supports that.
    pub fn preallocate(&self, byte_count: u64) -> io::Result<()> {
        match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.length, byte_count) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            result => Ok(result?),
        }
    }

    pub fn append(&mut self, frame: &Frame, payload: &[u8]) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame.encode(payload, &mut bytes)?;
        self.append_bytes(&bytes)
    }

    /// Returns the offset of the step's outcome slot.
    pub fn append_step(&mut self, step: Step, payload: &[u8], outcome: Outcome) -> io::Result<u64> {
        let mut bytes = Vec::with_capacity(payload.len() + 512);
        Frame::Step(step).encode(payload, &mut bytes)?;
        bytes.extend_from_slice(&encode_fixed::<SLOT_BYTES>(&outcome)?);
        self.append_bytes(&bytes).map(|()| self.length - SLOT_BYTES as u64)
    }

    /// Records that `later` has the content of `earlier`.
    pub fn append_alias(&mut self, later: &Stat, earlier: &Stat) -> io::Result<()> {
        let versions = later.version().zip(earlier.version()).filter(|(later, earlier)| later != earlier);
        versions.map_or(Ok(()), |(later, earlier)| self.append(&Frame::VersionAlias(later, earlier), &[]))
    }

    fn append_preamble(&mut self) -> io::Result<()> {
        self.append_bytes(&[MAGIC, &encode_fixed::<SUMMARY_BYTES>(&Summary::default())?].concat())
    }

    fn append_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        // After a short write, the next frame must not be followed by the remainder of this one.
        self.file.write_all_at(bytes, self.length).inspect_err(|_| _ = self.file.set_len(self.length))?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    pub fn write_outcome(&self, slot_offset: u64, outcome: Outcome) -> io::Result<()> {
        self.file.write_all_at(&encode_fixed::<SLOT_BYTES>(&outcome)?, slot_offset)
    }

    /// Marks the record as finished. No step may be pending.
    pub fn finish(&self, has_user_data: bool) -> io::Result<()> {
        let summary = Summary { file_size: self.length, has_user_data };
        self.file.write_all_at(&encode_fixed::<SUMMARY_BYTES>(&summary)?, MAGIC.len() as u64)
    }
}
