//! Limits, floods, crashes and long runs.

pub mod bounds;
pub mod faults;
pub mod floods;
pub mod limits;
pub mod soak;
