//! `capsule list` and `capsule show`.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::Result;
use capsule_host::policy::token_detection::redact_urls;
use capsule_host::policy::{CapsuleName, EnvVar, Escaped, Kind};
use capsule_host::{Active, Error, Grant, Host};
use serde_json::{Value, json};

use crate::arguments::Format;
use crate::{screen, terminal, tokens};

pub async fn list(host: &Host, format: Format) -> Result<()> {
    let catalog = host.catalog()?;
    let capsules = host.catalogs().offered(&catalog, None).await;
    let mut out = io::stdout().lock();
    if format == Format::Json {
        let all: Vec<_> = capsules.iter().map(|(name, capsule)| overview(name, capsule)).collect();
        return Ok(terminal::print_json(&mut out, &serde_json::to_string_pretty(&all)?)?);
    }
    if catalog.capsules().next().is_none() {
        eprintln!("No capsules are installed. Install one with `capsule add DIR`.");
    }
    let width = catalog.capsules().map(|(name, _)| name.len()).max().unwrap_or_default();
    for (name, capsule) in &capsules {
        match capsule {
            Ok(capsule) => {
                let (manifest, tools) = (capsule.manifest(), tool_names(capsule).join(", "));
                let (version, held) = (Escaped::brief(&manifest.version), capsule.authority().held());
                writeln!(
                    out,
                    "{name:width$}  {version}  {:4}  tools: {tools}  granted: {held}",
                    manifest.runtime
                )?;
                capsule
                    .withholding()
                    .iter()
                    .try_for_each(|notice| writeln!(out, "{:width$}  WITHHELD: {}", "", Escaped(notice)))?;
                let notes = screen::audience(capsule).into_iter().chain(git_advice(capsule));
                notes.into_iter().try_for_each(|note| writeln!(out, "{:width$}  {note}", ""))?;
            }
            Err(error) => writeln!(out, "{name:width$}  FAILED: {}", Escaped(error))?,
        }
    }
    Ok(())
}

pub fn show(host: &Host, name: &CapsuleName, format: Format) -> Result<()> {
    let catalog = host.catalog()?;
    let capsule = catalog.capsule(name)?;
    let mut out = io::stdout().lock();
    if format == Format::Text {
        capsule.withholding().inspect(|notice| eprintln!("Withheld: {}", Escaped(notice)));
        return Ok(write!(out, "{}", screen::whole(capsule))?);
    }
    let mut all = overview(name, &Ok(capsule.clone()));
    all["pins"] = json!(capsule.approval().pins);
    all["descriptors"] = json!(capsule.descriptors());
    let mut variables = capsule.manifest().env.clone();
    for (name, variable) in variables.iter_mut().filter(|_| capsule.approval().generated) {
        if let EnvVar::String { default: Some(value) } = variable {
            *value = tokens::masked_value(name, value);
        }
    }
    all["env"] = json!(variables);
    all["allowPrivate"] = json!(capsule.approval().allow_private);
    all["reveal"] = json!(capsule.approval().reveal);
    all["secret_in"] = json!(capsule.approval().secret_in);
    all["actFor"] = json!(capsule.approval().act_for);
    if capsule.authority().held().has(Kind::NetBind) {
        all["listener"] = json!(listener(host, capsule));
    }
    all["lifetime"] = json!(capsule.manifest().lifetime);
    all["args"] = json!(screen::arguments(capsule));
    all["limits"] = json!(capsule.limits());
    Ok(terminal::print_json(&mut out, &serde_json::to_string_pretty(&all)?)?)
}

/// The command that lets `capsule` use git, if it seems to need that.
pub fn git_advice(capsule: &Active) -> Option<String> {
    let flags: Vec<_> = capsule.missing_git_grants().iter().map(|grant| grant.as_flag()).collect();
    let name = &capsule.manifest().name;
    (!flags.is_empty())
        .then(|| format!("To let {name} use git, run: capsule grant {name} {}", flags.join(" ")))
}

/// Where the host binds the listener of `capsule`.
pub fn listener(host: &Host, capsule: &Active) -> String {
    match capsule.approval().listen_port {
        Some(port) => format!("127.0.0.1:{port}"),
        None => host.state().folders().socket(&capsule.manifest().name).display().to_string(),
    }
}

pub fn report_grants(host: &Host, name: &CapsuleName) -> Result<()> {
    match host.catalog()?.capsule(name) {
        Ok(capsule) => {
            let confirm = capsule.approval().confirm.clone();
            eprintln!(
                "{name} is now granted {}.",
                Grant { confirm, ..Grant::held_under(capsule.approval()) }
            );
            screen::audience(capsule).inspect(|audience| eprintln!("{audience}"));
        }
        Err(error) => eprintln!("The policy is changed, but {}", Escaped(error)),
    }
    Ok(())
}

fn overview(name: &CapsuleName, capsule: &Result<Arc<Active>, Error>) -> Value {
    match capsule {
        Err(error) => json!({ "name": name, "status": "failed", "error": error.to_string() }),
        Ok(capsule) => json!({
            "name": name,
            "status": "active",
            "version": capsule.manifest().version,
            "description": capsule.manifest().description,
            "runtime": capsule.manifest().runtime,
            "source": redact_urls(&capsule.approval().source),
            "tools": tool_names(capsule),
            "withheld": capsule.withheld().unwrap_or_default(),
            "onlyFor": capsule.approval().only_for,
        "onlyIn": capsule.approval().only_in,
            "requested": capsule.authority().requested(),
            "granted": capsule.authority().held(),
        }),
    }
}

fn tool_names(capsule: &Arc<Active>) -> Vec<String> {
    capsule.offered_tools().map(|tool| tool.name().to_string()).collect()
}

/// Lists the catalogue's entries.
pub fn catalogue(format: Format) -> Result<()> {
    let entries = crate::catalogue::Entry::all();
    let text = match format {
        Format::Text => entries.map(|entry| format!("{:20} {}\n", entry.name, entry.description)).collect(),
        Format::Json => {
            let row = |entry: crate::catalogue::Entry| json!({ "name": entry.name, "source": entry.source, "description": entry.description, "capabilities": entry.capabilities, "env": entry.env });
            Value::from_iter(entries.map(row)).to_string()
        }
    };
    Ok(terminal::print_result(&text)?)
}
