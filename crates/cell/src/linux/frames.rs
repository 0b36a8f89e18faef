//! Length-prefixed JSON: four bytes of big-endian length, then that many bytes.

use std::io;

use bytes::{BufMut, BytesMut};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

pub(crate) struct Frames {
    socket: UnixStream,
    codec: LengthDelimitedCodec,
    received: BytesMut,
    unsent: BytesMut,
}

#[derive(Debug)]
pub(crate) enum FrameError {
    /// The other side closed the channel between frames.
    Closed,
    /// It closed the channel in the middle of one.
    Truncated,
    /// A frame announced more than the limit. None of it is buffered.
    TooLarge,
}

impl Frames {
    pub fn new(socket: UnixStream, limit: u64) -> Self {
        // The header stays in `received`, so that a frame which is cut off just after it shows as truncated.
        let codec = LengthDelimitedCodec::builder()
            .max_frame_length(limit as usize)
            .length_adjustment(4)
            .num_skip(0)
            .new_codec();
        Self { socket, codec, received: BytesMut::with_capacity(4096), unsent: BytesMut::new() }
    }

    /// Queues a message, which [`Self::step`] sends.
    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        self.unsent.put_u32(json.len().try_into().map_err(io::Error::other)?);
        self.unsent.extend_from_slice(&json);
        Ok(())
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Returns a frame, or `None` once all that was queued is sent. Reading goes on while sending,
    /// or two sides that both write a long frame would wait for each other. Cancelling loses nothing.
    pub async fn step(&mut self, may_read: bool) -> Result<Option<BytesMut>, FrameError> {
        let (mut reader, mut writer) = self.socket.split();
        let read = async {
            loop {
                if let Some(mut frame) =
                    self.codec.decode(&mut self.received).map_err(|_| FrameError::TooLarge)?
                {
                    return Ok(Some(frame.split_off(4)));
                }
                if !matches!(reader.read_buf(&mut self.received).await, Ok(1..)) {
                    return Err(if self.received.is_empty() {
                        FrameError::Closed
                    } else {
                        FrameError::Truncated
                    });
                }
            }
        };
        let must_send = !self.unsent.is_empty();
        tokio::select! {
            biased;
            // If the peer is gone, what it sent before it went is still to be read.
            _ = writer.write_all_buf(&mut self.unsent), if must_send => self.unsent.clear(),
            frame = read, if may_read => return frame,
            else => std::future::pending().await,
        }
        Ok(None)
    }

    /// Sends what is queued, and waits for a frame.
    pub async fn receive(&mut self) -> Result<BytesMut, FrameError> {
        loop {
            if let Some(frame) = self.step(true).await? {
                return Ok(frame);
            }
        }
    }
}
