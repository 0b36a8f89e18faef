//! The changes to clients' entries that `remove` and `uninstall` plan, show and apply.

use std::fmt;

use anyhow::{Result, ensure};
use capsule_host::Host;
use capsule_host::policy::{CapsuleName, Escaped};

use super::import::originals::{Original, Originals};
use crate::clients::entry;
use crate::clients::file::ConfigFile;
use crate::clients::scan::ClientEntry;

/// What a restoration means for the user, who must see this before consenting.
pub const RESTORATION_WARNING: &str =
    "A restored server runs without a sandbox again, with its tokens in the client's file.";

pub enum EntryChange<'a> {
    /// Writes an imported entry's original back, then deletes the saved copy.
    Restore(&'a Original),
    Delete(&'a ClientEntry),
    /// Removes one capsule from an entry that serves several.
    Exclude(&'a ClientEntry, &'a CapsuleName),
}

impl EntryChange<'_> {
    /// Fails if the change cannot be applied to the file as it is now. Writes nothing.
    pub fn validate(&self, host: &Host) -> Result<()> {
        let path = self.path();
        ensure!(
            path.parent().is_some_and(|directory| directory.is_dir()),
            "the directory of {} no longer exists",
            path.display()
        );
        let file = ConfigFile::read(path)?;
        let is_changed = file.edited(|text| self.edit_text(host, text))? != file.text;
        let is_read_only = path.metadata().is_ok_and(|metadata| metadata.permissions().readonly());
        ensure!(!(is_changed && is_read_only), "{} is read-only", path.display());
        Ok(())
    }

    pub fn apply(&self, host: &Host) -> Result<()> {
        self.validate(host)?;
        ConfigFile::update(self.path(), |text| self.edit_text(host, text))?;
        match self {
            Self::Restore(original) => Originals::of(host).forget(original),
            Self::Delete(_) | Self::Exclude(..) => Ok(()),
        }
    }

    fn path(&self) -> &std::path::Path {
        match self {
            Self::Restore(original) => &original.file,
            Self::Delete(entry) | Self::Exclude(entry, _) => &entry.servers.path,
        }
    }

    fn edit_text(&self, host: &Host, text: &str) -> Result<String> {
        let (ClientEntry { servers, name, value }, replacement) = match self {
            Self::Restore(original) => return original.restore_in_text(host, text),
            Self::Delete(target) => (target, None),
            Self::Exclude(target, capsule) => (target, Some(entry::without_capsule(&target.value, capsule))),
        };
        let entries = servers.entries(text)?;
        ensure!(
            entries.get(name).is_none_or(|current| current == value),
            "the entry `{name}` changed after it was read"
        );
        servers.set(text, name, replacement.as_ref())
    }
}

impl fmt::Display for EntryChange<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Restore(original) => write!(formatter, "restore {}", original.describe_location()),
            Self::Delete(entry) => write!(formatter, "delete {}", entry.servers.describe_entry(&entry.name)),
            Self::Exclude(entry, capsule) => {
                write!(
                    formatter,
                    "remove `--only {capsule}` from {}",
                    entry.servers.describe_entry(&entry.name)
                )
            }
        }
    }
}

/// Formats `items` as an escaped list under `heading`. Returns an empty string if there are none.
pub fn format_list<T: fmt::Display>(heading: &str, items: impl IntoIterator<Item = T>) -> String {
    let lines: String = items.into_iter().map(|item| format!("  - {}\n", Escaped(item))).collect();
    if lines.is_empty() { lines } else { format!("{heading}\n{lines}") }
}
