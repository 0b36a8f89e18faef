//! What the tests share: a scratch installation, guests, clients and servers.

pub mod guests;
pub mod http_server;
pub mod keyring;
pub mod processes;
pub mod python_server;
pub mod registry;
pub mod remote;
pub mod session;
pub mod shell_server;
pub mod site;
pub mod terminal;
pub mod world;
