//! Secrets and logins stay in the keyring, whichever process writes them.

use std::fs::File;
use std::process::Command;

use serde_json::json;

use crate::support::keyring::Keyring;
use crate::support::python_server::{PYTHON, write_server};
use crate::support::remote::RemoteServers;
use crate::support::session::{Session, all_text};
use crate::support::site::{CAPSULE, Ran, Site};

fn add_oauth_server(context: &Site, servers: &RemoteServers, keyring: &Keyring<'_>) {
    let mut command = keyring.create_command(CAPSULE);
    command.env("BROWSER", context.path("../browser")).args(["add", &servers.url("oauth"), "--yes"]);
    Ran::of(command.args(["--allow-private", &servers.address, "--allow-private", &servers.issuer])).ok();
}

fn is_in_state_files(context: &Site, text: &str) -> bool {
    Ran::of(context.command("grep").args(["-rq", "--include=secrets.json", text, "../state"])).success
}

fn count_refreshes(context: &Site) -> usize {
    context.read("../remote/log").matches("grant refresh_token").count()
}

#[test]
fn a_refresh_without_a_bus_address_keeps_the_tokens_in_the_keyring() {
    let context = Site::new();
    let (servers, keyring) = (RemoteServers::start(&context), Keyring::start(&context));
    add_oauth_server(&context, &servers, &keyring);
    for expected_count in 1..=2 {
        servers.order(&context, "expire");
        Ran::of(keyring.create_agent_command().args(["call", "echo_oauth", "text=a"])).ok();
        assert_eq!(count_refreshes(&context), expected_count);
        assert!(!is_in_state_files(&context, "access_token") && !is_in_state_files(&context, "update"));
        assert_eq!(keyring.count_items("\"access_token\""), 1);
    }
}

#[test]
fn a_rotated_refresh_token_survives_a_keyring_outage_and_is_not_stored_in_plaintext() {
    let context = Site::new();
    let (servers, keyring) = (RemoteServers::start(&context), Keyring::start(&context));
    add_oauth_server(&context, &servers, &keyring);
    let mut session = Session::spawn(&mut keyring.create_agent_command(), &[]);
    let mut call_echo = || {
        let result =
            session.request("tools/call", json!({ "name": "echo_oauth", "arguments": { "text": "a" } }));
        assert_eq!(all_text(&result), "a");
    };
    call_echo();
    keyring.run_disconnected(|| {
        for _ in 0..2 {
            servers.order(&context, "expire");
            call_echo();
        }
    });
    drop(session);
    assert!(!is_in_state_files(&context, "access_token") && is_in_state_files(&context, "update"));

    // The authorization server accepts only the latest refresh token.
    servers.order(&context, "expire");
    keyring.run_capsule(&["call", "echo_oauth", "text=a"]).ok();
    assert_eq!((count_refreshes(&context), is_in_state_files(&context, "update")), (3, false));
}

#[test]
fn setting_a_secret_fails_rather_than_move_it_to_the_file() {
    let context = Site::with_probe("[env]\nKEY = { type = 'secret' }");
    let keyring = Keyring::start(&context);
    let set_secret = |command, value| set_secret(&context, command, &["probe", "KEY"], value);
    set_secret(keyring.create_command(CAPSULE), "made-up-first").ok();
    set_secret(keyring.create_agent_command(), "made-up-second").ok();
    keyring.run_disconnected(|| {
        set_secret(keyring.create_agent_command(), "made-up-third").fails(&["keyring"]);
        set_secret(keyring.create_command(CAPSULE), "made-up-third").fails(&["keyring"]);
    });
    assert!(!is_in_state_files(&context, "made-up"));
    assert_eq!(["made-up-first", "made-up-second"].map(|value| keyring.count_items(value)), [0, 1]);
}

fn set_secret(context: &Site, mut command: Command, arguments: &[&str], value: &str) -> Ran {
    context.write("../value", value);
    Ran::of(
        command.args(["secret", "set"]).args(arguments).stdin(File::open(context.path("../value")).unwrap()),
    )
}

#[test]
fn a_first_secret_goes_to_the_keyring_without_a_bus_address_and_moves_the_others() {
    let context = Site::with_probe("[env]\nKEY = { type = 'secret' }\nOTHER = { type = 'secret' }");
    set_secret(&context, context.program(), &["probe", "KEY"], "made-up-first").ok();
    set_secret(&context, context.program(), &["probe", "OTHER"], "made-up-replaced").ok();
    assert!(is_in_state_files(&context, "made-up-first"));

    let keyring = Keyring::start(&context);
    set_secret(&context, keyring.create_agent_command(), &["probe", "OTHER"], "made-up-second").ok();
    assert!(!is_in_state_files(&context, "made-up"));
    let values = ["made-up-first", "made-up-second", "made-up-replaced"];
    assert_eq!(values.map(|value| keyring.count_items(value)), [1, 1, 0]);
}

#[test]
fn a_first_secret_is_not_stored_in_the_file_once_another_capsule_uses_the_keyring() {
    let context = Site::with_probe("[env]\nKEY = { type = 'secret' }");
    let keyring = Keyring::start(&context);
    let mut add_command = keyring.create_command(CAPSULE);
    add_command.args(["add", PYTHON, "--yes", "--name", "python", "--secrets-from-env", "--reveal", "KEY"]);
    Ran::of(add_command.args(["--", &write_server(&context, "python", "")]).env("KEY", "made-up-first")).ok();
    keyring.run_disconnected(|| {
        set_secret(&context, keyring.create_agent_command(), &["probe", "KEY"], "made-up-second")
            .fails(&["keyring"]);
    });
    assert!(!is_in_state_files(&context, "made-up"));
    set_secret(&context, keyring.create_agent_command(), &["probe", "KEY"], "made-up-second").ok();
    assert_eq!(keyring.count_items("made-up-second"), 1);
}
