//! Keeps revealed secrets out of `/proc/PID/cmdline`, which every user of the machine can read.
//!
//! A Node or Python server gets its arguments in a file, from which a loader script fills its `argv`.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use capsule_broker::{Broker, CapsuleConfig};
use capsule_policy::EnvName;

use super::interpreter::Language;
use super::launch::{Launch, RuntimeNeeds, StartCommand};
use super::program::with_secrets;
use crate::Artifact;
use crate::linux::programs::PlanBuilder;
use crate::linux::{Mount, Tag};

/// NUL-terminated words. The loader scripts have the same path.
const ARGUMENTS_PATH: &str = "/runtime/arguments";
const NODE_LOADER_PATH: &str = "/runtime/arguments.cjs";
const PYTHON_LOADER_PATH: &str = "/runtime/arguments.py";

/// Returns the revealed secrets that will be in the command line of the server `artifact`, whose manifest has
/// `entry` and `args`.
pub fn list_exposed_secrets(
    artifact: &Artifact,
    entry: &Path,
    args: &[String],
    config: &CapsuleConfig,
) -> Vec<EnvName> {
    let (language, has_file) = match Launch::of(artifact).ok().flatten().map(|launch| launch.start) {
        Some(StartCommand { runtime: RuntimeNeeds::Image(image), .. }) => {
            let args = if args.is_empty() { &image.default_args[..] } else { args };
            return list_revealed_secrets(&[&image.entry_point[..], args].concat(), config);
        }
        Some(start) => (get_language(&start), start.file.is_some()),
        None => (Language::of_file(entry, artifact.bytes()), true),
    };
    list_revealed_secrets(&args[..count_public_arguments(language, has_file, args)], config)
}

/// Returns the words that follow the program in the server's command line, and adds the files that they need.
pub(super) fn build_arguments(
    builder: &mut PlanBuilder,
    broker: &Broker,
    start: &StartCommand,
    args: &[String],
) -> io::Result<Vec<OsString>> {
    let (language, file) =
        (get_language(start), start.file.as_ref().map(|file| Path::new(Launch::ROOT).join(file)));
    let (public, private) = args.split_at(count_public_arguments(language, file.is_some(), args));
    let expand = |words: &[String]| {
        Vec::from_iter(words.iter().map(|word| OsString::from(with_secrets(word.clone(), broker))))
    };
    let (options, file) =
        (Vec::from_iter(start.options.iter().map(OsString::from)), Vec::from_iter(file.map(OsString::from)));
    let (command_line, file_words, loader_path, loader) = match language {
        _ if list_revealed_secrets(private, broker.config()).is_empty() => {
            return Ok([options, file, expand(args)].concat());
        }
        Some(Language::Node) => {
            let preload = vec![OsString::from(format!("--require={NODE_LOADER_PATH}"))];
            let command_line = [preload, options, file].concat();
            (command_line, expand(private), NODE_LOADER_PATH, include_str!("arguments.cjs"))
        }
        _ => {
            let command_line = [options, expand(public), vec![PYTHON_LOADER_PATH.into()]].concat();
            (command_line, [file, expand(private)].concat(), PYTHON_LOADER_PATH, include_str!("arguments.py"))
        }
    };
    let content =
        Vec::from_iter(file_words.iter().flat_map(|word| word.as_encoded_bytes().iter().copied().chain([0])));
    builder.mounts.push(Mount::of_bytes(Tag::Runtime, &content, ARGUMENTS_PATH)?);
    builder.mounts.push(Mount::of_bytes(Tag::Runtime, loader.as_bytes(), loader_path)?);
    Ok(command_line)
}

fn get_language(start: &StartCommand) -> Option<Language> {
    match &start.runtime {
        RuntimeNeeds::Interpreter(interpreter) => Some(interpreter.language),
        RuntimeNeeds::System | RuntimeNeeds::Libraries(_) | RuntimeNeeds::Image(_) => None,
    }
}

/// Counts the leading `args` that must stay in the command line: all of a native program's, and those that an
/// interpreter parses itself.
fn count_public_arguments(language: Option<Language>, has_file: bool, args: &[String]) -> usize {
    match language {
        Some(_) if has_file => 0,
        Some(Language::Python) => {
            args.iter().position(|word| word == "-m" || word == "-c").unwrap_or(args.len())
        }
        Some(Language::Node) | None => args.len(),
    }
}

fn list_revealed_secrets(words: &[String], config: &CapsuleConfig) -> Vec<EnvName> {
    let revealed = config.secrets.iter().filter(|(_, rule)| rule.revealed).map(|(name, _)| name);
    revealed.filter(|name| words.iter().any(|word| word.contains(&format!("${{{name}}}")))).cloned().collect()
}
