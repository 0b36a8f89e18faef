//! The flags of `capsule serve --http`.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use clap::value_parser;

use super::origins;

/// Where an HTTP server listens, and its limits.
#[derive(clap::Args)]
#[group(id = "http-options")]
#[command(next_help_heading = "HTTP", about = None, long_about = None)]
pub struct Options {
    /// Serve Streamable HTTP at /mcp instead, on IP:PORT or a loopback PORT [default: 127.0.0.1:7457]
    #[arg(long, value_name = "ADDR", num_args = 0..=1, default_missing_value = "7457", value_parser = address)]
    pub http: Option<SocketAddr>,
    /// Answer to this host name, besides localhost and IP addresses
    #[arg(long, requires = "http", value_name = "NAME", value_parser = origins::host_name)]
    pub(super) allow_host: Vec<String>,
    /// Answer web pages from this origin, such as https://app.example.com
    #[arg(long, requires = "http", value_name = "ORIGIN", value_parser = origins::origin)]
    pub(super) allow_origin: Vec<String>,
    /// The size of a request's body
    #[arg(long, requires = "http", value_name = "N", default_value_t = 4 << 20, value_parser = value_parser!(u32).range(1..=1 << 30))]
    pub(super) max_body_bytes: u32,
    /// The connections of each principal
    #[arg(long, requires = "http", value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    pub(super) max_connections: u32,
    /// The sessions of each token. One more ends the least recently used idle one
    #[arg(long, requires = "http", value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    pub(super) max_sessions: u32,
    /// How long a client may take to send headers or a body, leave a response unread, or stay idle
    #[arg(long, requires = "http", value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub(super) client_timeout: Duration,
    /// How long the calls under way get to finish after SIGTERM or Ctrl-C
    #[arg(long, requires = "http", value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub(super) drain_timeout: Duration,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
    let loopback = port.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    loopback
        .or(text.parse())
        .map_err(|_| "expected a port, or an address such as 127.0.0.1:7457 or [::1]:7457")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (1..=86_400).contains(seconds));
    seconds.map(Duration::from_secs).ok_or("expected a whole number of seconds from 1 to 86400")
}
