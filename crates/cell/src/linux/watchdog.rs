//! Watching a cell's totals. Resource limits count each process alone, and root ignores the one on
//! processes, so without a cgroup this is what holds a cell to its limits.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use capsule_broker::Exceeded;
use capsule_policy::Limits;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::over;

const INTERVAL: Duration = Duration::from_millis(20);

/// A cell that waits between requests is looked at this often, once so many looks have found it unchanged.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
const CHECKS_BEFORE_IDLE: u32 = 50;

/// The looks in a row that may fail, as they do while the host is out of descriptors.
const MAX_FAILED_CHECKS: u32 = 5;

/// About what the kernel spends on each file in `/tmp`, which the size of `/tmp` does not count.
const BYTES_PER_FILE: u64 = 1024;

pub(super) struct Watchdog {
    /// The cell's own `/`, whose `/proc` lists exactly its processes.
    pub root: Arc<OwnedFd>,
    next: Instant,
    pub memory: Exceeded,
    tasks: Exceeded,
    /// Wakes the watchdog of an idle cell. Without this, it never slows down.
    woken: Option<Arc<Notify>>,
    /// Whether a cgroup holds the cell to its limits, so that one which lasts needs no looks.
    is_enclosed: bool,
    last: Totals,
    unchanged: u32,
    failed_checks: u32,
}

#[derive(Default, Clone, Copy, PartialEq)]
struct Totals {
    bytes: u64,
    tasks: u64,
}

impl Watchdog {
    pub fn new(init: Pid, limits: &Limits) -> io::Result<Self> {
        Ok(Self {
            root: rustix::fs::open(
                format!("/proc/{init}/root"),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?
            .into(),
            next: Instant::now() + INTERVAL,
            memory: over::memory(limits),
            tasks: Exceeded {
                what: "the number of the guest's processes and threads",
                setting: "maxProcesses",
                limit: limits.max_processes,
            },
            woken: None,
            is_enclosed: false,
            last: Totals::default(),
            unchanged: 0,
            failed_checks: 0,
        })
    }

    /// Allows slower looks at an idle cell, until what this returns is notified.
    pub fn allow_slow_checks(&mut self, is_enclosed: bool) -> Arc<Notify> {
        self.is_enclosed = is_enclosed;
        self.woken.get_or_insert_default().clone()
    }

    /// Returns when the cell is over a limit, or can no longer be shown to be within them.
    pub async fn alarm(&mut self) -> Exceeded {
        loop {
            self.pause().await;
            let Ok(totals) = totals(&self.root) else {
                (self.failed_checks, self.unchanged) = (self.failed_checks + 1, 0);
                if self.failed_checks < MAX_FAILED_CHECKS {
                    continue;
                }
                let what = "the guest's memory could not be measured, so it is taken that it";
                return Exceeded { what, ..self.memory };
            };
            self.unchanged = if totals == self.last { self.unchanged.saturating_add(1) } else { 0 };
            (self.last, self.failed_checks) = (totals, 0);
            if totals.bytes >> 20 >= self.memory.limit {
                return self.memory;
            }
            if totals.tasks > self.tasks.limit {
                return self.tasks;
            }
        }
    }

    async fn pause(&mut self) {
        if self.woken.is_some() && self.is_enclosed {
            return std::future::pending().await;
        }
        if let Some(woken) = self.woken.as_ref().filter(|_| self.unchanged >= CHECKS_BEFORE_IDLE) {
            match tokio::time::timeout_at(self.next + IDLE_INTERVAL, woken.notified()).await {
                Ok(()) => self.unchanged = 0,
                Err(_) => return self.next = Instant::now(),
            }
        }
        // After a pause, such as a spare's wait, a small call is over before the next look.
        let now = Instant::now();
        if now > self.next + INTERVAL {
            self.next = now + INTERVAL / 4;
        }
        tokio::time::sleep_until(self.next).await;
        self.next = Instant::now() + INTERVAL;
    }
}

/// The memory of the cell whose `/` is `root`, as its limit counts it.
pub(super) fn memory_bytes(root: &OwnedFd) -> u64 {
    totals(root).map_or(0, |totals| totals.bytes)
}

fn totals(root: &OwnedFd) -> io::Result<Totals> {
    let root = capsule_os::paths::by_handle(root);
    let mut totals = Totals { bytes: 0, tasks: 0 };
    for folder in ["tmp", "dev/shm"] {
        let found = unless_gone(rustix::fs::statvfs(format!("{root}/{folder}")).map_err(Into::into))?;
        totals.bytes += found.map_or(0, |found| found.f_files - found.f_ffree) * BYTES_PER_FILE;
    }
    for process in list_numeric_entries(format!("{root}/proc").as_ref())? {
        let first = status(&process)?;
        totals.tasks += first.tasks;
        totals.bytes += first.bytes;
        // A first thread that has exited shows no memory, so the others are asked.
        if first.bytes == 0 && first.tasks > 1 {
            let threads = list_numeric_entries(&process.join("task"))?;
            let mut bytes = threads.iter().rev().map(|thread| Ok(status(thread)?.bytes));
            totals.bytes += bytes.find(|bytes| !matches!(bytes, Ok(0))).unwrap_or(io::Result::Ok(0))?;
        }
    }
    Ok(totals)
}

/// The processes or threads in a folder of `/proc`.
pub(super) fn list_numeric_entries(folder: &Path) -> io::Result<Vec<std::path::PathBuf>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = unless_gone(entries)?.into_iter().flatten();
    Ok(entries
        .filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit())
        .map(|entry| entry.path())
        .collect())
}

fn status(task: &Path) -> io::Result<Totals> {
    let (status, mut totals) =
        (unless_gone(fs::read(task.join("status")))?.unwrap_or_default(), Totals::default());
    for (key, value) in String::from_utf8_lossy(&status).lines().filter_map(|line| line.split_once(':')) {
        let number = || value.trim_end_matches("kB").trim().parse::<u64>().map_err(io::Error::other);
        match key {
            "RssAnon" | "RssShmem" | "VmSwap" | "VmPTE" => totals.bytes += number()? << 10,
            "Threads" => totals.tasks = number()?,
            _ => {}
        }
    }
    Ok(totals)
}

/// `None` for what has just exited. Any other failure says nothing about the cell.
fn unless_gone<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::SRCH)) => Ok(None),
        read => read.map(Some),
    }
}
