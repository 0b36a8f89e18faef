//! From what a function returned to a tool's result.

use std::io;

use capsule_broker::Exceeded;
use serde::ser::Error;
use serde::{Serialize, Serializer};
use wasmtime::component::Val;

use super::{MAX_EXACT, Output};

/// The tool's result or its error, unless it is larger than `frame` allows.
pub(super) fn write(returned: Option<Val>, frame: Exceeded) -> Result<Result<Output, String>, Exceeded> {
    let json = |value: Option<&Val>| {
        let mut bounded = Bounded { bytes: Vec::new(), limit: frame.limit };
        serde_json::to_writer(&mut bounded, &value.map(Json)).map_err(|_| frame)?;
        String::from_utf8(bounded.bytes).map_err(|_| frame)
    };
    let returned = match returned {
        Some(Val::Result(Ok(value))) => value.map(|value| *value),
        Some(Val::Result(Err(error))) => {
            return Ok(Err(match error.map(|error| *error) {
                None => "the function returned an error".into(),
                Some(Val::String(text) | Val::Enum(text) | Val::Variant(text, None)) => text,
                other => json(other.as_ref())?,
            }));
        }
        other => other,
    };
    Ok(Ok(match returned {
        Some(Val::String(text)) => Output::Text(text),
        other => Output::Json(json(other.as_ref())?),
    }))
}

/// A value in the form that its type's schema has.
struct Json<'a>(&'a Val);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Val::Bool(value) => value.serialize(to),
            Val::S8(number) => number.serialize(to),
            Val::U8(number) => number.serialize(to),
            Val::S16(number) => number.serialize(to),
            Val::U16(number) => number.serialize(to),
            Val::S32(number) => number.serialize(to),
            Val::U32(number) => number.serialize(to),
            Val::S64(number) => wide((*number).into(), to),
            Val::U64(number) => wide((*number).into(), to),
            Val::Float32(number) => float(*number, to),
            Val::Float64(number) => float(*number, to),
            Val::Char(letter) => letter.serialize(to),
            Val::String(text) | Val::Enum(text) => text.serialize(to),
            Val::List(items) | Val::Tuple(items) => to.collect_seq(items.iter().map(Json)),
            Val::Record(fields) => to.collect_map(fields.iter().map(|(name, value)| (name, Json(value)))),
            Val::Variant(name, payload) => case(name, payload.as_deref(), to),
            Val::Result(Ok(payload)) => case("ok", payload.as_deref(), to),
            Val::Result(Err(payload)) => case("err", payload.as_deref(), to),
            Val::Flags(names) => names.serialize(to),
            Val::Option(inner) => match inner.as_deref() {
                inner @ Some(Val::Option(_)) => case("some", inner, to),
                inner => inner.map(Json).serialize(to),
            },
            _ => Err(S::Error::custom("JSON cannot carry a handle")),
        }
    }
}

fn wide<S: Serializer>(number: i128, to: S) -> Result<S::Ok, S::Error> {
    if number.abs() > MAX_EXACT.into() { to.collect_str(&number) } else { number.serialize(to) }
}

fn float<S: Serializer>(number: impl Serialize + Into<f64> + Copy, to: S) -> Result<S::Ok, S::Error> {
    match number.into() {
        f64::INFINITY => "Infinity".serialize(to),
        f64::NEG_INFINITY => "-Infinity".serialize(to),
        other if other.is_nan() => "NaN".serialize(to),
        _ => number.serialize(to),
    }
}

fn case<S: Serializer>(name: &str, payload: Option<&Val>, to: S) -> Result<S::Ok, S::Error> {
    match payload {
        Some(payload) => to.collect_map([(name, Json(payload))]),
        None => name.serialize(to),
    }
}

/// Escapes can make JSON six times the size of its strings, so writing stops at the limit.
struct Bounded {
    bytes: Vec<u8>,
    limit: u64,
}

impl io::Write for Bounded {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        if (self.bytes.len() + more.len()) as u64 > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
