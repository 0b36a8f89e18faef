//! Chooses the records that an undo reverses.
//!
//! A call's effect can outlast it, as a delayed write or a database's checkpoint at exit does. A call is therefore
//! reversed together with the background changes that followed it, and with its cell's later background changes to the
//! same files.

use std::collections::{BTreeSet, HashSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};

use crate::database::is_shared_memory_index;
use crate::error::UndoError;
use crate::format::{Action, WriteKind};
use crate::history::History;
use crate::inode::VersionAliases;
use crate::journal::{Journal, list_workspace_keys};
use crate::record::Record;

/// What to undo.
#[derive(Debug, Clone)]
pub enum UndoTarget {
    /// The last call that changed something and has not been undone.
    Last,
    /// The records with these ids. Reversing an undo makes its calls' changes again.
    Named(Vec<String>),
    /// Every change since this time.
    Since(Timestamp),
}

/// The cells that were stopped for an undo. What they wrote as they exited is part of it.
#[derive(Debug, Clone, Default)]
pub struct StoppedCells {
    /// Their ids.
    pub cell_ids: Vec<u64>,
    /// When they were asked to stop.
    pub time: Timestamp,
}

pub(crate) struct Selection {
    /// The oldest first.
    pub records: Vec<Record>,
    /// The interrupted undo of exactly these records.
    pub interrupted: Option<Record>,
    pub aliases: VersionAliases,
}

struct Candidate {
    record: Record,
    has_net_changes: bool,
    is_log_only: bool,
    is_selected: bool,
}

impl Candidate {
    /// `log_paths` accumulates the logs of the newer records.
    fn new(record: Record, log_paths: &mut HashSet<PathBuf>) -> Self {
        let log_appends =
            record.list_effective_steps().filter(|step| step.action == Action::Modify(WriteKind::LogAppend));
        log_paths.extend(log_appends.map(|step| step.path.clone()));
        let is_log_only = record.list_effective_steps().all(|step| match step.action {
            Action::Modify(WriteKind::LogAppend) => true,
            Action::Modify(_) if is_shared_memory_index(&step.path) => true,
            Action::Create | Action::Modify(WriteKind::Append) => {
                record.calls.is_empty() && log_paths.contains(&step.path)
            }
            _ => false,
        });
        // The first step of a running record may still be pending.
        let has_net_changes = !History::from_records([&record]).list_changes().is_empty()
            || record.is_running
            || record.is_truncated;
        Self {
            is_log_only: is_log_only && !record.has_running_call(),
            record,
            has_net_changes,
            is_selected: false,
        }
    }

    /// Whether it is a cell's record that has not been undone.
    fn is_active(&self) -> bool {
        !self.record.is_undo() && !self.record.is_undone
    }

    fn is_undoable(&self) -> bool {
        self.is_active() && self.has_net_changes
    }

    /// A background record counts from the start of the call that it followed.
    fn get_call_time(&self) -> Timestamp {
        let call_group = self.record.header.call_group.filter(|_| self.record.calls.is_empty());
        call_group.and_then(|time| Timestamp::from_microsecond(time).ok()).unwrap_or(self.record.time)
    }

    fn get_call_group(&self) -> Option<(u64, i64)> {
        self.record.header.cell_id.zip(self.record.header.call_group)
    }
}

pub(crate) fn select_records(
    journal: &Journal,
    workspace: &Path,
    target: &UndoTarget,
    stopped: &StoppedCells,
) -> Result<Selection, UndoError> {
    let mut candidates = load_candidates(journal, workspace, target)?;
    let selected_ids: Vec<_> =
        candidates.iter().filter(|c| c.is_selected).map(|c| c.record.id.clone()).collect();
    let interrupted = candidates.iter().find(|Candidate { record, is_selected, .. }| {
        record.is_interrupted_undo()
            && !is_selected
            && (selected_ids.is_empty() || record.header.undoes.iter().any(|id| selected_ids.contains(id)))
    });
    let interrupted_id = interrupted.map(|candidate| candidate.record.id.clone());
    match interrupted.map(|candidate| candidate.record.header.undoes.clone()) {
        Some(ids) => candidates = load_candidates(journal, workspace, &UndoTarget::Named(ids))?,
        None => {
            candidates.reverse();
            select_call_groups(&mut candidates, target, stopped);
            select_overlapping(&mut candidates, stopped);
            candidates.reverse();
        }
    }
    let mut selection =
        Selection { records: Vec::new(), interrupted: None, aliases: VersionAliases::default() };
    for Candidate { record, is_selected, .. } in candidates.into_iter().rev() {
        selection.aliases.extend(&record.version_aliases);
        if is_selected {
            selection.records.push(record);
        } else if Some(&record.id) == interrupted_id.as_ref() {
            selection.interrupted = Some(record);
        }
    }
    if selection.records.is_empty() { Err(UndoError::NothingToUndo(workspace.into())) } else { Ok(selection) }
}

/// Loads the records back to the oldest that `target` needs, the newest first, and marks those that it names.
fn load_candidates(
    journal: &Journal,
    workspace: &Path,
    target: &UndoTarget,
) -> Result<Vec<Candidate>, UndoError> {
    let (mut candidates, mut log_paths) = (Vec::<Candidate>::new(), HashSet::new());
    let mut missing_ids: BTreeSet<_> =
        if let UndoTarget::Named(ids) = target { ids.iter().collect() } else { BTreeSet::new() };
    // Older records are not needed, once this is known.
    let mut start_time = if let UndoTarget::Since(time) = target { Some(*time) } else { None };
    for record in journal.load_records(workspace)? {
        if start_time > Some(record.as_ref().map_or_else(|error| error.time, |record| record.time)) {
            break;
        }
        let mut candidate = match record {
            Ok(record) => Candidate::new(record, &mut log_paths),
            Err(error) if matches!(target, UndoTarget::Named(_)) && !missing_ids.contains(&error.id) => {
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let record = &candidate.record;
        match target {
            UndoTarget::Since(_) => candidate.is_selected = candidate.is_undoable(),
            UndoTarget::Named(_) if !record.is_rolled_back && missing_ids.remove(&record.id) => {
                if record.is_undone {
                    return Err(UndoError::AlreadyUndone(record.id.clone()));
                }
                start_time = missing_ids.is_empty().then_some(record.time);
                candidate.is_selected = true;
            }
            UndoTarget::Last if start_time.is_none() && record.is_interrupted_undo() => {
                start_time = Some(record.time)
            }
            UndoTarget::Last
                if candidate.is_undoable()
                    && !candidate.is_log_only
                    && start_time <= Some(candidate.get_call_time()) =>
            {
                start_time = Some(candidate.get_call_time());
                candidates.iter_mut().for_each(|newer| newer.is_selected = false);
                candidate.is_selected = true;
            }
            _ => {}
        }
        candidates.push(candidate);
    }
    match target {
        UndoTarget::Named(_) if let Some(id) = missing_ids.first() => {
            return Err(UndoError::UnknownRecord(id.to_string()));
        }
        UndoTarget::Since(time)
            if let Some(gap) =
                journal.store.find_latest_gap(&list_workspace_keys(workspace)).filter(|gap| gap >= time) =>
        {
            let complete_from = gap.checked_add(SignedDuration::from_micros(1)).unwrap_or(gap);
            return Err(UndoError::IncompletePeriod { complete_from });
        }
        // Only logs have changed.
        UndoTarget::Last if start_time.is_none() => {
            candidates
                .iter_mut()
                .filter(|candidate| candidate.is_undoable())
                .take(1)
                .for_each(|c| c.is_selected = true);
        }
        _ => {}
    }
    Ok(candidates)
}

/// Adds the background records that followed each selected call. `candidates` has the oldest first.
fn select_call_groups(candidates: &mut [Candidate], target: &UndoTarget, stopped: &StoppedCells) {
    let (mut call_groups, mut selected_groups) = (HashSet::new(), HashSet::new());
    for candidate in candidates {
        let Some(group) = candidate.get_call_group() else { continue };
        let follows_selection = call_groups.contains(&group)
            || (selected_groups.contains(&group) && stopped.includes(&candidate.record));
        candidate.is_selected |= follows_selection
            && candidate.record.calls.is_empty()
            && candidate.is_undoable()
            && !candidate.is_log_only;
        if candidate.is_selected {
            selected_groups.insert(group);
            let stands_for_call = !candidate.record.calls.is_empty() || matches!(target, UndoTarget::Last);
            call_groups.extend(stands_for_call.then_some(group));
        }
    }
}

/// Adds the later records that change a selected path and are no deliberate work. `candidates` has the oldest first.
fn select_overlapping(candidates: &mut [Candidate], stopped: &StoppedCells) {
    let (mut paths, mut cell_ids) = (BTreeSet::<PathBuf>::new(), HashSet::new());
    for candidate in candidates {
        let record = &candidate.record;
        let is_own_background_change = record.header.cell_id.is_some_and(|id| cell_ids.contains(&id))
            && (record.calls.is_empty() || candidate.is_log_only);
        let overlaps = |path: &PathBuf| {
            let next = paths.range::<Path, _>((Bound::Included(&**path), Bound::Unbounded)).next();
            next.is_some_and(|next| next.starts_with(path))
                || path.ancestors().any(|ancestor| paths.contains(ancestor))
        };
        candidate.is_selected |= candidate.is_active()
            && (is_own_background_change || !candidate.has_net_changes || stopped.includes(record))
            && record.list_paths().any(overlaps);
        if candidate.is_selected {
            paths.extend(record.list_paths().cloned());
            cell_ids.extend(record.header.cell_id);
        }
    }
}

impl StoppedCells {
    fn includes(&self, record: &Record) -> bool {
        record.time >= self.time && record.header.cell_id.is_some_and(|id| self.cell_ids.contains(&id))
    }
}
