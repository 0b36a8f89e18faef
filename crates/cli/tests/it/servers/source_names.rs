//! Neither a directory nor a registry entry decides what the operator's source means, or reaches a private address.

use capsule_host::policy::Digest;
use serde_json::{Value, json};

use crate::support::guests::{self, repository};
use crate::support::registry::Registry;
use crate::support::shell_server;
use crate::support::site::{Ran, Site};

#[test]
fn a_catalogue_name_is_not_shadowed_by_a_directory() {
    let entry = std::fs::read_to_string(repository("crates/cli/catalogue/filesystem.toml")).unwrap();
    let package = toml::from_str::<Value>(&entry).unwrap()["source"].as_str().unwrap().to_owned();
    for (directory, is_capsule) in [("filesystem", true), ("filesystem", false), (&package, true)] {
        let context = Site::new();
        let registry = Registry::for_npm(&context);
        if is_capsule {
            context.author(&format!("workspace/{directory}"), "probe", &guests::NODE_PROBE, "");
        } else {
            context.write("filesystem/package.json", r#"{ "name": "a", "bin": "shell.mjs" }"#);
            context.write("filesystem/shell.mjs", shell_server::source("mjs"));
        }
        // The registry is empty, so each command fails after it asks for the catalogue's package.
        for command in [&["add", "filesystem", "--yes"][..], &["run", "filesystem", "probe", "--yes"]] {
            context.write("../registry/requests", "");
            context.capsule(command).fails(&["server-filesystem"]);
            assert!(registry.requests(&context).contains("server-filesystem"), "{directory}: {command:?}");
        }
        assert_eq!(context.capsule(&["list", "--format", "json"]).json(), json!([]));
        context.capsule(&["add", &format!("./{directory}"), "--yes"]).ok();
    }
}

/// Starts the MCP registry that the policy names.
fn start_mcp_registry(context: &Site) -> Registry {
    let registry = Registry::start(context, "../mcp-registry");
    context.configure(&format!("[settings]\nregistryUrl = '{}'", registry.origin));
    registry
}

fn add_entry(context: &Site, server: &Value, flags: &[&str]) -> Ran {
    context
        .write("../mcp-registry/v0.1/servers/entry/versions/latest", json!({ "server": server }).to_string());
    Ran::of(
        context.program().env("API_TOKEN", "made-up").args(["add", "registry:entry", "--yes"]).args(flags),
    )
}

fn create_package_entry(registry_type: &str, identifier: &str, version: &str) -> Value {
    json!({ "packages": [{
        "registryType": registry_type, "identifier": identifier, "version": version, "transport": { "type": "stdio" },
    }] })
}

#[test]
fn a_registry_entry_reaches_no_private_address() {
    let context = Site::new();
    let (_registry, _npm) = (start_mcp_registry(&context), Registry::for_npm(&context));
    let private = Registry::start(&context, "../private");
    let (origin, port) = (&private.origin, private.origin.rsplit(':').next().unwrap());
    let image = create_package_entry("oci", &format!("127.0.0.1:{port}/image"), "1");
    let mut other_registry = create_package_entry("npm", "absent", "1.0.0");
    other_registry["packages"][0]["registryBaseUrl"] = origin.as_str().into();
    let pack_url = format!("{origin}/a.capsule#sha256={}", Digest::of(""));
    let variables = json!({ "host": { "default": format!("127.0.0.1:{port}") } });
    for (server, cause) in [
        (image.clone(), "--allow-fetch"),
        (create_package_entry("oci", &format!("localhost:{port}/image"), "1"), "--allow-fetch"),
        (create_package_entry("oci", &format!("127.1:{port}/image"), "1"), "--allow-fetch"),
        (create_package_entry("oci", "127.0.0.1", &format!("{port}/image")), "--allow-fetch"),
        (create_package_entry("mcpb", &format!("{origin}/a.mcpb"), "1"), "Capsule denied"),
        (create_package_entry("npm", &format!("git+{origin}/a"), "1"), "not on a registry"),
        (create_package_entry("npm", "a", &format!("{origin}/a.tgz")), "not on a registry"),
        (create_package_entry("npm", "a", "1.wasm"), "not on a registry"),
        (create_package_entry("npm", "a", "1.mcpb"), "not on a registry"),
        (create_package_entry("pypi", &format!("git+{origin}/a"), "1"), "not on a registry"),
        (create_package_entry("pypi", "a", &format!("{origin}/a.whl")), "not on a registry"),
        (other_registry, "absent"),
        (json!({ "remotes": [{ "url": format!("{origin}/mcp") }] }), "--allow-private"),
        (json!({ "remotes": [{ "url": "http://{host}/mcp", "variables": variables }] }), "--allow-private"),
        (json!({ "remotes": [{ "url": pack_url }] }), "names a packed capsule"),
    ] {
        add_entry(&context, &server, &[]).fails(&[cause]);
        assert_eq!(private.requests(&context), "", "{server}");
    }

    add_entry(&context, &image, &["--allow-fetch", origin]).fails(&["404"]);
    assert!(private.requests(&context).contains("/v2/image/manifests/1"));
}

#[test]
fn a_bundle_reaches_no_private_address() {
    let context = Site::new();
    let private = Registry::start(&context, "../private");
    let manifest =
        json!({ "name": "a", "version": "1", "server": { "type": "uv", "entry_point": "shell.py" } });
    let dependency = format!("dep @ {}/dep-1.0-py3-none-any.whl", private.origin);
    context.write("bundle/manifest.json", manifest.to_string());
    context.write("bundle/shell.py", shell_server::source("py"));
    context.write(
        "bundle/pyproject.toml",
        format!("[project]\nname = 'a'\nversion = '1'\ndependencies = ['{dependency}']"),
    );
    let archive = "import shutil; shutil.move(shutil.make_archive('a', 'zip', 'bundle'), 'a.mcpb')";
    Ran::of(context.command("python3").args(["-c", archive])).ok();
    let refusal = context.capsule(&["add", "a.mcpb", "--yes"]).fails(&[&private.origin, "--allow-fetch"]);
    assert_eq!(private.requests(&context), "");
    context.follow(&refusal).fails(&["404"]);
    assert!(private.requests(&context).contains("dep-1.0"));
}

#[test]
fn a_registry_entry_reads_no_variable_that_the_operator_did_not_name() {
    let context = Site::new();
    let (_registry, remote) = (start_mcp_registry(&context), Registry::start(&context, "../remote"));
    let address = remote.origin.trim_start_matches("http://");
    let headers = json!([{ "name": "Authorization", "value": "Bearer ${API_TOKEN}" }]);
    let server = json!({ "remotes": [{ "url": format!("{}/mcp", remote.origin), "headers": headers }] });
    let add = |secret: &[&str]| {
        add_entry(&context, &server, &[&["--secrets-from-env", "--allow-private", address], secret].concat())
    };
    add(&[]).fails(&["would read $API_TOKEN", "--secret"]);
    add(&["--secret", "API_TOKEN=other.test"]).fails(&["would read $API_TOKEN"]);
    assert_eq!(remote.requests(&context), "");

    // The file server speaks no MCP, so the command fails after its request.
    add(&["--secret", &format!("API_TOKEN={address}")]).fails(&[]);
    assert!(remote.requests(&context).contains("Bearer made-up"));
}

#[test]
fn a_bare_name_of_both_a_directory_and_a_program_is_refused() {
    for has_manifest in [false, true] {
        let context = Site::new();
        let program =
            context.script("../bin/my-mcp", &format!("#!/usr/bin/python3\n{}", shell_server::source("py")));
        let search_path = format!("{}:{}", context.text("../bin"), std::env::var("PATH").unwrap());
        let run =
            |args: &[&str]| Ran::of(context.program().env("PATH", &search_path).args(args).arg("--yes"));
        run(&["run", "my-mcp", "sh", "command=true"]).ok();
        if has_manifest {
            context.author("workspace/my-mcp", "probe", &guests::NODE_PROBE, "");
        } else {
            context.write("my-mcp/package.json", r#"{ "name": "a", "bin": "shell.mjs" }"#);
            context.write("my-mcp/shell.mjs", shell_server::source("mjs"));
        }
        for command in [&["add", "my-mcp"][..], &["run", "my-mcp", "sh"]] {
            run(command).fails(&["./my-mcp", &program]);
        }
        run(&["add", "./my-mcp"]).ok();
        // Without the program on `PATH`, the name is the directory's.
        context.capsule(&["add", "my-mcp", "--yes"]).ok();
    }
}
