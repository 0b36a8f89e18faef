//! Getting the operator's consent: from `--yes`, from flags that name what it does not cover, or at a terminal.

use anyhow::{Result, bail};
use capsule_host::policy::{Escaped, shell_words};
use capsule_host::{Caller, Error, Host, Proposal, Terms};

use crate::{screen, terminal};

/// How the operator is asked.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Consent {
    /// Approve without asking. A protected path, one outside the workspace, a wildcard or a widening must also be named by its flag
    #[arg(short, long)]
    pub yes: bool,
    /// Show all that the capsule tells the model, in place of one screen
    #[arg(long)]
    pub details: bool,
}

impl Consent {
    /// Shows `screen`, and fails unless the operator approves `proposal`.
    pub fn approve(
        self,
        host: &Host,
        caller: &Caller,
        proposal: &Proposal,
        terms: &Terms,
        screen: &str,
        question: &str,
    ) -> Result<()> {
        terminal::show(&format!(
            "{}\n",
            if self.details { screen::details(proposal) } else { screen.into() }
        ));
        if self.yes {
            return require_named(host, caller, proposal, terms);
        }
        loop {
            match terminal::ask(&format!("{question} (d shows details) [y/N]"))?
                .unwrap_or_default()
                .to_lowercase()
                .as_str()
            {
                "y" | "yes" => return Ok(()),
                "d" | "details" => terminal::show(&(screen::details(proposal) + "\n")),
                _ => return Err(host.admission().decline(caller, proposal).into()),
            }
        }
    }
}

/// Fails if `proposal` has something that `--yes` does not confirm, and says which command would go through.
pub fn require_named(host: &Host, caller: &Caller, proposal: &Proposal, terms: &Terms) -> Result<()> {
    if proposal.unconfirmed().is_empty() {
        return Ok(());
    }
    host.admission().decline(caller, proposal);
    let (mut reasons, mut flags) = (String::new(), std::collections::BTreeSet::new());
    for unconfirmed in proposal.unconfirmed() {
        reasons += &format!("\n  - {}", Escaped(unconfirmed));
        flags.extend(unconfirmed.flags(proposal.capsule().approval(), terms));
    }
    Err(NeedsNaming::of(&reasons, flags).into())
}

/// Fails unless the operator lets a remote server be at `endpoint`, which is on this machine.
pub fn allow_private(endpoint: &capsule_host::policy::Endpoint, yes: bool) -> Result<()> {
    if !yes
        && terminal::confirm(&format!(
            "{endpoint} is on this machine or its own network. Let Capsule connect to it?"
        ))?
    {
        return Ok(());
    }
    Err(NeedsNaming::of(
        &format!("\n  - {endpoint} is on this machine or its own network"),
        [format!("--allow-private {endpoint}")].into(),
    )
    .into())
}

/// A failure that the same command would not have with more flags.
#[derive(Debug)]
pub struct NeedsNaming {
    pub message: String,
    pub flags: std::collections::BTreeSet<String>,
}

impl NeedsNaming {
    /// For what `--yes` does not confirm, each on a line of `reasons`.
    pub fn of(reasons: &str, flags: std::collections::BTreeSet<String>) -> Self {
        Self {
            message: format!(
                "--yes alone does not confirm this:{reasons}\nAnswer at a terminal without --yes, or name it:"
            ),
            flags,
        }
    }

    /// The message, which advises the command that `with_flags` makes.
    pub fn advising(&self, with_flags: impl FnOnce(Vec<String>) -> String) -> String {
        format!("{}\n  {}", self.message, with_flags(self.flags.iter().cloned().collect()))
    }
}

impl std::fmt::Display for NeedsNaming {
    fn fmt(&self, to: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        to.write_str(&self.advising(this_command_with))
    }
}

impl std::error::Error for NeedsNaming {}

/// Runs `fetch` until it has been allowed each address that its dependencies come from.
pub async fn fetching<T>(
    mut allowed: Vec<String>,
    yes: bool,
    fetch: impl AsyncFn(Vec<String>) -> Result<T, Error>,
) -> Result<T> {
    loop {
        let error = match terminal::unless_stopped(async { Ok(fetch(allowed.clone()).await) }).await? {
            Ok(fetched) => return Ok(fetched),
            Err(error) => error,
        };
        let (address, reason) = match &error {
            Error::Foreign { dependency, .. } => (
                &dependency.address,
                format!(
                    "Its installation failed without {}, which is not your registry",
                    Escaped(&dependency.address)
                ),
            ),
            Error::PrivateSource { origin } => {
                (origin, format!("Its source is at {}, on this machine or its own network", Escaped(origin)))
            }
            _ => return Err(error.into()),
        };
        if yes
            || allowed.contains(address)
            || !terminal::confirm(&format!("{reason}. Let it download from there?"))?
        {
            let flag = format!("--allow-fetch {}", shell_words([&**address]));
            bail!("{error}\nTo let it download from there:\n  {}", this_command_with([flag]));
        }
        allowed.push(address.clone());
    }
}

/// The command line of this process, with `flags` before any arguments for a server.
pub fn this_command_with(flags: impl IntoIterator<Item = String>) -> String {
    let words = std::env::args_os().skip(1).map(|word| shell_words([&*word.to_string_lossy()]));
    let mut words: Vec<_> = ["capsule".into()].into_iter().chain(words).collect();
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    words.splice(end..end, flags);
    Escaped(words.join(" ")).to_string()
}
