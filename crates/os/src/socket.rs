//! Unix sockets in the state folder.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tokio::net::{UnixListener, UnixStream};

use crate::paths::{by_handle, create_private};

/// A Unix socket that only its owner can reach. It has one holder at a time, and goes with it.
#[derive(Debug)]
pub struct ExclusiveSocket {
    path: PathBuf,
    _lock: File,
}

impl ExclusiveSocket {
    /// Binds `path`, in place of what a dead holder has left.
    pub fn bind(path: &Path) -> io::Result<(Self, UnixListener)> {
        create_private(path.parent().unwrap_or(path))?;
        let own = Self::claim(path)?;
        _ = fs::remove_file(path);
        let listener = by_short_path(path, |short| UnixListener::bind(short))?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok((own, listener))
    }

    /// Takes `path` if nobody holds it. Dropping the result deletes it.
    pub fn claim(path: &Path) -> io::Result<Self> {
        loop {
            let lock = File::options().append(true).create(true).open(path.with_extension("lock"))?;
            lock.try_lock().map_err(|_| io::Error::new(ErrorKind::AddrInUse, "the socket is in use"))?;
            // The last holder may have deleted this file since it was opened.
            if rustix::fs::fstat(&lock)?.st_nlink > 0 {
                return Ok(Self { path: path.to_owned(), _lock: lock });
            }
        }
    }

    /// The sockets in `directory` that have a holder, sorted by name. Those of dead holders are deleted.
    pub fn list_bound(directory: &Path) -> Vec<PathBuf> {
        let mut paths: Vec<_> =
            directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension() == Some("sock".as_ref()) && Self::claim(path).is_err());
        paths.sort();
        paths
    }

    /// Connects to the socket at `path`.
    pub fn connect(path: &Path) -> io::Result<UnixStream> {
        let stream = by_short_path(path, |short| std::os::unix::net::UnixStream::connect(short))?;
        stream.set_nonblocking(true)?;
        UnixStream::from_std(stream)
    }
}

impl Drop for ExclusiveSocket {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
        _ = fs::remove_file(self.path.with_extension("lock"));
    }
}

/// A socket's address holds 107 bytes, and the state folder may be deeper than that.
fn by_short_path<T>(path: &Path, with: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    with(&Path::new(&by_handle(&folder)).join(path.file_name().unwrap_or_default()))
}
