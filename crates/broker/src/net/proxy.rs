//! Going through the operator's upstream proxy.

use std::io;
use std::net::SocketAddr;

use base64::prelude::*;
use capsule_policy::Proxy;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_ANSWER_BYTES: usize = 16 << 10;

/// The proxy is given the address that was checked, not a name that it might resolve differently.
pub(super) async fn tunnel(proxy: &Proxy, to: SocketAddr) -> io::Result<TcpStream> {
    let failed = |why: &dyn std::fmt::Display| {
        io::Error::other(format!("the upstream proxy {} failed: {why}", proxy.endpoint))
    };
    let mut stream = TcpStream::connect(proxy.endpoint.to_string()).await.map_err(|error| failed(&error))?;
    let login = proxy
        .credentials
        .as_ref()
        .map(|login| format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login)));
    stream
        .write_all(
            format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{}\r\n", login.unwrap_or_default()).as_bytes(),
        )
        .await?;

    // A byte at a time, since what follows the answer already belongs to the tunnel.
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n\r\n") && answer.len() < MAX_ANSWER_BYTES {
        answer.push(stream.read_u8().await.map_err(|error| failed(&error))?);
    }
    let answer = String::from_utf8_lossy(&answer);
    match answer.split(' ').nth(1) {
        Some(status) if status.starts_with('2') && answer.ends_with("\r\n\r\n") => Ok(stream),
        _ => Err(failed(&answer.lines().next().unwrap_or_default())),
    }
}
