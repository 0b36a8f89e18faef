//! Finds the paths that have changed since a history ended.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::ErrorKind;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

use crate::content::checksum_bytes;
use crate::database::list_related_data_paths;
use crate::equivalence::{is_equivalent, is_git_index};
use crate::error::Conflict;
use crate::history::{FileHistory, History};
use crate::inode::{FileId, Stat, open_path, read_content};

/// The result of comparing a history with the disk.
#[derive(Default)]
pub(crate) struct Comparison {
    pub conflicts: BTreeMap<PathBuf, Conflict>,
    /// The metadata of each file that matched, which an undo checks again before it changes that file.
    pub verified_files: HashMap<FileId, Stat>,
}

/// `other_links` is the result of [`find_other_links`].
pub(crate) fn compare_with_disk(history: &History, other_links: &HashMap<usize, PathBuf>) -> Comparison {
    let mut comparison = Comparison::default();
    comparison
        .conflicts
        .extend(history.interleaved_paths.iter().map(|path| (path.clone(), Conflict::Interleaved)));
    for (index, path) in other_links {
        comparison.check_file(history, path, &history.files[*index]);
    }
    for (path, name, file) in history.iter_current() {
        if !file.last.is_directory() || file.needs_restoring() || !history.is_unmoved(name) {
            comparison.check_file(history, path, file);
        }
        if file.last.is_directory() && name.original_path.is_none() {
            let entries = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            comparison.conflicts.extend(
                entries.filter(|path| !history.is_removed_by_undo(path)).map(|path| (path, Conflict::Added)),
            );
        }
    }
    for (original_path, ..) in history.iter_original().filter(|(_, name, _)| !history.is_unmoved(name)) {
        let Some(path) = history.map_entry_to_current(original_path) else { continue };
        let parent = path.parent().unwrap_or(&path);
        if !open_path(parent).and_then(Stat::from_handle).is_ok_and(|stat| stat.is_directory()) {
            comparison.conflicts.insert(parent.into(), Conflict::NotADirectory);
        } else if Stat::from_path(&path).is_ok() && !history.is_removed_by_undo(&path) {
            comparison.conflicts.insert(path, Conflict::Occupied);
        }
    }
    for path in list_database_conflicts(history) {
        comparison.conflicts.entry(path).or_insert(Conflict::DatabaseFile);
    }
    comparison
}

impl Comparison {
    /// Checks that `path` holds `file` as the last step left it.
    fn check_file(&mut self, history: &History, path: &Path, file: &FileHistory) {
        let verify = || {
            let handle = open_path(path).map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied => Conflict::Inaccessible,
                _ => Conflict::Missing,
            })?;
            let stat = Stat::from_handle(&handle).map_err(|_| Conflict::Inaccessible)?;
            let compare_checksums = || {
                let expected = file.final_content.as_ref()?.stored.checksum?;
                Some(checksum_bytes(&read_content(&handle, &stat).ok()?) == expected)
            };
            let is_refreshed_index = || {
                let expected = file
                    .final_content
                    .as_ref()
                    .filter(|_| is_git_index(path))?
                    .read_whole_file(file.last.size)?;
                Some(is_equivalent(path, &expected, &read_content(&handle, &stat).ok()?))
            };
            let is_unchanged = stat.mode == file.last.mode
                && (stat.size == file.last.size
                    && compare_checksums()
                        .unwrap_or_else(|| history.aliases.is_same_state(&stat, &file.last))
                    || is_refreshed_index() == Some(true));
            if is_unchanged { Ok(stat) } else { Err(Conflict::Modified) }
        };
        match verify() {
            Ok(stat) => _ = self.verified_files.insert(stat.id, stat),
            Err(conflict) => _ = self.conflicts.insert(path.into(), conflict),
        }
    }
}

/// A step records every existing file of its database, so any other that has data was written later.
pub(crate) fn list_database_conflicts(history: &History) -> impl Iterator<Item = PathBuf> {
    let current = history
        .iter_current()
        .filter(|(.., file)| file.last.is_regular_file())
        .map(|(path, ..)| path.clone());
    let original = history
        .iter_original()
        .filter(|(_, name, file)| file.last.is_regular_file() && !history.is_unmoved(name));
    current
        .chain(original.filter_map(|(path, ..)| history.map_entry_to_current(path)))
        .flat_map(|path| list_related_data_paths(&path).collect::<Vec<_>>())
        .filter(|path| !history.by_current_path.contains_key(path))
        .filter(|path| Stat::from_path(path).is_ok_and(|stat| stat.is_regular_file() && stat.size > 0))
}

/// Searches `workspace` for the files that still have a hard link, but none that `history` names. The result maps
/// indices of [`History::files`] to paths.
pub(crate) fn find_other_links(history: &History, workspace: &Path) -> HashMap<usize, PathBuf> {
    let named_files: HashSet<_> = history.iter_current().map(|(_, name, _)| name.file_index).collect();
    let missing = history.files.iter().enumerate().filter(|(index, file)| {
        file.original.is_some()
            && file.last.link_count > 0
            && !file.last.is_directory()
            && !named_files.contains(index)
    });
    let (mut by_inode_number, mut by_version) = (HashMap::new(), HashMap::new());
    for (index, file) in missing {
        by_inode_number.insert(file.last.id.1, index);
        by_version.extend(file.last.version().map(|version| (history.aliases.resolve(version), index)));
    }
    let missing_count = by_inode_number.len();
    // A later undo may have restored the file as another inode.
    for version in history.aliases.list_versions().filter(|_| missing_count > 0) {
        by_inode_number
            .extend(by_version.get(&history.aliases.resolve(version)).map(|index| (version.0, *index)));
    }
    let (mut found, mut directories) = (HashMap::new(), vec![workspace.to_owned()]);
    while let Some(directory) = directories.pop().filter(|_| found.len() < missing_count) {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let is_unchanged = |index: &&usize| {
                let last = &history.files[**index].last;
                Stat::from_path(&entry.path())
                    .is_ok_and(|stat| stat.id.0 == last.id.0 && history.aliases.is_same_state(&stat, last))
            };
            found.extend(
                by_inode_number.get(&entry.ino()).filter(is_unchanged).map(|index| (*index, entry.path())),
            );
            directories.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()));
        }
    }
    found
}
