//! What `capsule uninstall` changes in the clients' files.

use std::path::Path;

use anyhow::{Context, Result};
use capsule_host::{Caller, Host};

use crate::clients::dsh;
use crate::clients::entry::list_served_capsules;
use crate::clients::file::ConfigFile;
use crate::clients::scan::{ClientEntry, ClientScan, scan_clients};
use crate::commands::connect;
use crate::commands::entry_changes::{EntryChange, RESTORATION_WARNING, format_list};
use crate::commands::import::originals::{Original, Originals};

pub struct ClientPlan<'a> {
    host: &'a Host,
    caller: &'a Caller,
    originals: Vec<Original>,
    scan: ClientScan,
}

impl<'a> ClientPlan<'a> {
    pub fn read(host: &'a Host, caller: &'a Caller) -> Result<Self> {
        let (originals, errors) = Originals::of(host).read_each()?;
        let mut scan = scan_clients(host, caller, originals.iter().map(Original::servers).collect());
        scan.errors.extend(errors);
        Ok(Self { host, caller, originals, scan })
    }

    pub fn is_empty(&self) -> bool {
        self.list_changes().is_empty() && self.scan.dsh_patches.is_empty() && self.scan.errors.is_empty()
    }

    /// Formats the changes, and the entries that start Capsule but are not changed.
    pub fn format_changes(&self) -> String {
        let changes = self.list_changes().into_iter().map(|change| change.to_string());
        let patches = self.scan.dsh_patches.iter().map(|patch| describe_disconnection(patch));
        let mut text = format_list("In the clients' files, this will:", changes.chain(patches));
        if !self.originals.is_empty() {
            text += &format!("{RESTORATION_WARNING}\n");
        }
        let manual_entries = self.scan.entries.iter().filter(|entry| !self.is_generated(entry));
        text + &format_list(
            "These entries start Capsule, but it has no record of writing them. Delete them yourself:",
            manual_entries.map(|entry| entry.servers.describe_entry(&entry.name)),
        )
    }

    pub fn has_dsh_profile(&self) -> bool {
        !self.scan.dsh_patches.is_empty()
    }

    /// Lists the reasons why the plan cannot be applied in full. Writes nothing.
    pub fn list_problems(&self) -> Vec<String> {
        self.collect_errors(EntryChange::validate, |patch| {
            ConfigFile::read(patch)?.edited(|text| self.disconnect_dsh(text)).map(drop)
        })
    }

    /// Applies every change that it can, and returns the errors of the others.
    pub fn apply(&self) -> Vec<String> {
        self.collect_errors(EntryChange::apply, |patch| {
            ConfigFile::update(patch, |text| self.disconnect_dsh(text))
        })
    }

    fn collect_errors<'plan>(
        &'plan self,
        visit_change: impl Fn(&EntryChange<'plan>, &Host) -> Result<()>,
        visit_patch: impl Fn(&Path) -> Result<()>,
    ) -> Vec<String> {
        let changes = self.list_changes();
        let change_results = changes
            .iter()
            .map(|change| visit_change(change, self.host).with_context(|| format!("cannot {change}")));
        let patch_results = self.scan.dsh_patches.iter().map(|patch| {
            visit_patch(patch).with_context(|| format!("cannot {}", describe_disconnection(patch)))
        });
        let errors: Vec<_> = change_results.chain(patch_results).filter_map(Result::err).collect();
        self.scan.errors.iter().chain(&errors).map(|error| format!("{error:#}")).collect()
    }

    fn list_changes(&self) -> Vec<EntryChange<'_>> {
        let has_original = |entry: &ClientEntry| self.originals.iter().any(|original| original.is_for(entry));
        let deleted =
            self.scan.entries.iter().filter(|entry| self.is_generated(entry) && !has_original(entry));
        // A renamed entry is identified by its original, so it is deleted before that is restored.
        deleted.map(EntryChange::Delete).chain(self.originals.iter().map(EntryChange::Restore)).collect()
    }

    /// Returns whether `connect` or `import` wrote `entry`, which the user may have renamed or copied since.
    fn is_generated(&self, entry: &ClientEntry) -> bool {
        let served = list_served_capsules(&entry.value);
        entry.name == connect::NAME
            || self.originals.iter().any(|original| original.is_for(entry) || served == [&*original.capsule])
    }

    fn disconnect_dsh(&self, text: &str) -> Result<String> {
        dsh::disconnect(self.host.state().programs(self.caller), text)
    }
}

fn describe_disconnection(patch: &Path) -> String {
    format!("disconnect DSH in {}", patch.display())
}
