//! An entry that its client confines is imported only with the grants that flags give.

use serde_json::json;

use crate::clients::connect::{CURSOR, parsed};
use crate::clients::imported_paths::{FILESYSTEM, import_entry, list_scopes};
use crate::support::remote::ImageRegistry;
use crate::support::site::Site;

#[test]
fn a_sandboxed_entry_gets_only_the_flagged_grants() {
    let context = Site::new();
    context.write("docs/a.md", "original");
    let mut entry = json!({ "command": "npx", "args": ["-y", FILESYSTEM, "${workspaceFolder}"], "sandboxEnabled": false });
    let import = |name: &str, entry: &serde_json::Value, flags: &[&str]| {
        context.write(".vscode/mcp.json", json!({ "servers": { name: entry } }).to_string());
        context.capsule(&[&["import", "vscode", name, "--scope", "project", "--yes"], flags].concat())
    };
    import("unconfined", &entry, &[]).ok();

    entry["sandboxEnabled"] = true.into();
    entry["sandbox"] = json!({ "filesystem": { "denyWrite": ["${workspaceFolder}/docs"] } });
    assert!(
        import("server", &entry, &[]).fails(&["not moved"]).stderr.contains("its entry has `sandboxEnabled`")
    );
    assert_eq!(parsed(&context, ".vscode/mcp.json")["servers"]["server"], entry);

    import("server", &entry, &["--fs-read", "cwd://"]).ok();
    assert_eq!(
        [list_scopes(&context, "fs_read"), list_scopes(&context, "fs_write")],
        [json!(["cwd://"]), json!([])]
    );
}

#[test]
fn a_container_without_a_network_needs_its_grants_named() {
    let context = Site::new();
    let images = ImageRegistry::start(&context);
    images.push_server(&context, "tools/server", &[]);
    let create_entry = |option: &str| json!({ "command": "docker", "args": ["run", option, "-v", "./:/work", format!("{}/tools/server", images.address)] });
    for entry in ["--network=none", "--net=none"].map(create_entry) {
        let stderr = import_entry(&context, &entry, &[]).fails(&["not moved"]).stderr;
        assert!(stderr.contains("its entry has `--network none`"), "{stderr}");
        assert_eq!(parsed(&context, CURSOR)["mcpServers"]["server"], entry);
    }
    let summary = import_entry(&context, &create_entry("--network=host"), &["--dry-run"]).ok().stdout;
    assert!(!summary.contains("not translated"), "{summary}");
    import_entry(&context, &create_entry("--network=none"), &["--no-grants"]).ok();
}

#[test]
fn an_undo_keeps_a_rule_that_was_added_after_the_import() {
    let context = Site::new();
    context.write("server.mjs", crate::support::shell_server::source("mjs"));
    let mut entry = json!({ "command": "node", "args": [context.text("server.mjs")], "autoApprove": ["sh"] });
    import_entry(&context, &entry, &["--no-grants"]).ok();
    let mut file = parsed(&context, CURSOR);
    for entry in [&mut entry, &mut file["mcpServers"]["server"]] {
        entry["disabledTools"] = json!(["sh"]);
        entry.as_object_mut().unwrap().remove("autoApprove");
    }
    context.write(CURSOR, file.to_string());
    context.capsule(&["import", "cursor", "--undo", "--yes"]).ok();
    assert_eq!(parsed(&context, CURSOR)["mcpServers"]["server"], entry);
}
