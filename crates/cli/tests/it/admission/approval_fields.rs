//! A change to any field of an approval changes the screen, and counts as a widening or a narrowing.

use std::collections::BTreeSet;

use capsule_host::policy::ChangeDirection::{Narrowing, Widening};
use capsule_host::policy::{
    Approval, ApprovalField as Field, Capabilities, ChangeDirection, Contributions, Digest, EnvVar,
    InstallOptions, Kind, Lifetime, Manifest, Pins, Policy, Runtime,
};
use capsule_host::{Grant, Terms, Unconfirmed};

use crate::support::shell_server;
use crate::support::site::{Ran, Site};

/// The changed field, the direction of the change, the direction of its reversal, and the change.
type Row<'a, T> = (Field, ChangeDirection, ChangeDirection, &'a dyn Fn(&mut T));

fn install_server() -> (Site, Approval) {
    let context = Site::new();
    context.write("server.mjs", shell_server::source("mjs"));
    let flags = ["--net", "a.test", "--net", "b.test", "--secret", "KEY=a.test", "--env", "MODE=fast"];
    Ran::of(shell_server::add(&context, "./server.mjs").args(flags)).ok();
    let policy = Policy::parse("policy.toml", context.read("../state/policy.toml").as_bytes()).unwrap();
    (context, policy.capsules["shell"].clone())
}

fn read_blob(context: &Site, digest: Digest) -> String {
    context.read(&format!("../state/store/{digest}"))
}

fn write_blob(context: &Site, text: String) -> Digest {
    let digest = Digest::of(&text);
    if !context.exists(&format!("../state/store/{digest}")) {
        context.write(&format!("../state/store/{digest}"), text);
    }
    digest
}

/// Stores `approval` in the policy, and returns its detailed screen.
fn render_screen(context: &Site, approval: &Approval) -> String {
    let policy = serde_json::json!({ "version": 1, "capsules": { "shell": approval } });
    context.write("../state/policy.toml", toml::to_string(&policy).unwrap());
    context.capsule(&["show", "shell"]).ok().stdout
}

fn parse_capabilities(table: &str) -> Capabilities {
    toml::from_str(table).unwrap()
}

fn parse_set<T: std::str::FromStr<Err: std::fmt::Debug> + Ord>(text: &str) -> BTreeSet<T> {
    [text.parse().unwrap()].into()
}

#[test]
fn every_approval_field_is_displayed_and_classified() {
    let (context, baseline) = install_server();
    // A new field does not compile here. Give it a row below.
    let Approval {
        source: _,
        version: _,
        generated: _,
        interpreter: _,
        install: InstallOptions { with: _, python: _, node: _, program: _, headers: _, mounts: _ },
        prefix: _,
        pins: Pins { manifest, artifact, descriptors },
        previous: _,
        contributes: Contributions { tools: _, prompt_sections: _, prompt_hook: _ },
        grants: _,
        narrowed: _,
        allow_private: _,
        reveal: _,
        secret_in: _,
        ask: _,
        confirm: _,
        only_for: _,
        only_in: _,
        act_for: _,
        listen_port: _,
        env: _,
        limits: _,
    } = baseline;
    let other_manifest = write_blob(&context, read_blob(&context, manifest) + "# A comment\n");
    let other_descriptors =
        write_blob(&context, read_blob(&context, descriptors).replace("a command", "anything"));
    let other_host = Kind::Net.parse("c.test").unwrap();
    let rows: &[Row<Approval>] = &[
        (Field::Source, Widening, Widening, &|new| new.source = "/other.mjs".into()),
        (Field::Version, Widening, Widening, &|new| new.version = "2".into()),
        (Field::Generated, Narrowing, Widening, &|new| new.generated = false),
        (Field::Interpreter, Widening, Widening, &|new| new.interpreter = vec!["node".into()]),
        (Field::Install, Widening, Widening, &|new| new.install.with = vec!["extra".into()]),
        (Field::Install, Widening, Widening, &|new| new.install.python = Some("3.13".into())),
        (Field::Install, Widening, Widening, &|new| new.install.node = Some("26".into())),
        (Field::Install, Widening, Widening, &|new| new.install.program = Some("other".into())),
        (Field::Install, Widening, Narrowing, &|new| new.install.headers = [("A".into(), "b".into())].into()),
        (Field::Install, Widening, Narrowing, &|new| {
            new.install.mounts = [("/a".into(), "/b".into())].into()
        }),
        (Field::Prefix, Widening, Widening, &|new| new.prefix = "a_".parse().ok()),
        (Field::ManifestPin, Widening, Widening, &|new| new.pins.manifest = other_manifest),
        (Field::DescriptorsPin, Widening, Widening, &|new| new.pins.descriptors = other_descriptors),
        (Field::Previous, Widening, Narrowing, &|new| new.previous = Some(new.pins)),
        (Field::Tools, Narrowing, Widening, &|new| new.contributes.tools.clear()),
        (Field::PromptSections, Widening, Narrowing, &|new| new.contributes.prompt_sections = parse_set("a")),
        (Field::PromptHook, Widening, Narrowing, &|new| new.contributes.prompt_hook = true),
        (Field::Grants, Widening, Narrowing, &|new| new.grants.extend([other_host.clone()])),
        (Field::Narrowed, Narrowing, Widening, &|new| new.narrowed.extend([other_host.clone()])),
        (Field::AllowPrivate, Widening, Narrowing, &|new| new.allow_private = parse_set("a.test:80")),
        (Field::Reveal, Widening, Narrowing, &|new| new.reveal = parse_set("KEY")),
        (Field::SecretIn, Widening, Narrowing, &|new| new.secret_in = parse_set("KEY=query:key")),
        (Field::Ask, Widening, Narrowing, &|new| new.ask = true),
        (Field::Confirm, Narrowing, Widening, &|new| new.confirm = parse_set("sh")),
        (Field::OnlyFor, Narrowing, Widening, &|new| new.only_for = Some(parse_set("alice"))),
        (Field::OnlyIn, Narrowing, Widening, &|new| new.only_in = Some(parse_set("/project"))),
        (Field::ActFor, Widening, Narrowing, &|new| new.act_for = parse_set("alice")),
        (Field::ListenPort, Widening, Narrowing, &|new| new.listen_port = "4000".parse().ok()),
        (Field::Env, Narrowing, Widening, &|new| new.env.clear()),
        (Field::Limits, Widening, Widening, &|new| new.limits.max_memory_mb = Some(4096)),
    ];
    let mut screens = BTreeSet::from([render_screen(&context, &baseline)]);
    assert!(
        screens.contains(&render_screen(&context, &baseline)) && baseline.compare_with(&baseline).is_empty()
    );
    for (index, &(field, direction, reverse_direction, change)) in rows.iter().enumerate() {
        let mut changed = baseline.clone();
        change(&mut changed);
        assert_eq!(changed.compare_with(&baseline), [(field, direction)].into(), "row {index}");
        assert_eq!(baseline.compare_with(&changed), [(field, reverse_direction)].into(), "row {index}");
        assert!(screens.insert(render_screen(&context, &changed)), "row {index}: the screen omits {field}");
    }

    // The manifest pins the artifact too, so the two change together.
    let mut changed = baseline.clone();
    let other_artifact = write_blob(&context, read_blob(&context, artifact) + "\n");
    let text = read_blob(&context, manifest).replace(&artifact.to_string(), &other_artifact.to_string());
    (changed.pins.artifact, changed.pins.manifest) = (other_artifact, write_blob(&context, text));
    assert_eq!(changed.compare_with(&baseline)[&Field::ArtifactPin], Widening);
    assert!(render_screen(&context, &changed).contains(&other_artifact.to_string()));
}

#[test]
fn every_manifest_field_that_affects_the_guest_is_classified() {
    let (context, approval) = install_server();
    let baseline =
        Manifest::parse("manifest", read_blob(&context, approval.pins.manifest).as_bytes()).unwrap();
    let removed_host = Kind::Net.parse("b.test").unwrap();
    let rows: &[Row<Manifest>] = &[
        (Field::Args, Widening, Widening, &|new| new.args = vec!["--all".into()]),
        (Field::Lifetime, Narrowing, Widening, &|new| new.lifetime = Lifetime::Call),
        (Field::Requests, Narrowing, Widening, &|new| {
            new.requests = new.requests.iter().filter(|request| **request != removed_host).cloned().collect()
        }),
        (Field::Variables, Narrowing, Widening, &|new| {
            new.env.insert("KEY".parse().unwrap(), EnvVar::Secret { hosts: BTreeSet::new() });
        }),
        (Field::Runtime, Widening, Widening, &|new| new.runtime = Runtime::Node),
        (Field::Handlers, Widening, Narrowing, &|new| {
            new.handlers.insert("a.b".parse().unwrap(), "handle".parse().unwrap());
        }),
    ];
    let render_without_digests = |manifest: &Manifest| {
        let pins = Pins { manifest: write_blob(&context, manifest.to_toml()), ..approval.pins };
        let screen = render_screen(&context, &Approval { pins, ..approval.clone() });
        screen.lines().filter(|line| !line.contains("sha256:")).collect::<String>()
    };
    for &(field, direction, reverse_direction, change) in rows {
        let mut changed = baseline.clone();
        change(&mut changed);
        assert_eq!(changed.compare_with(&baseline), [(field, direction)].into());
        assert_eq!(baseline.compare_with(&changed), [(field, reverse_direction)].into());
        // A server's manifest with another runtime or with handlers does not activate.
        if ![Field::Runtime, Field::Handlers].contains(&field) {
            assert_ne!(render_without_digests(&changed), render_without_digests(&baseline), "{field}");
        }
    }
}

#[test]
fn grants_and_limits_are_ordered_by_what_they_allow() {
    let with_grants = |table: &str| Approval { grants: parse_capabilities(table), ..Approval::default() };
    let with_timeout = |milliseconds| {
        let mut approval = Approval::default();
        approval.limits.call_timeout_ms = Some(milliseconds);
        approval
    };
    for (wide, narrow) in [
        (with_grants("fs_read = ['cwd://']"), with_grants("fs_read = ['cwd://docs']")),
        (with_grants("fs_read = ['cwd://', 'cwd://.env']"), with_grants("fs_read = ['cwd://']")),
        (with_grants("net = ['a.test']"), with_grants("net = ['a.test']\nhttp = ['GET a.test/docs/**']")),
        (with_grants("http = ['GET a.test/**']"), with_grants("http = ['GET a.test/docs/**']")),
        (with_timeout(2000), with_timeout(1000)),
    ] {
        assert_eq!(Vec::from_iter(wide.compare_with(&narrow).into_values()), [Widening], "{wide:?}");
        assert_eq!(Vec::from_iter(narrow.compare_with(&wide).into_values()), [Narrowing], "{narrow:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_widened_setting_is_unconfirmed_if_it_comes_from_a_file() {
    let (context, approval) = install_server();
    let (host, caller) = context.host();
    let verified = host.admission().verify_installed(&"shell".parse().unwrap()).unwrap();
    let widening = Grant { reveal: parse_set("KEY"), ..Grant::default() };
    let narrowing = Grant { confirm: parse_set("sh"), ..Grant::default() };
    for (grant, is_from_file, expected) in [
        (&widening, true, &[Unconfirmed::Setting(Field::Reveal)][..]),
        (&widening, false, &[]),
        (&narrowing, true, &[]),
    ] {
        let terms = Terms {
            grant: grant.clone(),
            exactly: is_from_file.then(|| approval.answer()),
            ..Terms::default()
        };
        let proposal = host.propose(&caller, verified.clone(), &terms).await.unwrap();
        assert_eq!(proposal.unconfirmed(), expected);
    }
}
