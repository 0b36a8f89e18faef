//! Checks that no process is writing the files that an undo would change.

use std::collections::HashMap;
use std::path::PathBuf;

use capsule_os::open_files::{find_holders, has_writer, is_locked};

use crate::database::list_related_paths;
use crate::error::UndoError;
use crate::history::History;
use crate::inode::{FileId, Handle, Stat, open_for_reading, open_path, walk_files};

/// The regular files that an undo changes, moves or deletes, with the other files of their databases.
pub(crate) struct AffectedFiles(pub HashMap<FileId, PathBuf>);

impl AffectedFiles {
    pub fn collect<'a>(history: &'a History, other_links: impl Iterator<Item = &'a PathBuf>) -> Self {
        let current = history.by_current_path.keys().chain(other_links).cloned();
        let original = history.by_original_path.keys().filter_map(|path| history.map_entry_to_current(path));
        let named = current
            .chain(original)
            .flat_map(|path| list_related_paths(&path).collect::<Vec<_>>().into_iter().chain([path]));
        let named = named.filter_map(|path| Stat::from_path(&path).ok().map(|stat| (path, stat)));
        let moved_directories = history.iter_current().filter(|(_, name, file)| {
            file.last.is_directory() && name.original_path.is_some() && !history.is_unmoved(name)
        });
        let moved = moved_directories.flat_map(|(path, ..)| walk_files(path).flatten());
        Self(
            named
                .chain(moved)
                .filter(|(_, stat)| stat.is_regular_file())
                .map(|(path, stat)| (stat.id, path))
                .collect(),
        )
    }

    /// Fails if a process that `/proc` shows, other than `ignored_pids`, has one open for writing or locked.
    pub fn ensure_no_visible_holder(&self, ignored_pids: &[u32]) -> Result<(), UndoError> {
        let holders = find_holders(&self.0.keys().copied().collect());
        match holders.into_iter().find(|holder| !ignored_pids.contains(&holder.pid)) {
            Some(holder) => Err(UndoError::InUse {
                path: self.0[&holder.file_id].clone(),
                process: format!("process {} ({})", holder.pid, holder.process_name),
            }),
            None => Ok(()),
        }
    }

    /// Fails if any process has one open for writing, mapped for writing, or locked.
    pub fn ensure_unused(&self) -> Result<(), UndoError> {
        self.ensure_no_visible_holder(&[])?;
        match self.0.values().find(|path| open_path(path).is_ok_and(|handle| is_in_use(&handle))) {
            Some(path) => Err(UndoError::InUse { path: path.clone(), process: "another process".into() }),
            None => Ok(()),
        }
    }
}

/// Whether any process has the regular file `handle` open for writing, mapped for writing, or locked.
pub(crate) fn is_in_use(handle: &Handle) -> bool {
    open_for_reading(handle).is_ok_and(|file| has_writer(&file) || is_locked(&file))
}
