//! Encrypts and decrypts a cell's issued tokens, and shares the recent ones with the principal's other cells.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use capsule_policy::Digest;

use crate::Broker;
use crate::secrets::issued::{IssuedToken, PLACEHOLDER_PREFIX, TokenKind};
use crate::secrets::{Cipher, Mask, Secret};

/// Random key material, without which a guest could test guesses of a weak secret against a placeholder.
const SALT_FILE: &str = "token.salt";

/// Has a file for each principal, with the placeholders of its most recently used tokens.
const RECENT_TOKENS_DIRECTORY: &str = "recent-tokens";

impl Broker {
    /// Adds the tokens that the principal's other cells have used to the mask, since a host can echo those too.
    pub(crate) fn load_recent_tokens(&self) {
        if self.masks().hidden.is_none() {
            return;
        }
        let mut recent = self.net.issued_tokens.recent.lock();
        let content = std::fs::read_to_string(self.get_recent_tokens_path()).unwrap_or_default();
        if content != recent.file_content {
            recent.add_tokens(&Vec::from_iter(content.lines().filter_map(|line| self.decrypt_token(line))));
            recent.file_content = content;
        }
    }

    /// Marks `used` as the most recently used tokens, and returns a mask that includes them.
    pub(crate) fn update_token_mask(&self, used: &[IssuedToken]) -> Option<Arc<Mask>> {
        let mut recent = self.net.issued_tokens.recent.lock();
        if recent.add_tokens(used) {
            let content: String =
                recent.tokens.iter().flat_map(|token| [&*token.placeholder, "\n"]).collect();
            match write_atomically(&self.get_recent_tokens_path(), &content) {
                Ok(()) => recent.file_content = content,
                Err(error) => {
                    self.tell(format!("could not record the issued tokens for later cells: {error}"))
                }
            }
        }
        recent.mask.clone()
    }

    fn get_recent_tokens_path(&self) -> PathBuf {
        let file_name = Digest::of(self.principal.as_bytes()).to_string();
        self.config.stores.own.join(RECENT_TOKENS_DIRECTORY).join(file_name)
    }

    /// Creates the placeholder for the token `value`, which was issued for the secret at `secret_index`.
    pub(crate) fn encrypt_token(
        &self,
        secret_index: usize,
        kind: TokenKind,
        value: &str,
    ) -> io::Result<IssuedToken> {
        let cipher = self.derive_token_cipher(&self.secrets[secret_index])?;
        let ciphertext = cipher.encrypt(&format!("{}{value}", kind.get_tag()));
        let placeholder = format!("{PLACEHOLDER_PREFIX}{ciphertext}");
        Ok(IssuedToken { kind, secret_index, value: value.to_owned(), placeholder })
    }

    /// Returns `None` unless `placeholder` was created for the current value of one of the cell's secrets.
    pub(crate) fn decrypt_token(&self, placeholder: &str) -> Option<IssuedToken> {
        let ciphertext = placeholder.strip_prefix(PLACEHOLDER_PREFIX)?;
        let mut hidden_secrets = self.secrets.iter().enumerate().filter(|(_, secret)| !secret.rule.revealed);
        hidden_secrets.find_map(|(secret_index, secret)| {
            let plaintext = self.derive_token_cipher(secret).ok()?.decrypt(ciphertext)?;
            [TokenKind::Access, TokenKind::Refresh].into_iter().find_map(|kind| {
                let value = plaintext.strip_prefix(kind.get_tag())?.to_owned();
                Some(IssuedToken { kind, secret_index, value, placeholder: placeholder.to_owned() })
            })
        })
    }

    fn derive_token_cipher(&self, secret: &Secret) -> io::Result<Cipher> {
        let cached_salt = &self.net.issued_tokens.salt;
        let salt = match cached_salt.get() {
            Some(salt) => salt,
            None => {
                read_or_create_salt(&self.config.stores.own).map(|salt| cached_salt.get_or_init(|| salt))?
            }
        };
        Ok(Cipher::new(&[salt, self.principal.as_bytes(), secret.name.as_bytes(), secret.value.as_bytes()]))
    }
}

fn write_atomically(path: &Path, content: &str) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    capsule_os::paths::create_private(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(content.as_bytes())?;
    Ok(file.persist(path).map(drop)?)
}

fn read_or_create_salt(directory: &Path) -> io::Result<Vec<u8>> {
    let path = directory.join(SALT_FILE);
    if !path.exists() {
        let mut salt = [0; 32];
        getrandom::fill(&mut salt).map_err(io::Error::other)?;
        capsule_os::paths::create_private(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&salt)?;
        file.as_file().sync_all()?;
        // If another process has created it meanwhile, that file is used.
        if let Err(failure) = file.persist_noclobber(&path)
            && failure.error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(failure.error);
        }
    }
    std::fs::read(path)
}
