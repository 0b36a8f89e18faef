//! Why a cell runs, and who is told how it is going.

use std::sync::Arc;

use serde::Deserialize;

use crate::bus::EventChain;

/// How far a call has got, in its guest's words.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct ProgressUpdate {
    /// How much is done.
    pub done: f64,
    /// Out of how much, if that is known.
    pub total: Option<f64>,
    /// What it is doing.
    pub message: Option<String>,
}

/// A function that receives a call's progress. A guest decides how often, so it must neither block nor keep
/// them all.
pub type ProgressSink = Arc<dyn Fn(ProgressUpdate) + Send + Sync>;

/// Why a cell runs.
#[derive(Clone)]
pub enum CallReason {
    /// A tool or a hook was called. Its progress goes to the sink, if there is one.
    Tool(Option<ProgressSink>),
    /// An event is being handled.
    Event(EventChain),
    /// It is its capsule's uplink.
    Uplink,
}

impl CallReason {
    /// Where the call's progress goes.
    pub fn progress(&self) -> Option<&ProgressSink> {
        if let Self::Tool(sink) = self { sink.as_ref() } else { None }
    }

    /// Whether the cell is its capsule's uplink.
    pub fn is_uplink(&self) -> bool {
        matches!(self, Self::Uplink)
    }
}
