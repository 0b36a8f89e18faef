//! What a tool or a hook returns, and a call's progress.

use std::any::Any;

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::bindings::exports::capsule::guest::tools::Output;

/// A result in several parts.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Content {
    /// MCP content blocks.
    pub content: Vec<Value>,
    /// The same result for programs to read: a JSON object.
    #[serde(rename = "structuredContent")]
    pub structured: Option<Value>,
}

impl Content {
    /// Adds text.
    #[must_use]
    pub fn text(mut self, text: &str) -> Self {
        self.content.push(json!({ "type": "text", "text": text }));
        self
    }

    /// Adds an image, of a type such as `image/png`.
    #[must_use]
    pub fn image(mut self, bytes: &[u8], mime_type: &str) -> Self {
        self.content
            .push(json!({ "type": "image", "data": BASE64_STANDARD.encode(bytes), "mimeType": mime_type }));
        self
    }
}

/// What a prompt hook is given.
#[derive(Debug, Clone, Deserialize)]
pub struct Turn {
    /// The user's message, or nothing if there is none yet.
    pub prompt: String,
    /// Whose turn it is.
    pub principal: String,
}

/// What a prompt hook adds. All but the first needs `allow_prompt_injection`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Additions {
    /// For before the user's message.
    pub prepend_context: Option<String>,
    /// In place of the agent's own system prompt.
    pub system_prompt: Option<String>,
    /// For the start of the system prompt.
    pub prepend_system_context: Option<String>,
    /// For its end.
    pub append_system_context: Option<String>,
}

/// Tells the caller how far the call has got.
pub fn progress(done: f64, total: Option<f64>, message: Option<&str>) -> std::io::Result<()> {
    crate::host::request(json!({ "op": "progress", "done": done, "total": total, "message": message }))
}

pub(crate) fn output<T: Serialize + 'static>(mut value: T) -> Result<Output, String> {
    let any = &mut value as &mut dyn Any;
    if let Some(text) = any.downcast_mut::<String>() {
        return Ok(Output::Text(std::mem::take(text)));
    }
    let wrap = if any.is::<Content>() { Output::Content } else { Output::Json };
    serde_json::to_string(&value).map(wrap).map_err(|error| error.to_string())
}
