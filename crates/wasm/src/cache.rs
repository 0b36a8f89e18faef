//! Compiled components on disk. They are native code, so each carries a checksum that ties it to
//! its artifact, and lives in Capsule's own state, which no guest reaches.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use capsule_cell::LoadError;
use capsule_policy::Digest;
use wasmtime::component::Component;

/// Past this size, the oldest entries go.
const MAX_BYTES: u64 = 2 << 30;

/// The cache's entry for one artifact.
#[derive(Clone)]
pub(crate) struct Cache {
    engine: wasmtime::Engine,
    folder: PathBuf,
    path: PathBuf,
    artifact: Digest,
}

impl Cache {
    pub fn new(engine: &wasmtime::Engine, folder: &Path, artifact: Digest) -> Self {
        let compiler =
            BuildHasherDefault::<DefaultHasher>::default().hash_one(engine.precompile_compatibility_hash());
        let path = folder.join(format!("{artifact}-{compiler:016x}.cwasm"));
        Self { engine: engine.clone(), folder: folder.to_owned(), path, artifact }
    }

    /// The compiled component, unless it has to be compiled first.
    pub async fn load(self) -> Result<Option<Component>, LoadError> {
        self.off_thread(Self::read).await
    }

    /// Keeps what the compiler produced, and loads it.
    pub async fn store(self, compiled: Vec<u8>) -> Result<Component, LoadError> {
        self.off_thread(move |cache| {
            let file = cache.write(&compiled).map_err(|error| cache.unusable(error))?;
            cache.trim();
            cache.map(file)
        })
        .await
    }

    async fn off_thread<T: Send + 'static>(
        self,
        work: impl FnOnce(&Self) -> Result<T, LoadError> + Send + 'static,
    ) -> Result<T, LoadError> {
        let done = tokio::task::spawn_blocking(move || work(&self)).await;
        done.map_err(|error| LoadError::Unavailable(error.to_string()))?
    }

    fn read(&self) -> Result<Option<Component>, LoadError> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.map_err(|error| self.unusable(error))?,
        };
        if self.is_intact(&file).map_err(|error| self.unusable(error))? {
            return self.map(file).map(Some);
        }
        let aside = self.path.with_extension("damaged");
        tracing::warn!(
            "a compiled component is damaged, so it is compiled again; it is kept as {}",
            aside.display()
        );
        match fs::rename(&self.path, aside) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(self.unusable(error)),
            _ => Ok(None),
        }
    }

    /// Reads a piece at a time, since fresh memory for all of it would cost more than the hashing.
    fn is_intact(&self, mut file: &File) -> io::Result<bool> {
        let mut sum = [0; 32];
        let Some(length) = file.metadata()?.len().checked_sub(sum.len() as u64) else { return Ok(false) };
        let mut code = BufReader::with_capacity(64 << 10, file.take(length));
        let found = self.artifact.chain_pieces(|add| {
            while let piece @ [_, ..] = code.fill_buf()? {
                add(piece);
                code.consume(code.buffer().len());
            }
            io::Result::Ok(())
        })?;
        file.read_exact(&mut sum).map(|()| sum == *found.as_bytes())
    }

    fn write(&self, compiled: &[u8]) -> io::Result<File> {
        capsule_os::paths::create_private(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(compiled)?;
        file.write_all(self.artifact.chain(compiled).as_bytes())?;
        Ok(file.persist(&self.path)?)
    }

    #[expect(unsafe_code)]
    fn map(&self, file: File) -> Result<Component, LoadError> {
        let same_file = capsule_os::paths::by_handle(&file);
        // SAFETY: the file holds what our own compiler produced, as its checksum or the write just
        // made shows, and entries are replaced by rename, never changed in place.
        unsafe { Component::deserialize_file(&self.engine, same_file) }
            .map_err(|error| LoadError::Invalid(format!("{error:#}")))
    }

    fn trim(&self) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut entries: Vec<_> =
            entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))).collect();
        entries.sort_by_key(|(metadata, _)| std::cmp::Reverse(metadata.modified().ok()));
        let mut total = 0;
        for (metadata, path) in entries {
            total += metadata.len();
            if total > MAX_BYTES && path != self.path {
                _ = fs::remove_file(path);
            }
        }
    }

    fn unusable(&self, error: io::Error) -> LoadError {
        LoadError::Unavailable(format!("cannot use the compiled cache at {}: {error}", self.path.display()))
    }
}
