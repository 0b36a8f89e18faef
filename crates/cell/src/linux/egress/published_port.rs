//! Letting the user's browser reach the port on which a server waits for a login.
//!
//! The host's port is open only while the server listens on the same port in its cell. So of several cells
//! of one server, the one that is logging in has it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use capsule_broker::Broker;
use rustix::net::{AddressFamily, SocketType};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use super::{Egress, relay};

/// The kernel tells nobody of a new listener, so it is looked for this often.
const INTERVAL: Duration = Duration::from_millis(200);

pub(super) async fn serve(egress: &Egress, broker: &Arc<Broker>) {
    let Some(port) = broker.config().listen_port.map(u16::from) else { return };
    let (mut open, mut connections) = (None::<TcpListener>, JoinSet::new());
    while broker.live().is_ok() {
        let inner = listener_in_cell(egress, port);
        open = match (inner, open) {
            (None, _) => None,
            (Some(_), None) => broker.bind_port(port).await.ok(),
            (Some(_), open) => open,
        };
        let connection = async { Some((open.as_ref()?.accept().await.ok()?.0, inner?)) };
        tokio::select! {
            Some((connection, inner)) = connection => {
                while connections.try_join_next().is_some() {}
                let family = if inner.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
                if (connections.len() as u64) < broker.config().limits.max_connections
                    && broker.admit_connection(&connection).await.is_ok()
                    && let Ok([socket]) = egress.handshakes.namespace.sockets([(family, SocketType::STREAM, None)])
                {
                    let connect = TcpSocket::from_std_stream(socket.into()).connect(SocketAddr::new(inner, port));
                    connections.spawn(async { connect.await.map(|guest| relay(guest, connection)).ok()?.await; Some(()) });
                }
            }
            () = tokio::time::sleep(INTERVAL) => {}
        }
    }
}

/// The loopback address at which the guest listens on `port`, if it does.
fn listener_in_cell(egress: &Egress, port: u16) -> Option<IpAddr> {
    const LISTENING: &str = "0A";
    let listens = |row: &str| {
        let columns: Vec<_> = row.split_whitespace().collect();
        matches!(columns[..], [_, local, _, LISTENING, ..] if local.ends_with(&format!(":{port:04X}")))
    };
    let tables = [("tcp", Ipv4Addr::LOCALHOST.into()), ("tcp6", Ipv6Addr::LOCALHOST.into())];
    tables.into_iter().find_map(|(table, address)| {
        let rows = std::fs::read_to_string(format!("/proc/{}/net/{table}", egress.init)).ok()?;
        rows.lines().any(listens).then_some(address)
    })
}
