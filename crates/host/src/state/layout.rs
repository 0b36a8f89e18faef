//! The names of the files that Capsule creates in its state directories.
//!
//! `CAPSULE_HOME` may name a directory that also holds the user's files, even under names such as `tools` and
//! `downloads`. Uninstallation therefore deletes only the paths that match this table.

use std::path::PathBuf;

use self::PathKind::{
    BuildTool, Directory, EmptyFile, File, Home, Installation, Policy, SandboxRecord, SharedStore, Socket,
    SocketWithLock, Tokens, Tree,
};
use super::folders::Folders;

/// What a path must be in order to belong to Capsule.
#[derive(Clone, Copy)]
pub(super) enum PathKind {
    /// A directory, or a symlink to one. Each rule is a regular expression for a child's whole name, and its kind.
    Directory(&'static [(&'static str, PathKind)]),
    /// A file or a directory, with all its contents.
    Tree,
    /// A tree that may refer to keyring items.
    Installation,
    File,
    EmptyFile,
    Socket,
    /// A socket that has a `.lock` file beside it.
    SocketWithLock,
    /// A principal's `home://`.
    Home,
    /// An SQLite database with the key-value schema, or one of its sidecar files.
    SharedStore,
    /// An npm prefix that `capsule build` installed.
    BuildTool,
    /// The digest of the conditions under which a cell last started.
    SandboxRecord,
    Tokens,
    Policy,
}

/// What `tempfile` leaves when its process is killed.
const TEMPORARY: &str = r"\.tmp[0-9A-Za-z]{6}";
const NAME: &str = "[0-9A-Za-z][0-9A-Za-z._@-]*";
const JSON_RECORDS: PathKind = Directory(&[(r"[0-9a-f]{32}\.json", File), (TEMPORARY, File)]);
const INSTALLATIONS: PathKind = Directory(&[(
    NAME,
    Directory(&[
        ("[0-9a-f]{32}", Installation),
        (r"[0-9a-f]{32}\.same-as|pins\.json", File),
        (TEMPORARY, File),
    ]),
)]);

/// Lists the top-level paths of the state, in deletion order.
///
/// The audit log and the policy come last: a run that resumes an interrupted one needs them to classify the homes.
pub(super) fn list_state_paths(directories: &Folders) -> Vec<(PathBuf, PathKind)> {
    let [_, data, state, _] = directories.roots();
    vec![
        (data.join("installations"), INSTALLATIONS),
        (data.join("configured"), INSTALLATIONS),
        (data.join("homes"), Directory(&[(NAME, Home)])),
        (data.join("shared"), Directory(&[(r".+\.sqlite(-wal|-shm|-journal)?", SharedStore)])),
        (data.join("identities.sqlite-wal"), File),
        (data.join("identities.sqlite-shm"), File),
        (directories.identities(), File),
        (directories.tokens(), Tokens),
        (directories.store(), Directory(&[(r"[0-9a-f]{64}(\.damaged)?", File), (TEMPORARY, File)])),
        (directories.trees(), Directory(&[("[0-9a-f]{64}", Tree), (TEMPORARY, Tree)])),
        (data.join("downloads"), JSON_RECORDS),
        (directories.bundles(), Directory(&[(r"[0-9a-f]{32}\.mcpb", File)])),
        (
            directories.undo(),
            Directory(&[
                (r"[0-9]{20}-[0-9a-f]{8}(\..+)?", Tree),
                (r"usage|quota|disabled|not-regenerable|(undo|migration)\.lock", File),
                ("gaps", Directory(&[("[0-9a-f]{16}|unknown", EmptyFile)])),
            ]),
        ),
        (directories.questions(), Directory(&[(r"[0-9-]+\.sock", Socket), (r"[0-9-]+\.lock", EmptyFile)])),
        (
            directories.hosts(),
            Directory(&[(r"([0-9]+|uplinks)\.sock", Socket), (r"([0-9]+|uplinks)\.lock", EmptyFile)]),
        ),
        (state.join("sockets"), Directory(&[(r".+\.sock", SocketWithLock), (r".+\.lock", EmptyFile)])),
        (
            directories.cell_sockets(),
            Directory(&[(r"[0-9a-f]{16}\.sock", Socket), (r"[0-9a-f]{16}\.lock", EmptyFile)]),
        ),
        (directories.proven(), SandboxRecord),
        (directories.writable(), JSON_RECORDS),
        (
            directories.compiled(),
            Directory(&[(r"[0-9a-f]{64}-[0-9a-f]{16}\.(cwasm|damaged)", File), (TEMPORARY, File)]),
        ),
        (directories.trials(), Directory(&[(TEMPORARY, Tree)])),
        (
            directories.tools(),
            Directory(&[("(esbuild|componentize-js)-[0-9.]+(-[0-9A-Za-z]{6})?", BuildTool)]),
        ),
        (directories.builds(), Directory(&[(r"[0-9a-f]{32}-[0-9a-f]{32}\.json", File), (TEMPORARY, File)])),
        (directories.imported(), JSON_RECORDS),
        (directories.connected(), JSON_RECORDS),
        (directories.audit(), Directory(&[(r"(allowed|denied|policy)-[0-9]{8,}\.jsonl", File)])),
        (directories.policy(), Policy),
        (directories.lock("moves"), EmptyFile),
        (directories.lock("uplinks"), EmptyFile),
        (directories.lock("export"), EmptyFile),
        (directories.lock("policy"), EmptyFile),
    ]
}
