//! Tokens that a token endpoint issues in exchange for a secret.

use serde_json::json;

use crate::support::guests::repository;
use crate::support::python_server::{PYTHON, write_server};
use crate::support::remote::{Running, listening};
use crate::support::site::{Ran, Site};

const CLIENT_SECRET: &str = "made-up-client-secret";
const RESPONSE: &str =
    r#"{"alias": "real/access", "access_token" : "real\/access", "n": 1.10, "refresh_token":"real-refresh"}"#;
const NESTED_RECORD: &str =
    r#"{"a": {"b": {"id": 1, "token": "real-access"}}, "c": {"id": 2, "id_token": "real-identity"}}"#;
const POST_DOWNLOAD: &str = "send(issuer + '/download', 'a=b', authorization=key)";

/// A server whose secret `KEY` is for the issuer, and which is also granted the API's host.
struct TokenFixture {
    context: Site,
    issuer: String,
    api: String,
    _servers: [Running; 2],
}

impl TokenFixture {
    fn new() -> Self {
        Self::with_host_grant("localhost")
    }

    /// `host_pattern` is the `--net` grant that covers the API's host.
    fn with_host_grant(host_pattern: &str) -> Self {
        let context = Site::new();
        context.write("../http/response", RESPONSE);
        let [(issuer_server, issuer), (api_server, api)] = [(); 2].map(|()| {
            listening(|port| {
                let mut python = context.command(PYTHON);
                python.arg(repository("tests/servers/token_endpoint.py")).arg(port.to_string());
                python.current_dir(context.path("../http"));
                python
            })
        });
        let api = api.replace("127.0.0.1", "localhost");
        let mut command = context.program();
        command.args([
            "add",
            PYTHON,
            "--yes",
            "--name",
            "python",
            "--secrets-from-env",
            "--net",
            host_pattern,
        ]);
        command.args(["--secret", &format!("KEY={issuer}"), "--secret-in", "KEY=body:client_secret"]);
        command.args(["--allow-private", &issuer, "--allow-private", &api]);
        Ran::of(command.args(["--", &write_server(&context, "python", "")]).env("KEY", CLIENT_SECRET)).ok();
        Self { context, issuer, api, _servers: [issuer_server, api_server] }
    }

    /// Runs `code` in a new cell, and returns its output with Capsule's notes.
    fn run_python(&self, code: &str) -> String {
        let Self { issuer, api, .. } = self;
        let prelude = format!(
            "import json, urllib.request as urllib
issuer, api, key = 'http://{issuer}', 'http://{api}', os.environ['KEY']
def send(url, body=None, **headers):
    headers = {{name.replace('_', '-'): value for name, value in headers.items()}}
    return urllib.urlopen(urllib.Request(url, body and body.encode(), headers)).read().decode()
def exchange(**headers):
    return send(issuer + '/token', 'client_secret=' + key, **headers)
"
        );
        let output = self.context.capsule(&[
            "call",
            "python",
            "--json",
            &json!({ "code": prelude + code }).to_string(),
        ]);
        output.stdout + &output.stderr
    }

    fn read_last_request(&self) -> String {
        self.context.read("../http/requests").lines().last().unwrap().trim_end().to_owned()
    }
}

#[test]
fn issued_tokens_reach_the_guest_only_as_placeholders() {
    let fixture = TokenFixture::new();
    let padding = "x".repeat(100_000);
    for (response, request) in [
        (RESPONSE, "exchange()"),
        (RESPONSE, "send(issuer + '/token', authorization='Bearer ' + key)"),
        (r#"{"data": {"accessToken": "real-access"}}"#, "exchange()"),
        (&format!(r#"{{"state": "\"{padding}\\", "access_token": "real-access"}}"#), "exchange()[-200:]"),
        ("scope=a&access_token=real%2Faccess", "exchange(accept='application/x-www-form-urlencoded')"),
        ("access_token=real-access&expires=5\n", "exchange(accept='text/plain')"),
        (RESPONSE, "send(issuer + '/token.json', authorization=key)"),
        (RESPONSE, "send(issuer + '/token;a', authorization=key)"),
        (RESPONSE, "send(issuer + '/tokens/1/rotate', authorization=key)"),
        (RESPONSE, "send(issuer + '/download?grant_type=a', authorization=key)"),
        (NESTED_RECORD, "exchange()"),
        (NESTED_RECORD, "send(issuer + '/download', 'grant_type=a', authorization=key)"),
        (
            NESTED_RECORD,
            "send(issuer + '/download', json.dumps({'grant_type': 'a'}), authorization=key, content_type='application/json')",
        ),
        (r#"[{"id": 1, "access\u005ftoken": "real-access"}]"#, "exchange()"),
        // These are not token requests, but their responses have the shape of a token response.
        (RESPONSE, POST_DOWNLOAD),
        ("access_token=real-access&expires=5", POST_DOWNLOAD),
        (r#"{"token": "real-access", "id_token": "real-identity"}"#, POST_DOWNLOAD),
        (r#"{"data": {"login": {"accessToken": "real-access"}}}"#, POST_DOWNLOAD),
        (
            r#"callback({"access_token": "real-access"})"#,
            "send(issuer + '/download', 'a=b', authorization=key, accept='text/javascript')",
        ),
    ] {
        fixture.context.write("../http/response", response);
        let output = fixture.run_python(&format!("result = {request}"));
        assert!(output.contains("capsule-token-") && !output.contains("real"), "{response:.80}: {output}");
    }
}

#[test]
fn a_cached_placeholder_works_in_a_later_cell_and_its_echo_is_masked() {
    let fixture = TokenFixture::new();
    let output =
        fixture.run_python("result = exchange(); open(os.path.expanduser('~/cache'), 'w').write(result)");
    assert!(output.contains(r#", "n": 1.10, "refresh_token":""#), "{output}");
    let load_cache = "tokens = json.load(open(os.path.expanduser('~/cache')))";
    for (request, expected) in [
        ("send(api + '/a', authorization='Bearer ' + tokens['access_token'])", "/a Bearer real/access"),
        ("send(api + '/a?access_token=' + tokens['access_token'])", "/a?access_token=real%2Faccess None"),
        ("send(api + '/a', 'access_token=' + tokens['access_token'])", "/a None access_token=real%2Faccess"),
        (
            "send(api + '/a', json.dumps({'access_token': tokens['access_token']}), content_type='application/json')",
            r#"/a None {"access_token": "real/access"}"#,
        ),
        ("send(issuer + '/revoke', 'token=' + tokens['refresh_token'])", "/revoke None token=real-refresh"),
        ("send(issuer + '/a', authorization=tokens['refresh_token'])", "/a real-refresh"),
        (
            "send(issuer + '/a', 'refresh_token=' + tokens['refresh_token'])",
            "/a None refresh_token=real-refresh",
        ),
        (
            "send(issuer + '/a', json.dumps({'refresh_token': tokens['refresh_token']}), content_type='application/json')",
            r#"/a None {"refresh_token": "real-refresh"}"#,
        ),
        (
            "send(issuer + '/token', 'refresh_token=' + tokens['refresh_token'])",
            "/token None refresh_token=real-refresh",
        ),
    ] {
        let output = fixture.run_python(&format!("{load_cache}; result = {request}"));
        assert!(output.contains("capsule-token-") && !output.contains("real"), "{request}: {output}");
        assert_eq!(fixture.read_last_request(), expected);
    }

    let last_request = fixture.read_last_request();
    let output =
        fixture.run_python(&format!("{load_cache}; send(api + '/a?title=' + tokens['access_token'])"));
    assert!(output.contains("KEY=query:title"), "{output}");
    assert_eq!(fixture.read_last_request(), last_request);

    // A placeholder ends with the value of its secret.
    fixture.context.write("../value", "made-up-other-secret");
    let input = std::fs::File::open(fixture.context.path("../value")).unwrap();
    Ran::of(fixture.context.program().args(["secret", "set", "python", "KEY"]).stdin(input)).ok();
    fixture.run_python(&format!("{load_cache}; send(api + '/a', authorization=tokens['access_token'])"));
    assert!(fixture.read_last_request().starts_with("/a capsule-token-"));
}

#[test]
fn a_jwt_keeps_its_claims_and_an_echoed_secret_keeps_its_own_hosts() {
    let fixture = TokenFixture::new();
    let response =
        json!({ "access_token": "eyJhbGc.eyJzdWI.real-signature", "refresh_token": CLIENT_SECRET });
    fixture.context.write("../http/response", response.to_string());
    let output = fixture.run_python(
        "tokens = json.loads(exchange()); send(api + '/a', authorization=tokens['access_token'])
result = tokens['refresh_token'] == key, tokens['access_token']",
    );
    assert!(output.starts_with("(True, 'eyJhbGc.eyJzdWI.capsule-token-"), "{output}");
    assert_eq!(fixture.read_last_request(), "/a eyJhbGc.eyJzdWI.real-signature");
}

#[test]
fn a_download_and_a_response_that_no_secret_obtained_are_unchanged() {
    let fixture = TokenFixture::new();
    for request in
        ["send(issuer + '/download', authorization='Bearer ' + key)", "send(api + '/token', 'a=b')"]
    {
        let output = fixture.run_python(&format!("result = {request} == {}", json!(RESPONSE)));
        assert_eq!(output.trim(), "True", "{request}");
    }
}

#[test]
fn a_refresh_token_is_sent_only_to_its_secrets_hosts() {
    let fixture = TokenFixture::new();
    for (request, expected) in [
        ("send(api + '/a', x_note=tokens['refresh_token'])", "a refresh token is sent only"),
        ("send(api + '/a?access_token=' + tokens['refresh_token'])", "a refresh token is sent only"),
        ("send(api + '/a', 'access_token=' + tokens['refresh_token'])", "a refresh token is sent only"),
        ("send(api + '/a', 'token=' + tokens['access_token'])", "KEY=body:token"),
    ] {
        let output = fixture.run_python(&format!("tokens = json.loads(exchange()); {request}"));
        assert!(output.contains(expected), "{request}: {output}");
        assert!(fixture.read_last_request().starts_with("/token"), "{request}");
    }
    // A refresh token keeps its kind in any other field.
    for response in [r#"{"access_token": "real-refresh"}"#, r#"{"refresh": {"token": "real-other"}}"#] {
        fixture.context.write("../http/response", response);
        let output = fixture.run_python(r#"send(api + '/a', authorization=exchange().split('"')[-2])"#);
        assert!(output.contains("a refresh token is sent only"), "{response}: {output}");
    }
}

#[test]
fn an_access_token_is_not_sent_to_a_host_that_only_a_wildcard_covers() {
    let fixture = TokenFixture::with_host_grant("*");
    let send_token = |origin: &str| {
        fixture.run_python(&format!(
            "send({origin} + '/a', authorization=json.loads(exchange())['access_token'])"
        ))
    };
    let output = send_token("api");
    assert!(output.contains("a grant other than `*`"), "{output}");
    assert!(fixture.read_last_request().starts_with("/token"));
    send_token("issuer");
    assert_eq!(fixture.read_last_request(), "/a real/access");
    assert!(!fixture.context.capsule(&["show", "python"]).ok().stdout.contains("An access token"));
}

#[test]
fn the_approval_says_that_a_token_may_go_to_other_granted_hosts() {
    let screen = TokenFixture::new().context.capsule(&["show", "python"]).ok().stdout;
    assert!(
        screen.contains("An access token that it obtains may also go to the other granted hosts"),
        "{screen}"
    );
}

#[test]
fn a_token_response_that_cannot_be_searched_is_refused() {
    let fixture = TokenFixture::new();
    for response in [
        "<OAuth><access_token>real-access</access_token></OAuth>",
        r#"callback({"access_token": "real-access"})"#,
        r#"{"a": 1} {"access_token": "real-access"}"#,
        r#"{"access_token": "real-access", "a"#,
        r#""real-access""#,
        "real-access==",
        "a=b\naccess_token=real-access",
    ] {
        fixture.context.write("../http/response", response);
        let output = fixture.run_python("result = exchange(accept='application/javascript')");
        assert!(
            output.contains("must be JSON or a form") && !output.contains("real"),
            "{response}: {output}"
        );
    }
    fixture.context.write("../http/response", "<p>The client is unknown</p>");
    let output =
        fixture.run_python("try: exchange(x_status='400')\nexcept OSError as error: result = error.read()");
    assert!(output.contains("<p>The client is unknown</p>"), "{output}");
}

#[test]
fn a_record_with_a_token_column_is_unchanged() {
    let fixture = TokenFixture::new();
    for response in [
        r#"{"id":1,"access_token":"ordinary column value"}"#,
        r#"{"rows":[{"access_token":"ordinary column value"}]}"#,
        NESTED_RECORD,
        "<p>An ordinary page</p>",
    ] {
        fixture.context.write("../http/response", response);
        let output = fixture.run_python(&format!("result = {POST_DOWNLOAD} == {}", json!(response)));
        assert_eq!(output.trim(), "True", "{response}");
    }
    fixture.context.write("../http/response", RESPONSE);
    let output = fixture.run_python(POST_DOWNLOAD);
    assert!(output.contains("replaced the tokens in the response to POST"), "{output}");
}

#[test]
fn a_later_cell_reads_an_echoed_token_masked() {
    let fixture = TokenFixture::new();
    fixture.run_python("exchange()");
    fixture.context.write("../http/response", "The stored value is real/access.");
    let output = fixture.run_python("result = send(api + '/download')");
    assert!(output.contains("The stored value is capsule-token-") && !output.contains("real"), "{output}");
}
