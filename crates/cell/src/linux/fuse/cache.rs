//! What the kernel may remember of a file: its attributes for a moment, and its pages while it is unchanged.
//!
//! The moment serves the `stat` after a lookup, and the first reads after an open. It ends early at the
//! cell's next request and at the start of a call, so a guest that has heard of a change also sees it.
//! Once a mount is busy, the kernel keeps names and attributes for longer, under `watches.rs`.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use capsule_broker::Refusal;
use capsule_broker::files::{Attributes, File, FileType, Reached};
use capsule_os::fuse::NameInvalidator;
use capsule_os::paths::by_handle;
use fuser::{INodeNo, Notifier};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::Timespec;
use rustix::io::Errno;

use super::Serving;
use super::replies::{Shown, file_attributes, system_time};
use super::watches::Watches;

/// The kernel rounds this up to its next tick.
const MOMENT: Duration = Duration::from_millis(1);
const LINGER: Duration = Duration::from_micros(60);
const SKIPS_AFTER_A_MISS: u8 = 8;
const SMALL_FILE_BYTES: u64 = 64 << 10;
/// How long the kernel keeps what is watched. This bounds what no event tells, such as a new mount.
pub(super) const WHILE_WATCHED: Duration = Duration::from_secs(600);
/// Watches cost two threads and an inotify instance, which a mount earns by this many lookups.
const BUSY_LOOKUPS: u64 = 1024;
/// A guest chooses the names that it looks for, so only so many are remembered.
const MAX_MISSED_NAMES: usize = 16 << 10;
/// A request waits only so long for names to be invalidated, since it may hold the very lock that this takes.
const REQUEST_PATIENCE: Duration = Duration::from_millis(10);

/// The kernel's side of a FUSE mount.
#[derive(Default)]
pub(in crate::linux) struct KernelCache {
    notifier: OnceLock<Notifier>,
    /// Set if the kernel can expire a name without taking it from those who use it.
    connection: OnceLock<OwnedFd>,
    watches: OnceLock<Option<Arc<Watches>>>,
    /// How many answers are to come before it lingers again.
    unlingered: AtomicU8,
    /// The open files whose attributes it may still trust.
    trusted: Mutex<HashSet<INodeNo>>,
    /// The files that the guest can map for writing, each with its inode number on the host.
    pub(super) mappable_files: Mutex<HashMap<INodeNo, u64>>,
    /// A copy of the connection, from which `writeback` is started on first use.
    pub(super) writeback_connection: OnceLock<OwnedFd>,
    writeback: Mutex<Option<NameInvalidator>>,
}

/// Why the kernel is told a file's attributes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Asked {
    /// It is about to use the file's pages.
    ForPages,
    /// They were read under a watch, and it has the file already, so it cannot miss their expiry.
    Watched,
    Otherwise,
}

/// What the kernel has of one file.
#[derive(Default)]
pub(super) struct Cached {
    shown: Option<Attributes>,
    /// The time of the file's last change, if its pages are right for as long as that stays.
    pages_of: Option<Timespec>,
    drops: u64,
}

impl KernelCache {
    pub(super) fn connect(&self, notifier: Notifier) {
        self.notifier.get_or_init(|| notifier);
    }

    pub(super) fn allow_watches(&self, connection: OwnedFd) {
        self.connection.get_or_init(|| connection);
    }

    pub(super) fn watches(&self) -> Option<&Watches> {
        self.watches.get()?.as_deref()
    }

    /// If watches cannot be had, the mount only stays slower.
    fn start_watches(self: &Arc<Self>) {
        self.watches.get_or_init(|| {
            let (names, cache) =
                (NameInvalidator::new(self.connection.get()?.as_fd()).ok()?, Arc::downgrade(self));
            let expire_open = move || cache.upgrade().iter().for_each(|cache| cache.expire_open());
            Watches::start(self.notifier.get()?.clone(), names, expire_open).ok()
        });
    }

    /// Comes before each request, so that whatever the guest learns from that, the rest is as new.
    ///
    /// The file whose attributes the request renews is left out, since the kernel throws away an answer that an expiry overtook.
    pub(super) fn before_request(&self, renewed: Option<INodeNo>) {
        self.trusted.lock().extract_if(|inode| Some(*inode) != renewed).for_each(|inode| self.expire(inode));
        self.watches().inspect(|watches| _ = watches.catch_up(REQUEST_PATIENCE));
    }

    /// Comes after each answer. A busy mount's next request is often moments away, and waking a thread for it takes
    /// longer than that.
    pub(super) fn linger(&self) {
        static HAS_SPARE_CORE: LazyLock<bool> =
            LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1));
        let Some(connection) =
            self.connection.get().filter(|_| self.watches.get().is_some() && *HAS_SPARE_CORE)
        else {
            return;
        };
        if self
            .unlingered
            .try_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
            .is_ok()
        {
            return;
        }
        let (start, mut source) = (Instant::now(), [PollFd::new(connection, PollFlags::IN)]);
        while rustix::event::poll(&mut source, Some(&Timespec::default())) == Ok(0) {
            // The guest is slow, or is waiting for this very core.
            if start.elapsed() > LINGER {
                return self.unlingered.store(SKIPS_AFTER_A_MISS, Ordering::Relaxed);
            }
        }
    }

    /// Comes before each call. It says whether the cell now sees its files as they are, after waiting up to `patience`.
    pub fn before_call(&self, patience: Duration) -> bool {
        self.expire_open();
        self.watches().is_none_or(|watches| {
            watches.check_unwatched();
            watches.catch_up(patience)
        })
    }

    pub fn has_mappable_files(&self) -> bool {
        !self.mappable_files.lock().is_empty()
    }

    /// Blocks until the kernel has written back the mappable files that have one of `inode_numbers`, or all of them.
    pub fn write_back(&self, inode_numbers: Option<&HashSet<u64>>) {
        let mut files = self.mappable_files.lock().clone();
        let mut writeback = self.writeback.lock();
        files.retain(|node, host_number| {
            inode_numbers.is_none_or(|set| set.contains(&node.0) || set.contains(host_number))
        });
        if let Some(connection) =
            self.writeback_connection.get().filter(|_| writeback.is_none() && !files.is_empty())
        {
            *writeback = NameInvalidator::new(connection.as_fd())
                .inspect_err(|error| tracing::warn!("cannot flush a cell's shared mappings: {error}"))
                .ok();
        }
        writeback.iter().for_each(|writeback| files.keys().for_each(|node| writeback.write_back(node.0)));
    }

    /// Makes it ask again about all that it has kept.
    pub fn doubt_all(&self) {
        self.watches().inspect(|watches| watches.doubt_all());
    }

    /// Runs the guest's own `change` of `names`.
    pub(super) fn changing<T>(&self, names: &[(INodeNo, &OsStr)], change: impl FnOnce() -> T) -> T {
        match self.watches() {
            Some(watches) => watches.changing(names, change),
            None => change(),
        }
    }

    fn trust_open(&self, inode: INodeNo) {
        self.trusted.lock().insert(inode);
        self.watches().inspect(|watches| watches.expire_soon());
    }

    /// Makes it ask for attributes again. Dropping its pages from here could deadlock.
    pub(super) fn expire(&self, inode: INodeNo) {
        self.notifier.get().inspect(|notifier| _ = notifier.inval_inode(inode, -1, 0));
    }

    /// Makes it ask again before it next uses any open file.
    fn expire_open(&self) {
        self.trusted.lock().drain().for_each(|inode| self.expire(inode));
    }

    /// Notes that it has closed `inode`, whose attributes are checked when it is next opened.
    pub(super) fn closed(&self, inode: INodeNo) {
        self.trusted.lock().remove(&inode);
    }
}

impl Drop for KernelCache {
    fn drop(&mut self) {
        self.watches().inspect(|watches| watches.close());
    }
}

/// The time of a file's last change, if the next change is sure to get another one.
fn settled(Attributes { changed, .. }: &Attributes) -> Option<Timespec> {
    // Some file systems count in seconds, or in pairs of them.
    let tick = Duration::from_millis(if changed.tv_nsec == 0 { 2100 } else { 20 });
    (system_time(*changed) + tick < SystemTime::now()).then_some(*changed)
}

impl Serving<'_> {
    /// Watches `inode`, which is `object`, and says whether the kernel may keep what is seen of it from now on.
    pub(super) fn watch(&self, inode: INodeNo, object: &Reached) -> bool {
        let Some(watches) = self.mount.kernel.watches().filter(|_| self.may_trust()) else { return false };
        match (object, self.state.inodes.kind(inode)) {
            (Reached::Named(path), _) if inode == INodeNo::ROOT => {
                watches.watch(inode, || path.clone(), true)
            }
            (Reached::Held(handle), Some(kind @ (FileType::Directory | FileType::RegularFile))) => {
                watches.watch(inode, || by_handle(handle).into(), kind == FileType::Directory)
            }
            _ => false,
        }
    }

    /// As [`Self::look_up`], but the kernel may keep the name if its folder can be watched. `None` is for a name that
    /// it may keep as missing.
    pub(super) fn look_up_to_keep(
        &mut self,
        parent: INodeNo,
        name: &OsStr,
    ) -> Result<Option<Shown>, Refusal> {
        let kernel = &self.mount.kernel;
        self.state.lookups += 1;
        if self.state.lookups == BUSY_LOOKUPS {
            kernel.start_watches();
        }
        let watches =
            kernel.watches().filter(|_| self.object(parent).is_ok_and(|folder| self.watch(parent, &folder)));
        let Some(watches) = watches else { return self.look_up(parent, name).map(Some) };
        let was_kept = watches.set_kept(parent, name, true);
        match self.look_up(parent, name) {
            // Its number is for this one use.
            Ok(shown) if self.state.inodes.at(parent, name).is_none() => Ok(Some(shown)),
            Ok(shown) => Ok(Some(Shown { name_valid_for: WHILE_WATCHED, ..shown })),
            Err(refusal) if refusal.errno() == Errno::NOENT && self.is_missed_again(parent, name)? => {
                Ok(None)
            }
            Err(refusal) => {
                if !was_kept {
                    watches.set_kept(parent, name, false);
                }
                Err(refusal)
            }
        }
    }

    /// Whether `name` is not there, and was not the last time either. One that is missed once is often about to be made.
    fn is_missed_again(&mut self, parent: INodeNo, name: &OsStr) -> Result<bool, Refusal> {
        let (key, missed) = ((parent, name.to_owned()), &mut self.state.missed);
        if !missed.contains(&key) {
            missed.extend((missed.len() < MAX_MISSED_NAMES).then_some(key));
            return Ok(false);
        }
        // A denial can look like this too, and each of those is to be recorded.
        Ok(self.broker()?.is_absent(&self.child(parent, name)?))
    }

    /// `attributes` as the kernel is to get them.
    pub(super) fn show(&mut self, inode: INodeNo, attributes: Attributes, asked: Asked) -> Shown {
        let (valid_for, name_valid_for) = Default::default();
        let mut shown =
            Shown { attributes: file_attributes(&attributes, self.mount.owner), valid_for, name_valid_for };
        let is_open = self.state.inodes.open_files(inode).next().is_some();
        let Some(cached) = self.state.inodes.cached(inode) else { return shown };
        cached.shown = Some(attributes);
        if is_open && cached.pages_of != Some(attributes.changed) {
            if asked == Asked::ForPages {
                // The kernel drops a file's pages when its time changes. No `stat` gets this answer.
                (cached.pages_of, cached.drops) = (settled(&attributes), cached.drops + 1);
                shown.attributes.mtime = SystemTime::UNIX_EPOCH + Duration::from_nanos(cached.drops);
            }
        } else if asked == Asked::Watched
            || (attributes.kind != FileType::Directory
                && inode.0 == attributes.identity.1
                && self.may_trust())
        {
            shown.valid_for = if asked == Asked::Watched { WHILE_WATCHED } else { MOMENT };
            if is_open {
                self.mount.kernel.trust_open(inode);
            }
        }
        shown
    }

    /// A guest that watches for changes hears of them without asking us.
    fn may_trust(&self) -> bool {
        !self.mount.binding.is_watching.load(Ordering::Relaxed)
    }

    /// Notes that `file` is being opened, and says whether the kernel's pages hold all of it. Otherwise the
    /// kernel is to drop them.
    pub(super) fn prepare_cache(
        &mut self,
        inode: INodeNo,
        file: &Arc<File>,
        now: &Attributes,
        is_cached: bool,
    ) -> bool {
        let (kernel, may_trust) = (&self.mount.kernel, self.may_trust());
        let is_alone = self.state.inodes.open_files(inode).next().is_none();
        self.state.inodes.opened(inode, file);
        let Some(cached) = self.state.inodes.cached(inode) else { return false };
        cached.pages_of = settled(now);
        let content = |attributes: &Attributes| (attributes.size, attributes.changed);
        if cached.shown.as_ref().map(content) != Some(content(now)) || cached.pages_of.is_none() || !may_trust
        {
            kernel.expire(inode);
            return false;
        }
        kernel.trust_open(inode);
        // Sending a small file ahead saves a round trip. That locks its pages, so it is safe only while
        // nothing else has it open: a read that holds one of them would be waiting for this very thread.
        let is_worth =
            is_alone && is_cached && !file.options().write && (1..=SMALL_FILE_BYTES).contains(&now.size);
        let whole = is_worth.then(|| file.read_at(0, now.size as usize).ok()).flatten();
        let whole = whole.filter(|content| content.len() as u64 == now.size);
        whole
            .zip(kernel.notifier.get())
            .is_some_and(|(content, notifier)| notifier.store(inode, 0, &content).is_ok())
    }
}
