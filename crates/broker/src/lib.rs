//! The broker: host code that performs an effect after the gate allows it, and audits it.
//!
//! A [`Broker`] serves one cell. Every engine reaches the outside world through it, so each rule
//! is written here once and the engines only translate.

mod asking;
mod attributes;
pub mod audit;
mod broker;
pub mod bus;
mod call_scope;
mod cell_state;
mod commands;
mod config;
mod content_scanner;
mod database;
mod events;
pub mod files;
mod git;
pub mod identity;
pub mod kv;
mod listener;
mod location;
pub mod net;
mod note;
pub mod programs;
mod protection_index;
mod question;
mod reason;
mod refusal;
mod secrets;
mod tls;

pub use broker::{Broker, Services};
pub use call_scope::CallScope;
pub use config::{CapsuleConfig, StorePaths};
pub use content_scanner::ContentScanner;
pub use database::Databases;
pub use note::FailureNote;
pub use protection_index::ProtectionIndex;
pub use question::{Answer, Asker};
pub use reason::{CallReason, ProgressSink, ProgressUpdate};
pub use refusal::{Exceeded, Fault, Refusal};
pub use secrets::{Cipher, Secret, SecretRule, placeholder};
pub use tls::{Network, system_roots};
