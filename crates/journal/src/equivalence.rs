//! Decides whether two versions of a file hold the same work, although a program that only reads has rewritten it.

use std::path::Path;

use capsule_policy::git_index::parse_index;

/// The largest git index whose final content a record saves.
pub(crate) const MAX_GIT_INDEX_BYTES: u64 = 16 << 20;

/// Whether `path` may be a repository's index, which `git status` rewrites to refresh its cache of file metadata.
pub(crate) fn is_git_index(path: &Path) -> bool {
    path.ends_with("index") && path.iter().any(|component| component == ".git")
}

/// Whether `first` and `second`, two contents of `path`, differ at most in cached metadata.
pub(crate) fn is_equivalent(path: &Path, first: &[u8], second: &[u8]) -> bool {
    first == second
        || (is_git_index(path)
            && parse_index(first).is_some_and(|entries| Some(entries) == parse_index(second)))
}
