//! The errors of installing, which are all I/O errors with a message.

use std::io;
use std::path::Path;

use capsule_policy::EscapedLines;

pub(crate) fn problem(why: impl Into<String>) -> io::Error {
    io::Error::other(why.into())
}

/// For `map_err`: names the file that an error is about.
pub(crate) fn at<E: std::fmt::Display>(path: &Path) -> impl FnOnce(E) -> io::Error {
    move |error| problem(format!("{}: {error}", path.display()))
}

/// Packages and their managers have a say in most of these messages.
pub(crate) fn escaped(error: io::Error) -> io::Error {
    problem(EscapedLines(&error.to_string()).to_string())
}
