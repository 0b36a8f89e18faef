//! SQLite databases that any number of processes use at once.

use std::collections::HashMap;
use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, TransactionBehavior};

const MAX_OPEN: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);

/// What one kind of database holds.
pub(crate) struct Format {
    pub version: u32,
    pub schema: &'static str,
}

/// The open databases of a host, each with the inode that it was opened at.
#[derive(Debug, Default)]
pub struct Databases(Mutex<HashMap<PathBuf, (u64, Database)>>);

type Database = Arc<Mutex<Connection>>;

impl Databases {
    /// Closes those that are not in use, which makes each one whole in a single file.
    pub fn close(&self) {
        self.0.lock().clear();
    }

    pub(crate) fn get(&self, path: &Path, format: &Format) -> io::Result<Database> {
        // Another process may have purged the store since it was opened here.
        let inode = path.metadata().ok().map(|metadata| metadata.ino());
        if let Some((_, database)) = self.0.lock().get(path).filter(|(opened, _)| Some(*opened) == inode) {
            return Ok(database.clone());
        }
        if inode.is_none() {
            capsule_os::paths::create_private(path.parent().unwrap_or(path))?;
            // Only a new file is opened here: closing one that SQLite has open would drop its locks.
            _ = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
        }
        let database = Arc::new(Mutex::new(open(path, format)?));
        let mut all = self.0.lock();
        if all.len() >= MAX_OPEN {
            all.retain(|_, (_, database)| Arc::strong_count(database) > 1);
        }
        all.insert(path.to_owned(), (path.metadata()?.ino(), database.clone()));
        Ok(database)
    }
}

fn open(path: &Path, format: &Format) -> io::Result<Connection> {
    let prepare = || {
        let mut database = Connection::open(path)?;
        database.busy_timeout(TIMEOUT)?;
        database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
        let change = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let version: u32 = change.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version == 0 {
            change.execute_batch(&format!("{} PRAGMA user_version = {}", format.schema, format.version))?;
        }
        change.commit()?;
        Ok::<_, rusqlite::Error>((database, version))
    };
    let start = Instant::now();
    loop {
        match prepare() {
            Ok((database, version)) if [0, format.version].contains(&version) => return Ok(database),
            Ok(_) => return Err(io::Error::other("it was written by a newer Capsule")),
            // SQLite does not wait when two processes turn WAL on at once.
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                    && start.elapsed() < TIMEOUT =>
            {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}
