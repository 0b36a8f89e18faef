//! Compiling in a process of its own, which is the only way to bound the time and memory that a
//! hostile component can cost the compiler.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use capsule_broker::Exceeded;
use capsule_cell::{Artifact, LoadError, Progress};
use capsule_policy::Limits;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Resource, Rlimit};
use tokio::io::AsyncWriteExt;

use crate::config::config;

/// The subcommand of the `capsule` program that calls [`compile_worker`] with its one argument.
pub const COMPILE_COMMAND: &str = "compile-worker";

/// The worker's status when the component is at fault.
const INVALID: u8 = 3;

/// Where components are compiled, and where the results are kept.
pub struct Compiler {
    /// The `capsule` program.
    pub program: PathBuf,
    /// The folder for compiled components. Its content runs as native code.
    pub cache: PathBuf,
    /// Told of each compilation.
    pub progress: Progress,
}

#[expect(clippy::disallowed_methods, reason = "the program is Capsule's own")]
pub(crate) async fn in_worker(
    compiler: &Compiler,
    artifact: &Artifact,
    limits: &Limits,
) -> Result<Vec<u8>, LoadError> {
    if !artifact.bytes().starts_with(b"\0asm") {
        return Err(LoadError::Invalid("it is not WebAssembly".into()));
    }
    let _progress =
        (compiler.progress)(&format!("Compiling {} KiB of WebAssembly", artifact.bytes().len() >> 10));
    let unavailable = |error: io::Error| {
        LoadError::Unavailable(format!(
            "cannot run the `capsule` program at {} to compile it: {error}",
            compiler.program.display()
        ))
    };
    let mut worker = tokio::process::Command::new(&compiler.program)
        .args([COMPILE_COMMAND, &limits.max_compile_memory_mb.to_string()])
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(unavailable)?;
    let input = worker.stdin.take();
    let finished = async {
        // If the worker dies before it has read everything, its status says why.
        if let Some(mut input) = input {
            _ = input.write_all(artifact.bytes()).await;
        }
        worker.wait_with_output().await
    };
    let limit = limits.compile_timeout_ms;
    let output = tokio::time::timeout(Duration::from_millis(limit), finished)
        .await
        .map_err(|_| Exceeded { what: "compiling it", setting: "compileTimeoutMs", limit })?
        .map_err(unavailable)?;
    let said = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => Ok(output.stdout),
        Some(code) if code == i32::from(INVALID) => Err(LoadError::Invalid(said.trim().to_owned())),
        _ if said.contains("memory allocation") || said.contains("ThreadPoolBuildError") => Err(Exceeded {
            what: "compiling it",
            setting: "maxCompileMemoryMb",
            limit: limits.max_compile_memory_mb,
        }
        .into()),
        _ => Err(LoadError::Invalid(format!("the compiler ended with {}: {}", output.status, said.trim()))),
    }
}

/// Compiles the component on standard input to standard output, in at most `memory_mb`.
pub fn compile_worker(memory_mb: u64) -> ExitCode {
    std::thread::spawn(|| {
        // This returns when the host's end of the pipe closes, so the worker dies with it.
        let stdout = io::stdout();
        _ = rustix::io::retry_on_intr(|| {
            rustix::event::poll(&mut [PollFd::new(&stdout, PollFlags::empty())], None)
        });
        std::process::exit(1);
    });
    let compile = || -> wasmtime::Result<()> {
        for (resource, limit) in [(Resource::Data, memory_mb << 20), (Resource::Core, 0)] {
            let limit = rustix::process::getrlimit(resource).maximum.unwrap_or(limit).min(limit);
            rustix::process::setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
        }
        let mut component = Vec::new();
        io::stdin().read_to_end(&mut component)?;
        let compiled = wasmtime::Engine::new(&config())?.precompile_component(&component)?;
        Ok(io::stdout().write_all(&compiled).and_then(|()| io::stdout().flush())?)
    };
    match compile() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::from(INVALID)
        }
    }
}
