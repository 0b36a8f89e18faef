//! From a folder to a capsule that can be approved: verify, authorize, describe.

pub(crate) mod configured;
pub(crate) mod consent;
pub(crate) mod discovery;
mod packed;
pub(crate) mod pins;
pub(crate) mod proposal;
mod source_guard;
pub(crate) mod verified;
mod versions;
pub(crate) mod wrap;

use std::path::Path;
use std::sync::Arc;

use capsule_broker::{CapsuleConfig, StorePaths};
use capsule_policy::{Approval, Authority, Descriptors, Digest, Grants, Pins};

use crate::admission::proposal::Proposal;
use crate::admission::verified::Verified;
use crate::caller::Caller;
use crate::capsule::{Active, Authorized, Placement};
use crate::catalog::version::{Catalog, limits_for};
use crate::cells::Cells;
use crate::error::{ActivationError, Error};
use crate::grant::{Terms, drop_stale_extras};
use crate::state::State;
use crate::state::scratch::Scratch;

/// Takes a capsule from its source to a [`Proposal`]. `add`, `run` and an agent's configuration all go this way.
pub struct Admission {
    pub(crate) state: Arc<State>,
    pub(crate) cells: Cells,
}

#[derive(Clone, Copy)]
enum Purpose<'a> {
    Install,
    Trial,
    /// An agent's configuration gives this approval, in place of the operator's answer.
    Configured(&'a Approval),
}

impl Admission {
    /// Reads the capsule at `path` and checks its digest.
    pub fn verify(&self, caller: &Caller, path: &Path) -> Result<Verified, Error> {
        let verified = Verified::read(path, self.cells.catalogs.current()?.policy());
        self.admitting(caller, "verify", &path.to_string_lossy(), verified)
    }

    /// Prepares a capsule for [`Operator::install`](crate::Operator::install). The guest runs once, with no capability, to
    /// describe itself; an MCP server does not run yet. On an upgrade, what the operator held back stays held back.
    pub async fn propose(
        &self,
        caller: &Caller,
        verified: Verified,
        terms: &Terms,
    ) -> Result<Proposal, Error> {
        self.propose_for(Purpose::Install, caller, verified, terms).await
    }

    /// Prepares a capsule for [`Calls::try_tool`](crate::Calls::try_tool). It gets nothing that belongs to an installed
    /// capsule of the same name, and what it stores is deleted with the proposal.
    pub async fn propose_trial(
        &self,
        caller: &Caller,
        verified: Verified,
        terms: &Terms,
    ) -> Result<Proposal, Error> {
        self.propose_for(Purpose::Trial, caller, verified, terms).await
    }

    /// Records that nobody approved `proposal`, and returns the error that says so.
    pub fn decline(&self, caller: &Caller, proposal: &Proposal) -> Error {
        let error = ActivationError::Declined(proposal.active.authority().held().clone())
            .of(&proposal.verified.manifest.name);
        self.state.refuse_admission(caller, "approve", &proposal.verified.source, error)
    }

    pub(crate) fn admitting<T>(
        &self,
        caller: &Caller,
        step: &str,
        source: &str,
        outcome: Result<T, Error>,
    ) -> Result<T, Error> {
        outcome.map_err(|error| self.state.refuse_admission(caller, step, source, error))
    }

    async fn propose_for(
        &self,
        purpose: Purpose<'_>,
        caller: &Caller,
        verified: Verified,
        terms: &Terms,
    ) -> Result<Proposal, Error> {
        let source = verified.source.clone();
        self.admitting(caller, "activate", &source, self.prepare(caller, verified, terms, purpose).await)
    }

    async fn prepare(
        &self,
        caller: &Caller,
        verified: Verified,
        terms: &Terms,
        purpose: Purpose<'_>,
    ) -> Result<Proposal, Error> {
        self.state.distrust_workspace(caller);
        let catalog = self.cells.catalogs.current()?;
        let (manifest, name) = (&verified.manifest, &verified.manifest.name);
        let refuse = |why: ActivationError| why.of(name);
        let replaces =
            catalog.policy().capsules.get(name).filter(|_| matches!(purpose, Purpose::Install)).cloned();
        if let Some(other) =
            replaces.as_ref().filter(|old| old.source != verified.source && !terms.is_same_capsule)
        {
            return Err(refuse(ActivationError::NameTaken(capsule_policy::token_detection::redact_urls(
                &other.source,
            ))));
        }
        let mut approval = self.draft(&verified, replaces.as_ref(), terms).map_err(refuse)?;
        if let Purpose::Configured(given) = purpose {
            approval = Approval { pins: approval.pins, env: approval.env, ..given.clone() };
        }
        let limits = limits_for(catalog.policy(), manifest.runtime, Some(&approval));
        let scratch = matches!(purpose, Purpose::Trial)
            .then(|| Scratch::new(&self.state.folders.trials()))
            .transpose()?;
        let stores = match &scratch {
            Some(scratch) => {
                let [own, shared, identities, socket] =
                    ["own", "shared", "identities.sqlite", "listener.sock"]
                        .map(|name| scratch.path().join(name));
                StorePaths { own, shared, identities, socket }
            }
            None if matches!(purpose, Purpose::Configured(_)) => {
                self.state.folders.configured_stores(name, &approval.source)
            }
            None => {
                self.state.folders.stores(name, replaces.as_ref().map_or(&verified.source, |old| &old.source))
            }
        };
        let placement = Placement { trial: scratch.is_some(), stores, network: catalog.network.clone() };
        let authorized = Authorized::new(manifest.clone(), approval, limits, placement).map_err(refuse)?;
        let undiscovered = (manifest.runtime.is_session()).then(|| terms.grant.tools.clone());
        let active = match undiscovered {
            Some(_) => authorized.activate(Descriptors::default(), None),
            None => self.describe(caller, &verified, authorized).await,
        };
        let (active, previous): (Arc<Active>, _) = (
            active.map_err(refuse)?.into(),
            replaces.as_ref().and_then(|_| catalog.capsule(name).ok().cloned()),
        );
        let unconfirmed = self.unconfirmed(&catalog, caller, &active, replaces.as_ref(), terms)?;
        self.complete(
            &catalog,
            Proposal {
                verified,
                active,
                unconfirmed,
                replaces,
                previous,
                installed: false,
                undiscovered,
                scratch,
            },
        )
    }

    /// Checks what a proposal's descriptors make possible to check.
    pub(crate) fn complete(&self, catalog: &Catalog, mut proposal: Proposal) -> Result<Proposal, Error> {
        let Proposal { verified, active, previous, .. } = &proposal;
        if !verified.manifest.runtime.is_session() {
            active.tools().try_for_each(|tool| tool.schemas().map(drop))?;
        }
        if proposal.scratch.is_none() {
            catalog.check_names(active)?;
        }
        proposal.installed =
            previous.as_ref().is_some_and(|previous| {
                previous.approval() == active.approval()
                    && previous.withheld().is_ok_and(|tools| tools.is_empty())
            }) && self.state.store.get(&verified.manifest.name, verified.artifact.digest()).is_ok();
        Ok(proposal)
    }

    /// The approval that saying yes would give, still without the pin of the descriptors.
    fn draft(
        &self,
        verified: &Verified,
        old: Option<&Approval>,
        terms: &Terms,
    ) -> Result<Approval, ActivationError> {
        let manifest = &verified.manifest;
        let grants = match old {
            _ if let Some(exactly) = &terms.exactly => exactly.clone(),
            None => Grants::all(&manifest.requests),
            Some(old) => {
                let earlier = self
                    .state
                    .pinned_manifest(&manifest.name, old)
                    .map_or_else(|_| old.narrowed.clone(), |old| old.requests);
                old.answer().carried_over(&earlier, &manifest.requests)
            }
        };
        let Grants { granted, narrowed } =
            grants.limited_to(&terms.grant.capabilities, &manifest.requests)?;
        Grants::refuse_public_suffixes(&granted)?;
        let carried = match old.cloned().unwrap_or_default() {
            Approval { limits, only_for, only_in, env, previous, .. } if terms.exactly.is_some() => {
                Approval { limits, only_for, only_in, env, previous, ..Approval::default() }
            }
            old => old,
        };
        let mut approval = Approval {
            source: verified.source.clone(),
            version: verified.version.clone(),
            generated: verified.generated,
            interpreter: verified.interpreter.clone(),
            install: verified.install.clone(),
            prefix: terms.prefix.clone().or(carried.prefix.clone()),
            pins: Pins {
                manifest: Digest::of(&verified.manifest_bytes),
                artifact: verified.artifact.digest(),
                descriptors: Digest::default(),
            },
            contributes: manifest.contributes.clone(),
            grants: granted,
            narrowed,
            previous: old
                .map(|old| old.pins)
                .filter(|old| old.artifact != verified.artifact.digest())
                .or(carried.previous),
            ..carried
        };
        drop_stale_extras(&mut approval, manifest);
        terms.grant.add_extras(&mut approval, manifest)?;
        Ok(approval)
    }

    async fn describe(
        &self,
        caller: &Caller,
        verified: &Verified,
        authorized: Authorized,
    ) -> Result<Active, ActivationError> {
        let (config, manifest) = (&authorized.config, &verified.manifest);
        let guest = self.cells.catalogs.engines.load(manifest, verified.artifact.clone(), config).await?;
        if config.exact_files {
            self.cells
                .unrecorded_broker(caller, config, None, Vec::new())
                .file_mounts()
                .map_err(|why| ActivationError::NotExact(why.to_string()))?;
        }
        let without_grants =
            Arc::new(CapsuleConfig { authority: Authority::default(), ..(**config).clone() });
        let broker = self.cells.unrecorded_broker(caller, &without_grants, None, Vec::new());
        let json = async { guest.per_call()?.describe(broker, &manifest.contributes.tools).await };
        let json = json.await.map_err(ActivationError::Describe)?;
        let descriptors = Descriptors::parse(json.as_bytes(), manifest, &config.limits)?;
        authorized.activate(descriptors, Some(guest))
    }
}
