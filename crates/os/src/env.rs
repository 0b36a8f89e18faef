//! The one place that reads this process's environment variables.

#![expect(clippy::disallowed_methods)]

use std::ffi::OsString;

/// The value of `name`, unless it is unset or empty.
pub fn var(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// The value of `name`, if it is set and is text. It may be empty.
pub fn text(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// Every variable.
pub fn all() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os()
}
