//! A running `capsule serve --http`, spoken to in raw HTTP so that a test can send anything.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::site::Site;

pub struct HttpServer {
    pub process: Child,
    pub address: String,
    log: BufReader<ChildStderr>,
}

pub fn issue(site: &Site, principal: &str) -> String {
    site.capsule(&["token", "issue", "--principal", principal]).ok().stdout.trim().to_owned()
}

impl HttpServer {
    pub fn start(site: &Site, flags: &[&str]) -> Self {
        let mut process =
            site.program().args(["serve", "--http", "0"]).args(flags).stderr(Stdio::piped()).spawn().unwrap();
        let mut server =
            Self { log: BufReader::new(process.stderr.take().unwrap()), process, address: String::new() };
        server.address = server.says("Serving MCP at http://").trim_end_matches("/mcp").to_owned();
        server
    }

    /// Waits for a line with these words on standard error, and returns what follows them.
    pub fn says(&mut self, words: &str) -> String {
        let after = |line: String| Some(line.split_once(words)?.1.to_owned());
        self.log.by_ref().lines().map(Result::unwrap).find_map(after).expect(words)
    }

    pub fn url(&self) -> String {
        format!("http://{}/mcp", self.address)
    }

    pub fn terminate(&self) {
        let pid = rustix::process::Pid::from_child(&self.process);
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    }

    pub fn connect(&self) -> Wire {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Wire(BufReader::new(stream))
    }

    /// Sends the request on a new connection, and leaves the reply unread.
    pub fn open(&self, request: &Request) -> Wire {
        let mut wire = self.connect();
        wire.write(&(request.head() + &request.body));
        wire
    }

    pub fn ask(&self, request: &Request) -> Reply {
        self.open(request).reply()
    }

    /// Starts a session of the earlier era, and returns its id.
    pub fn session(&self, token: &str) -> String {
        let client = json!({ "name": "test", "version": "0" });
        let params = json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client });
        let reply = self.ask(&Request::message(token, "initialize", params));
        let id = reply.header("mcp-session-id").expect(&reply.body).to_owned();
        let initialized = Request::message(token, "notifications/initialized", json!({}));
        assert_eq!(self.ask(&initialized.with("mcp-session-id", &id)).status, 202);
        id
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[derive(Clone)]
pub struct Request {
    line: String,
    headers: Vec<(String, String)>,
    pub body: String,
}

impl Request {
    /// `line` is a method and a path.
    pub fn bare(line: &str) -> Self {
        Self { line: line.into(), headers: Vec::new(), body: String::new() }
            .with("host", "localhost")
            .with("accept", "application/json, text/event-stream")
    }

    pub fn message(token: &str, method: &str, params: Value) -> Self {
        let mut message = json!({ "jsonrpc": "2.0", "method": method, "params": params });
        if !method.starts_with("notifications/") {
            message["id"] = 1.into();
        }
        let body = message.to_string();
        let request = Self::bare("POST /mcp").by(token).with("content-type", "application/json");
        Self { body: body.clone(), ..request.with("content-length", &body.len().to_string()) }
    }

    pub fn stateless(token: &str, method: &str, mut params: Value) -> Self {
        params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
        params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = json!({});
        let name = params["name"].as_str().unwrap_or_default().to_owned();
        Self::message(token, method, params)
            .with("mcp-protocol-version", "2026-07-28")
            .with("mcp-method", method)
            .with("mcp-name", &name)
    }

    pub fn by(self, token: &str) -> Self {
        self.with("authorization", &format!("Bearer {token}"))
    }

    /// Sets a header, or with an empty value removes it.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self.headers.extend((!value.is_empty()).then(|| (name.into(), value.into())));
        self
    }

    pub fn head(&self) -> String {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("{} HTTP/1.1\r\n{headers}\r\n", self.line)
    }
}

pub struct Wire(BufReader<TcpStream>);

impl Wire {
    pub fn write(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// Sends `piece` until the server hangs up, and returns how many bytes that took. It stops at 1 GiB.
    pub fn flood(&mut self, piece: &str) -> usize {
        self.0.get_ref().set_write_timeout(Some(Duration::from_secs(60))).unwrap();
        let sent = |_: &usize| self.0.get_mut().write_all(piece.as_bytes()).is_ok();
        (0..1 << 30).step_by(piece.len()).take_while(sent).count() * piece.len()
    }

    /// The next reply, up to its body.
    pub fn head(&mut self) -> Reply {
        let lines = self.0.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        Reply { status: head[0][9..12].parse().unwrap(), head, body: String::new() }
    }

    /// The next piece of a stream, or `None` at its end.
    pub fn chunk(&mut self) -> Option<String> {
        let size = self.0.by_ref().lines().next()?.unwrap();
        let chunk = self.exactly(usize::from_str_radix(&size, 16).unwrap() + 2);
        (size != "0").then_some(chunk)
    }

    pub fn reply(&mut self) -> Reply {
        let reply = self.head();
        let body = match reply.header("content-length") {
            Some(length) => self.exactly(length.parse().unwrap()),
            None if reply.status == 204 => String::new(),
            None => std::iter::from_fn(|| self.chunk()).collect(),
        };
        Reply { body, ..reply }
    }

    /// Waits for the server to end the stream that is being read, within a few keep-alives.
    #[track_caller]
    pub fn ends(&mut self) {
        assert!((0..4).any(|_| self.chunk().is_none()), "the stream goes on");
    }

    /// Waits for the server to close the connection.
    #[track_caller]
    pub fn closes(&mut self) {
        if let Err(error) = self.0.read_to_end(&mut Vec::new()) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
    }

    pub fn is_silent(&self) -> bool {
        rustix::io::ioctl_fionread(self.0.get_ref()).unwrap() == 0
    }

    fn exactly(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    head: Vec<String>,
    pub body: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The result, which must have come as plain JSON.
    #[track_caller]
    pub fn result(&self) -> Value {
        assert_eq!((self.status, self.header("content-type")), (200, Some("application/json")), "{self:?}");
        serde_json::from_str::<Value>(&self.body).unwrap().get("result").expect(&self.body).clone()
    }

    #[track_caller]
    pub fn text(&self) -> String {
        self.result()["content"][0]["text"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn refused(&self, status: u16, words: &str) {
        assert!(self.status == status && self.body.contains(words), "{self:?}");
    }
}
