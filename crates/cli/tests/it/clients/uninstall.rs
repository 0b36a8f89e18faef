//! `capsule uninstall`: restoring the clients' files.

use std::fs;

use serde_json::json;

use crate::clients::connect::{CODEX, CURSOR, parsed};
use crate::clients::remove::{
    count_originals, create_server_entry, edit_cursor_servers, import_from_two_clients, is_installed,
    read_client_files, set_mode,
};
use crate::support::site::{Account, Ran, Site};
use crate::support::terminal::Terminal;

const CLAUDE: &str = "../user/.claude.json";
const DSH: &str = "../user/.dsh/profiles/web/cordis.patch.yml";
pub const UNINSTALL: [&str; 2] = ["uninstall", "--yes"];

/// Runs the program in `directory`, which is created.
fn run_in_directory(context: &Site, directory: &str, args: &[&str]) -> Ran {
    fs::create_dir_all(context.path(directory)).unwrap();
    Ran::of(context.program().current_dir(context.path(directory)).args(args))
}

#[test]
fn every_client_scope_and_project_is_restored() {
    let context = Site::with_own_cache();
    let entry = create_server_entry(&context);
    let (servers, project) = (json!({ "db": entry }), context.text("../project"));
    let json_text = format!("{:#}\n", json!({ "mcpServers": servers }));
    let vs_code_text = format!("{:#}\n", json!({ "servers": servers }));
    let toml_text = format!("[mcp_servers.db]\ncommand = {}\nargs = {}\n", entry["command"], entry["args"]);
    let claude_text =
        format!("{:#}", json!({ "mcpServers": servers, "projects": { project: { "mcpServers": servers } } }));
    let rows = [
        ("claude-code", "user", CLAUDE, &claude_text),
        ("claude-code", "local", CLAUDE, &claude_text),
        ("claude-code", "project", "../project/.mcp.json", &json_text),
        ("cursor", "user", CURSOR, &json_text),
        ("cursor", "project", "../project/.cursor/mcp.json", &json_text),
        ("vscode", "user", "../user/.config/Code/User/mcp.json", &vs_code_text),
        ("vscode", "project", "../project/.vscode/mcp.json", &vs_code_text),
        ("codex", "user", CODEX, &toml_text),
        ("codex", "project", "../project/.codex/config.toml", &toml_text),
    ];
    rows.iter().for_each(|(_, _, path, text)| context.write(path, text));
    context.write(DSH, "- id: other\n");
    for (index, (client, scope, path, text)) in rows.iter().enumerate() {
        let import = ["import", client, "db", "--scope", scope, "--yes", "--no-grants"];
        run_in_directory(&context, "../project", &import[..if index == 0 { 7 } else { 6 }]).ok();
        run_in_directory(&context, "../project", &["connect", client, "--scope", scope, "--yes"]).ok();
        assert_ne!(context.read(path), **text);
    }
    context.capsule(&["connect", "dsh", "--yes"]).ok();
    // Only the records of `connect` name these two files.
    run_in_directory(&context, "../unlisted", &["connect", "cursor", "--scope", "project", "--yes"]).ok();
    Ran::of(
        context.program().env("CODEX_HOME", context.path("../codex")).args(["connect", "codex", "--yes"]),
    )
    .ok();

    context.capsule(&UNINSTALL).ok();
    rows.iter().for_each(|(_, _, path, text)| assert_eq!(context.read(path), **text, "{path}"));
    assert_eq!(context.read(DSH), "- id: other\n");
    assert_eq!(parsed(&context, "../unlisted/.cursor/mcp.json"), json!({ "mcpServers": {} }));
    assert_eq!(context.read("../codex/config.toml"), "");
    assert!(
        context.capsule(&UNINSTALL).ok().stderr.contains("nothing to uninstall")
            && !context.exists("../state")
    );
}

#[test]
fn files_connected_without_a_record_are_found_through_the_clients_histories() {
    let context = Site::with_own_cache();
    context.write(CLAUDE, json!({ "projects": { context.text("../claude"): {} } }).to_string());
    context
        .write(CODEX, format!("[projects.{}]\ntrust_level = 'trusted'\n", json!(context.text("../codex"))));
    let uri = url::Url::from_file_path(context.path("../editor")).unwrap();
    context.write(
        "../user/.config/Cursor/User/workspaceStorage/1/workspace.json",
        json!({ "folder": uri.as_str() }).to_string(),
    );
    let rows = [
        ("claude-code", "project", "../claude", "../claude/.mcp.json"),
        ("claude-code", "local", "../local", CLAUDE),
        ("codex", "project", "../codex", "../codex/.codex/config.toml"),
        ("cursor", "project", "../editor", "../editor/.cursor/mcp.json"),
        ("vscode", "project", "", ".vscode/mcp.json"),
        ("cursor", "user", "", CURSOR),
        ("dsh", "user", "", DSH),
    ];
    for (client, scope, directory, _) in rows {
        run_in_directory(&context, directory, &["connect", client, "--scope", scope, "--yes"]).ok();
    }
    fs::remove_dir_all(context.path("../state/connected")).unwrap();
    let list_connected = || {
        let is_connected =
            |path: &&str| ["\"serve\"", "installed"].iter().any(|word| context.read(path).contains(word));
        rows.map(|row| row.3).into_iter().filter(is_connected).collect::<Vec<_>>()
    };
    assert_eq!(list_connected().len(), rows.len());
    context.capsule(&UNINSTALL).ok();
    assert_eq!(list_connected(), [""; 0]);
}

#[test]
fn nothing_changes_until_the_user_agrees() {
    let context = Site::with_own_cache();
    let original_texts = import_from_two_clients(&context);
    let hash_files = || {
        let script = "find ../state ../user -type f -exec sha256sum {} + | sort";
        Ran::of(context.command("sh").args(["-c", script])).ok().stdout
    };
    let hashes = hash_files();
    let summary = context.capsule(&["uninstall", "--dry-run", "--yes"]).ok().stdout;
    for expected in ["restore `db`", "without a sandbox", "stored data", "undo journal"] {
        assert!(summary.contains(expected), "{summary}");
    }
    context.capsule(&["uninstall"]).fails(&["--yes"]);
    let mut terminal = Terminal::start(&context, &["uninstall"]);
    terminal.answer("[y/N]", "n");
    assert!(terminal.until(&[]).contains("nothing was changed"));
    assert_eq!(hash_files(), hashes);

    let mut terminal = Terminal::start(&context, &["uninstall"]);
    terminal.answer("[y/N]", "y");
    terminal.finish();
    assert_eq!((read_client_files(&context), context.exists("../state")), (original_texts, false));
}

#[test]
fn an_unrestorable_entry_blocks_deletion_until_it_is_discarded() {
    type Fault = fn(&Site);
    let faults: [(Fault, &str); 5] = [
        (|context| context.write(CURSOR, "{ broken"), "cannot change"),
        (|context| set_mode(context, CURSOR, 0o400), "read-only"),
        (
            |context| edit_cursor_servers(context, |servers| servers["db"] = json!({ "command": "x" })),
            "another server",
        ),
        (|context| fs::remove_dir_all(context.path("../user/.cursor")).unwrap(), "no longer exists"),
        (|context| context.write(&format!("../state/imported/{:032}.json", 0), "{"), "damaged"),
    ];
    for (inject_fault, cause) in faults {
        let context = Site::with_own_cache();
        let [_, codex_text] = import_from_two_clients(&context);
        inject_fault(&context);
        let original_count = count_originals(&context);
        let refusal = context.capsule(&UNINSTALL).fails(&["nothing was changed", "--discard-unrestorable"]);
        assert!(refusal.stderr.contains(cause), "{refusal:?}");
        assert_eq!((is_installed(&context), count_originals(&context)), (true, original_count));
        context.follow(&refusal).ok();
        assert_eq!((context.read(CODEX), context.exists("../state")), (codex_text, false));
    }
}

#[test]
fn a_failed_write_keeps_the_state_and_a_second_run_finishes() {
    let context = Site::run_by(Account::Ordinary);
    let original_texts = import_from_two_clients(&context);
    set_mode(&context, "../user/.cursor", 0o500);
    context.capsule(&UNINSTALL).fails(&["no state was deleted"]);
    assert_eq!((is_installed(&context), count_originals(&context)), (true, 1));
    set_mode(&context, "../user/.cursor", 0o700);
    context.capsule(&UNINSTALL).ok();
    assert_eq!((read_client_files(&context), context.exists("../state")), (original_texts, false));
}

#[test]
fn entries_of_another_state_and_manual_entries_are_kept() {
    let context = Site::with_own_cache();
    import_from_two_clients(&context);
    Ran::of(context.program().env_remove("CAPSULE_HOME").args(["connect", "cursor", "--yes"])).ok();
    Ran::of(
        context.program().env("CAPSULE_HOME", context.path("../other")).args(["connect", "codex", "--yes"]),
    )
    .ok();
    edit_cursor_servers(&context, |servers| {
        servers["renamed"] = servers.as_object_mut().unwrap().remove("db").unwrap();
        servers["manual"] = servers["renamed"].clone();
        servers["manual"]["args"] = json!(["serve"]);
    });
    context.write(CLAUDE, "an invalid file that does not start Capsule");
    let mut expected = parsed(&context, CURSOR)["mcpServers"].take();
    expected.as_object_mut().unwrap().remove("renamed");
    expected["db"] = create_server_entry(&context);

    let output = context.capsule(&UNINSTALL).ok();
    assert!(output.stderr.contains("`manual`"), "{output:?}");
    assert_eq!(parsed(&context, CURSOR)["mcpServers"], expected);
    assert!(parsed(&context, CODEX)["mcp_servers"]["capsule"].is_object());
}
