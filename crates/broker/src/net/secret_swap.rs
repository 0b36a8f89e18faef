//! Putting secrets in place of their placeholders, on the way to their own hosts.
//!
//! Any header may carry one. Elsewhere a guest could make the host store the secret, as the title of an issue,
//! say, and read it back in some form that no mask knows. So there the operator names each place.

mod tokens;

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::*;
use capsule_policy::{Denial, Endpoint, Kind, Reason, SecretIn, SecretPlace};
use http::header::{self, HeaderName};
use http::request::Parts;
use http::{Request, Uri};
use hyper::body::Body as _;
use parking_lot::Mutex;
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use serde_json::value::RawValue;
use url::form_urlencoded;

use self::tokens::CredentialUsage;
use super::Body;
use super::http::OPERATION;
use super::request_body::{BodyFormat, BufferedBody, buffer_body};
use super::token_request::is_grant_type;
use crate::audit::Area;
use crate::secrets::{PATH, Secret};
use crate::{Broker, Refusal};

/// A longer body is passed on without being searched.
const MAX_SEARCHED_BYTES: usize = 1 << 20;
const MAX_JSON_DEPTH: usize = 8;

/// The swapping for one request, or for the WebSocket that it opens.
pub(super) struct Swap {
    broker: Arc<Broker>,
    endpoint: Endpoint,
    is_tls: bool,
    /// The request, as the log names it.
    target: String,
    usage: Mutex<CredentialUsage>,
}

impl Swap {
    pub fn new(broker: &Arc<Broker>, endpoint: &Endpoint, is_tls: bool, target: &str) -> Self {
        Self {
            broker: broker.clone(),
            endpoint: endpoint.clone(),
            is_tls,
            target: target.to_owned(),
            usage: Mutex::default(),
        }
    }

    /// The request as it goes on the wire. It is refused if it holds a placeholder that its host would need swapped.
    pub async fn request(&self, mut head: Parts, body: Body) -> Result<Request<Body>, Refusal> {
        if self.broker.secrets.is_empty() {
            return Ok(Request::from_parts(head, body));
        }
        self.broker.load_recent_tokens();
        self.classify_request(&head.method, &head.uri);
        for value in head.headers.values_mut() {
            if let Some(swapped) = value.to_str().map_or(Ok(None), |text| self.header(text))? {
                *value = swapped
                    .try_into()
                    .map_err(|_| self.never("the secret's value cannot be put in a header"))?;
                value.set_sensitive(true);
            }
        }
        head.uri = self.uri(head.uri)?;
        let is_secret_host =
            self.broker.secrets.iter().any(|secret| self.is_for_host(secret) && !secret.rule.revealed);
        let has_tokens = self.carries_token() || !self.broker.net.issued_tokens.is_empty();
        let body = if is_secret_host || has_tokens { self.body(&mut head, body).await? } else { body };
        if is_secret_host || self.carries_token() {
            // An echo that is fetched a few bytes at a time could not be masked.
            for name in [header::RANGE, header::IF_RANGE, HeaderName::from_static("request-range")] {
                head.headers.remove(name);
            }
        }
        Ok(Request::from_parts(head, body))
    }

    /// A JSON document with its secrets. `None` if it holds no placeholder.
    pub fn json(&self, text: &str) -> Result<Option<String>, Refusal> {
        let mut swapped = None::<String>;
        for (secret_index, secret) in
            self.broker.secrets.iter().enumerate().filter(|(_, secret)| self.is_for_host(secret))
        {
            while let Some(placeholder) = secret.placeholder_in(swapped.as_deref().unwrap_or(text)) {
                let current = swapped.as_deref().unwrap_or(text);
                let (field, span) =
                    field_holding(current, &placeholder, MAX_JSON_DEPTH).ok_or_else(|| {
                        self.never("in a body, a secret can only be the whole value of a field")
                    })?;
                self.admit(secret_index, Some(SecretPlace::Body(field)))?;
                let start = span.as_ptr().addr() - current.as_ptr().addr();
                let value = serde_json::Value::from(&*secret.value);
                swapped = Some(format!("{}{value}{}", &current[..start], &current[start + span.len()..]));
            }
        }
        Ok(self.inject_json_tokens(swapped.as_deref().unwrap_or(text))?.or(swapped))
    }

    fn header(&self, text: &str) -> Result<Option<String>, Refusal> {
        let basic = text.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        let decoded = basic.and_then(|(scheme, encoded)| {
            Some((scheme, String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?))
        });
        match (self.text(text, |_| None)?, decoded) {
            (None, Some((scheme, login))) => {
                let swapped = self.text(&login, |_| None)?;
                Ok(swapped.map(|login| format!("{scheme} {}", BASE64_STANDARD.encode(login))))
            }
            (swapped, _) => Ok(swapped),
        }
    }

    fn uri(&self, uri: Uri) -> Result<Uri, Refusal> {
        let in_path = |before: &str| Some(SecretPlace::Path(before.to_owned()));
        let decoded = percent_decode_str(uri.path()).decode_utf8_lossy();
        let path = self
            .text(uri.path(), in_path)?
            .or(self.text(&decoded, in_path)?)
            .map(|path| utf8_percent_encode(&path, &PATH).to_string());
        let query = self.form(uri.query().unwrap_or_default(), SecretPlace::Query)?;
        if path.is_none() && query.is_none() {
            return Ok(uri);
        }
        let query = query.as_deref().or(uri.query()).map(|query| format!("?{query}")).unwrap_or_default();
        let whole = format!("{}{query}", path.as_deref().unwrap_or(uri.path()));
        let swapped = http::uri::Builder::from(uri).path_and_query(whole).build();
        swapped.map_err(|_| self.never("the secret's value cannot be put in a URL"))
    }

    /// A query or a form with its secrets. The other fields keep their spelling.
    fn form(&self, form: &str, place: fn(String) -> SecretPlace) -> Result<Option<String>, Refusal> {
        let mut fields = Vec::new();
        for field in form.split('&') {
            let (name, value) = form_urlencoded::parse(field.as_bytes()).next().unwrap_or_default();
            fields.push(match self.text(&value, |_| Some(place(name.to_string())))? {
                Some(value) => {
                    form_urlencoded::Serializer::new(String::new()).append_pair(&name, &value).finish()
                }
                None => field.to_owned(),
            });
        }
        Ok(Some(fields.join("&")).filter(|swapped| swapped != form))
    }

    async fn body(&self, head: &mut Parts, body: Body) -> Result<Body, Refusal> {
        let Some(format) = BodyFormat::from_headers(&head.headers).filter(|_| !body.is_end_stream()) else {
            return Ok(body);
        };
        // One HTTP/2 connection can have many requests, so each that is held counts as one.
        let _counted = self.broker.count(&self.broker.net.outward, Area::Http, &self.endpoint)?;
        let bytes = match buffer_body(body, MAX_SEARCHED_BYTES).await? {
            BufferedBody::Complete(bytes) => bytes,
            BufferedBody::Incomplete(body) => {
                // Padding must not hide a `grant_type`, and other forms are rarely this long.
                self.usage.lock().is_token_request |= format == BodyFormat::Form;
                return Ok(body);
            }
        };
        self.usage.lock().is_token_request |= !format.find_values(&bytes, is_grant_type).is_empty();
        let swapped = match (str::from_utf8(&bytes), format) {
            (Ok(text), BodyFormat::Form) => self.form(text, SecretPlace::Body)?,
            (Ok(text), BodyFormat::Json) => self.json(text)?,
            _ => None,
        };
        let bytes = swapped.map_or(bytes, String::into_bytes);
        head.headers.insert(header::CONTENT_LENGTH, bytes.len().into());
        Ok(super::whole_body(bytes))
    }

    /// `text` with its secrets. `location` is given the text before a placeholder, and says where that stands.
    fn text(
        &self,
        text: &str,
        location: impl Fn(&str) -> Option<SecretPlace>,
    ) -> Result<Option<String>, Refusal> {
        let mut swapped = None::<String>;
        for (secret_index, secret) in self.broker.secrets.iter().enumerate() {
            let current = swapped.as_deref().unwrap_or(text);
            let Some(placeholder) = secret.placeholder_in(current) else { continue };
            if !self.is_for_host(secret) {
                self.broker.note(format!(
                    "sent {0} only the placeholder of {1}, since that is none of the secret's hosts. To make it one, {2}", self.endpoint.host, secret.name, capsule_policy::how_to_give(self.broker.config.installed_as(), format_args!("--secret {}={}", secret.name, self.endpoint.host))));
                continue;
            }
            for (start, _) in current.match_indices(&placeholder) {
                // The text before it may hold a secret that has been swapped in already.
                self.admit(secret_index, location(&self.broker.redact(&current[..start])))?;
            }
            swapped = Some(current.replace(&placeholder, &secret.value));
        }
        Ok(self.inject_tokens(swapped.as_deref().unwrap_or(text), location)?.or(swapped))
    }

    fn is_for_host(&self, secret: &Secret) -> bool {
        secret.rule.hosts.iter().any(|own| own.host == self.endpoint.host)
    }

    /// Fails unless the secret at `secret_index` may go to this port, and in `location`. `None` is a header.
    fn admit(&self, secret_index: usize, location: Option<SecretPlace>) -> Result<(), Refusal> {
        let secret = &self.broker.secrets[secret_index];
        self.record_secret_use(secret_index, location.is_none());
        let is_private = self.broker.config.authority.private().contains(&self.endpoint);
        if !secret.rule.hosts.iter().any(|own| own.matches(&self.endpoint, is_private)) {
            return Err(self.never(
                "a secret is sent only over TLS to port 443, or to a port that the operator has named",
            ));
        }
        if !self.is_tls && !is_private {
            return Err(self.never("a secret is sent only over TLS, or to an approved private host"));
        }
        match location.filter(|location| !secret.rule.places.contains(location)) {
            Some(location) => {
                Err(self.deny(Reason::SecretPlace(SecretIn { name: secret.name.clone(), place: location })))
            }
            None => Ok(()),
        }
    }

    fn never(&self, why: &'static str) -> Refusal {
        self.deny(Reason::Never(why))
    }

    fn deny(&self, reason: Reason) -> Refusal {
        self.broker.deny(
            Area::Http,
            OPERATION,
            Denial { capability: Kind::Net, target: self.target.clone(), reason },
        )
    }
}

/// The first field of the JSON object `object` whose value is `placeholder`: its names from the top, joined
/// by dots, and that value's own text.
fn field_holding<'a>(object: &'a str, placeholder: &str, depth: usize) -> Option<(String, &'a str)> {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(object).ok().filter(|_| depth > 0)?;
    let (name, value) = fields.into_iter().find(|(_, value)| value.get().contains(placeholder))?;
    if value.get().strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) == Some(placeholder) {
        return Some((name, value.get()));
    }
    field_holding(value.get(), placeholder, depth - 1).map(|(inner, span)| (format!("{name}.{inner}"), span))
}
