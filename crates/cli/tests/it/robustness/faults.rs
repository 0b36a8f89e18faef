//! Kills, full and read-only disks, damaged files and clients that vanish.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::Instant;

use serde_json::{Value, json};

use crate::support::guests::handmade;
use crate::support::http_server::{HttpServer, Request, issue};
use crate::support::processes::{descendants, eventually};
use crate::support::session::Session;
use crate::support::site::{Ran, Site, rounds};

const GRANTS: &str =
    "[capabilities]\nfs_read = ['cwd://']\nfs_write = ['cwd://']\nkv = ['self']\nidentity = ['resolve']";

/// What the commands that are killed change.
#[derive(Debug, Clone, PartialEq)]
struct Facts {
    /// The version of the capsule `other`, if it is installed.
    version: Option<u64>,
    can_write: bool,
    stored: u64,
}

/// Reads the facts, and fails unless all that is installed is whole.
fn facts(site: &Site) -> Facts {
    let listed = site.capsule(&["list", "--format", "json"]).json();
    assert!(listed.as_array().unwrap().iter().all(|capsule| capsule["status"] == "active"), "{listed}");
    let shown = site.capsule(&["show", "other", "--format", "json"]);
    assert_eq!(site.capsule(&["call", "other_probe"]).success, shown.success);
    let seen = site.probe(&[&["write", "file", "text"], &["kv-get", "self", "n"]]).json();
    Facts {
        version: shown.success.then(|| {
            shown.json()["descriptors"]["tools"][0]["parameters"]["maxProperties"].as_u64().unwrap()
        }),
        can_write: seen[0] == "ok",
        stored: seen[1].as_u64().unwrap_or(0),
    }
}

fn write_other(site: &Site, version: u64) -> String {
    site.author(
        "other",
        "other",
        &handmade(&json!({ "type": "object", "maxProperties": version }).to_string(), "", ""),
        "",
    )
}

#[test]
fn a_kill_at_any_point_loses_nothing_acknowledged_and_leaves_nothing_half_done() {
    let site = Site::with_probe(GRANTS);
    let (mut known, mut random, mut lengths) =
        (facts(&site), fastrand::Rng::with_seed(1), std::collections::HashMap::new());
    let (mut kills, mut acknowledged, mut done_anyway) = (0, 0, 0);
    for round in 1.. {
        let mut wanted = known.clone();
        let line = match (round % 5, known.version) {
            (0 | 1, None) | (1, _) => {
                format!("add {} --yes --prefix other", write_other(&site, *wanted.version.insert(round)))
            }
            (0, _) => {
                wanted.version = None;
                "remove other".into()
            }
            (2, _) => {
                wanted.can_write ^= true;
                format!("{} probe --fs-write cwd://", if wanted.can_write { "grant" } else { "revoke" })
            }
            (3, _) => {
                wanted.stored = round;
                format!(r#"call probe steps=[["kv-set","self","n","{round}"]]"#)
            }
            _ => r#"call probe steps=[["read-often","file","500"]]"#.into(),
        };
        let (kind, start) = (line.chars().take(24).collect::<String>(), Instant::now());
        let mut command =
            site.program().args(line.split(' ')).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        // The first of each kind runs to its end, to learn how long that takes.
        if let Some(length) = lengths.get(&kind) {
            std::thread::sleep(std::time::Duration::mul_f64(*length, random.f64() * 1.1));
            command.kill().unwrap();
        }
        let (code, took, now) = (command.wait().unwrap().code(), start.elapsed(), facts(&site));
        if code.is_some() {
            assert_eq!((code, &now), (Some(0), &wanted), "{line}");
            lengths.entry(kind).or_insert(took);
            acknowledged += 1;
        } else {
            assert!(now == wanted || now == known, "{line} left {now:?} after {known:?}");
            (kills, done_anyway) = (kills + 1, done_anyway + u64::from(now != known));
        }
        known = now;
        if kills == rounds(15, 500) {
            break;
        }
    }
    site.capsule(&["audit", "--verify"]).ok();
    println!("{kills} kills, {done_anyway} of them after the change; {acknowledged} commands ended first");
}

/// A site whose state is on a small file system, in a mount namespace of its own.
struct SmallDisk {
    site: Site,
    holder: Child,
}

impl SmallDisk {
    fn new() -> Self {
        let (mut site, is_root) = (Site::with_own_cache(), rustix::process::geteuid().is_root());
        let mut holder = site.command("unshare");
        holder.args((!is_root).then_some("--map-root-user"));
        holder.args([
            "--mount",
            "sh",
            "-ec",
            "mount -t tmpfs -o size=16m none ../state; echo ready; exec cat",
        ]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(holder.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(), "ready");
        site.enter(&holder, &["--mount"]);
        site.install(GRANTS);
        site.expect(&[(&["kv-set", "self", "n", "7"], "ok")]);
        Self { site, holder }
    }

    fn shell(&self, line: &str) {
        Ran::of(self.site.as_account("sh").args(["-c", line])).ok();
    }

    /// Asserts that nothing can be changed after `spoil`, and that all is as it was after `mend`.
    fn assert_survives(mut self, spoil: &str, cause: &str, mend: &str) {
        let (site, before) = (&self.site, facts(&self.site));
        self.shell(spoil);
        // The log's last page may have room for a few more records.
        assert!((0..30).any(|_| !site.probe(&[]).success));
        site.probe(&[&["write", "unaudited", ""]]).fails(&["audit", cause]);
        site.capsule(&["add", &write_other(site, 1), "--yes", "--prefix", "other"]).fails(&[cause]);
        site.capsule(&["revoke", "probe", "--all"]).fails(&[cause]);
        site.capsule(&["list"]).ok();
        self.shell(mend);
        assert_eq!((facts(site), site.exists("unaudited")), (before, false));
        site.capsule(&["audit", "--verify"]).ok();
        drop(self.holder.stdin.take());
        self.holder.wait().unwrap();
    }
}

#[test]
fn a_full_disk_refuses_effects_and_loses_nothing() {
    SmallDisk::new().assert_survives(
        "! cat /dev/zero >../state/filler",
        "No space left",
        "rm ../state/filler",
    );
}

#[test]
fn a_read_only_state_folder_refuses_effects_and_loses_nothing() {
    let remount = |mode| format!("mount -o remount,bind,{mode} ../state");
    SmallDisk::new().assert_survives(&remount("ro"), "Read-only", &remount("rw"));
}

#[test]
fn a_damaged_database_is_named_and_left_as_it_is() {
    let site = Site::with_probe(GRANTS);
    site.capsule(&["identity", "create-user", "alice"]).ok();
    site.expect(&[(&["kv-set", "self", "n", "7"], "ok")]);
    let found = Ran::of(site.command("find").args([&site.text("../state"), "-name", "*.sqlite"])).ok().stdout;
    assert_eq!(found.lines().count(), 2, "{found}");
    for path in found.lines() {
        let step: &[&str] = if path.ends_with("identities.sqlite") {
            &["resolve", "a", "b"]
        } else {
            &["kv-set", "self", "n", "8"]
        };
        let whole = fs::read(path).unwrap();
        let pages = whole.iter().enumerate().map(|(at, byte)| if at < 4096 { *byte } else { 0xff });
        for damaged in [b"text".repeat(2000), pages.collect(), whole[..5000].to_vec()] {
            fs::write(path, &damaged).unwrap();
            site.probe(&[step, &["fail", "the step failed"]]).fails(&[path]);
            assert!(fs::read(path).unwrap() == damaged, "{path} was overwritten");
        }
        fs::write(path, whole).unwrap();
    }
    site.expect(&[(&["kv-get", "self", "n"], "7"), (&["resolve", "a", "b"], "nobody")]);
}

#[test]
fn a_client_that_vanishes_takes_its_call_with_it() {
    for site in Site::with_each_probe(GRANTS) {
        site.configure("[limits]\nmaxSpareCells = 0\ncallTimeoutMs = 600000");
        let steps: &[&[&str]] = &[&["write", "begun", ""], &["spin"]];
        let cancelled = || {
            site.audit(&["--outcome", "failed"])
                .iter()
                .filter(|record: &&Value| record["detail"] == "cancelled")
                .count()
        };
        let begun = || eventually(|| fs::remove_file(site.path("begun")).is_ok());

        let (token, server) = (issue(&site, "default"), HttpServer::start(&site, &[]));
        let wire = server.open(&Request::stateless(
            &token,
            "tools/call",
            json!({ "name": "probe", "arguments": { "steps": steps } }),
        ));
        begun();
        drop(wire);
        eventually(|| cancelled() == 1 && descendants(server.process.id()).is_empty());

        let mut session = Session::start(&site);
        session.start_probe(steps);
        begun();
        drop(session.server.stdin.take());
        assert!(session.server.wait().unwrap().success());
        assert_eq!(cancelled(), 2);
    }
}
