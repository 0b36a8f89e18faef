//! An undo restores everything exactly or changes nothing: on full disks, after errors, and from damaged records.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use super::{
    HostProgram, SmallDisks, changes, create_server_site, journal_bytes, list_journal_files, run_python, tree,
};
use crate::support::python_server::with_python;
use crate::support::shell_server::WORKSPACE;
use crate::support::site::{Account, Ran, Site};

const UNDO: &[&str] = &["undo", "--yes"];

fn call(site: &Site, code: &str) {
    site.capsule(&["call", "python", &format!("code={code}")]).ok();
}

#[test]
fn a_nearly_full_disk_needs_no_more_space_than_the_restored_state() {
    const CREATE: &str = "import random; open('data', 'wb').write(random.Random(1).randbytes(size))";
    const DIGEST: &str =
        "import hashlib, os; print(os.listdir(), hashlib.sha256(open('data', 'rb').read()).hexdigest())";
    for (shares_disk, size, change) in [
        (true, 20 << 20, "os.remove('data')"),
        (true, 12 << 20, "open('data', 'wb').write(b'x' * (12 << 20))"),
        (true, 20 << 20, "open('data', 'r+b').write(b'x')"),
        (false, 20 << 20, "os.remove('data'); open('other', 'wb').write(b'x' * (20 << 20))"),
        (false, 20 << 20, "open('data', 'wb').write(b'x' * (20 << 20))"),
    ] {
        let disks = SmallDisks::mount(shares_disk);
        let site = &disks.site;
        let before = run_python(site, &format!("size = {size}; {CREATE}; {DIGEST}"));
        call(site, change);
        site.capsule(UNDO).ok();
        assert_eq!(run_python(site, DIGEST), before, "{change}");
    }
}

#[test]
fn an_undo_that_does_not_fit_changes_nothing_and_succeeds_once_there_is_space() {
    const LIST: &str =
        "import os; print(sorted((entry.name, entry.stat().st_size) for entry in os.scandir()), end='')";
    let disks = SmallDisks::mount(false);
    let site = &disks.site;
    let before = run_python(
        site,
        &format!("open('a', 'w').write('old'); open('data', 'wb').write(b'x' * (20 << 20)); {LIST}"),
    );
    call(site, "os.remove('data'); open('a', 'w').write('changed'); open('new', 'w').close()");
    let full = run_python(site, &format!("open('filler', 'wb').write(b'x' * (20 << 20)); {LIST}"));
    site.capsule(UNDO).fails(&["nothing is undone", "data", "its disk has"]);
    assert_eq!((run_python(site, LIST), changes(site).len()), (full, 1));
    run_python(site, "import os; os.remove('filler')");
    site.capsule(UNDO).ok();
    assert_eq!(run_python(site, LIST), before);
}

#[test]
fn an_error_at_any_rename_is_rolled_back() {
    let site = create_server_site("");
    for (path, size) in [("a", 10), ("b", 300_000), ("c", 300_000), ("d/a", 10), ("e/a", 10)] {
        site.write(path, "x".repeat(size));
    }
    let before = tree(&site);
    call(
        &site,
        "import shutil; open('a', 'w').write('1'); open('b', 'r+').write('2'); os.remove('c'); os.rename('d', 'f'); shutil.rmtree('e'); os.mkdir('g')",
    );
    let after = tree(&site);
    let failure_count = (1..).take_while(|index| {
        let inject = format!("inject=renameat2:error=EIO:when={index}");
        let mut strace = site.command("strace");
        let output =
            Ran::of(strace.args(["-f", "-o", "/dev/null", "-e", &inject]).arg(site.binary()).args(UNDO));
        assert_eq!(
            &tree(&site),
            if output.success { &before } else { &after },
            "rename {index}: {}",
            output.stderr
        );
        !output.success && output.fails(&["nothing is undone", "Input/output error"]).stdout.is_empty()
    });
    assert!(failure_count.count() >= 4);
}

#[test]
fn a_damaged_backup_is_refused_and_an_intact_one_is_restored() {
    for (size, change) in [
        (100, "open('data', 'w').write('new')"),
        (300_000, "open('data', 'w').write('new')"),
        (300_000, "os.remove('data')"),
    ] {
        let site = create_server_site("");
        site.write("data", "@".repeat(size));
        let before = tree(&site);
        call(&site, change);
        let after = tree(&site);
        let find_content = |path: PathBuf| {
            Some((fs::read(&path).ok()?.windows(50).position(|bytes| bytes == [b'@'; 50])?, path))
        };
        let (offset, path) = list_journal_files(&site).into_iter().find_map(find_content).unwrap();
        let write_byte = |byte| {
            let file = File::options().write(true).open(&path).unwrap();
            let mtime = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(&[byte], offset as u64 + 10).and_then(|()| file.set_modified(mtime)).unwrap();
        };
        write_byte(0);
        site.capsule(UNDO).fails(&["data", "is damaged"]);
        assert_eq!(tree(&site), after);
        write_byte(b'@');
        site.capsule(UNDO).ok();
        assert_eq!(tree(&site), before);
    }
}

#[test]
fn a_damaged_record_is_named_and_blocks_only_what_needs_it() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.fill(0),
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| *bytes.last_mut().unwrap() ^= 1,
    ];
    for damage in damages {
        let site = create_server_site("");
        site.capsule(&["call", "python", "code=os.mkdir('a')", "--workspace", "../outside"]).ok();
        call(&site, "os.mkdir('first')");
        let path = &list_journal_files(&site)[0];
        let mut bytes = fs::read(path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
        site.capsule(&["undo", "--since", "1h", "--yes"]).ok();

        let run_outside =
            |arguments: &[&str]| site.capsule(&[arguments, &["--workspace", "../outside"]].concat());
        run_outside(UNDO).fails(&["is unreadable"]);
        run_outside(&["call", "python", "code=os.mkdir('b')"]).ok();
        let listing = run_outside(&["changes"]).ok();
        assert!(listing.stdout.contains("created  b/") && listing.stderr.contains("is unreadable"));
        run_outside(&["undo", "--since", "1h", "--yes"]).fails(&["is unreadable"]);
        run_outside(UNDO).ok();
        assert_eq!(
            ["../outside/a", "../outside/b", "first"].map(|path| site.exists(path)),
            [true, false, false]
        );
    }
}

#[test]
fn holes_extended_attributes_and_hard_links_survive_for_an_ordinary_user() {
    let site = with_python(Site::run_by(Account::Ordinary), &WORKSPACE, "");
    let create = "import os; os.mkdir('d'); names = ['truncated', 'patched', 'deleted', 'linked', 'd/small']\n\
         for name in names:\n  with open(name, 'wb') as file: file.write(b'data'); file.truncate(10 if '/' in name else 100 << 20)\n\
         for name in names + ['d']: os.setxattr(name, 'user.tag', name.encode())\n\
         os.link('linked', 'link'); os.chmod('deleted', 0o444)";
    let describe = "import glob, os\n\
         for name in sorted(glob.glob('**', recursive=True)):\n  \
         s = os.stat(name); print(name, os.getxattr(name, 'user.tag'), s.st_blocks < 999, s.st_mode, s.st_nlink, s.st_size)";
    run_python(&site, create);
    let before = run_python(&site, describe);
    call(
        &site,
        "import shutil; open('truncated', 'w').close(); os.remove('deleted'); shutil.rmtree('d')\n\
         for name in ['patched', 'linked']: os.pwrite(os.open(name, os.O_WRONLY), b'x' * (4 << 20), 1 << 20)",
    );
    assert!(journal_bytes(&site) < 1 << 20);
    site.capsule(UNDO).ok();
    assert_eq!(run_python(&site, describe), before);
    assert!(fs::read(site.path("link")).unwrap()[4..].iter().all(|byte| *byte == 0));
}

#[test]
fn a_deleted_file_that_another_program_is_writing_is_copied() {
    let site = create_server_site("");
    site.write("data", "a".repeat(300_000));
    let program = HostProgram::start(&site, "file = open('data', 'r+')");
    let inode = site.path("data").metadata().unwrap().ino();
    call(&site, "os.remove('data')");
    assert!(list_journal_files(&site).iter().all(|path| path.metadata().unwrap().ino() != inode));
    drop(program);
    site.capsule(UNDO).ok();
    assert_eq!(site.read("data").len(), 300_000);
}

#[test]
fn an_undo_that_could_not_keep_what_it_removed_is_still_resumed() {
    let site = create_server_site("[settings]\nmaxUndoBytes = 1000000");
    site.write("data", "original");
    fs::hard_link(site.path("data"), site.path("link")).unwrap();
    let before = tree(&site);
    call(&site, "open('data', 'ab').write(b'x' * 2_000_000)");
    // It is killed after the truncation, for which it had no backup.
    let mut strace = site.command("strace");
    strace.args(["-f", "-o", "/dev/null", "-e", "inject=utimensat:signal=KILL:when=1"]);
    assert!(Ran::of(strace.arg(site.binary()).args(UNDO)).stderr.contains("too large to be taken back"));
    let stderr = site.capsule(UNDO).ok().stderr;
    assert!(
        stderr.contains("Finishing the interrupted undo") && !stderr.contains("To take that back"),
        "{stderr}"
    );
    assert_eq!(tree(&site), before);
}

#[test]
fn an_undo_is_taken_back_exactly_whichever_write_to_its_record_failed() {
    let context = create_server_site("");
    context.write("data", "original");
    let mut redo_count = 0;
    for write_index in 1..=14 {
        let mut strace = context.command("strace");
        strace.args([
            "-f",
            "-o",
            "/dev/null",
            "-e",
            &format!("inject=pwrite64:error=ENOSPC:when={write_index}"),
        ]);
        call(&context, &format!("open('data', 'w').write('version {write_index}')"));
        let before = tree(&context);
        let stderr = Ran::of(strace.arg(context.binary()).args(UNDO)).stderr;
        if let Some((_, id)) = stderr.trim_end().split_once("To take that back, run: capsule undo ") {
            context.capsule(&["undo", "--yes", id]).ok();
            assert_eq!(tree(&context), before, "write {write_index}");
            redo_count += 1;
        }
    }
    assert!(redo_count > 0);
}
