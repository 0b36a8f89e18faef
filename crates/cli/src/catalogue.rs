//! The catalogue: popular servers, each with a pinned version and the least grants that it works under.
//!
//! An entry only requests, as a manifest does, so the operator approves it like any other capsule.

use std::collections::{BTreeMap, BTreeSet};

use capsule_host::policy::{Capabilities, EnvName, EnvVar, SecretHost, SecretIn};
use serde::Deserialize;
use serde::de::IgnoredAny;

/// Each file of the folder `catalogue`, by its name.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/catalogue.rs"));

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Entry {
    #[serde(skip)]
    pub name: &'static str,
    pub source: String,
    pub description: String,
    pub args: Vec<String>,
    pub with: Vec<String>,
    pub reveal: BTreeSet<EnvName>,
    pub secret_in: BTreeSet<SecretIn>,
    /// The flags that it cannot work without, and that only its user knows the values of.
    pub needs: Option<String>,
    /// Whether it works on the folders among its arguments.
    pub paths_in_args: bool,
    pub capabilities: Capabilities,
    pub env: BTreeMap<EnvName, EnvVar>,
    /// What `scripts/catalogue` proves it with.
    #[serde(rename = "task")]
    pub _task: IgnoredAny,
}

impl Entry {
    pub fn all() -> impl Iterator<Item = Self> {
        FILES.iter().map(Self::parse)
    }

    pub fn named(name: &str) -> Option<Self> {
        FILES.iter().find(|(own, _)| *own == name).map(Self::parse)
    }

    /// The entry for the package that `source` names, in whichever version.
    pub fn for_source(source: &str) -> Option<Self> {
        let (wanted, is_versioned) = package_of(source)?;
        let mut entry =
            Self::all().find(|entry| package_of(&entry.source).is_some_and(|(own, _)| own == wanted))?;
        // Another release may need other versions of its dependencies.
        entry.with.retain(|_| !is_versioned || source.replace("==", "@") == entry.source.replace("==", "@"));
        Some(entry)
    }

    /// Returns whether `source` is this entry's package, in whichever version.
    pub fn has_package(&self, source: &str) -> bool {
        Self::for_source(source).is_some_and(|entry| entry.name == self.name)
    }

    /// Its secrets, each with its hosts.
    pub fn secrets(&self) -> impl Iterator<Item = (&EnvName, &BTreeSet<SecretHost>)> {
        self.env.iter().filter_map(|(name, variable)| match variable {
            EnvVar::Secret { hosts } => Some((name, hosts)),
            EnvVar::String { .. } => None,
        })
    }

    fn parse(&(name, text): &(&'static str, &str)) -> Self {
        Self { name, ..toml::from_str(text).expect("a test reads every entry") }
    }
}

/// A registry's package as its registry compares names, and whether `source` gives a version.
fn package_of(source: &str) -> Option<(String, bool)> {
    let (registry, rest) = source.split('#').next()?.split_once(':')?;
    let end = rest.get(1..)?.find(['@', '=', '<', '>', '~', '!', '[']).map_or(rest.len(), |index| index + 1);
    let name = if registry == "pypi" {
        rest[..end].to_lowercase().replace(['_', '.'], "-")
    } else {
        rest[..end].into()
    };
    Some((format!("{registry}:{name}"), !["", "@latest"].contains(&&rest[end..])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_pins_a_version_has_a_task_and_is_recognised_by_its_package() {
        assert!(FILES.len() >= 30);
        for (entry, (_, text)) in Entry::all().zip(FILES) {
            let (package, is_versioned) = package_of(&entry.source).unwrap();
            assert!(
                is_versioned && text.contains("[task") && !entry.description.is_empty(),
                "{}",
                entry.name
            );
            assert_eq!(Entry::for_source(&package).unwrap().name, entry.name);
        }
        assert!(Entry::for_source("npm:@playwright/mcp-other").is_none());
    }
}
