//! Turns the tokens in a URL, in headers, in variables and in arguments into secrets. Every command that takes such
//! values uses it, because a plain value is stored in the policy and is given to every principal's cell.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use capsule_host::policy::token_detection::replace_url_tokens;
use capsule_host::policy::{EnvName, EnvVar, Escaped, Manifest};
use capsule_host::{Terms, Verified};

use super::{appears_in, derive_variable_name, in_arguments, is_token, parse_secret_hosts};
use crate::terminal;

/// The input may have ended, so a question is not repeated indefinitely.
const MAX_ATTEMPTS: usize = 5;

#[derive(Default)]
pub struct TokenExtractor {
    /// The names that the operator has declared not to be tokens.
    pub plain_names: BTreeSet<EnvName>,
    /// Whether the operator has declared that no argument is a token.
    pub has_plain_arguments: bool,
    pub is_interactive: bool,
    /// Whether the values come from a file, and not from the operator's own command line.
    pub is_imported: bool,
    /// The extracted values, to be stored for the calling principal.
    pub secrets: BTreeMap<EnvName, String>,
}

/// Returns `${KEY}`, which a cell expands to what it holds of the secret `key`.
pub fn format_reference(key: &EnvName) -> String {
    format!("${{{key}}}")
}

impl TokenExtractor {
    /// Returns a remote server's `url` with a reference in place of each token.
    pub fn extract_from_url(&mut self, url: &str) -> String {
        replace_url_tokens(url, |name, token| self.extract_value(name, token))
    }

    /// Returns the `value` of the header `name` with a reference in place of its token.
    pub fn extract_from_header(&mut self, name: &str, value: &str) -> String {
        // The scheme of `Authorization` is not part of the token.
        let is_authorization = name.eq_ignore_ascii_case("authorization");
        let token = value.rsplit(' ').next().filter(|_| is_authorization).unwrap_or(value);
        match is_token(name, token).then(|| self.extract_value(name, token)).flatten() {
            Some(reference) => format!("{}{reference}", &value[..value.len() - token.len()]),
            None => value.to_owned(),
        }
    }

    /// Keeps `token` as a secret with a name derived from `name`, and returns its reference unless it is plain.
    pub fn extract_value(&mut self, name: &str, token: &str) -> Option<String> {
        let stem =
            derive_variable_name(name).map_or_else(|_| "SECRET".to_owned(), |key| format!("{key:.100}"));
        let names = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}_{number}")));
        let key = names
            .filter_map(|name| name.parse::<EnvName>().ok())
            .find(|key| self.secrets.get(key).is_none_or(|value| value == token))
            .filter(|key| !self.plain_names.contains(key))?;
        self.secrets.insert(key.clone(), token.to_owned());
        Some(format_reference(&key))
    }

    /// Puts a reference in place of each token in `args`, and returns the names of the new secrets. A new secret takes
    /// the first of `preferred_names`, its option's name and `ARGUMENT_N` that is not `is_taken`.
    pub fn extract_from_arguments(
        &mut self,
        args: &mut [String],
        preferred_names: &[EnvName],
        is_taken: impl Fn(&EnvName) -> bool,
    ) -> Result<Vec<EnvName>> {
        for (key, value) in &self.secrets {
            for argument in args.iter_mut().filter(|argument| appears_in(argument, value)) {
                *argument = argument.replace(value, &format_reference(key));
            }
        }
        let mut keys = Vec::new();
        for (index, option, token) in in_arguments(args).into_iter().filter(|_| !self.has_plain_arguments) {
            let key = (preferred_names.iter().cloned())
                .chain(derive_variable_name(&option))
                .chain(format!("ARGUMENT_{}", index + 1).parse::<EnvName>())
                .find(|key| !self.secrets.contains_key(key) && !is_taken(key))
                .with_context(|| {
                    format!("argument {} holds a token, and no name is free for it", index + 1)
                })?;
            let prefix = args[index].strip_suffix(&token).unwrap_or_default();
            args[index] = format!("{prefix}{}", format_reference(&key));
            self.secrets.insert(key.clone(), token);
            keys.push(key);
        }
        Ok(keys)
    }

    /// Moves the tokens out of `terms.grant.env`. `is_declared` says whether a key is known to be a secret.
    pub fn extract_from_variables(
        &mut self,
        terms: &mut Terms,
        is_declared: impl Fn(&EnvName) -> bool,
    ) -> Result<()> {
        for (key, value) in terms.grant.env.clone() {
            if (has_destination(terms, &key) || is_token(&key, &value))
                && self.choose_destination(&key, terms, is_declared(&key))?
            {
                terms.grant.env.remove(&key);
                self.secrets.insert(key, value);
            }
        }
        Ok(())
    }

    /// As [`Self::extract_from_variables`], for a capsule with `manifest`. Only one that `is_generated` can gain a secret.
    pub fn extract_for_manifest(
        &mut self,
        manifest: &Manifest,
        is_generated: bool,
        terms: &mut Terms,
    ) -> Result<()> {
        let is_declared = |key: &EnvName| matches!(manifest.env.get(key), Some(EnvVar::Secret { .. }));
        for (key, value) in terms.grant.env.iter().filter(|(key, _)| !is_generated && !is_declared(key)) {
            self.confirm_plain(key, value)?;
        }
        self.extract_from_variables(terms, is_declared)
    }

    /// As [`Self::extract_for_manifest`]. Returns `verified` with the new secrets declared.
    pub fn extract_for_verified(&mut self, verified: Verified, terms: &mut Terms) -> Result<Verified> {
        self.extract_for_manifest(verified.manifest(), verified.is_generated(), terms)?;
        let declared = verified.manifest().secret_hosts();
        let new_keys = self.secrets.keys().filter(|key| !declared.contains_key(*key));
        let new_secrets = new_keys
            .map(|key| (key.clone(), terms.secret_hosts.get(key).cloned().unwrap_or_default()))
            .collect();
        Ok(verified.with_secrets(new_secrets)?)
    }

    /// Fails if `value` looks like a token, unless the operator accepts it for the plain variable `key`.
    pub fn confirm_plain(&mut self, key: &EnvName, value: &str) -> Result<()> {
        if !is_token(key, value) || self.plain_names.contains(key) {
            return Ok(());
        }
        let problem = format!(
            "value of {key} looks like a token, but the manifest declares no secret {key}. \
             A plain variable is stored in the policy and is given to every principal"
        );
        ensure!(
            self.is_interactive && terminal::confirm(&format!("The {problem}. Use it anyway?"))?,
            "the {problem}; to accept that, pass --plain {key}"
        );
        self.plain_names.insert(key.clone());
        Ok(())
    }

    /// Settles where the token `key` may go, from the flags or a question, and records that in `terms`.
    /// Returns `false` if the operator says that it is no token. Where nobody can be asked, a token that the operator
    /// typed as the server's variable or argument is revealed to that server.
    pub fn choose_destination(
        &mut self,
        key: &EnvName,
        terms: &mut Terms,
        is_declared: bool,
    ) -> Result<bool> {
        let is_plain = self.plain_names.contains(key) && !has_destination(terms, key);
        if is_plain || is_declared || has_destination(terms, key) {
            return Ok(!is_plain);
        }
        if !self.is_imported && !(self.is_interactive && terminal::is_present()) {
            eprintln!(
                "{key} looks like a token, so it becomes a secret that the server sees. \
                 To give the server a placeholder instead, pass --secret {key}=HOST."
            );
            terms.grant.reveal.insert(key.clone());
            return Ok(true);
        }
        let question = format!(
            "Hosts that get {key} (or `reveal` to let the server see it, `plain` if it is no token):"
        );
        for _ in (0..MAX_ATTEMPTS).filter(|_| self.is_interactive) {
            match terminal::ask(&question)?.as_deref() {
                None => break,
                Some("reveal") => _ = terms.grant.reveal.insert(key.clone()),
                Some("plain") => {
                    self.plain_names.insert(key.clone());
                    return Ok(false);
                }
                Some(answer) => match parse_secret_hosts(answer) {
                    Ok(hosts) => _ = terms.secret_hosts.insert(key.clone(), hosts),
                    Err(reason) => {
                        eprintln!("{}", Escaped(reason));
                        continue;
                    }
                },
            }
            return Ok(true);
        }
        bail!(
            "say where the token {key} may go: --secret {key}=HOST, or --reveal {key} to let the server \
             see it, or --plain {key} if it is no token"
        )
    }
}

fn has_destination(terms: &Terms, key: &EnvName) -> bool {
    terms.secret_hosts.contains_key(key) || terms.grant.reveal.contains(key)
}
