//! The Python example, with more functions added so that one component serves every check.

use std::fs;
use std::path::{Path, PathBuf};

use capsule_host::policy::Digest;
use serde_json::json;

use super::descriptor;
use crate::support::guests::{installed, repository};
use crate::support::site::{Ran, Site};

const MORE_WIT: &str = "
interface notes {
    /// Add a note, and list them all.
    remember: func(note: string) -> list<string>;
}
";

const MORE_PYTHON: &str = "
kept = []

class Notes:
    def remember(self, note):
        kept.append(note)
        return kept
";

/// The folder of the built capsule. No two builds are alike, and each takes long to compile, so one
/// is kept for as long as what made it stays the same.
fn built() -> PathBuf {
    let read = |path: &str| fs::read_to_string(repository(path)).unwrap();
    let example = |file: &str| read(&format!("examples/csv-stats/{file}"));
    // Someone may have built the example in place.
    let manifest: String =
        example("Capsule.toml").split_inclusive('\n').filter(|line| !line.starts_with("sha256")).collect();
    let files = [
        ("Capsule.toml", manifest.replace(r#"["summarize"]"#, r#"["summarize", "remember"]"#)),
        ("app.py", example("app.py") + MORE_PYTHON),
        (
            "wit/stats.wit",
            example("wit/stats.wit").replace("world stats {", "world stats { export notes;\n") + MORE_WIT,
        ),
    ];
    let makers = ["crates/cli/src/commands/build/python.rs", "scripts/setup.d/componentize-py"].map(read);
    let key = Digest::of(format!("{files:?}{makers:?}"));
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("python-{key}"));
    if !kept.exists() {
        let site = Site::new();
        files.iter().for_each(|(name, text)| site.write(name, text));
        let path = installed("componentize-py/bin");
        Ran::of(site.program().arg("build").arg(".").env("PATH", path)).ok();
        let staged = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for file in ["Capsule.toml", "guest.wasm"] {
            fs::copy(site.path(file), staged.path().join(file)).unwrap();
        }
        fs::rename(staged.keep(), &kept).unwrap();
    }
    kept
}

#[test]
fn a_python_component_is_described_gated_and_fresh() {
    let site = Site::new();
    // The compiler is slow in a debug build.
    site.configure("[limits]\ncompileTimeoutMs = 1800000");
    for folder in ["open", "closed", "../outside", "../granted"] {
        site.write(&format!("{folder}/é t.csv"), "\u{feff}ms;name\r\n1;a\r\n;b\r\n2;c\r\n6;d\r\n");
    }
    let (built, granted) = (built(), site.text("../granted"));
    let manifest = fs::read_to_string(built.join("Capsule.toml")).unwrap();
    site.write(
        "../stats/Capsule.toml",
        manifest.replace(r#""cwd://""#, &format!("'cwd://open', '{granted}'")),
    );
    fs::copy(built.join("guest.wasm"), site.path("../stats/guest.wasm")).unwrap();
    site.add("../stats").ok();
    let summarize = descriptor(&site, "summarize");
    assert!(summarize["description"].as_str().unwrap().starts_with("Summarize the numbers"), "{summarize}");
    assert_eq!(summarize["parameters"]["required"], json!(["path", "column"]));
    assert_eq!(descriptor(&site, "remember")["description"], "Add a note, and list them all.");

    let (host, caller) = site.host();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let call = |tool, arguments| {
        let output = runtime.block_on(host.call(&caller, tool, arguments));
        output.map(|output| output.as_str().to_owned()).map_err(|error| error.to_string())
    };
    let summarize =
        |path: &str, column| call("summarize", json!({ "path": path, "column": column, "delimiter": ";" }));
    let summary = json!({ "count": 3, "mean": 3.0, "median": 2.0, "deviation": 7_f64.sqrt() }).to_string();
    for path in [
        "open/é t.csv",
        "./open/é t.csv",
        "/workspace/open/é t.csv",
        &site.text("open/é t.csv"),
        &site.text("../granted/é t.csv"),
    ] {
        assert_eq!(summarize(path, "ms").as_ref(), Ok(&summary), "{path}");
    }
    assert!(summarize("open/é t.csv", "size").unwrap_err().contains("no column 'size'"));
    for (path, audited) in [("closed/é t.csv", "closed/"), ("../outside/é t.csv", "outside/")] {
        let error = summarize(path, "ms").unwrap_err();
        assert!(error.contains("Permission denied") && error.contains("fs_read"), "{path}: {error}");
        site.denied(&["csv-stats", audited]);
    }
    summarize(&site.text("../outside/é t.csv"), "ms").unwrap_err();
    for note in ["first", "second"] {
        assert_eq!(call("remember", json!({ "note": note })), Ok(json!([note]).to_string()));
    }
}

#[test]
fn a_python_build_says_what_it_lacks() {
    let site = Site::new();
    site.write("Capsule.toml", fs::read(repository("examples/csv-stats/Capsule.toml")).unwrap());
    site.capsule(&["build", "."]).fails(&["its world must be in"]);
    site.write("wit/world.wit", "");
    Ran::of(site.program().args(["build", "."]).env("PATH", "")).fails(&["pipx install componentize-py"]);
}
