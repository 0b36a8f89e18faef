//! Finds the fields of a JSON document or a form that hold issued tokens.

use std::ops::Range;

use serde::de::IgnoredAny;
use url::form_urlencoded;

use crate::net::request_body::normalize_name;
use crate::secrets::issued::TokenKind;

const MAX_JSON_DEPTH: usize = 128;
const MAX_NAME_BYTES: usize = 64;

/// Normalized names of the fields that describe a token, as those of RFC 6749, section 5.1, do.
const DESCRIPTIVE_FIELDS: [&str; 7] =
    ["tokentype", "expiresin", "expiresat", "expires", "expiry", "expiration", "scope"];

pub(super) struct TokenField {
    pub kind: TokenKind,
    pub value: String,
    /// The range of the encoded value in the body.
    pub range: Range<usize>,
    /// Whether its object or form has the shape of a token response.
    pub is_in_token_response: bool,
}

/// The fields of one JSON object or form.
#[derive(Default)]
struct FieldSet {
    tokens: Vec<TokenField>,
    field_count: usize,
    has_descriptive_field: bool,
}

impl FieldSet {
    fn add_name(&mut self, normalized_name: &str) {
        self.field_count += 1;
        self.has_descriptive_field |= DESCRIPTIVE_FIELDS.contains(&normalized_name);
    }

    /// A token response has a token as its only field, or with a second token or a descriptive field.
    /// An element of an array is a record in a listing.
    fn into_tokens(self, is_in_array: bool) -> impl Iterator<Item = TokenField> {
        let has_shape = self.field_count == 1 || self.tokens.len() > 1 || self.has_descriptive_field;
        let is_in_token_response = has_shape && !is_in_array;
        self.tokens.into_iter().map(move |token| TokenField { is_in_token_response, ..token })
    }
}

/// An open JSON object or array.
#[derive(Default)]
struct Container {
    fields: FieldSet,
    /// The normalized name of the current field. An array has the name of the field that holds it.
    name: String,
    is_array: bool,
    is_in_array: bool,
    /// Whether the name of an enclosing field has `refresh`, as in `{"refresh": {"token": …}}`.
    is_in_refresh_field: bool,
}

fn get_token_kind(normalized_name: &str, is_in_refresh_field: bool) -> Option<TokenKind> {
    match normalized_name {
        "refreshtoken" => Some(TokenKind::Refresh),
        "token" if is_in_refresh_field => Some(TokenKind::Refresh),
        "accesstoken" | "idtoken" | "token" => Some(TokenKind::Access),
        _ => None,
    }
}

/// Returns the token fields at any depth of `document`, in order. `None` unless it is valid JSON.
pub(super) fn find_json_tokens(document: &[u8]) -> Option<Vec<TokenField>> {
    serde_json::from_slice::<IgnoredAny>(document).ok()?;
    let (mut stack, mut tokens, mut offset) = (Vec::<Container>::new(), Vec::new(), 0);
    while let Some(&byte) = document.get(offset) {
        let start = offset;
        offset += 1;
        match byte {
            b'{' | b'[' if stack.len() == MAX_JSON_DEPTH => return None,
            b'{' | b'[' => {
                let mut container = Container { is_array: byte == b'[', ..Container::default() };
                if let Some(parent) = stack.last() {
                    container.name.clone_from(&parent.name);
                    container.is_in_array = parent.is_in_array;
                    container.is_in_refresh_field =
                        parent.is_in_refresh_field || parent.name.contains("refresh");
                }
                container.is_in_array |= container.is_array;
                stack.push(container);
            }
            b'}' | b']' => {
                let container = stack.pop()?;
                tokens.extend(container.fields.into_tokens(container.is_in_array));
            }
            b'"' => {
                while *document.get(offset)? != b'"' {
                    offset += if document[offset] == b'\\' { 2 } else { 1 };
                }
                offset += 1;
                let decode = || serde_json::from_slice::<String>(&document[start..offset]);
                let container = stack.last_mut()?;
                if !container.is_array && document[offset..].trim_ascii_start().starts_with(b":") {
                    container.name = normalize_name(&decode().unwrap_or_default());
                    container.name.truncate(MAX_NAME_BYTES);
                    container.fields.add_name(&container.name);
                } else if let Some(kind) = get_token_kind(&container.name, container.is_in_refresh_field) {
                    let (value, range) = (decode().ok()?, start..offset);
                    container.fields.tokens.push(TokenField {
                        kind,
                        value,
                        range,
                        is_in_token_response: false,
                    });
                }
            }
            _ => {}
        }
    }
    tokens.sort_by_key(|token| token.range.start);
    Some(tokens)
}

/// Returns the token fields of `form`, in order. `None` unless each of its fields has a name and `=`.
pub(super) fn find_form_tokens(form: &[u8]) -> Option<Vec<TokenField>> {
    let (mut fields, mut offset) = (FieldSet::default(), 0);
    for field in form.split(|byte| *byte == b'&') {
        let start = offset;
        offset += field.len() + 1;
        if field.is_empty() {
            continue;
        }
        let name_length =
            memchr::memchr(b'=', field).filter(|length| (1..=MAX_NAME_BYTES).contains(length))?;
        let (name, value) = form_urlencoded::parse(field).next()?;
        // Padded Base64 would otherwise pass for a form.
        if field.len() == form.len() && value.trim_matches('=').is_empty() {
            return None;
        }
        let name = normalize_name(&name);
        fields.add_name(&name);
        if let Some(kind) = get_token_kind(&name, false) {
            let (value, range) = (value.into_owned(), start + name_length + 1..start + field.len());
            fields.tokens.push(TokenField { kind, value, range, is_in_token_response: false });
        }
    }
    Some(fields.into_tokens(false).collect())
}
