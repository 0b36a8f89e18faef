//! What only the user can say about a server: its grants, and where its tokens may go.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use capsule_host::Grant;
use capsule_host::policy::{
    Capability, CapsuleName, Endpoint, EnvName, Escaped, Host, InvalidValue, Kind, SecretHost,
};

use super::paths::{NamedPath, PathUsage};
use super::server::Server;
use crate::arguments::Grants;
use crate::catalogue::Entry;
use crate::clients::expand_home;
use crate::commands::wrap::{Flags, Wrapping};
use crate::consent::NeedsNaming;
use crate::terminal;
use crate::tokens::{self, TokenExtractor, format_reference};
use capsule_host::Terms;
use capsule_host::policy::{EnvVar, InstallOptions};

const NOBODY: &str = "answer at a terminal, or pass --yes";
const QUESTIONS: [(Kind, &str); 4] = [
    (Kind::FsRead, "Folders that it may read (. is the workspace):"),
    (Kind::FsWrite, "Folders that it may write:"),
    (Kind::Net, "Hosts that it may send HTTP requests to (* is any):"),
    (Kind::NetConnect, "HOST:PORT that it may connect to:"),
];

// The answers that flags give.
#[derive(clap::Args)]
pub struct Answers {
    /// Hide this variable from the server, and send it only to these hosts, which are granted too
    #[arg(long, value_name = "KEY=HOST[,HOST]", value_parser = crate::arguments::secret)]
    pub secret: Vec<(EnvName, BTreeSet<SecretHost>)>,
    /// Let the package's installation download from this origin, or read this path
    #[arg(long, value_name = "ADDRESS")]
    allow_fetch: Vec<String>,
    /// Let an entry of a project's file read this variable of yours
    #[arg(long, value_name = "NAME")]
    pub pass_env: Vec<String>,
    /// The server does not need this path, though an argument or a setting names it
    #[arg(long, value_name = "PATH")]
    pub ignore_path: Vec<PathBuf>,
    /// Let an entry of a project's file install this program or directory from outside the project
    #[arg(long, value_name = "PATH")]
    pub allow_source: Vec<PathBuf>,
    /// Start the server with no data, where its existing data cannot be carried over
    #[arg(long)]
    pub empty_data: bool,
    /// The server's arguments hold no token, though they seem to
    #[arg(long)]
    plain_args: bool,
    /// The server needs no files and no network
    #[arg(long)]
    no_grants: bool,
    #[command(flatten)]
    grants: Grants,
}

impl Answers {
    pub fn is_empty(&self) -> bool {
        self.secret.is_empty()
            && self.grants.plain_names().is_empty()
            && !self.plain_args
            && !self.no_grants
            && self.grants.grant().is_empty()
    }

    /// Returns whether a flag confirms something about one entry, without changing its capsule's grants.
    pub fn has_confirmations(&self) -> bool {
        !self.pass_env.is_empty()
            || !self.ignore_path.is_empty()
            || !self.allow_source.is_empty()
            || self.empty_data
    }

    /// `None` unless a flag says.
    pub fn is_token(&self, key: &EnvName) -> Option<bool> {
        let hidden =
            self.secret.iter().any(|(named, _)| named == key) || self.grants.grant().reveal.contains(key);
        let is_setting = self.setting(key).is_some_and(|value| !tokens::is_token(key, &value));
        (hidden || self.grants.plain_names().contains(key) || is_setting).then_some(hidden)
    }

    pub fn create_token_extractor(&self, is_interactive: bool) -> TokenExtractor {
        TokenExtractor {
            has_plain_arguments: self.plain_args,
            is_imported: true,
            ..self.grants.create_token_extractor(is_interactive)
        }
    }

    pub fn setting(&self, key: &EnvName) -> Option<String> {
        self.grants.grant().env.remove(key)
    }

    /// Asks for what the flags and the catalogue leave open, if `interactive`.
    pub fn complete(
        &self,
        server: Server,
        name: CapsuleName,
        workspace: &Path,
        interactive: bool,
    ) -> Result<InstallRequest> {
        let (mut grant, is_remote) = (self.grants.grant(), server.is_remote());
        if is_remote {
            self.check_remote_secret_hosts(&server.source)?;
        }
        if let Some(restriction) = &server.restriction {
            ensure!(
                self.no_grants || !grant.capabilities.is_empty() || !self.secret.is_empty(),
                "its entry has {restriction}, which Capsule does not translate, so the capsule could reach more than \
                 the entry can; import it alone with its grants (--fs-read, --fs-write, --net), or with --no-grants"
            );
        }
        self.confirm_empty_data(&server, interactive)?;
        let is_restricted = server.restriction.is_some();
        let Server { source, args, mut install, mounts, known, mut settings, tokens, mut paths, .. } = server;
        // The catalogue's default, in the capsule's data directory, then applies.
        settings.retain(|key, _| !server.unmigrated_storage.contains(key));
        grant.env.retain(|key, _| !server.unmigrated_storage.contains(key));
        for key in self
            .secret
            .iter()
            .map(|(key, _)| key)
            .chain(&grant.reveal)
            .chain(self.grants.plain_names().iter().filter(|_| !is_remote))
        {
            ensure!(
                tokens.contains_key(key) || settings.contains_key(key) || grant.env.contains_key(key),
                "its entry has no variable {key}"
            );
        }
        grant.env.retain(|key, _| !tokens.contains_key(key));
        grant.env.extend(settings);
        let is_known = is_remote || known.as_ref().is_some_and(|entry| entry.needs.is_none());
        if interactive && grant.capabilities.is_empty() && !self.no_grants && !is_known && !is_restricted {
            known
                .iter()
                .flat_map(|entry| &entry.needs)
                .for_each(|needs| eprintln!("It needs what these flags give: {needs}."));
            ask_for_grants(&mut grant)?;
        }
        let mut entry = known.clone().unwrap_or_default();
        let has_only_flagged_grants = self.no_grants || is_restricted;
        if has_only_flagged_grants {
            entry.env.retain(|_, variable| matches!(variable, EnvVar::String { .. }));
            entry = Entry { env: entry.env, with: entry.with, ..Entry::default() };
        }
        // The flags replace the restriction, so they may grant less than the server's roots.
        paths.retain(|path| !is_restricted || path.usage != PathUsage::Root);
        // The entry worked without the secrets that it does not have.
        entry.env.retain(|key, variable| {
            tokens.contains_key(key) || matches!(variable, EnvVar::String { default: Some(_) })
        });
        entry.args.clear();
        let path_options =
            PathOptions { workspace, has_only_flagged_grants, is_interactive: interactive && !is_restricted };
        request_paths(&paths, known.as_ref(), &mut entry, &mut grant, path_options)?;
        mounts.iter().try_for_each(|mount| mount.add_to(&mut entry.capabilities, &mut install))?;
        let InstallOptions { with, python, node, .. } = install.clone();
        let flags = Flags { name: Some(name), with, python, node, args, ..Flags::default() };
        let mut request = InstallRequest {
            wrapping: Wrapping {
                source,
                flags,
                entry,
                install,
                allow_fetch: self.allow_fetch.clone(),
                ..Wrapping::default()
            },
            terms: Terms { grant, ..Terms::default() },
            secrets: BTreeMap::new(),
        };
        let mut extractor = self.create_token_extractor(interactive);
        for (key, hosts) in self.secret.iter().filter(|_| !is_remote) {
            request.terms.secret_hosts.entry(key.clone()).or_default().extend(hosts.clone());
        }
        let declared: Vec<_> = request.wrapping.entry.secrets().map(|(key, _)| key.clone()).collect();
        for (key, value) in tokens {
            let value = match value {
                Some(value) => value,
                None if interactive => {
                    rpassword::prompt_password(format!("Value of {key} (empty to leave it out): "))?
                }
                None => {
                    bail!("the value of {key} is not in its entry; set {key} in this command's environment")
                }
            };
            if value.is_empty() && !is_remote {
                request.terms.secret_hosts.remove(&key);
            } else if is_remote
                || extractor.choose_destination(&key, &mut request.terms, declared.contains(&key))?
            {
                request.secrets.insert(key, value);
            } else {
                for argument in &mut request.wrapping.flags.args {
                    *argument = argument.replace(&format_reference(&key), &value);
                }
                request.terms.grant.env.insert(key, value);
            }
        }
        // `--env` may add a variable that the entry does not have.
        extractor.extract_from_variables(&mut request.terms, |key| declared.contains(key))?;
        request.secrets.append(&mut extractor.secrets);
        if !interactive && !self.no_grants && !is_remote && mounts.is_empty() {
            if let Some(needs) = request.wrapping.still_needs(&request.terms) {
                bail!("it cannot work without these flags: {needs}");
            }
            ensure!(
                known.is_some()
                    || !request.terms.grant.capabilities.is_empty()
                    || !request.terms.secret_hosts.is_empty(),
                "it is not in the catalogue, and with no grants it could reach no files and no network; \
                 import it alone with the grants that it needs, or with --no-grants if it needs none"
            );
        }
        Ok(request)
    }
}

struct PathOptions<'a> {
    workspace: &'a Path,
    /// Whether a path must not become a request of the capsule's own.
    has_only_flagged_grants: bool,
    is_interactive: bool,
}

/// Requests each of `paths`. Fails if the flags would leave the server without one.
fn request_paths(
    paths: &[NamedPath],
    known: Option<&Entry>,
    entry: &mut Entry,
    grant: &mut Grant,
    PathOptions { workspace, has_only_flagged_grants, is_interactive }: PathOptions,
) -> Result<()> {
    let catalogue_requests = known.map(|known| known.capabilities.clone()).unwrap_or_default();
    if paths.iter().any(|path| path.usage == PathUsage::Root) {
        entry.capabilities = entry.capabilities.iter().filter(|it| it.scope().is_none()).cloned().collect();
    }
    let (mut reasons, mut flags) = (String::new(), BTreeSet::new());
    for path in paths {
        let mut requests = path.list_requests(&catalogue_requests)?;
        requests.retain(|request| !path.is_answered_by(request, &grant.capabilities, workspace));
        if path.usage == PathUsage::Unknown && !requests.is_empty() {
            eprintln!(
                "Its {} names {}. Without --fs-write, it can only read that.",
                path.origin,
                Escaped(&path.scope)
            );
        }
        if path.usage == PathUsage::StorageFile && !requests.is_empty() {
            eprintln!(
                "Its {} names a file in {}. The server saves through a temporary file or a journal, so it needs \
                     that whole directory. To grant less, first move the file to a directory of its own.",
                path.origin,
                Escaped(&path.scope)
            );
        }
        for request in requests {
            // A flag limits its kind to the values given, so the request would be dropped.
            if !has_only_flagged_grants && !grant.capabilities.has(request.kind()) {
                entry.capabilities.extend([request]);
            } else if is_interactive {
                grant.capabilities.extend([request]);
            } else {
                reasons += &format!("\n  - {}, for its {}", Escaped(&request), path.origin);
                flags.insert(request.as_flag());
            }
        }
    }
    let message = format!(
        "the flags do not grant a path that the entry names:{reasons}\n\
             Pass --ignore-path PATH if the server does not need it, or grant it:"
    );
    ensure!(flags.is_empty(), NeedsNaming { message, flags });
    Ok(())
}

/// A server of some client's, with the values of its secrets.
pub struct InstallRequest {
    pub wrapping: Wrapping,
    pub terms: Terms,
    pub secrets: BTreeMap<EnvName, String>,
}

/// Unlike a no, the lack of a terminal is an error.
pub fn agrees(question: &str) -> Result<bool> {
    ask(&format!("{question} [y/N]"), |answer| Ok(["y", "yes"].contains(&answer.to_lowercase().as_str())))
}

fn ask_for_grants(grant: &mut Grant) -> Result<()> {
    eprintln!("Separate answers with commas. An empty answer grants nothing.");
    for (kind, question) in QUESTIONS {
        let read = |answer: &str| {
            Ok(items(answer).map(|item| capability(kind, item)).collect::<Result<Vec<_>, _>>()?)
        };
        let capabilities = ask(question, read)?;
        // Naming a port of this machine can only mean that the server may reach it.
        let targets = capabilities.iter().filter(|_| kind == Kind::NetConnect).filter_map(|it| it.parts().1);
        let endpoints = targets.filter_map(|target| target.to_string().parse::<Endpoint>().ok());
        grant.allow_private.extend(endpoints.filter(|endpoint| match &endpoint.host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => address.is_loopback(),
        }));
        grant.capabilities.extend(capabilities);
    }
    Ok(())
}

/// Folders may be typed as in a shell.
fn capability(kind: Kind, item: &str) -> Result<Capability, InvalidValue> {
    match kind {
        Kind::FsRead | Kind::FsWrite if item == "." || item.starts_with("./") => {
            kind.parse(&format!("cwd://{item}"))
        }
        Kind::FsRead | Kind::FsWrite => kind.parse(&expand_home(item.as_ref()).to_string_lossy()),
        _ => kind.parse(item),
    }
}

/// Asks until `read` accepts the answer, or a few times at most, since the input may have ended.
fn ask<T>(question: &str, read: impl Fn(&str) -> Result<T>) -> Result<T> {
    for _ in 0..5 {
        match read(&terminal::ask(question)?.context(NOBODY)?) {
            Ok(answer) => return Ok(answer),
            Err(why) => eprintln!("{}", Escaped(why)),
        }
    }
    bail!("no usable answer was given")
}

fn items(answer: &str) -> impl Iterator<Item = &str> {
    answer.split(',').map(str::trim).filter(|item| !item.is_empty())
}
