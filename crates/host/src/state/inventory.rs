//! Listing and deleting all of Capsule's state.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use capsule_os::paths::{holds_home, real_path, remove_tree};
use regex::Regex;

use super::folders::Folders;
use super::keyring;
use super::layout::{PathKind, list_state_paths};
use super::ownership::{is_owned, is_private_directory, read_relocated_homes};
use super::secrets_file::SecretsFile;
use super::usage_lock::ExclusiveAccess;
use crate::error::{Error, cannot};

/// The contents of the state directories, divided into Capsule's paths and all others.
pub struct StateInventory {
    directories: Folders,
    relocated_homes: BTreeSet<PathBuf>,
    deletions: Vec<Deletion>,
    installations: Vec<PathBuf>,
    retained: Vec<PathBuf>,
}

enum Deletion {
    /// A path with all its contents. A symlink is unlinked and not followed.
    Tree(PathBuf),
    /// A directory that earlier deletions have emptied, or a symlink to one.
    EmptyDirectory(PathBuf),
}

impl StateInventory {
    /// Reads the state directories and changes nothing. A damaged policy is not an error.
    pub fn scan(directories: &Folders) -> Result<Self, Error> {
        let mut inventory = Self {
            directories: directories.clone(),
            relocated_homes: read_relocated_homes(directories),
            deletions: Vec::new(),
            installations: Vec::new(),
            retained: Vec::new(),
        };
        let (state_paths, mut shared_roots) = (list_state_paths(directories), Vec::new());
        for root in inventory.existing_roots() {
            let mut foreign = list_children(&root).map_err(cannot("read", &root))?;
            foreign.retain(|child| state_paths.iter().all(|(path, _)| !path.starts_with(child)));
            if !foreign.is_empty() || holds_home(&root) {
                shared_roots.push(root);
            }
            inventory.retained.extend(foreign);
        }
        for (path, kind) in state_paths {
            let is_dedicated = shared_roots.iter().all(|root| path.parent() != Some(root));
            inventory.classify_path(path, kind, is_dedicated)?;
        }
        Ok(inventory)
    }

    /// The state directories that exist.
    pub fn existing_roots(&self) -> BTreeSet<PathBuf> {
        self.directories.roots().into_iter().filter(|root| root.is_dir()).map(Path::to_owned).collect()
    }

    /// Whether there is no path of Capsule's.
    pub fn is_empty(&self) -> bool {
        self.deletions.is_empty()
    }

    /// The paths that are not deleted: foreign files, and the targets of symlinks.
    pub fn retained_paths(&self) -> &[PathBuf] {
        &self.retained
    }

    /// The directories to which the policy relocates a `home://`. They are not deleted.
    pub fn relocated_homes(&self) -> &BTreeSet<PathBuf> {
        &self.relocated_homes
    }

    /// Deletes every installation's keyring items. Call it before [`Self::delete_files`], which deletes their index.
    pub fn delete_keyring_items(&self, _access: &ExclusiveAccess<'_>) -> Result<(), Error> {
        let is_available = !self.installations.is_empty() && keyring::is_available();
        for directory in &self.installations {
            if is_available {
                // This also finds the items that a damaged `secrets.json` no longer lists.
                keyring::sweep(directory, &[]).map_err(cannot("delete the keyring items of", directory))?;
            } else if let Ok(secrets) = SecretsFile::read(directory) {
                secrets.purge()?;
            }
        }
        Ok(())
    }

    /// Deletes Capsule's paths, and each state directory that is then empty. After an error or an interruption, a new
    /// inventory lists the remainder.
    pub fn delete_files(self, _access: &ExclusiveAccess<'_>) -> Result<(), Error> {
        for deletion in &self.deletions {
            let (path, result) = match deletion {
                Deletion::Tree(path) => (path, remove_tree(path)),
                Deletion::EmptyDirectory(path) if path.is_symlink() => (path, fs::remove_file(path)),
                Deletion::EmptyDirectory(path) => (path, fs::remove_dir(path)),
            };
            match result {
                // An empty mount point is the user's.
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => result.map_err(cannot("delete", path))?,
            }
        }
        for root in self.existing_roots().iter().rev() {
            if !holds_home(root) && !self.relocated_homes.contains(root) {
                // This fails, as it must, if the directory has other contents.
                _ = fs::remove_dir(root);
            }
        }
        Ok(())
    }

    /// Adds `path` to the deletions or to the retained paths. Returns whether nothing will remain at `path`.
    fn classify_path(&mut self, path: PathBuf, kind: PathKind, is_dedicated: bool) -> Result<bool, Error> {
        let metadata = match path.symlink_metadata() {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(true);
            }
            metadata => metadata.map_err(cannot("read", &path))?,
        };
        let target = real_path(&path);
        let is_deleted = match kind {
            PathKind::Directory(rules) if path.is_dir() && !self.relocated_homes.contains(&target) => {
                let is_removable = is_dedicated || is_private_directory(&metadata);
                return self.classify_children(path, rules, is_dedicated && metadata.is_dir(), is_removable);
            }
            _ if self.relocated_homes.iter().any(|home| home.starts_with(&target)) => false,
            kind => is_owned(&self.directories, &path, &metadata, kind, is_dedicated),
        };
        if !is_deleted {
            self.retained.push(path);
            return Ok(false);
        }
        self.retained.extend((metadata.is_symlink() && target.exists()).then_some(target));
        self.installations.extend(matches!(kind, PathKind::Installation).then(|| path.clone()));
        self.deletions.push(Deletion::Tree(path));
        Ok(true)
    }

    /// As [`Self::classify_path`] for a directory. `is_removable` says whether it is Capsule's even if it is empty.
    fn classify_children(
        &mut self,
        directory: PathBuf,
        rules: &[(&str, PathKind)],
        is_dedicated: bool,
        is_removable: bool,
    ) -> Result<bool, Error> {
        let children = match list_children(&directory) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied && !is_removable => Vec::new(),
            children => children.map_err(cannot("read", &directory))?,
        };
        let compile_rule = |(pattern, kind): &(&str, PathKind)| {
            (Regex::new(&format!("^(?:{pattern})$")).expect("the layout's patterns are valid"), *kind)
        };
        let rules: Vec<_> = rules.iter().map(compile_rule).collect();
        let (deletion_count, retained_count) = (self.deletions.len(), self.retained.len());
        let mut is_emptied = is_removable || !children.is_empty();
        for child in children {
            let name = child.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            match rules.iter().find(|(pattern, _)| pattern.is_match(name)) {
                Some((_, kind)) => is_emptied &= self.classify_path(child, *kind, is_dedicated)?,
                None => {
                    is_emptied = false;
                    self.retained.push(child);
                }
            }
        }
        if is_emptied {
            self.deletions.push(Deletion::EmptyDirectory(directory));
        } else if self.deletions.len() == deletion_count {
            self.retained.truncate(retained_count);
            self.retained.push(directory);
        }
        Ok(is_emptied)
    }
}

/// Lists `directory` in descending order, so that `NAME.sock` is deleted before the `NAME.lock` that identifies it.
fn list_children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut children =
        directory.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    children.sort_by(|left, right| right.cmp(left));
    Ok(children)
}
