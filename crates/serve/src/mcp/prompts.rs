//! Prompts that a user can pick: static sections, what hooks return, and MCP servers' own.

use std::sync::Arc;

use capsule_host::json::{JsonObject, RpcError};
use capsule_host::policy::ServerPrompt;
use capsule_host::{Active, Caller, Prompt, ServerRequest};
use serde_json::{Value, json};

use super::handler::internal;
use super::peer::Outcome;
use super::{Handler, Selection};

/// No section's name starts like these.
const CONTEXT: &str = "_context";
const SYSTEM: &str = "_system";
const ARGUMENT: &str = "message";

pub fn listing(selection: &Selection, capsules: &[Arc<Active>]) -> Vec<Value> {
    let mut all = Vec::new();
    if capsules.iter().any(|capsule| capsule.manifest().contributes.prompt_hook) {
        let arguments = json!([{ "name": ARGUMENT, "description": "The user's message", "required": false }]);
        let hooked = [
            (CONTEXT, "The context that capsules add before a message"),
            (SYSTEM, "All that capsules add to the system prompt"),
        ];
        all.extend(
            hooked.map(|(name, text)| json!({ "name": name, "description": text, "arguments": arguments })),
        );
    }
    for capsule in capsules {
        let prefix_length = selection.get_omitted_prefix(capsule).len();
        let text = format!("Guidance from the capsule {}", capsule.manifest().name);
        all.extend(
            capsule
                .prompt_sections()
                .iter()
                .map(|section| json!({ "name": &section.name[prefix_length..], "description": text })),
        );
        all.extend(capsule.prompts().map(|(name, prompt)| {
            json!(ServerPrompt { name: name[prefix_length..].to_owned(), ..prompt.clone() })
        }));
    }
    all
}

impl Handler {
    pub(super) async fn prompt(&self, message: &str) -> Result<Prompt, RpcError> {
        self.served
            .host
            .calls()
            .prompt_from(&self.caller, &self.capsules().await?, message)
            .await
            .map_err(internal)
    }

    pub(super) async fn get(&self, caller: &Caller, name: &str, arguments: &JsonObject) -> Outcome {
        let message: String = arguments.get(ARGUMENT).unwrap_or_default();
        let text = match name {
            CONTEXT => self.prompt(&message).await?.prepend_context,
            SYSTEM => self.prompt(&message).await?.system_text(),
            name => {
                let capsules = self.capsules().await?;
                // Only a server of a single capsule omits a prefix.
                let prefix =
                    capsules.first().map(|capsule| self.served.selection.get_omitted_prefix(capsule));
                let name = &*format!("{}{name}", prefix.unwrap_or_default());
                for capsule in &capsules {
                    if let Some((_, prompt)) = capsule.prompts().find(|(published, _)| published == name) {
                        return self
                            .ask(caller, capsule, ServerRequest::Prompt { name: &prompt.name, arguments })
                            .await;
                    }
                }
                let mut sections = capsules.iter().flat_map(|capsule| capsule.prompt_sections());
                let unknown = || RpcError::new(RpcError::INVALID_PARAMS, "there is no prompt of that name");
                sections.find(|section| *section.name == *name).ok_or_else(unknown)?.text.clone()
            }
        };
        let message = (!text.is_empty())
            .then(|| json!({ "role": "user", "content": { "type": "text", "text": text } }));
        Ok(JsonObject::of(&json!({ "messages": Vec::from_iter(message) })))
    }
}
