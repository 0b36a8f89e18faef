//! Secrets: a guest holds a placeholder, and the real value exists only on its way to the secret's
//! own hosts.

mod cipher;
pub(crate) mod issued;
mod shape;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use base64::prelude::*;
use bytes::Bytes;
use capsule_policy::{EnvName, SecretHost, SecretPlace};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};

pub use self::cipher::Cipher;

/// With more pattern bytes than this, a DFA would take tens of megabytes.
const MAX_DFA_PATTERN_BYTES: usize = 8 << 10;

/// What is escaped in a URL's path.
pub(crate) const PATH: AsciiSet =
    CONTROLS.add(b' ').add(b'"').add(b'#').add(b'<').add(b'>').add(b'?').add(b'`').add(b'{').add(b'}');

/// What the operator approved for one secret.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SecretRule {
    /// The exact hosts that get the real value in place of the placeholder.
    pub hosts: BTreeSet<SecretHost>,
    /// Whether the guest itself gets the real value.
    pub revealed: bool,
    /// Where it is swapped in, beyond headers.
    pub places: BTreeSet<SecretPlace>,
    /// Whether its placeholder has the form of its value, for code that was not written for Capsule.
    pub is_shaped: bool,
}

/// A secret with the value that it has for one call.
#[derive(Clone)]
pub struct Secret {
    /// Its variable.
    pub name: EnvName,
    /// Where it may go.
    pub rule: SecretRule,
    /// The real value.
    pub value: String,
}

impl fmt::Debug for Secret {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.debug_tuple("Secret").field(&self.name).finish_non_exhaustive()
    }
}

/// The placeholder that names its secret.
pub fn placeholder(name: &EnvName) -> String {
    format!("capsule-secret-{name}-placeholder")
}

/// A placeholder as a command finds it: too long to be a file's name. An author chooses the variable,
/// and through one such as `BASH_ENV` could otherwise have the command run a file that the guest wrote.
pub(crate) fn padded_placeholder(name: &EnvName) -> String {
    format!("{:0<256}", placeholder(name) + "-")
}

impl Secret {
    /// What stands for it in its guest's environment and in responses.
    pub fn placeholder(&self) -> String {
        let shaped = self.rule.is_shaped.then(|| shape::shaped(&self.name, &self.value));
        shaped.flatten().unwrap_or_else(|| placeholder(&self.name))
    }

    /// The form of its placeholder that `text` holds, if any.
    pub(crate) fn placeholder_in(&self, text: &str) -> Option<String> {
        let forms = [padded_placeholder(&self.name), self.placeholder()];
        forms.into_iter().find(|form| text.contains(form) && !self.value.contains(form))
    }
}

/// Replaces secrets with their placeholders.
#[derive(Clone)]
pub(crate) struct Mask {
    finder: AhoCorasick,
    placeholders: Vec<String>,
}

impl fmt::Debug for Mask {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str("Mask")
    }
}

impl Mask {
    /// Replaces each of `secrets` with its `replacement`. `None` if there is nothing to mask.
    pub fn of<'a>(
        secrets: impl Iterator<Item = &'a Secret>,
        replacement: fn(&Secret) -> String,
    ) -> Option<Self> {
        Self::from_pairs(secrets.map(|secret| (secret.value.as_str(), replacement(secret))))
    }

    /// Replaces the value of each of `pairs` with its placeholder. `None` if there is nothing to mask.
    pub fn from_pairs<'a>(pairs: impl Iterator<Item = (&'a str, String)>) -> Option<Self> {
        let (mut patterns, mut placeholders) = (Vec::new(), Vec::new());
        for (value, placeholder) in pairs {
            // A server trims a header before it echoes it.
            for spelling in [value, value.trim()].into_iter().flat_map(spellings) {
                patterns.push(spelling);
                placeholders.push(placeholder.clone());
            }
        }
        let is_large = patterns.iter().map(String::len).sum::<usize>() > MAX_DFA_PATTERN_BYTES;
        // Building fails only beyond billions of states, and a secret's size is bounded.
        let build = || {
            AhoCorasick::builder()
                .kind(is_large.then_some(AhoCorasickKind::ContiguousNFA))
                .match_kind(MatchKind::LeftmostLongest)
                .build(&patterns)
                .expect("a small automaton")
        };
        (!patterns.is_empty()).then(|| Self { finder: build(), placeholders })
    }

    pub fn finds(&self, bytes: &[u8]) -> bool {
        self.finder.is_match(bytes)
    }

    pub fn bytes(&self, bytes: &[u8]) -> Vec<u8> {
        self.finder.replace_all_bytes(bytes, &self.placeholders)
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.finds(text.as_bytes()) {
            self.finder.replace_all(text, &self.placeholders).into()
        } else {
            text.into()
        }
    }

    /// Masks the next piece of a stream. What may be the start of a secret stays in `held`.
    ///
    /// How much is held does not depend on whether it resembles one, or a guest could learn a secret
    /// a byte at a time from when its bytes arrive. Nothing before a line feed is held, so events
    /// are not delayed: a secret that goes into a header has none.
    pub fn piece(&self, held: &mut Vec<u8>, piece: &[u8]) -> Bytes {
        held.extend_from_slice(piece);
        let line = memchr::memrchr(b'\n', held).map_or(0, |index| index + 1);
        let mut end = line.max((held.len() + 1).saturating_sub(self.finder.max_pattern_len()));
        let (mut masked, mut copied) = (Vec::with_capacity(end), 0);
        for found in self.finder.find_iter(held.as_slice()) {
            if found.start() >= end {
                break;
            }
            masked.extend_from_slice(&held[copied..found.start()]);
            masked.extend_from_slice(self.placeholders[found.pattern()].as_bytes());
            (copied, end) = (found.end(), end.max(found.end()));
        }
        masked.extend_from_slice(&held[copied..end]);
        held.drain(..end);
        masked.into()
    }
}

/// The value as it is, as JSON and URLs escape it, and as it appears in Base64 at each alignment,
/// which is how Basic credentials come back.
fn spellings(value: &str) -> BTreeSet<String> {
    const STRICT: AsciiSet = NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    const COMPONENT: AsciiSet = STRICT.remove(b'!').remove(b'\'').remove(b'(').remove(b')').remove(b'*');
    let escaped = [&PATH, &STRICT, &COMPONENT].map(|set| utf8_percent_encode(value, set).to_string());
    let json = serde_json::Value::from(value).to_string();
    let json = &json[1..json.len() - 1];
    let plain = [
        value.to_owned(),
        json.to_owned(),
        json.replace('/', "\\/"),
        url::form_urlencoded::byte_serialize(value.as_bytes()).collect(),
    ];
    let encoded = (0..3).filter_map(|shift: usize| {
        let encoded = BASE64_STANDARD.encode([&[0; 2][..shift], value.as_bytes()].concat());
        // The digits at either end also depend on the neighbouring bytes.
        let own = encoded.get((shift * 4).div_ceil(3)..(shift + value.len()) * 4 / 3)?;
        (own.len() >= 6).then(|| own.to_owned())
    });
    plain.into_iter().chain(escaped).chain(encoded).filter(|spelling| !spelling.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn mask(value: &str) -> Mask {
        let secret =
            Secret { name: "KEY".parse().unwrap(), rule: SecretRule::default(), value: value.into() };
        Mask::of([secret].iter(), Secret::placeholder).unwrap()
    }

    #[test]
    fn a_value_is_found_trimmed_and_as_urls_escape_it() {
        let mask = mask(" it's a@b/c ");
        for echo in
            ["[it's a@b/c]", "it's%20a@b/c", "it's%20a%40b%2Fc", "it%27s%20a%40b%2Fc", "it%27s+a%40b%2Fc"]
        {
            assert!(mask.finds(echo.as_bytes()), "{echo}");
        }
        assert!(!mask.finds(b"it's a@b/d"));
    }

    #[test]
    fn a_value_is_replaced_as_json_escapes_it() {
        assert_eq!(mask("a\"b").bytes(br#"(a\"b)"#), b"(capsule-secret-KEY-placeholder)");
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_stream_is_masked_alike_however_it_is_cut(value in "[ab]{1,6}", pieces in prop::collection::vec("[ab\n]{0,9}", 0..12)) {
            let (mask, mut held) = (mask(&value), Vec::new());
            let mut streamed: Vec<u8> = pieces.iter().flat_map(|piece| mask.piece(&mut held, piece.as_bytes())).collect();
            streamed.extend(mask.bytes(&held));
            prop_assert_eq!(streamed, mask.bytes(pieces.concat().as_bytes()));
        }

        #[test]
        fn basic_credentials_are_found_at_any_alignment(value in "[ -~]{6,40}", user in "[a-z]{0,5}", rest in "[a-z]{0,3}") {
            let encoded = BASE64_STANDARD.encode(format!("{user}:{value}{rest}"));
            prop_assert!(mask(&value).finds(encoded.as_bytes()));
        }
    }
}
