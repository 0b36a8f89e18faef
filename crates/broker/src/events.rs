//! Publishing, subscribing and receiving, and what only an uplink may do.

use std::sync::Arc;
use std::time::Duration;

use capsule_policy::gate::Operation;
use capsule_policy::{Denial, Kind, Principal};
use rustix::io::Errno;
use serde_json::value::RawValue;

use crate::audit::{Area, Outcome};
use crate::broker::Broker;
use crate::bus::inbox::{Inbox, Input, InputSource};
use crate::bus::{Delivery, Event, EventChain, check_payload};
use crate::reason::{CallReason, ProgressSink, ProgressUpdate};
use crate::refusal::Refusal;

const MAX_MESSAGE_BYTES: usize = 1024;

impl Broker {
    /// Publishes an event as the call's principal, or as `other`.
    pub fn publish(
        &self,
        topic: &str,
        payload: Box<RawValue>,
        other: Option<&str>,
    ) -> Result<Delivery, Refusal> {
        let operation = if other.is_some() { "publish-as" } else { "publish" };
        let (target, topic, limits) = (topic, topic.parse()?, &self.config.limits);
        self.check(Area::Ipc, operation, Operation::Publish(&topic))?;
        let principal = self.acting_as(operation, other)?;
        let cause = check_payload(&payload, limits)
            .and_then(|()| match &self.reason {
                CallReason::Event(chain) => chain.next(limits),
                _ => Ok(EventChain::default()),
            })
            .map_err(|exceeded| self.exceed(Area::Ipc, operation, target, exceeded))?;
        self.live()?;
        let detail = format!("{} bytes as {principal}", payload.get().len());
        self.record(Area::Ipc, operation, target, Outcome::Allowed, &detail)?;
        // A capsule that is only being tried cannot pass for the installed one of its name.
        let sender = format!("{}{}", if self.config.trial { "trial:" } else { "" }, self.config.capsule);
        let workspace = self.roots.workspace.clone();
        Ok(self.services.bus.deliver(Event { topic, payload, sender, principal, workspace, cause }))
    }

    /// Subscribes for the rest of the call, as its principal or as `other`. This is the only check:
    /// whatever matches `pattern` is within what the capsule holds.
    pub fn subscribe(&self, pattern: &str, other: Option<&str>) -> Result<u64, Refusal> {
        let (operation, target, pattern) = ("subscribe", pattern, pattern.parse()?);
        self.check(Area::Ipc, operation, Operation::Subscribe(&pattern))?;
        let principal = self.acting_as(operation, other)?;
        self.live()?;
        self.record(Area::Ipc, operation, target, Outcome::Allowed, &format!("as {principal}"))?;
        self.inbox()
            .subscribe(principal, pattern)
            .map_err(|exceeded| self.exceed(Area::Ipc, operation, target, exceeded))
    }

    /// What this call waits for.
    pub fn inbox(&self) -> &Arc<Inbox> {
        self.inbox.get_or_init(|| {
            Inbox::new(self.services.bus.clone(), &self.config.capsule, self.config.limits.clone())
        })
    }

    /// As [`Inbox::next`], or `None` once `timeout` has passed.
    pub async fn receive(
        &self,
        from: Option<u64>,
        timeout: Option<Duration>,
    ) -> Result<Option<(u64, Input)>, Refusal> {
        self.live()?;
        let (inbox, is_poll) = (self.inbox(), timeout == Some(Duration::ZERO));
        let operation = if is_poll { "subscription.poll" } else { "subscription.recv" };
        let pattern = |source: &InputSource| match source {
            InputSource::Subscription(subscription) => Some(subscription.pattern.to_string()),
            _ => None,
        };
        let pattern = from.map(|id| inbox.with(id, pattern)).transpose()?;
        let arrived = match timeout {
            Some(Duration::ZERO) => inbox.try_next(from),
            Some(timeout) => tokio::time::timeout(timeout, inbox.next(from)).await.ok(),
            None => Some(inbox.next(from).await),
        };
        self.live()?;
        match (&arrived, pattern) {
            (Some((_, Input::Event(event, _))), _) => {
                let detail = format!("from {} as {}", event.sender, event.principal);
                self.record(Area::Ipc, operation, &event.topic.to_string(), Outcome::Allowed, &detail)?;
            }
            (None, Some(pattern)) => {
                self.record(Area::Ipc, operation, &pattern, Outcome::Allowed, "nothing")?
            }
            _ => {}
        }
        Ok(arrived)
    }

    /// Passes a guest's progress to `reporter`.
    pub fn report(&self, reporter: Option<&ProgressSink>, step: ProgressUpdate) {
        let message = step.message.as_deref().map(|message| {
            let message = self.redact(message);
            message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned()
        });
        reporter.inspect(|reporter| reporter(ProgressUpdate { message, ..step }));
    }

    /// Records what an uplink calls itself, and the platform whose users it speaks for.
    pub fn register_uplink(&self, name: &str, platform: &str) -> Result<(), Refusal> {
        let (area, operation, target) = (Area::Uplink, "register", format!("{platform}/{name}"));
        self.as_uplink(area, operation, &target, Operation::RegisterUplink)?;
        if name.is_empty() || platform.is_empty() || target.len() > MAX_MESSAGE_BYTES {
            return Err(Errno::INVAL.into());
        }
        self.allow(area, operation, &target)?;
        *self.registration.lock() = Some(self.redact(&target).into_owned());
        Ok(())
    }

    /// What its uplink has registered as: `PLATFORM/NAME`.
    pub fn registration(&self) -> Option<String> {
        self.registration.lock().clone()
    }

    /// The principal that an operation on the bus is for: the call's own, unless `other` is allowed.
    pub(crate) fn acting_as(&self, operation: &str, other: Option<&str>) -> Result<Principal, Refusal> {
        let Some(other) = other.filter(|other| **other != *self.principal) else {
            return Ok(self.principal.clone());
        };
        let principal = other.parse()?;
        self.as_uplink(Area::Ipc, operation, other, Operation::ActFor(&principal))?;
        Ok(principal)
    }

    /// A capsule's tools run for whoever calls them, so they have none of the rights of its uplink.
    fn as_uplink(
        &self,
        area: Area,
        operation: &str,
        target: &str,
        wanted: Operation<'_>,
    ) -> Result<(), Refusal> {
        if !self.reason.is_uplink() {
            let denial = Denial::never(Kind::Uplink, target, "only a running uplink may do that");
            return Err(self.deny(area, operation, denial));
        }
        self.check(area, operation, wanted)
    }
}
