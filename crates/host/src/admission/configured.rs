//! Capsules that an agent's own configuration lists and approves. They join the catalog of the one
//! host that the agent starts, and never enter the policy.

use std::collections::BTreeSet;

use capsule_broker::audit::Area;
use capsule_policy::{
    Approval, Base, Capability, Contributions, EnvName, EnvVar, Escaped, GrantError, Grants, Manifest,
    Policy, Runtime,
};
use serde_json::Value;

use super::Purpose;
use crate::admission::Admission;
use crate::admission::verified::Verified;
use crate::caller::Caller;
use crate::capsule::Active;
use crate::catalog::overlay::{Admitted, AgentConfig, ConfiguredCapsule};
use crate::catalog::version::limits_for;
use crate::error::{ActivationError, Error};
use crate::grant::{Grant, Terms};

impl Admission {
    /// Attests the agent that started this host, and then activates all of `configuration` or none.
    ///
    /// A capsule is pinned when it is first activated, and is refused after any change until
    /// [`Self::approve_change`]. `review` words what the operator is then shown of both versions.
    /// `ask` puts the attestation's questions to the agent.
    pub async fn configure(
        &self,
        caller: &Caller,
        configuration: AgentConfig,
        review: impl Fn(&Active) -> String,
        ask: impl AsyncFnMut(&str, Value) -> Result<Value, String>,
    ) -> Result<(), Error> {
        let catalogs = &self.cells.catalogs;
        catalogs.overlay.configuration.set(configuration.clone()).map_err(|_| Error::AlreadyConfigured)?;
        catalogs.forget();
        for workspace in configuration.capsules.iter().flat_map(|listed| &listed.workspace) {
            self.state.services.programs.distrust(&capsule_os::paths::real_path(workspace));
        }
        if configuration.capsules.is_empty() && !configuration.installed {
            return Ok(());
        }
        let mut policy = catalogs.current()?.policy().clone();
        // Each capsule carries the configuration's limits. The manifest's size is checked before that.
        let limit = &mut policy.limits.max_manifest_bytes;
        *limit = configuration.limits.max_manifest_bytes.or(*limit);

        let limits = limits_for(&policy, Runtime::Node, None).with(&configuration.limits);
        if let Err(why) = catalogs.engines.linux.attest_provider(&policy.settings, &limits, ask).await {
            self.state.record_refusal(caller, Area::Admission, "", "attest", "subprocess provider", &why);
            return Err(Error::Unattested(why));
        }

        let mut all: Vec<Admitted> = Vec::new();
        let mut names = BTreeSet::new();
        for listed in &configuration.capsules {
            let approval = Approval {
                source: listed.path.to_string_lossy().into(),
                contributes: listed.contributes.clone(),
                grants: listed.grants.clone(),
                limits: configuration.limits.clone(),
                ..Approval::default()
            };
            policy.capsules = [(listed.name.clone(), approval.clone())].into();
            let admitted = async {
                let admitted = self.admit(caller, &policy, listed, &approval).await.map_err(reworded)?;
                listed.claim(&admitted.capsule, &mut names)?;
                self.pin(caller, &admitted.capsule, review(&admitted.capsule))?;
                Ok::<_, Error>(admitted)
            };
            all.push(admitted.await.inspect_err(|why| {
                let source = listed.path.to_string_lossy();
                self.state.record_refusal(caller, Area::Admission, &listed.name, "activate", &source, why)
            })?);
        }
        _ = catalogs.overlay.admitted.set(all);
        catalogs.forget();
        Ok(())
    }

    async fn admit(
        &self,
        caller: &Caller,
        policy: &Policy,
        listed: &ConfiguredCapsule,
        approval: &Approval,
    ) -> Result<Admitted, Error> {
        let verified = Verified::read(&listed.path, policy)?;
        listed.check(&verified.manifest).map_err(|why| why.of(&listed.name))?;
        let own = listed
            .workspace
            .as_deref()
            .map(|path| Caller::new(caller.principal.clone(), path))
            .transpose()?;
        let terms =
            Terms { grant: Grant { env: listed.env.clone(), ..Grant::default() }, ..Terms::default() };
        let proposal = self
            .prepare(own.as_ref().unwrap_or(caller), verified, &terms, Purpose::Configured(approval))
            .await?;
        Ok(Admitted { capsule: proposal.active, workspace: own.map(|own| own.workspace.clone()) })
    }
}

/// The usual wording sends the operator to `capsule grant` or `capsule add`, which do not apply here.
fn reworded(error: Error) -> Error {
    let Error::Refused { capsule, why } = &error else { return error };
    let why = match &**why {
        ActivationError::Unapproved(GrantError::Ungranted(requests)) => {
            format!("it requests {}, which its `policy` does not grant", Escaped(requests))
        }
        ActivationError::UnapprovedName(name) => {
            format!("it contributes `{name}`, which its `policy` does not list")
        }
        _ => return error,
    };
    ActivationError::Misconfigured(why).of(capsule)
}

impl ConfiguredCapsule {
    /// Fails if `manifest` needs something that a configuration has not given, or cannot give.
    fn check(&self, manifest: &Manifest) -> Result<(), ActivationError> {
        let secret = manifest.secret_hosts().into_keys().next();
        let is_unset = |(name, variable): &(&EnvName, &EnvVar)| {
            matches!(variable, EnvVar::String { default: None }) && !self.env.contains_key(*name)
        };
        let in_workspace =
            |request: &&Capability| request.scope().is_some_and(|scope| scope.base() == Base::Workspace);
        Err(ActivationError::Misconfigured(if manifest.name != self.name {
            format!("its manifest is that of `{}`", manifest.name)
        } else if manifest.runtime.is_session() {
            "an MCP server is described only by `capsule add`".into()
        } else if let Some(name) = secret {
            format!("it needs the secret {name}, so install it with `capsule add`")
        } else if let Some((name, _)) = manifest.env.iter().find(is_unset) {
            format!("its variable {name} has no value under `env` in its policy")
        } else if let (Some(request), None) = (manifest.requests.iter().find(in_workspace), &self.workspace) {
            format!("it requests {request}, so it needs a `workspaceRoot`")
        } else {
            return Ok(Grants::refuse_public_suffixes(&self.grants)?);
        }))
    }

    /// Adds the capsule's names to those that are `taken`.
    fn claim(&self, capsule: &Active, taken: &mut BTreeSet<String>) -> Result<(), Error> {
        let Contributions { tools, prompt_sections, .. } = &capsule.manifest().contributes;
        let mut names = std::iter::once(format!("the name `{}`", self.name))
            .chain(tools.iter().map(|name| format!("the tool `{name}`")))
            .chain(prompt_sections.iter().map(|name| format!("the prompt section `{name}`")));
        match names.find(|name| !taken.insert(name.clone())) {
            Some(name) => Err(ActivationError::Misconfigured(format!(
                "an earlier capsule of the configuration has {name}"
            ))
            .of(&self.name)),
            None => Ok(()),
        }
    }
}
