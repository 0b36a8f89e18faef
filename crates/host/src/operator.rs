//! Changes to the policy. Each is locked against other processes, and audited before it is made.

use std::io::ErrorKind;
use std::sync::Arc;

use capsule_policy::{Approval, CapsuleName, Digest, EnvName, EnvVar, Manifest};

use crate::admission::discovery::has_tools;
use crate::admission::proposal::Proposal;
use crate::admission::wrap::written;
use crate::caller::Caller;
use crate::capsule::Active;
use crate::capsule::secrets::SecretScope;
use crate::catalog::Catalogs;
use crate::catalog::version::Catalog;
use crate::error::{ActivationError, Error, cannot};
use crate::grant::Grant;
use crate::state::State;
use crate::state::policy_file::PolicyEdit;

/// Makes the operator's changes: it installs and removes capsules, and sets their grants and secrets.
pub struct Operator {
    pub(crate) state: Arc<State>,
    pub(crate) catalogs: Arc<Catalogs>,
}

impl Operator {
    /// Approves `proposal`: stores its bytes, then pins them in the policy.
    pub fn install(&self, caller: &Caller, proposal: &Proposal) -> Result<(), Error> {
        let Proposal { verified, active, replaces, .. } = proposal;
        let (name, approval) = (&verified.manifest.name, active.approval());
        if !proposal.is_described() {
            return Err(ActivationError::Undiscovered.of(name));
        }
        let edit = PolicyEdit::begin(&self.state.folders)?;
        let catalog = self.catalogs.current()?;
        let current = catalog.policy().capsules.get(name);
        let still_fits = if current == replaces.as_ref() || current == Some(approval) {
            catalog.check_names(active)
        } else {
            Err(ActivationError::Raced.of(name))
        };
        still_fits
            .map_err(|error| self.state.refuse_admission(caller, "install", &verified.source, error))?;

        for bytes in [&verified.manifest_bytes, verified.artifact.bytes(), &active.descriptors().to_json()] {
            self.state.store.put(bytes)?;
        }
        let pins = approval.pins;
        let detail = format!(
            "manifest {}, artifact {}, descriptors {}; granted {}",
            pins.manifest,
            pins.artifact,
            pins.descriptors,
            Grant::held_under(approval)
        );
        self.state.record_change(
            caller,
            name,
            if replaces.is_some() { "upgrade" } else { "add" },
            &verified.source,
            &detail,
        )?;
        if replaces.as_ref().is_some_and(|old| old.source != approval.source) {
            self.state.folders.share_stores(name, &approval.source, &active.config.stores.own)?;
        }
        self.state.sweep(&edit.commit(&catalog.file, name, Some(approval))?);
        active.clear_withheld()?;
        Ok(())
    }

    /// Gives a capsule more. If its manifest was generated, that is extended to request it.
    pub fn grant(&self, caller: &Caller, name: &CapsuleName, more: &Grant) -> Result<(), Error> {
        self.grant_with_secrets(caller, name, more, &[])
    }

    /// As [`Self::grant`]. A generated manifest first declares `secret_names`, in place of any plain variables of those names.
    pub fn grant_with_secrets(
        &self,
        caller: &Caller,
        name: &CapsuleName,
        more: &Grant,
        secret_names: &[EnvName],
    ) -> Result<(), Error> {
        self.amend(caller, name, "grant", &more.to_string(), |catalog, approval, manifest| {
            for key in secret_names {
                if approval.generated && !matches!(manifest.env.get(key), Some(EnvVar::Secret { .. })) {
                    manifest.env.insert(key.clone(), EnvVar::Secret { hosts: Default::default() });
                    approval.env.remove(key);
                }
            }
            // A server's port is the only listener that it can have.
            let mut more = more.clone();
            more.capabilities.extend(
                more.listen_port
                    .filter(|_| manifest.runtime.is_session())
                    .map(|_| capsule_policy::Capability::NetBind),
            );
            for (key, named) in more.secret_hosts.clone() {
                let variable =
                    manifest.env.entry(key.clone()).or_insert(EnvVar::Secret { hosts: Default::default() });
                let (EnvVar::Secret { hosts }, true) = (variable, approval.generated) else {
                    return Err(ActivationError::Unsupported(
                        "--secret is for a secret of a server that has no manifest of its own",
                    ));
                };
                let wanted = named.iter().map(|named| {
                    capsule_policy::Capability::Net(capsule_policy::HostPattern::Exact(named.host.clone()))
                });
                more.capabilities.extend(wanted.filter(|wanted| !approval.grants.covers(wanted)));
                hosts.extend(named);
            }
            if approval.generated {
                manifest.requests.extend(
                    more.capabilities
                        .iter()
                        .filter(|grant| !manifest.requests.contains(grant))
                        .cloned()
                        .collect::<Vec<_>>(),
                );
                manifest.env.extend(
                    more.env
                        .keys()
                        .filter(|name| !manifest.env.contains_key(*name))
                        .map(|name| (name.clone(), EnvVar::String { default: None }))
                        .collect::<Vec<_>>(),
                );
            }
            if let Ok(capsule) = catalog.capsule(name) {
                has_tools(capsule.descriptors(), &(&more.tools | &more.confirm))?;
            }
            catalog.check_new_tools(name, approval, &more.tools)?;
            capsule_policy::Grants::refuse_public_suffixes(&more.capabilities)?;
            approval.set_answer(approval.answer().with(&more.capabilities, &manifest.requests)?);
            more.add_extras(approval, manifest)
        })
    }

    /// Reads the pinned manifest of an installed capsule, which need not be active.
    pub fn read_manifest(&self, name: &CapsuleName) -> Result<Manifest, Error> {
        self.state.pinned_manifest(name, self.catalogs.current()?.approval(name)?)
    }

    /// Takes things away. The capsule goes on running with what is left.
    pub fn revoke(&self, caller: &Caller, name: &CapsuleName, less: &Grant) -> Result<(), Error> {
        self.amend(caller, name, "revoke", &less.to_string(), |_, approval, manifest| {
            if !less.tools.is_empty() && !manifest.runtime.is_session() {
                return Err(ActivationError::Unsupported(
                    "only an MCP server's tools can be hidden one by one",
                ));
            }
            approval.set_answer(approval.answer().without(&less.capabilities, &manifest.requests)?);
            less.remove_extras(approval)
        })
    }

    /// Uninstalls a capsule. What it stored is kept, and is its again if the same source is added.
    pub fn remove(&self, caller: &Caller, name: &CapsuleName) -> Result<(), Error> {
        self.uninstall(&PolicyEdit::begin(&self.state.folders)?, caller, name).map(drop)
    }

    /// Uninstalls a capsule and deletes what it stored, with its undo records. If none is installed under `name`, deletes
    /// what the earlier ones left.
    pub fn purge(&self, caller: &Caller, name: &CapsuleName) -> Result<(), Error> {
        let edit = PolicyEdit::begin(&self.state.folders)?;
        let retention = self.catalogs.get_retention(&self.catalogs.current()?.file);
        let uninstalled = self.uninstall(&edit, caller, name);
        let record_count = match uninstalled {
            Ok(_) | Err(Error::NotInstalled(_)) => {
                (self.state.services.journal.purge_capsule(name, retention))
                    .map_err(cannot("delete records in", &self.state.folders.undo()))?
            }
            Err(_) => 0,
        };
        let stores = match uninstalled {
            Ok(approval) => self.state.folders.stores(name, &approval.source).own,
            Err(Error::NotInstalled(_))
                if record_count > 0 || self.state.folders.installations(name).exists() =>
            {
                self.state.folders.installations(name)
            }
            Err(error) => return Err(error),
        };
        self.state.record_change(caller, name, "purge", &stores.to_string_lossy(), "")?;
        let earlier = stores.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        for folder in earlier.chain([stores.clone()]) {
            crate::state::secrets_file::SecretsFile::read(&folder).map_or(Ok(()), |file| file.purge())?;
        }
        match capsule_os::paths::remove_tree(&stores) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(cannot("delete", &stores)(error)),
            _ => Ok(()),
        }
    }

    /// Sets one of `capsule`'s secrets, or with `None` deletes its value.
    pub fn set_secret(
        &self,
        caller: &Caller,
        capsule: &Active,
        name: &EnvName,
        value: Option<&str>,
        scope: SecretScope,
    ) -> Result<(), Error> {
        capsule.set_secret(&self.state, caller, name, value, scope)
    }

    /// Deletes the stored bytes and the trees that `policy` no longer pins.
    fn uninstall(&self, edit: &PolicyEdit, caller: &Caller, name: &CapsuleName) -> Result<Approval, Error> {
        let catalog = self.catalogs.current()?;
        let approval = catalog.approval(name)?;
        self.state.record_change(caller, name, "remove", &approval.source, "")?;
        // Without this, the same source is only asked to name its secrets' hosts when it is added again.
        if let Ok(capsule) = catalog.capsule(name) {
            _ = capsule.keep_secret_hosts();
        }
        self.state.sweep(&edit.commit(&catalog.file, name, None)?);
        Ok(approval.clone())
    }

    fn amend(
        &self,
        caller: &Caller,
        name: &CapsuleName,
        operation: &str,
        target: &str,
        change: impl FnOnce(&Catalog, &mut Approval, &mut Manifest) -> Result<(), ActivationError>,
    ) -> Result<(), Error> {
        let edit = PolicyEdit::begin(&self.state.folders)?;
        let catalog = self.catalogs.current()?;
        let mut approval = catalog.approval(name)?.clone();
        let pinned = self.state.pinned_manifest(name, &approval)?;
        let mut manifest = pinned.clone();
        change(&catalog, &mut approval, &mut manifest)
            .map_err(|why| Error::Unchanged { capsule: name.clone(), why: Box::new(why) })?;
        if manifest != pinned {
            let text = written(&manifest)?.1;
            self.state.store.put(&text)?;
            approval.pins.manifest = Digest::of(text);
        }
        self.state.record_change(
            caller,
            name,
            operation,
            target,
            &format!("now granted {}", Grant::held_under(&approval)),
        )?;
        edit.commit(&catalog.file, name, Some(&approval)).map(drop)
    }
}
