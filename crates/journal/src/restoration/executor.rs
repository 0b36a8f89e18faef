//! The order of an undo's changes.
//!
//! Everything that needs disk space comes first, under temporary names. Renames then put it in place. The steps that a
//! rollback may be unable to reverse come last.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::Restoration;
use super::staging::{create_directory, patch_file, stage_file};
use super::writer::{Writer, generate_staging_path};
use crate::conflicts::list_database_conflicts;
use crate::error::Conflict;
use crate::history::{FileHistory, History};
use crate::inode::{FileId, Handle, Stat, open_for_reading, open_path};
use crate::recorder::Recorder;

/// A file is restored in place if staging it would copy more unchanged bytes than this.
const MAX_RETAINED_BYTES: u64 = 256 << 20;
/// More staged copies than this are flushed with one `syncfs` for each file system.
const MAX_INDIVIDUAL_SYNCS: usize = 64;

/// Whether a modified file, whose metadata is `current`, is better replaced by a staged copy than restored in place.
pub(super) fn prefers_replacement(file: &FileHistory, current: &Stat) -> bool {
    let content = file.map_original_content();
    let retained_bytes: u64 = content.retained.iter().map(|range| range.end - range.start).sum();
    // A rename would separate the file from its other hard links. Removing a short appended tail is atomic as it is.
    current.is_regular_file()
        && current.link_count == 1
        && retained_bytes <= MAX_RETAINED_BYTES
        && (!content.saved.is_empty() || current.size / 2 > retained_bytes)
}

struct Executor<'a> {
    history: &'a History,
    writer: Writer<'a>,
    /// Where each file is before the undo, by its index.
    current_paths: HashMap<usize, &'a PathBuf>,
    /// The staged replacements of modified files, by their indices.
    replacements: Vec<(usize, PathBuf)>,
    /// The files to restore in place, with a handle if the undo removes their only known name.
    patches: Vec<(usize, Option<Handle>)>,
    /// Where the inode for each original path waits.
    staged_paths: HashMap<&'a PathBuf, PathBuf>,
    /// The current paths that have been removed ahead of their turn.
    removed_paths: HashSet<&'a PathBuf>,
    /// The current paths that a staged file replaces atomically, each with its argument for [`Writer::replace`].
    replaced_paths: HashMap<&'a PathBuf, Option<String>>,
    /// The inode that each existing or staged file has, by its index.
    file_ids: HashMap<usize, FileId>,
    unsynced_paths: Vec<PathBuf>,
    consumed_backups: Vec<String>,
}

impl Restoration {
    /// Reverses the history. Returns the names of the backups that have become the user's files.
    pub fn execute(&self, recorder: &mut Recorder, is_rollback: bool) -> io::Result<Vec<String>> {
        let mut executor = Executor {
            history: &self.history,
            writer: Writer {
                recorder,
                verified_files: &self.verified_files,
                deferred_deletions: Vec::new(),
                is_rollback,
            },
            current_paths: self.map_current_paths(),
            replacements: Vec::new(),
            patches: Vec::new(),
            staged_paths: HashMap::new(),
            removed_paths: HashSet::new(),
            replaced_paths: HashMap::new(),
            file_ids: HashMap::new(),
            unsynced_paths: Vec::new(),
            consumed_backups: Vec::new(),
        };
        for (index, path) in &executor.current_paths {
            executor.file_ids.insert(*index, Stat::from_path(path)?.id);
        }
        executor.make_directories_writable()?;
        executor.remove_stale_links()?;
        executor.stage_deleted_files()?;
        executor.stage_modified_files()?;
        executor.sync_staged_files()?;
        executor.verify_again()?;
        executor.replace_modified_files()?;
        executor.stage_hard_links()?;
        executor.remove_current_names()?;
        executor.restore_names()?;
        executor.patch_files()?;
        executor.writer.delete_deferred()?;
        executor.restore_directory_modes()?;
        executor.record_aliases()?;
        Ok(executor.consumed_backups)
    }

    /// Tells a resumed `recorder` which files its earlier steps created.
    pub fn track_staged_files(&self, recorder: &mut Recorder) {
        for (path, ..) in self.history.iter_current().filter(|(.., file)| file.is_staged) {
            if let Some(stat) = Stat::from_path(path).ok().and_then(|stat| self.verified_files.get(&stat.id))
            {
                recorder.track_created_file(path, *stat);
            }
        }
    }
}

impl<'a> Executor<'a> {
    /// The nearest ancestor of `current_path` that the undo neither moves nor removes.
    fn find_staging_directory<'p>(&self, current_path: &'p Path) -> &'p Path {
        let outermost =
            current_path.ancestors().filter(|ancestor| self.history.is_removed_by_undo(ancestor)).last();
        outermost.unwrap_or(current_path).parent().unwrap_or(current_path)
    }

    /// As [`Self::find_staging_directory`], for a path at the start of the history.
    fn find_original_staging_directory<'p>(&self, original_path: &'p Path) -> &'p Path {
        let History { by_original_path, names, .. } = self.history;
        let is_moved = |path: &&Path| {
            by_original_path.get(*path).is_some_and(|index| !self.history.is_unmoved(&names[*index]))
        };
        original_path
            .ancestors()
            .filter(is_moved)
            .last()
            .unwrap_or(original_path)
            .parent()
            .unwrap_or(original_path)
    }

    fn make_directories_writable(&mut self) -> io::Result<()> {
        for (path, name, file) in self.history.iter_current() {
            if file.last.is_directory() && (file.needs_restoring() || !self.history.is_unmoved(name)) {
                self.writer.set_mode(
                    path,
                    &self.writer.open_verified(path)?.0,
                    file.last.permissions() | 0o700,
                )?;
            }
        }
        Ok(())
    }

    /// Removes the hard links to backups that an interrupted attempt made, since the backups are linked again.
    fn remove_stale_links(&mut self) -> io::Result<()> {
        for (path, ..) in
            self.history.iter_current().filter(|(.., file)| file.is_staged && file.restored_from.is_some())
        {
            self.writer.remove(path, self.find_staging_directory(path), None)?;
            self.removed_paths.insert(path);
        }
        Ok(())
    }

    fn stage(&mut self, index: usize, directory: &Path, current: Option<&Handle>) -> io::Result<PathBuf> {
        let (file, path) = (&self.history.files[index], generate_staging_path(directory)?);
        let original = file.original.ok_or(ErrorKind::InvalidData)?;
        match stage_file(&mut self.writer, &path, file, &original, current)? {
            Some(backup_name) => self.consumed_backups.push(backup_name),
            None => self.unsynced_paths.extend(original.is_regular_file().then(|| path.clone())),
        }
        self.file_ids.insert(index, Stat::from_path(&path)?.id);
        Ok(path)
    }

    /// A file that does not fit yet is staged by [`Self::restore_names`], after the new files are gone.
    fn stage_deleted_files(&mut self) -> io::Result<()> {
        for (path, name, file) in self.history.iter_original() {
            let index = name.file_index;
            if !file.last.is_directory()
                && !self.current_paths.contains_key(&index)
                && !self.file_ids.contains_key(&index)
            {
                match self.stage(index, self.find_original_staging_directory(path), None) {
                    Err(error) if is_out_of_space(&error) => {}
                    result => _ = self.staged_paths.insert(path, result?),
                }
            }
        }
        Ok(())
    }

    fn stage_modified_files(&mut self) -> io::Result<()> {
        let named_files: HashSet<_> =
            self.history.iter_original().map(|(_, name, _)| name.file_index).collect();
        for (index, file) in self.history.files.iter().enumerate() {
            let Some(&path) = self
                .current_paths
                .get(&index)
                .filter(|_| file.needs_restoring() && !file.last.is_directory())
            else {
                continue;
            };
            let ((handle, current), parent) =
                (self.writer.open_verified(path)?, path.parent().unwrap_or(path));
            let is_replaceable = prefers_replacement(file, &current)
                && Stat::from_path(parent)?.id.0 == current.id.0
                && rustix::fs::access(parent, rustix::fs::Access::WRITE_OK).is_ok();
            match is_replaceable.then(|| self.stage(index, self.find_staging_directory(path), Some(&handle)))
            {
                Some(Ok(staged_path)) => self.replacements.push((index, staged_path)),
                Some(Err(error))
                    if !is_out_of_space(&error) && error.kind() != ErrorKind::PermissionDenied =>
                {
                    return Err(error);
                }
                _ => self.patches.push((index, (!named_files.contains(&index)).then_some(handle))),
            }
        }
        Ok(())
    }

    /// Without this, a power failure could leave a restored name with no content.
    fn sync_staged_files(&mut self) -> io::Result<()> {
        let (paths, mut synced_devices) = (std::mem::take(&mut self.unsynced_paths), HashSet::new());
        for path in &paths {
            // A file whose restored mode forbids reading cannot be opened for this.
            let Ok(file) = open_for_reading(&open_path(path)?) else { continue };
            if paths.len() <= MAX_INDIVIDUAL_SYNCS {
                File::sync_all(&file)?;
            } else if synced_devices.insert(Stat::from_handle(&file)?.id.0) {
                rustix::fs::syncfs(&file)?;
            }
        }
        Ok(())
    }

    /// Staging can take long, and a commit to a write-ahead log meanwhile does not change its database's main file.
    fn verify_again(&self) -> io::Result<()> {
        for (path, ..) in self
            .history
            .iter_current()
            .filter(|(path, _, file)| !file.last.is_directory() && !self.removed_paths.contains(path))
        {
            self.writer.open_verified(path)?;
        }
        match list_database_conflicts(self.history).next().filter(|_| !self.writer.is_rollback) {
            Some(path) => Err(io::Error::other(format!("{path:?} {}", Conflict::DatabaseFile))),
            None => Ok(()),
        }
    }

    fn replace_modified_files(&mut self) -> io::Result<()> {
        for (index, staged_path) in std::mem::take(&mut self.replacements) {
            self.writer.replace(&staged_path, self.current_paths[&index], None)?;
        }
        Ok(())
    }

    /// Stages each deleted name of a file that still has another.
    fn stage_hard_links(&mut self) -> io::Result<()> {
        for (path, name, _) in self.history.iter_original().filter(|(_, name, _)| name.current_path.is_none())
        {
            if let Some(source) = self.current_paths.get(&name.file_index) {
                let staged_path = generate_staging_path(self.find_original_staging_directory(path))?;
                self.writer.link(source, &staged_path)?;
                self.staged_paths.insert(path, staged_path);
            }
        }
        Ok(())
    }

    /// Removes the new names, and moves the moved ones to temporary names.
    fn remove_current_names(&mut self) -> io::Result<()> {
        let history = self.history;
        for (path, name, file) in
            history.iter_current().rev().filter(|(_, name, _)| !history.is_unmoved(name))
        {
            let directory = self.find_staging_directory(path);
            let is_replaced = || {
                let successor = history
                    .by_original_path
                    .get(path)
                    .map(|index| &history.files[history.names[*index].file_index]);
                !file.last.is_directory()
                    && Some(directory) == path.parent()
                    && successor.is_some_and(|successor| !successor.last.is_directory())
                    && self.staged_paths.contains_key(path)
            };
            match &name.original_path {
                None if self.removed_paths.contains(path) => {}
                None if is_replaced() => _ = self.replaced_paths.insert(path, file.restored_from.clone()),
                None => self.writer.remove(path, directory, file.restored_from.clone())?,
                Some(original_path) => {
                    let staged_path = generate_staging_path(directory)?;
                    self.writer.rename(path, &staged_path)?;
                    self.staged_paths.insert(original_path, staged_path);
                }
            }
        }
        Ok(())
    }

    fn restore_names(&mut self) -> io::Result<()> {
        let (history, mut restored_paths) = (self.history, HashMap::<usize, &PathBuf>::new());
        for (path, name, file) in history.iter_original().filter(|(_, name, _)| !history.is_unmoved(name)) {
            let original = file.original.ok_or(ErrorKind::InvalidData)?;
            match (self.staged_paths.remove(path), restored_paths.get(&name.file_index)) {
                (Some(staged_path), _) => match self.replaced_paths.remove(path) {
                    Some(backup_name) => self.writer.replace(&staged_path, path, backup_name)?,
                    None => self.writer.rename(&staged_path, path)?,
                },
                (None, Some(source)) => self.writer.link(source, path)?,
                (None, None) if original.is_directory() => {
                    create_directory(&mut self.writer, path, file, &original)?
                }
                (None, None) => {
                    let staged_path = self.stage(name.file_index, path.parent().unwrap_or(path), None)?;
                    self.sync_staged_files()?;
                    self.writer.rename(&staged_path, path)?;
                }
            }
            restored_paths.insert(name.file_index, path);
        }
        Ok(())
    }

    fn patch_files(&mut self) -> io::Result<()> {
        let history = self.history;
        let original_paths: HashMap<_, _> =
            history.iter_original().map(|(path, name, _)| (name.file_index, path)).collect();
        // Files that shrink come first, since the others may need their space.
        let get_growth = |file: &FileHistory| {
            i128::from(file.original.map_or(0, |stat| stat.size)) - i128::from(file.last.size)
        };
        self.patches.sort_by_key(|(index, _)| get_growth(&history.files[*index]));
        for (index, handle) in std::mem::take(&mut self.patches) {
            let (file, current_path) = (&history.files[index], self.current_paths[&index]);
            let (path, handle) = match handle {
                Some(handle) => {
                    (history.map_to_original(current_path).unwrap_or(current_path.clone()), handle)
                }
                None => {
                    (original_paths[&index].clone(), self.writer.open_verified(original_paths[&index])?.0)
                }
            };
            patch_file(
                &mut self.writer,
                &path,
                &handle,
                file,
                &file.original.ok_or(ErrorKind::InvalidData)?,
            )?;
        }
        Ok(())
    }

    fn restore_directory_modes(&mut self) -> io::Result<()> {
        for (path, name, file) in self.history.iter_original().rev() {
            if let Some(original) = file.original.filter(Stat::is_directory)
                && (file.needs_restoring() || !self.history.is_unmoved(name))
            {
                self.writer.set_mode(path, &self.writer.open_verified(path)?.0, original.permissions())?;
            }
        }
        Ok(())
    }

    /// Records that each file has its original content again, so that the records before these can be undone next.
    fn record_aliases(&mut self) -> io::Result<()> {
        let recorder = &mut *self.writer.recorder;
        for (index, file) in self.history.files.iter().enumerate() {
            let Some(original) = file.original.filter(|_| !(file.is_excluded && file.is_modified)) else {
                continue;
            };
            let file_id = self
                .file_ids
                .get(&index)
                .copied()
                .or_else(|| (file.last.link_count > 0).then_some(file.last.id));
            if let Some(stat) = file_id.map(|id| *recorder.get_last_stat(id).unwrap_or(&file.last)) {
                recorder.log.append_alias(&stat, &original)?;
            }
        }
        Ok(())
    }
}

fn is_out_of_space(error: &io::Error) -> bool {
    [ErrorKind::StorageFull, ErrorKind::QuotaExceeded].contains(&error.kind())
}
