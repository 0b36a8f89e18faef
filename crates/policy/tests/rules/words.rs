//! The small languages: names, patterns, digests and escaped text.

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use capsule_policy::*;

/// Each of `valid` is read and written back as it was, and each of `invalid` is refused.
fn reads<T: FromStr + Display>(valid: &[&str], invalid: &[&str]) {
    for text in valid {
        assert_eq!(text.parse::<T>().ok().map(|word| word.to_string()).as_deref(), Some(*text));
    }
    for text in invalid {
        assert!(text.parse::<T>().is_err(), "{text}");
    }
}

#[test]
fn each_has_its_alphabet_and_its_length() {
    let long = |length| "a".repeat(length);
    let name = |last| format!("{0}.{0}.{0}.{1}", long(63), long(last));
    reads::<CapsuleName>(&["a.b-c", &long(128)], &["", "..", "-a", "a/b", &long(129)]);
    reads::<EnvName>(&["A_1"], &["1A", "PATH", "LD_PRELOAD", "A=B"]);
    reads::<Host>(&["a-b.example", "[::1]", &name(61)], &["a..b", "a!b", "*.a", &name(62)]);
    reads::<HostPattern>(&["*", "a.example"], &[""]);
    reads::<EndpointPattern>(&["a:1", "a:*"], &["a", "a:65536"]);
    reads::<Endpoint>(&["a:1"], &["a:*"]);
    reads::<Topic>(&["a.b-c", &long(256)], &["a b", "a.*", &long(257), &long(1000)]);
    reads::<TopicPattern>(&["a.*"], &["a*"]);
    reads::<CommandPattern>(&["git status", "/bin/git"], &["", "'", "a\u{7}", "bin/git"]);
    reads::<Scope>(&["cwd://a", "home://", "data://a/b", "/a"], &["a", "cwd://a\n"]);
    reads::<Digest>(&[&long(64)], &[&long(63), &long(65)]);
}

#[test]
fn a_digest_depends_on_all_that_it_is_given() {
    let first = Digest::of("abc");
    assert!(first.to_string().starts_with("ba7816bf8f01cfea"));
    let whole = Digest::of([&first.as_bytes()[..], b"de"].concat());
    let pieces = first.chain_pieces(|add| {
        [b"d", b"e"].into_iter().for_each(|piece| add(piece));
        Ok::<_, ()>(())
    });
    assert_eq!((first.chain(b"de"), pieces), (whole, Ok(whole)));
}

#[test]
fn escaped_text_shows_what_would_hide_and_keeps_the_rest() {
    let text = "é\n\u{1b}\u{200b}\u{2028}";
    assert_eq!(Escaped(text).to_string(), r"é\n\u{1b}\u{200b}\u{2028}");
    assert_eq!(EscapedLines(text).to_string(), "é\n\\u{1b}\\u{200b}\\u{2028}");
}

#[test]
fn a_guests_path_is_split_at_its_base() {
    for (path, base, rest) in [
        ("/workspace/a", Base::Workspace, "a"),
        ("/workspace//a", Base::Workspace, "a"),
        ("/capsule-data", Base::Data, ""),
        ("/workspace-evil/a", Base::Root, "workspace-evil/a"),
    ] {
        assert_eq!(ScopeRoots::split_guest_path(path.as_ref()), (base, Path::new(rest)));
    }
}

#[test]
fn a_proxy_is_plain_http_and_does_not_show_its_password() {
    let proxy = |text: &str| Proxy::try_from(text.to_owned());
    let with_login = proxy("http://user:p%40ss@a:1").unwrap();
    assert!(!format!("{with_login:?}").contains("credentials"));
    assert_eq!(with_login.credentials.unwrap(), b"user:p@ss");
    assert!(proxy("http://a").unwrap().credentials.is_none() && proxy("https://a").is_err());
}
