//! The one place where Capsule finds a program to run. It never takes one from a workspace, or from
//! a folder that some guest can write or could have written.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use capsule_policy::protected::{self, Class, Discovered, Evidence};
use capsule_policy::{Digest, Escaped};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use capsule_os::paths::create_private;
use capsule_os::paths::holds_home;
use capsule_os::paths::trace;

/// The folders of the system's own programs and libraries.
pub const SYSTEM_FOLDERS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
const RECORD_VERSION: u32 = 1;

/// Finds programs, and knows which folders they must not come from.
#[derive(Debug)]
pub struct Programs {
    /// Holds a file for each folder that a guest of any host was ever let write. What it wrote outlasts its grant.
    records: PathBuf,
    recorded: RwLock<BTreeSet<PathBuf>>,
    untrusted: RwLock<BTreeSet<PathBuf>>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    folder: String,
}

/// Why there is no program to run.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ProgramError {
    /// Nothing has that name.
    #[error("cannot find `{}`", Escaped(.0.display()))]
    NotFound(PathBuf),
    /// The only one with that name is in an untrusted folder.
    #[error("{} is not run, since {} is a workspace or a folder that a tool was let write", Escaped(.program.display()), Escaped(.folder.display()))]
    Untrusted {
        /// Its path.
        program: PathBuf,
        /// The folder.
        folder: PathBuf,
    },
    /// It is not known which folders are untrusted.
    #[error("cannot read {}: {why}", Escaped(.path.display()))]
    Records {
        /// The folder of the records, or one of them.
        path: PathBuf,
        /// What the system said.
        why: String,
    },
}

impl Programs {
    /// Keeps its records in the folder `records`, which it creates when it first needs to.
    pub fn new(records: PathBuf) -> Self {
        Self { records, recorded: RwLock::default(), untrusted: RwLock::default() }
    }

    /// From now on this process runs nothing from `folder`.
    pub fn distrust(&self, folder: &Path) {
        if !self.untrusted.read().contains(folder) {
            self.untrusted.write().insert(folder.to_owned());
        }
    }

    /// From now on no host of this state folder runs anything from `folder`.
    pub fn record_writable(&self, folder: &Path) -> io::Result<()> {
        if self.recorded.read().contains(folder) {
            return Ok(());
        }
        let record = Record { version: RECORD_VERSION, folder: folder.to_string_lossy().into() };
        let path = self.records.join(format!("{:.32}.json", Digest::of(&record.folder)));
        if !path.exists() {
            create_private(&self.records)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.records)?;
            file.write_all(&serde_json::to_vec(&record)?)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
        }
        self.distrust(folder);
        self.recorded.write().insert(folder.to_owned());
        Ok(())
    }

    /// The first trusted program that `command` names: a name on `PATH`, or an absolute path.
    pub fn find(&self, command: &Path) -> Result<PathBuf, ProgramError> {
        Ok(self.find_all(command)?.swap_remove(0))
    }

    /// Every one, in the order of `PATH`. There is at least one.
    pub fn find_all(&self, command: &Path) -> Result<Vec<PathBuf>, ProgramError> {
        self.read_records()?;
        let (mut trusted, mut refusal) = (Vec::new(), None);
        for program in candidates(command) {
            match self.check(&program) {
                Ok(()) => trusted.push(program),
                Err(why) => _ = refusal.get_or_insert(why),
            }
        }
        if trusted.is_empty() {
            Err(refusal.unwrap_or_else(|| ProgramError::NotFound(command.to_owned())))
        } else {
            Ok(trusted)
        }
    }

    /// Fails if a guest could have written `program`, a symlink on the way to it, or the libraries beside it.
    pub fn check(&self, program: &Path) -> Result<(), ProgramError> {
        let steps = trace(program);
        let prefix = steps.last().and_then(|real| real.parent().filter(|bin| bin.ends_with("bin"))?.parent());
        // A folder that the path leaves again with `..` could become a symlink.
        let mut left = program
            .ancestors()
            .filter(|path| path.ends_with(".."))
            .filter_map(|path| trace(path.parent()?).pop());
        let folder = steps.iter().find_map(|step| self.untrusted_folder(step));
        let folder = folder
            .or_else(|| left.find_map(|path| self.untrusted_folder(&path).filter(|folder| *folder != path)));
        let folder = folder.or_else(|| self.untrusted_within(&prefix?.join("lib")));
        folder.map_or(Ok(()), |folder| Err(ProgramError::Untrusted { program: program.to_owned(), folder }))
    }

    /// A command for a trusted program. It starts in `/`, where no project chooses its settings, and
    /// gets no variable that could make it load code from an untrusted folder.
    #[expect(clippy::disallowed_methods, reason = "this is the one place that makes a command")]
    pub fn command(&self, program: &Path) -> Result<Command, ProgramError> {
        let mut command = Command::new(self.find(program)?);
        let is_untrusted = |path: &Path| {
            !path.is_absolute() || trace(path).iter().any(|step| self.untrusted_folder(step).is_some())
        };
        for (name, value) in capsule_os::env::all().filter(|(name, _)| !is_only_a_setting(name)) {
            let value = value.to_string_lossy();
            // A path may have spaces in it, or be one of several words.
            let mut paths = value
                .split([':', '=', '"'])
                .chain(value.split([':', '=', '"', ' ']))
                .filter(|word| word.starts_with('/'));
            if paths.any(|path| is_untrusted(path.as_ref())) {
                command.env_remove(name);
            }
        }
        if std::env::home_dir().is_some_and(|home| self.untrusted_within(&home.join(".local/lib")).is_some())
        {
            command.env("PYTHONNOUSERSITE", "1");
        }
        let folders = search_path().filter(|folder| !is_untrusted(folder));
        command.current_dir("/").env("PATH", std::env::join_paths(folders).unwrap_or_default());
        Ok(command)
    }

    /// What no folder's grant may write because the host runs it: the system's folders, those on
    /// `PATH`, and this program. A relative entry of `PATH` is taken from `workspace`.
    pub(crate) fn protected_paths(&self, workspace: &Path) -> impl Iterator<Item = Discovered> {
        static ABSOLUTE: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
            let all =
                search_path().filter(|folder| folder.is_absolute()).chain(SYSTEM_FOLDERS.map(PathBuf::from));
            all.chain(std::env::current_exe()).flat_map(|path| trace(&path)).collect()
        });
        let relative = search_path().filter(|folder| folder.is_relative() && folder.file_name().is_some());
        let relative: Vec<_> = relative.flat_map(|folder| trace(&workspace.join(folder))).collect();
        ABSOLUTE.iter().cloned().chain(relative).map(|path| Discovered {
            path,
            class: Class::RunsCode,
            evidence: Evidence::Programs,
        })
    }

    /// The untrusted folder that holds `path`. One that holds the user's home does not count for its
    /// protected paths, or nvm's Node would be lost to whoever has granted their home once.
    fn untrusted_folder(&self, path: &Path) -> Option<PathBuf> {
        let is_protected_in = |folder: &Path| {
            holds_home(folder)
                && (SYSTEM_FOLDERS.iter().any(|system| path.starts_with(system))
                    || protected::class_beneath(folder, path, Default::default()).is_some())
        };
        let (untrusted, lossy) = (self.untrusted.read(), path.to_string_lossy());
        let mut above = path.ancestors().chain(Path::new(&*lossy).ancestors());
        above.find(|folder| untrusted.contains(*folder) && !is_protected_in(folder)).map(Path::to_owned)
    }

    /// An untrusted folder that holds `libraries`, or that is a part of an interpreter's own among them.
    fn untrusted_within(&self, libraries: &Path) -> Option<PathBuf> {
        let is_loaded = |folder: &&PathBuf| {
            let first = folder.strip_prefix(libraries).ok().and_then(|rest| rest.iter().next()?.to_str());
            first.is_some_and(|name| name.starts_with("python") || name == "node_modules")
        };
        self.untrusted_folder(libraries).or_else(|| self.untrusted.read().iter().find(is_loaded).cloned())
    }

    fn read_records(&self) -> Result<(), ProgramError> {
        let unreadable = |path: &Path, why: io::Error| ProgramError::Records {
            path: path.to_owned(),
            why: why.to_string(),
        };
        let entries = match self.records.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            entries => entries.map_err(|why| unreadable(&self.records, why))?,
        };
        for entry in entries {
            let path = entry.map_err(|why| unreadable(&self.records, why))?.path();
            if path.extension() == Some("json".as_ref()) {
                let record =
                    std::fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<Record>(&bytes)?));
                self.distrust(record.map_err(|why| unreadable(&path, why))?.folder.as_ref());
            }
        }
        Ok(())
    }
}

/// Each program called `command`, trusted or not. Use this only for a program that is to be copied
/// into a cell. A relative entry of `PATH` is left out, since it would depend on the current folder.
pub fn candidates(command: &Path) -> Vec<PathBuf> {
    let folders = std::env::join_paths(search_path().filter(|folder| folder.is_absolute()));
    which::which_in_all(command, folders.ok(), "/").into_iter().flatten().collect()
}

fn search_path() -> impl Iterator<Item = PathBuf> {
    static PATH: LazyLock<OsString> = LazyLock::new(|| capsule_os::env::var("PATH").unwrap_or_default());
    std::env::split_paths(&*PATH)
}

/// Without one of these, a package manager would quietly use another registry or trust other certificates.
fn is_only_a_setting(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_uppercase();
    ["NPM_CONFIG_", "PIP_", "SSL_CERT_"].iter().any(|start| name.starts_with(start))
        || ["HOME", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CARGO_TARGET_DIR"].contains(&name.as_str())
}
