//! Finding the entries that start Capsule, in every client, scope and known project.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use capsule_host::{Caller, Host};
use capsule_os::paths::real_path;
use serde_json::Value;

use super::connections::Connection;
use super::file::ConfigFile;
use super::projects::list_known_projects;
use super::records::list_records;
use super::servers::Servers;
use super::{dsh, entry, folder, home};

/// Each client's file within a project, and the key of its table of servers.
const PROJECT_FILES: [(&str, &str); 4] = [
    (".mcp.json", "mcpServers"),
    (".cursor/mcp.json", "mcpServers"),
    (".vscode/mcp.json", "servers"),
    (".codex/config.toml", "mcp_servers"),
];

/// Each user-scope file: the variable that moves its directory, that directory's default, the file and its key.
const USER_FILES: [(&str, &str, &str, &str); 5] = [
    ("CLAUDE_CONFIG_DIR", "", ".claude.json", "mcpServers"),
    ("HOME", "", ".cursor/mcp.json", "mcpServers"),
    ("XDG_CONFIG_HOME", ".config", "Code/User/mcp.json", "servers"),
    ("VSCODE_AGENT_FOLDER", ".vscode-server", "data/User/mcp.json", "servers"),
    ("CODEX_HOME", ".codex", "config.toml", "mcp_servers"),
];

/// An entry that starts `capsule serve` with this process's state.
pub struct ClientEntry {
    pub servers: Servers,
    pub name: String,
    pub value: Value,
}

#[derive(Default)]
pub struct ClientScan {
    pub entries: Vec<ClientEntry>,
    /// The DSH patch files whose row serves the installed capsules.
    pub dsh_patches: Vec<PathBuf>,
    /// The errors of the files that may have such an entry, and of the records that may name one.
    pub errors: Vec<anyhow::Error>,
}

/// The tables to read in each real file, and whether this state has a record of each. DSH's table has no keys.
#[derive(Default)]
struct Candidates(BTreeMap<PathBuf, BTreeMap<Vec<String>, bool>>);

impl Candidates {
    fn insert(&mut self, file: &Path, table: Vec<String>, is_recorded: bool) {
        *self.0.entry(real_path(file)).or_default().entry(table).or_default() |= is_recorded;
    }
}

/// Reads the clients' files and changes nothing. `imported_tables` are those from which entries were imported.
pub fn scan_clients(host: &Host, caller: &Caller, imported_tables: Vec<Servers>) -> ClientScan {
    let (mut scan, mut candidates) = (ClientScan::default(), Candidates::default());
    let records = list_records(&host.state().folders().connected());
    for record in records.map_err(|error| scan.errors.push(error)).unwrap_or_default() {
        match Connection::read(&record) {
            Ok(connection) => candidates.insert(&connection.file, connection.table, true),
            Err(error) => scan.errors.push(error),
        }
    }
    let user_tables = list_user_tables();
    let mut projects = list_known_projects(host, caller, &user_tables);
    for servers in imported_tables {
        // A project from which one client's entries were imported may have connected another client.
        let project_file = PROJECT_FILES.iter().find(|(file, _)| servers.path.ends_with(file));
        let depth = project_file.map(|(file, _)| file.split('/').count());
        projects.extend(depth.and_then(|depth| servers.path.ancestors().nth(depth)).map(Path::to_owned));
        candidates.insert(&servers.path, servers.table, true);
    }
    user_tables.into_iter().for_each(|servers| candidates.insert(&servers.path, servers.table, false));
    for (project, (file, key)) in projects.iter().flat_map(|project| PROJECT_FILES.map(|row| (project, row)))
    {
        candidates.insert(&project.join(file), vec![key.to_owned()], false);
    }
    dsh::list_patch_files().iter().for_each(|patch| candidates.insert(patch, Vec::new(), false));

    for (path, tables) in candidates.0 {
        let text = match ConfigFile::read(&path) {
            Ok(file) => file.text,
            Err(error) => {
                scan.errors.extend(tables.values().any(|is_recorded| *is_recorded).then_some(error));
                continue;
            }
        };
        // A file that cannot start Capsule need not be valid.
        if text.contains("serve\"") || text.contains("serve'") || text.contains("installed") {
            let result = scan.add_entries(host, &path, &text, tables);
            let result = result.with_context(|| format!("cannot read {}", path.display()));
            scan.errors.extend(result.err().filter(|_| text.contains("capsule")));
        }
    }
    scan
}

impl ClientScan {
    fn add_entries(
        &mut self,
        host: &Host,
        path: &Path,
        text: &str,
        mut tables: BTreeMap<Vec<String>, bool>,
    ) -> Result<()> {
        let directories = host.state().folders();
        if let Some(is_recorded) = tables.remove(&Vec::new()) {
            if dsh::is_connected(text)? && entry::uses_state(&Value::Null, directories, is_recorded) {
                self.dsh_patches.push(path.to_owned());
            }
            return Ok(());
        }
        let Some(first_table) = tables.keys().next() else { return Ok(()) };
        let document = Servers::at(path.to_owned(), first_table.clone()).parse(text)?;
        // Claude Code's local scope.
        for project in document["projects"].as_object().into_iter().flat_map(|projects| projects.keys()) {
            tables.entry(["projects", project, "mcpServers"].map(str::to_owned).into()).or_default();
        }
        for (table, is_recorded) in tables {
            let entries = table.iter().fold(&document, |parent, key| &parent[key]).as_object();
            for (name, value) in entries.into_iter().flatten() {
                if entry::starts_capsule(value) && entry::uses_state(value, directories, is_recorded) {
                    let servers = Servers::at(path.to_owned(), table.clone());
                    self.entries.push(ClientEntry { servers, name: name.clone(), value: value.clone() });
                }
            }
        }
        Ok(())
    }
}

/// Lists the user-scope tables, both at their default paths and where this environment moves them.
fn list_user_tables() -> Vec<Servers> {
    let mut tables: Vec<Servers> = Vec::new();
    for (variable, default, file, key) in USER_FILES {
        for directory in [folder(variable, default), home().map(|home| home.join(default))].iter().flatten() {
            let path = directory.join(file);
            if tables.iter().all(|servers| servers.path != path) {
                tables.push(Servers::at(path, vec![key.to_owned()]));
            }
        }
    }
    tables
}
