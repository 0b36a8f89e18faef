//! Learning what an MCP server offers. It may need its grants merely to start, so unlike any other
//! guest it is described under them, once they are approved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use capsule_cell::{Invocation, RejectedTool};
use capsule_policy::{Descriptors, EnvName, Escaped, ToolName};
use tokio::sync::Semaphore;

use crate::admission::Admission;
use crate::admission::proposal::Proposal;
use crate::caller::Caller;
use crate::capsule::{Active, Authorized, Placement};
use crate::error::{ActivationError, CallError, Error};
use crate::grant::listed;
use crate::sessions::resources::remember_lists;
use crate::sessions::start_server;

impl Admission {
    /// Starts the server of a proposal that is not [described](Proposal::is_described) yet, and asks
    /// what it offers. Calling this is the approval of its grants.
    pub async fn discover(&self, caller: &Caller, proposal: Proposal) -> Result<Proposal, Error> {
        self.discover_with_secrets(caller, proposal, &BTreeMap::new()).await
    }

    /// As [`Self::discover`], with `replacements` in place of the stored values of those secrets. Stores none of them.
    pub async fn discover_with_secrets(
        &self,
        caller: &Caller,
        proposal: Proposal,
        replacements: &BTreeMap<EnvName, String>,
    ) -> Result<Proposal, Error> {
        let source = proposal.verified.source.clone();
        self.admitting(
            caller,
            "discover",
            &source,
            self.describe_server(caller, proposal, replacements).await,
        )
    }

    async fn describe_server(
        &self,
        caller: &Caller,
        mut proposal: Proposal,
        replacements: &BTreeMap<EnvName, String>,
    ) -> Result<Proposal, Error> {
        let Some(chosen) = proposal.undiscovered.take() else { return Ok(proposal) };
        let (catalog, outline) = (self.cells.catalogs.current()?, proposal.active.clone());
        let (manifest, config) = (outline.manifest(), &outline.config);
        let refuse = |why: ActivationError| why.of(&manifest.name);
        proposal.record_trial(&self.state, caller, "discover")?;
        let guest = self
            .cells
            .catalogs
            .engines
            .load(manifest, proposal.verified.artifact.clone(), config)
            .await
            .map_err(|why| refuse(why.into()))?;

        let zone = jiff::tz::TimeZone::system();
        let own =
            capsule_os::env::text("TZ").filter(|zone| !zone.is_empty() && !zone.starts_with([':', '/']));
        let time_zone = zone.iana_name().or(own.as_deref()).unwrap_or("UTC");
        let elicitation = Some(serde_json::json!({ "form": {}, "url": {} }));
        let tokens = crate::login::Logins { cells: self.cells.clone() }.tokens(caller, &outline);
        let how = Invocation { args: &manifest.args, time_zone, is_whole: true, elicitation, tokens };
        let describe = async {
            let _progress =
                (self.state.installer.progress)(&format!("Starting {} to ask what it offers", manifest.name));
            let config = Arc::new(capsule_broker::CapsuleConfig {
                is_proposed: proposal.replaces.is_none(),
                ..(**config).clone()
            });
            let mut secrets = outline.secrets_for(&caller.principal)?;
            for secret in &mut secrets {
                if let Some(value) = replacements.get(&secret.name) {
                    secret.value.clone_from(value);
                }
            }
            let broker = self.cells.broker(caller, &config, catalog.homes.get(&caller.principal), secrets)?;
            let slot = Arc::new(Semaphore::new(1))
                .try_acquire_owned()
                .map_err(|_| CallError::Busy(manifest.name.clone()))?;
            let server = start_server(&guest, broker, slot, how).await?;
            let described =
                server.describe(time_zone).await.map_err(|cause| CallError::of_server(&server, cause))?;
            if described.0.server.as_ref().is_some_and(|server| server.resources) {
                remember_lists(caller, &outline, &server).await;
            }
            Ok::<_, CallError>(described)
        };
        let (mut descriptors, left_out) =
            describe.await.map_err(|why| refuse(ActivationError::Discovery(why.into())))?;
        for RejectedTool { name, why } in left_out {
            tracing::warn!("`{}` is left out: {}", Escaped::brief(&name), Escaped::brief(&why));
        }

        let previous = proposal.previous.as_deref();
        if let Some(same) =
            previous.filter(|old| old.approval().pins.artifact == outline.approval().pins.artifact)
        {
            let since = same.read_withheld().map(|withheld| withheld.offered).unwrap_or_default();
            descriptors.add_later_tools(same.descriptors(), since);
        }
        let activate = || {
            let descriptors = Descriptors::parse(&descriptors.to_json(), manifest, &config.limits)?;
            let chosen = if chosen.is_empty() { &manifest.contributes.tools } else { &chosen };
            has_tools(&descriptors, chosen)?;
            let mut approval = outline.approval().clone();
            let earlier = proposal.replaces.as_ref().map(|old| old.confirm.clone()).unwrap_or_default();
            has_tools(&descriptors, &(&approval.confirm - &earlier))?;
            approval.contributes.tools = exposed(&descriptors, chosen, previous);
            approval.contributes.prompt_sections =
                descriptors.prompt_sections.iter().map(|section| section.name.clone()).collect();
            let placement = Placement {
                trial: config.trial,
                stores: config.stores.clone(),
                network: config.network.clone(),
            };
            Authorized::new(manifest.clone(), approval, config.limits.clone(), placement)?
                .activate(descriptors, Some(guest))
        };
        proposal.active = Arc::new(activate().map_err(refuse)?);
        self.complete(&catalog, proposal)
    }
}

/// Those `chosen`, or else all. An operator who exposed only some of an earlier version keeps to those.
fn exposed(
    descriptors: &Descriptors,
    chosen: &BTreeSet<ToolName>,
    previous: Option<&Active>,
) -> BTreeSet<ToolName> {
    let subset =
        previous.filter(|old| old.approval().contributes.tools.len() < old.descriptors().tools.len());
    let only = Some(chosen)
        .filter(|chosen| !chosen.is_empty())
        .or(subset.map(|old| &old.approval().contributes.tools));
    descriptors
        .tools
        .iter()
        .map(|tool| tool.name.clone())
        .filter(|name| only.is_none_or(|only| only.contains(name)))
        .collect()
}

pub(crate) fn has_tools(
    descriptors: &Descriptors,
    wanted: &BTreeSet<ToolName>,
) -> Result<(), ActivationError> {
    let names = || descriptors.tools.iter().map(|tool| &tool.name);
    match wanted.iter().find(|name| !names().any(|known| known == *name)) {
        Some(absent) => Err(ActivationError::UnknownTool(absent.clone(), listed(names()))),
        None => Ok(()),
    }
}
