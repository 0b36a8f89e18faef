//! Uplinks: guests that keep running, each under a supervisor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use capsule_broker::audit::{Area, Outcome};
use capsule_broker::{Broker, CallReason};
use capsule_cell::{BUDGET_PERIOD, Call};
use capsule_policy::{CapsuleName, EscapedLines, Kind};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::caller::Caller;
use crate::cells::Cells;
use crate::error::{CallError, Error, cannot};
use crate::events::Events;
use crate::lease::{Lease, LeaseStatus};
use crate::state::files::create_private;

const ENTRY: &str = "uplink:run";

/// The wait before a restart doubles from the first to the last. A run that outlasts the last starts it over.
const FIRST_WAIT: Duration = Duration::from_millis(200);
const LAST_WAIT: Duration = Duration::from_secs(30);

/// The running uplinks of a state folder. Dropping this tells them to stop.
pub struct Uplinks {
    statuses: Arc<Statuses>,
    task: JoinHandle<()>,
    stop: DropGuard,
}

/// How one uplink is doing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UplinkStatus {
    /// Its capsule.
    pub capsule: CapsuleName,
    /// Whether it runs now, and is not waiting for a restart.
    pub running: bool,
    /// What it has registered as: `PLATFORM/NAME`.
    pub registered: Option<String>,
    /// How often it has ended without being told to.
    pub restarts: u64,
}

/// For each uplink, its restarts and the broker of its present run.
type Statuses = Mutex<BTreeMap<CapsuleName, (u64, Option<Arc<Broker>>)>>;

impl Uplinks {
    /// How each is doing.
    pub fn status(&self) -> Vec<UplinkStatus> {
        let status =
            |(capsule, (restarts, broker)): (&CapsuleName, &(u64, Option<Arc<Broker>>))| UplinkStatus {
                capsule: capsule.clone(),
                running: broker.is_some(),
                registered: broker.as_ref().and_then(|broker| broker.registration()),
                restarts: *restarts,
            };
        self.statuses.lock().iter().map(status).collect()
    }

    /// Tells each to stop, and returns when they have.
    pub async fn stop(self) {
        drop(self.stop);
        _ = self.task.await;
    }
}

impl Events {
    /// Runs every uplink that serves `caller`, as that caller, and follows changes of policy. One
    /// host of a state folder can do this at a time.
    pub fn start_uplinks(&self, caller: &Caller) -> Result<Uplinks, Error> {
        let path = self.cells.state.folders.lock("uplinks");
        create_private(path.parent().unwrap_or(&path))?;
        let lock = File::create(&path).map_err(cannot("lock", &path))?;
        lock.try_lock().map_err(|_| Error::UplinksTaken)?;
        let mut caller = caller.another(caller.principal.clone());
        caller.reason = CallReason::Uplink;
        let (statuses, stop) = (Arc::<Statuses>::default(), CancellationToken::new());
        let task =
            tokio::spawn(supervise_all(self.cells.clone(), caller, statuses.clone(), stop.clone(), lock));
        Ok(Uplinks { statuses, task, stop: stop.drop_guard() })
    }
}

/// Keeps one supervisor for each uplink that the policy approves.
async fn supervise_all(
    cells: Cells,
    caller: Caller,
    statuses: Arc<Statuses>,
    stop: CancellationToken,
    _lock: File,
) {
    let (mut supervisors, mut running) = (JoinSet::new(), BTreeSet::new());
    let mut changes = cells.state.changes();
    let mut warned_about = BTreeSet::new();
    while !stop.is_cancelled() {
        for capsule in cells.catalogs.current().iter().flat_map(|catalog| catalog.active()) {
            let (name, is_uplink) = (&capsule.manifest().name, capsule.authority().held().has(Kind::Uplink));
            if is_uplink && !capsule.serves(&caller) {
                if warned_about.insert(name.clone()) {
                    tracing::warn!(
                        "the uplink {name} does not run, since it does not serve {}",
                        caller.principal
                    );
                }
            } else if is_uplink {
                warned_about.remove(name);
                if running.insert(name.clone()) {
                    let (cells, caller, name) = (cells.clone(), caller.clone(), name.clone());
                    supervisors.spawn(
                        Supervisor { cells, caller, name, statuses: statuses.clone(), stop: stop.clone() }
                            .run(),
                    );
                }
            }
        }
        tokio::select! {
            () = stop.cancelled() => {}
            _ = changes.changed() => {}
            Some(Ok(name)) = supervisors.join_next() => running.retain(|other| *other != name),
        }
    }
    supervisors.join_all().await;
}

/// Runs one uplink again each time that it fails or its approval changes.
struct Supervisor {
    cells: Cells,
    caller: Caller,
    name: CapsuleName,
    statuses: Arc<Statuses>,
    stop: CancellationToken,
}

impl Supervisor {
    /// Returns the uplink's name once the host stops, or the policy no longer has it as an uplink.
    async fn run(self) -> CapsuleName {
        let (name, mut wait, mut restarts) = (&self.name, FIRST_WAIT, 0);
        // A Linux cell holds this until it is reaped, so two runs never overlap.
        let alone = Arc::new(Semaphore::new(1));
        let mut changes = self.cells.state.changes();
        while !self.stop.is_cancelled()
            && let Ok(catalog) = self.cells.catalogs.current()
            && let Ok(capsule) = catalog.capsule(name)
            && capsule.authority().held().has(Kind::Uplink)
            && capsule.serves(&self.caller)
        {
            let (started, lease) =
                (Instant::now(), Lease::new(&self.cells.catalogs, &catalog, capsule.clone(), &self.caller));
            let capsule = capsule.clone();
            drop(catalog);
            let why =
                match lease.map_err(|error| self.cells.refuse(&self.caller, Some(&capsule), ENTRY, error)) {
                    Ok(lease) => self.run_once(&lease, restarts, &alone).await,
                    Err(error) => Err(error),
                };
            let why = match why {
                Ok(Ended::Told) => {
                    (wait, restarts) = (FIRST_WAIT, 0);
                    continue;
                }
                Ok(Ended::Returned) => "it returned".into(),
                Err(error) => error.to_string(),
            };
            restarts += 1;
            self.statuses.lock().insert(name.clone(), (restarts, None));
            wait = if started.elapsed() > LAST_WAIT { FIRST_WAIT } else { wait };
            tracing::warn!("the uplink {name} ended, and starts again in {wait:?}: {}", EscapedLines(why));
            // A change of policy may be what it lacked.
            _ = tokio::time::timeout(wait, self.stop.run_until_cancelled(changes.changed())).await;
            wait = LAST_WAIT.min(wait * 2);
        }
        self.statuses.lock().remove(name);
        self.name
    }

    async fn run_once(
        &self,
        lease: &Lease,
        restarts: u64,
        alone: &Arc<Semaphore>,
    ) -> Result<Ended, CallError> {
        let (name, capsule) = (&self.name, &lease.capsule);
        // An uplink has no call to finish, so it restarts under a wider policy too.
        let mut told =
            pin!(self.stop.run_until_cancelled(lease.wait_until(|status| status != LeaseStatus::Current)));
        self.cells.state.distrust_workspace(&self.caller);
        let (guest, slot) = tokio::select! {
            biased;
            _ = &mut told => return Ok(Ended::Told),
            ready = async { (self.cells.guest(capsule).await, alone.clone().acquire_owned().await) } => ready,
        };
        guest.map_err(|error| self.cells.refuse(&self.caller, Some(capsule), ENTRY, error.into()))?;
        let (Ok(slot), LeaseStatus::Current) = (slot, lease.status()) else { return Ok(Ended::Told) };
        let broker = self.cells.leased_broker(&self.caller, lease)?;
        broker.record(Area::Uplink, "start", name, Outcome::Allowed, "")?;
        self.statuses.lock().insert(name.clone(), (restarts, Some(broker.clone())));

        let registration = self.cells.state.cell_control.register(broker.clone());
        let call = Call { slot, tool: ENTRY, arguments: RawValue::NULL, pinned: capsule.descriptors() };
        let (mut cell, mut _period) = (pin!(self.cells.run(lease, &broker, ENTRY, call, None)), None);
        loop {
            tokio::select! {
                ended = &mut cell => return ended.map(|_| Ended::Returned),
                _ = &mut told => break,
                () = registration.wait_for_stop_request() => break,
                () = tokio::time::sleep(BUDGET_PERIOD) => _period = Some(broker.begin_call()),
            }
        }
        broker.inbox().stop();
        let stopped =
            tokio::time::timeout(Duration::from_millis(capsule.limits().shutdown_timeout_ms), cell).await;
        let detail = if stopped.is_ok() { "" } else { "killed after shutdownTimeoutMs" };
        _ = broker.record(Area::Uplink, "stop", name, Outcome::Allowed, detail);
        Ok(Ended::Told)
    }
}

/// How a run that did not fail came to an end.
enum Ended {
    /// The host stopped, or the policy changed.
    Told,
    Returned,
}
