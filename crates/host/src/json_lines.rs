//! Messages between the processes of one state directory, as lines of JSON on a Unix socket.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

/// Returns `None` if the peer has disconnected.
pub(crate) async fn send_message(socket: &mut BufReader<UnixStream>, message: &impl Serialize) -> Option<()> {
    socket.write_all((serde_json::to_string(message).ok()? + "\n").as_bytes()).await.ok()
}

/// Returns `None` if the peer has disconnected, or has sent another type of message.
pub(crate) async fn receive_message<T: DeserializeOwned>(socket: &mut BufReader<UnixStream>) -> Option<T> {
    serde_json::from_str(&socket.lines().next_line().await.ok()??).ok()
}
