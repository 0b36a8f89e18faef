//! The gate.

use std::path::Path;

use capsule_policy::gate::{self, Access, Dial, FileOperation, IdentityOperation, Operation};
use capsule_policy::protected::{Class, Discovered, Evidence, Facts};
use capsule_policy::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::capabilities;

pub fn authority(table: &str) -> Authority {
    let requests = capabilities(table);
    Authority::new(&requests, &Grants::all(&requests)).unwrap()
}

pub fn roots(workspace: &str, origin: WorkspaceOrigin) -> ScopeRoots {
    ScopeRoots {
        workspace: Workspace { path: Path::new(workspace).into(), origin },
        home: "/state/homes/alice".into(),
        data: "/state/installations/tool/data/alice".into(),
        state: ["/state".into(), "/project/nested/capsule".into()].into(),
    }
}

fn check_in(roots: &ScopeRoots, table: &str, access: Access, path: &str) -> Result<(), Denial> {
    let evidence = Evidence::Folder("/project".into());
    let discovered = [Discovered { path: "/project/tools/hooks".into(), class: Class::RunsCode, evidence }];
    gate::check(
        &authority(table),
        Operation::File(FileOperation {
            roots,
            path: path.as_ref(),
            access,
            facts: Facts { discovered: &discovered, ..Facts::default() },
        }),
    )
}

fn allows(table: &str, access: Access, path: &str) -> bool {
    check_in(&roots("/project", WorkspaceOrigin::Implied), table, access, path).is_ok()
}

const BOTH: &str = "fs_read = ['*']\nfs_write = ['*']";

#[test]
fn scopes_match_whole_components() {
    for (scope, path, allowed) in [
        ("cwd://src", "/project/src/main.rs", true),
        ("cwd://src", "/project/src", true),
        ("cwd://./src/", "/project/src/main.rs", true),
        ("cwd://src", "/project-evil/src/main.rs", false),
        ("cwd://src", "/project/src-evil/main.rs", false),
        ("cwd://src", "/project/README.md", false),
        ("cwd://src", "/project/src/../../etc/passwd", false),
        ("cwd://src", "src/main.rs", false),
        ("cwd://out", "/project/out/result.json", true),
        ("cwd://out", "/etc/cron.d/backdoor", false),
        ("*", "/project/any/thing", true),
        ("*", "/etc/passwd", false),
        ("*", "/home/alice/.astrid/keys/user.key", false),
        ("/workspace/src", "/workspace/src/a", true),
        ("/workspace/src", "/workspace/src-evil", false),
        ("home://.astrid/skills", "/state/homes/alice/.astrid/skills/my-skill/SKILL.md", true),
        ("home://.astrid/skills", "/state/homes/bob/.astrid/skills/my-skill/SKILL.md", false),
        ("home://.config/myapp", "/state/homes/alice/.config/myapp/settings", true),
        ("home://notes", "/state/homes/alice/other", false),
        ("data://", "/state/installations/tool/data/alice/db", true),
        ("data://", "/state/installations/tool/data/bob/db", false),
        ("/", "/srv/file", true),
        ("/", "/state/policy.toml", false),
        ("/", "/STATE/policy.toml", false),
        ("/", "/state/homes/alice/notes", false),
        ("/state/policy.toml", "/state/policy.toml", false),
        ("*", "/project/nested/capsule/policy.toml", false),
        ("/", "/proc/self/environ", false),
        ("/dev/sda", "/dev/sda", false),
        ("/", "/sys/kernel", false),
    ] {
        let (read, write) = (format!("fs_read = ['{scope}']"), format!("fs_write = ['{scope}']"));
        assert_eq!(allows(&read, Access::Read, path), allowed, "read {path} under {scope}");
        assert_eq!(allows(&write, Access::Write, path), allowed, "write {path} under {scope}");
        assert_eq!(allows(&write, Access::Stat, path), allowed, "stat {path} under {scope}");
        assert!(!allows(&read, Access::Write, path) && !allows(&write, Access::Read, path), "{scope}");
    }
}

#[test]
fn protected_paths_hold_at_any_depth_and_in_any_spelling() {
    for (path, readable, writable) in [
        ("notes.txt", true, true),
        (".env", false, false),
        ("a/b/.env.production", false, false),
        (".envrc", false, false),
        (".env.example", true, true),
        ("environment", true, true),
        (".ssh/id_ed25519", false, false),
        (".config/gh/hosts.yml", false, false),
        (".config/other/file", false, false),
        (".never-heard-of-it", false, false),
        ("VSCODE~1/tasks.json", false, false),
        (".github/workflows/ci.yml", true, false),
        (".editorconfig", true, false),
        (".eslintrc.json", true, false),
        (".venv/lib/python3.12/site-packages/a.pth", true, false),
        (".pytest_cache/v/cache/nodeids", true, true),
        (".coverage.host.1", true, true),
        (".dev.vars", false, false),
        ("certs/server.key", false, false),
        ("certs/10:30.key", false, false),
        ("certs/key.pem.bak", false, false),
        ("certs/fullchain.pem", true, true),
        ("deploy/id_rsa", false, false),
        ("deploy/id_rsa.pub", true, true),
        ("terraform.tfstate.backup", false, false),
        ("prod.auto.tfvars", false, false),
        ("prod.env", false, false),
        ("prod.env~", false, false),
        ("example.env", true, true),
        ("src/app.env.ts", true, true),
        ("my-service-account.json", false, false),
        ("src/credentials/index.ts", true, true),
        ("a/CLAUDE.md", true, false),
        ("AGENTS.md", true, false),
        ("env/pyvenv.cfg", true, false),
        ("node_modules/.bin/tsc", true, false),
        ("node_modules/a/test/key.pem", true, false),
        ("node_modules/a/.npmrc", false, false),
        ("node_modules/.cache/a", true, true),
        (".ENV", false, false),
        (".ſſh/config", false, false),
        (".ẞh/config", false, false),
        (".\u{212a}ube/config", false, false),
        (".s\u{200c}sh/config", false, false),
        (".ssh. /config", false, false),
        (".netrc::$DATA", false, false),
        ("ENV~1", false, false),
        ("notes~1.txt", true, true),
        ("ENVPRO~1", false, false),
        ("PASSW~1/a", false, false),
        ("PASSWO~1/a", false, false),
        ("PASSWOR~1/a", true, true),
        ("PASS~1/a", false, false),
        ("ssh~a/a", true, true),
        ("~1", true, true),
        (".netrc.", false, false),
        ("opencode.jsonc", false, false),
        (".mcp.json", false, false),
        ("MCP~1.JSO", false, false),
        ("sub/.vscode/tasks.json", false, false),
        (".bashrc", false, false),
        (".claude/settings.json", false, false),
        (".claude/worktrees/fix/src/lib.rs", false, false),
        ("tools/hooks/pre-commit", true, false),
        ("tools/HOOKS/pre-commit", true, false),
        ("tools/other", true, true),
        (".git", false, false),
        ("sub/.git", false, false),
        (".GIT/config", false, false),
        ("GIT~1/config", false, false),
        (".git/objects/ab/cdef", false, false),
        (".git/index", false, false),
        (".gitignore", true, true),
        ("components/Head/index.js", true, true),
    ] {
        let path = format!("/project/{path}");
        assert_eq!(allows(BOTH, Access::Read, &path), readable, "read {path}");
        for access in [Access::Write, Access::MakeFolder, Access::Move] {
            assert_eq!(allows(BOTH, access, &path), writable, "{access:?} {path}");
        }
    }
}

#[test]
fn a_grant_of_the_git_folder_is_for_everyday_commands() {
    use Access::{Delete, MoveTo, Read, Write};
    let object = format!("objects/ab/{}", "c".repeat(38));
    for (path, allowed) in [
        ("HEAD", &[Read, Write, MoveTo][..]),
        ("config", &[Read, MoveTo]),
        (&object, &[Read, MoveTo]),
        ("objects/pack/pack-1.pack", &[Read]),
        ("objects/info/alternates", &[Read]),
        ("objects/ab/tmp_obj_of_the_host", &[]),
        ("objects", &[Read]),
        ("refs/heads", &[Read]),
        ("logs/HEAD", &[Read, Write]),
        ("reftable", &[Read]),
        ("reftable/tables.list", &[Read, MoveTo]),
        ("reftable/0x01-0x02-abcdef01.ref", &[Read, MoveTo, Delete]),
        ("reftable/0x01-0x02-abcdef01.temp.Host01", &[]),
        ("commondir", &[Read]),
        ("info/attributes", &[Read]),
        ("rebase-merge/git-rebase-todo", &[Read, MoveTo, Delete]),
        ("rebase-merge/strategy", &[Read, Delete]),
        ("rebase-merge/.capsule-abc", &[]),
        ("hooks/pre-commit", &[]),
        ("git-crypt/keys/default", &[]),
        ("worktrees/fix/commondir", &[Read]),
        ("worktrees/fix/index", &[Read, Write, MoveTo, Delete]),
        ("refs/heads/prod.env.lock", &[Read, Write, MoveTo, Delete]),
        ("index.lock", &[Read, Write, MoveTo, Delete]),
        ("next-index-1.lock", &[Read, Write, MoveTo, Delete]),
        ("ORIG_HEAD", &[Read, Write, MoveTo, Delete]),
        ("COMMIT_EDITMSG", &[Read, Write, MoveTo, Delete]),
    ] {
        for access in [Read, Write, MoveTo, Delete] {
            let table = "fs_read = ['*', 'cwd://.git']\nfs_write = ['*', 'cwd://.git']";
            assert_eq!(
                allows(table, access, &format!("/project/.git/{path}")),
                allowed.contains(&access),
                "{access:?} {path}"
            );
            assert!(!allows(table, access, &format!("/project/other/.git/{path}")), "{access:?} {path}");
        }
    }
    assert!(allows("fs_write = ['cwd://.git/hooks']", Write, "/project/.git/hooks/pre-commit"));
}

#[test]
fn only_the_users_folders_are_protected_and_only_beneath_the_project() {
    let table = "fs_write = ['*', 'data://']";
    for (workspace, path, allowed) in [
        ("/project", "/state/installations/tool/data/alice/.env", true),
        ("/a/.config/nvim", "/a/.config/nvim/init.lua", true),
        ("/a/.claude/worktrees/b", "/a/.claude/worktrees/b/src/lib.rs", true),
        ("/a/.claude/worktrees/b", "/a/.claude/worktrees/b/.claude/settings.json", false),
        ("/a/node_modules/b", "/a/node_modules/b/index.js", true),
        ("/a/.github", "/a/.github/workflows/ci.yml", false),
        ("/a/.git/hooks", "/a/.git/hooks/pre-commit", false),
    ] {
        let roots = roots(workspace, WorkspaceOrigin::Implied);
        assert_eq!(check_in(&roots, table, Access::Write, path).is_ok(), allowed, "{path}");
    }
}

#[test]
fn a_protected_entry_stays_visible_but_not_what_is_in_it() {
    assert!(allows(BOTH, Access::Stat, "/project/.ssh"));
    assert!(!allows(BOTH, Access::Stat, "/project/.ssh/id_ed25519"));
}

#[test]
fn the_parent_of_a_protected_path_is_not_moved_or_linked() {
    for parent in ["/project/.config", "/project/a/.local/share", "/project/tools", "/project/nested"] {
        let named = "fs_write = ['*', 'cwd://.config', 'cwd://a/.local']";
        assert!(allows(named, Access::MakeFolder, parent), "{parent}");
        assert!(!allows(named, Access::Move, parent) && !allows(named, Access::Symlink, parent), "{parent}");
    }
    assert!(allows(BOTH, Access::Symlink, "/project/src/link"));
    assert!(!allows(BOTH, Access::Symlink, "/project/.git/refs/heads/main"));
    assert!(!allows(BOTH, Access::Write, "/project"));
}

#[test]
fn a_grant_lifts_only_the_protection_that_it_names() {
    for (table, access, path, allowed) in [
        ("fs_read = ['cwd://.env']", Access::Read, "/project/.env", true),
        ("fs_read = ['*', 'cwd://.env']", Access::Read, "/project/.env.local", false),
        ("fs_write = ['cwd://.vscode']", Access::Write, "/project/.vscode/tasks.json", true),
        ("fs_write = ['cwd://.vscode']", Access::Write, "/project/.vscode/.env", false),
        ("fs_read = ['cwd://.config']", Access::Read, "/project/.config/gh/hosts.yml", false),
        ("fs_write = ['cwd://tools/hooks']", Access::Write, "/project/tools/hooks/pre-commit", true),
        ("fs_write = ['cwd://tools']", Access::Write, "/project/tools/hooks/pre-commit", false),
        ("fs_write = ['cwd://a/b']", Access::MakeFolder, "/project/a", true),
        ("fs_write = ['cwd://a/b']", Access::Write, "/project/a", false),
        ("fs_write = ['/srv/a/b']", Access::MakeFolder, "/srv/a", false),
    ] {
        assert_eq!(allows(table, access, path), allowed, "{table}: {path}");
    }
}

#[test]
fn no_repository_is_made_and_no_base_is_replaced() {
    for (table, access, path, allowed) in [
        (BOTH, Access::Write, "/project/a/HEAD", true),
        (BOTH, Access::Move, "/project", false),
        (BOTH, Access::Read, "/project", true),
        ("fs_write = ['cwd://a/b']", Access::MakeFolder, "/project/other", false),
    ] {
        assert_eq!(allows(table, access, path), allowed, "{access:?} {path}");
    }
}

#[test]
fn a_home_reaches_no_state_but_its_own() {
    for (home, path, allowed) in [
        ("/state/homes/alice", "/state/homes/alice/a", true),
        ("/state", "/state/policy.toml", false),
        ("/project", "/project/nested/capsule/policy.toml", false),
    ] {
        let roots = ScopeRoots { home: home.into(), ..roots("/project", WorkspaceOrigin::Named) };
        assert_eq!(check_in(&roots, "fs_read = ['home://']", Access::Read, path).is_ok(), allowed, "{path}");
    }
    assert!(
        check_in(&roots("/state/homes", WorkspaceOrigin::Named), BOTH, Access::Read, "/state/homes/a")
            .is_err()
    );
}

#[test]
fn a_denial_needs_only_what_a_grant_could_give() {
    let needs = |workspace, path| {
        let roots = roots(workspace, WorkspaceOrigin::Implied);
        check_in(&roots, BOTH, Access::Move, path).unwrap_err().needs()
    };
    assert_eq!(needs("/project", "/project/.env").unwrap(), "fs_write cwd://.env");
    assert_eq!(needs("/project", "/srv/a").unwrap(), "fs_write /srv/a");
    assert_eq!(needs("/project", "/state/homes/alice/a").unwrap(), "fs_write home://a");
    for (workspace, path) in
        [("/project", "/state/a"), ("/project", "/project/tools"), ("/a/.ssh", "/a/.ssh/b")]
    {
        assert_eq!(needs(workspace, path), None, "{path}");
    }
}

#[test]
fn the_way_to_a_grant_and_the_widest_one() {
    let held =
        authority("fs_read = ['cwd://a/b', 'cwd://a/b/c', '/project/a/b/c/d/e', 'cwd://f/g', '/project/f']");
    let roots = roots("/project", WorkspaceOrigin::Implied);
    for (path, expected) in [("/", true), ("/project/a", true), ("/project/f/g", false), ("/srv", false)] {
        assert_eq!(gate::is_on_the_way(&held, &roots, path.as_ref()), expected, "{path}");
    }
    let widest = |roots, path: &str| {
        gate::widest_scope(&held, roots, path.as_ref(), Access::Read).map(ToString::to_string)
    };
    assert_eq!(widest(&roots, "/project/a/b/c/d/e").unwrap(), "cwd://a/b");
    assert_eq!(widest(&roots, "/project/f/g").unwrap(), "/project/f");
    assert_eq!(widest(&roots, "/project/a"), None);
    assert_eq!(widest(&self::roots("/project", WorkspaceOrigin::ImpliedHome), "/project/a/b"), None);
}

#[test]
fn protected_names_are_classed_and_found_beneath_a_folder() {
    let classes =
        ["cwd://a", "cwd://.github/a", "cwd://.vscode", "cwd://.git", "cwd://.vscode/.env", "data://.env"];
    let classes = classes.map(|scope| scope.parse::<Scope>().unwrap().protection());
    assert_eq!(
        classes,
        [None, Some(Class::RunsCode), Some(Class::Hidden), Some(Class::Git), Some(Class::Credentials), None]
    );
    for (outer, inner, expected) in [
        ("/a", "/a/.env", true),
        ("/a", "/a/.vscode", false),
        ("/.ssh", "/.ssh/a", false),
        ("/.ssh/a", "/.ssh/a/b", false),
    ] {
        assert_eq!(
            protected::class_beneath(outer.as_ref(), inner.as_ref(), Facts::default())
                == Some(Class::Credentials),
            expected,
            "{inner}"
        );
    }
    let resolved = |granted: &str| {
        let list = |scope| capabilities(&format!("fs_read = ['cwd://{scope}']"));
        Authority::new(&list(".ssh/a"), &Grants::all(&list(granted))).is_ok()
    };
    assert!(resolved(".ssh") && !resolved(""));
}

#[test]
fn a_name_is_resolved_only_for_a_host_that_is_held() {
    let requests = capabilities(
        "net = ['web.example']\nnet_connect = ['db.example:1', 'web.example:1', 'kept.example:1']",
    );
    let kept = capabilities("net_connect = ['web.example:1', 'kept.example:1']");
    let held = Authority::new(&requests, &Grants::all(&requests).without(&kept, &requests).unwrap()).unwrap();
    for (host, allowed) in
        [("web.example", true), ("db.example", true), ("kept.example", false), ("other", false)]
    {
        assert_eq!(gate::check(&held, Operation::Resolve(&host.parse().unwrap())).is_ok(), allowed, "{host}");
    }
}

#[test]
fn only_an_uplink_acts_for_another_and_only_for_those_named() {
    for (table, other, allowed) in
        [("uplink = true", "alice", true), ("uplink = true", "bob", false), ("", "alice", false)]
    {
        let held = authority(table).acting_for(["alice".parse().unwrap()].into());
        assert_eq!(
            gate::check(&held, Operation::ActFor(&other.parse().unwrap())).is_ok(),
            allowed,
            "{other}"
        );
    }
}

#[test]
fn a_risky_workspace_must_be_named() {
    let read = |workspace, origin, path| check_in(&roots(workspace, origin), BOTH, Access::Read, path);
    assert_eq!(
        read("/home/a", WorkspaceOrigin::ImpliedHome, "/home/a/x").unwrap_err().reason,
        Reason::WorkspaceIsHome
    );
    assert!(read("/home/a", WorkspaceOrigin::Named, "/home/a/x").is_ok());
    assert!(read("/home/a", WorkspaceOrigin::Named, "/home/a/.ssh/id").is_err());
    assert!(read("/home/a/.ssh", WorkspaceOrigin::Implied, "/home/a/.ssh/id").is_err());
    assert!(read("/home/a/.ssh", WorkspaceOrigin::Named, "/home/a/.ssh/id").is_ok());
}

#[test]
fn net_matches_the_parsed_host_and_its_subdomains() {
    for (entry, url, allowed) in [
        ("api.github.com", "https://api.github.com/repos/x", true),
        ("api.github.com", "https://v3.api.github.com/", true),
        ("api.github.com", "https://API.GitHub.com./", true),
        ("api.github.com", "https://github.com/", false),
        ("api.github.com", "https://evil.com/hook", false),
        ("api.github.com", "https://api.github.com@127.0.0.1/admin", false),
        ("api.github.com", "https://api.github.com.evil.com/", false),
        ("github.com", "https://evil-github.com/", false),
        ("bücher.example", "https://xn--bcher-kva.example/", true),
        ("93.184.216.34", "http://0x5db8d822/", true),
        ("*", "https://anything.example/", true),
        ("exact:api.github.com", "https://api.github.com/", true),
        ("exact:api.github.com", "https://v3.api.github.com/", false),
        ("github.io", "https://anyone.github.io/", false),
        ("mine.github.io", "https://www.mine.github.io/", true),
        ("com", "https://example.com/", false),
        ("amazonaws.com", "https://sts.amazonaws.com/", true),
        ("amazonaws.com", "https://anyone.s3.amazonaws.com/", false),
        ("localhost", "http://app.localhost/", true),
    ] {
        let host = Host::of(&url.parse().unwrap()).unwrap();
        assert_eq!(
            gate::check(&authority(&format!("net = ['{entry}']")), Operation::Http(&host)).is_ok(),
            allowed,
            "{url}"
        );
    }
}

#[test]
fn net_connect_matches_host_and_port() {
    let held =
        authority("net_connect = ['db.prod.example.com:5432', 'cache.internal:*', '[2606:4700::1]:53']");
    for (endpoint, allowed) in [
        ("db.prod.example.com:5432", true),
        ("DB.Prod.Example.com:5432", true),
        ("db.prod.example.com:80", false),
        ("a.db.prod.example.com:5432", false),
        ("evil.com:5432", false),
        ("cache.internal:6379", true),
        ("[2606:4700:0::1]:53", true),
    ] {
        assert_eq!(
            gate::check(&held, Operation::Connect(&endpoint.parse().unwrap())).is_ok(),
            allowed,
            "{endpoint}"
        );
    }
}

fn dial(private: &[&str], endpoint: &str, address: &str, fake_range: Option<&str>) -> Result<(), Denial> {
    let held = Authority::default()
        .allowing_private(private.iter().map(|endpoint| endpoint.parse().unwrap()).collect());
    let (own, fake_range) = (&["8.8.4.4".parse().unwrap()], fake_range.map(|range| range.parse().unwrap()));
    let dial = Dial {
        capability: Kind::Net,
        endpoint: &endpoint.parse().unwrap(),
        address: address.parse().unwrap(),
        own,
        fake_range,
    };
    gate::check(&held, Operation::Dial(dial))
}

#[test]
fn addresses_are_public_private_or_never_reachable() {
    let public = "1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 198.17.255.255 198.20.0.0 \
        223.255.255.255 2606:4700::1 2001:200::1 ::ffff:1.1.1.1 64:ff9b::1.1.1.1";
    let private = "10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 172.16.0.1 172.31.255.255 192.0.0.1 192.0.2.1 192.88.99.1 192.168.1.1 \
        198.18.0.1 198.19.255.255 198.51.100.1 203.0.113.1 8.8.4.4 ::1 fc00::1 fd12::1 fec0::1 100::1 2001::1 2001:db8::1 \
        2002:a00:1:: 3fff::1 64:ff9b:1::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::127.0.0.1 ::ffff:8.8.4.4";
    let never = "0.0.0.0 0.1.2.3 169.254.169.254 169.254.0.1 224.0.0.1 240.0.0.1 255.255.255.255 100.100.100.200 168.63.129.16 \
        :: fe80::1 ff02::1 fd00:ec2::254 ::ffff:169.254.169.254 64:ff9b::169.254.169.254";
    for (addresses, by_default, if_named) in
        [(public, true, true), (private, false, true), (never, false, false)]
    {
        for address in addresses.split_whitespace() {
            assert_eq!(dial(&[], "db.internal:5432", address, None).is_ok(), by_default, "{address}");
            assert_eq!(
                dial(&["db.internal:5432"], "db.internal:5432", address, None).is_ok(),
                if_named,
                "{address}"
            );
            assert_eq!(
                dial(&["db.internal:1", "other:5432"], "db.internal:5432", address, None).is_ok(),
                by_default,
                "{address}"
            );
        }
    }
}

#[test]
fn a_fake_range_admits_names_only_and_the_denial_mentions_it() {
    assert!(
        dial(&[], "a.example:443", "198.18.0.7", None)
            .unwrap_err()
            .remedy(None)
            .unwrap()
            .contains("fakeIpRange")
    );
    assert!(dial(&[], "a.example:443", "198.18.0.7", Some("198.18.0.0/15")).is_ok());
    assert!(dial(&[], "198.18.0.7:443", "198.18.0.7", Some("198.18.0.0/15")).is_err());
    for address in ["127.0.0.1", "8.8.4.4", "169.254.169.254"] {
        assert!(dial(&[], "a.example:443", address, Some("0.0.0.0/0")).is_err(), "{address}");
    }
}

#[test]
fn commands_match_whole_words() {
    for (entry, argv, allowed) in [
        ("git", &["git", "status"][..], true),
        ("git", &["git", "commit", "-m", "msg"], true),
        ("git", &["gitk"], false),
        ("git", &["git status"], false),
        ("git", &["rm", "-rf", "/"], false),
        ("git", &[], false),
        ("git status", &["git", "status", "-s"], true),
        ("git status", &["git", "push"], false),
        ("git status", &["git"], false),
    ] {
        let argv: Vec<_> = argv.iter().map(|word| word.to_string()).collect();
        let held = authority(&format!("host_process = ['{entry}']"));
        assert_eq!(gate::check(&held, Operation::Spawn(&argv)).is_ok(), allowed, "{entry}: {argv:?}");
    }
}

#[test]
fn topics_match_segment_by_segment() {
    let held = authority("publish = ['foo.v1.*', 'myapp.v1.result']\nsubscribe = ['llm.*.response']");
    for (topic, allowed) in [
        ("foo.v1.event", true),
        ("foo.v1.a.b", false),
        ("foo.v1", false),
        ("myapp.v1.result", true),
        ("myapp.v1.internal", false),
    ] {
        assert_eq!(
            gate::check(&held, Operation::Publish(&topic.parse().unwrap())).is_ok(),
            allowed,
            "{topic}"
        );
    }
    for (pattern, allowed) in
        [("llm.v1.response", true), ("llm.*.response", true), ("llm.v1.*", false), ("foo.v1.event", false)]
    {
        assert_eq!(
            gate::check(&held, Operation::Subscribe(&pattern.parse().unwrap())).is_ok(),
            allowed,
            "{pattern}"
        );
    }
    for invalid in ["", "a..b", ".a", "a.", "a.*"] {
        assert!(invalid.parse::<Topic>().is_err(), "{invalid}");
    }
}

#[test]
fn identity_levels_include_those_below() {
    use IdentityOperation::*;
    for (levels, count) in [("", 0), ("'resolve'", 1), ("'link'", 4), ("'admin'", 5)] {
        let held = authority(&format!("identity = [{levels}]"));
        for (index, operation) in [Resolve, Link, Unlink, ListLinks, CreateUser].into_iter().enumerate() {
            assert_eq!(
                gate::check(&held, Operation::Identity(operation)).is_ok(),
                index < count,
                "{levels}: {operation:?}"
            );
        }
    }
}

#[test]
fn absent_means_denied() {
    let (own, shared) = ("self".parse().unwrap(), "team".parse().unwrap());
    for (operation, allowing, denying) in [
        (Operation::Accept, "net_bind = ['unix:///tmp/myapp.sock']", "net_bind = ['']"),
        (Operation::InjectPrompt, "allow_prompt_injection = true", "allow_prompt_injection = false"),
        (Operation::RegisterUplink, "uplink = true", "uplink = false"),
        (Operation::Kv(&own), "kv = ['self']", "kv = ['team']"),
        (Operation::Kv(&shared), "kv = ['team']", "kv = ['self']"),
    ] {
        assert!(gate::check(&authority(allowing), operation).is_ok(), "{allowing}");
        assert!(gate::check(&authority(denying), operation).is_err(), "{denying}");
        assert!(gate::check(&Authority::default(), operation).is_err(), "{operation:?}");
    }
}

#[test]
fn a_denial_names_the_way_to_allow_it_and_quotes_the_guests_text() {
    let requests = capabilities("fs_read = ['cwd://']");
    let held =
        Authority::new(&requests, &Grants::all(&requests).without(&requests, &requests).unwrap()).unwrap();
    let roots = roots("/project", WorkspaceOrigin::Implied);
    let operation = FileOperation {
        roots: &roots,
        path: "/project/$(x) \x1b[2J".as_ref(),
        access: Access::Read,
        facts: Default::default(),
    };
    let denial = gate::check(&held, Operation::File(operation)).unwrap_err();
    assert!(denial.to_string().starts_with(r"denied fs_read of /project/$(x) \u{1b}[2J: "), "{denial}");
    let remedy = denial.remedy(Some(&"tool".parse().unwrap())).unwrap();
    assert!(remedy.ends_with(r"capsule grant tool --fs-read 'cwd://$(x) \u{1b}[2J'"), "{remedy}");
}

const PATTERN: &str = "[ab*](\\.[ab*]){0,2}";

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn an_allowed_path_is_both_requested_and_granted(request in "(/[ab]){0,3}", grant in "(/[ab]){0,3}", path in "(/[ab]){1,4}") {
        let list = |scope: &str| capabilities(&format!("fs_read = ['cwd://{scope}']"));
        let held = Authority::new(&list(&request), &Grants { granted: list(&grant), narrowed: list(&request) }).unwrap();
        let (roots, host_path) = (roots("/project", WorkspaceOrigin::Implied), format!("/project{path}"));
        let operation = FileOperation { roots: &roots, path: host_path.as_ref(), access: Access::Read, facts: Default::default() };
        prop_assert_eq!(gate::check(&held, Operation::File(operation)).is_ok(), path.starts_with(&request) && path.starts_with(&grant));
    }

    #[test]
    fn an_accepted_subscription_receives_what_it_matches_and_nothing_undeclared(
        declared in prop::collection::vec(PATTERN, 1..4),
        wanted in prop::collection::vec(PATTERN, 0..24),
        topics in prop::collection::vec("[ab](\\.[ab]){0,2}", 1..12),
        cancelled in 0..24_usize,
    ) {
        let matches = |pattern: &str, topic: &str| {
            pattern.len() == topic.len() && pattern.chars().zip(topic.chars()).all(|(own, its)| own == '*' || own == its)
        };
        let (held, mut index) = (authority(&format!("subscribe = {declared:?}")), TopicIndex::default());
        let is_accepted = |id: &usize| gate::check(&held, Operation::Subscribe(&wanted[*id].parse().unwrap())).is_ok();
        let mut accepted: Vec<_> = (0..wanted.len()).filter(is_accepted).collect();
        accepted.iter().for_each(|&id| index.insert(wanted[id].parse().unwrap(), id));
        if cancelled < wanted.len() {
            index.remove(&wanted[cancelled].parse().unwrap(), |id| *id == cancelled);
            accepted.retain(|id| *id != cancelled);
        }
        for topic in &topics {
            let mut reached: Vec<_> = index.matching(&topic.parse().unwrap()).into_iter().copied().collect();
            reached.sort();
            prop_assert!(reached.is_empty() || declared.iter().any(|pattern| matches(pattern, topic)));
            prop_assert_eq!(reached, accepted.iter().copied().filter(|&id| matches(&wanted[id], topic)).collect::<Vec<_>>());
        }
    }

    #[test]
    fn escaped_text_holds_no_control_character(text in any::<Vec<char>>()) {
        let shown = Escaped(String::from_iter(text)).to_string();
        let active = |c: char| c.is_control() || ('\u{202a}'..='\u{202e}').contains(&c);
        prop_assert!(!shown.contains(active));
    }
}
