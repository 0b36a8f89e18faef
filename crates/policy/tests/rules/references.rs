//! The files that hooks, MCP entries and instructions name.

use capsule_policy::protected::references::Role::{
    Loaded, ModuleDirectory, PackageScript, SearchPath, Word, WorkingDirectory,
};
use capsule_policy::protected::references::{
    Role, Syntax, detect_syntax, has_script_extension, has_source_extension, list_package_references,
    list_references,
};

/// Each row is a text, a reference, and whether the text has that reference.
#[track_caller]
fn assert_references(syntax: Syntax, rows: &[(&str, Role, &str, bool)]) {
    for &(text, role, path, is_expected) in rows {
        let references = list_references(text, syntax);
        assert_eq!(
            references.contains(&(role, path.into())),
            is_expected,
            "{path} in {text}: {references:?}"
        );
    }
}

#[test]
fn a_command_names_scripts_directories_and_tasks() {
    assert_references(
        Syntax::Commands,
        &[
            ("#!/bin/sh\nsh -e scripts/a&&b", Loaded, "scripts/a", true),
            ("# sh old.sh", Word, "old.sh", false),
            ("sh a data", Loaded, "data", false),
            ("sh a; cat data", Loaded, "cat", false),
            ("cat a.sh", Word, "a.sh", true),
            ("cat a.sh", Loaded, "a.sh", false),
            ("sh 'my tools/a.sh'", Word, "my tools/a.sh", true),
            ("sh $ROOT/a", Loaded, "a", true),
            ("sh $ROOT/a data", Loaded, "data", false),
            (r#". "$(dirname -- "$0")/lib/a""#, Loaded, "lib/a", true),
            ("if true; then . a; fi", Loaded, "a", true),
            ("prettier . README", Loaded, "README", false),
            ("env bash a", Loaded, "a", true),
            ("/usr/bin/node tools/a", Loaded, "tools/a/index.js", true),
            ("cd web && ./lint.sh", WorkingDirectory, "web", true),
            ("uv run --directory srv main.py", Loaded, "main.py", true),
            ("python3.12 -m tools.lint", SearchPath, "tools", true),
            ("python -m lint", SearchPath, "lint.py", true),
            ("python lint", SearchPath, "lint.py", false),
            ("git commit -m lint", SearchPath, "lint", false),
            ("PATH_add bin", SearchPath, "bin", true),
            ("\u{feff}use nix\r\n", SearchPath, "shell.nix", true),
            ("use nix", SearchPath, "flake.nix", false),
            ("true && make lint", SearchPath, "Makefile", true),
            ("echo make sure", SearchPath, "Makefile", false),
            ("npm run -s lint", PackageScript, "lint", true),
            ("npx lint-staged", PackageScript, "lint-staged", true),
            ("pnpm exec eslint", PackageScript, "eslint", false),
            ("npx eslint", PackageScript, "eslint", false),
        ],
    );
}

#[test]
fn an_agents_settings_name_entries_and_hooks_but_not_permissions() {
    let settings = r#"{
        "mcpServers": { "a": { "command": "node", "args": ["${workspaceFolder}/tools/a"], "cwd": "srv" } },
        "hooks": { "Stop": [{ "command": "sh stop" }] },
        "apiKeyHelper": "sh key",
        "permissions": { "allow": ["Bash(sh allowed.sh)"] }
    }"#;
    assert_references(
        Syntax::AgentSettings,
        &[
            (settings, Loaded, "tools/a.js", true),
            (settings, WorkingDirectory, "srv", true),
            (settings, Loaded, "stop", true),
            (settings, Loaded, "key", true),
            (settings, Word, "allowed.sh", false),
            ("// A comment.\n{ \"args\": [\"a.js\"] }", Word, "a.js", true),
        ],
    );
    let state = r#"{
        "mcpServers": { "a": { "command": "sh", "args": ["/work/a"] } },
        "projects": { "/b": { "history": ["sh c"], "mcpServers": { "b": { "command": "npm", "args": ["start"] } } } }
    }"#;
    assert_references(
        Syntax::ClaudeState,
        &[
            (state, Loaded, "/work/a", true),
            (state, Loaded, "/b/package.json", true),
            (state, Word, "/b/start", true),
            (state, Loaded, "/b/c", false),
        ],
    );
}

#[test]
fn a_hook_managers_filters_name_nothing() {
    let config = "extends:\n  - ci/a.yml\nhooks:\n  - exclude: |\n      a.py|\n\n      b.py\n    entry: python c.py\n    root: 'web/'\n    run: make";
    assert_references(
        Syntax::HookYaml,
        &[
            (config, Loaded, "ci/a.yml", true),
            (config, Word, "a.py", false),
            (config, Word, "b.py", false),
            (config, Loaded, "c.py", true),
            (config, WorkingDirectory, "web/", true),
            (config, SearchPath, "Makefile", true),
        ],
    );
}

#[test]
fn instructions_and_scripts_name_their_imports() {
    assert_references(
        Syntax::Instructions,
        &[
            ("See @docs/a.md, and more.", SearchPath, "docs/a.md", true),
            ("@README", Loaded, "README", true),
            ("@README", SearchPath, "README", false),
            ("**@a.md**", Loaded, "a.md", true),
            ("@a.md#part", Loaded, "a.md", true),
            ("@my\\ a.md", Loaded, "my a.md", true),
            ("` @a.md`", Loaded, "a.md", false),
            ("```\n@a.md\n```", Loaded, "a.md", false),
            ("```\n```\n@a.md", Loaded, "a.md", true),
        ],
    );
    assert_references(
        Syntax::JavaScript,
        &[
            ("import a from './a.js'", Loaded, "./a.ts", true),
            ("const a = require(\"../a.json\")", Loaded, "../a.json", true),
            ("import a from 'a'", Loaded, "a", false),
            ("read('./a.js')", Loaded, "./a.js", false),
        ],
    );
    assert_references(
        Syntax::Python,
        &[
            ("import os, a.b as c", SearchPath, "a", true),
            ("  from .a import b", SearchPath, "a.py", true),
            ("from here on", SearchPath, "here", false),
            ("", ModuleDirectory, ".", true),
        ],
    );
}

#[test]
fn a_package_script_names_what_it_runs() {
    let package = r#"{"scripts":{"prelint":"./a.sh","lint":"eslint b.js && sh c","other":"sh d"}}"#;
    let references = list_package_references(package, "lint");
    assert_eq!(references, [(Word, "./a.sh".to_owned()), (Loaded, "c".to_owned())]);
}

#[test]
fn a_scripts_name_or_shebang_gives_its_syntax() {
    for (path, text, expected) in [
        ("a.sh", "", Some(Syntax::Commands)),
        ("a", "", Some(Syntax::Commands)),
        ("a.inc", "", Some(Syntax::Commands)),
        ("a.x", "#!/usr/bin/env bash", Some(Syntax::Commands)),
        ("a", "#!/usr/bin/python3", Some(Syntax::Python)),
        ("a.py", "", Some(Syntax::Python)),
        ("a", "#!/usr/bin/env node", Some(Syntax::JavaScript)),
        ("a.js", "sh", Some(Syntax::JavaScript)),
        ("a.yml", "", Some(Syntax::HookYaml)),
        ("a", "#!/usr/bin/perl", None),
        ("a.json", "sh", None),
    ] {
        assert_eq!(detect_syntax(path.as_ref(), text), expected, "{path}: {text}");
    }
    let paths = ["a.sh", "a.py", "a.ts", "a.json", "a"];
    assert_eq!(paths.map(|path| has_script_extension(path.as_ref())), [true, true, true, false, false]);
    assert_eq!(paths.map(|path| has_source_extension(path.as_ref())), [false, true, true, false, false]);
}
