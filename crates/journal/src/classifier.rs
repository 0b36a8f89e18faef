//! Distinguishes the user's data from regenerable data and from a cell's own new files.
//!
//! A guest must not be able to make the user's data discardable, by moving it into a cache directory or by adding a
//! marker file beside it. A directory where that happens goes on a persistent list of exceptions.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::database::get_main_path;
use crate::format::{Action, DataClass};
use crate::inode::{FileId, FileTime, Stat, rebase_path, walk_files};
use crate::store::Store;

const CACHE_TAG: &str = "CACHEDIR.TAG";
/// The first bytes of a valid tag, by the Cache Directory Tagging Specification.
const CACHE_TAG_SIGNATURE: &[u8] = b"Signature: 8a477f597d28d172789f06886806bc55";
const VENV_CONFIG: &str = "pyvenv.cfg";
/// `python -m venv .` shares its directory with a project, so only these entries belong to the environment.
const VENV_ENTRIES: [&str; 6] = ["bin", "include", "lib", "lib64", "share", VENV_CONFIG];
/// The list of exceptions: paths, each followed by a NUL byte.
pub(crate) const EXCEPTIONS_FILE: &str = "not-regenerable";
/// Further new files of a cell count as the user's.
const MAX_CREATED_FILES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Marker {
    Cache,
    VirtualEnvironment,
}

/// Classifies the steps of one cell.
pub(crate) struct Classifier {
    store: Store,
    workspace: PathBuf,
    /// The inodes that the cell created, with the ctime after its last change.
    created_files: HashMap<FileId, Option<FileTime>>,
    /// The paths that the cell has removed the user's files from. What it puts there, as an atomic save does, is the user's.
    user_paths: HashSet<PathBuf>,
    /// The marker of each directory that the current record has inspected. `rm -r` deletes a marker before its siblings.
    markers: HashMap<PathBuf, Option<Marker>>,
    exceptions: BTreeSet<PathBuf>,
    exceptions_file_size: u64,
}

impl Classifier {
    pub fn new(store: Store, workspace: PathBuf) -> Self {
        let (created_files, user_paths, markers, exceptions) = Default::default();
        Self { store, workspace, created_files, user_paths, markers, exceptions, exceptions_file_size: 0 }
    }

    pub fn clear_marker_cache(&mut self) {
        self.markers.clear();
    }

    /// Classifies a step before its effect. `before` is the inode that it changes.
    pub fn classify(&mut self, action: &Action, path: &Path, before: Option<&Stat>) -> io::Result<DataClass> {
        let before = before.filter(|_| *action != Action::Create);
        let is_directory = before.is_some_and(Stat::is_directory);
        let mut subject = path;
        if let Action::RenameFrom(from) = action {
            self.guard_rename(from, path, is_directory)?;
            subject = from;
        }
        if let Some(directory) =
            path.parent().filter(|_| path.ends_with(CACHE_TAG) || path.ends_with(VENV_CONFIG))
            && *action != Action::Remove
        {
            if self.find_regenerable_root(path, false)?.is_none() && self.contains_user_data(directory) {
                self.add_exception(directory)?;
            }
            self.markers.remove(directory);
        }
        if let Some(root) = self.find_regenerable_root(subject, is_directory)? {
            return Ok(DataClass::Regenerable(root));
        }
        // A write-ahead log holds the rows of its database, whoever created the file.
        let main_path = get_main_path(subject);
        let is_companion_of_user_file = || {
            main_path != subject
                && Stat::from_path(main_path).is_ok_and(|stat| !self.is_created_by_cell(&stat))
        };
        Ok(match before {
            Some(stat) if !self.is_created_by_cell(stat) || is_companion_of_user_file() => DataClass::User,
            _ => DataClass::CellCreated,
        })
    }

    /// Updates the set of the cell's own files after a step that took effect.
    pub fn observe_result(
        &mut self,
        action: &Action,
        path: &Path,
        before: Option<&Stat>,
        after: Option<&Stat>,
    ) {
        let is_own = match before.filter(|_| *action != Action::Create) {
            Some(before) => self.created_files.remove(&before.id) == Some(before.ctime),
            None => self.created_files.len() + self.user_paths.len() < MAX_CREATED_FILES,
        };
        if !is_own && self.user_paths.len() < MAX_CREATED_FILES && before.is_some_and(Stat::is_regular_file) {
            match action {
                Action::Remove => _ = self.user_paths.insert(path.into()),
                Action::RenameFrom(from) => _ = self.user_paths.insert(from.clone()),
                _ => {}
            }
        }
        if let Some(after) = after.filter(|_| is_own && !self.user_paths.contains(path)) {
            self.created_files.insert(after.id, after.ctime);
        }
        if before.is_some_and(Stat::is_directory) && matches!(action, Action::RenameFrom(_)) {
            self.markers.clear();
        } else if *action == Action::Remove {
            self.markers.remove(path);
        } else if let Some(directory) =
            path.parent().filter(|_| path.ends_with(CACHE_TAG) || path.ends_with(VENV_CONFIG))
        {
            self.markers.remove(directory);
        }
    }

    fn is_created_by_cell(&self, stat: &Stat) -> bool {
        self.created_files.get(&stat.id) == Some(&stat.ctime)
    }

    fn contains_user_data(&self, path: &Path) -> bool {
        walk_files(path).any(|file| !file.is_ok_and(|(_, stat)| self.is_created_by_cell(&stat)))
    }

    /// Adds the exceptions that keep the user's data in `from` from becoming regenerable at `to`.
    fn guard_rename(&mut self, from: &Path, to: &Path, is_directory: bool) -> io::Result<()> {
        if is_directory {
            self.load_exceptions()?;
            // An exception above `from` may be all that disables a marker inside it.
            if from.ancestors().skip(1).any(|ancestor| self.exceptions.contains(ancestor)) {
                self.add_exception(to)?;
            }
            let moved: Vec<_> =
                self.exceptions.iter().filter(|path| path.starts_with(from)).cloned().collect();
            moved.iter().try_for_each(|path| self.add_exception(&rebase_path(path, from, to)))?;
        }
        if let Some(root) = self.find_regenerable_root(to, is_directory)?
            && self.find_regenerable_root(from, is_directory)?.is_none()
            && self.contains_user_data(from)
        {
            self.add_exception(&root)?;
        }
        Ok(())
    }

    /// The outermost regenerable directory that is `path` or contains it. The workspace and its ancestors never count.
    fn find_regenerable_root(&mut self, path: &Path, is_directory: bool) -> io::Result<Option<PathBuf>> {
        let (mut root, mut child) = (None, None::<&OsStr>);
        for ancestor in path.ancestors().take_while(|ancestor| !self.workspace.starts_with(ancestor)) {
            if child.is_some() || is_directory {
                let is_root = has_regenerable_name(ancestor)
                    || match *self.markers.entry(ancestor.to_owned()).or_insert_with(|| read_marker(ancestor))
                    {
                        Some(Marker::Cache) => true,
                        Some(Marker::VirtualEnvironment) => {
                            child.is_some_and(|name| VENV_ENTRIES.iter().any(|entry| name == *entry))
                        }
                        None => false,
                    };
                root = if is_root { Some(ancestor) } else { root };
            }
            child = ancestor.file_name();
        }
        if root.is_some() {
            self.load_exceptions()?;
        }
        Ok(root
            .filter(|_| !path.ancestors().any(|ancestor| self.exceptions.contains(ancestor)))
            .map(Path::to_owned))
    }

    fn load_exceptions(&mut self) -> io::Result<()> {
        let path = self.store.join(EXCEPTIONS_FILE);
        if let Ok(metadata) = path.metadata()
            && metadata.len() != self.exceptions_file_size
        {
            let bytes = std::fs::read(path)?;
            let paths = bytes.split(|byte| *byte == 0).filter(|path| !path.is_empty());
            self.exceptions.extend(paths.map(|path| PathBuf::from(OsStr::from_bytes(path))));
            self.exceptions_file_size = bytes.len() as u64;
        }
        Ok(())
    }

    fn add_exception(&mut self, path: &Path) -> io::Result<()> {
        /// A guest can cause exceptions at will. At this size, one for `/` replaces all further ones.
        const MAX_FILE_BYTES: u64 = 1 << 20;
        let file = self.store.lock_file(EXCEPTIONS_FILE)?;
        self.load_exceptions()?;
        if !path.ancestors().any(|ancestor| self.exceptions.contains(ancestor)) {
            let size = file.metadata()?.len();
            let path = if size < MAX_FILE_BYTES { path } else { Path::new("/") };
            // The leading NUL separates this entry from one that a crash has cut short.
            file.write_all_at(&[b"\0", path.as_os_str().as_bytes(), b"\0"].concat(), size)?;
            self.exceptions.insert(path.to_owned());
        }
        Ok(())
    }
}

fn has_regenerable_name(directory: &Path) -> bool {
    directory.ends_with("node_modules") || directory.ends_with("__pycache__")
}

/// Whether `path` is a cache, a dependency directory or a virtual environment.
pub(crate) fn is_regenerable_directory(path: &Path) -> bool {
    Stat::from_path(path).is_ok_and(|stat| stat.is_directory())
        && (has_regenerable_name(path) || read_marker(path).is_some())
}

fn read_marker(directory: &Path) -> Option<Marker> {
    // A symlink or a second hard link would let a guest write the marker under another name.
    let is_plain_file =
        |path: &Path| Stat::from_path(path).is_ok_and(|stat| stat.is_regular_file() && stat.link_count == 1);
    let (tag_path, mut signature) = (directory.join(CACHE_TAG), [0; CACHE_TAG_SIGNATURE.len()]);
    if is_plain_file(&tag_path)
        && File::open(tag_path).and_then(|mut file| file.read_exact(&mut signature)).is_ok()
        && signature == CACHE_TAG_SIGNATURE
    {
        return Some(Marker::Cache);
    }
    is_plain_file(&directory.join(VENV_CONFIG)).then_some(Marker::VirtualEnvironment)
}
