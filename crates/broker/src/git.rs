//! Reading git repositories on the host, without running git.

pub(crate) mod config;
pub(crate) mod reftable;
pub(crate) mod repository;
