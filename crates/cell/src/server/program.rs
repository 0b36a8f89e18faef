//! The cell that an unmodified server runs in.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use capsule_broker::{Broker, CapsuleConfig};
use capsule_policy::{Base, Capability, Escaped};
use tokio::net::unix::pipe;

use super::interpreter::{Interpreter, Language};
use super::launch::{Launch, RuntimeNeeds, StartCommand};
use super::{Invocation, arguments, browser, prefix};
use crate::error::unavailable;
use crate::linux::cells::LinuxCells;
use crate::linux::given_programs::GivenPrograms;
use crate::linux::programs::{self, OWN_PROGRAMS, PlanBuilder};
use crate::linux::{self, Mount, MountSource, Plan, Refresher, Sandbox, Tag, etc};
use crate::{Artifact, CellError, LoadError};

/// The programs of a server's own packages, as `npx` and a virtual environment put them on `PATH`.
pub(super) const PACKAGE_PROGRAMS: [&str; 3] =
    ["/server/venv/bin", "/server/app/node_modules/.bin", "/runtime/prefix/bin"];

/// Some Python packages run `npm install` in their own folder if `node` works, and make do without
/// if it does not. In a read-only tree that could only fail. One that needs Node can be given it.
const NO_NODE: &[u8] =
    b"#!/bin/sh\necho 'Capsule keeps node off the PATH of a Python server' >&2\nexit 127\n";

/// A server that is ready to be put in cells.
#[derive(Clone)]
pub struct ServerProgram {
    linux_cells: Arc<LinuxCells>,
    /// Its tree, or its one file.
    code: Mount,
    start: StartCommand,
    /// Dropped after the last handle on its tree.
    _in_use: Arc<dyn Send + Sync>,
}

/// A running server. Dropping `sandbox` kills it.
pub(crate) struct Started {
    pub sandbox: Sandbox,
    /// To be used before each request that the server is sent.
    pub refresher: Refresher,
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
    pub stderr: pipe::Receiver,
}

impl ServerProgram {
    /// Prepares `artifact`: a [`Launch`] of a tree in the folder `trees`, or the one file `entry`. `in_use` is
    /// kept for as long as the tree is held.
    pub async fn load(
        linux_cells: &Arc<LinuxCells>,
        trees: &Path,
        artifact: &Artifact,
        entry: &Path,
        config: &CapsuleConfig,
        in_use: Arc<dyn Send + Sync>,
    ) -> Result<Self, LoadError> {
        let (code, start) = match Launch::of(artifact)? {
            Some(launch) => {
                let tree = launch.hold_tree(trees).map_err(|error| {
                    LoadError::Unavailable(format!(
                        "its installed files in {} cannot be used: {}; `capsule add` its source again",
                        Escaped(trees.join(launch.tree.to_string()).display()),
                        Escaped(error)
                    ))
                })?;
                let source = MountSource::Handle(OwnedFd::from(tree).into());
                (Mount { tag: Tag::Guest, source, at: Launch::ROOT.into() }, launch.start)
            }
            None => one_file(linux_cells, artifact, entry, config).await?,
        };
        Ok(Self { linux_cells: linux_cells.clone(), code, start, _in_use: in_use })
    }

    /// Starts the server in a cell that is bound to `broker`.
    pub(crate) async fn start(
        &self,
        broker: &Arc<Broker>,
        how: &Invocation<'_>,
    ) -> Result<Started, CellError> {
        let (settings, limits) = (broker.config().settings(), &broker.config().limits);
        let sandboxes = self.linux_cells.sandboxes(settings, limits).await.map_err(CellError::Unavailable)?;
        let mut program = self.clone();
        if let RuntimeNeeds::Interpreter(interpreter) = &mut program.start.runtime {
            *interpreter = interpreter
                .or_successor(&self.linux_cells.programs, settings)
                .await
                .map_err(CellError::Unavailable)?;
        }

        let (own, zone, args) = (broker.clone(), how.time_zone.to_owned(), how.args.to_vec());
        let plan = tokio::task::spawn_blocking(move || program.plan(&zone, &own, args));
        let plan = plan.await.map_err(io::Error::from).flatten().map_err(unavailable)?;

        let pipes = || {
            let ((stdin, its_in), (its_out, stdout), (its_err, stderr)) =
                (pipe::pipe()?, pipe::pipe()?, pipe::pipe()?);
            // A large result then takes fewer turns between the two processes.
            _ = rustix::pipe::fcntl_setpipe_size(&stdout, super::channel::READ_BYTES);
            let streams = [
                its_in.into_blocking_fd()?,
                its_out.into_blocking_fd()?,
                its_err.into_blocking_fd()?,
                linux::no_input()?,
            ];
            Ok((streams, stdin, stdout, stderr))
        };
        let (streams, stdin, stdout, mut stderr) = pipes().map_err(unavailable)?;
        let mut sandbox = programs::launch(&sandboxes, &plan, streams, broker, &mut stderr).await?;
        sandbox.keep(Box::new(self.clone()));
        Ok(Started { refresher: sandbox.refresher(), sandbox, stdin, stdout, stderr })
    }

    fn plan(self, zone: &str, broker: &Broker, args: Vec<String>) -> io::Result<Plan> {
        if let (RuntimeNeeds::Image(image), MountSource::Handle(tree)) =
            (&self.start.runtime, &self.code.source)
        {
            return super::image::plan(tree, (**image).clone(), broker, zone, args);
        }
        let file_mounts =
            broker.file_mounts_at_host_paths(programs::is_needed_by_cell, programs::is_in_every_cell);
        // What a server keeps in its home must last or fail, and not vanish with `/tmp`.
        let mut builder = PlanBuilder::new(broker, &PACKAGE_PROGRAMS, Base::Data.guest_path())?;
        builder.env.extend([
            ("XDG_CACHE_HOME".into(), "/tmp/.cache".into()),
            // Its tools must be described alike at each start, even from a set.
            ("PYTHONHASHSEED".into(), "0".into()),
            ("PERL_HASH_SEED".into(), "0".into()),
        ]);
        etc::add_time_zone(&mut builder, zone);

        let root = Path::new(Launch::ROOT);
        let (mut command, mut is_python) = (Vec::<OsString>::new(), false);
        match &self.start.runtime {
            RuntimeNeeds::System | RuntimeNeeds::Image(_) => {}
            RuntimeNeeds::Libraries(folder) => {
                prefix::add_libraries(&mut builder, broker, &file_mounts, folder, "")?
            }
            RuntimeNeeds::Interpreter(interpreter) => {
                let mut path = prefix::add_interpreter(&mut builder, broker, &file_mounts, interpreter)?;
                is_python = interpreter.language == Language::Python;
                if is_python && self.code.at == root {
                    path = root.join(Launch::VENV).join("bin/python");
                }
                command.push(path.into());
            }
        }
        command.extend(arguments::build_arguments(&mut builder, broker, &self.start, &args)?);

        let held = broker.config().authority.held();
        let mut given = GivenPrograms {
            builder: &mut builder,
            programs: &self.linux_cells.programs,
            broker,
            file_mounts: &file_mounts,
        };
        for capability in held.iter() {
            if let Capability::HostProcess(command) = capability {
                command.only_program().map(|program| given.add(program.as_ref())).transpose()?;
            }
        }
        let node = format!("{OWN_PROGRAMS}/node");
        if is_python && !builder.has(node.as_ref()) {
            builder.mounts.push(Mount::of_bytes(Tag::Guest, NO_NODE, &node)?);
        }
        browser::add(&mut builder, &file_mounts, broker.config().uses_http())?;
        builder.mounts.push(self.code);
        builder.env.extend(
            broker.env().map(|(name, value)| ((**name).into(), with_secrets(value.into(), broker).into())),
        );

        let workspace = &broker.roots().workspace.path;
        let is_shown = file_mounts.fuse_roots.iter().any(|view| workspace.starts_with(&view.guest_path));
        let cwd = if is_shown { workspace.to_path_buf() } else { Base::Workspace.guest_path().into() };
        builder.finish(broker, file_mounts, cwd, command)
    }
}

/// An argument, a setting or a header, with what the server holds of each secret in place of its `${KEY}`.
pub(super) fn with_secrets(word: String, broker: &Broker) -> String {
    let secrets = broker.env().filter(|(name, _)| broker.config().secrets.contains_key(*name));
    secrets.fold(word, |word, (name, value)| word.replace(&format!("${{{name}}}"), &value))
}

async fn one_file(
    linux_cells: &LinuxCells,
    artifact: &Artifact,
    entry: &Path,
    config: &CapsuleConfig,
) -> Result<(Mount, StartCommand), LoadError> {
    let (bytes, file) = (artifact.bytes(), PathBuf::from(entry.file_name().unwrap_or("server".as_ref())));
    let runtime = match Language::of_file(entry, bytes) {
        Some(language) => RuntimeNeeds::Interpreter(
            Interpreter::usual(&linux_cells.programs, language, config.settings())
                .await
                .map_err(LoadError::Unavailable)?,
        ),
        None if bytes.starts_with(b"\x7fELF") || bytes.starts_with(b"#!") => RuntimeNeeds::System,
        None => {
            return Err(LoadError::Invalid(
                "it is neither JavaScript, Python, a script with a #! line nor a Linux program".into(),
            ));
        }
    };
    let sealed = linux::sealed(bytes)
        .map_err(|error| LoadError::Unavailable(format!("cannot stage its artifact: {error}")))?;
    let code = Mount {
        tag: Tag::Guest,
        source: MountSource::Bytes(sealed.into()),
        at: Path::new(Launch::ROOT).join(&file),
    };
    Ok((code, StartCommand::new(Some(file), runtime)))
}
