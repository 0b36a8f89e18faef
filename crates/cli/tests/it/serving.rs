//! `capsule serve`, over standard streams and HTTP.

pub mod conformance;
pub mod http;
pub mod mcp;
pub mod results;
pub mod stdio;
