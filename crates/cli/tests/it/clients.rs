//! Agents' clients: their configuration files, and DeepSeek Harness.

pub mod connect;
pub mod dozen;
pub mod dsh;
pub mod import;
pub mod imported_names;
pub mod imported_paths;
pub mod imported_restrictions;
pub mod project_sources;
pub mod project_variables;
pub mod remove;
pub mod uninstall;
