//! Finding the projects that may have a client configuration of their own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use capsule_host::{Caller, Host};
use serde_json::Value;

use super::file::ConfigFile;
use super::records::list_records;
use super::servers::Servers;
use super::{folder, json, work_trees};

/// Lists the workspace and the projects that Capsule's state or a client's history names. `user_tables` are the
/// clients' user-scope tables. A source that cannot be read contributes nothing.
pub fn list_known_projects(host: &Host, caller: &Caller, user_tables: &[Servers]) -> BTreeSet<PathBuf> {
    let mut projects = BTreeSet::from([caller.workspace().path.to_path_buf()]);
    if let Ok(catalog) = host.catalog() {
        let approvals = catalog.policy().capsules.values();
        projects.extend(approvals.flat_map(|approval| approval.only_in.iter().flatten().cloned()));
    }
    let writable_records = list_records(&host.state().folders().writable()).unwrap_or_default();
    projects
        .extend(writable_records.iter().filter_map(|record| read_folder_field(record)).map(PathBuf::from));
    // Claude Code and Codex list each project that was opened or trusted.
    for servers in user_tables {
        let history = Servers::at(servers.path.clone(), vec!["projects".to_owned()]);
        let history = Servers { syntax: servers.syntax, ..history }.read().unwrap_or_default();
        projects.extend(history.keys().map(PathBuf::from));
    }
    projects.extend(list_editor_workspaces());
    projects.retain(|project| project.is_absolute());
    let repositories = projects
        .iter()
        .filter_map(|project| project.ancestors().find(|directory| directory.join(".git").exists()));
    let related_trees: Vec<_> = repositories.flat_map(work_trees).collect();
    projects.extend(related_trees);
    projects
}

/// Lists the directories that VS Code and Cursor have opened.
fn list_editor_workspaces() -> Vec<PathBuf> {
    let Ok(config_home) = folder("XDG_CONFIG_HOME", ".config") else { return Vec::new() };
    ["Code", "Cursor"]
        .iter()
        .flat_map(|editor| config_home.join(editor).join("User/workspaceStorage").read_dir())
        .flatten()
        .flatten()
        .filter_map(|storage| read_folder_field(&storage.path().join("workspace.json")))
        .filter_map(|uri| url::Url::parse(&uri).ok()?.to_file_path().ok())
        .collect()
}

fn read_folder_field(path: &Path) -> Option<String> {
    let document: Value = json::parse(&ConfigFile::read(path).ok()?.text).ok()?;
    Some(document["folder"].as_str()?.to_owned())
}
