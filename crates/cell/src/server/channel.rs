//! JSON-RPC with a server that is not trusted: whatever it sends, or fails to read, is bounded.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use capsule_broker::Broker;
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::{Notify, SetOnce, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::incoming::{Answer, Incoming};
use super::program::Started;
use super::remote::headers::HeaderParameters;
use super::remote::link::Link;
use super::remote::{Remote, TokenSource};
use super::{McpClient, Requester};
use crate::CellError;
use crate::Slot;
use crate::error::over;
use crate::guest_log::GuestLog;
use crate::json::{self, JsonObject};

/// The messages that wait for the server to read them. Past this, one that needs no answer is dropped.
const UNSENT: usize = 64;
/// The capacity of a server's output pipe.
pub(super) const READ_BYTES: usize = 256 << 10;

pub(super) struct Channel {
    shared: Arc<Shared>,
    last_id: AtomicU64,
    /// Dropping it ends the cell or the session.
    transport: JoinSet<()>,
}

pub(super) struct Shared {
    pub broker: Arc<Broker>,
    pub unsent: mpsc::Sender<Vec<u8>>,
    pub pending: Mutex<BTreeMap<u64, Pending>>,
    /// The server's own requests that wait for the user, by their ids.
    pub questions: Mutex<HashMap<String, AbortOnDropHandle<()>>>,
    last_client: Mutex<Option<Arc<dyn McpClient>>>,
    pub header_parameters: Mutex<HashMap<String, HeaderParameters>>,
    pub printed: GuestLog,
    pub has_changed: AtomicBool,
    pub changed: Notify,
    /// Whether it has answered nothing since a request was cancelled.
    is_silent: watch::Sender<bool>,
    hang_up: Notify,
    end: SetOnce<CellError>,
}

pub(super) struct Pending {
    pub answer: oneshot::Sender<Result<Answer, CellError>>,
    pub requester: Requester,
}

impl Channel {
    pub fn to_cell(started: Started, broker: Arc<Broker>) -> Self {
        let (mut channel, queue) = Self::new(broker);
        let shared = channel.shared.clone();
        channel.transport.spawn(async move { shared.run(shared.talk_to_cell(started, queue)).await });
        channel
    }

    pub fn to_remote(
        remote: &Remote,
        tokens: TokenSource,
        slot: Slot,
        broker: Arc<Broker>,
    ) -> Result<Self, CellError> {
        let (mut channel, queue) = Self::new(broker);
        let shared = channel.shared.clone();
        let link = Link::new(remote, tokens, shared.clone())?;
        channel.transport.spawn(async move {
            let _held = (slot, StopOnDrop(link.clone()));
            let talk = async {
                tokio::select! {
                    () = link.send_all(queue) => {}
                    () = shared.hang_up.notified() => link.close().await,
                }
                CellError::Unavailable("its session was closed".into())
            };
            shared.run(talk).await;
        });
        Ok(channel)
    }

    /// Says which arguments of each tool are repeated in headers.
    pub fn set_header_parameters(&self, all: HashMap<String, HeaderParameters>) {
        *self.shared.header_parameters.lock() = all;
    }

    fn new(broker: Arc<Broker>) -> (Self, mpsc::Receiver<Vec<u8>>) {
        let ((unsent, queue), printed) =
            (mpsc::channel(UNSENT), GuestLog::new(over::printed(&broker.config().limits)));
        printed.follow(&broker);
        let (
            header_parameters,
            pending,
            questions,
            last_client,
            has_changed,
            changed,
            is_silent,
            hang_up,
            end,
        ) = Default::default();
        let shared = Arc::new(Shared {
            broker,
            unsent,
            header_parameters,
            pending,
            questions,
            last_client,
            printed,
            has_changed,
            changed,
            is_silent,
            hang_up,
            end,
        });
        (Self { shared, last_id: AtomicU64::new(0), transport: JoinSet::new() }, queue)
    }

    /// `params` gets the request's id. Dropping the future tells the server that the request is cancelled.
    pub async fn request(
        &self,
        method: &str,
        params: impl FnOnce(u64) -> JsonObject,
        requester: &Requester,
    ) -> Result<Answer, CellError> {
        let (id, (answer, answered)) = (self.last_id.fetch_add(1, Ordering::Relaxed) + 1, oneshot::channel());
        if requester.client.is_some() {
            self.shared.last_client.lock().clone_from(&requester.client);
        }
        self.shared.pending.lock().insert(id, Pending { answer, requester: requester.clone() });
        let _cancel = CancelOnDrop(&self.shared, id);
        let line = json::request(Some(&id.to_string()), method, &params(id));
        let exchange = async {
            self.shared.unsent.send(line).await.ok()?;
            answered.await.ok()
        };
        tokio::select! {
            biased;
            Some(answer) = exchange => answer,
            end = self.shared.end.wait() => Err(end.clone()),
        }
    }

    pub fn send(&self, line: Vec<u8>) {
        self.shared.send(line);
    }

    pub async fn changed(&self) {
        self.shared.changed.notified().await;
    }

    pub async fn ended(&self) {
        self.shared.end.wait().await;
    }

    /// What gives all that the server has printed, even once this is gone.
    pub fn printed(&self) -> impl FnOnce() -> String + use<> {
        let shared = self.shared.clone();
        move || shared.printed.text()
    }

    pub fn take_change(&self) -> bool {
        self.shared.has_changed.swap(false, Ordering::Relaxed)
    }

    pub fn end(&self) -> Option<CellError> {
        self.shared.end.get().cloned()
    }

    /// Kills the server.
    pub fn fail(&self, why: CellError) {
        _ = self.shared.end.set(why);
    }

    /// Closes the server's input.
    pub fn close(&self) {
        self.shared.hang_up.notify_one();
    }
}

/// A link's own task holds it too.
struct StopOnDrop(Arc<Link>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

struct CancelOnDrop<'a>(&'a Shared, u64);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let Self(shared, id) = *self;
        if shared.pending.lock().remove(&id).is_some() {
            shared.send(json::request(
                None,
                "notifications/cancelled",
                &JsonObject::of(&json!({ "requestId": id })),
            ));
            if shared.set_silent(true) {
                shared.send(json::request(Some(&format!("\"after {id}\"")), "ping", &JsonObject::default()));
            }
        }
    }
}

impl Shared {
    pub fn send(&self, line: Vec<u8>) {
        _ = self.unsent.try_send(line);
    }

    /// The client of the newest request that is unanswered, or else of the last one. A server does not say
    /// which request its own messages belong to.
    pub fn client(&self) -> Option<Arc<dyn McpClient>> {
        let waiting = self.pending.lock().values().rev().find_map(|pending| pending.requester.client.clone());
        waiting.or_else(|| self.last_client.lock().clone())
    }

    /// Says whether that is a change.
    pub fn set_silent(&self, now: bool) -> bool {
        self.is_silent.send_if_modified(|before| std::mem::replace(before, now) != now)
    }

    /// Returns if it is stuck in a cancelled request, whose own deadline has gone with its caller.
    async fn stuck(&self) -> CellError {
        let (mut is_silent, deadline) = (self.is_silent.subscribe(), over::deadline(&self.broker));
        loop {
            _ = is_silent.wait_for(|is_silent| *is_silent).await;
            if tokio::time::timeout(Duration::from_millis(deadline.limit), is_silent.changed()).await.is_err()
            {
                return deadline.into();
            }
        }
    }

    pub fn note_change(&self) {
        self.has_changed.store(true, Ordering::Relaxed);
        self.changed.notify_one();
    }

    /// Runs `transport` until it gives the reason that it has ended, or something else ends it.
    async fn run(&self, transport: impl Future<Output = CellError>) {
        let why = tokio::select! {
            why = transport => why,
            fault = self.broker.faulted() => fault.into(),
            why = self.end.wait() => why.clone(),
            why = self.stuck() => why,
        };
        self.broker.end();
        self.questions.lock().clear();
        self.printed.log(&self.broker);
        _ = self.end.set(why);
    }

    /// Owns the cell, which is killed when this returns or is dropped.
    async fn talk_to_cell(
        &self,
        Started { mut sandbox, stdin, stdout, stderr, .. }: Started,
        queue: mpsc::Receiver<Vec<u8>>,
    ) -> CellError {
        let grace = Duration::from_millis(self.broker.config().limits.process_grace_ms);
        let mut output = std::pin::pin!(async { tokio::try_join!(self.read(stdout), self.log(stderr)) });
        let exited = async {
            // What it wrote just before its end is still to be read.
            let status = tokio::select! {
                status = sandbox.ended() => {
                    let status = status?;
                    tokio::time::timeout(grace, &mut output).await.map_or(Ok(()), |read| read.map(drop))?;
                    status
                }
                read = &mut output => {
                    read?;
                    let closed = |_| CellError::Protocol("it closed its output".into());
                    tokio::time::timeout(grace, sandbox.ended()).await.map_err(closed)??
                }
            };
            Ok::<_, CellError>(CellError::Crashed { cause: status.to_string(), printed: self.printed.text() })
        };
        tokio::select! {
            why = exited => why.unwrap_or_else(|why| why),
            never = self.write(stdin, queue) => match never {},
        }
    }

    async fn write(
        &self,
        mut stdin: pipe::Sender,
        mut queue: mpsc::Receiver<Vec<u8>>,
    ) -> std::convert::Infallible {
        let lines = async move {
            while let Some(line) = queue.recv().await
                && stdin.write_all(&line).await.is_ok()
            {}
        };
        tokio::select! {
            () = lines => {}
            () = self.hang_up.notified() => {}
        }
        std::future::pending().await
    }

    /// Servers talk freely here, so what is past the limit is dropped and ends nothing.
    async fn log(&self, mut stderr: pipe::Receiver) -> Result<(), CellError> {
        let mut bytes = vec![0; 8192];
        while let Ok(length @ 1..) = stderr.read(&mut bytes).await {
            _ = self.printed.push(&bytes[..length]);
        }
        Ok(())
    }

    /// Each line gets a buffer of its own, so that a long one is given back.
    async fn read(&self, stdout: pipe::Receiver) -> Result<(), CellError> {
        let (limits, mut stdout) =
            (&self.broker.config().limits, BufReader::with_capacity(READ_BYTES, stdout));
        loop {
            let (mut line, mut bounded) = (Vec::new(), (&mut stdout).take(limits.max_frame_bytes + 1));
            match bounded.read_until(b'\n', &mut line).await {
                Err(error) => {
                    return Err(CellError::Unavailable(format!("cannot read from its cell: {error}")));
                }
                Ok(0) => return Ok(()),
                Ok(_) if bounded.limit() == 0 && !line.ends_with(b"\n") => {
                    return Err(over::frame(limits).into());
                }
                Ok(length) => self.receive(json::sized_work(length, || Incoming::parse(line)).await),
            }
            tokio::task::coop::consume_budget().await;
        }
    }
}
