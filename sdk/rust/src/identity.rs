//! Users and their accounts on other platforms, under the capability `identity`. A `user` is an id
//! or a name.

use std::io::Result;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::host::request;

/// A person or an agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// Made by the host.
    pub id: String,
    /// Unique among users.
    pub name: String,
    /// The principal that stands for the user.
    pub principal: String,
}

/// An account on some platform.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// Such as `telegram`.
    pub platform: String,
    /// The account's id there.
    pub id: String,
}

/// The user behind an account. It needs `resolve`.
pub fn resolve(platform: &str, id: &str) -> Result<Option<User>> {
    request(json!({ "op": "identityResolve", "platform": platform, "id": id }))
}

/// Makes an account a user's, unless it is another's. It needs `link`.
pub fn link(platform: &str, id: &str, user: &str) -> Result<User> {
    request(json!({ "op": "identityLink", "account": { "platform": platform, "id": id }, "user": user }))
}

/// Frees an account, and says whether it was linked. It needs `link`.
pub fn unlink(platform: &str, id: &str) -> Result<bool> {
    request(json!({ "op": "identityUnlink", "platform": platform, "id": id }))
}

/// A user's accounts. It needs `link`.
pub fn list_links(user: &str) -> Result<Vec<Account>> {
    request(json!({ "op": "identityListLinks", "user": user }))
}

/// Adds a user. It needs `admin`.
pub fn create_user(name: &str) -> Result<User> {
    request(json!({ "op": "identityCreateUser", "name": name }))
}
