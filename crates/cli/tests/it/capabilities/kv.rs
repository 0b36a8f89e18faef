//! Key-value stores.

use serde_json::json;

use crate::support::session::Session;
use crate::support::site::Site;

const OWN: &str = "[capabilities]\nkv = ['self']";

#[test]
fn a_store_gets_sets_deletes_lists_and_swaps() {
    for site in Site::with_each_probe(OWN) {
        site.expect(&[
            (&["kv-get", "self", "a/1"], "absent"),
            (&["kv-set", "self", "a/1", r#"{"x":[1,"é"]}"#], "ok"),
            (&["kv-set", "self", "a/2", r#""text""#], "ok"),
            (&["kv-set", "self", "a%", "3"], "ok"),
            (&["kv-set", "self", "b'; DROP TABLE entries; --", "false"], "ok"),
            (&["kv-list", "self", "a/"], "a/1 a/2"),
            (&["kv-list", "self", "a%"], "a%"),
            (&["kv-swap", "self", "a/2", r#""other""#, "1"], "false"),
            (&["kv-swap", "self", "a/2", "null", "1"], "false"),
            (&["kv-swap", "self", "a/2", r#""text""#, "null"], "true"),
            (&["kv-swap", "self", "a/2", "null", "2"], "true"),
            (&["kv-delete", "self", "a%"], "ok"),
            (&["kv-get", "team", "a/1"], "EACCES"),
            (&["kv-get", "self", &"k".repeat(1025)], "EINVAL"),
        ]);
        site.expect(&[
            (&["kv-get", "self", "a/1"], r#"{"x":[1,"é"]}"#),
            (&["kv-list", "self", "a"], "a/1 a/2"),
        ]);
        site.denied(&["kv", "team"]);
        let listed = site.probe(&[&["kv-fill", "self", "1100"], &["kv-list", "self", ""]]).json();
        assert_eq!(
            listed[1].as_str().unwrap().split(' ').filter(|key| key.parse::<u32>().is_ok()).count(),
            1100
        );
    }
}

#[test]
fn stores_are_separate_for_each_capsule_and_principal_unless_shared() {
    for site in Site::with_each_probe("[capabilities]\nkv = ['self', 'team']") {
        let other =
            site.author("other", "other", site.probe_artifact(), "[capabilities]\nkv = ['self', 'team']");
        site.capsule(&["add", &other, "--yes", "--prefix", "other"]).ok();
        site.expect(&[(&["kv-set", "self", "a", "1"], "ok"), (&["kv-set", "team", "a", "2"], "ok")]);
        let steps = r#"steps=[["kv-get","self","a"],["kv-get","team","a"]]"#;
        assert_eq!(site.capsule(&["call", "probe", steps]).json(), json!([1, 2]));
        assert_eq!(site.capsule(&["call", "other_probe", steps]).json(), json!(["absent", 2]));
        assert_eq!(
            site.capsule(&["call", "probe", steps, "--principal", "bob"]).json(),
            json!(["absent", "absent"])
        );
        assert_eq!(
            site.capsule(&["run", "../probe", "probe", steps, "--yes"]).json(),
            json!(["absent", "absent"])
        );
    }
}

#[test]
fn a_quota_refuses_a_write_whole() {
    for site in Site::with_each_probe(OWN) {
        site.configure("[limits]\nmaxKvBytes = 200");
        let text = |length| format!("\"{}\"", "x".repeat(length));
        site.expect(&[
            (&["kv-set", "self", "a", &text(133)], "ok"),
            (&["kv-set", "self", "a", &text(134)], "ENOSPC"),
            (&["kv-set", "self", "b", "1"], "ENOSPC"),
            (&["kv-get", "self", "a"], &"x".repeat(133)),
            (&["kv-set", "self", "a", "1"], "ok"),
            (&["kv-set", "self", "b", "1"], "ok"),
        ]);
    }
}

#[test]
fn processes_share_a_store_safely_and_writes_survive_a_kill() {
    for site in Site::with_each_probe(OWN) {
        std::thread::scope(|threads| {
            (0..4).for_each(|_| _ = threads.spawn(|| site.expect(&[(&["kv-add", "self", "n", "50"], "ok")])))
        });
        for round in 1..=3 {
            let mut session = Session::start(&site);
            session.probe(&[&["kv-add", "self", "n", "1"]]).unwrap();
            session.start_probe(&[&["kv-fill", "self", "100000"]]);
            drop(session);
            site.expect(&[(&["kv-get", "self", "n"], &(200 + round).to_string())]);
        }
    }
}

#[test]
fn a_running_host_notices_a_purge() {
    let site = Site::with_probe(OWN);
    let mut session = Session::start(&site);
    session.probe(&[&["kv-set", "self", "old", "1"]]).unwrap();
    site.capsule(&["remove", "probe", "--purge"]).ok();
    site.install(OWN);
    assert_eq!(
        session.probe(&[&["kv-set", "self", "new", "1"], &["kv-list", "self", ""]]).unwrap(),
        r#"["ok","new"]"#
    );
    site.expect(&[(&["kv-list", "self", ""], "new")]);
}
