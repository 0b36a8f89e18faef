//! Stores, events, commands and variables.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use base64::prelude::*;
use capsule_broker::audit::Outcome;
use capsule_broker::identity::Query;
use capsule_broker::kv::Precondition;
use capsule_broker::{CallReason, ProgressSink, ProgressUpdate, placeholder};
use rustix::io::Errno;
use serde_json::value::RawValue;

use crate::{ALLOWED, DENIED, errno, secret};
use capsule_testkit::Rig;

#[tokio::test]
async fn each_other_effect_needs_its_grant() {
    let all = "kv = ['self']\nidentity = ['admin']\nhost_process = ['sh']\npublish = ['a']\nsubscribe = ['a']\nnet = ['a.test']\n\
        net_bind = ['a']\nuplink = true\nallow_prompt_injection = true";
    for (grants, expected) in [(all, ALLOWED), ("", DENIED)] {
        let mut rig = Rig::new(grants);
        rig.reason = CallReason::Uplink;
        let (broker, store) = (rig.broker(), "self".parse().unwrap());
        let outcomes = [
            errno(broker.kv_write(&store, "a", Precondition::Anything, Some(&1.into()))),
            errno(broker.identity(&Query::CreateUser { name: "a".into() })),
            errno(broker.admit_command("spawn", &["sh".into()])),
            errno(broker.publish("a", RawValue::NULL.to_owned(), None)),
            errno(broker.subscribe("a", None)),
            errno(broker.fake_ip("a.test")),
            errno(broker.listen().await),
            errno(broker.register_uplink("a", "b")),
            DENIED.filter(|_| !broker.may_inject("systemPrompt")),
        ];
        assert_eq!(outcomes, [expected; 9]);
        assert_eq!(rig.recorded(if expected == DENIED { Outcome::Denied } else { Outcome::Allowed }), 9);
    }
}

#[test]
fn only_an_uplink_acts_for_another_and_only_for_those_named() {
    for (is_uplink, other, expected) in [
        (true, "alice", ALLOWED),
        (true, "bob", DENIED),
        (false, "alice", DENIED),
        (false, "default", ALLOWED),
    ] {
        let mut rig = Rig::new("publish = ['a']\nsubscribe = ['a']\nuplink = true");
        rig.config.authority = rig.config.authority.acting_for(["alice".parse().unwrap()].into());
        rig.reason = if is_uplink { CallReason::Uplink } else { CallReason::Tool(None) };
        let broker = rig.broker();
        assert_eq!(errno(broker.subscribe("a", Some(other))), expected);
        assert_eq!(errno(broker.publish("a", RawValue::NULL.to_owned(), Some(other))), expected);
    }
}

#[test]
fn a_command_is_no_file_of_a_guests_and_holds_no_secret() {
    let (name, outside) = ("tool".to_owned(), tempfile::tempdir().unwrap());
    let mut rig = Rig::new("");
    let programs = [
        rig.path("tool"),
        outside.path().join("written/tool"),
        outside.path().join("link"),
        outside.path().join(name),
    ];
    fs::create_dir(outside.path().join("written")).unwrap();
    symlink(&programs[0], &programs[2]).unwrap();
    for program in &programs {
        fs::write(program, "")
            .and_then(|()| fs::set_permissions(program, fs::Permissions::from_mode(0o755)))
            .unwrap();
    }
    let grants = format!("host_process = {programs:?}\nfs_write = [{:?}]", outside.path().join("written"));
    (rig.config.authority, rig.secrets) = (Rig::new(&grants).config.authority, vec![secret("KEY", "a.test")]);
    rig.services.programs.distrust(&rig.path(""));
    rig.services.programs.record_writable(&outside.path().join("written")).unwrap();
    let admit = |program: &std::path::Path, word: &str| {
        errno(rig.broker().admit_command("spawn", &[program.to_str().unwrap().into(), word.into()]))
    };
    assert_eq!(
        programs.each_ref().map(|program| admit(program, "a")),
        [Some(Errno::NOENT), Some(Errno::NOENT), Some(Errno::NOENT), ALLOWED]
    );
    assert_eq!(admit(&programs[3], "value-of-KEY"), DENIED);
}

#[test]
fn only_a_revealed_secret_is_a_variables_value_and_none_is_repeated() {
    let mut rig = Rig::new("");
    rig.secrets = vec![secret("HIDDEN", "a.test"), secret("SHOWN", "a.test")];
    rig.secrets[1].rule.revealed = true;
    rig.config.env =
        rig.secrets.iter().map(|secret| (secret.name.clone(), placeholder(&secret.name))).collect();
    rig.config.env.insert("AUTHORS".parse().unwrap(), "a".into());
    rig.config.defaulted.insert("AUTHORS".parse().unwrap());
    let (broker, hidden) = (rig.broker(), placeholder(&rig.secrets[0].name));
    assert_eq!(broker.env().map(|(_, value)| value).collect::<Vec<_>>(), ["a", &hidden, "value-of-SHOWN"]);
    let of_commands: Vec<_> = broker.command_env().map(|(_, value)| value).collect();
    assert!(
        matches!(&of_commands[..], [padded, shown] if padded.len() == 256 && padded.starts_with(&hidden) && shown == "value-of-SHOWN")
    );

    assert_eq!(broker.redact("a value-of-HIDDEN"), format!("a {hidden}"));
    ["value-of-SHOWN", "1", "1", "2", "3", "4", "5"].into_iter().for_each(|note| broker.note(note.into()));
    assert_eq!(
        broker.notes().iter().map(ToString::to_string).collect::<Vec<_>>(),
        [&placeholder(&rig.secrets[1].name), "1", "2", "3", "4"]
    );
    assert_eq!(broker.redact(&BASE64_STANDARD.encode("value-of-HIDDEN")), hidden);
    let (sender, told) = std::sync::mpsc::channel();
    let reporter: ProgressSink = std::sync::Arc::new(move |step| sender.send(step.message).unwrap());
    broker.report(
        Some(&reporter),
        ProgressUpdate { done: 1.0, total: None, message: Some("value-of-HIDDEN".into()) },
    );
    assert_eq!(told.try_recv().unwrap(), Some(hidden));
    assert!(!format!("{broker:?}").contains("value-of"));
}

#[test]
fn an_uplink_registers_only_a_name_and_a_platform_of_some_length() {
    let mut rig = Rig::new("uplink = true");
    rig.reason = CallReason::Uplink;
    let (broker, long) = (rig.broker(), |length| "a".repeat(length));
    for (name, platform) in [("", "a"), ("a", ""), (&long(1023), "a"), (&long(9999), "a")] {
        assert_eq!(errno(broker.register_uplink(name, platform)), Some(Errno::INVAL));
    }
    broker.register_uplink(&long(1022), "b").unwrap();
    assert_eq!(broker.registration(), Some(format!("b/{}", long(1022))));
}
