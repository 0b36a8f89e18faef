//! `capsule add`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use capsule_host::policy::{Escaped, Manifest, ToolName, shell_words};
use capsule_host::{Caller, Host, Terms};

use super::install::Install;
use super::login;
use super::wrap::{Flags, Wrapping};
use crate::consent::NeedsNaming;

#[derive(clap::Args)]
pub struct Add {
    /// A name from `capsule catalogue`, a capsule's folder or FILE.capsule, a component (FILE.wasm), or an MCP server: npm:PACKAGE, pypi:PACKAGE, git+URL, oci:IMAGE, https://…, registry:NAME, FILE.mcpb, a program or a folder
    source: PathBuf,
    /// Put this before the names of its tools and prompt sections
    #[arg(long, value_parser = crate::arguments::prefix)]
    prefix: Option<ToolName>,
    /// It is the next version of the installed capsule of its name, from another source, and gets that one's data and secrets
    #[arg(long)]
    replace: bool,
    /// Take the values of its secrets from this command's environment
    #[arg(long)]
    secrets_from_env: bool,
    /// Fetch and build its package, and stop there. The next `add` of it needs no registry
    #[arg(long)]
    fetch_only: bool,
    #[command(flatten)]
    approval: crate::arguments::Approval,
    #[command(flatten)]
    wrapping: Flags,
    #[command(flatten)]
    login: login::Options,
}

pub async fn add(host: &Host, caller: &Caller, options: Add) -> Result<()> {
    let Add { source, replace, prefix, secrets_from_env, fetch_only, approval, wrapping, login } = options;
    let mut terms = Terms { is_same_capsule: replace, ..approval.terms(prefix) };
    let mut extractor = approval.create_token_extractor();
    let wrapping = Wrapping {
        allow_fetch: approval.allow_fetch,
        is_ahead: fetch_only,
        ..Wrapping::of(&source, wrapping, &terms)?
    };
    if let Some(needs) = wrapping.still_needs(&terms).filter(|_| !fetch_only) {
        eprintln!("To do any work it needs more flags: {needs}.");
    }
    let (typed, is_registry_entry) = (terms.clone(), wrapping.source.starts_with("registry:"));
    let verified = wrapping
        .verify_without_tokens(host, caller, &mut terms, &mut extractor, approval.consent.yes)
        .await?;
    if fetch_only {
        eprintln!("Fetched {} {}.", verified.manifest().name, Escaped::brief(&verified.manifest().version));
        return Ok(());
    }
    if (is_registry_entry || !verified.is_generated()) && secrets_from_env && approval.consent.yes {
        require_named_variables(verified.manifest(), &typed)?;
    }
    let names = verified.manifest().secret_hosts().into_keys().filter(|_| secrets_from_env);
    let secrets = names.filter_map(|name| Some((name.clone(), capsule_os::env::text(&name)?)));
    let secrets = secrets.chain(extractor.secrets).collect();
    Install {
        host,
        caller,
        consent: approval.consent,
        secrets: &secrets,
        login: &login,
        asks_only_for_changes: false,
    }
    .run(verified, terms)
    .await
}

/// Fails if `--secrets-from-env` would read a variable that only `manifest` names. That is an author's, or was
/// generated from a registry entry. `typed` holds the operator's own flags.
fn require_named_variables(manifest: &Manifest, typed: &Terms) -> Result<()> {
    let (mut reasons, mut flags) = (String::new(), BTreeSet::new());
    for (name, hosts) in manifest.secret_hosts() {
        let is_named = typed.grant.reveal.contains(&name)
            || typed.secret_hosts.get(&name).is_some_and(|named| named.is_superset(&hosts));
        if is_named || capsule_os::env::text(&name).is_none() {
            continue;
        }
        reasons += &format!("\n  - it would read ${name} from your environment");
        flags.insert(if hosts.is_empty() {
            format!("--reveal {name}")
        } else {
            let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
            format!("--secret {}", shell_words([&*format!("{name}={}", hosts.join(","))]))
        });
    }
    ensure!(flags.is_empty(), NeedsNaming::of(&reasons, flags));
    Ok(())
}
