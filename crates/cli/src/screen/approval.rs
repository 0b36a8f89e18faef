//! Renders every field of an approval, and of the manifest that it pins.

use capsule_host::Active;
use capsule_host::policy::{
    Approval, Contributions, InstallOptions, Kind, Lifetime, Manifest, Pins, Runtime, shell_words,
};

use super::page::Page;
use super::reach::{self, joined};

/// An approval as the parts from which each screen is assembled. All text is escaped.
pub struct Sections {
    /// Where the capsule comes from, and how it runs.
    pub launch: String,
    /// Its variables, what it can reach, and whom it serves.
    pub authority: String,
    /// The digests that it is bound to. Only the detailed screen has them.
    pub pins: String,
    /// The entries that have no effect on this version. Only the detailed screen has them.
    pub unused: String,
}

impl Sections {
    /// Destructures without `..`, so a new field does not compile until a section shows it.
    pub fn new(capsule: &Active) -> Self {
        let Approval {
            source,
            version,
            generated,
            interpreter,
            install: InstallOptions { with, python, node, program, headers, mounts },
            prefix,
            pins,
            previous,
            contributes: Contributions { tools, prompt_sections, prompt_hook },
            grants,
            narrowed,
            allow_private,
            reveal,
            secret_in,
            ask,
            confirm,
            only_for,
            only_in,
            act_for,
            listen_port,
            env,
            limits,
        } = capsule.approval();
        let Manifest {
            runtime,
            args,
            lifetime,
            requests,
            env: variables,
            handlers,
            // The title shows these.
            name: _,
            version: _,
            description: _,
            // The approval has its own copies: `pins.artifact` and `contributes`.
            sha256: _,
            contributes: _,
            // The layout of the author's directory.
            format: _,
            source: _,
            entry: _,
        } = capsule.manifest();

        let mut launch = Page::default();
        let launch_rows = [
            ("source", crate::tokens::redact_urls(source)),
            ("runs as", describe_runtime(capsule, *runtime, *lifetime)),
            ("runs on", shell_words(interpreter.iter().map(String::as_str))),
            ("python", joined(python)),
            ("node", joined(node)),
            ("program", joined(program)),
            ("with", joined(with)),
            (
                "arguments",
                if args.is_empty() { String::new() } else { format!("{:?}", super::arguments(capsule)) },
            ),
            ("prefix", joined(prefix)),
            ("limits", joined(toml::to_string(limits).unwrap_or_default().lines())),
        ];
        write_rows(&mut launch, launch_rows);

        let mut authority = Page::default();
        authority.heading("Its headers:", headers, |page, (name, value)| {
            page.line(2, format_args!("{name}: {value}"))
        });
        authority.heading("Variables:", variables, |page, (name, variable)| {
            let line =
                reach::describe_variable(capsule, name, variable, env.get(name), reveal.contains(name));
            let locations = secret_in.iter().filter(|entry| entry.name == *name);
            page.line(2, locations.fold(line, |line, entry| format!("{line}, also in {}", entry.place)));
        });
        let mut lines = if capsule.is_remote() { Vec::new() } else { reach::grants(capsule) };
        lines.extend(mounts.iter().map(|(target, directory)| {
            format!("- find {} at {} too", directory.display(), target.display())
        }));
        lines.extend(
            allow_private
                .iter()
                .map(|endpoint| format!("! reach {endpoint}, on this machine or its own network")),
        );
        lines.extend(act_for.iter().map(|principal| format!("! publish and receive events as {principal}")));
        lines.extend(
            listen_port.map(|port| format!("! be reached by your other programs, at 127.0.0.1:{port}")),
        );
        lines.extend(
            handlers.iter().map(|(topics, name)| format!("- handle the events on {topics} with {name}")),
        );
        lines.extend(
            prompt_hook.then(|| "! read the user's messages, and add context that the user can see".into()),
        );
        lines.extend(ask.then(|| "- ask you for other hosts, requests and protected files".into()));
        authority.heading("It can:", lines, |page, line| page.line(2, line));
        let (withheld, unrequested): (Vec<_>, Vec<_>) =
            narrowed.iter().partition(|entry| requests.contains(entry));
        authority.heading("It asked for more, and is not granted all of:", withheld, |page, request| {
            page.line(2, format_args!("- {request}"))
        });
        authority.0.push('\n');
        if !confirm.is_empty() {
            authority.line(0, format_args!("You confirm each call of: {}.", joined(confirm)));
        }
        if let Some(audience) = reach::describe_audience(only_for.as_ref(), only_in.as_ref()) {
            authority.line(0, audience);
        }
        authority.line(0, reach::describe_confinement(capsule));

        let (mut pin_page, Pins { manifest, artifact, descriptors }) = (Page::default(), pins);
        let pin_rows = [
            ("revision", version.clone()),
            (
                "manifest",
                format!("sha256:{manifest}{}", if *generated { ", generated from flags" } else { "" }),
            ),
            ("artifact", format!("sha256:{artifact}")),
            ("tools", format!("sha256:{descriptors}")),
            ("previous", joined(previous.map(|previous| format!("sha256:{}", previous.artifact)))),
        ];
        write_rows(&mut pin_page, pin_rows);

        let (held, offered) = (capsule.authority().held(), capsule.descriptors());
        let mut entries: Vec<_> = grants
            .iter()
            .filter(|grant| !held.contains(grant))
            .map(|grant| format!("grant {grant}"))
            .collect();
        entries.extend(unrequested.iter().map(|request| format!("withheld {request}")));
        // A server that has not been started has no descriptors to compare with.
        if *offered != Default::default() {
            let absent_tools =
                tools.iter().filter(|name| offered.tools.iter().all(|tool| tool.name != **name));
            entries.extend(absent_tools.map(|name| format!("tool {name}")));
            let absent_sections = prompt_sections
                .iter()
                .filter(|name| offered.prompt_sections.iter().all(|section| section.name != **name));
            entries.extend(absent_sections.map(|name| format!("prompt section {name}")));
        }
        let mut unused = Page::default();
        unused.heading(
            "In its approval, beyond what this version requests or offers:",
            entries,
            |page, entry| page.line(2, entry),
        );

        Self { launch: launch.0, authority: authority.0, pins: pin_page.0, unused: unused.0 }
    }
}

/// Writes each row whose value is not empty.
fn write_rows(page: &mut Page, rows: impl IntoIterator<Item = (&'static str, String)>) {
    for (label, value) in rows.into_iter().filter(|(_, value)| !value.is_empty()) {
        page.line(2, format_args!("{label:9} {value}"));
    }
}

fn describe_runtime(capsule: &Active, runtime: Runtime, lifetime: Lifetime) -> String {
    let runtime = match runtime {
        Runtime::Wasm => "WebAssembly",
        Runtime::Node => "JavaScript",
        Runtime::Mcp if capsule.is_remote() => "a remote MCP server",
        Runtime::Mcp => "an MCP server",
    };
    let lifetime = match lifetime {
        Lifetime::Call if capsule.is_remote() => "with a session for each call",
        Lifetime::Connection if capsule.is_remote() => "with a session for each client connection",
        Lifetime::Call => "in a fresh sandbox for each call",
        Lifetime::Connection => "in one sandbox for each client connection",
    };
    let uplink =
        if capsule.authority().held().has(Kind::Uplink) { ", and one that keeps running" } else { "" };
    format!("{runtime}, {lifetime}{uplink}")
}
