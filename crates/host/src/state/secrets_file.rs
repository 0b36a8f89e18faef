//! The file of one installation's secrets and logins, which only its owner can read. It has each value, or
//! else the id under which the desktop's keyring has it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use capsule_broker::{CapsuleConfig, Cipher};
use capsule_policy::{EnvName, Principal, SecretHost};
use serde::{Deserialize, Serialize};

use super::files::write_json;
use super::keyring;
use crate::error::{Error, cannot};

/// Version 1 has neither logins nor values in the keyring.
const VERSION: u32 = 2;

pub(crate) type SecretHosts = BTreeMap<EnvName, BTreeSet<SecretHost>>;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SecretsFile {
    version: u32,
    pub shared: BTreeMap<EnvName, Stored>,
    pub principals: BTreeMap<Principal, BTreeMap<EnvName, Stored>>,
    /// Where the values went when their capsule was last removed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hosts: SecretHosts,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub logins: BTreeMap<Principal, StoredLogin>,
    /// The `WWW-Authenticate` with which a remote server last turned each principal away.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub challenges: BTreeMap<Principal, String>,
    #[serde(skip)]
    folder: PathBuf,
    /// Whether the keyring has had any of its values since it was read.
    #[serde(skip)]
    had_items: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Stored {
    Here(String),
    Keyring {
        keyring: String,
        /// A newer value that the keyring failed to store, encrypted under the value of the item `keyring`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        update: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredLogin {
    /// When the principal logged in. Refreshing the tokens leaves this as it is.
    pub since: jiff::Timestamp,
    pub tokens: Stored,
}

impl SecretsFile {
    /// That of the installation in `folder`.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let parse = |bytes: Vec<u8>| match serde_json::from_slice::<Self>(&bytes) {
            Ok(file) if file.version <= VERSION => Ok(file),
            Ok(_) => Err(io::Error::other("it was written by a newer Capsule")),
            // The parser's own message could quote a secret.
            Err(error) => Err(io::Error::other(format!("it is damaged at line {}", error.line()))),
        };
        let path = folder.join("secrets.json");
        let file = match std::fs::read(&path).and_then(parse) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
            file => file.map_err(cannot("read", &path))?,
        };
        Ok(Self { version: VERSION, folder: folder.to_owned(), had_items: !file.items().is_empty(), ..file })
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join("secrets.json")
    }

    pub fn open(&self, stored: &Stored) -> Result<String, Error> {
        match stored {
            Stored::Here(value) => Ok(value.clone()),
            Stored::Keyring { keyring, update } => {
                let value = match update {
                    None => keyring::read(keyring),
                    Some(update) => derive_cipher(keyring).and_then(|cipher| {
                        cipher.decrypt(update).ok_or_else(|| {
                            io::Error::other(format!("the update of keyring item {keyring} fails to decrypt"))
                        })
                    }),
                };
                value.map_err(cannot("read a value of", &self.path()))
            }
        }
    }

    /// Puts `value` in the keyring, if that is where the secrets of `config` go, and then moves the values that are
    /// in the file there too. Once any installation has a value there, an unreachable keyring is an error.
    pub fn seal(&mut self, config: &CapsuleConfig, name: &str, value: &str) -> Result<Stored, Error> {
        let sealed = self.seal_value(config, name, value)?;
        if let Stored::Keyring { .. } = sealed {
            self.move_values_to_keyring(config);
        }
        Ok(sealed)
    }

    fn seal_value(&self, config: &CapsuleConfig, name: &str, value: &str) -> Result<Stored, Error> {
        let uses_keyring = || self.had_items || keyring::is_available() || self.is_keyring_used_by_state();
        if config.trial || !config.settings().keyring || !uses_keyring() {
            return Ok(Stored::Here(value.to_owned()));
        }
        self.store_in_keyring(config, name, value)
    }

    /// Whether any installation in the same state has a value in the keyring.
    fn is_keyring_used_by_state(&self) -> bool {
        // The directory of an installation is `DATA/{installations,configured}/NAME/ID`.
        let Some(data_directory) = self.folder.ancestors().nth(3) else { return false };
        let list_children = |directory: PathBuf| {
            std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let roots = ["installations", "configured"].into_iter().map(|name| data_directory.join(name));
        roots
            .flat_map(list_children)
            .flat_map(list_children)
            .any(|directory| Self::read(&directory).is_ok_and(|file| file.had_items))
    }

    fn move_values_to_keyring(&mut self, config: &CapsuleConfig) {
        let secrets = self.principals.values_mut().chain([&mut self.shared]).flatten();
        let logins = self.logins.values_mut().map(|login| ("the login".to_owned(), &mut login.tokens));
        for (name, stored) in secrets.map(|(name, stored)| (name.to_string(), stored)).chain(logins) {
            let Stored::Here(value) = stored else { continue };
            match keyring::store(&self.folder, &format!("{name} of {}", config.capsule), value) {
                Ok(item_id) => *stored = Stored::Keyring { keyring: item_id, update: None },
                Err(error) => tracing::warn!("cannot move {name} to the keyring: {error}"),
            }
        }
        // The sweep in `write` deletes the item of a moved value that the caller then replaces.
        self.had_items = true;
    }

    /// Returns the replacement for `previous` after a token refresh. The refresh has invalidated the previous
    /// token, so `value` is stored even if the keyring fails, and never less securely than `previous`.
    pub fn seal_refreshed(
        &self,
        config: &CapsuleConfig,
        name: &str,
        value: &str,
        previous: &Stored,
    ) -> Result<Stored, Error> {
        let Stored::Keyring { keyring, .. } = previous else {
            return self.seal_value(config, name, value).or_else(|_| Ok(Stored::Here(value.to_owned())));
        };
        self.store_in_keyring(config, name, value).or_else(|error| {
            // This process read the item before the refresh, so its value is cached.
            let cipher = derive_cipher(keyring).map_err(|_| error)?;
            Ok(Stored::Keyring { keyring: keyring.clone(), update: Some(cipher.encrypt(value)) })
        })
    }

    fn store_in_keyring(&self, config: &CapsuleConfig, name: &str, value: &str) -> Result<Stored, Error> {
        let item_id = keyring::store(&self.folder, &format!("{name} of {}", config.capsule), value);
        Ok(Stored::Keyring {
            keyring: item_id.map_err(cannot("store a value of", &self.path()))?,
            update: None,
        })
    }

    /// Saves it, and then deletes from the keyring what it no longer names. The caller holds the policy's lock.
    pub fn write(&self) -> Result<(), Error> {
        write_json(&self.path(), self)?;
        if self.had_items
            && let Err(error) = keyring::sweep(&self.folder, &self.items())
        {
            tracing::warn!("an old value stays in the keyring: {error}");
        }
        Ok(())
    }

    /// Deletes its values from the keyring, before its folder is deleted.
    pub fn purge(self) -> Result<(), Error> {
        self.had_items
            .then(|| keyring::sweep(&self.folder, &[]))
            .transpose()
            .map(drop)
            .map_err(cannot("delete the values of", &self.path()))
    }

    fn items(&self) -> Vec<&str> {
        let secrets = self.principals.values().chain([&self.shared]).flat_map(BTreeMap::values);
        let all = secrets.chain(self.logins.values().map(|login| &login.tokens));
        all.filter_map(|stored| {
            if let Stored::Keyring { keyring, .. } = stored { Some(keyring.as_str()) } else { None }
        })
        .collect()
    }
}

fn derive_cipher(item_id: &str) -> io::Result<Cipher> {
    Ok(Cipher::new(&[item_id.as_bytes(), keyring::read(item_id)?.as_bytes()]))
}
