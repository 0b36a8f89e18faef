//! A narrower policy ends what runs under the old one, and a wider one does not.

use std::time::Duration;

use capsule_host::{Folders, Host, Options};
use serde_json::{Value, json};

use crate::support::processes::eventually;
use crate::support::session::Session;
use crate::support::shell_server::{self, WORKSPACE};
use crate::support::site::{CAPSULE, Ran, Site};

#[tokio::test(flavor = "multi_thread")]
async fn a_revocation_during_compilation_holds_for_the_call_that_waited() {
    for (revokes, expected) in [(false, "canary"), (true, "EACCES")] {
        let site = Site::with_probe("[capabilities]\nfs_read = ['cwd://']");
        site.write("file", "canary");
        // With the shared cache gone, the next call has to compile, and its compiler waits for `go`.
        std::fs::remove_file(site.path("../state/compiled")).unwrap();
        let [started, go] = ["../started", "../go"].map(|path| site.text(path));
        let wait = format!(
            "#!/bin/sh\n: > '{started}'\nuntil [ -e '{go}' ]; do /bin/sleep 0.05; done\nexec '{CAPSULE}' \"$@\""
        );
        let folders = Folders::under(&site.path("../state")).unwrap();
        let options = Options { program: site.script("../compiler", &wait).into(), ..Options::new(folders) };
        let (host, caller) = (Host::open(options).unwrap(), site.host().1);
        let call =
            tokio::spawn(
                async move { host.call(&caller, "probe", json!({ "steps": [["read", "file"]] })).await },
            );
        eventually(|| site.exists("../started"));
        if revokes {
            site.capsule(&["revoke", "probe", "--all"]).ok();
        }
        site.write("../go", "");
        assert_eq!(call.await.unwrap().unwrap().as_str(), json!([expected]).to_string());
    }
}

fn with_shell() -> Site {
    let site = Site::new();
    site.write("../server/shell.mjs", shell_server::source("mjs"));
    Ran::of(shell_server::add(&site, "../server/shell.mjs").args(WORKSPACE).args(["--net", "a.test"])).ok();
    site
}

fn sh(command: &str) -> Value {
    json!({ "name": "sh", "arguments": { "command": command } })
}

#[test]
fn a_running_call_finishes_under_a_widening_and_ends_under_a_narrowing() {
    for (change, finishes) in
        [(["grant", "shell", "--net", "b.test"], true), (["revoke", "shell", "--net", "a.test"], false)]
    {
        let site = with_shell();
        let mut session = Session::start(&site);
        let call =
            session.send("tools/call", sh("exec > file; until [ -e go ]; do sleep 0.05; done; echo whole"));
        eventually(|| site.exists("file"));
        site.capsule(&change).ok();
        if finishes {
            // Long enough for the host to have acted on the change.
            std::thread::sleep(Duration::from_millis(500));
            site.write("go", "");
        }
        assert_eq!(session.answer(call).to_string().contains("grants or secrets changed"), !finishes);
        assert_eq!(site.read("file"), if finishes { "whole\n" } else { "" });
    }
}

#[test]
fn a_change_that_leaves_its_cell_as_it_is_keeps_a_server() {
    let site = with_shell();
    let mut session = Session::start(&site);
    session.request("tools/call", sh("echo kept > /tmp/state"));
    site.capsule(&["grant", "shell", "--only-for", "default"]).ok();
    assert_eq!(session.request("tools/call", sh("cat /tmp/state"))["content"][0]["text"], "kept\n");
}

#[test]
fn an_idle_host_does_not_wake() {
    let site = Site::with_probe("");
    let mut session = Session::start(&site);
    session.probe(&[]).unwrap();
    let status = format!("/proc/{}/status", session.server.id());
    let switches = || {
        let status = std::fs::read_to_string(&status).unwrap();
        status.lines().find(|line| line.starts_with("voluntary_ctxt_switches")).unwrap().to_owned()
    };
    eventually(|| {
        let before = switches();
        std::thread::sleep(Duration::from_secs(1));
        switches() == before
    });
    site.capsule(&["remove", "probe"]).ok();
    eventually(|| {
        session.request("ping", json!({}));
        session.notified.iter().any(|message| message["method"] == "notifications/tools/list_changed")
    });
}
