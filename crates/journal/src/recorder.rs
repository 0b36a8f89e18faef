//! Writes one record: each step with its backup, ahead of the step's effect, and its outcome afterwards.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::backup::{BackupRequest, BackupWriter, MAX_INLINE_BYTES};
use crate::classifier::Classifier;
use crate::content::checksum_bytes;
use crate::database::{get_main_path, list_related_data_paths};
use crate::equivalence::{MAX_GIT_INDEX_BYTES, is_git_index};
use crate::error::RecordError;
use crate::format::{
    Action, BackupLocation, DataClass, Frame, Header, Outcome, Step, StoredBackup, WriteKind,
};
use crate::history::History;
use crate::inode::{FileId, Handle, Stat, open_path, read_content, read_xattrs};
use crate::intent::{Intent, Operation};
use crate::log::{LogWriter, SpareLog};
use crate::quota::{Charge, Quota, Retention};
use crate::range_set::RangeSet;
use crate::record::Record;
use crate::recovery::unlink_backup;
use crate::store::{RecordName, remove_path};

/// A file's bytes are saved in aligned blocks of this size, each once per record.
const BLOCK_BYTES: u64 = 64 << 10;
/// The final content of this many small files is saved, for diffs and to detect later edits.
const MAX_FINAL_CONTENTS: usize = 128;
/// A guest's writes reduce the free disk space, so the quota is checked again after this many bytes.
const QUOTA_CHECK_BYTES: u64 = 1 << 20;

pub(crate) struct Recorder {
    pub name: RecordName,
    pub log: LogWriter,
    backups: BackupWriter,
    is_undo: bool,
    /// The length of the log that the quota has accounted for.
    reserved_length: u64,
    bytes_since_quota_check: u64,
    last_step_time: i64,
    files: HashMap<FileId, TrackedFile>,
    /// The main paths of the databases whose files have been observed.
    observed_databases: HashSet<PathBuf>,
    is_empty: bool,
    has_user_data: bool,
    /// The outcomes that could not be written, with their slots. If any remains, recovery finishes the record.
    unwritten_outcomes: Vec<(u64, Outcome)>,
    /// Whether the backup of some of the user's data was omitted.
    pub has_omitted_backup: bool,
}

/// A file that this record has changed, and that nothing else has changed since.
struct TrackedFile {
    stat: Stat,
    path: PathBuf,
    /// The size before the record's first step. Bytes past it need no backup.
    original_size: u64,
    saved_ranges: RangeSet,
    /// The last step and its slot, if a step of the same kind can share it.
    reusable_step: Option<(Action, u64)>,
}

/// A step that has been logged, and whose outcome has not.
struct PendingStep {
    action: Action,
    path: PathBuf,
    handle: Option<Handle>,
    before: Option<Stat>,
    class: DataClass,
    backup: Option<StoredBackup>,
    slot_offset: u64,
    /// A write that fails may have changed some bytes.
    may_fail_partway: bool,
}

/// The reservation and the file for a record that has not begun.
#[derive(Debug)]
pub(crate) struct PreparedRecord {
    retention: Retention,
    has_copy_capacity: bool,
    log: SpareLog,
}

impl PreparedRecord {
    pub fn create(quota: &Quota) -> Result<Self, RecordError> {
        let log = SpareLog::create(&quota.store)?;
        Ok(Self { retention: quota.retention, has_copy_capacity: quota.reserve_record()?, log })
    }
}

impl Recorder {
    pub fn create(
        quota: Quota,
        header: Header,
        prepared: Option<PreparedRecord>,
    ) -> Result<Self, RecordError> {
        let (name, is_undo) = (RecordName::generate(&header.workspace)?, !header.undoes.is_empty());
        let linked = prepared.filter(|prepared| prepared.retention == quota.retention).and_then(|prepared| {
            Some((prepared.has_copy_capacity, prepared.log.link(&quota.store, &name, header.clone()).ok()?))
        });
        let (has_copy_capacity, log) = match linked {
            Some(linked) => linked,
            None => (
                quota.reserve_record().or_else(|error| if is_undo { Ok(false) } else { Err(error) })?,
                LogWriter::create(&quota.store, &name, header, |_| Ok(()))?,
            ),
        };
        let minimum_bytes = quota.retention.get_minimum_record_bytes();
        let mut recorder = Self::new(quota, name, log, is_undo);
        recorder.backups.reserved_inline_bytes = if has_copy_capacity { minimum_bytes / 2 } else { 0 };
        recorder.reserved_length = minimum_bytes - recorder.backups.reserved_inline_bytes;
        Ok(recorder)
    }

    /// Continues the interrupted undo `record`.
    pub fn resume(quota: Quota, record: &Record) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(quota.store.get_log_path(&record.name))?;
        file.lock()?;
        let mut recorder =
            Self::new(quota, record.name.clone(), LogWriter::resume(file, record.length)?, true);
        recorder.last_step_time = record.steps.last().map_or(0, |recorded| recorded.step.time);
        recorder.has_omitted_backup = History::from_records([record]).describe_loss().is_some();
        Ok(recorder)
    }

    fn new(quota: Quota, name: RecordName, log: LogWriter, is_undo: bool) -> Self {
        Self {
            backups: BackupWriter::new(quota, name.clone(), is_undo),
            name,
            reserved_length: log.length(),
            log,
            is_undo,
            bytes_since_quota_check: 0,
            last_step_time: 0,
            files: HashMap::new(),
            observed_databases: HashSet::new(),
            is_empty: !is_undo,
            has_user_data: is_undo,
            unwritten_outcomes: Vec::new(),
            has_omitted_backup: false,
        }
    }

    /// The metadata that this record's last step left the file `id` with.
    pub fn get_last_stat(&self, id: FileId) -> Option<&Stat> {
        self.files.get(&id).map(|file| &file.stat)
    }

    /// Declares that this record created the file at `path` before it was resumed, so that it needs no backup.
    pub fn track_created_file(&mut self, path: &Path, stat: Stat) {
        self.files.insert(stat.id, TrackedFile::new(path, stat, 0));
    }

    /// Notes that unlinking a backup has changed each file's metadata from the first value to the second.
    pub fn refresh_files(&mut self, changes: &[(Stat, Stat)]) {
        for (before, after) in changes {
            self.files
                .get_mut(&before.id)
                .filter(|file| file.stat == *before)
                .into_iter()
                .for_each(|file| file.stat = *after);
        }
    }

    /// Whether a write at `offset` extends a file whose earlier content this record has not touched.
    pub fn is_append(&self, stat: &Stat, offset: Option<u64>) -> bool {
        let is_intact = |file: &TrackedFile| file.original_size > 0 && file.original_size <= stat.size;
        offset.is_none_or(|offset| {
            offset == stat.size && self.files.get(&stat.id).map_or(offset > 0, is_intact)
        })
    }

    /// Logs `intents`, calls `change`, and logs the outcome. If the intents cannot be logged, `change` is not called.
    /// Without a `classifier`, everything counts as the user's data.
    pub fn record<T>(
        &mut self,
        intents: Vec<Intent>,
        write_kind: WriteKind,
        mut classifier: Option<&mut Classifier>,
        change: impl FnOnce() -> io::Result<T>,
    ) -> Result<T, RecordError> {
        // Recovery infers an outcome from the disk, which a further change would make impossible.
        self.write_outcomes()?;
        let mut steps = Vec::with_capacity(intents.len());
        let logged = intents.into_iter().try_for_each(|intent| {
            self.begin_step(intent, write_kind, classifier.as_deref_mut()).map(|step| steps.push(step))
        });
        let result = logged.and_then(|()| change().map_err(RecordError::Change));
        for step in steps {
            let outcome = if result.is_ok() || step.may_fail_partway {
                let after = self.complete_step(&step);
                if let Some(classifier) = &mut classifier {
                    classifier.observe_result(&step.action, &step.path, step.before.as_ref(), after.as_ref());
                }
                Outcome::Done(after)
            } else {
                self.discard_backup(step.backup.as_ref(), step.before.as_ref());
                Outcome::Failed
            };
            self.unwritten_outcomes.push((step.slot_offset, outcome));
        }
        _ = self.write_outcomes();
        result
    }

    fn write_outcomes(&mut self) -> io::Result<()> {
        self.unwritten_outcomes
            .iter()
            .try_for_each(|(slot_offset, outcome)| self.log.write_outcome(*slot_offset, *outcome))?;
        self.unwritten_outcomes.clear();
        Ok(())
    }

    fn begin_step(
        &mut self,
        intent: Intent,
        write_kind: WriteKind,
        classifier: Option<&mut Classifier>,
    ) -> Result<PendingStep, RecordError> {
        self.reserve_log_space(&intent.operation)?;
        let before = intent.handle.as_ref().map(Stat::from_handle).transpose()?;
        let action = match &intent.operation {
            Operation::Create => Action::Create,
            Operation::Link => Action::Link,
            Operation::Remove | Operation::MoveOut => Action::Remove,
            Operation::RenameFrom(from) => Action::RenameFrom(from.clone()),
            _ if Stat::from_path(&intent.path).ok().map(|stat| stat.id) == before.map(|stat| stat.id) => {
                Action::Modify(write_kind)
            }
            _ => Action::ModifyUnlinked,
        };
        let class = match classifier {
            Some(classifier) => classifier.classify(&action, &intent.path, before.as_ref())?,
            None => DataClass::User,
        };
        if action == Action::Create && intent.path.extension() == Some("tmp".as_ref()) {
            // A new temporary file has no companions. If it has, an undo reports them as a conflict.
            self.observed_databases.insert(intent.path.clone());
        } else if !before.is_some_and(|stat| stat.is_directory()) {
            if let Action::RenameFrom(from) = &action {
                self.observe_database(from, &class)?;
            }
            self.observe_database(&intent.path, &class)?;
        }

        let (mut backup, mut payload, mut xattrs, mut reusable_slot, mut sizes) =
            (None, Vec::new(), None, None, None);
        if let Some((handle, stat)) = intent.handle.as_ref().zip(before).filter(|_| action != Action::Create)
        {
            if !stat.is_directory() {
                let file = self
                    .files
                    .entry(stat.id)
                    .or_insert_with(|| TrackedFile::new(&intent.path, stat, stat.size));
                // Another process has changed the file, or the inode number has been reused.
                if (file.stat.ctime, file.stat.size) != (stat.ctime, stat.size) {
                    *file = TrackedFile::new(&intent.path, stat, stat.size);
                }
                // A failed resize marks its slot as failed, so it needs one of its own.
                let reusable_step = file.reusable_step.take().filter(|(last, _)| {
                    *last == action
                        && file.path == intent.path
                        && !matches!(intent.operation, Operation::Resize(_))
                });
                reusable_slot = reusable_step.map(|(_, slot_offset)| slot_offset);
                sizes = Some((stat.size, intent.operation.get_new_size(stat.size)));
                if let Some(range) = file.find_unsaved_range(intent.operation.get_destroyed_range(stat.size))
                {
                    let saved = self.save_backup(&intent, handle, &stat, range, &class)?;
                    (backup, payload) = (Some(saved.0), saved.1);
                }
            }
            // The attributes of an unreadable file are preserved by its hard link in the journal.
            xattrs = (action == Action::Remove).then(|| read_xattrs(handle).ok()).flatten();
        }

        let may_fail_partway = matches!(intent.operation, Operation::Write { .. } | Operation::SetAttributes);
        let Intent { path, handle, backup_name, .. } = intent;
        let slot_offset = match reusable_slot.filter(|_| backup.is_none()) {
            Some(slot_offset) => {
                self.log.write_outcome(slot_offset, Outcome::Pending(sizes)).map(|()| slot_offset)?
            }
            None => {
                let step = Step {
                    time: self.generate_step_time(),
                    action: action.clone(),
                    path: path.clone(),
                    before,
                    class: class.clone(),
                    backup: backup.clone(),
                    xattrs,
                    restored_from: backup_name.filter(|_| action == Action::Create),
                };
                self.reserved_length += payload.len() as u64;
                self.log
                    .append_step(step, &payload, Outcome::Pending(sizes))
                    .inspect_err(|_| self.discard_backup(backup.as_ref(), before.as_ref()))?
            }
        };
        Ok(PendingStep { action, path, handle, before, class, backup, slot_offset, may_fail_partway })
    }

    fn generate_step_time(&mut self) -> i64 {
        self.last_step_time = self.last_step_time.max(Timestamp::now().as_microsecond());
        self.last_step_time
    }

    fn reserve_log_space(&mut self, operation: &Operation) -> Result<(), RecordError> {
        if let Operation::Write { length, .. } = operation {
            self.bytes_since_quota_check += length;
        }
        let is_log_full = self.log.length() >= self.reserved_length;
        if !self.is_undo && (is_log_full || self.bytes_since_quota_check >= QUOTA_CHECK_BYTES) {
            let byte_count =
                if is_log_full { self.log.length() - self.reserved_length + (16 << 10) } else { 0 };
            self.backups.quota.reserve(Charge::Steps, byte_count)?;
            self.reserved_length += byte_count;
            self.bytes_since_quota_check = 0;
        }
        Ok(())
    }

    /// Records the other files of the database that `path` may belong to, so that an undo detects later commits there.
    fn observe_database(&mut self, path: &Path, class: &DataClass) -> io::Result<()> {
        if !self.observed_databases.insert(get_main_path(path).to_owned()) {
            return Ok(());
        }
        for path in list_related_data_paths(path) {
            if let Some(stat) = Stat::from_path(&path).ok().filter(Stat::is_regular_file) {
                let (time, before, class) = (self.generate_step_time(), Some(stat), class.clone());
                let (backup, xattrs, restored_from) = Default::default();
                let step = Step {
                    time,
                    action: Action::Observe,
                    path,
                    before,
                    class,
                    backup,
                    xattrs,
                    restored_from,
                };
                self.log.append_step(step, &[], Outcome::Done(before))?;
            }
        }
        Ok(())
    }

    fn save_backup(
        &mut self,
        intent: &Intent,
        handle: &Handle,
        stat: &Stat,
        range: Range<u64>,
        class: &DataClass,
    ) -> Result<(StoredBackup, Vec<u8>), RecordError> {
        let request = BackupRequest {
            handle,
            stat,
            range: range.clone(),
            is_discardable: *class != DataClass::User,
            is_last_link: intent.operation == Operation::Remove && stat.link_count == 1,
            preferred_name: intent.backup_name.as_deref(),
        };
        match self.backups.save(&request, &mut self.log) {
            Err(_) if request.is_discardable || intent.is_backup_optional => {
                self.has_omitted_backup |= !request.is_discardable
                    && (request.is_last_link || intent.operation != Operation::Remove);
                // `range` is aligned to blocks, and its other bytes are still in the file.
                let destroyed = intent.operation.get_destroyed_range(stat.size);
                let start = range.start.max(destroyed.start);
                let range = start..range.end.min(destroyed.end).max(start);
                Ok((StoredBackup { range, location: BackupLocation::Omitted, checksum: None }, Vec::new()))
            }
            result => result,
        }
    }

    /// Updates the tracked files after a step took effect. Returns the inode's metadata, if it still has a name.
    fn complete_step(&mut self, step: &PendingStep) -> Option<Stat> {
        self.is_empty = false;
        self.has_user_data |= step.class == DataClass::User;
        match (&step.action, step.before) {
            (Action::Remove, Some(before)) if before.link_count == 1 || before.is_directory() => {
                self.files.remove(&before.id);
                return None;
            }
            (Action::RenameFrom(_), Some(before)) if before.is_directory() => self.observed_databases.clear(),
            _ => {}
        }
        let after = match &step.handle {
            Some(handle) if step.action != Action::Create => Stat::from_handle(handle),
            _ => open_path(&step.path).and_then(Stat::from_handle),
        };
        let after = after.ok()?;
        if step.action == Action::Create && !after.is_directory() {
            self.track_created_file(&step.path, after);
        } else if let Some(file) = self.files.get_mut(&after.id).filter(|_| !after.is_directory()) {
            let is_modification = matches!(step.action, Action::Modify(_));
            file.stat = after;
            file.path.clone_from(&step.path);
            file.reusable_step = is_modification.then(|| (step.action.clone(), step.slot_offset));
            file.saved_ranges.insert(step.backup.as_ref().map_or(0..0, |backup| backup.range.clone()));
        }
        Some(after)
    }

    /// Deletes the backup of a step that had no effect. `before` is the inode that it would have changed.
    fn discard_backup(&mut self, backup: Option<&StoredBackup>, before: Option<&Stat>) {
        if let Some((BackupLocation::File(name), before)) = backup.map(|backup| &backup.location).zip(before)
            && let Ok(Some((_, after))) = unlink_backup(&self.backups.quota.store, name)
            && after.id == before.id
            && after.has_same_attributes(before)
        {
            // The hard link has changed the file's ctime.
            self.is_empty = false;
            self.files.entry(after.id).and_modify(|file| file.stat = after);
            _ = self.log.append_alias(&after, before);
        }
    }

    /// Finishes the record, or deletes it if it has no step.
    pub fn finish(mut self) -> io::Result<()> {
        if self.is_empty {
            self.backups.quota.store.delete_backups(&self.name)?;
            return remove_path(&self.backups.quota.store.get_log_path(&self.name));
        }
        let is_small = |file: &&TrackedFile| {
            file.stat.size <= if is_git_index(&file.path) { MAX_GIT_INDEX_BYTES } else { MAX_INLINE_BYTES }
        };
        let mut files: Vec<_> = std::mem::take(&mut self.files).into_values().collect();
        files.sort_by_cached_key(|file| !is_git_index(&file.path));
        for file in files.iter().filter(is_small).take(MAX_FINAL_CONTENTS) {
            // Without it, an undo compares versions, and `changes --diff` reads the file.
            _ = self.save_final_content(file);
        }
        if self.is_undo {
            // Releases the preallocated space.
            self.log.file().set_len(self.log.length())?;
        }
        if self.write_outcomes().is_err() { Ok(()) } else { self.log.finish(self.has_user_data) }
    }

    fn save_final_content(
        &mut self,
        TrackedFile { path, stat, .. }: &TrackedFile,
    ) -> Result<(), RecordError> {
        let handle = &open_path(path)?;
        let is_unchanged = || Stat::from_handle(handle).map(|current| current == *stat);
        if !is_unchanged()? {
            return Ok(());
        }
        let range = 0..stat.size;
        let request = BackupRequest {
            handle,
            stat,
            range,
            is_discardable: true,
            is_last_link: false,
            preferred_name: None,
        };
        let (location, checksum, payload) = match self.backups.save(&request, &mut self.log) {
            Ok((StoredBackup { location, checksum: Some(checksum), .. }, payload)) => {
                (location, checksum, payload)
            }
            _ => (BackupLocation::Omitted, checksum_bytes(&read_content(handle, stat)?), Vec::new()),
        };
        if is_unchanged()? {
            self.log.append(&Frame::FinalContent { stat: *stat, checksum, location }, &payload)?;
        }
        Ok(())
    }
}

impl TrackedFile {
    fn new(path: &Path, stat: Stat, original_size: u64) -> Self {
        Self {
            stat,
            path: path.into(),
            original_size,
            saved_ranges: RangeSet::default(),
            reusable_step: None,
        }
    }

    /// The range to save before the bytes at `destroyed` are lost.
    fn find_unsaved_range(&self, destroyed: Range<u64>) -> Option<Range<u64>> {
        let size = self.original_size.min(self.stat.size);
        let destroyed = Some(destroyed.start..destroyed.end.min(size)).filter(|range| !range.is_empty())?;
        let blocks = destroyed.start / BLOCK_BYTES * BLOCK_BYTES
            ..destroyed.end.next_multiple_of(BLOCK_BYTES).min(size);
        let gaps = self.saved_ranges.find_gaps(blocks);
        Some(gaps.first()?.start..gaps.last()?.end)
    }
}
