//! `capsules.toml`. It writes the project's folder as `{project}` and the user's home as `{home}`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use capsule_host::policy::{CapsuleName, Digest};
use serde::Deserialize;
use serde_json::Value;

use super::entry::Entry;
use crate::clients::{home, text_of};

const VERSION: i64 = 1;
const MAX_BYTES: u64 = 16 << 20;
const HEADING: &str =
    "# Written by `capsule export`. Nothing here takes effect until `capsule sync` is run and approved.\n";
/// Every Linux machine has these.
const SYSTEM_FOLDERS: [&str; 4] = ["/usr", "/bin", "/etc", "/opt"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: i64,
    #[serde(default)]
    capsules: BTreeMap<CapsuleName, Value>,
}

/// The folders that a file names by a word, each with that word.
pub struct Places(Vec<(&'static str, String)>);

impl Places {
    pub fn of(project: &Path) -> Result<Self> {
        let home = capsule_os::paths::real_path(&home()?);
        let places = [("{project}", project), ("{home}", &home)]
            .into_iter()
            .filter(|(word, path)| path.parent().is_some() && (*word == "{home}" || **path != home));
        Ok(Self(places.map(|(word, path)| Ok((word, text_of(path)?))).collect::<Result<_>>()?))
    }

    /// `entry` as it is written. This fails if it would hold a path of this machine.
    pub fn portable(&self, entry: &Entry) -> Result<Value> {
        with_texts(serde_json::to_value(entry)?, &|mut text| {
            for (word, folder) in &self.0 {
                text = text.replace(&format!("{folder}/"), &format!("{word}/"));
                text = text.strip_suffix(folder).map(|start| format!("{start}{word}")).unwrap_or(text);
            }
            let path =
                Path::new(text.rsplit('=').next().unwrap_or_default().trim_start_matches("git+file://"));
            let is_local = path.is_absolute()
                && path.parent().is_some()
                && path.exists()
                && !SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder));
            ensure!(
                !is_local || entry.install.mounts.contains_key(path),
                "it names {text}, which is outside the project and your home"
            );
            Ok(text)
        })
    }

    fn local(&self, entry: Value) -> Result<Entry> {
        let fill =
            |text: String| Ok(self.0.iter().fold(text, |text, (word, folder)| text.replace(word, folder)));
        Ok(serde_json::from_value(with_texts(entry, &fill)?)?)
    }
}

/// `value` with each of its texts put through `change`.
fn with_texts(value: Value, change: &impl Fn(String) -> Result<String>) -> Result<Value> {
    Ok(match value {
        Value::String(text) => change(text)?.into(),
        Value::Array(items) => {
            items.into_iter().map(|item| with_texts(item, change)).collect::<Result<_>>()?
        }
        Value::Object(fields) => Value::Object(
            fields
                .into_iter()
                .map(|(key, value)| Ok((key, with_texts(value, change)?)))
                .collect::<Result<_>>()?,
        ),
        other => other,
    })
}

pub fn text(entries: &BTreeMap<&CapsuleName, Value>) -> Result<String> {
    Ok(format!(
        "{HEADING}{}",
        toml::to_string(&serde_json::json!({ "version": VERSION, "capsules": entries }))?
    ))
}

/// The entries of the file at `path`, and its digest.
pub fn read(path: &Path, places: &Places) -> Result<(BTreeMap<CapsuleName, Entry>, Digest)> {
    ensure!(
        path.metadata().map(|file| file.is_file() && file.len() <= MAX_BYTES)?,
        "it is not a file of at most {} MiB",
        MAX_BYTES >> 20
    );
    let text = std::fs::read_to_string(path)?;
    let entries = parse_entries(text.trim_start_matches('\u{feff}'))?.into_iter().map(|(name, entry)| {
        Ok((name.clone(), places.local(entry).with_context(|| format!("capsules.{name}"))?))
    });
    Ok((entries.collect::<Result<_>>()?, Digest::of(text)))
}

/// Parses a file's text, and returns its entries without validating their fields.
pub fn parse_entries(text: &str) -> Result<BTreeMap<CapsuleName, Value>> {
    let table: toml::Table = text.parse()?;
    match table.get("version").and_then(toml::Value::as_integer) {
        Some(VERSION) => {}
        Some(other) => bail!("this Capsule reads version {VERSION} of it, not {other}; upgrade Capsule"),
        None => bail!("it has no `version`, so `capsule export` did not write it"),
    }
    Ok(table.try_into::<Document>()?.capsules)
}
