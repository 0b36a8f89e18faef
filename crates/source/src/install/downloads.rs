//! Packages that were fetched ahead of their approval, each of which serves any `add` of the same source until one
//! succeeds, for up to a day.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use capsule_cell::{Artifact, Launch};
use capsule_os::paths::create_private;
use capsule_policy::Digest;
use serde::{Deserialize, Serialize};

use super::{InstallRequest, Installer, Package, PackageNotes};

const VERSION: u32 = 1;
const MAX_AGE: Duration = Duration::from_hours(24);

#[derive(Serialize, Deserialize)]
struct Download {
    format: u32,
    identity: String,
    name: String,
    version: String,
    description: String,
    launch: Launch,
    notes: PackageNotes,
}

/// Where the download for `request` is recorded.
pub(super) fn record_of(installer: &Installer, request: &InstallRequest) -> PathBuf {
    let key = serde_json::json!([request.source.command, request.options]).to_string();
    folder(installer).join(format!("{:.32}.json", Digest::of(key)))
}

pub(super) fn keep(record: &Path, package: &Package) -> io::Result<()> {
    let Package { identity, name, version, description, notes, .. } = package.clone();
    let launch = serde_json::from_slice(package.artifact.bytes())?;
    create_private(record.parent().unwrap_or(record))?;
    fs::write(
        record,
        serde_json::to_vec(&Download {
            format: VERSION,
            identity,
            name,
            version,
            description,
            launch,
            notes,
        })?,
    )
}

/// The package that `record` is for, unless its tree has been swept since.
pub(super) fn take(installer: &Installer, record: &Path, args: &[String]) -> Option<Package> {
    let Download { identity, name, version, description, launch, notes, .. } = read(record)?;
    let (_held, artifact): (_, Artifact) =
        (launch.hold_tree(&installer.trees).ok()?.into(), launch.to_artifact().ok()?);
    Some(Package {
        identity,
        name,
        version,
        description,
        artifact,
        args: args.into(),
        notes,
        record: Some(record.into()),
        _held,
    })
}

/// Deletes the records that are old, or whose trees have been `pinned`. Returns the trees of the rest.
pub(super) fn sweep(installer: &Installer, pinned: &HashSet<Digest>) -> Vec<Digest> {
    let records = folder(installer).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    // With `CAPSULE_HOME`, this directory may also hold the user's files.
    let is_record = |path: &PathBuf| {
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json"));
        stem.is_some_and(|stem| stem.len() == 32 && stem.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    let waiting = records.filter(is_record).filter_map(|record| {
        let tree = read(&record).map(|download| download.launch.tree).filter(|tree| !pinned.contains(tree));
        tree.or_else(|| fs::remove_file(&record).ok().and(None))
    });
    waiting.collect()
}

fn folder(installer: &Installer) -> PathBuf {
    installer.trees.with_file_name("downloads")
}

fn read(record: &Path) -> Option<Download> {
    let age = record.metadata().and_then(|found| found.modified()).ok()?.elapsed().unwrap_or_default();
    let download: Download = serde_json::from_slice(&fs::read(record).ok()?).ok()?;
    (download.format == VERSION && age < MAX_AGE).then_some(download)
}
