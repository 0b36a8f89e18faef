//! The paths that a folder's grant leaves out, unless the grant itself names one.
//!
//! The rules apply at any depth, to paths whose symlinks are already resolved. Most go by name, and
//! those are all in `table.rs`. The rest need [`Facts`] from the disk, which the broker gathers.

pub mod content;
mod folding;
pub mod git;
pub mod references;
mod table;

use std::path::{Path, PathBuf};

pub(crate) use self::folding::FoldedPath;
pub use self::folding::fold;
pub use self::table::is_temporary_name;

/// Why a path is protected, the graver reason first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// It holds credentials, so it is neither read nor changed.
    Credentials,
    /// It is a git folder, whose history holds deleted secrets.
    Git,
    /// It has a hidden name that is not known to be harmless, so it is neither read nor changed.
    Hidden,
    /// The host runs it or an agent obeys it, so it is read but not changed.
    RunsCode,
}

/// What is at the end of a path.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum EntryKind {
    /// Nobody has looked yet. Rules that depend on the answer pass, so the gate must be asked again.
    NotChecked,
    /// Nothing.
    Absent,
    /// A folder.
    Folder,
    /// Anything else.
    #[default]
    File,
    /// A file that contains a private key.
    PrivateKey,
    /// A file that contains a token or a password.
    Secret {
        /// Whether the file's content in git's index has each of them too.
        is_tracked: bool,
    },
}

/// A path that is protected although its name does not say so.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Discovered {
    /// Its real path. The protection covers all that is beneath it.
    pub path: PathBuf,
    /// How it is protected.
    pub class: Class,
    /// What makes it so.
    pub evidence: Evidence,
}

/// How a [`Discovered`] path was found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Evidence {
    /// The contents of this folder, such as a `pyvenv.cfg` or a repository's configuration.
    Folder(PathBuf),
    /// This symlink leads to it, and has a protected name.
    Symlink(PathBuf),
    /// The host runs it, or looks for programs in it.
    Programs,
    /// A Python script in it runs with no build. Only what that could import is protected.
    PythonModules,
}

/// What the broker has seen on the disk around one path.
#[derive(Debug, Clone, Copy, Default)]
pub struct Facts<'a> {
    /// What is there.
    pub entry: EntryKind,
    /// The protected paths nearby that have ordinary names.
    pub discovered: &'a [Discovered],
    /// Those among the path and its ancestors that the guest itself created as temporary files.
    pub own_temporaries: &'a [PathBuf],
    /// Whether the path and its neighbours together would let git take their folder for a repository.
    pub completes_repository: bool,
}

impl Discovered {
    /// Whether it applies to `path`, which is its own path, or is above or beneath that.
    pub(crate) fn applies_to(&self, path: &FoldedPath<'_>) -> bool {
        let is_module = |name: &str| [".py", ".pyc", ".so"].iter().any(|suffix| name.ends_with(suffix));
        match path.names.get(depth_of(&self.path)..) {
            _ if self.evidence != Evidence::PythonModules => true,
            Some([name]) => is_module(name),
            Some([directory, name]) => directory == "__pycache__" || name.starts_with("__init__."),
            _ => false,
        }
    }
}

/// One rule that applies to a path.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Match {
    pub class: Class,
    /// How many of the path's names lead to what the rule protects.
    pub depth: usize,
}

impl Class {
    /// Whether it forbids reading too.
    pub fn forbids_reading(self) -> bool {
        self != Self::RunsCode
    }
}

impl Facts<'_> {
    /// Whether the guest may treat the first `depth` names of `path` as a temporary file of its own.
    pub(crate) fn is_own(&self, path: &FoldedPath<'_>, depth: usize) -> bool {
        (depth == path.len() && matches!(self.entry, EntryKind::NotChecked | EntryKind::Absent))
            || self.own_temporaries.iter().any(|own| depth_of(own) == depth)
    }
}

/// The gravest protection that `path` has and its ancestor `root` does not.
pub fn class_beneath(root: &Path, path: &Path, facts: Facts<'_>) -> Option<Class> {
    let (folded, root_depth) = (FoldedPath::new(path), depth_of(root));
    let by_name = table::matches(&folded, root_depth, &facts).into_iter();
    let by_name = by_name.filter(|found| (root_depth + 1..=folded.len()).contains(&found.depth));
    let discovered = facts.discovered.iter();
    let discovered =
        discovered.filter(|found| depth_of(&found.path) > root_depth && folded.is_within(&found.path));
    by_name.map(|found| found.class).chain(discovered.map(|found| found.class)).min()
}

/// The rules by name that apply to `path`, and those that start in it and end beneath it.
pub(crate) use self::table::matches;

/// How many names a path has.
pub(crate) fn depth_of(path: &Path) -> usize {
    path.components().count() - usize::from(path.has_root())
}
