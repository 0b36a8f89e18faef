//! The journal of one state directory: lists its records, and deletes those that must not be kept.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use crate::classifier::EXCEPTIONS_FILE;
use crate::error::{RecordError, UnreadableRecord};
use crate::format::Header;
use crate::migration::Migration;
use crate::quota::{Quota, Retention};
use crate::record::{FrameReader, Record};
use crate::recorder::{PreparedRecord, Recorder};
use crate::recovery::load_record;
use crate::store::{RecordName, Store, UNDO_LOCK, hash_workspace, remove_path};

/// How many of the newest records a process checks for one whose writer was killed.
const RECOVERY_RECORD_COUNT: usize = 64;
/// The longest time between two checks for expired records. Timers do not advance while the machine is suspended.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(600);

/// The records of one state directory. Any number of processes can share them.
#[derive(Debug, Clone)]
pub struct Journal {
    pub(crate) store: Store,
    recovery: Arc<Once>,
    maintenance: Arc<Mutex<Option<Maintenance>>>,
    prepared_record: Arc<Mutex<Option<PreparedRecord>>>,
}

/// The thread that deletes records as they expire. It exits when the sender is dropped.
#[derive(Debug)]
struct Maintenance {
    sender: mpsc::Sender<Retention>,
    thread: JoinHandle<()>,
}

impl Journal {
    /// The journal in `directory`, which is created with its first record.
    pub fn new(directory: PathBuf) -> Self {
        let (maintenance, prepared_record) = Default::default();
        Self { store: Store::new(directory), recovery: Arc::new(Once::new()), maintenance, prepared_record }
    }

    pub(crate) fn get_quota(&self, retention: Retention) -> Quota {
        Quota { store: self.store.clone(), retention }
    }

    /// Enforces `retention` in the background, now and whenever a record expires.
    pub fn set_retention(&self, retention: Retention) {
        if retention != Retention::UNLIMITED
            && let Err(error) = self.store.set_enabled(retention.is_enabled())
        {
            tracing::warn!("cannot update the undo journal: {error}");
        }
        let mut maintenance = self.maintenance.lock();
        if maintenance.as_ref().is_some_and(|maintenance| maintenance.sender.send(retention).is_ok()) {
            return;
        }
        let ((sender, receiver), mut quota) = (mpsc::channel(), self.get_quota(retention));
        let run = move || {
            loop {
                let timeout = enforce_retention(&quota)
                    .inspect_err(|error| {
                        tracing::warn!("cannot delete old records of the undo journal: {error}")
                    })
                    .unwrap_or_default();
                match receiver.recv_timeout(timeout.unwrap_or(MAINTENANCE_INTERVAL).min(MAINTENANCE_INTERVAL))
                {
                    Ok(retention) => quota.retention = retention,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        let thread = std::thread::Builder::new().name("capsule-retention".into()).spawn(run);
        *maintenance = thread.ok().map(|thread| Maintenance { sender, thread });
    }

    /// Waits for the background work that [`Self::set_retention`] has started, and stops it.
    pub fn close(&self) {
        let maintenance = self.maintenance.lock().take();
        if let Some(Maintenance { sender, thread }) = maintenance {
            drop(sender);
            _ = thread.join();
        }
    }

    /// Creates and accounts for the file of the next record in advance, which shortens the call that first needs it.
    pub fn prepare_record(&self, retention: Retention) {
        let mut prepared_record = self.prepared_record.lock();
        if prepared_record.is_none() {
            *prepared_record = PreparedRecord::create(&self.get_quota(retention)).ok();
        }
    }

    pub(crate) fn begin_record(&self, header: Header, retention: Retention) -> Result<Recorder, RecordError> {
        // The outcome of a killed writer's last step can be inferred only until its file is changed again.
        self.recovery.call_once(|| {
            for name in self.store.list_records().unwrap_or_default().iter().rev().take(RECOVERY_RECORD_COUNT)
            {
                let file = File::open(self.store.get_log_path(name));
                if file
                    .and_then(|file| Ok(FrameReader::new(&file)?.summary.file_size))
                    .is_ok_and(|size| size == 0)
                {
                    _ = load_record(&self.store, name);
                }
            }
        });
        let prepared_record = self.prepared_record.lock().take();
        Recorder::create(self.get_quota(retention), header, prepared_record)
    }

    /// Lists the records, the oldest first, after migrating those of format version 1. The map has the error of each
    /// that could not be migrated.
    fn list_migrated_records(&self) -> io::Result<(Vec<RecordName>, HashMap<String, io::Error>)> {
        let (names, mut errors) = (self.store.list_records()?, HashMap::new());
        if names.iter().all(|name| name.workspace_key.is_some()) {
            return Ok((names, errors));
        }
        let (_migration_lock, mut migration) =
            (self.store.lock_file("migration.lock")?, Migration::new(&self.store));
        // Another process may have migrated them while this one waited for the lock.
        for name in self.store.list_records()?.iter().filter(|name| name.workspace_key.is_none()) {
            errors.extend(
                migration
                    .migrate_record(name)
                    .err()
                    .filter(|error| error.kind() != ErrorKind::NotFound)
                    .map(|error| (name.id.clone(), error)),
            );
        }
        Ok((self.store.list_records()?, errors))
    }

    /// The records of `workspace`, and those of its ancestors that changed something in it, the newest first.
    pub fn list_records<'a>(
        &self,
        workspace: &'a Path,
        retention: Retention,
    ) -> io::Result<impl Iterator<Item = Result<Record, UnreadableRecord>> + use<'a>> {
        enforce_retention(&self.get_quota(retention))?;
        Ok(self
            .load_records(workspace)?
            .filter(|record| !record.as_ref().is_ok_and(|record| record.is_rolled_back)))
    }

    /// As [`Self::list_records`], with the undos that were rolled back.
    pub(crate) fn load_records<'a>(
        &self,
        workspace: &'a Path,
    ) -> io::Result<impl Iterator<Item = Result<Record, UnreadableRecord>> + use<'a>> {
        let ((mut names, mut migration_errors), keys) =
            (self.list_migrated_records()?, list_workspace_keys(workspace));
        names.retain(|name| name.workspace_key.as_ref().is_none_or(|key| keys.contains(key)));
        let (store, mut undone_ids) = (self.store.clone(), HashSet::new());
        Ok(names.into_iter().rev().filter_map(move |name| {
            let mut record =
                match migration_errors.remove(&name.id).map_or_else(|| load_record(&store, &name), Err) {
                    Ok(record) => record,
                    Err(error) if error.kind() == ErrorKind::NotFound => return None,
                    Err(cause) => {
                        let path = store.get_log_path(&name);
                        return Some(Err(UnreadableRecord { id: name.id, time: name.time, path, cause }));
                    }
                };
            record.is_undone = undone_ids.contains(&record.id);
            if record.consumed_backups.is_some() && !record.is_rolled_back && !record.is_undone {
                undone_ids.extend(record.header.undoes.iter().cloned());
            }
            let is_relevant = record.header.workspace == workspace
                || record.list_paths().any(|path| path.starts_with(workspace));
            is_relevant.then_some(Ok(record))
        }))
    }

    /// Deletes the records of `capsule`, the undos of those, and every record whose capsule cannot be determined.
    /// Returns how many belonged to `capsule`.
    pub fn purge_capsule(&self, capsule: &str, retention: Retention) -> io::Result<usize> {
        if !self.store.exists() {
            return Ok(0);
        }
        let (_undo_lock, mut deleted_ids, mut count) = (self.store.lock_file(UNDO_LOCK)?, HashSet::new(), 0);
        for name in self.list_migrated_records()?.0 {
            let file = File::open(self.store.get_log_path(&name));
            let is_deleted = match file.and_then(|file| FrameReader::new(&file)?.read_header()) {
                Ok(header) => {
                    count += usize::from(header.capsule == capsule);
                    header.capsule == capsule || header.undoes.iter().any(|id| deleted_ids.contains(id))
                }
                Err(error) => {
                    name.workspace_key.is_some()
                        && [ErrorKind::InvalidData, ErrorKind::UnexpectedEof].contains(&error.kind())
                }
            };
            if is_deleted {
                self.store.delete_record(&name)?;
                deleted_ids.insert(name.id);
            }
        }
        self.get_quota(retention).recount_usage().map(|()| count)
    }
}

/// The keys of the workspaces whose records may have changed something in `workspace`.
pub(crate) fn list_workspace_keys(workspace: &Path) -> Vec<String> {
    workspace.ancestors().map(hash_workspace).collect()
}

fn enforce_retention(quota: &Quota) -> io::Result<Option<Duration>> {
    if !quota.retention.is_enabled() {
        remove_path(&quota.store.join(EXCEPTIONS_FILE))?;
    }
    quota.enforce_retention()
}
