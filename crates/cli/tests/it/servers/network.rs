//! Ordinary clients in a server's cell, against hosts in the test's own network namespace.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use super::packages::run;
use crate::support::processes::eventually;
use crate::support::python_server::{PYTHON, add_python, with_python, write_server};
use crate::support::session::Session;
use crate::support::site::{Ran, Site};
use crate::support::world::World;

const TOKEN: &str = "xoxb-1234567890-abcdefghijklmnop";
const PRELUDE: &str = "
import http.client, select, socket, subprocess
def ask(method, path, body=None, connection=None, **headers):
    connection = connection or http.client.HTTPSConnection('api.example.test')
    connection.request(method, path, body, {name.replace('_', '-'): value for name, value in headers.items()})
    response = connection.getresponse()
    return response.status, response.read().decode()
def node(code):
    return subprocess.run(['/usr/bin/env', 'node', '-e', code], capture_output=True, text=True).stdout.strip()
";

/// A session with a Python server that has `flags` and Node, and the secret `KEY` if they name it.
fn start(flags: &[&str]) -> (World, Session) {
    let world = World::around(Site::new(), "");
    let mut add = world.program();
    add.args(["add", PYTHON, "--yes", "--name", "python", "--secrets-from-env", "--host-process", "node"])
        .args(flags);
    Ran::of(add.args(["--", &write_server(&world, "python", "")]).env("KEY", TOKEN)).ok();
    let mut session = Session::start(&world);
    session.python(PRELUDE);
    (world, session)
}

const NET: [&str; 2] = ["--net", "api.example.test"];
const SECRET: [&str; 2] = ["--secret", "KEY=api.example.test"];

#[test]
fn connect_blocks_fails_and_takes_signals_as_it_does_outside() {
    let (_world, mut session) =
        start(&["--net-connect", "silent.test:5432", "--net-connect", "other.test:*"]);
    let code = "
def attempt(host, port, wait):
    s = socket.socket(); s.setblocking(False)
    return s.connect_ex((host, port)), s.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if select.select([], [s], [], wait)[1] else 'waits'
result = attempt('silent.test', 5432, 0.3), attempt('other.test', 5432, 30), attempt('other.test', 9, 30)";
    assert_eq!(session.python(code), "((115, 'waits'), (115, 0), (115, 111))");

    let code = "
import signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
result = 0
for timeout in [None, 30] * 100:
    with socket.create_connection(('other.test', 6379), timeout) as s:
        s.sendall(b'a'); s.shutdown(socket.SHUT_WR); result += s.recv(9) == b'echo a'
signal.setitimer(signal.ITIMER_REAL, 0)";
    assert_eq!(session.python(code), "200");
}

#[test]
fn a_loopback_port_is_reached_only_if_it_is_named_and_a_refusal_is_told() {
    let listeners = ["127.0.0.1:0", "[::1]:0"].map(|address| TcpListener::bind(address).unwrap());
    for listener in listeners {
        let (address, site) = (listener.local_addr().unwrap(), with_python(Site::new(), &[], ""));
        let connect = format!(
            "import socket; socket.create_connection(('{}', {})).sendall(b'a')",
            address.ip(),
            address.port()
        );
        let refused = Session::start(&site).python(&connect);
        assert!(refused.starts_with("ConnectionRefusedError"), "{refused}");
        assert!(address.is_ipv6() || refused.contains(&format!("--net-connect {address}")), "{refused}");

        let endpoint = address.to_string();
        site.capsule(&["grant", "python", "--net-connect", &endpoint, "--allow-private", &endpoint]).ok();
        let mut session = Session::start(&site);
        assert_eq!(session.python(&connect), "None");
        assert_eq!(std::io::read_to_string(listener.accept().unwrap().0).unwrap(), "a");
    }
}

#[test]
fn a_request_and_its_answer_arrive_as_they_were_sent() {
    let (_world, mut session) = start(&NET);
    let path = r#"/a/../%2e/b|c?q='a'&f={b}&e=%7e%zz"#;
    assert_eq!(
        session.python(&format!(
            "result = ask('GET', {path:?})[1] == {:?}",
            format!("GET api.example.test{path}")
        )),
        "True"
    );
    // The host closes each connection when it is used again.
    let again =
        "result = [ask(method, '/once', body)[0] for method, body in [('GET', None), ('POST', 'a')] * 3]";
    assert_eq!(session.python(again), "[200, 200, 200, 200, 200, 200]");
    assert_eq!(session.python("result = ask('PUT', '/too-large', bytes(32 << 20))"), "(413, 'too large')");
}

const WEBSOCKET: &str = "
def exchange(message, upgrade='websocket'):
    c = http.client.HTTPSConnection('api.example.test', timeout=30); c.connect()
    c.sock.sendall(f'GET /socket HTTP/1.1\\r\\nHost: api.example.test\\r\\nConnection: Upgrade\\r\\nUpgrade: {upgrade}\\r\\nAuthorization: {os.environ.get(\"KEY\", \"none\")}\\r\\n\\r\\n'.encode())
    stream = c.sock.makefile('rb'); status = stream.readline().split()[1]
    while stream.readline().strip(): pass
    if status != b'101': return status
    c.sock.sendall(bytes([0x81, 0x80 | len(message), 0, 0, 0, 0]) + message.encode())
    return stream.read(stream.read(2)[1]).decode()
";

#[test]
fn a_websocket_is_carried_and_no_other_upgrade() {
    let (_world, mut session) = start(&NET);
    assert_eq!(
        session.python(&format!("{WEBSOCKET}result = exchange('a'), exchange('a', 'h2c')")),
        "('none a', b'200')"
    );

    let (world, mut session) = start(&SECRET);
    assert_eq!(
        session.python(&format!("{WEBSOCKET}result = exchange('a') == os.environ['KEY'] + ' a'")),
        "True"
    );
    assert_eq!(world.requests()[0], json!({ "authorization": TOKEN, "message": "a" }));
    let identify =
        "result = exchange('{\"d\":{\"token\":\"%s\"}}' % os.environ['KEY']).count(os.environ['KEY'])";
    assert!(session.python(identify).contains("--secret-in 'KEY=body:d.token'"));
    assert_eq!(world.requests().len(), 1);
}

#[test]
fn http2_is_carried_with_its_trailers() {
    let call = "
const request = require('http2').connect('https://api.example.test:8444').request({ ':method': 'POST', ':path': '/a.B/C', te: 'trailers', authorization: process.env.KEY ?? 'none' })
let said = ''
request.on('data', (piece) => (said += piece)).on('trailers', (trailers) => (said += ` ${trailers['grpc-status']} ${trailers.echo === (process.env.KEY ?? 'none')}`))
request.on('close', () => { console.log(said); process.exit() }).end('body')";
    for (flags, sent) in [(&NET, "none"), (&["--secret", "KEY=api.example.test:8444"], TOKEN)] {
        let (world, mut session) = start(flags);
        assert_eq!(session.python(&format!("result = node({})", json!(call))), "'trailers body 0 true'");
        assert_eq!(
            world.requests(),
            [json!({ "authority": "api.example.test:8444", "authorization": sent })]
        );
        let fronted = call.replace("':path'", "':authority': 'other.test', ':path'");
        assert!(session.python(&format!("result = node({})", json!(fronted))).contains("another host"));
    }
}

#[test]
fn services_and_texts_are_looked_up_for_granted_names_alone() {
    let (world, mut session) = start(&["--net-connect", "db.example.test:5432"]);
    let look = |kind: &str, name: &str| {
        format!(
            "result = node('dns.promises.resolve{kind}(\"{name}\").then((all) => console.log(all[0].name ?? all[0][0]), (error) => console.log(error.code))')"
        )
    };
    assert!(
        session
            .python(&look("Srv", "_mongodb._tcp.other.test"))
            .starts_with("'ENOTFOUND'\nCapsule denied net")
    );
    assert!(session.python(&look("Txt", "data.db.example.test")).starts_with("'ENOTFOUND'"));
    assert_eq!(world.requests(), Vec::<Value>::new());
    assert_eq!(session.python(&look("Srv", "_mongodb._tcp.db.example.test")), "'shard.test'");
    assert_eq!(session.python(&look("Txt", "db.example.test")), "'replicaSet=a'");
}

#[test]
fn a_client_that_trusts_only_certifis_bundle_works() {
    let world = World::around(Site::new(), "");
    let script = write_server(&world, "python", "");
    let fill = format!(
        "{PYTHON} -m venv --without-pip .venv; cd .venv/lib/*/site-packages; mkdir certifi; echo >certifi/cacert.pem"
    );
    run(&world, "../python", &fill);
    world.capsule(&[&["add", &script, "--yes", "--name", "python"][..], &NET].concat()).ok();
    let code = format!(
        "{PRELUDE}import glob, ssl
trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT); trust.load_verify_locations(glob.glob('/server/venv/lib/*/*/certifi/cacert.pem')[0])
result = ask('GET', '/', connection=http.client.HTTPSConnection('api.example.test', context=trust))[0]"
    );
    assert_eq!(Session::start(&world).python(&code), "200");
}

#[test]
fn a_client_decides_for_itself_on_an_untrusted_certificate_of_a_private_host_alone() {
    let (world, mut session) =
        start(&["--net", "127.0.0.1", "--net", "unlisted.test", "--allow-private", "127.0.0.1:8443"]);
    let ask = |host: &str, context: &str| {
        format!(
            "import ssl; result = ask('GET', '/', connection=http.client.HTTPSConnection('{host}', context=ssl.{context}()))[0]"
        )
    };
    assert!(
        session
            .python(&ask("127.0.0.1:8443", "create_default_context"))
            .starts_with("SSLCertVerificationError")
    );
    assert!(
        session
            .python(&ask("unlisted.test", "_create_unverified_context"))
            .contains("could not reach unlisted.test")
    );
    assert!(world.requests().is_empty());
    assert_eq!(session.python(&ask("127.0.0.1:8443", "_create_unverified_context")), "200");
}

#[test]
fn the_network_works_while_another_supervisor_holds_the_seccomp_listener() {
    let world = World::around(Site::new(), "");
    let supervisor = "#include <linux/filter.h>\n#include <linux/seccomp.h>\n#include <sys/prctl.h>\n#include <sys/syscall.h>\n#include <unistd.h>
        int main(int count, char **words) {
            struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
            struct sock_fprog filter = { 1, &allow };
            prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
            return listener < 0 || dup(listener) < 0 || execv(words[1], words + 1);
        }";
    world.write("../supervisor.c", supervisor);
    run(&world, "../", "cc -o supervisor supervisor.c");
    add_python(&world, "python", &NET, "").ok();
    let supervised = |words: &[&str]| {
        Ran::of(world.as_account(world.path("../supervisor")).arg(world.binary()).args(words))
    };
    let code = format!("code={PRELUDE}result = ask('GET', '/')[0]");
    assert_eq!(supervised(&["call", "python", &code]).ok().stdout.trim(), "200");
    assert!(supervised(&["doctor"]).ok().stdout.contains("another supervisor"));
    assert!(!world.capsule(&["doctor"]).ok().stdout.contains("another supervisor"));
}

#[test]
fn a_secret_goes_outside_headers_only_where_the_operator_has_named() {
    let (world, mut session) = start(&SECRET);
    assert_eq!(
        session.python("key = os.environ['KEY']; result = key[:5], len(key), key[5:15].isdigit()"),
        "('xoxb-', 32, True)"
    );
    assert_eq!(session.python("result = 'abcdefghijklmnop' in key"), "False");
    let rows = [
        ("KEY=query:key", "ask('GET', '/maps?q=%7e&key=' + key)", format!("/maps?q=%7e&key={TOKEN} ")),
        ("KEY=path:/bot", "ask('GET', f'/bot{key}/me')", format!("/bot{TOKEN}/me ")),
        (
            "KEY=body:api_key",
            "ask('POST', '/', '{\"n\": 1.10, \"api_key\": \"%s\"}' % key, content_type='application/json')",
            format!("/ {{\"n\": 1.10, \"api_key\": \"{TOKEN}\"}}"),
        ),
        (
            "KEY=body:token",
            "ask('POST', '/', 'a=%7e&token=' + key, content_type='application/x-www-form-urlencoded')",
            format!("/ a=%7e&token={TOKEN}"),
        ),
    ];
    for (index, (place, request, received)) in rows.iter().enumerate() {
        let code = format!("{PRELUDE}key = os.environ['KEY']; result = key in {request}[1]");
        let refused = Session::start(&world).python(&code);
        assert!(refused.contains(&format!("capsule grant python --secret-in '{place}'")), "{refused}");
        assert_eq!(world.requests().len(), index);
        world.capsule(&["grant", "python", "--secret-in", place]).ok();
        assert_eq!(Session::start(&world).python(&code), "True");
        let last = &world.requests()[index];
        assert_eq!(
            &format!("{} {}", last["url"].as_str().unwrap(), last["body"].as_str().unwrap_or_default()),
            received
        );
    }
    let mut session = Session::start(&world);
    session.python(&format!("{PRELUDE}key = os.environ['KEY']"));
    for request in [
        "'GET', '/maps?q=' + key",
        "'GET', f'/notes/bot{key}'",
        "'POST', '/', '{\"api_key\": \"see %s\"}' % key, content_type='application/json'",
    ] {
        assert!(session.python(&format!("ask({request})")).contains("Capsule denied"), "{request}");
    }
    assert_eq!(world.requests().len(), rows.len());
    assert!(!world.capsule(&["audit"]).ok().stdout.contains(TOKEN));
}

#[test]
fn a_placeholder_that_goes_to_another_host_is_told_with_the_command_that_mends_it() {
    let (world, mut session) = start(&["--secret", "KEY=example.test", "--net", "api.example.test"]);
    let code = format!("{PRELUDE}ask('GET', '/auth', authorization=os.environ['KEY']); 1 / 0");
    assert!(session.python(&code).contains("capsule grant python --secret KEY=api.example.test"));
    world.capsule(&["grant", "python", "--secret", "KEY=api.example.test"]).ok();
    Session::start(&world).python(&code);
    assert_eq!(
        Vec::from_iter(world.requests().iter().map(|request| request["authorization"] == TOKEN)),
        [false, true]
    );
}

#[test]
fn a_secret_can_be_among_a_servers_arguments() {
    let site = Site::new();
    let flags = ["add", PYTHON, "--yes", "--name", "python", "--secrets-from-env", "--reveal", "KEY", "--"];
    let words = [&*write_server(&site, "python", ""), "--key=${KEY}", "${OTHER}"];
    Ran::of(site.program().args(flags).args(words).env("KEY", "made-up")).ok();
    assert_eq!(
        Session::start(&site)
            .python("import sys; result = sys.argv[1:] == ['--key=made' + '-up', '${OTHER}']"),
        "True"
    );
    assert!(!site.capsule(&["show", "python"]).ok().stdout.contains("made-up"));
}

#[test]
fn a_servers_login_port_is_reached_once_it_is_allowed() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let listen = format!("import socket; listener = socket.create_server(('127.0.0.1', {port}))");
    let (site, visit) = (with_python(Site::new(), &[], ""), || TcpStream::connect(("127.0.0.1", port)));
    let mut session = Session::start(&site);
    session.python(&listen);
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(visit().is_err());

    site.capsule(&["grant", "python", "--listen-port", &port.to_string()]).ok();
    let mut session = Session::start(&site);
    session.python("1");
    assert!(visit().is_err());
    session.python(&listen);
    // A client that closes its socket at once cannot be identified, so the first one stays open.
    let mut first_browser = None;
    eventually(|| visit().is_ok_and(|browser| first_browser.insert(browser).write_all(b"first").is_ok()));
    let (mut browser, mut answer) = (visit().unwrap(), String::new());
    session.python("listener.accept(); listener.accept()[0].sendall(b'logged in'); listener.close()");
    browser.read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "logged in");
    eventually(|| visit().is_err());
}
