//! Capsules for code that has no manifest: MCP servers and plain components. The operator's own
//! choices are written down as an ordinary one, so from there on nothing is special about them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use capsule_broker::CapsuleConfig;
use capsule_cell::{Artifact, Launch, Remote};
use capsule_policy::{
    Capabilities, CapsuleName, Contributions, EnvName, EnvVar, Format, InstallOptions, Kind, Lifetime,
    Manifest, Runtime, ToolName,
};
use capsule_source::{
    Downloader, InstallCells, InstallRequest, PackageNotes, Pulled, ServerSource, Source, capsule_name,
    package_changes,
};

use crate::admission::Admission;
use crate::admission::proposal::Proposal;
use crate::admission::source_guard::SourceGuard;
use crate::admission::verified::{Verified, max_pack_bytes, read_alone};
use crate::caller::Caller;
use crate::catalog::version::limits_for;
use crate::engines::{Guest, PerCall};
use crate::error::{ActivationError, Error, cannot};

/// The name, grants and arguments that the operator gives to code that has no manifest.
#[derive(Debug, Clone, Default)]
pub struct WrapOptions {
    /// The capsule's name, if not that of its package or file.
    pub name: Option<CapsuleName>,
    /// A server's arguments.
    pub args: Vec<String>,
    /// A server's lifetime, if not a connection's.
    pub lifetime: Option<Lifetime>,
    /// What it is to be allowed.
    pub requests: Capabilities,
    /// Its environment.
    pub env: BTreeMap<EnvName, EnvVar>,
    /// A component's tools, if not all its functions.
    pub tools: BTreeSet<ToolName>,
    /// The origins and local paths, beyond the user's registry, from which its dependencies may come.
    pub allow_fetch: Vec<String>,
    /// How a server's package is installed.
    pub install: InstallOptions,
    /// Whether a server's package is fetched ahead, for the next `wrap` of the same source to take.
    pub is_ahead: bool,
    /// The only packages that a server may have, if the operator has pinned them.
    pub locked: Option<capsule_source::Digests>,
    /// Whether the caller checks its digests, so that a packed capsule's address need not have one.
    pub is_pinned: bool,
    /// Whether a third party, such as a registry entry, chose the source. It is then downloaded from a private address only if
    /// `allow_fetch` names that address.
    pub is_third_party_source: bool,
}

impl Admission {
    /// As [`Self::verify`], for code with no manifest and for capsules from elsewhere: anything that [`Source::parse`] takes. Only its
    /// install scripts run, in cells that have nothing of the user's.
    pub async fn wrap(
        &self,
        caller: &Caller,
        source: &str,
        wrapping: WrapOptions,
    ) -> Result<Verified, Error> {
        self.state.distrust_workspace(caller);
        let guard = SourceGuard::new(source, &wrapping);
        let cells = guard.iter().fold(self.install_cells(caller), |cells, guard| guard.restrict_cells(cells));
        let verified = match Source::parse(source).map_err(cannot("install", source.as_ref())) {
            Ok(Source::Component(path)) => match read_alone(&path, self.max_component_bytes()?) {
                Ok((identity, artifact)) => self.wrap_component(identity, artifact, wrapping).await,
                Err(error) => Err(error),
            },
            Ok(Source::Packed(packed)) => self.fetch_packed(&cells, packed, wrapping.is_pinned).await,
            Ok(Source::Remote(url)) => wrap_remote(url, wrapping),
            Ok(Source::Server(server)) => self.wrap_server(&cells, source, server, wrapping).await,
            Err(error) => Err(error),
        };
        let verified = match (verified, guard) {
            (Err(error), Some(guard)) => {
                let catalog = self.cells.catalogs.current()?;
                Err(guard.explain_failure(&cells, &catalog.policy().settings, error).await)
            }
            (verified, _) => verified,
        };
        self.admitting(caller, "verify", source, verified)
    }

    /// What the operator should know of a server's packages: those that change, folders that
    /// are copied in, and what its installation went without.
    pub fn package_notes(&self, proposal: &Proposal) -> Vec<String> {
        let Verified { manifest, artifact, package, .. } = &proposal.verified;
        let old = proposal
            .replaces
            .as_ref()
            .and_then(|old| self.state.store.get(&manifest.name, old.pins.artifact).ok());
        let changes =
            old.iter().flat_map(|old| package_changes(old, artifact)).map(|change| change.to_string());
        let mut notes: Vec<_> = changes.collect();
        let Some(PackageNotes { skipped_scripts, refused, copied, left_out }) =
            package.as_ref().map(|package| &package.notes)
        else {
            return notes;
        };
        notes.extend(copied.iter().map(|(folder, files)| {
            format!(
                "It gets a copy of {} ({files} files), which it can read without a grant.",
                folder.display()
            )
        }));
        if !left_out.is_empty() {
            let (named, rest) = left_out.split_at(left_out.len().min(8));
            let named: Vec<_> = named.iter().map(|path| path.to_string_lossy()).collect();
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            notes.push(format!("The copy leaves out these protected paths: {}{more}.", named.join(", ")));
        }
        notes.extend(
            skipped_scripts
                .iter()
                .map(|name| format!("It was installed without the install script of {name}.")),
        );
        notes.extend(refused.iter().map(|origin| {
            format!("Its installation was refused {origin}, and finished without. To allow that: --allow-fetch {origin}")
        }));
        notes
    }

    /// For the operator's own downloads, such as those from the registry at the address `named`.
    pub fn downloader(&self, caller: &Caller, named: &str) -> Result<Downloader, Error> {
        let catalog = self.cells.catalogs.current()?;
        Downloader::new(&self.install_cells(caller), &catalog.policy().settings, named)
            .map_err(cannot("download from", named.as_ref()))
    }

    pub(super) fn install_cells(&self, caller: &Caller) -> InstallCells {
        let (cells, caller) = (self.cells.clone(), caller.clone());
        InstallCells {
            linux: cells.catalogs.engines.linux.clone(),
            new_broker: Arc::new(move |config, secrets| {
                cells.unrecorded_broker(&caller, &config.into(), None, secrets)
            }),
        }
    }

    fn max_component_bytes(&self) -> Result<u64, Error> {
        Ok(limits_for(self.cells.catalogs.current()?.policy(), Runtime::Wasm, None).max_artifact_bytes)
    }

    async fn wrap_server(
        &self,
        install_cells: &InstallCells,
        source: &str,
        server: ServerSource,
        mut wrapping: WrapOptions,
    ) -> Result<Verified, Error> {
        // What the flags alone get wrong is better found before the download.
        if !server.may_be_capsule() {
            written(&wrapping.manifest(
                Runtime::Mcp,
                "server",
                Launch::ENTRY,
                &Artifact::new(Vec::new()),
            )?)?;
        }
        let catalog = self.cells.catalogs.current()?;
        let (installer, settings) = (self.state.installer.clone(), catalog.policy().settings.clone());
        let (own, cells, limit) =
            ((installer.clone(), settings.clone()), install_cells.clone(), max_pack_bytes(catalog.policy()));
        let component = tokio::task::spawn_blocking(move || {
            own.0.pull(&server, &own.1, &cells, limit).map(|found| (server, found))
        });
        let (server, component) =
            component.await.map_err(io::Error::from).flatten().map_err(cannot("install", source.as_ref()))?;
        if let Some(Pulled { identity, digest, is_packed, bytes }) = component {
            return match is_packed {
                true => {
                    Ok(Verified { version: digest, ..Verified::unpack(identity, &bytes, catalog.policy())? })
                }
                false => self.wrap_component(identity, Artifact::new(bytes), wrapping).await,
            };
        }
        let WrapOptions { args, allow_fetch, install: options, is_ahead, locked, .. } = wrapping.clone();
        let request = InstallRequest { source: server, args, options, allow_fetch, is_ahead, locked };
        let cells = install_cells.clone();
        let installed = tokio::task::spawn_blocking(move || installer.install(request, settings, cells));
        let package =
            installed.await.map_err(io::Error::from).flatten().map_err(|error| match error.downcast() {
                Ok(dependency) => Error::Foreign { package: source.into(), dependency },
                Err(error) => cannot("install", source.as_ref())(error),
            })?;
        if let Some(manifest) = self.state.installer.manifest_in(&package) {
            let version = self.lock_of(&package.artifact, false)?.version.unwrap_or(package.version);
            return Ok(Verified {
                source: package.identity,
                version,
                ..Verified::read(&manifest, catalog.policy())?
            });
        }
        let mut interpreter = std::mem::replace(&mut wrapping.args, package.args.clone());
        interpreter.truncate(interpreter.len() - package.args.len());
        if interpreter.pop().is_some() {
            let program = std::path::absolute(source).ok().filter(|_| source.contains('/'));
            interpreter.insert(0, program.map_or(source.into(), |path| path.to_string_lossy().into()));
        }
        let mut manifest =
            wrapping.manifest(Runtime::Mcp, &package.name, Launch::ENTRY, &package.artifact)?;
        (manifest.version, manifest.description) = (package.version.clone(), package.description.clone());
        let verified = Verified::generated(package.identity.clone(), &manifest, package.artifact.clone())?;
        Ok(Verified { interpreter, install: wrapping.install, package: Some(package), ..verified })
    }

    async fn wrap_component(
        &self,
        source: String,
        artifact: Artifact,
        wrapping: WrapOptions,
    ) -> Result<Verified, Error> {
        let catalog = self.cells.catalogs.current()?;
        let limits = limits_for(catalog.policy(), Runtime::Wasm, None);
        let name = capsule_name(&Path::new(&source).file_stem().unwrap_or_default().to_string_lossy());
        let mut manifest = wrapping.manifest(Runtime::Wasm, &name, "guest.wasm", &artifact)?;
        let refuse = |why: ActivationError| why.of(&manifest.name);
        if !manifest.args.is_empty() || wrapping.lifetime == Some(Lifetime::Connection) {
            return Err(refuse(ActivationError::Unsupported(
                "only an MCP server takes arguments or lasts for a connection",
            )));
        }
        let config = Arc::new(CapsuleConfig::without_grants(
            manifest.name.clone(),
            limits,
            catalog.policy().settings.clone(),
        ));
        let guest = self
            .cells
            .catalogs
            .engines
            .load(&manifest, artifact.clone(), &config)
            .await
            .map_err(|why| refuse(why.into()))?;
        let functions =
            if let Guest::PerCall(PerCall::Wasm(guest)) = guest { guest.functions() } else { None };
        let functions = functions.ok_or_else(|| {
            refuse(ActivationError::Unsupported(
                "it was built with Capsule's SDK, so give the folder that holds its manifest",
            ))
        })?;
        manifest.contributes.tools =
            if wrapping.tools.is_empty() { functions.into_iter().collect() } else { wrapping.tools };
        Verified::generated(source, &manifest, artifact)
    }
}

fn wrap_remote(url: String, wrapping: WrapOptions) -> Result<Verified, Error> {
    let parsed = url::Url::parse(&url)
        .map_err(|error| cannot("read the address", url.as_ref())(io::Error::other(error)))?;
    // `mcp.linear.app` is Linear's.
    let mut labels = parsed.domain().unwrap_or_default().rsplit('.');
    let name = capsule_name(labels.clone().nth(1).or(labels.next()).unwrap_or_default());
    let artifact = Remote::new(url.clone(), wrapping.install.headers.clone()).to_artifact();
    let manifest = Manifest {
        version: String::new(),
        ..wrapping.manifest(Runtime::Mcp, &name, Remote::ENTRY, &artifact)?
    };
    if !manifest.args.is_empty() || manifest.requests.iter().any(|request| request.kind() != Kind::Net) {
        return Err(ActivationError::Unsupported(
            "a remote server takes no arguments, and no grants but its hosts",
        )
        .of(&manifest.name));
    }
    Ok(Verified { install: wrapping.install, ..Verified::generated(url, &manifest, artifact)? })
}

impl WrapOptions {
    fn manifest(
        &self,
        runtime: Runtime,
        name: &str,
        entry: &str,
        artifact: &Artifact,
    ) -> Result<Manifest, Error> {
        let name = self.name.clone().map_or_else(|| name.parse(), Ok)?;
        if [Kind::Publish, Kind::Subscribe].into_iter().any(|kind| self.requests.has(kind)) {
            return Err(ActivationError::Unsupported(
                "only a guest that is built with Capsule's SDK can use the bus",
            )
            .of(&name));
        }
        Ok(Manifest {
            format: Format::Toml,
            name,
            version: "0".into(),
            description: String::new(),
            runtime,
            source: None,
            entry: entry.into(),
            sha256: Some(artifact.digest()),
            args: self.args.clone(),
            lifetime: self.lifetime.unwrap_or(Lifetime::Connection),
            contributes: Contributions::default(),
            requests: self.requests.clone(),
            env: self.env.clone(),
            handlers: BTreeMap::new(),
        })
    }
}

/// The manifest's bytes, and what those say when they are read as any other's are.
pub(crate) fn written(manifest: &Manifest) -> Result<(Manifest, Vec<u8>), Error> {
    let bytes = manifest.to_toml().into_bytes();
    Ok((Manifest::parse("the manifest that these flags make", &bytes)?, bytes))
}
