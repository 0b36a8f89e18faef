//! Bearer tokens, each of which stands for one principal. Only their digests are stored.

use std::io;
use std::path::Path;

use capsule_broker::audit::Area;
use capsule_os::paths::real_path;
use capsule_policy::{Digest, Principal};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::error::{Error, cannot};
use crate::state::State;
use crate::state::files::{parse_versioned, write_json};
use crate::state::policy_file::PolicyEdit;
use crate::state::snapshot::Snapshot;

const VERSION: u32 = 1;

/// Lets people and secret scanners recognise a token.
const PREFIX: &str = "capsule_";

/// The stored record of a bearer token. Its secret cannot be recovered from this.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    /// On whose behalf its bearer calls.
    pub principal: Principal,
    /// The operator's note of where it is used.
    pub label: String,
    /// When it was made.
    pub issued: jiff::Timestamp,
    /// The digest of its secret. A secret has 256 random bits, so a slow hash would add nothing.
    pub sha256: Digest,
}

impl Token {
    /// Its public name.
    pub fn id(&self) -> String {
        id_of(self.sha256)
    }

    /// The id that `secret` has or once had, if it has the form of a token.
    pub fn id_for(secret: &str) -> Option<String> {
        secret.starts_with(PREFIX).then(|| id_of(Digest::of(secret)))
    }
}

fn id_of(digest: Digest) -> String {
    format!("{digest:.12}")
}

#[derive(Serialize, Deserialize)]
pub(super) struct TokensFile {
    version: u32,
    #[serde(default)]
    tokens: Vec<Token>,
}

/// The tokens that were valid at one moment.
pub struct Tokens {
    all: Vec<Token>,
    file: Snapshot,
}

impl Tokens {
    fn read(path: &Path) -> Result<Self, Error> {
        let file = Snapshot::take(path)?;
        let parse = || parse_versioned::<TokensFile>(&file.bytes, VERSION).map(|file| file.tokens);
        let all = if file.exists() { parse().map_err(cannot("read", path))? } else { Vec::new() };
        Ok(Self { all, file })
    }

    fn write(self) -> Result<(), Error> {
        write_json(&real_path(&self.file.path), &TokensFile { version: VERSION, tokens: self.all })
    }

    /// Every token, oldest first.
    pub fn all(&self) -> &[Token] {
        &self.all
    }

    /// Whether none has been issued or revoked since these were read. This costs one `stat`.
    pub fn is_current(&self) -> bool {
        self.file.is_current()
    }
}

impl State {
    /// The tokens that are valid now.
    pub fn tokens(&self) -> Result<Tokens, Error> {
        Tokens::read(&self.folders.tokens())
    }

    /// Makes a token for `caller`'s principal, and returns it with the only copy of its secret.
    pub fn issue_token(&self, caller: &Caller, label: &str) -> Result<(Token, String), Error> {
        let (_alone, mut tokens) = (PolicyEdit::begin(&self.folders)?, self.tokens()?);
        let mut random = [0; 32];
        getrandom::fill(&mut random)
            .map_err(io::Error::other)
            .map_err(cannot("add to", &tokens.file.path))?;
        let secret = format!("{PREFIX}{}", hex::encode(random));
        let token = Token {
            principal: caller.principal.clone(),
            label: label.to_owned(),
            issued: jiff::Timestamp::now(),
            sha256: Digest::of(&secret),
        };
        self.record_token(caller, "token-issue", &token)?;
        tokens.all.push(token.clone());
        tokens.write()?;
        Ok((token, secret))
    }

    /// Revokes the token with this id, whoever it stands for, and returns it if there was one.
    pub fn revoke_token(&self, caller: &Caller, id: &str) -> Result<Option<Token>, Error> {
        let (_alone, mut tokens) = (PolicyEdit::begin(&self.folders)?, self.tokens()?);
        let Some(token) = tokens.all.extract_if(.., |token| token.id() == id).last() else { return Ok(None) };
        self.record_token(caller, "token-revoke", &token)?;
        tokens.write()?;
        Ok(Some(token))
    }

    fn record_token(&self, caller: &Caller, operation: &str, token: &Token) -> Result<(), Error> {
        let detail = format!("for {} {}", token.principal, token.label);
        self.record_change(caller, "", operation, &token.id(), detail.trim_end())
    }

    /// Records that a front end turned away a request from `peer` before it became a call.
    pub fn record_refused_request(&self, principal: Option<&Principal>, peer: &str, why: &str) {
        self.record_denial(
            principal.map_or("-", |principal| principal),
            Area::Call,
            "",
            "request",
            peer,
            why,
        );
    }
}
