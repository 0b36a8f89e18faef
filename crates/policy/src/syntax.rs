//! Reading documents, with errors that point at the line.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::de::DeserializeOwned;

use crate::{Escaped, EscapedLines};

/// A value that is not written the way its type requires.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{}` is not {what}: {why}", Escaped::brief(.text))]
pub struct InvalidValue {
    text: String,
    what: &'static str,
    why: String,
}

impl InvalidValue {
    pub(crate) fn new(text: &str, what: &'static str, why: impl ToString) -> Self {
        Self { text: text.to_owned(), what, why: why.to_string() }
    }
}

/// A document that could not be read, rendered with the offending line.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(String);

impl SyntaxError {
    pub(crate) fn new(file: &str, message: impl std::fmt::Display) -> Self {
        Self(format!("{}: {message}", Escaped(file)))
    }

    pub(crate) fn at(file: &str, text: &str, span: Range<usize>, message: &str) -> Self {
        let span = text.floor_char_boundary(span.start)..text.floor_char_boundary(span.end);
        let message = Escaped(message).to_string();
        let hint = nearest_key(&message).map(|key| format!("did you mean `{key}`?"));
        let mark = AnnotationKind::Primary.span(span).label(hint);
        let report = Level::ERROR
            .no_name()
            .primary_title(&message)
            .element(Snippet::source(text).path(file).annotation(mark));
        Self(EscapedLines(Renderer::plain().render(&[report])).to_string())
    }
}

/// Serde words the error as "unknown field `a`, expected one of `b`, `c`".
fn nearest_key(message: &str) -> Option<&str> {
    let mut quoted = message.strip_prefix("unknown ")?.split('`').skip(1).step_by(2);
    let typed = quoted.next()?.to_lowercase();
    quoted
        .map(|key| (strsim::jaro_winkler(&typed, &key.to_lowercase()), key))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, key)| key)
}

pub(crate) fn text<'a>(file: &str, bytes: &'a [u8]) -> Result<&'a str, SyntaxError> {
    match str::from_utf8(bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}')),
        Err(error) => Err(SyntaxError::new(file, format_args!("save it as UTF-8 ({error})"))),
    }
}

pub(crate) fn from_toml<T: DeserializeOwned>(file: &str, text: &str) -> Result<T, SyntaxError> {
    toml::from_str(text)
        .map_err(|error| SyntaxError::at(file, text, error.span().unwrap_or_default(), error.message()))
}

pub(crate) fn from_json<T: DeserializeOwned>(file: &str, text: &str) -> Result<T, SyntaxError> {
    serde_json::from_str(text).map_err(|error| {
        let line: usize = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
        let at = line + error.column().saturating_sub(1);
        let message = error.to_string();
        SyntaxError::at(
            file,
            text,
            at..at + 1,
            message.rsplit_once(" at line ").map_or(&message, |(message, _)| message),
        )
    })
}

/// Stores a type in documents as the text that its `FromStr` and `Display` use.
macro_rules! serde_as_text {
    ($($type:ty),+) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}
pub(crate) use serde_as_text;
