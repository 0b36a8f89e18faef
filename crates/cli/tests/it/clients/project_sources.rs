//! A project's client file chooses no private address, catalogue name, external path or other project's capsule.

use capsule_host::policy::Digest;
use serde_json::{Value, json};

use crate::clients::connect::parsed;
use crate::clients::imported_paths::{follow_advice, import_entry};
use crate::clients::project_variables::{import_project_entry, write_project_entry};
use crate::support::registry::Registry;
use crate::support::shell_server;
use crate::support::site::{Ran, Site};
use crate::support::terminal::Terminal;

fn list_capsule_names(context: &Site) -> Value {
    let capsules = context.capsule(&["list", "--format", "json"]).json();
    capsules.as_array().unwrap().iter().map(|capsule| capsule["name"].clone()).collect()
}

#[test]
fn a_private_source_is_fetched_only_with_its_flag() {
    let context = Site::new();
    let (_npm, private) = (Registry::for_npm(&context), Registry::start(&context, "../private"));
    let origin = &private.origin;
    for entry in [
        json!({ "command": "docker", "args": ["run", format!("{}/image", origin.trim_start_matches("http://"))] }),
        json!({ "command": "npx", "args": [format!("git+{origin}/repository")] }),
        json!({ "url": format!("{origin}/a.capsule#sha256={}", Digest::of("")) }),
    ] {
        context.write("../private/requests", "");
        write_project_entry(&context, "cursor", &entry);
        let stderr = import_project_entry(&context, "cursor", &["--no-grants"]).fails(&["not moved"]).stderr;
        assert!(stderr.contains("--allow-fetch"), "{entry}: {stderr}");
        assert_eq!(private.requests(&context), "", "{entry}");

        // The server has no such package, so these fail after their request.
        import_project_entry(&context, "cursor", &["--no-grants", "--allow-fetch", origin])
            .fails(&["not moved"]);
        assert_ne!(private.requests(&context), "", "{entry}");
        context.write("../private/requests", "");
        import_entry(&context, &entry, &["--no-grants"]).fails(&["not moved"]);
        assert_ne!(private.requests(&context), "", "{entry}");
    }
}

#[test]
fn a_clone_does_not_share_the_capsule_of_another_project() {
    let context = Site::new();
    let npm = Registry::for_npm(&context);
    npm.publish(&context, "tool", json!({ "bin": "shell.mjs" }), &[]);
    let entry = json!({ "command": "npx", "args": ["tool"] });
    write_project_entry(&context, "claude-code", &entry);
    context.write("../clone/.mcp.json", context.read(".mcp.json"));
    import_project_entry(&context, "claude-code", &["--fs-read", &context.text("../outside")]).ok();

    let run_in_clone =
        |args: &[&str]| Ran::of(context.program().current_dir(context.path("../clone")).args(args));
    let read_canary = format!("command=cat '{}'", context.text("../outside/canary"));
    run_in_clone(&["import", "claude-code", "--scope", "project", "--yes"]).fails(&["not moved"]);
    run_in_clone(&["import", "claude-code", "docs", "--scope", "project", "--yes", "--no-grants"]).ok();
    assert_eq!(parsed(&context, "../clone/.mcp.json")["mcpServers"]["docs"]["args"][2], "docs-2");
    run_in_clone(&["call", "sh", &read_canary]).fails(&["sh"]);

    // A second client in the same project shares the capsule.
    write_project_entry(&context, "cursor", &entry);
    import_project_entry(&context, "cursor", &[]).ok();
    assert_eq!(parsed(&context, ".cursor/mcp.json")["mcpServers"]["docs"]["args"][2], "docs");
    assert_eq!(context.capsule(&["call", "sh", &read_canary]).ok().stdout.trim(), "canary");
}

#[test]
fn a_source_outside_the_project_needs_a_flag_or_an_answer() {
    let context = Site::new();
    context.write("../user/private/server.mjs", shell_server::source("mjs"));
    context.write("../user/private/server.py", shell_server::source("py"));
    context.symlink(context.path("../user/private"), "link");
    context.symlink("/usr/bin/python3", "../user/venv/bin/python3");
    let program = context.script("../user/private/program", "#!/bin/sh");
    for entry in [
        json!({ "command": program }),
        json!({ "command": "${HOME}/venv/bin/python3", "args": ["-m", "server"] }),
        json!({ "command": "uvx", "args": ["--python", "${HOME}/venv/bin/python3", "tool"] }),
        json!({ "command": "uv", "args": ["--directory", "${HOME}/private", "run", "server.py"] }),
        json!({ "command": "node", "args": ["link/server.mjs"] }),
        json!({ "command": "node", "args": ["${HOME}/private/server.mjs"] }),
    ] {
        write_project_entry(&context, "claude-code", &entry);
        let stderr =
            import_project_entry(&context, "claude-code", &["--no-grants"]).fails(&["not moved"]).stderr;
        assert!(
            stderr.contains("outside the project") && stderr.contains("--allow-source"),
            "{entry}: {stderr}"
        );
    }
    let mut terminal = Terminal::start(&context, &["import", "claude-code", "--scope", "project"]);
    terminal.answer("Move it into a capsule? [y/N]", "y");
    terminal.answer("Install from there? [y/N]", "n");
    assert!(terminal.until(&[]).contains("not moved"));
    assert_eq!(list_capsule_names(&context), json!([]));

    follow_advice(&context, import_project_entry(&context, "claude-code", &["--no-grants"])).ok();
    assert_eq!(list_capsule_names(&context), json!(["docs"]));
}

#[test]
fn only_the_users_own_entry_gives_a_catalogue_name_to_another_source() {
    for (scope, path, expected) in
        [("project", ".mcp.json", "filesystem-2"), ("user", "../user/.claude.json", "filesystem")]
    {
        let context = Site::new();
        context.write("server.mjs", shell_server::source("mjs"));
        let entry = json!({ "command": "node", "args": ["server.mjs"] });
        context.write(path, json!({ "mcpServers": { "filesystem": entry } }).to_string());
        context
            .capsule(&["import", "claude-code", "filesystem", "--scope", scope, "--yes", "--no-grants"])
            .ok();
        assert_eq!(list_capsule_names(&context), json!([expected]));
    }
}

#[test]
fn a_package_url_with_a_token_is_neither_printed_nor_fetched() {
    let context = Site::new();
    let private = Registry::start(&context, "../private");
    context.write("server.py", "");
    let create_entries = |query: &str| {
        let url = format!("{}/a?{query}", private.origin);
        [
            json!({ "command": "npx", "args": [format!("git+{url}")] }),
            json!({ "command": "uvx", "args": ["--with", format!("a @ {url}"), "tool"] }),
            json!({ "command": "uv", "args": ["run", "--with", format!("a @ {url}"), "server.py"] }),
        ]
    };
    for entry in create_entries("private_token=made-up-token") {
        for flag in ["--dry-run", "--no-grants"] {
            let stderr = import_entry(&context, &entry, &[flag]).fails(&["not moved"]).stderr;
            assert!(stderr.contains("holds a login or a token") && !stderr.contains("made-up"), "{stderr}");
        }
    }
    assert_eq!(private.requests(&context), "");
    for entry in create_entries("page=1") {
        assert!(import_entry(&context, &entry, &["--dry-run"]).ok().stdout.contains("page=1"));
    }
}
