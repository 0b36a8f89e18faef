//! FUSE's operations, each as one of the broker's.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use capsule_broker::Refusal;
use capsule_broker::files::{Follow, OpenOptions, RangeLock, Reached, TimeUpdate};
use fuser::*;
use rustix::io::Errno as Code;

use super::replies::{Answer, Shown, file_type};
use super::{FuseFs, Listing, Serving, locks};

fn options(OpenFlags(flags): OpenFlags) -> OpenOptions {
    let access = flags & libc::O_ACCMODE;
    OpenOptions {
        read: access != libc::O_WRONLY,
        write: access != libc::O_RDONLY,
        truncate: flags & libc::O_TRUNC != 0,
        ..Default::default()
    }
}

fn time(time: Option<TimeOrNow>) -> Result<TimeUpdate, Code> {
    const BILLION: i128 = 1_000_000_000;
    Ok(match time {
        None => TimeUpdate::Unchanged,
        Some(TimeOrNow::Now) => TimeUpdate::Now,
        Some(TimeOrNow::SpecificTime(at)) => {
            let at = jiff::Timestamp::try_from(at).map_err(|_| Code::INVAL)?.as_nanosecond();
            TimeUpdate::At(at.div_euclid(BILLION) as i64, at.rem_euclid(BILLION) as u32)
        }
    })
}

impl Serving<'_> {
    fn change(
        &mut self,
        inode: INodeNo,
        changes: &SetAttr,
        handle: Option<FileHandle>,
    ) -> Result<Shown, Refusal> {
        let (user, group) = self.mount.owner;
        if changes.uid.is_some_and(|new| new != user) || changes.gid.is_some_and(|new| new != group) {
            return Err(Code::PERM.into());
        }
        let writable = self.state.inodes.open_files(inode).find(|file| file.options().write);
        match (changes.mode.map(|mode| mode.bits().into()), &writable) {
            (Some(mode), Some(file)) => file.set_mode(mode)?,
            (Some(mode), None) => self.broker()?.set_mode(self.itself(inode)?, mode)?,
            (None, _) => {}
        }
        let (accessed, modified) = (time(changes.atime)?, time(changes.mtime)?);
        if let Some(size) = changes.size {
            let file = match handle {
                Some(handle) => self.file(handle)?.file.clone(),
                None => {
                    let at = self.itself(inode)?;
                    self.open_file(at, OpenOptions { write: true, ..Default::default() })?.into()
                }
            };
            self.state.mappings.changing(inode, &file, || file.set_size(size))?;
            self.state.mappings.truncate(inode, size);
        } else if changes.atime.is_some() || changes.mtime.is_some() {
            match writable {
                Some(file) => {
                    self.state.mappings.changing(inode, &file, || file.set_times(accessed, modified))?
                }
                None => self.broker()?.set_times(self.itself(inode)?, Follow::No, accessed, modified)?,
            }
        }
        self.attributes(inode, None)
    }

    fn check_access(&mut self, inode: INodeNo, mut mask: AccessFlags) -> Result<(), Refusal> {
        if mask.is_empty() {
            return self.broker()?.exists(self.itself(inode)?);
        }
        if mask.contains(AccessFlags::X_OK) {
            let attributes = self.attributes(inode, None)?.attributes;
            if attributes.perm & 0o111 == 0 {
                return Err(Code::ACCESS.into());
            }
            // Running a file reads it.
            mask |= if attributes.kind == FileType::Directory { mask } else { AccessFlags::R_OK };
        }
        let wanted = [(AccessFlags::R_OK, false), (AccessFlags::W_OK, true)];
        let mut wanted = wanted.into_iter().filter(|(flag, _)| mask.contains(*flag));
        wanted.try_for_each(|(_, write)| self.broker()?.access(self.itself(inode)?, write))
    }

    /// Fills `reply` from the entry at `offset` on. `.` and `..` are the first two.
    fn fill(
        &mut self,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: &mut ReplyDirectory,
    ) -> Result<(), Refusal> {
        let dots = self.state.inodes.own_and_parents(inode);
        let Listing { entries, read, .. } = self.state.listings.get_mut(&handle).ok_or(Code::BADF)?;
        // Going back to the start shows the folder as it is now.
        if offset == 0 {
            read.clear();
            entries.rewind();
        }
        for position in offset as usize.. {
            let (number, kind, name) = match position.checked_sub(dots.len()) {
                None => (dots[position], FileType::Directory, OsStr::new([".", ".."][position])),
                Some(index) => {
                    while read.len() <= index {
                        let Some(entry) = entries.next() else { return Ok(()) };
                        read.push(entry?);
                    }
                    (read[index].inode, file_type(read[index].kind), &*read[index].name)
                }
            };
            if reply.add(INodeNo(number), position as u64 + 1, kind, name) {
                break;
            }
        }
        Ok(())
    }

    fn write(
        &mut self,
        inode: INodeNo,
        handle: FileHandle,
        offset: Option<u64>,
        bytes: &[u8],
    ) -> Result<(), Refusal> {
        let open = self.state.files.get(&handle).ok_or(Code::BADF)?;
        let write =
            || offset.map_or_else(|| open.file.append(bytes), |offset| open.file.write_at(offset, bytes));
        self.state.mappings.changing(inode, &open.file, write)?;
        if let Some(offset) = offset.filter(|_| open.is_cached) {
            self.state.mappings.update(inode, offset, bytes);
        }
        Ok(())
    }
}

/// Defines each operation that is answered with one outcome. It gets the request as the first name.
macro_rules! operations {
    ($(fn $name:ident($this:ident, $($argument:tt: $type:ty),*) -> $reply:ty $work:block)+) => {$(
        fn $name(&self, request: &Request, $($argument: $type,)* reply: $reply) {
            reply.answer(self.serving(request, |$this| $work));
            self.kernel.linger();
        }
    )+};
}

type Labels<'a> = [SecurityContext<'a>];

impl Filesystem for FuseFs {
    fn init(&mut self, _: &Request, kernel: &mut KernelConfig) -> io::Result<()> {
        let needed = InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS;
        _ = kernel.set_max_write(1 << 20);
        if let Some(connection) = self.connection.take()
            && kernel.capabilities().contains(InitFlags::FUSE_HAS_EXPIRE_ONLY)
        {
            self.kernel.allow_watches(connection);
        }
        kernel
            .add_capabilities(needed)
            .map_err(|missing| io::Error::other(format!("this kernel's FUSE lacks {missing:?}")))
    }

    operations! {
        fn lookup(this, parent: INodeNo, name: &OsStr) -> ReplyEntry {
            this.look_up_to_keep(parent, name)
        }

        fn setattr(this, inode: INodeNo, changes: SetAttr, handle: Option<FileHandle>, _: bool) -> ReplyAttr {
            this.change(inode, &changes, handle)
        }

        fn access(this, inode: INodeNo, mask: AccessFlags) -> ReplyEmpty {
            this.check_access(inode, mask)
        }

        fn readlink(this, inode: INodeNo) -> ReplyData {
            Ok(this.broker()?.read_link(this.itself(inode)?)?.as_os_str().as_bytes().to_vec())
        }

        fn mknod(this, parent: INodeNo, name: &OsStr, _: FileType, _: Mode, _: Mode, _: u32, _: Owner, _: &Labels<'_>) -> ReplyEntry {
            Err::<Shown, _>(this.broker()?.refuse_special_file(&this.child(parent, name)?))
        }

        fn mkdir(this, parent: INodeNo, name: &OsStr, mode: Mode, _: Mode, _: Owner, _: &Labels<'_>) -> ReplyEntry {
            this.mount.kernel.changing(&[(parent, name)], || this.broker()?.create_folder(this.child(parent, name)?, mode.bits().into()))?;
            this.look_up(parent, name)
        }

        fn symlink(this, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, _: &Labels<'_>) -> ReplyEntry {
            this.mount.kernel.changing(&[(parent, name)], || this.broker()?.symlink(target, this.child(parent, name)?))?;
            this.look_up(parent, name)
        }

        fn link(this, inode: INodeNo, parent: INodeNo, name: &OsStr) -> ReplyEntry {
            this.mount.kernel.changing(&[(parent, name)], || this.broker()?.link(this.itself(inode)?, this.child(parent, name)?))?;
            this.look_up(parent, name)
        }

        fn unlink(this, parent: INodeNo, name: &OsStr) -> ReplyEmpty {
            this.state.inodes.release_files();
            this.mount.kernel.changing(&[(parent, name)], || this.broker()?.remove_file(this.child(parent, name)?))
        }

        fn rmdir(this, parent: INodeNo, name: &OsStr) -> ReplyEmpty {
            this.mount.kernel.changing(&[(parent, name)], || this.broker()?.remove_folder(this.child(parent, name)?))
        }

        fn rename(this, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr, flags: RenameFlags, _: Option<Owner>) -> ReplyEmpty {
            if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
                return Err(Code::INVAL.into());
            }
            this.state.inodes.release_files();
            let (broker, from, to) = (this.broker()?, this.child(parent, name)?, this.child(new_parent, new_name)?);
            let names = [(parent, name), (new_parent, new_name)];
            this.mount.kernel.changing(&names, || broker.rename(from, to, flags.is_empty()))?;
            this.state.inodes.renamed(names);
            Ok(())
        }

        fn open(this, inode: INodeNo, flags: OpenFlags, _: bool) -> ReplyOpen {
            let at = this.itself(inode)?;
            this.keep(inode, this.open_file(at, options(flags))?, flags)
        }

        fn create(this, parent: INodeNo, name: &OsStr, mode: Mode, _: Mode, flags: OpenFlags, _: bool, _: Owner, _: &Labels<'_>) -> ReplyCreate {
            let (create, exclusive) = (Some(mode.bits().into()), flags.0 & libc::O_EXCL != 0);
            let at = this.child(parent, name)?;
            let open = || this.open_file(at, OpenOptions { create, exclusive, ..options(flags) });
            let file = this.mount.kernel.changing(&[(parent, name)], open)?;
            let shown = this.introduce(parent, name, Reached::Held(file.handle().clone()), file.attributes()?);
            // A handle that is open for writing would keep the file from being run, and keep its locks.
            this.state.inodes.release_files();
            this.keep(shown.attributes.ino, file, flags).map(|opened| (shown, opened))
        }

        fn read(this, inode: INodeNo, handle: FileHandle, offset: u64, size: u32, _: OpenFlags, _: Option<LockOwner>) -> ReplyData {
            let open = this.file(handle)?;
            let bytes = open.file.read_at(offset, size as usize)?;
            if open.is_cached {
                this.state.mappings.read(inode, offset, size as usize, &bytes);
            }
            Ok(bytes)
        }

        fn write(this, inode: INodeNo, handle: FileHandle, offset: u64, bytes: &[u8], how: WriteFlags, flags: OpenFlags, _: Option<LockOwner>) -> ReplyWrite {
            if how.contains(WriteFlags::FUSE_WRITE_CACHE) {
                let file = this.file(handle)?.file.clone();
                this.state.mappings.write_back(inode, &file, offset, bytes)?;
            } else {
                // The kernel's idea of the end is stale if another program appends too.
                this.write(inode, handle, (flags.0 & libc::O_APPEND == 0).then_some(offset), bytes)?;
            }
            Ok(bytes.len())
        }

        fn fsync(this, _: INodeNo, handle: FileHandle, _: bool) -> ReplyEmpty {
            this.file(handle)?.file.sync()
        }

        fn flush(this, inode: INodeNo, _: FileHandle, owner: LockOwner) -> ReplyEmpty {
            // Closing any descriptor of a file releases its process's locks on it.
            this.state.locks.remove(&(inode, owner.0));
            Ok(())
        }

        fn opendir(this, inode: INodeNo, _: OpenFlags) -> ReplyOpen {
            let (entries, handle) = (this.broker()?.list(this.itself(inode)?)?, this.new_handle()?);
            let listing = Listing { entries, read: Vec::new(), _folder: this.object(inode)? };
            this.state.listings.insert(handle, listing);
            Ok((handle, FopenFlags::empty()))
        }

        fn releasedir(this, _: INodeNo, handle: FileHandle, _: OpenFlags) -> ReplyEmpty {
            this.state.listings.remove(&handle);
            Ok(())
        }

        fn fsyncdir(this, inode: INodeNo, _: FileHandle, _: bool) -> ReplyEmpty {
            this.broker()?.sync_folder(this.itself(inode)?)
        }

        fn getlk(this, inode: INodeNo, handle: FileHandle, owner: LockOwner, first: u64, last: u64, kind: LockType) -> ReplyLock {
            this.holder(inode, handle, owner)?.conflict(RangeLock { kind: locks::kind(kind), first, last })
        }
    }

    fn getattr(&self, request: &Request, inode: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        reply.answer(self.serving_about(Some(inode), request, |this| this.attributes(inode, handle)));
        self.kernel.linger();
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        let mut state = self.state.lock();
        if let Some((name, watches)) = state.inodes.forget(inode, lookups).zip(self.kernel.watches()) {
            watches.forget(inode);
            // The kernel may still keep the name as a missing one.
            let name = name.filter(|name| !state.missed.contains(name));
            name.inspect(|(parent, name)| _ = watches.set_kept(*parent, name, false));
        }
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let mut state = self.state.lock();
        state.files.remove(&handle);
        state.locks.retain(|_, (through, _)| *through != handle);
        state.mappings.release(inode, handle);
        if state.inodes.open_files(inode).next().is_none() {
            self.kernel.closed(inode);
            self.kernel.mappable_files.lock().remove(&inode);
        }
        drop(state);
        reply.ok();
        self.kernel.linger();
    }

    fn readdir(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let filled = self.serving(request, |this| this.fill(inode, handle, offset, &mut reply));
        reply.answer(filled);
        self.kernel.linger();
    }

    /// A guest has as much room as its limits give it.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let limits = self.binding.needed().map(|broker| &broker.config().limits);
        let (blocks, files) =
            limits.map_or((0, 0), |limits| (limits.max_write_bytes / 4096, limits.max_created_files));
        reply.statfs(blocks, blocks, blocks, files, files, 4096, 255, 4096);
    }

    fn interrupt(&self, _: &Request, request: fuser::RequestId) -> Result<(), fuser::Errno> {
        self.lock_waits.lock().remove(&request);
        Ok(())
    }

    fn setlk(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: LockType,
        _: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let lock = RangeLock { kind: locks::kind(kind), first, last };
        match self.serving(request, |this| this.holder(inode, handle, owner)) {
            Ok(holder) => self.lock(request.request_id(), wait, reply, move || holder.set(lock)),
            Err(refusal) => reply.answer(Err(refusal)),
        }
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        kind: LockType,
        _: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        match self.serving(request, |this| this.file(handle).map(|open| open.file.clone())) {
            Ok(file) => self.lock(request.request_id(), wait, reply, move || file.flock(locks::kind(kind))),
            Err(refusal) => reply.answer(Err(refusal)),
        }
    }
}
