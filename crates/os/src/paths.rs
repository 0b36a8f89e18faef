//! Real paths, and private folders.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

/// The kernel's own limit on the symlinks in one path.
pub const MAX_SYMLINKS: usize = 40;

/// A path that leads to `handle`'s inode, for calls that do not take `O_PATH` handles.
pub fn by_handle(handle: impl AsFd) -> String {
    format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd())
}

/// `path` with each `..` cancelled against the name before it.
pub fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::with_capacity(path.as_os_str().len());
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        }
    }
    plain
}

/// The canonical form of the absolute path `path`, which need not exist.
pub fn real_path(path: &Path) -> PathBuf {
    trace(path).pop().unwrap_or_default()
}

/// Whether the real path `folder` is the user's home or above it.
pub fn holds_home(folder: &Path) -> bool {
    // Clients often start a server with another HOME, or none, so the account's counts too.
    static HOMES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        let account = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten().map(|user| user.dir);
        std::env::home_dir()
            .into_iter()
            .chain(account)
            .chain(["/".into()])
            .map(|home| real_path(&home))
            .collect()
    });
    HOMES.iter().any(|home| home.starts_with(folder))
}

/// Each symlink that `path` goes through, and last where it ends up.
pub fn trace(path: &Path) -> Vec<PathBuf> {
    let (mut real, mut ahead, mut links) = (PathBuf::from("/"), names_last_first(path), Vec::new());
    while let Some(name) = ahead.pop() {
        real = without_dots(&real.join(name));
        if let Some(target) = real.read_link().ok().filter(|_| links.len() < MAX_SYMLINKS) {
            ahead.extend(names_last_first(&target));
            links.push(real.clone());
            real.pop();
        }
    }
    links.push(real);
    links
}

/// The names in `path`, as a stack with the first one on top.
pub fn names_last_first(path: &Path) -> Vec<OsString> {
    path.components().rev().map(|part| part.as_os_str().to_owned()).collect()
}

/// Creates `folder` and those above it, for this user alone.
pub fn create_private(folder: &Path) -> std::io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// The entry of `/tmp` that `path` is or lies in.
pub fn entry_of_tmp(path: &Path) -> Option<PathBuf> {
    Some(Path::new("/tmp").join(path.strip_prefix("/tmp").ok()?.iter().next()?))
}

/// A handle on what `path` leads to when the folder `root` is taken for `/`, by symlinks too.
pub fn open_in_root(root: &std::fs::File, path: &Path) -> std::io::Result<std::fs::File> {
    use rustix::fs::{Mode, OFlags, ResolveFlags};
    let (flags, resolve) =
        (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
    loop {
        // The kernel gives up on a `..` if anything on the machine is renamed or mounted meanwhile.
        match rustix::fs::openat2(root, path, flags, Mode::empty(), resolve) {
            Err(rustix::io::Errno::AGAIN) => {}
            opened => return Ok(opened?.into()),
        }
    }
}

/// Deletes `path` and all its contents, read-only directories included. Symlinks are unlinked and never followed, and
/// a mount point is an error. No file's mode is changed, since it may have a hard link elsewhere.
pub fn remove_tree(path: &Path) -> std::io::Result<()> {
    use std::io::{Error, ErrorKind};

    use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, chmod, open, openat2, unlinkat};
    use rustix::io::Errno;

    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    // One frame for each open directory, with its remaining names. A name is popped once it has been deleted.
    let mut stack = vec![(open(parent, flags, Mode::empty())?, vec![name.to_owned()])];
    while let Some((directory, names)) = stack.last_mut() {
        let Some(name) = names.last() else {
            stack.pop();
            if let Some((parent, names)) = stack.last_mut()
                && let Some(name) = names.pop()
            {
                unlinkat(&*parent, name, AtFlags::REMOVEDIR)?;
            }
            continue;
        };
        match unlinkat(&*directory, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => _ = names.pop(),
            Err(errno @ (Errno::ISDIR | Errno::BUSY)) => {
                let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
                let child = match openat2(&*directory, name, flags, Mode::empty(), resolve) {
                    Ok(child) if errno == Errno::ISDIR => child,
                    Ok(_) | Err(Errno::XDEV) => {
                        return Err(Error::other(format!("{name:?} is a mount point; unmount it")));
                    }
                    Err(errno) => return Err(errno.into()),
                };
                // If this fails and the mode matters, listing or unlinking fails next.
                _ = chmod(by_handle(&child), Mode::RWXU);
                let entries = std::fs::read_dir(by_handle(&child))?;
                let names = entries.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<_>>()?;
                stack.push((child, names));
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
