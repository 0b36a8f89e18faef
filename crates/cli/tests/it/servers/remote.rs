//! Remote servers, their logins, and where secrets are kept.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::clients::connect::{CURSOR, parsed};
use crate::support::guests::{installed, repository};
use crate::support::keyring::Keyring;
use crate::support::remote::{ImageRegistry, RemoteServers, listening, with_browser};
use crate::support::session::{Session, all_text};
use crate::support::site::{CAPSULE, Ran, Site};

pub const TOKEN: &str = "made-up-token";

fn add(site: &Site, servers: &RemoteServers, path: &str, flags: &[&str]) -> Ran {
    let mut add = with_browser(site);
    add.args(["add", &servers.url(path), "--name", "remote", "--yes", "--allow-private", &servers.address]);
    Ran::of(add.args(flags))
}

fn echo(session: &mut Session, kind: &str, text: &str) -> String {
    all_text(
        &session
            .request("tools/call", json!({ "name": format!("echo_{kind}"), "arguments": { "text": text } })),
    )
}

fn count(site: &Site, line: &str) -> usize {
    site.read("../remote/log").lines().filter(|logged| *logged == line).count()
}

#[test]
fn a_session_recovers_and_no_call_is_sent_twice() {
    for kind in ["plain", "sse"] {
        let site = Site::new();
        let servers = RemoteServers::start(&site);
        site.capsule(&["add", &servers.url(kind), "--yes"]).fails(&["--allow-private"]);
        assert!(add(&site, &servers, kind, &[]).ok().stderr.contains("NO SANDBOX CONFINES IT"));
        let mut session = Session::start(&site);
        assert_eq!(echo(&mut session, kind, "first"), "first");
        servers.order(&site, "forget");
        assert_eq!(echo(&mut session, kind, "again"), "again");
        assert_ne!(echo(&mut session, kind, "drop"), "drop");
        assert_eq!(echo(&mut session, kind, "after"), "after");
        assert_eq!(["call again", "call drop", "call after"].map(|line| count(&site, line)), [1; 3]);
        assert!(!site.audit(&["--area", "http"]).is_empty());

        site.write("../remote/changed", "");
        site.capsule(&["call", &format!("echo_{kind}"), "text=a"]).fails(&["withheld"]);
        assert!(site.capsule(&["update", "remote", "--yes"]).ok().stderr.contains("+ | Changed"));
        site.capsule(&["call", &format!("echo_{kind}"), "text=a"]).ok();
        site.capsule(&["revoke", "remote", "--allow-private", &servers.address]).ok();
        site.capsule(&["call", &format!("echo_{kind}"), "text=a"]).fails(&["private address"]);
    }
}

#[test]
fn a_server_on_the_python_sdk_is_called_in_the_stateless_era() {
    let site = Site::new();
    let (_running, address) = listening(|port| {
        let mut python = site.command(installed("mcp-clients").join("python/bin/python"));
        python.arg(repository("tests/remote/stateless.py")).arg(port.to_string());
        python
    });
    // The SDK redirects to the address without the slash.
    site.capsule(&["add", &format!("http://{address}/mcp/"), "--yes", "--allow-private", &address]).ok();
    assert!(site.capsule(&["call", "version"]).ok().stdout.contains("2026-07-28"));
}

#[test]
fn a_headers_token_is_a_secret() {
    let site = Site::new();
    let servers = RemoteServers::start(&site);
    add(&site, &servers, "header", &["--header", "Authorization: Bearer made-up-token"]).fails(&["${KEY}"]);
    let flags = ["--header", "Authorization: Bearer ${KEY}", "--secrets-from-env"];
    add(&site, &servers, "header", &flags).fails(&["without KEY"]);
    let with = |token| {
        Ran::of(
            site.program()
                .env("KEY", token)
                .args(["add", &servers.url("header"), "--yes", "--allow-private", &servers.address])
                .args(flags),
        )
    };
    // An earlier try without the header does not turn this one into a login.
    assert!(!add(&site, &servers, "header", &[]).success);
    with("wrong").fails(&["401", "the token in its header"]);
    assert!(!site.exists("../state/policy.toml"));
    with(TOKEN).ok();
    assert_eq!(site.capsule(&["call", "echo_header", "text=a"]).ok().stdout, "a\n");
    let holders = Ran::of(site.command("grep").args(["-rl", TOKEN, "../state"])).ok().stdout;
    assert!(holders.lines().all(|path| path.ends_with("secrets.json")), "{holders}");
}

#[test]
fn a_login_is_refreshed_once_among_processes_and_says_when_it_has_expired() {
    let site = Site::new();
    let servers = RemoteServers::start(&site);
    add(&site, &servers, "oauth", &[])
        .fails(&["its own network", &format!("--allow-private {}", servers.issuer)]);
    let flags = ["--allow-private", &servers.issuer];
    site.write("../remote/refuse", "");
    add(&site, &servers, "oauth", &flags).fails(&["it was refused: access_denied"]);
    assert!(!site.exists("../state/policy.toml"));
    std::fs::remove_file(site.path("../remote/refuse")).unwrap();
    add(&site, &servers, "oauth", &flags).ok();

    let mut sessions = [(); 4].map(|()| Session::start(&site));
    sessions.iter_mut().for_each(|session| assert_eq!(echo(session, "oauth", "a"), "a"));
    servers.order(&site, "expire");
    let ids = sessions.each_mut().map(|session| {
        session.send("tools/call", json!({ "name": "echo_oauth", "arguments": { "text": "b" } }))
    });
    sessions.iter_mut().zip(ids).for_each(|(session, id)| assert_eq!(all_text(&session.answer(id)), "b"));
    assert_eq!([count(&site, "grant refresh_token"), count(&site, "call b")], [1, 4]);
    site.capsule(&["call", "echo_oauth", "text=a", "--principal", "other"])
        .fails(&["capsule login remote --principal other"]);

    servers.order(&site, "revoke");
    assert!(echo(&mut sessions[0], "oauth", "c").contains("capsule login remote"));
    Ran::of(with_browser(&site).args(["login", "remote"])).ok();
    assert_eq!(echo(&mut sessions[0], "oauth", "c"), "c");
    site.capsule(&["logout", "remote"]).ok();
    assert_ne!(echo(&mut sessions[0], "oauth", "d"), "d");
    site.capsule(&["call", "echo_oauth", "text=d"]).fails(&["capsule login remote"]);
    assert_eq!(count(&site, "call d"), 0);

    // With the browser on another machine, where the address that it is sent back to leads nowhere.
    let mut login = site
        .program()
        .args(["login", "remote"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let page = BufReader::new(login.stderr.as_mut().unwrap()).lines().nth(1).unwrap().unwrap();
    let port = page.split("127.0.0.1%3A").nth(1).unwrap().split('%').next().unwrap();
    let elsewhere = format!("127.0.0.1:{port}:{}", servers.address);
    let ended_at = Ran::of(site.command("curl").args([
        "-sLb",
        "",
        "-o",
        "/dev/null",
        "-w",
        "%{url_effective}",
        "--connect-to",
        &elsewhere,
        page.trim(),
    ]));
    writeln!(login.stdin.as_mut().unwrap(), "{}", ended_at.stdout).unwrap();
    assert!(login.wait_with_output().unwrap().status.success());
    site.capsule(&["call", "echo_oauth", "text=d"]).ok();
}

#[test]
fn secrets_go_to_the_keyring_where_there_is_one_and_earlier_ones_still_work() {
    let site = Site::new();
    let servers = RemoteServers::start(&site);
    let keyring = Keyring::start(&site);
    let capsule = |words: &[&str]| keyring.run_capsule(words);
    assert!(site.capsule(&["doctor"]).stdout.contains("a file that only you can read"));

    let mut add = site.program();
    add.args([
        "add",
        &servers.url("header"),
        "--name",
        "remote",
        "--yes",
        "--allow-private",
        &servers.address,
    ]);
    Ran::of(add.args(["--header", "Authorization: Bearer ${KEY}", "--secrets-from-env"]).env("KEY", TOKEN))
        .ok();
    capsule(&["call", "echo_header", "text=a"]).ok();
    site.write("../token", TOKEN);
    for _ in 0..2 {
        Ran::of(
            keyring
                .create_command(CAPSULE)
                .args(["secret", "set", "remote", "KEY"])
                .stdin(std::fs::File::open(site.path("../token")).unwrap()),
        )
        .ok();
    }
    assert!(
        keyring.count_items(TOKEN) == 1
            && !Ran::of(site.command("grep").args(["-rq", TOKEN, "../state"])).success
    );
    capsule(&["call", "echo_header", "text=a"]).ok();
    Ran::of(
        keyring
            .create_command(CAPSULE)
            .env("DBUS_SESSION_BUS_ADDRESS", format!("{}-absent", keyring.bus_address))
            .args(["call", "echo_header", "text=a"]),
    )
    .fails(&["keyring"]);
    capsule(&["remove", "remote", "--purge"]).ok();
    assert_eq!(keyring.count_items(TOKEN), 0);
}

#[test]
fn a_whole_configuration_is_imported_and_put_back() {
    let site = Site::new();
    let (servers, registry) = (RemoteServers::start(&site), ImageRegistry::start(&site));
    registry.push_server(&site, "tools/server", &[]);
    site.write("../shared/note", "mounted");
    let docker = [
        "run",
        "-i",
        "--rm",
        "-e",
        "GREETING",
        "-v",
        &format!("{}:/data:ro", site.text("../shared")),
        &format!("{}/tools/server", registry.address),
        "own",
    ];
    let entries = json!({
        "oauth": { "url": servers.url("oauth") },
        "header": { "type": "http", "url": servers.url("header"), "headers": { "Authorization": format!("Bearer {TOKEN}") } },
        "sse": { "type": "sse", "url": servers.url("sse") },
        "image": { "command": "docker", "args": docker, "env": { "GREETING": "hi", "UNUSED": "x" } },
        "bridge": { "command": "npx", "args": ["-y", "mcp-remote@latest", servers.url(&format!("query?api_key={TOKEN}")), "--header", "X-Region:${REGION}"], "env": { "REGION": "eu" } },
    });
    site.write(CURSOR, format!("{:#}", json!({ "mcpServers": entries })));
    let before = site.read(CURSOR);

    // Loopback ports and a folder outside the workspace must be named, so each server is refused with its command.
    let import =
        |words: &[&str]| Ran::of(with_browser(&site).args(["import", "cursor", "--yes"]).args(words));
    let refused = import(&[]).fails(&["not moved: oauth, header, sse, image, bridge"]);
    for advice in refused.stderr.lines().filter(|line| line.starts_with("  capsule import")) {
        let issuer = if advice.contains(" oauth ") {
            format!("--allow-private {}", servers.issuer)
        } else {
            String::new()
        };
        let line = format!("\"$0\" {} {issuer}", advice.trim().strip_prefix("capsule ").unwrap());
        Ran::of(site.command("sh").env("BROWSER", site.path("../browser")).args(["-c", &line, CAPSULE])).ok();
    }
    let moved = parsed(&site, CURSOR);
    assert!(
        moved["mcpServers"]
            .as_object()
            .unwrap()
            .values()
            .all(|entry: &Value| entry["args"][0] == "serve" && entry["url"].is_null()),
        "{moved}"
    );
    assert!(!site.read(CURSOR).contains(TOKEN) && !site.read("../state/policy.toml").contains(TOKEN));
    for kind in ["oauth", "header", "sse", "query"] {
        assert_eq!(site.capsule(&["call", &format!("echo_{kind}"), "text=a"]).ok().stdout, "a\n");
    }
    assert!(site.capsule(&["call", "look"]).ok().stdout.starts_with("own hi mounted"));
    import(&["--undo"]).ok();
    assert_eq!(site.read(CURSOR), before);
}

#[test]
fn the_conformance_suites_client_scenarios_pass_in_both_eras() {
    let site = Site::new();
    let node = crate::support::guests::node();
    let command =
        format!("{} {} {CAPSULE}", node.display(), repository("tests/mcp/conformance-client.mjs").display());
    for revision in ["2025-11-25", "2026-07-28"] {
        let mut suite = site.command(&node);
        suite.arg(installed("mcp-clients/node_modules/.bin/conformance"));
        let ran = Ran::of(suite.args([
            "client",
            "--command",
            &command,
            "--requirements",
            revision,
            "--timeout",
            "300000",
        ]));
        assert!(ran.success && ran.stdout.contains("auth/scope-step-up"), "{}", ran.stdout);
    }
}
