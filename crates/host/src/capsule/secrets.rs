//! The secrets of one installation.

use capsule_broker::Secret;
use capsule_policy::{EnvName, Principal};

use crate::caller::Caller;
use crate::capsule::Active;
use crate::error::{ActivationError, CallError, Error};
use crate::state::State;
use crate::state::policy_file::PolicyEdit;
use crate::state::secrets_file::{SecretHosts, SecretsFile};

/// The longest value that a secret can have.
pub const MAX_SECRET_BYTES: usize = 64 << 10;

/// Whose calls a secret's value serves. Only the operator chooses this.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SecretScope {
    /// The calling principal's alone.
    Principal,
    /// Those of every principal that has no value of its own.
    Shared,
}

impl Active {
    /// The secrets that have a value for `principal`.
    pub(crate) fn secrets_for(&self, principal: &Principal) -> Result<Vec<Secret>, Error> {
        if self.config.secrets.is_empty() {
            return Ok(Vec::new());
        }
        let file = SecretsFile::read(&self.config.stores.own)?;
        let stored =
            |name| file.principals.get(principal).and_then(|own| own.get(name)).or(file.shared.get(name));
        let all = self.config.secrets.iter().filter_map(|(name, rule)| Some((name, rule, stored(name)?)));
        all.map(|(name, rule, stored)| {
            Ok(Secret { name: name.clone(), rule: rule.clone(), value: file.open(stored)? })
        })
        .collect()
    }

    /// When `principal` logged in to it, if it is a remote server and they have.
    pub(crate) fn login_of(&self, principal: &Principal) -> Option<jiff::Timestamp> {
        let file = self.remote_url().and_then(|_| SecretsFile::read(&self.config.stores.own).ok())?;
        Some(file.logins.get(principal)?.since)
    }

    /// The secrets for a call by `principal`, if every one of the capsule's variables has a value.
    pub(crate) fn values_for(&self, principal: &Principal) -> Result<Vec<Secret>, CallError> {
        let installed = self.config.installed_as();
        if let Some(name) = self.missing_variable() {
            let remedy = capsule_policy::how_to_give(installed, format_args!("--env {name}=VALUE"));
            return Err(CallError::MissingVariable { remedy, name: name.clone() });
        }
        let secrets = self.secrets_for(principal)?;
        let Some(name) = self.unset(&secrets).next().cloned() else {
            return Ok(secrets);
        };
        let remedy = match installed {
            Some(own) => {
                format!("the operator can run: capsule secret set {own} {name} --principal {principal}")
            }
            None => "run it at a terminal without --yes, and it is asked for".into(),
        };
        Err(CallError::MissingVariable { remedy, name })
    }

    /// Notes where its stored secrets go, since they outlast its removal.
    pub(crate) fn keep_secret_hosts(&self) -> Result<(), Error> {
        let mut file = SecretsFile::read(&self.config.stores.own)?;
        file.hosts = self.manifest().secret_hosts();
        if file.path().exists() { file.write() } else { Ok(()) }
    }

    /// Where the secrets that an earlier installation left were sent. `None` if it left none.
    pub(crate) fn hosts_of_kept_secrets(&self) -> Result<Option<SecretHosts>, Error> {
        let file = SecretsFile::read(&self.config.stores.own)?;
        Ok(file
            .principals
            .values()
            .chain([&file.shared])
            .any(|values| !values.is_empty())
            .then_some(file.hosts))
    }

    /// Sets one of its secrets, or with `None` deletes its value.
    pub(crate) fn set_secret(
        &self,
        state: &State,
        caller: &Caller,
        name: &EnvName,
        value: Option<&str>,
        scope: SecretScope,
    ) -> Result<(), Error> {
        let unchanged = |why| Error::Unchanged { capsule: self.manifest().name.clone(), why: Box::new(why) };
        if !self.config.secrets.contains_key(name) {
            return Err(unchanged(ActivationError::UnknownSecret(name.clone())));
        }
        if value.is_some_and(|value| {
            value.trim().is_empty() || value.len() > MAX_SECRET_BYTES || value.contains('\0')
        }) {
            return Err(unchanged(ActivationError::UnusableSecret));
        }
        let _alone = PolicyEdit::begin(&state.folders)?;
        let mut file = SecretsFile::read(&self.config.stores.own)?;
        let stored = value.map(|value| file.seal(&self.config, name, value)).transpose()?;
        let (values, whose) = match scope {
            SecretScope::Principal => {
                (file.principals.entry(caller.principal.clone()).or_default(), "for this principal")
            }
            SecretScope::Shared => (&mut file.shared, "for every principal"),
        };
        match stored {
            Some(stored) => drop(values.insert(name.clone(), stored)),
            None => drop(
                values
                    .remove(name)
                    .ok_or_else(|| unchanged(ActivationError::UnsetSecret(name.clone(), whose)))?,
            ),
        }
        state.record_change(
            caller,
            &self.manifest().name,
            if value.is_some() { "secret-set" } else { "secret-remove" },
            name,
            whose,
        )?;
        file.write()
    }

    /// The secrets that have no value for `caller` yet.
    pub fn missing_secrets(&self, caller: &Caller) -> Result<Vec<EnvName>, Error> {
        let known = self.secrets_for(&caller.principal)?;
        Ok(self.unset(&known).cloned().collect())
    }

    fn unset<'a>(&'a self, known: &'a [Secret]) -> impl Iterator<Item = &'a EnvName> {
        self.config.secrets.keys().filter(move |name| !known.iter().any(|secret| secret.name == **name))
    }
}
