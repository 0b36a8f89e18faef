//! Reading `policy.toml`, noticing when it changes, and editing it in place.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use capsule_os::paths::real_path;
use capsule_policy::{Approval, CapsuleName, Policy};
use toml_edit::{DocumentMut, Table};

use crate::error::{Error, cannot};
use crate::state::files::{create_private, write_atomically};
use crate::state::folders::Folders;
use crate::state::snapshot::Snapshot;
use crate::state::toml_merge::merge_toml_table;

/// The policy as it was at one moment.
pub(crate) struct PolicyFile {
    pub policy: Policy,
    read: Snapshot,
}

impl PolicyFile {
    /// A missing file approves nothing.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let read = Snapshot::take(path)?;
        let policy = match read.exists() {
            true => Policy::parse(&path.to_string_lossy(), &read.bytes)?,
            false => Policy::default(),
        };
        Ok(Self { policy, read })
    }

    pub fn exists(&self) -> bool {
        self.read.exists()
    }

    /// Whether the file is still as it was read.
    pub fn is_current(&self) -> bool {
        self.read.is_current()
    }
}

/// The right to change the policy and the store, which one process has at a time.
pub(crate) struct PolicyEdit {
    _lock: File,
}

impl PolicyEdit {
    pub fn begin(folders: &Folders) -> Result<Self, Error> {
        let path = folders.lock("policy");
        create_private(path.parent().unwrap_or(&path))?;
        let lock = fs::OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
        Ok(Self { _lock: lock.and_then(|lock| lock.lock().map(|()| lock)).map_err(cannot("lock", &path))? })
    }

    /// Sets or removes one capsule's approval in `file`, which must have been read under this
    /// lock, and keeps everything else as the operator wrote it.
    pub fn commit(
        &self,
        file: &PolicyFile,
        name: &CapsuleName,
        approval: Option<&Approval>,
    ) -> Result<Policy, Error> {
        let edited = edit(&String::from_utf8_lossy(&file.read.bytes), name, approval);
        let text = edited.map_err(std::io::Error::other).map_err(cannot("edit", &file.read.path))?;
        let policy = Policy::parse(&file.read.path.to_string_lossy(), text.as_bytes())?;
        write_atomically(&real_path(&file.read.path), text.as_bytes(), |_| Ok(()))?;
        Ok(policy)
    }
}

fn edit(
    text: &str,
    name: &CapsuleName,
    approval: Option<&Approval>,
) -> Result<String, Box<dyn std::error::Error + Send + Sync>> {
    let mut document: DocumentMut = text.parse()?;
    document.entry("version").or_insert(toml_edit::value(Policy::VERSION));
    let capsules = document.entry("capsules").or_insert_with(|| {
        let mut table = Table::new();
        table.set_implicit(true);
        table.into()
    });
    let capsules = capsules.as_table_like_mut().ok_or("`capsules` is not a table")?;
    match approval {
        None => _ = capsules.remove(name),
        Some(approval) => {
            let own = capsules.entry(name).or_insert(toml_edit::table());
            merge_toml_table(
                own.as_table_like_mut().ok_or("a capsule is not a table")?,
                toml_edit::ser::to_document(approval)?.as_table(),
            );
        }
    }
    Ok(document.to_string())
}
