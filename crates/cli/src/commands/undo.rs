//! `capsule undo`.

use anyhow::{Result, ensure};
use capsule_host::policy::Escaped;
use capsule_host::{Caller, ChangeKind, Host, Undo, UndoPlan, UndoTarget};
use jiff::Timestamp;

use super::audit;
use super::changes::{MAX_LISTED_FILES, format_heading, format_path};
use crate::terminal;

#[derive(clap::Args)]
pub struct Options {
    /// These calls, by their ids in `capsule changes` [default: the last one]
    #[arg(value_name = "CALL")]
    calls: Vec<String>,
    /// Every call since a time, a date or `today`, or for a span (10m, 2h, 3d)
    #[arg(long, value_name = "WHEN", value_parser = audit::moment, conflicts_with = "calls")]
    since: Option<Timestamp>,
    /// Show all that it would do, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Undo without asking
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(
    host: &Host,
    caller: &Caller,
    Options { calls, since, dry_run, yes }: Options,
) -> Result<()> {
    let target = match since {
        Some(time) => UndoTarget::Since(time),
        None if calls.is_empty() => UndoTarget::Last,
        None => UndoTarget::Named(calls),
    };
    let undo = host.changes().plan(caller, &target).await?;
    if dry_run {
        return Ok(terminal::print_result(&format_undo(&undo, caller, usize::MAX))?);
    }
    eprint!("{}", format_undo(&undo, caller, MAX_LISTED_FILES));
    ensure!(yes || terminal::confirm("Undo it?")?, "nothing is undone; answer at a terminal, or pass --yes");
    let displayed_lines = format_plan(&undo.plan, caller, usize::MAX);
    let outcome = host.changes().undo(caller, undo).await?;
    let mut new_lines = format_plan(&outcome.plan, caller, usize::MAX);
    let displayed_lines = std::collections::HashSet::<String>::from_iter(displayed_lines);
    new_lines.retain(|line| !displayed_lines.contains(line) && line.starts_with(' '));
    if !new_lines.is_empty() {
        eprintln!("Because of what was written meanwhile, this was included too:\n{}", new_lines.join("\n"));
    }
    let summary = if outcome.plan.excluded_paths().next().is_some() {
        "Undone, except what is left out"
    } else {
        "Undone"
    };
    match outcome.is_irreversible {
        true => {
            eprintln!(
                "{summary}. The journal had no capacity for what this removed, so it cannot be taken back."
            )
        }
        false => eprintln!("{summary}. To take that back, run: capsule undo {}", outcome.id),
    }
    if outcome.plan.interrupted.is_some() && !matches!(target, UndoTarget::Last) {
        eprintln!("That was the interrupted undo alone. Run this command again for any calls that are left.");
    }
    Ok(())
}

/// The screen for `undo`, with up to `limit` records and as many files.
fn format_undo(undo: &Undo, caller: &Caller, limit: usize) -> String {
    let Undo { plan, capsules_to_stop } = undo;
    let mut lines = format_plan(plan, caller, limit);
    for capsule in capsules_to_stop {
        lines.push(format!(
            "{} uses these files, so it is stopped first. What it saves as it exits is undone too.",
            Escaped(capsule)
        ));
    }
    if plan.records.iter().any(|record| record.used_network) {
        lines.push("The network was used too, and NOTHING THAT WAS SENT IS UNDONE.".into());
    }
    lines.extend(
        plan.may_be_irreversible
            .then(|| "This undo may be too large to be taken back (maxUndoBytes).".into()),
    );
    lines.join("\n") + "\n"
}

fn format_plan(plan: &UndoPlan, caller: &Caller, limit: usize) -> Vec<String> {
    let format_path = |path| format_path(path, &caller.workspace().path);
    let format_overflow = |count: usize| {
        (count > limit).then(|| format!("  and {} more; --dry-run lists them all", count - limit))
    };
    let mut lines = vec![
        if plan.interrupted.is_some() { "Finishing the interrupted undo of:" } else { "Undoing:" }.to_owned(),
    ];
    lines
        .extend(plan.records.iter().take(limit).map(|record| format!("  {}", format_heading(record, false))));
    lines.extend(format_overflow(plan.records.len()));
    lines.push("It will:".into());
    let mut changes = plan.history().list_changes();
    changes.retain(|change| !change.is_staging_file());
    lines.extend(changes.iter().take(limit).map(|change| match &change.kind {
        ChangeKind::Created => format!("  delete   {}", format_path(&change.path)),
        ChangeKind::Modified => format!("  restore  {}", format_path(&change.path)),
        ChangeKind::Deleted => format!("  recreate {}", format_path(&change.path)),
        ChangeKind::Moved(from) => {
            format!("  move     {} back to {}", format_path(&change.path), format_path(from))
        }
    }));
    lines.extend(format_overflow(changes.len()));
    lines.extend(changes.is_empty().then(|| "  change no file".into()));
    let excluded_paths: Vec<_> = plan.excluded_paths().collect();
    if !excluded_paths.is_empty() {
        lines.push("These are regenerable or the tool's own, and have changed since or are no longer in the journal:".into());
        lines.extend(
            excluded_paths.iter().take(limit).map(|path| format!("  left out {}", format_path(path))),
        );
        lines.extend(format_overflow(excluded_paths.len()));
    }
    lines
}
