//! Tools and their results.

use std::borrow::Cow;
use std::sync::Arc;

use capsule_host::json::JsonObject;
use capsule_host::policy::Escaped;
use capsule_host::{Active, CallError, Caller, Content, Effects, Tool};
use serde_json::{Map, Value, json};

use super::peer::Outcome;
use super::{Handler, Selection};

/// A larger JSON result is sent as text alone, unless its tool has an output schema.
pub const MAX_STRUCTURED_BYTES: usize = 1 << 20;

pub fn listing(selection: &Selection, capsules: &[Arc<Active>], is_stateless: bool) -> Vec<Value> {
    let keeps_original_names = selection.get_imported_capsule().is_some();
    let describe = |tool: Tool| {
        let name: &str = if keeps_original_names { get_original_name(&tool) } else { tool.name() };
        listed(&tool, name, is_stateless)
    };
    capsules.iter().flat_map(|capsule| capsule.offered_tools()).map(describe).collect()
}

/// Returns the name that `tool`'s server gives it, unless that has a character that an operator could not see.
fn get_original_name(tool: &Tool) -> &str {
    let descriptor = tool.descriptor();
    descriptor
        .own_name
        .as_deref()
        .filter(|name| Escaped(name).to_string() == *name)
        .unwrap_or(&descriptor.name)
}

fn listed(tool: &Tool, name: &str, is_stateless: bool) -> Value {
    let own = tool.published();
    // In the earlier era a client refuses the whole list if a result is not to be an object.
    let output_schema = own
        .output_schema
        .as_ref()
        .filter(|schema| is_stateless || schema.get("type") == Some(&json!("object")));
    let fields = [
        ("name", json!(name)),
        ("title", json!(own.title)),
        ("description", json!(own.description)),
        ("inputSchema", json!(own.parameters)),
        ("outputSchema", json!(output_schema)),
    ];
    let fields =
        fields.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.to_owned(), value));
    let mut listed: Map<_, _> = fields.chain(own.extra.clone()).collect();
    if let Some(hints) = Some(annotations(tool)).filter(|hints| !hints.is_empty()) {
        listed.insert("annotations".into(), hints.into());
    }
    listed.into()
}

/// A server's own hints, except where its grants prove a tool harmless. Any other guest's come from its grants alone.
fn annotations(tool: &Tool) -> Map<String, Value> {
    let Effects { read_only, open_world } = tool.capsule().effects();
    let own = tool.published().extra.get("annotations").and_then(Value::as_object);
    let (mut hints, has_own) =
        (own.cloned().unwrap_or_default(), tool.capsule().manifest().runtime.is_session());
    if read_only || !has_own {
        hints.extend([
            ("readOnlyHint".into(), read_only.into()),
            ("destructiveHint".into(), (!read_only).into()),
        ]);
    }
    if !open_world || !has_own {
        hints.insert("openWorldHint".into(), open_world.into());
    }
    hints
}

impl Handler {
    /// The tool of this name, if this connection is offered it.
    pub(super) fn tool(&self, name: &str) -> Option<Tool> {
        let catalog = self.served.host.catalog().ok()?;
        catalog
            .tool(&self.caller, &self.get_catalog_name(name)?)
            .ok()
            .filter(|tool| !self.is_left_out(tool))
            .cloned()
    }

    pub(super) async fn call(&self, caller: &Caller, name: &str, arguments: JsonObject) -> Outcome {
        let host = &self.served.host;
        let refuse = |reason: &str| {
            host.state().record_refused_request(Some(caller.principal()), name, reason);
            CallError::UnknownTool { name: name.into(), hint: "see `tools/list`".into() }
                .into_mcp()
                .map(Content::into_json)
        };
        let Some(catalog_name) = self.get_catalog_name(name) else {
            return refuse("the imported entry has no tool of this name");
        };
        let find = || host.catalog().ok()?.tool(caller, &catalog_name).ok().cloned();
        if find().is_some_and(|tool| self.is_left_out(&tool)) {
            let reason = match *self.served.selection {
                Selection::All { .. } => "its capsule is served by its imported entry",
                _ => "its capsule is left out by --only",
            };
            return refuse(reason);
        }
        let reply = host.calls().call(caller, &catalog_name, arguments).await;
        let result = reply
            .map(|reply| reply.for_model(MAX_STRUCTURED_BYTES))
            .or_else(CallError::into_mcp)?
            .into_json();
        self.note_links(&result, || Some(find()?.capsule().manifest().name.clone()));
        Ok(result)
    }

    fn is_left_out(&self, tool: &Tool) -> bool {
        !self.served.selection.contains(&tool.capsule().manifest().name)
    }

    /// Returns the catalog's name for the tool that this server offers as `name`, or `None` if an imported entry has no
    /// such tool.
    fn get_catalog_name<'a>(&self, name: &'a str) -> Option<Cow<'a, str>> {
        if let Some(capsule_name) = self.served.selection.get_imported_capsule()
            && let Ok(catalog) = self.served.host.catalog()
            && let Ok(capsule) = catalog.capsule(capsule_name)
        {
            let tool = capsule.tools().find(|tool| get_original_name(tool) == name)?;
            return Some(tool.name().to_string().into());
        }
        Some(name.into())
    }
}
