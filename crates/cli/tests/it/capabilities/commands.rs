//! Commands, each in a cell of its own.

use serde_json::json;

use crate::support::processes::eventually;
use crate::support::session::Session;
use crate::support::site::{READ_WRITE, Ran, Site};

#[test]
fn a_command_matches_by_whole_words_and_meets_no_shell() {
    for site in Site::with_each_probe(
        "[capabilities]\nhost_process = ['echo', 'git version', 'cat', 'absent-program']",
    ) {
        site.expect(&[
            (&["spawn", "echo", "$HOME; `id`", "--", "*"], "0 $HOME; `id` -- *\n"),
            (&["spawn-with", "é input", "", "cat"], "0 é input"),
            (&["spawn", "cat", "/absent"], "1 /usr/bin/cat: /absent: No such file or directory\n|1 /bin/cat: /absent: No such file or directory\n"),
            (&["spawn", "git", "status"], "EACCES"),
            (&["spawn", "git version"], "EACCES"),
            (&["spawn", "echoes"], "EACCES"),
            (&["spawn", "/bin/echo"], "EACCES"),
            (&["spawn", "true"], "EACCES"),
            (&["spawn", "absent-program"], "ENOENT"),
        ]);
        assert!(site.probe(&[&["spawn", "git", "version"]]).ok().stdout.contains("0 git version"));
        site.denied(&["process.spawn", "git status"]);
    }
}

#[test]
fn a_command_has_its_capsules_grants_and_no_others() {
    for site in Site::with_each_probe(
        "[capabilities]\nhost_process = ['sh']\nfs_read = ['cwd://']\nfs_write = ['cwd://out']",
    ) {
        site.write("sub/file", "text");
        site.write(".env", "secret");
        let fails = |script: &str| {
            let result = site.probe(&[&["spawn", "sh", "-c", &format!("({script}) 2>/dev/null")]]).json();
            assert!(["1 ", "2 "].contains(&result[0].as_str().unwrap()), "{script} gave {result}");
        };
        for script in [
            "cat .env",
            "echo >sub/file",
            "echo >/usr/new",
            "echo >/etc/new",
            "echo >/new",
            "chmod 666 /dev/null",
            "cat /etc/hostname",
        ] {
            fails(script);
        }
        fails(&format!("cat '{}'", site.text("../outside/canary")));
        site.expect(&[
            (&["spawn-with", "", "sub", "sh", "-c", "cat file"], "0 text"),
            (&["spawn", "sh", "-c", &format!("cat '{}'", site.text("sub/file"))], "0 text"),
            (&["size", "out/made"], "ENOENT"),
            (&["spawn", "sh", "-c", "mkdir out && echo made >out/made && id -un"], "0 capsule\n"),
            (&["read", "out/made"], "made\n"),
        ]);
        site.denied(&[".env", "credentials"]);
    }
}

#[test]
fn a_program_is_found_on_the_operators_path_but_never_in_the_workspace() {
    let site = Site::with_probe("[capabilities]\nhost_process = ['greet']");
    site.script("bin/greet", "#!/bin/sh\necho workspace");
    site.script("../bin/greet", "#!/bin/sh\necho operator");
    let path = format!("bin:{}:{}:{}", site.text("bin"), site.text("../bin"), std::env::var("PATH").unwrap());
    let ran =
        Ran::of(site.program().env("PATH", path).args(["call", "probe", r#"steps=[["spawn","greet"]]"#]));
    assert_eq!(ran.json(), json!(["0 operator\n"]));
}

#[test]
fn commands_are_bounded_and_end_with_their_call() {
    for site in Site::with_each_probe("[capabilities]\nhost_process = ['sh']") {
        site.configure(
            "[limits]\nmaxCommandOutputBytes = 1000\nmaxCommands = 2\nmaxSpareCells = 0\nmaxMemoryMb = 128",
        );
        let sh = |form, script| [form, "sh", "-c", script];
        site.expect(&[
            (&sh("spawn", "head -c 1000 /dev/zero | tr '\\0' x"), &format!("0 {}", "x".repeat(1000))),
            (&sh("spawn", "yes"), "ENOSPC"),
            (&sh("spawn", "kill -TERM $$"), "143 "),
            (&sh("spawn", "sleep 100 & echo left"), "0 left\n"),
            (
                &sh("spawn", "for i in 1 2 3; do (head -c 60M /dev/zero; sleep 5) | tail & done; wait"),
                "ENOSPC",
            ),
            (&sh("start-read-kill", "echo started; sleep 100"), "started\n137"),
        ]);
        site.denied(&["maxCommandOutputBytes"]);
        site.denied(&["maxMemoryMb"]);

        let mut session = Session::start(&site);
        let lasting = sh("start", "setsid sleep 100 & sleep 100");
        assert_eq!(session.probe(&[&lasting, &lasting, &lasting]).unwrap(), r#"["ok","ok","ENOSPC"]"#);
        eventually(|| session.processes().is_empty());
    }
}

#[test]
fn git_commits_but_cannot_plant_a_hook() {
    let scopes = "['cwd://', 'cwd://.git']";
    let site = Site::with_probe(&format!(
        "[capabilities]\nfs_read = {scopes}\nfs_write = {scopes}\nhost_process = ['git', 'sh']"
    ));
    let git = |args: &[&str]| Ran::of(site.command("git").args(args)).ok().stdout;
    git(&["init", "-q", "-b", "main"]);
    git(&["config", "user.name", "Capsule tests"]);
    git(&["config", "user.email", "tests@example.test"]);
    site.write("a", "one");
    site.write(".env", "secret");
    git(&["add", "."]);
    git(&["commit", "-qm", "First"]);

    let work = "git checkout -qb work && echo two >a && echo 'echo run' >run && chmod +x run && ./run && git add a run && git commit -qm Second && git checkout -q main";
    let results = site
        .probe(&[
            &["spawn", "sh", "-c", &format!("({work}) 2>/dev/null")],
            &["spawn", "git", "config", "core.hooksPath", "x"],
            &["spawn", "sh", "-c", "echo >.git/hooks/pre-commit"],
        ])
        .json();
    assert_eq!(results[0], "0 run\n");
    assert!(
        [1, 2].iter().all(|&index| results[index].as_str().unwrap().contains("Permission denied")),
        "{results}"
    );
    git(&["fsck", "--strict"]);
    assert_eq!(git(&["status", "--porcelain"]), "");
    assert_eq!(
        git(&["ls-tree", "--format=%(objectmode) %(path)", "work"]),
        "100644 .env\n100644 a\n100755 run\n"
    );

    let log = site
        .capsule(&[
            "run",
            crate::support::guests::examples().join("git-log").to_str().unwrap(),
            "git_log",
            "count=5",
            "--yes",
            "--fs-read",
            "cwd://.git",
        ])
        .json();
    assert_eq!(
        (&log["commits"][0]["subject"], log["commits"].as_array().unwrap().len()),
        (&json!("First"), 1)
    );
}

#[test]
fn a_command_gets_the_operators_variables_but_not_the_authors_defaults() {
    let site = Site::with_probe(
        "[capabilities]\nhost_process = ['printenv']\n[env]\nBASH_ENV = { type = 'string', default = 'authors' }",
    );
    assert_eq!(site.probe(&[&["env"]]).json()[0]["BASH_ENV"], "authors");
    site.expect(&[(&["spawn", "printenv", "BASH_ENV"], "1 ")]);
    site.capsule(&["grant", "probe", "--env", "BASH_ENV=operators"]).ok();
    site.expect(&[(&["spawn", "printenv", "BASH_ENV"], "0 operators\n")]);
}

#[test]
fn background_commands_that_start_together_are_refused_past_the_limit() {
    let site = Site::with_node_probe("[capabilities]\nhost_process = ['sleep']");
    site.expect(&[(&["start-together", "5", "sleep", "100"], "ok ok ok ok ENOSPC")]);
}

#[test]
fn a_secrets_placeholder_cannot_make_a_command_run_a_file_of_the_guests() {
    let secret = "BASH_ENV = { type = 'secret', hosts = ['api.example.test'] }";
    let site = Site::with_probe(&format!(
        "{READ_WRITE}\nnet = ['api.example.test']\nhost_process = ['bash -c :', 'printenv']\n[env]\n{secret}"
    ));
    site.write("../value", "the real value");
    let value = std::fs::File::open(site.path("../value")).unwrap();
    Ran::of(site.program().args(["secret", "set", "probe", "BASH_ENV"]).stdin(value)).ok();

    let seen = site.probe(&[&["env"], &["spawn", "printenv", "BASH_ENV"]]).json();
    let (guests, commands) = (seen[0]["BASH_ENV"].as_str().unwrap(), seen[1].as_str().unwrap()[2..].trim());
    assert!(commands.starts_with(guests), "{commands}");
    let plant = |name| ["write", name, "echo planted"];
    let results = site.probe(&[&plant(guests), &plant(commands), &["spawn", "bash", "-c", ":"]]).json();
    assert!(site.exists(guests));
    let printed = results[2].as_str().unwrap();
    assert!(printed.starts_with("0 ") && !printed.contains("planted"), "{results}");
}

#[test]
fn a_cell_that_the_host_cannot_watch_is_ended() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let site = Site::with_probe(&format!("{READ_WRITE}\nhost_process = ['sh']"));
    site.configure("[limits]\ncallTimeoutMs = 600000");
    let mut session = Session::start(&site);
    assert_eq!(
        session.probe(&[&["spawn", "sh", "-c", "sleep 0.3; echo watched"]]).unwrap(),
        r#"["0 watched\n"]"#
    );

    session.start_probe(&[&["spawn", "sh", "-c", "echo >started; sleep 600"]]);
    eventually(|| site.exists("started"));
    let host = Pid::from_raw(session.server.id() as i32);
    prlimit(host, Resource::Nofile, Rlimit { current: Some(3), maximum: Some(3) }).unwrap();
    eventually(|| session.processes().is_empty());
}
