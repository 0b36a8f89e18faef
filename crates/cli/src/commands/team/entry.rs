//! One capsule as `capsules.toml` has it.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

use anyhow::{Result, ensure};
use capsule_host::policy::{
    Approval, Capabilities, CapsuleName, Contributions, Digest, Endpoint, EnvName, EnvVar, Escaped, Grants,
    InstallOptions, Lifetime, Manifest, Pins, Principal, SecretHost, SecretIn, ToolName,
};
use capsule_host::{Active, Caller, Digests, Grant, Host, Terms, Verified, WrapOptions};
use serde::{Deserialize, Serialize};

use crate::consent;

/// All that is approved of a capsule, without its secrets' values. Two that are equal have the same bytes, tools and grants.
/// A token that the policy holds is in it until [`Self::remove_tokens`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Entry {
    pub source: String,
    /// The version to fetch, an image's digest or a commit.
    #[serde(skip_serializing_if = "is_default")]
    pub version: String,
    /// The digest of its manifest, if it has one of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub manifest: Option<Digest>,
    /// The digest of its artifact, unless it is a server.
    #[serde(skip_serializing_if = "is_default")]
    pub artifact: Option<Digest>,
    /// The digest of all that it tells the model.
    pub descriptors: Digest,
    pub tools: BTreeSet<ToolName>,
    #[serde(skip_serializing_if = "is_default")]
    pub prefix: Option<ToolName>,
    #[serde(skip_serializing_if = "is_default")]
    pub interpreter: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub lifetime: Option<Lifetime>,
    #[serde(skip_serializing_if = "is_default")]
    pub allow_private: BTreeSet<Endpoint>,
    #[serde(skip_serializing_if = "is_default")]
    pub reveal: BTreeSet<EnvName>,
    #[serde(skip_serializing_if = "is_default")]
    pub secret_in: BTreeSet<SecretIn>,
    #[serde(skip_serializing_if = "is_default")]
    pub act_for: BTreeSet<Principal>,
    #[serde(skip_serializing_if = "is_default")]
    pub listen_port: Option<NonZeroU16>,
    #[serde(skip_serializing_if = "is_default")]
    pub ask: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub confirm: BTreeSet<ToolName>,
    /// The plain variables whose values each machine gives.
    #[serde(skip_serializing_if = "is_default")]
    pub local_env: BTreeSet<EnvName>,
    pub grants: Capabilities,
    #[serde(skip_serializing_if = "is_default")]
    pub narrowed: Capabilities,
    #[serde(skip_serializing_if = "is_default")]
    pub env: BTreeMap<EnvName, String>,
    /// Each secret's hosts.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<EnvName, BTreeSet<SecretHost>>,
    #[serde(skip_serializing_if = "is_default")]
    pub install: InstallOptions,
    #[serde(skip_serializing_if = "is_default")]
    pub packages: Digests,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Entry {
    /// The entry of `capsule`, whose bytes are `verified`. It destructures without `..`, so a new field of an approval
    /// does not compile until it is exported or left out on purpose.
    pub fn of(host: &Host, capsule: &Active, verified: &Verified) -> Result<Self> {
        let Approval {
            source,
            version,
            generated,
            interpreter,
            install: InstallOptions { with, python: _, node, program, headers, mounts },
            prefix,
            // The descriptors are hashed below without this machine's time zone.
            pins: Pins { manifest: manifest_digest, artifact, descriptors: _ },
            // The digests cover these, and `sync` shows them once it has the bytes.
            contributes: Contributions { tools, prompt_sections: _, prompt_hook: _ },
            grants,
            narrowed,
            allow_private,
            reveal,
            secret_in,
            ask,
            confirm,
            act_for,
            listen_port,
            env: values,
            // These belong to one machine, and a file cannot set them.
            previous: _,
            only_for: _,
            only_in: _,
            limits: _,
        } = capsule.approval().clone();
        let Manifest {
            version: package_version,
            runtime,
            args,
            lifetime,
            env: variables,
            // The entry's key.
            name: _,
            // A generated manifest gets these from `grants`, `narrowed` and `tools`.
            requests: _,
            contributes: _,
            // A generated manifest has no choice in these, and an author's is pinned by its digest.
            format: _,
            description: _,
            source: _,
            entry: _,
            sha256: _,
            handlers: _,
        } = capsule.manifest();
        let lock = host.admission().lock(verified)?;
        let is_packaged =
            ["npm:", "pypi:"].iter().any(|start| source.starts_with(start)) && !source.contains("git+");
        let is_server = generated && runtime.is_session();
        let (mut env, mut local_env) = (BTreeMap::new(), BTreeSet::new());
        for (name, variable) in variables {
            let EnvVar::String { default } = variable else { continue };
            match values.get(name).or(default.as_ref().filter(|_| generated)) {
                Some(value) => _ = env.insert(name.clone(), value.clone()),
                None if default.is_some() => {}
                None => _ = local_env.insert(name.clone()),
            }
        }
        // Each machine has its own time zone and its own interpreters.
        let mut descriptors = capsule.descriptors().clone();
        descriptors.server.iter_mut().for_each(|server| server.time_zone.clear());
        let node = node.filter(|node| !node.contains('/'));
        let python = lock.python.filter(|_| interpreter.is_empty());
        Ok(Self {
            version: lock
                .version
                .or((is_packaged && generated).then(|| package_version.clone()))
                .unwrap_or(version),
            manifest: (!generated).then_some(manifest_digest),
            artifact: (!is_server).then_some(artifact),
            descriptors: Digest::of(descriptors.to_json()),
            args: if generated { args.clone() } else { Vec::new() },
            lifetime: Some(*lifetime).filter(|lifetime| is_server && *lifetime == Lifetime::Call),
            install: InstallOptions { with, python, node, program, headers, mounts },
            secrets: capsule.manifest().secret_hosts(),
            packages: lock.packages,
            source,
            tools,
            prefix,
            interpreter,
            allow_private,
            reveal,
            secret_in,
            act_for,
            listen_port,
            ask,
            confirm,
            grants,
            narrowed,
            env,
            local_env,
        })
    }

    /// Returns `source` with `version` in it, which is what is fetched.
    pub fn format_versioned_source(&self) -> String {
        capsule_host::at_version(&self.source, &self.version)
            .filter(|_| !self.version.is_empty())
            .unwrap_or(self.source.clone())
    }

    /// The entry of the installed capsule `name`, whose files are hashed again.
    pub fn installed(host: &Host, name: &CapsuleName) -> Result<Self> {
        Self::of(host, host.catalog()?.capsule(name)?, &host.admission().verify_installed(name)?)
    }

    /// Fetches its bytes. A server's packages are held to their digests before any of their scripts runs.
    pub async fn fetch(
        &self,
        host: &Host,
        caller: &Caller,
        name: &CapsuleName,
        allow_fetch: Vec<String>,
        yes: bool,
    ) -> Result<Verified> {
        // A bare name would mean a directory or a program, depending on where `sync` runs.
        ensure!(
            self.source.starts_with('/') || capsule_host::has_source_scheme(&self.source),
            "its source `{}` must be a package such as npm:NAME, a URL, or a path that starts with /, {{project}} or {{home}}",
            Escaped::brief(&self.source)
        );
        let source = self.format_versioned_source();
        let verified = if self.manifest.is_some() {
            let options =
                WrapOptions { is_pinned: true, is_third_party_source: true, ..WrapOptions::default() };
            let fetch = async |allow_fetch| {
                host.admission()
                    .fetch_capsule(caller, &source, WrapOptions { allow_fetch, ..options.clone() })
                    .await
            };
            consent::fetching(allow_fetch, yes, fetch).await?
        } else {
            let mut args = [&self.interpreter[..], &[source], &self.args].concat();
            let plain = self
                .env
                .keys()
                .chain(&self.local_env)
                .map(|name| (name.clone(), EnvVar::String { default: None }));
            let secrets = self
                .secrets
                .iter()
                .map(|(name, hosts)| (name.clone(), EnvVar::Secret { hosts: hosts.clone() }));
            let source = args.remove(0);
            let wrapping = WrapOptions {
                name: Some(name.clone()),
                args,
                lifetime: self.lifetime,
                requests: self.grants.iter().chain(self.narrowed.iter()).cloned().collect(),
                env: plain.chain(secrets).collect(),
                tools: self.tools.clone(),
                install: self.install.clone(),
                locked: Some(self.packages.clone()),
                is_third_party_source: true,
                ..WrapOptions::default()
            };
            let fetch = async |allow_fetch| {
                host.admission().wrap(caller, &source, WrapOptions { allow_fetch, ..wrapping.clone() }).await
            };
            consent::fetching(allow_fetch, yes, fetch).await?
        };
        let [manifest, artifact] = verified.digests();
        ensure!(
            verified.manifest().name == *name,
            "its source holds the capsule {}",
            verified.manifest().name
        );
        ensure!(
            self.manifest.is_none_or(|pinned| pinned == manifest)
                && self.artifact.is_none_or(|pinned| pinned == artifact),
            "its manifest or its artifact has other bytes than are pinned"
        );
        Ok(verified)
    }

    pub fn terms(&self) -> Terms {
        let Self {
            tools,
            prefix,
            allow_private,
            reveal,
            secret_in,
            act_for,
            listen_port,
            ask,
            confirm,
            grants,
            narrowed,
            env,
            // `fetch` applies these.
            source: _,
            version: _,
            manifest: _,
            artifact: _,
            interpreter: _,
            args: _,
            lifetime: _,
            local_env: _,
            secrets: _,
            install: _,
            packages: _,
            // `sync` compares this once the capsule is described.
            descriptors: _,
        } = self.clone();
        Terms {
            prefix,
            grant: Grant {
                allow_private,
                reveal,
                secret_in,
                act_for,
                listen_port,
                ask,
                confirm,
                env,
                tools,
                ..Grant::default()
            },
            exactly: Some(Grants { granted: grants, narrowed }),
            ..Terms::default()
        }
    }

    /// The keys in which `other` differs.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let [own, its] = [self, other].map(|entry| serde_json::json!(entry));
        let keys: BTreeSet<_> = [&own, &its]
            .into_iter()
            .filter_map(|entry| entry.as_object())
            .flat_map(|entry| entry.keys())
            .collect();
        keys.into_iter().filter(|key| own[key] != its[key]).cloned().collect()
    }
}
