//! Bounds on open connections. Each counts against the principal whose token it last showed, or else
//! among the anonymous ones, where a new one displaces the oldest. So nobody can use up another's room.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use capsule_host::policy::Principal;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::rejections::Rejection;

const MAX_ANONYMOUS: usize = 1024;

pub struct ConnectionLimits {
    limit: usize,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    next_number: u64,
    anonymous: BTreeMap<u64, CancellationToken>,
    principals: HashMap<Principal, usize>,
}

pub struct HttpConnection {
    pub peer: SocketAddr,
    all: Arc<ConnectionLimits>,
    number: u64,
    principal: Mutex<Option<Principal>>,
    dismissal: CancellationToken,
}

impl ConnectionLimits {
    pub fn new(limit: usize) -> Self {
        Self { limit, counts: Mutex::default() }
    }

    pub fn admit(self: &Arc<Self>, peer: SocketAddr) -> HttpConnection {
        let mut counts = self.counts.lock();
        counts.next_number += 1;
        let connection = HttpConnection {
            peer,
            all: self.clone(),
            number: counts.next_number,
            principal: Mutex::new(None),
            dismissal: CancellationToken::new(),
        };
        connection.join_anonymous(&mut counts);
        connection
    }

    pub fn dismiss_anonymous(&self) {
        self.counts.lock().anonymous.values().for_each(CancellationToken::cancel);
    }
}

impl HttpConnection {
    /// Returns when this must close, to make room.
    pub async fn dismissed(&self) {
        self.dismissal.cancelled().await;
    }

    /// Counts this against `principal`, or among the anonymous ones if there is none or it has no room.
    pub fn count_against(&self, principal: Option<&Principal>) -> Result<(), Rejection> {
        let mut own = self.principal.lock();
        if own.as_ref() == principal {
            return Ok(());
        }
        let mut counts = self.all.counts.lock();
        self.leave(&mut counts, own.take());
        match principal.map(|principal| counts.principals.entry(principal.clone()).or_default()) {
            Some(count) if *count < self.all.limit => {
                *count += 1;
                *own = principal.cloned();
                Ok(())
            }
            _ => {
                self.join_anonymous(&mut counts);
                principal.map_or(Ok(()), |_| Err(Rejection::Connections))
            }
        }
    }

    fn join_anonymous(&self, counts: &mut Counts) {
        if counts.anonymous.len() >= MAX_ANONYMOUS
            && let Some((_, oldest)) = counts.anonymous.pop_first()
        {
            oldest.cancel();
        }
        counts.anonymous.insert(self.number, self.dismissal.clone());
    }

    fn leave(&self, counts: &mut Counts, principal: Option<Principal>) {
        match principal {
            Some(principal) => _ = counts.principals.entry(principal).and_modify(|count| *count -= 1),
            None => _ = counts.anonymous.remove(&self.number),
        }
    }
}

impl Drop for HttpConnection {
    fn drop(&mut self) {
        let principal = self.principal.lock().take();
        self.leave(&mut self.all.counts.lock(), principal);
    }
}
