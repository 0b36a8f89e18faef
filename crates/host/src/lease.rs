//! The right to run under one approval. A narrower policy ends it, and a wider one does not.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use capsule_broker::{Answer, CapsuleConfig, Secret};
use capsule_policy::{Approval, Capability, Contributions, Grants, HttpRule, Pins, Principal, Workspace};
use parking_lot::Mutex;

use crate::caller::{Approved, Caller};
use crate::capsule::Active;
use crate::catalog::Catalogs;
use crate::catalog::version::Catalog;
use crate::error::CallError;

/// A call that ends sooner than this never starts the watcher.
const WATCH_DELAY: Duration = Duration::from_millis(100);

/// What one cell was started with, to be held against the policy as it is later.
pub(crate) struct Lease {
    catalogs: Arc<Catalogs>,
    pub capsule: Arc<Active>,
    pub secrets: Vec<Secret>,
    /// Where the policy has moved the principal's `home://`.
    pub home: Option<PathBuf>,
    /// When the principal logged in, if it is for a remote server.
    login: Option<jiff::Timestamp>,
    principal: Principal,
    workspace: Workspace,
    approved: Arc<Approved>,
    /// The capsule, with the grants that its own questions have led to since.
    baseline: Mutex<Arc<Active>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeaseStatus {
    /// A new cell would be just like this one.
    Current,
    /// Nothing was taken away, so running calls go on. A new cell would differ.
    Outdated,
    /// The cell holds something that it may no longer have.
    Revoked,
}

impl Lease {
    /// Fails if one of the capsule's variables has no value.
    pub fn new(
        catalogs: &Arc<Catalogs>,
        catalog: &Catalog,
        capsule: Arc<Active>,
        caller: &Caller,
    ) -> Result<Self, CallError> {
        Ok(Self {
            catalogs: catalogs.clone(),
            secrets: capsule.values_for(&caller.principal)?,
            login: capsule.login_of(&caller.principal),
            home: catalog.homes.get(&caller.principal).cloned(),
            principal: caller.principal.clone(),
            workspace: caller.workspace.clone(),
            approved: caller.connection.approved.clone(),
            baseline: capsule.clone().into(),
            capsule,
        })
    }

    pub fn status(&self) -> LeaseStatus {
        let (Ok(catalog), old) = (self.catalogs.current(), &self.baseline.lock().clone()) else {
            return LeaseStatus::Revoked;
        };
        let now = if old.config.trial { Ok(old) } else { catalog.capsule(&old.manifest().name) };
        let (Ok(now), true) = (now, catalog.homes.get(&self.principal) == self.home.as_ref()) else {
            return LeaseStatus::Revoked;
        };
        if !now
            .secrets_for(&self.principal)
            .is_ok_and(|secrets| self.secrets.iter().all(|old| is_kept(old, &secrets)))
            || (self.login.is_some() && now.login_of(&self.principal).is_none())
        {
            LeaseStatus::Revoked
        } else if Arc::ptr_eq(old, now) {
            LeaseStatus::Current
        } else if !includes(now, old) || !now.approval().serves(&self.principal, &self.workspace) {
            LeaseStatus::Revoked
        } else if now.approval().pins == old.approval().pins && now.config == old.config {
            LeaseStatus::Current
        } else if self.has_only_answers(now, old) {
            *self.baseline.lock() = now.clone();
            LeaseStatus::Current
        } else {
            LeaseStatus::Outdated
        }
    }

    /// Whether `now` differs from `old` only by what this connection has answered with "always". Its cell has that already.
    fn has_only_answers(&self, now: &Active, old: &Active) -> bool {
        let answers = self.approved.lock().get(&old.identity()).cloned().unwrap_or_default();
        let is_known = |held: &Capability| {
            old.authority().held().contains(held) || answers.contains(&(held.clone(), Answer::Always))
        };
        old.approval().ask
            && now.authority().held().iter().all(is_known)
            && (now.approval().pins.descriptors, now.authority().private())
                == (old.approval().pins.descriptors, old.authority().private())
            && *old.config == CapsuleConfig { authority: old.authority().clone(), ..(*now.config).clone() }
    }

    /// Returns once `is_over` is true of its status.
    pub async fn wait_until(&self, is_over: impl Fn(LeaseStatus) -> bool) {
        tokio::time::sleep(WATCH_DELAY).await;
        let mut changes = self.catalogs.state.changes();
        while !is_over(self.status()) && changes.changed().await.is_ok() {}
    }

    pub async fn revoked(&self) {
        self.wait_until(|status| status == LeaseStatus::Revoked).await;
    }

    /// Does `work`, unless the lease is revoked before it starts or while it runs.
    pub async fn run<T>(&self, work: impl Future<Output = Result<T, CallError>>) -> Result<T, CallError> {
        let revoked = || Err(CallError::Revoked(self.capsule.manifest().name.clone()));
        if self.status() == LeaseStatus::Revoked {
            return revoked();
        }
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.revoked() => revoked(),
        }
    }
}

/// Whether `now` approves the same code for all that `old` did. It destructures without `..`, so a new field does not
/// compile until its effect on running cells is decided.
fn includes(now: &Active, old: &Active) -> bool {
    let Approval {
        source,
        // A running call keeps the manifest and the descriptors that it started with.
        pins: Pins { artifact, manifest: _, descriptors: _ },
        // Prompt sections and hooks are looked up for each prompt.
        contributes: Contributions { tools, prompt_sections: _, prompt_hook: _ },
        allow_private,
        ask,
        act_for,
        listen_port,
        // Compared below as the authority, which is their intersection with the requests.
        grants: _,
        narrowed: _,
        // `Lease::status` checks these for the lease's own secrets, principal and workspace.
        reveal: _,
        secret_in: _,
        only_for: _,
        only_in: _,
        // These describe how the artifact was made, and `pins.artifact` covers the result.
        version: _,
        generated: _,
        interpreter: _,
        install: _,
        previous: _,
        // These apply from the next call or the next cell on.
        prefix: _,
        confirm: _,
        env: _,
        limits: _,
    } = now.approval();
    let (held, old_approval) = (Grants::all(now.authority().held()), old.approval());
    (source, artifact) == (&old_approval.source, &old_approval.pins.artifact)
        && old.authority().held().iter().all(|capability| held.allows(capability))
        && now
            .authority()
            .ruled_hosts()
            .difference(old.authority().ruled_hosts())
            .all(|host| !reaches(old, host))
        && *ask >= old_approval.ask
        && allow_private.is_superset(&old_approval.allow_private)
        && old_approval.listen_port.is_none_or(|port| *listen_port == Some(port))
        && act_for.is_superset(&old_approval.act_for)
        && tools.is_superset(&old_approval.contributes.tools)
}

/// Whether a cell of `capsule` may have a way to `host`.
fn reaches(capsule: &Active, host: &capsule_policy::Host) -> bool {
    let held = capsule.authority().held();
    capsule.approval().ask
        || held.admits(&Capability::Http(HttpRule::any_to(host.clone()).into()))
        || held
            .iter()
            .any(|held| matches!(held, Capability::NetConnect(endpoints) if endpoints.host == *host))
}

/// Whether the secret `old` still has its value, and may still go wherever it could.
fn is_kept(old: &Secret, secrets: &[Secret]) -> bool {
    secrets.iter().any(|now| {
        (&now.name, &now.value) == (&old.name, &old.value)
            && now.rule.hosts.is_superset(&old.rule.hosts)
            && now.rule.revealed >= old.rule.revealed
            && now.rule.places.is_superset(&old.rule.places)
    })
}
