//! Unmodified MCP servers: one process tree in a Linux cell or a remote server, and the host as its client.

mod arguments;
mod browser;
mod channel;
mod client;
mod discovery;
mod handshake;
mod image;
mod incoming;
mod installation;
mod interpreter;
mod launch;
mod prefix;
mod program;
mod remote;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use capsule_broker::files::ServerPhase;
use capsule_broker::{Broker, Fault};
use capsule_policy::ToolName;
use parking_lot::Mutex;
use serde_json::{Value, json};

pub use self::arguments::list_exposed_secrets;
use self::channel::Channel;
pub use self::client::{McpClient, Requester};
pub use self::discovery::RejectedTool;
use self::incoming::Answer;
pub use self::installation::InstallStep;
pub use self::interpreter::{Interpreter, Language};
pub use self::launch::{Image, Launch, RuntimeNeeds, StartCommand};
pub use self::program::ServerProgram;
pub use self::remote::{Rejection, Remote, TokenSource};
use crate::error::over;
use crate::json::{self, JsonObject};
use crate::linux::{Refresher, ShutdownHandle};
use crate::{CellError, Content, Output, Slot};

/// How often one request may come back asking for input.
const MAX_ROUNDS: usize = 32;
/// A server that is saving at exit is checked again after at least this long.
const MIN_SAVE_INTERVAL: Duration = Duration::from_millis(500);

/// An MCP server that is ready to be started, by its transport.
pub enum ServerGuest {
    /// It runs in a cell, and speaks on its standard streams.
    Program(ServerProgram),
    /// It runs elsewhere, and speaks HTTP.
    Remote(Remote),
}

/// An MCP server that is running, or a session with a remote one. Dropping it kills its cell.
pub struct Server {
    broker: Arc<Broker>,
    channel: Channel,
    /// `None` for a remote server.
    refresher: Option<Refresher>,
    /// `None` for a remote server.
    shutdown: Option<ShutdownHandle>,
    /// What each request carries in the stateless era. `None` in the earlier one.
    meta: Option<Value>,
    /// Its capabilities and instructions.
    server_info: Value,
    /// See [`Invocation::is_whole`].
    is_whole: bool,
    /// The level of log message that it was last asked for, in the earlier era.
    log_level: Mutex<Option<String>>,
    suspects: Mutex<BTreeSet<ToolName>>,
    is_check_due: tokio::sync::Mutex<bool>,
}

/// What an MCP server is started with.
#[derive(Clone)]
pub struct Invocation<'a> {
    /// Its arguments.
    pub args: &'a [String],
    /// The value of `TZ`.
    pub time_zone: &'a str,
    /// Whether it is told of apps and elicitation, and all of each tool is read: see
    /// [`ServerDescriptors::is_whole`](capsule_policy::ServerDescriptors::is_whole).
    pub is_whole: bool,
    /// The `elicitation` capability of its client.
    pub elicitation: Option<Value>,
    /// The access tokens, for a remote server.
    pub tokens: TokenSource,
}

impl Server {
    /// Starts `guest` in a new cell or session, which holds `slot` for as long as it lasts.
    pub async fn start(
        guest: &ServerGuest,
        broker: Arc<Broker>,
        slot: Slot,
        how: Invocation<'_>,
    ) -> Result<Self, CellError> {
        let limits = broker.config().limits.clone();
        let mut printed = None;
        let start = async {
            broker.set_server_phase(ServerPhase::Starting);
            let mut shutdown = None;
            let (refresher, channel) = match guest {
                ServerGuest::Program(program) => {
                    let mut started = program.start(&broker, &how).await?;
                    started.sandbox.hold(slot);
                    shutdown = Some(started.sandbox.get_shutdown_handle());
                    (Some(started.refresher.clone()), Channel::to_cell(started, broker.clone()))
                }
                ServerGuest::Remote(remote) => {
                    (None, Channel::to_remote(remote, how.tokens.clone(), slot, broker.clone())?)
                }
            };
            printed = Some(channel.printed());
            let mut server = Self {
                broker: broker.clone(),
                channel,
                refresher,
                shutdown,
                meta: None,
                server_info: Value::Null,
                is_whole: how.is_whole,
                log_level: Mutex::default(),
                suspects: Mutex::default(),
                is_check_due: false.into(),
            };
            server.initialize(&how).await?;
            broker.set_server_phase(ServerPhase::Serving);
            Ok(server)
        };
        let started = tokio::time::timeout(limits.startup_timeout(), start).await;
        let stalled = |_| {
            Err(CellError::Stalled {
                limit: over::startup(&limits),
                printed: printed.map(|text| text()).unwrap_or_default(),
            })
        };
        started.unwrap_or_else(stalled).map_err(|error: CellError| {
            broker.end();
            error.redacted(&broker)
        })
    }

    /// The broker of all its effects.
    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    /// Why its cell has ended, if it has.
    pub fn end(&self) -> Option<CellError> {
        self.channel.end().map(|error| error.redacted(&self.broker))
    }

    /// Returns when its cell has ended.
    pub async fn ended(&self) {
        self.channel.ended().await;
    }

    /// Returns when it says that its tools have changed.
    pub async fn tools_changed(&self) {
        self.channel.changed().await;
    }

    /// Runs `check` if it has said that its tools changed since one last succeeded. Whoever asks
    /// meanwhile waits, so that no call overtakes a check.
    pub async fn after_change<E>(&self, check: impl Future<Output = Result<(), E>>) -> Result<(), E> {
        let mut is_due = self.is_check_due.lock().await;
        *is_due |= self.channel.take_change();
        if *is_due {
            check.await?;
            *is_due = false;
        }
        Ok(())
    }

    /// Notes that this very server has described a tool otherwise than it was approved.
    pub fn suspect(&self, tool: ToolName) {
        self.suspects.lock().insert(tool);
    }

    /// Whether it ever has. A review of another run of it does not change that.
    pub fn is_suspect(&self, tool: &ToolName) -> bool {
        self.suspects.lock().contains(tool)
    }

    /// Closes its standard input and waits for it to exit, then sends SIGTERM and waits again, then kills it.
    pub async fn close(&self) {
        let start = Instant::now();
        self.channel.close();
        if !self.wait_for_exit(start).await
            && let Some(shutdown) = &self.shutdown
        {
            shutdown.flush_mappings().await;
            if shutdown.terminate().is_err() || !self.wait_for_exit(start).await {
                shutdown.flush_mappings().await;
            }
        }
        self.broker.end();
    }

    /// Waits `shutdownTimeoutMs`, and for as long after that as the server is saving files, until `saveTimeoutMs` after
    /// `start`. Returns whether it has exited.
    async fn wait_for_exit(&self, start: Instant) -> bool {
        let limits = &self.broker.config().limits;
        let (shutdown_timeout, save_timeout) = (
            Duration::from_millis(limits.shutdown_timeout_ms),
            Duration::from_millis(limits.save_timeout_ms),
        );
        let mut timeout = shutdown_timeout;
        loop {
            let wait_start = Instant::now();
            if tokio::time::timeout(timeout, self.channel.ended()).await.is_ok() {
                return true;
            }
            timeout =
                shutdown_timeout.max(MIN_SAVE_INTERVAL).min(save_timeout.saturating_sub(start.elapsed()));
            if timeout.is_zero() || !self.broker.is_saving(start, wait_start) {
                return false;
            }
        }
    }

    /// Calls a tool by the server's own name for it.
    pub async fn call(
        &self,
        name: &str,
        arguments: &JsonObject,
        requester: &Requester,
    ) -> Result<Output, CellError> {
        #[derive(serde::Serialize)]
        struct Params<'a> {
            name: &'a str,
            arguments: &'a JsonObject,
        }
        let params = JsonObject::of(&Params { name, arguments });
        let Answer { result, is_error, .. } =
            self.inquire(self.rounds("tools/call", params, requester)).await?;
        // It may have answered between passing a limit and being killed for that.
        if let Some(fault @ Fault::Exceeded(_)) = self.broker.fault() {
            self.channel.fail(fault.clone().into());
            return Err(fault.clone().into());
        }
        match is_error {
            true => Err(CellError::ErrorResult(Box::new(result.into())).redacted(&self.broker)),
            false => Ok(Content::from(result).into()),
        }
    }

    /// Sends any request. Dropping the future cancels it; missing the deadline ends the server.
    pub async fn ask(
        &self,
        method: &str,
        params: JsonObject,
        requester: &Requester,
    ) -> Result<JsonObject, CellError> {
        Ok(self.inquire(self.rounds(method, params, requester)).await?.result)
    }

    /// Holds `exchange` to a call's deadline.
    async fn inquire<T>(&self, exchange: impl Future<Output = Result<T, CellError>>) -> Result<T, CellError> {
        if let Some(refresher) = &self.refresher {
            refresher.refresh().await;
        }
        let deadline = over::deadline(&self.broker);
        let answer = self
            .broker
            .within(tokio::time::Instant::now(), Duration::from_millis(deadline.limit), exchange)
            .await;
        if let Some(shutdown) = &self.shutdown {
            shutdown.flush_mappings().await;
        }
        let answer = answer.unwrap_or_else(|| {
            self.channel.fail(deadline.into());
            Err(deadline.into())
        });
        answer.map_err(|error| error.redacted(&self.broker))
    }

    /// In the stateless era a server asks for input in its answer, and is then asked again.
    async fn rounds(
        &self,
        method: &str,
        first: JsonObject,
        requester: &Requester,
    ) -> Result<Answer, CellError> {
        let mut again = None;
        for _ in 0..MAX_ROUNDS {
            let params = again.take().unwrap_or_else(|| first.clone());
            let with_meta = |id| match self.meta_of(id, requester) {
                Some(meta) => params.with("_meta", &meta),
                None => params,
            };
            let answer = self.channel.request(method, with_meta, requester).await?;
            if !answer.needs_input {
                return Ok(answer);
            }
            let mut responses = BTreeMap::new();
            for (key, request) in
                answer.result.get::<BTreeMap<String, JsonObject>>("inputRequests").unwrap_or_default()
            {
                let response = match &*request.get::<String>("method").unwrap_or_default() {
                    "elicitation/create" => {
                        let question = request.get("params").unwrap_or_default();
                        client::elicit(self.broker.clone(), requester.client.clone(), question).await
                    }
                    other => handshake::answer(&self.broker, other),
                };
                let refused =
                    |error: json::RpcError| CellError::Tool(format!("it asked for input: {}", error.message));
                responses.insert(key, response.map_err(refused)?);
            }
            let params = first.with("inputResponses", &responses);
            again = Some(
                answer
                    .result
                    .field("requestState")
                    .map(|state| params.with("requestState", state))
                    .unwrap_or(params),
            );
        }
        Err(CellError::Protocol("it keeps asking for input".into()))
    }

    /// The `_meta` of the request `id`: the client's own, with the protocol's fields for this server.
    fn meta_of(&self, id: u64, Requester { progress, client }: &Requester) -> Option<JsonObject> {
        let (mut ours, level) =
            (self.meta.clone().unwrap_or_default(), client.as_ref().and_then(|client| client.log_level()));
        match level {
            Some(level) if self.meta.is_some() => ours["io.modelcontextprotocol/logLevel"] = level.into(),
            Some(level)
                if self.offers("logging")
                    && self.log_level.lock().replace(level.clone()).as_ref() != Some(&level) =>
            {
                let params = JsonObject::of(&json!({ "level": level }));
                self.channel.send(json::request(
                    Some(&format!("\"before {id}\"")),
                    "logging/setLevel",
                    &params,
                ));
            }
            _ => {}
        }
        if progress.is_some() {
            ours["progressToken"] = id.into();
        }
        let theirs = client.as_ref().and_then(|client| client.meta());
        ours.as_object()
            .into_iter()
            .flatten()
            .fold(theirs, |meta, (key, value)| Some(meta.unwrap_or_default().with(key, value)))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.broker.end();
    }
}
