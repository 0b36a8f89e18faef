//! Which records an undo reverses, and what counts as a later change.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::{changes, create_server_site, tree};
use crate::support::processes::eventually;
use crate::support::python_server::with_python;
use crate::support::session::Session;
use crate::support::shell_server::WORKSPACE;
use crate::support::site::{Ran, Site};

const UNDO: &[&str] = &["undo", "--yes"];

#[test]
fn an_edit_that_keeps_the_size_and_mtime_is_a_conflict() {
    for size in [10, 300_000] {
        let site = create_server_site("");
        site.write("data", "a".repeat(size));
        site.capsule(&["call", "python", "code=open('data', 'r+').write('b')"]).ok();
        let file = File::options().write(true).open(site.path("data")).unwrap();
        let mtime = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"USER", 5).and_then(|()| file.set_modified(mtime)).unwrap();
        drop(file);
        site.capsule(UNDO).fails(&["data", "has been changed since"]);
        assert!(site.read("data").contains("USER"));
    }
}

#[test]
fn calls_on_one_large_file_are_undone_one_by_one_and_again_after_a_redo() {
    let site = create_server_site("");
    site.write("data", "a".repeat(300_000));
    let (mut trees, mut session) = (vec![tree(&site)], Session::start(&site));
    for code in [
        "open('data', 'r+').write('b')",
        "os.link('data', 'link')",
        "os.rename('data', 'moved')",
        "os.remove('link')",
        "os.remove('moved')",
    ] {
        session.python(code);
        trees.push(tree(&site));
    }
    for states in trees.windows(2).rev() {
        site.capsule(UNDO).ok();
        site.capsule(&["undo", "--yes", changes(&site).last().unwrap()["id"].as_str().unwrap()]).ok();
        assert_eq!(tree(&site), states[1]);
        site.capsule(UNDO).ok();
        assert_eq!(tree(&site), states[0]);
    }
}

#[test]
fn the_steps_of_overlapping_calls_from_two_hosts_are_merged_by_time() {
    let site = create_server_site("");
    site.write("data", "0");
    let (before, mut first, mut second) = (tree(&site), Session::start(&site), Session::start(&site));
    let id = first.start_python(
        "import time; open('started', 'w').close()\nwhile open('data').read() != '1': time.sleep(0.01)\nopen('data', 'w').write('22')",
    );
    eventually(|| site.exists("started"));
    site.capsule(UNDO).fails(&["is still running"]);
    second.python("open('data', 'w').write('1')");
    first.answer(id);
    site.capsule(UNDO).fails(&["data", "has been changed since"]);
    site.capsule(&["undo", "--since", "1h", "--yes"]).ok();
    assert_eq!(tree(&site), before);
}

#[test]
fn a_write_that_outlasts_its_call_is_undone_with_it() {
    // The write happens between calls, or during the next call.
    for finishes_in_call in [false, true] {
        let site = create_server_site("");
        site.write("data", "old");
        let mut session = Session::start(&site);
        session.python(
            "import threading; file = open('data', 'w'); finish = lambda: (file.write('new'), file.close())",
        );
        session.python(if finishes_in_call { "finish()" } else { "threading.Timer(0.1, finish).start()" });
        eventually(|| site.read("data") == "new");
        site.capsule(UNDO).ok();
        assert_eq!(site.read("data"), "old");
    }
}

#[test]
fn a_background_log_is_not_taken_for_the_last_call() {
    for log in ["server.log", "events"] {
        let site = create_server_site("");
        site.write("data", "old");
        let mut session = Session::start(&site);
        session.python("open('data', 'w').write('new')");
        session.python(&format!(
            "import threading, time\n\
             def log():\n  for _ in range(3): time.sleep(0.2); open('{log}', 'a').write('line')\n\
             threading.Thread(target=log).start()"
        ));
        eventually(|| fs::read(site.path(log)).is_ok_and(|content| content.len() == 12));
        site.capsule(UNDO).ok();
        assert_eq!(
            (site.read("data"), site.read(log).len(), session.python("result = 1")),
            ("old".into(), 12, "1".into())
        );
    }
}

#[test]
fn a_save_at_exit_belongs_to_its_servers_last_call() {
    let site = create_server_site("");
    let mut session = Session::start(&site);
    session.python(
        "import atexit; open('first', 'w').close(); atexit.register(lambda: open('saved', 'w').close())",
    );
    site.capsule(&["call", "python", "code=open('second', 'w').close()"]).ok();
    session.finish();
    for expected in [[true, true, true], [true, true, false]] {
        assert_eq!(["first", "saved", "second"].map(|path| site.exists(path)), expected);
        site.capsule(UNDO).ok();
    }
    assert_eq!(tree(&site).len(), 1);
}

#[test]
fn git_status_is_no_conflict_and_git_add_is() {
    for options in ["", "--object-format=sha256", "&& git config index.version 4"] {
        let site = with_python(Site::new(), &[&WORKSPACE[..], &crate::capabilities::git::GIT].concat(), "");
        let run_shell = |command: &str| Ran::of(site.command("sh").args(["-c", command])).ok().stdout;
        run_shell(&format!(
            "git init -q {options} && git config user.name a && git config user.email a@example.test"
        ));
        run_shell("echo a >a && echo b >b && git add . && git commit -qm first");
        let (mut session, mut mtime) = (Session::start(&site), 1000);
        for command in ["echo changed >a && git add a", "git commit -qm second"] {
            assert_eq!(session.python(&format!("result = os.system('{command}')")), "0");
            mtime += 1;
            let index = fs::read(site.path(".git/index")).unwrap();
            run_shell(&format!("touch -d @{mtime} b && git status"));
            assert_ne!(fs::read(site.path(".git/index")).unwrap(), index);
        }
        run_shell("echo c >c && git add c");
        site.capsule(&["undo", "--since", "1h", "--yes"]).fails(&[".git/index", "has been changed since"]);
        run_shell("git rm -qf c");
        site.capsule(&["undo", "--since", "1h", "--yes"]).ok();
        assert_eq!(run_shell("git log --format=%s && git status --short"), "first\n");
    }
}

#[test]
fn a_cache_beside_new_code_is_left_out_and_any_other_file_is_a_conflict() {
    let site = create_server_site("");
    site.capsule(&["call", "python", "code=os.mkdir('package'); open('package/module.py', 'w').close()"])
        .ok();
    site.write("package/__pycache__/module.pyc", "");
    site.write("package/mine.py", "");
    site.capsule(UNDO).fails(&["mine.py", "has been added since"]);
    fs::remove_file(site.path("package/mine.py")).unwrap();
    assert!(site.capsule(UNDO).ok().stderr.contains("left out package/__pycache__"));
    assert_eq!(
        ["package/module.py", "package/__pycache__/module.pyc"].map(|path| site.exists(path)),
        [false, true]
    );
}

#[test]
fn a_hard_link_rejoins_a_file_that_an_earlier_undo_recreated() {
    let site = create_server_site("");
    site.write("a", "text");
    fs::hard_link(site.path("a"), site.path("b")).unwrap();
    let (before, mut session) = (tree(&site), Session::start(&site));
    session.python("os.remove('b')");
    session.python("os.remove('a')");
    site.capsule(UNDO).ok();
    site.capsule(UNDO).ok();
    assert_eq!(tree(&site), before);
}
