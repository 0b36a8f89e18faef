//! Knowing whether this machine can start a Linux cell, without making each `serve` wait for a trial.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use capsule_cell::{LinuxCells, LoadError};
use capsule_policy::{Digest, Settings};

/// The first listing goes out before the repeated trial takes the processor.
const REPEAT_DELAY: Duration = Duration::from_millis(100);

/// A long-running host trusts an earlier host's trial under the same conditions, and repeats it just
/// after. That only decides what is offered: each cell is set up in full, or its call fails.
pub(crate) struct SandboxCheck {
    /// The file that holds the conditions of the last good trial. A short command has no use for it.
    record: Option<PathBuf>,
    /// The settings under which this process has seen a cell start.
    passed: tokio::sync::Mutex<Option<Settings>>,
    is_repeated: AtomicBool,
    has_failed: AtomicBool,
}

impl SandboxCheck {
    pub fn new(record: Option<PathBuf>) -> Arc<Self> {
        Arc::new(Self {
            record,
            passed: Default::default(),
            is_repeated: false.into(),
            has_failed: false.into(),
        })
    }

    async fn try_cell(&self, cells: &Arc<LinuxCells>, settings: &Settings) -> Result<(), LoadError> {
        let mut passed = self.passed.lock().await;
        if passed.as_ref() != Some(settings) {
            cells.trial_cell(settings, false).await.map_err(LoadError::Unavailable)?;
            *passed = Some(settings.clone());
        }
        Ok(())
    }

    /// `on_failure` runs if the check succeeds now and the repeated trial fails.
    pub async fn run(
        self: &Arc<Self>,
        cells: &Arc<LinuxCells>,
        settings: &Settings,
        on_failure: impl FnOnce() + Send + 'static,
    ) -> Result<(), LoadError> {
        let Some(record) = self.record.clone() else { return self.try_cell(cells, settings).await };
        let conditions = Digest::of(cells.linux_conditions(settings));
        if self.has_failed.load(Ordering::Relaxed)
            || !std::fs::read(&record).is_ok_and(|known| known == conditions.as_bytes())
        {
            self.try_cell(cells, settings).await?;
            _ = std::fs::write(record, conditions.as_bytes());
        } else if !self.is_repeated.swap(true, Ordering::Relaxed) {
            let (this, cells, settings) = (self.clone(), Arc::downgrade(cells), settings.clone());
            tokio::spawn(async move {
                tokio::time::sleep(REPEAT_DELAY).await;
                if let Some(cells) = cells.upgrade()
                    && let Err(why) = this.try_cell(&cells, &settings).await
                {
                    tracing::warn!("JavaScript capsules are no longer served: {why}");
                    this.has_failed.store(true, Ordering::Relaxed);
                    _ = std::fs::remove_file(record);
                    on_failure();
                }
            });
        }
        Ok(())
    }
}
