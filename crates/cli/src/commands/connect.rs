//! `capsule connect`: registers Capsule with an agent.

use anyhow::{Result, ensure};
use capsule_host::policy::{EscapedLines, WorkspaceOrigin};
use capsule_host::programs::Programs;
use capsule_host::{Caller, Folders, Host};
use serde_json::Value;

use super::serve::imported::list_duplicated_capsules;
use crate::clients::connections::Connection;
use crate::clients::file::ConfigFile;
use crate::clients::{Client, Scope, Target, dsh, entry};
use crate::{screen, terminal};

/// The name of the entry that `connect` writes.
pub const NAME: &str = "capsule";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The DSH profile [default: the only one, or else web]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Remove Capsule's entry
    #[arg(long)]
    undo: bool,
    /// Make the change without asking
    #[arg(short, long)]
    yes: bool,
}

pub fn run(host: &Host, caller: &Caller, args: &Args) -> Result<()> {
    let (programs, directories) = (host.state().programs(caller), host.state().folders());
    let advice = match args.target.client {
        Client::Dsh => connect_dsh(programs, directories, caller, args)?,
        _ => connect_mcp(programs, directories, caller, args)?,
    };
    advice.iter().filter(|_| !args.undo).for_each(|line| eprintln!("{}", EscapedLines(line)));
    if !args.undo && args.target.client != Client::Dsh {
        report_excluded_capsules(host, caller);
    }
    Ok(())
}

/// Names the imported capsules that an entry from `connect` does not serve.
pub fn report_excluded_capsules(host: &Host, caller: &Caller) {
    let excluded = list_duplicated_capsules(host, caller);
    if !excluded.is_empty() {
        eprintln!(
            "The entry `{NAME}` leaves these to their imported entries, where the client's tool rules apply: {}.",
            screen::joined(excluded)
        );
    }
}

fn connect_mcp(
    programs: &Programs,
    directories: &Folders,
    caller: &Caller,
    args: &Args,
) -> Result<Vec<String>> {
    ensure!(args.profile.is_none(), "--profile is for DSH");
    let servers = args.target.servers(caller)?;
    change(args, directories, &Connection::new(&servers.path, &servers.table), |text| {
        let old = servers.entries(text)?.remove(NAME);
        ensure!(
            old.as_ref().is_none_or(entry::starts_capsule),
            "its server `{NAME}` starts another program; rename that entry first"
        );
        let kept = old.as_ref().and_then(Value::as_object).cloned().unwrap_or_default();
        let new =
            (!args.undo).then(|| entry::serving(programs, args.target, caller, None, kept)).transpose()?;
        servers.set(text, NAME, new.as_ref())
    })?;
    let shared = "The entry names no path, so you can commit it. Each member needs `capsule` on their PATH, and `capsule sync` gives them your capsules.";
    Ok((args.target.scope == Scope::Project)
        .then(|| shared.into())
        .into_iter()
        .chain(advice(args.target, caller))
        .collect())
}

fn connect_dsh(
    programs: &Programs,
    directories: &Folders,
    caller: &Caller,
    args: &Args,
) -> Result<Vec<String>> {
    ensure!(args.target.scope == Scope::User, "DSH has profiles in place of scopes; use --profile NAME");
    ensure!(
        caller.workspace().origin != WorkspaceOrigin::Named,
        "DSH gives each call its agent's workspace; leave out --workspace"
    );
    let profile = dsh::Profile::find(args.profile.as_deref())?;
    change(args, directories, &Connection::new(&profile.patch(), &[]), |text| match args.undo {
        true => dsh::disconnect(programs, text),
        false => dsh::connect(programs, text, caller.principal()),
    })?;
    let variables = entry::state_variables()?.into_iter();
    let variables =
        variables.map(|(name, folder)| format!("Start DSH with {name} set to {}.", folder.display()));
    Ok(profile.advice().into_iter().chain(variables).collect())
}

/// Shows what `edit` would do to the file, and does it if the user agrees.
fn change(
    args: &Args,
    directories: &Folders,
    connection: &Connection,
    edit: impl Fn(&str) -> Result<String>,
) -> Result<()> {
    let path = &connection.file;
    // The entry works without its record, so a state directory that is not writable is no error.
    let update_record = || {
        if let Err(error) =
            if args.undo { connection.delete(directories) } else { connection.save(directories) }
        {
            tracing::warn!(
                "the record for `capsule uninstall` was not updated: {}",
                EscapedLines(format_args!("{error:#}"))
            );
        }
    };
    let (file, client) = (ConfigFile::read(path)?, args.target.client);
    let new = file.edited(&edit)?;
    if new == file.text {
        let state = if args.undo { "not" } else { "already" };
        eprintln!("{client} is {state} connected in {}.", EscapedLines(path.display()));
        update_record();
        return Ok(());
    }
    eprintln!("{}", EscapedLines(file.diff(&new)));
    ensure!(
        args.yes || terminal::confirm("Make this change?")?,
        "nothing was changed; agree at a terminal, or pass --yes"
    );
    ConfigFile::update(path, edit)?;
    update_record();
    eprintln!(
        "{} {client}. Restart it if it is running.",
        if args.undo { "Disconnected" } else { "Connected" }
    );
    Ok(())
}

/// What an entry in this configuration cannot do for itself.
pub fn advice(Target { client, scope }: Target, caller: &Caller) -> Vec<String> {
    let mut advice = Vec::new();
    if scope == Scope::Project {
        advice.push(format!("{client} starts a project's servers only once you have trusted them there."));
    }
    if (client, scope) == (Client::VsCode, Scope::User) && caller.workspace().origin != WorkspaceOrigin::Named
    {
        advice.push(
            "VS Code starts these servers in your home folder, where cwd:// gives nothing. \
             For a project's files, use --scope project."
                .to_owned(),
        );
    }
    advice
}
