//! Running the steps of an installation, each in a cell that reaches only the user's registry.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use capsule_broker::net::SecretFilter;
use capsule_broker::{CapsuleConfig, FailureNote};
use capsule_cell::{CommandOutput, InstallStep, Launch};
use capsule_policy::{
    Authority, Capabilities, Capability, Endpoint, Escaped, EscapedLines, Grants, Host, HostPattern, Limits,
    Runtime,
};
use url::Url;

use super::registries::Access;
use super::{Job, block_on, copy, problem, tree};

const QUOTED_LINES: usize = 20;
const SIZE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// An installation failed after it was refused something other than the user's registry. Nothing was fetched from there.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}\nIt asked for {}, which is not your registry", EscapedLines(.failure), Escaped::brief(.address))]
pub struct ForeignDependency {
    /// The origin, or the path on this machine.
    pub address: String,
    /// How the step failed.
    pub failure: String,
}

/// Runs `step` and returns its output. If it fails, the error calls it `name` and quotes the end of what it said.
pub(super) fn run(job: &Job, name: &str, access: &Access, step: InstallStep) -> io::Result<String> {
    run_with_filter(job, name, access, step, None)
}

/// The addresses of `--allow-fetch` get no login from `~/.netrc`: install scripts could guess its placeholder.
fn add_allowed_addresses(job: &Job, access: &Access) -> io::Result<Access> {
    let mut extended = access.clone();
    job.allow_fetch.iter().try_for_each(|address| extended.allow(address).map(drop))?;
    extended.secrets.truncate(access.secrets.len());
    Ok(extended)
}

/// As [`run`], with the logins of `access` only in the requests that `filter` accepts.
pub(super) fn run_with_filter(
    job: &Job,
    name: &str,
    access: &Access,
    mut step: InstallStep,
    filter: Option<SecretFilter>,
) -> io::Result<String> {
    let access = add_allowed_addresses(job, access)?;
    let broker = (job.cells.new_broker)(config(job, &access)?, access.secrets.clone());
    step.readable.extend(access.paths.iter().cloned());
    if let Some(filter) = filter {
        broker.set_secret_filter(filter);
    }
    let call = broker.begin_call();

    copy::create_folders(job, &job.root.join(InstallStep::SCRATCH))?;
    let (tree, mut ticks) =
        (File::open(&job.root)?, block_on(async { tokio::time::interval(SIZE_CHECK_INTERVAL) }));
    let too_large = async {
        loop {
            ticks.tick().await;
            let root = job.root.clone();
            tokio::task::spawn_blocking(move || tree::check_working_size(&root)).await??;
        }
    };
    let finished = block_on(async {
        tokio::select! {
            finished = job.cells.linux.run_install_step(&broker, tree, step) => {
                finished.map_err(|why| problem(format!("{name} failed: {why}")))
            }
            error = too_large => error,
        }
    });
    broker.end();
    let CommandOutput { code, stdout, stderr } = finished?;
    tree::make_safe_to_read(&job.root)?;

    let notes = call.into_notes(true);
    let mut refused = notes.iter().filter_map(refused_origin);
    if code == Some(0) {
        job.refused.lock().extend(refused);
        return Ok(stdout);
    }
    let said = if stderr.trim().is_empty() { &stdout } else { &stderr };
    // The frames of a JavaScript stack would push the cause out.
    let lines: Vec<_> =
        said.lines().filter(|line| !line.trim().is_empty() && !line.contains("    at ")).collect();
    let last =
        lines[lines.len().saturating_sub(QUOTED_LINES)..].iter().map(|line| format!("\n  {line:.400}"));
    let causes =
        notes.iter().filter(|note| refused_origin(note).is_none()).map(|note| format!("\nCapsule {note}"));
    let failure = format!("{name} failed:{}", last.chain(causes).collect::<String>());
    let is_new = |path: &PathBuf| !access.paths.iter().any(|allowed| path.starts_with(allowed));
    match refused.next().or_else(|| Some(missed_file(said).filter(is_new)?.to_str()?.to_owned())) {
        Some(address) => Err(io::Error::other(ForeignDependency { address, failure })),
        None => Err(problem(failure)),
    }
}

/// Downloads from the hosts of `access`, and nothing else, with room for a compiler.
fn config(job: &Job, access: &Access) -> io::Result<CapsuleConfig> {
    let limits = Limits {
        call_timeout_ms: 60 * 60_000,
        max_memory_mb: 8 << 10,
        max_processes: 4096,
        max_handles: 16 << 10,
        max_connections: 1024,
        connect_timeout_ms: 30_000,
        max_command_output_bytes: 64 << 20,
        ..Limits::defaults(Runtime::Mcp)
    };
    let mut settings = job.settings.clone();
    settings.extra_ca_files.extend(access.ca_files.iter().cloned());
    settings.upstream_proxy = settings.upstream_proxy.or(access.proxy.clone());
    // The user has named these, wherever they are. The broker reaches a private host without the proxy.
    let is_direct =
        |endpoint: &&Endpoint| settings.upstream_proxy.is_none() || access.bypasses_proxy(&endpoint.host);
    let private: BTreeSet<_> = access.endpoints.iter().filter(is_direct).cloned().collect();
    let hosts =
        access.endpoints.iter().map(|endpoint| Capability::Net(HostPattern::Exact(endpoint.host.clone())));
    let hosts: Capabilities = hosts.collect();
    Ok(CapsuleConfig {
        authority: Authority::new(&hosts, &Grants::all(&hosts))
            .map_err(io::Error::other)?
            .allowing_private(private),
        secrets: BTreeMap::from_iter(
            access.secrets.iter().map(|secret| (secret.name.clone(), secret.rule.clone())),
        ),
        downloads_only: true,
        ..CapsuleConfig::without_grants("installation".parse().map_err(io::Error::other)?, limits, settings)
    })
}

/// The origin that a denial is about, if `--allow-fetch` would lift it.
fn refused_origin(note: &FailureNote) -> Option<String> {
    let FailureNote::Denied { denial, .. } = note else { return None };
    let target = denial.needs().and(denial.target.split(' ').next())?;
    match target.parse::<Host>() {
        Ok(host) => Some(format!("https://{host}")),
        Err(_) => target.parse::<Endpoint>().ok().map(|endpoint| format!("http://{endpoint}")),
    }
}

/// A file of this machine that a package manager says that it did not find: a `file:` URL, or a quoted path.
fn missed_file(said: &str) -> Option<PathBuf> {
    let urls = said.split([' ', '\n', '`', '\'', '"', '(', ')']).filter(|word| word.contains("file:/"));
    let urls = urls.filter_map(|word| Url::parse(word).ok()?.to_file_path().ok());
    let quoted = said
        .lines()
        .filter(|line| line.contains("o such file"))
        .flat_map(|line| line.split('\'').skip(1).step_by(2));
    let is_outside =
        |path: &Path| path.is_absolute() && ![Launch::ROOT, "/usr"].iter().any(|own| path.starts_with(own));
    urls.chain(quoted.map(PathBuf::from)).find(|path| is_outside(path) && path.exists())
}
