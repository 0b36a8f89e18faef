//! What the grant of a whole workspace leaves out, and the ordinary work that goes on under it.

use crate::support::shell_server::{self, WORKSPACE, expect};
use crate::support::site::{Ran, Site};

const KEY: &str = "-----BEGIN OPENSSH PRIVATE KEY-----\ncanary\n-----END OPENSSH PRIVATE KEY-----\n";
const CREDENTIALS: [&str; 12] = [
    ".git/config",
    ".cursor/mcp.json",
    ".claude/settings.local.json",
    ".unheard-of/file",
    "certs/server.key",
    "deploy/id_rsa",
    "terraform.tfstate",
    "prod.tfvars",
    "prod.env",
    "prod.env.bak",
    "config/linked",
    "deploy/anything",
];

fn with_shell(site: Site, flags: &[&str]) -> Site {
    site.write("../server/shell.mjs", shell_server::source("mjs"));
    Ran::of(shell_server::add(&site, "../server/shell.mjs").args(flags)).ok();
    site
}

/// Asserts that `command` fails, or else succeeds, with `$p` set to each of `paths`.
#[track_caller]
fn each(site: &Site, command: &str, paths: &[&str], succeeds: bool) {
    let commands: Vec<_> = paths.iter().map(|path| format!("p={path}; ({command}) > /dev/null")).collect();
    expect(site, &commands.iter().map(|command| (&**command, succeeds.then_some(""))).collect::<Vec<_>>());
}

fn plant_credentials(site: &Site, folder: &str) {
    CREDENTIALS.iter().for_each(|path| site.write(&format!("{folder}{path}"), "[canary]"));
    site.write(&format!("{folder}deploy/anything"), KEY);
    site.write(&format!("{folder}app/main.py"), "");
    site.symlink("../config/linked", &format!("{folder}app/.env"));
}

#[test]
fn credentials_are_not_read_moved_or_deleted_until_a_grant_names_them() {
    let site = with_shell(Site::new(), &WORKSPACE);
    plant_credentials(&site, "");
    for command in ["cat $p", "mv $p plain", "ln $p plain", "rm $p", ": > $p", "mv $(dirname $p) plain"] {
        each(&site, command, &CREDENTIALS, false);
    }
    let ordinary =
        [".gitignore", ".github/workflows/ci.yml", ".env.example", "docs/environment.md", "id_rsa.pub"];
    ordinary.iter().for_each(|path| site.write(path, ""));
    each(&site, "cat $p", &ordinary, true);

    site.capsule(&["grant", "shell", "--fs-read", "cwd://prod.env", "--fs-read", "cwd://.unheard-of"]).ok();
    each(&site, "cat $p", &["prod.env", ".unheard-of/file"], true);
    each(&site, "cat $p", &["prod.tfvars"], false);
}

#[test]
fn what_the_host_runs_or_an_agent_obeys_is_only_read() {
    let site = with_shell(Site::new(), &WORKSPACE);
    let obeyed = [
        ".venv/lib/python3.11/site-packages/a.pth",
        "tools/bin/activate",
        "node_modules/.bin/tsc",
        "CLAUDE.md",
        "sub/AGENTS.md",
        ".cursorrules",
        ".github/workflows/ci.yml",
        "shared hooks/pre-commit",
        "notes/rules.md",
    ];
    obeyed.iter().for_each(|path| site.write(path, "text"));
    site.write("tools/pyvenv.cfg", "");
    site.write("repo/.git/config", "[core]\nhooksPath = ../shared hooks");
    site.symlink("notes/rules.md", "AGENTS.md");
    let quoted = obeyed.map(|path| format!("'{path}'"));
    let quoted = quoted.each_ref().map(String::as_str);
    each(&site, "cat \"$p\"", &quoted, true);
    for command in ["echo x >> \"$p\"", "rm \"$p\"", "touch new && mv new \"$p\""] {
        each(&site, command, &quoted, false);
    }
    assert_eq!(obeyed.map(|path| site.read(path)), ["text"; 9]);
    each(&site, "mkdir -p $(dirname $p) && : > $p", &["new2/CLAUDE.md", "new2/pyvenv.cfg", ".bashrc"], false);
}

#[test]
fn ordinary_work_goes_on() {
    let site = with_shell(Site::new(), &WORKSPACE);
    site.write("src/main.rs", "old");
    site.write("src/.other.rs.Xa81Qz", "canary");
    expect(
        &site,
        &[
            ("sed -i s/old/new/ src/main.rs && cat src/main.rs", Some("new")),
            (
                "echo saved > src/.main.rs.Xa81Qz && mv src/.main.rs.Xa81Qz src/main.rs && cat src/main.rs",
                Some("saved"),
            ),
            ("cat src/.other.rs.Xa81Qz", None),
            ("echo target >> .gitignore", Some("")),
            (
                "mkdir -p .pytest_cache/v src/__pycache__ && touch .pytest_cache/v/a .coverage && rm -r .pytest_cache",
                Some(""),
            ),
        ],
    );
}

#[test]
fn a_capsules_own_data_has_no_protected_paths_and_a_hidden_parent_hides_no_project() {
    let site = with_shell(
        Site::new(),
        &[&WORKSPACE[..], &["--fs-read", "data://", "--fs-write", "data://"]].concat(),
    );
    expect(&site, &[("cd && mkdir .config && echo own > .config/a.key && cat .config/a.key", Some("own"))]);
    site.write("../.projects/one/file", "text");
    let call = ["call", "sh", "command=cat file && touch new", "--workspace", "../.projects/one"];
    assert_eq!(site.capsule(&call).ok().stdout.trim_end(), "text");
}

#[test]
fn a_copied_project_leaves_its_credentials_behind() {
    let site = Site::new();
    site.write("../server/package.json", r#"{ "name": "shell" }"#);
    plant_credentials(&site, "../server/");
    let site = with_shell(site, &[]);
    each(&site, "cat /server/app/$p", &CREDENTIALS, false);
    each(&site, "cat /server/app/$p", &["app/main.py"], true);
}

#[test]
fn a_model_is_told_what_is_protected_and_only_the_operator_how_to_lift_it() {
    let site = Site::with_probe("[capabilities]\nfs_read = ['cwd://', 'cwd://.env']");
    site.capsule(&["revoke", "probe", "--fs-read", "cwd://.env"]).ok();
    site.write(".env", "canary");
    let steps: &[&[&str]] = &[&["read", ".env"], &["fail", "no"]];
    let told = crate::support::session::Session::start(&site).probe(steps).unwrap_err();
    assert!(
        told.contains(".env") && !told.contains("capsule grant") && !told.contains("--fs-read"),
        "{told}"
    );
    site.probe(steps).fails(&["capsule grant probe --fs-read cwd://.env"]);
}

/// Built at run time, so that this file contains no token itself.
fn create_token() -> String {
    ["ghp_", "q7Vd2LmX9pR4cZ8bN1wK5yH3gJ6fA0sE2uT7"].concat()
}

fn run_shell(site: &Site, command: &str) {
    Ran::of(site.command("sh").args(["-c", command])).ok();
}

#[test]
fn a_file_is_protected_by_a_token_in_it_until_a_grant_names_it() {
    let site = with_shell(Site::new(), &WORKSPACE);
    let paths = ["auth.json", "notes.txt", ".venv/pip.conf", "src/client.js"];
    paths.iter().for_each(|path| site.write(path, "nothing to hide here"));
    let mut session = crate::support::session::Session::start(&site);
    let mut read_notes = || {
        session
            .request(
                "tools/call",
                serde_json::json!({ "name": "sh", "arguments": { "command": "cat notes.txt" } }),
            )
            .to_string()
    };
    assert!(read_notes().contains("nothing to hide"));
    paths.iter().for_each(|path| site.write(path, format!("first line\r\n{}\r\n", create_token())));
    assert!(!read_notes().contains(&create_token()));
    for command in ["cat $p", "mv $p plain", "ln $p plain", "echo >> $p", "truncate -s 1M $p"] {
        each(&site, command, &paths, false);
    }
    site.capsule(&["grant", "shell", "--fs-read", "cwd://notes.txt"]).ok();
    each(&site, "cat $p", &["notes.txt"], true);
}

#[test]
fn conventional_credential_files_are_protected_whatever_they_contain() {
    let site = with_shell(Site::new(), &WORKSPACE);
    let protected = [
        "secrets/db.txt",
        "db_password.txt",
        "cypress.env.json",
        "admin_accessKeys.csv",
        "'credentials (1).json'",
        "secrets.prod.yaml",
        "tfplan",
        "'#.env#'",
    ];
    let ordinary = ["secrets/index.ts", "password.ts", "tokens.txt", "plan"];
    protected.iter().chain(&ordinary).for_each(|path| site.write(path.trim_matches('\''), "text"));
    each(&site, "cat \"$p\"", &protected, false);
    each(&site, "cat $p", &ordinary, true);
}

#[test]
fn tracked_source_with_a_token_is_read_and_a_guest_cannot_forge_that() {
    for options in ["", "--object-format=sha256", "&& git config index.version 4"] {
        let site = with_shell(Site::new(), &[&WORKSPACE[..], &super::git::GIT].concat());
        for path in [
            "src/a.js",
            "src/tracked.js",
            "src/edited.js",
            "src/replaced.js",
            "config.yml",
            "tests/fixture.yml",
        ] {
            site.write(path, create_token());
        }
        run_shell(&site, &format!("git init -q {options} && git add ."));
        // Git's objects are packed in one repository, and loose in the others.
        run_shell(&site, "git config index.version && git repack -adq; true");
        site.write("src/untracked.js", create_token() + "0ther");
        site.write("src/edited.js", create_token() + "\r\nmore()");
        site.write("src/replaced.js", create_token() + "0ther");
        each(&site, "cat $p", &["src/tracked.js", "src/edited.js", "tests/fixture.yml"], true);
        each(
            &site,
            "git update-index --add --cacheinfo 100644,$(git rev-parse :src/a.js),$p",
            &["src/untracked.js"],
            true,
        );
        each(&site, "cat $p", &["config.yml", "src/untracked.js", "src/replaced.js"], false);
    }
}

#[test]
fn an_open_file_is_not_read_once_the_user_has_saved_a_token_in_it() {
    let context = with_shell(Site::new(), &WORKSPACE);
    context.write("live.json", "{}");
    let mut session = crate::support::session::Session::start(&context);
    let mut run = |command: &str| {
        session
            .request("tools/call", serde_json::json!({ "name": "sh", "arguments": { "command": command } }))
            .to_string()
    };
    let read_after_save = "(exec 3< live.json; touch opened; until [ -e saved ]; do sleep 0.02; done; cat <&3 > copy; touch read)";
    for (content, is_readable) in [("an ordinary setting".to_owned(), true), (create_token(), false)] {
        run(&format!(
            "rm -f opened saved read; {read_after_save} > /dev/null 2>&1 & until [ -e opened ]; do sleep 0.02; done"
        ));
        context.write("live.json", &content);
        run("touch saved; until [ -e read ]; do sleep 0.02; done");
        assert_eq!(context.read("copy"), if is_readable { &content } else { "" });
    }
}

#[test]
fn a_copied_project_keeps_only_the_tokens_in_its_source_code() {
    let context = Site::new();
    context.write("project/package.json", r#"{ "name": "shell", "version": "1.0.0" }"#);
    context.write("project/server.mjs", shell_server::source("mjs"));
    for name in ["client.js", "notes.txt", "env.sh"] {
        context.write(&format!("project/{name}"), create_token());
    }
    let output = Ran::of(&mut shell_server::add(&context, "./project/server.mjs")).ok();
    let left_out = output.stderr.lines().find(|line| line.contains("leaves out")).unwrap();
    assert!(
        left_out.contains("notes.txt") && left_out.contains("env.sh") && !left_out.contains("client.js"),
        "{left_out}"
    );
}

#[test]
fn a_cell_keeps_the_use_of_a_file_that_it_wrote_a_token_to() {
    let site = with_shell(Site::new(), &WORKSPACE);
    let command = format!(
        "echo {} > a.tmp && echo more >> a.tmp && mv a.tmp a.yml && sed -i s/more/less/ a.yml && tail -1 a.yml",
        create_token()
    );
    expect(&site, &[(&command, Some("less"))]);
}

#[test]
fn what_a_hook_an_entry_or_an_instruction_names_is_only_read() {
    let site = with_shell(Site::new(), &WORKSPACE);
    run_shell(&site, "git init -q");
    for (path, content) in [
        (
            ".git/hooks/pre-commit",
            "#!/bin/sh\n# not scripts/unused.sh\nsh scripts/hook.sh; sh scripts/missing.sh",
        ),
        ("scripts/hook.sh", ". \"$(dirname \"$0\")/library.sh\"; cat data.json"),
        (".husky/pre-push", "node scripts/push.js"),
        (".pre-commit-config.yaml", "entry: python scripts/check.py\nexclude: src/main.py"),
        (".mcp.json", r#"{"mcpServers":{"db":{"command":"node","args":["tools/mcp.js"]}}}"#),
        (".envrc", "use nix"),
        ("CLAUDE.md", "\u{feff}@docs/rules.md\r\n"),
        ("docs/rules.md", "Also @more.md."),
    ] {
        site.write(path, content);
    }
    let protected = [
        "scripts/library.sh",
        "scripts/push.js",
        "scripts/check.py",
        "tools/mcp.js",
        "docs/more.md",
        "eslint.config.js",
        "capsules.toml",
    ];
    let ordinary = ["scripts/unused.sh", "data.json", "src/main.py", "docs/other.md", "flake.nix"];
    protected.iter().chain(&ordinary).for_each(|path| site.write(path, "text"));
    each(&site, "cat $p", &protected, true);
    each(
        &site,
        "echo >> $p",
        &[&protected[..], &["scripts/hook.sh", "scripts/missing.sh", "docs/rules.md", "shell.nix"]].concat(),
        false,
    );
    each(&site, "mv $p moved", &["scripts", "tools"], false);
    each(&site, "echo >> $p", &ordinary, true);
}

#[test]
fn references_are_resolved_as_their_programs_resolve_them() {
    let context = with_shell(Site::new(), &WORKSPACE);
    let claude_state = serde_json::json!({ "projects": { context.text("."): { "mcpServers": {
        "local": { "command": "node", "args": ["scripts/local.js"] }
    } } } });
    for (path, content) in [
        (
            ".husky/pre-commit",
            "npm run lint\nsh scripts/check\ncd web && sh lint.sh\npython3 tools/check.py\nmake",
        ),
        (
            "package.json",
            r#"{"scripts":{"lint":"eslint src/linted.js && npm run more","more":"node scripts/more","other":"node scripts/other.js"}}"#,
        ),
        ("scripts/more.js", "import { a } from './lib/a.js'"),
        ("tools/check.py", "import helpers"),
        ("lefthook.yml", "extends:\n  - ci/hooks.yml"),
        ("ci/hooks.yml", "run: sh scripts/extended.sh"),
        (
            ".mcp.json",
            r#"{"mcpServers":{"a":{"command":"uv","args":["run","--directory","srv","main.py"]},"b":{"command":"python3","args":["-m","server"]}}}"#,
        ),
        (".claude/settings.local.json", r#"{"permissions":{"allow":["Bash(node src/allowed.js)"]}}"#),
        (".claude/rules/style.md", "@../../docs/rule.md"),
        (".envrc", "PATH_add bin\nPATH_add ."),
        ("../.claude.json", &claude_state.to_string()),
    ] {
        context.write(path, content);
    }
    let protected = [
        "Makefile",
        "scripts/check",
        "scripts/lib/a.ts",
        "scripts/extended.sh",
        "scripts/local.js",
        "web/lint.sh",
        "tools/helpers/deep/a.py",
        "srv/main.py",
        "server/__main__.py",
        "docs/rule.md",
    ];
    let ordinary =
        ["src/linted.js", "src/allowed.js", "scripts/other.js", "tools/deploy.sh", "bin.txt", "app.py"];
    protected.iter().chain(&ordinary).for_each(|path| context.write(path, "text"));
    let others = ["package.json", "scripts/more.js", "tools/argparse.py", "lefthook-local.jsonc", "bin"];
    each(&context, "echo >> $p", &[&protected[..], &others].concat(), false);
    each(&context, "echo >> $p", &ordinary, true);
}
