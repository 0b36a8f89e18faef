//! Key-value stores, each an SQLite database in which every principal has keys of its own.

use std::io;

use capsule_policy::StoreName;
use capsule_policy::gate::Operation;

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use rustix::io::Errno;
use serde_json::Value;

use crate::audit::Area;
use crate::database::Format;
use crate::{Broker, Exceeded, Refusal};

const FORMAT: Format = Format { version: 1, schema: SCHEMA };
const MAX_KEY_BYTES: usize = 1024;

/// How many keys one [`Broker::kv_list`] returns.
pub const PAGE: usize = 1000;

/// `usage` is kept by triggers, so a quota costs one lookup. Each row counts 64 bytes beyond its text.
const SCHEMA: &str = "
    CREATE TABLE entries (principal TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (principal, key));
    CREATE TABLE usage (principal TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
    CREATE TRIGGER added AFTER INSERT ON entries BEGIN
        INSERT INTO usage VALUES (new.principal, 64 + octet_length(new.key) + octet_length(new.value))
        ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
    END;
    CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
        UPDATE usage SET bytes = bytes - 64 - octet_length(old.key) - octet_length(old.value) WHERE principal = old.principal;
    END;";

/// What a key must hold for a write to it to happen.
#[derive(Debug, Clone, Copy)]
pub enum Precondition<'a> {
    /// Anything, or nothing.
    Anything,
    /// This value, or with `None`, nothing.
    Exactly(Option<&'a Value>),
}

impl Broker {
    /// The value of `key`.
    pub fn kv_get(&self, store: &StoreName, key: &str) -> Result<Option<Value>, Refusal> {
        self.with_store("kv-get", store, key, |database| read(database, &self.principal, key))
    }

    /// Up to [`PAGE`] keys that start with `prefix` and sort after `after`, in order.
    pub fn kv_list(
        &self,
        store: &StoreName,
        prefix: &str,
        after: Option<&str>,
    ) -> Result<Vec<String>, Refusal> {
        self.with_store("kv-list", store, prefix, |database| {
            let mut query = database
                .prepare_cached("SELECT key FROM entries WHERE principal = ?1 AND key >= ?2 ORDER BY key")?;
            let keys = query
                .query_map(params![&*self.principal, prefix.max(after.unwrap_or_default())], |row| {
                    row.get::<_, String>(0)
                })?;
            let later = keys.filter(|key| key.as_deref().ok().is_none_or(|key| Some(key) != after));
            later
                .take_while(|key| key.as_ref().ok().is_none_or(|key| key.starts_with(prefix)))
                .take(PAGE)
                .collect()
        })
    }

    /// Sets `key` to `value`, or with `None` deletes it. Returns whether it held what was expected;
    /// if not, nothing changes.
    pub fn kv_write(
        &self,
        store: &StoreName,
        key: &str,
        expect: Precondition<'_>,
        value: Option<&Value>,
    ) -> Result<bool, Refusal> {
        let operation = match (expect, value) {
            (Precondition::Exactly(_), _) => "kv-compare-and-swap",
            (Precondition::Anything, Some(_)) => "kv-set",
            (Precondition::Anything, None) => "kv-delete",
        };
        let (principal, limit) = (&*self.principal, self.config.limits.max_kv_bytes);
        let outcome = self.with_store(operation, store, key, |database| {
            let change = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if let Precondition::Exactly(expected) = expect
                && read(&change, principal, key)?.as_ref() != expected
            {
                return Ok(Some(false));
            }
            let used = || {
                let bytes = change
                    .prepare_cached("SELECT bytes FROM usage WHERE principal = ?1")?
                    .query_row([principal], |row| row.get::<_, i64>(0));
                bytes.optional().map(|bytes| bytes.unwrap_or(0) as u64)
            };
            let before = used()?;
            change
                .prepare_cached("DELETE FROM entries WHERE principal = ?1 AND key = ?2")?
                .execute([principal, key])?;
            if let Some(value) = value {
                change.prepare_cached("INSERT INTO entries VALUES (?1, ?2, ?3)")?.execute([
                    principal,
                    key,
                    &value.to_string(),
                ])?;
            }
            // A store that is over its quota can always shrink.
            if used()? > limit.max(before) {
                return Ok(None);
            }
            change.commit().map(|()| Some(true))
        })?;
        let exceeded = Exceeded { what: "the size of the store", setting: "maxKvBytes", limit };
        outcome.ok_or_else(|| self.exceed(Area::Kv, operation, &format!("{store}/{key}"), exceeded))
    }

    fn with_store<T>(
        &self,
        operation: &str,
        store: &StoreName,
        key: &str,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Refusal> {
        self.check(Area::Kv, operation, Operation::Kv(store))?;
        if key.len() > MAX_KEY_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a key is at most 1024 bytes").into());
        }
        self.allow(Area::Kv, operation, &format!("{store}/{key}"))?;
        let path = match &**store {
            "self" => self.config.stores.own.join("kv.sqlite"),
            shared => self.config.stores.shared.join(format!("{shared}.sqlite")),
        };
        let done = self
            .services
            .databases
            .get(&path, &FORMAT)
            .and_then(|database| work(&mut database.lock()).map_err(io::Error::other));
        done.map_err(|error| {
            self.note(format!("could not use the store at {}: {error}", path.display()));
            Errno::IO.into()
        })
    }
}

fn read(database: &Connection, principal: &str, key: &str) -> rusqlite::Result<Option<Value>> {
    let mut query = database.prepare_cached("SELECT value FROM entries WHERE principal = ?1 AND key = ?2")?;
    let text = query.query_row([principal, key], |row| row.get::<_, String>(0)).optional()?;
    text.map(|text| {
        serde_json::from_str(&text).map_err(|error| {
            rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Text, error.into())
        })
    })
    .transpose()
}
