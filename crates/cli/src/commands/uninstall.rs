//! `capsule uninstall`: restores the clients' entries, and only then deletes Capsule's state.

mod client_plan;

use anyhow::{Result, anyhow, ensure};
use capsule_host::policy::Escaped;
use capsule_host::{Caller, ExclusiveAccess, Host, StateInventory};

use self::client_plan::ClientPlan;
use super::entry_changes::format_list;
use crate::{consent, screen, terminal};

/// `CAPSULE_HOME` may be a directory with any number of other files.
const MAX_LISTED_PATHS: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    /// Proceed without asking
    #[arg(short, long)]
    yes: bool,
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Delete the state even if an entry cannot be restored. That entry's saved original is lost
    #[arg(long)]
    discard_unrestorable: bool,
    /// Leave Capsule's items in the desktop's keyring, such as when it cannot be reached
    #[arg(long)]
    keep_keyring: bool,
}

pub fn run(host: &Host, caller: &Caller, options: &Options) -> Result<()> {
    let directories = host.state().folders();
    let (plan, inventory) = (ClientPlan::read(host, caller)?, StateInventory::scan(directories)?);
    let (changes, problems) = (plan.format_changes(), plan.list_problems());
    let is_empty = plan.is_empty() && inventory.is_empty();
    let summary = match is_empty {
        true => format!("{changes}There is nothing to uninstall.\n"),
        false => changes.clone() + &format_state(host, &inventory, options),
    };
    let summary = summary + &format_list("These cannot be restored:", &problems);
    if options.dry_run {
        terminal::print_result(&summary)?;
        lock_state(host).err().iter().for_each(|error| eprintln!("{}", Escaped(error)));
        return Ok(());
    }
    eprint!("{summary}");
    if is_empty {
        return Ok(());
    }
    ensure!(problems.is_empty() || options.discard_unrestorable, create_refusal("nothing was changed"));
    // The lock is released while the question is open, so that other commands are still detected afterwards.
    drop(lock_state(host)?);
    ensure!(
        options.yes || terminal::confirm("Uninstall?")?,
        "nothing was changed; agree at a terminal, or pass --yes"
    );
    let access = lock_state(host)?;
    let plan = ClientPlan::read(host, caller)?;
    ensure!(
        plan.format_changes() == changes,
        "nothing was changed: the clients' entries differ from those shown; run this command again"
    );

    let failures = plan.apply();
    eprint!("{}", format_list("Not restored:", &failures));
    ensure!(failures.is_empty() || options.discard_unrestorable, create_refusal("no state was deleted"));
    delete_state(host, &access, options)?;
    eprintln!("Uninstalled. Restart any client that is running.");
    if plan.has_dsh_profile() {
        eprintln!("DSH still has the dsh-capsule bundle. Remove it before you delete the program.");
    }
    if let Ok(program) = std::env::current_exe() {
        eprintln!(
            "The program remains at {}; remove it the way you installed it.",
            Escaped(program.display())
        );
    }
    Ok(())
}

fn lock_state(host: &Host) -> Result<ExclusiveAccess<'_>> {
    host.state().lock_exclusively().map_err(|error| {
        anyhow!(
            "{error}. Nothing was changed; close the clients that run Capsule, then run this command again"
        )
    })
}

fn delete_state(host: &Host, access: &ExclusiveAccess<'_>, options: &Options) -> Result<()> {
    let directories = host.state().folders();
    let inventory = StateInventory::scan(directories)?;
    if !options.keep_keyring {
        inventory.delete_keyring_items(access).map_err(|error| {
            let command = consent::this_command_with(["--keep-keyring".to_owned()]);
            anyhow!("{error}\nNo file was deleted. Run this in your desktop session, or leave the items:\n  {command}")
        })?;
    }
    inventory.delete_files(access).map_err(|error| anyhow!("{error}\nRun this command again to finish."))
}

fn create_refusal(outcome: &str) -> String {
    format!(
        "{outcome}, because not every entry can be restored. Fix the causes above and run this command again, or \
         discard those entries' originals:\n  {}",
        consent::this_command_with(["--discard-unrestorable".to_owned()])
    )
}

fn format_state(host: &Host, inventory: &StateInventory, options: &Options) -> String {
    if inventory.is_empty() {
        return String::new();
    }
    let capsules = match host.catalog() {
        Ok(catalog) if catalog.policy().capsules.is_empty() => "the policy".to_owned(),
        Ok(catalog) => {
            format!("the policy, and the capsules {}", screen::joined(catalog.policy().capsules.keys()))
        }
        Err(_) => "the policy, which cannot be read, and every installed capsule".to_owned(),
    };
    let secrets = if options.keep_keyring { "except those in the keyring" } else { "in the keyring too" };
    let roots = screen::joined(inventory.existing_roots().iter().map(|root| Escaped(root.display())));
    let deleted = [
        &capsules,
        "the capsules' stored data: homes, private directories and key-value stores",
        &format!("secrets and logins, {secrets}"),
        "the undo journal, so earlier changes to your files can no longer be undone",
        "the audit log, tokens, identities and caches",
    ];
    let mut paths = inventory.retained_paths().to_vec();
    paths.sort();
    let homes =
        inventory.relocated_homes().iter().map(|home| format!("{} (a relocated home)", home.display()));
    let listed = paths.iter().take(MAX_LISTED_PATHS).map(|path| path.display().to_string());
    let remainder =
        (paths.len() > MAX_LISTED_PATHS).then(|| format!("{} more", paths.len() - MAX_LISTED_PATHS));
    format_list(&format!("This will permanently delete, from {roots}:"), deleted)
        + &format_list("These will be kept, because they may be yours:", homes.chain(listed).chain(remainder))
}
