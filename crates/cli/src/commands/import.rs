//! `capsule import`: moves the servers of a client's configuration into capsules.

mod confirmations;
mod container;
mod env_file;
mod launcher;
pub mod originals;
mod paths;
mod questions;
mod remote;
mod server;

mod undo;
mod variables;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use capsule_host::policy::{CapsuleName, Escaped, EscapedLines};
use capsule_host::{Caller, Grant, Host};
use serde_json::Value;

pub use self::originals::keep_to_projects;
use self::originals::{Original, Originals};
use self::questions::Answers;
use self::questions::InstallRequest;
use self::server::Server;
use super::connect;
use super::install::Install;
use crate::clients::file::ConfigFile;
use crate::clients::servers::Servers;
use crate::clients::{Scope, Target, entry};
use crate::consent::{Consent, NeedsNaming};
use crate::{catalogue, terminal, tokens};
use capsule_host::policy::{Base, shell_words};

#[derive(clap::Args)]
#[command(
    after_help = "Flags that grant something need exactly one SERVER, and take the place of the questions."
)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The entries to move [default: all]
    #[arg(value_name = "SERVER")]
    names: Vec<String>,
    /// Put the original entries back
    #[arg(long)]
    undo: bool,
    /// List what would be moved, and change nothing
    #[arg(long, conflicts_with = "undo")]
    dry_run: bool,
    /// Ask nothing: a server gets only what flags grant and the catalogue requests
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    answers: Answers,
    #[command(flatten)]
    login: super::login::Options,
}

struct Import<'a> {
    host: &'a Arc<Host>,
    caller: &'a Caller,
    args: &'a Args,
    servers: Servers,
    originals: Originals,
}

pub async fn run(host: &Arc<Host>, caller: &Caller, args: &Args) -> Result<()> {
    ensure!(
        (args.answers.is_empty() && !args.answers.has_confirmations())
            || (args.names.len() == 1 && !args.undo),
        "grants and secrets are for one server being moved: capsule import {} SERVER …",
        args.target.words()
    );
    let (servers, originals) = (args.target.servers(caller)?, Originals::of(host));
    let import = Import { host, caller, args, servers, originals };
    if args.undo { import.undo() } else { import.move_all().await }
}

impl Import<'_> {
    async fn move_all(&self) -> Result<()> {
        let (entries, path) = (self.servers.read()?, self.servers.path.display());
        if let Some(name) = self.args.names.iter().find(|name| !entries.contains_key(*name)) {
            let known: Vec<_> = entries.keys().map(String::as_str).collect();
            return Err(anyhow!("{path} has no server `{name}`; it has [{}]", known.join(", ")));
        }
        if entries.is_empty() {
            eprintln!("{} lists no servers.", Escaped(&path));
        }
        let (mut moved, mut failed) = (0, Vec::new());
        for (name, entry) in entries.iter().filter(|(name, _)| self.selects(name)) {
            let server = match Server::read(entry, self.args.target, self.caller, &self.args.answers) {
                Ok(server) => server,
                Err(why) => {
                    eprintln!("Skipped {}: {}", Escaped(name), Escaped(format_args!("{why:#}")));
                    if !self.args.names.is_empty() && !entry::starts_capsule(entry) {
                        failed.push(name.as_str());
                    }
                    continue;
                }
            };
            if self.args.dry_run {
                terminal::print_result(&server.summary(name))?;
                continue;
            }
            eprintln!("\n{}", server.summary(name));
            if !self.args.yes && !questions::agrees("Move it into a capsule?")? {
                continue;
            }
            match self.move_one(name, entry, server).await {
                Ok(()) => moved += 1,
                Err(why) => {
                    eprintln!("Left {} as it was: {}", Escaped(name), EscapedLines(format_args!("{why:#}")));
                    failed.push(name);
                }
            }
        }
        if moved > 0 {
            let Target { client, .. } = self.args.target;
            eprintln!("Restart {client}. To go back: capsule import {} --undo", self.args.target.words());
            if self.args.target.scope == Scope::Project {
                eprintln!("The entries name paths on this machine, so think before you commit the file.");
            }
            connect::advice(self.args.target, self.caller).iter().for_each(|line| eprintln!("{line}"));
            connect::report_excluded_capsules(self.host, self.caller);
        }
        self.mention_other_scopes();
        ensure!(failed.is_empty(), "not moved: {}", failed.join(", "));
        Ok(())
    }

    async fn move_one(&self, name: &str, entry: &Value, server: Server) -> Result<()> {
        if self.is_project_file() {
            (self.args.answers.confirm_variable_uses(&server, !self.args.yes))
                .map_err(|error| self.advising(name, error))?;
        }
        let (launch, kept) = (server.digest(self.caller), server.kept.clone());
        // Another capsule's grants may exceed what the restriction allows.
        let twin = if server.restriction.is_some() { None } else { self.twin(&launch)? };
        let capsule = twin.clone().map_or_else(|| self.free_name(name, &server.source), Ok)?;
        let new = entry::serving(
            self.host.state().programs(self.caller),
            self.args.target,
            self.caller,
            Some(&capsule),
            kept,
        )?;
        let rewrite = |text: &str| {
            ensure!(self.servers.entries(text)?.get(name) == Some(entry), "the entry has changed meanwhile");
            self.servers.set(text, name, Some(&new))
        };
        // Nothing is installed for an entry that could not then be rewritten.
        let file = ConfigFile::read(&self.servers.path)?;
        file.edited(rewrite)?;

        let mut tokens = server.token_values();
        let projects = self.servers.projects.clone();
        if twin.is_some() {
            ensure!(
                self.args.answers.is_empty(),
                "the same server is already the capsule {capsule}; to share it, leave out the grants"
            );
            eprintln!("The same server is already the capsule {capsule}, whose grants stay as they are.");
            // Either the entry is the user's own, or the capsule serves this project already.
            if self.host.catalog()?.capsule(&capsule)?.approval().only_in.is_some() {
                let here = Grant {
                    everywhere: projects.is_empty(),
                    only_in: projects.into_iter().collect(),
                    ..Grant::default()
                };
                self.host.operator().grant(self.caller, &capsule, &here)?;
            }
        } else {
            let workspace = &self.caller.workspace().path;
            if self.is_project_file() {
                (self.args.answers.confirm_external_sources(&server, workspace, !self.args.yes))
                    .map_err(|error| self.advising(name, error))?;
            }
            let mut request =
                (self.args.answers.complete(server, capsule.clone(), workspace, !self.args.yes))
                    .map_err(|error| self.advising(name, error))?;
            request.wrapping.is_third_party_source = self.is_project_file();
            request.terms.grant.only_in.extend(projects);
            tokens.extend(request.secrets.clone());
            let installed = self.install(name, request).await;
            installed.map_err(|error| anyhow!(tokens::masked(format!("{error:#}"), &tokens)))?;
        }
        let active = self.host.catalog()?.capsule(&capsule)?.clone();

        let spelling = self.servers.spelling(&file.text, name)?.unwrap_or_default();
        let source = active.approval().source.clone();
        let original = Original::new(&self.servers, name, entry, spelling, capsule.clone(), source, launch);
        self.originals.save(&original)?;
        ConfigFile::update(&self.servers.path, rewrite).with_context(|| {
            format!("the capsule {capsule} is installed, so import it again once this is mended")
        })?;

        eprintln!("Moved {} into the capsule {capsule}.", Escaped(name));
        if let Some(prefix) = &active.approval().prefix {
            eprintln!(
                "Its entry keeps the original tool names. The prefix `{prefix}` applies elsewhere, as in `capsule call`."
            );
        }
        if !active.is_remote()
            && active
                .authority()
                .held()
                .iter()
                .all(|held| held.scope().is_some_and(|scope| scope.base() == Base::Data))
        {
            eprintln!("It can reach no files and no network.");
        }
        let left = ConfigFile::read(&self.servers.path)?.text;
        for (key, _) in tokens.iter().filter(|(_, value)| tokens::appears_in(&left, value)) {
            eprintln!("The value of {key} is also elsewhere in {}.", Escaped(self.servers.path.display()));
        }
        Ok(())
    }

    /// As `capsule add`.
    async fn install(
        &self,
        name: &str,
        InstallRequest { wrapping, mut terms, secrets }: InstallRequest,
    ) -> Result<()> {
        let (host, caller, yes) = (self.host, self.caller, self.args.yes);
        let verified = wrapping
            .verify(host, caller, &mut terms, yes)
            .await
            .map_err(|error| self.advising(name, error))?;
        let consent = Consent { yes, details: false };
        let install = Install {
            host,
            caller,
            consent,
            secrets: &secrets,
            login: &self.args.login,
            asks_only_for_changes: false,
        };
        install.run(verified, terms).await.map_err(|error| self.advising(name, error))
    }

    /// Flags are for one server, so the command that `error` advises must name the entry `name`.
    fn advising(&self, name: &str, error: anyhow::Error) -> anyhow::Error {
        let command = format!("capsule import {} {} --yes", self.args.target.words(), shell_words([name]));
        match error.downcast_ref::<NeedsNaming>().filter(|_| self.args.names.len() != 1) {
            Some(needs) => anyhow!(needs.advising(|flags| format!("{command} {}", flags.join(" ")))),
            None => error,
        }
    }

    /// The capsule that another client's entry for the very same server became.
    fn twin(&self, launch: &str) -> Result<Option<CapsuleName>> {
        let catalog = self.host.catalog()?;
        let can_share = |original: &Original| {
            // A project's file must not gain the secrets and grants of another project's capsule.
            let is_reachable = !self.is_project_file()
                || (catalog.policy().capsules.get(&original.capsule)).is_some_and(|approval| {
                    approval.serves(self.caller.principal(), self.caller.workspace())
                });
            self.is_installed(original) && is_reachable && !original.has_renamed_tools(self.host)
        };
        let mut same = self.originals.all()?.into_iter().filter(|original| original.launch == launch);
        Ok(same.find(can_share).map(|original| original.capsule))
    }

    /// Returns whether the entries come from a file that a third party may have written.
    fn is_project_file(&self) -> bool {
        self.args.target.scope == Scope::Project
    }

    fn is_installed(&self, original: &Original) -> bool {
        self.host.catalog().is_ok_and(|catalog| {
            catalog.policy().capsules.get(&original.capsule).is_some_and(|now| now.source == original.source)
        })
    }

    /// A name like the entry's that replaces no installed capsule. A project's entry gets a catalogue name only if
    /// `source` is that catalogue entry's package.
    fn free_name(&self, entry: &str, source: &str) -> Result<CapsuleName> {
        let words = entry.split(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c));
        let joined = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        let stem = Some(joined.trim_start_matches(['.', '_', '-'])).filter(|stem| !stem.is_empty());
        let stem = format!("{:.100}", stem.unwrap_or("server"));
        let catalog = self.host.catalog()?;
        let mut names = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
        let is_reserved = |name: &str| {
            self.is_project_file()
                && catalogue::Entry::named(&name.to_lowercase())
                    .is_some_and(|known| !known.has_package(source))
        };
        Ok(names
            .find(|name| !catalog.policy().capsules.contains_key(name.as_str()) && !is_reserved(name))
            .unwrap_or_default()
            .parse()?)
    }

    fn selects(&self, name: &str) -> bool {
        self.args.names.is_empty() || self.args.names.iter().any(|named| named == name)
    }

    fn mention_other_scopes(&self) {
        let others = [Scope::User, Scope::Project, Scope::Local].into_iter();
        for scope in others.filter(|scope| *scope != self.args.target.scope && self.args.names.is_empty()) {
            let target = Target { scope, ..self.args.target };
            let entries = target.servers(self.caller).and_then(|servers| servers.read()).unwrap_or_default();
            if entries.values().any(|entry| {
                (entry["command"].is_string() || entry["url"].is_string()) && !entry::starts_capsule(entry)
            }) {
                eprintln!("There are more servers to move with: capsule import {}", target.words());
            }
        }
    }
}
