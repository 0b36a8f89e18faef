//! What a wrapped server finds in its cell.

use capsule_host::policy::Digest;
use serde_json::json;

use crate::support::guests::repository;
use crate::support::session::Session;
use crate::support::shell_server::{WORKSPACE, add, expect, source};
use crate::support::site::{Account, Ran, Site};

fn with_server(site: Site, flags: &[&str]) -> Site {
    site.write("../server/shell.mjs", source("mjs"));
    Ran::of(add(&site, "../server/shell.mjs").args(flags)).ok();
    site
}

#[test]
fn a_server_has_its_grants_at_their_host_paths_and_nothing_of_the_users() {
    for account in [Account::Root, Account::Ordinary] {
        let site = Site::run_by(account);
        site.write("file", "text");
        site.write("../shared/file", "shared");
        site.write("../user/.gitconfig", "[user]\nname = Tests\nsigningKey = canary\n[alias]\nx = canary\n");
        let (shared, more) =
            (site.text("../shared"), ["--fs-read", "data://", "--fs-write", "data://", "--env", "A=b"]);
        let site = with_server(
            site,
            &[&WORKSPACE[..], &more, &["--fs-read", &shared, "--", "one", "--two"]].concat(),
        );
        let cat = |path| format!("cat '{}'", site.text(path));
        expect(
            &site,
            &[
                ("pwd -P", Some(&site.text(""))),
                ("cat file /workspace/file", Some("texttext")),
                (&cat("../shared/file"), Some("shared")),
                ("echo kept >/capsule-data/file && cat /capsule-data/file", Some("kept")),
                ("echo $A $ARGUMENTS $(id -un)", Some("b one --two capsule")),
                ("git config --list", Some("")),
                (&cat("../outside/canary"), None),
                (&cat("../user/.gitconfig"), None),
                ("chmod u+w /server/app", None),
                ("echo >/usr/new", None),
            ],
        );
    }
}

#[test]
fn a_server_without_grants_has_no_folder_and_no_identity() {
    let site = with_server(Site::new(), &["--no-home"]);
    site.write("file", "text");
    site.write("../user/.gitconfig", "[user]\nname = Tests\n");
    let rows = [
        ("pwd; ls -A", Some("/workspace")),
        ("grep -c ' - fuse' /proc/self/mountinfo || true", Some("0")),
        ("git config --list", Some("")),
    ];
    expect(&site, &rows);
}

#[test]
fn each_call_sees_the_files_as_they_are_by_then() {
    let site = with_server(Site::new(), &WORKSPACE);
    let mut session = Session::start(&site);
    for size in 1..=5 {
        site.write("file", "x".repeat(size));
        let result = session
            .request("tools/call", json!({ "name": "sh", "arguments": { "command": "stat -c %s file" } }));
        assert_eq!(result["content"][0]["text"], format!("{size}\n"));
    }
}

#[test]
fn a_runtime_behind_a_shim_brings_its_libraries_and_no_more_of_its_prefix() {
    // The second prefix is in the workspace, so the system's Node is taken in its place.
    for (prefix, is_used) in [("../user/.conda/envs/node", true), ("tools/node", false)] {
        let site = Site::new();
        site.write(&format!("{prefix}/etc/npmrc"), "canary");
        site.write("src/file", "text");
        for part in ["bin", "lib"] {
            let original = repository("target/tools/shared/node24").join(part);
            let copy = |how| {
                site.command("cp").arg(how).arg(&original).arg(site.path(prefix)).status().unwrap().success()
            };
            assert!(!original.exists() || copy("-al") || copy("-af"));
        }
        site.script(
            "../user/shims/node",
            &format!("#!/bin/sh\nexec '{}/bin/node' \"$@\"", site.text(prefix)),
        );
        site.write("../server/shell.mjs", source("mjs"));
        let path = format!("{}:{}", site.text("../user/shims"), std::env::var("PATH").unwrap());
        Ran::of(add(&site, "../server/shell.mjs").env("PATH", path).args(["--fs-read", "cwd://src"])).ok();
        let (canary, both) =
            (format!("cat '{}/etc/npmrc'", site.text(prefix)), "echo $(node -p 6*7) $(cat src/file)");
        let version = site.capsule(&["call", "sh", "command=echo $RUNTIME"]).ok().stdout;
        assert_eq!(version.starts_with("v24"), is_used, "{version}");
        expect(&site, &[(both, Some("42 text")), (&canary, None), ("cat /runtime/prefix/etc/npmrc", None)]);

        // Once it is uninstalled, the user's other Node takes over.
        std::fs::remove_dir_all(site.path(prefix)).unwrap();
        expect(&site, &[("node -p 6*7", Some("42"))]);
    }
}

#[test]
fn one_file_that_a_manifest_pins_is_a_server() {
    let script = format!("#!/bin/sh\nexec /usr/bin/python3 -c '{}'", source("py"));
    for (entry, content) in [("shell.mjs", source("mjs")), ("shell.py", source("py")), ("shell", script)] {
        let site = Site::new();
        site.write(&format!("../server/{entry}"), &content);
        let guest =
            format!("[guest]\nruntime = 'mcp'\nentry = '{entry}'\nsha256 = '{}'", Digest::of(&content));
        let rest = "[contributes]\ntools = ['sh']\n[env]\nA = { type = 'string', default = 'authors' }";
        site.write(
            "../server/Capsule.toml",
            format!("[package]\nname = 'shell'\nversion = '1'\n{guest}\n{rest}"),
        );
        site.capsule(&["add", "../server", "--yes"]).ok();
        expect(&site, &[("echo $A $(ls /server)", Some(&format!("authors {entry}")))]);
    }
}

#[test]
fn a_program_that_walks_a_tree_keeps_all_its_cores() {
    let site = with_server(Site::new(), &WORKSPACE);
    (0..2000).for_each(|number| site.write(&format!("tree/{number}"), "text"));
    // FUSE answers `statvfs` only once it has finished with the walk's last request.
    let walk = "import os; os.chdir('tree'); sizes = {len(open(name).read()) for name in os.listdir()}; \
                os.statvfs('.'); print(sizes, len(os.sched_getaffinity(0)))";
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count();
    expect(&site, &[(&format!("/usr/bin/python3 -c \"{walk}\""), Some(&format!("{{4}} {cores}")))]);
}

#[test]
fn a_server_in_regular_use_starts_when_an_agent_connects() {
    use crate::support::processes::eventually;
    let site = crate::support::python_server::with_python(Site::new(), &[], "");
    let starts =
        || site.audit(&["--area", "call"]).iter().filter(|record| record["target"] == "server:start").count();
    let connect = || {
        let mut session = Session::start(&site);
        session.request("tools/list", json!({}));
        session
    };
    let noted = || {
        let own = site.path("../state/installations/python").read_dir().unwrap().flatten();
        let files = own.flat_map(|own| own.path().join("uses").read_dir()).flatten().flatten();
        files
            .map(|file| std::fs::read_to_string(file.path()).unwrap_or_default().matches('Z').count())
            .sum::<usize>()
    };
    let at_first = starts();
    for earlier in 0..3 {
        let mut session = connect();
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert_eq!(starts(), at_first + earlier);
        session.python("pass");
        eventually(|| noted() == earlier + 1);
    }
    let mut session = connect();
    eventually(|| starts() == at_first + 4);
    assert_eq!((session.python("result = 1"), starts()), ("1".into(), at_first + 4));

    // One that is replaced before its first call has lost nothing.
    let mut session = connect();
    eventually(|| starts() == at_first + 5);
    site.capsule(&["grant", "python", "--env", "A=b"]).ok();
    assert_eq!(session.python("result = os.environ['A']"), "'b'");

    site.configure("[limits]\nmaxSpareCells = 0");
    let (before, _session) = (starts(), connect());
    std::thread::sleep(std::time::Duration::from_millis(200));
    assert_eq!(starts(), before);
}
