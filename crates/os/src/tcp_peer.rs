//! The user at the other end of a loopback TCP connection. `SO_PEERCRED` works only for Unix sockets.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

/// The kernel can skip a row of its table while other sockets are being closed.
const LOOKUP_ATTEMPTS: usize = 3;

/// Returns the user id that owns the client's socket of the connection from `peer` to `local`, or `None` if the
/// kernel no longer has it, as after the client has closed the socket. This blocks.
pub fn find_peer_uid(local: SocketAddr, peer: SocketAddr) -> io::Result<Option<u32>> {
    let map_to_ipv6 = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => SocketAddr::new(ip.to_ipv6_mapped().into(), address.port()),
        IpAddr::V6(_) => address,
    };
    // A dual-stack client is listed among the IPv6 sockets.
    let tables = [("tcp", [peer, local]), ("tcp6", [peer, local].map(map_to_ipv6))];
    for (table, addresses) in tables.iter().cycle().take(tables.len() * LOOKUP_ATTEMPTS) {
        let file = match File::open(format!("/proc/self/net/{table}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        let expected = addresses.map(format_address);
        for row in BufReader::new(file).lines() {
            let row = row?;
            if let [_, source, destination, _, _, _, _, uid, _, inode, ..] =
                Vec::from_iter(row.split_whitespace())[..]
                && expected == [source, destination]
            {
                // A closed socket has no inode, and is listed as root's whoever owned it.
                return Ok(uid.parse::<u32>().ok().filter(|uid| *uid != 0 || inode != "0"));
            }
        }
    }
    Ok(None)
}

/// Formats `address` as `/proc/net/tcp` does: 32-bit words in native byte order, and the port.
fn format_address(address: SocketAddr) -> String {
    let octets = match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let words = octets.as_chunks::<4>().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
    format!("{}:{:04X}", words.collect::<String>(), address.port())
}
