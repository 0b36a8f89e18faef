//! Finds the files that a hook, an MCP entry or an agent's instructions name, and that therefore run with no build.

mod commands;
mod imports;

use std::path::Path;

use serde_json::Value;

use self::commands::list_command_references;

/// How a file names others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// A shell script, or other text that holds command lines.
    Commands,
    /// An agent's settings in JSON, whose permission rules mention files that do not run.
    AgentSettings,
    /// Claude Code's state, which has the MCP entries of each project.
    ClaudeState,
    /// A hook manager's YAML, in which filters mention files that do not run.
    HookYaml,
    /// Markdown with `@path` imports.
    Instructions,
    /// A JavaScript or TypeScript module.
    JavaScript,
    /// A Python script.
    Python,
}

/// What a reference says of its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// A directory that the file's other references may be relative to.
    WorkingDirectory,
    /// An interpreter or an agent loads it, if it is a file.
    Loaded,
    /// Whatever is or will be there is searched for code.
    SearchPath,
    /// A directory in which any Python module may be imported.
    ModuleDirectory,
    /// It is the name of a script in `package.json`.
    PackageScript,
    /// It is some other word of a command line. It counts if it looks like a script.
    Word,
}

/// A path, as a file spells it, with its role.
pub type Reference = (Role, String);

/// The files that name others, relative to the directory whose paths they use. A final `/` selects a directory's files.
pub const REFERRING_FILES: [(Syntax, &str); 5] = [
    (
        Syntax::Commands,
        ".husky/ .githooks/ .envrc .codex/config.toml lefthook.toml lefthook.json lefthook.jsonc .lefthook.toml
        .lefthook.json lefthook-local.toml lefthook-local.json lefthook-local.jsonc .config/lefthook.toml",
    ),
    (
        Syntax::AgentSettings,
        ".mcp.json .cursor/mcp.json .cursor/hooks.json .vscode/mcp.json .claude/settings.json
        .claude/settings.local.json .gemini/settings.json opencode.json opencode.jsonc",
    ),
    (Syntax::ClaudeState, ".claude.json"),
    (
        Syntax::HookYaml,
        "lefthook.yml lefthook.yaml .lefthook.yml .lefthook.yaml lefthook-local.yml lefthook-local.yaml
        .lefthook-local.yml .lefthook-local.yaml .config/lefthook.yml .config/lefthook.yaml
        .config/lefthook-local.yml .pre-commit-config.yaml",
    ),
    (Syntax::Instructions, "CLAUDE.md CLAUDE.local.md .claude/CLAUDE.md .claude/rules/ AGENTS.md GEMINI.md"),
];

const SHELL_EXTENSIONS: [&str; 3] = ["sh", "bash", "zsh"];
const JAVASCRIPT_EXTENSIONS: [&str; 6] = ["js", "mjs", "cjs", "ts", "mts", "cts"];
const OTHER_EXTENSIONS: [&str; 7] = ["py", "rb", "pl", "php", "lua", "jar", "nix"];

/// Lists the references in `text`.
pub fn list_references(text: &str, syntax: Syntax) -> Vec<Reference> {
    let text = text.trim_start_matches('\u{feff}');
    match syntax {
        Syntax::Commands => list_command_references(text),
        Syntax::AgentSettings => match serde_json::from_str(text) {
            Ok(Value::Object(mut settings)) => {
                settings.retain(|key, _| !["permissions", "permission", "sandbox"].contains(&key.as_str()));
                list_json_references(&settings.into())
            }
            // It may have comments.
            _ => list_command_references(text),
        },
        Syntax::ClaudeState => list_claude_references(&serde_json::from_str(text).unwrap_or_default()),
        Syntax::HookYaml => list_yaml_references(text),
        Syntax::Instructions => imports::list_markdown_imports(text),
        Syntax::JavaScript => imports::list_javascript_imports(text),
        Syntax::Python => imports::list_python_imports(text),
    }
}

/// Lists what the script `name` of the `package.json` with content `text` runs, with its `pre` and `post` scripts.
pub fn list_package_references(text: &str, name: &str) -> Vec<Reference> {
    let package: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let scripts = ["pre", "", "post"].map(|prefix| package["scripts"][format!("{prefix}{name}")].as_str());
    // A linter's operands are only read.
    let is_run = |(role, path): &Reference| *role != Role::Word || path.starts_with("./");
    scripts.into_iter().flatten().flat_map(list_command_references).filter(is_run).collect()
}

/// An object with `command` and `args` is one command line.
fn list_json_references(value: &Value) -> Vec<Reference> {
    let format_words = |words: &Value| match words {
        Value::Array(words) => words.iter().map(|word| format!("{word} ")).collect(),
        word => format!("{} ", word.as_str().unwrap_or_default()),
    };
    match value {
        Value::String(text) => list_command_references(text),
        Value::Array(items) => items.iter().flat_map(list_json_references).collect(),
        Value::Object(members) => {
            let command_line = format_words(&value["command"]) + &format_words(&value["args"]);
            let directory = value["cwd"].as_str().map(|directory| format!("cd \"{directory}\""));
            let others = members.iter().filter(|(key, _)| *key != "command" && *key != "args");
            (directory.iter().chain([&command_line]).flat_map(|line| list_command_references(line)))
                .chain(others.flat_map(|(_, member)| list_json_references(member)))
                .collect()
        }
        _ => Vec::new(),
    }
}

fn list_claude_references(state: &Value) -> Vec<Reference> {
    let mut references = list_json_references(&state["mcpServers"]);
    for (directory, project) in state["projects"].as_object().into_iter().flatten() {
        let entries = list_json_references(&project["mcpServers"]).into_iter();
        references.extend(entries.map(|(role, path)| match role {
            Role::PackageScript => (Role::Loaded, format!("{directory}/package.json")),
            _ => (role, Path::new(directory).join(path).display().to_string()),
        }));
    }
    references
}

fn list_yaml_references(text: &str) -> Vec<Reference> {
    // The key whose block continues, with its indentation.
    let (mut references, mut block) = (Vec::new(), None);
    for line in text.lines() {
        let content = line.trim_start_matches([' ', '-']);
        let indentation = line.len() - content.len();
        let (key, value) = content.split_once(':').unwrap_or_default();
        block = block.filter(|(_, block_indentation)| indentation > *block_indentation || content.is_empty());
        let (key, value) = block.map_or((key, value), |(key, _)| (key, content));
        if ["files", "exclude", "glob", "extends"].contains(&key) {
            block = block.or(Some((key, indentation)));
        }
        let paths =
            value.split([' ', ',', '[', ']', '"', '\'']).filter(|path| !path.is_empty()).map(str::to_owned);
        match key {
            "files" | "exclude" | "glob" => {}
            "extends" => references.extend(paths.map(|path| (Role::Loaded, path))),
            "root" => references.extend(paths.map(|path| (Role::WorkingDirectory, path))),
            _ => references.extend(list_command_references(content)),
        }
    }
    references
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|extension| extensions.iter().any(|known| extension == *known))
}

/// Whether the extension of `path` marks source code that an interpreter other than a shell runs.
pub fn has_source_extension(path: &Path) -> bool {
    has_extension(path, &JAVASCRIPT_EXTENSIONS) || has_extension(path, &OTHER_EXTENSIONS)
}

/// Whether the extension of `path` marks something that an interpreter runs.
pub fn has_script_extension(path: &Path) -> bool {
    has_extension(path, &SHELL_EXTENSIONS) || has_source_extension(path)
}

/// The syntax of the script at `path`, whose content is `text`. It is `None` if its references are not followed.
pub fn detect_syntax(path: &Path, text: &str) -> Option<Syntax> {
    let shebang = text.lines().next().filter(|line| line.starts_with("#!"));
    let runs_with = |program: &str| shebang.is_some_and(|line| line.contains(program));
    if has_extension(path, &JAVASCRIPT_EXTENSIONS) || runs_with("node") {
        Some(Syntax::JavaScript)
    } else if has_extension(path, &["py"]) || runs_with("python") {
        Some(Syntax::Python)
    } else if has_extension(path, &["yml", "yaml"]) {
        Some(Syntax::HookYaml)
    } else {
        // A shell sources a file of any name.
        let is_sourced = shebang.is_none() && (path.extension().is_none() || has_extension(path, &["inc"]));
        (has_extension(path, &SHELL_EXTENSIONS) || runs_with("sh") || is_sourced).then_some(Syntax::Commands)
    }
}
