//! Finding a repository, and what its configuration makes git run, which no table can list.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use capsule_policy::protected::Class;
use gix_config::path::interpolate;
use gix_object::{Find, FindHeader};

use super::config;
use capsule_os::paths::real_path;
use capsule_os::paths::trace;

/// The git folders of one work tree, as real paths.
pub(crate) struct Repository {
    work_tree: PathBuf,
    /// Where its `HEAD` and index are.
    own: PathBuf,
    /// Where its objects and configuration are. Linked worktrees share this.
    pub common: PathBuf,
}

impl Repository {
    /// The repository whose work tree is `work_tree`, if there is one.
    pub fn at(work_tree: &Path) -> io::Result<Option<Self>> {
        let entry = work_tree.join(".git");
        let own = match entry.metadata() {
            Ok(found) if found.is_dir() => entry,
            Ok(found) if found.is_file() => match fs::read_to_string(&entry)?.strip_prefix("gitdir: ") {
                Some(path) => work_tree.join(path.trim_end()),
                None => return Ok(None),
            },
            Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Err(error);
            }
            _ => return Ok(None),
        };
        let common = match fs::read_to_string(own.join("commondir")) {
            Ok(common) => own.join(common.trim_end()),
            Err(error) if error.kind() == ErrorKind::NotFound => own.clone(),
            Err(error) => return Err(error),
        };
        Ok(Some(Self { work_tree: work_tree.to_owned(), own: real_path(&own), common: real_path(&common) }))
    }

    pub fn get_index_path(&self) -> PathBuf {
        self.own.join("index")
    }

    /// The content of the object `object_id`, unless it is missing, damaged or larger than `max_bytes`.
    pub fn read_blob(&self, object_id: gix_hash::ObjectId, max_bytes: u64) -> Option<Vec<u8>> {
        let (objects, mut buffer) =
            (gix_odb::at(self.common.join("objects"), object_id.kind()).ok()?, Vec::new());
        objects.try_header(&object_id).ok()?.filter(|header| header.size <= max_bytes)?;
        Some(objects.try_find(&object_id, &mut buffer).ok()??.data.to_vec())
    }

    /// The configuration that git would use in it.
    pub(crate) fn config(&self) -> io::Result<gix_config::File> {
        let own = [self.common.join("config"), self.own.join("config.worktree")];
        config::read(config::global_files().into_iter().chain(own), Some(&self.own))
    }

    /// Its git folder, hooks and configuration files, wherever they are. If none of these has
    /// changed, neither has the answer.
    pub fn protected_paths(&self) -> io::Result<Vec<(PathBuf, Class)>> {
        let (config, home) = (self.config()?, std::env::home_dir());
        let resolve = |values: Vec<_>, base: &Path| -> io::Result<Vec<PathBuf>> {
            let context = interpolate::Context { home_dir: home.as_deref(), ..Default::default() };
            let values = values.into_iter().map(gix_config::Path::from).filter(|value| !value.is_empty());
            values.map(|value| Ok(base.join(value.interpolate(context).map_err(config::invalid)?))).collect()
        };
        let mut hooks = resolve(config.strings("core.hooksPath").unwrap_or_default(), &self.work_tree)?;
        hooks.push(self.common.join("hooks"));
        // A hook is often a symlink to a script in the work tree.
        let scripts = hooks.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
        hooks.extend(scripts.filter(|path| path.is_symlink()).collect::<Vec<_>>());

        let mut settings = config::global_files();
        settings.extend([self.common.join("config"), self.own.join("config.worktree")]);
        for section in
            ["include", "includeIf"].into_iter().flat_map(|name| config.sections_by_name(name)).flatten()
        {
            let beside = section.meta().path.as_deref().and_then(Path::parent).unwrap_or(&self.common);
            settings.extend(resolve(section.values("path"), beside)?);
        }
        let classed = |paths: Vec<PathBuf>, class| {
            paths.into_iter().flat_map(|path| trace(&path)).map(move |path| (path, class))
        };
        let all = classed(hooks, Class::RunsCode).chain(classed(settings, Class::Credentials));
        Ok(all.chain([(self.common.clone(), Class::Git)]).collect())
    }
}

/// Where the linked worktree or submodule `workspace` keeps its repository. Anyone can write a `.git`
/// file into an archive, so the repository must point back at the workspace.
pub(crate) fn linked_folder(workspace: &Path) -> Option<PathBuf> {
    let entry = Some(workspace.join(".git")).filter(|entry| entry.is_file())?;
    let Repository { own, common, .. } = Repository::at(workspace).ok()??;
    let points_back = if own.parent() == Some(&common.join("worktrees")) {
        real_path(&own.join(fs::read_to_string(own.join("gitdir")).ok()?.trim_end())) == entry
    } else {
        let work_tree = config::read([own.join("config")], None).ok()?.string("core.worktree")?.to_string();
        own == common && real_path(&own.join(work_tree)) == workspace
    };
    points_back.then_some(common)
}
