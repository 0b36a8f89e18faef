//! Reading a capsule from its folder, without running any of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use capsule_cell::Artifact;
use capsule_policy::{
    Capability, EnvName, EnvVar, Format, HostPattern, Limits, Manifest, Policy, Runtime, SecretHost,
};
use capsule_source::{Package, Packed, path_identity};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::admission::wrap::written;
use crate::catalog::version::limits_for;
use crate::error::{ActivationError, Error, cannot};

/// A capsule whose artifact matches its manifest. It holds the very bytes that were checked.
#[derive(Clone)]
pub struct Verified {
    pub(crate) source: String,
    /// See [`capsule_policy::Approval::version`].
    pub(crate) version: String,
    pub(crate) manifest: Manifest,
    pub(crate) manifest_bytes: Vec<u8>,
    pub(crate) artifact: Artifact,
    /// Whether the manifest was written from the operator's flags.
    pub(crate) generated: bool,
    /// See [`capsule_policy::Approval::interpreter`].
    pub(crate) interpreter: Vec<String>,
    /// See [`capsule_policy::Approval::install`].
    pub(crate) install: capsule_policy::InstallOptions,
    /// Keeps a server's files from being swept before they are pinned.
    pub(crate) package: Option<Package>,
}

impl Verified {
    /// Its manifest.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Its source, without a version.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The digests of its manifest and of its artifact.
    pub fn digests(&self) -> [capsule_policy::Digest; 2] {
        [capsule_policy::Digest::of(&self.manifest_bytes), self.artifact.digest()]
    }

    /// Whether the operator's flags wrote its manifest, so that it can be made to request anything.
    pub fn is_generated(&self) -> bool {
        self.generated
    }

    /// The same code, requesting `more` as well if its manifest is generated.
    pub fn requesting(self, more: &capsule_policy::Capabilities) -> Result<Self, Error> {
        let mut manifest = self.manifest.clone();
        manifest.requests.extend(more.iter().cloned());
        if self.generated { self.with_manifest(&manifest) } else { Ok(self) }
    }

    /// Returns the same code with `secrets` declared and their hosts requested, if its manifest is generated.
    pub fn with_secrets(self, secrets: BTreeMap<EnvName, BTreeSet<SecretHost>>) -> Result<Self, Error> {
        if !self.generated || secrets.is_empty() {
            return Ok(self);
        }
        let mut manifest = self.manifest.clone();
        for (name, hosts) in secrets {
            let requests = hosts.iter().map(|named| Capability::Net(HostPattern::Exact(named.host.clone())));
            manifest.requests.extend(requests.filter(|request| !self.manifest.requests.covers(request)));
            manifest.env.insert(name, EnvVar::Secret { hosts });
        }
        self.with_manifest(&manifest)
    }

    pub(crate) fn with_manifest(self, manifest: &Manifest) -> Result<Self, Error> {
        let (manifest, manifest_bytes) = written(manifest)?;
        Ok(Self { manifest, manifest_bytes, ..self })
    }

    /// Lets the next `add` of the same package take it with no download, for up to a day.
    pub fn keep_download(&self) {
        // Without the record it is only downloaded again.
        _ = self.package.as_ref().map(Package::keep);
    }

    /// Reads the capsule in the folder `path`, or the one whose manifest `path` is.
    pub(crate) fn read(path: &Path, policy: &Policy) -> Result<Self, Error> {
        let path = Path::new(".").join(manifest_in(path)?);
        let (folder, file) =
            (Folder::open(path.parent().unwrap_or(&path))?, Path::new(path.file_name().unwrap_or_default()));
        let limit = Limits::defaults(Runtime::Wasm).with(&policy.limits).max_manifest_bytes;
        let manifest_path = folder.path.join(file);
        let manifest_bytes = folder
            .read(file, "maxManifestBytes", limit)?
            .map_err(|why| cannot("read", &manifest_path)(std::io::Error::other(why)))?;
        let read = |entry: &Path, limit| folder.read(entry, "maxArtifactBytes", limit);
        Self::checked(path_identity(&folder.path), (&manifest_path, manifest_bytes), policy, read)
    }

    /// Reads a file from `capsule pack`, which came from `source`.
    pub(crate) fn unpack(source: String, bytes: &[u8], policy: &Policy) -> Result<Self, Error> {
        let Packed { manifest: (name, manifest), artifact: (path, artifact) } =
            Packed::from_bytes(bytes, max_pack_bytes(policy)).map_err(cannot("read", source.as_ref()))?;
        let too_large = |path, setting, limit| ActivationError::TooLarge { path, setting, limit };
        let limit = Limits::defaults(Runtime::Wasm).with(&policy.limits).max_manifest_bytes;
        if manifest.len() as u64 > limit {
            return Err(cannot("read", source.as_ref())(std::io::Error::other(too_large(
                name,
                "maxManifestBytes",
                limit,
            ))));
        }
        let read = |_: &Path, limit| match artifact.len() as u64 > limit {
            true => Ok(Err(too_large(path, "maxArtifactBytes", limit))),
            false => Ok(Ok(artifact)),
        };
        Self::checked(source, (&name, manifest), policy, read)
    }

    /// It as one file, which is the same wherever it is made.
    pub fn pack(&self) -> std::io::Result<Vec<u8>> {
        let manifest = (self.manifest.format.file().into(), self.manifest_bytes.clone());
        Packed { manifest, artifact: (self.manifest.entry.clone(), self.artifact.bytes().into()) }.to_bytes()
    }

    /// `read` gives the artifact of the name and the greatest size that the manifest leads to.
    fn checked(
        source: String,
        (manifest_path, manifest_bytes): (&Path, Vec<u8>),
        policy: &Policy,
        read: impl FnOnce(&Path, u64) -> Result<Result<Vec<u8>, ActivationError>, Error>,
    ) -> Result<Self, Error> {
        let manifest = Manifest::parse(&manifest_path.to_string_lossy(), &manifest_bytes)?;
        let refuse = |why: ActivationError| why.of(&manifest.name);
        let pinned = manifest.sha256.ok_or_else(|| refuse(ActivationError::Unbuilt))?;
        let limit =
            limits_for(policy, manifest.runtime, policy.capsules.get(&manifest.name)).max_artifact_bytes;
        let artifact = Artifact::new(read(&manifest.entry, limit)?.map_err(refuse)?);
        if artifact.digest() != pinned {
            let path = manifest_path.with_file_name(&manifest.entry);
            return Err(refuse(ActivationError::DigestMismatch { path, pinned, found: artifact.digest() }));
        }
        Ok(Self::new(source, (manifest, manifest_bytes), artifact))
    }

    fn new(source: String, (manifest, manifest_bytes): (Manifest, Vec<u8>), artifact: Artifact) -> Self {
        let (version, generated, interpreter, install, package) = Default::default();
        Self { source, version, manifest, manifest_bytes, artifact, generated, interpreter, install, package }
    }

    /// A capsule whose manifest the operator's flags have made.
    pub(crate) fn generated(source: String, manifest: &Manifest, artifact: Artifact) -> Result<Self, Error> {
        Ok(Self { generated: true, ..Self::new(source, written(manifest)?, artifact) })
    }
}

/// The most that a packed capsule can hold, or take.
pub(crate) fn max_pack_bytes(policy: &Policy) -> u64 {
    const HEADER_BYTES: u64 = 64 << 10;
    let limits = limits_for(policy, Runtime::Wasm, None);
    limits.max_artifact_bytes + limits.max_manifest_bytes + HEADER_BYTES
}

/// An artifact that has no manifest, and the name of its source.
pub(crate) fn read_alone(path: &Path, limit: u64) -> Result<(String, Artifact), Error> {
    let path = path.canonicalize().map_err(cannot("read", path))?;
    let read = Folder::open(path.parent().unwrap_or(&path))?.read(
        path.file_name().unwrap_or_default().as_ref(),
        "maxArtifactBytes",
        limit,
    )?;
    Ok((
        path_identity(&path),
        Artifact::new(read.map_err(|why| cannot("read", &path)(std::io::Error::other(why)))?),
    ))
}

/// The manifest of the capsule in the folder `path`, or `path` itself if it is a file.
pub fn manifest_in(path: &Path) -> Result<PathBuf, Error> {
    if path.metadata().map_err(cannot("open the capsule folder", path))?.is_file() {
        return Ok(path.to_owned());
    }
    let mut present = [Format::Toml, Format::Json]
        .map(|format| path.join(format.file()))
        .into_iter()
        .filter(|file| file.symlink_metadata().is_ok());
    let why = match (present.next(), present.next()) {
        (Some(file), None) => return Ok(file),
        (None, _) => "it holds neither a Capsule.toml nor a capsule.json",
        (Some(_), Some(_)) => {
            "it holds both a Capsule.toml and a capsule.json; give the path of the one to use"
        }
    };
    Err(cannot("find the manifest in", path)(std::io::Error::other(why)))
}

struct Folder {
    path: PathBuf,
    handle: OwnedFd,
}

impl Folder {
    fn open(path: &Path) -> Result<Self, Error> {
        let path = path.canonicalize().map_err(cannot("open the capsule folder", path))?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let handle = rustix::fs::open(&path, flags, Mode::empty())
            .map_err(cannot("open the capsule folder", &path))?;
        Ok(Self { path, handle })
    }

    fn read(
        &self,
        name: &Path,
        setting: &'static str,
        limit: u64,
    ) -> Result<Result<Vec<u8>, ActivationError>, Error> {
        let path = self.path.join(name);
        // O_NONBLOCK, or a FIFO would hold this up for ever.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = match rustix::fs::openat2(
            &self.handle,
            name,
            flags,
            Mode::empty(),
            ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
        ) {
            Err(Errno::LOOP) => return Ok(Err(ActivationError::NotPlainFile(path))),
            file => File::from(file.map_err(cannot("read", &path))?),
        };
        let stat = rustix::fs::fstat(&file).map_err(cannot("read", &path))?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Ok(Err(ActivationError::NotPlainFile(path)));
        }
        if stat.st_size as u64 > limit {
            return Ok(Err(ActivationError::TooLarge { path, setting, limit }));
        }
        let mut bytes = Vec::with_capacity(stat.st_size as usize);
        file.take(limit).read_to_end(&mut bytes).map_err(cannot("read", &path))?;
        Ok(Ok(bytes))
    }
}
