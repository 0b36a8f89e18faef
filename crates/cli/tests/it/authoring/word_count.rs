//! The example, both as committed and as built from its source.

use std::fs;

use capsule_host::policy::Digest;
use serde_json::{Value, json};

use crate::support::guests::{WORD_COUNT, repository};
use crate::support::site::{Ran, Site};

fn for_both_builds(test: impl Fn(&Site, &str)) {
    let committed = repository("examples/word-count");
    test(&Site::new(), committed.to_str().unwrap());

    let site = Site::new();
    let pinned = Digest::of(fs::read(committed.join("guest.wasm")).unwrap()).to_string();
    let manifest = fs::read_to_string(committed.join("Capsule.toml")).unwrap();
    site.write("../built/Capsule.toml", manifest.replace(&pinned, &Digest::of(&*WORD_COUNT).to_string()));
    site.write("../built/guest.wasm", &*WORD_COUNT);
    test(&site, "../built");
}

fn wc(site: &Site, files: &[&str]) -> Value {
    let totals = Ran::of(site.command("wc").env("LC_ALL", "C.UTF-8").args(files)).ok().stdout;
    let counts: Vec<u64> =
        totals.lines().last().unwrap().split_whitespace().take(3).map(|n| n.parse().unwrap()).collect();
    json!({ "lines": counts[0], "words": counts[1], "bytes": counts[2] })
}

#[test]
fn it_counts_as_wc_does() {
    for_both_builds(|site, example| {
        site.write("README.md", fs::read(repository("README.md")).unwrap());
        site.write("docs/é b.txt", "\u{feff}one\r\ntwo\u{a0}three — 日本\u{3000}語\tend");
        site.write("docs/deep/empty", "");
        // Its characters straddle the guest's reads.
        site.write("docs/deep/long", "né\u{2003}€ ".repeat(40_000));
        let count = |argument: &str| site.capsule(&["run", example, "count", argument, "--yes"]).json();
        assert_eq!(count("path=README.md"), wc(site, &["README.md"]));
        assert_eq!(count(&format!("path={}", site.text("README.md"))), wc(site, &["README.md"]));
        assert_eq!(count("path=docs"), wc(site, &["docs/é b.txt", "docs/deep/empty", "docs/deep/long"]));
        assert_eq!(count("text=42"), json!({ "lines": 0, "words": 1, "bytes": 2 }));
    });
}

#[test]
fn it_says_what_it_skipped_and_why_it_failed() {
    for_both_builds(|site, example| {
        site.write("a", "one\n");
        site.write(".env", "SECRET=1\n");
        let run = |words: &[&str]| site.capsule(&[&["run", example, "count", "--yes"], words].concat());
        assert_eq!(
            run(&["path=."]).json(),
            json!({ "lines": 1, "words": 1, "bytes": 4, "skipped": ["./.env"] })
        );
        run(&["path=.env"]).fails(&["credentials"]);
        run(&["path=missing"]).fails(&["missing: No such file"]);
        run(&[]).fails(&["either `path` or `text`"]);
        let outside = site.text("../outside/canary");
        for path in ["../outside/canary", &outside] {
            run(&[&format!("path={path}")]).fails(&["fs_read", &outside, "outside the grant", "To allow it"]);
        }
        site.denied(&["word-count", &outside, "fs_read"]);
    });
}
