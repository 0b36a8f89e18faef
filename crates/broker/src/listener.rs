//! `net_bind`: the host binds where the policy says, and the guest only accepts.

use std::io::{self};
use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use capsule_os::socket::ExclusiveSocket;
use capsule_os::tcp_peer::find_peer_uid;
use capsule_policy::gate::Operation;
use capsule_policy::{Denial, Kind};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio_util::either::Either;

use crate::audit::Area;
use crate::bus::inbox::{Accepted, Inbox, Input, InputSource, Listening, Stream};
use crate::call_scope::Report;
use crate::{Broker, Refusal};

const CHUNK_BYTES: usize = 64 << 10;

/// How long accepting pauses when the host is short of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

impl Broker {
    /// Opens the capsule's listener for the rest of the call. Connections arrive in its inbox.
    pub async fn listen(self: &Arc<Self>) -> Result<u64, Refusal> {
        let (port, path) = (self.config.listen_port, &self.config.stores.socket);
        let (operation, address) = match port {
            Some(port) => ("bind-tcp", format!("127.0.0.1:{port}")),
            None => ("bind-unix", path.display().to_string()),
        };
        self.authorize(Area::Net, operation, &address, Operation::Accept)?;
        let bound = match port {
            Some(port) => TcpListener::bind((Ipv4Addr::LOCALHOST, port.get()))
                .await
                .map(|tcp| (None, Either::Right(tcp))),
            None => ExclusiveSocket::bind(path).map(|(own, unix)| (Some(own), Either::Left(unix))),
        };
        let (socket, listener) =
            bound.inspect_err(|error| self.note(format!("could not listen at {address}: {error}")))?;
        let (mut accepting, room) =
            (JoinSet::new(), Semaphore::new(self.config.limits.max_connections as usize));
        accepting.spawn(accept(Arc::downgrade(self), listener, address.clone(), room.into()));
        let opened = self
            .inbox()
            .open(|_| InputSource::Listener(Listening { _accepting: accepting, _socket: socket }));
        opened.map_err(|exceeded| self.exceed(Area::Net, operation, &address, exceeded))
    }

    /// Opens `port` of the host's loopback, for a server that listens on it in its cell.
    pub async fn bind_port(&self, port: u16) -> Result<TcpListener, Refusal> {
        let address = format!("127.0.0.1:{port}");
        self.check(Area::Net, "bind-tcp", Operation::Accept)?;
        let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener =
            bound.inspect_err(|error| self.note(format!("could not listen at {address}: {error}")))?;
        self.allow(Area::Net, "bind-tcp", &address)?;
        Ok(listener)
    }

    /// Lets a connection to that port through.
    pub async fn admit_connection(&self, stream: &TcpStream) -> Result<(), Refusal> {
        self.check_peer_user(stream).await?;
        self.authorize(Area::Net, "accept", &stream.local_addr()?.to_string(), Operation::Accept)
    }

    /// Fails unless the client of `stream` runs as this user or as root, who can also reach the Unix socket.
    async fn check_peer_user(&self, stream: &TcpStream) -> Result<(), Refusal> {
        let (local, peer) = (stream.local_addr()?, stream.peer_addr()?);
        let lookup = tokio::task::spawn_blocking(move || find_peer_uid(local, peer));
        let reason = match lookup.await.map_err(io::Error::from).flatten()? {
            Some(uid) if uid == 0 || uid == rustix::process::geteuid().as_raw() => return Ok(()),
            Some(_) => "the client runs as another user of this machine",
            None => "the client closed its socket before its user could be identified",
        };
        // These do not count toward `maxDenials`, or another user could stop the cell.
        Err(self.deny_reporting(
            Report::OnFailure,
            Area::Net,
            "accept",
            Denial::never(Kind::NetBind, local, reason),
        ))
    }

    /// Writes to an accepted connection. One that takes nothing for too long is closed, so that it
    /// does not hold up the others.
    pub async fn send(&self, id: u64, bytes: &[u8]) -> Result<(), Refusal> {
        self.live()?;
        let writer = self.inbox().with(id, |source| match source {
            InputSource::Accepted(connection) => Some(connection.writer.clone()),
            _ => None,
        })?;
        let timeout = Duration::from_millis(self.config.limits.connect_timeout_ms);
        let sent = tokio::time::timeout(timeout, async { writer.lock().await.write_all(bytes).await }).await;
        Ok(sent.map_err(io::Error::from).inspect_err(|_| self.inbox().close(id))??)
    }

    fn adopt(&self, stream: Stream, address: &str, counted: OwnedSemaphorePermit) -> Result<(), Refusal> {
        self.authorize(Area::Net, "accept", address, Operation::Accept)?;
        let (inbox, (reader, writer)) = (self.inbox(), tokio::io::split(stream));
        let opened = inbox.open(|id| {
            let mut reading = JoinSet::new();
            reading.spawn(read(Arc::downgrade(inbox), id, reader));
            InputSource::Accepted(Accepted {
                writer: Arc::new(writer.into()),
                _reading: reading,
                _counted: counted,
            })
        });
        opened.map(drop).map_err(|exceeded| self.exceed(Area::Net, "accept", address, exceeded))
    }
}

/// Past `room`, connections wait in the kernel's queue.
async fn accept(
    broker: Weak<Broker>,
    listener: Either<UnixListener, TcpListener>,
    address: String,
    room: Arc<Semaphore>,
) {
    while let Ok(counted) = room.clone().acquire_owned().await {
        let stream = match &listener {
            Either::Left(unix) => unix.accept().await.map(|(stream, _)| Either::Left(stream)),
            Either::Right(tcp) => tcp
                .accept()
                .await
                .and_then(|(stream, _)| stream.set_nodelay(true).map(|()| Either::Right(stream))),
        };
        match (stream, broker.upgrade()) {
            // A refusal is recorded, and closes the connection.
            (Ok(Either::Right(tcp)), Some(broker)) => {
                if broker.check_peer_user(&tcp).await.is_ok() {
                    drop(broker.adopt(Either::Right(tcp), &address, counted));
                }
            }
            (Ok(stream), Some(broker)) => drop(broker.adopt(stream, &address, counted)),
            (Err(_), Some(_)) => tokio::time::sleep(ACCEPT_PAUSE).await,
            (_, None) => return,
        }
    }
}

async fn read(inbox: Weak<Inbox>, id: u64, mut reader: ReadHalf<Stream>) {
    let push = |input, permit| inbox.upgrade().map(|inbox| inbox.push(id, input, permit));
    let (turn, mut bytes) = (Arc::new(Semaphore::new(1)), vec![0; CHUNK_BYTES]);
    push(Input::Connected, None);
    while let Ok(permit) = turn.clone().acquire_owned().await
        && let Ok(length @ 1..) = reader.read(&mut bytes).await
    {
        push(Input::Data(bytes[..length].to_vec()), Some(permit));
    }
    push(Input::Ended, None);
}
