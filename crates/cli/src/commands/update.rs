//! `capsule update` and `capsule outdated`.

use anyhow::{Result, ensure};
use capsule_host::policy::{CapsuleName, Escaped, EscapedLines, ToolName};
use capsule_host::{Caller, Host};
use futures_util::StreamExt;
use serde_json::json;

use super::install::Install;
use super::login;
use crate::arguments::Format;
use crate::{consent, screen, terminal};

/// How many registries are asked at once.
const LOOKUPS: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    #[arg(required_unless_present = "all")]
    capsule: Option<CapsuleName>,
    /// Update every capsule, asking only where tools or grants change
    #[arg(long, conflicts_with_all = ["capsule", "to", "previous", "prefix"])]
    all: bool,
    /// This version of its package [default: the latest]
    #[arg(long, value_name = "VERSION")]
    to: Option<String>,
    /// Fetch nothing: review what the installed server offers now
    #[arg(long, conflicts_with = "to")]
    same_version: bool,
    /// Fetch nothing: go back to the version before the last update
    #[arg(long, conflicts_with_all = ["to", "same_version"])]
    previous: bool,
    /// Rename its tools and prompt sections, with this before their names. The version stays, unless --to names one
    #[arg(long, value_parser = crate::arguments::prefix)]
    prefix: Option<ToolName>,
    #[command(flatten)]
    approval: crate::arguments::Approval,
}

pub async fn run(host: &Host, caller: &Caller, options: Options) -> Result<()> {
    if let Some(name) = &options.capsule {
        return update(host, caller, name, &options).await;
    }
    let terms = options.approval.terms(None);
    ensure!(
        terms.grant.is_empty() && terms.secret_hosts.is_empty() && !terms.prompt_hook,
        "grants are for one capsule: capsule update NAME …"
    );
    let (catalog, mut failed) = (host.catalog()?, Vec::new());
    for (name, capsule) in catalog.capsules() {
        let known = async {
            host.admission()
                .newest(caller, capsule.as_ref().ok().filter(|_| !options.same_version)?)
                .await
                .ok()?
        };
        if terminal::unless_stopped(async { Ok(known.await) })
            .await?
            .is_some_and(|[own, newest]| own == newest)
        {
            eprintln!("{name} is up to date.");
        } else if let Err(why) = update(host, caller, name, &options).await {
            ensure!(why.to_string() != terminal::INTERRUPTED, why);
            let advised = |needs: &consent::NeedsNaming| {
                needs.advising(|flags| format!("capsule update {name} --yes {}", flags.join(" ")))
            };
            eprintln!(
                "Left {name} as it was: {}",
                EscapedLines(why.downcast_ref().map_or_else(|| format!("{why:#}"), advised))
            );
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "not updated: {}", screen::joined(failed));
    Ok(())
}

async fn update(host: &Host, caller: &Caller, name: &CapsuleName, options: &Options) -> Result<()> {
    let (Options { to, approval, .. }, admission) = (options, host.admission());
    let verified = if options.previous {
        admission.verify_previous(name)?
    } else if options.same_version || (options.prefix.is_some() && to.is_none()) {
        admission.verify_installed(name)?
    } else {
        let fetch = async |allowed| admission.fetch_again(caller, name, to.as_deref(), allowed).await;
        consent::fetching(approval.allow_fetch.clone(), approval.consent.yes, fetch).await?
    };
    let (mut terms, mut extractor) =
        (approval.terms(options.prefix.clone()), approval.create_token_extractor());
    let verified = extractor.extract_for_verified(verified, &mut terms)?;
    super::wrap::check_secrets(&verified, &terms)?;
    let (secrets, login) = (&extractor.secrets, &login::Options::default());
    Install { host, caller, consent: approval.consent, secrets, login, asks_only_for_changes: options.all }
        .run(verified, terms)
        .await
}

pub async fn outdated(host: &Host, caller: &Caller, format: Format) -> Result<()> {
    let catalog = host.catalog()?;
    let lookups = catalog
        .active()
        .map(async |capsule| (&capsule.manifest().name, host.admission().newest(caller, capsule).await));
    let progress = terminal::progress("Looking for newer versions");
    let found: Vec<_> = terminal::unless_stopped(async {
        Ok(futures_util::stream::iter(lookups).buffered(LOOKUPS).collect().await)
    })
    .await?;
    drop(progress);
    let (mut rows, mut unknown, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for (name, versions) in found {
        match versions {
            Ok(Some([own, newest])) => rows.extend((own != newest).then_some((name, own, newest))),
            Ok(None) => unknown.push(name),
            Err(why) => {
                eprintln!("{name}: {}", EscapedLines(why));
                failed.push(name);
            }
        }
    }
    if format == Format::Json {
        let rows: Vec<_> = rows
            .iter()
            .map(|(name, own, newest)| json!({ "name": name, "installed": own, "latest": newest }))
            .collect();
        terminal::print_json(&mut std::io::stdout(), &json!(rows).to_string())?;
    } else if rows.is_empty() {
        eprintln!("No newer version was found.");
    } else {
        let short = |version: &String| format!("{:.24}", Escaped(version).to_string());
        terminal::print_result(&screen::table(
            ["CAPSULE", "INSTALLED", "LATEST"],
            rows.iter().map(|(name, own, newest)| [name.to_string(), short(own), short(newest)]),
        ))?;
        eprintln!("To take them, run: capsule update --all");
    }
    if !unknown.is_empty() {
        terminal::show(&format!(
            "Only an update can tell for local and remote servers: {}.\n",
            screen::joined(unknown)
        ));
    }
    ensure!(failed.is_empty(), "not looked up: {}", screen::joined(failed));
    Ok(())
}
