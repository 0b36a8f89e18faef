//! `capsule identity`.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use capsule_host::identity::{Account, Answer, Query};
use capsule_host::policy::Escaped;
use capsule_host::{Caller, Host};
use serde_json::json;

use crate::arguments::{Format, Listing};
use crate::terminal;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Add a user. One whose name is a valid principal has that principal
    #[command(alias = "create")]
    CreateUser { name: String },
    /// Make an account a user's
    Link {
        #[command(flatten)]
        account: Named,
        /// The user's name or id
        user: String,
    },
    /// Free an account
    Unlink(Named),
    /// Print the user behind an account
    Resolve(Named),
    /// Print a user's accounts
    #[command(alias = "links")]
    ListLinks {
        /// The user's name or id
        user: String,
    },
    /// List every user, with their accounts
    List(Listing),
}

#[derive(clap::Args)]
pub struct Named {
    /// Such as telegram
    platform: String,
    /// The account's id there
    #[arg(allow_negative_numbers = true)]
    id: String,
}

pub fn run(host: &Host, caller: &Caller, action: Action) -> Result<()> {
    let account = |Named { platform, id }| Account { platform, id };
    let query = match action {
        Action::CreateUser { name } => Query::CreateUser { name },
        Action::Link { account: named, user } => Query::Link { account: account(named), user },
        Action::Unlink(named) => Query::Unlink(account(named)),
        Action::Resolve(named) => Query::Resolve(account(named)),
        Action::ListLinks { user } => Query::ListLinks { user },
        Action::List(listing) => return list(host, listing.format),
    };
    match host.state().identity(caller, &query)? {
        Answer::User(None) | Answer::Unlinked(false) => {
            bail!("`{}` is nobody's account", Escaped(query.label().1))
        }
        Answer::Unlinked(true) => Ok(()),
        answer => terminal::print_json(&mut io::stdout().lock(), &serde_json::to_string(&answer)?)
            .context("cannot print"),
    }
}

fn list(host: &Host, format: Format) -> Result<()> {
    let (users, mut out) = (host.state().users()?, io::stdout().lock());
    if format == Format::Json {
        let all: Vec<_> = users.iter().map(|(user, links)| json!({ "user": user, "links": links })).collect();
        return Ok(terminal::print_json(&mut out, &serde_json::to_string_pretty(&all)?)?);
    }
    for (user, links) in users {
        let links: Vec<_> = links.iter().map(ToString::to_string).collect();
        writeln!(
            out,
            "{}  {}  principal: {}  accounts: {}",
            user.id,
            Escaped(user.name),
            user.principal,
            Escaped(links.join(", "))
        )?;
    }
    Ok(())
}
