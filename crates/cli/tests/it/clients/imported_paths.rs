//! An imported entry gets the paths that its arguments and settings name, and no others.

use serde_json::{Value, json};

use crate::clients::connect::{CURSOR, parsed};
use crate::support::shell_server;
use crate::support::site::{Ran, Site};

pub const FILESYSTEM: &str = "@modelcontextprotocol/server-filesystem@2026.8.31";
const MEMORY: &str = "@modelcontextprotocol/server-memory@2026.8.31";

pub fn import_entry(context: &Site, entry: &Value, flags: &[&str]) -> Ran {
    context.write(CURSOR, json!({ "mcpServers": { "server": entry } }).to_string());
    context.capsule(&[&["import", "cursor", "server", "--yes"], flags].concat())
}

/// Runs the command that `refusal` advises.
pub fn follow_advice(context: &Site, refusal: Ran) -> Ran {
    let advice = refusal.stderr.lines().find(|line| line.starts_with("  capsule import"));
    let advice = advice.unwrap_or_else(|| panic!("no advice in: {}", refusal.stderr)).to_owned();
    context.follow(&Ran { stderr: advice, ..refusal })
}

/// Lists the granted scopes of `kind`, except the server's home.
pub fn list_scopes(context: &Site, kind: &str) -> Value {
    let scopes = parsed(context, "../state/policy.toml")["capsules"]["server"]["grants"][kind].take();
    scopes.as_array().unwrap().iter().filter(|scope| *scope != "data://").cloned().collect()
}

#[test]
fn a_relative_root_is_the_only_directory_granted() {
    let context = Site::new();
    context.write("docs/a.md", "granted");
    context.write("src/main.rs", "original");
    let entry = json!({ "command": "npx", "args": ["-y", FILESYSTEM, "./docs", "later"] });
    import_entry(&context, &entry, &[]).ok();
    for kind in ["fs_read", "fs_write"] {
        assert_eq!(list_scopes(&context, kind), json!(["cwd://docs", "cwd://later"]));
    }
    let write = |path: &str| {
        context.capsule(&["call", "write_file", &format!("path={}", context.text(path)), "content=new"])
    };
    write("docs/a.md").ok();
    assert!(!write("src/main.rs").success);
    assert_eq!([context.read("docs/a.md"), context.read("src/main.rs")], ["new", "original"]);
}

#[test]
fn a_root_is_relative_to_the_working_directory_of_its_entry() {
    let context = Site::new();
    context.write("../notes/docs/a.md", "granted");
    let entry =
        json!({ "command": "npx", "args": ["-y", FILESYSTEM, "docs"], "cwd": context.text("../notes") });
    follow_advice(&context, import_entry(&context, &entry, &[]).fails(&["not moved"])).ok();
    assert_eq!(list_scopes(&context, "fs_write"), json!([context.text("../notes/docs")]));
}

#[test]
fn the_memory_server_keeps_its_file() {
    let context = Site::new();
    let entity = json!({ "type": "entity", "name": "canary", "entityType": "note", "observations": [] });
    context.write("../graph/memory.jsonl", entity.to_string());
    let path = context.text("../graph/memory.jsonl");
    let entry = json!({ "command": "npx", "args": ["-y", MEMORY], "env": { "MEMORY_FILE_PATH": path } });
    let refusal = import_entry(&context, &entry, &[]).fails(&["not moved"]);
    assert_eq!(parsed(&context, CURSOR)["mcpServers"]["server"], entry);
    // This server saves through a temporary file, so a grant of the file alone is not enough.
    let file_only =
        import_entry(&context, &entry, &["--fs-read", &path, "--fs-write", &path]).fails(&["not moved"]);
    assert!(file_only.stderr.contains("needs that whole directory"), "{}", file_only.stderr);
    follow_advice(&context, refusal).ok();
    assert_eq!(list_scopes(&context, "fs_write"), json!([context.text("../graph")]));
    assert!(context.capsule(&["call", "read_graph"]).ok().stdout.contains("canary"));
    let entities = json!({ "entities": [{ "name": "second", "entityType": "note", "observations": [] }] });
    context.capsule(&["call", "create_entities", "--json", &entities.to_string()]).ok();
    assert!(["canary", "second"].iter().all(|name| context.read("../graph/memory.jsonl").contains(name)));
}

#[test]
fn an_unknown_server_reads_the_paths_that_it_names() {
    let context = Site::new();
    context.write("../server/shell.mjs", shell_server::source("mjs"));
    for path in ["a.json", "b.db", "c/file", "d/file", "test/file"] {
        context.write(path, path);
    }
    let env =
        json!({ "DATABASE": "sqlite:///b.db", "INCLUDE": "./c:./d", "MODE": "test", "PAGER": "/bin/cat" });
    let args = [&context.text("../server/shell.mjs"), "--config=a.json", "absent.txt"];
    let entry = json!({ "command": "node", "args": args, "env": env });
    let stderr = import_entry(&context, &entry, &["--net", "api.example.test"]).ok().stderr;
    assert!(stderr.contains("Its DATABASE names cwd://b.db"), "{stderr}");
    assert_eq!(list_scopes(&context, "fs_read"), json!(["cwd://a.json", "cwd://b.db", "cwd://c", "cwd://d"]));
    assert_eq!(list_scopes(&context, "fs_write"), json!([]));
    shell_server::expect(&context, &[("cat a.json c/file", Some("a.jsonc/file")), ("cat test/file", None)]);
}

#[test]
fn flags_that_omit_a_named_path_leave_the_entry_unchanged() {
    let context = Site::new();
    context.write("../server/shell.mjs", shell_server::source("mjs"));
    let path = context.text("../outside/canary");
    let entry =
        json!({ "command": "node", "args": [context.text("../server/shell.mjs")], "env": { "NOTES": path } });
    for flags in [&["--no-grants"][..], &["--fs-read", "cwd://"], &["--net", "api.example.test"]] {
        let stderr = import_entry(&context, &entry, flags).fails(&["not moved"]).stderr;
        assert!(stderr.contains("outside/canary"), "{stderr}");
        assert_eq!(parsed(&context, CURSOR)["mcpServers"]["server"], entry);
    }
    import_entry(&context, &entry, &["--no-grants", "--ignore-path", &path]).ok();
    assert_eq!(list_scopes(&context, "fs_read"), json!([]));
    context.capsule(&["import", "cursor", "--undo", "--yes"]).ok();

    follow_advice(&context, import_entry(&context, &entry, &["--fs-read", "cwd://"])).ok();
    shell_server::expect(&context, &[("cat \"$NOTES\"", Some("canary"))]);
}

#[test]
fn a_memory_server_starts_with_no_data_only_with_a_flag() {
    let context = Site::new();
    let mut entry = json!({ "command": "npx", "args": ["-y", MEMORY] });
    for env in [json!({}), json!({ "MEMORY_FILE_PATH": "graph.jsonl" })] {
        entry["env"] = env;
        let stderr = import_entry(&context, &entry, &[]).fails(&["not moved"]).stderr;
        assert!(
            stderr.contains("existing data is not carried over") && stderr.contains("--empty-data"),
            "{stderr}"
        );
        assert_eq!(parsed(&context, CURSOR)["mcpServers"]["server"], entry);
    }
    let variable = format!("MEMORY_FILE_PATH={}", context.text("../outside/graph.jsonl"));
    let stderr = import_entry(&context, &entry, &["--env", &variable]).fails(&["not moved"]).stderr;
    assert!(stderr.contains("--fs-write") && !stderr.contains("not carried over"), "{stderr}");

    import_entry(&context, &entry, &["--empty-data", "--no-grants"]).ok();
    let entities = json!({ "entities": [{ "name": "first", "entityType": "note", "observations": [] }] });
    context.capsule(&["call", "create_entities", "--json", &entities.to_string()]).ok();
    assert!(context.capsule(&["call", "read_graph"]).ok().stdout.contains("first"));
}

#[test]
fn a_path_in_a_uri_or_under_the_directory_of_uv_is_found() {
    let context = Site::new();
    context.write("../project/server.py", shell_server::source("py"));
    context.write("../project/notes.db", "canary");
    let (directory, path) = (context.text("../project"), context.text("../project/notes.db"));
    let create_entry = |option: &str, value: &str| json!({ "command": "uv", "args": [option, directory, "run", "server.py", "--db", value] });
    let encoded_uri = url::Url::from_file_path(&path).unwrap().to_string();
    for value in [
        format!("sqlite://{path}"),
        format!("sqlite+aiosqlite:///{path}"),
        format!("jdbc:sqlite:{path}"),
        format!("file:{path}?mode=ro"),
        encoded_uri,
        "sqlite:///notes.db".into(),
        "notes.db".into(),
    ] {
        let refusal = import_entry(&context, &create_entry("--directory", &value), &["--no-grants"])
            .fails(&["not moved"]);
        assert!(
            refusal.stderr.contains(&format!("Its argument 2 names {path}")),
            "{value}: {}",
            refusal.stderr
        );
    }
    import_entry(&context, &create_entry("--directory", "notes.db"), &["--fs-read", &path]).ok();
    shell_server::expect(&context, &[(&format!("cat '{path}'"), Some("canary"))]);
    assert!(
        context.capsule(&["show", "server", "--format", "json"]).ok().stdout.contains(&format!("\"{path}\""))
    );
    context.capsule(&["import", "cursor", "--undo", "--yes"]).ok();

    // `--project` does not change the working directory.
    import_entry(&context, &create_entry("--project", "notes.db"), &["--no-grants"]).ok();
}
