//! A cell's access to the outside world, and the one place where decisions are recorded.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use capsule_journal::{CellJournal, Journal, RecordError};
use capsule_policy::gate::{self, Operation};
use capsule_policy::{Capability, Denial, EnvName, Principal, Reason, Scope, ScopeRoots, WorkspaceOrigin};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::audit::{Area, AuditLog, Event, Outcome};
use crate::bus::Bus;
use crate::bus::inbox::Inbox;
use crate::call_scope::{Budget, CallScope, OpenCalls, Report};
use crate::cell_state::{FileState, NetState};
use crate::content_scanner::ContentScanner;
use crate::git::repository::linked_folder;
use crate::programs::Programs;
use crate::protection_index::ProtectionIndex;
use crate::secrets::{Mask, Secret};
use crate::{CallReason, CapsuleConfig, Databases, Exceeded, FailureNote, Fault, Refusal};

/// The audit log, stores and other resources that all the brokers of a host share.
#[derive(Debug)]
pub struct Services {
    /// Where decisions are recorded.
    pub audit: Arc<AuditLog>,
    /// The file that every process locks while it moves or links paths for a guest.
    pub moves_lock: PathBuf,
    /// The key-value and identity stores that are open.
    pub databases: Databases,
    /// What is known of the protected paths in the user's folders.
    pub protection_index: ProtectionIndex,
    /// Finds credentials in the content of files.
    pub content_scanner: ContentScanner,
    /// Where programs may come from.
    pub programs: Arc<Programs>,
    /// Where changes to the user's folders are kept.
    pub journal: Journal,
    /// The events of this process.
    pub bus: Arc<Bus>,
}

/// Performs and audits the effects of one cell. It holds what lasts as long as the cell does: its
/// authority, handles and connections. Each call in the cell has a [`CallScope`].
pub struct Broker {
    pub(crate) services: Arc<Services>,
    pub(crate) config: Arc<CapsuleConfig>,
    pub(crate) roots: ScopeRoots,
    pub(crate) files: FileState,
    pub(crate) net: NetState,
    pub(crate) principal: Principal,
    pub(crate) secrets: Vec<Secret>,
    pub(crate) reason: CallReason,
    pub(crate) inbox: OnceLock<Arc<Inbox>>,
    pub(crate) registration: Mutex<Option<String>>,
    masks: OnceLock<Masks>,
    call: u64,
    fault: SetOnce<Fault>,
    pub(crate) calls: OpenCalls,
    /// For how long its questions have waited.
    pub(crate) waited_ms: AtomicU64,
}

impl fmt::Debug for Broker {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.debug_tuple("Broker").field(&self.config.capsule).finish_non_exhaustive()
    }
}

/// What hides a call's secrets.
#[derive(Debug)]
pub(crate) struct Masks {
    /// From the guest: those that the operator has not revealed.
    pub hidden: Option<Mask>,
    /// From the log and from errors: all of them.
    pub all: Option<Mask>,
}

impl Broker {
    /// A broker for a new cell that serves `principal`.
    pub fn new(
        services: Arc<Services>,
        mut config: Arc<CapsuleConfig>,
        principal: Principal,
        roots: ScopeRoots,
        secrets: Vec<Secret>,
        reason: CallReason,
    ) -> Self {
        // In a linked worktree or a submodule, a grant of `cwd://.git` extends to the repository.
        let mut files = FileState::default();
        if config.authority.held().scopes().any(|scope| *scope == Scope::git_folder())
            && roots.workspace.origin != WorkspaceOrigin::ImpliedHome
            && let Some(folder) = linked_folder(&roots.workspace.path)
        {
            Arc::make_mut(&mut config).authority = config.authority.clone().with_git_folder(&folder);
            files.linked_git_folder = Some(folder);
        }
        Self {
            call: services.audit.next_call(),
            services,
            config,
            roots,
            principal,
            secrets,
            reason,
            inbox: OnceLock::new(),
            registration: Mutex::default(),
            masks: OnceLock::new(),
            files,
            net: NetState::default(),
            fault: SetOnce::new(),
            calls: OpenCalls::default(),
            waited_ms: 0.into(),
        }
    }

    /// What the capsule may do.
    pub fn config(&self) -> &CapsuleConfig {
        &self.config
    }

    /// On whose behalf the cell runs.
    pub fn principal(&self) -> &Principal {
        &self.principal
    }

    /// Why the cell runs.
    pub fn reason(&self) -> &CallReason {
        &self.reason
    }

    /// The cell's part of the undo journal.
    pub fn journal(&self) -> &CellJournal {
        &self.calls.journal
    }

    /// Where the cell's scopes are.
    pub fn roots(&self) -> &ScopeRoots {
        &self.roots
    }

    /// The guest's environment for this call.
    pub fn env(&self) -> impl Iterator<Item = (&EnvName, Cow<'_, str>)> {
        self.config.env.iter().map(|(name, value)| {
            let value = match self.secrets.iter().find(|secret| secret.name == *name) {
                Some(secret) if secret.rule.revealed => secret.value.as_str().into(),
                Some(secret) => secret.placeholder().into(),
                None => value.into(),
            };
            (name, value)
        })
    }

    /// `text` with a placeholder for each of the call's secrets, revealed ones included.
    pub fn redact<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.masks().all.as_ref().map_or(text.into(), |mask| mask.text(text))
    }

    pub(crate) fn masks(&self) -> &Masks {
        self.masks.get_or_init(|| Masks {
            hidden: Mask::of(self.secrets.iter().filter(|secret| !secret.rule.revealed), Secret::placeholder),
            all: Mask::of(self.secrets.iter(), |secret| crate::secrets::placeholder(&secret.name)),
        })
    }

    /// Starts a call, with fresh budgets. What is known of the disk and of hosts' addresses is forgotten.
    pub fn begin_call(&self) -> CallScope<'_> {
        self.files.anchors.lock().clear();
        self.files.nearby.lock().clear();
        self.net.resolved.lock().clear();
        self.calls.begin()
    }

    /// All the notes of the newest call.
    pub fn notes(&self) -> Vec<FailureNote> {
        self.calls.newest_notes()
    }

    /// Keeps `text` for the caller, in case the call fails. It is shown after the word "Capsule".
    pub fn note(&self, text: String) {
        self.keep(FailureNote::Failed(text), Report::OnFailure);
    }

    /// As [`Self::note`], whether or not the call fails.
    pub(crate) fn tell(&self, text: String) {
        self.keep(FailureNote::Failed(text), Report::Always);
    }

    fn keep(&self, note: FailureNote, report: Report) {
        self.calls.add_note(
            report,
            &match self.redact(&note.to_string()) {
                Cow::Borrowed(_) => note,
                Cow::Owned(redacted) => FailureNote::Failed(redacted),
            },
        );
    }

    /// Refuses every further effect.
    pub fn end(&self) {
        self.fail(Fault::Over);
    }

    /// Why effects are refused, once they are.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.get()
    }

    /// Returns when effects are refused.
    pub async fn faulted(&self) -> Fault {
        self.fault.wait().await.clone()
    }

    /// Writes a record about this call. If that fails, so does every later effect.
    pub fn record(
        &self,
        area: Area,
        operation: &str,
        target: &str,
        outcome: Outcome,
        detail: &str,
    ) -> Result<(), Fault> {
        self.write(Event { detail, ..Event::new(area, outcome, &self.principal, operation, target) })
    }

    /// Tells `tracing` of the bytes that an allowed operation has moved. That is no decision, so the log has none of it.
    pub(crate) fn trace_bytes(
        &self,
        area: Area,
        operation: &str,
        target: impl FnOnce() -> String,
        bytes: usize,
    ) {
        if tracing::enabled!(target: "capsule.audit.fs", tracing::Level::INFO)
            || tracing::enabled!(target: "capsule.audit.http", tracing::Level::INFO)
        {
            let (target, detail) = (target(), &format!("{bytes} bytes"));
            let (target, capsule) = (self.redact(&target), &*self.config.capsule);
            let event = Event::new(area, Outcome::Allowed, &self.principal, operation, &target);
            crate::audit::trace(&Event { capsule, call: Some(self.call), detail, ..event });
        }
    }

    fn write(&self, event: Event<'_>) -> Result<(), Fault> {
        let [target, detail, needs] = [event.target, event.detail, event.needs].map(|text| self.redact(text));
        let (capsule, call) = (&*self.config.capsule, Some(self.call));
        let event = Event { capsule, call, target: &target, detail: &detail, needs: &needs, ..event };
        self.services.audit.record(&event).map_err(|error| self.fail(Fault::Unaudited(error.to_string())))
    }

    /// Fails once effects are refused.
    pub fn live(&self) -> Result<(), Fault> {
        self.fault().map_or(Ok(()), |fault| Err(fault.clone()))
    }

    /// Records that an operation is allowed. Its effect must come after this.
    pub(crate) fn allow(&self, area: Area, operation: &str, target: &str) -> Result<(), Fault> {
        self.live()?;
        self.record(area, operation, target, Outcome::Allowed, "")
    }

    /// Asks the gate, and records its answer. The effect must come after this.
    pub(crate) fn authorize(
        &self,
        area: Area,
        operation: &str,
        target: &str,
        wanted: Operation<'_>,
    ) -> Result<(), Refusal> {
        self.check(area, operation, wanted)?;
        Ok(self.allow(area, operation, target)?)
    }

    /// The first half of [`Self::authorize`], for an operation with more to check. It records only a denial.
    pub(crate) fn check(&self, area: Area, operation: &str, wanted: Operation<'_>) -> Result<(), Refusal> {
        gate::check(&self.authority(), wanted).map_err(|denial| self.deny(area, operation, denial))
    }

    /// As [`Self::check`], but the user is asked first if the capsule is set to ask. They are shown `target`.
    pub(crate) async fn check_or_ask(
        &self,
        area: Area,
        operation: &str,
        target: &str,
        wanted: Operation<'_>,
    ) -> Result<(), Refusal> {
        loop {
            let Err(denial) = gate::check(&self.authority(), wanted) else { return Ok(()) };
            if !Box::pin(self.ask(&denial, target)).await {
                return Err(self.deny(area, operation, denial));
            }
        }
    }

    /// Whether the `fields` that a hook has returned may reach the system prompt.
    pub fn may_inject(&self, fields: &str) -> bool {
        let denial = gate::check(&self.config.authority, Operation::InjectPrompt).err();
        let (outcome, detail) = match &denial {
            None => (Outcome::Allowed, String::new()),
            Some(denial) => (Outcome::Denied, format!("{}: {}", denial.capability, denial.reason)),
        };
        self.record(Area::Prompt, "inject", fields, outcome, &detail).is_ok() && denial.is_none()
    }

    /// Records a denial and returns what the guest is to see.
    pub(crate) fn deny(&self, area: Area, operation: &str, denial: Denial) -> Refusal {
        self.deny_reporting(Report::Always, area, operation, denial)
    }

    /// As [`Self::deny`]. A denial that is reported only on failure does not count toward `maxDenials`.
    pub(crate) fn deny_reporting(
        &self,
        report: Report,
        area: Area,
        operation: &str,
        mut denial: Denial,
    ) -> Refusal {
        if let (true, Reason::NotRequested(needed)) = (self.config.generated, &denial.reason) {
            denial.reason = Reason::NotGranted(needed.clone());
        }
        // Git reads its folder before it writes there.
        let [reads_git, writes_git] =
            [Capability::FsRead, Capability::FsWrite].map(|kind| kind(Scope::git_folder()));
        let is_git = matches!(&denial.reason, Reason::Protected(_, needed) if *needed == reads_git);
        let also = Some(writes_git).filter(|writes| is_git && self.config.authority.held().covers(writes));
        let note = FailureNote::Denied {
            denial: denial.clone(),
            capsule: self.config.installed_as().cloned(),
            also,
        };
        let (detail, needs) =
            (format!("{}: {}", denial.capability, denial.reason), denial.needs().unwrap_or_default());
        let event = Event::new(area, Outcome::Denied, &self.principal, operation, &denial.target);
        let refused = self.refuse(
            Event { detail: &detail, needs: &needs, protected: denial.is_of_protected_path(), ..event },
            note,
            report,
        );
        refused.map_or_else(Refusal::from, |()| denial.into())
    }

    /// Records that an operation would pass a limit, and returns what the guest is to see.
    pub(crate) fn exceed(&self, area: Area, operation: &str, target: &str, exceeded: Exceeded) -> Refusal {
        let event = Event::new(area, Outcome::Denied, &self.principal, operation, target);
        let refused = self.refuse(
            Event { detail: &exceeded.to_string(), ..event },
            FailureNote::Exceeded(operation.into(), exceeded),
            Report::Always,
        );
        refused.map_or_else(Refusal::from, |()| Refusal::Exceeded(exceeded))
    }

    /// Records that a change to `target` is refused because it could not be undone, and returns what the guest is to see.
    pub(crate) fn refuse_unrecorded(
        &self,
        area: Area,
        operation: &str,
        target: &str,
        error: &RecordError,
    ) -> Refusal {
        let (event, detail) =
            (Event::new(area, Outcome::Denied, &self.principal, operation, target), &error.to_string());
        let note =
            FailureNote::Failed(format!("refused a change to {target:?} that it could not undo: {detail}"));
        let refused = self.refuse(Event { detail, ..event }, note, Report::Always);
        refused.map_or_else(Refusal::from, |()| rustix::io::Errno::NOSPC.into())
    }

    fn refuse(&self, event: Event<'_>, note: FailureNote, report: Report) -> Result<(), Fault> {
        self.live()?;
        self.write(event)?;
        self.keep(note, report);
        let limit = self.config.limits.max_denials;
        if report == Report::Always && !self.calls.charge(Budget::Denials, 1, limit) {
            let exceeded = Exceeded { what: "the number of denied operations", setting: "maxDenials", limit };
            return Err(self.fail(Fault::Exceeded(exceeded)));
        }
        Ok(())
    }

    fn fail(&self, fault: Fault) -> Fault {
        _ = self.fault.set(fault.clone());
        self.inbox.get().inspect(|inbox| inbox.close_all());
        fault
    }
}
