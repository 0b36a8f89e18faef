//! Reading a `docker run` command line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::launcher::Launch;
use super::variables::Variables;
use crate::commands::wrap::Mount;

/// Options that change nothing in a cell, without and with a value.
const IDLE: &[&str] =
    &["-i", "-t", "-it", "-ti", "--interactive", "--tty", "--rm", "--init", "--read-only", "-q", "--quiet"];
const IDLE_WITH_VALUE: &[&str] =
    &["--name", "--pull", "--platform", "-u", "--user", "--cap-drop", "--security-opt", "--label", "-l"];

#[derive(Default)]
pub struct Container {
    pub launch: Launch,
    /// Its variables. `None` is one that comes from the entry's `env`.
    pub env: BTreeMap<String, Option<String>>,
    pub mounts: Vec<Mount>,
    /// Whether it has `--network none`.
    pub is_network_disabled: bool,
}

/// Relative paths are taken from `directory`.
pub fn read(args: &[String], directory: &Path, variables: &Variables) -> Result<Container> {
    let (mut words, mut container) = (args.iter().map(String::as_str), Container::default());
    ensure!(words.next() == Some("run"), "it uses a container otherwise than with `run`");
    while let Some(word) = words.next() {
        if !word.starts_with('-') {
            container.launch = Launch {
                source: format!("oci:{word}"),
                args: words.map(str::to_owned).collect(),
                ..Launch::default()
            };
            return Ok(container);
        }
        let (option, attached) =
            word.split_once('=').map_or((word, None), |(option, value)| (option, Some(value)));
        if IDLE.contains(&option) {
            continue;
        }
        match (option, attached.or_else(|| words.next()).unwrap_or_default()) {
            ("-e" | "--env", pair) => {
                let (name, value) =
                    pair.split_once('=').map_or((pair, None), |(name, value)| (name, Some(value.to_owned())));
                container.env.insert(name.into(), value);
            }
            ("--env-file", path) => container.env.extend(
                variables
                    .read_env_file(&directory.join(path))?
                    .into_iter()
                    .map(|(name, value)| (name, Some(value))),
            ),
            ("-v" | "--volume", text) => container.mounts.push(Mount::parse(text, directory)?),
            ("--mount", text) => {
                let fields: BTreeMap<_, _> =
                    text.split(',').map(|field| field.split_once('=').unwrap_or((field, "true"))).collect();
                let field = |names: &[&str]| names.iter().find_map(|name| fields.get(name).copied());
                let ends = field(&["src", "source"])
                    .zip(field(&["dst", "destination", "target"]))
                    .filter(|_| field(&["type"]) == Some("bind"));
                let (from, to) = ends.context("it has a --mount of something other than a folder")?;
                let is_writable = field(&["ro", "readonly"]).is_none_or(|on| on == "false");
                container.mounts.push(Mount::new(&directory.join(from), PathBuf::from(to), is_writable)?);
            }
            ("--network" | "--net", network) => container.is_network_disabled |= network == "none",
            (option, _) if IDLE_WITH_VALUE.contains(&option) => {}
            (option, _) => bail!("a capsule has no match for the container's option {option}"),
        }
    }
    bail!("its container has no image")
}
