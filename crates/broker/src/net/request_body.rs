//! Reads the fields of a request body.

use std::collections::BTreeMap;
use std::io;

use futures_util::StreamExt;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Frame;
use serde_json::value::RawValue;
use url::form_urlencoded;

use super::Body;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BodyFormat {
    Form,
    Json,
    Multipart,
}

impl BodyFormat {
    /// Returns the format that the `Content-Type` in `headers` declares.
    pub fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let content_type =
            String::from_utf8_lossy(headers.get(CONTENT_TYPE)?.as_bytes()).to_ascii_lowercase();
        match content_type.split([';', ',']).next()?.trim() {
            "application/x-www-form-urlencoded" => Some(Self::Form),
            media_type if media_type.ends_with("/json") || media_type.ends_with("+json") => Some(Self::Json),
            media_type if media_type.starts_with("multipart/") => Some(Self::Multipart),
            _ => None,
        }
    }

    /// Returns the value of each top-level field of `body` whose name satisfies `is_match`.
    pub fn find_values(self, body: &[u8], is_match: fn(&str) -> bool) -> Vec<String> {
        match self {
            Self::Form => {
                let fields = body.split(|byte| *byte == b';').flat_map(form_urlencoded::parse);
                fields.filter(|(name, _)| is_match(name)).map(|(_, value)| value.into_owned()).collect()
            }
            Self::Json => {
                let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body).unwrap_or_default();
                let values = fields.into_iter().filter(|(name, _)| is_match(name));
                values.map(|(_, value)| value.get().trim_matches('"').to_owned()).collect()
            }
            Self::Multipart => find_multipart_values(&String::from_utf8_lossy(body), is_match),
        }
    }
}

/// Returns the first line of each part whose name satisfies `is_match`.
fn find_multipart_values(body: &str, is_match: fn(&str) -> bool) -> Vec<String> {
    let has_matching_name = |line: &str| {
        let mut parameters = line.split(';').skip(1).filter_map(|parameter| parameter.split_once('='));
        parameters.any(|(key, name)| {
            key.trim().eq_ignore_ascii_case("name") && is_match(name.trim().trim_matches('"'))
        })
    };
    let (mut lines, mut values) = (body.lines(), Vec::new());
    while lines.any(has_matching_name) {
        values.extend(lines.by_ref().skip_while(|line| !line.is_empty()).nth(1).map(str::to_owned));
    }
    values
}

pub(super) enum BufferedBody {
    Complete(Vec<u8>),
    /// The body exceeds the limit or has trailers. This yields all of it.
    Incomplete(Body),
}

/// Reads up to `max_bytes` of `body` into memory.
pub(super) async fn buffer_body(mut body: Body, max_bytes: usize) -> io::Result<BufferedBody> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let next_frame = match frame.map_err(io::Error::other)?.into_data() {
            Ok(data) if bytes.len() + data.len() <= max_bytes => {
                bytes.extend_from_slice(&data);
                continue;
            }
            Ok(data) => Frame::data(data),
            Err(trailers) => trailers,
        };
        let frames = futures_util::stream::iter([Frame::data(bytes.into()), next_frame].map(Ok));
        return Ok(BufferedBody::Incomplete(
            StreamBody::new(frames.chain(BodyStream::new(body))).boxed_unsync(),
        ));
    }
    Ok(BufferedBody::Complete(bytes))
}

/// Returns the ASCII letters and digits of `name` in lower case, so that `access_token` equals `accessToken`.
pub(super) fn normalize_name(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}
