//! Where each of Capsule's own files is.

use std::path::{Path, PathBuf};

use capsule_broker::StorePaths;
use capsule_os::paths::real_path;
use capsule_policy::{CapsuleName, Digest, Principal};
use etcetera::BaseStrategy;

use crate::error::{Error, cannot};

const SAME_AS: &str = "same-as";

/// Where state is kept. Each path is canonical.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Folders {
    config: PathBuf,
    data: PathBuf,
    state: PathBuf,
    cache: PathBuf,
}

impl Folders {
    /// Everything under one folder.
    pub fn under(home: &Path) -> Result<Self, Error> {
        let home = real_path(&std::path::absolute(home).map_err(cannot("find", home))?);
        Ok(Self { config: home.clone(), data: home.clone(), state: home.clone(), cache: home })
    }

    /// The folder that `CAPSULE_HOME` names, or else the XDG folders.
    pub fn from_env() -> Result<Self, Error> {
        match capsule_os::env::var("CAPSULE_HOME") {
            Some(home) => Self::under(home.as_ref()),
            None => Self::xdg(),
        }
    }

    /// The same caches, with everything else under `home`.
    pub fn with_state_under(self, home: &Path) -> Result<Self, Error> {
        Ok(Self { cache: self.cache, ..Self::under(home)? })
    }

    fn xdg() -> Result<Self, Error> {
        let xdg = etcetera::base_strategy::Xdg::new().map_err(|_| Error::NoHome)?;
        let own = |base: PathBuf| real_path(&base.join("capsule"));
        let state = xdg.state_dir().ok_or(Error::NoHome)?;
        Ok(Self {
            config: own(xdg.config_dir()),
            data: own(xdg.data_dir()),
            state: own(state),
            cache: own(xdg.cache_dir()),
        })
    }

    /// The configuration, data, state and cache directories, in that order.
    pub fn roots(&self) -> [&Path; 4] {
        [&self.config, &self.data, &self.state, &self.cache]
    }

    /// The operator's policy.
    pub fn policy(&self) -> PathBuf {
        self.config.join("policy.toml")
    }

    /// The audit log.
    pub fn audit(&self) -> PathBuf {
        self.state.join("audit")
    }

    /// The build tools that `capsule build` installs.
    pub fn tools(&self) -> PathBuf {
        self.cache.join("tools")
    }

    /// What each capsule was last built from.
    pub fn builds(&self) -> PathBuf {
        self.cache.join("builds")
    }

    /// The clients' entries that `capsule import` replaced.
    pub fn imported(&self) -> PathBuf {
        self.data.join("imported")
    }

    /// The records of the client files that `capsule connect` wrote.
    pub fn connected(&self) -> PathBuf {
        self.data.join("connected")
    }

    pub(crate) fn undo(&self) -> PathBuf {
        self.state.join("undo")
    }

    /// The sockets of the questions that wait for `capsule approvals`.
    pub(crate) fn questions(&self) -> PathBuf {
        self.state.join("questions")
    }

    /// The sockets on which `capsule undo` asks hosts to stop their cells.
    pub(crate) fn cell_sockets(&self) -> PathBuf {
        self.state.join("cells")
    }

    pub(crate) fn tokens(&self) -> PathBuf {
        self.state.join("tokens.json")
    }

    /// The lock file called `name`.
    pub fn lock(&self, name: &str) -> PathBuf {
        self.state.join(format!("{name}.lock"))
    }

    pub(crate) fn store(&self) -> PathBuf {
        self.data.join("store")
    }

    pub(crate) fn trees(&self) -> PathBuf {
        self.data.join("trees")
    }

    /// Where the bundles that came from the registry are kept.
    pub fn bundles(&self) -> PathBuf {
        self.data.join("bundles")
    }

    pub(crate) fn compiled(&self) -> PathBuf {
        self.cache.join("compiled")
    }

    pub(crate) fn trials(&self) -> PathBuf {
        self.cache.join("trials")
    }

    pub(crate) fn home(&self, principal: &Principal) -> PathBuf {
        joined(&self.data, "homes", principal)
    }

    /// What every capsule that ever had this name stored.
    pub(crate) fn installations(&self, name: &CapsuleName) -> PathBuf {
        self.data.join("installations").join(&**name)
    }

    /// What the capsule from `source` stores. Another source never gets it by taking the name.
    pub(crate) fn stores(&self, name: &CapsuleName, source: &str) -> StorePaths {
        let own = self.installation(name, source);
        // A source that replaced another has a note of that one's folder.
        let earlier =
            std::fs::read_to_string(own.with_extension(SAME_AS)).ok().filter(|folder| folder.len() == 32);
        StorePaths {
            own: earlier.map_or(own.clone(), |folder| own.with_file_name(folder)),
            shared: self.data.join("shared"),
            identities: self.identities(),
            socket: self.socket(name),
        }
    }

    fn installation(&self, name: &CapsuleName, source: &str) -> PathBuf {
        self.installations(name).join(format!("{:.32}", Digest::of(source)))
    }

    /// Makes the folder `own` that of the capsule from `source` too.
    pub(crate) fn share_stores(&self, name: &CapsuleName, source: &str, own: &Path) -> Result<(), Error> {
        let (note, folder) =
            (self.installation(name, source).with_extension(SAME_AS), own.file_name().unwrap_or_default());
        super::files::write_atomically(&note, folder.as_encoded_bytes(), |_| Ok(()))
    }

    /// The files that hold what the capsules called `name` have printed for `principal`, the oldest first. With a
    /// `source`, they are that installation's alone.
    pub fn logs(&self, name: &CapsuleName, source: Option<&str>, principal: &Principal) -> Vec<PathBuf> {
        let installations: Vec<_> = match source {
            Some(source) => vec![self.stores(name, source).own],
            None => {
                let both = [self.installations(name), self.configured_pins(name).with_file_name("")];
                both.iter()
                    .flat_map(|folder| folder.read_dir())
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path())
                    .collect()
            }
        };
        let mut files: Vec<_> = installations
            .iter()
            .flat_map(|own| capsule_cell::log_files(own, principal))
            .filter(|file| file.exists())
            .collect();
        files.sort_by_key(|file| file.metadata().and_then(|found| found.modified()).ok());
        files
    }

    /// Whether `path` is in one of these folders.
    pub fn holds(&self, path: &Path) -> bool {
        [&self.config, &self.data, &self.state, &self.cache].iter().any(|own| path.starts_with(own))
    }

    /// Where a capsule's listener is, unless the policy gives it a port.
    pub fn socket(&self, name: &CapsuleName) -> PathBuf {
        self.state.join("sockets").join(format!("{name}.sock"))
    }

    /// The sockets on which running hosts take their operator's commands.
    pub fn hosts(&self) -> PathBuf {
        self.state.join("hosts")
    }

    pub(crate) fn identities(&self) -> PathBuf {
        self.data.join("identities.sqlite")
    }

    /// The conditions under which a Linux cell was last seen to start.
    pub(crate) fn proven(&self) -> PathBuf {
        self.state.join("proven")
    }

    /// The records of the folders that guests have been let write.
    pub fn writable(&self) -> PathBuf {
        self.state.join("writable")
    }

    /// The pins of the configured capsules of this name.
    pub(crate) fn configured_pins(&self, name: &CapsuleName) -> PathBuf {
        self.data.join("configured").join(&**name).join("pins.json")
    }

    /// As [`Self::stores`] for a configured capsule, out of reach of `add` and `remove`.
    pub(crate) fn configured_stores(&self, name: &CapsuleName, source: &str) -> StorePaths {
        let own = self.configured_pins(name).with_file_name(format!("{:.32}", Digest::of(source)));
        StorePaths { own, ..self.stores(name, source) }
    }

    /// Everything that no grant may reach: these folders, the XDG ones even when they are not in
    /// use, and wherever a part of either has been moved to behind a symlink.
    pub(crate) fn off_limits(&self) -> Vec<PathBuf> {
        let mut all: Vec<PathBuf> = Vec::new();
        for own in [Some(self.clone()), Self::xdg().ok()].into_iter().flatten() {
            let parts = [
                own.policy(),
                own.trees().with_file_name("downloads"),
                own.bundles(),
                own.audit(),
                own.undo(),
                own.questions(),
                own.cell_sockets(),
                own.tokens(),
                own.store(),
                own.trees(),
                own.compiled(),
                own.identities(),
                own.imported(),
                own.connected(),
                own.hosts(),
                own.writable(),
                own.data.join("configured"),
                own.data.join("homes"),
                own.data.join("shared"),
                own.data.join("installations"),
            ];
            let moved = parts.into_iter().filter(|part| part.is_symlink()).map(|part| real_path(&part));
            all.extend(moved.chain([own.config, own.data, own.state, own.cache]));
        }
        all.sort();
        all.dedup();
        all
    }
}

/// `folder/kind/principal`, in one allocation, since every call needs two of these.
pub(crate) fn joined(folder: &Path, kind: &str, principal: &Principal) -> PathBuf {
    let mut path = PathBuf::with_capacity(folder.as_os_str().len() + kind.len() + principal.len() + 2);
    path.extend([folder, kind.as_ref(), (**principal).as_ref()]);
    path
}
