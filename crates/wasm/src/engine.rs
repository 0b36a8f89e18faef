//! Setting Wasmtime up, and linking components against the broker.

use std::sync::{Arc, OnceLock};

use capsule_cell::{Artifact, LinuxCells, LoadError};
use capsule_policy::Limits;
use tokio::sync::{Semaphore, SemaphorePermit};
use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::error::Context;
use wasmtime_wasi::p2::bindings::{filesystem, sockets};

use crate::cache::Cache;
use crate::compile::Compiler;
use crate::config::{CELLS, RESERVED, config, pool};
use crate::plain::Plain;
use crate::state::State;
use crate::ticker::{Ticker, Ticking};
use crate::{bindings, compile};

/// Wasmtime, set up once for all the components of one host.
pub struct Engine {
    wasmtime: wasmtime::Engine,
    linker: OnceLock<Result<Linker<State>, LoadError>>,
    pub(crate) linux_cells: Arc<LinuxCells>,
    ticker: Ticker,
    shared: Semaphore,
    reserved: Semaphore,
}

/// A component that is ready to be instantiated.
pub(crate) enum Linked {
    /// It exports Capsule's own interface, and describes itself.
    Sdk(bindings::GuestPre<State>),
    Plain(Plain),
}

fn unavailable(error: wasmtime::Error) -> LoadError {
    LoadError::Unavailable(format!("Wasmtime cannot start: {error:#}"))
}

impl Engine {
    /// Setting a pool up takes as long as a hundred calls, so it is only for a host that `is_long_running`.
    pub fn new(linux_cells: Arc<LinuxCells>, is_long_running: bool) -> Result<Self, LoadError> {
        let pooled = is_long_running.then(|| {
            wasmtime::Engine::new(config().allocation_strategy(pool())).inspect_err(|error| {
                tracing::debug!("no address space for a pool, so cells are allocated on demand: {error:#}");
            })
        });
        let on_demand = || wasmtime::Engine::new(config().memory_reservation_for_growth(64 << 20));
        let wasmtime = pooled.and_then(Result::ok).map_or_else(on_demand, Ok).map_err(unavailable)?;
        Ok(Self {
            linux_cells,
            linker: OnceLock::new(),
            ticker: Ticker::start(&wasmtime).map_err(|error| unavailable(error.into()))?,
            shared: Semaphore::new((CELLS - RESERVED) as usize),
            reserved: Semaphore::new(RESERVED as usize),
            wasmtime,
        })
    }

    /// Whether instances come from a pool.
    pub fn is_pooled(&self) -> bool {
        self.wasmtime.pooling_allocator_metrics().is_some()
    }

    pub(crate) fn wasmtime(&self) -> &wasmtime::Engine {
        &self.wasmtime
    }

    /// Waits until the pool has room for another cell. `first` has one permit for each guest.
    pub(crate) async fn room<'a>(
        &'a self,
        first: &'a Semaphore,
    ) -> ([Option<SemaphorePermit<'a>>; 2], Ticking) {
        let reserved = async { [first.acquire().await.ok(), self.reserved.acquire().await.ok()] };
        let permits = tokio::select! {
        biased;
        shared = self.shared.acquire() => [shared.ok(), None],
        reserved = reserved => reserved,
        };
        (permits, self.ticker.hold())
    }

    pub(crate) async fn load(
        &self,
        compiler: &Compiler,
        artifact: Artifact,
        limits: &Limits,
    ) -> Result<Linked, LoadError> {
        let cache = Cache::new(&self.wasmtime, &compiler.cache, artifact.digest());
        // The linker is made while another thread reads the cache.
        let make_linker = async { self.linker.get_or_init(|| linker(&self.wasmtime).map_err(unavailable)) };
        let (cached, linker) = tokio::join!(biased; cache.clone().load(), make_linker);
        let linker = linker.as_ref().map_err(Clone::clone)?;
        let component = match cached? {
            Some(component) => component,
            None => cache.store(compile::in_worker(compiler, &artifact, limits).await?).await?,
        };
        self.link(linker, &component, &artifact, limits)
            .map_err(|error| LoadError::Invalid(format!("{error:#}")))
    }

    fn link(
        &self,
        linker: &Linker<State>,
        component: &Component,
        artifact: &Artifact,
        limits: &Limits,
    ) -> wasmtime::Result<Linked> {
        let linked = linker.instantiate_pre(component).context("it imports what Capsule does not provide")?;
        let exports = component.component_type();
        if !exports.exports(&self.wasmtime).any(|(name, _)| name.starts_with("capsule:guest/")) {
            return Plain::new(linked, artifact.bytes(), limits).map(Linked::Plain);
        }
        let guest = bindings::GuestPre::new(linked);
        guest.map(Linked::Sdk).context("it is not a component of the world capsule:guest/guest@0.1.0")
    }
}

/// Wasmtime's own WASI, in a context with no authority, and the broker in place of its files and TCP.
fn linker(engine: &wasmtime::Engine) -> wasmtime::Result<Linker<State>> {
    let mut linker = Linker::new(engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    bindings::Guest::add_to_linker::<State, HasSelf<State>>(&mut linker, |state| state)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
    linker.allow_shadowing(true);
    sockets::tcp::add_to_linker::<State, HasSelf<State>>(&mut linker, |state| state)?;
    sockets::tcp_create_socket::add_to_linker::<State, HasSelf<State>>(&mut linker, |state| state)?;
    sockets::ip_name_lookup::add_to_linker::<State, HasSelf<State>>(&mut linker, |state| state)?;
    filesystem::types::add_to_linker::<State, HasSelf<State>>(&mut linker, |state| state)?;
    filesystem::preopens::add_to_linker::<State, HasSelf<State>>(&mut linker, |state| state)?;
    Ok(linker)
}
