//! What a blanket yes does not confirm. A guest chooses its own requests, so these take a flag that
//! names them, or a person's answer.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use capsule_broker::CapsuleConfig;
use capsule_policy::{
    Approval, ApprovalField, Authority, Base, Capabilities, Capability, ChangeDirection, EndpointPattern,
    EnvName, EnvVar, Grants, HostPattern, SecretHost, WorkspaceOrigin, shell_words,
};

use crate::admission::Admission;
use crate::caller::Caller;
use crate::capsule::Active;
use crate::catalog::version::Catalog;
use crate::error::Error;
use crate::grant::Terms;

/// Something in a proposal that the operator has not named, and that `--yes` does not confirm.
#[derive(Debug, Clone, PartialEq)]
pub enum Unconfirmed {
    /// A capability, and what is unusual about it.
    Capability(Capability, Concern),
    /// A secret that would go to hosts that it did not go to before.
    Secret(EnvName, BTreeSet<SecretHost>),
    /// A prompt hook that the approved version did not have.
    PromptHook,
    /// A setting that a file's terms widen beyond the approved version. See [`Terms::exactly`].
    Setting(ApprovalField),
}

/// Why `--yes` does not confirm a capability.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Concern {
    /// It lifts the protection of a path.
    ProtectedPath,
    /// It is a path outside the workspace.
    OutsideWorkspace,
    /// It covers every host, port or kind of event.
    Wildcard,
    /// The approved version does not have it.
    Widening,
}

impl Unconfirmed {
    /// The flags that name it. A capability's flag limits its kind, so the rest of that kind in `approval` is named too.
    pub fn flags(&self, approval: &Approval, terms: &Terms) -> Vec<String> {
        match self {
            Self::Capability(wanted, _) => {
                let others =
                    approval.grants.iter().filter(|grant| grant.kind() == wanted.kind() && *grant != wanted);
                let untyped = others.filter(|grant| !terms.grant.capabilities.contains(grant));
                untyped.chain([wanted]).map(Capability::as_flag).collect()
            }
            Self::Secret(name, hosts) => {
                vec![format!("--secret {}", shell_words([&*format!("{name}={}", joined(hosts))]))]
            }
            Self::PromptHook => vec!["--prompt-hook".into()],
            // Only a file is accepted as a whole, by its digest.
            Self::Setting(_) => Vec::new(),
        }
    }
}

fn joined(hosts: &BTreeSet<SecretHost>) -> String {
    hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

impl fmt::Display for Unconfirmed {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Capability(wanted, Concern::ProtectedPath) => write!(to, "{wanted} is a protected path"),
            Self::Capability(wanted, Concern::OutsideWorkspace) => {
                write!(to, "{wanted} is outside the workspace")
            }
            Self::Capability(wanted, Concern::Wildcard) => write!(to, "{wanted} is a wildcard"),
            Self::Capability(wanted, Concern::Widening) => {
                write!(to, "{wanted} is more than was approved before")
            }
            Self::Secret(name, hosts) => {
                write!(to, "the secret {name} would go to a new host: {}", joined(hosts))
            }
            Self::PromptHook => to.write_str("its prompt hook is new, and would read the user's messages"),
            Self::Setting(field) => write!(to, "`{field}` allows more than was approved before"),
        }
    }
}

impl Admission {
    /// What `capsule` would have that needs naming and is not named in `terms`. It would replace `old`.
    pub(crate) fn unconfirmed(
        &self,
        catalog: &Catalog,
        caller: &Caller,
        capsule: &Active,
        old: Option<&Approval>,
        terms: &Terms,
    ) -> Result<Vec<Unconfirmed>, Error> {
        // A path is protected if the ordinary grant of the whole workspace would leave it out.

        let whole: Capabilities = [Capability::FsWrite("cwd://".parse()?)].into_iter().collect();
        let authority = Authority::new(&whole, &Grants::all(&whole)).unwrap_or_default();
        let ordinary = Arc::new(CapsuleConfig { authority, ..(*capsule.config).clone() });
        let ordinary =
            self.cells.unrecorded_broker(caller, &ordinary, catalog.homes.get(&caller.principal), Vec::new());

        let (typed, workspace) = (Grants::all(&terms.grant.capabilities), caller.workspace());
        let concern = |wanted: &Capability| match wanted {
            Capability::FsRead(scope) | Capability::FsWrite(scope) => {
                let path = ordinary.roots().root(scope);
                let class = scope
                    .protection()
                    .filter(|_| scope.base() != Base::Root)
                    .into_iter()
                    .chain(ordinary.protection_of(&path))
                    .min();
                let is_inside =
                    workspace.origin != WorkspaceOrigin::ImpliedHome && path.starts_with(&workspace.path);
                if path != *workspace.path
                    && class.is_some_and(|class| {
                        class.forbids_reading() || matches!(wanted, Capability::FsWrite(_))
                    })
                {
                    Some(Concern::ProtectedPath)
                } else {
                    (scope.base() == Base::Root && !is_inside).then_some(Concern::OutsideWorkspace)
                }
            }
            // A server can read the program, and what is installed with it.
            Capability::HostProcess(_) if capsule.manifest().runtime.is_session() => {
                Some(Concern::OutsideWorkspace)
            }
            Capability::Net(HostPattern::Any)
            | Capability::NetConnect(EndpointPattern { port: None, .. }) => Some(Concern::Wildcard),
            Capability::Publish(topics) | Capability::Subscribe(topics) => {
                (topics.segments().next() == Some("*")).then_some(Concern::Wildcard)
            }
            _ => None,
        };
        let mut all = Vec::new();
        // Every server is given a home, which holds only what it has put there.
        let is_home = |held: &Capability| {
            capsule.approval().generated && held.scope().is_some_and(|scope| scope.base() == Base::Data)
        };
        for wanted in capsule.authority().held().iter().filter(|held| !is_home(held)) {
            let concern = concern(wanted);
            // A wider grant does not name a protected path.
            let is_named_in = |grants: &Grants| {
                if concern == Some(Concern::ProtectedPath) {
                    grants.granted.contains(wanted)
                } else {
                    grants.allows(wanted)
                }
            };
            if !is_named_in(&typed) && !old.is_some_and(|old| is_named_in(&old.answer())) {
                all.extend(
                    concern
                        .or(old.map(|_| Concern::Widening))
                        .map(|concern| Unconfirmed::Capability(wanted.clone(), concern)),
                );
            }
        }

        // A host that loses its rules takes every request.
        let (now, held) = (capsule.authority(), capsule.authority().held());
        let earlier_rules = old.iter().flat_map(|old| old.grants.rules().chain(old.narrowed.rules()));
        for host in earlier_rules
            .map(|rule| &rule.host)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .filter(|host| !now.has_rules(host))
        {
            let any = Capability::Http(capsule_policy::HttpRule::any_to(host.clone()).into());
            all.extend(held.admits(&any).then_some(Unconfirmed::Capability(any, Concern::Widening)));
        }

        // A value that an earlier installation left is as good as one of this installation's.
        let earlier = match old {
            Some(old) => Some(
                self.state
                    .pinned_manifest(&capsule.manifest().name, old)
                    .map(|old| old.secret_hosts())
                    .unwrap_or_default(),
            ),
            None => capsule.hosts_of_kept_secrets()?,
        };
        for (name, variable) in capsule.manifest().env.iter() {
            let (EnvVar::Secret { hosts }, Some(earlier)) = (variable, &earlier) else { continue };
            let is_known = |host| {
                [earlier, &terms.secret_hosts]
                    .iter()
                    .any(|known| known.get(name).is_some_and(|known| known.contains(host)))
            };
            all.extend(
                (!hosts.iter().all(is_known)).then(|| Unconfirmed::Secret(name.clone(), hosts.clone())),
            );
        }
        let changes = old.map(|old| capsule.approval().compare_with(old)).unwrap_or_default();
        let widenings = changes.into_iter().filter(|(_, direction)| *direction == ChangeDirection::Widening);
        all.extend(widenings.filter_map(|(field, _)| check_widening(field, terms)));
        Ok(all)
    }
}

/// Returns what is unconfirmed about a widening of `field` under `terms`. The match has no wildcard, so a new field
/// does not compile until it has a rule.
fn check_widening(field: ApprovalField, terms: &Terms) -> Option<Unconfirmed> {
    use ApprovalField as Field;
    match field {
        Field::PromptHook => (!terms.prompt_hook).then_some(Unconfirmed::PromptHook),
        // Only the terms set these, and terms are the operator's own unless they come from a file.
        Field::Interpreter
        | Field::Prefix
        | Field::AllowPrivate
        | Field::Reveal
        | Field::SecretIn
        | Field::Ask
        | Field::Confirm
        | Field::ActFor
        | Field::ListenPort => terms.exactly.is_some().then_some(Unconfirmed::Setting(field)),
        // `Admission::unconfirmed` checks each capability and each secret's hosts.
        Field::Grants | Field::Narrowed | Field::Requests | Field::Variables => None,
        // The operator's flags or environment give these values, even with a file.
        Field::OnlyFor | Field::OnlyIn | Field::Env | Field::Limits => None,
        // Another source is refused unless `Terms::is_same_capsule` is set.
        Field::Source => None,
        // A yes to an upgrade confirms the new code, how it is built and started, and what it offers.
        Field::Version
        | Field::Generated
        | Field::Install
        | Field::ManifestPin
        | Field::ArtifactPin
        | Field::DescriptorsPin
        | Field::Previous
        | Field::Tools
        | Field::PromptSections
        | Field::Runtime
        | Field::Args
        | Field::Lifetime
        | Field::Handlers => None,
    }
}
