//! Hosts that have request rules.

use capsule_policy::gate::{self, Operation};
use capsule_policy::*;

use crate::capabilities;
use crate::gate::authority;

/// The operator's secret `KEY` is written `placeholder`.
fn send(authority: &Authority, line: &str, headers: &[(&str, &str)]) -> Result<(), Reason> {
    let (method, target) = line.split_once(' ').unwrap();
    let secret_in = |value: &str| (value == "placeholder").then(|| "KEY".parse().unwrap());
    let request = HttpRequest::read(method, &"a.example:443".parse().unwrap(), target, headers, secret_in);
    gate::check(authority, Operation::Request(&request)).map_err(|denial| denial.reason)
}

fn rule(text: &str) -> Capability {
    Capability::Http(text.parse::<HttpRule>().unwrap().into())
}

#[test]
fn a_request_passes_only_if_every_reading_of_it_does() {
    let ruled = authority("http = ['GET a.example/open/**', 'POST a.example/items/*']");
    for (line, allowed) in [
        ("GET /open/a/b?c=d", true),
        ("GET /open/web/https://b.example", true),
        ("POST /items/7", true),
        ("GET /closed", false),
        ("DELETE /open/a", false),
        ("GET /open/a?_method=DELETE", false),
        ("GET /open/%2e%2e/closed", false),
        ("POST /items/7/more", false),
        ("POST /items/7%2Fmore", false),
    ] {
        assert_eq!(send(&ruled, line, &[]).is_ok(), allowed, "{line}");
    }
    for header in [("X-HTTP-Method-Override", "DELETE"), ("X-Forwarded-Host", "b.example")] {
        assert!(send(&ruled, "GET /open/a", &[header]).is_err(), "{header:?}");
    }
}

#[test]
fn a_refused_request_names_the_rule_that_would_allow_it_if_there_is_one() {
    let ruled = authority("http = ['GET a.example/open/**']");
    assert_eq!(send(&ruled, "PUT /closed", &[]), Err(Reason::NotRequested(rule("PUT a.example/closed"))));
    assert!(matches!(send(&ruled, "GET /open/../closed", &[]), Err(Reason::Never(_))));
}

#[test]
fn a_rule_with_a_secret_takes_no_other_credential() {
    let (ruled, ours) = (authority("http = ['GET a.example secret=KEY']"), ("Authorization", "placeholder"));
    assert_eq!(send(&ruled, "GET /?page_token=2", &[ours]), Ok(()));
    for headers in [
        &[][..],
        &[("Authorization", "its own")],
        &[ours, ("Cookie", "its own")],
        &[("Accept", "placeholder")],
    ] {
        assert!(matches!(send(&ruled, "GET /", headers), Err(Reason::Never(_))), "{headers:?}");
    }
}

#[test]
fn a_host_with_rules_is_found_but_takes_no_raw_connection_that_could_pass_them() {
    let ruled = authority(
        "http = ['GET a.example:8443']\nnet_connect = ['a.example:443', 'a.example:8443', 'a.example:22']",
    );
    for (port, allowed) in [(22, true), (443, false), (8443, false)] {
        let endpoint = format!("a.example:{port}").parse().unwrap();
        assert_eq!(gate::check(&ruled, Operation::Connect(&endpoint)).is_ok(), allowed, "{port}");
    }
    for (host, allowed) in [("a.example", true), ("b.example", false)] {
        assert_eq!(gate::check(&ruled, Operation::Http(&host.parse().unwrap())).is_ok(), allowed, "{host}");
    }
}

#[test]
fn a_host_whose_last_rule_is_revoked_takes_no_requests() {
    let (requests, rules) = (capabilities("net = ['a.example']"), capabilities("http = ['GET a.example']"));
    let granted = Grants::all(&requests).with(&rules, &requests).unwrap();
    let revoked = granted.without(&rules, &requests).unwrap();
    let passes = |grants: Grants| send(&Authority::new(&requests, &grants).unwrap(), "GET /", &[]).is_ok();
    assert_eq!([granted, revoked].map(passes), [true, false]);
}

#[test]
fn suggested_rules_have_a_star_for_each_id() {
    let seen = ["GET a.example/items/7", "PUT a.example/items/0123456789abcdef", "GET a.example/feed/a/b/c"];
    let rules = HttpRule::covering(seen.map(|text| text.parse().unwrap()));
    let shown: Vec<_> = rules.iter().map(|rule| (rule.to_string(), rule.is_read_only())).collect();
    assert_eq!(
        shown,
        [("GET a.example/feed/a/b/**".into(), true), ("GET,PUT a.example/items/*".into(), false)]
    );
}

#[test]
fn a_secret_goes_to_its_own_host_and_port() {
    for (host, endpoint, allowed) in [
        ("a.example", "a.example:443", true),
        ("a.example:8443", "a.example:8443", true),
        ("a.example", "a.example:80", false),
        ("a.example", "b.a.example:443", false),
        ("a.example:8443", "a.example:443", false),
    ] {
        let matches = host.parse::<SecretHost>().unwrap().matches(&endpoint.parse().unwrap(), false);
        assert_eq!(matches, allowed, "{host}, {endpoint}");
    }
}

#[test]
fn a_grant_of_every_port_passes_no_rule() {
    for (table, port, is_allowed) in [
        ("http = ['GET a.example']\nnet_connect = ['a.example:*']", 8080, false),
        ("http = ['GET a.example']\nnet_connect = ['a.example:*', 'a.example:22']", 22, true),
        ("http = ['GET a.example', 'GET b.example:22']\nnet_connect = ['a.example:22']", 22, true),
        ("http = ['GET b.example']\nnet_connect = ['a.example:*']", 443, true),
    ] {
        let endpoint = format!("a.example:{port}").parse().unwrap();
        assert_eq!(
            gate::check(&authority(table), Operation::Connect(&endpoint)).is_ok(),
            is_allowed,
            "{table}"
        );
    }
}

#[test]
fn a_rule_applies_only_to_its_own_host() {
    assert!(send(&authority("http = ['GET b.example']"), "GET /", &[]).is_err());
    assert_eq!(send(&authority("net = ['a.example']\nhttp = ['GET b.example']"), "PUT /", &[]), Ok(()));
}
