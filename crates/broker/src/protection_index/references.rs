//! Follows the references in a directory's hooks, MCP entries and agent instructions.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use capsule_os::paths::{real_path, trace};
use capsule_policy::protected::references::{
    REFERRING_FILES, Reference, Role, Syntax, detect_syntax, has_script_extension, list_package_references,
    list_references,
};

/// Agents follow imports this deep.
const MAX_DEPTH: usize = 5;
/// The largest file whose references are followed, unless it is Claude Code's state.
const MAX_SCRIPT_BYTES: u64 = 256 << 10;
const MAX_STATE_BYTES: u64 = 16 << 20;
/// How many of one file's working directories its references are resolved against.
const MAX_BASE_COUNT: usize = 32;

#[derive(Default)]
pub(super) struct References {
    /// The paths that run or are obeyed, with the symlinks that lead to them. Some may not exist yet.
    pub targets: BTreeSet<PathBuf>,
    /// The directories of the Python scripts among them.
    pub module_directories: BTreeSet<PathBuf>,
    /// The result is valid for as long as none of these changes.
    pub sources: BTreeSet<PathBuf>,
    project: PathBuf,
    /// Each file that has been followed, with the name of its script if it is a `package.json`.
    visited: HashSet<(PathBuf, String)>,
}

fn list_referring_files() -> impl Iterator<Item = (Syntax, &'static str)> {
    REFERRING_FILES
        .into_iter()
        .flat_map(|(syntax, paths)| paths.split_whitespace().map(move |path| (syntax, path)))
}

/// Whether a directory entry called `name` is, or contains, a file that names others.
pub(super) fn is_referring_entry(name: &OsString) -> bool {
    static NAMES: LazyLock<HashSet<&str>> =
        LazyLock::new(|| list_referring_files().filter_map(|(_, path)| path.split('/').next()).collect());
    name.to_str().is_some_and(|name| NAMES.contains(name))
}

/// `entries` are those of `directory` that [`is_referring_entry`] accepts. `hook_directories` are its repository's.
pub(super) fn find_references(
    directory: &Path,
    entries: &[OsString],
    hook_directories: &[PathBuf],
) -> References {
    let mut references = References { project: directory.to_owned(), ..References::default() };
    for hook_directory in hook_directories {
        references.read_directory(hook_directory, Syntax::Commands);
    }
    for (syntax, path) in list_referring_files() {
        if entries.iter().any(|name| Path::new(path).starts_with(name)) {
            match path.strip_suffix('/') {
                Some(path) => references.read_directory(&directory.join(path), syntax),
                None => references.read_file(&directory.join(path), Some(syntax), 0),
            }
        }
    }
    references
}

impl References {
    fn read_directory(&mut self, directory: &Path, syntax: Syntax) {
        self.sources.insert(real_path(directory));
        for path in directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
            if path.extension() != Some("sample".as_ref()) {
                self.read_file(&path, Some(syntax), 0);
            }
        }
    }

    /// Returns `None` if `path` has been read for `script_name` already, or is no file of at most `max_bytes`.
    fn read_text(&mut self, path: &Path, script_name: &str, max_bytes: u64) -> Option<String> {
        self.sources.extend(trace(path));
        path.metadata().ok().filter(|metadata| metadata.is_file() && metadata.len() <= max_bytes)?;
        let is_new = self.visited.insert((real_path(path), script_name.to_owned()));
        is_new.then(|| std::fs::read(path).ok())?.map(String::from_utf8_lossy_owned)
    }

    /// Follows the references in the file at `path`. Without a `syntax`, its name and its shebang decide.
    fn read_file(&mut self, path: &Path, syntax: Option<Syntax>, depth: usize) {
        let max_bytes = if syntax == Some(Syntax::ClaudeState) { MAX_STATE_BYTES } else { MAX_SCRIPT_BYTES };
        let Some(text) = self.read_text(path, "", max_bytes) else { return };
        let Some(syntax) = syntax.or_else(|| detect_syntax(path, &text)) else { return };
        let parent = path.parent().unwrap_or(path).to_owned();
        let bases = match syntax {
            Syntax::Instructions | Syntax::JavaScript | Syntax::Python => vec![parent],
            _ => vec![self.project.clone(), parent],
        };
        let target_syntax = (syntax == Syntax::Instructions).then_some(syntax);
        self.add_targets(list_references(&text, syntax), bases, target_syntax, depth + 1);
    }

    fn add_targets(
        &mut self,
        references: Vec<Reference>,
        mut bases: Vec<PathBuf>,
        syntax: Option<Syntax>,
        depth: usize,
    ) {
        // Working directories sort first.
        for (role, reference) in BTreeSet::from_iter(references) {
            bases.dedup();
            for (index, base) in bases.clone().into_iter().enumerate() {
                let target = base.join(&reference);
                let file_mode = target
                    .metadata()
                    .ok()
                    .filter(|found| found.is_file())
                    .map(|found| found.permissions().mode());
                let is_run = match (role, file_mode) {
                    (Role::WorkingDirectory, _) => {
                        bases.extend((bases.len() < MAX_BASE_COUNT && target.is_dir()).then_some(target));
                        continue;
                    }
                    (Role::PackageScript, _) => {
                        self.add_package_script(&base, &reference, depth);
                        continue;
                    }
                    // The project's own directory is not protected as a whole.
                    (Role::SearchPath | Role::ModuleDirectory, _)
                        if self.project.starts_with(real_path(&target)) =>
                    {
                        continue;
                    }
                    (Role::ModuleDirectory, _) => {
                        self.module_directories.insert(real_path(&target));
                        continue;
                    }
                    (Role::SearchPath | Role::Loaded, Some(_)) => true,
                    (Role::SearchPath, None) => false,
                    (Role::Word, Some(mode)) if mode & 0o111 != 0 => true,
                    (Role::Word, Some(_)) if has_script_extension(&target) => false,
                    // A guest could create a missing script. A bare word is too often something else.
                    (Role::Word, None)
                        if index == 0
                            && has_script_extension(&target)
                            && reference.contains('/')
                            && !reference.contains([' ', '*', '$']) =>
                    {
                        false
                    }
                    _ => continue,
                };
                self.targets.extend(trace(&target));
                let is_shell_script = detect_syntax(&target, "") == Some(Syntax::Commands);
                if depth <= MAX_DEPTH && file_mode.is_some() && (is_run || is_shell_script) {
                    self.read_file(&target, syntax, depth);
                }
            }
        }
    }

    fn add_package_script(&mut self, directory: &Path, name: &str, depth: usize) {
        let path = directory.join("package.json");
        if let Some(text) = self.read_text(&path, name, MAX_SCRIPT_BYTES) {
            self.targets.extend(trace(&path));
            if depth <= MAX_DEPTH {
                self.add_targets(
                    list_package_references(&text, name),
                    vec![directory.into()],
                    None,
                    depth + 1,
                );
            }
        }
    }
}
