//! Capsule from the outside: the real program, real guests and real clients, on files that each
//! test makes for itself.

#![allow(clippy::disallowed_methods, reason = "tests start real programs")]

mod admission;
mod authoring;
mod capabilities;
mod clients;
mod isolation;
mod operating;
mod robustness;
mod servers;
mod serving;
mod support;
