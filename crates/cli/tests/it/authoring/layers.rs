//! The shape of the source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use crate::support::guests::{repository, rust_files};

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// Which other top-level modules each one of a crate names, itself or through a name that the crate's root exports.
fn imports(source: &std::path::Path) -> BTreeMap<String, BTreeSet<String>> {
    let root = fs::read_to_string(source.join("lib.rs")).unwrap_or_default();
    let mut homes = BTreeMap::new();
    for export in root.split("pub use ").skip(1).map(|rest| rest.split(';').next().unwrap()) {
        homes.extend(words(export).map(|name| (name, words(export).next().unwrap())));
    }
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for file in rust_files(source) {
        let module = words(file.strip_prefix(source).unwrap().to_str().unwrap()).next().unwrap().to_owned();
        let text = fs::read_to_string(&file).unwrap();
        let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        for path in code.split("crate::").skip(1) {
            let group = path.strip_prefix('{').map(|group| group.split('}').next().unwrap());
            let names = words(group.unwrap_or(path)).take(if group.is_some() { usize::MAX } else { 1 });
            let used = names.map(|name| homes.get(name).copied().unwrap_or(name).to_owned());
            imports.entry(module.clone()).or_default().extend(used.filter(|used| *used != module));
        }
    }
    imports
}

#[test]
fn no_modules_of_a_crate_import_each_other_in_a_circle() {
    let entries = fs::read_dir(repository("crates")).unwrap().map(|entry| entry.unwrap().path());
    for package in entries.filter(|path| path.is_dir()) {
        let mut left = imports(&package.join("src"));
        // A module that needs none of those left is in no circle.
        while let Some(free) = left.iter().find(|(_, used)| used.iter().all(|used| !left.contains_key(used)))
        {
            left.remove(&free.0.clone());
        }
        assert!(left.is_empty(), "{}: {left:#?}", package.display());
    }
}
