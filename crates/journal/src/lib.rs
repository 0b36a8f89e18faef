//! The undo journal: records each change to the user's files before it happens, and reverses it on request.
//!
//! A [`CellJournal`] groups one cell's changes into [`Record`]s. Each step is logged ahead of its effect, with a backup
//! of the data that it destroys. A [`History`] reduces the steps of some records to their net effect. An [`UndoPlan`]
//! checks that against the disk, and reverses all of it or none. An undo writes a record too, so it can be rolled
//! back after an error, resumed after a crash, and undone.

mod backup;
mod cell;
mod classifier;
mod conflicts;
mod content;
mod database;
mod equivalence;
mod error;
mod format;
mod history;
mod in_use;
mod inode;
mod intent;
mod journal;
mod log;
mod migration;
mod quota;
mod range_set;
mod record;
mod recorder;
mod recovery;
mod restoration;
mod selection;
mod store;
mod undo;

pub use cell::{CellJournal, OpenFileGuard, RecordContext, has_log_name};
pub use error::{Conflict, RecordError, SpaceLimit, UndoError, UnreadableRecord};
pub use format::Header;
pub use history::History;
pub use history::changes::{ChangeKind, FileChange};
pub use inode::FileId;
pub use intent::{Intent, Operation};
pub use journal::Journal;
pub use quota::Retention;
pub use record::Record;
pub use selection::{StoppedCells, UndoTarget};
pub use undo::{UndoOutcome, UndoPlan};
