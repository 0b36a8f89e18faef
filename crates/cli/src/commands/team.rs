//! `capsule export` and `capsule sync`. A file is only a proposal: nothing reads it but `sync`, which asks.

mod entry;
mod entry_tokens;
mod facts;
mod file;
mod merge;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use capsule_host::policy::{Approval, CapsuleName, Digest, EnvName, Escaped, EscapedLines};
use capsule_host::{Caller, Host, Proposal, SecretScope, SourceLocation};

use self::entry::Entry;
use self::facts::{Fact, FactKind};
use self::file::Places;
use super::{login, secret};
use crate::clients::file::ConfigFile;
use crate::consent::NeedsNaming;
use crate::{catalogue, screen, terminal};

const FILE: &str = "capsules.toml";

#[derive(clap::Args)]
pub struct Export {
    /// Only these capsules [default: all that serve this workspace]
    capsules: Vec<CapsuleName>,
    /// The file to add them to, or `-` for standard output [default: capsules.toml in the workspace]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write this value, though it looks like a token: source, args, install.headers, install.with or a variable's name
    #[arg(long, value_name = "KEY", requires = "capsules")]
    plain: Vec<String>,
}

#[derive(clap::Args)]
pub struct Sync {
    /// [default: capsules.toml in the workspace]
    file: Option<PathBuf>,
    /// Change nothing, and fail if what is installed differs from the file
    #[arg(long, conflicts_with_all = ["yes", "accept"])]
    check: bool,
    /// Let its capsules serve every project, and not the file's folder alone
    #[arg(long)]
    everywhere: bool,
    /// Install without asking. A file that asks for anything unusual must also be named by --accept
    #[arg(short, long)]
    yes: bool,
    /// With --yes, confirm all that the file with this SHA-256 digest asks for
    #[arg(long, value_name = "DIGEST")]
    accept: Option<Digest>,
    /// Take the values of missing secrets and of `local_env` from this command's environment. With --yes, that takes --accept
    #[arg(long)]
    secrets_from_env: bool,
    /// Let a package's installation download from this origin, or read this path
    #[arg(long, value_name = "ADDRESS")]
    allow_fetch: Vec<String>,
}

/// The file, and the project that it is in.
fn locate(caller: &Caller, named: Option<&Path>) -> Result<(PathBuf, PathBuf)> {
    let path = named.map_or_else(|| Ok(caller.workspace().path.join(FILE)), std::path::absolute)?;
    let folder = path.parent().unwrap_or(&path);
    Ok((path.clone(), folder.canonicalize().with_context(|| format!("cannot find {}", folder.display()))?))
}

pub fn export(host: &Host, caller: &Caller, Export { capsules, output, plain }: &Export) -> Result<()> {
    let is_printed = output.as_deref() == Some("-".as_ref());
    let (catalog, (path, project)) =
        (host.catalog()?, locate(caller, output.as_deref().filter(|_| !is_printed))?);
    let serving = catalog
        .policy()
        .capsules
        .iter()
        .filter(|(_, approval)| approval.serves(caller.principal(), caller.workspace()));
    let names: Vec<_> =
        if capsules.is_empty() { serving.map(|(name, _)| name).collect() } else { capsules.iter().collect() };
    let (places, mut entries) = (Places::of(&project)?, BTreeMap::new());
    for name in names {
        match Entry::installed(host, name)
            .and_then(|entry| places.portable(&entry.remove_tokens(name, plain)?))
        {
            Ok(entry) => _ = entries.insert(name, entry),
            Err(why) if capsules.is_empty() => {
                eprintln!("Left out {name}: {}", Escaped(format_args!("{why:#}")))
            }
            Err(why) => return Err(why.context(format!("cannot export {name}"))),
        }
    }
    ensure!(!entries.is_empty(), "there is no capsule to export");
    if is_printed {
        return Ok(terminal::print_result(&file::text(&entries)?)?);
    }
    let mut other_entries = write_entries(host, &path, &file::text(&entries)?)?;
    other_entries.retain(|name| !entries.contains_key(name));
    terminal::show(&format!("Wrote {} with: {}.\n", Escaped(path.display()), screen::joined(entries.keys())));
    if !other_entries.is_empty() {
        terminal::show(&format!("Its other entries are unchanged: {}.\n", screen::joined(other_entries)));
    }
    Ok(())
}

/// Merges the document `exported` into the file at `path`, and returns the names of all its entries.
fn write_entries(host: &Host, path: &Path, exported: &str) -> Result<Vec<CapsuleName>> {
    let (directories, target) = (host.state().folders(), capsule_os::paths::real_path(path));
    ensure!(
        target != capsule_os::paths::real_path(&directories.policy()),
        "{} is Capsule's policy; name another file with --output",
        path.display()
    );
    // Concurrent exports would otherwise each drop the other's entries. A read-only state has no lock to take.
    let export_lock = std::fs::File::create(directories.lock("export")).ok();
    export_lock.iter().try_for_each(std::fs::File::lock).context("cannot lock export.lock")?;
    let mut names = Vec::new();
    ConfigFile::update_with_mode(path, 0o666, |existing| {
        // A repository's symlink may point to any file, so it is followed only to one that `export` wrote.
        ensure!(
            !(path.is_symlink() && merge::is_blank(existing)),
            "it is a symlink to {}, which is missing or empty; name the real file with --output",
            target.display()
        );
        let merged = merge::merge_entries(existing, exported)?;
        names.extend(file::parse_entries(&merged)?.into_keys());
        Ok(merged)
    })?;
    Ok(names)
}

/// One run of `sync`.
struct Syncing<'a> {
    host: &'a Host,
    caller: &'a Caller,
    options: &'a Sync,
    project: PathBuf,
    digest: Digest,
}

pub async fn sync(host: &Host, caller: &Caller, options: &Sync) -> Result<()> {
    let (path, project) = locate(caller, options.file.as_deref())?;
    let (entries, digest) = file::read(&path, &Places::of(&project)?)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        options.everywhere || !capsule_os::paths::holds_home(&project),
        "{} is in no project; to install its capsules for all of them, pass --everywhere",
        path.display()
    );
    ensure!(
        options.accept.is_none_or(|accepted| accepted == digest),
        "{} is not the file that --accept names",
        path.display()
    );
    let syncing = Syncing { host, caller, options, project, digest };
    let (mut pending, mut unchanged, mut rendered, mut unusual) =
        (Vec::new(), Vec::new(), String::new(), String::new());
    for (name, entry) in &entries {
        let difference = syncing.difference(name, entry)?;
        let variables = syncing.list_imported_variables(name, entry, difference.is_some())?;
        let group = if difference.is_some() { &mut pending } else { &mut unchanged };
        group.push((name, entry));
        let (title, mut facts) = match difference {
            Some(difference) => difference,
            None if variables.is_empty() => continue,
            None => {
                (format!("~ {name}: {}", Escaped(&crate::tokens::redact_urls(&entry.source))), Vec::new())
            }
        };
        facts.extend(
            variables
                .iter()
                .map(|key| Fact::new(FactKind::Unusual, format!("gets ${key} from your environment"))),
        );
        let [odd, usual] = [true, false].map(|is_unusual| {
            let selected = facts.iter().filter(|fact| (fact.kind == FactKind::Unusual) == is_unusual);
            screen::joined(selected.map(|fact| &fact.text))
        });
        rendered += &format!("{title}\n");
        rendered.extend(
            [(&usual, "    "), (&odd, "  ! ")]
                .iter()
                .filter(|(facts, _)| !facts.is_empty())
                .map(|(facts, mark)| format!("{mark}{facts}\n")),
        );
        unusual.extend((!odd.is_empty()).then(|| format!("\n  - {name}: {odd}")));
    }
    let complete_unchanged =
        || unchanged.iter().try_for_each(|(name, _)| syncing.complete(host.catalog()?.capsule(name)?));
    if rendered.is_empty() {
        eprintln!("What is installed matches {}.", Escaped(path.display()));
        return if options.check { Ok(()) } else { complete_unchanged() };
    }
    terminal::show(&rendered);
    ensure!(!options.check, "what is installed differs from {}; run: capsule sync", path.display());
    let serves = if options.everywhere {
        "every project".into()
    } else {
        format!("only {}", Escaped(syncing.project.display()))
    };
    if !pending.is_empty() {
        terminal::show(&format!("\nNew capsules will serve {serves}.\n"));
    }
    if options.yes && !unusual.is_empty() {
        syncing.require_accepted(&unusual)?;
    }
    ensure!(
        options.yes || terminal::confirm("Install these?")?,
        "nothing was installed; answer at a terminal, or pass --yes"
    );
    if pending.is_empty() || options.secrets_from_env {
        complete_unchanged()?;
    }
    let mut failed = Vec::new();
    for (name, entry) in pending {
        match syncing.install(name, entry).await {
            Ok(()) => eprintln!("Installed {name}."),
            Err(why) => {
                ensure!(why.to_string() != terminal::INTERRUPTED, why);
                eprintln!("Left {name} as it was: {}", EscapedLines(format_args!("{why:#}")));
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "not installed: {}", screen::joined(failed));
    Ok(())
}

/// A line that sums a difference up, and [its facts](Entry::list_facts).
type Difference = (String, Vec<Fact>);

impl Syncing<'_> {
    /// How `entry` differs from the installed capsule `name`, if it does.
    fn difference(&self, name: &CapsuleName, entry: &Entry) -> Result<Option<Difference>> {
        let (catalog, mut facts) = (self.host.catalog()?, entry.list_facts());
        // These apply to every change, since the masked facts of two different tokens are equal.
        let source_facts = [self.list_source_facts(name, entry), entry.list_token_facts()].concat();
        let version = format!("{:.24}", Escaped(&entry.version).to_string());
        let (what, count) = (
            format!("{name}: {} {version}", Escaped(&crate::tokens::redact_urls(&entry.source))),
            entry.tools.len(),
        );
        let Some(approval) = catalog.policy().capsules.get(name) else {
            let names: Vec<_> = entry.tools.iter().map(ToString::to_string).collect();
            let tools = match count {
                0 => "no tools".into(),
                1 => format!("1 tool: {}", names[0]),
                _ => format!("{count} tools: {}", screen::some_of(&names)),
            };
            facts.retain(|fact| fact.kind != FactKind::Tool);
            return Ok(Some((format!("+ {}, {tools}", what.trim_end()), [facts, source_facts].concat())));
        };
        let old = Entry::installed(self.host, name).unwrap_or_default().normalize_tokens(entry);
        let (keys, is_own) =
            (old.differences(entry), approval.only_in == Some([self.project.clone()].into()));
        if keys.is_empty() {
            // It has the user's secrets, so a new project is more than was approved.
            let reach = || {
                (
                    format!("~ {}", what.trim_end()),
                    vec![Fact::new(
                        FactKind::Unusual,
                        "it is installed for other projects, and would serve more",
                    )],
                )
            };
            return Ok((!self.is_served_by(approval)).then(reach));
        }
        ensure!(
            self.options.check || self.options.everywhere || is_own,
            "{name} is installed for other projects, and differs in: {}. To replace it for all of them pass --everywhere, or first run: capsule remove {name}",
            keys.join(", ")
        );
        let old_facts = old.list_facts();
        let added = facts.iter().filter(|fact| !old_facts.contains(fact));
        let added = added.map(|fact| Fact { kind: FactKind::Unusual, text: fact.text.clone() });
        let removed = old_facts.iter().filter(|fact| !facts.contains(fact)).map(|fact| Fact {
            kind: if fact.kind == FactKind::Restriction { FactKind::Unusual } else { FactKind::Ordinary },
            text: format!("no longer {}", fact.text),
        });
        Ok(Some((
            format!("~ {}, with changes to: {}", what.trim_end(), keys.join(", ")),
            added.chain(source_facts).chain(removed).collect(),
        )))
    }

    /// Returns what is unusual about the source that `entry` gives to the capsule `name`.
    fn list_source_facts(&self, name: &CapsuleName, entry: &Entry) -> Vec<Fact> {
        let is_outside_project = match SourceLocation::parse(&entry.format_versioned_source()) {
            Ok(SourceLocation::Local(path)) => {
                !path.canonicalize().is_ok_and(|real| real.starts_with(&self.project))
            }
            Ok(
                SourceLocation::PackageRegistry | SourceLocation::Download(_) | SourceLocation::RemoteServer,
            ) => false,
            // A path that does not exist is in no project. Any other invalid source is refused when it is fetched.
            Err(_) => entry.source.starts_with('/'),
        };
        let takes_catalogue_name =
            catalogue::Entry::named(name).is_some_and(|known| !known.has_package(&entry.source));
        [
            (is_outside_project, "its source is on this machine, outside the project"),
            (takes_catalogue_name, "it has the name of a catalogue entry, and another source"),
        ]
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, text)| Fact::new(FactKind::Unusual, text))
        .collect()
    }

    /// Returns the variables of this process that `--secrets-from-env` would give to the capsule `name`.
    /// `is_pending` is whether `entry` is to be installed.
    fn list_imported_variables(
        &self,
        name: &CapsuleName,
        entry: &Entry,
        is_pending: bool,
    ) -> Result<Vec<EnvName>> {
        if !self.options.secrets_from_env || self.options.check {
            return Ok(Vec::new());
        }
        let mut variables = match is_pending {
            true => entry.secrets.keys().chain(&entry.local_env).cloned().collect(),
            false => self.host.catalog()?.capsule(name)?.missing_secrets(self.caller)?,
        };
        variables.retain(|key| capsule_os::env::text(key).is_some());
        Ok(variables)
    }

    fn is_served_by(&self, approval: &Approval) -> bool {
        approval.only_in.as_ref().is_none_or(|only| {
            !self.options.everywhere && only.iter().any(|project| self.project.starts_with(project))
        })
    }

    /// The file chose what it asks for, so `--yes` confirms the `reasons` only for a file that is named by its digest.
    fn require_accepted(&self, reasons: &str) -> Result<()> {
        ensure!(
            self.options.accept.is_some(),
            NeedsNaming::of(reasons, [format!("--accept {}", self.digest)].into())
        );
        Ok(())
    }

    async fn install(&self, name: &CapsuleName, entry: &Entry) -> Result<()> {
        let Self { host, caller, options, .. } = *self;
        let (mut verified, mut terms) =
            (entry.fetch(host, caller, name, options.allow_fetch.clone(), options.yes).await?, entry.terms());
        let installed = host.catalog()?.policy().capsules.get(name).cloned();
        terms.grant.everywhere = options.everywhere;
        terms
            .grant
            .only_in
            .extend(installed.as_ref().is_none_or(|old| old.only_in.is_some()).then(|| self.project.clone()));
        let from_env = entry.local_env.iter().filter(|_| options.secrets_from_env);
        terms.grant.env.extend(from_env.filter_map(|key| Some((key.clone(), capsule_os::env::text(key)?))));
        if !options.yes {
            secret::ask_for_variables(
                verified.manifest(),
                |key| {
                    installed
                        .as_ref()
                        .is_some_and(|old| old.env.contains_key(key) || old.reveal.contains(key))
                },
                &mut terms,
            )?;
        }
        let secrets = entry.extract_local_tokens(&mut verified, &mut terms, installed.as_ref())?;
        let mut proposal = host.propose(caller, verified.clone(), &terms).await?;
        if options.yes && !proposal.unconfirmed().is_empty() {
            self.require_accepted(
                &proposal
                    .unconfirmed()
                    .iter()
                    .map(|unconfirmed| format!("\n  - {}", Escaped(unconfirmed)))
                    .collect::<String>(),
            )?;
        }
        // What was shown came from the file, so the bytes must ask for nothing else.
        let differences = |proposal: &Proposal| {
            anyhow::Ok(
                Entry::of(host, proposal.capsule(), &verified)?.normalize_tokens(entry).differences(entry),
            )
        };
        let mut keys = differences(&proposal)?;
        keys.retain(|key| !["descriptors", "tools", "env", "local_env"].contains(&key.as_str()));
        ensure!(keys.is_empty(), "its bytes do not match the file in: {}", keys.join(", "));
        self.confirm_prompt_hook(name, &proposal)?;
        let replacements = secret::store_missing_secrets(host, caller, proposal.capsule(), secrets)?;
        self.complete(proposal.capsule())?;
        let outline = proposal.capsule().clone();
        proposal = match host.admission().discover_with_secrets(caller, proposal, &replacements).await {
            Err(_) if host.logins().is_wanted(caller, &outline) => {
                login::log_in(host, caller, &outline, &login::Options::default()).await?;
                host.admission()
                    .discover_with_secrets(
                        caller,
                        host.propose(caller, verified.clone(), &terms).await?,
                        &replacements,
                    )
                    .await?
            }
            described => described?,
        };
        let has_unlisted_tool = !proposal.capsule().approval().contributes.tools.is_subset(&entry.tools);
        if has_unlisted_tool || differences(&proposal)?.iter().any(|key| key == "descriptors") {
            // The same code may describe its tools by this machine's time zone or folders.
            let why = "its tools are not described as the file pins them";
            ensure!(!options.yes, "{why}; to review them, run this at a terminal without --yes");
            eprintln!("{name}: {why}.");
            crate::consent::Consent::default().approve(
                host,
                caller,
                &proposal,
                &terms,
                &screen::offers(&proposal),
                "Install it even so?",
            )?;
        }
        if !proposal.capsule().prompt_sections().is_empty() {
            eprintln!("{name} adds text to the system prompt. To read it: capsule show {name}");
        }
        host.install(caller, &proposal)?;
        secret::store_secrets(host, caller, proposal.capsule(), &replacements)
    }

    /// Asks about a new prompt hook, which only the fetched manifest declares.
    fn confirm_prompt_hook(&self, name: &CapsuleName, proposal: &Proposal) -> Result<()> {
        let has_hook = |approval: &Approval| approval.contributes.prompt_hook;
        if !has_hook(proposal.capsule().approval()) || proposal.replaces().is_some_and(has_hook) {
            return Ok(());
        }
        let reason = format!("{name} has a prompt hook, which reads the user's messages");
        terminal::show(&format!("! {reason}.\n"));
        if self.options.yes {
            return self.require_accepted(&format!("\n  - {reason}"));
        }
        ensure!(terminal::confirm("Install it even so?")?, "its prompt hook is not approved");
        Ok(())
    }

    /// Gets the values of the secrets that `capsule` lacks.
    fn complete(&self, capsule: &capsule_host::Active) -> Result<()> {
        let Self { host, caller, options, .. } = *self;
        for key in capsule.missing_secrets(caller)?.iter().filter(|_| options.secrets_from_env) {
            capsule_os::env::text(key).iter().try_for_each(|value| {
                host.operator().set_secret(caller, capsule, key, Some(value), SecretScope::Principal)
            })?;
        }
        for key in secret::ask_for_secrets(host, caller, capsule, !options.yes && terminal::is_present())? {
            eprintln!("Before it can be called, run: capsule secret set {} {key}", capsule.manifest().name);
        }
        Ok(())
    }
}
