//! The entries of `fs_read` and `fs_write`.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use crate::protected::{self, Class, Facts};
use crate::syntax::InvalidValue;

/// The folder that a [`Scope`] starts from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Base {
    /// `cwd://` and `*`: the caller's workspace.
    Workspace,
    /// `home://`: the calling principal's folder.
    Home,
    /// `data://`: the folder private to one capsule and principal.
    Data,
    /// A literal path: the host's root.
    Root,
}

impl Base {
    pub(crate) const ALL: [Self; 4] = [Self::Data, Self::Home, Self::Workspace, Self::Root];

    fn prefix(self) -> &'static str {
        match self {
            Self::Workspace => "cwd://",
            Self::Home => "home://",
            Self::Data => "data://",
            Self::Root => "/",
        }
    }

    /// Where a guest sees this folder.
    pub fn guest_path(self) -> &'static Path {
        Path::new(match self {
            Self::Workspace => "/workspace",
            Self::Home => "/capsule-home",
            Self::Data => "/capsule-data",
            Self::Root => "/",
        })
    }
}

/// A file, or a folder and everything beneath it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scope {
    pub(crate) base: Base,
    pub(crate) path: PathBuf,
}

impl Scope {
    /// The folder that the scope starts from.
    pub fn base(&self) -> Base {
        self.base
    }

    /// The path beneath that folder: plain names only, and empty for the folder itself.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The scope of the folder that holds this one.
    pub fn parent(&self) -> Option<Self> {
        Some(Self { base: self.base, path: self.path.parent()?.to_owned() })
    }

    /// `cwd://.git`, which is the grant for git itself.
    pub fn git_folder() -> Self {
        Self { base: Base::Workspace, path: ".git".into() }
    }

    /// The scope of the host path `path`, which is absolute and has no `..`.
    pub fn absolute(path: &Path) -> Self {
        Self { base: Base::Root, path: path.iter().skip(1).collect() }
    }

    /// How its own names are protected, so that a grant of it lifts that protection.
    pub fn protection(&self) -> Option<Class> {
        protected::class_beneath("".as_ref(), &self.path, Facts::default())
            .filter(|_| self.base != Base::Data)
    }

    /// This scope, or the git folder that it lies in, since that is granted as a whole.
    pub(crate) fn up_to_git_folder(self) -> Self {
        let folder = self.path.ancestors().filter(|folder| folder.ends_with(".git")).last();
        Self { path: folder.unwrap_or(&self.path).to_owned(), base: self.base }
    }

    /// Whether `other` is this scope or lies beneath it, by whole components.
    pub fn covers(&self, other: &Self) -> bool {
        self.base == other.base && other.path.starts_with(&self.path)
    }
}

impl FromStr for Scope {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = |why| InvalidValue::new(text, "a path scope", why);
        let spelled = if text == "*" { "cwd://" } else { text };
        let (base, rest) = Base::ALL
            .into_iter()
            .find_map(|base| Some((base, spelled.strip_prefix(base.prefix())?)))
            .ok_or_else(|| invalid("start it with cwd://, home://, data:// or /, or write `*`"))?;
        if rest.contains(char::is_control) {
            return Err(invalid("it holds a control character"));
        }
        if rest.contains('*') {
            return Err(invalid("globs are not supported; a folder covers all that is beneath it"));
        }
        let mut path = PathBuf::new();
        for component in Path::new(rest).components() {
            match component {
                Component::Normal(name) => path.push(name),
                Component::ParentDir => return Err(invalid("it holds `..`")),
                _ => {}
            }
        }
        Ok(Self { base, path })
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "{}{}", self.base.prefix(), self.path.display())
    }
}
