//! Limits on counts, queues and streams, passed by far with little memory and time. Exactly what
//! fits gets through.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::serving::stdio::variable;
use crate::support::guests::handmade;
use crate::support::session::Session;
use crate::support::site::{READ_WRITE, Ran, Site, UNHURRIED};

/// Each refusal is a denial, and `maxDenials` would end the call before the flood did.
fn patient(site: Site) -> Site {
    site.configure(
        "[capsules.probe.limits]\nmaxDenials = 100000\ncallTimeoutMs = 600000\nstartupTimeoutMs = 600000",
    );
    site
}

fn capped_probes(rest: &str) -> impl Iterator<Item = Site> {
    Site::with_each_probe(rest).map(Site::capped)
}

/// `step` so many times, with a count in place of `#`.
fn repeated(step: &[&str], times: usize) -> Vec<Vec<String>> {
    (0..times).map(|n| step.iter().map(|word| word.replace('#', &n.to_string())).collect()).collect()
}

/// What each step gave, in one call. They may be more than a command line holds.
fn results(site: &Site, steps: &[Vec<String>]) -> Vec<Value> {
    site.write("../steps", json!({ "steps": steps }).to_string());
    let input = File::open(site.path("../steps")).unwrap();
    serde_json::from_value(Ran::of(site.program().args(["call", "probe", "--json", "-"]).stdin(input)).json())
        .unwrap()
}

/// Asserts that the first `fits` results, and no others, differ from `refusal`.
#[track_caller]
fn assert_fits(results: &[Value], fits: usize, refusal: &str) {
    let first = results.iter().position(|result| result == refusal);
    let refused = results.iter().filter(|result| *result == refusal).count();
    assert_eq!((first, refused), (Some(fits), results.len() - fits), "{:?}", results.last());
}

#[test]
fn what_one_call_holds_and_prints() {
    for (site, handles) in capped_probes(READ_WRITE).zip(["1000", "200"]) {
        site.write("file", "");
        site.write(".env", "");
        site.expect(&[(&["hold", "file", handles], "ok"), (&["read-often", ".env", "1000"], "")]);
        site.configure(UNHURRIED);
        for (step, limit) in [
            (&["hold", "file", "10000000"][..], "maxHandles|EMFILE"),
            (&["read-often", ".env", "1001"], "maxDenials"),
            (&["read-often", ".env", "10000000"], "maxDenials"),
            (&["allocate", "1000000"], "maxMemoryMb"),
            (&["print", "123456789", "10000000"], "maxStderrBytes"),
        ] {
            let ran = site.probe(&[step]);
            assert!(limit.split('|').any(|word| format!("{ran:?}").contains(word)), "{step:?}: {ran:?}");
        }
    }
}

#[test]
fn a_table() {
    let site = Site::new().capped();
    for (size, fits) in [(200_000, true), (200_001, false), (i32::MAX, false)] {
        let grow = format!(
            "(if (i32.lt_s (table.grow (ref.null func) (i32.const {size})) (i32.const 0)) (then unreachable))"
        );
        let guest = handmade(r#"{"type":"object"}"#, "(table 0 funcref)", &grow);
        let ran = site.capsule(&["run", &site.author("probe", "probe", &guest, ""), "probe", "--yes"]);
        _ = if fits { ran.ok() } else { ran.fails(&["maxTableElements"]) };
    }
}

#[test]
fn files_and_their_bytes() {
    for site in capped_probes(READ_WRITE).map(patient) {
        site.configure("[limits]\nmaxCreatedFiles = 20");
        assert_fits(&results(&site, &repeated(&["create-new", "#"], 2000)), 20, "ENOSPC");
        assert_eq!(site.path("").read_dir().unwrap().count(), 20);
        for (name, size, result) in
            [("0", 4 << 30, "ok"), ("1", (4 << 30) + 1, "ENOSPC"), ("2", 1u64 << 40, "ENOSPC")]
        {
            site.expect(&[(&["truncate", name, &size.to_string()], result)]);
            assert_eq!(site.path(name).metadata().unwrap().len(), if result == "ok" { size } else { 0 });
        }
    }
}

#[test]
fn stores() {
    for site in capped_probes("[capabilities]\nkv = ['self']\nidentity = ['admin']").map(patient) {
        site.configure("[limits]\nmaxKvBytes = 1000\nmaxIdentities = 20");
        let vast = json!("a".repeat(900_000)).to_string();
        assert_fits(&results(&site, &repeated(&["kv-set", "self", "a", &vast], 1)), 0, "ENOSPC");
        // Ten entries of 64 + 1 + 35 bytes.
        let value = json!("a".repeat(33)).to_string();
        assert_fits(&results(&site, &repeated(&["kv-set", "self", "#", &value], 2000)), 10, "ENOSPC");
        assert_fits(&results(&site, &repeated(&["create-user", "user #"], 2000)), 20, "ENOSPC");
    }
}

#[test]
fn commands_and_their_processes() {
    for site in capped_probes("[capabilities]\nhost_process = ['sh']").map(patient) {
        assert_fits(&results(&site, &repeated(&["start", "sh", "-c", "sleep 100"], 400)), 4, "ENOSPC");
        let fork = |count: u32| format!("for i in $(seq {count}); do sleep 2 & done; wait; echo all");
        site.expect(&[
            (&["spawn", "sh", "-c", "yes"], "ENOSPC"),
            (&["spawn", "sh", "-c", &fork(55)], "0 all\n"),
        ]);
        let result = site.probe(&[&["spawn", "sh", "-c", &fork(1000)]]).json()[0].to_string();
        assert!(result.contains("fork") || result.contains("ENOSPC"), "{result}");
    }
}

#[test]
fn subscriptions_and_their_queues() {
    let sites = capped_probes("[publish]\na = {}\n[subscribe]\na = {}").map(patient);
    for (site, handles) in sites.zip([1024, 256]) {
        let subscribe = |times| repeated(&["subscribe", "a"], times);
        assert_fits(&results(&site, &subscribe(5000)), handles, "ENOSPC");
        let small = [subscribe(1), repeated(&["publish", "a", "#"], 5000)].concat();
        assert_fits(&results(&site, &small)[1..], 1024, "0 1");
        // One event of the greatest size, of which 16 MiB hold 64 copies.
        let large = json!("a".repeat((256 << 10) - 2)).to_string();
        assert_eq!(
            results(&site, &[subscribe(256), repeated(&["publish", "a", &large], 1)].concat())[256],
            "64 192"
        );
    }
}

#[test]
fn handlers_that_never_stop_publishing() {
    for (each, runs) in [(1, 16), (20, 257)] {
        let steps = variable("HANDLER", &json!(repeated(&["publish", "a", "0"], each)));
        let site = Site::with_probe(&format!(
            "[publish]\na = {{}}\n[subscribe]\na = {{ handler = 'note' }}\n{steps}"
        ))
        .capped();
        site.capsule(&["publish", "a"]).ok();
        assert_eq!(site.audit(&["--area", "ipc", "--outcome", "allowed"]).len(), runs);
    }
}

#[test]
fn calls_that_wait() {
    for (site, room) in capped_probes("").map(patient).zip([64 + 1024, 4 + 32]) {
        let mut session = Session::start(&site);
        for _ in 0..10_000 {
            session.start_probe(&[&["sleep", "600000"]]);
        }
        for _ in room..10_000 {
            assert!(session.next_answer().1.to_string().contains("busy"));
        }
        assert_eq!(site.audit(&["--denied"]).len(), 10_000 - room);
    }
}

/// A site that may reach a new listener with `capability`.
fn with_listener(site: Site, capability: &str) -> (Site, TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    site.install(&format!("[capabilities]\n{}", capability.replace("ADDRESS", &address)));
    site.capsule(&["grant", "probe", "--allow-private", &address]).ok();
    (patient(site.capped()), listener, address)
}

#[test]
fn bodies_with_no_end() {
    for site in Site::each_engine() {
        let (site, listener, address) = with_listener(site, "net = ['127.0.0.1']");
        site.configure("[limits]\nmaxResponseBytes = 1000\nmaxRequestBytes = 1000");
        let url = format!("http://{address}/");
        let server = std::thread::spawn(move || {
            let mut stream = listener.accept().unwrap().0;
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let sent = (0..1 << 20).take_while(|_| stream.write_all(&[b'a'; 1 << 10]).is_ok()).count() << 10;
            let received =
                BufReader::new(listener.accept().unwrap().0).bytes().take_while(Result::is_ok).count();
            (sent, received)
        });
        site.expect(&[(&["fetch", &url], "failed")]);
        assert_fits(
            &results(&site, &repeated(&["fetch", &url, "PUT", &"a".repeat(900_000)], 1)),
            0,
            "failed",
        );
        site.denied(&["maxResponseBytes"]);
        site.denied(&["maxRequestBytes"]);
        // In case the request was refused before it needed a connection.
        drop(std::net::TcpStream::connect(&address));
        let (sent, received) = server.join().unwrap();
        // The kernel's buffers take some, and a request has its head.
        assert!(sent < 64 << 20 && received < 2000, "{sent} {received}");
    }
}

#[test]
fn connections() {
    let in_node = Site::each_engine().last().unwrap();
    let (site, listener, address) = with_listener(in_node, "net_connect = ['ADDRESS']");
    site.configure("[limits]\nmaxConnections = 10");
    let mut steps = repeated(&["connect", &address], 2000);
    steps.extend(repeated(&["sleep", "1000"], 1));
    results(&site, &steps);
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.incoming().take_while(Result::is_ok).count(), 10);
    site.denied(&["maxConnections"]);
}
