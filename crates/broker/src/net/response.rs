//! What happens to bodies on their way: size limits, and the masking of secrets.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use http::header::{self, HeaderMap, HeaderValue};
use http::{Response, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Frame, SizeHint};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use super::Body;
use super::BodyError;
use super::http::strip_hop_by_hop;
use super::secret_swap::Swap;
use super::token_response::TokenFilter;
use crate::audit::Area;
use crate::secrets::Mask;
use crate::{Broker, Exceeded};

type Pieces = Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>;

impl Broker {
    /// A response as the guest may see it: with a placeholder wherever it holds a secret.
    pub(super) fn screen(
        self: &Arc<Self>,
        swap: &Arc<Swap>,
        response: Response<Body>,
        is_head: bool,
    ) -> Result<Response<Body>, &'static str> {
        let (mut head, body) = response.into_parts();
        head.extensions.remove::<hyper::ext::ReasonPhrase>();
        let coded = head
            .headers
            .get_all(header::TRANSFER_ENCODING)
            .iter()
            .any(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"chunked"));
        strip_hop_by_hop(&mut head.headers);
        let Some(mask) = self.masks().hidden.clone() else { return Ok(Response::from_parts(head, body)) };

        head.headers = self.masked_headers(&mask, swap, &head.headers);
        if is_head
            || hyper::body::Body::is_end_stream(&body)
            || [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&head.status)
        {
            return Ok(Response::from_parts(head, body));
        }
        // gRPC tells its status in trailers.
        let (keep_trailers, trailers) = std::sync::mpsc::channel();
        let data = BodyStream::new(body.map_err(io::Error::other)).try_filter_map(move |frame| {
            let data =
                frame.into_data().map_err(|frame| frame.into_trailers().map(|all| keep_trailers.send(all)));
            std::future::ready(Ok(data.ok()))
        });
        let (broker, own_mask, own_swap) = (self.clone(), mask.clone(), swap.clone());
        let trailers = futures_util::stream::iter(std::iter::from_fn(move || trailers.try_recv().ok()))
            .map(move |all| Ok(Frame::trailers(broker.masked_headers(&own_mask, &own_swap, &all))));
        let plain = decoded(&head.headers, Box::pin(data)).filter(|_| !coded);
        let plain = plain.ok_or("the response has an encoding in which a secret could not be masked")?;
        let plain = match swap.create_token_filter(&head) {
            Some(filter) => replace_tokens(filter, plain),
            None => plain,
        };
        let (mask, swap) = (Arc::new(mask), swap.clone());
        let plain = Box::pin(masked(move || swap.get_token_mask(), plain));
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.remove(header::CONTENT_LENGTH);
        Ok(Response::from_parts(
            head,
            StreamBody::new(
                masked(move || Some(mask.clone()), plain)
                    .map_ok(Frame::data)
                    .map_err(BodyError::from)
                    .chain(trailers),
            )
            .boxed_unsync(),
        ))
    }

    fn masked_headers(&self, mask: &Mask, swap: &Swap, headers: &HeaderMap) -> HeaderMap {
        let shown = headers.iter().filter(|(name, _)| {
            !self.secrets.iter().any(|secret| name.as_str().contains(&secret.value.trim().to_lowercase()))
        });
        let token_mask = swap.get_token_mask();
        let masked = |value: &HeaderValue| {
            let value = mask.bytes(value.as_bytes());
            HeaderValue::from_bytes(&token_mask.iter().fold(value, |value, mask| mask.bytes(&value))).ok()
        };
        shown.filter_map(|(name, value)| Some((name.clone(), masked(value)?))).collect()
    }

    pub(super) fn bounded(
        self: &Arc<Self>,
        body: Body,
        operation: &'static str,
        target: &str,
        exceeded: Exceeded,
    ) -> Body {
        Bounded { body, broker: self.clone(), operation, target: target.to_owned(), exceeded, passed: 0 }
            .boxed_unsync()
    }
}

/// The broker asked for no compression, but a server may not listen.
fn decoded(headers: &HeaderMap, pieces: Pieces) -> Option<Pieces> {
    fn stream(decoder: impl AsyncRead + Send + 'static) -> Option<Pieces> {
        Some(Box::pin(ReaderStream::with_capacity(decoder, 1 << 16)))
    }
    let codings: Vec<_> = headers
        .get_all(header::CONTENT_ENCODING)
        .iter()
        .map(|coding| coding.as_bytes().to_ascii_lowercase())
        .collect();
    match codings.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
        [] | [b"identity"] => Some(pieces),
        [b"gzip" | b"x-gzip"] => {
            let mut decoder = GzipDecoder::new(StreamReader::new(pieces));
            decoder.multiple_members(true);
            stream(decoder)
        }
        [b"deflate"] => stream(ZlibDecoder::new(StreamReader::new(pieces))),
        [b"br"] => stream(BrotliDecoder::new(StreamReader::new(pieces))),
        [b"zstd"] => {
            let mut decoder = ZstdDecoder::new(StreamReader::new(pieces));
            decoder.multiple_members(true);
            stream(decoder)
        }
        _ => None,
    }
}

/// Ends at the first error, after which `filter` may hold part of a token.
fn replace_tokens(filter: TokenFilter, pieces: Pieces) -> Pieces {
    Box::pin(futures_util::stream::try_unfold(Some((filter, pieces)), |state| async move {
        let Some((mut filter, mut pieces)) = state else { return Ok(None) };
        Ok::<_, io::Error>(Some(match pieces.try_next().await? {
            Some(piece) => (Bytes::from(filter.filter_chunk(&piece)?), Some((filter, pieces))),
            None => (Bytes::from(filter.finish()?), None),
        }))
    }))
}

/// `get_mask` is called for each piece, since a response can add tokens to its own mask.
fn masked(
    get_mask: impl Fn() -> Option<Arc<Mask>> + Send,
    pieces: Pieces,
) -> impl Stream<Item = io::Result<Bytes>> + Send {
    let mut held = Vec::new();
    // After an error, what is held may be half of a secret, so it is never released.
    let mut failed = false;
    pieces
        .map(Some)
        .chain(futures_util::stream::iter([None]))
        .map(move |piece| match (piece, get_mask()) {
            (piece, None) => piece.unwrap_or(Ok(Bytes::new())),
            (Some(piece), Some(mask)) => {
                piece.map(|piece| mask.piece(&mut held, &piece)).inspect_err(|_| failed = true)
            }
            (None, _) if failed => Ok(Bytes::new()),
            (None, Some(mask)) => Ok(mask.bytes(&held).into()),
        })
        .try_filter(|piece| std::future::ready(!piece.is_empty()))
}

/// A body that fails once it has passed its limit, or its call is over.
struct Bounded {
    body: Body,
    broker: Arc<Broker>,
    operation: &'static str,
    target: String,
    exceeded: Exceeded,
    passed: u64,
}

impl hyper::body::Body for Bounded {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        self.broker.live()?;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(task)).transpose()?;
        let bytes = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        self.passed += bytes as u64;
        if bytes > 0 {
            self.broker.trace_bytes(Area::Http, self.operation, || self.target.clone(), bytes);
        }
        if self.passed > self.exceeded.limit {
            return Poll::Ready(Some(Err(self
                .broker
                .exceed(Area::Http, "http-body", &self.target, self.exceeded)
                .into())));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
