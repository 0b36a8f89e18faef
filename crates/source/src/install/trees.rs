//! The folder of installed trees, each named by its digest.
//!
//! Whoever fills or runs a tree holds a shared lock on its folder, and only an unlocked one is swept.
//! A tree gets its name last and loses it first, so what has a digest for a name is whole.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use capsule_policy::Digest;

use super::{at, tree};
use capsule_os::paths::create_private;

pub(super) struct Trees(pub PathBuf);

/// A tree that is being filled. It is deleted when dropped or, if its process was killed, by a sweep.
pub(super) struct Staged {
    path: PathBuf,
    held: File,
}

impl Trees {
    pub fn stage(&self) -> io::Result<Staged> {
        create_private(&self.0).map_err(crate::errors::at(&self.0))?;
        let _alone = self.lock()?;
        let path = self.unnamed()?;
        let held = File::open(&path)?;
        held.lock_shared()?;
        Ok(Staged { path, held })
    }

    /// Seals `staged` and names it. The tree is kept while the handle is open.
    pub fn commit(&self, staged: Staged) -> io::Result<(Digest, File)> {
        tree::seal(&staged.path)?;
        let digest = tree::digest(&staged.path)?;
        let path = self.0.join(digest.to_string());
        if let Ok(same) = self.hold(&path)
            && tree::digest(&path).is_ok_and(|found| found == digest)
        {
            return Ok((digest, same));
        }
        // One call for thousands of files.
        rustix::fs::syncfs(&staged.held)?;
        let folder = self.lock()?;
        if path.exists() {
            // Another process may have just installed the same. Otherwise it is damaged.
            if tree::digest(&path).is_ok_and(|found| found == digest) {
                let same = File::open(&path)?;
                return same.lock_shared().map(|()| (digest, same));
            }
            fs::rename(&path, self.unnamed()?).map_err(at(&path))?;
        }
        fs::rename(&staged.path, &path).map_err(at(&path))?;
        folder.sync_all()?;
        Ok((digest, staged.held.try_clone()?))
    }

    /// What cannot be deleted only takes up space.
    pub fn sweep(&self, pinned: &HashSet<Digest>) {
        let Ok(alone) = self.lock() else { return };
        // With `CAPSULE_HOME`, this directory may also hold the user's files.
        let is_tree = |entry: &fs::DirEntry| {
            let name = entry.file_name();
            name.to_str().is_some_and(|name| name.starts_with(".tmp") || name.parse::<Digest>().is_ok())
        };
        let entries: Vec<_> = fs::read_dir(&self.0).into_iter().flatten().flatten().filter(is_tree).collect();
        let is_pinned = |entry: &&fs::DirEntry| {
            entry.file_name().to_string_lossy().parse().is_ok_and(|digest| pinned.contains(&digest))
        };
        let take = |entry: &fs::DirEntry| {
            let held = File::open(entry.path()).ok().filter(|tree| tree.try_lock().is_ok())?;
            let path = self.unnamed().ok()?;
            _ = fs::rename(entry.path(), &path);
            Some(Staged { path, held })
        };
        let unwanted: Vec<_> = entries.iter().filter(|entry| !is_pinned(entry)).filter_map(take).collect();
        drop((alone, unwanted));
    }

    fn hold(&self, path: &Path) -> io::Result<File> {
        let (_alone, tree) = (self.lock()?, File::open(path)?);
        tree.lock_shared().map(|()| tree)
    }

    /// Held while folders come and go, so that none is swept before it is locked.
    fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.0).map_err(at(&self.0))?;
        folder.lock().map(|()| folder)
    }

    fn unnamed(&self) -> io::Result<PathBuf> {
        Ok(tempfile::TempDir::new_in(&self.0).map_err(at(&self.0))?.keep())
    }
}

impl Staged {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let folders = walkdir::WalkDir::new(&self.path)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir());
        folders.for_each(|folder| _ = fs::set_permissions(folder.path(), Permissions::from_mode(0o700)));
        _ = fs::remove_dir_all(&self.path);
    }
}
