//! `wasi:io` streams over a broker connection. What a guest writes goes straight to the kernel, so
//! it is on its way even if the call returns next.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use capsule_broker::Broker;
use capsule_broker::net::Upstream;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use tokio::io::Interest;
use tokio::sync::Mutex;
use wasmtime_wasi::async_trait;
use wasmtime_wasi::p2::{InputStream, OutputStream, Pollable, StreamError, StreamResult};

/// Little enough that a socket which says it is writable nearly always takes it whole.
pub(super) const WRITE_BYTES: usize = 16 << 10;
const READ_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub(super) struct Link {
    broker: Arc<Broker>,
    connection: Arc<Upstream>,
    /// Held while the rest of a write that the kernel took only in part is being sent.
    sending: Arc<Mutex<()>>,
}

pub(super) struct Reader(pub Link);
pub(super) struct Writer(pub Link);

fn failed(errno: Errno) -> StreamError {
    StreamError::LastOperationFailed(io::Error::from(errno).into())
}

impl Link {
    pub fn new(broker: Arc<Broker>, connection: Upstream) -> Self {
        Self { broker, connection: Arc::new(connection), sending: Arc::default() }
    }

    /// Takes effect after everything that was written before.
    pub fn shut_down(&self, how: Shutdown) {
        let link = self.clone();
        match self.sending.try_lock() {
            Ok(_) => _ = rustix::net::shutdown(self.connection.socket(), how),
            Err(_) => drop(tokio::spawn(async move {
                let _sent = link.sending.lock().await;
                rustix::net::shutdown(link.connection.socket(), how)
            })),
        }
    }

    fn send(&self, bytes: &[u8]) -> Result<usize, Errno> {
        rustix::net::send(self.connection.socket(), bytes, SendFlags::NOSIGNAL)
    }

    fn has_room(&self) -> bool {
        rustix::event::poll(
            &mut [PollFd::new(self.connection.socket(), PollFlags::OUT)],
            Some(&Timespec::default()),
        ) != Ok(0)
    }
}

impl InputStream for Reader {
    fn read(&mut self, size: usize) -> StreamResult<Bytes> {
        let mut bytes = vec![0; size.min(READ_BYTES)];
        match rustix::net::recv(self.0.connection.socket(), &mut bytes[..], RecvFlags::empty()) {
            Ok((0, _)) if size > 0 => return Err(StreamError::Closed),
            Ok((length, _)) => bytes.truncate(length),
            Err(Errno::AGAIN) => bytes.clear(),
            Err(errno) => return Err(failed(errno)),
        }
        Ok(bytes.into())
    }
}

impl OutputStream for Writer {
    fn write(&mut self, mut bytes: Bytes) -> StreamResult<()> {
        let turn = self
            .0
            .sending
            .clone()
            .try_lock_owned()
            .map_err(|_| StreamError::trap("it wrote without permission"))?;
        let _sent = bytes.split_to(
            self.0
                .send(&bytes)
                .or_else(|errno| if errno == Errno::AGAIN { Ok(0) } else { Err(failed(errno)) })?,
        );
        if bytes.is_empty() {
            return Ok(());
        }
        let link = self.0.clone();
        tokio::spawn(async move {
            // A failure here fails the guest's next write too.
            let rest = async {
                while !bytes.is_empty() {
                    let sent = link
                        .connection
                        .socket()
                        .async_io(Interest::WRITABLE, || Ok(link.send(&bytes)?))
                        .await?;
                    bytes = bytes.split_off(sent);
                }
                io::Result::Ok(())
            };
            tokio::select! {
                _ = rest => {}
                _ = link.broker.faulted() => {}
            }
            drop(turn);
        });
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(if self.0.sending.try_lock().is_ok() && self.0.has_room() { WRITE_BYTES } else { 0 })
    }
}

#[async_trait]
impl Pollable for Reader {
    async fn ready(&mut self) {
        let socket = self.0.connection.socket();
        // Polling leaves an error on the socket for the read to report, which peeking would take.
        let has_news = || {
            rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default()))
                != Ok(0)
        };
        _ = socket
            .async_io(Interest::READABLE, || has_news().then_some(()).ok_or(io::ErrorKind::WouldBlock.into()))
            .await;
    }
}

#[async_trait]
impl Pollable for Writer {
    async fn ready(&mut self) {
        drop(self.0.sending.lock().await);
        let has_room = || self.0.has_room().then_some(()).ok_or(io::ErrorKind::WouldBlock.into());
        _ = self.0.connection.socket().async_io(Interest::WRITABLE, has_room).await;
    }
}
