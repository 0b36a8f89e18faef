//! A history as a list of changed paths, for display.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{FileHistory, History};
use crate::format::{BackupLocation, is_staging_path};
use crate::inode::{Stat, open_path, read_content};

/// The content of a larger file is not compared.
const MAX_COMPARED_BYTES: u64 = 4 << 20;

/// The net change of one path.
#[derive(Debug, Clone)]
pub struct FileChange {
    /// Its path at the end, or at the start if it was deleted.
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
    /// Whether it is a directory.
    pub is_directory: bool,
    /// Its permissions before and after, if they differ.
    pub modes: Option<(u32, u32)>,
    old_file_index: Option<usize>,
    new_file_index: Option<usize>,
}

impl FileChange {
    /// Whether it is a temporary file that an interrupted undo has left.
    pub fn is_staging_file(&self) -> bool {
        self.kind == ChangeKind::Created && is_staging_path(&self.path)
    }
}

/// What happened to a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ChangeKind {
    /// It is new.
    Created,
    /// It was changed or replaced.
    Modified,
    /// It no longer exists.
    Deleted,
    /// It was moved from this path, and may have been changed too.
    Moved(PathBuf),
}

impl History {
    /// The changes, sorted by path.
    pub fn list_changes(&self) -> Vec<FileChange> {
        let (mut changes, mut replaced_names) = (Vec::new(), HashSet::new());
        for (path, name, file) in self.iter_current() {
            let index = Some(name.file_index);
            let (kind, old_index) = match &name.original_path {
                Some(original) if original != path && !self.is_unmoved(name) => {
                    (ChangeKind::Moved(original.clone()), index)
                }
                Some(_) if file.needs_restoring() => (ChangeKind::Modified, index),
                Some(_) => continue,
                None => {
                    let original_path = self.map_entry_to_original(path).unwrap_or(path.clone());
                    let predecessor =
                        self.by_original_path.get(&original_path).map(|index| &self.names[*index]);
                    let predecessor = predecessor.filter(|predecessor| {
                        predecessor.current_path.is_none()
                            && self.files[predecessor.file_index].last.file_type() == file.last.file_type()
                    });
                    replaced_names.extend(predecessor.map(|_| original_path));
                    predecessor.map_or((ChangeKind::Created, None), |name| {
                        (ChangeKind::Modified, Some(name.file_index))
                    })
                }
            };
            changes.push(self.describe_change(path, kind, old_index, index));
        }
        for (path, name, _) in self.iter_original() {
            if name.current_path.is_none() && !replaced_names.contains(path) {
                changes.push(self.describe_change(path, ChangeKind::Deleted, Some(name.file_index), None));
            }
        }
        let named_files: HashSet<_> =
            self.iter_current().chain(self.iter_original()).map(|(_, name, _)| name.file_index).collect();
        for (index, file) in self.files.iter().enumerate() {
            if file.needs_restoring() && !named_files.contains(&index) {
                changes.push(self.describe_change(
                    &file.path,
                    ChangeKind::Modified,
                    Some(index),
                    Some(index),
                ));
            }
        }
        changes.sort_by(|a, b| {
            (&a.path, a.new_file_index.is_some()).cmp(&(&b.path, b.new_file_index.is_some()))
        });
        changes
    }

    fn describe_change(
        &self,
        path: &Path,
        kind: ChangeKind,
        old_file_index: Option<usize>,
        new_file_index: Option<usize>,
    ) -> FileChange {
        let old_mode =
            old_file_index.and_then(|index| self.files[index].original).map(|stat| stat.permissions());
        let new_mode = new_file_index.map(|index| self.files[index].last.permissions());
        let modes = old_mode.zip(new_mode).filter(|(old, new)| old != new);
        let is_directory =
            new_file_index.or(old_file_index).is_some_and(|index| self.files[index].last.is_directory());
        FileChange { path: path.into(), kind, is_directory, modes, old_file_index, new_file_index }
    }

    /// Describes data of the user's that was destroyed with no backup. Only an undo, or an earlier release, does that.
    pub fn describe_loss(&self) -> Option<String> {
        let is_lost = |file: &&FileHistory| {
            let mut backups = file.map_original_content().saved.into_iter().map(|(_, backup)| backup);
            (file.is_modified || file.last.link_count == 0)
                && backups
                    .any(|backup| !backup.is_discardable && backup.stored.location == BackupLocation::Omitted)
        };
        let lost_file = self
            .files
            .iter()
            .find(is_lost)
            .map(|file| format!("{:?} did not fit in maxUndoBytes", file.path));
        lost_file.or(self
            .truncated_record
            .as_ref()
            .map(|_| "some of its steps are damaged, or exceeded maxUndoBytes".into()))
    }

    /// The content of `change`'s path before and after, with a symlink's target as its content. Returns `None` if either is
    /// too large to compare, or is no longer known.
    pub fn read_contents(&self, change: &FileChange) -> Option<[Vec<u8>; 2]> {
        let is_same_file = change.old_file_index == change.new_file_index;
        if change.is_directory || (is_same_file && !self.files[change.new_file_index?].is_modified) {
            return Some(Default::default());
        }
        let new_content = match change.new_file_index {
            Some(index) => self.read_final_content(&self.files[index], &change.path)?,
            None => Vec::new(),
        };
        let Some(file) = change.old_file_index.map(|index| &self.files[index]) else {
            return Some([Vec::new(), new_content]);
        };
        let mut old_content = if is_same_file { new_content.clone() } else { Vec::new() };
        old_content.resize(Some(file.original?.size).filter(|size| *size <= MAX_COMPARED_BYTES)? as usize, 0);
        for (range, backup) in file.map_original_content().saved {
            old_content[range.start as usize..range.end as usize].copy_from_slice(&backup.read(&range).ok()?);
        }
        Some([old_content, new_content])
    }

    fn read_final_content(&self, file: &FileHistory, path: &Path) -> Option<Vec<u8>> {
        file.final_content.as_ref().and_then(|backup| backup.read(&backup.stored.range).ok()).or_else(|| {
            let handle = open_path(path).ok()?;
            let stat = Stat::from_handle(&handle).ok().filter(|stat| stat.size <= MAX_COMPARED_BYTES)?;
            self.aliases.is_same_state(&stat, &file.last).then(|| read_content(&handle, &stat).ok())?
        })
    }
}
