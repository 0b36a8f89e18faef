//! The records of where `capsule connect` wrote, by which `capsule uninstall` finds those files from any directory.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use capsule_host::Folders;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::records::{get_record_path, write_record};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Connection {
    version: u32,
    pub file: PathBuf,
    /// The keys that lead to the table of servers. It is empty for a DSH patch file.
    pub table: Vec<String>,
}

impl Connection {
    pub fn new(file: &Path, table: &[String]) -> Self {
        Self { version: VERSION, file: file.to_owned(), table: table.to_vec() }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let parse_record = || {
            let record: Value = serde_json::from_slice(&fs::read(path)?)?;
            let version = &record["version"];
            ensure!(version == VERSION, "it has schema version {version}; this build supports {VERSION}");
            Ok(serde_json::from_value(record)?)
        };
        parse_record().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn save(&self, directories: &Folders) -> Result<()> {
        let path = self.record_path(directories);
        write_record(&path, self).with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn delete(&self, directories: &Folders) -> Result<()> {
        let path = self.record_path(directories);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot delete {}", path.display())),
        }
    }

    fn record_path(&self, directories: &Folders) -> PathBuf {
        let key = format!("{}\0{}", self.file.display(), self.table.join("\0"));
        get_record_path(&directories.connected(), &key)
    }
}
