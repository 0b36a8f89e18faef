//! The `${…}` references that a client fills in before it starts a server.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::env_file;
use crate::clients::{Client, expand_home, home, text_of};

/// A reference whose value only the client, or the environment that it starts in, has.
#[derive(Debug)]
pub struct Unknown(String);

impl std::fmt::Display for Unknown {
    fn fmt(&self, to: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(to, "${{{}}} has no value here", self.0)
    }
}

/// Where an entry puts a variable's value.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Variable(String),
    Header(String),
    Url,
    CommandLine,
}

impl std::fmt::Display for Destination {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Variable(name) => write!(formatter, "its variable {name}"),
            Self::Header(name) => write!(formatter, "its header {name}"),
            Self::Url => formatter.write_str("its URL"),
            Self::CommandLine => formatter.write_str("its command line"),
        }
    }
}

/// One use that an entry makes of a variable of the user's.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct VariableUse {
    pub name: String,
    pub destination: Destination,
    /// The file that has the variable, if it is not from the environment.
    pub file: Option<String>,
    pub value: String,
}

/// Omits the value.
impl std::fmt::Display for VariableUse {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let origin = self.file.as_deref().unwrap_or("your environment");
        write!(formatter, "{} from {origin}, for {}", self.name, self.destination)
    }
}

/// An entry's only access to the user's variables, so that `uses` is complete.
pub struct Variables<'a> {
    pub client: Client,
    /// `None` in a configuration that serves every project.
    pub project: Option<&'a Path>,
    pub uses: RefCell<BTreeSet<VariableUse>>,
}

impl Variables<'_> {
    /// Reads the variable `name` from this process's environment.
    pub fn read_variable(&self, name: &str, destination: &Destination) -> Option<String> {
        let value = capsule_os::env::text(name)?;
        // The first two equal `${userHome}` and `${workspaceFolder}`, and a cell never gets the entry's `PATH`.
        let is_exempt = ["HOME", "PWD"].contains(&name)
            || (name == "PATH" && *destination == Destination::Variable(name.to_owned()));
        if !is_exempt && !value.is_empty() {
            let (name, destination, value) = (name.to_owned(), destination.clone(), value.clone());
            self.uses.borrow_mut().insert(VariableUse { name, destination, file: None, value });
        }
        Some(value)
    }

    /// Reads a file of variables. Even one in the project is usually the user's own.
    pub fn read_env_file(&self, path: &Path) -> Result<Vec<(String, String)>> {
        let pairs = env_file::read(path)?;
        self.uses.borrow_mut().extend(pairs.iter().map(|(name, value)| VariableUse {
            name: name.clone(),
            destination: Destination::Variable(name.clone()),
            file: Some(path.display().to_string()),
            value: value.clone(),
        }));
        Ok(pairs)
    }

    pub fn expand(&self, text: &str, destination: &Destination) -> Result<String> {
        if self.client == Client::Codex {
            return Ok(text.to_owned());
        }
        let (mut done, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${")
            && let Some((reference, after)) = after.split_once('}')
        {
            done += before;
            done += &self.value(reference, destination)?;
            rest = after;
        }
        done += rest;
        // A cell has a home of its own, so the server could not do this for itself.
        if done.starts_with("~/") { text_of(&expand_home(done.as_ref())) } else { Ok(done) }
    }

    fn value(&self, reference: &str, destination: &Destination) -> Result<String> {
        let from_env = |name: &str| self.read_variable(name, destination).filter(|value| !value.is_empty());
        let unknown = || Unknown(reference.to_owned());
        if self.client == Client::ClaudeCode {
            let (name, default) =
                reference.split_once(":-").map_or((reference, None), |(name, it)| (name, Some(it)));
            return from_env(name).or(default.map(str::to_owned)).with_context(unknown);
        }
        match (reference, self.project) {
            ("userHome", _) => text_of(&home()?),
            ("/" | "pathSeparator", _) => Ok("/".to_owned()),
            ("workspaceFolder", Some(project)) => text_of(project),
            // A capsule's server starts in the workspace.
            ("workspaceFolder", None) => Ok(".".to_owned()),
            ("workspaceFolderBasename", Some(project)) => {
                text_of(project.file_name().unwrap_or_default().as_ref())
            }
            _ if let Some(name) = reference.strip_prefix("env:") => from_env(name).with_context(unknown),
            _ if reference.starts_with("input:") => Err(anyhow::Error::msg(unknown())),
            _ => bail!("a capsule has no match for ${{{reference}}}"),
        }
    }
}
