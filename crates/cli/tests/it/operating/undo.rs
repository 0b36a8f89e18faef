//! `changes` and `undo`, after calls of each kind of guest.

mod in_use;
mod restoring;
mod retention;
mod selection;
mod shutdown;

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::support::guests::repository;
use crate::support::python_server::{PYTHON, with_python};
use crate::support::session::Session;
use crate::support::shell_server::WORKSPACE;
use crate::support::site::{READ_WRITE, Ran, Site, rounds};
use crate::support::terminal::Terminal;
use crate::support::world::World;

/// Every path, with its mode, its content, its time and the first name of the same file.
pub fn tree(site: &Site) -> BTreeMap<PathBuf, String> {
    let (mut paths, mut next) = (vec![site.path("")], 0);
    while let Some(path) = paths.get(next).cloned() {
        paths.extend(
            (!path.is_symlink())
                .then(|| path.read_dir())
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.unwrap().path()),
        );
        next += 1;
    }
    paths.sort();
    let mut first_names = BTreeMap::new();
    let mut describe = |path: &Path| {
        let (about, name) =
            (path.symlink_metadata().unwrap(), path.strip_prefix(site.path("")).unwrap().to_owned());
        let content = about.is_file().then(|| {
            (
                about.len(),
                capsule_host::policy::Digest::of(fs::read(path).unwrap()).to_string(),
                about.modified().unwrap(),
            )
        });
        let first = first_names.entry(about.ino()).or_insert(name.clone());
        (name, format!("{:o} {content:?} {:?} {first:?}", about.mode(), path.read_link().ok()))
    };
    paths.iter().map(|path| describe(path)).collect()
}

fn changes(site: &Site) -> Vec<Value> {
    site.capsule(&["changes", "--format", "json"])
        .ok()
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn journal_bytes(site: &Site) -> u64 {
    Ran::of(site.command("du").args(["-sB1", "../state/undo"]))
        .stdout
        .split('\t')
        .next()
        .unwrap()
        .parse()
        .unwrap_or(0)
}

/// The files of the journal's records and backups, sorted by name.
fn list_journal_files(site: &Site) -> Vec<PathBuf> {
    let arguments = ["-type", "f", "-path", "*/undo/0*"];
    let listing = Ran::of(site.command("find").arg(site.path("../state/undo")).args(arguments)).stdout;
    std::collections::BTreeSet::from_iter(listing.lines().map(PathBuf::from)).into_iter().collect()
}

/// A site with the Python server, which can write the workspace. `policy` is appended to the policy.
fn create_server_site(policy: &str) -> Site {
    let site = with_python(Site::new(), &WORKSPACE, "");
    site.configure(policy);
    site
}

/// Runs Python outside any cell, and returns its output.
fn run_python(site: &Site, code: &str) -> String {
    Ran::of(site.as_account(PYTHON).args(["-c", code])).ok().stdout
}

/// A Python process outside any cell, which is killed when this is dropped.
struct HostProgram(Child);

impl HostProgram {
    /// Returns once `code` has run. The process then keeps its files open.
    fn start(site: &Site, code: &str) -> Self {
        Self::spawn(
            site.command(PYTHON).args(["-c", &format!("{code}\nprint('ready', flush=True); input()")]),
        )
    }

    fn spawn(command: &mut std::process::Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "ready");
        Self(child)
    }
}

impl Drop for HostProgram {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// A site whose workspace is on a 32 MiB tmpfs, in a mount namespace that only its commands enter.
struct SmallDisks {
    site: Site,
    _namespace: HostProgram,
}

impl SmallDisks {
    /// The state directory is on that tmpfs too if it `shares_disk`.
    fn mount(shares_disk: bool) -> Self {
        let mut site = Site::with_own_cache();
        let server = crate::support::python_server::write_server(&site, "python", "");
        let script = r#"exec 3< "$1"; mount -t tmpfs -o size=32m,mode=700 tmpfs "$0" && if [ "$2" ]; then
            mkdir "$0/workspace" "$0/python" && cat <&3 > "$1"; fi; echo ready; read -r _"#;
        let mut unshare = site.command("unshare");
        unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        let (mount_point, flag) =
            if shares_disk { (site.text("../"), "shared") } else { (site.text(""), "") };
        let namespace =
            HostProgram::spawn(unshare.args(["--mount", "sh", "-c", script, &mount_point, &server, flag]));
        site.enter(&namespace.0, &["--mount"]);
        Self { site: with_python(site, &WORKSPACE, ""), _namespace: namespace }
    }
}

#[test]
fn random_interleavings_are_restored_exactly_or_left_untouched() {
    let site = Site::new();
    let mut command = site.command("unshare");
    command.args(["--map-root-user", "--mount", PYTHON]).arg(repository("tests/undo/interleave.py"));
    let counts = Ran::of(command.arg(site.binary()).args(["0", &rounds(6, 400).to_string()])).json();
    eprintln!("{counts}");
    for kind in [
        "exact_undos",
        "refused_undos",
        "database_calls",
        "background_writes",
        "user_edits",
        "damaged_files",
        "full_disks",
        "killed_calls",
    ] {
        assert!(counts[kind].as_u64() > Some(0), "no {kind} in {counts}");
    }
}

/// The probe's steps, as a server's tool.
const SERVER_PROBE: &str = "
import shutil
def put(path, text, mode):
    with open(path, mode) as file: file.write(text)
STEPS = {'write': lambda p, t: put(p, t, 'w'), 'append': lambda p, t: put(p, t, 'a'), 'patch': lambda p, t: put(p, t, 'r+'),
    'truncate': lambda p, n: os.truncate(p, int(n)), 'touch': lambda p: os.utime(p, (1000, 1000)), 'mkdir': os.makedirs,
    'unlink': os.unlink, 'rmdir': os.rmdir, 'remove-tree': shutil.rmtree, 'rename': os.rename, 'link': os.link,
    'symlink': os.symlink, 'chmod': lambda p, m: os.chmod(p, int(m, 8))}
@tool
def probe(params):
    for name, *words in params['arguments']['steps']:
        try: STEPS[name](*words)
        except OSError: pass
    return text('[]')
";

fn fill(site: &Site) {
    fs::remove_dir_all(site.path("")).unwrap();
    _ = fs::remove_dir_all(site.path("../state/undo"));
    for (path, size) in [("a", 10), ("b", 70_000), ("d/a", 0), ("d/b", 300_000), ("d/e/a", 5), ("e/c", 1000)]
    {
        site.write(path, path.repeat(size));
    }
    fs::hard_link(site.path("a"), site.path("e/a")).unwrap();
    fs::set_permissions(site.path("e/c"), fs::Permissions::from_mode(0o750)).unwrap();
    site.symlink("d/b", "c");
}

fn random_steps(random: &mut fastrand::Rng, kind: &str) -> Value {
    let path = |random: &mut fastrand::Rng| {
        format!(
            "{}{}",
            random.choice(["", "", "", "d/", "d/", "e/", "d/e/"]).unwrap(),
            random.choice(["a", "b", "c", "d", "e", "f"]).unwrap()
        )
    };
    let step = |_| {
        let (one, other, text) =
            (path(random), path(random), random.alphabetic().to_string().repeat(random.usize(..300)));
        match random.u8(..15) {
            0 | 1 => json!(["write", one, text]),
            2 => json!(["append", one, text]),
            3 => json!(["truncate", one, random.u32(..100_000).to_string()]),
            4 => json!(["touch", one]),
            5 => json!(["mkdir", one]),
            6 => json!(["unlink", one]),
            7 => json!([random.choice(["rmdir", "remove-tree"]).unwrap(), one]),
            8 => json!(["link", one, other]),
            9 => json!(["symlink", other, one]),
            10 if kind != "wasm" => json!(["chmod", one, random.choice(["700", "755", "711"]).unwrap()]),
            11 if kind == "server" => json!(["patch", one, text]),
            _ => json!(["rename", one, other]),
        }
    };
    json!({ "steps": (0..40).map(step).collect::<Vec<_>>() })
}

fn random_changes_are_undone(site: &Site, kind: &str) {
    let (mut killed_calls, mut killed_undos) = (0, 0);
    for seed in 0..rounds(8, 300) {
        let mut random = fastrand::Rng::with_seed(seed);
        fill(site);
        let before = tree(site);
        for _ in 0..random.u8(1..3) {
            let mut call = site.program();
            call.args(["call", "probe", "--json", &random_steps(&mut random, kind).to_string()]);
            let records = || {
                site.path("../state/undo")
                    .read_dir()
                    .into_iter()
                    .flatten()
                    .flatten()
                    .flat_map(|entry| entry.metadata())
            };
            let written = || records().map(|record| record.len()).sum::<u64>();
            let (kill_at, mut call) = (
                written() + random.u64(1..3000),
                call.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
            );
            while seed % 2 == 1 && written() < kill_at && call.try_wait().unwrap().is_none() {
                std::thread::yield_now();
            }
            if seed % 2 == 1 {
                call.kill().unwrap();
            }
            killed_calls += u32::from(call.wait().unwrap().code().is_none());
        }
        let (after, undo) = (tree(site), ["undo", "--since", "1h", "--yes"]);
        if after == before {
            continue;
        }
        // The kill comes at one of the undo's own system calls, before or after a step is written down.
        let calls = random.choice(["pwrite64", "pwrite64", "renameat2,unlinkat,ftruncate"]).unwrap();
        let inject = format!(
            "inject={calls}:signal=KILL:when={}",
            random.u8(1..if calls == "pwrite64" { 40 } else { 5 })
        );
        let mut first = Ran::of(
            site.command("strace")
                .args(["-f", "-o", "/dev/null", "-e", &inject])
                .arg(site.binary())
                .args(undo),
        );
        if !first.success {
            assert!(!first.stderr.contains("error:"), "{kind}, seed {seed}: {}", first.stderr);
            killed_undos += 1;
            first = site.capsule(&undo);
            assert!(
                first.success || first.stderr.contains("nothing to undo"),
                "{kind}, seed {seed}: {}",
                first.stderr
            );
        }
        assert_eq!(tree(site), before, "{kind}, seed {seed}: {}", first.stderr);
        site.capsule(&["undo", changes(site).last().unwrap()["id"].as_str().unwrap(), "--yes"]).ok();
        assert_eq!(tree(site), after, "{kind}, seed {seed}: the undo of the undo");
    }
    assert!(
        killed_calls > 0 && killed_undos > 0,
        "{killed_calls} calls and {killed_undos} undos were killed"
    );
}

#[test]
fn a_components_random_changes_are_undone_across_kills() {
    random_changes_are_undone(&Site::with_probe(READ_WRITE), "wasm");
}

#[test]
fn a_node_guests_random_changes_are_undone_across_kills() {
    random_changes_are_undone(&Site::with_node_probe(READ_WRITE), "node");
}

#[test]
fn a_servers_random_changes_are_undone_across_kills() {
    random_changes_are_undone(&with_python(Site::new(), &WORKSPACE, SERVER_PROBE), "server");
}

#[test]
fn a_call_that_was_killed_in_mid_step_is_undone_with_the_next_one() {
    let (site, append) =
        (Site::with_probe(READ_WRITE), ["call", "probe", r#"steps=[["append","a","more"]]"#]);
    let mut killed_after_the_change = 0;
    for write in 1..10 {
        fill(&site);
        let (before, inject) = (tree(&site), format!("inject=pwrite64:signal=KILL:when={write}"));
        let mut strace = site.command("strace");
        let ran =
            Ran::of(strace.args(["-f", "-o", "/dev/null", "-e", &inject]).arg(site.binary()).args(append));
        killed_after_the_change += u32::from(!ran.success && tree(&site) != before);
        site.capsule(&append).ok();
        site.capsule(&["undo", "--since", "1h", "--yes"]).ok();
        assert_eq!(tree(&site), before, "killed at write {write}");
    }
    assert!(killed_after_the_change > 0);
}

#[test]
fn a_later_change_is_named_and_nothing_is_undone() {
    let site = Site::with_probe(READ_WRITE);
    site.write("kept", "one\ntwo\n");
    site.write("gone", "old");
    site.probe(&[&["write", "kept", "one\n\x1b[2J\n"], &["unlink", "gone"], &["mkdir", "new"]]).ok();
    let listed = site.capsule(&["changes", "--diff"]).ok().stdout;
    for line in [
        "probe: probe",
        "  deleted  gone",
        "  modified kept",
        "    -two",
        "    +\\u{1b}[2J",
        "  created  new/",
    ] {
        assert!(listed.contains(line), "{line} in {listed}");
    }
    for (path, conflict) in [
        ("kept", "has been changed since"),
        ("gone", "has been created since"),
        ("new/mine", "has been added since"),
    ] {
        let old = fs::read(site.path(path));
        site.write(path, "the user's");
        let now = tree(&site);
        site.capsule(&["undo", "--yes"]).fails(&[path, conflict]);
        assert_eq!(tree(&site), now);
        old.map_or_else(|_| fs::remove_file(site.path(path)), |old| fs::write(site.path(path), old)).unwrap();
    }
    assert!(site.capsule(&["undo", "--dry-run"]).ok().stdout.contains("recreate gone"));
    site.capsule(&["undo"]).fails(&["pass --yes"]);
    site.capsule(&["undo", "--yes", "--workspace", "../outside"]).fails(&["nothing to undo"]);
    let mut terminal = Terminal::start(&site, &["undo"]);
    terminal.answer("Undo it? [y/N]", "y");
    terminal.finish();
    assert_eq!(
        (site.read("kept"), site.read("gone"), site.exists("new")),
        ("one\ntwo\n".into(), "old".into(), false)
    );
    assert_eq!(
        site.audit(&["--area", "fs"]).iter().filter(|record| record["operation"] == "undo").count(),
        1
    );
}

#[test]
fn the_journal_is_private_and_keeps_only_what_a_change_destroys() {
    let site = Site::with_probe(&READ_WRITE.replace("']", "', 'data://']"));
    site.write("large", vec![1; 2_000_000]);
    site.probe(&[&["append", "large", "more"], &["write", "/capsule-data/own", "x"]]).ok();
    assert!(journal_bytes(&site) < 20_000 && changes(&site)[0]["files"].as_array().unwrap().len() == 1);
    assert_eq!(site.path("../state/undo").metadata().unwrap().mode() & 0o777, 0o700);
    site.capsule(&["undo", "--yes"]).ok();
    assert_eq!(site.read("large").len(), 2_000_000);
}

#[test]
fn what_moves_between_the_workspace_and_a_capsules_own_folder_is_undone() {
    let site = Site::with_probe(&READ_WRITE.replace("']", "', 'data://']"));
    fill(&site);
    let before = tree(&site);
    site.expect(&[
        (&["rename", "d", "/capsule-data/d"], "ok"),
        (&["write", "/capsule-data/d/b", "spoilt"], "ok"),
        (&["rename", "/capsule-data/d/e", "f"], "ok"),
        (&["rename", "/capsule-data/d/b", "b"], "ok"),
    ]);
    assert_ne!(site.probe(&[&["link", "e/c", "/capsule-data/c"]]).json()[0], "ok");
    site.capsule(&["undo", "--yes"]).ok();
    assert_eq!(tree(&site), before);
}

#[test]
fn overlapping_calls_are_undone_together_and_the_network_is_said_to_stay() {
    let world = World::around(Site::new(), "");
    let flags = [&WORKSPACE[..], &["--net", "api.example.test"]].concat();
    crate::support::python_server::add_python(&world, "python", &flags, "").ok();
    let mut session = Session::start(&world);
    session.python("open('first', 'w').close()");
    let both = [
        "import time; time.sleep(1); open('a', 'w').close()",
        "import urllib.request as r; r.urlopen('https://api.example.test/'); open('b', 'w').close()",
    ];
    for id in both.map(|code| session.start_python(code)) {
        session.answer(id);
    }
    let all = changes(&world);
    assert_eq!(
        (all.len(), &all[1]["calls"], &all[0]["usedNetwork"]),
        (2, &json!(["python", "python"]), &json!(false))
    );
    assert!(world.capsule(&["undo", "--yes"]).ok().stderr.contains("NOTHING THAT WAS SENT IS UNDONE"));
    assert_eq!(["first", "a", "b"].map(|path| world.exists(path)), [true, false, false]);
}

#[test]
fn a_commit_is_undone_and_its_objects_stay() {
    let site = with_python(Site::new(), &[&WORKSPACE[..], &crate::capabilities::git::GIT].concat(), "");
    let git = |words: &str| Ran::of(site.command("sh").args(["-c", words])).ok().stdout;
    git(
        "git init -q && git config user.name a && git config user.email a@example.test && echo a >a && git add a && git commit -qm first",
    );
    let mut session = Session::start(&site);
    assert_eq!(session.python("result = os.system('echo b >a && git commit -qam second')"), "0");
    let second = git("git rev-parse HEAD");
    site.capsule(&["undo", "--yes"]).ok();
    assert_eq!(
        git(&format!(
            "git log --format=%s; git status --short; git fsck --no-dangling; git cat-file -t {second}"
        )),
        "first\ncommit\n"
    );
}
