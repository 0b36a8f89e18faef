//! Updating a TOML table in place.

use toml_edit::{Item, TableLike, Value};

/// Makes `old` equal to `new` in value, keeping the comments and formatting of each key that both have.
pub fn merge_toml_table(old: &mut dyn TableLike, new: &dyn TableLike) {
    let stale_keys: Vec<_> =
        old.iter().map(|(key, _)| key.to_owned()).filter(|key| !new.contains_key(key)).collect();
    stale_keys.iter().for_each(|key| _ = old.remove(key));
    for (key, item) in new.iter() {
        match (old.get_mut(key), item.as_table_like(), item.as_value()) {
            (Some(current), Some(table), _) if current.is_table_like() => {
                current.as_table_like_mut().into_iter().for_each(|current| merge_toml_table(current, table))
            }
            (Some(Item::Value(current)), _, Some(value)) => {
                if to_json(current) != to_json(value) {
                    let comments = current.decor().clone();
                    *current = value.clone();
                    *current.decor_mut() = comments;
                }
            }
            _ => _ = old.insert(key, item.clone().into_table().map_or_else(|value| value, Item::Table)),
        }
    }
}

fn to_json(value: &Value) -> Option<serde_json::Value> {
    serde::Deserialize::deserialize(serde::de::IntoDeserializer::into_deserializer(value.clone())).ok()
}
