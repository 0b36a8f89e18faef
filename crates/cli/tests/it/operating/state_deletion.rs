//! `capsule uninstall`: deleting all of Capsule's state, and nothing else.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::clients::remove::{create_server_entry, set_mode};
use crate::clients::uninstall::UNINSTALL;
use crate::support::keyring::Keyring;
use crate::support::processes::eventually as wait_until;
use crate::support::remote::Running;
use crate::support::session::Session;
use crate::support::site::{Account, CAPSULE, Ran, Site};

/// Lists the paths beneath `directory`, relative to it and sorted.
fn list_paths(context: &Site, directory: &str) -> Vec<String> {
    let output =
        Ran::of(context.command("find").args([directory, "-mindepth", "1", "-printf", "%P\n"])).stdout;
    let mut paths: Vec<_> = output.lines().map(str::to_owned).collect();
    paths.sort();
    paths
}

fn add_shell_server(context: &Site, run_capsule: impl Fn(&[&str]) -> Ran) {
    create_server_entry(context);
    let grants = ["--fs-read", "cwd://", "--fs-write", "cwd://"];
    run_capsule(&[&["add", "../server/server.py", "--name", "db", "--yes"], &grants[..]].concat()).ok();
}

/// Fills the state by using it: a read-only tree, unreadable guest data, the undo journal, stores, tokens and more.
fn populate_state(context: &Site, run_capsule: impl Fn(&[&str]) -> Ran) {
    add_shell_server(context, &run_capsule);
    context.write("note", "old");
    let script = "echo new > note && rm note && cd ~ && mkdir -p a/b && touch a/b/c && chmod 0 a/b a";
    run_capsule(&["call", "sh", &format!("command={script}")]).ok();
    let capabilities = "[capabilities]\nkv = ['self', 'team']\nfs_read = ['home://']\nfs_write = ['home://']";
    let probe = context.author("probe", "probe", context.probe_artifact(), capabilities);
    run_capsule(&[
        "add",
        &probe,
        "--yes",
        "--kv",
        "self",
        "--kv",
        "team",
        "--fs-read",
        "home://",
        "--fs-write",
        "home://",
    ])
    .ok();
    let steps = r#"{"steps": [["write", "/capsule-home/file", "text"], ["kv-set", "team", "key", "1"]]}"#;
    run_capsule(&["call", "probe", "--json", steps, "--principal", "alice"]).ok();
    run_capsule(&["token", "issue", "--principal", "alice"]).ok();
    run_capsule(&["identity", "create", "alice"]).ok();
    run_capsule(&["connect", "cursor", "--yes"]).ok();
    run_capsule(&["serve"]).ok();
}

#[test]
fn all_state_is_deleted_for_root_and_for_an_ordinary_user() {
    for account in [Account::Root, Account::Ordinary] {
        let context = Site::run_by(account);
        populate_state(&context, |args| context.capsule(args));
        for path in ["trees", "undo", "homes/alice/file", "shared/team.sqlite", "compiled", "tokens.json"] {
            assert!(context.exists(&format!("../state/{path}")), "{path}");
        }
        context.capsule(&UNINSTALL).ok();
        assert!(!context.exists("../state"), "{:#?}", list_paths(&context, "../state"));
    }
}

#[test]
fn the_four_xdg_directories_are_deleted() {
    let context = Site::run_by(Account::Ordinary);
    let run_capsule = |args: &[&str]| {
        Ran::of(
            context
                .program()
                .env_remove("CAPSULE_HOME")
                .env("XDG_CACHE_HOME", context.path("../cache"))
                .args(args),
        )
    };
    populate_state(&context, run_capsule);
    let roots = ["../user/.config", "../user/.local/share", "../user/.local/state", "../cache"];
    assert_eq!(roots.map(|root| context.exists(&format!("{root}/capsule"))), [true; 4]);
    run_capsule(&UNINSTALL).ok();
    assert!(roots.iter().all(|root| context.exists(root)));
    assert_eq!(roots.map(|root| list_paths(&context, root)).concat(), [""; 0]);
}

#[test]
fn the_users_files_survive_when_capsule_home_is_the_home_directory() {
    let context = Site::run_by(Account::Ordinary);
    for path in [
        "notes.txt",
        "audit/2026.jsonl",
        "builds/app/main.o",
        "cells/data.csv",
        "compiled/main.o",
        "downloads/report.json",
        "homes/photos/house.jpg",
        "hosts/inventory",
        "imported/contacts.json",
        "installations/museum/plan.txt",
        "shared/budget.sqlite",
        "store/prices",
        "tools/esbuild-0.28.2/main.go",
        "trees/family/names.txt",
        "undo/notes",
    ] {
        context.write(&format!("../user/{path}"), "user data");
    }
    context.write("../user/.cursor/mcp.json", "{}");
    fs::create_dir(context.path("../user/bundles")).unwrap();
    let expected = list_paths(&context, "../user");
    let run_capsule =
        |args: &[&str]| Ran::of(context.program().env("CAPSULE_HOME", context.path("../user")).args(args));
    populate_state(&context, run_capsule);
    assert!(run_capsule(&UNINSTALL).ok().stderr.contains("will be kept"));
    assert_eq!(list_paths(&context, "../user"), expected);
}

#[test]
fn a_directory_that_capsule_never_used_is_unchanged() {
    let context = Site::with_own_cache();
    for name in ["README", "policy.toml", "tokens.json", "proven", "policy.lock.txt", "moves.lock"] {
        context.write(&format!("../state/{name}"), "user data");
    }
    let expected = list_paths(&context, "../state");
    assert!(context.capsule(&UNINSTALL).ok().stderr.contains("nothing to uninstall"));
    assert_eq!(list_paths(&context, "../state"), expected);
}

#[test]
fn symlinks_and_hard_links_do_not_lead_to_the_users_files() {
    let context = Site::with_own_cache();
    context.write("../disk/trees/user-file", "user data");
    context.write("../dotfiles/policy.toml", "version = 1\n");
    fs::create_dir(context.path("../disk/store")).unwrap();
    context.symlink(context.path("../disk/trees"), "../state/trees");
    context.symlink(context.path("../disk/store"), "../state/store");
    context.symlink(context.path("../dotfiles/policy.toml"), "../state/policy.toml");
    add_shell_server(&context, |args| context.capsule(args));
    context.symlink(context.path("../outside"), "../state/homes/default/link");
    set_mode(&context, "../outside/canary", 0o444);
    fs::hard_link(context.path("../outside/canary"), context.path("../state/homes/default/hard-link"))
        .unwrap();

    let output = context.capsule(&UNINSTALL).ok();
    assert!(
        output.stderr.contains("dotfiles/policy.toml") && context.exists("../dotfiles/policy.toml"),
        "{output:?}"
    );
    assert_eq!(list_paths(&context, "../disk"), ["store", "trees", "trees/user-file"]);
    assert_eq!(list_paths(&context, "../state"), ["trees"]);
    assert_eq!(context.path("../outside/canary").metadata().unwrap().permissions().mode() & 0o777, 0o444);
}

#[test]
fn relocated_homes_are_kept_even_if_the_policy_is_damaged() {
    for damage in ["", "[limits\n= ="] {
        let context = Site::with_own_cache();
        add_shell_server(&context, |args| context.capsule(args));
        context.write("../state/homes/default/documents/file", "user data");
        context.write("../state/homes/bob/file", "guest data");
        set_mode(&context, "../state/homes/bob", 0o700);
        let [inside, outside] =
            ["../state/homes/default/documents", "../outside"].map(|path| context.text(path));
        context.configure(&format!("{damage}\n[homes]\nalice = '{inside}'\ncarol = '{outside}'\n{damage}"));
        let output = context.capsule(&UNINSTALL).ok();
        assert!(output.stderr.contains("outside (a relocated home)"), "{output:?}");
        let expected = ["homes", "homes/default", "homes/default/documents", "homes/default/documents/file"];
        assert_eq!(list_paths(&context, "../state"), expected);
        assert!(context.exists("../outside/canary"));
    }
}

#[test]
fn a_mount_point_stops_deletion_and_a_second_run_finishes() {
    let context = Site::with_own_cache();
    add_shell_server(&context, |args| context.capsule(args));
    fs::create_dir_all(context.path("../state/homes/default/mount")).unwrap();
    let script = r#"mount --bind ../outside ../state/homes/default/mount && exec "$0" uninstall --yes"#;
    Ran::of(context.command("unshare").args(["--map-root-user", "--mount", "sh", "-c", script, CAPSULE]))
        .fails(&["is a mount point", "again"]);
    assert!(context.exists("../outside/canary") && context.exists("../state/policy.toml"));
    context.capsule(&UNINSTALL).ok();
    assert!(!context.exists("../state"));
}

#[test]
fn running_hosts_block_uninstallation_until_they_stop() {
    let context = Site::with_own_cache();
    context.capsule(&["connect", "cursor", "--yes"]).ok();
    let mut session = Session::start(&context);
    let process_id = session.server.id();
    wait_until(|| context.exists(&format!("../state/hosts/{process_id}.sock")));
    context.capsule(&UNINSTALL).fails(&["in use", &format!("process {process_id}")]);
    session.server.kill().unwrap();
    session.server.wait().unwrap();

    // DSH's host has no control socket.
    let dsh_host =
        Running(context.program().arg("dsh-host").stdin(std::process::Stdio::piped()).spawn().unwrap());
    wait_until(|| context.capsule(&["uninstall", "--dry-run"]).ok().stderr.contains("in use"));
    context.capsule(&UNINSTALL).fails(&["another Capsule process"]);
    assert!(context.read("../user/.cursor/mcp.json").contains("serve"));
    drop(dsh_host);
    context.capsule(&UNINSTALL).ok();
    assert!(!context.exists("../state"), "{:#?}", list_paths(&context, "../state"));
}

#[test]
fn keyring_items_are_deleted_unless_the_user_keeps_them() {
    const SECRET: &str = "made-up-secret";
    let context = Site::with_own_cache();
    let keyring = Keyring::start(&context);
    let store_secret = || {
        context.install_node("[capabilities]\nnet = ['example.test']\n[env]\nKEY.type = 'secret'");
        context.write("../secret", SECRET);
        let input = fs::File::open(context.path("../secret")).unwrap();
        Ran::of(keyring.create_command(CAPSULE).args(["secret", "set", "probe", "KEY"]).stdin(input)).ok();
        assert_eq!(keyring.count_items(SECRET), 1);
    };
    store_secret();
    context.capsule(&["remove", "probe"]).ok();
    keyring.run_capsule(&UNINSTALL).ok();
    assert_eq!((keyring.count_items(SECRET), context.exists("../state")), (0, false));

    store_secret();
    let refusal = context.capsule(&UNINSTALL).fails(&["keyring", "--keep-keyring"]);
    assert!(context.exists("../state/installations/probe"));
    context.follow(&refusal).ok();
    assert_eq!((keyring.count_items(SECRET), context.exists("../state")), (1, false));
}
