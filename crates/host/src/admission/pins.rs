//! The bytes that configured capsules had when they were first activated or last approved.

use std::collections::BTreeMap;
use std::path::Path;

use capsule_policy::{CapsuleName, Pins};
use serde::{Deserialize, Serialize};

use crate::admission::Admission;
use crate::caller::Caller;
use crate::capsule::Active;
use crate::error::{ActivationError, Error};
use crate::state::files::{read_versioned, write_json};
use crate::state::policy_file::PolicyEdit;

const VERSION: u32 = 1;

/// The pins of every configured capsule of one name, by source.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PinFile {
    version: u32,
    sources: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    approved: PinnedVersion,
    /// What the last activation found instead. Keeping it lets the operator review it without the
    /// agent's configuration, and binds the approval to what was shown.
    refused: Option<PinnedVersion>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PinnedVersion {
    pins: Pins,
    review: String,
}

/// A change to a configured capsule that waits for approval.
#[derive(Debug, Clone)]
pub struct PendingChange {
    name: CapsuleName,
    source: String,
    approved: PinnedVersion,
    refused: PinnedVersion,
}

impl PendingChange {
    /// The capsule in words, as it was approved.
    pub fn before(&self) -> &str {
        &self.approved.review
    }

    /// The capsule in words, as it is now.
    pub fn after(&self) -> &str {
        &self.refused.review
    }
}

impl PinFile {
    fn read(path: &Path) -> Result<Self, Error> {
        Ok(read_versioned(path, VERSION)?.unwrap_or(Self { version: VERSION, sources: BTreeMap::new() }))
    }
}

impl Admission {
    /// Pins `capsule` if its source has no pins yet, and otherwise holds it to them.
    pub(crate) fn pin(&self, caller: &Caller, capsule: &Active, review: String) -> Result<(), Error> {
        let (name, source) = (&capsule.manifest().name, &capsule.approval().source);
        let found = PinnedVersion { pins: capsule.approval().pins, review };
        let (_alone, path) =
            (PolicyEdit::begin(&self.state.folders)?, self.state.folders.configured_pins(name));
        let mut file = PinFile::read(&path)?;
        let Some(entry) = file.sources.get_mut(source) else {
            self.record_pins(caller, name, "pin", source, found.pins)?;
            file.sources.insert(source.clone(), Entry { approved: found, refused: None });
            return write_json(&path, &file);
        };
        let refused = (entry.approved.pins != found.pins).then_some(found);
        let is_changed = refused.is_some();
        if entry.refused != refused {
            entry.refused = refused;
            write_json(&path, &file)?;
        }
        if is_changed {
            let why =
                format!("it has changed since it was pinned; to review that, run: capsule approve {name}");
            return Err(ActivationError::Misconfigured(why).of(name));
        }
        Ok(())
    }

    /// The changes for which configured capsules called `name` were last refused.
    pub fn pending_changes(&self, name: &CapsuleName) -> Result<Vec<PendingChange>, Error> {
        let sources = PinFile::read(&self.state.folders.configured_pins(name))?.sources.into_iter();
        let change = |(source, Entry { approved, refused })| {
            Some(PendingChange { name: name.clone(), source, approved, refused: refused? })
        };
        Ok(sources.filter_map(change).collect())
    }

    /// Pins the changed bytes in place of the earlier ones.
    pub fn approve_change(&self, caller: &Caller, change: &PendingChange) -> Result<(), Error> {
        let PendingChange { name, source, approved, refused } = change;
        let (_alone, path) =
            (PolicyEdit::begin(&self.state.folders)?, self.state.folders.configured_pins(name));
        let mut file = PinFile::read(&path)?;
        let entry = file.sources.get_mut(source).filter(|entry| entry.approved == *approved);
        let entry = entry.ok_or_else(|| ActivationError::Raced.of(name))?;
        self.record_pins(caller, name, "approve", source, refused.pins)?;
        *entry = Entry { approved: refused.clone(), refused: None };
        write_json(&path, &file)
    }

    fn record_pins(
        &self,
        caller: &Caller,
        name: &CapsuleName,
        operation: &str,
        source: &str,
        Pins { manifest, artifact, descriptors }: Pins,
    ) -> Result<(), Error> {
        let detail = format!("manifest {manifest}, artifact {artifact}, descriptors {descriptors}");
        self.state.record_change(caller, name, operation, source, &detail)
    }
}
