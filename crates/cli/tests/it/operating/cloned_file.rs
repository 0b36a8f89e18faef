//! A cloned `capsules.toml` chooses no variable, private address or meaning of a name unseen.

use serde_json::{Value, json};

use super::team::teammate;
use crate::support::registry::Registry;
use crate::support::shell_server;
use crate::support::site::{Ran, Site};
use crate::support::terminal::Terminal;

const TOKEN: &str = "made-up-token";

/// Returns a second machine with a clone of a project that exported the shell server with `flags`.
fn clone_project(flags: &[&str]) -> Site {
    let author = Site::new();
    author.write("server.mjs", shell_server::source("mjs"));
    Ran::of(shell_server::add(&author, "./server.mjs").args(flags)).ok();
    author.capsule(&["export"]).ok();
    teammate(&author)
}

fn read_entry(context: &Site, name: &str) -> Value {
    toml::from_str::<Value>(&context.read("capsules.toml")).unwrap()["capsules"][name].take()
}

/// Writes a file whose only entry is `entry` with the keys of `overrides` replaced.
fn write_entry(context: &Site, name: &str, entry: &Value, overrides: &Value) {
    let mut entry = entry.clone();
    entry.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    let file = json!({ "version": 1, "capsules": { name: entry } });
    context.write("capsules.toml", toml::to_string(&file).unwrap());
}

fn format_accept_flag(context: &Site) -> String {
    format!("--accept={}", capsule_host::policy::Digest::of(context.read("capsules.toml")))
}

fn sync_with_token(context: &Site, flags: &[&str]) -> Ran {
    Ran::of(context.program().env("API_TOKEN", TOKEN).args(["sync", "--yes"]).args(flags))
}

#[track_caller]
fn assert_nothing_installed(context: &Site) {
    assert_eq!(context.capsule(&["list", "--format", "json"]).json(), json!([]));
}

#[test]
fn a_variable_is_read_from_the_environment_only_for_an_accepted_file() {
    for overrides in
        [json!({ "local_env": ["API_TOKEN"] }), json!({ "secrets": { "API_TOKEN": ["a.test"] } })]
    {
        let context = clone_project(&["--net", "a.test"]);
        write_entry(&context, "shell", &read_entry(&context, "shell"), &overrides);
        sync_with_token(&context, &["--secrets-from-env"]).fails(&["gets $API_TOKEN from your environment"]);
        assert_nothing_installed(&context);

        sync_with_token(&context, &["--secrets-from-env", &format_accept_flag(&context)]).ok();
        let value = context.capsule(&["call", "sh", "command=printf %s $API_TOKEN"]).ok().stdout;
        assert_eq!(value.trim() == TOKEN, overrides.get("local_env").is_some(), "{value}");
    }
}

#[test]
fn a_second_sync_reads_no_variable_unseen() {
    let context = clone_project(&["--secret", "API_TOKEN=a.test"]);
    sync_with_token(&context, &[]).ok();
    sync_with_token(&context, &["--secrets-from-env"]).fails(&["gets $API_TOKEN from your environment"]);
    context.capsule(&["call", "sh", "command=true"]).fails(&["API_TOKEN"]);

    let mut terminal = Terminal::with_env(&context, &[("API_TOKEN", TOKEN)], &["sync", "--secrets-from-env"]);
    assert!(terminal.answer("[y/N]", "y").contains("$API_TOKEN"));
    terminal.finish();
    context.capsule(&["call", "sh", "command=true"]).ok();
    // The secret has a value now, so nothing is read.
    sync_with_token(&context, &["--secrets-from-env"]).ok();
}

#[test]
fn every_setting_is_displayed_and_an_added_one_needs_accept() {
    let context = clone_project(&[]);
    let entry = read_entry(&context, "shell");
    // The overrides, the text on the screen, and whether a new capsule needs `--accept` for it.
    let rows = [
        (json!({ "tools": ["sh", "write_file"] }), "write_file", false),
        (json!({ "prefix": "github_" }), "prefix github_", false),
        (json!({ "interpreter": ["node"] }), "interpreter [\"node\"]", false),
        (json!({ "interpreter": ["node", "other.mjs"] }), "other.mjs", true),
        (json!({ "interpreter": ["npm:other"] }), "npm:other", true),
        (json!({ "args": ["--all"] }), "--all", false),
        (json!({ "lifetime": "call" }), "lifetime call", false),
        (json!({ "allow_private": ["a.test:80"] }), "allow_private a.test:80", true),
        (json!({ "reveal": ["KEY"] }), "sees the secret KEY", true),
        (json!({ "secret_in": ["KEY=query:key"] }), "KEY=query:key", true),
        (json!({ "act_for": ["alice"] }), "act_for alice", true),
        (json!({ "listen_port": 4000 }), "listen_port 4000", true),
        (json!({ "ask": true }), ", ask", false),
        (json!({ "confirm": ["sh"] }), "confirm sh", false),
        (json!({ "local_env": ["REGION"] }), "sees your value of REGION", false),
        (json!({ "grants": { "net": ["a.test"] } }), "net a.test", false),
        (json!({ "narrowed": { "net": ["a.test"] } }), "not net a.test", false),
        (json!({ "env": { "MODE": "\u{1b}[2J" } }), "MODE=\\u{1b}[2J", false),
        (json!({ "secrets": { "KEY": [] } }), "secret KEY to no host", false),
        (json!({ "install": { "with": ["extra"] } }), "with extra", false),
        (json!({ "install": { "python": "3.13" } }), "python 3.13", false),
        (json!({ "install": { "python": "other-program" } }), "python other-program", true),
        (json!({ "install": { "node": "{project}/node" } }), "workspace/node", true),
        (json!({ "install": { "program": "other" } }), "program other", false),
        (json!({ "install": { "headers": { "A": "b" } } }), "header A: b", false),
        (json!({ "install": { "mounts": { "/a": "/b" } } }), "mount /b at /a", true),
    ];
    for (overrides, expected, is_unusual) in &rows {
        write_entry(&context, "shell", &entry, overrides);
        let screen = context.capsule(&["sync", "--check"]).fails(&["differs"]).stderr;
        let line = screen.lines().find(|line| line.contains(expected));
        assert_eq!(line.map(|line| line.starts_with("  ! ")), Some(*is_unusual), "{overrides}: {screen}");
    }

    write_entry(&context, "shell", &entry, &json!({}));
    context.capsule(&["sync", "--yes"]).ok();
    for (overrides, expected, _) in &rows {
        write_entry(&context, "shell", &entry, overrides);
        context.capsule(&["sync", "--yes"]).fails(&[expected.trim_start_matches(", "), "--accept"]);
    }
}

#[test]
fn the_removal_of_a_restriction_needs_accept() {
    let context = clone_project(&["--lifetime", "call"]);
    context.capsule(&["sync", "--yes"]).ok();
    context.write("capsules.toml", context.read("capsules.toml").replace("lifetime = \"call\"\n", ""));
    let refusal = context.capsule(&["sync", "--yes"]).fails(&["no longer lifetime call"]);
    context.follow(&refusal).ok();
}

#[test]
fn a_tool_that_the_file_omits_is_not_offered() {
    let context = clone_project(&[]);
    write_entry(&context, "shell", &read_entry(&context, "shell"), &json!({ "tools": [] }));
    let output = context.capsule(&["sync", "--yes"]).fails(&["not installed: shell"]).stderr;
    assert!(output.contains("not described as the file pins them"), "{output}");
    assert_nothing_installed(&context);
}

#[test]
fn a_prompt_hook_needs_accept() {
    let author = Site::new();
    author.author("workspace/probe", "probe", author.probe_artifact(), "prompt_hook = true");
    author.capsule(&["add", "./probe", "--yes"]).ok();
    author.capsule(&["export"]).ok();
    let context = teammate(&author);
    let output = context.capsule(&["sync", "--yes"]).fails(&["not installed: probe"]).stderr;
    assert!(output.contains("reads the user's messages") && output.contains("--accept"), "{output}");
    assert_nothing_installed(&context);
    context.capsule(&["sync", "--yes", &format_accept_flag(&context)]).ok();
}

#[test]
fn a_catalogue_name_is_not_given_to_other_code_unseen() {
    let context = clone_project(&[]);
    let entry = read_entry(&context, "shell");
    context.write("filesystem/package.json", r#"{ "name": "a", "bin": "shell.mjs" }"#);
    context.write("filesystem/shell.mjs", shell_server::source("mjs"));
    write_entry(&context, "shell", &entry, &json!({ "source": "filesystem" }));
    let output = context.capsule(&["sync", "--yes"]).fails(&["not installed"]).stderr;
    assert!(output.contains("its source `filesystem` must be a package"), "{output}");

    write_entry(&context, "filesystem", &entry, &json!({}));
    let refusal = context.capsule(&["sync", "--yes"]).fails(&["the name of a catalogue entry"]);
    assert_nothing_installed(&context);
    context.follow(&refusal).ok();
}

#[test]
fn a_local_repository_outside_the_project_needs_accept_in_every_spelling() {
    let context = clone_project(&[]);
    let entry = read_entry(&context, "shell");
    let url = url::Url::from_file_path(context.path("../outside")).unwrap();
    for scheme in ["git+", "npm:git+", "pypi:git+"] {
        write_entry(&context, "shell", &entry, &json!({ "source": format!("{scheme}{url}") }));
        context.capsule(&["sync", "--yes"]).fails(&["outside the project"]);
    }
}

#[test]
fn a_source_at_a_private_address_is_fetched_only_with_allow_fetch() {
    let context = clone_project(&[]);
    let (entry, server) = (read_entry(&context, "shell"), Registry::start(&context, "../private"));
    let (origin, digest) = (&server.origin, &entry["descriptors"]);
    let port = origin.rsplit(':').next().unwrap();
    for overrides in [
        json!({ "source": format!("oci:127.0.0.1:{port}/image") }),
        json!({ "source": "oci:127.0.0.1", "version": format!("{port}/image") }),
        json!({ "source": format!("git+{origin}/repository") }),
        json!({ "source": format!("npm:git+{origin}/repository"), "manifest": digest }),
        json!({ "source": format!("{origin}/a.capsule"), "manifest": digest }),
        json!({ "source": format!("{origin}/a.capsule#sha256={}", digest.as_str().unwrap()) }),
        json!({ "interpreter": [format!("oci:127.0.0.1:{port}/image")] }),
    ] {
        context.write("../private/requests", "");
        write_entry(&context, "shell", &entry, &overrides);
        let command = ["sync", "--yes", &format_accept_flag(&context)];
        let output = context.capsule(&command).fails(&["not installed"]).stderr;
        assert!(
            output.contains("a private address") && output.contains("--allow-fetch"),
            "{overrides}: {output}"
        );
        assert_eq!(server.requests(&context), "", "{overrides}");

        // The server has no such file, so the installation fails after its request.
        context.capsule(&[&command[..], &["--allow-fetch", origin]].concat()).fails(&["not installed"]);
        assert_ne!(server.requests(&context), "", "{overrides}");
    }
}
