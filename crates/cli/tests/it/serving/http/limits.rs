//! What bounds a client, and keeps it from holding up the others.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
}

#[test]
fn a_flood_of_refusals_is_counted_instead_of_listed() {
    let (site, mut server, token) = served(&[]);
    (0..200).for_each(|_| server.ask(&hello("wrong")).refused(401, "token"));
    server.ask(&hello(&token).with("origin", "null")).refused(403, "Origin");
    server.terminate();
    assert!(server.process.wait().unwrap().success());
    assert_eq!(site.audit(&["--denied"]).len(), 12);
    site.denied(&["the last of 190 more"]);
    site.denied(&["Origin"]);
}

#[test]
fn bodies_and_headers_are_bounded() {
    let (_site, server, token) = served(&["--max-body-bytes", "100000"]);
    let sized = |bytes| call(&token, &[&["return", &"a".repeat(bytes)]]);
    let chunked = |request: Request| {
        let mut request = request.with("content-length", "").with("transfer-encoding", "chunked");
        request.body = format!("{:x}\r\n{}\r\n0\r\n\r\n", request.body.len(), request.body);
        request
    };
    // More than a principal may hold at once, so each must give its room back.
    let session = server.session(&token);
    for _ in 0..5 {
        let in_session = call_in(&session, &token, &[&["return", &"a".repeat(99_000)]]);
        for request in [sized(99_000), chunked(sized(99_000)), in_session] {
            assert_eq!(server.ask(&request).text().len(), 99_000);
        }
    }
    server.ask(&chunked(sized(100_000))).refused(413, "--max-body-bytes");
    server.ask(&hello(&token).with("content-length", "100001")).refused(413, "--max-body-bytes");
    server.ask(&hello(&token).with("padding", &"a".repeat(30_000))).result();
    assert_eq!(server.open(&hello(&token).with("padding", &"a".repeat(33_000))).head().status, 431);
    let mut broken = hello(&token);
    broken.body = broken.body.replace('{', "(");
    server.ask(&broken).refused(400, "Parse error");
}

#[test]
fn a_handshake_has_a_smaller_bound_than_a_call() {
    let (_site, server, token) = served(&[]);
    let large = "a".repeat(300_000);
    assert_eq!(server.ask(&call_in(&server.session(&token), &token, &[&["return", &large]])).text(), large);
    server.ask(&Request::message(&token, "initialize", json!({ "padding": large }))).refused(413, "256 KiB");
}

#[test]
fn large_bodies_wait_only_for_their_own_principals() {
    let (site, server, alice) = served(&["--max-body-bytes", "100000", "--client-timeout", "600"]);
    let large = |token| call(token, &[&["return", &"a".repeat(99_000)]]);
    let announce = |request: Request| {
        let mut wire = server.connect();
        wire.write(&request.with("expect", "100-continue").head());
        wire
    };
    let mut holders: Vec<_> = (0..4).map(|_| announce(large(&alice))).collect();
    holders.iter_mut().for_each(|holder| assert_eq!(holder.head().status, 100));
    let (mut waiting, bob) = (announce(large(&alice)), issue(&site, "bob"));
    server.ask(&large(&bob)).result();
    server.ask(&hello(&alice)).result();
    assert!(waiting.is_silent());
    holders.pop();
    assert_eq!(waiting.head().status, 100);
}

#[test]
fn slow_clients_are_cut_off_and_slow_calls_are_not() {
    let (_site, server, token) = served(&["--client-timeout", "2"]);
    let mut slow_call = server.open(&call(&token, &[&["sleep", "2500"], &["return", "done"]]));
    let [mut silent, mut in_head, mut in_body] = [(); 3].map(|()| server.connect());
    in_head.write("POST /mcp HTTP/1.1\r\nhost: loc");
    in_body.write(&(hello(&token).head() + "{"));
    in_body.reply().refused(408, "--client-timeout");
    [&mut silent, &mut in_head, &mut in_body].into_iter().for_each(|wire| wire.closes());
    assert_eq!(slow_call.reply().text(), "done");
    slow_call.closes();
}

#[test]
fn a_client_that_stops_reading_loses_its_connection() {
    let (_site, server, token) = served(&["--client-timeout", "1", "--max-connections", "1"]);
    let mut stalled = server.open(&call(&token, &[&["repeat", "a", "8000000"]]));
    assert_eq!(stalled.head().status, 200);
    eventually(|| server.ask(&hello(&token)).status == 200);
}

#[test]
fn neither_strangers_nor_another_principal_can_use_up_the_connections() {
    raise_file_limit();
    let (site, server, alice) = served(&["--max-connections", "2", "--client-timeout", "600"]);
    let (also_alice, bob) = (issue(&site, "alice"), issue(&site, "bob"));
    let [mut first, mut second] = [(); 2].map(|()| server.open(&subscription(&alice)));
    assert_eq!([first.head().status, second.head().status], [200, 200]);
    let stranger = |_| {
        let mut wire = server.open(&Request::bare("GET /health"));
        assert_eq!(wire.reply().status, 200);
        wire
    };
    let mut strangers: Vec<_> = (0..1030).map(stranger).collect();
    strangers[0].closes();

    assert_eq!(server.ask(&hello(&bob)).text(), "hello");
    server.ask(&hello(&also_alice)).refused(429, "--max-connections");
    drop(first);
    eventually(|| server.ask(&hello(&alice)).status == 200);
}

#[test]
fn a_principal_that_fills_a_capsules_queue_does_not_shut_out_another() {
    let (site, server, alice) = served(&[]);
    let bob = issue(&site, "bob");
    site.configure("[capsules.probe.limits]\nmaxConcurrentCalls = 1\nmaxQueuedCalls = 4");
    let running = server.open(&call(&alice, &[&["write", "order", ""], &["sleep", "25000"]]));
    eventually(|| site.exists("order"));
    let turned_away = || site.audit(&["--denied", "--by", "alice"]).len();
    let mut calls: Vec<_> =
        (0..5).map(|_| server.open(&call(&alice, &[&["append", "order", "a"]]))).collect();
    eventually(|| turned_away() == 1);
    calls.push(server.open(&call(&bob, &[&["append", "order", "b"]])));
    eventually(|| turned_away() == 2);
    // Hanging up cancels a stateless call.
    drop(running);
    calls.iter_mut().for_each(|call| _ = call.reply());
    assert_eq!(site.read("order"), "abaa");
}

#[test]
fn a_client_that_never_stops_gets_no_more_than_the_defaults() {
    raise_file_limit();
    let site = Site::with_probe("").capped();
    let (token, server) = (issue(&site, "alice"), HttpServer::start(&site, &[]));
    let (filler, unsized_body) = ("a".repeat(0x1000), hello(&token).with("content-length", ""));
    for (head, piece) in [
        ("POST /".to_owned(), filler.clone()),
        ("POST /mcp HTTP/1.1\r\n".to_owned(), format!("padding: {filler}\r\n")),
        (unsized_body.clone().with("transfer-encoding", "chunked").head(), format!("1000\r\n{filler}\r\n")),
        (unsized_body.with("content-length", &(1u64 << 60).to_string()).head(), filler),
    ] {
        let mut wire = server.connect();
        wire.write(&head);
        // The kernel's buffers take some.
        assert!(wire.flood(&piece) < 64 << 20, "{head}");
    }

    let sessions: Vec<_> = (0..1500).map(|_| server.session(&token)).collect();
    let is_alive = |session: &&String| server.ask(&hello_in(session, &token)).status == 200;
    assert_eq!(sessions.iter().filter(is_alive).count(), 256);

    let (bob, mut streams) = (issue(&site, "bob"), Vec::new());
    for number in 0..2000 {
        let mut stream = server.open(&subscription(&bob));
        assert_eq!(stream.head().status, if number < 256 { 200 } else { 429 });
        streams.push(stream);
    }
    assert_eq!(server.ask(&hello(&token)).text(), "hello");
}
