//! Each limit: a guest under it works, and one over it gets an error that names it.

use std::net::TcpListener;

use crate::support::guests::{PROBE, handmade};
use crate::support::session::Session;
use crate::support::site::{READ_WRITE, Site};

#[test]
fn a_guest_over_a_limit_is_stopped() {
    let denied: &[&str] = &["read", "../outside/canary"];
    for (limit, under, over) in [
        ("callTimeoutMs = 2000", vec![&["sleep", "10"][..]], vec![&["spin"][..]]),
        ("callTimeoutMs = 2000", vec![], vec![&["sleep", "60000"]]),
        ("maxMemoryMb = 32", vec![&["allocate", "24"]], vec![&["allocate", "40"]]),
        ("maxHandles = 64", vec![&["hold", "file", "50"]], vec![&["hold", "file", "70"]]),
        ("maxStderrBytes = 1000", vec![&["print", "123456789", "100"]], vec![&["print", "123456789", "101"]]),
        ("maxFrameBytes = 10000", vec![&["repeat", "a", "9996"]], vec![&["repeat", "a", "9997"]]),
        ("maxFrameBytes = 10000", vec![], vec![&["repeat", "a", "50000000"]]),
        ("maxDenials = 3", vec![denied; 3], vec![denied; 5]),
    ] {
        let site = Site::with_probe(READ_WRITE);
        site.write("file", "");
        site.configure(&format!("[capsules.probe.limits]\n{limit}"));
        site.probe(&under).ok();
        let name = limit.split(' ').next().unwrap();
        site.probe(&over).fails(&[name]);
        assert!(site.audit(&["--outcome", "failed"])[0]["detail"].as_str().unwrap().contains(name));
    }
}

#[test]
fn writes_are_bounded() {
    let site = Site::with_probe(READ_WRITE);
    site.configure("[limits]\nmaxWriteBytes = 10\nmaxCreatedFiles = 2");
    site.expect(&[
        (&["write", "a", "12345"], "ok"),
        (&["truncate", "a", "11"], "ENOSPC"),
        (&["append", "a", "67890"], "ok"),
        (&["append", "a", "!"], "ENOSPC|EIO"),
        (&["mkdir", "b"], "ok"),
        (&["mkdir", "c"], "ENOSPC"),
    ]);
    site.denied(&["maxWriteBytes"]);
    site.denied(&["maxCreatedFiles"]);
}

#[test]
fn memories_and_tables_count_together() {
    let grow = |what: &str| format!("(if (i32.eq ({what}) (i32.const -1)) (then unreachable))");
    let memories = |pages| {
        ["$a", "$b"].map(|memory| grow(&format!("memory.grow {memory} (i32.const {pages})"))).concat()
    };
    let tables = |size| {
        ["$c", "$d"]
            .map(|table| grow(&format!("table.grow {table} (ref.null func) (i32.const {size})")))
            .concat()
    };
    for (body, limit) in [
        (memories(7), None),
        (memories(8), Some("maxMemoryMb")),
        (tables(50), None),
        (tables(51), Some("maxTableElements")),
    ] {
        let site = Site::new();
        site.configure("[limits]\nmaxMemoryMb = 1\nmaxTableElements = 100");
        let guest = handmade(
            r#"{"type":"object"}"#,
            "(memory $a 0) (memory $b 0) (table $c 0 funcref) (table $d 0 funcref)",
            &body,
        );
        let ran = site.capsule(&["run", &site.author("probe", "probe", &guest, ""), "probe", "--yes"]);
        match limit {
            None => ran.ok(),
            Some(limit) => ran.fails(&[limit]),
        };
    }
}

#[test]
fn admission_is_bounded() {
    let spinning =
        handmade(r#"{"type":"object"}"#, "(func $start (loop $again (br $again))) (start $start)", "");
    for (limit, artifact) in [
        ("maxManifestBytes = 100", &*PROBE),
        ("maxArtifactBytes = 1000", &PROBE),
        ("compileTimeoutMs = 1", &PROBE),
        ("maxCompileMemoryMb = 12", &PROBE),
        ("maxContributions = 1", &PROBE),
        ("startupTimeoutMs = 200", &spinning),
    ] {
        let site = Site::with_own_cache();
        site.configure(&format!("[limits]\n{limit}"));
        site.capsule(&["add", &site.author("probe", "probe", artifact, ""), "--yes"])
            .fails(&[limit.split(' ').next().unwrap()]);
    }
}

#[test]
fn oversized_arguments_are_refused() {
    let site = Site::with_probe("");
    site.configure("[limits]\nmaxFrameBytes = 1000");
    site.probe(&[&["return", &"a".repeat(900)]]).ok();
    site.probe(&[&["return", &"a".repeat(1000)]]).fails(&["arguments", "maxFrameBytes"]);
}

#[test]
fn a_crash_reports_the_guests_last_words() {
    Site::with_probe("").probe(&[&["crash", "out of cheese"]]).fails(&["crashed", "out of cheese"]);
}

#[test]
fn what_a_guest_prints_stays_out_of_its_result() {
    let site = Site::with_probe("");
    let ran = site.probe_with(&["-v"], &[&["print", "noise\x1b", "1"], &["return", "text"]]).ok();
    assert!(ran.stdout == "text\n" && ran.stderr.contains(r"noise\u{1b}"), "{ran:?}");
}

#[test]
fn a_guest_has_no_sockets() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    Site::with_probe("").expect(&[(&["connect", &listener.local_addr().unwrap().to_string()], "EACCES")]);
    assert!(listener.accept().is_err());
}

#[test]
fn cells_work_without_address_space_for_the_pool() {
    let mut site = Site::with_probe("");
    site.wrapper = ["prlimit", "--as=16000000000"].map(String::from).into();
    assert!(site.capsule(&["doctor"]).stdout.contains("on demand"));
    assert_eq!(Session::start(&site).probe(&[&["count"], &["allocate", "64"]]).unwrap(), r#"[1,"ok"]"#);
}
