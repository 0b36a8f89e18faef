//! The paths that an entry's arguments and settings name. A cell has none of them unless the capsule requests them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use capsule_host::policy::{Base, Capabilities, Capability, EnvName, EnvVar, Kind, Scope};

use crate::catalogue::Entry;
use crate::clients::text_of;

/// A cell has its own view of these.
const SYSTEM_DIRECTORIES: [&str; 8] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/dev", "/proc", "/sys"];
/// The suffixes of the variables whose value is a path even if it is a single word.
const PATH_SUFFIXES: [&str; 10] =
    ["PATH", "PATHS", "FILE", "DIR", "DIRS", "DIRECTORY", "FOLDER", "ROOT", "DB", "REPO"];
/// The prefixes of the schemes that name a database file, as in `sqlite+aiosqlite:`.
const DATABASE_SCHEMES: [&str; 2] = ["sqlite", "duckdb"];

/// A path that the entry names.
#[derive(Debug)]
pub struct NamedPath {
    /// The variable or argument that names it.
    pub origin: String,
    pub scope: Scope,
    pub usage: PathUsage,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PathUsage {
    /// The catalogue says that the server works on it, in place of the workspace.
    Root,
    /// The catalogue says that the server stores its data in that directory.
    StorageDirectory,
    /// The same for a file. Its scope is the file's directory, where a temporary file or a journal is created.
    StorageFile,
    /// Nothing is known about it, so it is only read.
    Unknown,
}

pub struct PathResolver<'a> {
    pub workspace: &'a Path,
    /// The entry's `cwd`, unless that is whichever workspace the client has open.
    pub fixed_directory: Option<&'a Path>,
    /// The arguments and settings that had `${workspaceFolder}`, which does not depend on `fixed_directory`.
    pub workspace_values: &'a [String],
    pub catalogue_entry: Option<&'a Entry>,
    /// The values of `--ignore-path`.
    pub ignored_paths: &'a [PathBuf],
}

impl PathResolver<'_> {
    /// Lists the paths in `args` from `start_index` on, and rewrites each as the cell will find it.
    pub fn resolve_arguments(&self, args: &mut [String], start_index: usize) -> Result<Vec<NamedPath>> {
        let mut paths = Vec::new();
        for index in start_index..args.len() {
            let argument = args[index].clone();
            let (option, value) = match argument.split_once('=') {
                Some((option, value)) if option.starts_with('-') => (option, value),
                _ if argument.starts_with('-') => continue,
                _ => (index.checked_sub(1).map_or("", |previous| args[previous].as_str()), &*argument),
            };
            let usage = match self.catalogue_entry {
                Some(entry) if entry.paths_in_args => PathUsage::Root,
                Some(entry) if let Some(pair) = entry.args.windows(2).find(|pair| pair[0] == option) => {
                    get_default_usage(&pair[1])
                }
                _ => PathUsage::Unknown,
            };
            let rewritten = self.for_value(&argument).resolve_value(
                &format!("argument {}", index + 1),
                value,
                usage,
                &mut paths,
            )?;
            args[index] = format!("{}{rewritten}", &argument[..argument.len() - value.len()]);
        }
        Ok(paths)
    }

    /// Lists the paths in the `value` of the variable `name`, and rewrites each as the cell will find it.
    pub fn resolve_setting(&self, name: &str, value: &mut String) -> Result<Vec<NamedPath>> {
        let usage = match self.catalogue_entry.and_then(|entry| entry.env.get(name)) {
            Some(EnvVar::String { default: Some(default) }) => get_default_usage(default),
            _ => PathUsage::Unknown,
        };
        let mut paths = Vec::new();
        // `NODE_ENV=test` does not name the directory `test`.
        if value.contains(['/', '.'])
            || PATH_SUFFIXES.iter().any(|suffix| name.to_uppercase().ends_with(suffix))
        {
            *value = self.for_value(value).resolve_value(name, value, usage, &mut paths)?;
        }
        Ok(paths)
    }

    /// Adds to `paths` the one that `value` is, or those that it lists. Returns the rewritten value.
    fn resolve_value(
        &self,
        origin: &str,
        value: &str,
        usage: PathUsage,
        paths: &mut Vec<NamedPath>,
    ) -> Result<String> {
        let (prefix, path, query) = self.split_uri(value).unwrap_or(("", value.to_owned(), ""));
        let mut rewritten = String::new();
        let is_list = usage == PathUsage::Unknown
            && path.contains('/')
            && !path.contains("://")
            && !self.base_directory().join(&path).exists();
        for item in path.split_inclusive(|c: char| is_list && [',', ':', ';'].contains(&c)) {
            let text = if is_list { item.trim_end_matches([',', ':', ';']) } else { item };
            match self
                .resolve_path(text, usage)
                .with_context(|| format!("cannot use the path in {origin}"))?
            {
                Some((scope, new_text)) => {
                    paths.push(NamedPath { origin: origin.to_owned(), scope, usage });
                    rewritten += &(new_text + &item[text.len()..]);
                }
                None => rewritten += item,
            }
        }
        Ok(if rewritten == path { value.to_owned() } else { format!("{prefix}{rewritten}{query}") })
    }

    /// Splits a `file:` or database URI into the text before its path, the decoded path, and its query.
    fn split_uri<'v>(&self, value: &'v str) -> Option<(&'v str, String, &'v str)> {
        let (address, query) = value.split_at(value.find('?').unwrap_or(value.len()));
        let (scheme, rest) = address.trim_start_matches("jdbc:").split_once(':')?;
        // After a database scheme, `///` starts a relative path in some libraries and an absolute one in others.
        let separators: &[&str] = match scheme {
            "file" => &["//localhost", "//", ""],
            _ if DATABASE_SCHEMES.iter().any(|name| scheme.starts_with(name)) => &["///", "//", ""],
            _ => return None,
        };
        let mut candidates = Vec::new();
        for path in separators.iter().filter_map(|separator| rest.strip_prefix(separator)) {
            let prefix = &address[..address.len() - path.len()];
            let url =
                path.starts_with('/').then(|| url::Url::parse(&format!("file://{path}")).ok()).flatten();
            let decoded = url.and_then(|url| text_of(&url.to_file_path().ok()?).ok());
            candidates.extend([path.to_owned()].into_iter().chain(decoded).map(|path| (prefix, path, query)));
        }
        let index = candidates.iter().position(|(_, path, _)| self.base_directory().join(path).exists());
        candidates.into_iter().nth(index.unwrap_or(0))
    }

    /// Returns the scope of the path `text` and its spelling in a cell, or `None` if it needs no grant.
    fn resolve_path(&self, text: &str, usage: PathUsage) -> Result<Option<(Scope, String)>> {
        let (path, joined) = (Path::new(text), self.base_directory().join(text));
        // A server's root restricts it, and its storage is created, even if the path does not exist yet.
        if text.is_empty() || is_data_path(text) || (usage == PathUsage::Unknown && !joined.exists()) {
            return Ok(None);
        }
        let real_path = capsule_os::paths::real_path(&joined);
        let is_system = is_in_system_directory(&real_path);
        let is_ignored =
            |ignored: &PathBuf| capsule_os::paths::real_path(&self.workspace.join(ignored)) == real_path;
        if usage != PathUsage::Root
            && ((is_system && usage == PathUsage::Unknown && !real_path.starts_with(self.workspace))
                || self.ignored_paths.iter().any(is_ignored))
        {
            return Ok(None);
        }
        let follows_workspace = path.is_relative() && self.fixed_directory.is_none();
        let (scheme, cell_path) = match real_path.strip_prefix(self.workspace) {
            Ok(relative) if follows_workspace => ("cwd://", relative),
            _ => ("", &*real_path),
        };
        let granted_path =
            cell_path.parent().filter(|_| usage == PathUsage::StorageFile).unwrap_or(cell_path);
        let scope = format!("{scheme}{}", text_of(granted_path)?);
        let is_unchanged =
            path.components().filter(|part| *part != Component::CurDir).eq(cell_path.components());
        let cell_text =
            if is_unchanged { text.to_owned() } else { text_of(&Path::new(".").join(cell_path))? };
        Ok(Some((scope.parse()?, cell_text)))
    }

    /// Returns the resolver for the argument or setting `value`.
    fn for_value(&self, value: &str) -> Self {
        let follows_workspace = self.workspace_values.iter().any(|known| known == value);
        Self { fixed_directory: self.fixed_directory.filter(|_| !follows_workspace), ..*self }
    }

    fn base_directory(&self) -> &Path {
        self.fixed_directory.unwrap_or(self.workspace)
    }
}

fn is_data_path(text: &str) -> bool {
    Path::new(text).starts_with(Base::Data.guest_path())
}

pub fn is_in_system_directory(path: &Path) -> bool {
    SYSTEM_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
}

/// Returns the usage of an option or a variable to which the catalogue gives the value `default`.
fn get_default_usage(default: &str) -> PathUsage {
    match Path::new(default).extension() {
        _ if !is_data_path(default) => PathUsage::Unknown,
        Some(_) => PathUsage::StorageFile,
        None => PathUsage::StorageDirectory,
    }
}

/// Lists the variables that say where the server of `entry` stores its data.
pub fn list_storage_variables(entry: &Entry) -> impl Iterator<Item = &EnvName> {
    entry.env.iter().filter_map(|(name, variable)| {
        matches!(variable, EnvVar::String { default: Some(default) } if is_data_path(default)).then_some(name)
    })
}

impl NamedPath {
    /// Lists the capabilities that it needs. `catalogue_requests` are what the server would get of the workspace.
    pub fn list_requests(&self, catalogue_requests: &Capabilities) -> Result<Vec<Capability>> {
        let read = Capability::FsRead(self.scope.clone());
        match self.usage {
            PathUsage::Unknown => Ok(vec![read]),
            PathUsage::StorageDirectory | PathUsage::StorageFile => {
                Ok(vec![read, Capability::FsWrite(self.scope.clone())])
            }
            PathUsage::Root => (catalogue_requests.iter())
                .filter_map(|request| Some((request.kind(), request.scope()?.path().display())))
                .map(|(kind, suffix)| Ok(Kind::parse(kind, &format!("{}/{suffix}", self.scope))?))
                .collect(),
        }
    }

    /// Returns whether one of `grants` gives `request`, or deliberately gives a part of it that the server can work with.
    pub fn is_answered_by(&self, request: &Capability, grants: &Capabilities, workspace: &Path) -> bool {
        let get_host_path = |capability: &Capability| {
            let scope = capability.scope()?;
            match scope.base() {
                Base::Workspace => Some(workspace.join(scope.path())),
                Base::Root => Some(Path::new("/").join(scope.path())),
                Base::Home | Base::Data => None,
            }
        };
        let Some(requested) = get_host_path(request) else { return false };
        let is_readable = |suffix: &Path| {
            format!("cwd://{}", suffix.display())
                .parse::<Scope>()
                .is_ok_and(|scope| scope.protection().is_none_or(|class| !class.forbids_reading()))
        };
        (grants.iter().filter(|grant| grant.kind() == request.kind()).filter_map(get_host_path)).any(
            |granted| {
                granted == requested
                    || (granted.starts_with(&requested) && self.usage != PathUsage::StorageFile)
                    || requested.strip_prefix(&granted).is_ok_and(is_readable)
            },
        )
    }
}
