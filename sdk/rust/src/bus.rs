//! Events, under the tables `[publish]` and `[subscribe]`.

use std::io::Result;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json, to_value};

use crate::host::request;
use crate::inbox::Source;

/// A published event. All but its topic and payload is the host's word.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event<T = Value> {
    /// What it is about.
    pub topic: String,
    /// What its publisher gave.
    pub payload: T,
    /// The capsule that published it, or `@operator`.
    pub sender: String,
    /// On whose behalf.
    pub principal: String,
}

/// What became of an event.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Receipt {
    /// The handlers and subscriptions for which it was queued.
    pub delivered: u64,
    /// Those whose queue was full.
    pub dropped: u64,
}

/// Publishes an event as the call's principal.
pub fn publish<T: Serialize + ?Sized>(topic: &str, payload: &T) -> Result<Receipt> {
    request(json!({ "op": "publish", "topic": topic, "payload": to_value(payload)? }))
}

/// For an uplink: publishes as a principal that the operator has named.
pub fn publish_as<T: Serialize + ?Sized>(principal: &str, topic: &str, payload: &T) -> Result<Receipt> {
    request(json!({ "op": "publish", "topic": topic, "payload": to_value(payload)?, "principal": principal }))
}

/// Subscribes until the call ends. The events arrive in the [inbox](crate::inbox).
pub fn subscribe(pattern: &str) -> Result<Source> {
    request(json!({ "op": "subscribe", "pattern": pattern }))
}

/// For an uplink: subscribes as a principal that the operator has named.
pub fn subscribe_as(principal: &str, pattern: &str) -> Result<Source> {
    request(json!({ "op": "subscribe", "pattern": pattern, "principal": principal }))
}

/// For an uplink: tells the operator what it is called, and which platform it serves.
pub fn register_uplink(name: &str, platform: &str) -> Result<()> {
    request(json!({ "op": "registerUplink", "name": name, "platform": platform }))
}
