//! Detects that a guest is in the middle of saving, so that its cell is not killed then.

use std::time::Instant;

use super::Handle;
use crate::Broker;

impl Broker {
    /// Notes that the guest has opened `file` for writing.
    pub(super) fn note_writer(&self, file: &Handle) {
        let mut writers = self.files.writers.lock();
        writers.retain(|(_, handle)| handle.upgrade().is_some());
        writers.push((Instant::now(), file.downgrade()));
    }

    /// Whether the guest still has a file open for writing that it opened after `opened_after`, or has changed a file
    /// after `changed_after`. Writes to a log do not count, since they may never stop.
    pub fn is_saving(&self, opened_after: Instant, changed_after: Instant) -> bool {
        *self.files.last_change.lock() > Some(changed_after)
            || self
                .files
                .writers
                .lock()
                .iter()
                .any(|(time, handle)| *time > opened_after && handle.upgrade().is_some())
    }
}
