//! A secret reaches its hosts, and never the guest.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::site::{Ran, Site};
use crate::support::world::World;

const SECRET: &str = "s3cret/value-42";
const PLACEHOLDER: &str = "capsule-secret-KEY-placeholder";
const MANIFEST: &str = "[capabilities]\nnet = ['example.test']\nfs_read = ['*']\nhost_process = ['sh', 'curl']\n\
    [env]\nKEY = { type = 'secret', hosts = ['api.example.test', 'inner.example.test'], scope = 'shared' }";
const BEARER: &str = "authorization: Bearer $KEY";

fn set(site: &Site, words: &[&str], value: &str) -> Ran {
    site.write("../input", value);
    Ran::of(
        site.program().args(["secret", "set"]).args(words).stdin(File::open(site.path("../input")).unwrap()),
    )
}

fn worlds() -> impl Iterator<Item = World> {
    Site::each_engine().map(|site| {
        let world = World::around(site, "");
        world.install(MANIFEST);
        set(&world, &["probe", "KEY"], &format!("\u{feff}{SECRET}\r\n")).ok();
        world
    })
}

#[test]
fn the_server_gets_the_secret_and_the_guest_never_does() {
    for world in worlds() {
        let url = |path: &str| format!("https://api.example.test/{path}");
        let masked = format!("200 Bearer {PLACEHOLDER}");
        for path in ["auth", "dribble", "compressed?as=gzip", "compressed?as=deflate", "compressed?as=br"] {
            world.expect(&[(&["fetch", &url(path), "GET", "", BEARER, "range: bytes=0-3"], &masked)]);
            let received = world.requests().pop().unwrap();
            assert_eq!(
                (&received["authorization"], received.get("range")),
                (&json!(format!("Bearer {SECRET}")), None)
            );
        }
        world.expect(&[(&["fetch", &url("compressed?as=rot13"), "GET", "", BEARER], "failed")]);

        let dump = world.probe(&[
            &["env"],
            &["fetch-headers", &url("auth"), "GET", "", BEARER],
            &["spawn", "sh", "-c", "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /etc/* /runtime/*.cjs 2>/dev/null | tr -cd '[:print:]'; grep -r '' ."],
            &["spawn", "sh", "-c", "curl -sSi -u \"user:$KEY\" https://api.example.test/auth"],
        ]);
        let basic = "dXNlcjpzM2NyZXQvdmFsdWUtNDI=";
        assert_eq!(world.requests().pop().unwrap()["authorization"], format!("Basic {basic}"));
        let everything = dump.ok().stdout
            + &world.capsule(&["audit"]).stdout
            + &world.capsule(&["show", "probe"]).stdout
            + &world.read("../state/policy.toml");
        assert!(
            everything.contains(&format!("x-echo: Bearer {PLACEHOLDER}"))
                && everything.contains(&format!("user:{PLACEHOLDER}")),
            "{everything}"
        );
        assert!(!everything.contains("s3cret") && !everything.contains(&basic[8..20]), "{everything}");
    }
}

#[test]
fn a_secret_goes_to_its_exact_hosts_over_tls_or_to_an_approved_private_one() {
    for world in worlds() {
        let last = |url: &str| {
            let result = world.probe(&[&["fetch", url, "GET", "", BEARER]]).json();
            world
                .requests()
                .pop()
                .filter(|_| result != json!(["failed"]))
                .map(|request| request["authorization"].as_str().unwrap().to_owned())
        };
        assert_eq!(last("https://v3.api.example.test/").unwrap(), format!("Bearer {PLACEHOLDER}"));
        assert_eq!(last("https://api.example.test/redirect?to=https://example.test/").unwrap(), "anonymous");
        let before = world.requests();
        assert_eq!((last("http://api.example.test/"), world.requests()), (None, before));
        world.denied(&["only over TLS"]);
        world.capsule(&["grant", "probe", "--allow-private", "inner.example.test:8080"]).ok();
        assert_eq!(last("http://inner.example.test:8080/").unwrap(), format!("Bearer {SECRET}"));
    }
}

#[test]
fn sharing_and_revealing_are_the_operators_alone() {
    for site in Site::each_engine() {
        let added = site
            .capsule(&["add", &site.author("probe", "probe", site.probe_artifact(), MANIFEST), "--yes"])
            .ok();
        assert!(added.stderr.contains("capsule secret set probe KEY"), "{added:?}");
        site.probe(&[]).fails(&["KEY has no value", "capsule secret set probe KEY"]);
        set(&site, &["probe", "OTHER"], "value").fails(&["no secret OTHER"]);
        set(&site, &["probe", "KEY"], "\n").fails(&["1 to 65,536 bytes"]);

        set(&site, &["probe", "KEY", "--principal", "alice"], "alices-own").ok();
        let seen_by = |principal| site.probe_with(&["--principal", principal], &[&["env"]]);
        seen_by("bob").fails(&["KEY has no value"]);
        set(&site, &["probe", "KEY", "--scope", "shared"], "everyones").ok();
        assert_eq!(seen_by("bob").json()[0]["KEY"], PLACEHOLDER);

        site.capsule(&["grant", "probe", "--reveal", "KEY"]).ok();
        assert_eq!(
            ["alice", "bob"].map(|principal| seen_by(principal).json()[0]["KEY"].take()),
            ["alices-own", "everyones"]
        );
        let failed = site
            .probe(&[
                &["spawn", "sh", "-c", "echo everyones"],
                &["read", "everyones"],
                &["fail", "it is everyones"],
            ])
            .fails(&["arguments", PLACEHOLDER]);
        assert!(!(failed.stderr + &site.capsule(&["audit"]).stdout).contains("everyones"));

        site.capsule(&["run", "../probe", "probe", "steps=[]", "--yes"]).fails(&["KEY has no value"]);
        let stored = Ran::of(site.command("find").args(["../state", "-name", "secrets.json"])).ok().stdout;
        assert_eq!(site.path(stored.trim()).metadata().unwrap().permissions().mode() & 0o777, 0o600);
        site.capsule(&["secret", "remove", "probe", "KEY"]).fails(&["no value for this principal"]);
        let removed = site.capsule(&["secret", "remove", "probe", "KEY", "--principal", "alice"]).ok();
        assert!(removed.stderr.contains("still use"), "{removed:?}");
        site.capsule(&["secret", "remove", "probe", "KEY", "--scope", "shared"]).ok();
        seen_by("bob").fails(&["KEY has no value"]);
    }
}

#[test]
fn add_asks_for_missing_values_at_a_terminal() {
    let site = Site::new();
    site.author(
        "probe",
        "probe",
        site.probe_artifact(),
        "[env]\nREGION = { type = 'string' }\nKEY = { type = 'secret' }",
    );
    let session = r#"answer() { for _ in $(seq 600); do grep -qs "$1" ../screen && break; sleep 0.1; done; sleep 0.2; echo "$2"; }
        (answer 'for REGION' eu; answer y/N y; answer 'Value of' typed-secret) | script -qfc "\"$0\" add ../probe --reveal KEY" ../screen"#;
    Ran::of(site.command("sh").args(["-c", session]).arg(site.binary())).ok();
    assert_eq!(site.probe(&[&["env"]]).json(), json!([{ "KEY": "typed-secret", "REGION": "eu" }]));
    assert!(!site.read("../screen").contains("typed-secret"));
}

#[test]
fn the_github_example_searches_with_its_token() {
    let world = World::around(Site::new(), "");
    world
        .capsule(&[
            "add",
            crate::support::guests::examples().join("github-search").to_str().unwrap(),
            "--yes",
        ])
        .ok();
    set(&world, &["github-search", "GITHUB_TOKEN"], SECRET).ok();
    let found = world.capsule(&["call", "search_issues", "query=a & b"]).json();
    assert_eq!(
        found,
        json!({ "total": 1, "issues": [{ "title": "a & b", "state": "open", "url": "https://example.test/1" }] })
    );
    assert_eq!(world.requests()[0]["authorization"], format!("Bearer {SECRET}"));
}

#[test]
fn a_revealed_secret_is_logged_neither_in_lines_nor_quoted() {
    let (site, secret) = (Site::with_node_probe(MANIFEST), "can'ary$one\ncanary-two");
    set(&site, &["probe", "KEY"], secret).ok();
    site.capsule(&["grant", "probe", "--reveal", "KEY"]).ok();
    let ran = site.probe_with(&["-v"], &[&["print", secret, "1"], &["spawn", "mysql", secret]]).ok();
    for log in [ran.stderr, site.capsule(&["audit"]).stdout] {
        assert!(log.contains(PLACEHOLDER) && !log.contains("$one") && !log.contains("-two"), "{log}");
    }
    // A crash report quotes the last 4,096 bytes, which here begin inside the secret.
    let crashed = site.probe(&[&["print", secret, "1"], &["crash", &"x".repeat(4088)]]).fails(&["crashed"]);
    assert!(!crashed.stderr.contains("-two"), "{crashed:?}");
}
