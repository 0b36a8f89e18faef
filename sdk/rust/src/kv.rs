//! Key-value stores, under the capability `kv`. Values are stored as JSON, and each principal has
//! keys of its own.

use std::io::Result;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{json, to_value};

use crate::host::request;

/// A store, by the name that the manifest requests it under.
#[derive(Debug, Clone, Copy)]
pub struct Store<'a>(pub &'a str);

/// The capsule's private store.
pub const OWN: Store<'static> = Store("self");

impl Store<'_> {
    /// The value of `key`.
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        request(json!({ "op": "kvGet", "store": self.0, "key": key }))
    }

    /// Sets `key`. Once this returns, the value survives the death of the host.
    pub fn set<T: Serialize + ?Sized>(self, key: &str, value: &T) -> Result<()> {
        request::<bool>(json!({ "op": "kvSet", "store": self.0, "key": key, "value": to_value(value)? }))
            .map(drop)
    }

    /// Deletes `key`, if it is there.
    pub fn delete(self, key: &str) -> Result<()> {
        self.set(key, &())
    }

    /// Sets `key` to `value` only if it holds `expected`, and says whether it did. `None` is no value.
    pub fn compare_and_swap<T: Serialize>(
        self,
        key: &str,
        expected: Option<&T>,
        value: Option<&T>,
    ) -> Result<bool> {
        request(
            json!({ "op": "kvCompareAndSwap", "store": self.0, "key": key, "expected": to_value(expected)?, "value": to_value(value)? }),
        )
    }

    /// The keys that start with `prefix`, in order.
    pub fn list(self, prefix: &str) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        loop {
            match request::<Vec<String>>(
                json!({ "op": "kvList", "store": self.0, "prefix": prefix, "after": keys.last() }),
            )? {
                page if page.is_empty() => return Ok(keys),
                page => keys.extend(page),
            }
        }
    }
}
