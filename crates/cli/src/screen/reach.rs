//! What a capsule can reach, and where its secrets go. A line that starts with `!` deserves a second look.

use std::collections::BTreeSet;
use std::path::PathBuf;

use capsule_host::Active;
use capsule_host::policy::{Base, Capability, EnvName, EnvVar, Escaped, HostPattern, Kind, Principal};

use super::words::{is_unusual, words};
use crate::tokens;

/// Returns the screen's last line, which says what is out of the capsule's reach.
pub fn describe_confinement(capsule: &Active) -> &'static str {
    match capsule.manifest().runtime.is_session() {
        true if capsule.is_remote() => {
            "It runs elsewhere, so NO SANDBOX CONFINES IT. It gets each call's arguments, and nothing else of this machine. \
             Capsule pins its descriptions, offers only these tools, logs each call, and keeps its tokens out of agents' files."
        }
        true if !capsule.approval().source.starts_with("oci:") => {
            "It can run the system's programs in its sandbox, and can reach nothing else."
        }
        false if capsule.authority().held().is_empty() => "It can reach no files, network or commands.",
        _ => "It can reach nothing else.",
    }
}

pub fn joined<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn grants(capsule: &Active) -> Vec<String> {
    let (authority, mut lines) = (capsule.authority(), Vec::new());
    let (held, mut hosts) = (authority.held(), [Vec::new(), Vec::new()]);
    for capability in held.iter() {
        let is_both = |scope: &_| {
            [Capability::FsRead, Capability::FsWrite]
                .iter()
                .all(|kind| held.contains(&kind(Clone::clone(scope))))
        };
        // A protected place has a warning for each kind of access.
        let merged = capability
            .scope()
            .filter(|scope| is_both(scope) && (scope.base() == Base::Data || scope.protection().is_none()));
        let text = match (capability, merged) {
            (Capability::FsRead(_), Some(_)) => continue,
            (_, Some(scope)) if scope.base() == Base::Data && scope.path().as_os_str().is_empty() => {
                "keep files in a private folder of its own".into()
            }
            (_, Some(_)) => format!("read, {}", words(capability)),
            (Capability::Net(HostPattern::Exact(host)), _) if authority.has_rules(host) => continue,
            (Capability::Net(pattern @ (HostPattern::Exact(host) | HostPattern::Under(host))), _) => {
                hosts[usize::from(matches!(pattern, HostPattern::Under(_)))].push(host);
                continue;
            }
            _ => words(capability),
        };
        lines.push(format!("{} {text}", if is_unusual(capability) { '!' } else { '-' }));
    }
    for (hosts, more) in hosts.iter().zip(["", ", and any subdomain"]).filter(|(hosts, _)| !hosts.is_empty())
    {
        lines.push(format!("- send HTTP requests to {}{more}", joined(hosts)));
    }
    if !authority.ruled_hosts().is_empty() && [Kind::Net, Kind::Http].iter().any(|&kind| held.has(kind)) {
        lines.push(format!("- send {} only the requests that a rule names", joined(authority.ruled_hosts())));
    }
    lines
}

/// Returns the line for the variable `name`. `value` is the operator's value for it, if any.
pub fn describe_variable(
    capsule: &Active,
    name: &EnvName,
    variable: &EnvVar,
    value: Option<&String>,
    is_revealed: bool,
) -> String {
    match variable {
        EnvVar::String { default } => {
            // A generated manifest's default is what the operator typed, and an author's must be seen whole.
            let value = value.or(default.as_ref().filter(|_| capsule.approval().generated));
            match value.map(|value| tokens::masked_value(name, value)).or(default.clone()) {
                Some(value) => format!("{name} = {}", Escaped::brief(&value)),
                None => format!("{name} has no value yet"),
            }
        }
        EnvVar::Secret { .. } if is_revealed => {
            format!("! {name} is a secret that the tool WILL SEE, and can send anywhere it reaches")
        }
        EnvVar::Secret { .. } if capsule.is_remote() => {
            format!("{name} is a secret that goes to this server alone")
        }
        EnvVar::Secret { hosts } if hosts.is_empty() => {
            format!("{name} is a secret that is sent nowhere, unless you --reveal it")
        }
        EnvVar::Secret { hosts } => {
            let has_other_host = capsule.authority().held().iter().any(|held| match held {
                Capability::Net(HostPattern::Under(_)) => true,
                Capability::Net(HostPattern::Exact(host)) => hosts.iter().all(|own| own.host != *host),
                Capability::Http(rule) => hosts.iter().all(|own| own.host != rule.host),
                _ => false,
            });
            // A host that the user allows when asked is named by a grant too.
            let tokens = match has_other_host || capsule.approval().ask {
                true => ". An access token that it obtains may also go to the other granted hosts",
                false => "",
            };
            format!("{name} is a secret that the tool never sees, sent only to: {}{tokens}", joined(hosts))
        }
    }
}

/// Whom a capsule serves and where, unless that is everyone in every project.
pub fn audience(capsule: &Active) -> Option<String> {
    describe_audience(capsule.approval().only_for.as_ref(), capsule.approval().only_in.as_ref())
}

pub fn describe_audience(
    only_for: Option<&BTreeSet<Principal>>,
    only_in: Option<&BTreeSet<PathBuf>>,
) -> Option<String> {
    let principals = only_for.map(|only| match only.is_empty() {
        true => "It serves nobody.".into(),
        false => {
            format!("It serves only: {}.", only.iter().map(|name| &**name).collect::<Vec<_>>().join(", "))
        }
    });
    let projects = only_in.map(|only| match only.is_empty() {
        true => "It serves no project.".into(),
        false => format!(
            "It serves only the projects: {}.",
            only.iter().map(|path| format!("{path:?}")).collect::<Vec<_>>().join(", ")
        ),
    });
    principals.into_iter().chain(projects).reduce(|first, second| format!("{first} {second}"))
}
