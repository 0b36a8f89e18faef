//! The way from verified bytes to an installed capsule, with the operator's answers. `add`, `update` and `import` share it.

mod failed_start;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use capsule_host::policy::{EnvName, Escaped, Kind};
use capsule_host::{ActivationError, Active, Caller, Error, Host, Proposal, Terms, Verified};

use super::{inspect, login, secret};
use crate::consent::{self, Consent};
use crate::{screen, terminal};

/// How many lines about a server's packages come before its screen.
const MAX_NOTES: usize = 6;

#[derive(Clone, Copy)]
pub struct Install<'a> {
    pub host: &'a Host,
    pub caller: &'a Caller,
    pub consent: Consent,
    /// The values that its secrets are to have.
    pub secrets: &'a BTreeMap<EnvName, String>,
    pub login: &'a login::Options,
    /// Whether new code with the same grants and tools needs no question.
    pub asks_only_for_changes: bool,
}

impl Install<'_> {
    pub async fn run(&self, mut verified: Verified, mut terms: Terms) -> Result<()> {
        let (Self { host, caller, consent, .. }, name) = (*self, verified.manifest().name.clone());
        if !consent.yes {
            let catalog = host.catalog()?;
            let has_value =
                |key: &_| catalog.policy().capsules.get(&name).is_some_and(|old| old.env.contains_key(key));
            secret::ask_for_settings(verified.manifest(), has_value, &mut terms)?;
        }
        let mut proposal = loop {
            match host.propose(caller, verified.clone(), &terms).await {
                Err(error) => self.choose_prefix(error, &mut terms)?,
                Ok(proposal) => break proposal,
            }
        };
        let (mut unshown, mut missing) = (screen::grants(&proposal), None);
        let mut unstored_secrets = self.secrets.clone();
        let ask_for_secrets = |capsule: &Active| secret::ask_for_secrets(host, caller, capsule, !consent.yes);
        let keeps_grants = self.asks_only_for_changes && proposal.keeps_grants();
        if !proposal.is_described() {
            terminal::show(&self.package_notes(&proposal));
            if consent.yes {
                consent::require_named(host, caller, &proposal, &terms)?;
            } else if !proposal.has_approved_grants() && !keeps_grants {
                consent.approve(
                    host,
                    caller,
                    &proposal,
                    &terms,
                    &std::mem::take(&mut unshown),
                    "Start it, to see what it offers?",
                )?;
            }
            unstored_secrets =
                secret::store_missing_secrets(host, caller, proposal.capsule(), unstored_secrets)?;
            missing = Some(ask_for_secrets(proposal.capsule())?);
            if let Some(key) = missing.iter().flatten().next().filter(|_| proposal.capsule().is_remote()) {
                bail!(
                    "it cannot be asked what it offers without {key}; answer at a terminal, or set {key} and pass --secrets-from-env"
                );
            }
            proposal = self.discover(proposal, &mut verified, &mut terms).await?;
        }
        if proposal.is_installed() {
            eprintln!("{name} is already installed and unchanged.");
            secret::store_secrets(host, caller, proposal.capsule(), &unstored_secrets)?;
            if missing.is_none() && !self.secrets.is_empty() {
                ask_for_secrets(proposal.capsule())?;
            }
            return Ok(());
        }
        let keeps_tools = proposal.previous().is_some_and(|old| {
            let [old, new] = [old, proposal.capsule()].map(|capsule| capsule.approval());
            (old.pins.descriptors, &old.contributes) == (new.pins.descriptors, &new.contributes)
        });
        let consent = Consent { yes: consent.yes || (keeps_grants && keeps_tools), ..consent };
        consent.approve(
            host,
            caller,
            &proposal,
            &terms,
            &(unshown + &screen::offers(&proposal)),
            "Install it?",
        )?;
        host.install(caller, &proposal)?;
        eprintln!("Installed {name}. To read all that it tells the model: capsule show {name}");
        secret::store_secrets(host, caller, proposal.capsule(), &unstored_secrets)?;
        self.advise(proposal.capsule(), missing.map_or_else(|| ask_for_secrets(proposal.capsule()), Ok)?);
        Ok(())
    }

    /// Starts a server to learn its tools, and tries again after a login, a grant or a prefix.
    async fn discover(
        &self,
        mut proposal: Proposal,
        verified: &mut Verified,
        terms: &mut Terms,
    ) -> Result<Proposal> {
        let Self { host, caller, consent, .. } = *self;
        if proposal.replaces().is_none() {
            host.logins().forget_refusal(caller, proposal.capsule())?;
        }
        // A remote server may want a login, and then one with more scopes.
        let mut logins = 0;
        loop {
            let (capsule, is_upgrade) = (proposal.capsule().clone(), proposal.replaces().is_some());
            match host.admission().discover_with_secrets(caller, proposal, self.secrets).await {
                Ok(described) => return Ok(described),
                Err(_) if host.logins().is_wanted(caller, &capsule) && logins < 2 => {
                    match login::log_in(host, caller, &capsule, self.login).await {
                        Ok(()) => logins += 1,
                        Err(error) => self.allow_login_address(error, terms)?,
                    }
                }
                Err(Error::Refused { ref why, .. })
                    if !is_upgrade && let ActivationError::Discovery(failure) = &**why =>
                {
                    failed_start::mend(failure, &capsule, verified, terms, consent.yes)?;
                }
                Err(error) => self.choose_prefix(error, terms)?,
            }
            proposal = host.propose(caller, verified.clone(), terms).await?;
        }
    }

    /// If `error` is a login that was led to a private address, adds it to `terms` with the operator's consent.
    fn allow_login_address(&self, error: anyhow::Error, terms: &mut Terms) -> Result<()> {
        let Some(Error::Login { private: Some(endpoint), .. }) = error.downcast_ref() else {
            return Err(error);
        };
        if !terms.grant.allow_private.insert(endpoint.clone()) {
            return Err(error);
        }
        eprintln!("The server sends its login to {endpoint}, which is a private address.");
        consent::allow_private(endpoint, self.consent.yes)
    }

    /// If `error` is a clash of names, gives a new capsule a prefix. An installed one never has its tools renamed.
    fn choose_prefix(&self, error: Error, terms: &mut Terms) -> Result<()> {
        let Error::Refused { capsule, why } = &error else { return Err(error.into()) };
        let ActivationError::Collision { name, other, suggestion } = &**why else { return Err(error.into()) };
        if terms.prefix.is_some() || self.host.catalog()?.policy().capsules.contains_key(capsule) {
            return Err(error.into());
        }
        eprintln!("The capsule {other} has a tool `{}` too.", Escaped(name));
        let typed = match self.consent.yes {
            true => String::new(),
            false => terminal::ask(&format!("Prefix for the tools of {capsule} [{suggestion}]:"))?
                .ok_or(error.clone())?,
        };
        let prefix = terms.prefix.insert(crate::arguments::prefix(if typed.is_empty() {
            suggestion
        } else {
            &typed
        })?);
        eprintln!("This one's tools start with `{prefix}`.");
        Ok(())
    }

    /// The changes among its packages are cut short, and the rest is whole.
    fn package_notes(&self, proposal: &Proposal) -> String {
        let mut notes = self.host.admission().package_notes(proposal);
        let changes = notes.iter().take_while(|note| note.starts_with(['+', '-', '~'])).count();
        if changes > MAX_NOTES && !self.consent.details {
            notes.splice(
                MAX_NOTES - 1..changes,
                [format!("~ {} more packages change; --details lists them", changes + 1 - MAX_NOTES)],
            );
        }
        notes.iter().map(|note| format!("{}\n", Escaped(note))).collect()
    }

    fn advise(&self, capsule: &Active, missing_secrets: Vec<EnvName>) {
        let (name, held) = (&capsule.manifest().name, capsule.authority().held());
        if held.has(Kind::Uplink) {
            eprintln!("Its uplink runs under: capsule serve --uplinks");
        }
        if held.has(Kind::NetBind) {
            eprintln!("It will listen at {}", Escaped(inspect::listener(self.host, capsule)));
        }
        inspect::git_advice(capsule).inspect(|advice| eprintln!("{advice}"));
        missing_secrets
            .iter()
            .for_each(|key| eprintln!("Before it can be called, run: capsule secret set {name} {key}"));
        if let Some(key) = capsule.missing_variable() {
            eprintln!("Before it can be called, run: capsule grant {name} --env {key}=VALUE");
        }
    }
}
