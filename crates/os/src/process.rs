//! Starting child processes with exactly the descriptors and environment that they should have.

use std::ffi::{CString, OsString};
use std::fmt;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::{LazyLock, mpsc};

use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::SigSet;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

/// Above every descriptor that a child gets under a fixed number.
const UNNUMBERED: i32 = 8;

/// A child that dies with its parent dies with the *thread* that started it, so this one never ends.
static SPAWNER: LazyLock<mpsc::Sender<Box<dyn FnOnce() + Send>>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
    // If this fails, so does every send.
    _ = std::thread::Builder::new()
        .name("capsule-spawn".into())
        .spawn(move || jobs.into_iter().for_each(|job| job()));
    sender
});

/// How a process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExitStatus(pub i32);

impl fmt::Display for ExitStatus {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            status @ 129..=192 => write!(to, "it was killed by signal {}", status - 128),
            status => write!(to, "it exited with status {status}"),
        }
    }
}

/// A child that leads a process group of its own. Dropping it unreaped kills that group.
pub struct Process {
    pid: Pid,
    handle: AsyncFd<OwnedFd>,
    status: Option<ExitStatus>,
}

/// A copy of `fd` that can be inherited under its own number.
pub fn inheritable(fd: impl AsFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(fd, UNNUMBERED)?)
}

impl Process {
    /// Starts `program` with an empty environment. It gets `numbered` as descriptors 0, 1, 2 and so
    /// on, and each of `inherited` under the number that it has here.
    pub async fn spawn(
        program: &Path,
        arguments: Vec<OsString>,
        numbered: Vec<OwnedFd>,
        inherited: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let words = [program.into()].into_iter().chain(arguments).map(|word| CString::new(word.into_vec()));
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let (sender, started) = oneshot::channel();
        let runtime = tokio::runtime::Handle::current();
        let job = move || {
            let _runtime = runtime.enter();
            let process = Self::start(&words, &numbered, &inherited);
            drop((numbered, inherited, sender.send(process)));
        };
        SPAWNER.send(Box::new(job)).map_err(|_| io::Error::other("cannot start a thread"))?;
        started.await.map_err(io::Error::other)?
    }

    /// `posix_spawn` does not copy the host's page tables, as the fork behind `pre_exec` would.
    fn start(words: &[CString], numbered: &[OwnedFd], inherited: &[OwnedFd]) -> io::Result<Self> {
        let numbered = numbered.iter().map(inheritable).collect::<io::Result<Vec<_>>>()?;
        let mut actions = PosixSpawnFileActions::init()?;
        for (number, fd) in (0..).zip(&numbered) {
            actions.add_dup2(fd.as_raw_fd(), number)?;
        }
        for fd in inherited {
            actions.add_dup2(fd.as_raw_fd(), fd.as_raw_fd())?;
        }
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_sigdefault(&SigSet::all())?;
        attributes.set_sigmask(&SigSet::empty())?;
        use PosixSpawnFlags as Flags;
        attributes.set_flags(
            Flags::POSIX_SPAWN_SETSIGDEF | Flags::POSIX_SPAWN_SETSIGMASK | Flags::POSIX_SPAWN_SETPGROUP,
        )?;
        let pid = posix_spawn(words[0].as_c_str(), &actions, &attributes, words, &[] as &[CString])?;
        let pid = Pid::from_raw(pid.as_raw()).ok_or(rustix::io::Errno::SRCH)?;
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())
            .map_err(io::Error::from)
            .and_then(crate::kernel::watch);
        Ok(Self { pid, handle: handle.inspect_err(|_| kill_and_reap(pid))?, status: None })
    }

    /// Waits for it to exit, and reaps it.
    pub async fn wait(&mut self) -> ExitStatus {
        if let Some(status) = self.status {
            return status;
        }
        _ = self.handle.readable().await;
        let ended = rustix::process::waitid(
            WaitId::PidFd(self.handle.as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
        let code = ended
            .ok()
            .flatten()
            .and_then(|ended| ended.exit_status().or(ended.terminating_signal().map(|signal| 128 + signal)));
        *self.status.insert(ExitStatus(code.unwrap_or(-1)))
    }

    /// Kills its group. Once it is reaped its number may be another's, so then this does nothing.
    pub fn kill_group(&self) {
        if self.status.is_none() {
            _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
        }
    }

    /// Whether any process is left in its group.
    pub fn group_lives(&self) -> bool {
        rustix::process::test_kill_process_group(self.pid).is_ok()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.status.is_none() {
            kill_and_reap(self.pid);
        }
    }
}

fn kill_and_reap(pid: Pid) {
    _ = rustix::process::kill_process_group(pid, Signal::KILL);
    _ = std::thread::Builder::new()
        .spawn(move || rustix::process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED));
}
