//! Copying a local project into a tree.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use capsule_broker::ContentScanner;
use capsule_broker::ProtectionIndex;
use capsule_broker::files::Attributes;
use capsule_policy::protected::references::has_source_extension;
use capsule_policy::protected::{self, Discovered, EntryKind, Facts};
use rustix::fs::OFlags;
use walkdir::{DirEntry, WalkDir};

use super::tree::Size;
use super::{Job, at};

/// Copies the file or folder `from` to `to`, and returns the symlinks that it met. Those stay
/// symlinks, and so bring in nothing from elsewhere.
pub(super) fn copy(job: &Job, from: &Path, to: &Path) -> io::Result<Vec<PathBuf>> {
    let _shown = job.show(&format!("Copying {}", from.display()));
    let beneath = |entry: &DirEntry| entry.path().strip_prefix(from).unwrap_or(entry.path()).to_owned();
    let protection_index = ProtectionIndex::default();
    let discovered = if from.is_dir() {
        [protection_index.above(from).0, protection_index.around(from, || io::Result::Ok(()))?].concat()
    } else {
        Vec::new()
    };
    let is_wanted = |entry: &DirEntry| {
        if job.off_limits.iter().any(|state| entry.path().starts_with(state)) {
            return false;
        }
        if entry.depth() > 0 && is_part_of_program(entry) && is_unreadable(entry, from, &discovered) {
            job.left_out.lock().push(beneath(entry));
            return false;
        }
        entry.depth() == 0 || is_part_of_program(entry)
    };
    // Measured first, so that too much is refused before any of it is written.
    let (mut size, mut entries, mut links) = (Size::default(), Vec::new(), Vec::new());
    for entry in WalkDir::new(from).follow_root_links(false).into_iter().filter_entry(is_wanted) {
        let entry = entry.map_err(io::Error::other)?;
        size.add(&entry.path().symlink_metadata()?)?;
        entries.push(entry);
    }
    if from.is_dir() {
        job.copied
            .lock()
            .push((from.to_owned(), entries.iter().filter(|entry| entry.file_type().is_file()).count()));
    }
    create_folders(job, to.parent().unwrap_or(to))?;
    for entry in entries {
        let (source, kind) = (entry.path(), entry.file_type());
        let target: PathBuf = to.components().chain(beneath(&entry).components()).collect();
        let copied = match target.symlink_metadata() {
            // An earlier copy brought it.
            Ok(there) if there.is_dir() || !kind.is_dir() => Ok(()),
            _ if kind.is_dir() => fs::create_dir(&target),
            _ if kind.is_symlink() => symlink(links.push_mut(source.to_owned()).read_link()?, &target),
            _ => copy_file(source, &target),
        };
        copied.map_err(at(source))?;
    }
    Ok(links)
}

/// As `create_dir_all`, but never through a symlink that a project put in the tree.
pub(super) fn create_folders(job: &Job, folder: &Path) -> io::Result<()> {
    let mut path = job.root.clone();
    for name in folder.strip_prefix(&job.root).map_err(at(folder))?.components() {
        path.push(name);
        if name == Component::ParentDir || !path.symlink_metadata().is_ok_and(|there| there.is_dir()) {
            fs::create_dir(&path).map_err(at(&path))?;
        }
    }
    Ok(())
}

/// Writes a file of our own in the tree, in place of whatever a project put there.
pub(super) fn write(job: &Job, path: &Path, content: &str) -> io::Result<()> {
    create_folders(job, path.parent().unwrap_or(path))?;
    remove(path)?;
    io::Write::write_all(
        &mut create(path, if content.starts_with("#!") { 0o700 } else { 0o600 })?,
        content.as_bytes(),
    )
}

/// Deletes whatever is at `path`, if anything is.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// A server reads its tree without asking the gate, so what a grant of the folder would not let it read stays out.
fn is_unreadable(entry: &DirEntry, from: &Path, discovered: &[Discovered]) -> bool {
    let kind = match entry.metadata() {
        Ok(found) if found.is_dir() => EntryKind::Folder,
        Ok(found) if found.is_file() => match classify_file(entry.path()) {
            // A token in source code is the server's own, which cannot run without that file.
            Ok(EntryKind::Secret { .. }) if has_source_extension(entry.path()) => {
                EntryKind::Secret { is_tracked: true }
            }
            Ok(kind) => kind,
            Err(_) => return true,
        },
        _ => EntryKind::File,
    };
    let facts = Facts { entry: kind, discovered, ..Facts::default() };
    protected::class_beneath(from, entry.path(), facts).is_some_and(|class| class.forbids_reading())
}

fn classify_file(path: &Path) -> io::Result<EntryKind> {
    static SCANNER: LazyLock<ContentScanner> = LazyLock::new(ContentScanner::default);
    SCANNER.classify_file(path, &Attributes::from(&rustix::fs::lstat(path)?), || open(path))
}

fn is_part_of_program(entry: &DirEntry) -> bool {
    let kind = entry.file_type();
    let is_derived = || ["pyvenv.cfg", "CACHEDIR.TAG"].iter().any(|mark| entry.path().join(mark).exists());
    kind.is_file() || kind.is_symlink() || (kind.is_dir() && !is_derived())
}

/// The time is kept, since Python's bytecode is only good with it.
fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    let mut from = open(from)?;
    let found = from.metadata()?;
    let mut to = create(to, 0o600 | found.permissions().mode() & 0o111)?;
    io::copy(&mut io::Read::take(&mut from, found.len()), &mut to)?;
    to.set_modified(found.modified()?)
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32).open(path)
}

fn create(path: &Path, mode: u32) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)
}
