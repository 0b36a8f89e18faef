//! Where capsules and unmodified MCP servers come from: npm, PyPI, git, images, bundles and local paths. Their code runs only in cells.

mod download;
mod errors;
mod install;
mod location;
mod pack;
mod source;

pub use download::{Downloader, Fetched};
pub use install::{
    Digests, ForeignDependency, InstallCells, InstallRequest, Installer, Lock, Package, PackageChange,
    PackageNotes, Pulled, bundle_manifest, is_bundle, package_changes,
};
pub use location::{SourceLocation, has_source_scheme, parse_endpoint};
pub use pack::{PackSource, Packed};
pub use source::{ServerSource, Source, at_version, capsule_name, path_identity};
