//! Unmodified MCP servers.

mod archives;
pub mod cells;
pub mod fidelity;
mod installing;
mod issued_tokens;
mod listen_port;
mod network;
mod packages;
mod process_arguments;
mod programs;
pub mod proxy;
pub mod reference;
pub mod remote;
pub mod source_names;
mod token_storage;
