//! All that a cell waits for, in one queue: events, connections and their data. A guest with one
//! thread can then serve any number of them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use capsule_os::socket::ExclusiveSocket;
use capsule_policy::{Limits, Principal};
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::io::WriteHalf;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::task::JoinSet;
use tokio_util::either::Either;

use crate::Exceeded;
use crate::bus::{Backlog, Bus, Delivery, Event, Subscription};

/// An event, a connection or data that has arrived in an [`Inbox`].
#[derive(Debug)]
pub enum Input {
    /// An event, and how many the subscription has lost since the one received before.
    Event(Arc<Event>, u64),
    /// A new connection.
    Connected,
    /// What a connection sent.
    Data(Vec<u8>),
    /// A connection will send no more.
    Ended,
    /// The uplink is to stop.
    Stop,
}

/// Where inputs come from. Dropping one ends it.
#[derive(Debug)]
pub(crate) enum InputSource {
    Subscription(Subscription),
    Listener(#[expect(dead_code, reason = "held to be dropped")] Listening),
    Accepted(Accepted),
}

/// The inputs of one cell, or of one operator who watches the bus.
#[derive(Debug)]
pub struct Inbox {
    pub(crate) bus: Arc<Bus>,
    owner: String,
    limits: Limits,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    sources: HashMap<u64, InputSource>,
    last_id: u64,
    /// A connection reads no more until its permit is back, which bounds its part of this.
    queue: VecDeque<(u64, Input, Option<OwnedSemaphorePermit>)>,
    backlogs: HashMap<Principal, Backlog>,
    is_stopping: bool,
}

impl State {
    fn release(backlogs: &mut HashMap<Principal, Backlog>, input: &Input) {
        if let Input::Event(event, _) = input {
            backlogs.get_mut(&event.principal).into_iter().for_each(|backlog| backlog.release(event));
        }
    }

    fn take(&mut self, from: Option<u64>) -> Option<(u64, Input)> {
        if self.is_stopping || from.is_some_and(|id| !self.sources.contains_key(&id)) {
            return Some((from.unwrap_or_default(), Input::Stop));
        }
        let first = self.queue.iter().position(|(id, ..)| from.is_none_or(|from| from == *id))?;
        let (id, mut input, _) = self.queue.remove(first)?;
        Self::release(&mut self.backlogs, &input);
        if let (Input::Event(_, missed), Some(InputSource::Subscription(own))) =
            (&mut input, self.sources.get_mut(&id))
        {
            *missed = std::mem::take(&mut own.missed);
        }
        Some((id, input))
    }
}

impl Inbox {
    /// An inbox with no source. `owner` names it in the audit log.
    pub fn new(bus: Arc<Bus>, owner: &str, limits: Limits) -> Arc<Self> {
        Arc::new(Self { bus, owner: owner.into(), limits, state: Mutex::default(), changed: Notify::new() })
    }

    /// The next input and its source's number: from the source `from`, or else from any.
    pub async fn next(&self, from: Option<u64>) -> (u64, Input) {
        loop {
            let changed = self.changed.notified();
            if let Some(input) = self.state.lock().take(from) {
                return input;
            }
            changed.await;
        }
    }

    /// The next input, if one has arrived already.
    pub fn try_next(&self, from: Option<u64>) -> Option<(u64, Input)> {
        self.state.lock().take(from)
    }

    /// Makes every wait end with [`Input::Stop`].
    pub fn stop(&self) {
        self.state.lock().is_stopping = true;
        self.changed.notify_waiters();
    }

    /// Ends a source, and forgets what it has queued.
    pub fn close(&self, id: u64) {
        let mut state = self.state.lock();
        let State { queue, backlogs, sources, .. } = &mut *state;
        queue.iter().filter(|(its, ..)| *its == id).for_each(|(_, input, _)| State::release(backlogs, input));
        queue.retain(|(its, ..)| *its != id);
        sources.remove(&id);
        self.changed.notify_waiters();
    }

    pub(crate) fn close_all(&self) {
        let left =
            std::mem::replace(&mut *self.state.lock(), State { is_stopping: true, ..State::default() });
        for (_, input, _) in left.queue {
            if let Input::Event(event, _) = input {
                self.bus.record_loss(&self.owner, &event, "its cell ended first");
            }
        }
        self.changed.notify_waiters();
    }

    pub(crate) fn open(&self, source: impl FnOnce(u64) -> InputSource) -> Result<u64, Exceeded> {
        let (mut state, limit) = (self.state.lock(), self.limits.max_handles);
        if state.sources.len() as u64 >= limit {
            return Err(Exceeded {
                what: "the number of subscriptions and connections",
                setting: "maxHandles",
                limit,
            });
        }
        state.last_id += 1;
        let id = state.last_id;
        state.sources.insert(id, source(id));
        Ok(id)
    }

    pub(crate) fn with<T>(&self, id: u64, read: impl FnOnce(&InputSource) -> Option<T>) -> Result<T, Errno> {
        self.state.lock().sources.get(&id).and_then(read).ok_or(Errno::BADF)
    }

    pub(crate) fn push(&self, id: u64, input: Input, permit: Option<OwnedSemaphorePermit>) {
        let mut state = self.state.lock();
        if state.sources.contains_key(&id) {
            state.queue.push_back((id, input, permit));
            self.changed.notify_waiters();
        }
    }

    pub(crate) fn offer(&self, id: u64, event: &Arc<Event>) -> Delivery {
        let State { sources, backlogs, queue, .. } = &mut *self.state.lock();
        let Some(InputSource::Subscription(subscription)) = sources.get_mut(&id) else {
            return Delivery::default();
        };
        let backlog = backlogs.entry(event.principal.clone()).or_default();
        let delivery = backlog.admit(&self.bus, &self.owner, &self.limits, event);
        subscription.missed += delivery.dropped;
        if delivery.delivered > 0 {
            queue.push_back((id, Input::Event(event.clone(), 0), None));
            self.changed.notify_waiters();
        }
        delivery
    }
}

pub(crate) type Stream = Either<UnixStream, TcpStream>;

/// Accepts until it is dropped.
#[derive(Debug)]
pub(crate) struct Listening {
    pub _accepting: JoinSet<()>,
    pub _socket: Option<ExclusiveSocket>,
}

/// An accepted connection, which is closed when this is dropped.
#[derive(Debug)]
pub(crate) struct Accepted {
    pub writer: Arc<tokio::sync::Mutex<WriteHalf<Stream>>>,
    pub _reading: JoinSet<()>,
    pub _counted: OwnedSemaphorePermit,
}
