//! Deciding whether a path with one of Capsule's names was created by Capsule.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use capsule_policy::{Policy, Principal};

use super::folders::Folders;
use super::layout::PathKind;
use super::tokens::TokensFile;

/// The start of the key-value schema, which SQLite keeps as text in a database's first page.
const STORE_SCHEMA: &str = "CREATE TABLE entries (principal TEXT, key TEXT";
const MAX_PREFIX_BYTES: u64 = 1 << 20;

/// Returns whether `path`, whose own metadata is `metadata`, is a `kind` of Capsule's. `is_dedicated` says that its
/// state directory has no foreign top-level entry, in which case a damaged file counts too.
pub(super) fn is_owned(
    directories: &Folders,
    path: &Path,
    metadata: &Metadata,
    kind: PathKind,
    is_dedicated: bool,
) -> bool {
    let is_file = metadata.is_file() || metadata.is_symlink();
    match kind {
        PathKind::Directory(_) => false,
        PathKind::Tree | PathKind::Installation => true,
        PathKind::File => is_file,
        PathKind::EmptyFile => metadata.is_file() && metadata.len() == 0,
        PathKind::Socket => metadata.file_type().is_socket(),
        PathKind::SocketWithLock => metadata.file_type().is_socket() && path.with_extension("lock").exists(),
        PathKind::SandboxRecord => metadata.is_file() && (is_dedicated || metadata.len() == 32),
        PathKind::Tokens => {
            is_file && (is_dedicated || serde_json::from_slice::<TokensFile>(&read_prefix(path)).is_ok())
        }
        PathKind::Policy => {
            is_file
                && (is_dedicated
                    || directories.lock("policy").exists()
                    || fs::read(path).is_ok_and(|bytes| Policy::parse("", &bytes).is_ok()))
        }
        PathKind::SharedStore => is_file && is_shared_store(path, is_dedicated),
        PathKind::BuildTool => path.read_dir().is_ok_and(|children| {
            let npm_files = ["node_modules", "package.json", "package-lock.json"];
            is_private_directory(metadata)
                && children.flatten().all(|child| npm_files.iter().any(|name| child.file_name() == *name))
        }),
        PathKind::Home => {
            let principal = path.file_name().unwrap_or_default().to_string_lossy();
            !metadata.is_file()
                && (*principal == *Principal::default()
                    || (is_dedicated && is_private_directory(metadata))
                    || is_audited_principal(directories, &principal))
        }
    }
}

/// Returns whether `metadata` is that of a directory with the mode that Capsule creates.
pub(super) fn is_private_directory(metadata: &Metadata) -> bool {
    metadata.is_dir() && metadata.permissions().mode() & 0o777 == 0o700
}

/// Returns the real paths of the policy's `[homes]`, including those that can be recovered from a damaged policy.
pub(super) fn read_relocated_homes(directories: &Folders) -> BTreeSet<std::path::PathBuf> {
    let bytes = fs::read(directories.policy()).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let (policy, _errors) = toml::de::DeTable::parse_recoverable(&text);
    let homes = policy.get_ref().get("homes").and_then(|homes| homes.get_ref().as_table());
    let paths = homes.into_iter().flatten().filter_map(|(_, home)| home.get_ref().as_str()).map(Path::new);
    paths.filter(|home| home.is_absolute()).map(capsule_os::paths::real_path).collect()
}

fn is_shared_store(path: &Path, is_dedicated: bool) -> bool {
    let database = path.with_extension("sqlite");
    // After a crash, the schema may be only in the write-ahead log.
    let prefixes = [read_prefix(&database), read_prefix(&path.with_extension("sqlite-wal"))];
    prefixes.iter().any(|bytes| String::from_utf8_lossy(bytes).contains(STORE_SCHEMA))
        || (is_dedicated && database.metadata().ok().is_none_or(|metadata| metadata.len() == 0))
}

fn is_audited_principal(directories: &Folders, principal: &str) -> bool {
    let field = format!(r#""principal":"{principal}""#);
    let paths = directories.audit().read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.is_file()).flat_map(File::open).any(|segment| {
        let mut lines = BufReader::new(segment).split(b'\n').map_while(Result::ok);
        lines.any(|line| String::from_utf8_lossy(&line).contains(&field))
    })
}

/// Returns the first `MAX_PREFIX_BYTES` of a regular file, and no bytes for anything else.
fn read_prefix(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    if path.is_file() {
        _ = File::open(path).and_then(|file| file.take(MAX_PREFIX_BYTES).read_to_end(&mut bytes));
    }
    bytes
}
