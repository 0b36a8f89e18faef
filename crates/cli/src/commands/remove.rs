//! `capsule remove`: uninstalls a capsule, and deals with the clients' entries that start it.

use anyhow::{Context, Result, bail, ensure};
use capsule_host::policy::{CapsuleName, Escaped};
use capsule_host::{Caller, Error, Host};

use super::entry_changes::{EntryChange, RESTORATION_WARNING, format_list};
use super::import::originals::{Original, Originals};
use crate::clients::entry::list_served_capsules;
use crate::clients::scan::{ClientEntry, scan_clients};
use crate::{consent, terminal};

#[derive(clap::Args)]
pub struct Options {
    capsule: CapsuleName,
    /// Delete what it stored too
    #[arg(long)]
    purge: bool,
    /// What to do with the clients' entries that start it [default: ask, if it was imported]
    #[arg(long, value_enum, value_name = "ACTION")]
    entries: Option<EntryAction>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum EntryAction {
    /// Put back the imported originals, which run without a sandbox, and delete any other entries
    Restore,
    /// Delete the entries. With --purge, delete their saved originals too
    Delete,
    /// Change no entry, and keep the saved originals
    Keep,
}

pub fn run(host: &Host, caller: &Caller, options: &Options) -> Result<()> {
    let capsule = &options.capsule;
    // A damaged policy must fail the command before any client's file changes.
    let is_installed = host.catalog()?.policy().capsules.contains_key(capsule);
    let (mut originals, errors) = Originals::of(host).read_each()?;
    let scan = scan_clients(host, caller, originals.iter().map(Original::servers).collect());
    for error in errors.iter().chain(&scan.errors) {
        eprintln!("Not checked for entries that start {capsule}: {}", Escaped(format_args!("{error:#}")));
    }
    originals.retain(|original| original.capsule == *capsule);
    let mut entries = scan.entries;
    entries.retain(|entry| list_served_capsules(&entry.value).contains(&&**capsule));

    let action = match options.entries {
        Some(action) => action,
        None if originals.is_empty() || !(is_installed || options.purge) => EntryAction::Keep,
        None => choose_action(options, &entries, &originals)?,
    };
    let changes = plan_changes(action, capsule, &entries, &originals);
    for change in &changes {
        change.validate(host).with_context(|| format!("nothing was changed: cannot {change}"))?;
    }
    for change in &changes {
        change.apply(host).with_context(|| format!("{capsule} was not removed: cannot {change}"))?;
        eprintln!("Done: {}.", Escaped(change));
    }
    if action == EntryAction::Restore && !originals.is_empty() {
        eprintln!("{RESTORATION_WARNING}");
    }

    let result = match options.purge {
        true => host.operator().purge(caller, capsule),
        false => host.operator().remove(caller, capsule),
    };
    let discards_originals = options.purge && action == EntryAction::Delete && !originals.is_empty();
    match result {
        // An earlier `remove` left the entries.
        Err(Error::NotInstalled(_)) if !changes.is_empty() || discards_originals => {}
        result => result?,
    }
    for original in originals.iter().filter(|_| discards_originals) {
        Originals::of(host).forget(original)?;
        eprintln!("Deleted the saved original of {}.", Escaped(original.describe_location()));
    }
    match options.purge {
        true => eprintln!("Removed {capsule}, what it stored, and its undo records."),
        false => eprintln!(
            "Removed {capsule}. What it stored is kept; `capsule remove {capsule} --purge` deletes that."
        ),
    }
    if action == EntryAction::Keep && !entries.is_empty() {
        let heading = format!("These entries start {capsule}, and fail until it is installed again:");
        eprint!("{}", format_entries(&heading, &entries));
        let (purpose, action) = match originals.is_empty() {
            true => ("delete them", "delete"),
            false => ("restore the originals, which run without a sandbox", "restore"),
        };
        eprintln!("To {purpose}:\n  capsule remove {capsule} --entries {action}");
    }
    Ok(())
}

/// Asks what to do with an imported capsule's entries. Without a terminal they are kept, or `--purge` is refused.
fn choose_action(options: &Options, entries: &[ClientEntry], originals: &[Original]) -> Result<EntryAction> {
    let Options { capsule, purge, .. } = options;
    if !terminal::is_present() && !purge {
        return Ok(EntryAction::Keep);
    }
    eprint!("{}", format_entries(&format!("These entries start {capsule}:"), entries));
    let locations = originals.iter().map(Original::describe_location);
    eprintln!("{}{RESTORATION_WARNING}", format_list("Capsule has saved the originals of:", locations));
    ensure!(
        terminal::is_present(),
        "nothing was changed: {capsule} was imported, so --purge needs --entries. `--entries delete` deletes its \
         entries and their originals. To restore the originals:\n  {}",
        consent::this_command_with(["--entries restore".to_owned()])
    );
    let deleted = if *purge { "the entries and the originals" } else { "the entries" };
    let question = format!("Restore the originals (r), delete {deleted} (d), or keep both (k)? [r/d/k]");
    match terminal::ask(&question)?.unwrap_or_default().to_lowercase().as_str() {
        "r" | "restore" => Ok(EntryAction::Restore),
        "d" | "delete" => Ok(EntryAction::Delete),
        "k" | "keep" => Ok(EntryAction::Keep),
        _ => bail!("nothing was changed; answer r, d or k, or pass --entries"),
    }
}

fn plan_changes<'a>(
    action: EntryAction,
    capsule: &'a CapsuleName,
    entries: &'a [ClientEntry],
    originals: &'a [Original],
) -> Vec<EntryChange<'a>> {
    let restored = match action {
        EntryAction::Restore => originals,
        EntryAction::Delete => &[],
        EntryAction::Keep => return Vec::new(),
    };
    let remaining = entries.iter().filter(|entry| !restored.iter().any(|original| original.is_for(entry)));
    let deletions = remaining.map(|entry| {
        match list_served_capsules(&entry.value).iter().all(|served| **served == **capsule) {
            true => EntryChange::Delete(entry),
            false => EntryChange::Exclude(entry, capsule),
        }
    });
    restored.iter().map(EntryChange::Restore).chain(deletions).collect()
}

fn format_entries(heading: &str, entries: &[ClientEntry]) -> String {
    format_list(heading, entries.iter().map(|entry| entry.servers.describe_entry(&entry.name)))
}
