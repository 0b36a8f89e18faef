//! Measuring a function's types, and writing them as WIT does.

use capsule_broker::Exceeded;
use capsule_policy::Limits;
use wasmtime::component::Type;
use wasmtime::component::types::ComponentFunc;

/// What a type or a name is taken to add to a schema, beside the name's own bytes.
const NODE_BYTES: u64 = 32;

/// Why a function is no tool.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub(super) enum Unsupported {
    #[error("uses a resource, future or stream, which JSON cannot carry")]
    Handle,
    #[error("has types that are too large: {0}")]
    Large(Exceeded),
}

/// About how many bytes the types of `function` take when written out. A few that each use the next
/// twice make that vast, so the walk stops at the limits and copies nothing.
pub(super) fn measure(function: &ComponentFunc, limits: &Limits) -> Result<u64, Unsupported> {
    let mut walk = Walk { limits, nodes: 0, bytes: 0 };
    function.params().try_for_each(|(name, ty)| walk.member(name, Some(ty), 1))?;
    function.results().try_for_each(|ty| walk.member("", Some(ty), 1))?;
    Ok(walk.bytes)
}

struct Walk<'a> {
    limits: &'a Limits,
    nodes: u64,
    bytes: u64,
}

impl Walk<'_> {
    fn member(&mut self, name: &str, ty: Option<Type>, depth: u64) -> Result<(), Unsupported> {
        self.nodes += 1;
        self.bytes += NODE_BYTES + name.len() as u64;
        for (size, what, setting, limit) in [
            (self.nodes, "their number", "maxJsonNodes", self.limits.max_json_nodes),
            (self.bytes, "their size", "maxFrameBytes", self.limits.max_frame_bytes),
            (depth, "their depth", "maxJsonDepth", self.limits.max_json_depth),
        ] {
            if size > limit {
                return Err(Unsupported::Large(Exceeded { what, setting, limit }));
            }
        }
        let Some(ty) = ty else { return Ok(()) };
        let mut inner = |name: &str, ty| self.member(name, ty, depth + 1);
        match ty {
            Type::List(list) => inner("", Some(list.ty())),
            Type::Option(option) => inner("", Some(option.ty())),
            Type::Result(result) => inner("", result.ok()).and_then(|()| inner("", result.err())),
            Type::Tuple(tuple) => tuple.types().try_for_each(|ty| inner("", Some(ty))),
            Type::Record(record) => record.fields().try_for_each(|field| inner(field.name, Some(field.ty))),
            Type::Variant(variant) => variant.cases().try_for_each(|case| inner(case.name, case.ty)),
            Type::Enum(cases) => cases.names().try_for_each(|name| inner(name, None)),
            Type::Flags(flags) => flags.names().try_for_each(|name| inner(name, None)),
            other => primitive(&other).map(drop).ok_or(Unsupported::Handle),
        }
    }
}

fn primitive(ty: &Type) -> Option<&'static str> {
    Some(match ty {
        Type::Bool => "bool",
        Type::S8 => "s8",
        Type::U8 => "u8",
        Type::S16 => "s16",
        Type::U16 => "u16",
        Type::S32 => "s32",
        Type::U32 => "u32",
        Type::S64 => "s64",
        Type::U64 => "u64",
        Type::Float32 => "f32",
        Type::Float64 => "f64",
        Type::Char => "char",
        Type::String => "string",
        _ => return None,
    })
}

/// A compiled component has no names for its types, so each is spelled out.
pub(super) fn signature(function: &ComponentFunc) -> String {
    let parameters = commas(function.params().map(|(name, ty)| format!("{name}: {}", spell(ty))));
    let result: String = function.results().map(|ty| format!(" -> {}", spell(ty))).collect();
    format!("func({parameters}){result}")
}

fn spell(ty: Type) -> String {
    match ty {
        Type::List(list) => format!("list<{}>", spell(list.ty())),
        Type::Option(option) => format!("option<{}>", spell(option.ty())),
        Type::Result(result) => match (result.ok().map(spell), result.err().map(spell)) {
            (None, None) => "result".into(),
            (Some(ok), None) => format!("result<{ok}>"),
            (ok, Some(error)) => format!("result<{}, {error}>", ok.as_deref().unwrap_or("_")),
        },
        Type::Tuple(tuple) => format!("tuple<{}>", commas(tuple.types().map(spell))),
        Type::Record(record) => {
            let fields = record.fields().map(|field| format!("{}: {}", field.name, spell(field.ty)));
            format!("record {{ {} }}", commas(fields))
        }
        Type::Variant(variant) => {
            let cases = variant.cases().map(|case| match case.ty {
                Some(ty) => format!("{}({})", case.name, spell(ty)),
                None => case.name.into(),
            });
            format!("variant {{ {} }}", commas(cases))
        }
        Type::Enum(cases) => format!("enum {{ {} }}", commas(cases.names().map(Into::into))),
        Type::Flags(flags) => format!("flags {{ {} }}", commas(flags.names().map(Into::into))),
        other => primitive(&other).unwrap_or("_").into(),
    }
}

fn commas(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
