//! From a call's JSON to a function's parameters. The host has checked the JSON against the schema,
//! so this explains only what a schema cannot say.

use std::str::FromStr;

use serde_json::Value;
use wasmtime::component::types::ComponentFunc;
use wasmtime::component::{Type, Val};

/// The parameters, in at most `limit` bytes of the host's memory. They can be far larger than their
/// JSON, since `{}` stands for a record with any number of optional fields.
pub(super) fn read(function: &ComponentFunc, json: &str, limit: u64) -> Result<Vec<Val>, String> {
    let mut arguments: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let mut reader = Reader { room: limit };
    let parameter = |(name, ty): (&str, Type)| {
        reader.value(&ty, take(&mut arguments, name)).map_err(|fault| match fault {
            Fault::Range => format!("`{name}` holds a value that its WIT type cannot"),
            Fault::Size => format!("as WIT values, their size is over maxFrameBytes ({limit})"),
        })
    };
    function.params().map(parameter).collect()
}

enum Fault {
    Range,
    Size,
}

struct Reader {
    room: u64,
}

impl Reader {
    fn value(&mut self, ty: &Type, json: Value) -> Result<Val, Fault> {
        self.charge(size_of::<Val>())?;
        Ok(match (ty, json) {
            (Type::Bool, Value::Bool(value)) => Val::Bool(value),
            (Type::S8, json) => Val::S8(integer(json)?),
            (Type::U8, json) => Val::U8(integer(json)?),
            (Type::S16, json) => Val::S16(integer(json)?),
            (Type::U16, json) => Val::U16(integer(json)?),
            (Type::S32, json) => Val::S32(integer(json)?),
            (Type::U32, json) => Val::U32(integer(json)?),
            (Type::S64, json) => Val::S64(integer(json)?),
            (Type::U64, json) => Val::U64(integer(json)?),
            (Type::Float32, json) => {
                let narrowed = json.as_f64().map(|number| number as f32);
                Val::Float32(narrowed.filter(|number| number.is_finite()).ok_or(Fault::Range)?)
            }
            (Type::Float64, json) => Val::Float64(json.as_f64().ok_or(Fault::Range)?),
            (Type::Char, Value::String(text)) => Val::Char(text.parse().map_err(|_| Fault::Range)?),
            (Type::String, Value::String(text)) => Val::String(text),
            (Type::List(list), Value::Array(items)) => {
                let ty = list.ty();
                Val::List(items.into_iter().map(|item| self.value(&ty, item)).collect::<Result<_, _>>()?)
            }
            (Type::Tuple(tuple), Value::Array(items)) => {
                let items = tuple.types().zip(items).map(|(ty, item)| self.value(&ty, item));
                Val::Tuple(items.collect::<Result<_, _>>()?)
            }
            (Type::Record(record), mut json) => {
                let fields = record.fields().map(|field| {
                    self.charge(size_of::<String>() + field.name.len())?;
                    Ok((field.name.to_owned(), self.value(&field.ty, take(&mut json, field.name))?))
                });
                Val::Record(fields.collect::<Result<_, _>>()?)
            }
            (Type::Variant(variant), json) => {
                let (name, payload) = case(json)?;
                let ty = variant.cases().find(|case| case.name == name).ok_or(Fault::Range)?.ty;
                Val::Variant(name, self.payload(ty, payload)?)
            }
            (Type::Result(result), json) => Val::Result(match case(json)? {
                (name, payload) if name == "ok" => Ok(self.payload(result.ok(), payload)?),
                (_, payload) => Err(self.payload(result.err(), payload)?),
            }),
            (Type::Enum(_), Value::String(name)) => Val::Enum(name),
            (Type::Flags(_), json) => Val::Flags(serde_json::from_value(json).map_err(|_| Fault::Range)?),
            (Type::Option(_), Value::Null) => Val::Option(None),
            (Type::Option(option), json) => Val::Option(match option.ty() {
                inner @ Type::Option(_) => self.payload(Some(inner), case(json)?.1)?,
                inner => self.payload(Some(inner), json)?,
            }),
            _ => return Err(Fault::Range),
        })
    }

    fn payload(&mut self, ty: Option<Type>, json: Value) -> Result<Option<Box<Val>>, Fault> {
        ty.map(|ty| self.value(&ty, json).map(Box::new)).transpose()
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Fault> {
        self.room = self.room.checked_sub(bytes as u64).ok_or(Fault::Size)?;
        Ok(())
    }
}

fn take(object: &mut Value, key: &str) -> Value {
    object.get_mut(key).map(Value::take).unwrap_or_default()
}

/// `2.0` is an integer to JSON Schema, and the schema keeps numbers to those that a float holds exactly.
fn integer<T: FromStr + TryFrom<i64>>(json: Value) -> Result<T, Fault> {
    match json {
        Value::String(digits) => digits.parse().ok(),
        json => json.as_f64().and_then(|number| T::try_from(number as i64).ok()),
    }
    .ok_or(Fault::Range)
}

fn case(json: Value) -> Result<(String, Value), Fault> {
    match json {
        Value::String(name) => Ok((name, Value::Null)),
        Value::Object(fields) => fields.into_iter().next().ok_or(Fault::Range),
        _ => Err(Fault::Range),
    }
}
