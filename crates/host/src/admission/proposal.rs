//! A capsule that waits for the operator's answer.

use std::collections::BTreeSet;
use std::sync::Arc;

use capsule_policy::{Approval, ApprovalField, EnvName, ToolName};

use crate::admission::consent::Unconfirmed;
use crate::admission::verified::Verified;
use crate::caller::Caller;
use crate::capsule::Active;
use crate::error::Error;
use crate::grant::Grant;
use crate::state::State;
use crate::state::scratch::Scratch;

/// A capsule as it would be if the operator approved it.
pub struct Proposal {
    pub(crate) verified: Verified,
    pub(crate) active: Arc<Active>,
    pub(crate) replaces: Option<Approval>,
    pub(crate) previous: Option<Arc<Active>>,
    pub(crate) installed: bool,
    pub(crate) unconfirmed: Vec<Unconfirmed>,
    /// The tools that the operator named, of an MCP server that has yet to be started.
    pub(crate) undiscovered: Option<BTreeSet<ToolName>>,
    /// Where a trial keeps what it stores, until it is over.
    pub(crate) scratch: Option<Scratch>,
}

impl Proposal {
    /// The capsule, with the grants that it would have.
    pub fn capsule(&self) -> &Arc<Active> {
        &self.active
    }

    /// Returns the revealed secrets that other users of the machine could read in its server's command line.
    pub fn list_exposed_secrets(&self) -> Vec<EnvName> {
        let (manifest, config) = (self.active.manifest(), &self.active.config);
        capsule_cell::list_exposed_secrets(&self.verified.artifact, &manifest.entry, &manifest.args, config)
    }

    /// The installed version that it would replace, if that one works.
    pub fn previous(&self) -> Option<&Arc<Active>> {
        self.previous.as_ref()
    }

    /// The approval that it would replace.
    pub fn replaces(&self) -> Option<&Approval> {
        self.replaces.as_ref()
    }

    /// What it would have that takes a flag of its own or a person's answer, and that its terms do not name.
    pub fn unconfirmed(&self) -> &[Unconfirmed] {
        &self.unconfirmed
    }

    /// Whether its tools are known. An MCP server's are not, until [`Admission::discover`](crate::Admission::discover).
    pub fn is_described(&self) -> bool {
        self.undiscovered.is_none()
    }

    /// Whether it differs from what is installed in nothing but its descriptors.
    pub fn has_approved_grants(&self) -> bool {
        use ApprovalField::{DescriptorsPin, PromptHook, PromptSections, Tools};
        self.replaces.as_ref().is_some_and(|old| {
            let changes = self.active.approval().compare_with(old);
            changes.keys().all(|field| matches!(field, DescriptorsPin | Tools | PromptSections | PromptHook))
        })
    }

    /// Whether it has the same grants and settings as the installed version, whatever its code.
    pub fn keeps_grants(&self) -> bool {
        use ApprovalField::{
            ArtifactPin, DescriptorsPin, ManifestPin, Previous, PromptHook, PromptSections, Tools, Version,
        };
        self.previous.as_ref().is_some_and(|old| {
            let changes = self.active.approval().compare_with(old.approval());
            self.active.manifest().compare_with(old.manifest()).is_empty()
                && changes.keys().all(|field| {
                    matches!(field, Version | ManifestPin | ArtifactPin | DescriptorsPin | Previous)
                        || matches!(field, Tools | PromptSections | PromptHook)
                })
        })
    }

    /// Records that the operator lets it run without installing it.
    pub(crate) fn record_trial(&self, state: &State, caller: &Caller, operation: &str) -> Result<(), Error> {
        let approval = self.active.approval();
        let detail = format!("artifact {}; granted {}", approval.pins.artifact, Grant::held_under(approval));
        state.record_change(caller, &self.active.manifest().name, operation, &approval.source, &detail)
    }

    /// Whether exactly this is approved and installed already, and its stored copy is intact.
    pub fn is_installed(&self) -> bool {
        self.installed
    }
}
