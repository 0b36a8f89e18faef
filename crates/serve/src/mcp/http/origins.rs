//! The `Host` and `Origin` checks, which keep web pages away from a local server.

use std::net::IpAddr;

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Uri};

use super::Options;
use super::rejections::Rejection;

/// The request's `Origin`, if it has one and both headers are acceptable.
pub fn check(headers: &HeaderMap, options: &Options) -> Result<Option<HeaderValue>, Rejection> {
    let host = match headers.get_all(HOST).iter().collect::<Vec<_>>()[..] {
        [host] => String::from_utf8_lossy(host.as_bytes()),
        _ => "".into(),
    };
    if !is_own_name(&host, &options.allow_host) {
        return Err(Rejection::Host(host.into()));
    }
    for origin in headers.get_all(ORIGIN) {
        let origin = String::from_utf8_lossy(origin.as_bytes()).to_ascii_lowercase();
        let is_same = origin.strip_prefix("http://").is_some_and(|own| own.eq_ignore_ascii_case(&host));
        if !is_same && !options.allow_origin.contains(&origin) {
            return Err(Rejection::Origin(origin));
        }
    }
    Ok(headers.get(ORIGIN).cloned())
}

/// DNS rebinding needs a name, so any address passes. So does any port, since a tunnel changes it.
fn is_own_name(host: &str, allowed: &[String]) -> bool {
    let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else {
        return false;
    };
    let name = authority.host();
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || allowed.iter().map(String::as_str).chain(["localhost"]).any(|own| own.eq_ignore_ascii_case(name))
}

/// Reads the value of `--allow-host`.
pub fn host_name(text: &str) -> Result<String, &'static str> {
    let is_bare = text.parse::<Authority>().is_ok_and(|authority| authority.host() == text);
    (is_bare && !text.contains('*'))
        .then(|| text.to_owned())
        .ok_or("expected one host name, with no scheme or port")
}

/// Reads the value of `--allow-origin` into the form that browsers send.
pub fn origin(text: &str) -> Result<String, &'static str> {
    let written = || {
        let uri = text.to_ascii_lowercase().parse::<Uri>().ok()?;
        let (scheme, host) = (uri.scheme_str()?, uri.host()?);
        (uri.path_and_query()? == "/" && !text.contains(['*', '@'])).then(|| match (scheme, uri.port_u16()) {
            (_, None) | ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{host}"),
            (_, Some(port)) => format!("{scheme}://{host}:{port}"),
        })
    };
    written().ok_or("expected one origin with no path, such as https://app.example.com")
}
