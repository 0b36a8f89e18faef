//! Looking on the disk for the protected paths that have ordinary names: virtual environments, git's
//! hooks and folders, what those and agents' files refer to, and whatever a protected symlink leads to.
//!
//! A folder is read again only when its own times have changed, so a repeated look costs a `stat`.

mod references;

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use capsule_policy::protected::{self, Class, Discovered, EntryKind, Evidence, Facts};
use parking_lot::Mutex;

use self::references::{find_references, is_referring_entry};
use crate::git::repository::Repository;
use capsule_os::paths::holds_home;
use capsule_os::paths::trace;

/// These are not searched. Their symlinks lead to a project's own packages, which must stay writable.
const SKIPPED: [&str; 5] = ["node_modules", "site-packages", "dist-packages", ".git", ".venv"];
/// A tree is searched again once this many times the length of the last search has passed. Whatever
/// a newer symlink leads to was readable until a moment before.
const REST_FACTOR: u32 = 100;
const MAX_REST: Duration = Duration::from_secs(5);
/// A change this soon after the one before may leave a file's times as they were.
const CLOCK_TICK: Duration = Duration::from_millis(20);
const MAX_FOLDERS: usize = 500_000;

/// A cache of the protected paths that only a look at the disk reveals, such as virtual environments.
#[derive(Debug, Default)]
pub struct ProtectionIndex {
    folders: Mutex<HashMap<PathBuf, Arc<Folder>>>,
    trees: Mutex<HashMap<PathBuf, Arc<Mutex<Tree>>>>,
}

#[derive(Debug, Default)]
struct Tree {
    discovered: Vec<Discovered>,
    good_until: Option<Instant>,
}

/// What one folder's entries say.
#[derive(Debug, Default)]
struct Folder {
    /// The folder and each other path that the rest depends on, with when it last changed.
    stamps: Vec<(PathBuf, Option<Stamp>)>,
    /// Whether every stamp was older than a tick of the clock.
    is_settled: bool,
    subfolders: Vec<OsString>,
    symlinks: Vec<OsString>,
    discovered: Vec<Discovered>,
    has_unreadable_repository: bool,
}

type Stamp = (u64, SystemTime);

/// A repository's configuration cannot be read, so its hooks are not known.
#[derive(Debug)]
pub struct UnknownHooks;

impl ProtectionIndex {
    /// What `folder` and those above it show right now.
    pub fn above(&self, folder: &Path) -> (Vec<Discovered>, Result<(), UnknownHooks>) {
        let (mut all, mut hooks) = (Vec::new(), Ok(()));
        for path in folder.ancestors() {
            let folder = self.folder(path);
            folder.add_discovered(path, path, &mut all);
            if folder.has_unreadable_repository {
                hooks = Err(UnknownHooks);
            }
        }
        (all, hooks)
    }

    /// What all the folders beneath `root` show, and the hidden folders of those above it. A tree
    /// that holds the user's home is too large to search, and is left to [`Self::above`].
    pub fn around<E>(&self, root: &Path, go_on: impl Fn() -> Result<(), E>) -> Result<Vec<Discovered>, E> {
        let tree = self.trees.lock().entry(root.to_owned()).or_default().clone();
        let (mut tree, start) = (tree.lock(), Instant::now());
        if tree.good_until.is_some_and(|until| start < until) {
            return Ok(tree.discovered.clone());
        }
        // Each entry is a folder, the one beneath which its names count, and how much deeper to go.
        let mut pending = Vec::from_iter((!holds_home(root)).then(|| (root.to_owned(), root, usize::MAX)));
        for above in root.ancestors() {
            let hidden = self
                .folder(above)
                .searched(above)
                .filter(|path| is_hidden(path) && !root.starts_with(path))
                .collect::<Vec<_>>();
            pending.extend(
                hidden
                    .into_iter()
                    .map(|path| (usize::from(path.ends_with(".config")), path))
                    .map(|(depth, path)| (path, above, depth)),
            );
        }
        let mut all = Vec::new();
        while let Some((path, base, depth)) = pending.pop() {
            go_on()?;
            let folder = self.folder(&path);
            folder.add_discovered(&path, base, &mut all);
            pending.extend(folder.searched(&path).filter(|_| depth > 0).map(|path| (path, base, depth - 1)));
        }
        let good_until = Some(Instant::now() + MAX_REST.min(start.elapsed() * REST_FACTOR));
        *tree = Tree { discovered: all.clone(), good_until };
        Ok(all)
    }

    fn folder(&self, path: &Path) -> Arc<Folder> {
        let known = self.folders.lock().get(path).cloned();
        if let Some(known) = known
            .filter(|known| known.is_settled && known.stamps.iter().all(|(path, then)| stamp(path) == *then))
        {
            return known;
        }
        let folder = Arc::new(Folder::read(path));
        let mut folders = self.folders.lock();
        if folders.len() >= MAX_FOLDERS {
            folders.clear();
        }
        folders.insert(path.to_owned(), folder.clone());
        folder
    }
}

impl Folder {
    fn read(path: &Path) -> Self {
        const STICKY: u32 = 0o1000;
        let settled_before = SystemTime::now() - CLOCK_TICK;
        let mut folder = Self { stamps: vec![(path.to_owned(), stamp(path))], ..Self::default() };
        // Anyone can put a symlink in a folder such as /tmp, and none there is the user's word.
        let is_own = path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.mode() & STICKY == 0);
        let (mut markers, mut referring_entries, mut hook_directories) = (Vec::new(), Vec::new(), Vec::new());
        for entry in is_own.then(|| path.read_dir().ok()).flatten().into_iter().flatten().flatten() {
            let name = entry.file_name();
            markers.extend(
                [".git", "HEAD", "objects", "refs", "pyvenv.cfg", "conda-meta"]
                    .into_iter()
                    .find(|marker| name == *marker),
            );
            referring_entries.extend(is_referring_entry(&name).then(|| name.clone()));
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => folder.subfolders.push(name),
                Ok(kind) if kind.is_symlink() => folder.symlinks.push(name),
                _ => {}
            }
        }

        let (has, mut found) = (|marker| markers.contains(&marker), Vec::new());
        if has("pyvenv.cfg") || has("conda-meta") {
            // The parts count by themselves where a project's own folder is the environment.
            found.extend(
                [path.to_owned(), path.join("bin"), path.join("lib")].map(|part| (part, Class::RunsCode)),
            );
        }
        if has("HEAD") && has("objects") && has("refs") {
            found.push((path.to_owned(), Class::Git));
        }
        match has(".git")
            .then(|| Repository::at(path)?.map_or(Ok(Vec::new()), |found| found.protected_paths()))
        {
            Some(Ok(paths)) => {
                let sources =
                    paths.iter().filter(|(_, class)| *class != Class::Git).map(|(path, _)| path.clone());
                folder
                    .stamps
                    .extend(sources.map(|path| (stamp(&path), path)).map(|(stamp, path)| (path, stamp)));
                hook_directories.extend(
                    paths
                        .iter()
                        .filter(|(path, class)| *class == Class::RunsCode && path.is_dir())
                        .map(|(path, _)| path.clone()),
                );
                found.extend(paths);
            }
            Some(Err(error)) => {
                tracing::warn!("cannot read the git configuration of {path:?}: {error}");
                folder.has_unreadable_repository = true;
            }
            None => {}
        }
        let references = find_references(path, &referring_entries, &hook_directories);
        folder.stamps.extend(references.sources.into_iter().map(|path| (path.clone(), stamp(&path))));
        found.extend(references.targets.into_iter().map(|path| (path, Class::RunsCode)));
        // The table of names covers all that is in a `.git` folder.
        found.retain(|(found, _)| !found.starts_with(path.join(".git")));
        let evidence = || Evidence::Folder(path.to_owned());
        folder.discovered =
            found.into_iter().map(|(path, class)| Discovered { path, class, evidence: evidence() }).collect();
        folder.discovered.extend(references.module_directories.into_iter().map(|path| Discovered {
            path,
            class: Class::RunsCode,
            evidence: Evidence::PythonModules,
        }));
        folder.is_settled = !folder.has_unreadable_repository
            && folder
                .stamps
                .iter()
                .flat_map(|(_, stamp)| stamp)
                .all(|(_, changed)| *changed < settled_before);
        folder
    }

    fn searched<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
        let is_kernels =
            |path: &PathBuf| ["/proc", "/sys", "/dev"].iter().any(|folder| path == Path::new(folder));
        let names = self.subfolders.iter().filter(|name| !SKIPPED.iter().any(|skipped| name == skipped));
        names.map(|name| path.join(name)).filter(move |path| !is_kernels(path))
    }

    /// Adds what this folder at `path` protects. Only the names beneath `base` make a symlink protected.
    fn add_discovered(&self, path: &Path, base: &Path, all: &mut Vec<Discovered>) {
        all.extend_from_slice(&self.discovered);
        for link in self.symlinks.iter().map(|name| path.join(name)) {
            // A guest can make a symlink with a temporary name, which must not hide anything from others.
            let facts = Facts { entry: EntryKind::Absent, ..Facts::default() };
            if let Some(class) = protected::class_beneath(base, &link, facts) {
                let targets = trace(&link).into_iter().filter(|step| !link.starts_with(step));
                all.extend(targets.map(|path| Discovered {
                    path,
                    class,
                    evidence: Evidence::Symlink(link.clone()),
                }));
            }
        }
    }
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn stamp(path: &Path) -> Option<Stamp> {
    let found = path.symlink_metadata().ok()?;
    Some((
        found.ino(),
        SystemTime::UNIX_EPOCH + Duration::new(found.ctime().try_into().ok()?, found.ctime_nsec() as u32),
    ))
}
