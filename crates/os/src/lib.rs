//! What Capsule needs from Linux beyond plain files and sockets, and the `unsafe` code for it.

pub mod cgroup;
pub mod descriptors;
pub mod env;
pub mod fuse;
pub mod kernel;
pub mod network;
pub mod open_files;
pub mod paths;
pub mod process;
pub mod seccomp;
pub mod socket;
pub mod stopped;
pub mod tcp_peer;
pub mod threads;
pub mod watch;

/// The static program that runs first in every Linux cell. Its source is in `launcher`.
pub const LAUNCHER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/launcher"));
