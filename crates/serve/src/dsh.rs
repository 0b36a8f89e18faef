//! The host that the DeepSeek Harness plugin (`integrations/dsh`) starts, and speaks to on its standard streams.

mod offer;
mod protocol;
mod result;
mod row;
mod session;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use capsule_host::policy::EscapedLines;
use capsule_host::{Active, Caller, Host};

use self::protocol::{Incoming, Input, Outgoing, Output, PROTOCOL, Start};
use self::row::Row;

/// How long the events that are queued get to be handled. DSH waits for this when it exits.
const DRAIN: Duration = Duration::from_secs(2);

/// Serves until the plugin closes its end. `review` puts a capsule into words, for `capsule approve` to compare.
pub async fn serve(host: Arc<Host>, review: fn(&Active) -> String) -> Result<()> {
    let (stdin, stdout) = crate::streams::open()?;
    let (output, written) = Output::new(stdout);
    let served = host.clone();
    let relay = async move {
        let (host, mut input) = (served, Input::new(stdin));
        let Some(Incoming::Start(start)) = input.next().await? else {
            bail!("this command is for the dsh-capsule plugin to run");
        };
        match activate(&host, &start, &mut input, &output, review).await {
            Ok(caller) => session::run(host, caller, start.id, input, output).await,
            Err(error) => {
                output.reply(start.id, Err(EscapedLines(format_args!("{error:#}")).to_string())).await;
                Ok(())
            }
        }
    };
    let outcome = tokio::select! {
        (relayed, written) = async { tokio::join!(relay, written) } => relayed.and(written.map_err(Into::into)),
        stop = crate::told_to_stop() => Ok(stop?),
    };
    _ = tokio::time::timeout(DRAIN, host.events().settle()).await;
    outcome
}

/// Returns the row's principal, with no workspace.
async fn activate(
    host: &Host,
    start: &Start,
    input: &mut Input,
    output: &Output,
    review: fn(&Active) -> String,
) -> Result<Caller> {
    ensure!(
        start.protocol == PROTOCOL,
        "this dsh-capsule bundle does not fit Capsule {}; install both from the same release",
        env!("CARGO_PKG_VERSION")
    );
    let Row { principal, mut configuration } =
        Row::read(start.config.get()).context("the config of the dsh-capsule-host row is wrong")?;
    configuration.node = Some(start.node.clone());
    let caller = Caller::started_in(principal, "/".as_ref())?;
    let ask = async |question: &str, about| {
        output.send(Outgoing::Ask { question, about }).await;
        loop {
            match input.next().await.map_err(|error| error.to_string())? {
                Some(Incoming::Answer(answer)) => return answer.into(),
                Some(_) => {}
                None => return Err("DSH has gone".into()),
            }
        }
    };
    host.admission().configure(&caller, configuration, review, ask).await?;
    Ok(caller)
}
