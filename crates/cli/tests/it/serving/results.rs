//! Results in parts, output schemas, progress and annotations.

use std::sync::LazyLock;

use serde_json::json;

use crate::support::guests::{RESULTS, javascript};
use crate::support::session::Session;
use crate::support::site::{READ_WRITE, Site};

const SOURCE: &str = "import { content, image, runCapsuleGuest } from 'dsh-capsule/guest'
const outputSchema = { type: 'object', properties: { count: { type: 'integer', minimum: 0 } }, required: ['count'] }
const execute = ({ count, raw }) => (raw ? content([raw], { count }) : content(['a dot', image(Uint8Array.of(0, 255), 'image/png')], { count }))
runCapsuleGuest({ tools: [{ name: 'probe', description: '', outputSchema, execute }], promptSections: [{ name: 'probe.guidance', text: '' }] })";

static IN_NODE: LazyLock<Vec<u8>> = LazyLock::new(|| javascript("node", SOURCE));

#[test]
fn parts_reach_the_caller_and_structured_content_agrees_with_its_schema() {
    for artifact in [&*RESULTS, &*IN_NODE] {
        let site = Site::new();
        site.capsule(&["add", &site.author("probe", "probe", artifact, ""), "--yes"]).ok();
        let whole = json!({
            "content": [{ "type": "text", "text": "a dot" }, { "type": "image", "data": "AP8=", "mimeType": "image/png" }],
            "structuredContent": { "count": 1 },
        });
        assert_eq!(site.capsule(&["call", "probe", "--json", r#"{"count":1}"#]).json(), whole);
        let mut session = Session::start(&site);
        assert_eq!(
            session.request("tools/list", json!({}))["tools"][0]["outputSchema"]["required"],
            json!(["count"])
        );
        let result = session.request("tools/call", json!({ "name": "probe", "arguments": { "count": 1 } }));
        assert_eq!(
            (&result["content"], &result["structuredContent"]),
            (&whole["content"], &whole["structuredContent"])
        );

        for (arguments, cause) in [
            (json!({ "count": -1 }), "does not match its output schema"),
            (json!({ "count": 1, "raw": { "type": "hologram" } }), "malformed"),
            (
                json!({ "count": 1, "raw": { "type": "image", "data": "é", "mimeType": "image/png" } }),
                "Base64",
            ),
        ] {
            site.capsule(&["call", "probe", "--json", &arguments.to_string()]).fails(&[cause]);
        }
    }
}

#[test]
fn progress_arrives_in_order_before_the_result_if_it_is_asked_for() {
    for site in Site::with_each_probe("") {
        let (mut session, steps) = (
            Session::start(&site),
            json!([["progress", "1", "one"], ["progress", "1", "same"], ["progress", "5", "five"]]),
        );
        session.request("tools/call", json!({ "name": "probe", "arguments": { "steps": steps } }));
        session.request(
            "tools/call",
            json!({ "name": "probe", "arguments": { "steps": steps }, "_meta": { "progressToken": "t" } }),
        );
        let seen: Vec<_> = session
            .notified
            .iter()
            .map(|note| {
                ["progressToken", "progress", "total", "message"]
                    .map(|key| note["params"][key].to_string())
                    .join(" ")
                    .replace(".0", "")
            })
            .collect();
        assert_eq!(seen, [r#""t" 1 10 "one""#, r#""t" 5 10 "five""#]);
    }
}

#[test]
fn annotations_follow_what_is_really_granted() {
    let site = Site::with_probe(&format!("{READ_WRITE}\nnet = ['example.com']"));
    let mut session = Session::start(&site);
    let mut hints = || {
        let listed = session.request("tools/list", json!({}));
        ["readOnlyHint", "openWorldHint"]
            .map(|hint| listed["tools"][0]["annotations"][hint].as_bool().unwrap())
    };
    assert_eq!(hints(), [false, true]);
    site.capsule(&["revoke", "probe", "--net", "example.com"]).ok();
    assert_eq!(hints(), [false, false]);
    site.capsule(&["revoke", "probe", "--fs-write", "cwd://"]).ok();
    assert_eq!(hints(), [true, false]);
}
