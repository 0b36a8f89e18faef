//! Servers whose one tool runs a shell command in their cell: see `tests/servers`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::guests::repository;
use crate::support::site::{Ran, Site};

pub const WORKSPACE: [&str; 4] = ["--fs-read", "cwd://", "--fs-write", "cwd://"];

/// The text of `tests/servers/shell.EXTENSION`.
pub fn source(extension: &str) -> String {
    fs::read_to_string(repository(&format!("tests/servers/shell.{extension}"))).unwrap()
}

pub fn add(site: &Site, source: &str) -> Command {
    let mut command = site.program();
    command.args(["add", source, "--name", "shell", "--yes"]);
    command
}

/// Runs the commands on one connection to `serve`, and compares what each printed. `None` is a failure.
#[track_caller]
pub fn expect(site: &Site, rows: &[(&str, Option<&str>)]) {
    let serve = site.program();
    let script: Value = rows.iter().map(|(command, _)| json!(["sh", { "command": command }])).collect();
    let mut driver = Command::new("node");
    driver.env_clear().envs(serve.get_envs().filter_map(|(name, value)| Some((name, value?))));
    driver.current_dir(serve.get_current_dir().unwrap());
    driver.arg(repository("tests/servers/transcript.mjs")).arg(script.to_string());
    let answers = Ran::of(driver.arg(serve.get_program()).args(serve.get_args()).arg("serve")).json();
    for ((command, expected), answer) in rows.iter().zip(answers.as_array().unwrap()) {
        let printed =
            answer["content"][0]["text"].as_str().map(str::trim_end).filter(|_| answer["failed"] == false);
        assert_eq!(printed, *expected, "{command}: {answer}");
    }
}
