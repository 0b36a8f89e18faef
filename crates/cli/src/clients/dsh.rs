//! A DSH profile, whose patch file turns on the bundle's row.

mod patch;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use capsule_host::policy::Principal;
use capsule_host::programs::Programs;
use serde_json::{Value, json};

use self::patch::ROW;
use super::file::ConfigFile;
use super::{entry, expand_home, home, json};

const BUNDLE: &str = "dsh-capsule";
const PATCH: &str = "cordis.patch.yml";
/// DSH creates these when they are first used.
const BUILT_IN: [&str; 2] = ["web", "headless"];

pub struct Profile {
    home: PathBuf,
    name: String,
}

impl Profile {
    /// The profile called `name`, or else the only one that there is.
    pub fn find(name: Option<&str>) -> Result<Self> {
        let home = find_dsh_home()?;
        let folders = fs::read_dir(home.join("profiles")).into_iter().flatten().flatten();
        let made = folders
            .filter(|folder| ["package.json", PATCH].iter().any(|file| folder.path().join(file).exists()));
        let mut names: Vec<_> = made.filter_map(|folder| folder.file_name().into_string().ok()).collect();
        names.sort();
        let name = match (name, names.as_slice()) {
            (Some(name), _) => name,
            (None, []) => BUILT_IN[0],
            (None, [only]) => only,
            (None, _) => bail!("DSH has several profiles; choose with --profile: {}", names.join(", ")),
        };
        ensure!(
            BUILT_IN.contains(&name) || names.iter().any(|known| known == name),
            "DSH has no profile `{name}` in {}",
            home.display()
        );
        Ok(Self { home, name: name.to_owned() })
    }

    pub fn patch(&self) -> PathBuf {
        self.file(PATCH)
    }

    /// What the user must still do for the row to take effect.
    pub fn advice(&self) -> Vec<String> {
        let mut advice = Vec::new();
        let manifest = ConfigFile::read(&self.file("package.json")).and_then(|file| json::parse(&file.text));
        let bundles = &manifest.unwrap_or_default()["dsh"]["profile"]["bundles"];
        if !bundles.as_array().is_some_and(|bundles| bundles.contains(&json!(BUNDLE))) {
            advice.push(format!(
                "The bundle {BUNDLE} is not in this profile. Run `npm pack` in Capsule's source folder, then:\n  \
                 dsh plugin --profile {} add ./{BUNDLE}-{}.tgz",
                self.name,
                env!("CARGO_PKG_VERSION")
            ));
        }
        let above = self.home.join(PATCH);
        if ConfigFile::read(&above)
            .and_then(|file| patch::config(&file.text))
            .is_ok_and(|config| !config.is_empty())
        {
            advice
                .push(format!("{} configures {ROW} too, and replaces this; merge the two.", above.display()));
        }
        advice
    }

    fn file(&self, name: &str) -> PathBuf {
        self.home.join("profiles").join(&self.name).join(name)
    }
}

fn find_dsh_home() -> Result<PathBuf> {
    match capsule_os::env::var("DSH_HOME") {
        Some(named) => Ok(std::path::absolute(expand_home(named.as_ref()))?),
        None => Ok(home()?.join(".dsh")),
    }
}

/// Lists the patch file of each profile, in `DSH_HOME` and in its default.
pub fn list_patch_files() -> Vec<PathBuf> {
    let homes = [find_dsh_home(), home().map(|home| home.join(".dsh"))].into_iter().flatten();
    let profiles = homes.flat_map(|home| home.join("profiles").read_dir()).flatten().flatten();
    profiles.map(|profile| profile.path().join(PATCH)).collect()
}

/// Returns whether the row in the patch file's `text` serves the installed capsules.
pub fn is_connected(text: &str) -> Result<bool> {
    Ok(patch::config(text)?.get("installed") == Some(&true.into()))
}

pub fn connect(programs: &Programs, text: &str, principal: &Principal) -> Result<String> {
    let config = patch::config(text)?;
    // A path that the user chose stands for as long as it leads to a program.
    let works = |command: &Value| {
        command
            .as_str()
            .is_none_or(|path| Path::new(path).is_absolute() && programs.find(path.as_ref()).is_ok())
    };
    let mut text = match config.get("capsuleCommand").is_some_and(works) {
        true => text.to_owned(),
        false => patch::set(text, "capsuleCommand", Some(&entry::program(programs)?.into()))?,
    };
    if *principal != Principal::default() && config.get("principal") != Some(&json!(principal)) {
        ensure!(
            config.get("capsules").is_none_or(|listed| *listed == json!([])),
            "the row lists capsules, whose stores belong to its principal; to change that, edit the row"
        );
        text = patch::set(&text, "principal", Some(&json!(principal)))?;
    }
    patch::set(&text, "installed", Some(&true.into()))
}

pub fn disconnect(programs: &Programs, text: &str) -> Result<String> {
    if !is_connected(text)? {
        return Ok(text.to_owned());
    }
    let text = patch::set(text, "installed", None)?;
    let config = patch::config(&text)?;
    if config.keys().all(|key| key == "capsuleCommand" || key == "principal") {
        return config.keys().try_fold(text, |text, key| patch::set(&text, key, None));
    }
    // The rest of the row still needs its principal, and a program that the user chose.
    match config.get("capsuleCommand") == Some(&entry::program(programs)?.into()) {
        true => patch::set(&text, "capsuleCommand", None),
        false => Ok(text),
    }
}
