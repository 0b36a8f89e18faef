//! The host: one state folder, and the parts that work on it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use capsule_broker::audit::AuditLog;
use capsule_cell::{Diagnosis, Progress};
use capsule_policy::Settings;
use serde_json::Value;

use crate::admission::Admission;
use crate::admission::proposal::Proposal;
use crate::admission::verified::Verified;
use crate::asking::Questions;
use crate::caller::Caller;
use crate::calls::Calls;
use crate::calls::reply::Reply;
use crate::catalog::Catalogs;
use crate::catalog::version::Catalog;
use crate::cells::Cells;
use crate::engines::Engines;
use crate::error::{CallError, Error, cannot};
use crate::events::Events;
use crate::grant::Terms;
use crate::operator::Operator;
use crate::sessions::Sessions;
use crate::state::State;
use crate::state::folders::Folders;

/// How to open a [`Host`].
#[derive(Clone)]
pub struct Options {
    /// Where state is kept.
    pub folders: Folders,
    /// The `capsule` program, of the same version as this library. By default it is found on `PATH`.
    pub program: PathBuf,
    /// Told when slow work starts, with a line that describes it.
    pub progress: Progress,
    /// Whether it serves many calls, and so gains by pooled instances and spare cells. A host that
    /// makes one call and exits turns this off.
    pub is_long_running: bool,
}

impl Options {
    /// The defaults, with state in `folders`.
    pub fn new(folders: Folders) -> Self {
        Self {
            folders,
            program: "capsule".into(),
            progress: Arc::new(|_| Box::new(())),
            is_long_running: true,
        }
    }

    /// The defaults, with the state that the `capsule` program would use.
    pub fn from_env() -> Result<Self, Error> {
        Folders::from_env().map(Self::new)
    }
}

/// Admits capsules and runs their tools. Any number of hosts, in any processes, can share one
/// state folder, and each sees the others' changes by its next call.
///
/// It has the few methods that most programs need. The rest are on its parts.
pub struct Host {
    admission: Admission,
    operator: Operator,
    calls: Calls,
    events: Arc<Events>,
}

impl Host {
    /// Opens a host. This reads and creates nothing yet.
    pub fn open(
        Options { folders, program, progress, is_long_running }: Options,
    ) -> Result<Arc<Self>, Error> {
        let audit = AuditLog::new(folders.audit(), Settings::default().max_audit_bytes)
            .map_err(cannot("open", &folders.audit()))?;
        // The bus hands events to `Events`, whose cells publish on the bus.
        let events = Arc::new_cyclic(|events: &Weak<Events>| {
            let state = Arc::new(State::new(folders, audit, events.clone(), progress));
            let catalogs =
                Catalogs::new(state.clone(), Engines::new(&state, program, is_long_running)).into();
            Events::new(Cells { state, catalogs }, events.clone())
        });
        let cells @ Cells { state, catalogs } = &events.cells;
        Ok(Arc::new(Self {
            admission: Admission { state: state.clone(), cells: cells.clone() },
            operator: Operator { state: state.clone(), catalogs: catalogs.clone() },
            calls: Calls {
                questions: Questions::new(catalogs.clone()),
                cells: cells.clone(),
                sessions: Sessions::new(cells.clone()),
            },
            events,
        }))
    }

    /// Its folders, tokens, identities and audit log.
    pub fn state(&self) -> &State {
        &self.operator.state
    }

    /// The capsules that it offers.
    pub fn catalogs(&self) -> &Catalogs {
        &self.operator.catalogs
    }

    /// The way from a source to a proposal.
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Changes to the policy.
    pub fn operator(&self) -> &Operator {
        &self.operator
    }

    /// What calls have changed in the user's folders, and the way to undo that.
    pub fn changes(&self) -> crate::undo::Changes<'_> {
        crate::undo::Changes { catalogs: self.catalogs() }
    }

    /// The questions that wait for the user, in any host of this state folder.
    pub async fn waiting_questions(&self) -> Vec<crate::asking::waiting::WaitingQuestion> {
        crate::asking::waiting::all(&self.state().folders).await
    }

    /// Logs in to remote servers.
    pub fn logins(&self) -> crate::login::Logins {
        crate::login::Logins { cells: self.admission().cells.clone() }
    }

    /// Calls of tools, hooks and MCP servers.
    pub fn calls(&self) -> &Calls {
        &self.calls
    }

    /// The bus, handlers and uplinks.
    pub fn events(&self) -> &Events {
        &self.events
    }

    /// See [`Catalogs::current`].
    pub fn catalog(&self) -> Result<Arc<Catalog>, Error> {
        self.catalogs().current()
    }

    /// See [`Admission::verify`].
    pub fn verify(&self, caller: &Caller, path: &Path) -> Result<Verified, Error> {
        self.admission.verify(caller, path)
    }

    /// See [`Admission::propose`].
    pub async fn propose(
        &self,
        caller: &Caller,
        verified: Verified,
        terms: &Terms,
    ) -> Result<Proposal, Error> {
        self.admission.propose(caller, verified, terms).await
    }

    /// See [`Operator::install`].
    pub fn install(&self, caller: &Caller, proposal: &Proposal) -> Result<(), Error> {
        self.operator.install(caller, proposal)
    }

    /// See [`Calls::call`].
    pub async fn call(&self, caller: &Caller, tool: &str, arguments: Value) -> Result<Reply, CallError> {
        self.calls.call(caller, tool, arguments).await
    }

    /// Its Linux cells that are running.
    pub fn running_cells(&self) -> Vec<capsule_cell::RunningCell> {
        self.catalogs().engines.linux.running()
    }

    /// Checks each prerequisite of the engines by using it, and changes nothing.
    pub async fn diagnose(&self) -> Vec<Diagnosis> {
        let settings = self.catalog().map(|catalog| catalog.policy().settings.clone()).unwrap_or_default();
        self.catalogs().engines.diagnose(&settings).await
    }

    /// Ends the handlers, servers and spare cells. It waits for each server to save its state and exit, and briefly
    /// for every cell to be reaped. Without this, cells are killed when the process exits.
    pub async fn close(&self) {
        self.events.abandon();
        self.calls.sessions.closing.cancel();
        self.state().cell_control.close().await;
        self.catalogs().forget();
        let tidy = async {
            self.catalogs().engines.linux.reaped().await;
            self.state().sweeps.close();
            self.state().sweeps.wait().await;
        };
        _ = tokio::time::timeout(Duration::from_secs(2), tidy).await;
        self.state().services.databases.close();
        self.state().services.journal.close();
    }
}
