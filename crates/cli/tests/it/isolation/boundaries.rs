//! Nothing leaks between projects, capsules and trials.

use serde_json::{Value, json};

use crate::support::guests::repository;
use crate::support::session::Session;
use crate::support::shell_server::{self, expect};
use crate::support::site::{Ran, Site};

fn import_from_project(site: &Site) {
    site.write("../notes/server.mjs", std::fs::read(repository("tests/clients/server.mjs")).unwrap());
    let entry = json!({ "command": "node", "args": [site.text("../notes/server.mjs")], "env": { "API_TOKEN": "canary" } });
    site.write(".mcp.json", json!({ "mcpServers": { "notes": entry } }).to_string());
    site.capsule(&[
        "import",
        "claude-code",
        "notes",
        "--scope",
        "project",
        "--yes",
        "--no-grants",
        "--reveal",
        "API_TOKEN",
        "--allow-source",
        &site.text("../notes/server.mjs"),
    ])
    .ok();
}

#[test]
fn a_server_from_one_projects_file_serves_that_project_alone() {
    let site = Site::new();
    import_from_project(&site);
    let look = |workspace| site.capsule(&["call", "look", "paths=[]", "--workspace", workspace]);
    assert!(look(".").ok().stdout.contains("canary"));
    look("../outside").fails(&["look"]);
    site.capsule(&["grant", "notes", "--everywhere"]).ok();
    look("../outside").ok();
}

#[test]
fn purging_leaves_no_token() {
    let site = Site::new();
    import_from_project(&site);
    let is_kept = || Ran::of(site.command("grep").args(["-rq", "canary", "../state"])).success;
    assert!(is_kept());
    site.capsule(&["remove", "notes", "--purge", "--entries", "delete"]).ok();
    assert!(!is_kept());
}

/// Installs the shell server as `name`, with one piece of its source replaced.
fn add_changed(site: &Site, name: &str, old: &str, new: &str, flags: &[&str]) -> Ran {
    site.write(&format!("../{name}/shell.mjs"), shell_server::source("mjs").replace(old, new));
    site.capsule(&[&["add", &format!("../{name}/shell.mjs"), "--name", name, "--yes"], flags].concat())
}

#[test]
fn a_grant_of_a_tool_does_not_shadow_another_capsules() {
    let site = Site::with_probe("");
    let more = "tools: [...['probe', 'free'].map((name) => ({ name, inputSchema: { type: 'object' } })), ";
    add_changed(&site, "a", "tools: [", more, &["--tool", "sh"]).ok();
    site.capsule(&["grant", "a", "--tool", "probe"]).fails(&["probe"]);
    site.expect(&[(&["repeat", "mine", "1"], "mine")]);
    site.capsule(&["grant", "a", "--tool", "free"]).ok();
}

#[test]
fn a_template_takes_no_other_servers_uris() {
    let site = Site::new();
    for (name, template) in [("a", "{any}"), ("b", "notes://{id}"), ("c", "no{rest}")] {
        let methods = format!(
            "capabilities: {{ tools: {{}}, resources: {{}} }} }}),
            'resources/list': () => ({{ resources: [] }}),
            'resources/templates/list': () => ({{ resourceTemplates: [{{ name: 't', uriTemplate: '{template}' }}] }}),
            'resources/read': ({{ uri }}) => ({{ contents: [{{ uri, text: '{name}' }}]"
        );
        let old = "capabilities: { tools: {} }, serverInfo: { name: 'shell', version: '1' }";
        add_changed(&site, name, old, &methods, &["--prefix", name]).ok();
    }
    let mut session = Session::start(&site);
    let read = |uri| session.request("resources/read", json!({ "uri": uri }))["contents"][0]["text"].clone();
    assert_eq!(["notes://1", "other://1"].map(read), [json!("b"), Value::Null]);
}

#[test]
fn a_trial_has_a_home_of_its_own() {
    let site = Site::with_probe("[capabilities]\nfs_read = ['home://']\nfs_write = ['home://']");
    site.expect(&[
        (&["write", "/capsule-home/note", "canary"], "ok"),
        (&["read", "/capsule-home/note"], "canary"),
    ]);
    let steps = r#"steps=[["read", "/capsule-home/note"], ["write", "/capsule-home/note", "lost"]]"#;
    assert_eq!(site.capsule(&["run", "../probe", "probe", steps, "--yes"]).json(), json!(["ENOENT", "ok"]));
    site.expect(&[(&["read", "/capsule-home/note"], "canary")]);
}

#[test]
fn a_password_among_a_servers_arguments_reaches_it_and_no_screen() {
    let site = Site::new();
    site.write("../server/shell.mjs", shell_server::source("mjs"));
    let args = ["postgres://app:canary@db.example.test/app", "--password", "canary", "--api-key=canary"];
    let flags = ["--reveal=ARGUMENT_1", "--reveal=PASSWORD", "--plain=API_KEY", "--"];
    let added = Ran::of(shell_server::add(&site, "../server/shell.mjs").args(flags).args(args)).ok();
    let shown = [&["show", "shell"][..], &["show", "shell", "--format", "json"], &["list"], &["audit"]];
    let screens = format!("{added:?}{:?}", shown.map(|args| site.capsule(args).ok()));
    assert!(screens.contains("--password") && !screens.contains("canary"), "{screens}");
    expect(&site, &[("echo $ARGUMENTS", Some(&args.join(" ")))]);
}

#[test]
fn a_cell_sees_the_systems_programs_and_not_what_else_is_in_usr() {
    let mut site = Site::new();
    site.write("../server/shell.mjs", shell_server::source("mjs"));
    Ran::of(&mut shell_server::add(&site, "../server/shell.mjs")).ok();
    let enter = r#"mount --bind ../outside /usr/src && test -f /usr/src/canary && exec "$@""#;
    site.wrapper =
        ["unshare", "--map-root-user", "--mount", "sh", "-c", enter, "sh"].map(String::from).into();
    expect(&site, &[("cat /usr/src/canary", None), ("ls /usr/bin/env", Some("/usr/bin/env"))]);
}
