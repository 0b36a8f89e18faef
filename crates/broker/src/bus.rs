//! The event bus of one host process. An event reaches only the subscriptions of the principal
//! that it was published as.

pub mod inbox;

use std::collections::HashMap;
use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use capsule_policy::{Limits, Principal, Topic, TopicIndex, TopicPattern, Workspace};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::audit::{Area, AuditLog, Outcome};
use crate::bus::inbox::{Inbox, InputSource};
use crate::{Exceeded, audit};

/// The sender of what the operator publishes. No capsule can have this name.
pub const OPERATOR: &str = "@operator";

/// A published event. The guest chose its topic and payload, and the host set the rest.
#[derive(Debug, Serialize)]
pub struct Event {
    /// What it is about.
    pub topic: Topic,
    /// Any JSON.
    pub payload: Box<RawValue>,
    /// The capsule that published it.
    pub sender: String,
    /// On whose behalf.
    pub principal: Principal,
    /// The publisher's workspace, in which its handlers run.
    #[serde(skip)]
    pub workspace: Workspace,
    /// What led to it.
    #[serde(skip)]
    pub cause: EventChain,
}

/// The chain of handlers that led to an event. It bounds cycles and floods.
#[derive(Debug, Clone, Default)]
pub struct EventChain {
    depth: u64,
    /// Shared by all of them, since depth alone would not stop handlers that each publish many.
    caused: Arc<AtomicU64>,
}

impl EventChain {
    pub(crate) fn next(&self, limits: &Limits) -> Result<Self, Exceeded> {
        if self.depth + 1 >= limits.max_event_depth {
            let (what, limit) = ("a chain of handlers, which may be a cycle,", limits.max_event_depth);
            return Err(Exceeded { what, setting: "maxEventDepth", limit });
        }
        if self.caused.fetch_add(1, Ordering::Relaxed) >= limits.max_caused_events {
            let (what, limit) = ("the number of events that one event caused", limits.max_caused_events);
            return Err(Exceeded { what, setting: "maxCausedEvents", limit });
        }
        Ok(Self { depth: self.depth + 1, caused: self.caused.clone() })
    }
}

/// How many receivers an event reached, and how many it missed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    /// The handlers and subscriptions for which it was queued.
    pub delivered: u64,
    /// Those that it was lost to, as when a queue was full.
    pub dropped: u64,
}

impl AddAssign for Delivery {
    fn add_assign(&mut self, more: Self) {
        *self = Self { delivered: self.delivered + more.delivered, dropped: self.dropped + more.dropped };
    }
}

/// The size of one principal's events in one queue.
#[derive(Debug, Default)]
pub struct Backlog {
    events: u64,
    bytes: u64,
    /// Whether the operator has been warned since it was last empty.
    overflowed: bool,
}

impl Backlog {
    /// Counts `event` in, if there is room. If not, its loss to `capsule` is recorded.
    pub fn admit(&mut self, bus: &Bus, capsule: &str, limits: &Limits, event: &Event) -> Delivery {
        let bytes = self.bytes + event.payload.get().len() as u64;
        let (setting, limit) = if self.events >= limits.max_queued_events {
            ("maxQueuedEvents", limits.max_queued_events)
        } else if bytes > limits.max_queued_event_bytes {
            ("maxQueuedEventBytes", limits.max_queued_event_bytes)
        } else {
            (self.events, self.bytes) = (self.events + 1, bytes);
            return Delivery { delivered: 1, dropped: 0 };
        };
        let why = Exceeded { what: "its queue of events", setting, limit }.to_string();
        if !std::mem::replace(&mut self.overflowed, true) {
            tracing::warn!("{capsule} is losing events from {}: {why}", event.sender);
        }
        bus.record_loss(capsule, event, &why);
        Delivery { delivered: 0, dropped: 1 }
    }

    /// Counts `event` out.
    pub fn release(&mut self, event: &Event) {
        self.events -= 1;
        self.bytes -= event.payload.get().len() as u64;
        self.overflowed &= self.events > 0;
    }

    /// Whether it holds no event.
    pub fn is_empty(&self) -> bool {
        self.events == 0
    }
}

/// The host's side of the bus, which starts a cell for each handler of an event.
pub trait Handlers: Send + Sync {
    /// Queues `event` for each handler that it matches.
    fn dispatch(&self, event: &Arc<Event>) -> Delivery;
}

/// A subscription: its inbox, and its number there.
type Subscriber = (Weak<Inbox>, u64);

/// Delivers events to subscriptions and handlers, within one process.
#[derive(Debug)]
pub struct Bus {
    subscriptions: RwLock<HashMap<Principal, TopicIndex<Subscriber>>>,
    handlers: Weak<dyn Handlers>,
    audit: Arc<AuditLog>,
}

impl Bus {
    /// A bus with no subscription yet.
    pub fn new(audit: Arc<AuditLog>, handlers: Weak<dyn Handlers>) -> Arc<Self> {
        Arc::new(Self { subscriptions: RwLock::default(), handlers, audit })
    }

    /// Records that `event` will never reach `capsule`. It is lost whether or not that works.
    pub fn record_loss(&self, capsule: &str, event: &Event, why: &str) {
        let topic = event.topic.to_string();
        let lost = audit::Event::new(Area::Ipc, Outcome::Failed, &event.principal, "deliver", &topic);
        _ = self.audit.record(&audit::Event { capsule, detail: why, ..lost });
    }

    /// Delivers an event whose publication is allowed and recorded.
    pub fn deliver(&self, event: Event) -> Delivery {
        let event = Arc::new(event);
        let subscribers: Vec<Subscriber> = match self.subscriptions.read().get(&event.principal) {
            Some(index) => index.matching(&event.topic).into_iter().cloned().collect(),
            None => Vec::new(),
        };
        let mut delivery = self.handlers.upgrade().map(|all| all.dispatch(&event)).unwrap_or_default();
        for (inbox, id) in subscribers {
            delivery += inbox.upgrade().map(|inbox| inbox.offer(id, &event)).unwrap_or_default();
        }
        delivery
    }
}

/// Keeps a subscription on the bus.
#[derive(Debug)]
pub(crate) struct Subscription {
    bus: Arc<Bus>,
    principal: Principal,
    pub pattern: TopicPattern,
    subscriber: Subscriber,
    /// The events lost since the last one that was received.
    pub missed: u64,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut all = self.bus.subscriptions.write();
        if let Some(index) = all.get_mut(&self.principal) {
            index.remove(&self.pattern, |(inbox, id)| {
                *id == self.subscriber.1 && inbox.ptr_eq(&self.subscriber.0)
            });
            if index.is_empty() {
                all.remove(&self.principal);
            }
        }
    }
}

impl Inbox {
    /// Makes a subscription that is allowed and recorded, and returns its number.
    pub fn subscribe(self: &Arc<Self>, principal: Principal, pattern: TopicPattern) -> Result<u64, Exceeded> {
        self.open(|id| {
            let (bus, subscriber) = (self.bus.clone(), (Arc::downgrade(self), id));
            let mut all = self.bus.subscriptions.write();
            all.entry(principal.clone()).or_default().insert(pattern.clone(), subscriber.clone());
            InputSource::Subscription(Subscription { bus, principal, pattern, subscriber, missed: 0 })
        })
    }
}

/// Fails if `payload` is too large to publish under `limits`.
pub fn check_payload(payload: &RawValue, limits: &Limits) -> Result<(), Exceeded> {
    let limit = limits.max_event_bytes;
    match payload.get().len() as u64 > limit {
        true => Err(Exceeded { what: "the event's payload", setting: "maxEventBytes", limit }),
        false => Ok(()),
    }
}
