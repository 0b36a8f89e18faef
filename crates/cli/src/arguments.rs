//! The groups of flags that several commands share.

use std::collections::BTreeSet;
use std::num::NonZeroU16;
use std::path::PathBuf;

use capsule_host::policy::{
    Capabilities, Capability, Endpoint, EnvName, Kind, Principal, SecretHost, ToolName,
};
use capsule_host::{Grant, Terms};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, ValueEnum};

use crate::tokens::{TokenExtractor, parse_secret_hosts};

#[derive(Args)]
pub struct Call {
    /// The tool's name
    #[arg(id = "called", value_name = "TOOL")]
    pub tool: String,
    /// Its arguments. A value is read as JSON where the tool does not take a string
    #[arg(value_name = "KEY=VALUE", value_parser = pair::<String>)]
    pub words: Vec<(String, String)>,
    /// Its arguments as one JSON object, or `-` to read that from standard input
    #[arg(long, value_name = "ARGS", conflicts_with = "words")]
    pub json: Option<String>,
    /// How to print the result: `json` gives all its parts, as MCP has them
    #[arg(long, value_enum, default_value = "text")]
    pub format: Format,
}

#[derive(Args)]
#[command(
    after_help = "Everything that the capsule requests is granted, except that a capability flag limits its kind to the values given."
)]
pub struct Approval {
    #[command(flatten)]
    pub consent: crate::consent::Consent,
    /// Send this secret to these hosts, on port 443 unless another is named
    #[arg(long, value_name = "KEY=HOST[:PORT][,…]", value_parser = secret)]
    secret: Vec<(EnvName, BTreeSet<SecretHost>)>,
    /// With --yes, accept a prompt hook that the approved version does not have
    #[arg(long)]
    prompt_hook: bool,
    /// Let a package's installation download from this origin, or read this path
    #[arg(long, value_name = "ADDRESS")]
    pub allow_fetch: Vec<String>,
    #[command(flatten)]
    grants: Grants,
}

impl Approval {
    pub fn create_token_extractor(&self) -> TokenExtractor {
        self.grants.create_token_extractor(!self.consent.yes)
    }

    pub fn terms(&self, prefix: Option<ToolName>) -> Terms {
        let mut terms =
            Terms { prefix, grant: self.grants.grant(), prompt_hook: self.prompt_hook, ..Terms::default() };
        for (key, hosts) in &self.secret {
            terms.secret_hosts.entry(key.clone()).or_default().extend(hosts.clone());
        }
        terms
    }
}

#[derive(Args)]
pub struct Grants {
    /// Set one of the capsule's plain variables
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair::<EnvName>)]
    env: Vec<(EnvName, String)>,
    /// This value is a setting, though it looks like a token
    #[arg(long, value_name = "KEY")]
    plain: Vec<EnvName>,
    /// Serve every principal again, after --only-for
    #[arg(long, conflicts_with = "only_for")]
    for_everyone: bool,
    /// Serve every project again, after --only-in
    #[arg(long, conflicts_with = "only_in")]
    everywhere: bool,
    #[command(flatten)]
    revocable: Revocable,
}

#[derive(Args)]
pub struct Revocable {
    /// Let this granted host and port have a private or local address
    #[arg(long, value_name = "HOST:PORT")]
    allow_private: Vec<Endpoint>,
    /// Give the guest this secret's real value, which it can then send anywhere it reaches
    #[arg(long, value_name = "KEY")]
    reveal: Vec<EnvName>,
    /// Swap this secret in at this place of a request: query:NAME, path:/START or body:FIELD
    #[arg(long, value_name = "KEY=PLACE")]
    secret_in: Vec<capsule_host::policy::SecretIn>,
    /// Serve this principal, and from then on none that is not named so
    #[arg(long, value_name = "PRINCIPAL")]
    only_for: Vec<Principal>,
    /// Serve this project, and from then on none that is not named so
    #[arg(long, value_name = "DIR", value_parser = project)]
    only_in: Vec<PathBuf>,
    /// Let its uplink publish and subscribe as this principal
    #[arg(long, value_name = "PRINCIPAL")]
    act_for: Vec<Principal>,
    /// Put its listener on this loopback port, instead of on a Unix socket. For a server, let your browser reach this port of its own
    #[arg(long, value_name = "PORT")]
    listen_port: Option<NonZeroU16>,
    /// Expose this tool of an MCP server. With `add`, the others are hidden
    #[arg(long, value_name = "NAME")]
    tool: Vec<ToolName>,
    /// Ask about a refused host, request or protected file, instead of failing
    #[arg(long)]
    ask: bool,
    /// Ask before each call of this tool, showing its arguments
    #[arg(long, value_name = "TOOL")]
    confirm: Vec<ToolName>,
    #[command(flatten)]
    capabilities: CapabilityFlags,
}

impl Grants {
    pub fn plain_names(&self) -> &[EnvName] {
        &self.plain
    }

    pub fn create_token_extractor(&self, is_interactive: bool) -> TokenExtractor {
        TokenExtractor {
            plain_names: self.plain.iter().cloned().collect(),
            is_interactive,
            ..TokenExtractor::default()
        }
    }

    pub fn grant(&self) -> Grant {
        Grant {
            env: self.env.iter().cloned().collect(),
            for_everyone: self.for_everyone,
            everywhere: self.everywhere,
            ..self.revocable.grant()
        }
    }
}

impl Revocable {
    pub fn grant(&self) -> Grant {
        Grant {
            capabilities: self.capabilities.0.clone(),
            allow_private: self.allow_private.iter().cloned().collect(),
            reveal: self.reveal.iter().cloned().collect(),
            secret_in: self.secret_in.iter().cloned().collect(),
            only_for: self.only_for.iter().cloned().collect(),
            only_in: self.only_in.iter().cloned().collect(),
            act_for: self.act_for.iter().cloned().collect(),
            listen_port: self.listen_port,
            tools: self.tool.iter().cloned().collect(),
            ask: self.ask,
            confirm: self.confirm.iter().cloned().collect(),
            ..Grant::default()
        }
    }
}

#[derive(Args)]
pub struct Listing {
    /// How to print it
    #[arg(long, value_enum, default_value = "text")]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// One repeatable flag for each kind of capability, such as `--fs-read cwd://src`.
pub struct CapabilityFlags(pub Capabilities);

impl Args for CapabilityFlags {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(Kind::ALL.map(|kind| {
            let (value, help) = match kind {
                Kind::FsRead => ("SCOPE", "Read this file or folder: cwd://…, home://…, data://… or /…"),
                Kind::FsWrite => ("SCOPE", "Write this file or folder"),
                Kind::Net => (
                    "HOST",
                    "Send HTTP requests to this host and its subdomains, or with exact:HOST to it alone",
                ),
                Kind::Http => ("'METHODS HOST/PATH'", "Send these requests, and no others to that host, such as 'GET,HEAD api.github.com/repos/acme/**'"),
Kind::NetConnect => ("HOST:PORT", "Open TCP connections to this host and port"),
                Kind::NetBind => ("", "Accept connections"),
                Kind::HostProcess => ("COMMAND", "Run commands that start with these words. For a server, put this program of yours in its cell"),
                Kind::Kv => ("STORE", "Use this key-value store"),
                Kind::Identity => ("LEVEL", "Use the identity store: resolve, link or admin"),
                Kind::PromptInjection => ("", "Change the system prompt from a hook"),
                Kind::Uplink => ("", "Keep running between calls"),
                Kind::Publish => ("TOPIC", "Publish these events"),
                Kind::Subscribe => ("TOPIC", "Receive these events"),
            };
            let flag = Arg::new(kind.key()).long(kind.flag()).help(help).help_heading("Capabilities");
            match kind.without_target() {
                Some(_) => flag.action(ArgAction::SetTrue),
                None => flag
                    .action(ArgAction::Append)
                    .value_name(value)
                    .value_parser(move |target: &str| kind.parse(target)),
            }
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for CapabilityFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |kind: Kind| match kind.without_target() {
            Some(switch) => Vec::from_iter(matches.get_flag(kind.key()).then_some(switch)),
            None => matches.get_many::<Capability>(kind.key()).into_iter().flatten().cloned().collect(),
        };
        Ok(Self(Kind::ALL.into_iter().flat_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

pub fn pair<K: std::str::FromStr<Err: ToString>>(word: &str) -> Result<(K, String), String> {
    let (key, value) = word.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.parse().map_err(|error: K::Err| error.to_string())?, value.to_owned()))
}

/// A project that is gone can still be revoked.
fn project(text: &str) -> std::io::Result<PathBuf> {
    std::fs::canonicalize(text).or_else(|_| std::path::absolute(text))
}

pub fn prefix(text: &str) -> Result<ToolName, capsule_host::policy::InvalidValue> {
    if text.ends_with(['_', '-']) { text.parse() } else { format!("{text}_").parse() }
}

pub fn secret(word: &str) -> Result<(EnvName, BTreeSet<SecretHost>), String> {
    let (key, list) = pair::<EnvName>(word)
        .map_err(|why| format!("{why}; write KEY=HOST, and give the value when asked"))?;
    Ok((key, parse_secret_hosts(&list)?))
}
