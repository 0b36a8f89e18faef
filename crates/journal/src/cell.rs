//! Assigns one cell's changes to records, and tracks the files that the cell has open.
//!
//! A server's changes cannot be attributed to one of its concurrent calls. A record therefore belongs to every call
//! that was running during one of its steps, and ends with the last of them. Changes between calls go to background
//! records.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::classifier::Classifier;
use crate::error::RecordError;
use crate::format::{Frame, Header, WriteKind};
use crate::inode::{FileId, Stat};
use crate::intent::{Intent, Operation};
use crate::journal::Journal;
use crate::quota::Retention;
use crate::recorder::Recorder;

/// A background record ends after this long without a change, or else at the maximum age.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_BACKGROUND_AGE: Duration = Duration::from_secs(60);
/// A background record that has only appended to logs has no idle timeout, and ends at this age.
const MAX_LOG_RECORD_AGE: Duration = Duration::from_secs(600);
/// How long a file that was truncated on opening, and is still open, keeps its record from ending.
const REWRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// An append within this long after a call may be that call's delayed write.
const DELAYED_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// Background appends that are this far apart are separate log entries.
const LOG_ENTRY_INTERVAL: Duration = Duration::from_millis(10);
const MAX_TRACKED_LOGS: usize = 1024;

/// What a new record needs.
pub struct RecordContext<'a> {
    /// The journal to write to.
    pub journal: &'a Journal,
    /// The limits in force.
    pub retention: Retention,
    /// The name of the cell's capsule.
    pub capsule: &'a str,
    /// The principal that the cell runs for.
    pub principal: &'a str,
    /// The cell's workspace.
    pub workspace: &'a Path,
}

/// The journal as one cell writes it.
#[derive(Default)]
pub struct CellJournal {
    shared: Arc<Shared>,
    /// Each open connection whose bytes the broker does not read holds a clone.
    pub connection_token: Arc<()>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// How many times each file is open.
    open_files: Mutex<HashMap<FileId, usize>>,
}

#[derive(Default)]
struct State {
    /// Generated with the first record.
    cell_id: Option<u64>,
    classifier: Option<Classifier>,
    /// The journal of the last record, until [`CellJournal::take_used_journal`] is called.
    used_journal: Option<(Journal, Retention)>,
    calls: Vec<OpenCall>,
    call_group: Option<i64>,
    last_call_end: Option<Instant>,
    record: Option<OpenRecord>,
    /// When each truncated file that is still open was truncated.
    rewritten_files: HashMap<FileId, Instant>,
    /// For each file with a background append: the time of the last one, and whether the file is a log.
    appended_files: HashMap<FileId, (Instant, bool)>,
    has_timer: bool,
}

struct OpenCall {
    id: u64,
    name: String,
    used_network: bool,
    /// Whether the open record names it.
    is_recorded: bool,
}

struct OpenRecord {
    recorder: Recorder,
    start: Instant,
    last_change: Instant,
    has_calls: bool,
    /// Whether [`Frame::CallsEnded`] is due when its last call returns.
    has_open_call: bool,
    has_only_log_appends: bool,
    used_network: bool,
}

/// Counts a file as open in a cell until it is dropped.
pub struct OpenFileGuard {
    shared: Arc<Shared>,
    id: FileId,
    is_rewrite: bool,
}

impl std::fmt::Debug for OpenFileGuard {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("OpenFileGuard").field(&self.id).finish()
    }
}

impl CellJournal {
    /// Attributes the following changes to the call `id`, under `name`.
    pub fn begin_call(&self, id: u64, name: &str) {
        let mut state = self.shared.state.lock();
        if !state.is_record_in_use() {
            state.finish_record();
        }
        if state.calls.is_empty() && state.record.is_none() {
            state.call_group = Some(Timestamp::now().as_microsecond());
        }
        let used_network = Arc::strong_count(&self.connection_token) > 1;
        state.calls.push(OpenCall { id, name: name.into(), used_network, is_recorded: false });
    }

    /// Ends the call `id`, and its record unless that is still in use.
    pub fn end_call(&self, id: u64) {
        let mut state = self.shared.state.lock();
        if state.calls.extract_if(.., |call| call.id == id).count() == 0 {
            return;
        }
        state.last_call_end = Some(Instant::now());
        if !state.is_record_in_use() {
            return state.finish_record();
        }
        if !state.has_recorded_call() {
            if let Some(record) = state.record.as_mut().filter(|record| record.has_open_call) {
                record.has_open_call = record.recorder.log.append(&Frame::CallsEnded, &[]).is_err();
            }
            self.start_timer(&mut state);
        }
    }

    /// The journal and its limits, if the cell has begun a record in it since this was last called.
    pub fn take_used_journal(&self) -> Option<(Journal, Retention)> {
        self.shared.state.lock().used_journal.take()
    }

    /// Ends the open record now, unless one of its calls is running.
    pub fn flush(&self) {
        let mut state = self.shared.state.lock();
        if !state.has_recorded_call() {
            state.finish_record();
        }
    }

    /// Notes that the running calls have used the network.
    pub fn note_network_use(&self) {
        let State { calls, record, .. } = &mut *self.shared.state.lock();
        calls.iter_mut().for_each(|call| call.used_network = true);
        _ = record.as_mut().map(OpenRecord::note_network_use);
    }

    /// Counts the file `id` as open.
    pub fn track_open_file(&self, id: FileId) -> OpenFileGuard {
        *self.shared.open_files.lock().entry(id).or_default() += 1;
        OpenFileGuard { shared: self.shared.clone(), id, is_rewrite: false }
    }

    /// Whether the cell has one of `file_ids` open, or is one of `cell_ids`.
    pub fn is_affected(&self, file_ids: &HashSet<FileId>, cell_ids: &[u64]) -> bool {
        self.cell_id().is_some_and(|id| cell_ids.contains(&id))
            || self.shared.open_files.lock().keys().any(|id| file_ids.contains(id))
    }

    /// The id in the cell's records, once it has written one.
    pub fn cell_id(&self) -> Option<u64> {
        self.shared.state.lock().cell_id
    }

    /// Logs `intents`, calls `change`, and logs the outcome. If the intents cannot be logged, `change` is not called.
    pub fn record<T>(
        &self,
        context: &RecordContext<'_>,
        intents: Vec<Intent>,
        change: impl FnOnce() -> io::Result<T>,
    ) -> Result<T, RecordError> {
        let state = &mut *self.shared.state.lock();
        let write_kind = state.classify_write(&intents)?;
        let is_idle_log = |record: &OpenRecord| record.has_only_log_appends && !record.has_calls;
        if write_kind != WriteKind::LogAppend && state.record.as_ref().is_some_and(is_idle_log) {
            state.finish_record();
        }
        let record = match state.record.take() {
            Some(record) => record,
            None => state.begin_record(context)?,
        };
        if state.calls.is_empty() {
            self.start_timer(state);
        }
        let record = state.record.insert(record);
        for call in state.calls.iter_mut().filter(|call| !call.is_recorded) {
            record.recorder.log.append(&Frame::Call(call.name.clone()), &[])?;
            (call.is_recorded, record.has_calls, record.has_open_call) = (true, true, true);
            if call.used_network {
                record.note_network_use()?;
            }
        }
        record.has_only_log_appends &= write_kind == WriteKind::LogAppend;
        record.last_change = Instant::now();
        record.recorder.record(intents, write_kind, state.classifier.as_mut(), change)
    }

    fn start_timer(&self, state: &mut State) {
        if !state.has_timer {
            let shared = Arc::downgrade(&self.shared);
            let thread = std::thread::Builder::new().name("capsule-journal".into());
            // Without a timer, the record ends with the next call or with the cell.
            state.has_timer = thread.spawn(move || finish_record_when_idle(&shared)).is_ok();
        }
    }
}

impl OpenFileGuard {
    /// Notes that opening the file at `path` discarded its content. The record then lasts until the file is closed,
    /// so that an undo never restores the empty file in between.
    pub fn mark_rewritten(&mut self, path: &Path) {
        if !has_log_name(path) {
            self.is_rewrite = true;
            self.shared.state.lock().rewritten_files.insert(self.id, Instant::now());
        }
    }
}

impl Drop for OpenFileGuard {
    fn drop(&mut self) {
        if let std::collections::hash_map::Entry::Occupied(mut entry) =
            self.shared.open_files.lock().entry(self.id)
        {
            *entry.get_mut() -= 1;
            if *entry.get() == 0 {
                entry.remove();
            }
        }
        if self.is_rewrite {
            let mut state = self.shared.state.lock();
            state.rewritten_files.remove(&self.id);
            let has_ended =
                state.record.as_ref().is_some_and(|record| record.has_calls) || !state.calls.is_empty();
            if has_ended && !state.is_record_in_use() {
                state.finish_record();
            }
        }
    }
}

impl OpenRecord {
    fn note_network_use(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.used_network, true) {
            true => Ok(()),
            false => self.recorder.log.append(&Frame::NetworkUsed, &[]),
        }
    }

    fn has_expired(&self) -> bool {
        match (self.has_calls, self.has_only_log_appends) {
            (true, _) => true,
            (false, true) => self.start.elapsed() >= MAX_LOG_RECORD_AGE,
            (false, false) => {
                self.last_change.elapsed() >= IDLE_TIMEOUT || self.start.elapsed() >= MAX_BACKGROUND_AGE
            }
        }
    }
}

impl State {
    fn has_recorded_call(&self) -> bool {
        self.calls.iter().any(|call| call.is_recorded)
    }

    fn is_record_in_use(&self) -> bool {
        let is_rewriting = || self.rewritten_files.values().any(|start| start.elapsed() < REWRITE_TIMEOUT);
        self.record.is_some() && (self.has_recorded_call() || is_rewriting())
    }

    fn begin_record(&mut self, context: &RecordContext<'_>) -> Result<OpenRecord, RecordError> {
        if self.cell_id.is_none() {
            self.cell_id = Some(getrandom::u64().map_err(io::Error::other)?);
            self.classifier = Some(Classifier::new(context.journal.store.clone(), context.workspace.into()));
        }
        self.used_journal = Some((context.journal.clone(), context.retention));
        let header = Header {
            capsule: context.capsule.into(),
            principal: context.principal.into(),
            workspace: context.workspace.into(),
            undoes: Vec::new(),
            cell_id: self.cell_id,
            call_group: self.call_group,
        };
        Ok(OpenRecord {
            recorder: context.journal.begin_record(header, context.retention)?,
            start: Instant::now(),
            last_change: Instant::now(),
            has_calls: false,
            has_open_call: false,
            has_only_log_appends: true,
            used_network: false,
        })
    }

    fn finish_record(&mut self) {
        let Some(record) = self.record.take() else { return };
        self.rewritten_files.clear();
        self.classifier.iter_mut().for_each(Classifier::clear_marker_cache);
        if let Err(error) = record.recorder.finish() {
            tracing::warn!("cannot finish a record of the undo journal: {error}");
        }
    }

    /// Recognizes appends to a background log. `capsule undo` skips those when it looks for the last call.
    fn classify_write(&mut self, intents: &[Intent]) -> io::Result<WriteKind> {
        let [Intent { operation: Operation::Write { offset, .. }, path, handle: Some(handle), .. }] = intents
        else {
            return Ok(WriteKind::Other);
        };
        let (stat, is_log_name) = (Stat::from_handle(handle)?, has_log_name(path));
        let is_append = match self.record.as_ref().filter(|_| !is_log_name) {
            Some(record) => record.recorder.is_append(&stat, *offset),
            None => offset.is_none_or(|offset| offset == stat.size && (offset > 0 || is_log_name)),
        };
        if !is_append {
            return Ok(WriteKind::Other);
        }
        let previous = self.appended_files.get(&stat.id).copied();
        let mut is_log = is_log_name || previous.is_some_and(|(_, is_log)| is_log);
        if self.calls.is_empty() {
            is_log |= previous.is_some_and(|(time, _)| time.elapsed() >= LOG_ENTRY_INTERVAL)
                || self.last_call_end.is_some_and(|end| end.elapsed() >= DELAYED_WRITE_TIMEOUT);
            if previous.is_some() || self.appended_files.len() < MAX_TRACKED_LOGS {
                self.appended_files.insert(stat.id, (Instant::now(), is_log));
            }
        }
        Ok(if is_log { WriteKind::LogAppend } else { WriteKind::Append })
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.finish_record();
    }
}

/// Whether the file name of `path` is `log`, or ends in `.log`.
pub fn has_log_name(path: &Path) -> bool {
    path.extension().or(path.file_name()).is_some_and(|word| word.eq_ignore_ascii_case("log"))
}

fn finish_record_when_idle(shared: &Weak<Shared>) {
    loop {
        std::thread::sleep(IDLE_TIMEOUT / 4);
        let Some(shared) = shared.upgrade() else { return };
        let mut state = shared.state.lock();
        if !state.is_record_in_use() && state.record.as_ref().is_none_or(OpenRecord::has_expired) {
            state.has_timer = false;
            return state.finish_record();
        }
    }
}
