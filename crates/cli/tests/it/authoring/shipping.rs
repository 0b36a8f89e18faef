//! From `new` through a first test to someone else's state folder.

use std::process::Command;

use serde_json::json;

use crate::operating::team::teammate;
use crate::support::guests::{author, build, repository};
use crate::support::registry::Registry;
use crate::support::remote::ImageRegistry;
use crate::support::site::{Ran, Site};

#[test]
fn a_capsule_in_each_language_is_tested_packed_pushed_and_added() {
    let tests: [(&str, &[&str]); 3] = [
        ("typescript", &["node", "--test"]),
        ("rust", &["cargo", "test"]),
        ("python", &["python3", "-m", "unittest"]),
    ];
    for (language, test) in tests {
        let site = Site::new();
        let images = ImageRegistry::start(&site);
        site.capsule(&["new", "greeter", "--lang", language]).ok();
        let target = repository("").join("target/guests/author");
        let run_test = || {
            Ran::of(
                author(test[0])
                    .args(&test[1..])
                    .env("CARGO_TARGET_DIR", &target)
                    .current_dir(site.path("greeter")),
            )
        };
        let ran = run_test().ok();
        let said = ran.stdout + &ran.stderr;
        assert!(["pass 1", "1 passed", "Ran 1 test"].iter().any(|words| said.contains(words)), "{said}");

        let packed = site.capsule(&["pack", "greeter"]).ok().stdout;
        assert!(packed.starts_with("greeter-0.1.0.capsule#sha256="), "{packed}");
        let name = format!("oci:{}/tools/greeter", images.address);
        let pinned = site.capsule(&["push", "greeter-0.1.0.capsule", &name]).ok().stdout;
        let other = Site::new();
        other.write("../user/.docker/config.json", site.read("../user/.docker/config.json"));
        other.capsule(&["add", pinned.trim(), "--yes"]).ok();
        assert_eq!(other.capsule(&["call", "greet", "name=World"]).ok().stdout, "Hello, World!\n");
        if language == "typescript" {
            assert!(other.capsule(&["add", &format!("{name}:0.1.0")]).ok().stderr.contains("unchanged"));
            site.write("greeter/source.ts", site.read("greeter/source.ts").replace("Hello", "Goodbye"));
            assert!(!run_test().success);
            site.capsule(&["push", "greeter", &name]).ok();
            other.capsule(&["update", "greeter", "--yes"]).ok();
            assert_eq!(other.capsule(&["call", "greet", "name=a"]).ok().stdout, "Goodbye, a!\n");
            site.write("../user/.docker/config.json", "{}");
            site.capsule(&["push", "greeter", &name]).fails(&["docker login"]);
        }
    }
}

/// A built capsule in `folder` that counts its calls, and adds `more`.
fn counter(site: &Site, folder: &str, more: u32) {
    let manifest = "[package]\nname = 'counter'\nversion = '1'\n[guest]\nruntime = 'node'\nsource = 's.js'\nentry = 'out/g.mjs'
[contributes]\ntools = ['next']\n[capabilities]\nkv = ['self']";
    site.write(&format!("{folder}/Capsule.toml"), manifest);
    let execute =
        format!("async (_, {{ kv }}) => (await kv.set('n', (await kv.get('n') ?? 0) + {more}), kv.get('n'))");
    let source = format!(
        "import {{ runCapsuleGuest }} from 'dsh-capsule/guest'\nrunCapsuleGuest({{ tools: [{{ name: 'next', description: '', execute: {execute} }}] }})"
    );
    site.write(&format!("{folder}/s.js"), source);
    build(&site.path(folder)).ok();
}

fn next(site: &Site) -> serde_json::Value {
    site.capsule(&["call", "next"]).json()
}

#[test]
fn a_pack_is_reproducible_and_checked_and_can_replace_a_folder() {
    let site = Site::new();
    let server = Registry::start(&site, "../served");
    counter(&site, "one", 1);
    counter(&site, "le même", 1);
    counter(&site, "two", 10);
    let pack = |folder: &str| {
        let printed =
            site.capsule(&["pack", folder, "-o", &format!("../served/{folder}.capsule")]).ok().stdout;
        printed.trim().split_once('#').unwrap().1.to_owned()
    };
    let (one, two) = (pack("one"), pack("two"));
    assert!(one == pack("le même") && one != two);

    site.add("one").ok();
    assert_eq!(next(&site), 1);
    let address = format!("{}/two.capsule", server.origin);
    site.capsule(&["add", &address, "--yes"]).fails(&["#sha256="]);
    site.capsule(&["add", &format!("{address}#{one}"), "--yes", "--replace"]).fails(&["its SHA-256 is"]);
    let whole = std::fs::read(site.path("../served/two.capsule")).unwrap();
    site.write("cut.capsule", &whole[..whole.len() / 2]);
    site.capsule(&["add", "cut.capsule", "--yes", "--replace"]).fails(&["not a whole file"]);
    let pinned = format!("{address}#sha256={}", two["sha256=".len()..].to_uppercase());
    site.capsule(&["add", &pinned, "--yes"]).fails(&["name is taken", "--replace"]);
    site.capsule(&["add", &pinned, "--yes", "--replace"]).ok();
    assert_eq!(next(&site), 11);

    site.capsule(&["export"]).ok();
    let other = teammate(&site);
    other.capsule(&["sync", "--yes", "--allow-fetch", &server.origin]).ok();
    assert_eq!(next(&other), 10);

    site.capsule(&["remove", "counter"]).ok();
    site.capsule(&["add", "../served/one.capsule", "--yes"]).ok();
    assert_eq!(next(&site), 1);
    site.capsule(&["remove", "counter"]).ok();
    site.capsule(&["add", &pinned, "--yes"]).ok();
    assert_eq!(next(&site), 21);
}

#[test]
fn a_capsule_comes_from_npm_and_from_git() {
    let site = Site::new();
    let npm = Registry::for_npm(&site);
    for (version, more, total) in [("1.0.0", 1, 1), ("2.0.0", 10, 11)] {
        counter(&site, "../made", more);
        let files = ["Capsule.toml", "out/g.mjs"].map(|file| (file, site.read(&format!("../made/{file}"))));
        npm.publish(
            &site,
            "counter",
            json!({ "version": version }),
            &files.each_ref().map(|(name, text)| (*name, &**text)),
        );
        site.capsule(&if more == 1 {
            ["add", "npm:counter", "--yes"]
        } else {
            ["update", "counter", "--yes"]
        })
        .ok();
        assert_eq!(next(&site), total);
    }
    assert!(site.capsule(&["export", "-o", "-"]).ok().stdout.contains("2.0.0"));
    site.capsule(&["add", "npm:counter", "--name", "other"]).fails(&["this has one"]);

    let commit = |files: &str| {
        let script = format!(
            "git init -q; git add {files}; git -c user.name=a -c user.email=a@example.test commit -qm a"
        );
        Ran::of(site.command("sh").args(["-ec", &script]).current_dir(site.path("../made"))).ok()
    };
    let address =
        format!("git+{}", url::Url::from_file_path(site.path("../made").canonicalize().unwrap()).unwrap());
    commit("Capsule.toml");
    site.capsule(&["add", &address, "--yes", "--replace"]).fails(&["lacks its built out/g.mjs"]);
    commit("out");
    site.capsule(&["add", &address, "--yes", "--replace"]).ok();
    assert_eq!(next(&site), 21);
}

/// A capsule in `tool` with one tool, `t`, whose definition has `fields` from its fourth line on.
fn with_fields(site: &Site, runtime: &str, fields: &str) -> Ran {
    let manifest = format!(
        "[package]\nname = 'a'\nversion = '1'\n[guest]\nruntime = '{runtime}'\nsource = 'source.ts'\nentry = 'guest.out'\n[contributes]\ntools = ['t']"
    );
    site.write("tool/Capsule.toml", manifest);
    site.write("tool/source.ts", format!("import {{ runCapsuleGuest, tool }} from 'dsh-capsule/guest'\nimport {{ z }} from 'zod'\nrunCapsuleGuest({{ tools: [tool({{ name: 't', description: '',\n{fields}\n}})] }})"));
    if !site.exists("tool/node_modules") {
        site.symlink(repository("node_modules"), "tool/node_modules");
        site.write("tool/tsconfig.json", include_str!("../../../templates/typescript/tsconfig.json.in"));
    }
    build(&site.path("tool"))
}

#[test]
fn a_librarys_schema_is_enforced_and_types_the_arguments() {
    let site = Site::new();
    let run = |words: &[&str]| site.capsule(&[&["run", "tool", "t", "--yes"], words].concat());
    let checks = || {
        Ran::of(
            Command::new(repository("node_modules/.bin/tsc"))
                .args(["--skipLibCheck", "-p"])
                .arg(site.path("tool")),
        )
    };
    let schema = "z.object({ word: z.string().refine((word) => word !== 'no', 'not that'), times: z.number().default(2) })";
    for key in ["parameters", "inputSchema"] {
        with_fields(
            &site,
            "node",
            &format!("{key}: {schema}, execute: ({{ word, times }}) => word.repeat(times)"),
        )
        .ok();
        assert_eq!(run(&["word=a"]).ok().stdout, "aa\n");
        run(&["--json", r#"{"word":1}"#]).fails(&["word"]);
        run(&["--json", r#"{"word":"a","other":1}"#]).fails(&["other"]);
        run(&["word=no"]).fails(&["word: not that"]);
    }
    checks().ok();
    with_fields(&site, "node", &format!("inputSchema: {schema}, execute: ({{ times }}) => times.repeat(1)"))
        .ok();
    assert!(checks().stdout.contains("'repeat' does not exist on type 'number'"));

    for (fields, cause) in [
        ("inputSchema: { type: 'object', required: ['needed'] }", "needed"),
        ("paramaters: {}", r#"unknown key "paramaters""#),
        ("inputSchema: { word: z.string() }", "z.object"),
        ("inputSchema: { type: 'object', properties: { word: z.string() } }", "z.object"),
        ("outputSchema: z.object({ count: z.number() })", "count"),
    ] {
        with_fields(&site, "node", &format!("{fields}, execute: () => ({{}})")).ok();
        run(&[]).fails(&[cause]);
    }
}

#[test]
fn a_failure_names_the_sources_line_and_the_manifests_missing_one() {
    let site = Site::new();
    site.write("notes.md", "");
    for runtime in ["node", "wasm"] {
        with_fields(&site, runtime, "async execute({ read }, host) {\n// A comment.\n\nif (read) await host.fs.readFile('notes.md')\nthrow new Error('here')\n}").ok();
        let failed = site.capsule(&["run", "tool", "t", "--yes"]).fails(&["here", "source.ts:8"]);
        assert!(!failed.stderr.contains("guest."), "{failed:?}");
        site.capsule(&["run", "tool", "t", "read=1", "--yes"])
            .fails(&[r#"`fs_read = ["cwd://notes.md"]` under [capabilities]"#]);
    }
}

#[test]
fn a_node_guests_swallowed_failure_outside_its_cell_is_audited() {
    let site = Site::new();
    site.write("notes.md", "");
    with_fields(&site, "node", "async execute(_, { fs }) { for (const path of ['notes.md', '/tmp/own']) await fs.readFile(path).catch(() => {}) }").ok();
    let said = site.capsule(&["run", "tool", "t", "--yes"]).ok().stderr;
    assert!(said.contains("denied fs_read") && !said.contains("/tmp/own"), "{said}");
    site.denied(&["read-file", "notes.md"]);
}

#[test]
fn a_build_that_is_older_than_its_source_is_refused() {
    let site = Site::new();
    site.capsule(&["new", "tool"]).ok();
    site.write("tool/word.ts", "export const word = 'one'");
    site.write(
        "tool/source.ts",
        format!(
            "import {{ word }} from './word.ts'\n{}",
            site.read("tool/source.ts").replace("Hello", "${word}")
        ),
    );
    let own =
        |args: &[&str]| Ran::of(author(crate::support::site::CAPSULE).args(args).current_dir(site.path("")));
    own(&["build", "tool"]).ok();
    site.write("tool/source.test.mjs", "");
    own(&["check", "tool"]).ok();
    site.write("tool/word.ts", "export const word = 'two'");
    for command in [
        &["check", "tool"][..],
        &["pack", "tool"],
        &["add", "tool", "--yes"],
        &["run", "tool", "greet", "--yes"],
    ] {
        own(command).fails(&["word.ts has changed", "capsule build"]);
    }
    own(&["build", "tool"]).ok();
    assert_eq!(own(&["run", "tool", "greet", "name=a", "--yes"]).ok().stdout, "two, a!\n");
}

#[test]
fn a_manifest_for_astrid_is_told_what_to_write_and_keeps_its_other_tables() {
    let site = Site::new();
    let kept = "[env]\nKEY = { type = 'secret', request = 'Your key', placeholder = 'k-…' }
REGION = { type = 'select', enum_values = ['north', 'south'], default = 'north' }\nTAGS = { type = 'array', default = ['a', 'b'] }
NAME = { type = 'text', description = 'A name', default = 3 }\n[publish]\n'a.v1.*' = 'opaque'\n[subscribe]\n'b.v1.*' = { wit = 'opaque', priority = 1 }";
    site.write("old/Capsule.toml", format!("[package]\nname = 'a'\nversion = '1'\n[[component]]\nfile = 'a.wasm'\n[imports]\n'x:y' = '1'\n{kept}"));
    site.capsule(&["check", "old"]).fails(&["`component`: write [guest]", "`imports`: "]);
    let folder = site.author("new", "probe", site.probe_artifact(), kept);
    let manifest = format!("{folder}/Capsule.toml");
    let text = site
        .read(&manifest)
        .replace("[package]", "[package]\nastrid-version = '>=0.7'\nauthors = []\nlicense = 'MIT'");
    site.write(&manifest, text);
    let shown = site.capsule(&["check", &folder]).ok().stdout;
    assert!(["north", "a,b", "publish a.v1.*"].iter().all(|words| shown.contains(words)), "{shown}");
}
