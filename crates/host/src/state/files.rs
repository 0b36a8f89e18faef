//! Reading and writing the files of the state folder.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use crate::error::{Error, cannot};

pub(crate) fn create_private(folder: &Path) -> Result<(), Error> {
    capsule_os::paths::create_private(folder).map_err(cannot("create", folder))
}

/// The version is read first, since a newer file may have any shape.
pub(crate) fn parse_versioned<T: serde::de::DeserializeOwned>(
    bytes: &[u8],
    known: u32,
) -> std::io::Result<T> {
    #[derive(serde::Deserialize)]
    struct Head {
        version: u32,
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    match serde_json::from_slice::<Head>(bytes)?.version == known {
        true => Ok(serde_json::from_slice(bytes)?),
        false => Err(std::io::Error::other("it was written by a newer Capsule")),
    }
}

pub(crate) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<(), Error> {
    write_atomically(path, &serde_json::to_vec_pretty(value).map_err(cannot("write", path))?, |_| Ok(()))
}

/// Replaces `path` so that a crash leaves either the old content or the new. `finish` sees the
/// written file before it takes the name.
pub(crate) fn write_atomically(
    path: &Path,
    bytes: &[u8],
    finish: impl FnOnce(&fs::File) -> std::io::Result<()>,
) -> Result<(), Error> {
    let folder = path.parent().unwrap_or(Path::new("/"));
    create_private(folder)?;
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        finish(file.as_file())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        fs::File::open(folder)?.sync_all()
    };
    write().map_err(cannot("write", path))
}

/// The JSON file at `path` in the format version `known`, or `None` if there is none.
pub(crate) fn read_versioned<T: serde::de::DeserializeOwned>(
    path: &Path,
    known: u32,
) -> Result<Option<T>, Error> {
    match fs::read(path).and_then(|bytes| parse_versioned(&bytes, known)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => file.map(Some).map_err(cannot("read", path)),
    }
}
