//! Why a request is turned away: what its sender is told, and what the audit log keeps.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use capsule_host::Host;
use capsule_host::policy::{Escaped, Principal};
use http::header::{CONNECTION, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;

use super::responses::{self, Response};

/// In each period this many refusals of one kind and principal get a record. The rest are counted.
const RECORDS_PER_PERIOD: u64 = 10;
pub const PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum Rejection {
    Host(String),
    Origin(String),
    NoToken,
    /// With the id that it would have, which tells the operator which revoked token is still in use.
    UnknownToken(Option<String>),
    Revoked,
    Stopping,
    TokensUnreadable,
    UnknownSession,
    Connections,
    BodyTooLarge(u32),
    HandshakeTooLarge,
    BodyTooSlow,
    BodyBroken,
}

impl Rejection {
    fn explain(&self) -> (StatusCode, String) {
        let (status, text) = match self {
            Self::Host(host) => (
                StatusCode::FORBIDDEN,
                &*format!("the Host `{}` is not allowed; see --allow-host", Escaped::brief(host)),
            ),
            Self::Origin(origin) => (
                StatusCode::FORBIDDEN,
                &*format!("the Origin `{}` is not allowed; see --allow-origin", Escaped::brief(origin)),
            ),
            Self::NoToken => (
                StatusCode::UNAUTHORIZED,
                "there is no token; send `Authorization: Bearer TOKEN` with one from `capsule token issue`",
            ),
            Self::UnknownToken(Some(id)) => {
                (StatusCode::UNAUTHORIZED, &*format!("token {id} is unknown or revoked"))
            }
            Self::UnknownToken(None) => {
                (StatusCode::UNAUTHORIZED, "the token is not one from `capsule token issue`")
            }
            Self::Revoked => (StatusCode::UNAUTHORIZED, "the token was revoked during the request"),
            Self::Stopping => (StatusCode::SERVICE_UNAVAILABLE, "the server stopped during the request"),
            Self::TokensUnreadable => (StatusCode::SERVICE_UNAVAILABLE, "the server cannot read its tokens"),
            Self::UnknownSession => {
                (StatusCode::NOT_FOUND, "this token has no such session; initialize again")
            }
            Self::Connections => {
                (StatusCode::TOO_MANY_REQUESTS, "this principal has too many connections (--max-connections)")
            }
            Self::BodyTooLarge(limit) => {
                (StatusCode::PAYLOAD_TOO_LARGE, &*format!("the body is over --max-body-bytes ({limit})"))
            }
            Self::HandshakeTooLarge => (
                StatusCode::PAYLOAD_TOO_LARGE,
                "the body is over 256 KiB, and the headers name no session or stateless method",
            ),
            Self::BodyTooSlow => {
                (StatusCode::REQUEST_TIMEOUT, "the body did not arrive within --client-timeout")
            }
            Self::BodyBroken => (StatusCode::BAD_REQUEST, "the body is cut short or badly framed"),
        };
        (status, text.to_owned())
    }

    pub fn response(&self) -> Response {
        let (status, text) = self.explain();
        let mut response = responses::error(status, &text);
        let headers: &[_] = match self {
            Self::NoToken => &[(WWW_AUTHENTICATE, r#"Bearer realm="capsule""#)],
            Self::UnknownToken(_) | Self::Revoked => {
                &[(WWW_AUTHENTICATE, r#"Bearer realm="capsule", error="invalid_token""#)]
            }
            Self::Connections => &[(RETRY_AFTER, "1"), (CONNECTION, "close")],
            _ => &[],
        };
        for (name, value) in headers {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }
}

/// Audits rejected requests, with a bound, since anyone can send them.
pub struct RejectionLog {
    host: Arc<Host>,
    tallies: Mutex<Tallies>,
}

type Tallies = HashMap<(Option<Principal>, Discriminant<Rejection>), Tally>;

#[derive(Default)]
struct Tally {
    count: u64,
    last_unrecorded: Option<(SocketAddr, Rejection)>,
}

impl RejectionLog {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, tallies: Mutex::default() }
    }

    pub fn record(&self, principal: Option<Principal>, peer: SocketAddr, rejection: Rejection) {
        let mut tallies = self.tallies.lock();
        let tally = tallies.entry((principal.clone(), discriminant(&rejection))).or_default();
        tally.count += 1;
        if tally.count > RECORDS_PER_PERIOD {
            tally.last_unrecorded = Some((peer, rejection));
        } else {
            self.host.state().record_refused_request(
                principal.as_ref(),
                &peer.to_string(),
                &rejection.explain().1,
            );
        }
    }

    /// Records what was only counted, and starts a new period.
    pub fn summarise(&self) {
        let mut tallies = self.tallies.lock();

        for ((principal, _), tally) in tallies.drain() {
            if let Some((peer, rejection)) = tally.last_unrecorded {
                let more = tally.count - RECORDS_PER_PERIOD;
                let why = format!("the last of {more} more like this: {}", rejection.explain().1);
                self.host.state().record_refused_request(principal.as_ref(), &peer.to_string(), &why);
            }
        }
    }
}
