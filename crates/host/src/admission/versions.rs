//! The versions of an installed capsule: its own, the one before it, and the newest.

use std::io;

use capsule_cell::Launch;
use capsule_policy::{Approval, CapsuleName, Manifest};
use capsule_source::{InstallRequest, Lock, Source, at_version};

use crate::admission::Admission;
use crate::admission::verified::Verified;
use crate::admission::wrap::WrapOptions;
use crate::caller::Caller;
use crate::capsule::Active;
use crate::error::{ActivationError, Error, cannot};

impl Admission {
    /// The source of an installed capsule as it is now, or at `version` if it is a package.
    pub async fn fetch_again(
        &self,
        caller: &Caller,
        name: &CapsuleName,
        version: Option<&str>,
        allow_fetch: Vec<String>,
    ) -> Result<Verified, Error> {
        let catalog = self.cells.catalogs.current()?;
        let approval = catalog.approval(name)?;
        let unversioned = || {
            ActivationError::Unsupported("only a package from a registry has versions to choose from")
                .of(name)
        };
        let source = match version {
            Some(version) => at_version(&approval.source, version).ok_or_else(unversioned)?,
            None => approval.source.clone(),
        };
        if !approval.generated {
            return self
                .fetch_capsule(caller, &source, WrapOptions { allow_fetch, ..Default::default() })
                .await;
        }
        let Manifest { args, lifetime, requests, env, contributes, .. } =
            self.state.pinned_manifest(name, approval)?;
        let mut words = [&approval.interpreter[..], &[source], &args].concat();
        let source = words.remove(0);
        let wrapping = WrapOptions {
            name: Some(name.clone()),
            args: words,
            lifetime: Some(lifetime),
            requests,
            env,
            tools: contributes.tools,
            allow_fetch,
            install: approval.install.clone(),
            is_ahead: false,
            locked: None,
            is_pinned: false,
            is_third_party_source: false,
        };
        self.wrap(caller, &source, wrapping).await
    }

    /// The capsule with a manifest of its own that is at `source`: a folder, or else what [`Self::wrap`] takes.
    pub async fn fetch_capsule(
        &self,
        caller: &Caller,
        source: &str,
        options: WrapOptions,
    ) -> Result<Verified, Error> {
        if source.starts_with(['/', '"']) && !matches!(Source::parse(source), Ok(Source::Packed(_))) {
            return self.verify(caller, source.as_ref());
        }
        let verified = self.wrap(caller, source, options).await?;
        match verified.generated {
            true => Err(ActivationError::Unsupported("its source no longer holds a capsule")
                .of(&verified.manifest.name)),
            false => Ok(verified),
        }
    }

    /// An installed capsule's own pinned bytes, to review them again.
    pub fn verify_installed(&self, name: &CapsuleName) -> Result<Verified, Error> {
        self.verify_pinned(name, self.cells.catalogs.current()?.approval(name)?)
    }

    fn verify_pinned(&self, name: &CapsuleName, approval: &Approval) -> Result<Verified, Error> {
        let artifact = self.state.store.get(name, approval.pins.artifact)?;
        let (installer, trees) = (&self.state.installer, self.state.folders.trees());
        if let Some(launch) =
            Launch::of(&artifact).map_err(|why| cannot("verify", &trees)(io::Error::other(why)))?
        {
            installer.verify(&launch).map_err(cannot("verify", &trees.join(launch.tree.to_string())))?;
        }
        Ok(Verified {
            source: approval.source.clone(),
            version: approval.version.clone(),
            manifest: self.state.pinned_manifest(name, approval)?,
            manifest_bytes: self.state.store.get(name, approval.pins.manifest)?.bytes().into(),
            artifact,
            generated: approval.generated,
            interpreter: approval.interpreter.clone(),
            install: approval.install.clone(),
            package: None,
        })
    }

    /// Hashes all that is stored of `capsule`'s code, and fails unless that is as it was approved.
    pub fn check_files(&self, capsule: &Active) -> Result<(), Error> {
        self.verify_installed(&capsule.manifest().name).map(drop)
    }

    /// The version that an installed capsule had before its last update. A server keeps the flags that it has now.
    pub fn verify_previous(&self, name: &CapsuleName) -> Result<Verified, Error> {
        let catalog = self.cells.catalogs.current()?;
        let approval = catalog.approval(name)?;
        let pins = approval
            .previous
            .ok_or_else(|| ActivationError::Unsupported("it has no previous version").of(name))?;
        let earlier =
            self.verify_pinned(name, &Approval { pins, version: String::new(), ..approval.clone() })?;
        let Manifest { version, description, sha256, contributes, .. } = earlier.manifest.clone();
        match approval.generated {
            true => earlier.with_manifest(&Manifest {
                version,
                description,
                sha256,
                contributes,
                ..self.state.pinned_manifest(name, approval)?
            }),
            false => Ok(earlier),
        }
    }

    /// What it takes to install the same bytes as `verified` elsewhere.
    pub fn lock(&self, verified: &Verified) -> Result<Lock, Error> {
        self.lock_of(&verified.artifact, true)
    }

    pub(super) fn lock_of(
        &self,
        artifact: &capsule_cell::Artifact,
        with_packages: bool,
    ) -> Result<Lock, Error> {
        let lock = Launch::of(artifact).map_err(io::Error::other).and_then(|launch| {
            launch.map(|launch| self.state.installer.lock(&launch, with_packages)).transpose()
        });
        Ok(lock.map_err(cannot("read", &self.state.folders.trees()))?.unwrap_or_default())
    }

    /// The version of `capsule` and the one that `update` would take, in the same form. It is `None` where only an update can tell.
    pub async fn newest(&self, caller: &Caller, capsule: &Active) -> Result<Option<[String; 2]>, Error> {
        self.state.distrust_workspace(caller);
        let (approval @ Approval { source, pins, .. }, Manifest { name, version, .. }) =
            (capsule.approval(), capsule.manifest());
        if !approval.generated && !source.starts_with("http") {
            let now = self.fetch_capsule(caller, source, WrapOptions::default()).await?;
            let is_rebuilt =
                now.manifest.version == *version && now.digests() != [pins.manifest, pins.artifact];
            return Ok(Some([
                version.clone(),
                now.manifest.version + if is_rebuilt { " (changed)" } else { "" },
            ]));
        }
        let Ok(Source::Server(server)) = Source::parse(source) else { return Ok(None) };
        if source.starts_with('/') || !capsule.manifest().runtime.is_session() {
            return Ok(None);
        }
        let own = self
            .lock_of(&self.state.store.get(name, pins.artifact)?, false)?
            .version
            .unwrap_or(version.clone());
        let (args, allow_fetch, is_ahead, locked) = Default::default();
        let request = InstallRequest {
            source: server,
            args,
            options: approval.install.clone(),
            allow_fetch,
            is_ahead,
            locked,
        };
        let (installer, cells) = (self.state.installer.clone(), self.install_cells(caller));
        let settings = self.cells.catalogs.current()?.policy().settings.clone();
        let newest = tokio::task::spawn_blocking(move || installer.newest(request, settings, cells)).await;
        Ok(newest
            .map_err(io::Error::from)
            .flatten()
            .map_err(cannot("look up", source.as_ref()))?
            .map(|newest| [own, newest]))
    }
}
