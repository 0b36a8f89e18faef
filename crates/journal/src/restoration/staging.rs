//! Rebuilds one file's original state: as a new inode under a temporary name, or in place.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use capsule_os::open_files::lock_all_bytes;
use capsule_os::paths::by_handle;
use rustix::fs::{Access, AtFlags, CWD, FallocateFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::writer::Writer;
use crate::content::{copy_data, find_data_ranges};
use crate::error::add_path;
use crate::format::BackupLocation;
use crate::history::FileHistory;
use crate::inode::{
    Handle, Stat, Xattrs, get_free_bytes, open_for_reading, open_path, read_xattrs, set_mtime, write_xattrs,
};
use crate::intent::Operation;
use crate::record::Backup;

/// The most that one in-place step writes, so that it ends soon after it is logged.
const MAX_STEP_BYTES: u64 = 8 << 20;

/// Creates the original state of `file` at `path`. `current` is the file's inode, if that still exists.
///
/// Returns the name of the backup that `path` is a hard link to, if it is one. Fails with `StorageFull` before it
/// allocates more than the disk has.
pub(super) fn stage_file(
    writer: &mut Writer<'_>,
    path: &Path,
    file: &FileHistory,
    original: &Stat,
    current: Option<&Handle>,
) -> io::Result<Option<String>> {
    let directory = open_path(path.parent().unwrap_or(path))?;
    let linked_backup = find_linkable_backup(file, original, Stat::from_handle(&directory)?.id.0);
    let free_bytes = get_free_bytes(&directory)?;
    if linked_backup.is_none() && original.allocated_bytes > free_bytes {
        let message = format!(
            "{:?} needs {} bytes, and its disk has {free_bytes} free",
            file.path, original.allocated_bytes
        );
        return Err(io::Error::new(ErrorKind::StorageFull, message));
    }
    let (owner, xattrs) = match current {
        Some(handle) => (Stat::from_handle(handle)?.owner, Some(read_xattrs(handle)?)),
        None => (original.owner, file.xattrs.clone()),
    };
    let backup_name = linked_backup.map(|(name, _)| name.clone());
    writer.create(path, backup_name.clone(), |parent, name| {
        match (linked_backup, original.file_type()) {
            (Some((_, backup)), _) => rustix::fs::linkat(CWD, &*backup.path, parent, name, AtFlags::empty())?,
            (None, FileType::Symlink) => {
                let target = file.backups.first().ok_or(ErrorKind::InvalidData)?.read(&(0..original.size))?;
                rustix::fs::symlinkat(OsStr::from_bytes(&target), parent, name)?;
            }
            (None, FileType::RegularFile) => {
                drop(rustix::fs::openat(
                    parent,
                    name,
                    OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                    Mode::RUSR | Mode::WUSR,
                )?);
            }
            (None, file_type) => rustix::fs::mknodat(parent, name, file_type, Mode::RUSR | Mode::WUSR, 0)?,
        }
        let initialize = || {
            let handle = open_path(path)?;
            if original.is_regular_file() && linked_backup.is_none() {
                write_content(&handle, file, original, current)?;
            }
            // Only root can give a file away. A deleted file of another user is restored all the same.
            set_owner(&handle, owner).or_else(|error| if current.is_some() { Err(error) } else { Ok(()) })?;
            set_attributes(&handle, original, xattrs.as_ref())
        };
        initialize().inspect_err(|_| _ = rustix::fs::unlinkat(parent, name, AtFlags::empty()))
    })?;
    Ok(backup_name)
}

/// A backup that is the whole original file, and can become that file with no copy.
fn find_linkable_backup<'a>(
    file: &'a FileHistory,
    original: &Stat,
    device: u64,
) -> Option<(&'a String, &'a Backup)> {
    let [(range, backup)] = &file.map_original_content().saved[..] else { return None };
    let BackupLocation::File(name) = &backup.stored.location else { return None };
    // The backup must still pass verification after it has been given the original's mtime and mode.
    let remains_verifiable = match backup.stored.checksum {
        Some(_) => original.mode & 0o400 != 0,
        None => backup.mtime == original.mtime,
    };
    let is_whole_file = *range == (0..original.size) && backup.stored.range == *range;
    (is_whole_file && remains_verifiable && Stat::from_path(&backup.path).ok()?.id.0 == device)
        .then_some((name, *backup))
}

fn write_content(
    handle: &Handle,
    file: &FileHistory,
    original: &Stat,
    current: Option<&Handle>,
) -> io::Result<()> {
    let (destination, content) =
        (File::options().write(true).open(by_handle(handle))?, file.map_original_content());
    destination.set_len(original.size)?;
    for (range, backup) in content.saved {
        copy_data(&File::open(&backup.path)?, backup.locate_range(&range), &destination, range.start)?;
    }
    for range in content.retained {
        copy_data(
            &open_for_reading(current.ok_or(ErrorKind::InvalidData)?)?,
            range.clone(),
            &destination,
            range.start,
        )?;
    }
    Ok(())
}

fn set_owner(handle: &Handle, (user, group): (u32, u32)) -> io::Result<()> {
    if Stat::from_handle(handle)?.owner == (user, group) {
        return Ok(());
    }
    let chown = |user, group| rustix::fs::chownat(handle, "", user, group, AtFlags::EMPTY_PATH);
    let group_result = chown(None, Some(Gid::from_raw(group)));
    // An id that the user namespace does not map gives `EINVAL`.
    chown(Some(Uid::from_raw(user)), None).and(group_result).map_err(|_| Errno::PERM.into())
}

/// The mode comes after the extended attributes, since setting an access control list changes it.
fn set_attributes(handle: &Handle, original: &Stat, xattrs: Option<&Xattrs>) -> io::Result<()> {
    let stat = Stat::from_handle(handle)?;
    if stat.file_type() != FileType::Symlink {
        xattrs.map_or(Ok(()), |xattrs| write_xattrs(handle, xattrs))?;
        if Stat::from_handle(handle)?.mode != original.mode {
            rustix::fs::chmod(by_handle(handle), Mode::from_raw_mode(original.permissions()))?;
        }
    }
    if stat.mtime == original.mtime { Ok(()) } else { set_mtime(handle, original.mtime) }
}

/// Creates the deleted directory `file` at `path`, writable by its owner. It gets its own mode once it is filled.
pub(super) fn create_directory(
    writer: &mut Writer<'_>,
    path: &Path,
    file: &FileHistory,
    original: &Stat,
) -> io::Result<()> {
    writer.create(path, None, |parent, name| {
        rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
        let initialize = || {
            let handle = open_path(path)?;
            _ = set_owner(&handle, original.owner);
            set_attributes(&handle, &Stat { mode: original.mode | 0o700, ..*original }, file.xattrs.as_ref())
        };
        initialize().inspect_err(|_| _ = rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR))
    })
}

/// Restores `file` in its existing inode, `handle`.
pub(super) fn patch_file(
    writer: &mut Writer<'_>,
    path: &Path,
    handle: &Handle,
    file: &FileHistory,
    original: &Stat,
) -> io::Result<()> {
    let (current, saved) = (writer.ensure_unchanged(path, handle)?, file.map_original_content().saved);
    if current.is_regular_file() && (!saved.is_empty() || current.size != original.size) {
        let (needed_bytes, free_bytes) =
            (original.allocated_bytes.saturating_sub(current.allocated_bytes), get_free_bytes(handle)?);
        if needed_bytes > free_bytes {
            let message =
                format!("{path:?} needs {needed_bytes} more bytes, and its disk has {free_bytes} free");
            return Err(io::Error::new(ErrorKind::StorageFull, message));
        }
        if rustix::fs::access(by_handle(handle), Access::READ_OK | Access::WRITE_OK).is_err() {
            writer.set_mode(path, handle, current.permissions() | 0o600)?;
        }
        let destination = File::options().write(true).open(by_handle(handle)).map_err(add_path(path))?;
        // A file system without locks is no reason to fail.
        if lock_all_bytes(&destination).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return Err(io::Error::other(format!("another process has locked {path:?}")));
        }
        // Backups of what is overwritten must not use up the space for the holes that are filled.
        writer.modify(path, handle, Operation::SetAttributes, || preallocate(&destination, &saved))?;
        if current.size != original.size {
            writer.modify(path, handle, Operation::Resize(original.size), || {
                destination.set_len(original.size)
            })?;
        }
        for (range, backup) in saved {
            let source = File::open(&backup.path)?;
            for start in range.clone().step_by(MAX_STEP_BYTES as usize) {
                let chunk = start..range.end.min(start + MAX_STEP_BYTES);
                let operation = Operation::Write { offset: Some(start), length: chunk.end - start };
                writer.modify(path, handle, operation, || {
                    overwrite(&source, backup.locate_range(&chunk), &destination, start)
                })?;
            }
        }
    }
    if current.file_type() != FileType::Symlink {
        writer.set_mode(path, handle, original.permissions())?;
    }
    match writer.modify(path, handle, Operation::SetAttributes, || set_mtime(handle, original.mtime)) {
        // Only the owner of a file can set its mtime.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        result => result,
    }
}

/// Allocates the blocks of `destination` that `saved` has data for, where the file system supports that.
fn preallocate(destination: &File, saved: &[(Range<u64>, &Backup)]) -> io::Result<()> {
    for (range, backup) in saved {
        let source_range = backup.locate_range(range);
        for data in find_data_ranges(&File::open(&backup.path)?, source_range.clone())? {
            let offset = range.start + data.start - source_range.start;
            match rustix::fs::fallocate(destination, FallocateFlags::KEEP_SIZE, offset, data.end - data.start)
            {
                Err(Errno::OPNOTSUPP) => return Ok(()),
                result => result?,
            }
        }
    }
    Ok(())
}

/// As [`copy_data`], into a range that may hold data where `source` has holes.
fn overwrite(source: &File, range: Range<u64>, destination: &File, offset: u64) -> io::Result<()> {
    let mut position = range.start;
    for data in
        find_data_ranges(source, range.clone())?.into_iter().chain(std::iter::once(range.end..range.end))
    {
        let (hole_offset, hole_length) = (offset + position - range.start, data.start - position);
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if hole_length > 0 && rustix::fs::fallocate(destination, flags, hole_offset, hole_length).is_err() {
            destination.write_all_at(&vec![0; hole_length as usize], hole_offset)?;
        }
        position = data.end;
    }
    copy_data(source, range, destination, offset)
}
