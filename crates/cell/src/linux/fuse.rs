//! A granted folder as a FUSE file system. It is an adapter over the file broker and decides
//! nothing: it turns inode numbers into handles, and the broker checks what is done through those.
//!
//! What the kernel may remember of names, attributes and pages is in `cache.rs`.

mod cache;
mod inodes;
mod locks;
mod mappings;
mod operations;
mod replies;
mod watches;

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use capsule_broker::files::{
    Attributes, Entries, Entry, File, FileType, Follow, FuseRoot, Location, OpenOptions, Opened, Reached,
};
use capsule_broker::{Broker, Refusal};
use capsule_os::threads::{self, PathUse};
use capsule_policy::gate::Access;
use fuser::{FileHandle, FopenFlags, INodeNo, OpenFlags, Request, RequestId, Session, SessionACL};
use parking_lot::Mutex;
use rustix::io::Errno;

use self::cache::Asked;
pub(super) use self::cache::KernelCache;
use self::inodes::Inodes;
use self::mappings::Mappings;
use self::replies::Shown;
use super::BoundBroker;

/// One thread serves a mount, unless its requests may wait for the user.
const THREADS_WHILE_ASKING: usize = 8;

struct FuseFs {
    root: FuseRoot,
    /// Whether the root's guest path is its host path, whatever it looks like.
    is_literal: bool,
    binding: BoundBroker,
    owner: (u32, u32),
    lock_waits: Arc<Mutex<HashSet<RequestId>>>,
    /// Each request holds this, except while it waits for the user.
    state: Mutex<State>,
    kernel: Arc<KernelCache>,
    /// A copy of the connection, until the kernel has said what it can do.
    connection: Option<OwnedFd>,
}

#[derive(Default)]
struct State {
    inodes: Inodes,
    files: HashMap<FileHandle, OpenFile>,
    listings: HashMap<FileHandle, Listing>,
    locks: locks::Holders,
    mappings: Mappings,
    last_handle: u64,
    lookups: u64,
    /// The names that were looked for in vain.
    missed: HashSet<(INodeNo, std::ffi::OsString)>,
}

struct OpenFile {
    file: Arc<File>,
    /// Whether its reads and writes go through the kernel's pages.
    is_cached: bool,
}

/// An open folder, and the entries read so far, since the kernel may ask for any of them again.
struct Listing {
    entries: Entries,
    read: Vec<Entry>,
    /// Keeps the folder's handle open.
    _folder: Reached,
}

/// One request that is being answered.
struct Serving<'a> {
    mount: &'a FuseFs,
    state: &'a mut State,
    /// The guest's thread that waits for it.
    thread: u32,
}

/// Serves `connection` on a thread of its own, which ends with the cell's mount namespace.
pub(super) fn serve(
    connection: OwnedFd,
    root: FuseRoot,
    is_literal: bool,
    binding: BoundBroker,
    owner: (u32, u32),
) -> io::Result<()> {
    let (kernel, lock_waits, state): (Arc<KernelCache>, _, _) = Default::default();
    let mut config = fuser::Config::default();
    config.n_threads = binding.file_mounts.may_wait.then_some(THREADS_WHILE_ASKING);
    // A request that waits for the user may hold a folder's lock, and no name in it could be invalidated.
    let copy = (!binding.file_mounts.may_wait).then(|| connection.try_clone()).transpose()?;
    _ = kernel.writeback_connection.set(connection.try_clone()?);
    binding.caches.lock().push(Arc::downgrade(&kernel));
    let fuse = FuseFs {
        root,
        is_literal,
        binding,
        owner,
        lock_waits,
        state,
        kernel: kernel.clone(),
        connection: copy,
    };
    let run = move || {
        // The kernel has applied the guest's own umask already.
        threads::clear_own_umask()?;
        let session = Session::from_fd(fuse, connection, SessionACL::All, config)?;
        kernel.connect(session.notifier());
        drop(kernel);
        session.run()
    };
    std::thread::Builder::new().name("capsule-fuse".into()).spawn(run).map(drop)
}

impl FuseFs {
    /// Does the work of one request. Whatever the guest learns from it, its open files are as new as that.
    fn serving<T>(
        &self,
        request: &Request,
        work: impl FnMut(&mut Serving<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.serving_about(None, request, work)
    }

    /// As [`Self::serving`], for a request whose answer renews the attributes of `renewed`.
    fn serving_about<T>(
        &self,
        renewed: Option<INodeNo>,
        request: &Request,
        mut work: impl FnMut(&mut Serving<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        loop {
            self.kernel.before_request(renewed);
            let outcome =
                work(&mut Serving { mount: self, state: &mut self.state.lock(), thread: request.pid() });
            match (outcome, self.binding.get()) {
                (Err(Refusal::Undecided(denial)), Some(broker)) => broker.wait_for_answer(&denial),
                (outcome, _) => return outcome,
            }
        }
    }
}

impl<'a> Serving<'a> {
    /// The call's broker. A spare has none yet, and so can do nothing.
    fn broker(&self) -> Result<&'a Arc<Broker>, Refusal> {
        Ok(self.mount.binding.needed().ok_or(Errno::ACCESS)?)
    }

    /// The object that the kernel knows as `inode`.
    fn object(&mut self, inode: INodeNo) -> Result<Reached, Refusal> {
        let (broker, root) = (self.broker()?, &self.mount.root.guest_path);
        let root =
            || Reached::Named(if self.mount.is_literal { root.clone() } else { broker.host_path(root) });
        // This error makes the kernel look the name up again.
        Ok(self.state.inodes.object(inode, root).ok_or(Errno::STALE)?)
    }

    fn itself(&mut self, inode: INodeNo) -> Result<Location, Refusal> {
        self.child(inode, ".".as_ref())
    }

    fn child(&mut self, parent: INodeNo, name: &OsStr) -> Result<Location, Refusal> {
        Ok(self.object(parent)?.join(Path::new(name))?.asked_by(self.thread))
    }

    fn file(&self, handle: FileHandle) -> Result<&OpenFile, Refusal> {
        Ok(self.state.files.get(&handle).ok_or(Errno::BADF)?)
    }

    fn new_handle(&mut self) -> Result<FileHandle, Refusal> {
        // A mapped file stays open without a descriptor, so the cell's own limit does not bound these.
        let open = self.state.files.len() + self.state.listings.len();
        if open as u64 >= 4 * self.broker()?.config().limits.max_handles {
            return Err(Errno::MFILE.into());
        }
        self.state.last_handle += 1;
        Ok(FileHandle(self.state.last_handle))
    }

    /// Tells the kernel what `name` in `parent` is now. It will later forget that.
    fn look_up(&mut self, parent: INodeNo, name: &OsStr) -> Result<Shown, Refusal> {
        let (folder, known) = (self.object(parent)?, self.state.inodes.identity_at(parent, name));
        self.broker()?.live()?;
        let (object, attributes) = match known.and_then(|identity| folder.find_again(name, identity)) {
            Some((handle, attributes)) => (Reached::Held(handle), attributes),
            None => {
                let at = folder.join(Path::new(name))?.asked_by(self.thread);
                let (handle, attributes) =
                    self.broker()?.look_up(&at, || match threads::path_use(self.thread) {
                        PathUse::Probe => Access::Stat,
                        PathUse::Read => Access::Read,
                        PathUse::Change | PathUse::Rename => Access::Write,
                    })?;
                (handle.map_or_else(|| Reached::Named(at.path().to_owned()), Reached::Held), attributes)
            }
        };
        Ok(self.introduce(parent, name, object, attributes))
    }

    fn introduce(&mut self, parent: INodeNo, name: &OsStr, object: Reached, attributes: Attributes) -> Shown {
        // A rename holds the lock that the kernel needs to follow a moved folder, so it would fail with `ESTALE`.
        let inodes = &mut self.state.inodes;
        let inode =
            if inodes.has_moved(parent, &attributes) && threads::path_use(self.thread) == PathUse::Rename {
                inodes.look_up_apart(parent, name, object, &attributes)
            } else {
                inodes.look_up(parent, name, object, &attributes)
            };
        // Where the kernel's number for it is not the host's, it learns the host's by asking again.
        let mut shown = self.show(inode, attributes, Asked::Otherwise);
        shown.attributes.ino = inode;
        shown
    }

    /// `handle` is set where the kernel asks on behalf of a read or a write.
    fn attributes(&mut self, inode: INodeNo, handle: Option<FileHandle>) -> Result<Shown, Refusal> {
        let open = match handle.and_then(|handle| self.state.files.get(&handle)) {
            Some(open) => Some(open.file.clone()),
            None => self.state.inodes.open_files(inode).next().filter(|_| inode != INodeNo::ROOT),
        };
        let object =
            open.as_ref().map_or_else(|| self.object(inode), |file| Ok(Reached::Held(file.handle().clone())));
        let asked = match &object {
            _ if handle.is_some() => Asked::ForPages,
            Ok(object) if inode != INodeNo::ROOT && self.watch(inode, object) => Asked::Watched,
            _ => Asked::Otherwise,
        };
        let found = match open {
            Some(file) => file.attributes(),
            None => object.and_then(|object| match object {
                Reached::Held(handle) => Ok(handle.attributes()?),
                Reached::Named(path) => self.broker()?.stat(path, Follow::No),
            }),
        };
        let found = match found {
            // The cell is set up around its FUSE mounts before it has a call.
            Err(_) if inode == INodeNo::ROOT => {
                let FuseRoot { guest_path, is_folder } = &self.mount.root;
                let kind = if *is_folder { FileType::Directory } else { FileType::RegularFile };
                Attributes { kind, ..Attributes::bare_folder(guest_path) }
            }
            found => found?,
        };
        Ok(self.show(inode, found, asked))
    }

    fn open_file(&self, at: Location, options: OpenOptions) -> Result<File, Refusal> {
        match self.broker()?.open(at, Follow::No, options)? {
            Opened::File(file) => Ok(file),
            Opened::Folder(_) => Err(Errno::ISDIR.into()),
        }
    }

    /// Gives the kernel a handle for `file`.
    fn keep(
        &mut self,
        inode: INodeNo,
        file: File,
        flags: OpenFlags,
    ) -> Result<(FileHandle, FopenFlags), Refusal> {
        let (file, handle) = (Arc::new(file), self.new_handle()?);
        let OpenOptions { read, write, .. } = file.options();
        // Through its pages the kernel would cut an append in pieces. A mount of one file has one set of
        // pages, though its name can come to lead to another file.
        let is_cached = read && flags.0 & (libc::O_APPEND | libc::O_DIRECT) == 0 && inode != INodeNo::ROOT;
        let mut reply = if is_cached { FopenFlags::empty() } else { FopenFlags::FOPEN_DIRECT_IO };
        // Closing needs no word with us, unless the file could hold a write lock.
        reply.set(FopenFlags::FOPEN_NOFLUSH, !write);
        let now = file.attributes()?;
        reply.set(FopenFlags::FOPEN_KEEP_CACHE, self.prepare_cache(inode, &file, &now, is_cached));
        if is_cached && write {
            self.state.mappings.allow(inode, handle, &now);
            self.mount.kernel.mappable_files.lock().insert(inode, now.identity.1);
        }
        self.state.files.insert(handle, OpenFile { file, is_cached });
        Ok((handle, reply))
    }
}
