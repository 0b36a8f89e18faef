//! The entry with which a client starts Capsule. A client may have neither the user's environment
//! nor the project as its folder, so the entry carries what Capsule needs of both.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use capsule_host::policy::{CapsuleName, Principal, WorkspaceOrigin};
use capsule_host::programs::Programs;
use capsule_host::{Caller, Folders};
use capsule_os::paths::real_path;
use serde_json::{Map, Value, json};

use super::{Client, Scope, Target, expand_home, home, named_folder, text_of};

/// The keys that say how the client starts the server. The others, such as timeouts, stay in the entry.
#[rustfmt::skip]
pub const LAUNCH_KEYS: [&str; 15] = [
    "command", "args", "env", "envFile", "env_vars", "dev", "sandbox", "sandboxEnabled",
    "type", "url", "headers", "http_headers", "env_http_headers", "bearer_token_env_var", "oauth",
];
const SYSTEM_FOLDERS: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];
const XDG_FOLDERS: [(&str, &str); 4] = [
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
    ("XDG_CACHE_HOME", ".cache"),
];

/// The entry that serves every capsule, or `only` one. What else `old` holds, such as a timeout, stays.
pub fn serving(
    programs: &Programs,
    Target { client, scope }: Target,
    caller: &Caller,
    only: Option<&CapsuleName>,
    mut old: Map<String, Value>,
) -> Result<Value> {
    let literal = |text: String| {
        ensure!(client == Client::Codex || !text.contains("${"), "{client} would read a variable in {text}");
        Ok(text)
    };
    let mut args = vec!["serve".to_owned()];
    args.extend(only.into_iter().flat_map(|name| ["--only".to_owned(), name.to_string()]));
    if *caller.principal() != Principal::default() {
        args.extend(["--principal".to_owned(), caller.principal().to_string()]);
    }
    if scope == Scope::User && caller.workspace().origin == WorkspaceOrigin::Named {
        args.extend(["--workspace".to_owned(), literal(text_of(&caller.workspace().path)?)?]);
    } else if client == Client::Cursor {
        // Not `--workspace`, which would make the home folder a workspace when no project is open.
        args.push("--started-in=${workspaceFolder}".to_owned());
    }

    // A team commits the entry for all its capsules, and each member's client finds Capsule on `PATH`.
    let is_portable = scope == Scope::Project && only.is_none();
    let mut env = old.get("env").and_then(Value::as_object).cloned().unwrap_or_default();
    env.retain(|key, _| key != "CAPSULE_HOME" && XDG_FOLDERS.iter().all(|(name, _)| name != key));
    if is_portable && client == Client::Codex {
        // Codex passes on only the variables that an entry names.
        old.entry("env_vars").or_insert(json!(
            ["CAPSULE_HOME"].into_iter().chain(XDG_FOLDERS.map(|(name, _)| name)).collect::<Vec<_>>()
        ));
    }
    env.retain(|key, _| !is_portable || key != "PATH");
    for (name, folder) in state_variables()?.into_iter().filter(|_| !is_portable) {
        env.insert(name.to_owned(), literal(text_of(&folder)?)?.into());
    }
    if let Some(folders) = program_folders(programs)?.filter(|_| !is_portable) {
        let rest = match client {
            Client::Cursor | Client::VsCode => "${env:PATH}".to_owned(),
            // These usually start from a shell like this one, and Codex has no variables.
            Client::ClaudeCode | Client::Codex | Client::Dsh => {
                capsule_os::env::text("PATH").unwrap_or_default()
            }
        };
        let first = literal(folders + ":")?;
        env.insert("PATH".to_owned(), format!("{first}{}", rest.trim_start_matches(&first)).into());
    }

    if client != Client::Codex {
        old.insert("type".to_owned(), "stdio".into());
    }
    old.insert(
        "command".to_owned(),
        if is_portable { "capsule".into() } else { literal(program(programs)?)?.into() },
    );
    old.insert("args".to_owned(), args.into());
    match env.is_empty() {
        true => old.shift_remove("env"),
        false => old.insert("env".to_owned(), env.into()),
    };
    // In the user's own file, VS Code refuses to start a server that names this variable.
    if (client, scope) == (Client::VsCode, Scope::Project) {
        old.entry("cwd").or_insert(json!("${workspaceFolder}"));
    }
    Ok(old.into())
}

/// Whether `entry` starts `capsule serve`, from wherever Capsule was installed then.
pub fn starts_capsule(entry: &Value) -> bool {
    let is_own = |command: &Path| command.canonicalize().ok() == std::env::current_exe().ok();
    let is_capsule = |command: &str| Path::new(command).ends_with("capsule") || is_own(command.as_ref());
    entry["command"].as_str().is_some_and(is_capsule)
        && entry["args"].as_array().is_some_and(|args| args.contains(&json!("serve")))
}

/// Lists the values of `entry`'s `--only` arguments. An entry with none serves every capsule.
pub fn list_served_capsules(entry: &Value) -> Vec<&str> {
    let mut args = entry["args"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut names = Vec::new();
    while let Some(argument) = args.next() {
        names.extend(if argument == "--only" { args.next() } else { argument.strip_prefix("--only=") });
    }
    names
}

/// Returns `entry` without the `--only` arguments that name `capsule`.
pub fn without_capsule(entry: &Value, capsule: &str) -> Value {
    let mut args: Vec<Value> = Vec::new();
    for argument in entry["args"].as_array().into_iter().flatten() {
        if argument == capsule && args.last().is_some_and(|flag| flag == "--only") {
            args.pop();
        } else if *argument != format!("--only={capsule}") {
            args.push(argument.clone());
        }
    }
    let mut entry = entry.clone();
    entry["args"] = args.into();
    entry
}

/// Returns whether `entry` starts Capsule with the state in `directories`, as opposed to another state that exists.
///
/// An entry that sets no state variable inherits the client's, which is unknown. It counts if no other
/// default state exists, or if it is portable and `is_recorded`: this state has a record of writing to its table.
pub fn uses_state(entry: &Value, directories: &Folders, is_recorded: bool) -> bool {
    let get_variable =
        |name: &str| entry["env"][name].as_str().map(PathBuf::from).filter(|path| path.is_absolute());
    let [config, data, ..] = XDG_FOLDERS.map(|(name, default)| {
        let base = get_variable(name).or_else(|| Some(home().ok()?.join(default)));
        get_variable("CAPSULE_HOME").or(base.map(|base| base.join("capsule"))).map(|path| real_path(&path))
    });
    if config.as_deref() == Some(directories.roots()[0]) {
        return true;
    }
    let is_portable = entry["command"].as_str().is_none_or(|command| command == "capsule");
    let other_state_exists = [config, data].iter().flatten().any(|directory| directory.exists());
    match ["CAPSULE_HOME", "XDG_CONFIG_HOME"].into_iter().any(|name| get_variable(name).is_some()) {
        // The state was moved after the entry was written.
        true => is_recorded && !other_state_exists,
        false => (is_recorded && is_portable) || !other_state_exists,
    }
}

/// The folder that `--started-in` names. With no project open, a client leaves its variable as it is.
pub fn start_folder(named: Option<&str>) -> PathBuf {
    named.map(|named| expand_home(named.as_ref())).filter(|folder| folder.is_dir()).unwrap_or(".".into())
}

/// This program. Its name on `PATH` is preferred, since that link outlives an upgrade.
pub fn program(programs: &Programs) -> Result<String> {
    let own = std::env::current_exe().context("cannot find this program's own file")?;
    let linked = programs
        .find("capsule".as_ref())
        .ok()
        .filter(|path| path.canonicalize().is_ok_and(|real| real == own));
    text_of(&linked.unwrap_or(own))
}

/// The variables that put Capsule's state where a process without them would not look.
pub fn state_variables() -> Result<Vec<(&'static str, PathBuf)>> {
    if let Some(folder) = named_folder("CAPSULE_HOME")? {
        return Ok(vec![("CAPSULE_HOME", folder)]);
    }
    let home = home()?;
    let moved = |(name, usual)| {
        let folder = PathBuf::from(capsule_os::env::var(name)?);
        (folder.is_absolute() && folder != home.join(usual)).then_some((name, folder))
    };
    Ok(XDG_FOLDERS.into_iter().filter_map(moved).collect())
}

/// The folders of the programs that cells need, where a desktop session's `PATH` would miss them.
fn program_folders(programs: &Programs) -> Result<Option<String>> {
    let mut folders = Vec::new();
    for program in ["node", "bwrap"].into_iter().flat_map(|name| programs.find(name.as_ref())) {
        // A version manager may link to its folder from one that lasts only as long as the shell.
        let folder = text_of(&program.with_file_name("").canonicalize()?)?;
        if !SYSTEM_FOLDERS.contains(&folder.as_str()) && !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    Ok((!folders.is_empty()).then(|| folders.join(":")))
}
