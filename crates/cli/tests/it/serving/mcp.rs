//! `capsule serve`, driven by the official TypeScript clients: see `tests/mcp`.

use serde_json::json;

use crate::support::guests::{PROBE, repository};
use crate::support::http_server::{HttpServer, Request, issue};
use crate::support::processes::eventually;
use crate::support::session::Session;
use crate::support::site::{CAPSULE, READ_WRITE, Ran, Site};

fn drive(client: &str) {
    let site = Site::with_probe(READ_WRITE);
    site.capsule(&["add", &site.author("broken", "broken", &PROBE, ""), "--yes", "--prefix", "broken"]).ok();
    site.configure(
        "[capsules.broken.limits]\nmaxContributions = 0\n[capsules.probe.limits]\nmaxConcurrentCalls = 1",
    );
    site.write("file", "one two\n");
    let script = repository("tests/mcp/session.mjs");
    Ran::of(site.command("node").arg(script).args([client, CAPSULE]).arg(repository("examples/word-count")))
        .ok();
}

#[test]
fn the_first_official_client_works() {
    drive("v1");
}

#[test]
fn the_second_official_client_works_in_the_stateless_era() {
    drive("v2");
}

#[test]
fn pipes_work_and_bad_lines_do_not_end_the_session() {
    let site = Site::with_probe("");
    let mut session = Session::start(&site);
    session.write("not json\n");
    assert_eq!(session.probe(&[&["sleep", "50"], &["return", "done"]]).unwrap(), "done");
    drop(session.server.stdin.take());
    assert!(session.server.wait().unwrap().success());
}

#[test]
fn a_plain_call_is_made_once_and_answered_as_any_other_is() {
    let site = Site::with_probe("");
    let (token, server) = (issue(&site, "default"), HttpServer::start(&site, &[]));
    let (mut session, id) = (Session::start(&site), server.session(&token));
    let over_http = |params| Request::message(&token, "tools/call", params).with("mcp-session-id", &id);
    let probe = |steps| json!({ "name": "probe", "arguments": { "steps": steps } });
    let calls = [
        probe(json!([["return", "at once"]])),
        probe(json!([["sleep", "5"], ["return", "later"]])),
        probe(json!([])),
        probe(json!("no list")),
        json!({ "name": "absent" }),
    ];
    for plain in calls {
        let mut other = plain.clone();
        other["_meta"] = json!({});
        let [first, second] = [&other, &plain].map(|params| {
            (session.request("tools/call", params.clone()), server.ask(&over_http(params.clone())).body)
        });
        assert_eq!(first, second, "{plain}");
    }
    assert_eq!(site.audit(&["--area", "call", "--outcome", "allowed"]).len(), 3 * 4);

    let plain = over_http(probe(json!([])));
    assert_eq!(
        [&plain, &plain.clone().with("content-type", "text/plain"), &plain].map(|one| server.ask(one).status),
        [200, 415, 200]
    );
    server.ask(&Request::bare("DELETE /mcp").by(&token).with("mcp-session-id", &id));
    assert_eq!(server.ask(&plain).status, 404);
}

#[test]
fn a_client_may_write_many_requests_before_it_reads() {
    let site = Site::with_probe("");
    let (mut session, text) = (Session::start(&site), "x".repeat(10_000));
    (0..200).for_each(|_| _ = session.start_probe(&[&["return", &text]]));
    assert_eq!(session.probe(&[&["return", "last"]]).unwrap(), "last");
}

#[test]
fn tools_are_withdrawn_if_cells_have_stopped_starting_since_an_earlier_host() {
    let site = Site::with_node_probe("");
    let real = which::which("bwrap").unwrap();
    let script = format!("#!/bin/sh\n[ ! -e '{}' ] && exec '{}' \"$@\"", site.text("broken"), real.display());
    site.configure(&format!("[settings]\nbubblewrapCommand = '{}'", site.script("../bwrap", &script)));
    let count =
        |session: &mut Session| session.request("tools/list", json!({}))["tools"].as_array().unwrap().len();
    assert_eq!(count(&mut Session::start(&site)), 1);
    site.write("broken", "");
    let mut session = Session::start(&site);
    assert!(session.probe(&[]).is_err());
    eventually(|| count(&mut session) == 0);
    assert_eq!(count(&mut Session::start(&site)), 0);
}
