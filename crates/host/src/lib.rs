//! Capsule as a library: admits third-party tools and runs each call in a fresh sandbox.
//!
//! A capsule goes from a folder to [`Verified`] (its bytes match its manifest) to a [`Proposal`]
//! (its requests are answered and it has described itself) to [`Active`]. Only an active capsule
//! can be called.
//!
//! ```no_run
//! use capsule_host::{Caller, Host, Options, Terms};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let host = Host::open(Options::from_env()?)?;
//! let caller = Caller::new("alice".parse()?, "/srv/project".as_ref())?;
//!
//! let verified = host.verify(&caller, "examples/word-count".as_ref())?;
//! let proposal = host.propose(&caller, verified, &Terms::default()).await?;
//! // Installing is the approval, so show `proposal.capsule()` to the operator first.
//! host.install(&caller, &proposal)?;
//!
//! let arguments = serde_json::json!({ "path": "README.md" });
//! println!("{}", host.call(&caller, "count", arguments).await?.as_str());
//! # Ok(()) }
//! ```
//!
//! The futures need a Tokio runtime with its I/O and time drivers. Components are compiled, and
//! folders mounted, by child processes, so the `capsule` program must be installed: see [`Options::program`].

mod admission;
mod asking;
mod caller;
mod calls;
mod capsule;
mod catalog;
mod cell_control;
mod cells;
mod engines;
mod error;
mod events;
mod grant;
mod host;
mod json_lines;
mod lease;
mod login;
mod operator;
mod sessions;
mod state;
mod undo;

pub use admission::Admission;
pub use admission::consent::{Concern, Unconfirmed};
pub use admission::pins::PendingChange;
pub use admission::proposal::Proposal;
pub use admission::verified::{Verified, manifest_in};
pub use admission::wrap::WrapOptions;
pub use asking::waiting::{Question, WaitingQuestion};
pub use caller::Caller;
pub use calls::Calls;
pub use calls::prompt::Prompt;
pub use calls::reply::{Arguments, Reply};
pub use capsule::secrets::{MAX_SECRET_BYTES, SecretScope};
pub use capsule::{Active, Effects, Tool};
pub use capsule_broker::bus::{Delivery, Event};
pub use capsule_broker::{Answer, FailureNote, ProgressUpdate, audit, identity, programs};
pub use capsule_cell::{
    Artifact, CellError, Content, Diagnosis, ENTER_COMMAND, Launch, LoadError, McpClient, Output, Progress,
    RunningCell, enter_worker, json,
};
pub use capsule_journal::{
    ChangeKind, FileChange, History, Record as ChangeRecord, UndoError, UndoOutcome, UndoPlan, UndoTarget,
    UnreadableRecord,
};
pub use capsule_policy as policy;
pub use capsule_source::{
    Digests, Downloader, ForeignDependency, Lock, PackSource, SourceLocation, at_version, bundle_manifest,
    capsule_name, has_source_scheme, is_bundle,
};
pub use capsule_wasm::{COMPILE_COMMAND, compile_worker};
pub use catalog::Catalogs;
pub use catalog::overlay::{AgentConfig, ConfiguredCapsule};
pub use catalog::version::Catalog;
pub use error::{ActivationError, CallError, Error};
pub use events::uplinks::{UplinkStatus, Uplinks};
pub use events::{Events, Subscription};
pub use grant::{Grant, Terms};
pub use host::{Host, Options};
pub use login::{Logins, OAuthClient, PendingLogin};
pub use operator::Operator;
pub use sessions::ServerRequest;
pub use sessions::resources::ResourceList;
pub use state::State;
pub use state::folders::Folders;
pub use state::inventory::StateInventory;
pub use state::tokens::{Token, Tokens};
#[doc(hidden)]
pub use state::toml_merge::merge_toml_table;
pub use state::usage_lock::ExclusiveAccess;
pub use undo::{Changes, Undo};
