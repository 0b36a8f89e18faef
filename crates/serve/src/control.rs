//! The socket on which a running host takes its operator's commands. Only the owner of the state
//! folder can reach it, and no cell can. A connection carries one line of JSON, and lines in reply.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use capsule_host::policy::{Principal, Topic, TopicPattern};
use capsule_host::{Caller, Host, RunningCell, Uplinks};
use capsule_os::socket::ExclusiveSocket;
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use tokio::net::UnixStream;
use tokio::task::JoinSet;
use tokio_util::codec::{Framed, LinesCodec};

use crate::mcp::{Agent, McpServer};

/// The name of the host that runs the uplinks. Any other is named by its process id.
pub const UPLINKS: &str = "uplinks";

const MAX_LINE_BYTES: usize = 64 << 20;

/// What the operator asks of a running host.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "these are the commands of the same names")]
pub enum Request {
    Publish { principal: Principal, workspace: PathBuf, is_named: bool, topic: Topic, payload: Box<RawValue> },
    Watch { principal: Principal, topics: TopicPattern },
    Uplinks,
    Status,
}

/// What a running host is doing.
#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    /// Its clients.
    pub agents: Vec<Agent>,
    /// Its Linux cells.
    pub cells: Vec<RunningCell>,
}

/// One end of a connection to a running host's control socket.
pub struct ControlSocket(Framed<UnixStream, LinesCodec>);

impl ControlSocket {
    fn new(stream: UnixStream) -> Self {
        Self(Framed::new(stream, LinesCodec::new_with_max_length(MAX_LINE_BYTES)))
    }

    /// Sends `request` to the running host called `name`.
    pub async fn open(host: &Host, name: &str, request: &Request) -> Result<Self> {
        let stream = ExclusiveSocket::connect(&path_of(host, name))
            .with_context(|| format!("the host `{name}` is not running"))?;
        let mut line = Self::new(stream);
        line.send(request).await?;
        Ok(line)
    }

    /// The host's next reply, or its error.
    pub async fn reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive::<Result<T, String>>().await?.map_err(|why| anyhow!(why))
    }

    async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        // Between JSON's tokens a line feed is as good as a space, and elsewhere it is escaped.
        Ok(self.0.send(serde_json::to_string(message)?.replace(['\n', '\r'], " ")).await?)
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_str(&self.0.next().await.context("the host has stopped")??)?)
    }
}

fn path_of(host: &Host, name: &str) -> PathBuf {
    host.state().folders().hosts().join(format!("{name}.sock"))
}

/// The names of the running hosts. What killed ones have left is deleted on the way.
pub fn running(host: &Host) -> Vec<String> {
    let paths = ExclusiveSocket::list_bound(&host.state().folders().hosts());
    paths.iter().filter_map(|path| Some(path.file_stem()?.to_str()?.to_owned())).collect()
}

/// The host that the operator means: the one `named`, the one with the uplinks, or the only one.
pub fn choose(host: &Host, named: Option<String>) -> Result<Option<String>> {
    let mut all = running(host);
    all.sort();
    match named.or_else(|| all.contains(&UPLINKS.into()).then(|| UPLINKS.into())) {
        Some(name) if !all.contains(&name) => bail!("no host named `{name}` is running"),
        None if all.len() > 1 => {
            bail!("several hosts are running; choose one with --host: {}", all.join(", "))
        }
        name => Ok(name.or(all.pop())),
    }
}

/// Takes commands until this is dropped.
pub async fn serve(
    host: &Arc<Host>,
    caller: &Caller,
    served: &McpServer,
    uplinks: Option<&Uplinks>,
) -> Result<std::convert::Infallible> {
    running(host);
    let path = path_of(host, &uplinks.map_or_else(|| std::process::id().to_string(), |_| UPLINKS.into()));
    let (_own, listener) =
        ExclusiveSocket::bind(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
    let mut connections = JoinSet::new();
    loop {
        let (mut line, status) =
            (ControlSocket::new(listener.accept().await?.0), uplinks.map(Uplinks::status));
        let (host, caller, served) = (host.clone(), caller.clone(), served.clone());
        while connections.try_join_next().is_some() {}
        connections.spawn(async move {
            let answered = match line.receive().await? {
                Request::Status => {
                    line.send(
                        &json!({ "Ok": Status { agents: served.agents(), cells: host.running_cells() } }),
                    )
                    .await
                }
                Request::Uplinks => line.send(&json!({ "Ok": status })).await,
                Request::Publish { principal, workspace, is_named, topic, payload } => {
                    let publisher =
                        if is_named { Caller::new } else { Caller::started_in }(principal, &workspace);
                    match publisher.and_then(|publisher| host.events().publish(&publisher, topic, payload)) {
                        Ok(delivery) => line.send(&json!({ "Ok": delivery })).await,
                        Err(error) => Err(error.into()),
                    }
                }
                Request::Watch { principal, topics } => {
                    follow(&host, &caller.another(principal), topics, &mut line).await
                }
            };
            match answered {
                Err(error) => line.send(&json!({ "Err": error.to_string() })).await,
                done => done,
            }
        });
    }
}

async fn follow(host: &Host, caller: &Caller, topics: TopicPattern, line: &mut ControlSocket) -> Result<()> {
    let watch = host.events().watch(caller, topics)?;
    line.send(&json!({ "Ok": null })).await?;
    loop {
        tokio::select! {
            next = watch.next() => line.send(&Ok::<_, ()>(next)).await?,
            _ = line.0.next() => return Ok(()),
        }
    }
}
