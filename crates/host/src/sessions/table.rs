//! The servers that each client's connection keeps, since servers have state.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use capsule_cell::{Server, Slot};
use capsule_policy::{EscapedLines, Principal};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::caller::Caller;
use crate::capsule::Active;
use crate::cell_control::Registration;
use crate::error::CallError;
use crate::lease::{Lease, LeaseStatus};
use crate::sessions::Sessions;
use crate::state::State;

const CHANGED: &str = "its grants or secrets changed";
const STOPPED_BY_UNDO: &str = "`capsule undo` stopped it, to restore files that it was using";
const DISPLACED: &str = "it was idle, and another connection needed its place (maxServerCells)";
/// A server decides how often it announces a change of its tools, so each check waits this long.
const CHECK_DELAY: Duration = Duration::from_millis(100);

/// An entry is locked while its server starts, so that there is only one.
pub(crate) type SessionTable = Mutex<HashMap<Key, Arc<tokio::sync::Mutex<TableEntry>>>>;

/// The connection, the installation, the principal and the workspace.
type Key = (u64, PathBuf, Principal, Arc<Path>);

#[derive(Default)]
pub(crate) struct TableEntry {
    session: Option<Arc<Session>>,
    /// Why an earlier server ended, until the client has been told.
    loss: Option<String>,
    last_used: Option<Instant>,
    was_called: bool,
    /// Whether the client was given its resources from memory, and is to list them again once it runs.
    was_listed: bool,
}

/// What a connection wants its server for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Call,
    /// Its client never sees why it failed.
    Listing,
    /// Nothing yet.
    Ahead,
}

/// A running server. It is closed once neither the table nor a call holds this.
pub(crate) struct Session {
    pub server: Arc<Server>,
    lease: Arc<Lease>,
    _closes: DropGuard,
}

impl Sessions {
    fn entry(&self, caller: &Caller, capsule: &Active) -> Arc<tokio::sync::Mutex<TableEntry>> {
        let Caller { connection, principal, workspace, .. } = caller;
        let key =
            (connection.id, capsule.config.stores.own.clone(), principal.clone(), workspace.path.clone());
        let mut table = self.table.lock();
        let entry = table.entry(key).or_insert_with_key(|key| {
            let (table, key, closed) = (Arc::downgrade(&self.table), key.clone(), connection.closed.clone());
            tokio::spawn(async move {
                closed.cancelled().await;
                table.upgrade().map(|table| table.lock().remove(&key));
            });
            Arc::default()
        });
        entry.clone()
    }

    /// The session that `caller`'s connection keeps, started under `lease` if there is none. If the last one
    /// has ended, one call fails, since a new server would answer as if nothing had gone before.
    pub(crate) async fn kept(
        &self,
        caller: &Caller,
        lease: Lease,
        wanted: Use,
    ) -> Result<Arc<Session>, CallError> {
        let capsule = lease.capsule.clone();
        let (name, shared) = (&capsule.manifest().name, self.entry(caller, &capsule));
        let mut entry = shared.lock().await;
        if let Some(session) = entry.session.take() {
            match (session.lease.status(), session.server.end()) {
                (LeaseStatus::Current, None) => entry.session = Some(session),
                (LeaseStatus::Current, Some(why)) => entry.loss = Some(why.to_string()),
                (status, _) => {
                    entry.loss = Some(CHANGED.into());
                    // An outdated server finishes the calls that it has, and is closed after the last.
                    if status == LeaseStatus::Revoked {
                        session.server.broker().end();
                    } else if Arc::strong_count(&session) == 1 {
                        session.server.close().await;
                    }
                }
            }
        }
        // A server that nothing has used had no state to lose.
        if entry.last_used.is_none() {
            entry.loss = None;
        }
        if wanted != Use::Ahead {
            entry.last_used = Some(Instant::now());
        }
        if wanted == Use::Call && caller.client.is_some() && !std::mem::replace(&mut entry.was_called, true) {
            self.cells.state.sweeps.spawn_blocking(super::regular_use::note(caller, &capsule));
        }
        if let Some(why) = entry.loss.take_if(|_| wanted == Use::Call) {
            let why = format!("This call was not made. The cause: {why}");
            return Err(CallError::StateLost { capsule: name.clone(), why });
        }
        if let Some(session) = &entry.session {
            return Ok(session.clone());
        }

        let slot = self.make_room(caller, &capsule).await.ok_or_else(|| CallError::Busy(name.clone()))?;
        let server = Arc::new(self.start_leased(caller, &lease, slot).await?);
        if let Some(client) = caller.client.as_ref().filter(|_| std::mem::take(&mut entry.was_listed)) {
            client.resources_changed();
        }
        let (lease, closes) = (Arc::new(lease), self.closing.child_token());
        tokio::spawn(supervise(
            self.cells.state.clone(),
            self.cells.state.cell_control.register(server.broker().clone()),
            Arc::downgrade(&shared),
            server.clone(),
            lease.clone(),
            closes.clone(),
        ));
        Ok(entry.session.insert(Arc::new(Session { server, lease, _closes: closes.drop_guard() })).clone())
    }

    /// A place for one more of this principal's servers. Many clients never end their sessions, so if there
    /// is none, the server that has been idle for longest gives up its own.
    async fn make_room(&self, caller: &Caller, capsule: &Active) -> Option<Slot> {
        let room = || Arc::new(Semaphore::new(capsule.limits().max_server_cells as usize));
        let cells = capsule.server_cells.lock().entry(caller.principal.clone()).or_insert_with(room).clone();
        if let Ok(slot) = cells.clone().try_acquire_owned() {
            return Some(slot);
        }
        let is_ours = |(_, installation, principal, _): &Key| {
            (installation, principal) == (&capsule.config.stores.own, &caller.principal)
        };
        let entries: Vec<_> = self
            .table
            .lock()
            .iter()
            .filter(|(key, _)| is_ours(key))
            .map(|(_, entry)| entry.clone())
            .collect();
        {
            let is_idle = |entry: &TableEntry| {
                entry.session.as_ref().is_some_and(|session| Arc::strong_count(session) == 1)
            };
            let idle = entries.iter().flat_map(|entry| entry.try_lock()).filter(|entry| is_idle(entry));
            let mut stalest = idle.min_by_key(|entry| entry.last_used)?;
            (stalest.session, stalest.loss) = (None, Some(DISPLACED.into()));
        }
        tokio::time::timeout(capsule.limits().startup_timeout(), cells.acquire_owned()).await.ok()?.ok()
    }

    /// Notes that `caller` lists `capsule`'s resources, and says whether its server is running.
    pub(crate) fn note_listing(&self, caller: &Caller, capsule: &Active) -> bool {
        self.entry(caller, capsule).try_lock().is_ok_and(|mut entry| {
            entry.was_listed = entry.session.is_none();
            !entry.was_listed
        })
    }

    /// If the server ended during a call, says in its `error` that the state is lost, so the next call need not.
    pub(crate) async fn with_loss(
        &self,
        caller: &Caller,
        session: &Arc<Session>,
        error: CallError,
    ) -> CallError {
        let capsule = &session.lease.capsule;
        if session.server.end().is_none() {
            return error;
        }
        self.entry(caller, capsule).lock().await.session.take_if(|kept| Arc::ptr_eq(kept, session));
        let why = match session.lease.status() {
            LeaseStatus::Revoked => format!("The cause: {CHANGED} during this call"),
            _ => format!("The cause: {error}"),
        };
        CallError::StateLost { capsule: capsule.manifest().name.clone(), why }
    }
}

/// Ends a server whose lease is revoked, and takes one whose lease is outdated, or whose files an undo needs, out of the table. Its tools
/// are checked whenever it says that they have changed.
async fn supervise(
    state: Arc<State>,
    registration: Registration,
    entry: Weak<tokio::sync::Mutex<TableEntry>>,
    server: Arc<Server>,
    lease: Arc<Lease>,
    closes: CancellationToken,
) {
    let check_tools = async {
        loop {
            server.tools_changed().await;
            tokio::time::sleep(CHECK_DELAY).await;
            if let Err(error) = server.after_change(lease.capsule.check_tools(&state, &server)).await {
                let name = &lease.capsule.manifest().name;
                return tracing::warn!(
                    "{name} is ended, since its tools cannot be checked: {}",
                    EscapedLines(error)
                );
            }
        }
    };
    let serve = async {
        if closes.run_until_cancelled(check_tools).await.is_none() {
            server.close().await;
        }
    };
    let follow_lease = async {
        lease.wait_until(|status| status != LeaseStatus::Current).await;
        if lease.status() == LeaseStatus::Outdated {
            remove_session(&entry, &server, CHANGED, |_| true).await;
        }
        if lease.status() != LeaseStatus::Revoked {
            lease.revoked().await;
        }
    };
    // Once it has left the table, the server is closed as soon as no call is using it.
    let follow_undo = async {
        registration.wait_for_stop_request().await;
        remove_session(&entry, &server, STOPPED_BY_UNDO, |_| true).await;
        std::future::pending().await
    };
    tokio::select! {
        () = follow_undo => {}
        () = serve => {}
        () = follow_lease => {}
        () = server.ended() => {}
    }
    drop(registration);
    // A session that stayed in the table would hold the files of a capsule that has been removed.
    if lease.status() == LeaseStatus::Revoked {
        remove_session(&entry, &server, CHANGED, |session| Arc::strong_count(session) == 1).await;
    }
}

async fn remove_session(
    entry: &Weak<tokio::sync::Mutex<TableEntry>>,
    server: &Arc<Server>,
    reason: &str,
    when: impl Fn(&Arc<Session>) -> bool,
) {
    let Some(entry) = entry.upgrade() else { return };
    let mut entry = entry.lock().await;
    if entry.session.take_if(|session| Arc::ptr_eq(&session.server, server) && when(session)).is_some() {
        entry.loss = Some(reason.into());
    }
}
