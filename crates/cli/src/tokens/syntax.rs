//! The name of a new secret, and the list of hosts that it may go to.

use std::collections::BTreeSet;

use anyhow::Result;
use capsule_host::policy::{EnvName, SecretHost};

/// A variable's name that is like `key`.
pub fn derive_variable_name(key: &str) -> Result<EnvName> {
    Ok(key
        .trim_start_matches('-')
        .to_uppercase()
        .replace(|c: char| !c.is_ascii_alphanumeric(), "_")
        .parse()?)
}

/// A bare word is more likely the secret's value than a host.
pub fn parse_secret_hosts(list: &str) -> Result<BTreeSet<SecretHost>, &'static str> {
    let is_host = |text: &str| {
        text.contains(['.', '[']) || text.split(':').next() == Some("localhost") || text.contains("::")
    };
    let host = |host: &str| host.parse().ok().filter(|_| is_host(host));
    list.split(',')
        .map(str::trim)
        .map(host)
        .collect::<Option<_>>()
        .ok_or("give the hosts that get the secret, not its value")
}
