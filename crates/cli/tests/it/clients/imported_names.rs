//! A client's allow and deny rules keep matching an imported entry's tools.

use serde_json::{Value, json};

use crate::clients::connect::{CURSOR, call_through, parsed};
use crate::support::python_server::{PYTHON, write_server};
use crate::support::session::Session;
use crate::support::shell_server;
use crate::support::site::{Ran, Site};

fn import_shell_entry(context: &Site) -> Ran {
    context.write("../db/server.mjs", shell_server::source("mjs"));
    let mut config = if context.exists(CURSOR) { parsed(context, CURSOR) } else { json!({}) };
    config["mcpServers"]["db"] = json!({ "command": "node", "args": [context.text("../db/server.mjs"), "imported"], "disabled_tools": ["a"] });
    context.write(CURSOR, config.to_string());
    context.capsule(&["import", "cursor", "db", "--yes", "--no-grants"]).ok()
}

/// Returns a site whose capsule `shell` has a tool `sh`, as the imported entry does.
fn create_colliding_site() -> Site {
    let context = Site::new();
    context.write("../server/shell.mjs", shell_server::source("mjs"));
    Ran::of(shell_server::add(&context, "../server/shell.mjs").args(["--", "added"])).ok();
    context
}

fn list_tool_names(session: &mut Session) -> Value {
    let result = session.request("tools/list", json!({}));
    result["tools"].as_array().unwrap().iter().map(|tool| tool["name"].clone()).collect()
}

fn call_entry(context: &Site, entry_name: &str, tool: &str) -> Value {
    let entry = &parsed(context, CURSOR)["mcpServers"][entry_name];
    let call = json!({ "name": tool, "arguments": { "command": "printf %s $ARGUMENTS" } });
    call_through(context, entry, "", &context.text(""), call)["content"][0]["text"].clone()
}

#[test]
fn a_colliding_entry_keeps_its_tool_names() {
    let context = create_colliding_site();
    import_shell_entry(&context);
    assert_eq!(list_tool_names(&mut Session::start_with(&context, &["--only", "db"])), json!(["sh"]));
    assert_eq!(call_entry(&context, "db", "sh"), "imported");
    assert_eq!(call_entry(&context, "db", "db_sh"), Value::Null);
    assert_eq!(parsed(&context, CURSOR)["mcpServers"]["db"]["disabled_tools"], json!(["a"]));
    assert_eq!(context.capsule(&["call", "db_sh", "command=echo $ARGUMENTS"]).ok().stdout.trim(), "imported");
}

#[test]
fn a_capsule_that_was_not_imported_keeps_its_prefix() {
    let context = create_colliding_site();
    import_shell_entry(&context);
    context.capsule(&["update", "shell", "--prefix", "own", "--yes"]).ok();
    assert_eq!(list_tool_names(&mut Session::start_with(&context, &["--only", "shell"])), json!(["own_sh"]));
}

#[test]
fn the_entry_from_connect_does_not_offer_an_imported_tool_again() {
    let context = create_colliding_site();
    context.capsule(&["connect", "cursor", "--yes"]).ok();
    let mut running = Session::start(&context);
    assert_eq!(list_tool_names(&mut running), json!(["sh"]));
    assert!(import_shell_entry(&context).stderr.contains("leaves these to their imported entries"));
    assert_eq!(list_tool_names(&mut running), json!(["sh"]));
    assert_eq!(call_entry(&context, "capsule", "db_sh"), Value::Null);
    context.denied(&["db_sh", "imported entry"]);
    assert_eq!(call_entry(&context, "capsule", "sh"), "added");
    assert_eq!(call_entry(&context, "db", "sh"), "imported");

    // Without the imported entry, the client has no rule for it.
    let mut config = parsed(&context, CURSOR);
    config["mcpServers"].as_object_mut().unwrap().remove("db");
    context.write(CURSOR, config.to_string());
    assert_eq!(call_entry(&context, "capsule", "db_sh"), "imported");
}

#[test]
fn another_connected_client_is_offered_the_imported_capsule() {
    let context = Site::new();
    import_shell_entry(&context);
    for client in ["claude-code", "codex"] {
        context.capsule(&["connect", client, "--yes"]).ok();
    }
    assert_eq!(list_tool_names(&mut Session::start(&context)), json!(["sh"]));
    context.capsule(&["connect", "cursor", "--scope", "project", "--yes"]).ok();
    assert_eq!(list_tool_names(&mut Session::start(&context)), json!([]));
}

#[test]
fn an_imported_entry_offers_the_names_that_the_catalog_rewrites() {
    let context = Site::new();
    let long_name = "y".repeat(70);
    let additions = format!(
        "for name in ['files.write', 'a/b', '{long_name}', 'c\\u200bd']:\n    \
         TOOLS.append({{'name': name, 'inputSchema': {{'type': 'object'}}}})\n    \
         CALLS[name] = lambda params: text(params['name'])"
    );
    let entry = json!({ "command": PYTHON, "args": [write_server(&context, "db", &additions)] });
    context.write(CURSOR, json!({ "mcpServers": { "db": entry } }).to_string());
    context.capsule(&["import", "cursor", "db", "--yes", "--no-grants"]).ok();
    assert_eq!(
        list_tool_names(&mut Session::start_with(&context, &["--only", "db"])),
        json!(["python", "files.write", "a/b", long_name, "c_d"])
    );
    for name in ["files.write", "a/b", &long_name] {
        assert_eq!(call_entry(&context, "db", name), name);
    }
    assert_eq!(call_entry(&context, "db", "files_write"), Value::Null);
    assert_eq!(
        list_tool_names(&mut Session::start(&context)),
        json!(["python", "files_write", "a_b", long_name[..64], "c_d"])
    );
}

#[test]
fn an_entry_of_an_earlier_release_keeps_its_prefix_until_it_is_imported_again() {
    let context = create_colliding_site();
    import_shell_entry(&context);
    let has_advice = || context.capsule(&["doctor"]).stdout.contains("An earlier release imported `db`");
    assert!(!has_advice());
    for file in context.path("../state/imported").read_dir().unwrap() {
        let path = file.unwrap().path();
        let mut record: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        record.as_object_mut().unwrap().remove("keeps_tool_names").unwrap();
        std::fs::write(path, record.to_string()).unwrap();
    }
    assert_eq!(list_tool_names(&mut Session::start_with(&context, &["--only", "db"])), json!(["db_sh"]));
    assert_eq!(call_entry(&context, "db", "db_sh"), "imported");
    assert!(has_advice());

    context.capsule(&["import", "cursor", "db", "--undo", "--yes"]).ok();
    import_shell_entry(&context);
    assert_eq!(call_entry(&context, "db", "sh"), "imported");
    assert!(!has_advice());
}
