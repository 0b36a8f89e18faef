//! The broker's HTTP connections to servers, and their reuse.

use std::io;

use capsule_policy::{Endpoint, Host, Kind};
use http::{Request, Response, Version};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio_rustls::rustls;
use tokio_rustls::rustls::pki_types::ServerName;

use super::http::OPERATION;
use crate::audit::{Area, Outcome};
use crate::cell_state::{Body, GuestConnection, IdleConnection, Sender};
use crate::{Broker, Refusal};

const MAX_IDLE: usize = 8;

/// TLS reads a record at a time, which is many small reads of the socket without this buffer.
const TLS_READ_BYTES: usize = 256 << 10;

/// What the reads of a fast download grow to.
const BODY_READ_BYTES: usize = 1 << 20;

/// Where a request goes, once the gate has allowed its host.
pub(super) struct Destination<'a> {
    pub endpoint: &'a Endpoint,
    pub is_tls: bool,
    /// The request, as the log names it.
    pub target: &'a str,
    pub detail: &'a str,
}

impl Broker {
    /// Sends `request` in the version of HTTP that it came in.
    ///
    /// A server may close an idle connection at any moment. A request that can safely be repeated is then sent
    /// on a new one. Any other reuses only a connection that its client is itself reusing, and so expects to lose.
    pub(super) async fn send_request(
        &self,
        to: Destination<'_>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Refusal> {
        let (guest, is_http2) =
            (request.extensions().get::<GuestConnection>().copied(), request.version() == Version::HTTP_2);
        let is_repeatable = request.method().is_idempotent() && request.body().is_end_stream();
        let fits = |idle: &IdleConnection| {
            (&idle.endpoint, idle.is_tls) == (to.endpoint, to.is_tls)
                && (is_repeatable || idle.guest == guest)
                && verifies(idle.guest) == verifies(guest)
                && match &idle.sender {
                    Sender::Http1(sender) => !is_http2 && sender.is_ready(),
                    Sender::Http2(sender) => is_http2 && !sender.is_closed(),
                }
        };
        let mut reused = {
            let mut idle = self.net.idle.lock();
            idle.iter().rposition(fits).map(|index| idle.remove(index).sender)
        };
        // A connection that is open already leads to an address that has been judged.
        if reused.is_none() {
            self.addresses(Area::Http, OPERATION, Kind::Net, to.endpoint).await?;
        }
        self.live()?;
        self.record(Area::Http, OPERATION, to.target, Outcome::Allowed, to.detail)?;
        self.calls.journal.note_network_use();
        loop {
            let (head, body) = request.into_parts();
            let (can_retry, copy) =
                (reused.is_some(), (is_repeatable && reused.is_some()).then(|| head.clone()));
            let mut sender = match reused.take() {
                Some(sender) => sender,
                None => self.open_connection(&to, is_http2, verifies(guest)).await?,
            };
            let keep = |sender| {
                let mut idle = self.net.idle.lock();
                if idle.len() == MAX_IDLE {
                    idle.remove(0);
                }
                idle.push(IdleConnection { endpoint: to.endpoint.clone(), is_tls: to.is_tls, guest, sender });
            };
            let sent: Result<_, TrySendError<_>> = match &mut sender {
                Sender::Http1(http1) => {
                    http1.try_send_request(Request::from_parts(head, body)).await.inspect(|_| keep(sender))
                }
                // It takes other requests meanwhile.
                Sender::Http2(http2) => {
                    keep(Sender::Http2(http2.clone()));
                    http2.try_send_request(Request::from_parts(head, body)).await
                }
            };
            let mut error = match sent {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let again = error.take_message().or(copy.map(|head| Request::from_parts(head, Body::default())));
            request = again
                .filter(|_| can_retry)
                .ok_or_else(|| self.unreachable(to.endpoint, io::Error::other(error.into_error())))?;
        }
    }

    /// Whether `endpoint` is an approved private host whose certificate fails verification, as that of many local
    /// programs does. Its guest is then shown one that fails too, and so decides for itself, as it would outside.
    pub async fn has_untrusted_certificate(&self, endpoint: &Endpoint) -> bool {
        if !self.config.authority.private().contains(endpoint) {
            return false;
        }
        if let Some(known) = self.net.untrusted.lock().get(endpoint) {
            return *known;
        }
        let handshake = async {
            let addresses = self.addresses(Area::Http, OPERATION, Kind::Net, endpoint).await.ok()?;
            self.allow(Area::Http, "tls-handshake", &endpoint.to_string()).ok()?;
            let connection = self.dial(Area::Http, endpoint, &addresses).await.ok()?;
            let connect =
                self.config.network.connector().ok()?.connect(server_name(&endpoint.host).ok()?, connection);
            let Err(error) = self.in_time(connect).await else { return Some(false) };
            matches!(error.downcast(), Ok(rustls::Error::InvalidCertificate(_))).then_some(true)
        };
        let learnt = handshake
            .await
            .inspect(|untrusted| _ = self.net.untrusted.lock().insert(endpoint.clone(), *untrusted));
        learnt.unwrap_or(false)
    }

    async fn open_connection(
        &self,
        to: &Destination<'_>,
        is_http2: bool,
        verifies: bool,
    ) -> Result<Sender, Refusal> {
        let addresses = self.addresses(Area::Http, OPERATION, Kind::Net, to.endpoint).await?;
        let mut connection = self.dial(Area::Http, to.endpoint, &addresses).await?;
        connection.is_http = true;
        let opened = async {
            if !to.is_tls {
                return handshake(connection, is_http2).await.map_err(io::Error::other);
            }
            let (connector, name) = (
                if verifies { self.config.network.connector()? } else { crate::tls::unverified_connector()? },
                server_name(&to.endpoint.host)?,
            );
            let (protocols, buffered) = (
                Vec::from_iter(is_http2.then(|| b"h2".to_vec())),
                BufReader::with_capacity(TLS_READ_BYTES, connection),
            );
            handshake(connector.with_alpn(protocols).connect(name, buffered).await?, is_http2)
                .await
                .map_err(io::Error::other)
        };
        self.in_time(opened).await.map_err(|error| self.unreachable(to.endpoint, error))
    }
}

fn verifies(guest: Option<GuestConnection>) -> bool {
    guest.is_none_or(|guest| !guest.skips_verification)
}

fn server_name(host: &Host) -> io::Result<ServerName<'static>> {
    match host {
        Host::Name(name) => name.clone().try_into().map_err(io::Error::other),
        Host::Address(address) => Ok((*address).into()),
    }
}

/// The connection's task ends when its sender and its last response are dropped.
async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_http2: bool,
) -> hyper::Result<Sender> {
    let stream = TokioIo::new(stream);
    if is_http2 {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new()).handshake(stream).await?;
        tokio::spawn(connection);
        return Ok(Sender::Http2(sender));
    }
    let (sender, connection) = http1::Builder::new()
        .max_buf_size(BODY_READ_BYTES)
        .preserve_header_case(true)
        .handshake(stream)
        .await?;
    tokio::spawn(connection.with_upgrades());
    Ok(Sender::Http1(sender))
}
