//! The part of the swap that concerns tokens which were issued for a secret.

use std::io;
use std::sync::Arc;

use capsule_policy::{Capability, HostPattern, Reason, SecretIn, SecretPlace};
use http::{Method, Uri, response};

use super::{MAX_JSON_DEPTH, Swap, field_holding};
use crate::Refusal;
use crate::net::token_request::is_token_uri;
use crate::net::token_response::{MIN_TOKEN_BYTES, TokenFilter};
use crate::secrets::Mask;
use crate::secrets::issued::{
    IssuedToken, MAX_MASKED_TOKENS, PLACEHOLDER_PREFIX, TokenKind, find_placeholders,
};

const MAX_TOKEN_BYTES: usize = 64 << 10;

/// The credentials that one request has used.
#[derive(Default)]
pub(super) struct CredentialUsage {
    /// The index of a hidden secret that the request carries, itself or as a token that was issued for it.
    secret_index: Option<usize>,
    /// Whether the request has a `grant_type`, or a path that names tokens.
    pub is_token_request: bool,
    /// Whether it is a GET with credentials only in its headers. The bytes of a download must not change.
    is_download: bool,
    tokens: Vec<IssuedToken>,
}

impl Swap {
    /// Returns the mask for the tokens of this request and the principal's other recent ones.
    pub fn get_token_mask(&self) -> Option<Arc<Mask>> {
        self.broker.update_token_mask(&self.usage.lock().tokens)
    }

    /// Returns a filter for the response `head`, if the request may have exchanged a secret for tokens.
    pub fn create_token_filter(self: &Arc<Self>, head: &response::Parts) -> Option<TokenFilter> {
        // A remote server has no guest, and its responses are MCP messages whatever its URL is.
        if self.broker.config.needs_tls {
            return None;
        }
        let usage = self.usage.lock();
        let secret_index = usage.secret_index.filter(|_| usage.is_token_request || !usage.is_download)?;
        Some(TokenFilter::new(self.clone(), secret_index, usage.is_token_request, head))
    }

    /// Records the denial of a response that cannot be searched for tokens, and returns its body's error.
    pub fn refuse_token_response(&self) -> io::Error {
        io::Error::other(self.never(
            "the response to a token request must be JSON or a form, of at most 8 MiB, so that its tokens can be replaced",
        ))
    }

    /// Tells the caller that a response changed although its request was not a token request.
    pub fn report_replaced_tokens(&self) {
        let target = capsule_policy::Escaped::brief(&self.target);
        self.broker.tell(format!("replaced the tokens in the response to {target} with placeholders"));
    }

    pub(super) fn classify_request(&self, method: &Method, uri: &Uri) {
        let mut usage = self.usage.lock();
        (usage.is_token_request, usage.is_download) = (is_token_uri(uri), method == Method::GET);
    }

    pub(super) fn record_secret_use(&self, secret_index: usize, is_in_header: bool) {
        if !self.broker.secrets[secret_index].rule.revealed {
            let mut usage = self.usage.lock();
            usage.secret_index.get_or_insert(secret_index);
            usage.is_download &= is_in_header;
        }
    }

    pub(super) fn carries_token(&self) -> bool {
        !self.usage.lock().tokens.is_empty()
    }

    /// Returns `text` with its tokens, or `None` if it has none. `locate` is given the text before a placeholder.
    pub(super) fn inject_tokens(
        &self,
        text: &str,
        locate: impl Fn(&str) -> Option<SecretPlace>,
    ) -> Result<Option<String>, Refusal> {
        let (mut injected, mut copied_length) = (String::new(), 0);
        for (start, placeholder) in find_placeholders(text) {
            let Some(token) = self.broker.decrypt_token(placeholder) else { continue };
            self.admit_token(&token, locate(&self.broker.redact(&text[..start])))?;
            injected.extend([&text[copied_length..start], &token.value]);
            copied_length = start + placeholder.len();
        }
        Ok((copied_length > 0).then(|| injected + &text[copied_length..]))
    }

    /// Returns the JSON document `text` with a token in each field whose whole value is a placeholder.
    pub(super) fn inject_json_tokens(&self, text: &str) -> Result<Option<String>, Refusal> {
        let mut injected = None::<String>;
        for (_, placeholder) in find_placeholders(text).take(MAX_MASKED_TOKENS) {
            let document = injected.as_deref().unwrap_or(text);
            let Some(token) = self.broker.decrypt_token(placeholder) else { continue };
            let (field, span) = field_holding(document, placeholder, MAX_JSON_DEPTH)
                .ok_or_else(|| self.never("in a body, a token can only be the whole value of a field"))?;
            self.admit_token(&token, Some(SecretPlace::Body(field)))?;
            let start = span.as_ptr().addr() - document.as_ptr().addr();
            let value = serde_json::Value::from(token.value);
            injected = Some(format!("{}{value}{}", &document[..start], &document[start + span.len()..]));
        }
        Ok(injected)
    }

    /// Fails unless `token` may be sent in `location`, where `None` is a header. The gate has allowed the host.
    fn admit_token(&self, token: &IssuedToken, location: Option<SecretPlace>) -> Result<(), Refusal> {
        let is_private = self.broker.config.authority.private().contains(&self.endpoint);
        if !self.is_tls && !is_private {
            return Err(self.never("a token is sent only over TLS, or to an approved private host"));
        }
        let secret = &self.broker.secrets[token.secret_index];
        let is_secret_host = secret.rule.hosts.iter().any(|own| own.matches(&self.endpoint, is_private));
        match token.kind {
            _ if is_secret_host => {}
            TokenKind::Refresh => {
                return Err(self.never("a refresh token is sent only to its secret's hosts"));
            }
            TokenKind::Access if self.is_host_named_by_grant() => {}
            TokenKind::Access => {
                return Err(
                    self.never("an access token is sent only to a host that a grant other than `*` covers")
                );
            }
        }
        // The parameters of RFC 6750, sections 2.2 and 2.3, of RFC 6749, section 6, and of RFC 7009, section 2.1.
        let is_allowed = |location: &SecretPlace| match location {
            SecretPlace::Query(name) | SecretPlace::Body(name) if name == "access_token" => true,
            SecretPlace::Body(name)
                if is_secret_host && ["refresh_token", "token"].contains(&name.as_str()) =>
            {
                true
            }
            _ => secret.rule.places.contains(location),
        };
        self.record_secret_use(token.secret_index, location.is_none());
        if let Some(place) = location.filter(|location| !is_allowed(location)) {
            return Err(self.deny(Reason::SecretPlace(SecretIn { name: secret.name.clone(), place })));
        }
        match self.track_token(token) {
            true => Ok(()),
            false => Err(self.never("the request has more tokens than can be masked in its response")),
        }
    }

    fn is_host_named_by_grant(&self) -> bool {
        let (host, requested) =
            (&self.endpoint.host, Capability::Net(HostPattern::Exact(self.endpoint.host.clone())));
        self.broker.authority().held().iter().any(|held| match held {
            Capability::Net(HostPattern::Any) => false,
            Capability::Http(rule) => rule.host == *host,
            _ => held.covers(&requested),
        })
    }

    /// Adds `token` to the response's mask. Returns `false` if that is full.
    fn track_token(&self, token: &IssuedToken) -> bool {
        let tokens = &mut self.usage.lock().tokens;
        if tokens.iter().all(|tracked| tracked.placeholder != token.placeholder) {
            if tokens.len() == MAX_MASKED_TOKENS {
                return false;
            }
            tokens.push(token.clone());
        }
        true
    }

    /// Returns what the guest gets in place of `token`.
    pub fn hide_token(
        &self,
        secret_index: usize,
        kind: TokenKind,
        token: &str,
    ) -> io::Result<Option<String>> {
        // An echo of a secret gets that secret's placeholder, which is valid for fewer hosts.
        let is_secret = self.broker.masks().hidden.as_ref().is_some_and(|mask| mask.finds(token.as_bytes()));
        if is_secret || token.len() < MIN_TOKEN_BYTES || token.contains(PLACEHOLDER_PREFIX) {
            return Ok(None);
        }
        if token.len() > MAX_TOKEN_BYTES {
            return Err(io::Error::other(format!(
                "the response has a token of more than {MAX_TOKEN_BYTES} bytes"
            )));
        }
        // An echo of a refresh token in another field must not be valid for more hosts.
        let is_echoed =
            |known: &IssuedToken| known.kind == TokenKind::Refresh && token.contains(&known.value);
        let is_refresh_token = self.usage.lock().tokens.iter().any(is_echoed)
            || self.broker.net.issued_tokens.has_token(is_echoed);
        let kind = if is_refresh_token { TokenKind::Refresh } else { kind };
        // Clients read the claims of a JWT, which is no credential without its signature.
        let is_jwt = kind == TokenKind::Access && token.starts_with("eyJ") && token.matches('.').count() == 2;
        let signature =
            token.rsplit('.').next().filter(|signature| is_jwt && signature.len() >= MIN_TOKEN_BYTES);
        let (claims, credential) = token.split_at(token.len() - signature.unwrap_or(token).len());
        let issued = self.broker.encrypt_token(secret_index, kind, credential)?;
        self.track_token(&issued);
        Ok(Some(format!("{claims}{}", issued.placeholder)))
    }
}
