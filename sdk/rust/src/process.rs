//! Commands, under the capability `host_process`. Each runs in a sandbox of its own, with the
//! capsule's grants, and ends with the call at the latest.

use std::io::Result;

use serde::Deserialize;
use serde_json::json;

use crate::host::request;

/// A command to run. No shell reads its words.
#[derive(Debug, Clone, Default)]
pub struct Command<'a> {
    /// The program and its arguments.
    pub argv: &'a [&'a str],
    /// Its standard input.
    pub stdin: &'a str,
    /// Its working folder, relative to the workspace.
    pub cwd: &'a str,
}

/// What a command has printed since it was last asked.
#[derive(Debug, Clone, Deserialize)]
pub struct Output {
    /// Its exit status, once it has ended: 128 plus the number if a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// A command that runs in the background.
#[derive(Debug, Deserialize)]
pub struct Child(u64);

impl<'a> Command<'a> {
    /// A command with no input, in the workspace.
    pub fn new(argv: &'a [&'a str]) -> Self {
        Self { argv, ..Self::default() }
    }

    /// Runs it to its end.
    pub fn output(&self) -> Result<Output> {
        self.start(false)
    }

    /// Starts it in the background.
    pub fn spawn(&self) -> Result<Child> {
        self.start(true)
    }

    fn start<T: serde::de::DeserializeOwned>(&self, background: bool) -> Result<T> {
        request(
            json!({ "op": "spawn", "argv": self.argv, "stdin": self.stdin, "cwd": self.cwd, "background": background }),
        )
    }
}

impl Child {
    /// Takes its output so far.
    pub fn read(&self) -> Result<Output> {
        request(json!({ "op": "commandRead", "id": self.0 }))
    }

    /// Kills it and all its children.
    pub fn kill(&self) -> Result<()> {
        request(json!({ "op": "commandKill", "id": self.0 }))
    }

    /// Waits for it to end, and takes the rest of its output.
    pub fn wait(self) -> Result<Output> {
        request(json!({ "op": "commandWait", "id": self.0 }))
    }
}
