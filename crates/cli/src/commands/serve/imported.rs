//! Which capsules a client reaches through an imported entry.
//!
//! A client's allow and deny rules name an entry and a tool. They match only while the tool keeps its name under
//! that entry, and while no other entry of the client offers it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use capsule_host::policy::{CapsuleName, Escaped, EscapedLines};
use capsule_host::{Caller, Host};
use parking_lot::Mutex;

use crate::clients::entry::list_served_capsules;
use crate::clients::records::list_records;
use crate::clients::scan::scan_clients;
use crate::clients::servers::Servers;
use crate::commands::import::originals::{Original, Originals};

/// A set of imported capsules, which is computed again whenever an entry is imported or restored.
pub struct ImportedCapsules {
    host: Arc<Host>,
    caller: Caller,
    list_capsules: fn(&Host, &Caller) -> BTreeSet<CapsuleName>,
    /// The paths of the import records, and the set that was computed from them.
    cache: Mutex<(Vec<PathBuf>, BTreeSet<CapsuleName>)>,
}

impl ImportedCapsules {
    pub fn new(
        host: &Arc<Host>,
        caller: &Caller,
        list_capsules: fn(&Host, &Caller) -> BTreeSet<CapsuleName>,
    ) -> Self {
        Self { host: host.clone(), caller: caller.clone(), list_capsules, cache: Mutex::default() }
    }

    pub fn contains(&self, name: &CapsuleName) -> bool {
        let mut cache = self.cache.lock();
        if let Ok(records) = list_records(&self.host.state().folders().imported())
            && records != cache.0
        {
            *cache = (records, (self.list_capsules)(&self.host, &self.caller));
        }
        cache.1.contains(name)
    }
}

/// Lists the capsules that an imported entry starts, except those that an earlier release's entry starts too.
pub fn list_capsules_with_original_names(host: &Host, _: &Caller) -> BTreeSet<CapsuleName> {
    let originals = list_current_originals(host);
    let list_capsules = |keeps_tool_names: bool| -> BTreeSet<_> {
        let selected = originals.iter().filter(|original| original.keeps_tool_names == keeps_tool_names);
        selected.map(|original| original.capsule.clone()).collect()
    };
    &list_capsules(true) - &list_capsules(false)
}

/// Returns a line for each entry of an earlier release whose tools do not have their server's own names.
pub fn list_reimport_advice(host: &Host) -> Vec<String> {
    let format_advice = |original: &Original| {
        format!(
            "An earlier release imported {} and renamed its tools, so the client's rules for their original names do not \
             match. To restore those names, run `capsule import` with --undo for that entry, then import it again.",
            Escaped(original.describe_location())
        )
    };
    list_current_originals(host)
        .iter()
        .filter(|original| original.has_renamed_tools(host))
        .map(format_advice)
        .collect()
}

/// Lists the capsules that an imported entry starts, in a client that also has an entry for all capsules.
pub fn list_duplicated_capsules(host: &Host, caller: &Caller) -> BTreeSet<CapsuleName> {
    let originals = list_current_originals(host);
    if originals.is_empty() {
        return BTreeSet::new();
    }
    let scan = scan_clients(host, caller, originals.iter().map(Original::servers).collect());
    let connections: Vec<_> =
        scan.entries.iter().filter(|entry| list_served_capsules(&entry.value).is_empty()).collect();
    // A file that cannot be read may hold such an entry.
    let is_duplicated = |original: &Original| {
        !scan.errors.is_empty()
            || connections.iter().any(|entry| may_share_client(&entry.servers, &original.servers()))
    };
    originals.into_iter().filter(is_duplicated).map(|original| original.capsule).collect()
}

/// Lists the originals whose replacement the user has not deleted.
fn list_current_originals(host: &Host) -> Vec<Original> {
    let (mut originals, errors) =
        Originals::of(host).read_each().unwrap_or_else(|error| (Vec::new(), vec![error]));
    errors.iter().for_each(|error| tracing::warn!("{}", EscapedLines(format_args!("{error:#}"))));
    originals.retain(|original| {
        original.servers().read().ok().is_none_or(|entries| entries.contains_key(&original.name))
    });
    originals
}

/// Returns whether one client may read both tables. Claude Code and Cursor use the same key, and differ in their
/// files' names, unless a symlink hides those.
fn may_share_client(first: &Servers, second: &Servers) -> bool {
    let is_cursor = |servers: &Servers| servers.path.ends_with(".cursor/mcp.json");
    let is_claude_code =
        |servers: &Servers| [".claude.json", ".mcp.json"].iter().any(|name| servers.path.ends_with(name));
    first.table.last() == second.table.last()
        && !(is_cursor(first) && is_claude_code(second))
        && !(is_cursor(second) && is_claude_code(first))
}
