//! What `add` and `run` are given: a capsule, or else code for which the flags and the catalogue write a manifest.

mod bundle;
mod inputs;
pub mod registry;
mod typed_tokens;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use capsule_host::policy::{
    self, Capabilities, Capability, CapsuleName, EnvName, EnvVar, Format, HostPattern, InstallOptions, Kind,
    Lifetime,
};
use capsule_host::{Caller, Grant, Host, SourceLocation, Terms, Verified, WrapOptions};

use super::audit;
use crate::catalogue::Entry;
use crate::consent;
use crate::tokens::format_reference;

pub type Hosts = BTreeSet<policy::SecretHost>;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "For an MCP server or a plain component")]
pub struct Flags {
    /// The capsule's name [default: that of its package or file]
    #[arg(long)]
    pub name: Option<CapsuleName>,

    /// How long a server's sandbox lasts: connection or call [default: connection]
    #[arg(long, value_parser = audit::named::<Lifetime>)]
    pub lifetime: Option<Lifetime>,
    /// Install this too, as `uvx --with` does, such as 'mcp<2'
    #[arg(long, value_name = "REQUIREMENT")]
    pub with: Vec<String>,
    /// Run it on this Python: a version, a command or a path [default: the nearest that fits]
    #[arg(long)]
    pub python: Option<String>,
    /// Run it on this Node, likewise
    #[arg(long)]
    pub node: Option<String>,
    /// Send this header to a remote server. ${KEY} stands for the secret KEY
    #[arg(long, value_name = "'NAME: VALUE'", value_parser = header)]
    pub header: Vec<(String, String)>,
    /// Grant this folder, and show it to an image at this path
    #[arg(long, value_name = "FOLDER:PATH[:ro]", value_parser = |text: &str| Mount::parse(text, ".".as_ref()))]
    pub mount: Vec<Mount>,
    /// Answer a question of a bundle, or of an entry of the registry
    #[arg(long, value_name = "KEY=VALUE", value_parser = crate::arguments::pair::<String>)]
    pub config: Vec<(String, String)>,
    /// Give a server no private folder for its home
    #[arg(long)]
    pub no_home: bool,
    /// The server's arguments, in which ${KEY} stands for the secret KEY
    #[arg(last = true, value_name = "SERVER_ARGS")]
    pub args: Vec<String>,
}

fn header(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once(':').context("write it as 'NAME: VALUE'")?;
    ensure!(
        !crate::tokens::is_token(name, value.trim()),
        "it seems to hold a token, which would be stored and shown; write ${{KEY}} for that, and give the value when asked"
    );
    Ok((name.trim().into(), value.trim().into()))
}

/// A folder of the host, and where an image has it.
#[derive(Debug, Clone, PartialEq)]
pub struct Mount {
    folder: PathBuf,
    at: PathBuf,
    is_writable: bool,
}

impl Mount {
    pub fn new(folder: &Path, at: PathBuf, is_writable: bool) -> Result<Self> {
        ensure!(
            at.is_absolute() && at.file_name().is_some(),
            "an image's path for a folder must be absolute, and not the root"
        );
        Ok(Self {
            folder: folder.canonicalize().with_context(|| format!("cannot find {folder:?}"))?,
            at,
            is_writable,
        })
    }

    /// As `docker run -v` takes it. A relative folder is taken from `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self> {
        let mut parts = text.split(':');
        let (folder, at) = parts.next().zip(parts.next()).context("write it as FOLDER:PATH")?;
        ensure!(
            folder.starts_with(['/', '.']),
            "`{folder}` is a volume of Docker's, and not the path of a folder"
        );
        Self::new(
            &base.join(folder),
            at.into(),
            !parts.flat_map(|options| options.split(',')).any(|option| option == "ro"),
        )
    }

    /// Adds its grants to `grants`, and its path to `install`.
    pub fn add_to(&self, grants: &mut Capabilities, install: &mut InstallOptions) -> Result<()> {
        for kind in [Kind::FsRead].into_iter().chain(self.is_writable.then_some(Kind::FsWrite)) {
            grants.extend([kind.parse(&crate::clients::text_of(&self.folder)?)?]);
        }
        install.mounts.extend((self.at != self.folder).then(|| (self.at.clone(), self.folder.clone())));
        Ok(())
    }
}

/// Code to be wrapped.
#[derive(Default)]
pub struct Wrapping {
    pub source: String,
    pub flags: Flags,
    /// What the catalogue requests for it.
    pub entry: Entry,
    /// How it is installed, where the flags do not say.
    pub install: InstallOptions,
    pub allow_fetch: Vec<String>,
    /// Whether it is only fetched, for a later `add`.
    pub is_ahead: bool,
    /// Whether a third party chose `source`, which may then be at a private address only if `allow_fetch` names it.
    pub is_third_party_source: bool,
}

impl Wrapping {
    /// For what the operator typed. A name of the catalogue stands for its entry. So does a package that has one,
    /// but for its version, unless the operator chooses the grants.
    pub fn of(source: &Path, mut flags: Flags, terms: &Terms) -> Result<Self> {
        let mut source = source.to_str().context("the source's name is not valid Unicode")?.to_owned();
        // A rule narrows what the entry requests.
        let has_grants = terms.grant.capabilities.iter().any(|grant| grant.kind() != Kind::Http)
            || !terms.secret_hosts.is_empty();
        let entry = match (Entry::named(&source), Entry::for_source(&source)) {
            (Some(entry), _) => {
                if Path::new(&source).exists() {
                    eprintln!(
                        "`{source}` is the catalogue's entry. For the path of that name, write ./{source}"
                    );
                }
                source.clone_from(&entry.source);
                flags.name = flags.name.or(entry.name.parse().ok());
                entry
            }
            (None, Some(entry)) if !has_grants => {
                eprintln!("The catalogue knows this package as `{}`, and its requests are used.", entry.name);
                entry
            }
            (None, entry) => Entry { with: entry.unwrap_or_default().with, ..Entry::default() },
        };
        // A directory with a manifest is read without `Source::parse`, which refuses an ambiguous bare name.
        if !source.contains('/') && Path::new(&source).is_dir() && !capsule_host::has_source_scheme(&source) {
            SourceLocation::parse(&source).with_context(|| format!("cannot install {source:?}"))?;
        }
        Ok(Self { source, flags, entry, ..Self::default() })
    }

    /// What the catalogue says that it still needs, unless `terms` give it some host or setting.
    pub fn still_needs(&self, terms: &Terms) -> Option<String> {
        let has_host = [Kind::Net, Kind::Http, Kind::NetConnect]
            .into_iter()
            .any(|kind| terms.grant.capabilities.has(kind));
        self.entry.needs.clone().filter(|_| !has_host && terms.secret_hosts.is_empty())
    }

    /// Reads or fetches it. What it requests beyond the operator's own flags is added to `terms` where those would leave it out.
    pub async fn verify(
        self,
        host: &Host,
        caller: &Caller,
        terms: &mut Terms,
        yes: bool,
    ) -> Result<Verified> {
        let (typed, has_flags) = (terms.clone(), self.flags != Flags::default());
        let verified = if is_capsule(self.source.as_ref()) {
            super::build::verify(host, caller, self.source.as_ref())?
        } else if capsule_host::PackSource::parse(&self.source).is_some() {
            let options =
                WrapOptions { is_third_party_source: self.is_third_party_source, ..WrapOptions::default() };
            let fetch = async |allow_fetch| {
                host.admission()
                    .wrap(caller, &self.source, WrapOptions { allow_fetch, ..options.clone() })
                    .await
            };
            consent::fetching(self.allow_fetch.clone(), yes, fetch).await?
        } else {
            self.fetch(host, caller, terms, yes).await?
        };
        if !verified.is_generated() {
            ensure!(
                !has_flags,
                "--name, --lifetime, --with and arguments are for code that has no manifest, and this has one"
            );
            *terms = typed;
            check_secrets(&verified, terms)?;
        }
        Ok(verified)
    }

    async fn fetch(mut self, host: &Host, caller: &Caller, terms: &mut Terms, yes: bool) -> Result<Verified> {
        self.is_third_party_source |= self.source.starts_with("registry:");
        // The operator's arguments replace the entry's, and the secrets that only those refer to.
        let refers_to =
            |args: &[String], key: &EnvName| args.iter().any(|word| word.contains(&format_reference(key)));
        self.entry.env.retain(|key, _| {
            self.flags.args.is_empty()
                || !refers_to(&self.entry.args, key)
                || refers_to(&self.flags.args, key)
        });
        if let Some(named) = self.source.clone().strip_prefix("registry:") {
            self.read_registry(host, caller, named, terms, yes).await?;
        }
        if !self.is_remote() && capsule_host::is_bundle(self.source.as_ref()) {
            self.read_bundle(terms, yes)?;
        }
        ensure!(self.flags.config.is_empty(), "it asks for nothing called `{}`", self.flags.config[0].0);
        ensure!(self.flags.header.is_empty() || self.is_remote(), "--header is for a remote server");
        ensure!(self.flags.mount.is_empty() || self.source.starts_with("oci:"), "--mount is for an image");
        self.install.headers.extend(self.flags.header.clone());
        self.flags
            .mount
            .iter()
            .try_for_each(|mount| mount.add_to(&mut terms.grant.capabilities, &mut self.install))?;
        if self.is_remote() {
            self.request_remote(terms, yes)?;
        }
        let (env, requests) = (self.variables(terms), self.requests(terms)?);
        let Self {
            source,
            flags: Flags { name, lifetime, with, python, node, args, .. },
            entry,
            install,
            allow_fetch,
            is_ahead,
            is_third_party_source,
        } = self;
        let wrapping = WrapOptions {
            name,
            args: if args.is_empty() { entry.args } else { args },
            lifetime,
            requests,
            env,
            tools: terms.grant.tools.clone(),
            allow_fetch: Vec::new(),
            install: InstallOptions {
                with: if with.is_empty() { entry.with } else { with },
                python,
                node,
                ..install
            },
            is_ahead,
            locked: None,
            is_pinned: false,
            is_third_party_source,
        };
        let fetch = async |allow_fetch| {
            host.admission().wrap(caller, &source, WrapOptions { allow_fetch, ..wrapping.clone() }).await
        };
        consent::fetching(allow_fetch, yes, fetch).await
    }

    fn is_remote(&self) -> bool {
        self.source.starts_with("https://") || self.source.starts_with("http://")
    }

    /// A remote server's host, and each secret that its address or its headers stand for.
    fn request_remote(&mut self, terms: &mut Terms, yes: bool) -> Result<()> {
        let url = url::Url::parse(&self.source).context("its address is not valid")?;
        ensure!(
            url.password().is_none() && url.username().is_empty(),
            "its address holds a login; give that with --header"
        );
        let endpoint = policy::Endpoint {
            host: policy::Host::of(&url)?,
            port: url.port_or_known_default().unwrap_or_default(),
        };
        let is_local = endpoint.host.to_string() == "localhost"
            || matches!(endpoint.host, policy::Host::Address(address) if address.is_loopback());
        if is_local && !terms.grant.allow_private.contains(&endpoint) {
            consent::allow_private(&endpoint, yes)?;
            terms.grant.allow_private.insert(endpoint.clone());
        }
        terms.grant.capabilities.extend([Capability::Net(HostPattern::Exact(endpoint.host.clone()))]);
        let hosts = Hosts::from([policy::SecretHost { host: endpoint.host, port: url.port() }]);
        for text in self.install.headers.values().chain([&self.source]) {
            for (start, _) in text.match_indices("${") {
                let name: EnvName = text[start + 2..].split('}').next().unwrap_or_default().parse()?;
                terms.secret_hosts.insert(name.clone(), hosts.clone());
                if *text == self.source {
                    let before = &text[..start];
                    let place = match before.rsplit_once(['?', '&']) {
                        Some((_, parameter)) => {
                            let (parameter_name, _) = parameter.split_once('=').with_context(|| {
                                format!(
                                    "the query of its URL has the token {name} without a parameter name, where a secret \
                                     cannot be injected; to keep the token in the URL, which is stored in the policy and \
                                     serves every principal, pass --plain {name}"
                                )
                            })?;
                            policy::SecretPlace::Query(parameter_name.into())
                        }
                        None => {
                            let literal = before.split("${").next().unwrap_or(before);
                            policy::SecretPlace::Path(url::Url::parse(literal)?.path().into())
                        }
                    };
                    terms.grant.secret_in.insert(policy::SecretIn { name, place });
                }
            }
        }
        Ok(())
    }

    /// The entry's variables, except where a flag names one. The entry's choices for its own secrets go into `terms`.
    fn variables(&self, terms: &mut Terms) -> BTreeMap<EnvName, EnvVar> {
        let Grant { env, reveal, secret_in, .. } = &mut terms.grant;
        let mut all = self.entry.env.clone();
        all.extend(env.keys().map(|key| (key.clone(), EnvVar::String { default: None })));
        for key in reveal.iter().filter(|key| self.entry.secrets().all(|(own, _)| own != *key)) {
            all.insert(key.clone(), EnvVar::Secret { hosts: Hosts::new() });
        }
        all.extend(
            terms
                .secret_hosts
                .iter()
                .map(|(key, hosts)| (key.clone(), EnvVar::Secret { hosts: hosts.clone() })),
        );
        let is_secret = |key: &EnvName| matches!(all.get(key), Some(EnvVar::Secret { .. }));
        reveal.extend(
            self.entry
                .reveal
                .iter()
                .filter(|key| is_secret(key) && !terms.secret_hosts.contains_key(*key))
                .cloned(),
        );
        secret_in.extend(self.entry.secret_in.iter().filter(|place| is_secret(&place.name)).cloned());
        all
    }

    /// The operator's flags, the entry's requests of the other kinds, and what either implies: a secret's hosts,
    /// a server's home, its listener and its Java.
    fn requests(&self, terms: &mut Terms) -> Result<Capabilities> {
        let typed = &mut terms.grant.capabilities;
        let from_entry: Capabilities =
            self.entry.capabilities.iter().filter(|request| !typed.has(request.kind())).cloned().collect();
        let entrys_secrets = self
            .entry
            .secrets()
            .filter(|(key, _)| !terms.secret_hosts.contains_key(*key) && !terms.grant.env.contains_key(*key));
        let hosts = entrys_secrets.chain(&terms.secret_hosts).flat_map(|(_, hosts)| hosts);
        let mut implied: Vec<_> =
            hosts.map(|named| Capability::Net(HostPattern::Exact(named.host.clone()))).collect();
        if !self.source.ends_with(".wasm") && !self.is_remote() {
            let home = [Kind::FsRead.parse("data://")?, Kind::FsWrite.parse("data://")?];
            implied.extend(home.into_iter().filter(|_| !self.flags.no_home));
            implied.extend(terms.grant.listen_port.map(|_| Capability::NetBind));
            implied.extend(self.source.ends_with(".jar").then_some(Kind::HostProcess.parse("java")?));
        }
        let mut requests: Capabilities = typed.iter().chain(from_entry.iter()).cloned().collect();
        for request in implied {
            if !requests.covers(&request) {
                // A flag limits its kind to what is typed, so this counts as typed unless the entry has that kind.
                typed.extend((!from_entry.has(request.kind())).then(|| request.clone()));
                requests.extend([request]);
            }
        }
        Ok(requests)
    }
}

/// A manifest chooses its secrets' hosts, so there `--secret` only confirms them.
pub fn check_secrets(verified: &Verified, terms: &Terms) -> Result<()> {
    let declared = verified.manifest().secret_hosts();
    for (key, hosts) in &terms.secret_hosts {
        ensure!(
            declared.get(key) == Some(hosts),
            "its manifest does not send a secret {key} to just those hosts, and --secret can only confirm a manifest's"
        );
    }
    Ok(())
}

fn is_capsule(source: &Path) -> bool {
    // A directory can be named `npm:PACKAGE`, which is what a catalogue name resolves to.
    if source.to_str().is_some_and(capsule_host::has_source_scheme) {
        return false;
    }
    let is_manifest = source.is_file()
        && source.extension().is_some_and(|extension| extension == "toml" || extension == "json");
    is_manifest
        || [Format::Toml, Format::Json]
            .iter()
            .any(|format| source.join(format.file()).symlink_metadata().is_ok())
}
