//! The files of a git folder whose content the broker filters or checks. The gate says which they are.

mod reftable;

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use capsule_policy::gate::Access;
use capsule_policy::protected::git::GitFile;
use capsule_policy::{Base, Capability};
use rustix::fs::{MemfdFlags, OFlags};
use rustix::io::Errno;

use crate::files::resolve::{Node, Target};
use crate::files::{FileType, Handle, never};
use crate::git::config;
use crate::git::reftable::Reftable;
use crate::{Broker, Refusal};

/// Far more than any configuration, reflog or list of steps.
const MAX_TEXT_BYTES: u64 = 256 << 20;

impl Broker {
    /// A git configuration with the user's name and e-mail address, if the capsule may write to a git directory.
    pub fn git_identity(&self) -> Option<Vec<u8>> {
        let writes = |held: &Capability| {
            matches!(held, Capability::FsWrite(scope)
                if scope.base() != Base::Data && scope.path().iter().any(|name| name == ".git"))
        };
        self.config
            .authority
            .held()
            .iter()
            .any(writes)
            .then(|| config::identity(&self.roots.workspace.path))?
    }

    /// A copy of the file `node` without its tokens, if it is of a kind that can hold some.
    pub(super) fn without_tokens(
        &self,
        path: &Path,
        node: &Node,
        kind: GitFile,
    ) -> Result<Option<Handle>, Refusal> {
        let shown = match kind {
            GitFile::Config => config::as_shown(path)?,
            GitFile::Reflog | GitFile::HeadReflog => match mask_logins(read_text(node)?) {
                Some(masked) => masked,
                None => return Ok(None),
            },
            GitFile::Reftable => match Reftable::parse(&read_text(node)?)?.mask_messages(mask_logins)? {
                Some(masked) => masked,
                None => return Ok(None),
            },
            _ => return Ok(None),
        };
        let mut copy = fs::File::from(rustix::fs::memfd_create("capsule", MemfdFlags::CLOEXEC)?);
        copy.write_all(&shown)?;
        Ok(Some(OwnedFd::from(copy).into()))
    }

    /// Puts what `source` holds at `to` if that is harmless there, and says whether `to` is of a kind
    /// that needs this. It is a copy, so the guest has no open handle through which to change it later.
    pub(super) fn install_checked(&self, source: &Node, to: &Target) -> Result<bool, Refusal> {
        let refuse = |why| never(Access::MoveTo, &to.at.path, why);
        let write = |text: &[u8], mode| {
            self.replace_file(&to.at, mode, |file| Ok(file.write_all(text).and_then(|()| file.sync_all())?))
        };
        match to.git_file {
            Some(GitFile::Object) if to.node.is_ok() => {}
            Some(GitFile::Object) => self.replace_file(&to.at, 0o444, |copy| {
                self.charge_bytes(&to.at.path, source.attributes.size)?;
                io::copy(&mut open(source)?.take(source.attributes.size), copy)?;
                copy.rewind()?;
                match self.is_object_named(copy, &to.at.path)? {
                    true => Ok(()),
                    false => Err(refuse("a git object is stored only under the hash of its content")),
                }
            })?,
            Some(GitFile::Config) => {
                let changed = config::with_changes(&to.at.path, &read_text(source)?)?;
                let changed = changed.ok_or_else(|| {
                    refuse("a guest changes nothing in git's configuration but what branches track")
                })?;
                write(&changed, to.node.as_ref().map_or(0o644, |old| old.attributes.mode))?;
            }
            Some(GitFile::Reftable) if to.node.is_ok() => return Err(refuse("a reftable is never replaced")),
            Some(GitFile::Reftable) => {
                let table = read_text(source)?;
                self.charge_bytes(&to.at.path, table.len() as u64)?;
                Reftable::parse(&table)?;
                write(&table, source.attributes.mode)?;
            }
            Some(GitFile::ReftableList) => {
                let list = read_text(source)?;
                self.check_reftable_list(&to.at.path, &list)?;
                write(&list, source.attributes.mode)?;
            }
            Some(GitFile::RebaseSteps) => {
                let steps = read_text(source)?;
                let runs = |line: &[u8]| {
                    matches!(
                        line.trim_ascii_start().split(u8::is_ascii_whitespace).next(),
                        Some(b"exec" | b"x")
                    )
                };
                if steps.split(|byte| *byte == b'\n').any(runs) {
                    return Err(refuse("the user's own git would run the `exec` step of this rebase"));
                }
                write(&steps, 0o644)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Whether `file` is all one zlib stream, whose content has the hash that `path` spells.
    fn is_object_named(&self, file: &fs::File, path: &Path) -> Result<bool, Refusal> {
        let names: Vec<_> = path.iter().rev().take(2).map(|name| name.as_encoded_bytes()).collect();
        let Ok(wanted) = gix_hash::ObjectId::from_hex(&[names[1], names[0]].concat()) else {
            return Ok(false);
        };
        let mut content = flate2::bufread::ZlibDecoder::new(BufReader::new(file));
        let (mut hasher, mut piece) = (gix_hash::hasher(wanted.kind()), vec![0; 1 << 16]);
        loop {
            self.live()?;
            match content.read(&mut piece) {
                Ok(0) => break,
                Ok(length) => hasher.update(&piece[..length]),
                Err(_) => return Ok(false),
            }
        }
        Ok(content.get_mut().fill_buf()?.is_empty()
            && hasher.try_finalize().is_ok_and(|found| found == wanted))
    }
}

fn open(node: &Node) -> Result<fs::File, Errno> {
    match node.attributes.kind {
        FileType::RegularFile => Ok(node.handle.reopen(OFlags::RDONLY)?.into()),
        _ => Err(Errno::INVAL),
    }
}

fn read_text(node: &Node) -> Result<Vec<u8>, Refusal> {
    if node.attributes.size > MAX_TEXT_BYTES {
        return Err(Errno::FBIG.into());
    }
    let mut text = Vec::new();
    open(node)?.take(MAX_TEXT_BYTES).read_to_end(&mut text)?;
    Ok(text)
}

/// `text` with stars over the login of each address, as `git pull URL` leaves one. `None` if it has none.
fn mask_logins(mut text: Vec<u8>) -> Option<Vec<u8>> {
    let logins = memchr::memmem::find_iter(&text, "://").filter_map(|scheme| {
        let authority =
            text[scheme + 3..].split(|byte| *byte == b'/' || byte.is_ascii_whitespace()).next()?;
        Some(scheme + 3..scheme + 3 + memchr::memrchr(b'@', authority)?)
    });
    let logins: Vec<_> = logins.collect();
    logins.iter().for_each(|login| text[login.clone()].fill(b'*'));
    (!logins.is_empty()).then_some(text)
}
