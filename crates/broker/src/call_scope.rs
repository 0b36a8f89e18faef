//! What belongs to one call, and not to its cell: its budgets, what it was refused, and its questions.

use std::sync::Arc;

use capsule_journal::CellJournal;
use capsule_policy::Capability;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::note::FailureNote;
use crate::question::{Answer, Asker};

/// How many notes a caller is given.
const MAX_NOTES: usize = 5;

/// When a caller is given a note.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Report {
    Always,
    /// It is harmless unless the call fails, as a denied `stat` is.
    OnFailure,
}

/// Something of which one call may use only so much.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Budget {
    WrittenBytes,
    CreatedFiles,
    Denials,
}

/// The calls that one cell is serving. A server's effects cannot be traced to one of its calls, so
/// each call brings budgets that any of them may use, and takes what is left away when it ends.
#[derive(Default)]
pub(crate) struct OpenCalls {
    calls: Mutex<Calls>,
    pub journal: CellJournal,
}

#[derive(Default)]
struct Calls {
    /// The newest is last.
    open: Vec<Call>,
    /// While no call is open, effects count against the one that ended last.
    ended: Call,
    last_id: u64,
    /// What the user has allowed for longer than one call.
    lasting: Vec<Capability>,
}

#[derive(Default)]
struct Call {
    id: u64,
    used: [u64; 3],
    /// For each kind of [`Report`], one more than is shown, which tells that there are others.
    notes: [Vec<FailureNote>; 2],
    asker: Option<(Arc<dyn Asker>, Handle)>,
    /// What it has asked for, and whether it got that.
    answers: Vec<(Capability, bool)>,
}

impl Call {
    fn notes(&self, has_failed: bool) -> Vec<FailureNote> {
        let [always, on_failure] = &self.notes;
        let on_failure =
            on_failure.iter().filter(|note| has_failed && !always.iter().any(|other| other.repeats(note)));
        let others = "denied more than these; `capsule audit --denied` lists them all";
        let others = (always.len() > MAX_NOTES).then(|| FailureNote::Failed(others.into()));
        always.iter().chain(on_failure).take(MAX_NOTES).cloned().chain(others).collect()
    }
}

/// One call's budgets and failure notes, within a cell that may serve several calls. Dropping this ends it.
pub struct CallScope<'a> {
    calls: &'a OpenCalls,
    id: u64,
}

impl Calls {
    fn newest_first(&mut self) -> impl Iterator<Item = &mut Call> {
        let between_calls = self.open.is_empty().then_some(&mut self.ended);
        self.open.iter_mut().rev().chain(between_calls)
    }
}

impl OpenCalls {
    pub fn begin(&self) -> CallScope<'_> {
        let mut calls = self.calls.lock();
        calls.last_id += 1;
        let id = calls.last_id;
        // No caller has heard of what was denied as the cell started, or between its calls.
        let untold = std::mem::take(&mut calls.ended.notes[Report::Always as usize]);
        calls.open.push(Call { id, notes: [untold, Vec::new()], ..Call::default() });
        CallScope { calls: self, id }
    }

    /// Takes `amount` from the newest call that has that much left of `limit`, and says whether one had.
    pub fn charge(&self, budget: Budget, amount: u64, limit: u64) -> bool {
        let mut calls = self.calls.lock();
        let mut counters = calls.newest_first().map(|call| &mut call.used[budget as usize]);
        counters.find(|used| used.saturating_add(amount) <= limit).map(|used| *used += amount).is_some()
    }

    pub fn add_note(&self, report: Report, note: &FailureNote) {
        for Call { notes, .. } in self.calls.lock().newest_first() {
            let notes = &mut notes[report as usize];
            if notes.len() <= MAX_NOTES && !notes.iter().any(|other| other.repeats(note)) {
                notes.push(note.clone());
            }
        }
    }

    /// The newest call that can ask, unless some call has had its answer on `wanted`.
    pub fn asker_for(&self, wanted: &Capability) -> Option<(u64, Arc<dyn Asker>, Handle)> {
        let Calls { open, lasting, .. } = &*self.calls.lock();
        let is_answered = lasting.contains(wanted)
            || open.iter().flat_map(|call| &call.answers).any(|(asked, _)| asked == wanted);
        open.iter()
            .rev()
            .filter(|_| !is_answered)
            .find_map(|call| call.asker.clone().map(|(asker, runtime)| (call.id, asker, runtime)))
    }

    /// A call whose question found nobody asks no others.
    pub fn answered(&self, id: u64, wanted: Capability, answer: Option<Answer>) {
        let Calls { open, lasting, .. } = &mut *self.calls.lock();
        match (answer, open.iter_mut().find(|call| call.id == id)) {
            (Some(Answer::Connection | Answer::Always), _) => lasting.push(wanted),
            (Some(answer), Some(call)) => call.answers.push((wanted, answer == Answer::Once)),
            (None, Some(call)) => call.asker = None,
            (_, None) => {}
        }
    }

    pub fn allowed(&self) -> Vec<Capability> {
        let Calls { open, lasting, .. } = &*self.calls.lock();
        let once = open.iter().flat_map(|call| &call.answers).filter(|(_, is_allowed)| *is_allowed);
        once.map(|(wanted, _)| wanted).chain(lasting).cloned().collect()
    }

    pub fn newest_notes(&self) -> Vec<FailureNote> {
        self.calls.lock().newest_first().next().map(|call| call.notes(true)).unwrap_or_default()
    }
}

impl CallScope<'_> {
    /// Makes its changes one record of the undo journal, under `name`.
    pub fn name_changes(&self, name: &str) {
        self.calls.journal.begin_call(self.id, name);
    }

    /// Lets it put questions to `asker`, on the current runtime.
    pub fn ask_through(&self, asker: Arc<dyn Asker>) {
        if let Some(call) = self.calls.calls.lock().open.iter_mut().find(|call| call.id == self.id) {
            call.asker = Some((asker, Handle::current()));
        }
    }

    /// Ends the call, and returns the first few things that it was refused, each with the way to allow it.
    /// If this is not used, they are left for the next call.
    pub fn into_notes(self, has_failed: bool) -> Vec<FailureNote> {
        let mut calls = self.calls.calls.lock();
        let Some(call) = calls.open.iter_mut().find(|call| call.id == self.id) else { return Vec::new() };
        let notes = call.notes(has_failed);
        call.notes = Default::default();
        notes
    }
}

impl Drop for CallScope<'_> {
    fn drop(&mut self) {
        self.calls.journal.end_call(self.id);
        if let Some((journal, retention)) = self.calls.journal.take_used_journal()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move {
                // The call's result is sent first.
                tokio::task::yield_now().await;
                journal.prepare_record(retention);
            });
        }
        let Calls { open, ended, .. } = &mut *self.calls.calls.lock();
        open.extract_if(.., |call| call.id == self.id).for_each(|call| *ended = Call { asker: None, ..call });
    }
}
