//! Replaces the tokens in a token endpoint's response with placeholders.

mod fields;

use std::io;
use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::response::Parts;
use url::form_urlencoded;

use self::fields::{find_form_tokens, find_json_tokens};
use super::secret_swap::Swap;

/// The limit on the bytes that are withheld from the guest while they are searched.
const MAX_BUFFERED_BYTES: usize = 8 << 20;

/// A shorter body cannot hold a token, and masking a shorter value would corrupt unrelated text.
pub(super) const MIN_TOKEN_BYTES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Before the first byte that is neither whitespace nor part of a byte order mark.
    Start,
    Json {
        depth: usize,
        is_in_string: bool,
        is_escaped: bool,
    },
    Form,
    /// The rest of the body is not searched.
    Finished,
}

/// A streaming filter for a response body. It withholds the JSON document or the form at the start of the body.
/// The format is detected by content, since the guest's `Accept` header can choose the `Content-Type`.
pub(super) struct TokenFilter {
    swap: Arc<Swap>,
    /// The index of the secret that the request carried.
    secret_index: usize,
    /// Whether every token field is replaced, and not only those of an object with a token response's shape.
    is_token_request: bool,
    /// Whether a body that cannot be searched is refused.
    is_strict: bool,
    is_jsonp: bool,
    state: State,
    buffer: Vec<u8>,
    /// The offset in `buffer` of the JSON document or the form.
    document_start: usize,
}

impl TokenFilter {
    pub fn new(swap: Arc<Swap>, secret_index: usize, is_token_request: bool, head: &Parts) -> Self {
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let is_strict = is_token_request && head.status.is_success();
        Self {
            swap,
            secret_index,
            is_token_request,
            is_strict,
            is_jsonp: !is_strict && content_type.is_some_and(|value| value.contains("javascript")),
            state: State::Start,
            buffer: Vec::new(),
            document_start: 0,
        }
    }

    /// Consumes `chunk`, and returns the bytes that can be forwarded.
    pub fn filter_chunk(&mut self, mut chunk: &[u8]) -> io::Result<Vec<u8>> {
        while let (false, [byte, rest @ ..]) = (self.state == State::Finished, chunk) {
            self.buffer.push(*byte);
            chunk = rest;
            // A strict filter parses the whole body, so that nothing follows the document unsearched.
            if self.scan_byte(*byte) && !self.is_strict {
                self.replace_tokens()?;
            } else if self.buffer.len() > MAX_BUFFERED_BYTES {
                self.skip_body()?;
            }
        }
        if self.state != State::Finished {
            return Ok(Vec::new());
        }
        self.buffer.extend_from_slice(chunk);
        Ok(std::mem::take(&mut self.buffer))
    }

    /// Returns the remaining bytes at the end of the body.
    pub fn finish(&mut self) -> io::Result<Vec<u8>> {
        if self.buffer.trim_ascii().len() >= MIN_TOKEN_BYTES {
            self.replace_tokens()?;
        }
        Ok(std::mem::take(&mut self.buffer))
    }

    /// Returns whether `byte` ends the document.
    fn scan_byte(&mut self, byte: u8) -> bool {
        match &mut self.state {
            State::Start if byte == b'{' || (byte == b'[' && self.is_token_request) => {
                self.document_start = self.buffer.len() - 1;
                self.state = State::Json { depth: 1, is_in_string: false, is_escaped: false };
            }
            State::Start
                if self.is_jsonp || byte.is_ascii_whitespace() || "\u{feff}".as_bytes().contains(&byte) => {}
            State::Start => {
                (self.state, self.document_start) = (State::Form, self.buffer.len() - 1);
                return !is_form_byte(byte);
            }
            State::Form => return !is_form_byte(byte),
            State::Json { is_in_string: is_in_string @ true, is_escaped, .. } => {
                *is_in_string = byte != b'"' || *is_escaped;
                *is_escaped = byte == b'\\' && !*is_escaped;
            }
            State::Json { depth, is_in_string, .. } => {
                match byte {
                    b'"' => *is_in_string = true,
                    b'{' | b'[' => *depth += 1,
                    b'}' | b']' => *depth = depth.saturating_sub(1),
                    _ => {}
                }
                return *depth == 0;
            }
            State::Finished => {}
        }
        false
    }

    /// Replaces the tokens of the document in `buffer`, and ends the search.
    fn replace_tokens(&mut self) -> io::Result<()> {
        let document = self.buffer[self.document_start..].trim_ascii_end();
        let is_json = matches!(self.state, State::Json { .. });
        let tokens = match self.state {
            State::Json { .. } => find_json_tokens(document),
            State::Form if document.iter().copied().all(is_form_byte) => find_form_tokens(document),
            _ => None,
        };
        let Some(tokens) = tokens else { return self.skip_body() };
        let (mut filtered, mut copied_length) = (Vec::new(), 0);
        for token in tokens.iter().filter(|token| self.is_token_request || token.is_in_token_response) {
            let Some(placeholder) = self.swap.hide_token(self.secret_index, token.kind, &token.value)? else {
                continue;
            };
            filtered.extend(&self.buffer[copied_length..self.document_start + token.range.start]);
            match is_json {
                true => serde_json::to_writer(&mut filtered, &placeholder)?,
                false => filtered
                    .extend(form_urlencoded::byte_serialize(placeholder.as_bytes()).flat_map(str::bytes)),
            }
            copied_length = self.document_start + token.range.end;
        }
        if copied_length > 0 && !self.is_token_request {
            self.swap.report_replaced_tokens();
        }
        filtered.extend(&self.buffer[copied_length..]);
        (self.buffer, self.state) = (filtered, State::Finished);
        Ok(())
    }

    /// Ends the search of a body that is neither JSON nor a form, or exceeds [`MAX_BUFFERED_BYTES`].
    fn skip_body(&mut self) -> io::Result<()> {
        if self.is_strict {
            return Err(self.swap.refuse_token_response());
        }
        self.state = State::Finished;
        Ok(())
    }
}

fn is_form_byte(byte: u8) -> bool {
    byte.is_ascii_graphic() && !b"\"<>{}".contains(&byte)
}
