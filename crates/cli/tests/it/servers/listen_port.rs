//! `--listen-port` and the other users of the machine.

use std::net::TcpListener;

use crate::support::processes::eventually as wait_until;
use crate::support::python_server::{PYTHON, with_python};
use crate::support::session::Session;
use crate::support::site::{Ran, Site};

/// Prints what `host`:`port` sends before it closes the connection.
const CLIENT: &str =
    "import socket, sys; print(socket.create_connection(sys.argv[1:], 60).recv(99).decode())";

fn find_free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

/// Waits for the port to open, and returns what a client receives. Running it as another user takes root or `sudo`.
fn read_port(context: &Site, host: &str, port: &str, is_other_user: bool) -> String {
    let prefix = match (is_other_user, rustix::process::geteuid().is_root()) {
        (false, _) => "env",
        (true, true) => "setpriv --reuid 65534 --regid 65534 --clear-groups",
        (true, false) => "sudo --non-interactive --user nobody",
    };
    let (mut words, mut received) = (prefix.split(' '), String::new());
    let mut client = context.command(words.next().unwrap());
    client.args(words).args([PYTHON, "-c", CLIENT, host, port]).current_dir("/");
    wait_until(|| {
        let output = Ran::of(&mut client);
        assert!(output.success || output.stderr.contains("ConnectionRefusedError"), "{output:?}");
        received = output.stdout.trim().to_owned();
        output.success
    });
    received
}

#[test]
fn a_servers_port_accepts_its_own_user_and_no_other() {
    let port = find_free_port();
    let context = with_python(Site::new(), &["--listen-port", &port], "");
    let mut session = Session::start(&context);
    session.python(&format!(
        "import socket, threading
listener = socket.create_server(('127.0.0.1', {port}))
def serve():
    while True: listener.accept()[0].sendall(b'canary')
threading.Thread(target=serve, daemon=True).start()"
    ));
    for host in ["127.0.0.1", "::ffff:127.0.0.1"] {
        assert_eq!(read_port(&context, host, &port, true), "");
        assert_eq!(read_port(&context, host, &port, false), "canary");
    }
    context.denied(&["accept", "another user"]);
}

#[test]
fn an_sdk_guests_port_accepts_its_own_user_and_no_other() {
    for context in Site::with_each_probe("[capabilities]\nnet_bind = ['tcp://0.0.0.0:1']") {
        let port = find_free_port();
        context.capsule(&["grant", "probe", "--listen-port", &port]).ok();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let received =
                    [true, false].map(|is_other_user| read_port(&context, "127.0.0.1", &port, is_other_user));
                assert_eq!(received, ["", "canary"]);
            });
            context.expect(&[
                (&["listen"], "1"),
                (&["receive", "20000"], "connected 2"),
                (&["send", "2", "canary"], "ok"),
            ]);
        });
        context.denied(&["accept", "another user"]);
    }
}
