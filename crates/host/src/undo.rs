//! Lists and undoes a workspace's changes. The journal does the work; this stops the cells that use the files.

use std::collections::BTreeSet;

use capsule_broker::audit::Area;
use capsule_journal::{
    Journal, Record, Retention, StoppedCells, UndoOutcome, UndoPlan, UndoTarget, UnreadableRecord,
};
use jiff::Timestamp;

use crate::caller::Caller;
use crate::catalog::Catalogs;
use crate::cell_control::{AffectedCell, Request};
use crate::error::{Error, cannot};

/// What a cell writes as it exits can involve further files, and so further cells.
const MAX_STOP_ROUNDS: usize = 3;

/// The undo journal of one state directory.
pub struct Changes<'a> {
    pub(crate) catalogs: &'a Catalogs,
}

/// An undo that had no obstacle when it was planned.
pub struct Undo {
    /// What it does.
    pub plan: UndoPlan,
    /// The capsules with a running cell that it stops first.
    pub capsules_to_stop: BTreeSet<String>,
}

impl Changes<'_> {
    fn get_journal(&self) -> Result<(&Journal, Retention), Error> {
        Ok((
            &self.catalogs.state.services.journal,
            self.catalogs.get_retention(&self.catalogs.current()?.file),
        ))
    }

    /// The records of `caller`'s workspace, the newest first.
    pub fn list_records<'a>(
        &self,
        caller: &'a Caller,
    ) -> Result<impl Iterator<Item = Result<Record, UnreadableRecord>> + use<'a>, Error> {
        let (journal, retention) = self.get_journal()?;
        journal
            .list_records(&caller.workspace.path, retention)
            .map_err(cannot("read", &self.catalogs.state.folders.undo()))
    }

    /// Finds the records of `target`, and checks that they can be undone. This stops no cell and changes no file.
    pub async fn plan(&self, caller: &Caller, target: &UndoTarget) -> Result<Undo, Error> {
        self.plan_after_stopping(caller, target, &StoppedCells::default()).await
    }

    async fn plan_after_stopping(
        &self,
        caller: &Caller,
        target: &UndoTarget,
        stopped: &StoppedCells,
    ) -> Result<Undo, Error> {
        let (journal, retention) = self.get_journal()?;
        let plan = journal.plan_undo(&caller.workspace.path, target, stopped, retention)?;
        let cells = self.contact_cells(&plan, false).await;
        if stopped.time.is_zero() {
            plan.ensure_no_other_writer(&Vec::from_iter(cells.iter().map(|cell| cell.host_pid)))?;
        }
        Ok(Undo { plan, capsules_to_stop: cells.into_iter().map(|cell| cell.capsule).collect() })
    }

    async fn contact_cells(&self, plan: &UndoPlan, should_stop: bool) -> Vec<AffectedCell> {
        let request = Request {
            file_ids: plan.list_affected_files(),
            cell_ids: plan.list_writing_cells(),
            should_stop,
        };
        self.catalogs.state.cell_control.broadcast(&request).await
    }

    /// Stops the cells that use `undo`'s files, and then reverses its records with what those cells wrote as they exited.
    pub async fn undo(&self, caller: &Caller, mut undo: Undo) -> Result<UndoOutcome, Error> {
        let ids: Vec<_> = undo.plan.records.iter().map(|record| record.id.clone()).collect();
        self.catalogs.state.record_act(caller, Area::Fs, "undo", &ids.join(" "))?;
        // Calls that were made after the plan was shown are not part of it.
        let (target, mut stopped) = (UndoTarget::Named(ids), StoppedCells::default());
        for _ in 0..MAX_STOP_ROUNDS {
            if undo.capsules_to_stop.is_empty() {
                break;
            }
            if stopped.time.is_zero() {
                stopped.time = Timestamp::now();
            }
            stopped
                .cell_ids
                .extend(self.contact_cells(&undo.plan, true).await.iter().filter_map(|cell| cell.cell_id));
            undo = self.plan_after_stopping(caller, &target, &stopped).await?;
        }
        let (journal, retention) = self.get_journal()?;
        let (journal, workspace, principal) =
            (journal.clone(), caller.workspace.path.clone(), caller.principal.clone());
        let run = move || journal.undo(&workspace, &principal, &target, &stopped, retention);
        Ok(tokio::task::spawn_blocking(run)
            .await
            .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?)
    }
}
