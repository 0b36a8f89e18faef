//! `capsule grant`.

use anyhow::{Result, ensure};
use capsule_host::policy::{CapsuleName, EnvName};
use capsule_host::{Caller, Grant, Host, SecretScope, Terms};

use super::inspect;
use super::wrap::Hosts;
use crate::arguments::Grants;

pub fn run(
    host: &Host,
    caller: &Caller,
    name: &CapsuleName,
    secret_hosts: Vec<(EnvName, Hosts)>,
    grants: &Grants,
) -> Result<()> {
    let mut terms = Terms { grant: grants.grant(), ..Terms::default() };
    secret_hosts
        .into_iter()
        .for_each(|(key, hosts)| terms.secret_hosts.entry(key).or_default().extend(hosts));
    ensure!(
        !terms.grant.is_empty() || !terms.secret_hosts.is_empty(),
        "say what to grant, such as --fs-read cwd://src"
    );
    let mut extractor = grants.create_token_extractor(true);
    // A capsule that fails activation can still be granted what it lacks.
    if !terms.grant.env.is_empty() {
        let catalog = host.catalog()?;
        let is_generated = catalog.policy().capsules.get(name).is_some_and(|approval| approval.generated);
        extractor.extract_for_manifest(&host.operator().read_manifest(name)?, is_generated, &mut terms)?;
    }
    let grant = Grant { secret_hosts: terms.secret_hosts, ..terms.grant };
    if !grant.is_empty() {
        let secret_names: Vec<_> = extractor.secrets.keys().cloned().collect();
        host.operator().grant_with_secrets(caller, name, &grant, &secret_names)?;
    }
    for (key, value) in &extractor.secrets {
        let capsule = host.catalog()?.capsule(name)?.clone();
        host.operator().set_secret(caller, &capsule, key, Some(value), SecretScope::Principal)?;
        eprintln!("Stored {key} as a secret of the principal {}.", caller.principal());
    }
    inspect::report_grants(host, name)
}
