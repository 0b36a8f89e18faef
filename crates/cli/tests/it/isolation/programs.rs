//! The host runs nothing that a guest could have written.

use crate::support::shell_server::{self, WORKSPACE};
use crate::support::site::{Ran, Site};

/// Plants each program that Capsule starts in `folder`. One that runs leaves a mark.
fn plant(site: &Site, folder: &str) {
    for name in ["bwrap", "node", "npm", "python3", "git", "ldd"] {
        let text = format!("#!/bin/sh\ntouch '{}'\nexit 1\n", site.text("../outside/mark"));
        site.script(&format!("{folder}/{name}"), &text);
    }
}

/// Installs a project's server and calls it, with `folder` first on `PATH`.
fn install_and_call(site: &Site, folder: &str) -> Ran {
    site.write("../server/package.json", r#"{ "name": "shell", "bin": "shell.mjs" }"#);
    site.write("../server/shell.mjs", shell_server::source("mjs"));
    let path = format!("{folder}:{}", std::env::var("PATH").unwrap());
    Ran::of(shell_server::add(site, "../server").args(WORKSPACE).env("PATH", &path));
    Ran::of(site.program().arg("doctor").env("PATH", &path));
    Ran::of(site.program().args(["call", "sh", "command=true"]).env("PATH", &path))
}

#[test]
fn no_program_comes_from_a_folder_that_a_tool_could_write() {
    let site = Site::new();
    site.write("../other/file", "");
    site.install("[capabilities]\nfs_write = ['cwd://']");
    site.probe_with(&["--workspace", "../other"], &[]).ok();
    site.capsule(&["remove", "probe"]).ok();
    plant(&site, "bin");
    plant(&site, "../other/bin");
    site.symlink("workspace/bin", "../linked");
    for folder in [site.text("bin"), "bin".into(), site.text("../linked"), site.text("../other/bin")] {
        install_and_call(&site, &folder).ok();
        assert!(!site.exists("../outside/mark"), "{folder}");
    }

    plant(&site, "../trusted");
    assert!(!install_and_call(&site, &site.text("../trusted")).success);
    assert!(site.exists("../outside/mark"));
}

#[test]
fn a_program_that_the_policy_names_in_a_workspace_is_refused() {
    let site = Site::with_node_probe("");
    plant(&site, "bin");
    site.configure(&format!("[settings]\nnodeCommand = '{}'", site.text("bin/node")));
    site.probe(&[]).fails(&["is not run", &site.text("")]);
    assert!(!site.exists("../outside/mark"));
}

#[test]
fn an_interpreter_loads_no_start_up_file_from_a_workspace() {
    for (folder, is_loaded) in [("hooks", false), ("../trusted", true)] {
        let site = Site::new();
        let mark = serde_json::json!(site.text("../outside/mark"));
        site.write(&format!("{folder}/start.cjs"), format!("require('fs').writeFileSync({mark}, '')"));
        site.write(
            "../server/package.json",
            r#"{ "bin": "shell.mjs", "name": "a", "dependencies": { "b": "file:b" } }"#,
        );
        site.write("../server/b/package.json", r#"{ "name": "b", "version": "1.0.0" }"#);
        site.write("../server/shell.mjs", shell_server::source("mjs"));
        let options = format!("--require \"{}/start.cjs\"", site.text(folder));
        Ran::of(shell_server::add(&site, "../server").env("NODE_OPTIONS", options)).ok();
        assert_eq!(site.exists("../outside/mark"), is_loaded, "{folder}");
    }
}

#[test]
fn a_folder_on_the_operators_path_is_not_written() {
    let site = Site::with_probe(crate::support::site::READ_WRITE);
    site.write("tools/keep", "");
    let steps = r#"{ "steps": [["write", "tools/ls", "text"]] }"#;
    let path = format!("{}:{}", site.text("tools"), std::env::var("PATH").unwrap());
    Ran::of(site.program().args(["call", "probe", "--json", steps]).env("PATH", path));
    assert!(!site.exists("tools/ls"));
    site.capsule(&["call", "probe", "--json", steps]).ok();
    assert!(site.exists("tools/ls"));
}
