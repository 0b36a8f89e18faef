//! The kinds of access to a path.

/// What is to be done with a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Learn its type, size and times. Either kind of grant allows this.
    Stat,
    /// Read a file or list a folder.
    Read,
    /// Create it, or change its content or mode.
    Write,
    /// Set its times.
    Touch,
    /// Create a folder, which may be a missing parent of a write grant.
    MakeFolder,
    /// Delete it.
    Delete,
    /// Use it as the source of a rename or link, which affects every path beneath it.
    Move,
    /// Use it as the destination of a rename or link.
    MoveTo,
    /// Use it as the name of a symlink.
    Symlink,
}
