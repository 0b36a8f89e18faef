//! The entries that were replaced. They hold tokens, so they are kept as secrets are: in Capsule's
//! state, for their owner alone.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use capsule_host::policy::CapsuleName;
use capsule_host::{Caller, Grant, Host};
use capsule_os::paths::real_path;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::clients::entry::{LAUNCH_KEYS, starts_capsule, uses_state};
use crate::clients::records::{get_record_path, list_records, write_record};
use crate::clients::scan::ClientEntry;
use crate::clients::servers::Servers;

/// In version 1, the capsule of a project's entry served every project.
const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
pub struct Original {
    version: u32,
    pub file: PathBuf,
    table: Vec<String>,
    pub name: String,
    pub entry: Value,
    /// The entry's text, comments included.
    pub spelling: String,
    /// The capsule that it became, and the source in that capsule's approval.
    pub capsule: CapsuleName,
    pub source: String,
    /// Equal for entries that start the same server in the same way.
    pub launch: String,
    /// Whether its replacement offers the server's own tool names. An earlier release's offers the catalog's names,
    /// which the client's rules may have come to use.
    #[serde(default)]
    pub keeps_tool_names: bool,
}

impl Original {
    pub fn new(
        servers: &Servers,
        name: &str,
        entry: &Value,
        spelling: String,
        capsule: CapsuleName,
        source: String,
        launch: String,
    ) -> Self {
        let (file, table) = (servers.path.clone(), servers.table.clone());
        let (name, entry) = (name.to_owned(), entry.clone());
        Self {
            version: VERSION,
            file,
            table,
            name,
            entry,
            spelling,
            capsule,
            source,
            launch,
            keeps_tool_names: true,
        }
    }

    /// Returns whether its replacement offers a tool under another name than the server's own.
    pub fn has_renamed_tools(&self, host: &Host) -> bool {
        let Ok(catalog) = host.catalog() else { return false };
        !self.keeps_tool_names
            && catalog.capsule(&self.capsule).is_ok_and(|capsule| {
                capsule.approval().prefix.is_some()
                    || capsule.tools().any(|tool| tool.descriptor().own_name.is_some())
            })
    }

    pub fn is_from(&self, servers: &Servers) -> bool {
        self.file == servers.path && self.table == servers.table
    }

    /// The table that it was in.
    pub fn servers(&self) -> Servers {
        Servers::at(self.file.clone(), self.table.clone())
    }

    pub fn describe_location(&self) -> String {
        self.servers().describe_entry(&self.name)
    }

    /// Returns whether `entry` has this original's file, table and name.
    pub fn is_for(&self, entry: &ClientEntry) -> bool {
        self.name == entry.name
            && self.table == entry.servers.table
            && real_path(&self.file) == entry.servers.path
    }

    /// Returns its file's `text` with this entry restored. Fails if another server has taken its name.
    pub fn restore_in_text(&self, host: &Host, text: &str) -> Result<String> {
        let servers = self.servers();
        let entry = match servers.entries(text)?.get(&self.name) {
            Some(current) if *current == self.entry => return Ok(text.to_owned()),
            Some(current) => {
                ensure!(
                    starts_capsule(current) && uses_state(current, host.state().folders(), true),
                    "another server has its name now; rename that one, or see the original in {}",
                    Originals::of(host).path_of(self).display()
                );
                self.merge_client_settings(current)
            }
            None => self.entry.clone(),
        };
        servers.restore(text, &self.name, &entry, &self.spelling)
    }

    /// Returns the original entry with the client's own settings, such as `disabled_tools`, as `current` has them.
    fn merge_client_settings(&self, current: &Value) -> Value {
        // Capsule's entry may have gained a `cwd`.
        let is_setting = |key: &str| !LAUNCH_KEYS.contains(&key) && key != "cwd";
        let mut entry = self.entry.as_object().cloned().unwrap_or_default();
        entry.retain(|key, _| !is_setting(key) || current.get(key).is_some());
        entry.extend(current.as_object().cloned().into_iter().flatten().filter(|(key, _)| is_setting(key)));
        entry.into()
    }

    /// The project whose configuration it was in, going by where each client keeps one.
    fn project(&self) -> Option<&Path> {
        let is_users = |folder: &&Path| crate::clients::home().is_ok_and(|home| home == *folder);
        let codex_home = crate::clients::named_folder("CODEX_HOME").ok().flatten();
        match &self.table[..] {
            [_, project, _] => Some(project.as_ref()),
            _ if self.file.ends_with(".mcp.json") => self.file.parent(),
            _ if self.file.parent() == codex_home.as_deref() => None,
            _ => {
                let folder = self.file.parent().filter(|folder| {
                    [".cursor", ".vscode", ".codex"].iter().any(|name| folder.ends_with(name))
                });
                folder?.parent().filter(|folder| !is_users(folder))
            }
        }
    }

    fn read(path: &Path) -> Result<Self> {
        // The parser's own message could quote a token.
        let damaged = |_| anyhow!("it is damaged");
        let saved: Value = serde_json::from_slice(&fs::read(path)?).map_err(damaged)?;
        ensure!(saved["version"] == 1 || saved["version"] == VERSION, "it was written by a newer Capsule");
        serde_json::from_value(saved).map_err(damaged)
    }
}

/// Migrates the originals of version 1: a capsule that came from projects' entries alone now serves those projects alone.
pub fn keep_to_projects(host: &Host, caller: &Caller) {
    let originals = Originals::of(host);
    let migrate = || {
        let mut by_capsule = BTreeMap::<_, Vec<_>>::new();
        for original in originals.all()? {
            by_capsule.entry((original.capsule.clone(), original.source.clone())).or_default().push(original);
        }
        for ((capsule, source), all) in
            by_capsule.into_iter().filter(|(_, all)| all.iter().any(|one| one.version == 1))
        {
            let is_installed =
                host.catalog()?.policy().capsules.get(&capsule).is_some_and(|now| now.source == source);
            if let Some(only_in) = all.iter().map(|one| one.project().map(Path::to_owned)).collect()
                && is_installed
            {
                host.operator().grant(caller, &capsule, &Grant { only_in, ..Grant::default() })?;
                tracing::warn!(
                    "{capsule} was imported from a project's file, and now serves that project alone. To undo that, run: capsule grant {capsule} --everywhere"
                );
            }
            all.into_iter().try_for_each(|one| originals.save(&Original { version: VERSION, ..one }))?;
        }
        anyhow::Ok(())
    };
    if let Err(why) = migrate() {
        tracing::warn!("cannot check which project each imported server is for: {why:#}");
    }
}

/// A file for each, so that two imports at once lose nothing.
pub struct Originals(PathBuf);

impl Originals {
    pub fn of(host: &Host) -> Self {
        Self(host.state().folders().imported())
    }

    pub fn all(&self) -> Result<Vec<Original>> {
        let (originals, errors) = self.read_each()?;
        errors.into_iter().next().map_or(Ok(originals), Err)
    }

    /// Returns the originals that can be read, and the errors of the others.
    pub fn read_each(&self) -> Result<(Vec<Original>, Vec<anyhow::Error>)> {
        let (mut originals, mut errors) = (Vec::new(), Vec::new());
        for path in list_records(&self.0)? {
            match Original::read(&path) {
                Ok(original) => originals.push(original),
                Err(error) => errors.push(error.context(format!("cannot read {}", path.display()))),
            }
        }
        originals.sort_by_key(|original| (original.name.clone(), original.describe_location()));
        Ok((originals, errors))
    }

    /// Returns once the original is on the disk.
    pub fn save(&self, original: &Original) -> Result<()> {
        write_record(&self.path_of(original), original)
            .with_context(|| format!("cannot keep the original entry in {}", self.0.display()))
    }

    pub fn forget(&self, original: &Original) -> Result<()> {
        let path = self.path_of(original);
        fs::remove_file(&path).with_context(|| format!("cannot delete {}", path.display()))
    }

    pub fn path_of(&self, Original { file, table, name, .. }: &Original) -> PathBuf {
        let key = [&file.to_string_lossy(), table.join("\0").as_str(), name].join("\0");
        get_record_path(&self.0, &key)
    }
}
