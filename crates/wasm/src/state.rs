//! What the host keeps for one instance, and the limits on it.

mod filesystem;
mod http;
mod plain_paths;
mod requests;
mod socket_streams;
mod sockets;
mod streams;

use std::sync::Arc;
use std::task::Poll;

use crate::bindings::exports::capsule::guest::tools::Output;
use capsule_broker::{Broker, Exceeded, Fault};
use capsule_cell::{CellError, GuestLog, GuestRequests, LinuxCells, over};
use capsule_policy::{Base, Limits};
use wasmtime::component::{ResourceTable, ResourceTableError};
use wasmtime::{ResourceLimiter, Store, WasmBacktrace};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use self::http::Outgoing;
use self::streams::Console;
use crate::config::{ELEMENTS_PER_TABLE, INSTANCES_PER_CELL, MEMORIES_PER_CELL, TABLES_PER_CELL};

/// The second tick is at least one whole tick away, so a small call is never interrupted.
const TICKS_BEFORE_YIELD: u64 = 2;

/// The most that one request for random bytes gets, since the host cannot be interrupted in it.
const MAX_RANDOM_BYTES: u64 = 1 << 20;

pub(crate) struct State {
    pub broker: Arc<Broker>,
    pub table: ResourceTable,
    pub linux_cells: Arc<LinuxCells>,
    pub requests: Option<Box<GuestRequests>>,
    /// Whether a path in the guest's `/` may be a relative one, as in a plain component.
    pub starts_in_workspace: bool,
    http: (WasiHttpCtx, Outgoing),
    wasi: WasiCtx,
    printed: Arc<GuestLog>,
    may_block: bool,
    memory_bytes: u64,
    table_elements: u64,
    /// The last growth that was refused. A guest may survive that; if it does not, this is why.
    refused_growth: Option<Exceeded>,
}

impl State {
    pub fn store(
        engine: &wasmtime::Engine,
        broker: Arc<Broker>,
        linux_cells: Arc<LinuxCells>,
    ) -> Store<Self> {
        let limits = &broker.config().limits;
        let (handles, frame) = (limits.max_handles as usize, limits.max_frame_bytes as usize);
        let printed = Arc::new(GuestLog::new(over::printed(limits)));
        printed.follow_uplink(&broker);
        let mut wasi = WasiCtx::builder();
        wasi.stdout(Console(printed.clone()))
            .stderr(Console(printed.clone()))
            .max_random_size(MAX_RANDOM_BYTES);
        wasi.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        wasi.initial_cwd(Base::Workspace.guest_path().to_string_lossy());
        for (name, value) in broker.env() {
            wasi.env(&**name, value);
        }
        let mut table = ResourceTable::new();
        table.set_max_capacity(handles);

        let state = Self {
            http: (WasiHttpCtx::new(), Outgoing(broker.clone())),
            broker,
            table,
            wasi: wasi.build(),
            printed,
            linux_cells,
            requests: None,
            starts_in_workspace: false,
            may_block: false,
            memory_bytes: 0,
            table_elements: 0,
            refused_growth: None,
        };
        let mut store = Store::new(engine, state);
        store.limiter(|state| state);
        // This bounds each copy from the guest. A write to a stream needs room under any frame size.
        store.set_hostcall_fuel(frame.max(streams::CHUNK) + 4096);
        // Each of the host's handles counts here too, and once more while it is lent.
        store.set_max_component_handles(2 * handles);
        store.set_epoch_deadline(TICKS_BEFORE_YIELD);
        store.epoch_deadline_async_yield_and_update(TICKS_BEFORE_YIELD);
        store
    }

    /// The broker, once the cell is on a thread that may block. Yielding moves it to one.
    pub async fn blocking_broker(&mut self) -> Arc<Broker> {
        std::future::poll_fn(|task| {
            if std::mem::replace(&mut self.may_block, true) {
                return Poll::Ready(());
            }
            task.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        self.broker.clone()
    }

    /// Turns the end of the guest into the call's result.
    pub fn finish(self, outcome: wasmtime::Result<Result<Output, String>>) -> Result<Output, CellError> {
        self.printed.log(&self.broker);
        if let Some(fault) = self.broker.fault() {
            return Err(fault.clone().into());
        }
        let result = outcome.map_err(|trap| self.explain(&trap))?;
        let (Ok(Output::Text(text) | Output::Json(text) | Output::Content(text)) | Err(text)) = &result;
        if text.len() as u64 > self.limits().max_frame_bytes {
            return Err(over::frame(self.limits()).into());
        }
        result.map_err(CellError::Tool)
    }

    fn explain(&self, trap: &wasmtime::Error) -> CellError {
        let limits = self.limits();
        // Wasmtime has no public types for running out of component handles or host-call fuel.
        let cause = trap.root_cause().to_string();
        if let Some(exceeded) = trap.downcast_ref::<Exceeded>().or(self.refused_growth.as_ref()) {
            (*exceeded).into()
        } else if let Some(fault) = trap.downcast_ref::<Fault>() {
            fault.clone().into()
        } else if matches!(trap.downcast_ref(), Some(ResourceTableError::Full))
            || cause.contains("handle limit")
        {
            Exceeded { what: "the number of open handles", setting: "maxHandles", limit: limits.max_handles }
                .into()
        } else if cause.contains("fuel") {
            over::frame(limits).into()
        } else {
            let frames = trap.downcast_ref::<WasmBacktrace>().map_or(&[][..], WasmBacktrace::frames);
            let names = frames.iter().filter_map(|frame| frame.func_name());
            let stack: String =
                names.map(|name| format!("\n    at {}", capsule_policy::Escaped::brief(name))).collect();
            CellError::Crashed { cause: cause + &stack, printed: self.printed.text() }
        }
    }

    fn limits(&self) -> &Limits {
        &self.broker.config().limits
    }
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl WasiHttpView for State {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { ctx: &mut self.http.0, hooks: &mut self.http.1, table: &mut self.table }
    }
}

/// Wasmtime asks about each memory and table alone; the limits are on their sums.
impl ResourceLimiter for State {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let total = self.memory_bytes.saturating_add((desired - current) as u64);
        if total > self.limits().max_memory_bytes() {
            self.refused_growth = Some(over::memory(self.limits()));
            return Ok(false);
        }
        let fits = maximum.is_none_or(|maximum| desired <= maximum);
        self.memory_bytes = if fits { total } else { self.memory_bytes };
        Ok(fits)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let total = self.table_elements.saturating_add((desired - current) as u64);
        let limit = self.limits().max_table_elements.min(ELEMENTS_PER_TABLE as u64);
        if total > limit {
            self.refused_growth =
                Some(Exceeded { what: "the guest's tables", setting: "maxTableElements", limit });
            return Ok(false);
        }
        let fits = maximum.is_none_or(|maximum| desired <= maximum);
        self.table_elements = if fits { total } else { self.table_elements };
        Ok(fits)
    }

    fn instances(&self) -> usize {
        INSTANCES_PER_CELL as usize
    }

    fn tables(&self) -> usize {
        TABLES_PER_CELL as usize
    }

    fn memories(&self) -> usize {
        MEMORIES_PER_CELL as usize
    }
}
