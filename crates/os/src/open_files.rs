//! Detects which processes have a file open or locked.

#![expect(unsafe_code, reason = "file leases have no safe wrapper")]

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};

const F_SETSIG: libc::c_int = 10;
const WHOLE_FILE_LOCK: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as i16,
    l_whence: libc::SEEK_SET as i16,
    l_start: 0,
    l_len: 0,
    l_pid: 0,
};
/// NFS, CIFS and SMB2 refuse a lease whenever the server has not delegated the file.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// A process that has a file open for writing, or holds a lock on it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileHolder {
    /// The device and inode number of the file.
    pub file_id: (u64, u64),
    /// The process id.
    pub pid: u32,
    /// The process name, which the process chooses.
    pub process_name: String,
}

/// Whether any process, of any user, has `file` open or mapped for writing. `file` must be open read-only.
///
/// The kernel refuses a read lease in exactly that case. Returns `false` where leases are unavailable: for a file of
/// another owner, and on network file systems.
pub fn has_writer(file: &File) -> bool {
    // SAFETY: the descriptor is open, and both commands take an integer argument.
    let control =
        |command, argument: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    // A lease break sends SIGIO, which would terminate this process. SIGURG is ignored by default.
    if control(F_SETSIG, libc::SIGURG) != 0 {
        return false;
    }
    if control(libc::F_SETLEASE, libc::F_RDLCK) == 0 {
        control(libc::F_SETLEASE, libc::F_UNLCK);
        return false;
    }
    std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
        && rustix::fs::fstatfs(file).is_ok_and(|stat| !NETWORK_FILE_SYSTEMS.contains(&(stat.f_type as u32)))
}

/// Whether another open file description holds a byte-range lock or a `flock` lock on `file`.
pub fn is_locked(file: &File) -> bool {
    let mut lock = WHOLE_FILE_LOCK;
    if fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && lock.l_type != libc::F_UNLCK as i16 {
        return true;
    }
    matches!(file.try_lock().map(|()| file.unlock()), Err(TryLockError::WouldBlock))
}

/// Takes a write lock on all of `file`, which lasts until it is closed. SQLite and DuckDB then report that it is busy.
pub fn lock_all_bytes(file: &File) -> std::io::Result<()> {
    Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&WHOLE_FILE_LOCK)).map(drop)?)
}

/// The holders of `file_ids` among the processes whose descriptors `/proc` shows to this user.
pub fn find_holders(file_ids: &HashSet<(u64, u64)>) -> Vec<FileHolder> {
    let inode_numbers: HashSet<u64> = file_ids.iter().map(|(_, inode)| *inode).collect();
    let list = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    let mut holders = Vec::new();
    for process in list("/proc".as_ref()).filter(|_| !file_ids.is_empty()) {
        let Some(pid) = process.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        for descriptor in list(&process.path().join("fdinfo")) {
            // Unlike `stat`, reading fdinfo cannot block on an unresponsive file system.
            let info = fs::read_to_string(descriptor.path()).unwrap_or_default();
            let field = |key| info.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
            let flags = field("flags:").and_then(|flags| i32::from_str_radix(flags, 8).ok()).unwrap_or(0);
            if (flags & libc::O_ACCMODE != libc::O_RDONLY || field("lock:").is_some())
                && field("ino:")
                    .and_then(|number| number.parse().ok())
                    .is_some_and(|n| inode_numbers.contains(&n))
                && let Ok(metadata) = process.path().join("fd").join(descriptor.file_name()).metadata()
                && let file_id = (metadata.dev(), metadata.ino())
                && file_ids.contains(&file_id)
            {
                let name = fs::read_to_string(process.path().join("comm")).unwrap_or_default();
                holders.push(FileHolder { file_id, pid, process_name: name.trim_end().into() });
            }
        }
    }
    holders
}
