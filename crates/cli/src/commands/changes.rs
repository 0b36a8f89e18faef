//! `capsule changes`.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use capsule_host::policy::{Escaped, EscapedLines};
use capsule_host::{Caller, ChangeKind, ChangeRecord, FileChange, History, Host};
use jiff::Timestamp;
use serde_json::json;
use similar::TextDiff;

use super::audit;
use crate::arguments::{Format, Listing};
use crate::terminal;

/// How many of a call's files are named, unless all are asked for.
pub const MAX_LISTED_FILES: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    /// Only these calls, with all their files
    #[arg(value_name = "CALL")]
    calls: Vec<String>,
    /// Only this capsule's calls
    #[arg(long, value_name = "NAME")]
    capsule: Option<String>,
    /// Only calls since a time, a date or `today`, or for a span (10m, 2h, 3d)
    #[arg(long, value_name = "WHEN", value_parser = audit::moment)]
    since: Option<Timestamp>,
    /// Show what changed in each file
    #[arg(long, conflicts_with = "format")]
    diff: bool,
    #[command(flatten)]
    listing: Listing,
}

pub fn run(
    host: &Host,
    caller: &Caller,
    Options { calls, capsule, since, diff, listing }: &Options,
) -> Result<()> {
    let mut records = Vec::new();
    for record in host.changes().list_records(caller)? {
        match record {
            _ if Some(record.as_ref().map_or_else(|error| error.time, |record| record.time)) < *since => {
                break;
            }
            Ok(record) => records.push(record),
            Err(error) => eprintln!("warning: {}", Escaped(error)),
        }
    }
    records.retain(|record| {
        capsule.as_ref().is_none_or(|name| *name == record.header.capsule)
            && (calls.is_empty() || calls.contains(&record.id))
    });
    let (mut out, workspace, mut is_empty) =
        (BufWriter::new(io::stdout().lock()), &caller.workspace().path, true);
    for record in records.iter().rev() {
        let history = History::from_records([record]);
        let changes = history.list_changes();
        if changes.is_empty() && !record.is_undo() && history.describe_loss().is_none() {
            continue;
        }
        is_empty = false;
        if listing.format == Format::Json {
            terminal::print_json(&mut out, &format_json(record, &history, &changes))?;
            continue;
        }
        writeln!(out, "{}", format_heading(record, true))?;
        let limit = if *diff || !calls.is_empty() { usize::MAX } else { MAX_LISTED_FILES };
        for change in changes.iter().take(limit) {
            let (word, from) = describe_kind(change);
            let from =
                from.map(|from| format!(" (from {})", format_path(from, workspace))).unwrap_or_default();
            let modes =
                change.modes.map(|(old, new)| format!(" (mode {old:o} to {new:o})")).unwrap_or_default();
            writeln!(
                out,
                "  {word:8} {}{}{from}{modes}",
                format_path(&change.path, workspace),
                if change.is_directory { "/" } else { "" }
            )?;
            if *diff {
                write!(out, "{}", EscapedLines(format_diff(history.read_contents(change))))?;
            }
        }
        if changes.len() > limit {
            writeln!(out, "  and {} more; see `capsule changes {}`", changes.len() - limit, record.id)?;
        }
        history
            .describe_loss()
            .iter()
            .try_for_each(|reason| writeln!(out, "  It CANNOT BE UNDONE: {}", Escaped(reason)))?;
    }
    let is_filtered = capsule.is_some() || since.is_some() || !calls.is_empty();
    if is_empty {
        eprintln!(
            "No changes are recorded in the workspace {workspace:?}{}.",
            if is_filtered { " for those calls" } else { "" }
        );
    }
    Ok(out.flush()?)
}

/// A record's id, time, author and state.
pub fn format_heading(record: &ChangeRecord, shows_running: bool) -> String {
    const MAX_CALLS: usize = 4;
    let list = |all: &[String]| match all.split_at_checked(MAX_CALLS).filter(|(_, rest)| !rest.is_empty()) {
        Some((named, rest)) => format!("{} and {} more", named.join(", "), rest.len()),
        None => all.join(", "),
    };
    let what = match (record.is_undo(), record.calls.is_empty()) {
        (true, _) => format!("undo of {}", list(&record.header.undoes)),
        (false, true) => format!("{}: between calls", record.header.capsule),
        (false, false) => format!("{}: {}", record.header.capsule, list(&record.calls)),
    };
    let states = [
        (record.is_undone, "undone"),
        (record.is_running && shows_running, "running"),
        (record.is_interrupted_undo(), "interrupted"),
        (record.used_network, "used the network"),
    ];
    let states: String =
        states.iter().filter(|(is_so, _)| *is_so).map(|(_, state)| format!("  [{state}]")).collect();
    let time = record.time.to_zoned_datetime(jiff::tz::TimeZone::system());
    format!("{}  {}  {}{states}", record.id, time.strftime("%F %T"), Escaped(what))
}

/// `path` as it is written from `workspace`.
pub fn format_path(path: &Path, workspace: &Path) -> String {
    Escaped(path.strip_prefix(workspace).unwrap_or(path).display()).to_string()
}

fn describe_kind(change: &FileChange) -> (&'static str, Option<&Path>) {
    match &change.kind {
        ChangeKind::Created => ("created", None),
        ChangeKind::Modified => ("modified", None),
        ChangeKind::Deleted => ("deleted", None),
        ChangeKind::Moved(from) => ("moved", Some(from)),
    }
}

/// The hunks of a diff, indented so that no line of a file passes for one of the listing.
fn format_diff(contents: Option<[Vec<u8>; 2]>) -> String {
    let Some([before, after]) = contents else {
        return "    (too large to compare, or changed since)\n".into();
    };
    let is_text = |text: &&str| !text.contains('\0');
    let Some((old, new)) =
        str::from_utf8(&before).ok().filter(is_text).zip(str::from_utf8(&after).ok().filter(is_text))
    else {
        return format!("    (binary: {} bytes, then {})\n", before.len(), after.len());
    };
    let diff = TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(old, new);
    diff.unified_diff().to_string().lines().map(|line| format!("    {line}\n")).collect()
}

fn format_json(record: &ChangeRecord, history: &History, changes: &[FileChange]) -> String {
    let file = |change: &FileChange| json!({ "path": change.path.to_string_lossy(), "change": describe_kind(change).0, "from": describe_kind(change).1.map(Path::to_string_lossy) });
    json!({
        "id": record.id,
        "time": record.time,
        "capsule": record.header.capsule,
        "principal": record.header.principal,
        "calls": record.calls,
        "undoes": record.header.undoes,
        "undone": record.is_undone,
        "usedNetwork": record.used_network,
        "cannotUndo": history.describe_loss(),
        "files": changes.iter().map(file).collect::<Vec<_>>(),
    })
    .to_string()
}
