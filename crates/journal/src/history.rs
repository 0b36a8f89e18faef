//! Reduces the steps of some records to their net effect on each name and each inode.

pub(crate) mod changes;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::{Bound, Range};
use std::path::{Path, PathBuf};

use crate::equivalence::{MAX_GIT_INDEX_BYTES, is_equivalent};
use crate::format::{Action, DataClass, Outcome, Step};
use crate::inode::{FileId, Stat, Version, VersionAliases, Xattrs, rebase_path};
use crate::range_set::RangeSet;
use crate::record::{Backup, Record, RecordedStep};

/// The state before and after some records, without what was created and deleted in between.
#[derive(Default)]
pub struct History {
    pub(crate) names: Vec<Name>,
    pub(crate) files: Vec<FileHistory>,
    /// Indices into `names`, by the paths that they have at the end.
    pub(crate) by_current_path: BTreeMap<PathBuf, usize>,
    /// Indices into `names`, by the paths that they had at the start.
    pub(crate) by_original_path: BTreeMap<PathBuf, usize>,
    by_file_id: HashMap<FileId, usize>,
    /// Finds a file that an undo has restored as another inode. The keys are resolved versions.
    by_version: HashMap<Version, usize>,
    /// The paths that another program changed between two of the steps.
    pub(crate) interleaved_paths: BTreeSet<PathBuf>,
    pub(crate) regenerable_roots: HashSet<PathBuf>,
    pub(crate) aliases: VersionAliases,
    /// The content that a record left each version of a small file with.
    contents_by_version: HashMap<Version, Backup>,
    /// The id of a record that lacks some of its steps.
    pub(crate) truncated_record: Option<String>,
}

/// A directory entry, followed through renames.
pub(crate) struct Name {
    /// `None` if a step created it.
    pub original_path: Option<PathBuf>,
    /// `None` if a step removed it.
    pub current_path: Option<PathBuf>,
    /// An index into [`History::files`].
    pub file_index: usize,
}

/// An inode, under any of its names.
pub(crate) struct FileHistory {
    /// Its metadata at the start, or `None` if a step created it.
    pub original: Option<Stat>,
    pub last: Stat,
    /// The path in its first step.
    pub path: PathBuf,
    /// Whether its first step classed it as the user's data.
    pub is_user_data: bool,
    pub is_modified: bool,
    /// In the order of the steps, so the first backup of a byte has its original value.
    pub backups: Vec<Backup>,
    pub final_content: Option<Backup>,
    /// Set once it has been removed.
    pub xattrs: Option<Xattrs>,
    /// The backup that an undo created it from, by a hard link.
    pub restored_from: Option<String>,
    /// Whether an unfinished undo created it.
    pub is_staged: bool,
    /// Whether an undo leaves it as it is.
    pub is_excluded: bool,
}

/// The sources of a file's original content.
pub(crate) struct ContentMap<'a> {
    pub saved: Vec<(Range<u64>, &'a Backup)>,
    /// The ranges that no step has destroyed.
    pub retained: Vec<Range<u64>>,
}

impl History {
    /// Merges the steps of `records`, which are ordered by their start times.
    pub fn from_records<'a>(records: impl IntoIterator<Item = &'a Record>) -> Self {
        Self::with_aliases(records, VersionAliases::default())
    }

    /// As [`Self::from_records`], with the version aliases of other records.
    pub(crate) fn with_aliases<'a>(
        records: impl IntoIterator<Item = &'a Record>,
        aliases: VersionAliases,
    ) -> Self {
        let (mut history, records) = (Self { aliases, ..Self::default() }, Vec::from_iter(records));
        let mut steps = Vec::new();
        for record in &records {
            history.aliases.extend(&record.version_aliases);
            let contents = record
                .final_contents
                .iter()
                .filter_map(|(stat, content)| Some((stat.version()?, content.clone())));
            history.contents_by_version.extend(contents);
            history.truncated_record =
                history.truncated_record.or(record.is_truncated.then(|| record.id.clone()));
            let is_unfinished_undo = record.is_undo() && !record.is_finished;
            steps.extend(record.steps.iter().map(|recorded| (is_unfinished_undo, recorded)));
        }
        steps.sort_by_key(|(is_unfinished_undo, recorded)| (*is_unfinished_undo, recorded.step.time));
        let mut interleaved_paths = None;
        for (is_unfinished_undo, recorded) in steps {
            // An undo has compared the files already, by their content where it could.
            if is_unfinished_undo && interleaved_paths.is_none() {
                interleaved_paths = Some(history.interleaved_paths.clone());
            }
            if let Outcome::Done(after) = recorded.outcome {
                history.apply_step(recorded, after, is_unfinished_undo);
            }
        }
        history.interleaved_paths = interleaved_paths.unwrap_or(history.interleaved_paths);
        for (stat, content) in records.iter().flat_map(|record| &record.final_contents) {
            if let Some(index) = history.find_file(stat) {
                history.files[index].final_content = Some(content.clone());
            }
        }
        for (path, index) in &history.by_current_path {
            history.names[*index].current_path = Some(path.clone());
        }
        history
    }

    fn apply_step(
        &mut self,
        recorded: &RecordedStep,
        after: Option<Stat>,
        is_unfinished_undo: bool,
    ) -> Option<()> {
        let Step { action, path, before, class, xattrs, restored_from, .. } = &recorded.step;
        let file_count = self.files.len();
        let file_index = match action {
            Action::Create | Action::Link => {
                let file_index = match action {
                    Action::Link => self.find_or_add_file(path, before.or(after)?),
                    _ => self.add_file(path, None, after?),
                };
                self.names.push(Name { original_path: None, current_path: None, file_index });
                self.insert_name(path.clone(), self.names.len() - 1);
                file_index
            }
            Action::RenameFrom(from) => {
                let name_index = self.find_or_add_name(from, (*before)?, None);
                for old_path in list_paths_beneath(&self.by_current_path, from) {
                    let moved_index = self.by_current_path.remove(&old_path)?;
                    self.insert_name(rebase_path(&old_path, from, path), moved_index);
                }
                self.names[name_index].file_index
            }
            Action::ModifyUnlinked => self.find_or_add_file(path, (*before)?),
            Action::Modify(_) | Action::Remove | Action::Observe => {
                let name_index = self.find_or_add_name(path, (*before)?, recorded.backup.as_ref());
                self.names[name_index].file_index
            }
        };
        if let DataClass::Regenerable(root) = class
            && !self.regenerable_roots.contains(root)
        {
            self.regenerable_roots.insert(root.clone());
        }
        let file = &mut self.files[file_index];
        file.is_user_data |= file_index == file_count && *class == DataClass::User;
        file.backups.extend(recorded.backup.clone());
        file.last = after.or(*before)?;
        match action {
            Action::Create => {
                (file.restored_from, file.is_staged) = (restored_from.clone(), is_unfinished_undo)
            }
            Action::Modify(_) | Action::ModifyUnlinked => {
                (file.is_modified, file.restored_from) = (true, None)
            }
            Action::Remove => {
                self.by_current_path.remove(path);
                file.xattrs.clone_from(xattrs);
                if after.is_none() {
                    let is_directory = file.last.is_directory();
                    file.last.link_count =
                        if is_directory { 0 } else { file.last.link_count.saturating_sub(1) };
                }
            }
            _ => {}
        }
        self.by_version
            .extend(file.last.version().map(|version| (self.aliases.resolve(version), file_index)));
        match file.last.link_count {
            0 => self.by_file_id.remove(&file.last.id),
            _ => self.by_file_id.insert(file.last.id, file_index),
        };
        Some(())
    }

    fn insert_name(&mut self, path: PathBuf, name_index: usize) {
        if self.by_current_path.insert(path.clone(), name_index).is_some() {
            self.interleaved_paths.insert(path);
        }
    }

    /// Whether the file that a step left as `last` holds the same work when a later step finds it as `stat`. `backup` is
    /// what that later step saved.
    fn is_unchanged(&self, path: &Path, last: &Stat, stat: &Stat, backup: Option<&Backup>) -> bool {
        let compare_contents = || {
            let earlier = self.contents_by_version.get(&last.version()?)?.read_whole_file(last.size)?;
            let later = backup.filter(|_| stat.size <= MAX_GIT_INDEX_BYTES)?.read_whole_file(stat.size)?;
            Some(last.mode == stat.mode && is_equivalent(path, &earlier, &later))
        };
        self.aliases.is_same_state(last, stat) || compare_contents() == Some(true)
    }

    /// The name at `path`, where a step has found `stat` and saved `backup`.
    fn find_or_add_name(&mut self, path: &Path, stat: Stat, backup: Option<&Backup>) -> usize {
        if let Some(&name_index) = self.by_current_path.get(path) {
            if !self.is_unchanged(path, &self.files[self.names[name_index].file_index].last, &stat, backup) {
                self.interleaved_paths.insert(path.into());
            }
            return name_index;
        }
        let (name_index, file_index) = (self.names.len(), self.find_or_add_file(path, stat));
        let original_path = self.map_to_original(path);
        if original_path
            .clone()
            .is_none_or(|original| self.by_original_path.insert(original, name_index).is_some())
        {
            self.interleaved_paths.insert(path.into());
        }
        self.names.push(Name {
            original_path: original_path.or(Some(path.into())),
            current_path: None,
            file_index,
        });
        self.insert_name(path.into(), name_index);
        name_index
    }

    fn find_file(&self, stat: &Stat) -> Option<usize> {
        let restored = stat.version().and_then(|version| self.by_version.get(&self.aliases.resolve(version)));
        let mut candidates = self.by_file_id.get(&stat.id).into_iter().chain(restored).copied();
        let is_match = |last: &Stat| last.link_count > 0 && self.aliases.is_same_state(last, stat);
        candidates.find(|index| !stat.is_directory() && is_match(&self.files[*index].last))
    }

    fn find_or_add_file(&mut self, path: &Path, stat: Stat) -> usize {
        self.find_file(&stat).unwrap_or_else(|| self.add_file(path, Some(stat), stat))
    }

    fn add_file(&mut self, path: &Path, original: Option<Stat>, last: Stat) -> usize {
        self.files.push(FileHistory {
            original,
            last,
            path: path.into(),
            is_user_data: false,
            is_modified: false,
            backups: Vec::new(),
            final_content: None,
            xattrs: None,
            restored_from: None,
            is_staged: false,
            is_excluded: false,
        });
        self.files.len() - 1
    }

    /// The path at the start of what is at `path` now. `None` if it or an ancestor is new.
    pub(crate) fn map_to_original(&self, path: &Path) -> Option<PathBuf> {
        match path.ancestors().find_map(|ancestor| Some((ancestor, self.by_current_path.get(ancestor)?))) {
            Some((ancestor, &index)) => {
                Some(rebase_path(path, ancestor, self.names[index].original_path.as_ref()?))
            }
            None => Some(path.into()),
        }
    }

    /// The current path of what was at `original_path`. `None` if it or an ancestor is deleted.
    pub(crate) fn map_to_current(&self, original_path: &Path) -> Option<PathBuf> {
        match original_path
            .ancestors()
            .find_map(|ancestor| Some((ancestor, self.by_original_path.get(ancestor)?)))
        {
            Some((ancestor, &index)) => {
                Some(rebase_path(original_path, ancestor, self.names[index].current_path.as_ref()?))
            }
            None => Some(original_path.into()),
        }
    }

    /// The path at the start of the directory entry `path`, whatever it held then.
    fn map_entry_to_original(&self, path: &Path) -> Option<PathBuf> {
        Some(self.map_to_original(path.parent()?)?.join(path.file_name()?))
    }

    /// The current path of the directory entry `original_path`, whatever it holds now.
    pub(crate) fn map_entry_to_current(&self, original_path: &Path) -> Option<PathBuf> {
        Some(self.map_to_current(original_path.parent()?)?.join(original_path.file_name()?))
    }

    /// Whether `name` existed at the start, and has the same parent directory and file name at the end.
    pub(crate) fn is_unmoved(&self, name: &Name) -> bool {
        name.original_path.is_some()
            && name
                .current_path
                .as_ref()
                .is_some_and(|path| self.map_entry_to_original(path) == name.original_path)
    }

    /// Whether an undo removes or moves the entry at `current_path`.
    pub(crate) fn is_removed_by_undo(&self, current_path: &Path) -> bool {
        self.by_current_path.get(current_path).is_some_and(|index| !self.is_unmoved(&self.names[*index]))
    }

    /// The names that exist at the end, each directory before its entries.
    pub(crate) fn iter_current(&self) -> impl DoubleEndedIterator<Item = (&PathBuf, &Name, &FileHistory)> {
        self.by_current_path.iter().map(|(path, index)| self.resolve_name(path, *index))
    }

    /// The names that existed at the start, each directory before its entries.
    pub(crate) fn iter_original(&self) -> impl DoubleEndedIterator<Item = (&PathBuf, &Name, &FileHistory)> {
        self.by_original_path.iter().map(|(path, index)| self.resolve_name(path, *index))
    }

    fn resolve_name<'a>(
        &'a self,
        path: &'a PathBuf,
        index: usize,
    ) -> (&'a PathBuf, &'a Name, &'a FileHistory) {
        (path, &self.names[index], &self.files[self.names[index].file_index])
    }

    /// Keeps an undo out of the regenerable directory `root`, except for the user's data and what moved in or out.
    pub(crate) fn exclude_directory(&mut self, root: &Path) {
        let current = list_paths_beneath(&self.by_current_path, root)
            .into_iter()
            .map(|path| self.by_current_path[&path]);
        let original = list_paths_beneath(&self.by_original_path, root)
            .into_iter()
            .map(|path| self.by_original_path[&path]);
        for index in BTreeSet::from_iter(current.chain(original)) {
            let Name { original_path, current_path, file_index } = &self.names[index];
            let file = &mut self.files[*file_index];
            if [original_path, current_path].into_iter().flatten().all(|path| path.starts_with(root))
                && !(file.is_user_data && !file.last.is_directory())
            {
                file.is_excluded |= file.path.starts_with(root);
                original_path.as_ref().map(|path| self.by_original_path.remove(path));
                current_path.as_ref().map(|path| self.by_current_path.remove(path));
            }
        }
        self.interleaved_paths
            .retain(|path| !path.starts_with(root) || self.by_current_path.contains_key(path));
    }

    /// Keeps an undo from removing the new directories that contain `path`.
    pub(crate) fn retain_ancestors(&mut self, path: &Path) {
        for ancestor in path.ancestors().skip(1) {
            if self
                .by_current_path
                .get(ancestor)
                .is_some_and(|index| self.names[*index].original_path.is_none())
            {
                self.by_current_path.remove(ancestor);
            }
        }
    }

    /// Keeps an undo from restoring the content of `file_indices`. What has replaced such a file stays too.
    pub(crate) fn exclude_contents(&mut self, file_indices: &HashSet<usize>) {
        let deleted_paths: Vec<_> = self
            .iter_original()
            .filter(|(_, name, _)| name.current_path.is_none() && file_indices.contains(&name.file_index))
            .map(|(path, ..)| path.clone())
            .collect();
        for path in deleted_paths {
            if let Some(current_path) = self.map_entry_to_current(&path)
                && let Some(name) = self.by_current_path.get(&current_path).map(|index| &self.names[*index])
                && name.original_path.is_none()
                && !self.files[name.file_index].last.is_directory()
            {
                self.by_current_path.remove(&current_path);
            }
            self.by_original_path.remove(&path);
        }
        file_indices.iter().for_each(|index| self.files[*index].is_excluded = true);
    }
}

impl FileHistory {
    /// Whether an undo has to restore its content, mode or mtime.
    pub fn needs_restoring(&self) -> bool {
        // A guest can set a file's mtime back, so equal attributes prove nothing for a file.
        let differs = |original: Stat| {
            if original.is_directory() { original.mode != self.last.mode } else { self.is_modified }
        };
        !self.is_excluded && self.original.is_some_and(differs)
    }

    pub fn map_original_content(&self) -> ContentMap<'_> {
        let (size, mut covered, mut saved) =
            (self.original.map_or(0, |stat| stat.size), RangeSet::default(), Vec::new());
        for backup in &self.backups {
            let range = backup.stored.range.start..backup.stored.range.end.min(size);
            saved.extend(covered.find_gaps(range.clone()).into_iter().map(|range| (range, backup)));
            covered.insert(range);
        }
        ContentMap { saved, retained: covered.find_gaps(0..size) }
    }
}

/// The keys of `map` that are `root` or beneath it.
fn list_paths_beneath(map: &BTreeMap<PathBuf, usize>, root: &Path) -> Vec<PathBuf> {
    let following = map.range::<Path, _>((Bound::Included(root), Bound::Unbounded)).map(|(path, _)| path);
    following.take_while(|path| path.starts_with(root)).cloned().collect()
}
