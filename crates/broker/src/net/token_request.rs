//! Recognizes a request to a token endpoint.

use http::Uri;
use percent_encoding::percent_decode_str;
use url::form_urlencoded;

use super::request_body::normalize_name;

/// Whether `uri` has a `grant_type` parameter, or a path segment that names tokens.
pub(super) fn is_token_uri(uri: &Uri) -> bool {
    let path = percent_decode_str(uri.path()).decode_utf8_lossy();
    let mut segments = path.rsplit(['/', '\\']).filter(|segment| !normalize_name(segment).is_empty());
    // Servers ignore a format suffix, as in `token.json`, and path parameters, as in `token;a`.
    let has_name = |segment: &str, is_match: fn(&str) -> bool| {
        segment.split(['.', ';']).any(|part| is_match(normalize_name(part).trim_end_matches('s')))
    };
    // An earlier segment is often a user's own name for a resource, such as `design-tokens`.
    let is_collection =
        |name: &str| name == "token" || name.ends_with("accesstoken") || name.ends_with("refreshtoken");
    let query = uri.query().unwrap_or_default();
    segments.next().is_some_and(|last| has_name(last, |name| name.ends_with("token")))
        || segments.any(|segment| has_name(segment, is_collection))
        || form_urlencoded::parse(query.as_bytes()).any(|(name, _)| is_grant_type(&name))
}

pub(super) fn is_grant_type(field_name: &str) -> bool {
    normalize_name(field_name) == "granttype"
}
