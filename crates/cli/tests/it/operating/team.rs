//! `export` and `sync`, between two machines that share only a project's files.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::guests::repository;
use crate::support::registry::Registry;
use crate::support::site::{CAPSULE, Ran, Site};
use crate::support::terminal::Terminal;

/// Another user, with a clone of `site`'s project and the same registry.
pub fn teammate(site: &Site) -> Site {
    let other = Site::new();
    Ran::of(site.command("cp").args(["-rT", "."]).arg(other.path(""))).ok();
    for settings in
        ["../user/.npmrc", "../user/.docker/config.json"].into_iter().filter(|path| site.exists(path))
    {
        other.write(settings, site.read(settings));
    }
    other
}

fn exported(site: &Site) -> String {
    site.capsule(&["export", "-o", "-"]).ok().stdout
}

fn team() -> (Site, Registry) {
    let site = Site::new();
    let registry = Registry::for_npm(&site);
    registry.publish(&site, "inner", json!({}), &[]);
    registry.publish(
        &site,
        "built",
        json!({ "dependencies": { "inner": "^1" }, "scripts": { "postinstall": "date +%N >stamp" } }),
        &[],
    );
    registry.publish(&site, "tool", json!({ "bin": "shell.mjs", "dependencies": { "built": "^1" } }), &[]);
    let docs = site.text("docs");
    site.write("docs/a", "text");
    let flags = [
        "--fs-read",
        &docs,
        "--secret",
        "KEY=api.example.test",
        "--http",
        "GET api.example.test",
        "--env",
        "MODE=fast",
        "--confirm",
        "sh",
        "--secrets-from-env",
        "--",
        &docs,
    ];
    Ran::of(site.program().env("KEY", "canary-value").args(["add", "npm:tool", "--yes"]).args(flags)).ok();
    site.capsule(&["revoke", "tool", "--confirm", "sh"]).ok();
    site.author("workspace/probe", "probe", site.probe_artifact(), "[capabilities]\nfs_read = ['cwd://']");
    site.capsule(&["add", "probe", "--yes", "--fs-read", "cwd://docs"]).ok();
    site.capsule(&["export"]).ok();
    (site, registry)
}

#[test]
fn a_second_machine_gets_the_same_bytes_for_that_project_alone() {
    let (site, registry) = team();
    let file = site.read("capsules.toml");
    assert!(
        !file.contains("canary")
            && !file.contains("capsule tést")
            && !file.contains("127.0.0.1")
            && file.contains("\"inner@1.0.0\""),
        "{file}"
    );
    site.capsule(&["sync", "--check"]).ok();
    registry.publish(&site, "inner", json!({ "version": "1.1.0" }), &[]);
    registry.publish(&site, "tool", json!({ "version": "1.1.0", "bin": "shell.mjs" }), &[]);

    let other = teammate(&site);
    other.write("capsules.toml", format!("\u{feff}{}", file.replace('\n', "\r\n")));
    assert_eq!(other.capsule(&["list", "--format", "json"]).json(), json!([]));
    other.capsule(&["sync", "--check"]).fails(&["differs"]);
    other.capsule(&["sync"]).fails(&["nothing was installed"]);
    let mut terminal = Terminal::start(&other, &["sync"]);
    assert!(terminal.answer("[y/N]", "y").contains("secret KEY to api.example.test"));
    terminal.answer("secret KEY:", "another-value");
    terminal.finish();
    other.capsule(&["sync", "--check"]).ok();
    assert_eq!(exported(&other), file);
    assert_eq!(
        other.capsule(&["call", "sh", "command=cat \"$ARGUMENTS/a\"; echo $MODE"]).ok().stdout,
        "textfast\n"
    );
    other.capsule(&["call", "sh", "--workspace", "../outside"]).fails(&["no tool named"]);

    // A later file takes a grant away, and cannot add one unseen.
    other.write("capsules.toml", file.replace("fs_read = [\"cwd://docs\"]", "fs_read = [\"cwd://src\"]"));
    let refusal = other.capsule(&["sync", "--yes"]).fails(&["probe: fs_read cwd://src"]);
    other.follow(&refusal).ok();
    other.expect(&[(&["read", "docs/a"], "EACCES")]);
    site.write("capsules.toml", other.read("capsules.toml"));
    site.capsule(&["sync", "--yes"]).fails(&["probe is installed for other projects"]);
}

#[test]
fn a_changed_package_is_refused_before_any_script_runs() {
    let (site, registry) = team();
    let spy = Registry::start(&site, "../spy");
    let script = format!("curl -s {}/ran", spy.origin);
    registry.publish(&site, "inner", json!({ "scripts": { "postinstall": script } }), &[]);
    let other = teammate(&site);
    other.write("probe/Capsule.toml", other.read("probe/Capsule.toml") + "net = ['*']\n");
    let refusal = other.capsule(&["sync", "--yes", "--allow-fetch", &spy.origin]).fails(&["--accept"]);
    let said = other.follow(&refusal).fails(&["not installed: probe, tool"]).stderr;
    assert!(
        said.contains("inner@1.0.0 has other bytes")
            && said.contains("its manifest or its artifact has other bytes"),
        "{said}"
    );
    assert_eq!(
        (spy.requests(&site), other.capsule(&["list", "--format", "json"]).json()),
        (String::new(), json!([]))
    );
}

#[test]
fn real_packages_from_npm_and_pypi_are_the_same_on_a_second_machine() {
    let [site, other] = [Site::new(), Site::new()];
    // The registries' settings are in the environment of whoever runs the tests.
    let run = |site: &Site, args: &[&str]| {
        Ran::of(
            Command::new(CAPSULE)
                .env("CAPSULE_HOME", site.path("../state"))
                .current_dir(site.path(""))
                .args(args),
        )
        .ok()
    };
    let versions: Value =
        serde_json::from_slice(&std::fs::read(repository("tests/servers/versions.json")).unwrap()).unwrap();
    for name in ["filesystem", "git"] {
        run(&site, &["add", versions[name].as_str().unwrap(), "--yes", "--fs-read", "cwd://"]);
    }
    other.write("capsules.toml", exported(&site));
    run(&other, &["sync", "--yes"]);
    assert_eq!(exported(&other), exported(&site));
    assert!(exported(&site).lines().filter(|line| line.starts_with('"')).count() > 100);
    run(&site, &["outdated"]);
}

#[test]
fn what_would_carry_a_token_or_a_path_of_this_machine_is_left_out() {
    let site = Site::with_probe("");
    site.write("server.mjs", crate::support::shell_server::source("mjs"));
    site.capsule(&[
        "add",
        "server.mjs",
        "--name",
        "keyed",
        "--yes",
        "--prefix",
        "a",
        "--plain=API_KEY",
        "--",
        "--api-key",
        "canary-value",
    ])
    .ok();
    site.capsule(&[
        "add",
        "server.mjs",
        "--name",
        "plain",
        "--yes",
        "--env",
        "API_TOKEN=canary-value",
        "--plain=API_TOKEN",
    ])
    .ok();
    let Ran { stdout, stderr, .. } = site.capsule(&["export", "-o", "-"]).ok();
    assert!(stderr.contains("Left out keyed") && stderr.contains("Left out probe"), "{stderr}");
    assert!(
        !stdout.contains("canary")
            && stdout.contains("local_env = [\"API_TOKEN\"]")
            && stdout.contains("source = \"{project}/server.mjs\""),
        "{stdout}"
    );
    site.capsule(&["export", "probe"]).fails(&["outside the project"]);
}
