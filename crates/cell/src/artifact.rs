//! The bytes of a guest.

use std::sync::Arc;

use capsule_policy::Digest;

/// A guest's bytes, together with their digest.
#[derive(Clone)]
pub struct Artifact {
    bytes: Arc<Vec<u8>>,
    digest: Digest,
}

impl Artifact {
    /// Hashes `bytes`.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { digest: Digest::of(&bytes), bytes: Arc::new(bytes) }
    }

    /// The bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Their digest.
    pub fn digest(&self) -> Digest {
        self.digest
    }
}
