//! What a broker keeps for as long as its cell lasts.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use capsule_policy::protected::Discovered;
use capsule_policy::{Endpoint, Host, Scope};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::client::conn::{http1, http2};
use parking_lot::Mutex;
use rustix::fs::Timespec;
use tokio::sync::OnceCell;

use crate::attributes::Attributes;
use crate::location::{Handle, WeakHandle};
use crate::secrets::issued::IssuedTokens;

/// The handles that the file broker holds, and what it has learnt of the disk.
#[derive(Debug, Default)]
pub(crate) struct FileState {
    /// The handle of each grant that has been used.
    pub anchors: Mutex<Vec<(Scope, Handle)>>,
    /// What protects the entries of each folder that has been used.
    pub nearby: Mutex<HashMap<PathBuf, Arc<Nearby>>>,
    /// The temporary files that the guest itself created.
    pub own_temporaries: Mutex<HashSet<PathBuf>>,
    /// The files that the guest has opened for writing, with the time of each open.
    pub writers: Mutex<Vec<(Instant, WeakHandle)>>,
    /// The size and mtime that the guest left each file with, of those that nothing else has changed since it opened them.
    pub written_files: Mutex<HashMap<(u64, u64), (u64, Timespec)>>,
    /// The time of the guest's last change to a file, other than a log.
    pub last_change: Mutex<Option<Instant>>,
    /// Folders that hold one of several names of a file, the latest first.
    pub link_folders: Mutex<Vec<PathBuf>>,
    /// What each thread that has locked a git index has changed since.
    pub checkouts: Mutex<HashMap<u32, Checkout>>,
    /// Where a linked worktree or a submodule keeps the repository that `cwd://.git` stands for.
    pub linked_git_folder: Option<PathBuf>,
    /// `None` unless the guest is a server.
    pub server_phase: Mutex<Option<ServerPhase>>,
}

/// How far a server has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServerPhase {
    /// It has not answered yet.
    Starting,
    /// It takes requests.
    Serving,
}

/// What one thread has done to a work tree since it locked git's index.
#[derive(Debug, Default)]
pub(crate) struct Checkout {
    pub lock: PathBuf,
    pub steps: Vec<(PathBuf, Step)>,
    pub is_abandoned: bool,
}

#[derive(Debug)]
pub(crate) enum Step {
    Created,
    /// The handle keeps the content of a deleted file.
    Removed(Handle, Attributes),
    RenamedFrom(PathBuf),
}

/// What protects the entries of one folder, beyond their names.
#[derive(Debug, Default)]
pub(crate) struct Nearby {
    pub discovered: Vec<Discovered>,
    pub has_unknown_hooks: bool,
}

/// The names that a guest has resolved, and its connections.
#[derive(Debug, Default)]
pub(crate) struct NetState {
    pub names: Mutex<Vec<Host>>,
    pub resolved: Mutex<HashMap<Host, Arc<OnceCell<Vec<IpAddr>>>>>,
    /// The connections from the broker to servers.
    pub outward: Arc<AtomicU64>,
    /// Those from the guest to the broker.
    pub inward: Arc<AtomicU64>,
    pub idle: Mutex<Vec<IdleConnection>>,
    /// Whether each approved private host that has been asked has a certificate that fails verification.
    pub untrusted: Mutex<HashMap<Endpoint, bool>>,
    pub issued_tokens: IssuedTokens,
    pub secret_filter: OnceLock<SecretFilter>,
}

type Decision = Result<(), String>;

/// Decides whether a request for a URL gets its secrets. An error is the reason that it does not.
pub struct SecretFilter(pub Box<dyn Fn(&url::Url) -> Decision + Send + Sync>);

impl std::fmt::Debug for SecretFilter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("SecretFilter")
    }
}

/// A connection that may take another request to the same origin.
#[derive(Debug)]
pub(crate) struct IdleConnection {
    pub endpoint: Endpoint,
    pub is_tls: bool,
    /// The guest's connection that its last request came on.
    pub guest: Option<GuestConnection>,
    pub sender: Sender,
}

#[derive(Debug)]
pub(crate) enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

/// An extension of a request that tells one of a guest's connections to the broker from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GuestConnection {
    /// Its number.
    pub id: u64,
    /// Whether the guest was shown a certificate that nobody trusts, as its server's is, and went on all the same.
    pub skips_verification: bool,
}

/// Why a body ended early.
pub type BodyError = Box<dyn std::error::Error + Send + Sync>;

/// A request's or a response's body, as a stream.
pub type Body = UnsyncBoxBody<Bytes, BodyError>;

/// A body that is all there already.
pub fn whole_body(bytes: impl Into<Bytes>) -> Body {
    http_body_util::Full::new(bytes.into()).map_err(Into::into).boxed_unsync()
}

/// All of `body`, or `None` if it is longer than `limit`.
pub async fn read_body(mut body: Body, limit: u64) -> Result<Option<Vec<u8>>, BodyError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        if bytes.len() as u64 > limit {
            return Ok(None);
        }
    }
    Ok(Some(bytes))
}
