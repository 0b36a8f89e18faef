//! The installed capsules, as one version of the policy has them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use capsule_broker::Network;
use capsule_os::paths::real_path;
use capsule_policy::{
    Approval, CapsuleName, Descriptors, Limits, Policy, Principal, Runtime, ToolName, TopicIndex,
};

use crate::caller::Caller;
use crate::capsule::{Active, Authorized, Placement, Tool};
use crate::catalog::handler::Handler;
use crate::catalog::overlay::Overlay;
use crate::error::{ActivationError, CallError, Error};
use crate::state::State;
use crate::state::policy_file::PolicyFile;

/// From this many capsules on, activating them on two threads is quicker.
const MANY: usize = 32;

/// Every installed capsule, each either active or refused with a reason.
pub struct Catalog {
    pub(crate) file: PolicyFile,
    capsules: BTreeMap<CapsuleName, Result<Arc<Active>, Error>>,
    tools: HashMap<ToolName, Tool>,
    sections: HashMap<String, CapsuleName>,
    pub(crate) handlers: TopicIndex<Handler>,
    pub(crate) homes: BTreeMap<Principal, PathBuf>,
    pub(crate) network: Arc<Network>,
}

pub(crate) fn limits_for(policy: &Policy, runtime: Runtime, approval: Option<&Approval>) -> Limits {
    let limits = Limits::defaults(runtime).with(&policy.limits);
    approval.into_iter().fold(limits, |limits, approval| limits.with(&approval.limits))
}

impl Catalog {
    /// Activates what `file` approves. A capsule whose approval is as in `previous` is kept, with
    /// its loaded guest and its scheduler.
    pub(crate) fn build(state: &State, overlay: &Overlay, file: PolicyFile, previous: Option<&Self>) -> Self {
        let policy = file.policy.clone();
        let homes =
            policy.homes.iter().map(|(principal, home)| (principal.clone(), real_path(home))).collect();
        let mut catalog = Self {
            file,
            capsules: BTreeMap::new(),
            tools: HashMap::new(),
            sections: HashMap::new(),
            handlers: TopicIndex::default(),
            homes,
            network: Arc::new(Network::new(policy.settings.clone())),
        };
        // Where names clash, a configured capsule comes before an installed one.
        let mut approvals: Vec<_> = policy.capsules.iter().collect();
        approvals.sort_by_key(|(name, _)| overlay.capsule(name).is_none());
        let activate = |&(name, approval): &(&CapsuleName, &Approval)| {
            let kept = previous
                .filter(|previous| previous.policy().settings == policy.settings)
                .and_then(|previous| previous.capsules.get(name)?.as_ref().ok())
                .filter(|active| {
                    active.approval() == approval
                        && *active.limits() == limits_for(&policy, active.manifest().runtime, Some(approval))
                });
            let kept = overlay.capsule(name).or(kept);
            kept.cloned().map_or_else(|| catalog.activate(state, name, approval).map(Arc::new), Ok)
        };
        let (own, others) =
            approvals.split_at(if approvals.len() < MANY { approvals.len() } else { approvals.len() / 2 });
        let activated: Vec<_> = thread::scope(|scope| {
            let rest = || others.iter().map(activate).collect::<Vec<_>>();
            let aside =
                (!others.is_empty()).then(|| thread::Builder::new().spawn_scoped(scope, rest).ok()).flatten();
            let first: Vec<_> = own.iter().map(activate).collect();
            [first, aside.and_then(|thread| thread.join().ok()).unwrap_or_else(rest)].concat()
        });
        for ((name, _), active) in approvals.into_iter().zip(activated) {
            let active = active.and_then(|active| catalog.publish(active));
            catalog.capsules.insert(name.clone(), active);
        }
        catalog
    }

    /// Activates an installed capsule from its pinned bytes, which runs none of its code.
    fn activate(&self, state: &State, name: &CapsuleName, approval: &Approval) -> Result<Active, Error> {
        let manifest = state.pinned_manifest(name, approval)?;
        state.store.glance(name, approval.pins.artifact)?;
        let limits = limits_for(self.policy(), manifest.runtime, Some(approval));
        let json = state.store.get(name, approval.pins.descriptors)?;
        let activate = || {
            let descriptors = Descriptors::parse(json.bytes(), &manifest, &limits)?;
            let placement = Placement {
                trial: false,
                stores: state.folders.stores(name, &approval.source),
                network: self.network.clone(),
            };
            Authorized::new(manifest, approval.clone(), limits, placement)?.activate(descriptors, None)
        };
        activate().map_err(|why| why.of(name))
    }

    /// Publishes all of a capsule's names, or none.
    fn publish(&mut self, active: Arc<Active>) -> Result<Arc<Active>, Error> {
        self.check_names(&active)?;
        self.tools.extend(active.tools().map(|tool| (tool.name().clone(), tool)));
        Handler::all_of(&active).for_each(|(topics, handler)| self.handlers.insert(topics, handler));
        let name = &active.manifest().name;
        self.sections.extend(active.prompt_names().map(|prompt| (prompt, name.clone())));
        Ok(active)
    }

    /// Fails if a capsule of another name offers one of `active`'s names.
    pub(crate) fn check_names(&self, active: &Arc<Active>) -> Result<(), Error> {
        let own = &active.manifest().name;
        let tools = active.tools().filter_map(|tool| {
            Some((tool.name().to_string(), &self.tools.get(tool.name())?.capsule().manifest().name))
        });
        let sections =
            active.prompt_names().filter_map(|name| self.sections.get(&name).map(|other| (name, other)));
        match tools.chain(sections).find(|(_, other)| *other != own) {
            Some((name, other)) => Err(ActivationError::collision(name, other, own).of(own)),
            None => Ok(()),
        }
    }

    /// Fails if another capsule is approved to offer one of `tools`, which `approval` is about to gain.
    pub(crate) fn check_new_tools(
        &self,
        own: &CapsuleName,
        approval: &Approval,
        tools: &BTreeSet<ToolName>,
    ) -> Result<(), ActivationError> {
        for name in
            tools.iter().map(|tool| format!("{}{tool}", approval.prefix.as_deref().unwrap_or_default()))
        {
            let mut others = self.policy().capsules.iter().filter(|(other, _)| *other != own);
            if let Some((other, _)) = others.find(|(_, other)| other.offers_tool(&name)) {
                return Err(ActivationError::collision(name, other, own));
            }
        }
        Ok(())
    }

    /// The policy that this catalog was built from.
    pub fn policy(&self) -> &Policy {
        &self.file.policy
    }

    /// Every installed capsule, in order of name.
    pub fn capsules(&self) -> impl Iterator<Item = (&CapsuleName, &Result<Arc<Active>, Error>)> {
        self.capsules.iter()
    }

    /// The capsules that can be called, in order of name.
    pub fn active(&self) -> impl Iterator<Item = &Arc<Active>> {
        self.capsules.values().flatten()
    }

    pub(crate) fn approval(&self, name: &CapsuleName) -> Result<&Approval, Error> {
        self.policy().capsules.get(name).ok_or_else(|| Error::NotInstalled(name.clone()))
    }

    /// One capsule.
    pub fn capsule(&self, name: &CapsuleName) -> Result<&Arc<Active>, Error> {
        self.capsules
            .get(name)
            .ok_or_else(|| Error::NotInstalled(name.clone()))?
            .as_ref()
            .map_err(Clone::clone)
    }

    /// The tool that `caller` knows as `name`, or the reason why its capsule is refused. Another
    /// principal's tool is as unknown as one that does not exist.
    pub fn tool(&self, caller: &Caller, name: &str) -> Result<&Tool, CallError> {
        self.tools.get(name).filter(|tool| tool.capsule().serves(caller)).ok_or_else(|| {
            let offers = |approval: &Approval| {
                approval.serves(&caller.principal, &caller.workspace) && approval.offers_tool(name)
            };
            let owner = self.policy().capsules.iter().find(|(_, approval)| offers(approval));
            let refusal = owner.and_then(|(capsule, _)| self.capsule(capsule).err());
            refusal.map_or_else(
                || CallError::UnknownTool { name: name.to_owned(), hint: "see `capsule list`".into() },
                CallError::Unavailable,
            )
        })
    }
}
