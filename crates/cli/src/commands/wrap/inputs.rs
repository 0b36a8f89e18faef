//! The settings, secrets and folders that a bundle or an entry of the registry asks its user for.

use anyhow::{Context, Result, bail, ensure};
use capsule_host::Terms;
use capsule_host::policy::{EnvName, EnvVar, Escaped, Kind};

use super::Wrapping;
use crate::clients::{expand_home, text_of};
use crate::terminal;

/// One thing that is asked for.
#[derive(Default)]
pub struct Input {
    /// Its name for `--config`.
    pub key: String,
    pub title: String,
    pub is_required: bool,
    /// The variable that holds it, if it is a secret.
    pub secret: Option<EnvName>,
    /// The grants that it implies, if it is a path.
    pub grants: &'static [Kind],
    pub defaults: Vec<String>,
}

impl Wrapping {
    /// The values of `input`, from a flag, an answer or its default. A secret's is `${KEY}`, and its own is asked
    /// for later. What they need is added to the requests.
    pub(super) fn answer(&mut self, input: &Input, terms: &mut Terms, yes: bool) -> Result<Vec<String>> {
        let (Input { key, is_required, .. }, title) = (input, Escaped::brief(&input.title));
        let optional = if *is_required { "" } else { ", or nothing to leave it out" };
        if let Some(name) = &input.secret {
            let is_placed = terms.secret_hosts.contains_key(name)
                || terms.grant.reveal.contains(name)
                || self.entry.env.contains_key(name);
            if !is_placed && self.is_remote() {
                return Ok(Vec::from_iter(is_required.then(|| format!("${{{name}}}"))));
            } else if !is_placed {
                let question = format!(
                    "{title}\nHosts that get the secret {name} (or `reveal` to let the server see it{optional}):"
                );
                match (!yes)
                    .then(|| terminal::ask(&question))
                    .transpose()?
                    .flatten()
                    .unwrap_or_default()
                    .as_str()
                {
                    "" if *is_required => bail!(
                        "say where the secret {name} may go: --secret {name}=HOST, or --reveal {name} to let the server see it"
                    ),
                    "" => return Ok(Vec::new()),
                    "reveal" => _ = terms.grant.reveal.insert(name.clone()),
                    hosts => {
                        _ = terms.secret_hosts.insert(
                            name.clone(),
                            crate::tokens::parse_secret_hosts(hosts).map_err(anyhow::Error::msg)?,
                        )
                    }
                }
            }
            return Ok(vec![format!("${{{name}}}")]);
        }

        let flagged = self.flags.config.extract_if(.., |(name, _)| name == key).map(|(_, value)| value);
        let mut values: Vec<_> = flagged.chain(terms.grant.env.get(key.as_str()).cloned()).collect();
        // A token that was given with `--env` has become a secret.
        if let Ok(name) = key.parse::<EnvName>()
            && values.is_empty()
            && (terms.secret_hosts.contains_key(&name) || terms.grant.reveal.contains(&name))
        {
            return Ok(vec![crate::tokens::format_reference(&name)]);
        }
        if values.is_empty() && !yes {
            let usual = if input.defaults.is_empty() {
                optional.to_owned()
            } else {
                format!(" [{}]", input.defaults.join(", "))
            };
            values.extend(
                terminal::ask(&format!("{title}\n{}{}:", Escaped::brief(key), Escaped(usual)))?
                    .filter(|answer| !answer.is_empty()),
            );
        }
        let is_chosen = !values.is_empty();
        if !is_chosen {
            values.clone_from(&input.defaults);
        }
        ensure!(
            !values.is_empty() || !is_required,
            "it needs a value for {0}: --config {0}=VALUE",
            Escaped::brief(key)
        );
        for value in values.iter_mut().filter(|_| !input.grants.is_empty()) {
            let path = expand_home(value.as_ref());
            *value = text_of(
                &path
                    .canonicalize()
                    .with_context(|| format!("cannot use {path:?} as {}", Escaped::brief(key)))?,
            )?;
            // The author's default is only a request.
            let grants = if is_chosen { &mut terms.grant.capabilities } else { &mut self.entry.capabilities };
            grants.extend(input.grants.iter().map(|kind| kind.parse(value)).collect::<Result<Vec<_>, _>>()?);
        }
        Ok(values)
    }

    /// Gives the server the variable `name`, unless a cell sets that itself or it is the secret that `value` stands for.
    pub(super) fn set_variable(&mut self, name: &str, value: String) {
        if let Some(name) = name.parse::<EnvName>().ok().filter(|name| value != format!("${{{name}}}")) {
            self.entry.env.insert(name, EnvVar::String { default: Some(value) });
        }
    }
}
