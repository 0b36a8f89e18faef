//! The gate's rules for paths.

use std::path::{Component, Path};

use crate::access::Access;
use crate::protected::git::{self, GitFile};
use crate::protected::{self, Class, Discovered, Evidence, Facts, FoldedPath, Match, depth_of};
use crate::{Authority, Base, Capability, Denial, Kind, Reason, Scope, ScopeRoots, WorkspaceOrigin};

/// These show the host's own processes and devices as files.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];
const OWN_STATE: Reason = Reason::Never("Capsule's own state is never reachable");
const BEYOND_GIT: &str =
    "a grant of a git folder leaves out hooks and settings, and changes no stored object";

/// An access to a host path.
#[derive(Debug, Clone, Copy)]
pub struct FileOperation<'a> {
    /// Where the scopes are.
    pub roots: &'a ScopeRoots,
    /// An absolute path whose symlinks are resolved.
    pub path: &'a Path,
    /// What is to be done with it.
    pub access: Access,
    /// What is on the disk there.
    pub facts: Facts<'a>,
}

impl Access {
    /// The capability that a refusal of this access names.
    pub fn kind(self) -> Kind {
        if self.writes() { Kind::FsWrite } else { Kind::FsRead }
    }

    /// Whether it changes anything.
    pub fn writes(self) -> bool {
        !matches!(self, Self::Stat | Self::Read)
    }

    fn moves(self) -> bool {
        matches!(self, Self::Move | Self::MoveTo | Self::Symlink)
    }

    fn is_served_by(self, capability: &Capability) -> bool {
        self == Self::Stat || capability.kind() == self.kind()
    }

    fn needs(self, scope: Scope) -> Capability {
        if self.writes() { Capability::FsWrite(scope) } else { Capability::FsRead(scope) }
    }
}

/// Allows `operation` if some scope does. Where only the grant of a git folder does, the answer says
/// what kind of file the path is there.
pub fn check_file(authority: &Authority, operation: FileOperation<'_>) -> Result<Option<GitFile>, Denial> {
    let FileOperation { path, access, .. } = operation;
    let deny = |reason| Denial { capability: access.kind(), target: path.display().to_string(), reason };
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(deny(Reason::Never("the path is not resolved")));
    }
    if KERNEL_FOLDERS.iter().any(|folder| path.starts_with(folder)) {
        return Err(deny(Reason::Never("/proc, /sys and /dev are never reachable")));
    }
    let folded = FoldedPath::new(path);
    let (mut git_file, mut refusal) = (None, None);
    // A scope sorts before those beneath it, so the last refusal is that of the narrowest.
    for scope in scopes(authority, access).filter(|scope| reaches(scope, operation)) {
        match check_scope(authority, scope, operation, &folded) {
            Ok(None) => return Ok(None),
            Ok(file) => git_file = file,
            Err(reason) => refusal = Some(reason),
        }
    }
    git_file.map(Some).ok_or_else(|| deny(refusal.unwrap_or_else(|| outside(authority, operation, &folded))))
}

/// The widest scope that holds `path`, beneath whose handle the broker opens it.
pub fn widest_scope<'a>(
    authority: &'a Authority,
    roots: &ScopeRoots,
    path: &Path,
    access: Access,
) -> Option<&'a Scope> {
    let holding =
        scopes(authority, access).filter(|scope| is_usable(scope, roots) && roots.contains(scope, path));
    holding.reduce(
        |widest, scope| if root_depth(scope, roots) < root_depth(widest, roots) { scope } else { widest },
    )
}

/// Whether `path` is a folder that must be crossed to reach a grant. A guest may know that such a
/// folder exists, and nothing else about it.
pub fn is_on_the_way(authority: &Authority, roots: &ScopeRoots, path: &Path) -> bool {
    let leads_to =
        |scope: &Scope| roots.root(scope).strip_prefix(path).is_ok_and(|rest| rest != Path::new(""));
    path == Path::new("/") || scopes(authority, Access::Stat).any(leads_to)
}

fn scopes(authority: &Authority, access: Access) -> impl Iterator<Item = &Scope> {
    authority.held().iter().filter(move |held| access.is_served_by(held)).filter_map(Capability::scope)
}

fn root_depth(scope: &Scope, roots: &ScopeRoots) -> usize {
    depth_of(roots.base(scope.base)) + depth_of(&scope.path)
}

fn is_usable(scope: &Scope, roots: &ScopeRoots) -> bool {
    scope.base != Base::Workspace || roots.workspace.origin != WorkspaceOrigin::ImpliedHome
}

fn reaches(scope: &Scope, FileOperation { roots, path, access, .. }: FileOperation<'_>) -> bool {
    let is_missing_parent = || {
        let beneath_base = path.strip_prefix(roots.base(scope.base));
        scope.base != Base::Root && beneath_base.is_ok_and(|rest| scope.path.starts_with(rest))
    };
    roots.contains(scope, path) || (access == Access::MakeFolder && is_missing_parent())
}

/// Whether `scope`, which reaches the path, allows the operation.
fn check_scope(
    authority: &Authority,
    scope: &Scope,
    operation: FileOperation<'_>,
    folded: &FoldedPath<'_>,
) -> Result<Option<GitFile>, Reason> {
    let FileOperation { roots, path, access, facts } = operation;
    let (base, root_depth) = (roots.base(scope.base), root_depth(scope, roots));
    if !is_usable(scope, roots) {
        return Err(Reason::WorkspaceIsHome);
    }
    // `home://` and `data://` are kept inside the state folder, and reach only their own part.
    let is_own_part = |state: &Path| {
        matches!(scope.base, Base::Home | Base::Data) && base != state && base.starts_with(state)
    };
    if roots.state.iter().any(|state| affects(operation, folded, state) && !is_own_part(state)) {
        return Err(OWN_STATE);
    }
    if path == base && access.writes() && !matches!(access, Access::MakeFolder | Access::Touch) {
        return Err(Reason::Never("the root of a workspace, home or data folder stays as it is"));
    }
    if scope.base == Base::Data {
        return Ok(None);
    }

    let matches = protected::matches(folded, root_depth, &facts);
    let is_implied = scope.base == Base::Workspace && roots.workspace.origin != WorkspaceOrigin::Named;
    if is_implied && matches.iter().any(|found| found.class <= Class::Git && found.depth <= depth_of(base)) {
        return Err(Reason::Never(
            "the workspace is inside a protected folder; name it with --workspace to use it",
        ));
    }
    // A grant that names the protected part of the path would lift the denial.
    let protected = |class, depth: usize| {
        let names = path.iter().take(depth + 1).skip(depth_of(base) + 1);
        Reason::Protected(class, access.needs(Scope { base: scope.base, path: names.collect() }))
    };

    let git_folders = git::folder_depths(folded, &facts);
    let reads_git = || authority.held().contains(&Capability::FsRead(Scope::git_folder()));
    match git_folders.clone().filter(|depth| *depth >= root_depth).min() {
        Some(_) if access == Access::Symlink => {
            return Err(Reason::Never("a symlink in a git folder would redirect git"));
        }
        Some(depth) if depth == root_depth => {
            let file = git::allowed(folded, git_folders.max().unwrap_or(depth), access, &facts);
            return file.map(Some).ok_or(Reason::Never(BEYOND_GIT));
        }
        // Git reads the `.git` file of each submodule, which holds only a path.
        Some(depth)
            if depth == folded.len() && (access == Access::Stat || access == Access::Read && reads_git()) => {
        }
        Some(depth) => return Err(protected(Class::Git, depth)),
        None => {}
    }

    // Whoever names `node_modules` or a virtual environment has agreed to all the code in it.
    let named = depth_of(base) + 1..=root_depth;
    let discovered = facts
        .discovered
        .iter()
        .filter(|found| affects(operation, folded, &found.path) && found.applies_to(folded));
    let is_named_code = |found: &Match| found.class == Class::RunsCode && named.contains(&found.depth);
    let lifts_code = matches.iter().any(is_named_code)
        || discovered
            .clone()
            .any(|found| matches!(found.evidence, Evidence::Folder(_)) && is_named_code(&found.into()));
    let applies = |found: &Match| match found.class {
        _ if found.depth <= root_depth || (found.depth > folded.len() && !access.moves()) => false,
        Class::Git => found.depth > folded.len(),
        Class::RunsCode => access.writes() && !lifts_code,
        // A protected entry stays visible, and git must see that the files inside it are unchanged.
        Class::Credentials | Class::Hidden => {
            access != Access::Stat || (found.depth < folded.len() && !reads_git())
        }
    };
    let discovered = discovered.map(|found| match found.evidence {
        // `cwd://` does not name a workspace that is itself on `PATH`, so what lies directly in it is protected.
        Evidence::Programs
            if found.path == base && scope.base == Base::Workspace && folded.len() == depth_of(base) + 1 =>
        {
            Match { depth: folded.len(), class: found.class }
        }
        _ => found.into(),
    });
    // Git would obey a `config` in whatever folder it takes for a repository.
    let completes = facts.completes_repository && access != Access::Delete;
    let head = completes.then_some(Match { class: Class::RunsCode, depth: folded.len() });
    let all = matches.iter().copied().chain(discovered).chain(head);
    match all.filter(applies).min_by_key(|found| (found.depth > folded.len(), found.class)) {
        None => Ok(None),
        Some(found) if found.depth > folded.len() => {
            Err(Reason::Never("it is the parent of a protected path, so it is not moved or linked"))
        }
        Some(found) => Err(protected(found.class, folded.len())),
    }
}

impl From<&Discovered> for Match {
    fn from(found: &Discovered) -> Self {
        Self { class: found.class, depth: depth_of(&found.path) }
    }
}

/// Whether the operation is on `folder` or beneath it, or moves it along with a folder above.
fn affects(operation: FileOperation<'_>, folded: &FoldedPath<'_>, folder: &Path) -> bool {
    folded.is_within(folder) || (operation.access.moves() && folded.leads_to(folder))
}

/// Why no scope reaches the path.
fn outside(authority: &Authority, operation: FileOperation<'_>, folded: &FoldedPath<'_>) -> Reason {
    let FileOperation { roots, path, access, .. } = operation;
    let is_state = roots.state.iter().any(|state| folded.is_within(state));
    let needs: Vec<_> = roots
        .spellings(path)
        .filter(|scope| !is_state || matches!(scope.base, Base::Home | Base::Data))
        .map(|scope| access.needs(scope.up_to_git_folder()))
        .collect();
    match (needs.iter().find(|needed| authority.requested().covers(needed)), needs.first()) {
        (Some(needed), _) => Reason::NotGranted(needed.clone()),
        (None, Some(needed)) => Reason::NotRequested(needed.clone()),
        (None, None) => OWN_STATE,
    }
}
