//! One JSON object a line, each with one key that says what it is. The other side is `integrations/dsh/host.js`.

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result};
use capsule_host::policy::CapsuleName;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, Lines};
use tokio::sync::mpsc;

use crate::streams;

pub const PROTOCOL: u32 = 1;

/// How many lines may wait for DSH to read them.
const BACKLOG: usize = 64;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Incoming {
    Start(Start),
    Answer(Outcome),
    /// The arguments stay text here, so that what a model got wrong fails its own call and no more.
    Call {
        id: u64,
        from: Agent,
        tool: String,
        arguments: Box<RawValue>,
    },
    Prompt {
        id: u64,
        from: Agent,
        input: String,
    },
    Cancel(u64),
    /// An agent's session is over.
    Leave(String),
    Withhold {
        capsule: CapsuleName,
        why: String,
    },
}

#[derive(Deserialize)]
pub struct Start {
    pub id: u64,
    pub protocol: u32,
    pub config: Box<RawValue>,
    pub node: PathBuf,
}

#[derive(Deserialize)]
pub struct Agent {
    pub session: String,
    pub workspace: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Outgoing<'a> {
    Ask {
        question: &'a str,
        about: Value,
    },
    /// Every capsule that is served, in place of the last offer.
    Offer(&'a [Value]),
    Progress {
        id: u64,
        step: Value,
    },
    Reply {
        id: u64,
        #[serde(flatten)]
        outcome: Outcome,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Value(Value),
    Error(String),
}

impl From<Outcome> for Result<Value, String> {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Value(value) => Ok(value),
            Outcome::Error(why) => Err(why),
        }
    }
}

pub struct Input(Lines<streams::Input>);

impl Input {
    pub fn new(stdin: streams::Input) -> Self {
        Self(stdin.lines())
    }

    /// `None` once DSH has gone. Cancelling loses nothing.
    pub async fn next(&mut self) -> Result<Option<Incoming>> {
        let line = self.0.next_line().await?;
        line.map(|line| serde_json::from_str(&line)).transpose().context("cannot understand the plugin")
    }
}

#[derive(Clone)]
pub struct Output(mpsc::Sender<Vec<u8>>);

impl Output {
    /// The future does the writing, and ends when every clone is dropped.
    pub fn new(mut stdout: streams::Output) -> (Self, impl Future<Output = io::Result<()>>) {
        let (sender, mut lines) = mpsc::channel::<Vec<u8>>(BACKLOG);
        let write = async move {
            while let Some(line) = lines.recv().await {
                stdout.write_all(&line).await?;
                stdout.flush().await?;
            }
            Ok(())
        };
        (Self(sender), write)
    }

    pub async fn send(&self, message: Outgoing<'_>) {
        _ = self.0.send(message.line()).await;
    }

    /// Drops the message if DSH is behind.
    pub fn send_if_room(&self, message: Outgoing<'_>) {
        _ = self.0.try_send(message.line());
    }

    pub async fn reply(&self, id: u64, outcome: Result<Value, String>) {
        self.send(Outgoing::Reply { id, outcome: outcome.map_or_else(Outcome::Error, Outcome::Value) }).await;
    }
}

impl Outgoing<'_> {
    fn line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).expect("every key is a string");
        line.push(b'\n');
        line
    }
}
