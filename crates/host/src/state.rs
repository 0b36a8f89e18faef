//! The state folder: the policy, approved bytes, tokens, identities and the audit log.

pub(crate) mod files;
pub(crate) mod folders;
mod identities;
pub(crate) mod inventory;
pub(crate) mod keyring;
mod layout;
mod ownership;
pub(crate) mod policy_file;
pub(crate) mod scratch;
pub(crate) mod secrets_file;
mod snapshot;
mod store;
pub(crate) mod sweep;
pub(crate) mod tokens;
pub(crate) mod toml_merge;
pub(crate) mod usage_lock;
mod watcher;

use std::sync::{Arc, Weak};

use capsule_broker::Services;
use capsule_broker::audit::{Area, AuditLog, Event, Outcome};
use capsule_broker::bus::{Bus, Handlers, OPERATOR};
use capsule_broker::programs::Programs;
use capsule_cell::Progress;
use capsule_policy::token_detection::redact_urls;
use capsule_policy::{Approval, CapsuleName, Manifest, WorkspaceOrigin};
use capsule_source::Installer;
use tokio::sync::watch;

use crate::caller::Caller;
use crate::cell_control::CellControl;
use crate::error::{ActivationError, Error, cannot};
use crate::state::folders::Folders;
use crate::state::store::Store;
use crate::state::usage_lock::UsageLock;
use crate::state::watcher::Watcher;

/// What a host keeps on the disk. Any number of hosts can share one state folder.
pub struct State {
    pub(crate) folders: Folders,
    pub(crate) store: Store,
    pub(crate) installer: Installer,
    /// The sweeps that are under way in the background.
    pub(crate) sweeps: tokio_util::task::TaskTracker,
    pub(crate) services: Arc<Services>,
    pub(crate) watcher: Watcher,
    pub(crate) cell_control: CellControl,
    usage_lock: UsageLock,
}

impl State {
    pub(crate) fn new(
        folders: Folders,
        audit: AuditLog,
        handlers: Weak<dyn Handlers>,
        progress: Progress,
    ) -> Self {
        let (audit, programs) = (Arc::new(audit), Arc::new(Programs::new(folders.writable())));
        let off_limits = folders.off_limits().into();
        Self {
            store: Store(folders.store()),
            installer: Installer { trees: folders.trees(), off_limits, programs: programs.clone(), progress },
            services: Arc::new(Services {
                bus: Bus::new(audit.clone(), handlers),
                audit,
                moves_lock: folders.lock("moves"),
                journal: capsule_journal::Journal::new(folders.undo()),
                databases: Default::default(),
                protection_index: Default::default(),
                content_scanner: Default::default(),
                programs,
            }),
            sweeps: Default::default(),
            watcher: Watcher::new(&folders),
            cell_control: CellControl::new(folders.cell_sockets()),
            usage_lock: UsageLock::acquire(&folders),
            folders,
        }
    }

    /// Is marked as changed soon after the policy, a secret, a token or the set of offered tools may
    /// have changed. Subscribe first, and read them afterwards.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.watcher.subscribe()
    }

    /// Where state is kept.
    pub fn folders(&self) -> &Folders {
        &self.folders
    }

    /// Finds programs that neither a guest nor `caller`'s workspace can have chosen.
    pub fn programs(&self, caller: &Caller) -> &Arc<Programs> {
        self.distrust_workspace(caller);
        &self.services.programs
    }

    /// Each step that may start a program on `caller`'s behalf does this first.
    pub(crate) fn distrust_workspace(&self, caller: &Caller) {
        if caller.workspace.origin != WorkspaceOrigin::ImpliedHome {
            self.services.programs.distrust(&caller.workspace.path);
        }
    }

    /// The manifest that `approval` pins.
    pub(crate) fn pinned_manifest(&self, name: &CapsuleName, approval: &Approval) -> Result<Manifest, Error> {
        let bytes = self.store.get(name, approval.pins.manifest)?;
        let manifest = Manifest::parse(&format!("the manifest of {name}"), bytes.bytes())?;
        if manifest.name != *name || manifest.sha256 != Some(approval.pins.artifact) {
            return Err(ActivationError::OtherPins(manifest.name).of(name));
        }
        Ok(manifest)
    }

    /// Records that the agent does not get the capsule `name`.
    pub fn leave_out(&self, caller: &Caller, name: &CapsuleName, why: &dyn std::fmt::Display) {
        self.record_refusal(caller, Area::Admission, name, "publish", name, why);
    }

    /// Records a change of policy, which must not be made if this fails.
    pub(crate) fn record_change(
        &self,
        caller: &Caller,
        capsule: &str,
        operation: &str,
        target: &str,
        detail: &str,
    ) -> Result<(), Error> {
        self.record(&Event {
            capsule,
            detail,
            ..Event::new(Area::Policy, Outcome::Changed, &caller.principal, operation, &redact_urls(target))
        })
    }

    /// Records something that the operator does, which must not be done if this fails.
    pub(crate) fn record_act(
        &self,
        caller: &Caller,
        area: Area,
        operation: &str,
        target: &str,
    ) -> Result<(), Error> {
        self.record(&Event {
            capsule: OPERATOR,
            ..Event::new(area, Outcome::Allowed, &caller.principal, operation, target)
        })
    }

    fn record(&self, event: &Event<'_>) -> Result<(), Error> {
        self.services
            .audit
            .record(event)
            .map_err(|error| cannot("write the audit log in", &self.folders.audit())(error))
    }

    /// Records that a capsule failed the step `step` of admission, and returns `error`.
    pub(crate) fn refuse_admission(&self, caller: &Caller, step: &str, source: &str, error: Error) -> Error {
        match &error {
            Error::Refused { capsule, why } => {
                self.record_refusal(caller, Area::Admission, capsule, step, source, why)
            }
            error => self.record_refusal(caller, Area::Admission, "", step, source, error),
        }
        error
    }

    /// Records a refusal. It stands whether or not that works.
    pub(crate) fn record_refusal(
        &self,
        caller: &Caller,
        area: Area,
        capsule: &str,
        operation: &str,
        target: &str,
        why: &dyn std::fmt::Display,
    ) {
        let (target, detail) = (redact_urls(target), redact_urls(&why.to_string()));
        self.record_denial(&caller.principal, area, capsule, operation, &target, &detail);
    }

    pub(crate) fn record_denial(
        &self,
        principal: &str,
        area: Area,
        capsule: &str,
        operation: &str,
        target: &str,
        detail: &str,
    ) {
        let event =
            Event { capsule, detail, ..Event::new(area, Outcome::Denied, principal, operation, target) };
        if let Err(error) = self.services.audit.record(&event) {
            tracing::error!("cannot write the audit log: {error}");
        }
    }
}
