//! `capsule export` into a file that exists.

use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::clients::remove::{create_server_entry, set_mode};
use crate::support::site::{Account, Ran, Site};

const FILE: &str = "capsules.toml";
const EXISTING: &str = "# Team file\nversion   = 1 # format\n\n# Owned by the data team\n[capsules.zeta]\nsource = 'npm:zeta'\nfuture_key = [\n  1, # one\n]\n\n[capsules.zeta.grants]\nnet = ['a.test']\n\n[capsules.alpha]\nsource = 'npm:alpha'\n";

fn add_capsules(context: &Site, names: &[&str]) {
    context.write("server.py", context.read(create_server_entry(context)["args"][0].as_str().unwrap()));
    for name in names {
        context
            .capsule(&["add", "./server.py", "--name", name, "--prefix", name, "--yes", "--env", "TEXT=a\nb"])
            .ok();
    }
}

fn parse_entries(text: &str) -> Value {
    toml::from_str::<Value>(text.trim_start_matches('\u{feff}')).unwrap()["capsules"].take()
}

#[test]
fn other_entries_comments_and_line_endings_are_kept() {
    let context = Site::new();
    add_capsules(&context, &["db"]);
    let exported = parse_entries(&context.capsule(&["export", "-o", "-"]).ok().stdout);
    for existing in [
        EXISTING.to_owned(),
        format!("\u{feff}{}", EXISTING.replace('\n', "\r\n")),
        EXISTING.replacen('\n', "\r\n", 3),
        EXISTING.trim_end().to_owned(),
        "version = 1\n[capsules]\nzeta = { source = 'npm:zeta' } # inline\nalpha.source = 'npm:alpha'\n"
            .to_owned(),
    ] {
        for args in [&["export", "db"][..], &["export"]] {
            context.write(FILE, &existing);
            assert!(context.capsule(args).ok().stderr.contains("unchanged: alpha, zeta"));
            let (merged, mut expected) = (context.read(FILE), parse_entries(&existing));
            expected["db"] = exported["db"].clone();
            assert!(merged.starts_with(&existing), "{merged}");
            assert_eq!(parse_entries(&merged), expected);
            if existing.starts_with('\u{feff}') {
                assert!(!merged.replace("\r\n", "").contains('\n'), "{merged:?}");
            }
            context.capsule(args).ok();
            assert_eq!(context.read(FILE), merged);
        }
    }
    context.write(FILE, "version = 1\ncapsules = { zeta = { source = 'npm:zeta' } }\n");
    context.capsule(&["export"]).ok();
    let entries = parse_entries(&context.read(FILE));
    assert_eq!((&entries["db"], entries["zeta"]["source"].as_str()), (&exported["db"], Some("npm:zeta")));
}

#[test]
fn an_entry_is_updated_in_place_with_its_comments() {
    let context = Site::new();
    add_capsules(&context, &["first", "second"]);
    context.capsule(&["grant", "first", "--net", "old.test"]).ok();
    context.capsule(&["export"]).ok();
    let add_comments = |text: String| {
        text.replace("[capsules.first]\n", "# Above\n[capsules.first] # Beside\n# Inside\n")
            .replace("[capsules.second]\n", "# Second\n[capsules.second]\n")
    };
    context.write(FILE, add_comments(context.read(FILE)));
    context.capsule(&["revoke", "first", "--net", "old.test"]).ok();
    context.capsule(&["grant", "first", "--fs-read", "cwd://docs"]).ok();
    context.capsule(&["export", "first"]).ok();
    let merged = context.read(FILE);
    assert_eq!(parse_entries(&merged), parse_entries(&context.capsule(&["export", "-o", "-"]).ok().stdout));
    assert!(merged.contains("# Above\n[capsules.first] # Beside\n# Inside\nsource"), "{merged}");
    let (_, second_entry) = merged.split_once("# Second\n[capsules.second]\n").unwrap();
    assert!(!second_entry.contains("capsules.first"), "{merged}");
    context.capsule(&["sync", "--check"]).ok();
}

#[test]
fn an_invalid_or_newer_file_is_refused_and_a_blank_one_is_filled() {
    let context = Site::new();
    add_capsules(&context, &["db"]);
    for (existing, cause) in [
        (&b"version = 1\n[capsules.\x1b[2J"[..], "line 2"),
        (b"version = 2\n[capsules.other]\n", "upgrade Capsule"),
        (b"[package]\nname = 'other'\n", "no `version`"),
        (b"version = 1\ncapsules = 7\n", "capsules"),
        (b"version = 1 # \xff\n", "UTF-8"),
    ] {
        context.write(FILE, existing);
        assert!(!context.capsule(&["export"]).fails(&[FILE, cause]).stderr.contains('\x1b'));
        assert_eq!(std::fs::read(context.path(FILE)).unwrap(), existing);
    }
    for existing in ["", "# Only a comment"] {
        context.write(FILE, existing);
        context.capsule(&["export"]).ok();
        assert!(context.read(FILE).starts_with(existing));
        context.capsule(&["sync", "--check"]).ok();
    }
}

#[test]
fn the_file_is_replaced_atomically_with_its_mode_and_symlink() {
    let context = Site::run_by(Account::Ordinary);
    add_capsules(&context, &["db"]);
    let target = "../outside/team.toml";
    context.write(target, EXISTING);
    context.symlink(context.path(target), FILE);
    set_mode(&context, target, 0o440);
    context.capsule(&["export"]).fails(&["read-only"]);
    set_mode(&context, target, 0o660);
    let old_file = std::fs::File::open(context.path(target)).unwrap();
    context.capsule(&["export"]).ok();
    assert_eq!(std::io::read_to_string(old_file).unwrap(), EXISTING);
    assert!(context.path(FILE).is_symlink() && context.read(target).contains("[capsules.db]"));
    assert_eq!(context.path(target).metadata().unwrap().mode() & 0o777, 0o660);

    let script = r#"umask 022 && exec "$0" export -o new.toml"#;
    Ran::of(context.as_account("sh").args(["-c", script]).arg(context.binary())).ok();
    assert_eq!(context.path("new.toml").metadata().unwrap().mode() & 0o777, 0o644);
}

#[test]
fn a_symlink_to_any_other_file_is_refused() {
    let context = Site::new();
    add_capsules(&context, &["db"]);
    context.write("../user/.profile", "# Only a comment\n");
    for (target, cause) in [
        ("../state/policy.toml", "Capsule's policy"),
        ("../outside/canary", "cannot change"),
        ("../outside/missing", "is a symlink"),
        ("../user/.profile", "is a symlink"),
    ] {
        let contents = std::fs::read(context.path(target)).ok();
        context.symlink(context.path(target), FILE);
        context.capsule(&["export"]).fails(&[cause]);
        assert_eq!(std::fs::read(context.path(target)).ok(), contents);
        std::fs::remove_file(context.path(FILE)).unwrap();
    }
}

#[test]
fn concurrent_exports_keep_every_entry() {
    let (context, names) = (&Site::new(), ["a", "b", "c", "d"]);
    add_capsules(context, &names);
    std::thread::scope(|scope| {
        for name in names {
            scope.spawn(move || context.capsule(&["export", name]).ok());
        }
    });
    assert_eq!(parse_entries(&context.read(FILE)).as_object().unwrap().len(), names.len());
}
