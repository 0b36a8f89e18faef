//! What keeps a guest from the host, and one principal from another.

pub mod boundaries;
pub mod containment;
pub mod node;
pub mod principals;
pub mod programs;
pub mod workloads;
