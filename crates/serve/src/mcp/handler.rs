//! One connection's requests, and what it is told of changes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use capsule_host::json::{self, JsonObject, RpcError};
use capsule_host::{Active, Caller, ResourceList};
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::peer::{Exchange, LOG_LEVELS, Outbox, Outcome, Peer};
use super::request::{Incoming, Meta, Method, Params, Request, VERSIONS, required};
use super::resources::Owners;
use super::rounds::{Round, Rounds, Running};
use super::{McpServer, prompts, tools};

/// The lists whose changes are announced.
const LISTS: [&str; 3] = ["tools", "prompts", "resources"];

/// Answers the MCP requests of one client's connection.
pub struct Handler {
    pub(super) served: McpServer,
    pub(super) caller: Caller,
    pub(super) peer: Arc<Peer>,
    pub(super) owners: Mutex<Owners>,
    /// The requests that a notification can cancel, by their ids.
    cancels: Mutex<HashMap<String, CancellationToken>>,
    rounds: Rounds,
    /// What its client calls itself.
    pub(super) client_name: OnceLock<String>,
    /// Whether changes are being announced, which a client can ask for only once.
    is_following: AtomicBool,
    has_listed: AtomicBool,
    /// Ends the streams that only wait for notifications.
    pub(super) draining: CancellationToken,
    pub(super) closed: CancellationToken,
}

pub(super) fn internal(error: impl ToString) -> RpcError {
    RpcError::new(RpcError::INTERNAL_ERROR, error)
}

impl Handler {
    pub(super) fn new(served: McpServer, caller: Caller) -> Self {
        let (peer, owners, cancels, rounds, is_following, closed): (_, _, _, _, _, CancellationToken) =
            Default::default();
        Self {
            served,
            caller,
            peer,
            owners,
            cancels,
            rounds,
            client_name: OnceLock::new(),
            is_following,
            has_listed: false.into(),
            draining: closed.child_token(),
            closed,
        }
    }

    /// Ends its requests and its streams.
    pub(super) fn close(&self) {
        self.closed.cancel();
        self.rounds.clear();
        self.peer.standalone.lock().take();
    }

    /// Closes it when the result is dropped.
    pub(super) fn close_on_drop(&self) -> impl Drop {
        struct Closing<'a>(&'a Handler);
        impl Drop for Closing<'_> {
            fn drop(&mut self) {
                self.0.close();
            }
        }
        Closing(self)
    }

    /// Takes a message of a client that has a connection of its own. A request gives the work of answering it, which
    /// ends with nothing if it is cancelled.
    pub(super) fn receive(
        self: &Arc<Self>,
        message: Incoming,
        outbox: &Outbox,
    ) -> Option<impl Future<Output = Option<Vec<u8>>> + use<>> {
        match message {
            Incoming::Request(request) => {
                let (this, outbox, key) = (self.clone(), outbox.clone(), request.id.get().to_owned());
                let cancelled = self.closed.child_token();
                self.cancels.lock().insert(key.clone(), cancelled.clone());
                return Some(async move {
                    let answer = cancelled.run_until_cancelled(this.answer(*request, outbox)).await;
                    this.cancels.lock().remove(&key);
                    answer
                });
            }
            Incoming::Notification { cancels: Some(id), .. } => {
                self.cancels.lock().get(id.get()).inspect(|request| request.cancel());
            }
            Incoming::Notification { method, .. } if method == "notifications/initialized" => {
                self.announce_changes()
            }
            Incoming::Answer(Some(id), outcome) => self.peer.answered(id, outcome),
            Incoming::Notification { .. } | Incoming::Answer(None, _) => {}
        }
        None
    }

    /// The line that answers `request`. What comes before it goes to `outbox`.
    pub(super) async fn answer(self: &Arc<Self>, request: Request, outbox: Outbox) -> Vec<u8> {
        use Method::{CallTool, Listen};
        let (id, method, is_stateless) = (request.id.clone(), request.method, request.is_stateless());
        let mut before = r#""resultType":"complete""#;
        let outcome = match self.perform(request, outbox).await {
            Round::InputRequired(result) => {
                before = r#""resultType":"input_required""#;
                Ok(result)
            }
            Round::Complete(Err(error)) if is_stateless && error.code == RpcError::RESOURCE_NOT_FOUND => {
                Err(RpcError { code: RpcError::INVALID_PARAMS, ..error })
            }
            Round::Complete(outcome) => {
                // Each caller is offered its own capsules, and the policy can change at any time.
                if ![CallTool, Method::GetPrompt, Listen].contains(&method) {
                    before = r#""resultType":"complete","ttlMs":0,"cacheScope":"private""#;
                }
                outcome
            }
        };
        let size = outcome.as_ref().map_or(0, |result| result.as_str().len());
        json::sized_work(size, move || {
            json::answer_with(&id, if is_stateless { before } else { "" }, outcome)
        })
        .await
    }

    async fn perform(self: &Arc<Self>, request: Request, outbox: Outbox) -> Round {
        let (checked, is_stateless) = (request.check(), request.is_stateless());
        let Request { id, method, params, meta, .. } = request;
        self.client_name.get_or_init(|| {
            let name = params
                .client_info
                .clone()
                .or_else(|| meta.client_info())
                .and_then(|client| client.get::<String>("name"));
            format!("{:.60}", name.unwrap_or_default())
        });
        let outcome = match (checked, method) {
            (Err(error), _) => Err(error),
            (_, Method::Initialize | Method::Discover) => Box::pin(self.greet(&params, is_stateless)).await,
            (_, Method::Ping | Method::Unknown) => Ok(JsonObject::default()),
            (_, Method::SetLogLevel) => {
                required(params.level.filter(|level| LOG_LEVELS.contains(&&**level)), "level")
                    .map(|level| *self.peer.log_level.lock() = Some(level))
                    .map(|()| JsonObject::default())
            }
            (_, Method::Listen) => Box::pin(self.listen(&id, &params, &outbox)).await,
            (_, Method::ListTools) => {
                self.start_servers(meta, is_stateless);
                self.listing("tools", |all| tools::listing(&self.served.selection, all, is_stateless)).await
            }
            (_, Method::ListPrompts) => {
                self.listing("prompts", |all| prompts::listing(&self.served.selection, all)).await
            }
            _ => match self.rounds.resume(&params) {
                Err(error) => Err(error),
                Ok(resumed) => {
                    let work = |caller| self.clone().ask_guest(caller, method, params);
                    let start = || Running::start(&self.peer, &self.caller, &meta, is_stateless, work);
                    let running = resumed.unwrap_or_else(start);
                    return self.rounds.run(running, outbox, meta).await;
                }
            },
        };
        Round::Complete(outcome)
    }

    /// An agent lists the tools as it connects. That is when the servers that it is likely to call are started.
    fn start_servers(self: &Arc<Self>, meta: Meta, is_stateless: bool) {
        if self.has_listed.swap(true, Ordering::Relaxed) {
            return;
        }
        let this = self.clone();
        let start = async move {
            // The listing goes first. What a server says or asks before any call reaches no stateless client.
            tokio::task::yield_now().await;
            let client = Arc::new(Exchange::new(
                this.peer.clone(),
                is_stateless.then(|| tokio::sync::mpsc::channel(1).0),
            ));
            let _attached = client.attach(super::peer::outbox().0, meta);
            let (caller, capsules) =
                (this.caller.clone().on_behalf_of(client.clone()), this.capsules().await.unwrap_or_default());
            let calls = this.served.host.calls();
            futures_util::future::join_all(
                capsules.iter().map(|capsule| calls.start_ahead(&caller, capsule)),
            )
            .await;
        };
        tokio::spawn(self.draining.clone().run_until_cancelled_owned(start));
    }

    fn ask_guest(
        self: Arc<Self>,
        caller: Caller,
        method: Method,
        params: Params,
    ) -> futures_util::future::BoxFuture<'static, Outcome> {
        let Params { name, arguments, uri, cursor, .. } = params;
        let arguments = arguments.unwrap_or_default();
        match method {
            Method::CallTool => {
                async move { self.call(&caller, &required(name, "name")?, arguments).await }.boxed()
            }
            Method::GetPrompt => {
                async move { self.get(&caller, &required(name, "name")?, &arguments).await }.boxed()
            }
            Method::ReadResource => async move { self.read(&caller, &required(uri, "uri")?).await }.boxed(),
            Method::ListTemplates => {
                async move { self.page(&caller, ResourceList::Templates, cursor).await }.boxed()
            }
            _ => async move { self.page(&caller, ResourceList::Resources, cursor).await }.boxed(),
        }
    }

    pub(super) async fn capsules(&self) -> Result<Vec<Arc<Active>>, RpcError> {
        self.served.capsules(&self.caller).await.map_err(internal)
    }

    async fn listing(&self, key: &str, entries: impl FnOnce(&[Arc<Active>]) -> Vec<Value>) -> Outcome {
        Ok(JsonObject::of(&HashMap::from([(key, entries(&self.capsules().await?))])))
    }

    async fn greet(&self, params: &Params, is_stateless: bool) -> Outcome {
        let (server, changes) = (server_info(), json!({ "listChanged": true }));
        let mut result = match is_stateless {
            true => {
                json!({ "supportedVersions": VERSIONS, "_meta": { "io.modelcontextprotocol/serverInfo": server } })
            }
            false => {
                let [earlier @ .., newest, _] = VERSIONS;
                let wanted = required(params.protocol_version.as_deref(), "protocolVersion")?;
                *self.peer.elicitation.lock() =
                    params.capabilities.as_ref().and_then(|all| all.get("elicitation"));
                json!({ "protocolVersion": if earlier.contains(&wanted) { wanted } else { newest }, "serverInfo": server })
            }
        };
        result["capabilities"] =
            json!({ "logging": {}, "tools": changes, "prompts": changes, "resources": changes });
        // Clients put these in the system prompt, so a hook's `prependContext` has no place here.
        if let Some(text) =
            self.prompt("").await.ok().map(|prompt| prompt.system_text()).filter(|text| !text.is_empty())
        {
            result["instructions"] = text.into();
        }
        Ok(JsonObject::of(&result))
    }

    /// Tells a client of the earlier era of each change, for as long as it is connected.
    fn announce_changes(self: &Arc<Self>) {
        if !self.is_following.swap(true, Ordering::Relaxed) {
            let this = self.clone();
            let follow = async move {
                this.follow(&LISTS, &JsonObject::default(), || this.peer.standalone.lock().clone()).await
            };
            tokio::spawn(self.closed.clone().run_until_cancelled_owned(follow));
        }
    }

    async fn listen(&self, id: &RawValue, params: &Params, outbox: &Outbox) -> Outcome {
        let (filter, key) =
            (required(params.notifications.as_ref(), "notifications")?, |list| format!("{list}ListChanged"));
        let lists: Vec<_> = LISTS.into_iter().filter(|list| filter.get(&key(*list)) == Some(true)).collect();
        let meta = JsonObject::default().with("io.modelcontextprotocol/subscriptionId", id);
        let (params, accepted) =
            (JsonObject::default().with("_meta", &meta), lists.iter().map(|list| (key(*list), true)));
        let acknowledged = params.with("notifications", &accepted.collect::<HashMap<_, _>>());
        let acknowledge =
            outbox.send(json::request(None, "notifications/subscriptions/acknowledged", &acknowledged));
        // Following starts first, so that no change after the acknowledgement is missed.
        let follow =
            futures_util::future::join(self.follow(&lists, &params, || Some(outbox.clone())), acknowledge);
        self.draining.run_until_cancelled(follow).await;
        Ok(params.with("_meta", &meta.with("io.modelcontextprotocol/serverInfo", &server_info())))
    }

    /// Sends a notification with `params` whenever one of `lists` changes for this caller.
    async fn follow(&self, lists: &[&str], params: &JsonObject, outbox: impl Fn() -> Option<Outbox>) {
        let listed = async || {
            let capsules = self.capsules().await.unwrap_or_default();
            let owners = super::resources::owners(&capsules)
                .map(|capsule| json!(capsule.approval().pins.manifest))
                .collect();
            let selection = &self.served.selection;
            [tools::listing(selection, &capsules, true), prompts::listing(selection, &capsules), owners]
        };
        let (mut policy, mut resources) =
            (self.served.host.state().changes(), self.peer.resources_changed.subscribe());
        let mut known = listed().await;
        loop {
            let changed = tokio::select! {
                Ok(()) = policy.changed() => {
                    let before = std::mem::replace(&mut known, listed().await);
                    std::array::from_fn(|index| before[index] != known[index])
                }
                _ = resources.changed() => [false, false, true],
            };
            for (list, _) in
                LISTS.iter().zip(changed).filter(|(list, has_changed)| *has_changed && lists.contains(list))
            {
                if let Some(outbox) = outbox() {
                    _ = outbox
                        .send(json::request(None, &format!("notifications/{list}/list_changed"), params))
                        .await;
                }
            }
        }
    }
}

fn server_info() -> Value {
    json!({ "name": "capsule", "version": env!("CARGO_PKG_VERSION") })
}
