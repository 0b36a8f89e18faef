//! Limits on size at their defaults: reached, passed by one, and passed by far, with little memory and time.

use std::fs::{self, File};
use std::time::Duration;

use serde_json::json;

use crate::support::guests::{NODE_PROBE, PROBE, javascript};
use crate::support::site::{Ran, Site};

/// More than fits in memory. Files of this size are sparse.
const VAST: u64 = 1 << 36;

fn padded(text: &[u8], length: usize) -> Vec<u8> {
    [text, &b" ".repeat(length - text.len())].concat()
}

fn inflate(site: &Site, path: &str, length: u64) {
    File::options().write(true).open(site.path(path)).unwrap().set_len(length).unwrap();
}

#[test]
fn files_of_a_capsule() {
    let site = Site::new().capped();
    let add = || site.capsule(&["add", "../probe", "--yes"]);
    site.author("probe", "probe", &PROBE, "");
    let (path, limit) = ("../probe/Capsule.toml", 256 << 10);
    site.write(path, padded(&fs::read(site.path(path)).unwrap(), limit));
    add().ok();
    for length in [limit as u64 + 1, VAST] {
        inflate(&site, path, length);
        add().fails(&["maxManifestBytes"]);
    }

    let limit = 16 << 20;
    site.author("probe", "probe", &padded(&NODE_PROBE, limit), "");
    add().ok();
    for length in [limit as u64 + 1, VAST] {
        inflate(&site, "../probe/guest.mjs", length);
        add().fails(&["maxArtifactBytes"]);
    }
    site.expect(&[(&["count"], "1")]);
}

#[test]
fn descriptors() {
    let guest = javascript(
        "node",
        "import { runCapsuleGuest } from 'dsh-capsule/guest'
        const size = (name) => Number(process.env[name] ?? 2)
        let nested = 0
        for (let level = 1; level < size('DEPTH') - 1; level++) nested = [nested]
        const parameters = size('NODES') > 2 ? { type: 'object', examples: Array(size('NODES') - 3).fill(0) } : { type: 'object', default: nested }
        runCapsuleGuest({
          tools: [...Array.from({ length: size('TOOLS') - 2 }, (_, n) => ({ name: `t${n}`, description: '', parameters, execute: () => '' })), { name: 'probe', description: 'a'.repeat(size('DESCRIPTION')), parameters, execute: () => '' }],
          promptSections: [{ name: 'probe.guidance', text: 'a'.repeat(size('PROMPT')) }],
        })",
    );
    let site = Site::new().capped();
    for (variable, limit, far, setting) in [
        ("DESCRIPTION", 4 << 10, 1_000_000, "maxDescriptionBytes"),
        ("PROMPT", 64 << 10, 1_000_000, "maxPromptBytes"),
        ("NODES", 10_000, 400_000, "maxJsonNodes"),
        ("DEPTH", 32, 100, "maxJsonDepth"),
        ("TOOLS", 64, 10_000, "maxContributions"),
    ] {
        let add = |size: u32| {
            let rest = format!("[env]\n{variable} = {{ type = 'string', default = '{size}' }}");
            let folder = site.author("probe", "probe", &guest, &rest);
            if variable == "TOOLS" {
                let names: String = (2..size).map(|n| format!("'t{}', ", n - 2)).collect();
                let path = format!("{folder}/Capsule.toml");
                site.write(&path, site.read(&path).replace("tools = [", &format!("tools = [{names}")));
            }
            site.capsule(&["add", &folder, "--yes"])
        };
        add(limit).ok();
        add(limit + 1).fails(&[setting]);
        add(far).fails(&[setting]);
    }
}

#[test]
fn standard_input() {
    let site = Site::with_probe("[env]\nKEY = { type = 'secret', hosts = ['a.test'] }").capped();
    let arguments = |length: usize| json!({ "steps": [], "rest": "a".repeat(length - 22) }).to_string();
    let text = |length: usize| format!("\"{}\"", "a".repeat(length - 2));
    let rows = [
        (&["secret", "set", "probe", "KEY"][..], text as fn(_) -> _, 64 << 10, "65,536", "65,536"),
        (&["call", "probe", "--json", "-"], arguments, 16 << 20, "maxFrameBytes", "128 MiB"),
        (&["publish", "a", "-"], text, 256 << 10, "maxEventBytes", "128 MiB"),
    ];
    for (words, input, limit, over, far_over) in rows {
        let run = || Ran::of(site.program().args(words).stdin(File::open(site.path("input")).unwrap()));
        site.write("input", input(limit));
        run().ok();
        site.write("input", input(limit + 1));
        run().fails(&[over]);
        inflate(&site, "input", VAST);
        run().fails(&[far_over]);
    }
}

#[test]
fn a_clients_configuration() {
    let (site, path, limit) = (Site::new().capped(), "../user/.cursor/mcp.json", 64 << 20);
    let connect = || site.capsule(&["connect", "cursor", "--yes"]);
    let outline = r#"{"note":""}"#;
    site.write(path, json!({ "note": "a".repeat(limit - outline.len()) }).to_string());
    connect().ok();
    for length in [limit as u64 + 1, VAST] {
        inflate(&site, path, length);
        connect().fails(&["mcp.json", "64 MiB"]);
        assert_eq!(site.path(path).metadata().unwrap().len(), length);
    }
}

#[test]
fn names_that_a_guest_gives() {
    for site in Site::each_engine().map(Site::capped) {
        site.install("[capabilities]\nkv = ['self']\nidentity = ['admin']\n[publish]\n'*' = {}");
        for (form, limit, allowed) in [
            (&["kv-get", "self", "NAME"][..], 1024, "absent"),
            (&["publish", "NAME", "0"], 256, "0 0"),
            (&["create-user", "NAME"], 256, "uid-"),
        ] {
            for (length, expected) in [(limit, allowed), (limit + 1, "EINVAL"), (100_000, "EINVAL")] {
                let name = "a".repeat(length);
                let step: Vec<_> =
                    form.iter().map(|word| if *word == "NAME" { &name } else { *word }).collect();
                site.expect(&[(&step, expected)]);
            }
        }
    }
}

#[test]
fn a_cells_temporary_folder() {
    let site = Site::with_probe("[capabilities]\nhost_process = ['sh']").capped();
    for (size, code) in [("16M", "0 "), ("16777217", "1 "), ("64G", "1 ")] {
        let fill = format!("head -c {size} /dev/zero >/tmp/file 2>/dev/null");
        site.expect(&[(&["spawn", "sh", "-c", &fill], code)]);
    }
}

#[test]
fn a_server_that_never_shakes_hands() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let site = Site::with_probe("[capabilities]\nnet = ['127.0.0.1']").capped();
    site.capsule(&["grant", "probe", "--allow-private", &address]).ok();
    site.configure("[limits]\nconnectTimeoutMs = 200");
    site.probe(&[&["fetch", &format!("https://{address}/")], &["fail", "no"]]).fails(&["connectTimeoutMs"]);
    let (stream, _) = silent.accept().unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    assert!(stream.peek(&mut [0]).unwrap() > 0);
}

#[test]
fn a_guest_that_closes_its_channel_has_its_grace_to_exit() {
    let steps: &[&[&str]] = &[&["close-channel"], &["stall", "1000"], &["crash", "last words"]];
    for (grace, cause) in [(60_000, "last words"), (1, "closed its channel")] {
        let site = Site::with_node_probe("").capped();
        site.configure(&format!("[limits]\nprocessGraceMs = {grace}"));
        site.probe(steps).fails(&[cause]);
    }
}
