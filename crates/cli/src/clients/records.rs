//! A private directory of JSON records, with one file for each so that concurrent writers lose nothing.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use capsule_host::policy::Digest;
use serde::Serialize;

/// Returns the path of the record with `key`.
pub fn get_record_path(directory: &Path, key: &str) -> PathBuf {
    directory.join(format!("{:.32}.json", Digest::of(key)))
}

/// Lists the records in `directory`, which need not exist and may hold other files.
pub fn list_records(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        entries => entries.and_then(Iterator::collect::<std::io::Result<Vec<_>>>),
    };
    let is_record = |path: &PathBuf| {
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json"));
        stem.is_some_and(|stem| stem.len() == 32 && stem.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    let entries = entries.with_context(|| format!("cannot read {}", directory.display()))?;
    Ok(entries.iter().map(fs::DirEntry::path).filter(is_record).collect())
}

/// Writes `record` to `path` atomically, and returns once it is durable.
pub fn write_record(path: &Path, record: &impl Serialize) -> std::io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    capsule_os::paths::create_private(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&serde_json::to_vec_pretty(record)?)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    fs::File::open(directory)?.sync_all()
}
