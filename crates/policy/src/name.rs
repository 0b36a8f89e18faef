//! Names, validated once so that they are safe in paths, commands and provider requests.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use crate::syntax::{InvalidValue, serde_as_text};

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $what:literal, $rule:expr, $valid:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(Arc<str>);

        impl FromStr for $type {
            type Err = InvalidValue;

            fn from_str(text: &str) -> Result<Self, InvalidValue> {
                let valid: fn(&str) -> bool = $valid;
                if valid(text) { Ok(Self(text.into())) } else { Err(InvalidValue::new(text, $what, $rule)) }
            }
        }

        impl Deref for $type {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $type {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
                to.pad(&self.0)
            }
        }

        serde_as_text!($type);
    };
}

fn made_of(text: &str, limit: usize, punctuation: &str) -> bool {
    (1..=limit).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The first character rules out `..`, hidden files and command-line flags.
fn file_name(text: &str, punctuation: &str) -> bool {
    made_of(text, 128, punctuation) && text.starts_with(|c: char| c.is_ascii_alphanumeric())
}

const DOTTED: &str = "use up to 128 letters, digits, `.`, `_` and `-`, starting with a letter or digit";

name! {
    /// The name of a capsule.
    CapsuleName, "a capsule name", DOTTED, |text| file_name(text, "._-")
}

name! {
    /// The name of a static prompt section.
    SectionName, "a prompt section name", DOTTED, |text| file_name(text, "._-")
}

name! {
    /// The name of a key-value store. `self` is the capsule's private one.
    StoreName, "a store name", DOTTED, |text| file_name(text, "._-")
}

name! {
    /// The name of a tool, in the form that every model provider accepts.
    ToolName, "a tool name", "use 1 to 64 letters, digits, `_` and `-`", |text| made_of(text, 64, "_-")
}

name! {
    /// The person or agent on whose behalf a call runs.
    Principal, "a principal",
    "use up to 128 letters, digits, `.`, `_`, `@` and `-`, starting with a letter or digit",
    |text| file_name(text, "._@-")
}

name! {
    /// The name of an environment variable that a manifest may declare.
    EnvName, "a variable that a manifest may declare",
    "use letters, digits and `_`, not starting with a digit; HOME, PATH, NODE_OPTIONS and LD_* are reserved",
    |text| made_of(text, 128, "_")
        && !text.starts_with(|c: char| c.is_ascii_digit())
        && !text.starts_with("LD_")
        && !["HOME", "PATH", "NODE_OPTIONS"].contains(&text)
}

impl Default for Principal {
    fn default() -> Self {
        Self("default".into())
    }
}
