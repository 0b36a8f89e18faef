//! `capsule token`.

use std::io::{self, Write};

use anyhow::{Context, Result};
use capsule_host::policy::Escaped;
use capsule_host::{Caller, Host, Token};
use serde_json::json;

use crate::arguments::{Format, Listing};
use crate::terminal;

const MAX_LABEL_BYTES: usize = 200;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make a token for --principal and print it, this once
    Issue {
        /// A note of where it is used
        #[arg(long, value_name = "TEXT", value_parser = label)]
        label: Option<String>,
    },
    /// List every principal's tokens
    List(Listing),
    /// Revoke a token, and end its sessions and streams on every running server
    Revoke {
        /// Its id from `capsule token list`, or the token itself
        id: String,
    },
}

pub fn run(host: &Host, caller: &Caller, action: &Action) -> Result<()> {
    match action {
        Action::Issue { label } => {
            let (token, secret) = host.state().issue_token(caller, label.as_deref().unwrap_or_default())?;
            eprintln!("Issued token {} for {}. It cannot be shown again.", token.id(), token.principal);
            Ok(terminal::print_result(&secret)?)
        }
        Action::List(listing) => list(host.state().tokens()?.all(), listing.format),
        Action::Revoke { id } => {
            let id = Token::id_for(id.trim()).unwrap_or_else(|| id.trim().to_owned());
            let unknown =
                || format!("no token has the id `{}`; see `capsule token list`", Escaped::brief(&id));
            let token = host.state().revoke_token(caller, &id)?.with_context(unknown)?;
            eprintln!("Revoked token {id} of {}.", token.principal);
            Ok(())
        }
    }
}

fn list(tokens: &[Token], format: Format) -> Result<()> {
    let mut out = io::stdout().lock();
    if format == Format::Json {
        let row = |token: &Token| json!({ "id": token.id(), "principal": token.principal, "issued": token.issued, "label": token.label });
        let all: Vec<_> = tokens.iter().map(row).collect();
        return Ok(terminal::print_json(&mut out, &serde_json::to_string_pretty(&all)?)?);
    }
    if tokens.is_empty() {
        eprintln!("There are no tokens. Make one with `capsule token issue`.");
    }
    let width = tokens.iter().map(|token| token.principal.len()).max().unwrap_or_default();
    for token @ Token { principal, issued, label, .. } in tokens {
        let line = format!("{}  {principal:width$}  {issued:.0}  {}", token.id(), Escaped(label));
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

fn label(text: &str) -> Result<String, String> {
    let fits = text.len() <= MAX_LABEL_BYTES;
    fits.then(|| text.to_owned()).ok_or_else(|| format!("a label has at most {MAX_LABEL_BYTES} bytes"))
}
