//! Reading and changing a file that a guest has open.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use capsule_journal::OpenFileGuard;
use capsule_policy::gate::Access;
use parking_lot::Mutex;
use rustix::fs::Timespec;
use rustix::io::Errno;

use super::apply::Change;
use super::changes::check_mode;
use super::resolve::Node;
use super::{Attributes, Follow, Handle, Location, OpenOptions, TimeUpdate, never};
use crate::{Broker, Refusal};

pub(super) const ONLY_GROWS: &str = "the reflog of HEAD is only added to, so that no commit is lost";

/// A regular file that the gate let a guest open.
#[derive(Debug)]
pub struct File {
    pub(super) broker: Arc<Broker>,
    /// What is read and written.
    pub(super) content: Handle,
    /// The file on the disk, which is `content` unless that is a filtered copy.
    pub(super) original: Handle,
    /// Where it was opened.
    pub(super) at: Location,
    pub(super) options: OpenOptions,
    pub(super) is_append_only: bool,
    /// How many names it had when they were last found to be writable, or 0 if they have not been.
    pub(super) checked_names: AtomicU64,
    /// Its ctime when its content was last found to be readable.
    pub(super) scanned_ctime: Mutex<Timespec>,
    pub(super) open_file_guard: OpenFileGuard,
}

impl File {
    /// How it was opened.
    pub fn options(&self) -> OpenOptions {
        self.options
    }

    /// The file itself.
    pub fn handle(&self) -> &Handle {
        &self.original
    }

    /// Its attributes now.
    pub fn attributes(&self) -> Result<Attributes, Refusal> {
        let own = self.content.attributes()?;
        match Arc::ptr_eq(&self.content.0, &self.original.0) {
            true => Ok(own),
            false => Ok(Attributes { size: own.size, ..self.original.attributes()? }),
        }
    }

    /// Up to `length` bytes from `offset`; none at the end of the file.
    pub fn read_at(&self, offset: u64, length: usize) -> Result<Vec<u8>, Refusal> {
        self.broker.live()?;
        if !self.options.read {
            return Err(Errno::BADF.into());
        }
        let mut bytes = Vec::with_capacity(length);
        rustix::io::pread(&self.content, rustix::buffer::spare_capacity(&mut bytes), offset)?;
        bytes.truncate(length);
        self.check_changed_content()?;
        self.trace("read-chunk", bytes.len());
        Ok(bytes)
    }

    /// Fails if another program has saved a credential in the file since it was opened.
    fn check_changed_content(&self) -> Result<(), Refusal> {
        let attributes = self.original.attributes()?;
        if *self.scanned_ctime.lock() != attributes.changed {
            let node = Node { handle: self.original.clone(), attributes };
            self.broker.refusing("read-file", &self.at, self.broker.check_content(&self.at.path, &node))?;
            *self.scanned_ctime.lock() = attributes.changed;
        }
        Ok(())
    }

    /// Writes all of `bytes` at `offset`.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<(), Refusal> {
        let size = self.before_change()?.size;
        if self.is_append_only {
            return if offset == size { self.append(bytes) } else { Err(self.refuse(ONLY_GROWS)) };
        }
        self.broker
            .apply(&self.at, Change::Write(&self.content, Some(offset), bytes))
            .map(|()| self.trace("write-chunk", bytes.len()))
    }

    /// Writes all of `bytes` at the end, wherever other writers have left that.
    pub fn append(&self, bytes: &[u8]) -> Result<(), Refusal> {
        self.before_change()?;
        self.broker
            .apply(&self.at, Change::Write(&self.content, None, bytes))
            .map(|()| self.trace("write-chunk", bytes.len()))
    }

    fn trace(&self, operation: &str, bytes: usize) {
        self.broker.trace_bytes(
            crate::audit::Area::Fs,
            operation,
            || self.at.path.display().to_string(),
            bytes,
        );
    }

    /// Cuts or extends it to `size` bytes.
    pub fn set_size(&self, size: u64) -> Result<(), Refusal> {
        if self.is_append_only {
            return Err(self.refuse(ONLY_GROWS));
        }
        self.before_change()?;
        self.broker.apply(&self.at, Change::Resize(&self.content, size))
    }

    /// Sets its times, which needs a write grant however it was opened.
    pub fn set_times(&self, accessed: TimeUpdate, modified: TimeUpdate) -> Result<(), Refusal> {
        if !self.options.write {
            return self.broker.set_times(self.original.location()?, Follow::No, accessed, modified);
        }
        self.before_change()?;
        self.broker.apply(&self.at, Change::SetTimes(&self.content, accessed, modified))
    }

    /// Sets its permissions, which needs a write grant however it was opened.
    pub fn set_mode(&self, mode: u32) -> Result<(), Refusal> {
        // With no name left, there is no path for the gate to judge.
        if !self.options.write || self.content.attributes()?.links > 0 {
            return self.broker.set_mode(self.original.location()?, mode);
        }
        self.broker.refusing("fs-chmod", &self.at, check_mode(&self.at.path, false, 0, mode))?;
        self.broker.apply(&self.at, Change::SetMode(&self.content, mode))
    }

    /// Waits until what was written is on the disk.
    pub fn sync(&self) -> Result<(), Refusal> {
        Ok(rustix::fs::fsync(&self.content)?)
    }

    /// Records that a change to it cannot be made, and returns what the guest is to see.
    pub fn refuse(&self, why: &'static str) -> Refusal {
        self.broker.refused("write-file", &self.at, never(Access::Write, &self.at.path, why))
    }

    pub(super) fn before_change(&self) -> Result<Attributes, Refusal> {
        const SET_ID: u32 = 0o6000;
        self.broker.live()?;
        if !self.options.write {
            return Err(Errno::BADF.into());
        }
        let attributes = self.attributes()?;
        if attributes.links > self.checked_names.load(Ordering::Relaxed) {
            let checked = self.broker.check_names(&self.at.path, &self.content);
            self.checked_names
                .store(self.broker.refusing("write-file", &self.at, checked)?, Ordering::Relaxed);
        }
        // The kernel leaves these bits in place when it is root that writes.
        if attributes.mode & SET_ID != 0 {
            self.broker.apply(&self.at, Change::SetMode(&self.content, attributes.mode & !SET_ID))?;
        }
        Ok(attributes)
    }
}
