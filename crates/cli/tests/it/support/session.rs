//! A running `capsule serve`, spoken to over pipes.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::support::processes::{descendants, status};
use crate::support::site::Site;

pub struct Session {
    pub server: Child,
    answers: Lines<BufReader<ChildStdout>>,
    next_id: u64,
    early: HashMap<u64, Value>,
    pub instructions: Value,
    /// The notifications that came before answers.
    pub notified: Vec<Value>,
}

impl Session {
    pub fn start(context: &Site) -> Self {
        Self::start_with(context, &[])
    }

    pub fn start_with(context: &Site, flags: &[&str]) -> Self {
        Self::spawn(&mut context.program(), flags)
    }

    /// As [`Self::start_with`], for a `program` with an environment of its own.
    pub fn spawn(program: &mut std::process::Command, flags: &[&str]) -> Self {
        let mut server = program
            .arg("serve")
            .args(flags)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut session = Self {
            answers: BufReader::new(server.stdout.take().unwrap()).lines(),
            server,
            next_id: 0,
            early: HashMap::new(),
            instructions: Value::Null,
            notified: Vec::new(),
        };
        let client = json!({ "name": "test", "version": "0" });
        session.instructions = session.request(
            "initialize",
            json!({ "protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": client }),
        )["instructions"]
            .take();
        session.write(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }).to_string());
        session
    }

    pub fn write(&mut self, line: &str) {
        write!(self.server.stdin.as_ref().unwrap(), "{line}\r\n").unwrap();
    }

    pub fn send(&mut self, method: &str, params: Value) -> u64 {
        self.next_id += 1;
        self.write(
            &json!({ "jsonrpc": "2.0", "id": self.next_id, "method": method, "params": params }).to_string(),
        );
        self.next_id
    }

    pub fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        self.answer(id)
    }

    /// Waits for the result of a request that has been sent.
    pub fn answer(&mut self, id: u64) -> Value {
        loop {
            if let Some(result) = self.early.remove(&id) {
                return result;
            }
            let (id, result) = self.next_answer();
            self.early.insert(id, result);
        }
    }

    /// Waits for whichever result comes next, and returns it with its request's id.
    pub fn next_answer(&mut self) -> (u64, Value) {
        loop {
            let mut message: Value = serde_json::from_str(&self.answers.next().unwrap().unwrap()).unwrap();
            match message["id"].as_u64().filter(|_| message.get("method").is_none()) {
                Some(id) => return (id, message["result"].take()),
                None => self.notified.push(message),
            }
        }
    }

    /// The next line, as it was written.
    pub fn next_line(&mut self) -> String {
        self.answers.next().unwrap().unwrap()
    }

    pub fn cancel(&mut self, id: u64) {
        let params = json!({ "requestId": id });
        self.write(
            &json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params }).to_string(),
        );
    }

    pub fn start_probe(&mut self, steps: &[&[&str]]) -> u64 {
        self.send("tools/call", json!({ "name": "probe", "arguments": { "steps": steps } }))
    }

    /// The result's text, or the error's.
    pub fn probe(&mut self, steps: &[&[&str]]) -> Result<String, String> {
        let result = self.request("tools/call", json!({ "name": "probe", "arguments": { "steps": steps } }));
        let text = result["content"][0]["text"].as_str().unwrap().to_owned();
        if result["isError"] == true { Err(text) } else { Ok(text) }
    }

    /// Closes the host's input, and waits for it to exit.
    pub fn finish(mut self) {
        assert!(self.server.wait().unwrap().success());
    }

    pub fn processes(&self) -> Vec<u32> {
        descendants(self.server.id())
    }

    /// The cells that are frozen.
    pub fn spares(&self) -> Vec<u32> {
        self.processes().into_iter().filter(|&pid| status(pid, "State").starts_with('T')).collect()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        _ = self.server.kill();
        _ = self.server.wait();
    }
}

/// The text of all a result's blocks.
pub fn all_text(result: &Value) -> String {
    let blocks = result["content"].as_array().unwrap_or_else(|| panic!("{result}"));
    blocks.iter().flat_map(|block| block["text"].as_str()).collect::<Vec<_>>().join("\n")
}
