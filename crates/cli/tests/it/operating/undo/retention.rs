//! What the journal refuses, evicts and forgets.

use std::fs;
use std::time::Duration;

use super::{SmallDisks, changes, create_server_site, journal_bytes, list_journal_files, run_python, tree};
use crate::support::processes::eventually;
use crate::support::python_server::{add_python, with_python};
use crate::support::session::Session;
use crate::support::shell_server::WORKSPACE;
use crate::support::site::{Account, Site};

const SMALL_JOURNAL: &str = "[settings]\nmaxUndoBytes = 4000000";
const UNDO_ALL: &[&str] = &["undo", "--since", "1h", "--yes"];
const CACHE_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

/// Moves the time in the name of each record `age` into the past. The records must have no separate backups.
fn age_records(site: &Site, age: Duration) {
    for path in list_journal_files(site) {
        let (time, rest) = path.file_name().unwrap().to_str().unwrap().split_once('-').unwrap();
        let time = time.parse::<u128>().unwrap() - age.as_micros();
        fs::rename(&path, path.with_file_name(format!("{time:020}-{rest}"))).unwrap();
    }
}

fn journal_contains(site: &Site, text: &str) -> bool {
    list_journal_files(site)
        .iter()
        .any(|path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text))
}

#[test]
fn a_change_that_does_not_fit_is_refused_until_the_limit_is_raised() {
    let site = create_server_site(SMALL_JOURNAL);
    site.write("large", vec![1; 5_000_000]);
    let (before, overwrite) = (tree(&site), ["call", "python", "code=open('large', 'w').close()"]);
    site.capsule(&overwrite).fails(&["No space left", "large", "maxUndoBytes (4000000)"]);
    site.denied(&["large", "maxUndoBytes"]);
    assert_eq!(tree(&site), before);
    site.write("../state/policy.toml", site.read("../state/policy.toml").replace("4000000", "9000000"));
    site.capsule(&overwrite).ok();
    site.capsule(UNDO_ALL).ok();
    assert_eq!(tree(&site), before);
}

#[test]
fn deleted_files_are_linked_whatever_their_size_and_do_not_block_later_edits() {
    let site = create_server_site(SMALL_JOURNAL);
    site.write("large", vec![1; 9_000_000]);
    site.write("notes", "old");
    (0..40).for_each(|index| site.write(&format!("many/{index}"), vec![1; 200_000]));
    let (before, mut session) = (tree(&site), Session::start(&site));
    for code in ["os.remove('large')", "import shutil; shutil.rmtree('many')", "open('notes', 'w').close()"] {
        assert_eq!(session.python(code), "None");
    }
    site.capsule(UNDO_ALL).ok();
    assert_eq!(tree(&site), before);
}

#[test]
fn a_cells_own_files_are_evicted_first_and_named() {
    let site = create_server_site(SMALL_JOURNAL);
    site.write("notes", "old");
    let (before, mut session) = (tree(&site), Session::start(&site));
    session.python("open('notes', 'w').write('new')");
    let create = "open('scratch', 'wb').write(b'x' * size)";
    for size in [1_500_000, 1_500_000, 1_500_000, 1_500_000, 5_000_000] {
        session.python(&format!("size = {size}; {create}"));
        assert_eq!(session.python("os.remove('scratch'); open('notes', 'a').write('!')"), "None");
        assert!(journal_bytes(&site) < 4_000_000);
    }
    assert!(site.capsule(&["undo", "--yes"]).ok().stderr.contains("left out scratch"));
    assert_eq!((site.read("notes"), site.exists("scratch")), ("new!!!!".into(), false));
    // The call that created the missing file can no longer be undone, but the first call can.
    let appends: Vec<_> =
        changes(&site).iter().take(9).map(|record| record["id"].as_str().unwrap().to_owned()).collect();
    site.capsule(&[&["undo", "--yes"], &appends.iter().map(String::as_str).collect::<Vec<_>>()[..]].concat())
        .ok();
    assert_eq!(tree(&site), before);
}

#[test]
fn regenerable_directories_cause_no_refusal_and_are_left_out_whole() {
    for (directory, marker, content) in [
        ("app/node_modules", "marker", ""),
        ("target", "CACHEDIR.TAG", CACHE_TAG),
        ("venv", "pyvenv.cfg", "home = /usr/bin"),
    ] {
        let site = create_server_site(SMALL_JOURNAL);
        let flags = [
            "grant",
            "python",
            "--fs-read",
            &format!("cwd://{directory}"),
            "--fs-write",
            &format!("cwd://{directory}"),
        ];
        site.write(&format!("{directory}/{marker}"), content);
        site.write(&format!("{directory}/lib/large"), vec![1; 5_000_000]);
        site.write(&format!("{directory}/lib/small"), "small");
        site.write("notes", "old");
        site.capsule(&flags).ok();
        let code = format!(
            "code=open('{directory}/lib/large', 'w').close(); os.remove('{directory}/lib/small'); os.remove('notes')"
        );
        site.capsule(&["call", "python", &code]).ok();
        assert!(site.capsule(UNDO_ALL).ok().stderr.contains(&format!("left out {directory}\n")));
        assert_eq!(
            (site.read("notes"), site.exists(&format!("{directory}/lib/small"))),
            ("old".into(), false)
        );
    }
}

#[test]
fn a_regenerable_directory_is_restored_if_it_fits_and_has_not_changed() {
    for is_changed in [false, true] {
        let site = create_server_site("");
        site.write("target/CACHEDIR.TAG", CACHE_TAG);
        site.write("target/output", "old");
        site.write("notes", "old");
        site.capsule(&[
            "call",
            "python",
            "code=for path in ['notes', 'target/output']: open(path, 'w').write('new')",
        ])
        .ok();
        is_changed.then(|| site.write("target/output", "rebuilt"));
        assert_eq!(site.capsule(UNDO_ALL).ok().stderr.contains("left out target"), is_changed);
        assert_eq!(
            [site.read("notes"), site.read("target/output")],
            ["old", if is_changed { "rebuilt" } else { "old" }]
        );
    }
}

#[test]
fn a_guest_cannot_make_the_users_data_regenerable() {
    for (disguise, path) in [
        (&*format!("open('src/CACHEDIR.TAG', 'w').write({CACHE_TAG:?})"), "src/large"),
        ("os.rename('target/CACHEDIR.TAG', 'src/CACHEDIR.TAG')", "src/large"),
        ("os.rename('src/large', 'target/large')", "target/large"),
        (
            "os.mkdir('new'); os.rename('src', 'new/src'); os.rename('new', 'target/new')",
            "target/new/src/large",
        ),
        ("os.rename('src', 'target/src'); os.rename('target', 'other')", "other/src/large"),
    ] {
        let site = create_server_site(SMALL_JOURNAL);
        site.write("target/CACHEDIR.TAG", CACHE_TAG);
        site.write("src/large", vec![1; 5_000_000]);
        site.capsule(&["call", "python", &format!("code={disguise}")]).ok();
        site.capsule(&["call", "python", &format!("code=open('{path}', 'w').close()")])
            .fails(&["maxUndoBytes"]);
    }
}

#[test]
fn only_records_over_a_day_old_are_evicted_and_since_fails_across_the_gap() {
    let site = create_server_site("[settings]\nmaxUndoBytes = 600000");
    (0..3).for_each(|index| site.write(&index.to_string(), vec![1; 250_000]));
    let mut session = Session::start(&site);
    let mut overwrite = |index| session.python(&format!("open('{index}', 'w').close()"));
    assert_eq!([overwrite(0), overwrite(1)], ["None", "None"]);
    assert!(overwrite(2).contains("maxUndoBytes"));
    age_records(&site, Duration::from_hours(25));
    eventually(|| overwrite(2) == "None");
    let error = site.capsule(&["undo", "--since", "2d", "--yes"]).fails(&["no longer has every call"]).stderr;
    site.capsule(&["undo", "--yes", "--since", error.split_whitespace().last().unwrap()]).ok();
    assert_eq!([0, 2].map(|index| site.read(&index.to_string()).len()), [0, 250_000]);
}

#[test]
fn the_journal_never_fills_its_disk() {
    let disks = SmallDisks::mount(true);
    let (site, free_space) = (&disks.site, "import shutil; print(shutil.disk_usage('.').free >> 20, end='')");
    let mut session = Session::start(site);
    for size in [6, 6, 6, 6, 6, 6, 28] {
        assert_eq!(
            session.python(&format!("with open('scratch', 'wb') as file: file.write(b'x' * ({size} << 20))")),
            "None"
        );
        assert_eq!(session.python("os.remove('scratch')"), "None");
    }
    run_python(site, "open('data', 'wb').write(b'x' * (16 << 20))");
    assert!(session.python("open('data', 'w').close()").contains("would fill the journal's disk"));
    assert!(run_python(site, free_space).parse::<u32>().unwrap() >= 15);
}

#[test]
fn expired_records_are_deleted_with_no_new_change() {
    const WEEK: Duration = Duration::from_hours(7 * 24);
    for is_serving in [false, true] {
        let site = create_server_site("");
        site.write("notes", "confidential");
        site.capsule(&["call", "python", "code=os.remove('notes')"]).ok();
        site.capsule(&["list"]).ok();
        assert!(journal_contains(&site, "confidential"));
        if is_serving {
            age_records(&site, WEEK - Duration::from_secs(3));
            let _session = Session::start(&site);
            eventually(|| !journal_contains(&site, "confidential"));
        } else {
            age_records(&site, WEEK);
            site.capsule(&["list"]).ok();
            assert!(!journal_contains(&site, "confidential"));
        }
    }
}

#[test]
fn turning_undo_off_deletes_the_journal_and_allows_any_change() {
    for setting in ["maxUndoBytes = 0", "maxUndoDays = 0"] {
        let site = create_server_site("");
        site.write("notes", "confidential");
        site.write("other", "confidential");
        site.capsule(&["call", "python", "code=os.remove('notes')"]).ok();
        site.configure(&format!("[settings]\n{setting}"));
        site.capsule(&["call", "python", "code=os.remove('other')"]).ok();
        assert_eq!(list_journal_files(&site), Vec::<std::path::PathBuf>::new());
    }
}

#[test]
fn purging_a_capsule_deletes_its_records_and_their_undos_alone() {
    let site = create_server_site("");
    site.capsule(&["call", "python", "code=open('notes', 'w').write('confidential')"]).ok();
    site.capsule(UNDO_ALL).ok();
    site.capsule(&["remove", "python"]).ok();
    add_python(&site, "other", &WORKSPACE, "").ok();
    site.capsule(&["call", "python", "code=os.mkdir('kept')"]).ok();
    assert!(journal_contains(&site, "confidential"));
    site.capsule(&["remove", "python", "--purge"]).ok();
    assert!(!journal_contains(&site, "confidential"));
    site.capsule(&["undo", "--yes"]).ok();
    assert!(!site.exists("kept"));
}

#[test]
fn a_file_that_replaced_the_users_is_the_users() {
    for save in [
        "write('new'); os.rename('new', 'data')",
        "os.remove('data'); write('data')",
        "os.rename('data', 'old'); write('data')",
    ] {
        let site = create_server_site(SMALL_JOURNAL);
        site.write("data", "old");
        let mut session = Session::start(&site);
        session.python(&format!(
            "def write(path):\n  with open(path, 'wb') as file: file.write(b'x' * 5_000_000)\n{save}"
        ));
        assert!(session.python("open('data', 'w').close()").contains("maxUndoBytes"), "{save}");
    }
}

#[test]
fn deleting_a_huge_file_evicts_no_older_record() {
    let site = create_server_site(SMALL_JOURNAL);
    site.write("thesis", "confidential");
    site.capsule(&["call", "python", "code=os.remove('thesis')"]).ok();
    age_records(&site, Duration::from_hours(48));
    for code in [
        "code=open('scratch', 'wb').write(b'x' * 5_000_000)",
        "code=os.remove('scratch')",
        "code=os.mkdir('d')",
    ] {
        site.capsule(&["call", "python", code]).ok();
    }
    site.capsule(&["undo", "--since", "3d", "--yes"]).ok();
    assert_eq!(site.read("thesis"), "confidential");
}

#[test]
fn a_missing_policy_file_expires_nothing() {
    let site = create_server_site("[settings]\nmaxUndoDays = 30");
    site.write("notes", "confidential");
    site.capsule(&["call", "python", "code=os.remove('notes')"]).ok();
    age_records(&site, Duration::from_hours(10 * 24));
    fs::remove_file(site.path("../state/policy.toml")).unwrap();
    assert_eq!(changes(&site).len(), 1);
    site.configure("");
    assert_eq!(changes(&site).len(), 0);
}

#[test]
fn since_fails_across_a_period_with_undo_turned_off() {
    let site = create_server_site("");
    let policy = site.read("../state/policy.toml");
    site.configure("[settings]\nmaxUndoBytes = 0");
    site.capsule(&["call", "python", "code=os.mkdir('unrecorded')"]).ok();
    site.write("../state/policy.toml", policy);
    site.capsule(&["call", "python", "code=os.mkdir('recorded')"]).ok();
    let error = site.capsule(UNDO_ALL).fails(&["no longer has every call"]).stderr;
    site.capsule(&["undo", "--yes", "--since", error.split_whitespace().last().unwrap()]).ok();
    assert_eq!(["unrecorded", "recorded"].map(|path| site.exists(path)), [true, false]);
}

#[test]
fn an_ordinary_user_can_purge_a_capsule_with_read_only_directories() {
    let site = with_python(Site::run_by(Account::Ordinary), &WORKSPACE, "");
    let code =
        "code=os.chdir(os.environ['HOME']); os.makedirs('modules/package'); os.chmod('modules', 0o555)";
    site.capsule(&["call", "python", code]).ok();
    site.capsule(&["remove", "python", "--purge"]).ok();
    assert_eq!(site.path("../state/installations/python").read_dir().into_iter().flatten().count(), 0);
}
