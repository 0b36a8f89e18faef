//! `capsule remove` for a capsule that clients' entries start.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::clients::connect::{CODEX, CURSOR, parsed};
use crate::support::shell_server;
use crate::support::site::{Account, Site};
use crate::support::terminal::Terminal;

/// Returns the entry of a local server with one tool, `sh`.
pub fn create_server_entry(context: &Site) -> Value {
    context.write("../server/server.py", shell_server::source("py"));
    json!({ "command": "/usr/bin/python3", "args": [context.text("../server/server.py")] })
}

/// Imports the same server as `db` from Cursor and Codex, and returns their files' earlier texts.
pub fn import_from_two_clients(context: &Site) -> [String; 2] {
    let entry = create_server_entry(context);
    context.write(CURSOR, format!("// comment\r\n{{\"mcpServers\": {{\"db\": {entry}}}}}\r\n"));
    context.write(
        CODEX,
        format!("[mcp_servers.db] # comment\ncommand = {}\nargs = {}\n", entry["command"], entry["args"]),
    );
    let original_texts = read_client_files(context);
    context.capsule(&["import", "cursor", "db", "--yes", "--no-grants"]).ok();
    context.capsule(&["import", "codex", "--yes"]).ok();
    assert!(read_client_files(context).iter().all(|text| text.contains("--only")));
    original_texts
}

pub fn read_client_files(context: &Site) -> [String; 2] {
    [CURSOR, CODEX].map(|path| context.read(path))
}

pub fn count_originals(context: &Site) -> usize {
    context.path("../state/imported").read_dir().map_or(0, Iterator::count)
}

pub fn is_installed(context: &Site) -> bool {
    context.capsule(&["show", "db"]).success
}

pub fn set_mode(context: &Site, path: &str, mode: u32) {
    fs::set_permissions(context.path(path), Permissions::from_mode(mode)).unwrap();
}

/// Replaces Cursor's file with one that has only the result of `edit` on its table of servers.
pub fn edit_cursor_servers(context: &Site, edit: impl FnOnce(&mut Value)) {
    let mut document = parsed(context, CURSOR);
    edit(&mut document["mcpServers"]);
    context.write(CURSOR, document.to_string());
}

#[test]
fn purge_is_refused_without_consent_and_the_printed_command_restores_every_client() {
    for account in [Account::Root, Account::Ordinary] {
        let context = Site::run_by(account);
        let original_texts = import_from_two_clients(&context);
        let imported_texts = read_client_files(&context);
        let refusal = context.capsule(&["remove", "db", "--purge"]).fails(&["--entries restore"]);
        for expected in [".cursor/mcp.json", ".codex/config.toml", "without a sandbox"] {
            assert!(refusal.stderr.contains(expected), "{refusal:?}");
        }
        assert_eq!((read_client_files(&context), count_originals(&context)), (imported_texts, 2));
        assert!(is_installed(&context));

        context.follow(&refusal).ok();
        assert_eq!((read_client_files(&context), count_originals(&context)), (original_texts, 0));
        assert!(!is_installed(&context));
    }
}

#[test]
fn remove_without_a_terminal_lists_the_entries_and_keeps_the_originals() {
    let context = Site::new();
    let original_texts = import_from_two_clients(&context);
    let output = context.capsule(&["remove", "db"]).ok();
    assert!(output.stderr.contains("fail until") && output.stderr.contains("config.toml"), "{output:?}");
    assert_eq!((is_installed(&context), count_originals(&context)), (false, 2));
    context.capsule(&["remove", "db", "--purge"]).fails(&["--entries"]);
    context.follow(&output).ok();
    assert_eq!(read_client_files(&context), original_texts);
    context.capsule(&["remove", "db", "--entries", "restore"]).fails(&["no capsule named `db`"]);
}

#[test]
fn only_purge_with_delete_discards_the_originals() {
    for (flags, has_entries, original_count) in [
        (&["--entries=delete"][..], false, 2),
        (&["--entries=keep", "--purge"], true, 2),
        (&["--entries=delete", "--purge"], false, 0),
    ] {
        let context = Site::new();
        import_from_two_clients(&context);
        let output = context.capsule(&[&["remove", "db"], flags].concat()).ok();
        assert_eq!(
            read_client_files(&context).map(|text| text.contains("db")),
            [has_entries; 2],
            "{flags:?}"
        );
        assert_eq!(output.stderr.contains("fail until"), has_entries, "{output:?}");
        assert_eq!((is_installed(&context), count_originals(&context)), (false, original_count), "{flags:?}");
    }
}

#[test]
fn a_terminal_is_asked_and_an_empty_answer_changes_nothing() {
    let context = Site::new();
    let original_texts = import_from_two_clients(&context);
    let mut terminal = Terminal::start(&context, &["remove", "db", "--purge"]);
    terminal.answer("[r/d/k]", "");
    assert!(terminal.until(&[]).contains("nothing was changed") && is_installed(&context));

    let mut terminal = Terminal::start(&context, &["remove", "db", "--purge"]);
    assert!(terminal.answer("[r/d/k]", "r").contains("without a sandbox"));
    terminal.finish();
    assert_eq!((read_client_files(&context), is_installed(&context)), (original_texts, false));
}

#[test]
fn an_entry_that_cannot_be_restored_keeps_the_capsule_and_every_file() {
    let context = Site::new();
    let original_texts = import_from_two_clients(&context);
    let (imported_texts, command) =
        (read_client_files(&context), ["remove", "db", "--purge", "--entries=restore"]);
    set_mode(&context, CURSOR, 0o400);
    context.capsule(&command).fails(&["mcp.json is read-only"]);
    assert_eq!((read_client_files(&context), is_installed(&context)), (imported_texts, true));
    set_mode(&context, CURSOR, 0o600);
    context.capsule(&command).ok();
    assert_eq!(read_client_files(&context), original_texts);
}

#[test]
fn a_capsule_that_was_never_imported_is_purged_without_a_question() {
    let context = Site::with_node_probe("");
    let create_entry = |args: &[&str]| json!({ "command": "capsule", "args": args });
    let servers = json!({
        "single\u{1b}[2J": create_entry(&["serve", "--only=probe"]),
        "several": create_entry(&["serve", "--only", "probe", "--only", "other"]),
        "all": create_entry(&["serve"]),
    });
    context.write(CURSOR, json!({ "mcpServers": servers }).to_string());
    let screen = Terminal::start(&context, &["remove", "probe", "--purge"]).finish();
    assert!(screen.contains(r"`single\u{1b}[2J`") && screen.contains("`several`"), "{screen}");
    assert_eq!(parsed(&context, CURSOR)["mcpServers"], servers);

    context.capsule(&["remove", "probe", "--entries", "delete"]).ok();
    let expected = json!({ "several": create_entry(&["serve", "--only", "other"]), "all": servers["all"] });
    assert_eq!(parsed(&context, CURSOR)["mcpServers"], expected);
}

#[test]
fn undoing_an_import_keeps_a_capsule_that_a_copied_entry_starts() {
    let context = Site::new();
    import_from_two_clients(&context);
    edit_cursor_servers(&context, |servers| servers["copy"] = servers["db"].clone());
    context.capsule(&["import", "codex", "--undo", "--yes"]).ok();
    let output = context.capsule(&["import", "cursor", "--undo", "--yes"]).ok();
    assert!(output.stderr.contains("`copy`") && is_installed(&context), "{output:?}");
}

#[test]
fn sweeps_keep_the_users_files_in_directories_with_capsules_names() {
    let context = Site::new();
    let user_files =
        ["../state/downloads/report.pdf", "../state/trees/family/names.txt", "../state/trials/1/data"];
    user_files.iter().for_each(|path| context.write(path, "user data"));
    import_from_two_clients(&context);
    context.capsule(&["remove", "db", "--purge", "--entries=restore"]).ok();
    context.capsule(&["run", "../server/server.py", "sh", "command=true", "--yes"]).ok();
    assert_eq!(user_files.map(|path| context.exists(path)), [true; 3]);
}
