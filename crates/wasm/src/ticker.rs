//! The clock that interrupts guests.

use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(3);

/// How many ticks the thread goes on for after a cell starts, so that a run of small calls does
/// not wake it for each.
const LINGER: u32 = 50;

/// Advances an engine's epoch while any cell runs, and sleeps otherwise.
pub(crate) struct Ticker {
    thread: Thread,
    running: Arc<()>,
}

/// Keeps the ticker going.
pub(crate) struct Ticking(#[expect(dead_code, reason = "held to be counted")] Arc<()>);

impl Ticker {
    pub fn start(engine: &wasmtime::Engine) -> std::io::Result<Self> {
        let running = Arc::new(());
        let (engine, holders) = (engine.weak(), Arc::downgrade(&running));
        let tick = move || {
            thread::sleep(TICK);
            engine.upgrade().inspect(wasmtime::Engine::increment_epoch);
        };
        let run = move || {
            while holders.strong_count() > 0 {
                thread::park();
                (0..LINGER).for_each(|_| tick());
                while holders.strong_count() > 1 {
                    tick();
                }
            }
        };
        let thread = thread::Builder::new().name("capsule-epoch".into()).spawn(run)?.thread().clone();
        Ok(Self { thread, running })
    }

    pub fn hold(&self) -> Ticking {
        let ticking = Ticking(self.running.clone());
        self.thread.unpark();
        ticking
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.running = Arc::new(());
        self.thread.unpark();
    }
}
