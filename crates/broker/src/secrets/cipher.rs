//! Authenticated encryption under a key that is derived from other secrets.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::digest::{Context, SHA256};
use base64::prelude::*;

/// AES-256-GCM-SIV with a constant nonce, which reveals only whether two plaintexts are equal.
pub struct Cipher(LessSafeKey);

impl Cipher {
    /// Derives the key from `key_material`. At least one of its parts must be unguessable.
    pub fn new(key_material: &[&[u8]]) -> Self {
        let mut hasher = Context::new(&SHA256);
        for part in key_material {
            hasher.update(&(part.len() as u64).to_be_bytes());
            hasher.update(part);
        }
        let key = UnboundKey::new(&AES_256_GCM_SIV, hasher.finish().as_ref());
        Self(LessSafeKey::new(key.expect("a SHA-256 digest has the length of an AES-256 key")))
    }

    /// Returns the ciphertext in URL-safe Base64.
    pub fn encrypt(&self, plaintext: &str) -> String {
        let mut buffer = plaintext.as_bytes().to_vec();
        self.0
            .seal_in_place_append_tag(create_nonce(), Aad::empty(), &mut buffer)
            .expect("the plaintext is shorter than 64 GiB");
        BASE64_URL_SAFE_NO_PAD.encode(buffer)
    }

    /// Returns `None` unless `ciphertext` is the output of [`Self::encrypt`] under the same key.
    pub fn decrypt(&self, ciphertext: &str) -> Option<String> {
        let mut buffer = BASE64_URL_SAFE_NO_PAD.decode(ciphertext).ok()?;
        let plaintext = self.0.open_in_place(create_nonce(), Aad::empty(), &mut buffer).ok()?;
        String::from_utf8(plaintext.to_vec()).ok()
    }
}

fn create_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}
