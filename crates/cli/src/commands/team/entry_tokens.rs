//! Keeps tokens out of `capsules.toml`, and out of the policy when `sync` gives a `local_env` variable its value.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use capsule_host::policy::{Approval, CapsuleName, EnvName};
use capsule_host::{Terms, Verified};

use super::entry::Entry;
use super::facts::{Fact, FactKind};
use crate::tokens;

impl Entry {
    /// Lists the keys, other than `env`, whose values seem to hold a token.
    fn list_token_keys(&self) -> Vec<&'static str> {
        let has_url_token = |url: &String| tokens::redact_urls(url) != *url;
        let keys = [
            ("source", has_url_token(&self.source)),
            ("args", !tokens::in_arguments(&self.args).is_empty()),
            (
                "install.headers",
                self.install.headers.iter().any(|(name, value)| tokens::is_token(name, value)),
            ),
            ("install.with", self.install.with.iter().any(has_url_token)),
        ];
        keys.into_iter().filter_map(|(key, has_token)| has_token.then_some(key)).collect()
    }

    /// Returns a fact for each key that seems to hold a token. None quotes its value.
    pub fn list_token_facts(&self) -> Vec<Fact> {
        let has_variable_token = self.env.iter().any(|(name, value)| tokens::is_token(name, value));
        (self.list_token_keys().into_iter().chain(has_variable_token.then_some("env")))
            .map(|key| format!("its `{key}` seems to hold a token, which every principal would use"))
            .map(|text| Fact::new(FactKind::Unusual, text))
            .collect()
    }

    /// Returns the entry of the capsule `name` as `export` writes it. Fails if a key other than a variable seems to hold
    /// a token. `plain_keys` are the keys and variables that the operator has declared to hold none.
    pub fn remove_tokens(mut self, name: &CapsuleName, plain_keys: &[String]) -> Result<Self> {
        let is_plain = |key: &str| plain_keys.iter().any(|plain_key| plain_key == key);
        if let Some(key) = self.list_token_keys().into_iter().find(|key| !is_plain(key)) {
            bail!(
                "its `{key}` seems to hold a token; add the capsule again, which makes that a secret, \
                 or if it is no token run: capsule export {name} --plain {key}"
            );
        }
        self.move_tokens_to_local_env(|key| is_plain(key));
        Ok(self)
    }

    /// Drops the value of each variable that seems to be a token, unless `is_plain` holds for its name.
    fn move_tokens_to_local_env(&mut self, is_plain: impl Fn(&EnvName) -> bool) {
        let token_variables =
            self.env.extract_if(.., |key, value| !is_plain(key) && tokens::is_token(key, value));
        self.local_env.extend(token_variables.map(|(key, _)| key));
    }

    /// Turns each `local_env` variable whose value is a token into a revealed secret, and returns their values.
    /// One that is such a secret in the `installed` version stays one.
    pub fn extract_local_tokens(
        &self,
        verified: &mut Verified,
        terms: &mut Terms,
        installed: Option<&Approval>,
    ) -> Result<BTreeMap<EnvName, String>> {
        let is_token =
            |key: &EnvName, value: &mut String| self.local_env.contains(key) && tokens::is_token(key, value);
        let mut values: BTreeMap<_, _> = terms.grant.env.extract_if(.., is_token).collect();
        if !verified.is_generated() {
            for key in values.keys() {
                eprintln!(
                    "The value of {key} looks like a token, and every principal would get it, so it is not stored. \
                     To store it anyway, run: capsule grant {} --env {key}=VALUE --plain {key}",
                    verified.manifest().name
                );
            }
            return Ok(BTreeMap::new());
        }
        for key in self.local_env.iter().filter(|key| installed.is_some_and(|old| old.reveal.contains(*key)))
        {
            values.extend(terms.grant.env.remove_entry(key));
            terms.grant.reveal.insert(key.clone());
        }
        terms.grant.reveal.extend(values.keys().cloned());
        let secrets =
            self.local_env.intersection(&terms.grant.reveal).map(|key| (key.clone(), Default::default()));
        *verified = verified.clone().with_secrets(secrets.collect())?;
        Ok(values)
    }

    /// Returns this entry of an installed capsule as it is to be compared with `file_entry` and shown: with the
    /// effect of [`Self::extract_local_tokens`] reversed, and without the tokens that only its variables have.
    pub fn normalize_tokens(mut self, file_entry: &Self) -> Self {
        self.move_tokens_to_local_env(|key| file_entry.env.contains_key(key));
        for key in &file_entry.local_env {
            if self.secrets.get(key).is_some_and(|hosts| hosts.is_empty()) && self.reveal.remove(key) {
                self.secrets.remove(key);
                self.local_env.insert(key.clone());
            }
        }
        self
    }
}
