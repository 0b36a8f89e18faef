//! The `capsule` program. Results go to standard output, everything else to standard error.

mod arguments;
mod catalogue;
mod clients;
mod commands;
mod consent;
mod screen;
mod terminal;
mod tokens;

use std::io::ErrorKind;
use std::process::ExitCode;
use std::sync::Arc;

use capsule_host::policy::EscapedLines;
use capsule_host::{Caller, Host, Options};
use clap::Parser;

use crate::commands::line::{Cli, Command};

fn main() -> ExitCode {
    let cli = Cli::parse();
    match &cli.command {
        Command::CompileWorker { memory_mb } => return capsule_host::compile_worker(*memory_mb),
        Command::EnterWorker { init, roots } => return capsule_host::enter_worker(*init, roots),
        _ => {}
    }
    terminal::start_logging(cli.verbose);
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        // Whatever was reading the results has all that it wants.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", EscapedLines(format_args!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    // This path still leads to the running program after an upgrade has replaced its file.
    let program = "/proc/self/exe".into();
    let is_long_running = matches!(cli.command, Command::Serve(_) | Command::DshHost);
    let mut options =
        Options { program, is_long_running, progress: Arc::new(terminal::progress), ..Options::from_env()? };
    if let Some(scratch) = &cli.scratch {
        options.folders = options.folders.with_state_under(&scratch.join("state"))?;
        if !options.folders.policy().exists() {
            capsule_os::paths::create_private(&scratch.join("state"))?;
            std::fs::write(options.folders.policy(), "version = 1\n[settings]\nkeyring = false\n")?;
        }
    }
    if is_long_running {
        // `uninstall` detects a host by its lock on the state directory, which must exist when the host opens.
        _ = capsule_os::paths::create_private(&options.folders.hosts());
    }
    let host = Host::open(options)?;
    let caller = match cli.workspace.or(cli.scratch.map(|scratch| scratch.join("workspace"))) {
        Some(workspace) => Caller::new(cli.principal, &workspace)?,
        None => Caller::started_in(cli.principal, &clients::entry::start_folder(cli.started_in.as_deref()))?,
    };
    host.state().programs(&caller);
    if !matches!(cli.command, Command::Doctor(_) | Command::Uninstall(_)) {
        commands::import::keep_to_projects(&host, &caller);
    }
    capsule_os::kernel::prepare_for_many_cells()?;
    // One thread serves small calls fastest; every other call moves to a thread of its own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(commands::run(cli.command, host.clone(), caller));
    // Freeing all this, only to exit, would take a tenth of a small command's time.
    std::mem::forget(host.clone());
    runtime.block_on(host.close());
    runtime.shutdown_background();
    outcome
}
