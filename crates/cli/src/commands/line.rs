//! The command line.

use std::path::PathBuf;

use capsule_host::policy::{CapsuleName, Principal};
use clap::{ArgAction, Parser, Subcommand};

use crate::arguments::{Approval, Call, Grants, Listing, Revocable};
use crate::commands::new::{Language, Target};

/// Runs third-party AI-agent tools in a fresh sandbox per call.
#[derive(Parser)]
#[command(name = "capsule", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The folder that `cwd://` stands for [default: the current folder]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Global options")]
    pub workspace: Option<PathBuf>,
    /// Stands for the current folder, for a client that cannot start a server in its project
    #[arg(long, global = true, hide = true, value_name = "DIR")]
    pub started_in: Option<String>,
    /// For the SDKs' test helpers: keeps the workspace and all state but the caches in this folder
    #[arg(long, global = true, hide = true, value_name = "DIR", conflicts_with = "workspace")]
    pub scratch: Option<PathBuf>,
    /// On whose behalf calls run
    #[arg(long, global = true, value_name = "NAME", default_value_t, help_heading = "Global options")]
    pub principal: Principal,
    /// Show what guests print; twice, each audit event too
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Global options")]
    pub verbose: u8,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Try a capsule's tool without installing it
    Run {
        /// A capsule's folder, or anything else that `add` takes
        dir: PathBuf,
        #[command(flatten)]
        call: Call,
        #[command(flatten)]
        approval: Approval,
        #[command(flatten)]
        wrapping: super::wrap::Flags,
    },
    /// Review, approve, pin and install a capsule, or upgrade it
    Add(super::add::Add),
    /// List the servers that `add` knows by name
    Catalogue(Listing),
    /// Look for a server in the catalogue and the official registry
    Search {
        word: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Log in to a remote server
    Login {
        capsule: CapsuleName,
        #[command(flatten)]
        options: super::login::Options,
    },
    /// Delete your tokens for a remote server
    Logout { capsule: CapsuleName },
    /// Fetch a capsule's source again, show what has changed, and ask
    Update(super::update::Options),
    /// List the capsules that have a newer version
    Outdated(Listing),
    /// Show the connected agents, the running cells, and what each capsule has done today
    Status(Listing),
    /// Show what a capsule has printed lately
    Logs(super::logs::Options),
    /// Write the installed capsules to a file, for a team or a second machine
    Export(super::team::Export),
    /// Install exactly what such a file lists
    Sync(super::team::Sync),
    /// Turn a capsule's recent denials into grants, and drop those that it has not used
    Review(super::review::Options),
    /// List the files that recent calls changed in this workspace
    Changes(super::changes::Options),
    /// Put back what a call changed in this workspace
    Undo(super::undo::Options),
    /// Answer the questions of calls whose agent cannot ask
    Approvals,
    /// Call an installed tool
    Call(Call),
    /// Serve the installed tools over MCP, on standard input and output or over HTTP
    Serve(super::serve::Options),
    /// Show what the installed capsules add to a prompt, running their hooks
    Prompt {
        /// The user's message, which the hooks see
        #[arg(default_value = "")]
        message: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Publish an event on the running host, or else handle it here
    Publish(super::events::Publish),
    /// Print the events of the running host as they happen
    Watch(super::events::Watch),
    /// Show how the uplinks of the running host are doing
    Uplinks(Listing),
    /// Manage users and their accounts on other platforms
    #[command(subcommand)]
    Identity(super::identity::Action),
    /// Register Capsule with an agent
    Connect(super::connect::Args),
    /// Move an agent's MCP servers into capsules
    Import(super::import::Args),
    /// List the installed capsules
    List(Listing),
    /// Show what a capsule offers and what it may do
    Show {
        capsule: CapsuleName,
        #[command(flatten)]
        listing: Listing,
    },
    /// Uninstall a capsule, keeping what it stored
    Remove(super::remove::Options),
    /// Restore every client's entries, then delete all capsules and all of Capsule's state
    Uninstall(super::uninstall::Options),
    /// Grant a capsule more of what it requests
    Grant {
        capsule: CapsuleName,
        /// Send this secret of a server to these hosts too
        #[arg(long, value_name = "KEY=HOST[:PORT][,…]", value_parser = crate::arguments::secret)]
        secret: Vec<(capsule_host::policy::EnvName, super::wrap::Hosts)>,
        #[command(flatten)]
        grants: Grants,
    },
    /// Take grants away from a capsule
    ///
    /// The flags are those of `capsule grant`. Here, each takes away what it describes.
    Revoke {
        capsule: CapsuleName,
        /// Take away every grant
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        grants: Revocable,
    },
    /// Store or delete a capsule's secrets
    #[command(subcommand)]
    Secret(super::secret::Action),
    /// Issue, list or revoke the bearer tokens of `serve --http`
    #[command(subcommand)]
    Token(super::token::Action),
    /// Read, follow or verify the audit log
    Audit(super::audit::Query),
    /// Check what this machine needs to run capsules, and print how to fix what is missing
    Doctor(Listing),
    /// Start a new capsule
    New {
        /// The folder to create
        dir: PathBuf,
        #[arg(long, alias = "language", value_enum, default_value = "typescript")]
        lang: Language,
        /// What runs it [default: node for TypeScript, wasm for Rust and Python]
        #[arg(long, value_enum)]
        runtime: Option<Target>,
    },
    /// Build a capsule from its source, and write the digest into its manifest
    Build {
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Check that a capsule would be admitted, and show what its operator will be asked
    Check {
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Put a built capsule in one file that `add` takes
    Pack {
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// The file to write [default: NAME-VERSION.capsule]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Send a built or packed capsule to an OCI registry, with your Docker login
    Push {
        /// A capsule's folder, or FILE.capsule
        dir: PathBuf,
        /// With no tag, it gets `latest` and its version
        #[arg(value_name = "oci:REGISTRY/NAME[:TAG]")]
        to: String,
    },
    /// Review and approve a change to a capsule that a DeepSeek Harness row lists
    Approve(super::approve::Args),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, as roff
    Man,
    #[command(hide = true)]
    DshHost,
    #[command(name = capsule_host::COMPILE_COMMAND, hide = true)]
    CompileWorker { memory_mb: u64 },
    #[command(name = capsule_host::ENTER_COMMAND, hide = true)]
    EnterWorker { init: u32, roots: Vec<std::ffi::OsString> },
}
