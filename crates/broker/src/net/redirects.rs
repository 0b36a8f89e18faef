//! Following redirects, for guests whose HTTP interface has no client of its own to do it.

use std::sync::Arc;

use http::{Method, Request, Response, StatusCode, header};
use rustix::io::Errno;
use url::Url;

use super::Body;
use crate::{Broker, Refusal};

/// As many as the Fetch standard allows.
const MAX_REDIRECTS: usize = 20;

impl Broker {
    /// As [`Self::http`], which checks each hop afresh. A redirect that would need a body to be
    /// sent again is returned as it is.
    pub async fn http_following(
        self: &Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Refusal> {
        for _ in 0..=MAX_REDIRECTS {
            let (method, uri, mut headers) =
                (request.method().clone(), request.uri().to_string(), request.headers().clone());
            let response = self.http(request).await?;
            let is_bodiless = method == Method::GET || method == Method::HEAD;
            let next_method = match response.status() {
                StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND if method == Method::POST => Method::GET,
                StatusCode::SEE_OTHER if !is_bodiless => Method::GET,
                status if is_bodiless && [301, 302, 303, 307, 308].contains(&status.as_u16()) => method,
                _ => return Ok(response),
            };
            let Some(location) = response.headers().get(header::LOCATION) else { return Ok(response) };
            let from = Url::parse(&uri).map_err(|_| Errno::INVAL)?;
            let to = from.join(&String::from_utf8_lossy(location.as_bytes())).map_err(|_| Errno::INVAL)?;

            let of_this_hop =
                [header::HOST, header::CONTENT_LENGTH, header::CONTENT_TYPE, header::CONTENT_ENCODING];
            let credentials =
                [header::AUTHORIZATION, header::COOKIE].into_iter().filter(|_| from.origin() != to.origin());
            of_this_hop.into_iter().chain(credentials).for_each(|name| _ = headers.remove(name));
            request = Request::builder()
                .method(next_method)
                .uri(to.as_str())
                .body(Body::default())
                .map_err(|_| Errno::INVAL)?;
            *request.headers_mut() = headers;
        }
        Err(Errno::LOOP.into())
    }
}
