//! `capsule secret`, and asking for the values that a capsule lacks.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result};
use capsule_host::policy::{CapsuleName, EnvName, EnvVar, Manifest};
use capsule_host::{Active, Caller, Host, MAX_SECRET_BYTES, SecretScope, Terms};

use crate::terminal;
use crate::tokens::TokenExtractor;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Store a secret, whose value comes from a prompt or from standard input
    Set(Target),
    /// Delete a secret's value
    Remove(Target),
}

#[derive(clap::Args)]
pub struct Target {
    capsule: CapsuleName,
    /// The variable, as the manifest declares it
    key: EnvName,
    /// Whose calls the value serves
    #[arg(long, value_enum, default_value = "principal")]
    scope: Scope,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Scope {
    /// Those of --principal alone
    Principal,
    /// Those of every principal that has no value of its own
    Shared,
}

pub fn run(host: &Host, caller: &Caller, action: &Action) -> Result<()> {
    let (Action::Set(Target { capsule, key, scope }) | Action::Remove(Target { capsule, key, scope })) =
        action;
    let scope = match scope {
        Scope::Principal => SecretScope::Principal,
        Scope::Shared => SecretScope::Shared,
    };
    let active = host.catalog()?.capsule(capsule)?.clone();
    let value = matches!(action, Action::Set(_)).then(|| read_secret(key)).transpose()?;
    host.operator().set_secret(caller, &active, key, value.as_deref(), scope)?;
    eprintln!("{} {key} of {capsule}.", if value.is_some() { "Stored" } else { "Deleted" });
    if value.is_none() && !active.missing_secrets(caller)?.contains(key) {
        eprintln!("Your calls still use the value that it has in the other --scope.");
    }
    Ok(())
}

/// Neither a byte order mark nor the line's end is part of a value.
fn read_secret(name: &EnvName) -> Result<String> {
    let text = match io::stdin().is_terminal() {
        true => rpassword::prompt_password(format!("Value of the secret {name}: ")),
        false => io::read_to_string(io::stdin().take(2 * MAX_SECRET_BYTES as u64)),
    };
    Ok(text
        .context("cannot read the value")?
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\r', '\n'])
        .to_owned())
}

/// As [`ask_for_variables`]. An answer that looks like a token needs a confirmation.
pub fn ask_for_settings(
    manifest: &Manifest,
    has_value: impl Fn(&EnvName) -> bool,
    terms: &mut Terms,
) -> Result<()> {
    let plain_names = terms.grant.env.keys().cloned().collect();
    let mut extractor = TokenExtractor { plain_names, is_interactive: true, ..TokenExtractor::default() };
    ask_for_variables(manifest, has_value, terms)?;
    terms.grant.env.iter().try_for_each(|(key, value)| extractor.confirm_plain(key, value))
}

/// Asks for each plain variable that would have no value. An empty answer leaves it for later.
pub fn ask_for_variables(
    manifest: &Manifest,
    has_value: impl Fn(&EnvName) -> bool,
    terms: &mut Terms,
) -> Result<()> {
    for (name, variable) in &manifest.env {
        if *variable == (EnvVar::String { default: None })
            && !has_value(name)
            && !terms.grant.env.contains_key(name)
        {
            let answer = terminal::ask(&format!("{} needs a value for {name}:", manifest.name))?;
            terms
                .grant
                .env
                .extend(answer.filter(|answer| !answer.is_empty()).map(|answer| (name.clone(), answer)));
        }
    }
    Ok(())
}

/// Stores `values` for the calling principal.
pub fn store_secrets(
    host: &Host,
    caller: &Caller,
    capsule: &Active,
    values: &BTreeMap<EnvName, String>,
) -> Result<()> {
    for (key, value) in values {
        host.operator().set_secret(caller, capsule, key, Some(value), SecretScope::Principal)?;
    }
    Ok(())
}

/// Stores those of `values` that replace no value. Returns the others, which are to be stored once `capsule` is
/// installed, so that a failure leaves the installed version's secrets as they were.
pub fn store_missing_secrets(
    host: &Host,
    caller: &Caller,
    capsule: &Active,
    mut values: BTreeMap<EnvName, String>,
) -> Result<BTreeMap<EnvName, String>> {
    let missing = capsule.missing_secrets(caller)?;
    store_secrets(host, caller, capsule, &values.extract_if(.., |key, _| missing.contains(key)).collect())?;
    Ok(values)
}

/// Asks for each secret that has no value, if `interactive`, and returns those that still have none.
pub fn ask_for_secrets(
    host: &Host,
    caller: &Caller,
    capsule: &Active,
    interactive: bool,
) -> Result<Vec<EnvName>> {
    for name in capsule.missing_secrets(caller)?.iter().filter(|_| interactive) {
        if let Some(value) = Some(read_secret(name)?).filter(|value| !value.is_empty()) {
            host.operator().set_secret(caller, capsule, name, Some(&value), SecretScope::Principal)?;
        }
    }
    Ok(capsule.missing_secrets(caller)?)
}
