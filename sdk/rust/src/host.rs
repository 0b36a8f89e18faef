//! Requests to the host, for what WASI has no standard.

use std::io::{Error, ErrorKind, Result};

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::bindings::capsule::guest::host;

/// A denial is an error of the kind `PermissionDenied`, as it is for a file.
pub(crate) fn request<T: DeserializeOwned>(message: Value) -> Result<T> {
    let answer = host::request(&message.to_string()).map_err(|failure| {
        let kind = match failure.code.as_str() {
            "EACCES" => ErrorKind::PermissionDenied,
            "ENOENT" => ErrorKind::NotFound,
            "ENOSPC" => ErrorKind::StorageFull,
            "EEXIST" => ErrorKind::AlreadyExists,
            "EADDRINUSE" => ErrorKind::AddrInUse,
            "ETIMEDOUT" => ErrorKind::TimedOut,
            "EINVAL" => ErrorKind::InvalidInput,
            _ => ErrorKind::Other,
        };
        Error::new(kind, failure.message)
    })?;
    Ok(serde_json::from_str(&answer)?)
}
