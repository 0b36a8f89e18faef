//! `capsule publish`, `capsule watch` and `capsule uplinks`.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use capsule_host::policy::{Escaped, Topic, TopicPattern, Workspace, WorkspaceOrigin};
use capsule_host::{Caller, Delivery, Host, UplinkStatus};
use serde_json::value::RawValue;

use crate::arguments::Format;
use capsule_serve::control::{self, ControlSocket, Request};
use capsule_serve::streams;

use crate::terminal;

#[derive(clap::Args)]
pub struct Publish {
    topic: Topic,
    /// JSON, or `-` to read that from standard input
    #[arg(default_value = "null", allow_negative_numbers = true)]
    payload: String,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Watch {
    /// The topics, where `*` stands for one segment
    topics: TopicPattern,
    /// Stop after this many events
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
struct Target {
    /// The process id of a `capsule serve` [default: the one with the uplinks, or the only one]
    #[arg(long, value_name = "PID")]
    host: Option<String>,
}

pub async fn publish(
    host: &Host,
    caller: &Caller,
    Publish { topic, payload, target }: Publish,
) -> Result<()> {
    let text = if payload == "-" { streams::whole_input()? } else { payload };
    let payload: Box<RawValue> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .context(r#"the payload is not JSON; write text as '"text"'"#)?;
    let Delivery { delivered, dropped } = match control::choose(host, target.host)? {
        Some(name) => {
            let (principal, Workspace { path, origin }) = (caller.principal().clone(), caller.workspace());
            let (workspace, is_named) = (path.to_path_buf(), *origin == WorkspaceOrigin::Named);
            let request = Request::Publish { principal, workspace, is_named, topic, payload };
            ControlSocket::open(host, &name, &request).await?.reply().await?
        }
        None => {
            terminal::unless_stopped(async {
                let delivery = host.events().publish(caller, topic, payload)?;
                host.events().settle().await;
                Ok(delivery)
            })
            .await?
        }
    };
    eprintln!("Handlers and subscriptions that it reached: {delivered}.");
    ensure!(dropped == 0, "it was lost to {dropped}; `capsule audit --outcome failed` says why");
    Ok(())
}

pub async fn watch(host: &Host, caller: &Caller, Watch { topics, count, target }: Watch) -> Result<()> {
    let name =
        control::choose(host, target.host)?.context("no host is running; start one with `capsule serve`")?;
    let request = Request::Watch { principal: caller.principal().clone(), topics: topics.clone() };
    let mut line = ControlSocket::open(host, &name, &request).await?;
    line.reply::<()>().await?;
    eprintln!("Watching {topics} for {}.", caller.principal());
    for _ in 0..count.unwrap_or(u64::MAX) {
        let (event, missed): (Box<RawValue>, u64) = line.reply().await?;
        if missed > 0 {
            eprintln!("{missed} events came too fast to be shown.");
        }
        terminal::print_json(&mut io::stdout().lock(), event.get())?;
    }
    Ok(())
}

pub async fn uplinks(host: &Host, format: Format) -> Result<()> {
    let line = ControlSocket::open(host, control::UPLINKS, &Request::Uplinks).await;
    let all: Vec<UplinkStatus> =
        line.context("start the uplinks with `capsule serve --uplinks`")?.reply().await?;
    let mut out = io::stdout().lock();
    if format == Format::Json {
        return Ok(terminal::print_json(&mut out, &serde_json::to_string_pretty(&all)?)?);
    }
    for UplinkStatus { capsule, running, registered, restarts } in all {
        let (state, registered) =
            (if running { "running" } else { "waiting" }, registered.unwrap_or("-".into()));
        writeln!(out, "{capsule}  {state}  restarts: {restarts}  registered as: {}", Escaped(registered))?;
    }
    Ok(())
}
