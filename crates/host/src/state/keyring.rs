//! The desktop's keyring, through the Secret Service.
//!
//! An item never changes: a new value gets a new one. So each is read once, and the files say when to look again.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;

use capsule_policy::Digest;
use parking_lot::Mutex;
use secret_service::EncryptionType;
use secret_service::blocking::SecretService;

static READ: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// Whether new secrets can go there. Agents often omit `DBUS_SESSION_BUS_ADDRESS` from a server's environment, and
/// the session bus is then at `$XDG_RUNTIME_DIR/bus`.
pub(crate) fn is_available() -> bool {
    ["DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR"]
        .into_iter()
        .any(|name| capsule_os::env::var(name).is_some())
        && with_service(|service| service.get_default_collection().map(drop)).is_ok()
}

/// Stores `value` for the installation in `folder`, and returns the id of its item.
pub(crate) fn store(folder: &Path, label: &str, value: &str) -> io::Result<String> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).map_err(io::Error::other)?;
    let (id, installation) = (hex::encode(id), installation(folder));
    let attributes =
        HashMap::from([("application", "capsule"), ("installation", &installation), ("id", &id)]);
    with_service(|service| {
        let collection = service.get_default_collection()?;
        collection.unlock()?;
        collection
            .create_item(&format!("Capsule: {label}"), attributes, value.as_bytes(), false, "text/plain")
            .map(drop)
    })?;
    READ.lock().insert(id.clone(), value.to_owned());
    Ok(id)
}

pub(crate) fn read(id: &str) -> io::Result<String> {
    if let Some(known) = READ.lock().get(id) {
        return Ok(known.clone());
    }
    let value = with_service(|service| {
        let found = service.search_items(HashMap::from([("application", "capsule"), ("id", id)]))?;
        let item =
            found.unlocked.into_iter().chain(found.locked).next().ok_or(secret_service::Error::NoResult)?;
        item.unlock()?;
        item.get_secret()
    })?;
    Ok(READ
        .lock()
        .entry(id.to_owned())
        .insert_entry(String::from_utf8(value).map_err(io::Error::other)?)
        .get()
        .clone())
}

/// Deletes the items of the installation in `folder`, but for those that are `kept`.
pub(crate) fn sweep(folder: &Path, kept: &[&str]) -> io::Result<()> {
    with_service(|service| {
        let found = service.search_items(HashMap::from([
            ("application", "capsule"),
            ("installation", &installation(folder)),
        ]))?;
        for item in found.unlocked.iter().chain(&found.locked) {
            if !item.get_attributes()?.get("id").is_some_and(|id| kept.contains(&id.as_str())) {
                item.unlock()?;
                item.delete()?;
            }
        }
        Ok(())
    })
}

fn installation(folder: &Path) -> String {
    Digest::of(folder.as_os_str().as_encoded_bytes()).to_string()
}

fn with_service<T>(
    work: impl FnOnce(&SecretService<'_>) -> Result<T, secret_service::Error>,
) -> io::Result<T> {
    let done = SecretService::connect(EncryptionType::Dh).and_then(|service| work(&service));
    done.map_err(|error| {
        io::Error::other(format!("the desktop's keyring, where its secrets are kept, failed: {error}"))
    })
}
