//! What every engine is given for one call.

use std::sync::Arc;

use capsule_policy::Descriptors;
use serde_json::value::RawValue;
use tokio::sync::OwnedSemaphorePermit;

/// A permit to run one call, which counts against its capsule's concurrency limit. The cell holds it until
/// nothing of the guest is left.
pub type Slot = OwnedSemaphorePermit;

/// One call of one tool.
pub struct Call<'a> {
    /// The call's turn to run.
    pub slot: Slot,
    /// The tool, by the guest's own name for it, or `handler:NAME`, `hook:prompt` or `uplink:run`.
    pub tool: &'a str,
    /// Its arguments, already checked against its schema.
    pub arguments: &'a RawValue,
    /// What the operator approved. A guest that can tell one start from another is held to it again.
    pub pinned: &'a Descriptors,
}

/// A function that shows a line about slow work, until the value that it returns is dropped.
pub type Progress = Arc<dyn Fn(&str) -> Box<dyn Send> + Send + Sync>;
