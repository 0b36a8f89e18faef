//! Translates a change into the steps that the undo journal records ahead of it.

use std::io;
use std::path::{Path, PathBuf};

use capsule_journal::{Intent, Operation, RecordContext, RecordError, Retention};
use rustix::io::Errno;

use super::apply::Change;
use super::resolve::Node;
use super::{Entries, Handle, Location};
use crate::audit::Area;
use crate::{Broker, Refusal};

fn create_intent(operation: Operation, path: &Path, handle: Option<&Handle>) -> Intent {
    Intent::new(operation, path, handle.map(|handle| handle.0.clone()))
}

impl Broker {
    /// Records `intents`, and calls `change`. A change to `path` that the journal cannot record is refused.
    pub(super) fn record_change(
        &self,
        path: &Path,
        intents: Vec<Intent>,
        change: impl FnOnce() -> io::Result<()>,
    ) -> Result<(), Refusal> {
        if intents.is_empty() {
            return Ok(change()?);
        }
        let context = RecordContext {
            journal: &self.services.journal,
            retention: self.config.settings().into(),
            capsule: &self.config.capsule,
            principal: &self.principal,
            workspace: &self.roots.workspace.path,
        };
        self.calls.journal.record(&context, intents, change).map_err(|error| match error {
            RecordError::Change(error) => error.into(),
            error => self.refuse_unrecorded(Area::Fs, "write-file", &path.to_string_lossy(), &error),
        })
    }

    /// The steps of `change`. There are none if it leaves the user's directories as they are.
    pub(super) fn list_intents(
        &self,
        location: &Location,
        change: &Change<'_>,
    ) -> Result<Vec<Intent>, Refusal> {
        let (path, is_journaled) = (&*location.path, self.is_journaled(&location.path));
        let find_existing = || self.node_at(location).ok().filter(|_| is_journaled);
        let remove = |node: &Node| create_intent(Operation::Remove, path, Some(&node.handle));
        let create = |replaced: Option<&Node>| {
            create_intent(Operation::Create, path, replaced.map(|node| &node.handle))
        };
        Ok(match *change {
            Change::RenameFrom(from, _) if is_journaled || self.is_journaled(&from.path) => {
                let (source, replaced) = (self.node_at(from)?, find_existing());
                if replaced
                    .as_ref()
                    .is_some_and(|node| node.attributes.identity == source.attributes.identity)
                {
                    return Ok(Vec::new());
                }
                let mut intents = Vec::from_iter(replaced.as_ref().map(remove));
                match (self.is_journaled(&from.path), is_journaled) {
                    (true, true) => {
                        intents.push(create_intent(
                            Operation::RenameFrom(from.path.clone()),
                            path,
                            Some(&source.handle),
                        ));
                    }
                    (true, false) => {
                        for (relative_path, handle) in list_descendants(&source.handle)?.into_iter().rev() {
                            intents.push(create_intent(
                                Operation::MoveOut,
                                &from.path.join(relative_path),
                                Some(&handle),
                            ));
                        }
                        intents.push(create_intent(Operation::MoveOut, &from.path, Some(&source.handle)));
                    }
                    (false, _) => {
                        intents.push(create(replaced.as_ref()));
                        for (relative_path, _) in list_descendants(&source.handle)? {
                            intents.push(create_intent(Operation::Create, &path.join(relative_path), None));
                        }
                    }
                }
                intents
            }
            // Through its other name, a user's file could be changed with no record. Git links an object to its own temporary file.
            Change::LinkTo(file) if is_journaled != self.is_journaled(&file.handle.path()?) => {
                return Err(Errno::XDEV.into());
            }
            Change::SetMode(handle, _) => self.list_modification(handle, Operation::SetAttributes)?,
            Change::SetTimes(handle, ..) if !handle.attributes()?.is_folder() => {
                self.list_modification(handle, Operation::SetAttributes)?
            }
            Change::Resize(file, size) => self.list_modification(file, Operation::Resize(size))?,
            Change::Write(file, offset, bytes) => {
                self.list_modification(file, Operation::Write { offset, length: bytes.len() as u64 })?
            }
            _ if !is_journaled => Vec::new(),
            Change::SetTimes(..) | Change::RenameFrom(..) => Vec::new(),
            Change::CreateFile(..) | Change::CreateFolder(_) | Change::CreateSymlink(_) => vec![create(None)],
            Change::LinkTo(file) => vec![create_intent(Operation::Link, path, Some(&file.handle))],
            Change::Remove(_) => Vec::from_iter(find_existing().as_ref().map(remove)),
            Change::Replace(..) => {
                let replaced = find_existing();
                replaced.iter().map(remove).chain([create(replaced.as_ref())]).collect()
            }
        })
    }

    /// A file may have been renamed since it was opened, so its path is taken from `handle`.
    fn list_modification(&self, handle: &Handle, operation: Operation) -> Result<Vec<Intent>, Errno> {
        let path = handle.path()?;
        let is_journaled = handle.attributes()?.links > 0 && self.is_journaled(&path);
        Ok(Vec::from_iter(is_journaled.then(|| create_intent(operation, &path, Some(handle)))))
    }

    /// A capsule's own directories are not the user's. Git's objects are never removed, since a later commit may use them.
    fn is_journaled(&self, path: &Path) -> bool {
        let is_object_directory = |directory: &Path| {
            directory.ends_with("objects")
                && self.is_in_git_folder(directory)
                && directory.with_file_name("HEAD").exists()
        };
        Retention::from(self.config.settings()).is_enabled()
            && !self.roots.state.iter().any(|state| path.starts_with(state))
            && !path.ancestors().any(is_object_directory)
    }
}

/// Everything beneath `directory` with its relative path, each entry after its parent. A file has no descendants.
fn list_descendants(directory: &Handle) -> Result<Vec<(PathBuf, Handle)>, Refusal> {
    let (mut entries, mut index) = (vec![(PathBuf::new(), directory.clone())], 0);
    while let Some((path, handle)) = entries.get(index).cloned() {
        index += 1;
        for entry in
            handle.attributes()?.is_folder().then(|| Entries::of(&handle)).transpose()?.into_iter().flatten()
        {
            let name = entry?.name;
            entries.push((path.join(&name), handle.entry(&name)?));
        }
    }
    Ok(entries.split_off(1))
}
