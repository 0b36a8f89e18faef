//! Showing untrusted text without letting it drive a terminal or hide from its reader.

use std::fmt::{self, Display, Write};

use icu_properties::CodePointSetData;
use icu_properties::props::DefaultIgnorableCodePoint;

/// Displays its value on one line, with control and invisible characters as visible escapes.
#[derive(Debug, Clone, Copy)]
pub struct Escaped<T>(pub T);

/// Like [`Escaped`], but line feeds and tabs pass through.
#[derive(Debug, Clone, Copy)]
pub struct EscapedLines<T>(pub T);

impl Escaped<String> {
    /// The start of `text`, for quoting a value of any length in a message.
    pub fn brief(text: &str) -> Self {
        match text.char_indices().nth(200) {
            Some((end, _)) => Self(format!("{}…", &text[..end])),
            None => Self(text.to_owned()),
        }
    }
}

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(Escaper { to, keep: &[] }, "{}", self.0)
    }
}

impl<T: Display> Display for EscapedLines<T> {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(Escaper { to, keep: &['\n', '\t'] }, "{}", self.0)
    }
}

pub(crate) fn is_invisible(c: char) -> bool {
    !c.is_ascii() && CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(c)
}

/// Whether a terminal would act on `c`, or show nothing for it.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || is_invisible(c) || matches!(c, '\u{2028}' | '\u{2029}' | '\u{fff9}'..='\u{fffb}')
}

struct Escaper<'a, 'b> {
    to: &'a mut fmt::Formatter<'b>,
    keep: &'a [char],
}

impl Write for Escaper<'_, '_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|c| {
            if is_unprintable(c) && !self.keep.contains(&c) {
                write!(self.to, "{}", c.escape_default())
            } else {
                self.to.write_char(c)
            }
        })
    }
}
