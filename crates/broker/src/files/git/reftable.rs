//! Protects the reflogs of a repository that stores its refs in reftables: that of `HEAD` is append-only, and no
//! message is overwritten with its masked form.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use capsule_policy::gate::Access;
use capsule_policy::protected::git::{REFTABLE_LIST, is_reftable_name};
use rustix::io::Errno;

use super::{mask_logins, read_text};
use crate::files::file::ONLY_GROWS;
use crate::files::never;
use crate::git::reftable::{LogEntry, Reftable};
use crate::{Broker, Refusal};

/// Reflog entries by update index and ref name.
type Reflogs = BTreeMap<(u64, Vec<u8>), LogEntry>;

impl Broker {
    /// Fails unless the tables in `new_list` have every entry for `HEAD` that those in the file `list_path` have,
    /// and replace no message with its masked form.
    pub(super) fn check_reftable_list(&self, list_path: &Path, new_list: &[u8]) -> Result<(), Refusal> {
        let old_list = read_text(&self.node(list_path)?)?;
        let (old_entries, new_entries) =
            (self.read_reflogs(list_path, &old_list)?, self.read_reflogs(list_path, new_list)?);
        let changed_entries = old_entries.iter().filter(|(key, old)| new_entries.get(*key) != Some(*old));
        for ((index, ref_name), old) in changed_entries {
            self.live()?;
            // Renaming a branch copies its entries to the new name, with the same update indexes.
            let mut copies =
                new_entries.range((*index, Vec::new())..).take_while(|((other, _), _)| other == index);
            if copies.any(|(_, new)| is_masked_copy(&new.message, &old.message)) {
                let reason = "it would overwrite a reflog message with its masked form; run this git command outside the cell";
                return Err(never(Access::MoveTo, list_path, reason));
            }
            if ref_name == b"HEAD" {
                return Err(never(Access::MoveTo, list_path, ONLY_GROWS));
            }
        }
        Ok(())
    }

    /// Fails with `EEXIST` if `path` is the lock file of a table with masked messages. Git then leaves that table
    /// out of an automatic compaction, whereas any other error would fail the command that triggered it.
    pub(in crate::files) fn check_reftable_lock(&self, path: &Path) -> Result<(), Refusal> {
        let table_name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".lock"));
        let table = table_name
            .filter(|name| is_reftable_name(name))
            .map(|name| self.node(&path.with_file_name(name)));
        let Some(Ok(table)) = table else { return Ok(()) };
        match Reftable::parse(&read_text(&table)?)?.mask_messages(mask_logins)? {
            Some(_) => Err(Errno::EXIST.into()),
            None => Ok(()),
        }
    }

    /// Fails if the table `path` is listed. The list cannot be replaced until the returned lock is dropped.
    pub(in crate::files) fn lock_unlisted_reftable(&self, path: &Path) -> Result<fs::File, Refusal> {
        let list_path = path.with_file_name(REFTABLE_LIST);
        let lock = self.lock_paths(std::slice::from_ref(&list_path))?;
        let list = read_text(&self.node(&list_path)?)?;
        let name = capsule_policy::protected::fold(path.file_name().unwrap_or_default());
        match list.split(|byte| *byte == b'\n').any(|listed| listed == name.as_bytes()) {
            true => Err(never(Access::Delete, path, "a reftable is not deleted while tables.list names it")),
            false => Ok(lock),
        }
    }

    /// Returns the merged reflogs of the tables in `list`.
    fn read_reflogs(&self, list_path: &Path, list: &[u8]) -> Result<Reflogs, Refusal> {
        let mut entries = BTreeMap::new();
        for name in str::from_utf8(list).map_err(|_| Errno::INVAL)?.split_terminator('\n') {
            self.live()?;
            if !is_reftable_name(name) {
                return Err(never(Access::MoveTo, list_path, "tables.list may name only finished reftables"));
            }
            let bytes = read_text(&self.node(&list_path.with_file_name(name))?)?;
            for (key, entry) in Reftable::parse(&bytes)?.list_log_records() {
                match entry {
                    Some(entry) => entries.insert(key, entry),
                    None => entries.remove(&key),
                };
            }
        }
        Ok(entries)
    }
}

/// Whether `message` is `original` with asterisks in place of some of its bytes.
fn is_masked_copy(message: &[u8], original: &[u8]) -> bool {
    message.len() == original.len()
        && message != original
        && message.iter().zip(original).all(|(byte, original_byte)| byte == original_byte || *byte == b'*')
}
