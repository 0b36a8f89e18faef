//! Uplinks and listeners.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use crate::serving::stdio::{Client, Serving, variable};
use crate::support::processes::{descendants, eventually, is_alive, status};
use crate::support::site::Site;

fn uplink(steps: Value) -> String {
    let tables =
        "[capabilities]\nuplink = true\nkv = ['self']\n[publish]\n'a.*' = {}\n[subscribe]\n'a.*' = {}\n";
    format!("{tables}{}", variable("UPLINK", &steps))
}

fn state(site: &Site) -> Value {
    site.capsule(&["uplinks", "--format", "json"]).json()[0].clone()
}

#[test]
fn any_entry_but_an_empty_one_gets_the_socket_that_the_host_chose() {
    for site in Site::each_engine() {
        for entries in ["", "''"] {
            site.install(&format!("[capabilities]\nnet_bind = [{entries}]"));
            site.expect(&[(&["listen"], "EACCES")]);
        }
        site.install(&format!("[capabilities]\nnet_bind = ['', 'unix://{}']", site.text("wanted.sock")));
        std::thread::scope(|threads| {
            threads.spawn(|| {
                let mut client = Client::connect(&site, "probe");
                let mode = |path| site.path(path).metadata().unwrap().permissions().mode() & 0o777;
                site.expect(&[(&["listen"], "EADDRINUSE")]);
                assert_eq!(["../state/sockets", "../state/sockets/probe.sock"].map(mode), [0o700, 0o600]);
                assert_eq!(client.ask("ping"), "pöng");
            });
            site.expect(&[
                (&["listen"], "1"),
                (&["receive", "20000"], "connected 2"),
                (&["receive", "20000"], "data 2 ping\n"),
                (&["send", "2", "pöng\n"], "ok"),
                (&["receive", "20000"], "ended 2"),
            ]);
        });
        assert!(!site.exists("wanted.sock") && !site.exists("../state/sockets/probe.sock"));
        site.audited("net", &[("bind-unix", "denied"), ("bind-unix", "allowed"), ("accept", "allowed")]);
    }
}

#[test]
fn the_policy_alone_names_a_loopback_port() {
    for site in Site::with_each_probe("") {
        // Below the ports that the kernel gives out, so that no other test gets it meanwhile.
        let free = (20_000..30_000).find_map(|port| TcpListener::bind(("127.0.0.1", port)).ok());
        let address = free.unwrap().local_addr().unwrap();
        let grant = || site.capsule(&["grant", "probe", "--listen-port", &address.port().to_string()]);
        grant().fails(&["does not request net_bind"]);
        site.install("[capabilities]\nnet_bind = ['tcp://0.0.0.0:1']");
        grant().ok();
        std::thread::scope(|threads| {
            threads.spawn(|| {
                eventually(|| site.capsule(&["audit", "--area", "net"]).stdout.contains("bind-tcp"));
                let mut stream = None;
                eventually(|| {
                    stream = TcpStream::connect(address).ok();
                    stream.is_some()
                });
                let (mut stream, mut answer) = (stream.unwrap(), String::new());
                stream.write_all(b"a").unwrap();
                stream.read_to_string(&mut answer).unwrap();
                assert_eq!(answer, "b");
            });
            site.expect(&[
                (&["listen"], "1"),
                (&["receive", "20000"], "connected 2"),
                (&["receive", "20000"], "data 2 a"),
                (&["send", "2", "b"], "ok"),
            ]);
        });
    }
}

#[test]
fn an_uplink_outlasts_the_deadline_and_acts_only_for_those_named() {
    let steps = json!([
        ["subscribe", "a.*"],
        ["subscribe", "a.*", "alice"],
        ["subscribe", "a.*", "bob"],
        ["publish", "a.hers", "1", "alice"],
        ["publish", "a.his", "1", "bob"],
        ["publish", "b.hers", "1", "alice"],
        ["receive", "0", "1"],
        ["receive", "0"],
        ["sleep", "2500"],
        ["print", "still here", "1"],
        ["register", "probe", "test"],
        ["receive", "60000"],
        ["until-stop"],
    ]);
    for site in Site::with_each_probe(&uplink(steps)) {
        site.capsule(&["grant", "probe", "--act-for", "alice"]).ok();
        site.expect(&[(&["publish", "a.hers", "1", "alice"], "EACCES"), (&["register", "a", "b"], "EACCES")]);
        site.configure("[limits]\ncallTimeoutMs = 2000\nshutdownTimeoutMs = 20000");
        let plain = crate::support::session::Session::start(&site);
        let mut serving = Serving::start(&site);
        site.capsule(&["serve", "--uplinks"]).fails(&["another `capsule serve --uplinks`"]);
        eventually(|| state(&site)["registered"] == "test/probe");
        assert!(site.read("../serve.log").contains("still here"));
        site.capsule(&["publish", "a.told", "--principal", "bob"]).ok();
        site.capsule(&["publish", "a.told"]).ok();
        eventually(|| site.capsule(&["audit", "--area", "ipc"]).stdout.contains("from @operator"));
        assert!(serving.terminate());
        drop(plain);

        let seen = json!([
            1,
            2,
            "EACCES",
            "1 0",
            "EACCES",
            "EACCES",
            "timeout",
            "2 a.hers 1 probe alice 0",
            "ok",
            "ok",
            "ok",
            "1 a.told null @operator default 0",
            "ok"
        ]);
        assert_eq!(site.notes("probe", "default"), [format!("uplink {seen}")]);
        assert_eq!(
            site.audit(&["--area", "uplink", "--outcome", "allowed"])
                .iter()
                .map(|record| record["operation"].as_str().unwrap())
                .collect::<Vec<_>>(),
            ["start", "register", "stop"]
        );
        site.audited("ipc", &[("publish-as", "allowed"), ("publish-as", "denied")]);
    }
}

#[test]
fn revoking_or_removing_stops_an_uplink_whether_or_not_it_listens() {
    for site in Site::with_each_probe(&uplink(json!([["register", "a", "b"], ["until-stop"]]))) {
        site.configure("[capsules.probe.limits]\nshutdownTimeoutMs = 20000");
        let serving = Serving::start(&site);
        let is_up = || state(&site)["registered"] == "b/a";
        eventually(is_up);
        site.capsule(&["revoke", "probe", "--uplink"]).ok();
        eventually(|| state(&site).is_null());
        assert_eq!(site.notes("probe", "default"), [r#"uplink ["ok","ok"]"#]);

        site.install_as("deaf", &uplink(json!([["register", "a", "b"], ["spin"]])), &[]);
        eventually(is_up);
        site.capsule(&["remove", "deaf"]).ok();
        eventually(|| state(&site).is_null());
        assert!(
            site.capsule(&["audit", "--capsule", "deaf"]).stdout.contains("killed after shutdownTimeoutMs")
        );
        eventually(|| descendants(serving.0.id()).iter().all(|&pid| !status(pid, "State").starts_with('R')));
    }
}

#[test]
fn an_uplink_that_passes_a_limit_is_restarted_ever_more_slowly() {
    for site in Site::with_each_probe(&uplink(json!([["allocate", "300"], ["until-stop"]]))) {
        site.configure("[limits]\nmaxMemoryMb = 128");
        let _serving = Serving::start(&site);
        eventually(|| state(&site)["restarts"].as_u64() >= Some(3));
        let log = site.read("../serve.log");
        assert!(
            ["maxMemoryMb", "again in 200ms", "again in 400ms"].iter().all(|words| log.contains(words)),
            "{log}"
        );
    }
}

#[test]
fn the_chat_example_keeps_two_principals_apart_and_survives_a_crash() {
    let site = Site::new();
    let add = |example: &str, flags: &[&str]| {
        site.capsule(
            &[&["add", crate::support::guests::examples().join(example).to_str().unwrap(), "--yes"], flags]
                .concat(),
        )
        .ok()
    };
    add("chat-uplink", &["--act-for", "alice", "--act-for", "bob"]);
    add("chat-notes", &[]);
    for (account, name) in [("1", "alice"), ("2", "bob"), ("3", "carol")] {
        site.capsule(&["identity", "create-user", name]).ok();
        site.capsule(&["identity", "link", "chat", account, name]).ok();
    }
    let serving = Serving::start(&site);
    let connect = || Client::connect(&site, "chat-uplink");
    assert_eq!(connect().ask("9"), "That account belongs to no user.");
    assert!(connect().ask("3").contains("does not let it act for that principal"));
    std::thread::scope(|threads| {
        for (account, name) in [("1", "alice"), ("2", "bob")] {
            threads.spawn(move || {
                let (mut client, mut notes) = (connect(), Vec::new());
                assert_eq!(client.ask(account), format!("Hello, {name}."));
                for turn in 0..4 {
                    notes.push(format!("{name} {turn}"));
                    assert_eq!(client.ask(&notes[turn]), format!("Your notes: {}", notes.join(", ")));
                }
            });
        }
    });

    let cells: Vec<_> =
        descendants(serving.0.id()).into_iter().filter(|&pid| status(pid, "Name") != "bwrap").collect();
    cells
        .iter()
        .for_each(|&pid| _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL));
    eventually(|| {
        !cells.iter().any(|&pid| is_alive(pid))
            && state(&site)["restarts"] == 1
            && state(&site)["running"] == true
    });
    let mut client = connect();
    assert_eq!(client.ask("2"), "Hello, bob.");
    assert_eq!(client.ask("back"), "Your notes: bob 0, bob 1, bob 2, bob 3, back");
}
