//! What a server has written, or is still saving, survives the end of its cell.

use super::create_server_site;
use crate::support::session::Session;

/// Keeps the server from exiting when its input closes.
const STAY_ALIVE: &str = "import threading, time; threading.Timer(600, print).start()";

#[test]
fn a_write_through_a_shared_mapping_is_on_the_disk_when_its_call_returns() {
    let site = create_server_site("");
    site.write("data", ".".repeat(8192));
    let mut session = Session::start(&site);
    session.python("import mmap; file = open('data', 'r+b'); mapping = mmap.mmap(file.fileno(), 0); mapping[:5] = b'first'");
    assert!(site.read("data").starts_with("first"));
    session.python("mapping[4096:4102] = b'second'");
    drop(session);
    assert_eq!(site.read("data").replace('.', ""), "firstsecond");
    site.capsule(&["undo", "--yes"]).ok();
    assert_eq!(site.read("data").replace('.', ""), "first");
}

#[test]
fn a_mapped_write_after_the_last_call_survives_a_server_that_must_be_killed() {
    let site = create_server_site("");
    site.write("data", ".".repeat(4096));
    let mut session = Session::start(&site);
    session.python(&format!(
        "{STAY_ALIVE}; import mmap, signal; file = open('data', 'r+b'); mapping = mmap.mmap(file.fileno(), 0)\n\
         signal.signal(signal.SIGTERM, lambda *_: mapping.write(b'saved'))"
    ));
    session.finish();
    assert!(site.read("data").starts_with("saved"));
}

#[test]
fn a_slow_save_at_exit_finishes_under_the_default_limits() {
    let site = create_server_site("");
    site.write("state", "old");
    let code = "code=import atexit, time\n\
                def save():\n  with open('state', 'w') as file: time.sleep(4.5); file.write('new')\n\
                atexit.register(save)";
    site.capsule(&["call", "python", code]).ok();
    assert_eq!(site.read("state"), "new");
}

#[test]
fn a_server_that_saves_only_on_sigterm_gets_the_signal() {
    let site = create_server_site("");
    let handler = "lambda *_: (open('state', 'w').write('saved'), os._exit(0))";
    site.capsule(&[
        "call",
        "python",
        &format!("code={STAY_ALIVE}; import signal; signal.signal(signal.SIGTERM, {handler})"),
    ])
    .ok();
    assert_eq!(site.read("state"), "saved");
}

#[test]
fn a_server_that_never_stops_saving_is_killed_at_the_save_timeout() {
    let site = create_server_site("[limits]\nshutdownTimeoutMs = 300\nsaveTimeoutMs = 1000").capped();
    let code = "code=import atexit, signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n\
                def save():\n  with open('state', 'w') as file: time.sleep(200); file.write('new')\n\
                atexit.register(save)";
    site.capsule(&["call", "python", code]).ok();
    assert!(!site.exists("state") || site.read("state").is_empty());
}

#[test]
fn a_slow_save_through_a_descriptor_that_was_already_open_finishes() {
    let site = create_server_site("[limits]\nshutdownTimeoutMs = 1000");
    let code = "code=import atexit, time; file = open('state', 'w', buffering=1)\n\
                def save():\n  for _ in range(30): file.write('line\\n'); time.sleep(0.1)\n\
                atexit.register(save)";
    site.capsule(&["call", "python", code]).ok();
    assert_eq!(site.read("state").lines().count(), 30);
}
