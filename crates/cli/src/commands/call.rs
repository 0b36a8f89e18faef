//! `capsule call` and `capsule run`.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail};
use capsule_host::json::JsonObject;
use capsule_host::policy::{EnvName, Escaped, EscapedLines};
use capsule_host::{
    Arguments, CallError, Caller, Host, Output, ProgressUpdate, Proposal, Reply, SecretScope, Terms, Tool,
    Verified,
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use super::secret;
use crate::arguments::{Call, Format};
use capsule_serve::streams;

use crate::consent::Consent;
use crate::{screen, terminal};

/// `capsule call`.
pub async fn installed(host: &Host, caller: &Caller, call: &Call) -> Result<()> {
    let tool = host.catalog().ok().and_then(|catalog| catalog.tool(caller, &call.tool).ok().cloned());
    if let Some(tool) = &tool {
        host.calls().preload(caller, tool).await;
    }
    finish(
        host,
        call.format,
        host.calls().call(&followed(caller), &call.tool, arguments(tool.as_ref(), call)?),
    )
    .await
}

/// `capsule run`.
pub async fn trial(
    host: &Host,
    caller: &Caller,
    verified: Verified,
    mut terms: Terms,
    secrets: &BTreeMap<EnvName, String>,
    call: &Call,
    consent: Consent,
) -> Result<()> {
    let yes = consent.yes;
    if !yes {
        secret::ask_for_settings(verified.manifest(), |_| false, &mut terms)?;
    }
    let mut proposal = host.admission().propose_trial(caller, verified, &terms).await?;
    let find = |proposal: &Proposal| proposal.capsule().tools().find(|tool| **tool.name() == *call.tool);
    // Mistyped arguments are better reported before the question than after it.
    let early = proposal.is_described().then(|| arguments(find(&proposal).as_ref(), call)).transpose()?;
    if early.is_none() || find(&proposal).is_some() {
        let offers = if proposal.is_described() { screen::offers(&proposal) } else { String::new() };
        consent.approve(
            host,
            caller,
            &proposal,
            &terms,
            &(screen::grants(&proposal) + &offers),
            "Run it once? Its private data is not kept.",
        )?;
        for (key, value) in secrets {
            host.operator().set_secret(
                caller,
                proposal.capsule(),
                key,
                Some(value),
                SecretScope::Principal,
            )?;
        }
        secret::ask_for_secrets(host, caller, proposal.capsule(), !yes)?;
    }
    proposal = host.admission().discover(caller, proposal).await?;
    let arguments = early.map_or_else(|| arguments(find(&proposal).as_ref(), call), Ok)?;
    finish(host, call.format, host.calls().try_tool(&followed(caller), &proposal, &call.tool, arguments))
        .await
}

/// Without a `tool` the call is about to be refused, and the words' types do not matter.
fn arguments(tool: Option<&Tool>, call: &Call) -> Result<Arguments> {
    let mut keys = HashSet::new();
    if let Some((key, _)) = call.words.iter().find(|(key, _)| !keys.insert(key)) {
        bail!("`{}` is given twice; write a list as JSON, such as '{0}=[\"a\",\"b\"]'", Escaped(key));
    }
    let parse = |json: &str| {
        let json =
            serde_json::from_str(json.trim_start_matches('\u{feff}')).context("--json is not valid JSON")?;
        // Anything but an object is refused with the call, so that it is audited.
        Ok(JsonObject::new(json).map_or(Value::Null.into(), Arguments::from))
    };
    match (call.json.as_deref(), tool) {
        (Some("-"), _) => parse(&streams::whole_input()?),
        (Some(json), _) => parse(json),
        (None, Some(tool)) => Ok(tool.read_words(&call.words)?.into()),
        (None, None) => Ok(Value::Null.into()),
    }
}

/// `caller`, with its calls' progress shown if there is a terminal.
fn followed(caller: &Caller) -> Caller {
    if !io::stderr().is_terminal() {
        return caller.clone();
    }
    let line = ProgressBar::no_length()
        .with_style(
            ProgressStyle::with_template("{wide_msg}").unwrap_or_else(|_| ProgressStyle::default_spinner()),
        )
        .with_finish(ProgressFinish::AndClear);
    caller.reporting_to(move |ProgressUpdate { done, total, message }| {
        let total = total.map(|total| format!("/{total}")).unwrap_or_default();
        line.set_message(format!("{done}{total} {}", Escaped(message.unwrap_or_default())));
    })
}

/// Prints a call's result, and waits for the handlers of the events that it caused. A signal to
/// stop cancels either, so that it is audited and cleaned up.
async fn finish(
    host: &Host,
    format: Format,
    call: impl Future<Output = Result<Reply, CallError>>,
) -> Result<()> {
    terminal::unless_stopped(async {
        let explain = |error: CallError| {
            let lines: Vec<_> =
                [error.to_string()].into_iter().chain(error.remedies_for_operator()).collect();
            anyhow::Error::msg(lines.join("\n"))
        };
        let printed = super::approvals::answering(host, call)
            .await
            .map_err(explain)
            .and_then(|output| print(output, format));
        host.events().settle().await;
        printed
    })
    .await
}

/// The denials that the tool did not fail on go to standard error.
fn print(Reply { output, notes }: Reply, format: Format) -> Result<()> {
    for note in &notes {
        let remedy = note.remedy_for_operator().map(|remedy| format!("\n{remedy}")).unwrap_or_default();
        eprintln!("Capsule {}", EscapedLines(format!("{note}{remedy}")));
    }
    let texts = match (&output, format) {
        (Output::Content(content), Format::Text) => content.texts().into_iter().collect::<Option<Vec<_>>>(),
        _ => None,
    };
    let json = match (output, format, texts) {
        (Output::Text(text), Format::Text, _) => return Ok(terminal::print_result(&text)?),
        (Output::Json(json), Format::Text, _) => json.get().replace('\r', ""),
        (_, _, Some(texts)) if !texts.is_empty() => {
            return Ok(texts.iter().try_for_each(|text| terminal::print_result(text))?);
        }
        (output, ..) => output.into_content(usize::MAX).json().as_str().replace(['\r', '\n'], ""),
    };
    Ok(terminal::print_json(&mut io::stdout().lock(), &json)?)
}
