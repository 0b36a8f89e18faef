//! Request rules, against what a real server receives.

use crate::support::python_server::add_python;
use crate::support::session::Session;
use crate::support::site::{CAPSULE, Ran, Site};
use crate::support::world::World;

const READ_ONLY: &str = "GET,HEAD api.example.test/repos/acme/**";

/// `send` writes a request's bytes as they are, and says whether an answer came.
const SEND: &str = "
import socket, ssl
def ask(line, *headers):
    with ssl.create_default_context().wrap_socket(socket.create_connection(('api.example.test', 443)), server_hostname='api.example.test') as tls:
        tls.sendall('\\r\\n'.join([line + ' HTTP/1.1', 'Host: api.example.test', *headers, '', '']).replace('$KEY', os.environ.get('KEY', '')).encode())
        try: return tls.recv(12)[9:] in (b'200', b'101')
        except OSError: return False
scope['send'] = ask
";

#[track_caller]
fn expect(world: &World, rows: &[(&str, bool)]) {
    let mut session = Session::start(world);
    for (request, is_sent) in rows {
        let before = world.requests().len();
        let said = session.python(&format!("result = send(*{request:?}.split('|'))"));
        assert_eq!(
            (said.starts_with("True"), !said.contains("Capsule denied")),
            (*is_sent, *is_sent),
            "{request}: {said}"
        );
        assert!(
            request.contains("Upgrade") || world.requests().len() - before == usize::from(*is_sent),
            "{request}"
        );
    }
}

const WEBSOCKET: &str = "GET /repos/acme/a|Connection: Upgrade|Upgrade: websocket";

#[test]
fn a_read_only_rule_holds_against_every_spelling() {
    let world = World::around(Site::new(), "");
    add_python(
        &world,
        "python",
        &["--net", "example.test", "--net-connect", "api.example.test:*", "--http", READ_ONLY],
        SEND,
    )
    .ok();
    let allowed = [
        "GET /repos/acme",
        "HEAD /repos/acme/",
        "GET /repos/%61cme/a?b=../..",
        "GET /repos/acme/a%2Fb//c;d",
        "GET /repos/acme/a...b/.github",
        "GET /repos/acme/a?method=DELETE",
    ];
    expect(&world, &allowed.map(|request| (request, true)));
    let refused = [
        "POST /repos/acme/a",
        "DELETE /repos/acme/a",
        "get /repos/acme/a",
        "GET /repos/other",
        "GET /repos/acme-two",
        "GET /repos/ACME",
        "GET /repos/acme/../other",
        "GET /repos/acme/%2e%2E/other",
        "GET /repos/acme/.%2e/other",
        "GET /repos/acme/%252e%252e/other",
        "GET /repos/acme/..%2fother",
        "GET /repos/acme/a%2f..%2f..%2fother",
        "GET /repos/acme/..;/other",
        "GET /repos/acme/..%5cother",
        "GET /repos/acme/..\\other",
        "GET /repos/acme/%c0%ae%c0%ae/other",
        "GET /repos/acme/%ef%bc%8e%ef%bc%8e/other",
        "GET /repos/acme/..%20/other",
        "GET /repos/acme/.%09./other",
        "GET /repos/acme/..%00/other",
        "GET /repos/acme/%u002e%u002e/other",
        "GET //repos/acme/a",
        "GET /repos//acme/a",
        "GET /repos%2facme/a",
        "GET /repos/acme%2f/a",
        "GET /repos/acme;a/b",
        "GET /other?/repos/acme/a",
        "GET /other#/repos/acme/a",
        "GET https://api.example.test/other",
        "GET /repos/acme/a|X-HTTP-Method-Override: DELETE",
        "GET /repos/acme/a|x_http_method: put",
        "GET /repos/acme/a|X-Method-Override: GET|X-Method-Override: DELETE",
        "GET /repos/acme/a?_method=DELETE",
        "GET /repos/acme/a?a=b;%5Fmethod=DELETE",
        "GET /repos/acme/a?$httpMethod=DELETE",
        "GET /repos/acme/a|X-Original-URL: /other",
        "GET /repos/acme/a|X-Rewrite-URL: /other",
        WEBSOCKET,
    ];
    expect(&world, &refused.map(|request| (request, false)));

    let mut session = Session::start(&world);
    let raw = "import socket; s = socket.create_connection(('api.example.test', 5432)); s.send(b'\\0\\n\\n'); s.shutdown(1); result = s.recv(99)";
    let said = session.python(raw);
    assert!(!said.contains("echo") && said.contains("Capsule denied"), "{said}");
    assert!(
        session
            .python("import urllib.request as r; result = r.urlopen('https://example.test/any', b'x').status")
            .starts_with("200")
    );
    world.capsule(&["grant", "python", "--http", "WEBSOCKET api.example.test/repos/acme/*"]).ok();
    expect(&world, &[(WEBSOCKET, true)]);
}

#[test]
fn a_method_field_in_a_body_needs_a_rule_for_that_method() {
    let world = World::around(Site::new(), "");
    add_python(&world, "python", &["--http", "POST,PUT api.example.test/notes"], "").ok();
    let (form, json, multipart) =
        ("application/x-www-form-urlencoded", "application/json", "multipart/form-data; boundary=b");
    let mut session = Session::start(&world);
    for (content_type, body, is_allowed) in [
        (form, "b'a=b&payment_method=DELETE&method=DELETE'", true),
        (form, "b'_method=put'", true),
        (json, r#"b'{"a": {"_method": "DELETE"}}'"#, true),
        (form, "b'a=b&%5Fmethod=delete'", false),
        (form, "b'a=' + b'a' * (16 << 20) + b'&_method=DELETE'", false),
        (json, r#"b'{"_method": "DELETE"}'"#, false),
        (
            multipart,
            r#"b'--b\r\nContent-Disposition: form-data; name="_method"\r\n\r\nDELETE\r\n--b--'"#,
            false,
        ),
    ] {
        let request_count = world.requests().len();
        let output = session.python(&format!(
            "import urllib.request as r; result = r.urlopen(r.Request('https://api.example.test/notes', {body}, {{'Content-Type': '{content_type}'}})).status"
        ));
        assert_eq!(output.starts_with("200"), is_allowed, "{body}: {output}");
        assert_eq!(world.requests().len() - request_count, usize::from(is_allowed), "{body}");
    }
}

#[test]
fn a_redirect_is_judged_and_a_revoked_rule_leaves_its_host_closed() {
    for site in Site::each_engine() {
        let world = World::around(site, "");
        world.install("[capabilities]\nnet = ['example.test']");
        let fetch = |path: &str| world.probe(&[&["fetch", &format!("https://api.example.test{path}")]]);
        world
            .capsule(&["grant", "probe", "--http", READ_ONLY, "--http", "GET api.example.test/redirect"])
            .ok();
        assert_eq!(fetch("/redirect?to=/repos/acme/a").json()[0], "200 GET api.example.test/repos/acme/a");
        let refused = fetch("/redirect?to=/other");
        assert!(
            refused.stdout.contains("failed")
                && refused.stderr.contains("capsule grant probe --http 'GET api.example.test/other'"),
            "{refused:?}"
        );
        world.capsule(&["revoke", "probe", "--http", "* api.example.test"]).ok();
        assert_eq!(fetch("/repos/acme/a").json()[0], "failed");
        world.capsule(&["grant", "probe", "--http", "* api.example.test"]).ok();
        assert_eq!(fetch("/other").json()[0], "200 GET api.example.test/other");
    }
}

#[test]
fn a_manifests_rules_are_not_widened_unseen() {
    let world = World::around(Site::new(), "");
    let net = "[capabilities]\nnet = ['example.test']";
    world.install(&format!("{net}\nhttp = ['{READ_ONLY}']"));
    world.expect(&[
        (&["fetch", "https://api.example.test/repos/acme"], "200 GET api.example.test/repos/acme"),
        (&["fetch", "https://api.example.test/other"], "failed"),
    ]);
    world.capsule(&["grant", "probe", "--http", "DELETE api.example.test"]).fails(&["does not request"]);
    let folder = world.author("probe", "probe", world.probe_artifact(), net);
    let refusal = world
        .capsule(&["add", &folder, "--yes"])
        .fails(&["http * api.example.test/** is more than was approved"]);
    world.follow(&refusal).ok();
    world.expect(&[(&["fetch", "https://api.example.test/other"], "200 GET api.example.test/other")]);
}

#[test]
fn a_rule_can_need_the_operators_secret_and_no_other_credential() {
    let world = World::around(Site::new(), "");
    add_python(
        &world,
        "python",
        &["--secret", "KEY=api.example.test", "--http", "* api.example.test secret=OTHER"],
        SEND,
    )
    .fails(&["no such secret"]);
    add_python(
        &world,
        "python",
        &["--secret", "KEY=api.example.test", "--http", "POST api.example.test/files secret=KEY"],
        SEND,
    )
    .ok();
    Ran::of(world.command("sh").args(["-c", "echo canary-value | \"$0\" secret set python KEY", CAPSULE]))
        .ok();
    expect(
        &world,
        &[
            ("POST /files|Authorization: Bearer $KEY", true),
            ("POST /files?page_token=2|X-Api-Key: $KEY|Idempotency-Key: 1", true),
            ("POST /files", false),
            ("POST /files|X-Note: $KEY", false),
            ("POST /files|Authorization: Bearer theirs|X-Api-Key: $KEY", false),
            ("POST /files|Authorization: Bearer $KEY|Authorization: Bearer theirs", false),
            ("POST /files|Authorization: Bearer a-token-of-their-own, $KEY", false),
            ("POST /files|Authorization: Bearer $KEY|Cookie: session=theirs", false),
            ("POST /files?access_token=theirs|Authorization: Bearer $KEY", false),
        ],
    );
}

#[test]
fn review_proposes_rules_that_cover_the_log_and_no_more() {
    let world = World::around(Site::new(), "");
    add_python(&world, "python", &["--net", "example.test"], SEND).ok();
    let sent = ["GET /repos/acme/a/issues/1", "HEAD /repos/acme/a/pulls", "POST /users/12", "GET /user"]
        .map(|request| (request, true));
    expect(&world, &sent);
    let proposed = world.capsule(&["review", "python", "--rules"]).ok().stdout;
    let rules = [
        "GET,HEAD api.example.test/repos/acme/a/**",
        "GET api.example.test/user",
        "POST api.example.test/users/*",
    ];
    assert_eq!(proposed, format!("capsule grant python --http '{}'\n", rules.join("' --http '")));
    world.follow(&Ran { success: true, stdout: String::new(), stderr: proposed }).ok();
    expect(&world, &[&sent[..], &[("DELETE /repos/acme/a", false), ("GET /repos/acme/b", false)]].concat());
}
