//! Wasmtime's settings, and the size of its pool of instances.

use wasmtime::{Config, Enabled, PoolingAllocationConfig};

/// How many cells can exist at once, over all capsules. The pool has room for each at its largest.
pub(crate) const CELLS: u32 = 256;

/// How many of those are kept for capsules that have no other cell, so that none is shut out.
pub(crate) const RESERVED: u32 = 64;

pub(crate) const INSTANCES_PER_CELL: u32 = 256;

pub(crate) const MEMORIES_PER_CELL: u32 = 4;

pub(crate) const TABLES_PER_CELL: u32 = 8;

pub(crate) const ELEMENTS_PER_TABLE: usize = 1 << 20;

/// The settings that compiled code depends on.
pub(crate) fn config() -> Config {
    let mut config = Config::new();
    config.epoch_interruption(true).max_wasm_stack(1 << 20).native_unwind_info(false);
    config.wasm_backtrace_details(wasmtime::WasmBacktraceDetails::Disable);
    config
}

pub(crate) fn pool() -> PoolingAllocationConfig {
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(CELLS)
        .total_stacks(CELLS)
        .total_core_instances(CELLS * INSTANCES_PER_CELL)
        .total_memories(CELLS * MEMORIES_PER_CELL)
        .total_tables(CELLS * TABLES_PER_CELL)
        .max_core_instances_per_component(INSTANCES_PER_CELL)
        .max_memories_per_component(MEMORIES_PER_CELL)
        .max_memories_per_module(MEMORIES_PER_CELL)
        .max_tables_per_component(TABLES_PER_CELL)
        .max_tables_per_module(TABLES_PER_CELL)
        .table_elements(ELEMENTS_PER_TABLE)
        .max_core_instance_size(16 << 20);
    // Between calls, copying back the pages that a guest dirtied is much faster than dropping them
    // and faulting them in again. Without the kernel's scan for them, all that is kept is copied.
    if PoolingAllocationConfig::is_pagemap_scan_available() {
        pool.pagemap_scan(Enabled::Yes).linear_memory_keep_resident(8 << 20).table_keep_resident(64 << 10);
    }
    pool
}
