//! What `sync` shows of an entry before it asks.

use std::path::Path;

use capsule_host::policy::{Escaped, InstallOptions, Kind, Lifetime};

use super::entry::Entry;
use crate::{screen, tokens};

/// One thing that an entry may do, or is started with.
#[derive(Debug, Clone, PartialEq)]
pub struct Fact {
    pub kind: FactKind,
    /// Escaped for a terminal.
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FactKind {
    /// `--yes` confirms it for a new capsule.
    Ordinary,
    /// As `Ordinary`, and its removal can be a widening.
    Restriction,
    /// As `Ordinary`. A new capsule's title lists these.
    Tool,
    /// `--yes` confirms it only together with `--accept`.
    Unusual,
}

impl Fact {
    pub fn new(kind: FactKind, text: impl std::fmt::Display) -> Self {
        Self { kind, text: Escaped(text).to_string() }
    }
}

impl Entry {
    /// Destructures without `..`, so a new key of the file does not compile until it is shown.
    pub fn list_facts(&self) -> Vec<Fact> {
        use FactKind::{Ordinary, Restriction, Tool, Unusual};
        let Self {
            // The title shows these.
            source: _,
            version: _,
            // Digests only restrict which bytes are accepted. The title names each one that changes.
            manifest: _,
            artifact: _,
            descriptors: _,
            packages: _,
            tools,
            prefix,
            interpreter,
            args,
            lifetime,
            allow_private,
            reveal,
            secret_in,
            act_for,
            listen_port,
            ask,
            confirm,
            local_env,
            grants,
            narrowed,
            env,
            secrets,
            install: InstallOptions { with, python, node, program, headers, mounts },
        } = self;
        let mut facts = Vec::new();
        let mut add = |kind, text: String| facts.push(Fact::new(kind, text));
        for grant in grants.iter() {
            let kind = match grant.kind() {
                _ if screen::is_unusual(grant) => Unusual,
                Kind::Http => Restriction,
                _ => Ordinary,
            };
            add(kind, grant.to_string());
        }
        for request in narrowed.iter() {
            add(if request.kind() == Kind::Http { Restriction } else { Ordinary }, format!("not {request}"));
        }
        for (name, hosts) in secrets {
            let hosts = if hosts.is_empty() { "no host".into() } else { screen::joined(hosts) };
            add(Ordinary, format!("secret {name} to {hosts}"));
        }
        reveal.iter().for_each(|name| add(Unusual, format!("sees the secret {name}")));
        secret_in.iter().for_each(|entry| add(Unusual, format!("secret_in {entry}")));
        allow_private.iter().for_each(|endpoint| add(Unusual, format!("allow_private {endpoint}")));
        act_for.iter().for_each(|principal| add(Unusual, format!("act_for {principal}")));
        listen_port.iter().for_each(|port| add(Unusual, format!("listen_port {port}")));
        if *ask {
            add(Ordinary, "ask".into());
        }
        confirm.iter().for_each(|tool| add(Restriction, format!("confirm {tool}")));
        match lifetime {
            Some(Lifetime::Call) => add(Restriction, "lifetime call".into()),
            Some(Lifetime::Connection) => add(Ordinary, "lifetime connection".into()),
            None => {}
        }
        tools.iter().for_each(|tool| add(Tool, format!("tool {tool}")));
        prefix.iter().for_each(|prefix| add(Ordinary, format!("prefix {prefix}")));
        env.iter()
            .for_each(|(name, value)| add(Ordinary, format!("{name}={}", tokens::masked_value(name, value))));
        local_env.iter().for_each(|name| add(Ordinary, format!("sees your value of {name}")));
        headers.iter().for_each(|(name, value)| {
            add(Ordinary, format!("header {name}: {}", tokens::masked_value(name, value)))
        });
        with.iter()
            .for_each(|requirement| add(Ordinary, format!("with {}", tokens::redact_urls(requirement))));
        program.iter().for_each(|program| add(Ordinary, format!("program {program}")));
        for (target, directory) in mounts {
            add(Unusual, format!("mount {} at {}", directory.display(), target.display()));
        }
        // Any value but a version names a program, which the host may run to identify it.
        for (key, value) in [("python", python), ("node", node)] {
            if let Some(value) = value {
                let is_ordinary = is_version_range(value) || is_system_interpreter(value);
                add(if is_ordinary { Ordinary } else { Unusual }, format!("{key} {value}"));
            }
        }
        // The first word is fetched instead of `source`, and a later one can name another script.
        match &interpreter[..] {
            [] => {}
            [command] if is_system_interpreter(command) => {
                add(Ordinary, format!("interpreter {interpreter:?}"))
            }
            _ => add(Unusual, format!("interpreter {interpreter:?}")),
        }
        if !args.is_empty() {
            add(Ordinary, format!("arguments {:?}", tokens::masked_arguments(args)));
        }
        facts
    }
}

fn is_version_range(value: &str) -> bool {
    value.starts_with(|c: char| c.is_ascii_digit() || "<>=^~".contains(c)) && !value.contains('/')
}

/// Returns whether `command` is Node or Python, on `PATH` or in a system directory.
fn is_system_interpreter(command: &str) -> bool {
    let (directory, name) = command.rsplit_once('/').unwrap_or(("/usr/bin", command));
    ["/bin", "/usr/bin", "/usr/local/bin"].iter().any(|system| Path::new(system) == Path::new(directory))
        && ["node", "nodejs", "python"]
            .contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
}
