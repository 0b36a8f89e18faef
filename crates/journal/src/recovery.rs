//! Repairs a record whose writer was killed.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;

use crate::format::{Action, BackupLocation, DataClass, Outcome, Step, is_staging_path};
use crate::inode::{FileTime, Stat, open_path};
use crate::log::LogWriter;
use crate::record::Record;
use crate::store::{RecordName, Store};

/// A step takes effect within this many seconds of the last write to its log. A later change is another program's.
const STEP_TIMEOUT_SECONDS: i64 = 1;

/// Reads the record `name`, and repairs it first if it is unfinished and has no writer.
pub(crate) fn load_record(store: &Store, name: &RecordName) -> io::Result<Record> {
    let file = File::options().read(true).write(true).open(store.get_log_path(name))?;
    let is_unowned = file.try_lock().is_ok();
    let mut record = Record::read(store, name, &file)?;
    record.is_running = !record.is_finished && !is_unowned;
    if record.is_finished || !is_unowned {
        return Ok(record);
    }
    let metadata = file.metadata()?;
    let deadline = (metadata.mtime() + STEP_TIMEOUT_SECONDS, metadata.mtime_nsec());
    let mut log = LogWriter::resume(file, record.length)?;
    for recorded in &mut record.steps {
        if let Outcome::Pending(sizes) = recorded.outcome {
            recorded.outcome = infer_outcome(&recorded.step, sizes, deadline);
            log.write_outcome(recorded.slot_offset, recorded.outcome)?;
        }
    }
    remove_unused_links(store, &record, &mut log, deadline)?;
    if let Some(names) = &record.consumed_backups {
        release_backups(store, names, &mut log)?;
    }
    // An interrupted undo stays unfinished, so that it can be resumed.
    if !record.is_undo() || record.consumed_backups.is_some() {
        log.finish(record.list_effective_steps().any(|step| step.class == DataClass::User))?;
    }
    Record::read(store, name, log.file())
}

/// Unlinks the backups that an undo has restored by hard links, which leaves each file with its original link count.
/// Returns the metadata of each before and after.
pub(crate) fn release_backups(
    store: &Store,
    names: &[String],
    log: &mut LogWriter,
) -> io::Result<Vec<(Stat, Stat)>> {
    let mut released = Vec::new();
    for name in names {
        if let Some((before, after)) = unlink_backup(store, name)? {
            log.append_alias(&after, &before)?;
            released.push((before, after));
        }
    }
    Ok(released)
}

/// Unlinks the backup `name`, if it exists. Returns the metadata of its inode before and after.
pub(crate) fn unlink_backup(store: &Store, name: &str) -> io::Result<Option<(Stat, Stat)>> {
    let path = capsule_os::paths::real_path(&store.join(name));
    let handle = match open_path(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result?,
    };
    let before = Stat::from_handle(&handle)?;
    fs::remove_file(path)?;
    Ok(Some((before, Stat::from_handle(&handle)?)))
}

/// Removes the journal's hard links to files whose deletion did not happen.
fn remove_unused_links(
    store: &Store,
    record: &Record,
    log: &mut LogWriter,
    deadline: FileTime,
) -> io::Result<()> {
    let completed = record.steps.iter().filter(|recorded| matches!(recorded.outcome, Outcome::Done(_)));
    let used: HashSet<_> = completed
        .filter_map(|recorded| match &recorded.backup.as_ref()?.stored.location {
            BackupLocation::File(name) => Some(name),
            _ => None,
        })
        .collect();
    for (name, original) in record.linked_files.iter().filter(|(name, _)| !used.contains(name)) {
        if Stat::from_path(&store.join(name)).is_ok_and(|stat| stat.link_count > 1)
            && let Some((linked, unlinked)) = unlink_backup(store, name)?
            && linked.has_same_attributes(original)
            && linked.ctime <= Some(deadline)
        {
            log.append_alias(&unlinked, original)?;
        }
    }
    Ok(())
}

/// Determines from the disk whether a pending step took effect. `sizes` are those of [`Outcome::Pending`].
fn infer_outcome(step: &Step, sizes: Option<(u64, u64)>, deadline: FileTime) -> Outcome {
    let current = open_path(&step.path).and_then(Stat::from_handle).ok();
    let is_same_inode = current.zip(step.before).is_some_and(|(current, before)| current.id == before.id);
    // No file has this mtime, so an undo reports a conflict.
    let invalidate = |stat: Stat| Stat { mtime: (0, -1), ..stat };
    let is_staged = is_staging_path(&step.path);
    let result = current.map(|stat| {
        let has_expected_size =
            sizes.is_none_or(|(old, new)| (old.min(new)..=old.max(new)).contains(&stat.size));
        if is_staged || (stat.ctime <= Some(deadline) && has_expected_size) { stat } else { invalidate(stat) }
    });
    match step.action {
        Action::Create if current.is_some() && !is_same_inode => Outcome::Done(result),
        // Format version 1 did not record the source of a link.
        Action::Link if is_same_inode || (current.is_some() && step.before.is_none()) => {
            Outcome::Done(result)
        }
        Action::Remove if !is_same_inode => Outcome::Done(None),
        Action::RenameFrom(_) | Action::Modify(_) if is_same_inode => Outcome::Done(result),
        Action::Modify(_) | Action::ModifyUnlinked => Outcome::Done(step.before.map(invalidate)),
        _ => Outcome::Failed,
    }
}
