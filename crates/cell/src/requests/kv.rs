//! Key-value operations. A value is any JSON, and `null` stands for no value.

use capsule_broker::kv::Precondition;
use capsule_broker::{Broker, Refusal};
use capsule_policy::StoreName;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "camelCase")]
#[expect(clippy::enum_variant_names, reason = "these are the operations' names")]
pub(crate) enum KvRequest {
    KvGet { store: StoreName, key: String },
    KvSet { store: StoreName, key: String, value: Option<Value> },
    KvCompareAndSwap { store: StoreName, key: String, expected: Option<Value>, value: Option<Value> },
    KvList { store: StoreName, prefix: String, after: Option<String> },
}

impl KvRequest {
    pub fn answer(self, broker: &Broker) -> Result<Value, Refusal> {
        Ok(match self {
            Self::KvGet { store, key } => broker.kv_get(&store, &key)?.into(),
            Self::KvSet { store, key, value } => {
                broker.kv_write(&store, &key, Precondition::Anything, value.as_ref())?.into()
            }
            Self::KvCompareAndSwap { store, key, expected, value } => broker
                .kv_write(&store, &key, Precondition::Exactly(expected.as_ref()), value.as_ref())?
                .into(),
            Self::KvList { store, prefix, after } => {
                broker.kv_list(&store, &prefix, after.as_deref())?.into()
            }
        })
    }
}
