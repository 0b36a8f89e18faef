//! Another program's configuration file: read as text, and replaced in one step.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use similar::TextDiff;

const MAX_BYTES: u64 = 64 << 20;
const BOM: &str = "\u{feff}";

pub struct ConfigFile {
    path: PathBuf,
    bom: &'static str,
    /// Without a byte order mark, and empty if there is no file.
    pub text: String,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            found => {
                let found = found?;
                ensure!(found.is_file(), "it is not a regular file");
                ensure!(found.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
                String::from_utf8(fs::read(path)?).context("save it as UTF-8")
            }
        };
        let text = read().with_context(|| format!("cannot read {}", path.display()))?;
        let bom = if text.starts_with(BOM) { BOM } else { "" };
        Ok(Self { path: path.to_owned(), bom, text: text[bom.len()..].to_owned() })
    }

    /// Applies `edit` to the file as it is now: a client may have saved it while the user was deciding.
    pub fn update(path: &Path, edit: impl FnOnce(&str) -> Result<String>) -> Result<()> {
        Self::update_with_mode(path, 0o600, edit)
    }

    /// As [`Self::update`]. A file that does not exist yet is created with `mode`, less the umask.
    pub fn update_with_mode(path: &Path, mode: u32, edit: impl FnOnce(&str) -> Result<String>) -> Result<()> {
        let file = Self::read(path)?;
        let text = file.edited(edit)?;
        if text == file.text {
            return Ok(());
        }
        write(path, &[file.bom, &text].concat(), mode)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// The text that `edit` gives, with nothing written.
    pub fn edited(&self, edit: impl FnOnce(&str) -> Result<String>) -> Result<String> {
        edit(&self.text).with_context(|| format!("cannot change {}", self.path.display()))
    }

    /// Only what changes, since the text around it may hold other servers' tokens.
    pub fn diff(&self, new: &str) -> String {
        let (old, name) = (self.text.as_str(), self.path.display());
        let changes = match (inserted(old, new), inserted(new, old)) {
            (Some(part), _) => format!("+…{part}…\n"),
            (_, Some(part)) => format!("-…{part}…\n"),
            _ => {
                let plain = |text: &str| text.lines().flat_map(|line| [line, "\n"]).collect::<String>();
                TextDiff::from_lines(plain(old), plain(new)).unified_diff().context_radius(0).to_string()
            }
        };
        format!("--- {name}\n+++ {name}\n{changes}")
    }
}

/// What `long` adds to `short`, if that is all within one line.
fn inserted<'a>(short: &str, long: &'a str) -> Option<&'a str> {
    let extra = long.len().checked_sub(short.len())?;
    let same = short.bytes().zip(long.bytes()).take_while(|(a, b)| a == b).count();
    // What follows an insertion can begin as the insertion does, so start from the bracket before it.
    let bracket = long[..long.floor_char_boundary(same)].rfind(['{', ',']).map_or(same, |at| at + 1);
    [bracket, same].into_iter().find_map(|start| {
        let part = long.get(start..start + extra)?;
        (!part.contains('\n') && long[start + extra..] == short[start..]).then_some(part)
    })
}

fn write(path: &Path, text: &str, new_file_mode: u32) -> Result<()> {
    let path = &behind_links(path)?;
    let (directory, old) = (path.parent().unwrap_or(path), fs::metadata(path).ok());
    ensure!(old.as_ref().is_none_or(|old| !old.permissions().readonly()), "it is read-only");
    if old.as_ref().is_some_and(|old| old.nlink() > 1) {
        // Replacing the file would part it from its other names.
        let mut file = fs::File::create(path)?;
        file.write_all(text.as_bytes())?;
        return Ok(file.sync_all()?);
    }
    fs::create_dir_all(directory)?;
    let mode = Permissions::from_mode(if old.is_some() { 0o600 } else { new_file_mode });
    let mut new = tempfile::Builder::new().permissions(mode).tempfile_in(directory)?;
    new.write_all(text.as_bytes())?;
    if let Some(old) = old {
        fchown(new.as_file(), Some(old.uid()), Some(old.gid())).context("cannot keep its owner and group")?;
        new.as_file().set_permissions(Permissions::from_mode(old.mode()))?;
    }
    new.as_file().sync_all()?;
    new.persist(path).map_err(|failure| failure.error)?;
    // A restored entry must be durable before its saved original is deleted. Not every file system syncs a directory.
    _ = fs::File::open(directory).and_then(|handle| handle.sync_all());
    Ok(())
}

/// The file that `path` leads to, even if that does not exist yet.
fn behind_links(path: &Path) -> io::Result<PathBuf> {
    match (path.canonicalize(), path.read_link()) {
        (Err(error), Ok(target)) if error.kind() == ErrorKind::NotFound => {
            behind_links(&path.with_file_name("").join(target))
        }
        (Err(error), Err(_)) if error.kind() == ErrorKind::NotFound => Ok(path.to_owned()),
        (found, _) => found,
    }
}

/// `lines`, with the line ending that `text` uses.
pub fn endings_of(text: &str, lines: &str) -> String {
    match text.split_once('\n') {
        Some((first, _)) if first.ends_with('\r') => lines.replace('\n', "\r\n"),
        _ => lines.to_owned(),
    }
}

pub fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |end| end + 1)
}

/// The start of the next line, or the end of the text.
pub fn line_end(text: &str, at: usize) -> usize {
    text[at..].find('\n').map_or(text.len(), |end| at + end + 1)
}

pub fn spliced(text: &str, range: std::ops::Range<usize>, new: &str) -> String {
    [&text[..range.start], new, &text[range.end..]].concat()
}
