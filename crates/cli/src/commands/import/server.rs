//! What a client's entry starts, in a capsule's terms.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use capsule_host::policy::{Digest, EnvName, Escaped, InstallOptions};
use capsule_host::{Caller, SourceLocation};
use capsule_os::paths::real_path;
use serde_json::{Map, Value, json};

use super::launcher::Launch;
use super::paths::{NamedPath, PathResolver, is_in_system_directory, list_storage_variables};
use super::questions::Answers;
use super::variables::{Destination, Unknown, VariableUse, Variables};
use super::{container, launcher, remote};
use crate::catalogue::Entry;
use crate::clients::{Scope, Target, entry, text_of};
use crate::commands::wrap::Mount;
use crate::tokens::{self, TokenExtractor};

/// Without these, a package of the same name would come from another registry.
const REGISTRY_VARIABLES: [&str; 5] =
    ["NPM_CONFIG_REGISTRY", "UV_INDEX", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX", "PIP_"];

#[derive(Default)]
pub struct Server {
    pub source: String,
    pub args: Vec<String>,
    pub install: InstallOptions,
    pub mounts: Vec<Mount>,
    /// What the catalogue has for its package.
    pub known: Option<Entry>,
    pub settings: BTreeMap<EnvName, String>,
    /// `None` where the entry only refers to a value that is not known here.
    pub tokens: BTreeMap<EnvName, Option<String>>,
    /// The variables of the user's that the entry reads.
    pub variable_uses: BTreeSet<VariableUse>,
    /// The paths that its arguments and settings name.
    pub paths: Vec<NamedPath>,
    /// The setting with which the client confines it, which has no translation into grants.
    pub restriction: Option<&'static str>,
    /// The variables for its data file that have no absolute path, so that a capsule cannot find the file.
    pub unmigrated_storage: Vec<EnvName>,
    /// If `source` is an interpreter, the paths that are installed in its place.
    interpreter_sources: Option<Vec<PathBuf>>,
    /// The variables that a cell sets for itself or forbids.
    dropped: Vec<String>,
    pub kept: Map<String, Value>,
}

impl Server {
    /// The error is the reason that the entry cannot be moved, and quotes no value of a variable.
    pub fn read(entry: &Value, target: Target, caller: &Caller, answers: &Answers) -> Result<Self> {
        let mut kept = entry.as_object().context("it is not a server's entry")?.clone();
        kept.retain(|key, _| !entry::LAUNCH_KEYS.contains(&key.as_str()));
        ensure!(!entry::starts_capsule(entry), "it is Capsule already");
        ensure!(entry["enabled"] != false && entry["disabled"] != true, "it is turned off");

        let project = (target.scope != Scope::User).then_some(&*caller.workspace().path);
        let variables = Variables { client: target.client, project, uses: Default::default() };
        let restriction =
            (entry["sandboxEnabled"] == true).then_some("`sandboxEnabled` and its sandbox rules");
        let mut server = Self { kept, restriction, ..Self::default() };
        match remote::of_entry(entry, &variables)? {
            Some(remote) => server.read_remote(remote, &variables, answers)?,
            None => server.read_command(entry, &variables, &caller.workspace().path, answers)?,
        }
        Ok(Self { variable_uses: variables.uses.into_inner(), ..server })
    }

    fn read_command(
        &mut self,
        entry: &Value,
        variables: &Variables,
        workspace: &Path,
        answers: &Answers,
    ) -> Result<()> {
        let expand = |text: &str| variables.expand(text, &Destination::CommandLine);
        let mut words = vec![expand(entry["command"].as_str().context("it has no command")?)?];
        // Cursor takes a whole command line here.
        if words[0].contains(' ') && !words[0].contains(['"', '\'', '\\']) && !is_one_path(&words[0]) {
            words = words[0].split_whitespace().map(str::to_owned).collect();
        }
        for word in list(entry, "args")? {
            let word = scalar(word).context("its `args` are not all text")?;
            // `mcp-remote` fills in the references in its headers itself.
            words.push(expand(&word).or_else(|why| {
                if words.last().is_some_and(|last| last == "--header") { Ok(word) } else { Err(why) }
            })?);
        }
        let (command, args) = words.split_first().context("it has no command")?;
        let program = command.rsplit('/').next().unwrap_or_default();
        let cwd = entry["cwd"].as_str().map(expand).transpose()?.map(PathBuf::from);
        let directory = workspace.join(cwd.clone().unwrap_or_default());
        let mut all = variables_of(entry, variables, workspace)?;
        let mut launch = launcher::read(program, args, &directory)?;
        if ["docker", "podman", "nerdctl"].contains(&program) {
            let container = container::read(args, &directory, variables)?;
            self.restriction =
                self.restriction.or(container.is_network_disabled.then_some("`--network none`"));
            let own = |name: &String| {
                all.get(name)
                    .cloned()
                    .unwrap_or_else(|| variables.read_variable(name, &Destination::Variable(name.clone())))
            };
            all = container
                .env
                .into_iter()
                .map(|(name, value)| (name.clone(), value.or_else(|| own(&name))))
                .collect();
            (launch, self.mounts) = (Some(container.launch), container.mounts);
        }
        let is_bridge = |launch: &&Launch| launch.source.split('@').next() == Some("npm:mcp-remote");
        if let Some(args) = launch
            .as_ref()
            .filter(is_bridge)
            .map(|launch| &launch.args[..])
            .or((program == "mcp-remote").then_some(args))
        {
            let remote = remote::of_bridge(args, |name| all.get(name).cloned().flatten())?;
            return self.read_remote(remote, variables, answers);
        }
        self.read_variables(all, variables, answers)?;
        let cwd = match launch.as_ref().and_then(|launch| launch.working_directory.as_ref()) {
            Some(working_directory) => Some(cwd.unwrap_or_default().join(working_directory)),
            None => cwd,
        };
        let directory = workspace.join(cwd.clone().unwrap_or_default());
        let mut first_own_argument = 0;
        match launch {
            Some(launch) => {
                (self.source, self.args, self.install) = (launch.source, launch.args, launch.install)
            }
            None => {
                let destination = Destination::Variable("PATH".into());
                let search =
                    entry["env"]["PATH"].as_str().and_then(|path| variables.expand(path, &destination).ok());
                (self.source, self.args) = local(command, args, &directory, search)?;
                first_own_argument = count_interpreter_arguments(program, args);
                if is_interpreter(program) {
                    let mut paths = list_interpreter_paths(self.source.as_ref());
                    let script = self.args[..first_own_argument].last();
                    paths.extend(
                        script.into_iter().flat_map(|script| [directory.join(script), script.into()]),
                    );
                    self.interpreter_sources = Some(paths);
                }
            }
        }
        self.known = Entry::for_source(&self.source);
        self.extract_tokens_from_arguments(variables, answers)?;
        // An image's paths are not the host's.
        if self.source.starts_with("oci:") {
            return Ok(());
        }
        for key in self.known.iter().flat_map(list_storage_variables) {
            self.settings.extend(answers.setting(key).map(|path| (key.clone(), path)));
            // The server resolves a relative or default path against its own script, which is now a copy.
            if !self.tokens.contains_key(key)
                && self.settings.get(key).is_none_or(|path| Path::new(path).is_relative())
            {
                self.unmigrated_storage.push(key.clone());
            }
        }
        let follows_workspace =
            cwd.is_none_or(|cwd| cwd == Path::new(".") || Some(&*cwd) == variables.project);
        let settings = entry["env"].as_object().into_iter().flat_map(|env| env.values());
        let workspace_values: Vec<String> = (list(entry, "args")?.iter().chain(settings))
            .filter_map(Value::as_str)
            .filter(|text| text.contains("${workspaceFolder}"))
            .map(|text| text.replace("${workspaceFolder}", "."))
            .collect();
        let resolver = PathResolver {
            workspace_values: &workspace_values,
            workspace,
            fixed_directory: (!follows_workspace).then_some(&*directory),
            catalogue_entry: self.known.as_ref(),
            ignored_paths: &answers.ignore_path,
        };
        self.paths = resolver.resolve_arguments(&mut self.args, first_own_argument)?;
        for (name, value) in
            self.settings.iter_mut().filter(|(name, _)| !self.unmigrated_storage.contains(name))
        {
            self.paths.extend(resolver.resolve_setting(name, value)?);
        }
        Ok(())
    }

    fn read_variables(
        &mut self,
        all: BTreeMap<String, Option<String>>,
        variables: &Variables,
        answers: &Answers,
    ) -> Result<()> {
        let user_tokens = list_user_tokens(variables, answers);
        for (name, value) in all {
            let name = name.as_str();
            ensure!(
                !REGISTRY_VARIABLES.iter().any(|start| name.to_uppercase().starts_with(start)),
                "it sets {name}; move that to your package manager's own settings, which Capsule follows"
            );
            let Ok(key) = name.parse::<EnvName>() else {
                self.dropped.push(name.to_owned());
                continue;
            };
            let is_token = |value: &str| {
                tokens::is_token(name, value)
                    || user_tokens.values().any(|token| tokens::appears_in(value, token))
            };
            match answers.setting(&key).or(value) {
                Some(value) if !answers.is_token(&key).unwrap_or_else(|| is_token(&value)) => {
                    self.settings.insert(key, value);
                }
                value => drop(self.tokens.insert(key, value.filter(|value| !value.is_empty()))),
            }
        }
        Ok(())
    }

    /// Puts `${KEY}` in place of each token in the address and the headers.
    fn read_remote(
        &mut self,
        remote: remote::Remote,
        variables: &Variables,
        answers: &Answers,
    ) -> Result<()> {
        let authority = remote.url.split('?').next().and_then(|address| address.split('/').nth(2));
        ensure!(
            remote.url.starts_with("http") && authority.is_none_or(|authority| !authority.contains('@')),
            "its address is no web address, or holds a login"
        );
        let mut extractor = answers.create_token_extractor(false);
        self.source = extractor.extract_from_url(&remote.url);
        for (name, value) in remote.headers {
            self.install.headers.insert(name.clone(), extractor.extract_from_header(&name, &value));
        }
        extract_user_tokens(
            self.install.headers.values_mut().chain([&mut self.source]),
            variables,
            answers,
            &mut extractor,
        );
        self.tokens.extend(extractor.secrets.into_iter().map(|(key, value)| (key, Some(value))));
        Ok(())
    }

    /// Puts `${KEY}` in place of each token in the arguments.
    fn extract_tokens_from_arguments(&mut self, variables: &Variables, answers: &Answers) -> Result<()> {
        let mut extractor = answers.create_token_extractor(false);
        extractor.secrets.extend(self.token_values());
        let declared: Vec<_> =
            self.known.iter().flat_map(Entry::secrets).map(|(key, _)| key.clone()).collect();
        let is_taken = |key: &EnvName| self.tokens.contains_key(key) || self.settings.contains_key(key);
        extractor.extract_from_arguments(&mut self.args, &declared, is_taken)?;
        extract_user_tokens(self.args.iter_mut(), variables, answers, &mut extractor);
        self.tokens.extend(extractor.secrets.into_iter().map(|(key, value)| (key, Some(value))));
        Ok(())
    }

    pub fn is_remote(&self) -> bool {
        self.source.starts_with("http")
    }

    /// Lists the real paths on this machine that its installation copies, except for a default interpreter.
    pub fn list_local_sources(&self) -> BTreeSet<PathBuf> {
        let mut paths = match (&self.interpreter_sources, SourceLocation::parse(&self.source)) {
            (Some(paths), _) => paths.clone(),
            (None, Ok(SourceLocation::Local(path))) => vec![path],
            _ => Vec::new(),
        };
        let python = self.install.python.iter().filter(|python| python.contains('/'));
        paths.extend(python.flat_map(|python| list_interpreter_paths(python.as_ref())));
        paths.iter().filter_map(|path| path.canonicalize().ok()).collect()
    }

    pub fn token_values(&self) -> Vec<(EnvName, String)> {
        self.tokens.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?))).collect()
    }

    /// Equal for entries that one capsule can serve.
    pub fn digest(&self, caller: &Caller) -> String {
        let mut variables = self.tokens.clone();
        variables.extend(self.settings.iter().map(|(key, value)| (key.clone(), Some(value.clone()))));
        let mut parts =
            vec![json!(caller.principal()), json!(self.source), json!(self.args), json!(variables)];
        parts.extend((self.install != InstallOptions::default()).then(|| json!(self.install)));
        parts.extend(self.mounts.iter().map(|mount| json!(format!("{mount:?}"))));
        parts.extend(self.paths.iter().map(|path| json!(path.scope.to_string())));
        parts.extend(self.restriction.map(|restriction| json!(restriction)));
        let parts = Value::from(parts);
        Digest::of(parts.to_string()).to_string()
    }

    /// Names its variables, and shows none of their values.
    pub fn summary(&self, name: &str) -> String {
        let quoted = |word: &String| match word.is_empty() || word.contains(' ') {
            true => format!("{word:?}"),
            false => word.clone(),
        };
        let python = self.install.python.iter().map(|python| format!("--python {}", quoted(python)));
        let mut flags: Vec<_> =
            python.chain(self.install.with.iter().map(|more| format!("--with {}", quoted(more)))).collect();
        flags.extend((!flags.is_empty() && !self.args.is_empty()).then(|| "--".to_owned()));
        let command: Vec<_> =
            [quoted(&self.source)].into_iter().chain(flags).chain(self.args.iter().map(quoted)).collect();
        let mut lines = format!("{}: {}", Escaped(name), Escaped(command.join(" ")));
        for (title, names) in [
            ("settings", self.settings.keys().map(|key| &**key).collect::<Vec<_>>()),
            ("tokens", self.tokens.keys().map(|key| &**key).collect()),
            ("not translated", self.restriction.into_iter().collect()),
            ("data not carried over", self.unmigrated_storage.iter().map(|key| &**key).collect()),
            ("not passed on", self.dropped.iter().map(String::as_str).collect()),
        ] {
            if !names.is_empty() {
                lines += &format!("\n  {title}: {}", Escaped(names.join(", ")));
            }
        }
        for variable_use in self.variable_uses.iter().filter(|variable_use| variable_use.file.is_none()) {
            lines += &format!("\n  reads {}", Escaped(variable_use));
        }
        lines
    }
}

/// Lists the variables of the user's that the entry has read and that hold tokens, by their real names.
fn list_user_tokens(variables: &Variables, answers: &Answers) -> BTreeMap<String, String> {
    let is_token = |VariableUse { name, value, .. }: &&VariableUse| {
        name.parse::<EnvName>()
            .ok()
            .and_then(|key| answers.is_token(&key))
            .unwrap_or_else(|| tokens::is_token(name, value))
    };
    variables.uses.borrow().iter().filter(is_token).map(|it| (it.name.clone(), it.value.clone())).collect()
}

/// Extracts from `texts` the user's tokens that the entry has put under a name that does not suggest one.
fn extract_user_tokens<'a>(
    texts: impl Iterator<Item = &'a mut String>,
    variables: &Variables,
    answers: &Answers,
    extractor: &mut TokenExtractor,
) {
    let user_tokens = list_user_tokens(variables, answers);
    for text in texts {
        for (name, token) in &user_tokens {
            if tokens::appears_in(text, token)
                && let Some(reference) = extractor.extract_value(name, token)
            {
                *text = text.replace(token, &reference);
            }
        }
    }
}

/// Counts the arguments up to the script that `program` runs, which is installed as a copy and needs no grant.
fn count_interpreter_arguments(program: &str, args: &[String]) -> usize {
    args.iter()
        .position(|word| !word.starts_with('-'))
        .filter(|_| is_interpreter(program))
        .map_or(0, |index| index + 1)
}

/// Lists the directory and the target of `interpreter`, unless they are the system's or it is the default on `PATH`.
/// The directory counts because a virtual environment's Python is a symlink, and brings that environment's packages.
fn list_interpreter_paths(interpreter: &Path) -> Vec<PathBuf> {
    let is_default =
        which::which(interpreter.file_name().unwrap_or_default()).is_ok_and(|default| default == interpreter);
    let paths = interpreter.parent().into_iter().chain([interpreter]).map(real_path);
    paths.filter(|path| !is_default && !is_in_system_directory(path)).collect()
}

fn is_interpreter(program: &str) -> bool {
    ["node", "python"].iter().any(|name| program.starts_with(name))
}

/// The variables that `entry` gives its server. `None` is one whose value is not known here.
fn variables_of(
    entry: &Value,
    variables: &Variables,
    directory: &Path,
) -> Result<BTreeMap<String, Option<String>>> {
    let file = entry["envFile"].as_str().map(|path| {
        variables.read_env_file(&directory.join(variables.expand(path, &Destination::CommandLine)?))
    });
    let from_file = file.transpose()?.unwrap_or_default();
    let mut all: BTreeMap<_, _> =
        from_file.iter().map(|(name, value)| (name.as_str(), Some(value.clone()))).collect();
    for forwarded in list(entry, "env_vars")? {
        let name =
            forwarded.as_str().or(forwarded["name"].as_str()).context("its `env_vars` are not names")?;
        all.insert(name, variables.read_variable(name, &Destination::Variable(name.to_owned())));
    }
    ensure!(entry["env"].is_null() || entry["env"].is_object(), "its `env` does not hold named values");
    for (name, value) in entry["env"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
    {
        let destination = Destination::Variable(name.clone());
        let text = scalar(value).with_context(|| format!("its {name} is not text"))?;
        let value = match variables.expand(&text, &destination) {
            Err(error) if error.is::<Unknown>() => variables.read_variable(name, &destination),
            value => Some(value?),
        };
        all.insert(name, value);
    }
    Ok(all.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

/// A program on this machine, by its whole path. So is its script, since the workspace may change.
fn local(
    command: &str,
    args: &[String],
    directory: &Path,
    search: Option<String>,
) -> Result<(String, Vec<String>)> {
    let own = capsule_os::env::text("PATH").unwrap_or_default();
    let search = search.map_or(own.clone(), |first| format!("{first}:{own}"));
    let name = command.split(' ').next().unwrap_or_default();
    let program = which::which_in(command, Some(search), directory)
        .ok()
        .with_context(|| format!("its program {name} is not found"))?;
    let mut args = args.to_vec();
    if let Some(script) = args.iter_mut().find(|word| !word.starts_with('-'))
        && [".js", ".mjs", ".cjs", ".ts", ".py"].iter().any(|ending| script.ends_with(ending))
        && directory.join(&*script).is_file()
    {
        *script = text_of(&std::path::absolute(directory.join(&*script))?)?;
    }
    Ok((text_of(&std::path::absolute(program)?)?, args))
}

/// Whether a command with a space in it is a program's path, and not a program and its arguments.
fn is_one_path(command: &str) -> bool {
    let first = command.split(' ').next().unwrap_or_default();
    first.contains('/') && !Path::new(first).is_file()
}

fn list<'a>(entry: &'a Value, key: &str) -> Result<&'a [Value]> {
    match &entry[key] {
        Value::Null => Ok(&[]),
        Value::Array(items) => Ok(items),
        _ => bail!("its `{key}` are not a list"),
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
