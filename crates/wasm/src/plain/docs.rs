//! WIT doc comments, from the `package-docs` custom section: a version byte, and then JSON.

use serde_json::Value;
use wasmparser::{Parser, Payload};

use super::exports::Function;

/// Parsed JSON is many times the size of its text, so a larger section is ignored.
const MAX_SECTION_BYTES: usize = 1 << 20;

pub(super) struct Docs(Value);

impl Docs {
    /// A component without a readable section has no comments.
    pub fn read(component: &[u8]) -> Self {
        let sections = Parser::new(0).parse_all(component).map_while(Result::ok);
        let sections = sections.filter_map(|payload| match payload {
            Payload::CustomSection(section) if section.name() == "package-docs" => Some(section.data()),
            _ => None,
        });
        Self(match sections.last() {
            Some([0 | 1, json @ ..]) if json.len() <= MAX_SECTION_BYTES => {
                serde_json::from_slice(json).unwrap_or_default()
            }
            _ => Value::Null,
        })
    }

    pub fn of(&self, function: &Function) -> Option<&str> {
        let (export, name) = (&function.export, &function.export.name);
        let mut worlds = self.0["worlds"].as_object().into_iter().flat_map(|worlds| worlds.values());
        match (&export.interface, export.short_interface()) {
            (Some(full), Some(short)) if full != short => text(&self.0["interfaces"][short]["funcs"][name]),
            (Some(inline), _) => worlds.find_map(|world| {
                let within = |key: &str| text(&world[key][inline]["funcs"][name]);
                within("interface_exports").or_else(|| within("interfaces"))
            }),
            (None, _) => worlds
                .find_map(|world| text(&world["func_exports"][name]).or_else(|| text(&world["funcs"][name]))),
        }
    }
}

/// Version 0 has the comment itself where version 1 has an object.
fn text(entry: &Value) -> Option<&str> {
    entry.get("docs").unwrap_or(entry).as_str().map(str::trim).filter(|text| !text.is_empty())
}
