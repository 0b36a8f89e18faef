//! Prompt hooks, through the command line and MCP.

use serde_json::{Value, json};

use crate::serving::stdio::variable;
use crate::support::processes::eventually;
use crate::support::session::Session;
use crate::support::site::Site;

fn hooked(name: &str, injects: bool, steps: Value) -> String {
    let answer = json!({
        "prependContext": format!("{name} saw $TURN"),
        "systemPrompt": format!("{name} system"),
        "prependSystemContext": format!("{name} before"),
        "appendSystemContext": format!("{name} after"),
    });
    format!(
        "prompt_hook = true\n[capabilities]\nallow_prompt_injection = {injects}\n{}{}",
        variable("HOOK", &answer),
        variable("HOOK_STEPS", &steps)
    )
}

fn prompt(site: &Site) -> [Value; 4] {
    let all = site.capsule(&["prompt", "hello", "--principal", "alice", "--format", "json"]).json();
    ["prependContext", "systemPrompt", "prependSystemContext", "appendSystemContext"]
        .map(|part| all[part].clone())
}

#[test]
fn only_a_requested_and_granted_injection_reaches_the_system_prompt() {
    for site in Site::with_each_probe(&hooked("a", false, json!([]))) {
        let stripped = [json!("a saw alice hello"), Value::Null, json!(""), json!("")];
        assert_eq!(prompt(&site), stripped);
        site.capsule(&["grant", "probe", "--allow-prompt-injection"]).fails(&["does not request"]);

        let folder = site.author("probe", "probe", site.probe_artifact(), &hooked("a", true, json!([])));
        assert!(site.add(&folder).ok().stderr.contains("REWRITE THE SYSTEM PROMPT"));
        assert_eq!(prompt(&site), ["a saw alice hello", "a system", "a before", "a after"]);

        site.capsule(&["revoke", "probe", "--allow-prompt-injection"]).ok();
        assert_eq!(prompt(&site), stripped);
        site.audited("prompt", &[("inject", "allowed"), ("inject", "denied")]);
    }
}

#[test]
fn a_hook_that_the_manifest_does_not_declare_never_runs() {
    let site = Site::with_probe(&hooked("a", true, json!([])).replace("prompt_hook = true", ""));
    assert_eq!(prompt(&site), [json!(""), Value::Null, json!(""), json!("")]);
}

#[test]
fn hooks_run_side_by_side_and_combine_in_order_of_name() {
    for site in Site::each_engine() {
        // Each can finish only while the other runs, whichever starts first.
        for (own, other) in [("b", "a"), ("a", "b")] {
            let greet = ["publish", other, "0"];
            let steps = json!([["subscribe", own], greet, ["receive", "60000"], greet]);
            let topics = format!("[subscribe]\n{own} = {{}}\n[publish]\n{other} = {{}}");
            site.install_as(own, &(hooked(own, true, steps) + &topics), &[]);
        }
        site.install_as("crashes", &hooked("c", true, json!([["crash", "now"]])), &[]);
        site.install_as("hangs", &hooked("h", true, json!([["sleep", "60000"]])), &[]);
        site.install_as("rambles", &hooked("r", true, json!([])), &[]);
        site.configure("[limits]\nhookTimeoutMs = 30000\n[capsules.hangs.limits]\nhookTimeoutMs = 500\n[capsules.rambles.limits]\nmaxPromptBytes = 30");
        assert_eq!(
            prompt(&site),
            [
                "a saw alice hello\n\nb saw alice hello",
                "b system",
                "a before\n\nb before",
                "a after\n\nb after"
            ]
        );
        let failures = site.capsule(&["audit", "--outcome", "failed"]).stdout;
        assert!(
            ["crashed", "hookTimeoutMs", "maxPromptBytes"].iter().all(|cause| failures.contains(cause)),
            "{failures}"
        );
    }
}

#[test]
fn mcp_has_the_system_parts_as_instructions_and_context_only_as_a_prompt() {
    let site = Site::with_probe(&hooked("a", true, json!([])));
    let mut session = Session::start(&site);
    let system = "a before\n\na system\n\nProbe {{with}} care.\n\na after";
    assert_eq!(session.instructions, system);
    let names: Vec<_> = session.request("prompts/list", json!({}))["prompts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|prompt| prompt["name"].clone())
        .collect();
    assert_eq!(names, ["_context", "_system", "probe.guidance"]);
    for (name, text) in
        [("_context", "a saw default hi"), ("_system", system), ("probe.guidance", "Probe {{with}} care.")]
    {
        let got = session.request("prompts/get", json!({ "name": name, "arguments": { "message": "hi" } }));
        assert_eq!(got["messages"], json!([{ "role": "user", "content": { "type": "text", "text": text } }]));
    }
}

#[test]
fn a_revocation_reaches_a_hook_that_is_still_queued() {
    for is_revoked in [false, true] {
        let site = Site::with_probe(&hooked("a", true, json!([])));
        site.configure("[limits]\nmaxConcurrentCalls = 1\nmaxQueuedCalls = 1\nhookTimeoutMs = 60000");
        let mut session = Session::start(&site);
        let running = session.start_probe(&[&["sleep", "25000"]]);
        eventually(|| site.audit(&["--area", "call"]).iter().any(|record| record["target"] == "probe"));
        // One of the two is turned away, which shows that the other is in the queue.
        let params = json!({ "name": "_system", "arguments": { "message": "hi" } });
        let asked = [(); 2].map(|()| session.send("prompts/get", params.clone()));
        let refused = session.next_answer().0;
        if is_revoked {
            site.capsule(&["revoke", "probe", "--allow-prompt-injection"]).ok();
        }
        session.cancel(running);
        let answer = session.answer(asked.into_iter().find(|id| *id != refused).unwrap());
        assert_eq!(answer.to_string().contains("a system"), !is_revoked, "{answer}");
    }
}
