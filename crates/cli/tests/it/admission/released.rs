//! What a released version stored opens whole. `tests/released/make` made the archive.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;

use crate::support::guests::repository;
use crate::support::http_server::{HttpServer, Request};
use crate::support::site::{Ran, Site};

/// A site that holds the archive, and whose program sees it at `/srv`, where it was made.
fn released(commit: &str) -> Site {
    let mut site = Site::with_own_cache();
    let archive = repository(&format!("tests/released/{commit}.tar.gz"));
    Ran::of(site.command("tar").args(["-C", "..", "-xf"]).arg(archive)).ok();
    let enter = r#"mount --bind .. /srv && cd /srv/workspace && CAPSULE_HOME=/srv/state HOME=/srv/user TZ=UTC exec "$@""#;
    site.wrapper =
        ["unshare", "--map-root-user", "--mount", "sh", "-c", enter, "sh"].map(String::from).into();
    site
}

#[test]
fn all_that_b822f7d_stored_is_still_used() {
    let site = released("b822f7d");
    let printed = |args: &[&str]| site.capsule(args).ok().stdout.trim_end().to_owned();
    let old_log = site.audit(&[]);
    assert!(old_log.iter().any(|record| record["outcome"] == "denied"));

    assert_eq!(site.capsule(&["call", "count", "path=words.txt"]).json()["words"], 3);
    assert_eq!(printed(&["call", "capsule_echo", "text=hello"]), "hello");
    assert_eq!(printed(&["call", "seven"]), "7");
    assert_eq!(printed(&["call", "sh", "command=cat words.txt"]), "one two three");
    assert_eq!(printed(&["call", "note", "text=+"]), "first+ first+ first+ first+");
    assert!(printed(&["identity", "resolve", "chat", "1001"]).contains("alice"));

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = format!("localhost:{}", listener.local_addr().unwrap().port());
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
        head
    });
    site.capsule(&["grant", "notes", "--allow-private", &host]).ok();
    assert_eq!(printed(&["call", "send", &format!("url=http://{host}/")]), "204");
    assert!(server.join().unwrap().contains(&"authorization: made-up-secret".into()));

    let call = json!({ "name": "capsule_echo", "arguments": { "text": "hers" } });
    let request = Request::stateless(site.read("../token").trim(), "tools/call", call);
    assert_eq!(HttpServer::start(&site, &[]).ask(&request).text(), "hers");
    assert_eq!(site.audit(&["--area", "call", "-n", "1"])[0]["principal"], "alice");

    assert!(printed(&["call", "look", "paths=[]"]).contains("made-up-token"));
    site.capsule(&["import", "cursor", "--undo", "--yes"]).ok();
    assert_eq!(site.read("../user/.cursor/mcp.json"), site.read("../original.json"));

    site.capsule(&["audit", "--verify"]).ok();
    assert_eq!(site.audit(&[])[..old_log.len()], old_log);
}

#[test]
fn the_undo_journal_of_88ae796_is_still_used() {
    let site = released("88ae796-undo");
    let describe = || Ran::of(site.command("sh").arg(repository("tests/released/describe-tree"))).ok().stdout;
    let list_changes = || site.capsule(&["changes", "--diff"]).ok().stdout;
    let (last_tree, listing) = (describe(), list_changes());
    assert_eq!(listing, site.read("../changes.txt"));

    // The last record is an undo that was killed halfway.
    assert!(site.capsule(&["undo", "--yes"]).ok().stderr.contains("Finishing the interrupted undo"));
    assert_eq!(describe(), site.read("../tree-2.txt"));
    assert_ne!(describe(), last_tree);
    site.capsule(&["undo", "--yes"]).ok();
    assert_eq!(describe(), site.read("../tree-1.txt"));
    site.capsule(&["undo", "--yes"]).ok();
    assert_eq!(describe(), site.read("../tree-0.txt"));
}

#[test]
fn a_damaged_record_of_88ae796_blocks_only_its_own_workspace() {
    let site = released("88ae796-undo");
    let records = site.path("../state/undo").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let oldest = records.min().unwrap();
    let mut bytes = std::fs::read(&oldest).unwrap();
    bytes[200..].fill(0);
    std::fs::write(oldest, bytes).unwrap();
    let undo_all = ["undo", "--since", "2027-01-01", "--yes"];
    site.capsule(&[&undo_all[..], &["--workspace", "/srv/outside"]].concat()).fails(&["nothing to undo"]);
    site.capsule(&["undo", "--yes"]).ok();
    site.capsule(&undo_all).fails(&["some of its steps are damaged"]);
    site.capsule(&["undo", "--yes"]).ok();
}
