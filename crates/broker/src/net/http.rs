//! HTTP requests under `net`.

use std::sync::Arc;

use capsule_policy::gate::Operation;
use capsule_policy::{Denial, Endpoint, Host, Kind};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, Uri, Version};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use rustix::io::Errno;
use url::Url;

use super::connections::Destination;
use super::secret_swap::Swap;
use crate::audit::Area;
use crate::cell_state::Body;
use crate::{Broker, Exceeded, Refusal};

pub(super) const OPERATION: &str = "http-request";

/// These describe one connection, or would turn it into something that the broker cannot read.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

pub(super) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    HOP_BY_HOP.into_iter().for_each(|name| _ = headers.remove(name));
}

fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|word| word.trim().eq_ignore_ascii_case(token))
}

fn mark_as_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

fn parse(url: &str) -> Result<(Url, Endpoint), Errno> {
    let url =
        Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme())).ok_or(Errno::INVAL)?;
    let (host, port) = Host::of(&url).ok().zip(url.port_or_known_default()).ok_or(Errno::INVAL)?;
    Ok((url, Endpoint { host, port }))
}

impl Broker {
    /// Fails unless a request for `url` would be allowed. This is for a page that the user's browser is to open.
    pub async fn admit_page(&self, url: &str) -> Result<(), Refusal> {
        let (url, endpoint) = parse(url)?;
        self.check(Area::Http, "open-page", Operation::Http(&endpoint.host))?;
        self.addresses(Area::Http, "open-page", Kind::Net, &endpoint).await?;
        self.check_tls(&url, &endpoint).map_err(|why| self.refuse_http(&endpoint, why))?;
        Ok(self.allow(Area::Http, "open-page", &endpoint.to_string())?)
    }

    fn check_tls(&self, url: &Url, endpoint: &Endpoint) -> Result<(), &'static str> {
        let is_safe = !self.config.needs_tls
            || url.scheme() == "https"
            || self.config.authority.private().contains(endpoint);
        is_safe
            .then_some(())
            .ok_or("it would go without TLS, which only a host and port of --allow-private may")
    }

    /// Sends one request, whose URI is absolute. A redirect is returned as it is. A request that asks for a
    /// WebSocket, on a connection that can be upgraded, gets one.
    pub async fn http(self: &Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Refusal> {
        self.live()?;
        let (mut head, body) = request.into_parts();
        let (url, endpoint) = parse(&head.uri.to_string())?;
        // Neither userinfo nor the query is logged: both often hold credentials.
        let target = format!("{} {}://{endpoint}{}", head.method, url.scheme(), head.uri.path());
        // The address of a remote server that an earlier release installed may have a token in its path.
        let target = if self.config.needs_tls {
            capsule_policy::token_detection::redact_urls(&target)
        } else {
            target
        };

        let never = |why| self.deny(Area::Http, OPERATION, Denial::never(Kind::Net, &target, why));
        let upgrade = head
            .extensions
            .remove::<OnUpgrade>()
            .filter(|_| has_token(&head.headers, header::UPGRADE, "websocket"));
        let request = self
            .config
            .authority
            .has_rules(&endpoint.host)
            .then(|| self.read_request(&head, &endpoint, upgrade.is_some(), &[]));
        let wanted = request.as_ref().map_or(Operation::Http(&endpoint.host), Operation::Request);
        self.check_or_ask(Area::Http, OPERATION, &target, wanted).await?;
        if let Err(why) = self.check_tls(&url, &endpoint) {
            // A private address is the likelier cause, and its denial names the grant that lifts both.
            self.addresses(Area::Http, OPERATION, Kind::Net, &endpoint).await?;
            return Err(never(why));
        }

        self.prepare(&mut head, &url, &endpoint, upgrade.is_some()).map_err(never)?;

        let limits = &self.config.limits;
        let sent = Exceeded {
            what: "a request's body",
            setting: "maxRequestBytes",
            limit: limits.max_request_bytes,
        };
        let is_tls = url.scheme() == "https";
        let swap = Arc::new(Swap::new(self, &endpoint, is_tls, &target));
        let body = self.bounded(body, "http-stream.write-chunk", &target, sent);
        let body = match request {
            Some(_) => self.check_method_fields(&mut head, body, &endpoint, &target).await?,
            None => body,
        };
        let request = match self.apply_secret_filter(&url, &mut head, &target)? {
            true => swap.request(head, body).await?,
            false => Request::from_parts(head, body),
        };

        let is_head = request.method() == Method::HEAD;
        let to = Destination {
            endpoint: &endpoint,
            is_tls,
            target: &target,
            detail: if upgrade.is_some() { "WEBSOCKET" } else { "" },
        };
        let mut response = self.send_request(to, request).await?;
        let upgraded = match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => {
                let guest = upgrade.filter(|_| has_token(response.headers(), header::UPGRADE, "websocket"));
                Some((
                    guest.ok_or_else(|| never("the server switched to a protocol that was not asked for"))?,
                    hyper::upgrade::on(&mut response),
                ))
            }
            _ => None,
        };
        let response = response.map(|body| body.map_err(Into::into).boxed_unsync());
        let (mut head, body) =
            self.screen(&swap, response, is_head || upgraded.is_some()).map_err(never)?.into_parts();
        if let Some((guest, server)) = upgraded {
            mark_as_websocket(&mut head.headers);
            tokio::spawn(self.clone().carry_websocket(swap, guest, server));
        }
        let received = Exceeded {
            what: "a response's body",
            setting: "maxResponseBytes",
            limit: limits.max_response_bytes,
        };
        Ok(Response::from_parts(head, self.bounded(body, "http-stream.read-chunk", &target, received)))
    }

    /// Makes `head` a request for the checked host alone. Its path and query stay as they were written.
    fn prepare(
        &self,
        head: &mut Parts,
        url: &Url,
        endpoint: &Endpoint,
        is_websocket: bool,
    ) -> Result<(), &'static str> {
        if head.method == Method::CONNECT {
            return Err("CONNECT would open a tunnel, which needs net_connect");
        }
        // Git fetches with a POST.
        let is_download = head.method.is_safe() || head.uri.path().ends_with("/git-upload-pack");
        if self.config.downloads_only && !is_download {
            return Err("an installation may only download");
        }
        let names_the_host = |value: &HeaderValue| {
            let named =
                value.to_str().ok().and_then(|value| Url::parse(&format!("{}://{value}", url.scheme())).ok());
            named.is_some_and(|named| Host::of(&named).as_ref() == Ok(&endpoint.host))
        };
        if !head.headers.get_all(header::HOST).iter().all(names_the_host) {
            return Err("its Host header names another host");
        }
        let is_chunked = head.headers.contains_key(header::TRANSFER_ENCODING);
        let takes_trailers = has_token(&head.headers, header::TE, "trailers");
        strip_hop_by_hop(&mut head.headers);
        if is_chunked {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        if takes_trailers {
            head.headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        if is_websocket {
            mark_as_websocket(&mut head.headers);
        }

        const MALFORMED: &str = "it cannot be written as an HTTP request";
        let authority = url.port().map_or_else(|| endpoint.host.to_string(), |_| endpoint.to_string());
        let path = head.uri.path_and_query().map_or("", |path| path.as_str());
        let mut uri = Uri::builder().path_and_query(format!("/{}", path.strip_prefix('/').unwrap_or(path)));
        if head.version == Version::HTTP_2 {
            head.headers.remove(header::HOST);
            uri = uri.scheme(url.scheme()).authority(authority);
        } else {
            head.headers.insert(header::HOST, authority.try_into().map_err(|_| MALFORMED)?);
            head.version = Version::HTTP_11;
        }
        head.uri = uri.build().map_err(|_| MALFORMED)?;

        // A secret could not be masked in an echo that is compressed.
        if self.masks().hidden.is_some() {
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            ["sec-websocket-extensions", "grpc-accept-encoding"]
                .into_iter()
                .for_each(|name| _ = head.headers.remove(name));
        }
        Ok(())
    }
}
