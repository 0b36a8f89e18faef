//! The operator's grants and pins: `policy.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::syntax::{self, SyntaxError};
use crate::{
    Capabilities, CapsuleName, Contributions, Digest, Endpoint, EnvName, Grants, LimitOverrides, Principal,
    Proxy, ToolName, Workspace,
};

/// Everything that the operator has decided. The default approves nothing.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    #[serde(rename = "version")]
    _version: Version,
    /// How the host runs.
    #[serde(default)]
    pub settings: Settings,
    /// Limits for every capsule.
    #[serde(default)]
    pub limits: LimitOverrides,
    /// The principals whose `home://` is not in the state folder.
    #[serde(default)]
    pub homes: BTreeMap<Principal, PathBuf>,
    /// The installed capsules.
    #[serde(default)]
    pub capsules: BTreeMap<CapsuleName, Approval>,
}

/// The policy's settings for the host itself, such as which Node to use.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Settings {
    /// The size of the audit log.
    pub max_audit_bytes: u64,
    /// The size of the undo journal. With 0, nothing is kept.
    pub max_undo_bytes: u64,
    /// For how long a change can be undone.
    pub max_undo_days: u64,
    /// Bubblewrap: a name on `PATH`, or an absolute path.
    pub bubblewrap_command: PathBuf,
    /// Node: a name on `PATH`, or an absolute path.
    pub node_command: PathBuf,
    /// The HTTP proxy through which every public host is reached.
    pub upstream_proxy: Option<Proxy>,
    /// PEM files of certificate authorities to trust beside the system's.
    pub extra_ca_files: Vec<PathBuf>,
    /// The addresses with which a proxy on this machine answers names.
    pub fake_ip_range: Option<ipnet::IpNet>,
    /// Whether new secrets go to the desktop's keyring, where there is one.
    pub keyring: bool,
    /// The address of the MCP registry.
    pub registry_url: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_audit_bytes: 512 << 20,
            max_undo_bytes: 2 << 30,
            max_undo_days: 7,
            bubblewrap_command: "bwrap".into(),
            node_command: "node".into(),
            upstream_proxy: None,
            extra_ca_files: Vec::new(),
            fake_ip_range: None,
            keyring: true,
            registry_url: "https://registry.modelcontextprotocol.io".into(),
        }
    }
}

/// The digests of the manifest, artifact and descriptors that an approval is bound to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pins {
    /// The manifest file.
    pub manifest: Digest,
    /// The artifact.
    pub artifact: Digest,
    /// The tool names, descriptions and schemas, and the prompt text.
    pub descriptors: Digest,
}

/// The operator's approval of one capsule: with the manifest that `pins` names, all that the capsule runs under.
///
/// The approval screen, [`Self::compare_with`], a lease's check and `capsules.toml` each destructure it without `..`.
/// Keep it so, and a new field does not compile until each of them handles it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Approval {
    /// Where it was added from. Its stored data belongs to this source, not to its name.
    pub source: String,
    /// The package's version, the commit or the digest that its source stood for, if it came with its own manifest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: String,
    /// Whether the operator's own flags wrote its manifest, which a grant then extends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub generated: bool,
    /// If its source is a script that the operator gave to an interpreter: that, and its options.
    #[serde(default, skip_serializing_if = "is_default")]
    pub interpreter: Vec<String>,
    /// How its package was installed, and is to be installed again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub install: InstallOptions,
    /// What agents see before each of its tools' names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix: Option<ToolName>,
    /// The approved bytes.
    pub pins: Pins,
    /// The bytes of the version before this one, which are kept for going back to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<Pins>,
    /// The tools and prompt sections that it may offer.
    #[serde(default)]
    pub contributes: Contributions,
    /// See [`Grants::granted`].
    #[serde(default)]
    pub grants: Capabilities,
    /// See [`Grants::narrowed`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub narrowed: Capabilities,
    /// The hosts and ports at which it may reach private addresses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_private: BTreeSet<Endpoint>,
    /// The secrets whose real values it gets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reveal: BTreeSet<EnvName>,
    /// The places in requests, beyond their headers, where its secrets are swapped in.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret_in: BTreeSet<crate::SecretIn>,
    /// Whether the user is asked about a refused host, request or protected file.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ask: bool,
    /// The tools, by its own names, each call of which the user confirms.
    #[serde(default, skip_serializing_if = "is_default")]
    pub confirm: BTreeSet<ToolName>,
    /// The only principals that it serves. Without this, it serves all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub only_for: Option<BTreeSet<Principal>>,
    /// The only projects that it serves, with the folders beneath them. Without this, it serves all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub only_in: Option<BTreeSet<PathBuf>>,
    /// The principals as which its uplink may publish and subscribe.
    #[serde(default, skip_serializing_if = "is_default")]
    pub act_for: BTreeSet<Principal>,
    /// The loopback port of its listener, which is otherwise a Unix socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listen_port: Option<NonZeroU16>,
    /// Values for its plain variables.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<EnvName, String>,
    /// Limits for this capsule alone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: LimitOverrides,
}

/// The operator's choices for installing a server's package.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct InstallOptions {
    /// More requirements, in the package manager's own spelling.
    #[serde(skip_serializing_if = "is_default")]
    pub with: Vec<String>,
    /// The Python to use: a version such as `3.12`, a command or a path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub python: Option<String>,
    /// The Node to use, likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The program of a Python project to run: one of its scripts by name, or `-m MODULE`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// The headers of each request to a remote server.
    #[serde(skip_serializing_if = "is_default")]
    pub headers: BTreeMap<String, String>,
    /// The paths at which an image has granted folders, each with the folder.
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: BTreeMap<PathBuf, PathBuf>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Approval {
    /// Whether `principal` sees the capsule in `workspace`, and its hook and handlers run there.
    pub fn serves(&self, principal: &Principal, workspace: &Workspace) -> bool {
        self.only_for.as_ref().is_none_or(|only| only.contains(principal))
            && self
                .only_in
                .as_ref()
                .is_none_or(|only| only.iter().any(|project| workspace.path.starts_with(project)))
    }

    /// The bytes that are kept for it: its own, and those of its previous version.
    pub fn kept_pins(&self) -> impl Iterator<Item = Pins> + use<> {
        [self.pins].into_iter().chain(self.previous)
    }

    /// Whether agents know one of its tools by `name`.
    pub fn offers_tool(&self, name: &str) -> bool {
        name.strip_prefix(self.prefix.as_deref().unwrap_or_default())
            .is_some_and(|own| self.contributes.tools.contains(own))
    }

    /// The answer to the manifest's requests.
    pub fn answer(&self) -> Grants {
        Grants { granted: self.grants.clone(), narrowed: self.narrowed.clone() }
    }

    /// Replaces the answer to the manifest's requests.
    pub fn set_answer(&mut self, Grants { granted, narrowed }: Grants) {
        (self.grants, self.narrowed) = (granted, narrowed);
    }
}

impl Policy {
    /// The version of the format that this release reads and writes.
    pub const VERSION: i64 = 1;

    /// Reads a policy. `file` names it in errors.
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, SyntaxError> {
        let text = syntax::text(file, bytes)?;
        let policy: Self = syntax::from_toml(file, text).map_err(|error| {
            // A later version may have any keys, and its number is the cause worth naming.
            syntax::from_toml::<Header>(file, text).err().unwrap_or(error)
        })?;
        if let Some(path) = policy.settings.extra_ca_files.iter().find(|path| !path.is_absolute()) {
            return Err(SyntaxError::new(
                file,
                format_args!("extraCaFiles: {path:?} must be an absolute path"),
            ));
        }
        match policy.homes.iter().find(|(_, home)| !home.is_absolute()) {
            Some((principal, _)) => {
                Err(SyntaxError::new(file, format_args!("homes.{principal} must be an absolute path")))
            }
            None => Ok(policy),
        }
    }
}

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "version")]
    _version: Version,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "i64")]
struct Version;

impl TryFrom<i64> for Version {
    type Error = String;

    fn try_from(version: i64) -> Result<Self, String> {
        match version {
            Policy::VERSION => Ok(Self),
            _ => Err(format!(
                "this Capsule reads policy version {}, not {version}; upgrade Capsule",
                Policy::VERSION
            )),
        }
    }
}
