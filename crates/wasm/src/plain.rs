//! Components built without Capsule's SDK. Their exported functions are their tools.

mod arguments;
mod docs;
mod exports;
mod results;
mod schema;
mod types;

use std::collections::BTreeSet;

use crate::bindings::exports::capsule::guest::tools::Output;
use capsule_broker::Exceeded;
use capsule_cell::{CellError, over};
use capsule_policy::{Escaped, Limits, ToolName};
use serde_json::json;
use wasmtime::Store;
use wasmtime::component::{InstancePre, Val};

use self::docs::Docs;
use self::exports::Function;
use crate::state::State;

/// Longer arguments are converted off the caller's thread.
const SMALL_ARGUMENTS: usize = 16 << 10;

/// The largest integer that every JSON reader keeps exact. Larger ones travel as strings.
const MAX_EXACT: i64 = (1 << 53) - 1;

pub(crate) struct Plain {
    component: InstancePre<State>,
    functions: Vec<Function>,
    docs: Docs,
}

impl Plain {
    /// `bytes` are those that `component` was compiled from.
    pub fn new(component: InstancePre<State>, bytes: &[u8], limits: &Limits) -> wasmtime::Result<Self> {
        let functions = exports::functions(component.component(), limits)?;
        let plain = Self { component, functions, docs: Docs::read(bytes) };
        if plain.tools().next().is_none() {
            let example = plain.functions.iter().find_map(|function| function.size().err());
            wasmtime::bail!(
                "it exports neither capsule:guest/tools@0.1.0 nor a function that can be a tool{}",
                example.map(|why| format!(": {why}")).unwrap_or_default()
            );
        }
        Ok(plain)
    }

    /// Every tool that a manifest may list.
    pub fn tools(&self) -> impl Iterator<Item = &ToolName> {
        self.functions.iter().filter(|function| function.size.is_ok()).map(|function| &function.tool)
    }

    /// The descriptors of the `listed` tools, as JSON. None of the guest runs.
    pub fn describe(&self, listed: &BTreeSet<ToolName>, limits: &Limits) -> Result<String, CellError> {
        let (mut tools, mut bytes) = (Vec::new(), 0);
        for name in listed {
            let function = self.function(name).map_err(CellError::Unavailable)?;
            bytes += function.size().map_err(CellError::Unavailable)?;
            if bytes > limits.max_frame_bytes {
                return Err(Exceeded { what: "the size of its tools' types", ..over::frame(limits) }.into());
            }
            let mut description = self.docs.of(function).map_or_else(|| function.signature(), str::to_owned);
            description.truncate(description.floor_char_boundary(limits.max_description_bytes as usize));
            bytes += description.len() as u64;
            let parameters = schema::of_fields(function.ty.params());
            tools.push(json!({ "name": name, "description": description, "parameters": parameters }));
        }
        Ok(json!({ "tools": tools }).to_string())
    }

    /// Wasmtime charges each `Val` of the result to the store's host-call fuel, which is the frame limit.
    pub async fn call(
        &self,
        store: &mut Store<State>,
        tool: &str,
        arguments: &str,
    ) -> wasmtime::Result<Result<Output, String>> {
        let function = self.function(tool).map_err(wasmtime::Error::msg)?;
        let state = store.data_mut();
        state.starts_in_workspace = true;
        if arguments.len() > SMALL_ARGUMENTS {
            state.blocking_broker().await;
        }
        let frame = over::frame(&state.broker.config().limits);
        let parameters = match arguments::read(&function.ty, arguments, frame.limit) {
            Ok(parameters) => parameters,
            Err(why) => return Ok(Err(format!("invalid arguments: {why}"))),
        };
        let instance = self.component.instantiate_async(&mut *store).await?;
        let callee = instance.get_func(&mut *store, function.index);
        let callee = callee.ok_or_else(|| wasmtime::format_err!("its instance lacks `{tool}`"))?;
        let mut returned = vec![Val::Bool(false); function.ty.results().len()];
        callee.call_async(store, &parameters, &mut returned).await?;
        Ok(results::write(returned.pop(), frame)?)
    }

    fn function(&self, tool: &str) -> Result<&Function, String> {
        self.functions.iter().find(|function| *function.tool == *tool).ok_or_else(|| {
            let offered = self.tools().map(|tool| &**tool).collect::<Vec<_>>().join(", ");
            format!("its manifest lists `{tool}`, but its functions are: {}", Escaped::brief(&offered))
        })
    }
}
