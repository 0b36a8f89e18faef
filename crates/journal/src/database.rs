//! The files that make up one SQLite or DuckDB database. Restoring some of them without the others corrupts it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// SQLite rebuilds this file from the write-ahead log, so it holds no data of its own.
const INDEX_SUFFIX: &str = "-shm";
const COMPANION_SUFFIXES: [&str; 6] =
    ["-wal", "-journal", INDEX_SUFFIX, ".wal", ".wal.checkpoint", ".wal.recovery"];

/// The database that `path` would be a companion file of, or else `path`.
pub(crate) fn get_main_path(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    let main = COMPANION_SUFFIXES.iter().find_map(|suffix| bytes.strip_suffix(suffix.as_bytes()));
    main.filter(|main| !main.ends_with(b"/")).map_or(path, |main| OsStr::from_bytes(main).as_ref())
}

/// The other paths of the database that `path` would belong to. They need not exist.
pub(crate) fn list_related_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    let main = get_main_path(path).as_os_str();
    let paths = [""]
        .into_iter()
        .chain(COMPANION_SUFFIXES)
        .map(move |suffix| [main, suffix.as_ref()].join(OsStr::new("")));
    paths.filter(move |related| related != path.as_os_str()).map(PathBuf::from)
}

/// As [`list_related_paths`], without the shared-memory index.
pub(crate) fn list_related_data_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    list_related_paths(path).filter(|related| !is_shared_memory_index(related))
}

/// Even a query that only reads writes to this file.
pub(crate) fn is_shared_memory_index(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(INDEX_SUFFIX.as_bytes())
}
