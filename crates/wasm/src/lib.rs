//! The WebAssembly engine: a new instance of a Wasmtime component for each call.

mod bindings;
mod cache;
mod compile;
mod config;
mod engine;
mod guest;
mod plain;
mod state;
mod ticker;

pub use compile::{COMPILE_COMMAND, Compiler, compile_worker};
pub use engine::Engine;
pub use guest::WasmGuest;
