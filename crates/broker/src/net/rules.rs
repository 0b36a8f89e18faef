//! Putting a request to the gate, for a host that has request rules.

use std::sync::Arc;

use base64::prelude::*;
use capsule_policy::gate::Operation;
use capsule_policy::{Endpoint, EnvName, HttpRequest};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use hyper::body::Body as _;
use url::form_urlencoded;

use super::Body;
use super::http::OPERATION;
use super::request_body::{BodyFormat, BufferedBody, buffer_body, normalize_name};
use crate::audit::Area;
use crate::{Broker, Refusal};

/// A longer body could name any method.
const MAX_SEARCHED_BYTES: usize = 16 << 20;

/// A longer word beside a secret could be a token itself.
const MAX_LABEL_BYTES: usize = 16;

impl Broker {
    /// Fails unless the rules also allow each method that a `_method` field in the body of a POST names.
    pub(super) async fn check_method_fields(
        self: &Arc<Self>,
        head: &mut Parts,
        body: Body,
        endpoint: &Endpoint,
        target: &str,
    ) -> Result<Body, Refusal> {
        // Rack reads a body that has no `Content-Type` as a form.
        let format = match head.headers.contains_key(CONTENT_TYPE) {
            true => BodyFormat::from_headers(&head.headers),
            false => Some(BodyFormat::Form),
        };
        let Some(format) = format.filter(|_| head.method == http::Method::POST && !body.is_end_stream())
        else {
            return Ok(body);
        };
        let _counted = self.count(&self.net.outward, Area::Http, endpoint)?;
        // PHP reads a dot or a space in a name as `_`.
        let is_override = |name: &str| name.starts_with(['_', '.', ' ']) && normalize_name(name) == "method";
        let (methods, body) = match buffer_body(body, MAX_SEARCHED_BYTES).await? {
            BufferedBody::Complete(bytes) => {
                head.headers.insert(CONTENT_LENGTH, bytes.len().into());
                (format.find_values(&bytes, is_override), super::whole_body(bytes))
            }
            BufferedBody::Incomplete(body) => (vec!["?".to_owned()], body),
        };
        if !methods.is_empty() {
            let request = self.read_request(head, endpoint, false, &methods);
            self.check_or_ask(Area::Http, OPERATION, target, Operation::Request(&request)).await?;
        }
        Ok(body)
    }

    /// A WebSocket can carry anything, so it counts as a method of its own. `body_methods` are the values of the
    /// `_method` fields in the body.
    pub(super) fn read_request(
        &self,
        head: &Parts,
        endpoint: &Endpoint,
        is_websocket: bool,
        body_methods: &[String],
    ) -> HttpRequest {
        let headers: Vec<_> =
            head.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap_or("?"))).collect();
        let method = if is_websocket && head.method == http::Method::GET {
            "WEBSOCKET"
        } else if is_websocket {
            "?"
        } else {
            head.method.as_str()
        };
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        let mut overrides = form_urlencoded::Serializer::new(String::new());
        overrides.extend_pairs(body_methods.iter().map(|method| ("_method", method)));
        let target =
            format!("{target}{}{}", if target.contains('?') { '&' } else { '?' }, overrides.finish());
        HttpRequest::read(method, endpoint, &target, &headers, |value| self.secret_in(value, endpoint))
    }

    /// The secret for `endpoint` that `credential` holds, if all else in it is a scheme or a user's name.
    fn secret_in(&self, credential: &str, endpoint: &Endpoint) -> Option<EnvName> {
        let basic = credential.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        let login = basic
            .and_then(|(_, encoded)| String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok());
        let text = login.as_deref().unwrap_or(credential);
        let is_label = |rest: &str| {
            rest.len() <= MAX_LABEL_BYTES
                || (login.is_some() && rest.contains('@') && rest.matches(':').count() == 1)
        };
        let own = self
            .secrets
            .iter()
            .filter(|secret| secret.rule.hosts.iter().any(|own| own.host == endpoint.host));
        own.map(|secret| (secret, secret.placeholder_in(text).unwrap_or_else(|| secret.value.clone())))
            .find(|(_, form)| text.contains(form) && is_label(&text.replacen(form, "", 1)))
            .map(|(secret, _)| secret.name.clone())
    }
}
