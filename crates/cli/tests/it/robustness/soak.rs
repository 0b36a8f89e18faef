//! Many calls through one server, among guests that hang, crash and hog.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::guests::PROBE;
use crate::support::processes::{eventually, status};
use crate::support::session::Session;
use crate::support::site::{READ_WRITE, Site, rounds};

const UNRULY: [&[&str]; 4] = [&["spin"], &["sleep", "600000"], &["crash", "now"], &["allocate", "400"]];

/// The server's memory in KiB, its descriptors and its mounts, once it has no process left.
fn holdings(session: &Session) -> [usize; 3] {
    // Spare cells start a little after the last call's has gone.
    let mut last_seen = Instant::now();
    eventually(|| {
        if !session.processes().is_empty() {
            last_seen = Instant::now();
        }
        last_seen.elapsed() > Duration::from_secs(1)
    });
    let pid = session.server.id();
    [
        status(pid, "RssAnon").trim_end_matches(" kB").parse().unwrap(),
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap().lines().count(),
    ]
}

#[test]
fn a_server_stays_flat_and_right_among_unruly_guests() {
    let site = Site::with_node_probe(READ_WRITE);
    site.capsule(&["add", &site.author("wasm", "wasm", &PROBE, READ_WRITE), "--yes", "--prefix", "wasm"])
        .ok();
    site.configure(
        "[limits]\ncallTimeoutMs = 4000\nmaxMemoryMb = 128\nspareIdleMs = 300\nmaxConcurrentCalls = 8",
    );
    let (mut session, mut seen) = (Session::start(&site), Vec::new());
    let call = |tool, steps| json!({ "name": tool, "arguments": { "steps": steps } });
    for round in 0..rounds(2, 20) {
        let unruly: Vec<_> = ["probe", "wasm_probe"]
            .into_iter()
            .flat_map(|tool| UNRULY.map(|step| call(tool, json!([step]))))
            .collect();
        let unruly: Vec<_> = unruly.into_iter().map(|params| session.send("tools/call", params)).collect();
        for cell in 0..rounds(10, 250) {
            let text = format!("{round} {cell}");
            site.write("file", &text);
            let (in_node, expected) = (
                session.send("tools/call", call("probe", json!([["count"], ["read", "file"]]))),
                json!([1, text]).to_string(),
            );
            for number in 0..rounds(50, 200) {
                let (step, expected) = match number {
                    0 => (json!(["read", "file"]), expected.clone()),
                    _ => (json!(["repeat", number.to_string(), "1"]), format!(r#"[1,"{number}"]"#)),
                };
                let result = session.request("tools/call", call("wasm_probe", json!([["count"], step])));
                assert_eq!(result["content"][0]["text"], expected);
            }
            assert_eq!(session.answer(in_node)["content"][0]["text"], expected);
        }
        unruly.into_iter().for_each(|id| assert_eq!(session.answer(id)["isError"], true, "request {id}"));
        seen.push(holdings(&session));
    }
    println!("KiB, descriptors and mounts after each round: {seen:?}");
    let ([memory, descriptors, mounts], last) = (seen[seen.len() / 4], seen[seen.len() - 1]);
    assert!(last[0] <= memory + (48 << 10) && last[1] <= descriptors && last[2] == mounts, "{seen:?}");
    site.capsule(&["audit", "--verify"]).ok();
}
