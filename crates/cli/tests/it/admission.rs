//! Approving, installing and changing capsules.

pub mod approval_fields;
pub mod capsule_json;
pub mod consent;
pub mod leases;
pub mod operator;
pub mod released;
pub mod verifying;
