//! `capsule serve --http` and `capsule token`: who gets in, and how they leave.

mod limits;

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::http_server::{HttpServer, Request, issue};
use crate::support::processes::eventually;
use crate::support::site::{READ_WRITE, Ran, Site};

fn served(flags: &[&str]) -> (Site, HttpServer, String) {
    let site = Site::with_probe(READ_WRITE);
    let (token, server) = (issue(&site, "alice"), HttpServer::start(&site, flags));
    (site, server, token)
}

fn steps(steps: &[&[&str]]) -> Value {
    json!({ "name": "probe", "arguments": { "steps": steps } })
}

fn call(token: &str, what: &[&[&str]]) -> Request {
    Request::stateless(token, "tools/call", steps(what))
}

fn hello(token: &str) -> Request {
    call(token, &[&["return", "hello"]])
}

fn call_in(session: &str, token: &str, what: &[&[&str]]) -> Request {
    Request::message(token, "tools/call", steps(what)).with("mcp-session-id", session)
}

fn hello_in(session: &str, token: &str) -> Request {
    call_in(session, token, &[&["return", "hello"]])
}

fn stream_of(session: &str, token: &str) -> Request {
    Request::bare("GET /mcp").by(token).with("mcp-session-id", session)
}

fn subscription(token: &str) -> Request {
    Request::stateless(
        token,
        "subscriptions/listen",
        json!({ "notifications": { "toolsListChanged": true } }),
    )
}

fn cancelled_calls(site: &Site) -> usize {
    site.audit(&["--outcome", "failed"]).iter().filter(|record| record["detail"] == "cancelled").count()
}

#[test]
fn a_token_is_shown_once_and_stored_as_a_digest() {
    let site = Site::new();
    let issued = site.capsule(&["token", "issue", "--principal", "alice", "--label", "desk\x1b[2J"]).ok();
    let (secret, other) = (issued.stdout.trim(), issue(&site, "bob"));
    let listed = site.capsule(&["token", "list", "--format", "json"]).json();
    let id = listed[0]["id"].as_str().unwrap();
    assert_eq!([&listed[0]["principal"], &listed[1]["principal"]], ["alice", "bob"]);
    let table = site.capsule(&["token", "list"]).ok().stdout;
    assert!(
        issued.stderr.contains(id) && table.contains(id) && table.contains("desk") && !table.contains('\x1b')
    );
    assert_eq!(site.path("../state/tokens.json").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    site.capsule(&["token", "revoke", id]).ok();
    site.capsule(&["token", "revoke", id]).fails(&[id, "capsule token list"]);
    assert!(!site.capsule(&["token", "revoke", secret]).fails(&[id]).stderr.contains(secret));
    let in_state = |text: &str| Ran::of(site.command("grep").args(["-rqF", text, "../state"])).success;
    assert!(in_state(id) && !in_state(&secret[8..]) && !in_state(&other[8..]));
    site.capsule(&["token", "revoke", &other]).ok();
    assert_eq!(site.capsule(&["token", "list", "--format", "json"]).json(), json!([]));
    let changes: Vec<_> =
        site.audit(&["--area", "policy"]).iter().map(|record| record["operation"].clone()).collect();
    assert_eq!(changes, ["token-issue", "token-issue", "token-revoke", "token-revoke"]);
}

#[test]
fn tokens_that_cannot_be_read_admit_nobody_and_are_not_overwritten() {
    let (site, server, token) = served(&[]);
    let (good, health) = (site.read("../state/tokens.json"), Request::bare("GET /health"));
    for (text, cause) in [("{", "EOF"), (r#"{"version":2,"tokens":{}}"#, "newer Capsule")] {
        site.write("../state/tokens.json", text);
        server.ask(&hello(&token)).refused(503, "cannot read its tokens");
        server.ask(&health).refused(503, "failing");
        site.capsule(&["token", "issue"]).fails(&["tokens.json", cause]);
        assert_eq!(site.read("../state/tokens.json"), text);
    }
    site.write("../state/tokens.json", format!("\u{feff}{}", good.replace('\n', "\r\n")));
    assert_eq!(server.ask(&hello(&token)).text(), "hello");
    assert_eq!(server.ask(&health).body, r#"{"status":"ok"}"#);
}

#[test]
fn a_request_needs_a_token_which_chooses_its_principal() {
    let (site, server, alice) = served(&["--principal", "operator"]);
    assert!(server.address.starts_with("127.0.0.1:"));
    for (credentials, cause) in [
        ("", "no token"),
        (&alice, "no token"),
        (&format!("Basic {alice}"), "no token"),
        ("Bearer hunter2", "not one from"),
        (&format!("Bearer {alice}0"), "unknown or revoked"),
    ] {
        let reply = server.ask(&hello("").with("authorization", credentials));
        reply.refused(401, cause);
        assert!(reply.header("www-authenticate").unwrap().starts_with("Bearer"));
        site.denied(&["call.request", "127.0.0.1:", cause]);
    }
    let bob = issue(&site, "bob");
    assert_eq!(server.ask(&hello("").with("authorization", &format!("bearer {alice}"))).text(), "hello");
    assert_eq!(server.ask(&hello_in(&server.session(&bob), &bob)).text(), "hello");
    let calls = site.audit(&["--area", "call", "--outcome", "allowed"]);
    assert_eq!(calls.iter().map(|record| &record["principal"]).collect::<Vec<_>>(), ["alice", "bob"]);
    assert!(!site.capsule(&["audit"]).ok().stdout.contains(&alice[8..]));
}

#[test]
fn a_token_cannot_list_or_call_what_is_only_for_another_principal() {
    let (site, server, alice) = served(&[]);
    let bob = issue(&site, "bob");
    site.capsule(&["grant", "probe", "--only-for", "alice"]).ok();
    for (token, may) in [(&alice, true), (&bob, false)] {
        let session = server.session(token);
        let in_session = Request::message(token, "tools/list", json!({})).with("mcp-session-id", &session);
        for list in [Request::stateless(token, "tools/list", json!({})), in_session] {
            assert_eq!(server.ask(&list).result()["tools"].as_array().unwrap().len(), usize::from(may));
        }
        for call in [hello(token), hello_in(&session, token)] {
            assert!(server.ask(&call).body.contains(if may { "hello" } else { "no tool named" }));
        }
        let discovered = server.ask(&Request::stateless(token, "server/discover", json!({})));
        assert_eq!(discovered.result().to_string().contains("Probe {{with}} care."), may);
    }
}

#[test]
fn a_server_started_in_the_home_folder_gives_no_token_a_workspace() {
    let site = Site::with_probe(READ_WRITE);
    site.write("file", "content");
    std::fs::remove_dir(site.path("../user")).unwrap();
    site.symlink(site.path(""), "../user");
    let token = issue(&site, "alice");
    for flags in [&[][..], &["--workspace", "."]] {
        let server = HttpServer::start(&site, flags);
        let read: &[&[&str]] = &[&["read", "file"]];
        for request in [call(&token, read), call_in(&server.session(&token), &token, read)] {
            assert_eq!(server.ask(&request).text().contains("content"), !flags.is_empty());
        }
    }
}

#[test]
fn revoking_a_token_ends_its_calls_and_streams_and_no_others() {
    let (site, server, token) = served(&[]);
    let kept = issue(&site, "alice");
    let (session, kept_session) = (server.session(&token), server.session(&kept));
    let mut streams =
        [stream_of(&session, &token), subscription(&token)].map(|request| server.open(&request));
    streams.iter_mut().for_each(|stream| assert_eq!(stream.head().status, 200));
    let calls = [
        call(&token, &[&["write", "one", ""], &["sleep", "25000"]]),
        call_in(&session, &token, &[&["write", "two", ""], &["sleep", "25000"]]),
    ];
    let calls = calls.map(|request| server.open(&request));
    eventually(|| site.exists("one") && site.exists("two"));

    site.capsule(&["token", "revoke", &token]).ok();
    streams.iter_mut().for_each(|stream| stream.ends());
    calls.into_iter().for_each(|mut call| assert!(!call.reply().body.contains("result")));
    eventually(|| cancelled_calls(&site) == 2);
    server.ask(&hello_in(&session, &token)).refused(401, "revoked");
    assert_eq!(server.ask(&hello_in(&kept_session, &kept)).text(), "hello");

    // In this process, so that the next request follows at once, on a connection that is open.
    let mut wire = server.open(&hello(&kept));
    assert_eq!(wire.reply().text(), "hello");
    let (host, caller) = site.host();
    host.state().revoke_token(&caller, &capsule_host::Token::id_for(&kept).unwrap()).unwrap().unwrap();
    wire.write(&(hello(&kept).head() + &hello(&kept).body));
    wire.reply().refused(401, "revoked");
}

#[test]
fn a_session_belongs_to_the_token_that_made_it() {
    let (site, server, token) = served(&[]);
    let session = server.session(&token);
    let delete = |token| Request::bare("DELETE /mcp").by(token).with("mcp-session-id", &session);
    let others = [issue(&site, "bob"), issue(&site, "alice")];
    for other in &others {
        for request in [hello_in(&session, other), stream_of(&session, other), delete(other)] {
            server.ask(&request).refused(404, "no such session");
        }
    }
    site.denied(&["bob", "no such session"]);
    assert_eq!(server.ask(&hello_in(&session, &token)).text(), "hello");
    assert_eq!(server.ask(&delete(&token)).status, 202);
    assert_eq!(server.ask(&hello_in(&session, &token)).status, 404);
}

#[test]
fn a_session_past_the_limit_displaces_its_tokens_stalest_idle_one() {
    let (site, server, token) = served(&["--max-sessions", "3"]);
    let other = issue(&site, "alice");
    let (others, listening) = (server.session(&other), server.session(&token));
    let mut stream = server.open(&stream_of(&listening, &token));
    assert_eq!(stream.head().status, 200);
    let (used, stale) = (server.session(&token), server.session(&token));
    server.ask(&hello_in(&used, &token)).result();
    let newest = server.session(&token);
    let status = |session: &String| server.ask(&hello_in(session, &token)).status;
    assert_eq!([&listening, &used, &stale, &newest].map(status), [200, 200, 404, 200]);
    server.ask(&hello_in(&others, &other)).result();
}

#[test]
fn foreign_origins_and_hosts_are_refused() {
    let (site, server, token) =
        served(&["--allow-host", "Tools.example", "--allow-origin", "https://App.example:443/"]);
    for (header, value, status) in [
        ("origin", "http://localhost", 200),
        ("origin", "https://app.example", 200),
        ("origin", "https://evil.example", 403),
        ("origin", "https://app.example.evil.example", 403),
        ("origin", "https://app.example:8443", 403),
        ("origin", "http://app.example", 403),
        ("origin", "http://localhost:3000", 403),
        ("origin", "null", 403),
        ("host", "LOCALHOST:1", 200),
        ("host", "[::1]:7457", 200),
        ("host", "tools.example:443", 200),
        ("host", "evil.example", 403),
        ("host", "localhost.evil.example", 403),
        ("host", "127.0.0.1.evil.example", 403),
        ("host", "evil.example@localhost", 403),
        ("host", "", 403),
    ] {
        let reply = server.ask(&hello(&token).with(header, value));
        assert_eq!(reply.status, status, "{header}: {value}");
        assert_eq!(
            reply.header("access-control-allow-origin"),
            (header == "origin" && status == 200).then_some(value)
        );
    }
    site.denied(&["https://evil.example", "--allow-origin"]);
    let preflight = Request::bare("OPTIONS /mcp").with("access-control-request-headers", "authorization");
    let allowed = server.ask(&preflight.clone().with("origin", "https://app.example"));
    assert_eq!(
        (allowed.status, allowed.header("access-control-allow-headers")),
        (204, Some("authorization"))
    );
    server.ask(&preflight.with("origin", "https://evil.example")).refused(403, "--allow-origin");
}

#[test]
fn bad_flags_are_named() {
    let (site, server, _) = served(&[]);
    for (flags, cause) in [
        (&["--http", "nowhere"][..], "expected a port"),
        (&["--http", &server.address], "cannot listen on"),
        (&["--http", "0", "--allow-origin", "app.example"], "expected one origin"),
        (&["--http", "0", "--allow-host", "*"], "expected one host name"),
        (&["--allow-host", "tools.example"], "--http"),
    ] {
        site.capsule(&[&["serve"], flags].concat()).fails(&[cause]);
    }
}

#[test]
fn a_call_in_a_session_can_be_cancelled() {
    let (site, server, token) = served(&[]);
    let session = server.session(&token);
    let mut running =
        server.open(&call_in(&session, &token, &[&["write", "started", ""], &["sleep", "25000"]]));
    eventually(|| site.exists("started"));
    let cancel = Request::message(&token, "notifications/cancelled", json!({ "requestId": 1 }));
    assert_eq!(server.ask(&cancel.with("mcp-session-id", &session)).status, 202);
    assert!(!running.reply().body.contains("result"));
    eventually(|| cancelled_calls(&site) == 1);
}

#[test]
fn streams_announce_a_change_of_tools() {
    let (site, server, token) = served(&[]);
    let mut streams = [stream_of(&server.session(&token), &token), subscription(&token)]
        .map(|request| server.open(&request));
    streams.iter_mut().for_each(|stream| assert_eq!(stream.head().status, 200));
    assert!(streams[1].chunk().unwrap().contains("acknowledged"));
    site.capsule(&["remove", "probe"]).ok();
    for stream in &mut streams {
        assert!((0..3).any(|_| stream.chunk().unwrap().contains("notifications/tools/list_changed")));
    }
}

#[test]
fn sigterm_lets_requests_finish_and_waits_for_nothing_else() {
    let (_site, mut server, token) = served(&["--drain-timeout", "600", "--client-timeout", "600"]);
    let session = server.session(&token);
    let mut streams =
        [stream_of(&session, &token), subscription(&token)].map(|request| server.open(&request));
    streams.iter_mut().for_each(|stream| assert_eq!(stream.head().status, 200));
    let (mut stranger, mut idle) = (server.connect(), server.open(&hello(&token)));
    stranger.write("POST /mcp");
    idle.reply().result();
    let under_way = [hello(&token), hello_in(&session, &token)].map(|request| {
        let (request, mut wire) = (request.with("expect", "100-continue"), server.connect());
        wire.write(&request.head());
        assert_eq!(wire.head().status, 100);
        (wire, request.body)
    });

    server.terminate();
    server.says("Stopping");
    streams.iter_mut().for_each(|stream| stream.ends());
    stranger.closes();
    idle.closes();
    for (mut wire, body) in under_way {
        wire.write(&body);
        assert_eq!(wire.reply().text(), "hello");
    }
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_call_that_outlasts_the_drain_is_cancelled() {
    let (site, mut server, token) = served(&["--drain-timeout", "1"]);
    let mut running = server.open(&call(&token, &[&["write", "started", ""], &["sleep", "25000"]]));
    eventually(|| site.exists("started"));
    server.terminate();
    running.reply().refused(503, "the server stopped");
    assert!(server.process.wait().unwrap().success());
    assert_eq!(cancelled_calls(&site), 1);
}
