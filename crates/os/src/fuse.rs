//! Telling the kernel to drop a name of a FUSE mount, or to write back a file's pages.
//!
//! That takes the lock of the name's folder, in a wait that no signal ends, and a guest may hold the lock until its
//! own request is answered. If the host were killed just then, the waiting thread would keep the connection open,
//! and both would wait for ever. So the thread has a descriptor table of its own, with only a clone of the
//! connection. The original then closes with the host, which fails the guest's request and frees the lock.

#![expect(unsafe_code, reason = "neither call has a safe wrapper")]

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::sync::mpsc;

const FUSE_DEV_IOC_CLONE: libc::Ioctl = 0x8004_e500_u32 as libc::Ioctl;
const FUSE_NOTIFY_INVAL_INODE: u32 = 2;
const FUSE_NOTIFY_INVAL_ENTRY: u32 = 3;
const HEADER_BYTES: usize = 32;

/// Invalidates the names of one mount. Its thread ends when it is dropped.
pub struct NameInvalidator {
    messages: mpsc::Sender<Vec<u8>>,
    done: mpsc::Receiver<io::Result<()>>,
}

impl NameInvalidator {
    /// For the mount that `connection` serves.
    pub fn new(connection: BorrowedFd<'_>) -> io::Result<Self> {
        let (clone, original) =
            (File::options().read(true).write(true).open("/dev/fuse")?, connection.as_raw_fd());
        // SAFETY: the call reads one 32-bit number, and both descriptors are open.
        if unsafe { libc::ioctl(clone.as_raw_fd(), FUSE_DEV_IOC_CLONE, &raw const original) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let ((messages, queue), (report, done)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        let number = clone.as_raw_fd();
        std::thread::Builder::new().name("capsule-names".into()).spawn(move || {
            // SAFETY: this thread uses no other descriptor, and `clone` stays open until it has reported.
            let mut own = match unsafe { keep_only(number) } {
                Ok(own) => own,
                Err(error) => return drop(report.send(Err(error))),
            };
            _ = report.send(Ok(()));
            queue.iter().for_each(|message| _ = report.send(own.write(&message).map(drop)));
        })?;
        done.recv().map_err(io::Error::other)??;
        Ok(Self { messages, done })
    }

    /// Makes the kernel look `name` in the folder `parent` up again. If it `is_gone`, the kernel also takes it
    /// from whatever still uses it. A name that the kernel does not have needs nothing.
    pub fn invalidate(&self, parent: u64, name: &OsStr, is_gone: bool) {
        let (name, expire_only) = (name.as_encoded_bytes(), u32::from(!is_gone));
        let fields: [&[u8]; 8] = [
            &((HEADER_BYTES + name.len() + 1) as u32).to_ne_bytes(),
            &FUSE_NOTIFY_INVAL_ENTRY.to_ne_bytes(),
            &[0; 8],
            &parent.to_ne_bytes(),
            &(name.len() as u32).to_ne_bytes(),
            &expire_only.to_ne_bytes(),
            name,
            &[0],
        ];
        self.send_notification(fields.concat());
    }

    /// Makes the kernel write back the dirty pages of `inode`, and evict all its pages. Returns once those writes have
    /// been answered.
    pub fn write_back(&self, inode: u64) {
        // An offset and a length of zero select the whole file.
        let fields: [&[u8]; 5] = [
            &40_u32.to_ne_bytes(),
            &FUSE_NOTIFY_INVAL_INODE.to_ne_bytes(),
            &[0; 8],
            &inode.to_ne_bytes(),
            &[0; 16],
        ];
        self.send_notification(fields.concat());
    }

    fn send_notification(&self, message: Vec<u8>) {
        if self.messages.send(message).is_ok() {
            _ = self.done.recv();
        }
    }
}

/// Gives this thread a descriptor table of its own that has only `number`.
///
/// # Safety
/// `number` must be open, and the thread must never use or drop a descriptor that it had before.
unsafe fn keep_only(number: RawFd) -> io::Result<File> {
    let close = |first: u32, last: u32| {
        // SAFETY: the table is unshared first, so no other thread loses a descriptor.
        match unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    close(number as u32 + 1, u32::MAX)?;
    (number as u32).checked_sub(1).map_or(Ok(()), |last| close(0, last))?;
    // SAFETY: in this table nothing else owns it.
    Ok(unsafe { File::from_raw_fd(number) })
}
