//! Carrying a WebSocket, whose opening request the gate has allowed.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::BodyError;
use super::secret_swap::Swap;
use crate::Broker;
use crate::secrets::Mask;

/// A longer message ends a connection whose messages are read.
const MAX_MESSAGE_BYTES: usize = 8 << 20;

impl Broker {
    /// Its bytes pass as they are, unless the guest has hidden secrets. Then each message is read whole, since
    /// one may hold a placeholder or echo a secret.
    pub(super) async fn carry_websocket(
        self: Arc<Self>,
        swap: Arc<Swap>,
        guest: OnUpgrade,
        server: OnUpgrade,
    ) {
        let _stream = self.begin_stream();
        let carry = async {
            let (mut guest, mut server) = (TokioIo::new(guest.await?), TokioIo::new(server.await?));
            let Some(mask) = &self.masks().hidden else {
                return Ok(tokio::io::copy_bidirectional(&mut guest, &mut server).await.map(drop)?);
            };
            let limit = Some(MAX_MESSAGE_BYTES);
            let config = Some(WebSocketConfig::default().max_message_size(limit).max_frame_size(limit));
            let (mut to_guest, mut from_guest) =
                WebSocketStream::from_raw_socket(guest, Role::Server, config).await.split();
            let (mut to_server, mut from_server) =
                WebSocketStream::from_raw_socket(server, Role::Client, config).await.split();
            let outward = async {
                while let Some(message) = from_guest.next().await {
                    match message? {
                        Message::Text(text) => {
                            let swapped = swap.json(&text)?.map_or(text, Into::into);
                            to_server.send(Message::Text(swapped)).await?;
                        }
                        // The library has answered the ping that this is for.
                        Message::Pong(_) => {}
                        other => to_server.send(other).await?,
                    }
                }
                Ok::<_, BodyError>(())
            };
            let inward = async {
                while let Some(message) = from_server.next().await {
                    let message = match swap.get_token_mask() {
                        Some(token_mask) => masked(&token_mask, message?),
                        None => Some(message?),
                    };
                    if let Some(message) = message.and_then(|message| masked(mask, message)) {
                        to_guest.send(message).await?;
                    }
                }
                Ok(())
            };
            tokio::try_join!(outward, inward).map(drop)
        };
        tokio::select! {
            _ = carry => {}
            _ = self.faulted() => {}
        }
    }
}

fn masked(mask: &Mask, message: Message) -> Option<Message> {
    Some(match message {
        Message::Text(text) => Message::text(mask.text(&text).into_owned()),
        Message::Binary(bytes) => Message::binary(mask.bytes(&bytes)),
        Message::Ping(bytes) => Message::Ping(mask.bytes(&bytes).into()),
        Message::Close(Some(mut frame)) => {
            frame.reason = mask.text(&frame.reason).into_owned().into();
            Message::Close(Some(frame))
        }
        Message::Close(None) => Message::Close(None),
        Message::Pong(_) | Message::Frame(_) => return None,
    })
}
