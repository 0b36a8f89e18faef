//! Bounds on what a guest can consume.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Runtime;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Far beyond any real machine, and small enough that converting units cannot overflow.
const CEILING: u64 = 1 << 43;

macro_rules! limits {
    ($(#[doc = $doc:literal] $name:ident: node $node:expr, wasm $wasm:expr, mcp $mcp:expr;)+) => {
        /// The limits in force for one capsule.
        #[derive(Debug, Clone, PartialEq, Eq, Serialize)]
        #[serde(rename_all = "camelCase")]
        pub struct Limits {
            $(#[doc = $doc] pub $name: u64,)+
        }

        /// The limits that a policy sets. Each one left out keeps its default.
        #[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        pub struct LimitOverrides {
            $(#[doc = $doc] #[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<u64>,)+
        }

        impl LimitOverrides {
            /// Each limit's value, in declaration order.
            pub(crate) fn iter(&self) -> impl Iterator<Item = Option<u64>> {
                [$(self.$name),+].into_iter()
            }
        }

        impl Limits {
            /// What each limit bounds, in the order in which they are serialized.
            pub const MEANINGS: &[&str] = &[$($doc),+];

            /// The defaults for guests of `runtime`.
            pub fn defaults(runtime: Runtime) -> Self {
                match runtime {
                    Runtime::Node => Self { $($name: $node,)+ },
                    Runtime::Wasm => Self { $($name: $wasm,)+ },
                    Runtime::Mcp => Self { $($name: $mcp,)+ },
                }
            }

            /// These limits, except where `overrides` sets one.
            pub fn with(self, overrides: &LimitOverrides) -> Self {
                Self { $($name: overrides.$name.unwrap_or(self.$name).min(CEILING),)+ }
            }
        }
    };
}

limits! {
    /// The size of the manifest.
    max_manifest_bytes: node 256 * KIB, wasm 256 * KIB, mcp 256 * KIB;
    /// The size of the artifact.
    max_artifact_bytes: node 16 * MIB, wasm 128 * MIB, mcp 128 * MIB;
    /// One message between host and guest: the arguments, the result or the descriptors.
    max_frame_bytes: node MIB, wasm 16 * MIB, mcp 64 * MIB;
    /// What a guest prints on standard output and standard error together.
    max_stderr_bytes: node 64 * KIB, wasm MIB, mcp 16 * MIB;
    /// One tool's description.
    max_description_bytes: node 4 * KIB, wasm 16 * KIB, mcp 64 * KIB;
    /// All of a capsule's prompt sections together, and what its hook returns.
    max_prompt_bytes: node 64 * KIB, wasm 64 * KIB, mcp 64 * KIB;
    /// Tools and prompt sections together.
    max_contributions: node 64, wasm 256, mcp 8_192;
    /// The values in one schema, with its references expanded.
    max_json_nodes: node 10_000, wasm 10_000, mcp 100_000;
    /// The nesting of one schema.
    max_json_depth: node 32, wasm 32, mcp 64;
    /// Starting a cell and hearing its descriptors.
    startup_timeout_ms: node 5_000, wasm 5_000, mcp 60_000;
    /// Running one call.
    call_timeout_ms: node 30_000, wasm 30_000, mcp 600_000;
    /// How long a question waits for the user's answer.
    ask_timeout_ms: node 120_000, wasm 120_000, mcp 120_000;
    /// A capsule's calls that run at once.
    max_concurrent_calls: node 4, wasm 64, mcp 64;
    /// A capsule's calls that wait for a turn.
    max_queued_calls: node 32, wasm 1_024, mcp 1_024;
    /// All of one cell's memory.
    max_memory_mb: node 512, wasm 512, mcp 2_048;
    /// The files, streams and other handles that a guest holds at once.
    max_handles: node 256, wasm 1_024, mcp 4_096;
    /// The bytes by which one call writes or grows files.
    max_write_bytes: node 4 * GIB, wasm 4 * GIB, mcp 4 * GIB;
    /// The files, folders and links that one call creates.
    max_created_files: node 100_000, wasm 100_000, mcp 100_000;
    /// The denials after which a call is ended.
    max_denials: node 1_000, wasm 1_000, mcp 10_000;
    /// The sockets and name lookups that one call has open at once.
    max_connections: node 128, wasm 128, mcp 256;
    /// Resolving a name, connecting, or a TLS handshake.
    connect_timeout_ms: node 10_000, wasm 10_000, mcp 10_000;
    /// The body of one HTTP request.
    max_request_bytes: node 4 * GIB, wasm 4 * GIB, mcp 4 * GIB;
    /// The body of one HTTP response.
    max_response_bytes: node 4 * GIB, wasm 4 * GIB, mcp 4 * GIB;
    /// What one principal keeps in one key-value store.
    max_kv_bytes: node 64 * MIB, wasm 64 * MIB, mcp 64 * MIB;
    /// The commands that one call runs at once.
    max_commands: node 4, wasm 4, mcp 4;
    /// A command's output that the guest has not read yet.
    max_command_output_bytes: node 8 * MIB, wasm 8 * MIB, mcp 8 * MIB;
    /// The payload of one event.
    max_event_bytes: node 256 * KIB, wasm 256 * KIB, mcp 256 * KIB;
    /// One principal's events that wait for a capsule's handlers, or for one cell's subscriptions.
    max_queued_events: node 1_024, wasm 1_024, mcp 1_024;
    /// The payloads of those events together.
    max_queued_event_bytes: node 16 * MIB, wasm 16 * MIB, mcp 16 * MIB;
    /// The handlers that run one after another, each on an event from the one before.
    max_event_depth: node 16, wasm 16, mcp 16;
    /// All the events that handlers publish because of one event.
    max_caused_events: node 256, wasm 256, mcp 256;
    /// The users and links in the identity store, beyond which a guest adds none.
    max_identities: node 100_000, wasm 100_000, mcp 100_000;
    /// A prompt hook, from its wait for a turn to its answer.
    hook_timeout_ms: node 3_000, wasm 3_000, mcp 3_000;
    /// A Node guest's answer to the shutdown message, a server's exit once its input is closed and again after SIGTERM, and an uplink's return.
    shutdown_timeout_ms: node 500, wasm 500, mcp 2_000;
    /// A server's exit, for as long as it is still writing files.
    save_timeout_ms: node 0, wasm 0, mcp 30_000;
    /// The exit of a Linux cell that has closed its channel or been killed.
    process_grace_ms: node 500, wasm 500, mcp 500;
    /// Node's heap.
    max_old_space_size_mb: node 128, wasm 128, mcp 128;
    /// A Linux cell's `/tmp`.
    tmpfs_bytes: node 16 * MIB, wasm 16 * MIB, mcp 512 * MIB;
    /// A Linux cell's processes and threads together.
    max_processes: node 64, wasm 64, mcp 512;
    /// A capsule's Linux cells that boot ahead of their calls. With 0, no server starts before it is called.
    max_spare_cells: node 2, wasm 0, mcp 1;
    /// The cells of an MCP server that one principal's connections keep at once.
    max_server_cells: node 0, wasm 0, mcp 64;
    /// How long a spare cell waits for a call.
    spare_idle_ms: node 120_000, wasm 0, mcp 0;
    /// All of a component's tables together.
    max_table_elements: node 0, wasm 200_000, mcp 0;
    /// Compiling a component.
    compile_timeout_ms: node 0, wasm 300_000, mcp 0;
    /// The compiler's memory.
    max_compile_memory_mb: node 0, wasm 4_096, mcp 0;
}

impl Limits {
    /// `startup_timeout_ms` as a duration.
    pub fn startup_timeout(&self) -> Duration {
        Duration::from_millis(self.startup_timeout_ms)
    }

    /// `call_timeout_ms` as a duration.
    pub fn call_timeout(&self) -> Duration {
        Duration::from_millis(self.call_timeout_ms)
    }

    /// `max_memory_mb` in bytes.
    pub fn max_memory_bytes(&self) -> u64 {
        self.max_memory_mb * MIB
    }
}
