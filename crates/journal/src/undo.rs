//! Plans an undo, and makes it as a transaction.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::error::{RecordError, UndoError, add_path};
use crate::format::{Frame, Header};
use crate::history::History;
use crate::in_use::AffectedFiles;
use crate::inode::{FileId, Stat};
use crate::journal::Journal;
use crate::quota::{Charge, Retention};
use crate::record::Record;
use crate::recorder::Recorder;
use crate::recovery::release_backups;
use crate::restoration::Restoration;
use crate::selection::{Selection, StoppedCells, UndoTarget, select_records};
use crate::store::UNDO_LOCK;

/// How long the host of a stopped cell may take to close the cell's files.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// What an undo would do now.
pub struct UndoPlan {
    /// The records that it reverses, the oldest first.
    pub records: Vec<Record>,
    /// The interrupted undo that it finishes.
    pub interrupted: Option<Record>,
    /// Whether it may destroy more than the journal has capacity for, so that it could not be undone in turn.
    pub may_be_irreversible: bool,
    restoration: Restoration,
    affected_files: AffectedFiles,
}

/// The result of an undo that succeeded.
pub struct UndoOutcome {
    /// The id of its own record.
    pub id: String,
    /// What it did.
    pub plan: UndoPlan,
    /// Whether the journal had no capacity for some of what it destroyed, so that it cannot be undone.
    pub is_irreversible: bool,
}

impl UndoPlan {
    /// The changes that it reverses.
    pub fn history(&self) -> &History {
        &self.restoration.history
    }

    /// The regenerable directories, and the files that a cell created itself, which it leaves as they are.
    pub fn excluded_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.restoration.excluded_paths.iter()
    }

    /// The files that it changes, moves or deletes, with the other files of their databases.
    pub fn list_affected_files(&self) -> HashSet<FileId> {
        self.affected_files.0.keys().copied().collect()
    }

    /// The cells that are still adding to one of its records.
    pub fn list_writing_cells(&self) -> Vec<u64> {
        self.records
            .iter()
            .filter(|record| record.is_running)
            .filter_map(|record| record.header.cell_id)
            .collect()
    }

    /// Fails if a process other than `ignored_pids` is seen to have an affected file open for writing or locked.
    pub fn ensure_no_other_writer(&self, ignored_pids: &[u32]) -> Result<(), UndoError> {
        self.affected_files.ensure_no_visible_holder(ignored_pids)
    }
}

impl Journal {
    /// Finds the records of `target` in `workspace`, and verifies them. The comparison with the disk is skipped while a
    /// cell is still adding to one of them in the background.
    pub fn plan_undo(
        &self,
        workspace: &Path,
        target: &UndoTarget,
        stopped: &StoppedCells,
        retention: Retention,
    ) -> Result<UndoPlan, UndoError> {
        let quota = self.get_quota(retention);
        quota.enforce_retention()?;
        let Selection { records, interrupted, aliases } = select_records(self, workspace, target, stopped)?;
        if let Some(record) =
            records.iter().find(|record| record.has_running_call() || (record.is_running && record.is_undo()))
        {
            return Err(UndoError::StillRunning(record.id.clone()));
        }
        let history = History::with_aliases(records.iter().chain(&interrupted), aliases);
        let restoration = match records.iter().any(|record| record.is_running) {
            true => Restoration::preview(history),
            false => Restoration::verify(history, workspace)?,
        };
        let copied_bytes = restoration.estimate_copied_bytes(Stat::from_path(&self.store.join("."))?.id.0);
        Ok(UndoPlan {
            records,
            interrupted,
            may_be_irreversible: copied_bytes > 0 && !quota.has_capacity(Charge::Copy, copied_bytes)?,
            affected_files: AffectedFiles::collect(&restoration.history, restoration.other_links.values()),
            restoration,
        })
    }

    /// Plans the undo of `target` again, and makes it. After an error it rolls back the changes that it has made.
    pub fn undo(
        &self,
        workspace: &Path,
        principal: &str,
        target: &UndoTarget,
        stopped: &StoppedCells,
        retention: Retention,
    ) -> Result<UndoOutcome, UndoError> {
        let _undo_lock = self.store.lock_file(UNDO_LOCK)?;
        let plan = self.plan_undo(workspace, target, stopped, retention)?;
        if let Some(record) = plan.records.iter().find(|record| record.is_running) {
            return Err(UndoError::StillRunning(record.id.clone()));
        }
        let deadline = Instant::now() + if stopped.time.is_zero() { Duration::ZERO } else { CLOSE_TIMEOUT };
        while let Err(error) = plan.affected_files.ensure_unused() {
            if Instant::now() >= deadline {
                return Err(error);
            }
            std::thread::sleep(Duration::from_millis(10));
        }

        let mut recorder = self.begin_undo(&plan, workspace, principal, retention)?;
        let attempt = recorder
            .log
            .preallocate(estimate_log_bytes(plan.history()))
            .map_err(add_path(&self.store.join("")))
            .and_then(|()| {
                let consumed_backups = plan.restoration.execute(&mut recorder, false)?;
                recorder
                    .log
                    .append(&Frame::Committed(consumed_backups.clone()), &[])
                    .map(|()| consumed_backups)
            });
        let (id, is_irreversible) = (recorder.name.id.clone(), recorder.has_omitted_backup);
        let (consumed_backups, result) = match attempt {
            Ok(consumed_backups) => (consumed_backups, Ok(UndoOutcome { id, plan, is_irreversible })),
            Err(cause) => match self.roll_back(&mut recorder, workspace) {
                Ok(consumed_backups) => (consumed_backups, Err(UndoError::Io(cause))),
                Err(error) => {
                    tracing::debug!("cannot roll back undo {id}: {error}");
                    return Err(UndoError::Interrupted(cause));
                }
            },
        };
        // Recovery repeats these steps when the record is next read.
        if let Err(error) =
            release_backups(&self.store, &consumed_backups, &mut recorder.log).and_then(|released| {
                recorder.refresh_files(&released);
                recorder.finish()
            })
        {
            tracing::warn!("cannot finish the undo's record: {error}");
        }
        result
    }

    fn begin_undo(
        &self,
        plan: &UndoPlan,
        workspace: &Path,
        principal: &str,
        retention: Retention,
    ) -> io::Result<Recorder> {
        if let Some(record) = &plan.interrupted {
            let mut recorder = Recorder::resume(self.get_quota(retention), record)?;
            plan.restoration.track_staged_files(&mut recorder);
            return Ok(recorder);
        }
        // Each workspace that lists one of the records must list their undo too.
        let workspaces = plan.records.iter().map(|record| &*record.header.workspace);
        let header = Header {
            principal: principal.into(),
            workspace: workspaces.min().unwrap_or(workspace).into(),
            undoes: plan.records.iter().map(|record| record.id.clone()).collect(),
            ..Header::default()
        };
        self.begin_record(header, retention).map_err(|error| match error {
            RecordError::Journal(error) => add_path(&self.store.join(""))(error),
            error => io::Error::other(error),
        })
    }

    /// Reverses the steps of `recorder`'s own record. Returns the backups that this has consumed.
    fn roll_back(&self, recorder: &mut Recorder, workspace: &Path) -> Result<Vec<String>, UndoError> {
        let record = Record::read(&self.store, &recorder.name, recorder.log.file())?;
        let consumed_backups =
            Restoration::verify(History::from_records([&record]), workspace)?.execute(recorder, true)?;
        recorder.log.append(&Frame::RolledBack(consumed_backups.clone()), &[])?;
        Ok(consumed_backups)
    }
}

/// The space for an undo's steps and for their rollback, so that a disk that fills up cannot leave it halfway.
fn estimate_log_bytes(history: &History) -> u64 {
    const STEPS_PER_NAME: usize = 4;
    const STEP_BYTES: usize = 384;
    let paths = history.by_current_path.keys().chain(history.by_original_path.keys());
    paths.map(|path| STEPS_PER_NAME * (STEP_BYTES + path.as_os_str().len())).sum::<usize>().max(1) as u64
}
