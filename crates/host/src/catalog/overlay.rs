//! What an agent's own configuration puts over the policy, for the one host that the agent starts.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use capsule_policy::{
    Capabilities, CapsuleName, Contributions, EnvName, LimitOverrides, Policy, Settings, Workspace,
};

use crate::capsule::Active;

/// The capsules and settings that an agent's own configuration file lists.
#[derive(Debug, Clone, Default)]
pub struct AgentConfig {
    /// The capsules that it approves.
    pub capsules: Vec<ConfiguredCapsule>,
    /// Their limits, in place of the policy's.
    pub limits: LimitOverrides,
    /// Whether the installed capsules are served beside them.
    pub installed: bool,
    /// Bubblewrap, in place of the policy's.
    pub bubblewrap_command: Option<PathBuf>,
    /// The agent's own Node, which serves unless the policy names one.
    pub node: Option<PathBuf>,
}

/// One capsule of a configuration, with the most that it may offer and do.
#[derive(Debug, Clone)]
pub struct ConfiguredCapsule {
    /// The name that its manifest must have.
    pub name: CapsuleName,
    /// Its folder or its manifest. Its pins and what it stores belong to this path as it is written.
    pub path: PathBuf,
    /// Its `cwd://`, whoever calls it.
    pub workspace: Option<PathBuf>,
    /// The names that it may contribute.
    pub contributes: Contributions,
    /// What it may request.
    pub grants: Capabilities,
    /// Values for its plain variables.
    pub env: BTreeMap<EnvName, String>,
}

/// A host's configuration, if it has one. The capsules come once they are all admitted.
#[derive(Default)]
pub(crate) struct Overlay {
    pub configuration: OnceLock<AgentConfig>,
    pub admitted: OnceLock<Vec<Admitted>>,
}

pub(crate) struct Admitted {
    pub capsule: Arc<Active>,
    pub workspace: Option<Workspace>,
}

impl Overlay {
    /// Turns the policy as it is stored into the one that this host follows.
    pub fn adjust(&self, policy: &mut Policy) {
        let Some(configuration) = self.configuration.get() else { return };
        let settings = &mut policy.settings;
        if let Some(command) = &configuration.bubblewrap_command {
            settings.bubblewrap_command = command.clone();
        }
        if let Some(node) = &configuration.node
            && settings.node_command == Settings::default().node_command
        {
            settings.node_command = node.clone();
        }
        if !configuration.installed || self.admitted.get().is_none() {
            policy.capsules.clear();
        }
        for Admitted { capsule, .. } in self.admitted.get().into_iter().flatten() {
            let name = &capsule.manifest().name;
            if policy.capsules.insert(name.clone(), capsule.approval().clone()).is_some() {
                tracing::warn!(
                    "the installed {name} is not served: the configuration lists one of that name"
                );
            }
        }
    }

    pub fn capsule(&self, name: &CapsuleName) -> Option<&Arc<Active>> {
        self.find(name).map(|admitted| &admitted.capsule)
    }

    /// The workspace that the capsule `name` has in place of its caller's.
    pub fn workspace_of(&self, name: &CapsuleName) -> Option<&Workspace> {
        self.find(name)?.workspace.as_ref()
    }

    fn find(&self, name: &CapsuleName) -> Option<&Admitted> {
        self.admitted.get()?.iter().find(|admitted| admitted.capsule.manifest().name == *name)
    }
}
