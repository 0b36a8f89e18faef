//! Where the bases of path scopes are on the host, for one call.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Base, Scope};

/// How a workspace was chosen, which decides how far it is trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkspaceOrigin {
    /// The operator named it.
    Named,
    /// It is the folder that the host happened to start in.
    Implied,
    /// As `Implied`, and it is the user's home or an ancestor of it, so `cwd://` gives nothing.
    ImpliedHome,
}

/// The folder that `cwd://` stands for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Workspace {
    /// Its canonical path.
    pub path: Arc<Path>,
    /// How it was chosen.
    pub origin: WorkspaceOrigin,
}

/// The canonical host paths that a call's scopes resolve against.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScopeRoots {
    /// `cwd://`.
    pub workspace: Workspace,
    /// `home://`.
    pub home: PathBuf,
    /// `data://`.
    pub data: PathBuf,
    /// Capsule's own state, which no grant reaches.
    pub state: Arc<[PathBuf]>,
}

impl ScopeRoots {
    /// The host folder behind `base`.
    pub fn base(&self, base: Base) -> &Path {
        match base {
            Base::Workspace => &self.workspace.path,
            Base::Home => &self.home,
            Base::Data => &self.data,
            Base::Root => Path::new("/"),
        }
    }

    /// The host path at which `scope` starts.
    pub fn root(&self, scope: &Scope) -> PathBuf {
        self.base(scope.base).components().chain(scope.path.components()).collect()
    }

    /// Whether the host path `path` is in `scope`.
    pub fn contains(&self, scope: &Scope, path: &Path) -> bool {
        self.within(scope, path).is_some()
    }

    /// The part of the host path `path` that lies beneath the root of `scope`.
    pub fn within<'a>(&self, scope: &Scope, path: &'a Path) -> Option<&'a Path> {
        beneath(beneath(path, self.base(scope.base))?, &scope.path)
    }

    /// Splits a guest's absolute path into the base it starts in and the rest.
    pub fn split_guest_path(path: &Path) -> (Base, &Path) {
        [Base::Workspace, Base::Data, Base::Home, Base::Root]
            .into_iter()
            .find_map(|base| Some((base, beneath(path, base.guest_path())?)))
            .unwrap_or((Base::Root, path))
    }

    /// Every way to write the host path `path` as a scope, the most specific first.
    pub(crate) fn spellings<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = Scope> + 'a {
        Base::ALL.into_iter().filter_map(move |base| {
            Some(Scope { base, path: path.strip_prefix(self.base(base)).ok()?.to_owned() })
        })
    }
}

/// As `Path::strip_prefix`, with a short cut for the spelling that nearly every path has.
fn beneath<'a>(path: &'a Path, folder: &Path) -> Option<&'a Path> {
    match path.as_os_str().as_bytes().strip_prefix(folder.as_os_str().as_bytes()) {
        _ if folder.as_os_str().is_empty() => Some(path),
        Some([]) => Some(Path::new("")),
        Some([b'/', rest @ ..]) if !matches!(rest, [b'/' | b'.', ..]) => {
            Some(Path::new(OsStr::from_bytes(rest)))
        }
        _ => path.strip_prefix(folder).ok(),
    }
}
