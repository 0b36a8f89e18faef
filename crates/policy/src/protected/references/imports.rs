//! Finds the imports in instructions and in scripts.

use super::{JAVASCRIPT_EXTENSIONS, Reference, Role};

/// Lists each `@path` outside code blocks and code spans.
pub(super) fn list_markdown_imports(text: &str) -> Vec<Reference> {
    let (mut references, mut is_in_code_block) = (Vec::new(), false);
    for line in text.lines() {
        is_in_code_block ^= ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence));
        // NUL stands for an escaped space while the line is split.
        let line = line.replace("\\ ", "\0");
        let words = line.split('`').step_by(2).flat_map(str::split_whitespace).filter(|_| !is_in_code_block);
        for path in words.filter_map(|word| word.trim_start_matches(['*', '_', '(', '[']).strip_prefix('@')) {
            let path = path.split(['#', ']']).next().unwrap_or(path);
            let path = path.trim_end_matches(['.', ',', ';', ':', ')', '*', '_']).replace('\0', " ");
            // A guest could create a missing file.
            references.extend(path.ends_with(".md").then(|| (Role::SearchPath, path.clone())));
            references.push((Role::Loaded, path));
        }
    }
    references
}

/// Lists the files that each relative specifier may resolve to.
pub(super) fn list_javascript_imports(text: &str) -> Vec<Reference> {
    let is_import = |line: &&str| ["import", "require(", "from "].iter().any(|word| line.contains(word));
    let strings = text.lines().filter(is_import).flat_map(|line| line.split(['"', '\'', '`']));
    strings
        .filter(|path| path.starts_with("./") || path.starts_with("../"))
        .flat_map(list_module_candidates)
        .collect()
}

/// Lists the files that Node or TypeScript may load for `specifier`.
pub(super) fn list_module_candidates(specifier: &str) -> Vec<Reference> {
    let stem = specifier.strip_suffix(".js").unwrap_or(specifier);
    let paths = JAVASCRIPT_EXTENSIONS
        .iter()
        .flat_map(|extension| [format!("{stem}.{extension}"), format!("{stem}/index.{extension}")]);
    paths.chain([specifier.to_owned()]).map(|path| (Role::Loaded, path)).collect()
}

/// Python searches the directory of a script first, so a module that is added there replaces a standard one.
pub(super) fn list_python_imports(text: &str) -> Vec<Reference> {
    let modules = text.lines().map(str::trim).filter_map(|line| match line.split_once(' ')? {
        ("import", names) => Some(names),
        ("from", rest) => Some(rest.split_once(" import ")?.0),
        _ => None,
    });
    let names = modules.flat_map(|names| names.split(',')).filter_map(|name| name.split_whitespace().next());
    names.flat_map(list_module_paths).chain([(Role::ModuleDirectory, ".".to_owned())]).collect()
}

/// Lists the paths at which Python searches for the top-level package of `module`.
pub(super) fn list_module_paths(module: &str) -> Vec<Reference> {
    let package = module.split('.').find(|name| !name.is_empty());
    let paths = package.into_iter().flat_map(|name| [name.to_owned(), format!("{name}.py")]);
    paths.map(|path| (Role::SearchPath, path)).collect()
}
