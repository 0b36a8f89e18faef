//! Linux cells: Bubblewrap sandboxes around JavaScript guests, MCP servers and commands.
//!
//! A cell has no authority of its own: each of its effects goes through its broker. This crate also
//! has what every engine shares, such as a call's [`Output`] and a guest's [`GuestRequests`] to its host.

mod artifact;
mod call;
mod command;
mod content;
mod diagnosis;
mod error;
mod guest_log;
pub mod json;
mod linux;
mod log_file;
mod node;
mod output;
mod requests;
mod server;

pub use artifact::Artifact;
pub use call::{Call, Progress, Slot};
pub use command::CommandOutput;
pub use content::Content;
pub use diagnosis::Diagnosis;
pub use error::{CellError, LoadError, over};
pub use guest_log::{BUDGET_PERIOD, GuestLog};
pub use linux::RunningCell;
pub use linux::cells::LinuxCells;
pub use linux::{ENTER_COMMAND, enter_worker};
pub use log_file::log_files;
pub use node::NodeGuest;
pub use output::{Output, not_json};
pub use requests::{GuestRequests, RequestFailure};
pub use server::{
    Image, InstallStep, Interpreter, Invocation, Language, Launch, McpClient, RejectedTool, Rejection,
    Remote, Requester, RuntimeNeeds, Server, ServerGuest, ServerProgram, StartCommand, TokenSource,
    list_exposed_secrets,
};
