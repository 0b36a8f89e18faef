//! `wasi:io` streams over broker files and over a guest's console. None of them ever has to wait.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use capsule_broker::Refusal;
use capsule_broker::files::File;
use tokio::io::AsyncWrite;
use wasmtime_wasi::async_trait;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{InputStream, OutputStream, Pollable, StreamError, StreamResult};

use capsule_cell::GuestLog;

/// The most that one read or write moves.
pub(super) const CHUNK: usize = 1 << 20;

pub(super) struct FileReader {
    pub file: Arc<File>,
    pub offset: u64,
}

pub(super) struct FileWriter {
    pub file: Arc<File>,
    /// `None` appends.
    pub offset: Option<u64>,
}

#[derive(Clone)]
pub(super) struct Console(pub Arc<GuestLog>);

fn stream_error(refusal: Refusal) -> StreamError {
    match refusal {
        Refusal::Fault(fault) => StreamError::Trap(fault.into()),
        refusal => StreamError::LastOperationFailed(io::Error::from(refusal.errno()).into()),
    }
}

impl InputStream for FileReader {
    fn read(&mut self, size: usize) -> StreamResult<Bytes> {
        let bytes = self.file.read_at(self.offset, size.min(CHUNK)).map_err(stream_error)?;
        if bytes.is_empty() && size > 0 {
            return Err(StreamError::Closed);
        }
        self.offset += bytes.len() as u64;
        Ok(bytes.into())
    }
}

impl OutputStream for FileWriter {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        match &mut self.offset {
            Some(offset) => self.file.write_at(*offset, &bytes).map(|()| *offset += bytes.len() as u64),
            None => self.file.append(&bytes),
        }
        .map_err(stream_error)
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(CHUNK)
    }
}

impl OutputStream for Console {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.0.push(&bytes).map_err(|exceeded| StreamError::Trap(exceeded.into()))
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(CHUNK)
    }
}

macro_rules! always_ready {
    ($($stream:ty),+) => {$(
        #[async_trait]
        impl Pollable for $stream {
            async fn ready(&mut self) {}
        }
    )+};
}
always_ready!(FileReader, FileWriter, Console);

impl StdoutStream for Console {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }
}

impl IsTerminal for Console {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl AsyncWrite for Console {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(self.0.push(bytes).map(|()| bytes.len()).map_err(io::Error::other))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
