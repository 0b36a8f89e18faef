//! The bus, the listener, and waiting for what comes from either.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::*;
use capsule_broker::bus::inbox::Input;
use capsule_broker::{Broker, Refusal};
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::{Value, json};

/// A `source` is the number of a subscription, the listener or a connection. `data` is Base64.
#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum EventRequest {
    Publish { topic: String, payload: Option<Value>, principal: Option<String> },
    Subscribe { pattern: String, principal: Option<String> },
    RegisterUplink { name: String, platform: String },
    Listen,
    Receive { source: Option<u64>, timeout_ms: Option<u32> },
    Send { source: u64, data: String },
    Close { source: u64 },
}

impl EventRequest {
    pub async fn answer(self, broker: &Arc<Broker>) -> Result<Value, Refusal> {
        Ok(match self {
            Self::Publish { topic, payload, principal } => {
                let payload = serde_json::value::to_raw_value(&payload).map_err(std::io::Error::from)?;
                json!(broker.publish(&topic, payload, principal.as_deref())?)
            }
            Self::Subscribe { pattern, principal } => {
                broker.subscribe(&pattern, principal.as_deref())?.into()
            }
            Self::RegisterUplink { name, platform } => broker.register_uplink(&name, &platform)?.into(),
            Self::Listen => broker.listen().await?.into(),
            Self::Send { source, data } => {
                broker.send(source, &BASE64_STANDARD.decode(data).map_err(|_| Errno::INVAL)?).await?.into()
            }
            Self::Close { source } => {
                broker.inbox().close(source);
                Value::Null
            }
            Self::Receive { source, timeout_ms } => {
                let timeout = timeout_ms.map(|limit| Duration::from_millis(limit.into()));
                broker.receive(source, timeout).await?.map(as_json).into()
            }
        })
    }
}

fn as_json((source, input): (u64, Input)) -> Value {
    match input {
        Input::Event(event, missed) => {
            json!({ "type": "event", "source": source, "event": event, "missed": missed })
        }
        Input::Connected => json!({ "type": "connected", "source": source }),
        Input::Data(bytes) => {
            json!({ "type": "data", "source": source, "data": BASE64_STANDARD.encode(bytes) })
        }
        Input::Ended => json!({ "type": "ended", "source": source }),
        Input::Stop => json!({ "type": "stop" }),
    }
}
