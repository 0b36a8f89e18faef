//! Finding a component's functions, and naming a tool for each.

use std::collections::{HashMap, HashSet};

use capsule_policy::{Limits, ToolName};
use wasmtime::component::types::{ComponentFunc, ComponentItem};
use wasmtime::component::{Component, ComponentExportIndex};
use wasmtime::ensure;

use super::types::{self, Unsupported};

const MAX_FUNCTIONS: usize = 1024;
const MAX_NAME_BYTES: usize = 1024;
/// How much of a tool's 64 characters is left beside `_` and a number up to [`MAX_FUNCTIONS`].
const NUMBERED_STEM: usize = 59;

pub(super) struct Function {
    pub tool: ToolName,
    pub export: Export,
    pub index: ComponentExportIndex,
    pub ty: ComponentFunc,
    /// Nothing may expand the function's types unless this is `Ok`.
    pub size: Result<u64, Unsupported>,
}

/// A function's name in the component.
pub(super) struct Export {
    /// As in `wasi:cli/run@0.2.0`.
    pub interface: Option<String>,
    pub name: String,
}

impl Function {
    /// About how many bytes its types take when written out, or why it is no tool.
    pub fn size(&self) -> Result<u64, String> {
        self.size.map_err(|why| format!("`{}` {why}", self.tool))
    }

    pub fn signature(&self) -> String {
        let Export { interface, name } = &self.export;
        let within = interface.as_ref().map(|interface| format!("{interface}#")).unwrap_or_default();
        format!("{within}{name}: {}", types::signature(&self.ty))
    }
}

impl Export {
    /// The interface's own name, without its package and version.
    pub fn short_interface(&self) -> Option<&str> {
        self.interface.as_deref()?.split('@').next()?.rsplit('/').next()
    }

    /// Entry points for other hosts, the members of resources, and what toolchains leave behind
    /// from taking a snapshot.
    fn is_internal(interface: Option<&str>, name: &str) -> bool {
        name.starts_with('[')
            || interface.is_some_and(|interface| interface.starts_with("wasi:"))
            || matches!((interface, name), (Some("exports"), "init") | (None, "wizer-initialize"))
    }
}

/// The functions at the top level and in each exported interface.
pub(super) fn functions(component: &Component, limits: &Limits) -> wasmtime::Result<Vec<Function>> {
    let engine = component.engine();
    let mut found = Vec::new();
    let mut consider = |interface: Option<&str>, name: &str, item| {
        let ComponentItem::ComponentFunc(ty) = item else { return Ok(()) };
        if Export::is_internal(interface, name) {
            return Ok(());
        }
        ensure!(found.len() < MAX_FUNCTIONS, "it exports more than {MAX_FUNCTIONS} functions");
        let length = interface.map_or(0, str::len) + name.len();
        ensure!(length <= MAX_NAME_BYTES, "the name of one of its functions is over {MAX_NAME_BYTES} bytes");
        let within = interface.and_then(|interface| component.get_export_index(None, interface));
        if let Some(index) = component.get_export_index(within.as_ref(), name) {
            found.push((
                Export { interface: interface.map(str::to_owned), name: name.to_owned() },
                index,
                ty,
            ));
        }
        Ok(())
    };
    for (outer, export) in component.component_type().exports(engine) {
        match export.ty {
            ComponentItem::ComponentInstance(interface) => interface
                .exports(engine)
                .try_for_each(|(name, export)| consider(Some(outer), name, export.ty))?,
            item => consider(None, outer, item)?,
        }
    }
    let tools = tool_names(found.iter().map(|(export, ..)| export));
    let function = |((export, index, ty), tool): (_, String)| {
        Ok(Function { tool: tool.parse()?, export, index, size: types::measure(&ty, limits), ty })
    };
    found.into_iter().zip(tools).map(function).collect()
}

/// A function keeps its name if it is alone with it. Otherwise its interface goes in front, and a
/// number settles what is still taken or too long. WIT names have no `_`, so the forms stay apart.
fn tool_names<'a>(exports: impl Iterator<Item = &'a Export> + Clone) -> Vec<String> {
    let mut uses = HashMap::<&str, usize>::new();
    exports.clone().for_each(|export| *uses.entry(&export.name).or_default() += 1);
    let mut taken = HashSet::new();
    let name = |export: &Export| {
        let wanted = match export.short_interface() {
            Some(interface) if uses[&*export.name] > 1 => format!("{interface}_{}", export.name),
            _ => export.name.clone(),
        };
        let stem = &wanted[..wanted.floor_char_boundary(NUMBERED_STEM)];
        let (mut name, mut number) = (wanted.clone(), 1);
        while name.len() > 64 || !taken.insert(name.clone()) {
            number += 1;
            name = format!("{stem}_{number}");
        }
        name
    };
    exports.map(name).collect()
}
