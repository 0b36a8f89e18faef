//! The network broker: names, addresses and connections.
//!
//! A guest never learns a real address. A granted name resolves to a fake address that means nothing
//! outside its call, and no query leaves the machine until a connection is allowed. The name is then
//! resolved once, every address is checked, and one of those very addresses is dialled.

mod connections;
mod http;
mod proxy;
mod redirects;
mod request_body;
mod response;
mod rules;
mod secret_filter;
mod secret_swap;
mod token_request;
mod token_response;
mod token_store;
mod websocket;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use capsule_policy::gate::{self, Dial, Operation};
use capsule_policy::{Capability, Denial, Endpoint, EndpointPattern, Escaped, Host, Kind};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::audit::Area;
pub use crate::cell_state::SecretFilter;
pub use crate::cell_state::{Body, BodyError, GuestConnection, read_body, whole_body};
use crate::{Broker, Exceeded, Refusal};

/// Fake addresses count up from here. The range is for benchmarks, so no real host has one.
const FIRST_FAKE_IP: Ipv4Addr = Ipv4Addr::new(198, 19, 128, 1);
const MAX_NAMES: usize = 4096;

const SMALL_READ_BYTES: usize = 16 << 10;

/// How long an address gets before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

/// Whether the broker treats a guest's connection as HTTP or as raw TCP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The broker reads it as HTTP, under `net`.
    Http,
    /// Its bytes pass as they are, under `net_connect`.
    Tcp,
}

/// One of the connections that a call may have open at once.
#[derive(Debug)]
pub struct ConnectionPermit(Arc<AtomicU64>);

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A TCP connection from the broker to a granted host.
#[derive(Debug)]
pub struct Upstream {
    stream: TcpStream,
    /// Whether the broker itself speaks HTTP on it.
    is_http: bool,
    _counted: ConnectionPermit,
    _stream: Option<Arc<()>>,
}

impl Broker {
    /// The address that stands for `name` in this call, if the capsule may reach that host.
    pub fn fake_ip(&self, name: &str) -> Result<IpAddr, Refusal> {
        self.live()?;
        let host: Host = name.parse().map_err(|_| Errno::NOENT)?;
        if let Host::Address(address) = host {
            return Ok(address);
        }
        // A question waits until the guest says what it wants of the host. No query is sent before then.
        let wanted = Operation::Resolve(&host);
        if !self.may_ask_for(wanted) {
            self.check(Area::Net, "resolve", wanted)?;
        }
        self.allow(Area::Net, "resolve", &host.to_string())?;
        let mut names = self.net.names.lock();
        let index = names.iter().position(|known| *known == host).unwrap_or(names.len());
        if index == MAX_NAMES {
            return Err(Errno::NOSPC.into());
        }
        if index == names.len() {
            names.push(host);
        }
        Ok(Ipv4Addr::from_bits(FIRST_FAKE_IP.to_bits() + index as u32).into())
    }

    /// Whether the gate denies `wanted`, and the user can be asked for it.
    fn may_ask_for(&self, wanted: Operation<'_>) -> bool {
        self.config.asks
            && gate::check(&self.authority(), wanted).is_err_and(|denial| self.askable(&denial).is_some())
    }

    /// Asks the system's resolver for the records of the type `kind` that a granted name has, or one of its
    /// services, such as `_mongodb._tcp.NAME`. The result is a DNS message, which is empty if there are none.
    pub async fn query_dns(&self, name: &str, kind: u16) -> Result<Vec<u8>, Refusal> {
        let labels = name.split_inclusive('.').take(2).take_while(|label| label.starts_with('_'));
        let host: Host = name[labels.map(str::len).sum()..].parse().map_err(|_| Errno::NOENT)?;
        self.authorize(Area::Net, "resolve", name, Operation::Resolve(&host))?;
        let counted = self.count(&self.net.outward, Area::Net, &Endpoint { host, port: 53 })?;
        let name = name.to_owned();
        let query = tokio::task::spawn_blocking(move || {
            let _counted = counted;
            capsule_os::network::query_dns(&name, kind).unwrap_or_default()
        });
        Ok(self.in_time(async { Ok(query.await?) }).await?)
    }

    /// What a guest means by connecting to `address`.
    pub fn endpoint_at(&self, address: SocketAddr) -> Endpoint {
        let ip = address.ip().to_canonical();
        let named = match ip {
            IpAddr::V4(ip) => self
                .net
                .names
                .lock()
                .get(ip.to_bits().wrapping_sub(FIRST_FAKE_IP.to_bits()) as usize)
                .cloned(),
            IpAddr::V6(_) => None,
        };
        Endpoint { host: named.unwrap_or(Host::Address(ip)), port: address.port() }
    }

    /// How a socket to `endpoint` is carried, or `None` if nothing allows it. Where both kinds of
    /// grant apply, the web's ports are HTTP, so that secrets work, unless that very port is granted.
    pub fn route(&self, endpoint: &Endpoint) -> Option<Route> {
        let authority = &*self.authority();
        let [http, opaque] = [Operation::Http(&endpoint.host), Operation::Connect(endpoint)]
            .map(|operation| gate::check(authority, operation).is_ok());
        let exactly = Capability::NetConnect(EndpointPattern {
            host: endpoint.host.clone(),
            port: Some(endpoint.port),
        });
        match (http, opaque) {
            (true, true) if [80, 443].contains(&endpoint.port) && !authority.held().contains(&exactly) => {
                Some(Route::Http)
            }
            (_, true) => Some(Route::Tcp),
            (true, false) => Some(Route::Http),
            (false, false) => ([80, 443].contains(&endpoint.port)
                && self.may_ask_for(Operation::Http(&endpoint.host)))
            .then_some(Route::Http),
        }
    }

    /// Opens a TCP connection under `net_connect`.
    pub async fn connect(&self, endpoint: &Endpoint) -> Result<Upstream, Refusal> {
        let (area, operation) = (Area::Net, "connect-tcp");
        self.live()?;
        self.check_or_ask(area, operation, &endpoint.to_string(), Operation::Connect(endpoint)).await?;
        let addresses = self.addresses(area, operation, Kind::NetConnect, endpoint).await?;
        self.allow(area, operation, &endpoint.to_string())?;
        Ok(Upstream { _stream: Some(self.begin_stream()), ..self.dial(area, endpoint, &addresses).await? })
    }

    /// Held by a connection whose use the broker does not see, so that each call meanwhile counts as using the network.
    fn begin_stream(&self) -> Arc<()> {
        self.calls.journal.note_network_use();
        self.calls.journal.connection_token.clone()
    }

    /// Admits a guest's own connection to the broker, on which it will send requests for `endpoint`.
    pub async fn admit_http(&self, endpoint: &Endpoint) -> Result<ConnectionPermit, Refusal> {
        // A name that nobody has allowed yet is not looked up.
        if matches!(endpoint.host, Host::Address(_))
            || gate::check(&self.authority(), Operation::Http(&endpoint.host)).is_ok()
        {
            self.addresses(Area::Http, "http-request", Kind::Net, endpoint).await?;
        }
        self.count(&self.net.inward, Area::Http, endpoint)
    }

    /// Records that a guest used a connection to `endpoint` for something else than HTTP to that host.
    pub fn refuse_http(&self, endpoint: &Endpoint, why: &'static str) -> Refusal {
        self.deny(Area::Http, "http-request", Denial::never(Kind::Net, endpoint, why))
    }

    /// The addresses of a granted host, if the gate allows every one of them.
    async fn addresses(
        &self,
        area: Area,
        operation: &str,
        capability: Kind,
        endpoint: &Endpoint,
    ) -> Result<Vec<IpAddr>, Refusal> {
        let addresses = match &endpoint.host {
            Host::Address(address) => vec![*address],
            Host::Name(name) => {
                let known = {
                    let mut resolved = self.net.resolved.lock();
                    if resolved.len() >= MAX_NAMES {
                        resolved.clear();
                    }
                    resolved.entry(endpoint.host.clone()).or_default().clone()
                };
                let resolve = async || {
                    // A query holds a thread of the host's even once nobody waits for it, so until then
                    // it counts as a connection does.
                    let (counted, name) = (self.count(&self.net.outward, area, endpoint)?, name.clone());
                    let query = tokio::task::spawn_blocking(move || {
                        let _counted = counted;
                        (name, 0).to_socket_addrs()
                    });
                    let found = self.in_time(async { query.await? }).await;
                    let found = found.map_err(|error| {
                        self.unreachable(endpoint, io::Error::new(io::ErrorKind::HostUnreachable, error))
                    })?;
                    Ok::<_, Refusal>(found.map(|address| address.ip()).collect())
                };
                known.get_or_try_init(resolve).await?.clone()
            }
        };
        let own: Vec<_> = if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect();
        for &address in &addresses {
            let dial = Dial {
                capability,
                endpoint,
                address,
                own: &own,
                fake_range: self.config.network.settings.fake_ip_range,
            };
            self.check(area, operation, Operation::Dial(dial))?;
        }
        Ok(addresses)
    }

    async fn dial(&self, area: Area, endpoint: &Endpoint, addresses: &[IpAddr]) -> Result<Upstream, Refusal> {
        let counted = self.count(&self.net.outward, area, endpoint)?;
        let proxy = self
            .config
            .network
            .settings
            .upstream_proxy
            .as_ref()
            .filter(|_| !self.config.authority.private().contains(endpoint));
        let attempt = |(&address, turn): (&IpAddr, u32)| async move {
            if turn > 0 {
                tokio::time::sleep(HEAD_START * turn).await;
            }
            let address = SocketAddr::new(address, endpoint.port);
            match proxy {
                Some(proxy) => proxy::tunnel(proxy, address).await,
                None => TcpStream::connect(address).await,
            }
        };
        let first_to_answer = async {
            let mut attempts: FuturesUnordered<_> = addresses.iter().zip(0..).map(attempt).collect();
            let mut outcome = Err(io::ErrorKind::HostUnreachable.into());
            while outcome.is_err()
                && let Some(next) = attempts.next().await
            {
                outcome = next;
            }
            outcome
        };
        let stream =
            self.in_time(first_to_answer).await.map_err(|error| self.unreachable(endpoint, error))?;
        stream.set_nodelay(true)?;
        Ok(Upstream { stream, is_http: false, _counted: counted, _stream: None })
    }

    async fn in_time<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let timeout = Duration::from_millis(self.config.limits.connect_timeout_ms);
        tokio::time::timeout(timeout, step).await.unwrap_or_else(|_| {
            Err(io::Error::new(io::ErrorKind::TimedOut, "no answer within connectTimeoutMs"))
        })
    }

    fn count(
        &self,
        open: &Arc<AtomicU64>,
        area: Area,
        endpoint: &Endpoint,
    ) -> Result<ConnectionPermit, Refusal> {
        let (limit, counted) = (self.config.limits.max_connections, ConnectionPermit(open.clone()));
        if open.fetch_add(1, Ordering::Relaxed) >= limit {
            let exceeded =
                Exceeded { what: "the number of open connections", setting: "maxConnections", limit };
            return Err(self.exceed(area, "connect-tcp", &endpoint.to_string(), exceeded));
        }
        Ok(counted)
    }

    /// A guest's client reports little of why a connection failed, so the caller is told.
    fn unreachable(&self, endpoint: &Endpoint, error: io::Error) -> Refusal {
        self.note(format!("could not reach {endpoint}: {}", Escaped(&error)));
        error.into()
    }
}

impl Upstream {
    /// The socket.
    pub fn socket(&self) -> &TcpStream {
        &self.stream
    }
}

impl AsyncRead for Upstream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(task, bytes);
        // On a reused connection the kernel delays its acknowledgements. A server that writes a head and then
        // a body would wait 40 ms for one, which its client does not see on a new connection.
        if self.is_http && read.is_ready() && bytes.filled().len() < SMALL_READ_BYTES {
            _ = rustix::net::sockopt::set_tcp_quickack(&self.stream, true);
        }
        read
    }
}

impl AsyncWrite for Upstream {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match Pin::new(&mut self.stream).poll_write(task, bytes) {
            // A server may answer and close while it is still being sent a body, and that answer must be read.
            Poll::Ready(Err(_)) if self.is_http => Poll::Ready(Ok(bytes.len())),
            written => written,
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
