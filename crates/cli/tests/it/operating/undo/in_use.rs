//! Files and databases that a cell or another program is using.

use std::fs::File;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use super::{HostProgram, create_server_site, run_python, tree};
use crate::support::processes::{descendants, eventually};
use crate::support::session::Session;
use crate::support::site::Site;

const CONNECT: &str = "import sqlite3; db = sqlite3.connect('app.db', isolation_level=None)\n";
const UNDO: &[&str] = &["undo", "--yes"];

fn create_database(site: &Site, journal_mode: &str) {
    let schema = format!("pragma journal_mode={journal_mode}; create table t(v); create index i on t(v);");
    run_python(
        site,
        &format!("{CONNECT}db.executescript('{schema}'); db.execute('insert into t values (0)'); db.close()"),
    );
}

/// Returns the rows, after an integrity check.
fn read_rows(site: &Site) -> String {
    let query = "assert db.execute('pragma integrity_check').fetchone() == ('ok',)\n\
                 print(*[row[0] for row in db.execute('select v from t not indexed')], end='')";
    run_python(site, &format!("{CONNECT}{query}"))
}

#[test]
fn a_server_with_the_database_open_is_stopped_and_only_its_last_call_is_undone() {
    for journal_mode in ["wal", "delete"] {
        let site = create_server_site("");
        create_database(&site, journal_mode);
        let mut session = Session::start(&site);
        session.python(&format!("{CONNECT}db.execute('insert into t values (1)')"));
        session.python("db.execute('insert into t values (2)')");
        assert!(site.capsule(&["undo", "--dry-run"]).ok().stdout.contains("python uses these files"));
        assert_eq!(session.python("result = db.execute('select count(*) from t').fetchone()"), "(3,)");
        site.capsule(UNDO).ok();
        assert!(session.python("result = 1").contains("`capsule undo` stopped it"));
        session.python(&format!("{CONNECT}db.execute('insert into t values (3)'); db.close()"));
        assert_eq!(read_rows(&site), "0 1 3", "{journal_mode}");
    }
}

#[test]
fn a_server_that_does_not_use_the_files_keeps_running() {
    let site = create_server_site("");
    site.write("notes", "old");
    site.write("other", "other");
    let mut session = Session::start(&site);
    session.python("kept = open('other', 'r+'); open('notes', 'w').write('new')");
    site.capsule(UNDO).ok();
    assert_eq!(
        (site.read("notes"), session.python("result = kept.read()")),
        ("old".into(), "'other'".into())
    );
}

#[test]
fn what_a_stopped_server_writes_at_exit_is_undone_too() {
    let site = create_server_site("");
    site.write("data", "old");
    let before = tree(&site);
    let mut session = Session::start(&site);
    session.python(
        "import atexit; file = open('data', 'r+'); file.write('new'); file.flush()\n\
         atexit.register(lambda: (file.write(' and more'), file.close(), open('saved', 'w').close()))",
    );
    assert!(site.capsule(UNDO).ok().stderr.contains("delete   saved"));
    assert_eq!(tree(&site), before);
}

#[test]
fn another_programs_writer_lock_or_mapping_is_refused_until_it_ends() {
    for (code, cause) in [
        ("file = open('data', 'a')", "(python3)"),
        ("import fcntl; file = open('data'); fcntl.flock(file, fcntl.LOCK_SH)", "(python3)"),
        ("import fcntl; file = open('data'); fcntl.lockf(file, fcntl.LOCK_SH)", "(python3)"),
        (
            "import ctypes, os; fd = os.open('data', os.O_RDWR); ctypes.CDLL(None).mmap(None, 3, 3, 1, fd, 0); os.close(fd)",
            "another process",
        ),
    ] {
        let site = create_server_site("");
        site.write("data", "old");
        site.capsule(&["call", "python", "code=open('data', 'w').write('new')"]).ok();
        let program = HostProgram::start(&site, code);
        site.capsule(UNDO).fails(&["data", "open for writing or locked", cause]);
        assert_eq!(site.read("data"), "new");
        drop(program);
        let _reader = File::open(site.path("data")).unwrap();
        site.capsule(UNDO).ok();
        assert_eq!(site.read("data"), "old");
    }
}

#[test]
fn a_later_commit_in_a_companion_file_is_a_conflict() {
    let site = create_server_site("");
    create_database(&site, "wal");
    site.capsule(&[
        "call",
        "python",
        &format!("code={CONNECT}db.execute('insert into t values (1)'); db.close()"),
    ])
    .ok();
    // It is killed, so the commit stays in the write-ahead log and `app.db` is unchanged.
    drop(HostProgram::start(&site, &format!("{CONNECT}db.execute('insert into t values (2)')")));
    site.capsule(UNDO).fails(&["app.db-wal", "same database"]);
    assert_eq!(read_rows(&site), "0 1 2");
}

#[test]
fn a_later_checkpoint_is_a_conflict_for_a_call_that_wrote_only_the_log() {
    let site = create_server_site("");
    site.write("app.db", "pages");
    site.write("app.db.wal", "log");
    site.capsule(&["call", "python", "code=open('app.db.wal', 'a').write(' commit')"]).ok();
    site.write("app.db", "pages with the commit");
    site.capsule(UNDO).fails(&["app.db\"", "has been changed since"]);
}

#[test]
fn a_database_that_is_opened_during_the_undo_is_left_untouched() {
    let site = create_server_site("");
    create_database(&site, "wal");
    run_python(
        &site,
        &format!("{CONNECT}db.execute('create table large as select randomblob(200000)'); db.close()"),
    );
    site.capsule(&[
        "call",
        "python",
        &format!("code={CONNECT}db.execute('insert into t values (1)'); db.close()"),
    ])
    .ok();
    // The undo pauses when it flushes the staged copy.
    let mut undo = site.command("strace");
    undo.args(["-f", "-o", "/dev/null", "-e", "inject=fsync:signal=STOP:when=1"])
        .arg(site.binary())
        .args(UNDO);
    let mut undo = undo.stderr(Stdio::null()).spawn().unwrap();
    eventually(|| site.path("").read_dir().unwrap().flatten().any(|entry| entry.file_name() != "app.db"));
    let program = HostProgram::start(&site, &format!("{CONNECT}db.execute('insert into t values (2)')"));
    eventually(|| {
        for pid in descendants(undo.id()).into_iter().filter_map(|pid| Pid::from_raw(pid as i32)) {
            _ = kill_process(pid, Signal::CONT);
        }
        undo.try_wait().unwrap().is_some()
    });
    assert!(!undo.wait().unwrap().success());
    drop(program);
    assert_eq!(read_rows(&site), "0 1 2");
}

#[test]
fn duckdbs_checkpoint_log_belongs_to_its_database() {
    let site = create_server_site("");
    site.write("app.duckdb", "pages");
    site.capsule(&["call", "python", "code=open('app.duckdb', 'r+').write('P')"]).ok();
    site.write("app.duckdb.wal.checkpoint", "commit");
    site.capsule(UNDO).fails(&["app.duckdb.wal.checkpoint", "same database"]);
}
