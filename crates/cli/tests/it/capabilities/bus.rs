//! Publishing, subscriptions and handlers.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use crate::serving::stdio::{Serving, variable};
use crate::support::processes::eventually;
use crate::support::session::Session;
use crate::support::site::{Ran, Site};

const PUBLISHER: &str = "[publish]\n'a.*' = {}";
const LISTENER: &str = "[capabilities]\nkv = ['self']\n[subscribe]\n'a.*' = { handler = 'note' }\n";

#[test]
fn the_keys_of_the_two_tables_are_the_whole_acl() {
    let tables = "[publish]\n'myapp.v1.result' = { wit = 'result-payload' }\n'foo.v1.*' = {}\n\
                  [subscribe]\n'llm.v1.response' = { wit = 'opaque' }\n'foo.v1.*' = {}";
    for site in Site::with_each_probe(tables) {
        site.expect(&[
            (&["publish", "myapp.v1.result", "1"], "0 0"),
            (&["publish", "myapp.v1.internal", "1"], "EACCES"),
            (&["publish", "foo.v1.event", "1"], "0 0"),
            (&["publish", "foo.v1.a.b", "1"], "EACCES"),
            (&["publish", "foo.v1", "1"], "EACCES"),
            (&["publish", "llm.v1.response", "1"], "EACCES"),
            (&["publish", "foo.v1.", "1"], "EINVAL"),
            (&["publish", "foo..event", "1"], "EINVAL"),
            (&["publish", "foo.v1.*", "1"], "EINVAL"),
            (&["subscribe", "llm.v1.response"], "1"),
            (&["subscribe", "llm.v1.*"], "EACCES"),
            (&["subscribe", "foo.*.event"], "EACCES"),
            (&["subscribe", "myapp.v1.result"], "EACCES"),
            (&["subscribe", "foo..*"], "EINVAL"),
            (&["subscribe", "foo.v1.*"], "2"),
            (&["subscribe", "foo.v1.two"], "3"),
            (&["receive", "0"], "timeout"),
            (&["receive", "0", "1"], "timeout"),
            (&["publish", "foo.v1.one", r#"{"sender":"forged"}"#], "1 0"),
            (&["publish", "foo.v1.two", "2"], "2 0"),
            (&["receive", "1000", "3"], "3 foo.v1.two 2 probe default 0"),
            (&["receive", "1000"], r#"2 foo.v1.one {"sender":"forged"} probe default 0"#),
            (&["close", "2"], "ok"),
            (&["publish", "foo.v1.one", "1"], "0 0"),
            (&["receive", "10"], "timeout"),
            (&["publish", "foo.v1.one", "1", "bob"], "EACCES"),
            (&["subscribe", "foo.v1.*", "bob"], "EACCES"),
        ]);
        let [allowed, denied] = ["allowed", "denied"];
        site.audited(
            "ipc",
            &[
                ("publish", allowed),
                ("publish", denied),
                ("publish-as", denied),
                ("subscribe", allowed),
                ("subscribe", denied),
                ("subscription.poll", allowed),
                ("subscription.recv", allowed),
            ],
        );
        site.capsule(&["revoke", "probe", "--all"]).ok();
        site.expect(&[
            (&["publish", "myapp.v1.result", "1"], "EACCES"),
            (&["subscribe", "foo.v1.*"], "EACCES"),
        ]);
    }
}

#[test]
fn a_manifest_with_an_empty_segment_or_a_missing_handler_is_refused() {
    for site in Site::each_engine() {
        for (rest, cause) in [
            ("[publish]\n'a..b' = {}", "empty segment"),
            ("[subscribe]\n'a.b' = { handler = 'absent' }", "`absent`"),
        ] {
            site.capsule(&["add", &site.author("probe", "probe", site.probe_artifact(), rest), "--yes"])
                .fails(&[cause]);
        }
    }
}

#[test]
fn handlers_run_in_order_in_fresh_cells_as_the_publishers_principal() {
    for site in Site::with_each_probe(PUBLISHER) {
        site.install_as("listener", LISTENER, &[]);
        let count = r#"[["count"]]"#;
        let steps: [&[&str]; 3] = [
            &["publish", "a.1", r#"[["sleep","200"],["count"]]"#],
            &["publish", "a.2", count],
            &["publish", "a.3", count],
        ];
        assert_eq!(site.probe_with(&["--principal", "alice"], &steps).json(), json!(["1 0", "1 0", "1 0"]));
        assert_eq!(
            site.notes("listener_probe", "alice"),
            [r#"a.1 probe alice ["ok",1]"#, "a.2 probe alice [1]", "a.3 probe alice [1]"]
        );

        // A failed call and a trial finish their events too, and a trial is not taken for the real one.
        site.probe(&[&["publish", "a.failed", "0"], &["fail", "oops"]]).fails(&["oops"]);
        site.capsule(&["run", "../probe", "probe", r#"steps=[["publish","a.tried","0"]]"#, "--yes"]).ok();
        site.capsule(&["publish", "a.told", "{}"]).ok();
        assert_eq!(
            site.notes("listener_probe", "default"),
            ["a.failed probe default []", "a.tried trial:probe default []", "a.told @operator default []"]
        );
        site.capsule(&["call", "handler:note"]).fails(&["no tool named"]);
    }
}

#[test]
fn a_handler_gets_only_what_is_granted_and_its_failure_stops_nothing() {
    for site in Site::with_each_probe(PUBLISHER) {
        site.install_as("listener", LISTENER, &["--subscribe", "a.granted", "--only-for", "default"]);
        let ran = site.probe(&[
            &["publish", "a.granted", r#"[["crash","now"]]"#],
            &["publish", "a.other", "0"],
            &["publish", "a.granted", "0"],
        ]);
        assert!(ran.stderr.contains("listener failed to handle a.granted"), "{ran:?}");
        assert_eq!(ran.json(), json!(["1 0", "0 0", "1 0"]));
        assert_eq!(site.notes("listener_probe", "default"), ["a.granted probe default []"]);
        assert_eq!(
            site.probe_with(&["--principal", "bob"], &[&["publish", "a.granted", "0"]]).json(),
            json!(["0 0"])
        );
    }
}

#[test]
fn a_revocation_reaches_an_event_that_is_still_queued() {
    let site = Site::with_probe(PUBLISHER);
    site.install_as("listener", &LISTENER.replace("kv =", "net_bind = ['x']\nkv ="), &[]);
    let mut session = Session::start(&site);
    session
        .probe(&[
            &["publish", "a.first", r#"[["listen"],["receive","60000"]]"#],
            &["publish", "a.second", "0"],
        ])
        .unwrap();
    eventually(|| site.exists("../state/sockets/listener.sock"));
    site.capsule(&["revoke", "listener", "--subscribe", "a.*"]).ok();
    eventually(|| {
        site.capsule(&["audit", "--outcome", "failed"]).stdout.contains("its subscription has ended")
    });
    // The revocation has ended the running handler too.
    assert_eq!(site.notes("listener_probe", "default"), [""; 0]);
}

#[test]
fn overflow_is_reported_to_both_ends_and_to_the_operator() {
    for site in Site::with_each_probe(&format!("{PUBLISHER}\n[subscribe]\n'a.own' = {{}}")) {
        site.install_as("listener", &LISTENER.replace("a.*", "a.slow"), &[]);
        site.configure("[limits]\nmaxQueuedEvents = 2\nmaxEventBytes = 40\nmaxQueuedEventBytes = 60");
        let (slow, text) = (r#"[["sleep","1500"]]"#, |length| format!("\"{}\"", "x".repeat(length)));
        site.expect(&[
            (&["subscribe", "a.own"], "1"),
            (&["publish", "a.own", "1"], "1 0"),
            (&["publish", "a.own", "2"], "1 0"),
            (&["publish", "a.own", "3"], "0 1"),
            (&["receive", "0"], "1 a.own 1 probe default 1"),
            (&["receive", "0"], "1 a.own 2 probe default 0"),
            (&["publish", "a.own", &text(39)], "ENOSPC"),
            (&["publish", "a.own", &text(38)], "1 0"),
            (&["publish", "a.own", &text(38)], "0 1"),
        ]);
        let ran = site.probe(&[
            &["publish", "a.slow", slow],
            &["publish", "a.slow", "0"],
            &["publish", "a.slow", "0"],
        ]);
        assert!(ran.stderr.contains("listener is losing events from probe"), "{ran:?}");
        assert_eq!(ran.json(), json!(["1 0", "1 0", "0 1"]));
        assert_eq!(site.notes("listener_probe", "default").len(), 2);
        let lost = site.audit(&["--area", "ipc", "--outcome", "failed"]);
        assert_eq!((lost.len(), &lost[2]["detail"]), (4, &json!("its cell ended first")));
    }
}

#[test]
fn a_cycle_of_handlers_is_cut_off() {
    for site in Site::each_engine() {
        let again = json!(["publish", "a.again", "0"]);
        for (name, steps, limit, runs) in [
            ("chain", json!([again]), "maxEventDepth", 4),
            ("tree", json!([again, again, again]), "maxCausedEvents", 6),
        ] {
            site.install_as(
                name,
                &format!("{LISTENER}{PUBLISHER}\n{}", variable("HANDLER", &steps)),
                &["--only-for", name],
            );
            site.configure(&format!("[capsules.{name}.limits]\nmaxEventDepth = 4\nmaxCausedEvents = 5"));
            site.capsule(&["publish", "a.start", "--principal", name]).ok();
            assert_eq!(site.notes(&format!("{name}_probe"), name).len(), runs);
            site.denied(&[name, limit]);
        }
    }
}

#[test]
fn the_operator_publishes_and_watches_on_a_running_host() {
    let site = Site::with_probe(PUBLISHER);
    site.capsule(&["watch", "a.*"]).fails(&["no host is running"]);
    let mut session = Session::start(&site);
    let mut watch = site
        .program()
        .args(["watch", "a.*", "-n", "2"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    assert!(
        BufReader::new(watch.stderr.as_mut().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap()
            .starts_with("Watching")
    );

    assert!(site.capsule(&["publish", "a.secret", "--principal", "bob"]).ok().stderr.contains("reached: 0"));
    site.capsule(&["publish", "a.b", "not json"]).fails(&["not JSON"]);
    site.write("large", format!("\"{}\"", "x".repeat(256 << 10)));
    Ran::of(
        site.program().args(["publish", "a.b", "-"]).stdin(std::fs::File::open(site.path("large")).unwrap()),
    )
    .fails(&["maxEventBytes"]);
    site.capsule(&["publish", "a.told", "{\"a\":\n1}"]).ok();
    session.probe(&[&["publish", "a.said", r#""\u001b[2J""#]]).unwrap();
    assert_eq!(
        String::from_utf8(watch.wait_with_output().unwrap().stdout).unwrap(),
        "{\"topic\":\"a.told\",\"payload\":{\"a\": 1},\"sender\":\"@operator\",\"principal\":\"default\"}\n\
         {\"topic\":\"a.said\",\"payload\":\"\\u001b[2J\",\"sender\":\"probe\",\"principal\":\"default\"}\n"
    );

    let second = Session::start(&site);
    let pid = second.server.id().to_string();
    site.capsule(&["publish", "a.b"]).fails(&["--host", &pid]);
    site.capsule(&["publish", "a.b", "--host", &pid]).ok();
    drop(second);
    site.capsule(&["publish", "a.b"]).ok();
    assert!(!site.exists(&format!("../state/hosts/{pid}.sock")));
}

#[test]
fn what_the_operator_publishes_is_handled_in_the_operators_workspace() {
    let site = Site::new();
    site.install(&LISTENER.replace("[capabilities]", "[capabilities]\nfs_read = ['cwd://']"));
    let _serving = Serving::start(&site);
    site.capsule(&["publish", "a.b", "1e999"]).fails(&["cannot be published"]);
    site.capsule(&["publish", "a.b", r#"[["read","canary"]]"#, "--workspace", "../outside"]).ok();
    eventually(|| site.notes("probe", "default") == [r#"a.b @operator default ["canary"]"#]);
}
