//! Where a trial keeps its data.

use std::fs::{self, File};
use std::path::Path;

use tempfile::TempDir;

use crate::error::{Error, cannot};
use crate::state::files::create_private;

/// A folder that is deleted when this is dropped or, if its process was killed, by the next one.
pub(crate) struct Scratch {
    folder: TempDir,
    _in_use: File,
}

impl Scratch {
    pub fn new(parent: &Path) -> Result<Self, Error> {
        create_private(parent)?;
        let create = || {
            // Held while sweeping and creating, so that a folder is never swept before it is locked.
            let alone = File::open(parent)?;
            alone.lock()?;
            // With `CAPSULE_HOME`, `parent` may also hold the user's files.
            let is_temporary =
                |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".tmp");
            for left in fs::read_dir(parent)?.flatten().filter(is_temporary).map(|entry| entry.path()) {
                if File::open(&left).is_ok_and(|folder| folder.try_lock().is_ok()) {
                    _ = fs::remove_dir_all(left);
                }
            }
            let folder = TempDir::new_in(parent)?;
            let in_use = File::open(folder.path())?;
            in_use.lock()?;
            std::io::Result::Ok(Self { folder, _in_use: in_use })
        };
        create().map_err(cannot("create a folder in", parent))
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}
