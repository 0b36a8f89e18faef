//! The host's errors. Each names its cause, and the way out where there is one.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use capsule_broker::{Exceeded, FailureNote, Fault};
use capsule_cell::json::RpcError;
use capsule_cell::{CellError, Content, LoadError, Output, Server};
use capsule_policy::{
    CapsuleName, DescriptorError, Digest, EnvName, Escaped, GrantError, Kind, SyntaxError, ToolName,
};
use capsule_source::ForeignDependency;

/// A failure to admit a capsule or to use the state folder.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// An event's payload cannot be handed to guests.
    #[error("the payload cannot be published: {0}")]
    Payload(String),
    /// A file could not be read or written.
    #[error("cannot {step} {}: {error}", Escaped(.path.display()))]
    Io {
        /// What was being done.
        step: &'static str,
        /// To which file.
        path: PathBuf,
        /// What the system said.
        error: Arc<io::Error>,
    },
    /// A package would be fetched from an address that the operator has not allowed.
    #[error("cannot install {}: {dependency}", Escaped(.package))]
    Foreign {
        /// What was being installed.
        package: String,
        /// Its dependency.
        dependency: ForeignDependency,
    },
    /// A third party's data names a source at a private address that the operator has not allowed.
    #[error("the source is at {}, a private address that the operator has not named", Escaped(.origin))]
    PrivateSource {
        /// The origin to add to [`WrapOptions::allow_fetch`](crate::WrapOptions::allow_fetch).
        origin: String,
    },
    /// A remote server has turned the principal away.
    #[error("{capsule} needs a login; the operator can run: capsule login {capsule} --principal {principal}")]
    LoginNeeded {
        /// The capsule.
        capsule: CapsuleName,
        /// Who is to log in.
        principal: capsule_policy::Principal,
    },
    /// A login failed.
    #[error("cannot log in to {capsule}: {why}")]
    Login {
        /// The capsule.
        capsule: CapsuleName,
        /// The cause.
        why: String,
        /// The private address at which the login would have gone on, if that is the cause.
        private: Option<capsule_policy::Endpoint>,
    },
    /// A manifest or the policy is not well formed.
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    /// A name is not one that a capsule can have.
    #[error(transparent)]
    Invalid(#[from] capsule_policy::InvalidValue),
    /// A capsule cannot be activated.
    #[error("capsule `{capsule}` is refused: {why}")]
    Refused {
        /// Its name.
        capsule: CapsuleName,
        /// The cause.
        why: Box<ActivationError>,
    },
    /// A grant or a revocation does not fit the capsule.
    #[error("capsule `{capsule}` is unchanged: {why}")]
    Unchanged {
        /// Its name.
        capsule: CapsuleName,
        /// The cause.
        why: Box<ActivationError>,
    },
    /// An undo failed.
    #[error("{0}")]
    Undo(Arc<capsule_journal::UndoError>),
    /// No capsule has this name.
    #[error("no capsule named `{0}` is installed; see `capsule list`")]
    NotInstalled(CapsuleName),
    /// The operator's own event is too large.
    #[error(transparent)]
    Exceeded(#[from] Exceeded),
    /// Another host runs this state folder's uplinks.
    #[error("another `capsule serve --uplinks` is running on this state folder; connect to that one")]
    UplinksTaken,
    /// The agent that started this host is not where the host is, or does not start programs as it should.
    #[error("{0}")]
    Unattested(String),
    /// A host takes one agent's configuration.
    #[error("this host has a configuration already")]
    AlreadyConfigured,
    /// There is no home folder in which to keep state.
    #[error("cannot find the home folder; set CAPSULE_HOME")]
    NoHome,
}

/// Why a capsule cannot be activated.
#[derive(Debug, Clone, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its variant means")]
pub enum ActivationError {
    #[error("its manifest pins no sha256; run `capsule build`")]
    Unbuilt,
    #[error("the SHA-256 digest of {} is {found}, not the pinned {pinned}; if the change is yours, run `capsule build`", Escaped(.path.display()))]
    DigestMismatch { path: PathBuf, pinned: Digest, found: Digest },
    #[error("{} no longer matches its pinned SHA-256 digest; `capsule add` its source again", Escaped(.0.display()))]
    Damaged(PathBuf),
    #[error("{} is over {setting} ({limit})", Escaped(.path.display()))]
    TooLarge { path: PathBuf, setting: &'static str, limit: u64 },
    #[error("{} must be a regular file, reached without a symlink", Escaped(.0.display()))]
    NotPlainFile(PathBuf),
    #[error("its pinned manifest is that of `{0}` or pins another artifact; `capsule add` its source again")]
    OtherPins(CapsuleName),
    #[error("{0}{hint}", hint = grant_hint(.0))]
    Unapproved(#[from] GrantError),
    #[error("it contributes `{0}`, which the operator has not approved; `capsule add` its source again")]
    UnapprovedName(String),
    #[error("its manifest does not request {1}, so {0} would have no effect")]
    NeedsRequest(&'static str, Kind),
    #[error("it has no tool `{0}`; it has: {1}")]
    UnknownTool(ToolName, String),
    #[error("it is an MCP server that has not been started yet, so its tools are not known")]
    Undiscovered,
    #[error("it did not start: {0}")]
    Discovery(Box<CallError>),
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("{0}")]
    Misconfigured(String),
    #[error("its manifest declares no secret {0}")]
    UnknownSecret(EnvName),
    #[error("a secret's value is 1 to 65,536 bytes of text, without NUL")]
    UnusableSecret,
    #[error("its secret {0} has no value {1}")]
    UnsetSecret(EnvName, &'static str),
    #[error("its manifest requests no network access that covers {0}")]
    UnrequestedHost(capsule_policy::Endpoint),
    #[error(transparent)]
    Unreachable(capsule_policy::Denial),
    #[error("it does not hold {0}")]
    NotGiven(String),
    #[error("its manifest declares no plain variable {0}")]
    UnknownVariable(EnvName),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("{0}")]
    NotExact(String),
    #[error("it failed to describe itself: {0}")]
    Describe(CellError),
    #[error(transparent)]
    Descriptors(#[from] DescriptorError),
    #[error("with its prefix, {0}")]
    Prefixed(capsule_policy::InvalidValue),
    #[error("capsule `{other}` already offers `{name}`; give this one `--prefix {suggestion}`")]
    Collision { name: String, other: CapsuleName, suggestion: String },
    #[error("the name is taken by the capsule from {}; `capsule remove` that one first, or pass --replace if this is its next version and is to get its data and secrets", Escaped(.0))]
    NameTaken(String),
    #[error("its approval changed while this one was under review; try again")]
    Raced,
    #[error("nobody approved it (it would be granted {0}); approve it at a terminal, or pass --yes")]
    Declined(capsule_policy::Capabilities),
}

fn grant_hint(why: &GrantError) -> String {
    match why {
        GrantError::Ungranted(requests) => {
            let flags: Vec<_> = requests.iter().map(|request| request.as_flag()).collect();
            format!("; `capsule grant` it with {}", Escaped(flags.join(" ")))
        }
        _ => String::new(),
    }
}

impl ActivationError {
    pub(crate) fn collision(name: String, other: &CapsuleName, own: &CapsuleName) -> Self {
        Self::Collision { name, other: other.clone(), suggestion: format!("{:.24}_", own.replace('.', "_")) }
    }
    pub(crate) fn of(self, capsule: &CapsuleName) -> Error {
        Error::Refused { capsule: capsule.clone(), why: Box::new(self) }
    }
}

/// For `map_err`: names the step and the file that an I/O error is about.
pub(crate) fn cannot<E: Into<io::Error>>(step: &'static str, path: &Path) -> impl FnOnce(E) -> Error {
    move |error| Error::Io { step, path: path.to_owned(), error: Arc::new(error.into()) }
}

/// Why a call gave no result.
#[derive(Debug, Clone, thiserror::Error)]
pub enum CallError {
    /// No capsule offers this tool.
    #[error("there is no tool named `{}`; {hint}", Escaped::brief(.name))]
    UnknownTool {
        /// The name that was called.
        name: String,
        /// Where the right names are.
        hint: String,
    },
    /// The tool's capsule cannot be activated.
    #[error(transparent)]
    Unavailable(#[from] Error),
    /// The arguments do not satisfy the tool's schema.
    #[error("invalid arguments: {}", Escaped(.0))]
    Arguments(String),
    /// A variable that the capsule needs has no value.
    #[error("{name} has no value; {remedy}")]
    MissingVariable {
        /// How to give it one.
        remedy: String,
        /// The variable.
        name: EnvName,
    },
    /// The result does not satisfy the tool's output schema.
    #[error("the tool's result does not match its output schema: {}", Escaped(.0))]
    Result(String),
    /// An MCP server's tool is no longer what the operator approved.
    #[error(
        "`{tool}` has changed since it was approved, and is withheld; the operator can run: capsule update {capsule} --same-version"
    )]
    Withheld {
        /// Its capsule.
        capsule: CapsuleName,
        /// The tool.
        tool: ToolName,
    },
    /// The cell of an MCP server has ended. The next call starts a new one.
    #[error(
        "the server `{capsule}` has ended, and the state that it kept in memory is lost; the next call starts it afresh. {why}"
    )]
    StateLost {
        /// Its capsule.
        capsule: CapsuleName,
        /// What ended it, and what became of this call.
        why: String,
    },
    /// The user did not confirm the call.
    #[error("`{tool}` was not called, since each call of it needs the user's confirmation: {why}")]
    Unconfirmed {
        /// The tool.
        tool: ToolName,
        /// What happened instead.
        why: &'static str,
    },
    /// The operator took something away from the capsule, so its call was ended.
    #[error("capsule `{0}` was stopped: its grants or secrets changed")]
    Revoked(CapsuleName),
    /// Too many of the capsule's calls are running or waiting.
    #[error("capsule `{0}` is busy (maxConcurrentCalls, maxQueuedCalls, maxServerCells); try again shortly")]
    Busy(CapsuleName),
    /// The guest ran and failed.
    #[error("{cause}{}", .refusals.iter().map(|refusal| format!("\nCapsule {refusal}")).collect::<String>())]
    Failed {
        /// How it failed.
        cause: CellError,
        /// What it had been refused, each with the way to allow it.
        refusals: Vec<FailureNote>,
    },
}

impl CallError {
    pub(crate) fn of_server(server: &Server, cause: CellError) -> Self {
        Self::Failed { cause, refusals: server.broker().notes() }
    }

    /// What the guest was refused before it failed.
    pub fn notes(&self) -> &[FailureNote] {
        if let Self::Failed { refusals, .. } = self { refusals } else { &[] }
    }

    /// The ways to lift the protected paths that the call was denied. The error's own text leaves
    /// these out, since a model reads it.
    pub fn remedies_for_operator(&self) -> std::collections::BTreeSet<String> {
        self.notes().iter().filter_map(FailureNote::remedy_for_operator).collect()
    }

    /// The error as a model gets it. What only the operator is to see goes to the log.
    pub fn for_model(&self) -> String {
        match self {
            Self::Failed { cause, refusals } if !refusals.is_empty() => {
                format!("{cause}\n{}", notes_for_model(refusals))
            }
            _ => self.to_string(),
        }
    }

    /// The error as MCP has it: a failed result, which keeps all that a server put in it, or a server's own
    /// protocol error.
    pub fn into_mcp(self) -> Result<Content, RpcError> {
        match self {
            Self::Failed { cause: CellError::ErrorResult(result), refusals } if refusals.is_empty() => {
                Ok(*result)
            }
            Self::Failed { cause: CellError::ErrorResult(result), refusals } => {
                Ok(result.with_text(&notes_for_model(&refusals)))
            }
            Self::Failed { cause: CellError::Declined(mut error), refusals } => {
                error
                    .message
                    .extend((!refusals.is_empty()).then(|| format!("\n{}", notes_for_model(&refusals))));
                Err(error)
            }
            Self::UnknownTool { .. } => Err(RpcError::new(RpcError::INVALID_PARAMS, self)),
            // The model reads these, and can often put its next call right.
            _ => Ok(Output::Text(self.for_model()).into_content(0).json().with("isError", &true).into()),
        }
    }
}

/// A line for each note. What only the operator is to see goes to the log.
pub(crate) fn notes_for_model(notes: &[FailureNote]) -> String {
    for remedy in
        notes.iter().filter_map(FailureNote::remedy_for_operator).collect::<std::collections::BTreeSet<_>>()
    {
        tracing::warn!("a tool was denied a protected path. {remedy}");
    }
    notes.iter().map(|note| format!("Capsule {note}")).collect::<Vec<_>>().join("\n")
}

impl From<CellError> for CallError {
    fn from(cause: CellError) -> Self {
        Self::Failed { cause, refusals: Vec::new() }
    }
}

impl From<Fault> for CallError {
    fn from(fault: Fault) -> Self {
        CellError::from(fault).into()
    }
}

impl From<capsule_journal::UndoError> for Error {
    fn from(error: capsule_journal::UndoError) -> Self {
        Self::Undo(error.into())
    }
}
