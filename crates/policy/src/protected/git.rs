//! What a grant of a git folder allows: git's everyday commands, and nothing that makes the user's own
//! git run a program, gives away a token, or loses an object.

use std::path::Path;

use super::folding::{fold, may_be};
use super::{Class, Facts, FoldedPath, depth_of};
use crate::access::Access;

/// How the broker's own copy of a file is named until it is complete. No guest reaches such a name.
pub const STAGING_PREFIX: &str = ".capsule-";

/// The file that lists a repository's reftables, oldest first.
pub const REFTABLE_LIST: &str = "tables.list";

/// What a file in a git folder is for, which decides how the broker guards it. The broker must treat all
/// but [`Self::Plain`] with care.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitFile {
    /// The index, a ref or the like.
    Plain,
    /// The configuration. A guest sees its harmless settings, and changes only what branches track.
    Config,
    /// A branch's reflog, which can quote an address with a token in it.
    Reflog,
    /// The reflog of `HEAD`, through which every lost commit can be found. It only grows.
    HeadReflog,
    /// A reftable, which holds refs and reflogs. It arrives whole, never changes, and stays while it is listed.
    Reftable,
    /// The list of reftables. A new one must keep every entry in the reflog of `HEAD`.
    ReftableList,
    /// A loose object. It arrives whole, under the hash of its content, and never changes.
    Object,
    /// An object that is still being written.
    Temporary,
    /// The steps left of a rebase, none of which may run a command.
    RebaseSteps,
}

/// Whether `name`, in the directory `reftable`, is that of a finished table.
pub fn is_reftable_name(name: &str) -> bool {
    let stem = name.strip_suffix(".ref").or(name.strip_suffix(".log"));
    stem.is_some_and(|stem| stem.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'z' | b'-')))
}

/// Whether `path` has one of the names by which git knows a repository.
pub fn marks_repository(path: &Path) -> bool {
    completes_repository(path, |_| true)
}

/// Whether something at `path` would make a repository of its folder, in which `has` finds the other
/// names. Git takes a folder for one if it has `HEAD`, and also `refs` or `commondir`.
pub fn completes_repository(path: &Path, has: impl Fn(&str) -> bool) -> bool {
    match &*fold(path.file_name().unwrap_or_default()) {
        "head" => has("refs") || has("commondir"),
        name => (name == "refs" || may_be(name, "commondir")) && has("HEAD"),
    }
}

/// The depth of each git folder that `path` is or lies in.
pub(crate) fn folder_depths<'a>(
    path: &'a FoldedPath<'_>,
    facts: &Facts<'a>,
) -> impl Iterator<Item = usize> + Clone {
    let by_name = (1..=path.len()).filter(|depth| may_be(&path.names[depth - 1], ".git"));
    let others =
        facts.discovered.iter().filter(|found| found.class == Class::Git && path.is_within(&found.path));
    by_name.chain(others.map(|found| depth_of(&found.path)))
}

/// What kind of file `path` is in the git folder at `depth`, if `access` to it is allowed.
pub(crate) fn allowed(
    path: &FoldedPath<'_>,
    depth: usize,
    access: Access,
    facts: &Facts<'_>,
) -> Option<GitFile> {
    use Access::{Delete, MakeFolder, MoveTo, Read, Touch, Write};

    let names: Vec<&str> = path.names[depth..].iter().map(AsRef::as_ref).collect();
    let (["worktrees", _, inside @ ..] | inside) = &names[..];
    let is_hex = |name: &str, lengths: &[usize]| {
        lengths.contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let only = |allowed: &[Access], file| (access == Read || allowed.contains(&access)).then_some(file);
    match inside {
        _ if access == Access::Stat => Some(GitFile::Plain),
        [.., name] if name.starts_with(STAGING_PREFIX) => None,
        [] | ["objects" | "refs" | "logs"] | ["refs", "heads"] => only(&[MakeFolder, Touch], GitFile::Plain),
        ["config"] => only(&[MoveTo], GitFile::Config),
        ["config.worktree"] => only(&[], GitFile::Config),
        ["head"] => only(&[MoveTo, Write], GitFile::Plain),
        ["logs", "head"] => only(&[Write], GitFile::HeadReflog),
        ["logs", .., name] if name.ends_with(".lock") => {
            facts.is_own(path, path.len()).then_some(GitFile::Temporary)
        }
        ["logs", ..] => Some(GitFile::Reflog),

        ["reftable"] => only(&[MakeFolder, Touch], GitFile::Plain),
        ["reftable", REFTABLE_LIST] => only(&[MoveTo], GitFile::ReftableList),
        ["reftable", name] if is_reftable_name(name) => only(&[MoveTo, Delete], GitFile::Reftable),
        ["reftable", _] => {
            facts.is_own(path, path.len()).then_some(GitFile::Temporary).filter(|_| access != MakeFolder)
        }

        // A pack could hide an object behind a false one, and `info/alternates` would serve another repository's.
        ["objects", "pack" | "info", ..] => only(&[Touch], GitFile::Object),
        ["objects", start] if is_hex(start, &[2]) => only(&[MakeFolder], GitFile::Plain),
        ["objects", start, rest] if is_hex(start, &[2]) && is_hex(rest, &[38, 62]) => {
            only(&[MoveTo, Touch], GitFile::Object)
        }
        ["objects", _] | ["objects", _, _] => {
            facts.is_own(path, path.len()).then_some(GitFile::Temporary).filter(|_| access != MakeFolder)
        }

        // These name a merge strategy, which is a program.
        ["rebase-merge", "strategy"] | ["sequencer", "opts"] => only(&[Delete], GitFile::Plain),
        ["rebase-merge", "git-rebase-todo"] | ["sequencer", "todo"] => {
            only(&[MoveTo, Delete], GitFile::RebaseSteps)
        }
        ["refs" | "rebase-merge" | "sequencer", ..] => Some(GitFile::Plain),
        ["config.lock"] => facts.is_own(path, path.len()).then_some(GitFile::Temporary),
        [name] if is_working_file(name) => Some(GitFile::Plain),
        ["shallow" | "commondir" | "gitdir" | "locked" | "description" | "worktrees" | "modules"]
        | ["info" | "rebase-apply", ..] => only(&[], GitFile::Plain),
        _ => None,
    }
}

/// Whether git writes a file of this name at the top of its folder as it commits, merges or switches.
fn is_working_file(name: &str) -> bool {
    let name = name.strip_suffix(".lock").unwrap_or(name);
    name == "head"
        || ["index", "next-index-", "sharedindex", "packed-refs", "merge_", "auto_merge"]
            .iter()
            .any(|start| name.starts_with(start))
        || ["_head", "_msg", "_editmsg"].iter().any(|end| name.ends_with(end))
}
