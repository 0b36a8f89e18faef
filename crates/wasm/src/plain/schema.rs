//! The JSON Schema of a WIT type.

use serde_json::{Map, Value, json};
use wasmtime::component::Type;

use super::MAX_EXACT;

/// An object with these fields, of which the options may be left out.
pub(super) fn of_fields<'a>(fields: impl Iterator<Item = (&'a str, Type)>) -> Map<String, Value> {
    let (mut properties, mut required) = (Map::new(), Vec::new());
    for (name, ty) in fields {
        if !matches!(ty, Type::Option(_)) {
            required.push(name);
        }
        properties.insert(name.to_owned(), of(ty));
    }
    Map::from_iter([
        ("type".into(), "object".into()),
        ("properties".into(), properties.into()),
        ("required".into(), required.into()),
        ("additionalProperties".into(), false.into()),
    ])
}

fn of(ty: Type) -> Value {
    let integer = |least: i64, limit: i64| json!({ "type": "integer", "minimum": least, "maximum": limit });
    let wide = |least: i64, pattern: &str| json!({ "type": ["integer", "string"], "minimum": least, "maximum": MAX_EXACT, "pattern": pattern });
    match ty {
        Type::Bool => json!({ "type": "boolean" }),
        Type::S8 => integer(i8::MIN.into(), i8::MAX.into()),
        Type::U8 => integer(0, u8::MAX.into()),
        Type::S16 => integer(i16::MIN.into(), i16::MAX.into()),
        Type::U16 => integer(0, u16::MAX.into()),
        Type::S32 => integer(i32::MIN.into(), i32::MAX.into()),
        Type::U32 => integer(0, u32::MAX.into()),
        Type::S64 => wide(-MAX_EXACT, "^-?[0-9]{1,19}$"),
        Type::U64 => wide(0, "^[0-9]{1,20}$"),
        Type::Float32 | Type::Float64 => json!({ "type": "number" }),
        Type::Char => json!({ "type": "string", "minLength": 1, "maxLength": 1 }),
        Type::String => json!({ "type": "string" }),
        Type::List(list) => json!({ "type": "array", "items": of(list.ty()) }),
        Type::Tuple(tuple) => {
            let items: Vec<_> = tuple.types().map(of).collect();
            json!({ "type": "array", "minItems": items.len(), "maxItems": items.len(), "prefixItems": items })
        }
        Type::Record(record) => of_fields(record.fields().map(|field| (field.name, field.ty))).into(),
        Type::Variant(variant) => of_cases(variant.cases().map(|case| (case.name, case.ty))),
        Type::Result(result) => of_cases([("ok", result.ok()), ("err", result.err())].into_iter()),
        Type::Enum(cases) => of_names(cases.names().collect()),
        Type::Flags(flags) => {
            json!({ "type": "array", "items": of_names(flags.names().collect()), "uniqueItems": true })
        }
        Type::Option(option) => or_null(match option.ty() {
            inner @ Type::Option(_) => of_cases([("some", Some(inner))].into_iter()),
            inner => of(inner),
        }),
        _ => false.into(),
    }
}

fn of_names(names: Vec<&str>) -> Value {
    json!({ "type": "string", "enum": names })
}

/// A case is its name, or with a payload an object whose only key is its name.
fn of_cases<'a>(cases: impl Iterator<Item = (&'a str, Option<Type>)>) -> Value {
    let (mut bare, mut payloads) = (Vec::new(), Map::new());
    for (name, ty) in cases {
        match ty {
            Some(ty) => drop(payloads.insert(name.to_owned(), of(ty))),
            None => bare.push(name),
        }
    }
    if payloads.is_empty() {
        return of_names(bare);
    }
    let mut object =
        json!({ "type": "object", "minProperties": 1, "maxProperties": 1, "additionalProperties": false });
    object["properties"] = payloads.into();
    if bare.is_empty() { object } else { json!({ "anyOf": [of_names(bare), object] }) }
}

/// Widens `schema` in place. Under an `anyOf`, a validator could not say what is wrong with a value.
fn or_null(mut schema: Value) -> Value {
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("type", Value::Array(types)) => types.push("null".into()),
            ("type", one) => *one = json!([one, "null"]),
            ("enum", Value::Array(names)) => names.push(Value::Null),
            ("anyOf", Value::Array(schemas)) => schemas.push(json!({ "type": "null" })),
            _ => {}
        }
    }
    schema
}
