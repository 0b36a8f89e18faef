//! Bounds the journal's size and age, and decides what is evicted.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use capsule_policy::Settings;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::error::{RecordError, SpaceLimit};
use crate::format::{decode_fixed, encode_fixed};
use crate::inode::get_free_bytes;
use crate::record::FrameReader;
use crate::store::{
    DISCARDABLE_BACKUPS, LINK_EXTENSION, RecordName, Store, UNDO_LOCK, USER_BACKUPS, remove_path,
};

/// A record with the user's data is not evicted before this age. A change that needs its space is refused instead.
const PROTECTED_AGE: SignedDuration = SignedDuration::from_hours(24);
/// Each record counts as at least this fraction of `maxUndoBytes`, which bounds their number.
const MAX_RECORD_COUNT: u64 = 1 << 16;
/// How far the steps themselves may take the journal past `maxUndoBytes`.
const STEP_ALLOWANCE_BYTES: u64 = 64 << 20;
/// The minimum time between two sweeps while the journal remains over its limit.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// The same, for a request that is refused otherwise.
const URGENT_SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const USAGE_FILE: &str = "quota";
const USAGE_BYTES: usize = 48;

/// How much the journal keeps, and for how long.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retention {
    pub(crate) max_bytes: u64,
    max_age: SignedDuration,
}

impl From<&Settings> for Retention {
    fn from(settings: &Settings) -> Self {
        let seconds = settings.max_undo_days.saturating_mul(86_400).try_into().unwrap_or(i64::MAX);
        Self { max_bytes: settings.max_undo_bytes, max_age: SignedDuration::from_secs(seconds) }
    }
}

impl Retention {
    /// Deletes nothing. It stands in while the settings are unknown.
    pub const UNLIMITED: Self = Self { max_bytes: u64::MAX >> 8, max_age: SignedDuration::MAX };

    /// Whether changes are recorded at all.
    pub fn is_enabled(self) -> bool {
        self.max_bytes > 0 && !self.max_age.is_zero()
    }

    /// Records up to this time have expired.
    fn get_expiry_cutoff(self) -> Timestamp {
        match self.is_enabled() {
            true => Timestamp::now().checked_sub(self.max_age).unwrap_or(Timestamp::MIN),
            false => Timestamp::MAX,
        }
    }

    pub(crate) fn get_minimum_record_bytes(self) -> u64 {
        (self.max_bytes / MAX_RECORD_COUNT).clamp(4096, 1 << 20)
    }
}

/// A use of the journal's space.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Charge {
    /// A record's frames.
    Steps,
    /// A copy of the user's data.
    Copy,
    /// A hard link to a deleted file of the user's, by a record that has linked this many bytes so far.
    Link { record_bytes: u64 },
    /// A copy of discardable data, or a hard link to it.
    Discardable,
}

/// Allocated bytes. The shared total is an estimate between sweeps, each of which measures it again.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Usage {
    /// Records' files, and copies of the user's data.
    copied: u64,
    linked: u64,
    discardable: u64,
    /// When a sweep last failed to bring the journal under its limit, in microseconds.
    exhausted_at: i64,
}

impl Usage {
    fn total(&self) -> u64 {
        self.copied + self.linked + self.discardable
    }

    /// Whether `byte_count` more bytes may be added without evicting anything.
    fn check_capacity(
        &self,
        charge: Charge,
        byte_count: u64,
        max_bytes: u64,
        free_bytes: u64,
    ) -> Result<(), SpaceLimit> {
        let remaining_bytes = free_bytes.saturating_sub(byte_count);
        let (is_within_setting, is_within_disk) = match charge {
            Charge::Steps => {
                (self.copied + byte_count <= max_bytes.saturating_add(STEP_ALLOWANCE_BYTES), true)
            }
            // Copies take at most nine tenths of the space that would be free without them.
            Charge::Copy => {
                (self.copied + byte_count <= max_bytes, (self.copied + byte_count) / 9 < remaining_bytes)
            }
            // A link allocates nothing, but the links of earlier records must not occupy most of the disk.
            Charge::Link { record_bytes } => (true, self.linked.saturating_sub(record_bytes) <= free_bytes),
            Charge::Discardable => {
                (self.total() + byte_count <= max_bytes, self.discardable + byte_count <= remaining_bytes)
            }
        };
        match (is_within_setting, is_within_disk) {
            (false, _) => Err(SpaceLimit::MaxUndoBytes(max_bytes)),
            (_, false) => Err(SpaceLimit::DiskSpace(free_bytes)),
            _ => Ok(()),
        }
    }

    fn add(&mut self, charge: Charge, byte_count: u64) {
        match charge {
            Charge::Steps | Charge::Copy => self.copied += byte_count,
            Charge::Link { .. } => self.linked += byte_count,
            Charge::Discardable => self.discardable += byte_count,
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Quota {
    pub store: Store,
    pub retention: Retention,
}

impl Quota {
    /// Whether a request could succeed without evicting anything.
    pub fn has_capacity(&self, charge: Charge, byte_count: u64) -> io::Result<bool> {
        let (file, usage) = self.lock_usage()?;
        Ok(usage.check_capacity(charge, byte_count, self.retention.max_bytes, get_free_bytes(&file)?).is_ok())
    }

    /// Accounts for the minimum size of a new record. Returns whether those bytes may hold copies of the user's data.
    pub fn reserve_record(&self) -> Result<bool, RecordError> {
        let (usage, free_bytes) =
            self.update_usage(Charge::Steps, self.retention.get_minimum_record_bytes())?;
        Ok(usage.check_capacity(Charge::Copy, 0, self.retention.max_bytes, free_bytes).is_ok())
    }

    /// Accounts for `byte_count` more bytes, and evicts older data if that is necessary and permitted.
    pub fn reserve(&self, charge: Charge, byte_count: u64) -> Result<(), RecordError> {
        self.update_usage(charge, byte_count).map(drop)
    }

    /// Returns the new usage, and the disk space that remains once the bytes are written.
    fn update_usage(&self, charge: Charge, byte_count: u64) -> Result<(Usage, u64), RecordError> {
        let ((file, mut usage), max_bytes) = (self.lock_usage()?, self.retention.max_bytes);
        let mut free_bytes = get_free_bytes(&file)?;
        let is_under_pressure = usage.total() + byte_count > max_bytes
            || usage.discardable > free_bytes
            || usage.check_capacity(charge, byte_count, max_bytes, free_bytes).is_err();
        // Evicting for a request that can never succeed would only destroy history.
        let is_feasible = match charge {
            Charge::Copy => byte_count <= max_bytes.min(free_bytes + usage.total()),
            Charge::Discardable => {
                let without_discardable = Usage { discardable: 0, ..usage };
                without_discardable
                    .check_capacity(charge, byte_count, max_bytes, free_bytes + usage.discardable)
                    .is_ok()
            }
            Charge::Steps | Charge::Link { .. } => true,
        };
        let now = Timestamp::now().as_microsecond();
        let is_urgent = usage.check_capacity(charge, byte_count, max_bytes, free_bytes).is_err()
            || usage.discardable > free_bytes;
        let is_throttled = Duration::from_micros(now.abs_diff(usage.exhausted_at))
            < if is_urgent { URGENT_SWEEP_INTERVAL } else { SWEEP_INTERVAL };
        if is_under_pressure && is_feasible && !is_throttled {
            usage = self.sweep(&file, charge, byte_count)?;
            free_bytes = get_free_bytes(&file)?;
            let is_exhausted = usage.total() + byte_count > max_bytes
                || usage.check_capacity(charge, byte_count, max_bytes, free_bytes).is_err();
            usage.exhausted_at = if is_exhausted { now } else { 0 };
        }
        let admission = usage.check_capacity(charge, byte_count, max_bytes, free_bytes);
        usage.add(charge, if admission.is_ok() { byte_count } else { 0 });
        write_usage(&file, &usage)?;
        admission.map_err(|limit| RecordError::NoSpace { byte_count, limit })?;
        Ok((usage, free_bytes.saturating_sub(byte_count)))
    }

    /// Deletes what has expired or exceeds the limits. Returns the time until the oldest record expires.
    pub fn enforce_retention(&self) -> io::Result<Option<Duration>> {
        let Some(oldest) = self.store.find_oldest_time()? else { return Ok(None) };
        let (file, usage) = self.lock_usage()?;
        if oldest <= self.retention.get_expiry_cutoff()
            || usage.total() > self.retention.max_bytes
            || usage.discardable > get_free_bytes(&file)?
        {
            write_usage(&file, &self.sweep(&file, Charge::Steps, 0)?)?;
            return Ok(self.store.find_oldest_time()?.and_then(|oldest| self.get_remaining_lifetime(oldest)));
        }
        Ok(self.get_remaining_lifetime(oldest))
    }

    fn get_remaining_lifetime(&self, time: Timestamp) -> Option<Duration> {
        time.duration_since(self.retention.get_expiry_cutoff()).try_into().ok()
    }

    /// Measures the journal again, after records have been deleted.
    pub fn recount_usage(&self) -> io::Result<()> {
        let file = self.store.lock_file(USAGE_FILE)?;
        write_usage(&file, &self.measure_usage()?.1)
    }

    fn lock_usage(&self) -> io::Result<(File, Usage)> {
        let (file, mut bytes) = (self.store.lock_file(USAGE_FILE)?, [0; USAGE_BYTES]);
        _ = file.read_at(&mut bytes, 0)?;
        let usage = decode_fixed(&bytes).map_or_else(|| self.measure_usage().map(|(_, usage)| usage), Ok)?;
        Ok((file, usage))
    }

    /// The usage of each record, the oldest first, and their sum.
    fn measure_usage(&self) -> io::Result<(Vec<(RecordName, Usage)>, Usage)> {
        let (mut records, mut total) = (Vec::new(), Usage::default());
        for name in self.store.list_records()? {
            let log_bytes =
                self.store.get_log_path(&name).metadata().map_or(0, |metadata| metadata.blocks() * 512);
            let mut usage = Usage {
                copied: log_bytes.max(self.retention.get_minimum_record_bytes()),
                ..Usage::default()
            };
            for extension in [USER_BACKUPS, DISCARDABLE_BACKUPS] {
                for entry in
                    self.store.join(&name.format(Some(extension))).read_dir().into_iter().flatten().flatten()
                {
                    let charge = match extension {
                        DISCARDABLE_BACKUPS => Charge::Discardable,
                        _ if entry.path().extension() == Some(LINK_EXTENSION.as_ref()) => {
                            Charge::Link { record_bytes: 0 }
                        }
                        _ => Charge::Copy,
                    };
                    usage.add(charge, entry.metadata().map_or(0, |metadata| metadata.blocks() * 512));
                }
            }
            total.copied += usage.copied;
            total.linked += usage.linked;
            total.discardable += usage.discardable;
            records.push((name, usage));
        }
        Ok((records, total))
    }

    /// Deletes expired records, and then evicts until `byte_count` fits with a tenth of `maxUndoBytes` to spare.
    fn sweep(&self, usage_file: &File, charge: Charge, byte_count: u64) -> io::Result<Usage> {
        let undo_lock = self.store.open_file(UNDO_LOCK)?;
        // A running undo may need any record.
        if undo_lock.try_lock_shared().is_err() {
            return Ok(self.measure_usage()?.1);
        }
        self.store.delete_until(self.retention.get_expiry_cutoff())?;
        let ((records, mut usage), max_bytes) = (self.measure_usage()?, self.retention.max_bytes);
        let target_bytes = max_bytes / 10 * 9;
        // A link is admitted whatever its size, so nothing is evicted in advance for its sake.
        let incoming_bytes = if matches!(charge, Charge::Link { .. }) { 0 } else { byte_count };
        let is_over_limit = |usage: &Usage, charge, byte_count| {
            let free_bytes = get_free_bytes(usage_file)?;
            io::Result::Ok(
                usage.total() + byte_count > target_bytes
                    || usage.discardable > free_bytes / 2
                    || usage.check_capacity(charge, byte_count, max_bytes, free_bytes).is_err(),
            )
        };
        for (name, record_usage) in records.iter().filter(|(_, usage)| usage.discardable > 0) {
            if !is_over_limit(&usage, charge, incoming_bytes)? {
                return Ok(usage);
            }
            // A running record may add a file meanwhile, which the next sweep counts.
            _ = remove_path(&self.store.join(&name.format(Some(DISCARDABLE_BACKUPS))));
            usage.discardable -= record_usage.discardable;
        }

        // Whole records are never evicted in favour of discardable data.
        let (charge, incoming_bytes) =
            if charge == Charge::Discardable { (Charge::Steps, 0) } else { (charge, incoming_bytes) };
        let (mut discardable_records, mut unprotected_records) = (Vec::new(), Vec::new());
        for record @ (name, _) in &records {
            let Ok(file) = File::open(self.store.get_log_path(name)) else { continue };
            let summary = FrameReader::new(&file).map(|frames| frames.summary).ok();
            if summary.is_some_and(|summary| summary.file_size > 0 && !summary.has_user_data) {
                discardable_records.push(record);
            } else if Timestamp::now().duration_since(name.time) > PROTECTED_AGE
                && file.try_lock_shared().is_ok()
            {
                unprotected_records.push(record);
            }
        }
        // The newest records without the user's data keep a tenth of the space.
        let mut retained_bytes = 0;
        while let Some((_, record_usage)) = discardable_records.last()
            && retained_bytes <= max_bytes / 10
        {
            retained_bytes += record_usage.copied;
            discardable_records.pop();
        }
        // A record that exceeds the limit by itself would otherwise displace every older one first.
        unprotected_records.sort_by_key(|(_, record_usage)| record_usage.linked <= target_bytes);
        // For the same reason, links that cannot be evicted yet do not count against `maxUndoBytes` here.
        let is_protected =
            |(name, _): &&(RecordName, Usage)| Timestamp::now().duration_since(name.time) <= PROTECTED_AGE;
        let protected_link_bytes: u64 =
            records.iter().filter(is_protected).map(|(_, usage)| usage.linked).sum();
        for (name, record_usage) in discardable_records.into_iter().chain(unprotected_records) {
            let evictable_usage =
                Usage { linked: usage.linked.saturating_sub(protected_link_bytes), ..usage };
            if !is_over_limit(&evictable_usage, charge, incoming_bytes)?
                && usage
                    .check_capacity(charge, incoming_bytes, max_bytes, get_free_bytes(usage_file)?)
                    .is_ok()
            {
                break;
            }
            self.store.delete_record(name)?;
            usage.copied -= record_usage.copied;
            usage.linked -= record_usage.linked;
        }
        Ok(usage)
    }
}

fn write_usage(file: &File, usage: &Usage) -> io::Result<()> {
    file.write_all_at(&encode_fixed::<USAGE_BYTES>(usage)?, 0)
}
