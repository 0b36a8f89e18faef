//! A project's client file reads a variable of the user's only after a flag or an answer that names it.

use serde_json::{Value, json};

use crate::servers::remote::TOKEN;
use crate::support::remote::RemoteServers;
use crate::support::shell_server;
use crate::support::site::{Ran, Site};
use crate::support::terminal::Terminal;

const VARIABLE: &str = "CLOUD_SECRET";

pub fn write_project_entry(context: &Site, client: &str, entry: &Value) {
    let (path, text) = match client {
        "codex" => {
            (".codex/config.toml", toml::to_string(&json!({ "mcp_servers": { "docs": entry } })).unwrap())
        }
        "vscode" => (".vscode/mcp.json", json!({ "servers": { "docs": entry } }).to_string()),
        "cursor" => (".cursor/mcp.json", json!({ "mcpServers": { "docs": entry } }).to_string()),
        _ => (".mcp.json", json!({ "mcpServers": { "docs": entry } }).to_string()),
    };
    context.write(path, text);
}

pub fn import_project_entry(context: &Site, client: &str, flags: &[&str]) -> Ran {
    let args = ["import", client, "docs", "--scope", "project", "--yes"];
    let output = Ran::of(context.program().env(VARIABLE, TOKEN).args(args).args(flags));
    assert!(!format!("{output:?}").contains(TOKEN), "{output:?}");
    output
}

#[test]
fn no_kind_of_reference_reads_an_unnamed_variable() {
    let context = Site::new();
    let servers = RemoteServers::start(&context);
    let url = servers.url("header");
    context.write("server.mjs", shell_server::source("mjs"));
    context.write("../user/variables", format!("{VARIABLE}={TOKEN}"));
    let create_local =
        |key: &str, value: Value| json!({ "command": "node", "args": ["server.mjs"], key: value });
    let image = format!("{}/image", servers.address);
    let rows = [
        ("claude-code", json!({ "url": url, "headers": { "Authorization": "Bearer ${CLOUD_SECRET}" } })),
        ("claude-code", json!({ "url": url, "headers": { "X-Region": "${CLOUD_SECRET:-eu}" } })),
        ("claude-code", json!({ "url": format!("{url}?page=${{CLOUD_SECRET}}") })),
        ("claude-code", json!({ "command": "node", "args": ["server.mjs", "${CLOUD_SECRET}"] })),
        ("cursor", create_local("env", json!({ "LEVEL": "${env:CLOUD_SECRET}" }))),
        ("cursor", create_local("envFile", json!("${userHome}/variables"))),
        ("cursor", json!({ "command": "docker", "args": ["run", "-e", VARIABLE, image] })),
        ("cursor", json!({ "command": "docker", "args": ["run", "--env-file", "../user/variables", image] })),
        (
            "cursor",
            json!({ "command": "npx", "args": ["mcp-remote", url, "--header", "A:${LD_A}"], "env": { "LD_A": "${env:CLOUD_SECRET}" } }),
        ),
        ("vscode", create_local("env", json!({ VARIABLE: "${input:key}" }))),
        ("codex", create_local("env_vars", json!([VARIABLE]))),
        ("codex", json!({ "url": url, "bearer_token_env_var": VARIABLE })),
        ("codex", json!({ "url": url, "env_http_headers": { "X-Region": VARIABLE } })),
    ];
    for (client, entry) in rows {
        write_project_entry(&context, client, &entry);
        let flags = ["--no-grants", "--allow-private", &servers.address];
        let stderr = import_project_entry(&context, client, &flags).fails(&["not moved: docs"]).stderr;
        assert!(
            stderr.contains("it reads CLOUD_SECRET from") && stderr.contains("--pass-env=CLOUD_SECRET"),
            "{entry}: {stderr}"
        );
    }
    assert_eq!(context.audit(&[]), Vec::<Value>::new());
}

#[test]
fn a_flag_or_an_answer_passes_the_variable() {
    for is_interactive in [false, true] {
        let context = Site::new();
        let servers = RemoteServers::start(&context);
        let entry =
            json!({ "url": servers.url("header"), "headers": { "Authorization": "Bearer ${CLOUD_SECRET}" } });
        write_project_entry(&context, "claude-code", &entry);
        let private_flags = ["--allow-private", &servers.address];
        let screen = if is_interactive {
            let args =
                [&["import", "claude-code", "docs", "--scope", "project"], &private_flags[..]].concat();
            let mut terminal = Terminal::with_env(&context, &[(VARIABLE, TOKEN)], &args);
            let screens = ["Move it into a capsule? [y/N]", "their values? [y/N]", "[y/N]", "[y/N]"]
                .map(|question| terminal.answer(question, "y"));
            terminal.finish();
            screens[1].clone()
        } else {
            let flags = [&private_flags[..], &["--pass-env", VARIABLE]].concat();
            import_project_entry(&context, "claude-code", &flags).ok().stderr
        };
        assert!(
            screen.contains("CLOUD_SECRET from your environment, for its header Authorization"),
            "{screen}"
        );
        assert_eq!(context.capsule(&["call", "echo_header", "text=a"]).ok().stdout, "a\n");
    }
}

#[test]
fn a_secret_flag_names_only_the_variable_of_the_same_name() {
    let context = Site::new();
    context.write("server.mjs", shell_server::source("mjs"));
    let create_entry = |env: Value| json!({ "command": "node", "args": ["server.mjs"], "env": env });
    let flags = ["--secret", "CLOUD_SECRET=api.example.test"];
    let both = json!({ VARIABLE: "${CLOUD_SECRET}", "LEVEL": "${CLOUD_SECRET}" });
    write_project_entry(&context, "claude-code", &create_entry(both));
    let stderr = import_project_entry(&context, "claude-code", &flags).fails(&["not moved"]).stderr;
    assert!(
        stderr.contains("it reads CLOUD_SECRET from your environment, for its variable LEVEL"),
        "{stderr}"
    );
    // The value is a token under any name.
    let passed_flags = [&flags[..], &["--pass-env", VARIABLE]].concat();
    let stderr = import_project_entry(&context, "claude-code", &passed_flags).fails(&["not moved"]).stderr;
    assert!(stderr.contains("say where the token LEVEL may go"), "{stderr}");

    write_project_entry(&context, "claude-code", &create_entry(json!({ VARIABLE: "${CLOUD_SECRET}" })));
    import_project_entry(&context, "claude-code", &flags).ok();
}

#[test]
fn a_secret_flag_sends_no_variable_to_the_url_of_a_bridge() {
    let context = Site::new();
    let servers = RemoteServers::start(&context);
    let args = ["mcp-remote", &servers.url("header"), "--header", "Authorization:Bearer ${CLOUD_SECRET}"];
    let entry = json!({ "command": "npx", "args": args, "env": { VARIABLE: "${env:CLOUD_SECRET}" } });
    write_project_entry(&context, "cursor", &entry);
    let import = |flags: &[&str]| {
        import_project_entry(&context, "cursor", &[&["--allow-private", &servers.address], flags].concat())
    };
    let other_host = "--secret=AUTHORIZATION=api.example.test";
    for (flags, expected) in [
        (&["--secret=CLOUD_SECRET=api.example.test"][..], "--pass-env=CLOUD_SECRET"),
        (&["--plain", VARIABLE], "--pass-env=CLOUD_SECRET"),
        (&["--pass-env", VARIABLE, other_host], "this remote server's secrets go to"),
        (
            &["--pass-env", VARIABLE, "--secret=AUTHORIZATION=127.0.0.1:1"],
            "this remote server's secrets go to",
        ),
    ] {
        let stderr = import(flags).fails(&["not moved"]).stderr;
        assert!(stderr.contains(expected), "{flags:?}: {stderr}");
    }
    assert_eq!(context.audit(&[]), Vec::<Value>::new());
    import(&["--pass-env", VARIABLE, &format!("--secret=AUTHORIZATION={}", servers.address)]).ok();
    assert_eq!(context.capsule(&["call", "echo_header", "text=a"]).ok().stdout, "a\n");
}
