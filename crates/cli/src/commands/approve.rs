//! `capsule approve`: reviewing a change to a capsule that a DSH row lists.

use anyhow::{Result, ensure};
use capsule_host::policy::{CapsuleName, EscapedLines};
use capsule_host::{Caller, Host};
use similar::TextDiff;

use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// The row's `capsuleId`
    capsule: CapsuleName,
    /// Approve without asking
    #[arg(short, long)]
    yes: bool,
}

pub fn run(host: &Host, caller: &Caller, Args { capsule, yes }: Args) -> Result<()> {
    let changes = host.admission().pending_changes(&capsule)?;
    ensure!(
        !changes.is_empty(),
        "DSH has refused no change to `{capsule}`; an installed capsule is upgraded with `capsule add`"
    );
    for change in changes {
        let diff = TextDiff::from_lines(change.before(), change.after());
        eprintln!(
            "Changes to {capsule} since the approved version:\n{}",
            EscapedLines(diff.unified_diff().context_radius(3))
        );
        ensure!(
            yes || terminal::confirm("Approve them?")?,
            "the change is not approved; approve it at a terminal, or pass --yes"
        );
        host.admission().approve_change(caller, &change)?;
        eprintln!("Approved. DSH accepts {capsule} when it next starts.");
    }
    Ok(())
}
