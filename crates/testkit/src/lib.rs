//! What the tests of several crates share.

#![expect(missing_docs, reason = "only tests use this")]

pub mod fuzzing;
#[cfg(feature = "rig")]
mod rig;

#[cfg(feature = "rig")]
pub use rig::Rig;
