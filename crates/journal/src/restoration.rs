//! Verifies that a history can be reversed: its backups are intact, and its paths have not changed since.

mod executor;
mod staging;
mod writer;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::classifier::is_regenerable_directory;
use crate::conflicts::{compare_with_disk, find_other_links};
use crate::database::list_related_data_paths;
use crate::error::{Conflict, UndoError};
use crate::history::{FileHistory, History};
use crate::inode::{FileId, Stat};
use crate::record::Backup;

/// A history that matched the disk and the journal when it was verified.
pub(crate) struct Restoration {
    pub history: History,
    /// The paths of the files that have no name in the history, by their indices.
    pub other_links: HashMap<usize, PathBuf>,
    /// The regenerable directories and the cell's own files that are not restored.
    pub excluded_paths: BTreeSet<PathBuf>,
    verified_files: HashMap<FileId, Stat>,
}

impl Restoration {
    /// Wraps `history` with no check, for a preview while a cell is still changing its files.
    pub fn preview(history: History) -> Self {
        Self {
            history,
            other_links: HashMap::new(),
            excluded_paths: BTreeSet::new(),
            verified_files: HashMap::new(),
        }
    }

    /// Other hard links of the history's files are searched for in `workspace`.
    pub fn verify(history: History, workspace: &Path) -> Result<Self, UndoError> {
        if let Some(id) = &history.truncated_record {
            return Err(UndoError::IncompleteRecord(id.clone()));
        }
        let mut restoration =
            Self { other_links: find_other_links(&history, workspace), ..Self::preview(history) };
        restoration.verify_backups()?;
        loop {
            let comparison = compare_with_disk(&restoration.history, &restoration.other_links);
            if comparison.conflicts.is_empty() {
                return Ok(Self { verified_files: comparison.verified_files, ..restoration });
            }
            let roots: Vec<_> = comparison
                .conflicts
                .keys()
                .filter_map(|path| restoration.find_regenerable_root(path))
                .collect();
            let is_excludable = |(path, conflict): (&PathBuf, &Conflict)| {
                restoration.find_regenerable_root(path).is_some()
                    || (*conflict == Conflict::Added && is_regenerable_directory(path))
            };
            if !comparison.conflicts.iter().all(is_excludable) {
                let conflicts = comparison
                    .conflicts
                    .into_iter()
                    .filter(|(path, conflict)| !is_excludable((path, conflict)));
                return Err(UndoError::Conflicts(conflicts.collect()));
            }
            let excluded_count = restoration.excluded_paths.len();
            roots.iter().for_each(|root| restoration.exclude_directory(root));
            // Running a tool's new code adds caches beside it.
            for (path, conflict) in &comparison.conflicts {
                if *conflict == Conflict::Added
                    && is_regenerable_directory(path)
                    && restoration.find_regenerable_root(path).is_none()
                {
                    restoration.history.retain_ancestors(path);
                    restoration.excluded_paths.insert(path.clone());
                }
            }
            if restoration.excluded_paths.len() == excluded_count {
                return Err(UndoError::Conflicts(comparison.conflicts));
            }
        }
    }

    /// The path that each file has now, by its index.
    fn map_current_paths(&self) -> HashMap<usize, &PathBuf> {
        let named = self.history.iter_current().map(|(path, name, _)| (name.file_index, path));
        named.chain(self.other_links.iter().map(|(index, path)| (*index, path))).collect()
    }

    /// Checks each backup that the undo would read. A discardable one that is unusable excludes its file or directory.
    fn verify_backups(&mut self) -> Result<(), UndoError> {
        let (history, current_paths) = (&self.history, self.map_current_paths());
        let original_paths: HashMap<_, _> =
            history.iter_original().map(|(path, name, _)| (name.file_index, path)).collect();
        let (mut roots, mut file_indices, mut paths) = (HashSet::new(), HashSet::new(), Vec::new());
        for (index, file) in history.files.iter().enumerate() {
            let (current_path, original_path) = (current_paths.get(&index), original_paths.get(&index));
            let is_recreated = current_path.is_none() && original_path.is_some();
            if file.original.is_none_or(|stat| stat.is_directory()) || !(file.is_modified || is_recreated) {
                continue;
            }
            let path = original_path.or(current_path).map_or(&file.path, |path| *path);
            let root = self.find_regenerable_root(path).filter(|_| !file.is_user_data);
            let content = file.map_original_content();
            let (is_discardable, error) =
                if current_path.is_none() && file.is_modified && file.last.link_count > 0 {
                    (root.is_some(), UndoError::Conflicts([(path.clone(), Conflict::UnknownHardLink)].into()))
                } else if is_recreated && !content.retained.is_empty() {
                    (false, UndoError::UnusableBackup { path: path.clone(), cause: "is incomplete".into() })
                } else if let Some((backup, cause)) =
                    find_unusable_backup(content.saved.iter().map(|(_, backup)| *backup))
                {
                    (backup.is_discardable, UndoError::UnusableBackup { path: path.clone(), cause })
                } else {
                    continue;
                };
            match root {
                Some(root) if is_discardable => _ = roots.insert(root),
                None if is_discardable && !self.is_part_of_database(path, file) => {
                    file_indices.insert(index);
                    paths.push(path.clone());
                }
                _ => return Err(error),
            }
        }
        self.history.exclude_contents(&file_indices);
        self.excluded_paths.extend(paths);
        roots.iter().for_each(|root| self.exclude_directory(root));
        Ok(())
    }

    fn is_part_of_database(&self, path: &Path, file: &FileHistory) -> bool {
        let History { by_current_path, by_original_path, .. } = &self.history;
        file.last.is_regular_file()
            && list_related_data_paths(path).any(|related| {
                by_current_path.contains_key(&related) || by_original_path.contains_key(&related)
            })
    }

    fn find_regenerable_root(&self, path: &Path) -> Option<PathBuf> {
        path.ancestors()
            .filter(|ancestor| self.history.regenerable_roots.contains(*ancestor))
            .last()
            .map(Path::to_owned)
    }

    fn exclude_directory(&mut self, root: &Path) {
        if self.excluded_paths.insert(root.into()) {
            self.history.exclude_directory(root);
            if root.exists() {
                self.history.retain_ancestors(root);
            }
            self.other_links.retain(|index, _| !self.history.files[*index].is_excluded);
        }
    }

    /// An upper estimate of the bytes that the undo's own record copies. It links what is on `journal_device`.
    pub fn estimate_copied_bytes(&self, journal_device: u64) -> u64 {
        let estimate = |(index, _): (usize, _)| {
            let file = &self.history.files[index];
            let is_linkable = file.last.id.0 == journal_device;
            match file.original {
                None if is_linkable => 0,
                None => file.last.allocated_bytes,
                Some(_) if !file.needs_restoring() => 0,
                Some(_) if executor::prefers_replacement(file, &file.last) => {
                    if is_linkable {
                        0
                    } else {
                        file.last.allocated_bytes
                    }
                }
                Some(original) => {
                    let saved = file
                        .map_original_content()
                        .saved
                        .into_iter()
                        .map(|(range, _)| range.end - range.start);
                    saved.sum::<u64>() + file.last.size.saturating_sub(original.size)
                }
            }
        };
        self.map_current_paths().into_iter().map(estimate).sum()
    }
}

/// Prefers a backup of the user's data, since that cannot be left out.
fn find_unusable_backup<'a>(backups: impl Iterator<Item = &'a Backup>) -> Option<(&'a Backup, String)> {
    let mut backups: Vec<_> = backups.collect();
    backups.dedup_by(|a, b| std::ptr::eq(*a, *b));
    backups.sort_by_key(|backup| backup.is_discardable);
    backups.into_iter().find_map(|backup| Some((backup, backup.verify().err()?)))
}
