//! Tokens that a token endpoint issues in exchange for a secret.
//!
//! A token's placeholder is its ciphertext, so a guest can cache it across cells. The plaintext includes its kind.
//! The key depends on the installation, the principal and the value of the secret.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Mask;

/// Its length is a multiple of 4, so that a placeholder is valid Base64 as the signature of a JWT.
pub(crate) const PLACEHOLDER_PREFIX: &str = "capsule-token-v1";

/// The number of most recently used tokens that are masked in each response.
pub(crate) const MAX_MASKED_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TokenKind {
    Access,
    Refresh,
}

impl TokenKind {
    /// Returns the first character of the plaintext of a placeholder.
    pub fn get_tag(self) -> char {
        match self {
            Self::Access => 'a',
            Self::Refresh => 'r',
        }
    }
}

#[derive(Clone)]
pub(crate) struct IssuedToken {
    pub kind: TokenKind,
    /// The index in `Broker::secrets` of the secret that it was issued for.
    pub secret_index: usize,
    pub value: String,
    pub placeholder: String,
}

/// A cell's state for issued tokens.
#[derive(Default)]
pub(crate) struct IssuedTokens {
    pub salt: OnceLock<Vec<u8>>,
    pub recent: Mutex<RecentTokens>,
}

#[derive(Default)]
pub(crate) struct RecentTokens {
    /// The least recently used is first.
    pub tokens: Vec<IssuedToken>,
    pub mask: Option<Arc<Mask>>,
    /// The content of the principal's file when this cell last read or wrote it.
    pub file_content: String,
}

impl RecentTokens {
    /// Marks `used` as the most recently used tokens. Returns whether one of them is new.
    pub fn add_tokens(&mut self, used: &[IssuedToken]) -> bool {
        let previous_count = self.tokens.len();
        self.tokens.retain(|token| used.iter().all(|other| other.placeholder != token.placeholder));
        self.tokens.extend_from_slice(used);
        if self.tokens.len() == previous_count {
            return false;
        }
        self.tokens.drain(..self.tokens.len().saturating_sub(MAX_MASKED_TOKENS));
        let pairs = self.tokens.iter().map(|token| (token.value.as_str(), token.placeholder.clone()));
        self.mask = Mask::from_pairs(pairs).map(Arc::new);
        true
    }
}

impl IssuedTokens {
    pub fn is_empty(&self) -> bool {
        self.recent.lock().tokens.is_empty()
    }

    /// Whether a recently used token satisfies `predicate`.
    pub fn has_token(&self, predicate: impl Fn(&IssuedToken) -> bool) -> bool {
        self.recent.lock().tokens.iter().any(predicate)
    }
}

/// Returns each substring of `text` that has the syntax of a token's placeholder, with its offset.
pub(crate) fn find_placeholders(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
    words.filter_map(move |word| {
        let placeholder = &word[word.find(PLACEHOLDER_PREFIX)?..];
        Some((placeholder.as_ptr().addr() - text.as_ptr().addr(), placeholder))
    })
}

impl std::fmt::Debug for IssuedTokens {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("IssuedTokens")
    }
}
