//! Putting a path to the gate, with the facts from the disk that its rules need.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use capsule_policy::gate::{self, Access, FileOperation};
use capsule_policy::protected::git::GitFile;
use capsule_policy::protected::{self, Class, Discovered, EntryKind, Evidence, Facts};
use capsule_policy::{Base, Denial, Scope};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::resolve::Node;
use super::{Attributes, FileType, Handle, never};
use crate::cell_state::Nearby;
use crate::{Broker, Refusal};

/// How many folders one call remembers the answer for.
const MAX_REMEMBERED: usize = 1024;
/// How many written files a cell remembers.
const MAX_WRITTEN_FILES: usize = 1 << 16;

impl Broker {
    /// Asks the gate about the real path `path` and what is there now. A denial is not yet recorded.
    pub(super) fn check_access(&self, path: &Path, access: Access) -> Result<(), Refusal> {
        self.check_name(path, access)?;
        if access == Access::Stat {
            Ok(())
        } else {
            self.check_entry(path, access, &self.node(path)).map(drop)
        }
    }

    /// Asks the gate whether `path` may be looked at for the sake of `access`.
    pub(super) fn check_name(&self, path: &Path, access: Access) -> Result<(), Refusal> {
        self.check_as(path, access, EntryKind::NotChecked).map(drop)
    }

    /// Asks the gate about `node`, which is what was found at `path`.
    pub(super) fn check_entry(
        &self,
        path: &Path,
        access: Access,
        node: &Result<Node, Errno>,
    ) -> Result<Option<GitFile>, Refusal> {
        let entry = match node {
            _ if access == Access::Stat => return Ok(None),
            Ok(node) if node.attributes.is_folder() => EntryKind::Folder,
            Ok(node) if node.attributes.kind == FileType::RegularFile => self.classify_file(path, node)?,
            Err(Errno::NOENT) if access == Access::MakeFolder => EntryKind::NotChecked,
            Err(Errno::NOENT) => EntryKind::Absent,
            _ => EntryKind::File,
        };
        self.check_as(path, access, entry)
    }

    /// Asks the gate again about reading the open file `node`, if it contains a credential.
    pub(super) fn check_content(&self, path: &Path, node: &Node) -> Result<(), Refusal> {
        match self.classify_file(path, node)? {
            EntryKind::File => Ok(()),
            entry => self.check_as(path, Access::Read, entry).map(drop),
        }
    }

    /// The content of a capsule's own directories, of git's and of what the cell itself wrote is no secret from it.
    fn classify_file(&self, path: &Path, node: &Node) -> Result<EntryKind, Refusal> {
        let Attributes { identity, size, modified, .. } = node.attributes;
        if self.roots.state.iter().any(|state| path.starts_with(state))
            || self.is_in_git_folder(path)
            || self.files.written_files.lock().get(&identity) == Some(&(size, modified))
        {
            return Ok(EntryKind::File);
        }
        let open = || Ok(node.handle.reopen(OFlags::RDONLY)?.into());
        Ok(self.services.content_scanner.classify_file(path, &node.attributes, open)?)
    }

    /// Notes that the cell has changed `file`, whose attributes were `before`. It remains the cell's own only if nothing
    /// else has changed it since the cell opened it.
    pub(super) fn note_written_file(&self, file: &Handle, before: &Attributes) {
        let mut files = self.files.written_files.lock();
        let is_own =
            files.remove(&before.identity) == Some((before.size, before.modified)) || before.size == 0;
        if let Some(after) = file.attributes().ok().filter(|after| is_own || after.size == 0) {
            files.insert(after.identity, (after.size, after.modified));
        }
    }

    /// Notes that the cell has opened a file with `attributes` for writing, which its content therefore allows.
    pub(super) fn note_writable_file(&self, attributes: &Attributes) {
        let mut files = self.files.written_files.lock();
        if files.len() >= MAX_WRITTEN_FILES {
            files.clear();
        }
        files.insert(attributes.identity, (attributes.size, attributes.modified));
    }

    pub(super) fn check_as(
        &self,
        path: &Path,
        access: Access,
        entry: EntryKind,
    ) -> Result<Option<GitFile>, Refusal> {
        let nearby = if access == Access::Stat { None } else { self.nearby(path, access)? };
        if access.writes() && nearby.as_ref().is_some_and(|nearby| nearby.has_unknown_hooks) {
            return Err(never(
                access,
                path,
                "the repository's git configuration cannot be read, so its hooks cannot be protected",
            ));
        }
        let discovered = nearby.as_ref().map_or(&[][..], |nearby| &nearby.discovered);
        // A grant that names a symlink is for what that leads to.
        let is_lifted = |found: &Discovered| matches!(&found.evidence, Evidence::Symlink(link) if path.starts_with(&found.path) && self.ask_gate(link, access, EntryKind::File, &[]).is_ok());
        if discovered.iter().any(is_lifted) {
            let kept: Vec<_> = discovered.iter().filter(|found| !is_lifted(found)).cloned().collect();
            return Ok(self.ask_gate(path, access, entry, &kept)?);
        }
        Ok(self.ask_gate(path, access, entry, discovered)?)
    }

    fn ask_gate(
        &self,
        path: &Path,
        access: Access,
        entry: EntryKind,
        discovered: &[Discovered],
    ) -> Result<Option<GitFile>, Denial> {
        let own = self.files.own_temporaries.lock();
        let own_temporaries: Vec<_> =
            path.ancestors().filter(|path| own.contains(*path)).map(Path::to_owned).collect();
        let completes_repository = access.writes()
            && protected::git::completes_repository(path, |name| {
                self.node(&path.with_file_name(name)).is_ok()
            });
        let facts = Facts { entry, discovered, own_temporaries: &own_temporaries, completes_repository };
        gate::check_file(&self.authority(), FileOperation { roots: &self.roots, path, access, facts })
    }

    /// Whether the contents of the folder `path` protect something, so that it must stay searchable.
    pub(super) fn holds_evidence(&self, path: &Path) -> Result<bool, Refusal> {
        let is_inside = |found: &Discovered| matches!(&found.evidence, Evidence::Folder(at) | Evidence::Symlink(at) if at.starts_with(path));
        Ok(self.nearby(path, Access::Write)?.is_some_and(|nearby| nearby.discovered.iter().any(is_inside)))
    }

    /// `None` where the disk has no say: outside every grant, at the root of one, and in `data://`.
    fn nearby(&self, path: &Path, access: Access) -> Result<Option<Arc<Nearby>>, Refusal> {
        let Some(scope) = gate::widest_scope(&self.config.authority, &self.roots, path, access) else {
            return Ok(None);
        };
        let is_inside = self.roots.within(scope, path).is_some_and(|rest| rest != Path::new(""));
        let Some(folder) = path.parent().filter(|_| is_inside && scope.base() != Base::Data) else {
            return Ok(None);
        };
        if let Some(known) = self.files.nearby.lock().get(folder) {
            return Ok(Some(known.clone()));
        }
        let found = Arc::new(self.look_around(scope, folder)?);
        let mut known = self.files.nearby.lock();
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        known.insert(folder.to_owned(), found.clone());
        Ok(Some(found))
    }

    fn look_around(&self, scope: &Scope, folder: &Path) -> Result<Nearby, Refusal> {
        let (protection_index, workspace) = (&self.services.protection_index, &*self.roots.workspace.path);
        let (mut discovered, hooks) = protection_index.above(folder);
        let root = Some(self.roots.root(scope))
            .filter(|root| !root.starts_with(workspace) || capsule_os::paths::holds_home(workspace));
        for root in root.as_deref().into_iter().chain(folder.starts_with(workspace).then_some(workspace)) {
            discovered.extend(protection_index.around(root, || self.live())?);
        }
        discovered.extend(self.services.programs.protected_paths(workspace));
        let found =
            |path: PathBuf, class| Discovered { evidence: Evidence::Folder(path.clone()), path, class };
        discovered.extend(self.files.linked_git_folder.clone().map(|path| found(path, Class::Git)));
        // A project's `.cache` is harmless, but the user's holds tokens and programs.
        discovered.extend(
            std::env::home_dir()
                .map(|home| found(capsule_os::paths::real_path(&home).join(".cache"), Class::Hidden)),
        );
        // The rest could never apply to an entry of this folder.
        let is_related = |path: &Path| folder.starts_with(path) || path.starts_with(folder);
        discovered.retain(|found| is_related(&found.path) || matches!(&found.evidence, Evidence::Folder(at) | Evidence::Symlink(at) if at.starts_with(folder)));
        Ok(Nearby { discovered, has_unknown_hooks: hooks.is_err() })
    }
}
