//! Finds the references in command lines.

use super::imports::{list_module_candidates, list_module_paths};
use super::{Reference, Role};

/// The next operand of each is a script. `run` is the subcommand of uv, Deno and others.
const INTERPRETERS: [&str; 13] =
    ["sh", "bash", "zsh", "source", ".", "source_env", "ruby", "perl", "php", "run", "tsx", "node", "python"];
const DIRECTORY_OPTIONS: [&str; 6] = ["cd", "pushd", "--directory", "--cwd", "--prefix", "-C"];
const PACKAGE_MANAGERS: [&str; 4] = ["npm", "pnpm", "yarn", "bun"];
/// A program, and the files that it loads without being told.
const IMPLICIT_FILES: [(&str, &str); 6] = [
    ("make", "GNUmakefile makefile Makefile"),
    ("just", "justfile Justfile"),
    ("use nix", "shell.nix default.nix"),
    ("use_nix", "shell.nix default.nix"),
    ("use flake", "flake.nix"),
    ("use_flake", "flake.nix"),
];

/// Lists the references in the shell script `text`.
pub(super) fn list_command_references(text: &str) -> Vec<Reference> {
    let mut references = Vec::new();
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        // A quoted path may contain spaces.
        let quoted = line.split(['"', '\'']).skip(1).filter(|part| part.contains(' '));
        references.extend(quoted.flat_map(list_spellings).map(|path| (Role::Word, path.to_owned())));
        for command in line.split([';', '&', '|']) {
            references.extend(list_operands(command));
        }
    }
    references
}

fn list_operands(command: &str) -> Vec<Reference> {
    let is_separator = |character: char| character.is_whitespace() || "\"'`()<>=,[]\\".contains(character);
    let words: Vec<_> = command.split(is_separator).filter(|word| !word.is_empty()).collect();
    // Where the command starts: after a YAML key, if there is one.
    let start = words.iter().position(|word| !word.ends_with(':')).unwrap_or_default();
    let mut references = Vec::new();
    for (program, files) in IMPLICIT_FILES {
        if words[start..].starts_with(&Vec::from_iter(program.split(' '))) {
            references.extend(files.split(' ').map(|file| (Role::SearchPath, file.to_owned())));
        }
    }
    let (mut previous, mut interpreter, mut is_package_command) = ("", None, false);
    for word in words {
        let program = word.rsplit('/').next().unwrap_or(word);
        let program = if program.starts_with("python") { "python" } else { program };
        if DIRECTORY_OPTIONS.contains(&previous) {
            references.extend(list_spellings(word).map(|path| (Role::WorkingDirectory, path.to_owned())));
        } else if previous == "PATH_add" {
            references.extend(list_spellings(word).map(|path| (Role::SearchPath, path.to_owned())));
        } else if previous == "-m" && interpreter.take() == Some("python") {
            references.extend(list_module_paths(word));
        } else if PACKAGE_MANAGERS.contains(&program) {
            is_package_command = true;
        } else if ["exec", "dlx", "x"].contains(&word) {
            is_package_command = false;
        } else if !word.starts_with('-') {
            if is_package_command || word == "lint-staged" {
                references.push((Role::PackageScript, word.to_owned()));
            }
            for path in list_spellings(word) {
                references.push((Role::Word, path.to_owned()));
                match interpreter {
                    Some("node" | "tsx") => references.extend(list_module_candidates(path)),
                    Some(_) => references.push((Role::Loaded, path.to_owned())),
                    None => {}
                }
            }
            // A substitution such as `$(dirname "$0")` continues in the following words.
            if !word.contains('$') && word != "dirname" || word.contains('/') {
                // As an operand, `.` is a directory.
                let is_operand = word == "." && !["", "then", "else", "do"].contains(&previous);
                interpreter = INTERPRETERS.into_iter().find(|name| *name == program && !is_operand);
            }
        }
        previous = word;
    }
    references
}

/// The paths that `word` may be. A leading variable is taken for a directory that the word is relative to.
fn list_spellings(word: &str) -> impl Iterator<Item = &str> {
    match word.split_once('/') {
        Some((variable, path)) if variable.contains('$') => vec![path],
        // In `"$(dirname "$0")/run.sh"`, the slash follows a command substitution.
        Some(("", path)) => vec![word, path],
        _ => vec![word],
    }
    .into_iter()
}
