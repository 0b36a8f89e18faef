//! The agents that Capsule can register with, and where each keeps its list of servers.

pub mod connections;
pub mod dsh;
pub mod entry;
pub mod file;
mod json;
mod projects;
pub mod records;
pub mod scan;
pub mod servers;
mod toml;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use capsule_host::Caller;
use capsule_host::policy::WorkspaceOrigin;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use self::servers::{Servers, Syntax};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Client {
    #[value(alias = "claude")]
    ClaudeCode,
    Cursor,
    #[value(name = "vscode", aliases = ["vs-code", "code"])]
    VsCode,
    Codex,
    Dsh,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scope {
    /// Yours, in every project
    User,
    /// The workspace's, which is usually committed
    Project,
    /// Yours, in this project alone (Claude Code)
    Local,
}

// One of a client's configurations.
#[derive(Clone, Copy, clap::Args)]
pub struct Target {
    #[arg(ignore_case = true)]
    pub client: Client,
    /// Which of the client's configurations
    #[arg(long, value_enum, default_value = "user")]
    pub scope: Scope,
}

impl Target {
    pub fn servers(self, caller: &Caller) -> Result<Servers> {
        let Self { client, scope } = self;
        let project = &caller.workspace().path;
        ensure!(
            scope == Scope::User || caller.workspace().origin != WorkspaceOrigin::ImpliedHome,
            "the home folder is not a project; run this in one, or pass --workspace DIR"
        );
        let path = match (client, scope) {
            (Client::ClaudeCode, Scope::Project) => project.join(".mcp.json"),
            (Client::ClaudeCode, _) => folder("CLAUDE_CONFIG_DIR", "")?.join(".claude.json"),
            (Client::Cursor, Scope::User) => home()?.join(".cursor/mcp.json"),
            (Client::Cursor, Scope::Project) => project.join(".cursor/mcp.json"),
            (Client::VsCode, Scope::User) => vs_code_user_folder()?.join("mcp.json"),
            (Client::VsCode, Scope::Project) => project.join(".vscode/mcp.json"),
            (Client::Codex, Scope::User) => folder("CODEX_HOME", ".codex")?.join("config.toml"),
            (Client::Codex, Scope::Project) => project.join(".codex/config.toml"),
            (Client::Dsh, _) => {
                bail!("DSH has no list of servers; use `capsule add` and `capsule connect dsh`")
            }
            (_, Scope::Local) => bail!("{client} has no local scope; use --scope user or --scope project"),
        };
        let (syntax, key) = match client {
            Client::Codex => (Syntax::Toml, "mcp_servers"),
            Client::VsCode => (Syntax::Json, "servers"),
            _ => (Syntax::Json, "mcpServers"),
        };
        let mut table = vec![key.to_owned()];
        let mut served = Vec::from_iter((scope != Scope::User).then(|| project.to_path_buf()));
        if scope == Scope::Local {
            // Claude Code files a project's settings under the root of its repository's main work tree.
            let root = project.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(project);
            served = work_trees(root);
            table.splice(..0, ["projects".to_owned(), text_of(&served[0])?]);
        }
        Ok(Servers { path, syntax, table, projects: served })
    }

    /// The arguments that select it.
    pub fn words(self) -> String {
        let word = |value: Option<PossibleValue>| value.unwrap_or_default().get_name().to_owned();
        let client = word(self.client.to_possible_value());
        match self.scope {
            Scope::User => client,
            scope => format!("{client} --scope {}", word(scope.to_possible_value())),
        }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(match self {
            Self::ClaudeCode => "Claude Code",
            Self::Cursor => "Cursor",
            Self::VsCode => "VS Code",
            Self::Codex => "Codex",
            Self::Dsh => "DSH",
        })
    }
}

pub fn home() -> Result<PathBuf> {
    std::env::home_dir().context("cannot find the home folder; set HOME")
}

/// `path`, with the home folder in place of a leading `~`.
pub fn expand_home(path: &Path) -> PathBuf {
    path.strip_prefix("~").ok().zip(home().ok()).map_or(path.to_owned(), |(rest, home)| home.join(rest))
}

/// The folder that `variable` names, if it is set.
pub fn named_folder(variable: &str) -> Result<Option<PathBuf>> {
    let named = capsule_os::env::var(variable);
    Ok(named.map(std::path::absolute).transpose()?)
}

/// The desktop's, or else that of VS Code's server, as over SSH, in WSL or in a container.
fn vs_code_user_folder() -> Result<PathBuf> {
    let desktop = folder("XDG_CONFIG_HOME", ".config")?.join("Code/User");
    let remote = folder("VSCODE_AGENT_FOLDER", ".vscode-server")?.join("data/User");
    let has_only_remote_file = remote.join("mcp.json").exists() && !desktop.join("mcp.json").exists();
    Ok(if has_only_remote_file || (remote.is_dir() && !desktop.is_dir()) { remote } else { desktop })
}

/// The work trees of the repository that `root` is one of, the main one first.
fn work_trees(root: &Path) -> Vec<PathBuf> {
    let follow = |folder: &Path, file: &str| {
        let text = std::fs::read_to_string(folder.join(file)).ok()?;
        folder.join(text.trim_start_matches("gitdir: ").trim_end()).canonicalize().ok()
    };
    let common = follow(root, ".git").and_then(|own| follow(&own, "commondir")).unwrap_or(root.join(".git"));
    let linked = common.join("worktrees").read_dir().into_iter().flatten().flatten();
    let entries = linked.filter_map(|worktree| follow(&worktree.path(), "gitdir"));
    let all: Vec<_> =
        [common].into_iter().chain(entries).filter_map(|entry| Some(entry.parent()?.to_owned())).collect();
    // Any project can have a `.git` that names another's repository.
    if all.iter().any(|tree| tree == root) { all } else { vec![root.to_owned()] }
}

fn folder(variable: &str, in_home: &str) -> Result<PathBuf> {
    named_folder(variable)?.map_or_else(|| Ok(home()?.join(in_home)), Ok)
}

pub fn text_of(path: &Path) -> Result<String> {
    Ok(path
        .to_str()
        .with_context(|| format!("{path:?} is not UTF-8, which a client's file needs"))?
        .to_owned())
}
