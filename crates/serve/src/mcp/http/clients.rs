//! From a bearer token to its client, as the tokens are at the moment of each request.

use std::collections::HashMap;
use std::sync::Arc;

use capsule_host::policy::Digest;
use capsule_host::{Caller, Token, Tokens};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Semaphore;

use super::Options;
use super::client::Client;
use super::rejections::Rejection;
use crate::mcp::McpServer;

/// How many bodies of the largest size one principal can have in memory.
const BODIES_HELD: usize = 4;

pub struct TokenClients {
    served: McpServer,
    operator: Caller,
    max_body_bytes: usize,
    max_sessions: usize,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// `None` while they cannot be read.
    tokens: Option<Tokens>,
    /// The time that a look-up by digest takes says nothing of a secret.
    clients: HashMap<Digest, Arc<Client>>,
}

impl TokenClients {
    pub fn new(served: McpServer, operator: Caller, options: &Options) -> Result<Self, capsule_host::Error> {
        let tokens = served.host.state().tokens()?;
        let clients = Self {
            served,
            operator,
            max_body_bytes: options.max_body_bytes as usize,
            max_sessions: options.max_sessions as usize,
            known: Mutex::default(),
        };
        clients.adopt(&mut clients.known.lock(), Some(tokens));
        Ok(clients)
    }

    pub fn is_empty(&self) -> bool {
        self.current().clients.is_empty()
    }

    pub fn are_readable(&self) -> bool {
        self.current().tokens.is_some()
    }

    pub fn identify(&self, headers: &HeaderMap) -> Result<Arc<Client>, Rejection> {
        let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let secret = bearer.ok_or(Rejection::NoToken)?.1.trim();
        let known = self.current();
        known.tokens.as_ref().ok_or(Rejection::TokensUnreadable)?;
        known
            .clients
            .get(&Digest::of(secret))
            .cloned()
            .ok_or_else(|| Rejection::UnknownToken(Token::id_for(secret)))
    }

    /// Ends the client of each token that has been revoked.
    pub fn refresh(&self) {
        drop(self.current());
    }

    pub fn end_all(&self) {
        self.adopt(&mut self.known.lock(), None);
    }

    fn current(&self) -> MutexGuard<'_, Known> {
        let mut known = self.known.lock();
        if !known.tokens.as_ref().is_some_and(Tokens::is_current) {
            let tokens = self.served.host.state().tokens();
            if let (Err(error), Some(_)) = (&tokens, &known.tokens) {
                tracing::warn!("every request is refused until the tokens are mended: {error}");
            }
            self.adopt(&mut known, tokens.ok());
        }
        known
    }

    fn adopt(&self, known: &mut Known, tokens: Option<Tokens>) {
        let valid = tokens.as_ref().map(Tokens::all).unwrap_or_default();
        let is_valid = |digest: &Digest, client: &Client| {
            valid.iter().any(|token| token.sha256 == *digest && token.principal == *client.principal())
        };
        known
            .clients
            .extract_if(|digest, client| !is_valid(digest, client))
            .for_each(|(_, client)| client.end());
        for token in valid {
            if !known.clients.contains_key(&token.sha256) {
                let sibling = known.clients.values().find(|client| *client.principal() == token.principal);
                let room = match sibling {
                    Some(sibling) => sibling.room.clone(),
                    None => Arc::new(Semaphore::new(BODIES_HELD * self.max_body_bytes)),
                };
                let caller = self.operator.another(token.principal.clone());
                known.clients.insert(
                    token.sha256,
                    Arc::new(Client::new(&self.served, caller, room, self.max_sessions)),
                );
            }
        }
        known.tokens = tokens;
    }
}
