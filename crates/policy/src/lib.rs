//! Manifests, grants and the gate. Everything here is pure: no function reads a file, a clock or
//! the environment.
//!
//! A [`Manifest`] requests [`Capabilities`], an [`Approval`] in the operator's [`Policy`] grants
//! them, and what is both requested and granted is the capsule's [`Authority`]. [`gate::check`]
//! holds each operation against that authority.

mod access;
mod authority;
mod capabilities;
mod capability;
mod command;
mod comparison;
mod denial;
mod descriptors;
mod digest;
mod escaped;
pub mod gate;
pub mod git_index;
mod http_request;
mod http_rule;
mod limits;
mod manifest;
mod name;
mod network;
mod policy;
pub mod protected;
mod roots;
mod scope;
mod secret_place;
mod syntax;
pub mod token_detection;
mod topic;

pub use authority::{Authority, GrantError, Grants};
pub use capabilities::Capabilities;
pub use capability::{Capability, IdentityLevel, Kind};
pub use command::CommandPattern;
pub use command::quote as shell_words;
pub use comparison::{ApprovalChanges, ApprovalField, ChangeDirection};
pub use denial::{Denial, Reason, how_to_give};
pub use descriptors::{
    DescriptorError, Descriptors, PromptSection, ServerDescriptors, ServerPrompt, ToolDescriptor,
};
pub use digest::Digest;
pub use escaped::{Escaped, EscapedLines};
pub use http_request::HttpRequest;
pub use http_rule::HttpRule;
pub use limits::{LimitOverrides, Limits};
pub use manifest::{Contributions, EnvVar, Format, JsonRequest, Lifetime, Manifest, Runtime};
pub use name::{CapsuleName, EnvName, Principal, SectionName, StoreName, ToolName};
pub use network::{Endpoint, EndpointPattern, Host, HostPattern, Proxy, SecretHost};
pub use policy::{Approval, InstallOptions, Pins, Policy, Settings};
pub use roots::{ScopeRoots, Workspace, WorkspaceOrigin};
pub use scope::{Base, Scope};
pub use secret_place::{SecretIn, SecretPlace};
pub use syntax::{InvalidValue, SyntaxError};
pub use topic::{Topic, TopicIndex, TopicPattern};
