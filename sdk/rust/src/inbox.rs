//! Waiting for events, connections and their data, all in one place.

use std::io::Result;
use std::time::Duration;

use base64::prelude::*;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;

use crate::bus::Event;
use crate::host::request;

/// A subscription, the listener or a connection. It is open until it is closed or the call ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Source(pub u64);

/// Something that has arrived from a `source`.
#[derive(Debug, Clone, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Input {
    /// An event. `missed` counts those that a full queue has lost since the one before.
    Event { source: Source, event: Event, missed: u64 },
    /// A new connection.
    Connected { source: Source },
    /// What a connection sent.
    Data {
        source: Source,
        #[serde(deserialize_with = "from_base64")]
        data: Vec<u8>,
    },
    /// A connection will send no more. It is still to be closed.
    Ended { source: Source },
    /// The uplink is to return now.
    Stop,
}

fn from_base64<'de, D: Deserializer<'de>>(from: D) -> std::result::Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(from)?).map_err(serde::de::Error::custom)
}

/// Opens the listener, under `net_bind`. The host chooses where it is.
pub fn listen() -> Result<Source> {
    request(json!({ "op": "listen" }))
}

/// The next input from any source, or `None` once `patience` has passed.
pub fn receive(patience: Option<Duration>) -> Result<Option<Input>> {
    receive_from(None, patience)
}

fn receive_from(source: Option<Source>, patience: Option<Duration>) -> Result<Option<Input>> {
    let most = patience.map(|patience| u32::try_from(patience.as_millis()).unwrap_or(u32::MAX));
    request(json!({ "op": "receive", "source": source, "timeoutMs": most }))
}

impl Source {
    /// As [`receive`], from this source alone.
    pub fn receive(self, patience: Option<Duration>) -> Result<Option<Input>> {
        receive_from(Some(self), patience)
    }

    /// Writes to a connection.
    pub fn send(self, bytes: impl AsRef<[u8]>) -> Result<()> {
        request(json!({ "op": "send", "source": self, "data": BASE64_STANDARD.encode(bytes) }))
    }

    /// Ends it.
    pub fn close(self) -> Result<()> {
        request(json!({ "op": "close", "source": self }))
    }
}
