//! Images, bundles, and the registry that names them.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use capsule_host::policy::Digest;
use serde_json::{Value, json};

use super::packages::run;
use crate::support::guests::installed;
use crate::support::remote::{ImageRegistry, RemoteServers};
use crate::support::shell_server::{expect, source};
use crate::support::site::{Ran, Site};

fn nothing_is_installed(site: &Site) {
    assert!(!site.exists("../state/policy.toml"));
    assert_eq!(site.path("../state/trees").read_dir().into_iter().flatten().count(), 0);
}

#[test]
fn an_image_on_musl_runs_as_the_root_of_its_cell() {
    let site = Site::new();
    let registry = ImageRegistry::start(&site);
    let digest = registry.push_server(&site, "tools/server", &[]);
    let name = format!("oci:{}/tools/server", registry.address);
    let login = site.read("../user/.docker/config.json");
    site.write("../user/.docker/config.json", "{}");
    site.capsule(&["add", &name, "--yes"]).fails(&["docker login"]);
    site.write("../user/.docker/config.json", login);
    site.capsule(&["add", &format!("{name}:absent"), "--yes"]).fails(&["404"]);

    assert!(site.capsule(&["add", &format!("{name}@{digest}"), "--yes"]).ok().stderr.contains(&digest));
    assert_eq!(
        site.capsule(&["call", "look"]).ok().stdout,
        "usual hello none resolves=0 system=0 removed=1 writes=0\n"
    );
    site.write("data/note", "mounted");
    site.capsule(&[
        "add",
        &name,
        "--yes",
        "--mount",
        "./data:/data",
        "--net",
        "api.example.test",
        "--env",
        "GREETING=hi",
        "--",
        "own",
    ])
    .ok();
    let works = || {
        assert!(site.capsule(&["call", "look"]).ok().stdout.starts_with("own hi mounted resolves=1 system=0"))
    };
    works();

    run(&site, "../images", "touch new; tar czf c.tar.gz new");
    let newer = registry.push_server(&site, "tools/server", &["c.tar.gz"]);
    assert!(site.capsule(&["update", "server", "--yes"]).ok().stderr.contains(&newer));
    drop(registry);
    works();
}

#[test]
fn a_damaged_or_hostile_image_installs_nothing_and_leaves_its_folder_nowhere() {
    let site = Site::new();
    let registry = ImageRegistry::start(&site);
    let add = |name: &str| site.capsule(&["add", &format!("oci:{}/{name}", registry.address), "--yes"]);
    let layer = |entries: &str| {
        let script = format!(
            "import tarfile, sys\noutside = sys.argv[1]\nwith tarfile.open('c.tar.gz', 'w:gz') as tar:\n for name, kind, to in [{entries}]:\n  entry = tarfile.TarInfo(name); entry.type, entry.linkname = kind, to; tar.addfile(entry)"
        );
        Ran::of(site.command("python3").current_dir(site.path("../images")).args([
            "-c",
            &script,
            &site.text("../outside"),
        ]))
        .ok();
        registry.push_server(&site, "hostile", &["c.tar.gz"]);
    };
    for (entries, cause) in [
        ("('../../../escaped', b'0', '')", "leads out"),
        ("('link', b'1', outside + '/canary')", "No such file"),
    ] {
        layer(entries);
        add("hostile").fails(&[cause]);
        nothing_is_installed(&site);
    }

    registry.push_server(&site, "damaged", &[]);
    let digest = Digest::of(std::fs::read(site.path("../images/b.tar.gz")).unwrap()).to_string();
    let blob = format!("../images/docker/registry/v2/blobs/sha256/{}/{digest}/data", &digest[..2]);
    let whole = std::fs::read(site.path(&blob)).unwrap();
    for damaged in [whole.iter().map(|byte| !byte).collect(), whole[..20].to_vec()] {
        site.write(&blob, damaged);
        add("damaged").fails(&["digest"]);
        nothing_is_installed(&site);
    }
    site.write(&blob, whole);

    // A symlink to the host's folder leads to the image's own of that name.
    layer(
        "(outside + '/own', b'0', ''), ('out', b'2', outside), ('out/new', b'0', ''), ('out/.wh.canary', b'0', ''), ('etc', b'2', outside)",
    );
    add("hostile").ok();
    assert_eq!(
        (site.read("../outside/canary"), site.path("../outside").read_dir().unwrap().count()),
        ("canary".into(), 1)
    );
}

#[test]
fn a_component_comes_from_an_oci_registry() {
    let site = Site::new();
    let registry = ImageRegistry::start(&site);
    let component = "(component (core module $m (func (export \"f\") (result i32) i32.const 42)) (core instance $i (instantiate $m))
        (func (export \"answer\") (result u32) (canon lift (core func $i \"f\"))))";
    site.write("../images/answer.wasm", wat::parse_str(component).unwrap());
    registry.push(&site, "answers", "application/vnd.wasm.config.v0+json", "{}", &["answer.wasm"]);
    site.capsule(&["add", &format!("oci:{}/answers", registry.address), "--yes"]).ok();
    assert!(site.capsule(&["call", "answer"]).ok().stdout.contains("42"));
}

/// Packs a bundle of the shell server with the official tool, at `../notes.mcpb`.
fn bundle(site: &Site) {
    let asked =
        |kind: &str| json!({ "type": kind, "title": "A title", "description": "Words", "required": true });
    let (mut folders, mut key, mut size, mut extra) =
        (asked("directory"), asked("string"), asked("number"), asked("string"));
    (folders["multiple"], key["sensitive"], size["default"], extra["required"]) =
        (true.into(), true.into(), 5.into(), false.into());
    let env = json!({ "API_KEY": "${user_config.key}", "SIZE": "${user_config.size}", "EXTRA": "${user_config.extra}", "OWN": "${__dirname}/own" });
    let config = json!({ "command": "node", "args": ["${__dirname}/server/shell.mjs", "--in=${user_config.folders}"], "env": env });
    let manifest = json!({
        "manifest_version": "0.3", "name": "shell", "version": "1.0.0", "description": "Runs commands", "author": { "name": "Tests" },
        "server": { "type": "node", "entry_point": "server/shell.mjs", "mcp_config": config },
        "user_config": { "folders": folders, "key": key, "size": size, "extra": extra },
    });
    site.write("../bundle/manifest.json", manifest.to_string());
    site.write("../bundle/server/shell.mjs", source("mjs"));
    site.write("../bundle/own", "carried");
    Ran::of(site.command(installed("remote-servers/node_modules/.bin/mcpb")).args([
        "pack",
        "../bundle",
        "../notes.mcpb",
    ]))
    .ok();
    site.write("../one/file", "one");
    site.write("../two/file", "two");
}

#[test]
fn a_bundles_questions_become_settings_secrets_and_grants() {
    let site = Site::new();
    bundle(&site);
    let add = |flags: &[&str]| {
        Ran::of(
            site.program()
                .env("API_KEY", "made-up")
                .args(["add", "../notes.mcpb", "--yes", "--secrets-from-env"])
                .args(flags),
        )
    };
    add(&[]).fails(&["--config folders=VALUE"]);
    let folders = ["--config", "folders=../one", "--config", "folders=../two"];
    add(&folders).fails(&["--secret API_KEY=HOST"]);
    let flags = [&folders[..], &["--secret", "API_KEY=api.example.test"]].concat();
    add(&[&flags[..], &["--config", "typo=1"]].concat()).fails(&["nothing called `typo`"]);
    add(&flags).ok();
    let [one, two, canary] = ["../one", "../two", "../outside/canary"].map(|path| site.text(path));
    expect(
        &site,
        &[
            ("echo $ARGUMENTS", Some(&format!("--in={one} --in={two}"))),
            (
                "echo $SIZE ${EXTRA-unset} $(cat $OWN) $API_KEY",
                Some("5 unset carried capsule-secret-API_KEY-placeholder"),
            ),
            (&format!("cp '{one}/file' '{two}/copy' && cat '{two}/copy'"), Some("one")),
            (&format!("cat '{canary}'"), None),
        ],
    );
}

#[test]
fn a_cut_off_or_hostile_bundle_installs_nothing() {
    let site = Site::new();
    bundle(&site);
    let add = |file: &str| {
        site.capsule(&["add", file, "--yes", "--config", "folders=../one", "--reveal", "API_KEY"])
    };
    let append = |code: &str| {
        run(
            &site,
            "../",
            &format!(
                "cp notes.mcpb bad.mcpb; python3 -c \"import zipfile; zip = zipfile.ZipFile('bad.mcpb', 'a'); {code}; zip.close()\""
            ),
        )
    };
    append("zip.writestr('../../../../outside/escaped', '')");
    add("../bad.mcpb").fails(&["leads out"]);
    append("zip.writestr('large', ''); zip.getinfo('large').file_size = 5 << 30");
    add("../bad.mcpb").fails(&["4 GiB"]);
    run(&site, "../", "head -c 300 notes.mcpb >bad.mcpb");
    add("../bad.mcpb").fails(&["not a whole zip file"]);
    nothing_is_installed(&site);
    add("../notes.mcpb").ok();
}

/// A mock of the registry's API, written after its OpenAPI file. `servers` is given its address, and it has one on each page.
fn mock_registry(site: &Site, servers: impl FnOnce(&str) -> Vec<Value>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    site.configure(&format!("[settings]\nregistryUrl = '{address}'"));
    let (servers, bundle) = (servers(&address), std::fs::read(site.path("../notes.mcpb")).unwrap());
    let answer = move |url: &url::Url| {
        let parameter =
            |name: &str| url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned());
        let response = |server: &Value| json!({ "server": server, "_meta": {} });
        let name = |server: &Value| server["name"].as_str().unwrap().to_owned();
        let json = match url.path() {
            "/notes.mcpb" => return Some(bundle.clone()),
            "/v0.1/servers" => {
                let found: Vec<_> = servers
                    .iter()
                    .filter(|server| name(server).contains(&parameter("search").unwrap()))
                    .collect();
                let index = parameter("cursor").map_or(0, |cursor| cursor.parse().unwrap());
                let next = found.get(index + 1).map(|_| (index + 1).to_string());
                json!({ "servers": Vec::from_iter(found.get(index).map(|server| response(server))), "metadata": { "nextCursor": next } })
            }
            path => response(servers.iter().find(|server| {
                path == format!("/v0.1/servers/{}/versions/latest", name(server).replace('/', "%2F"))
            })?),
        };
        Some(json.to_string().into_bytes())
    };
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let body = answer(&format!("{address}{}", head[0].split(' ').nth(1).unwrap()).parse().unwrap());
            let status = if body.is_some() { 200 } else { 404 };
            _ = stream.write_all(
                &[format!("HTTP/1.0 {status} \r\n\r\n").into_bytes(), body.unwrap_or_default()].concat(),
            );
        }
    });
}

#[test]
fn the_registry_is_searched_and_its_entries_are_added() {
    let site = Site::new();
    bundle(&site);
    let (servers, images) = (RemoteServers::start(&site), ImageRegistry::start(&site));
    images.push_server(&site, "server", &[]);
    let digest = Digest::of(std::fs::read(site.path("../notes.mcpb")).unwrap());
    mock_registry(&site, |address| {
        let token = json!({ "name": "Authorization", "value": "Bearer {token}", "isRequired": true, "variables": { "token": { "isSecret": true } } });
        let package = |kind: &str, identifier: String| json!({ "registryType": kind, "identifier": identifier, "transport": { "type": "stdio" } });
        let (mut image, mut bundle) = (
            package("oci", format!("{}/server:latest", images.address)),
            package("mcpb", format!("{address}/notes.mcpb")),
        );
        image["environmentVariables"] =
            json!([{ "name": "GREETING", "isRequired": true }, { "name": "OPTIONAL", "isSecret": true }]);
        image["packageArguments"] = json!([{ "type": "named", "name": "--mode", "default": "fast" }]);
        let mut forged = bundle.clone();
        (bundle["fileSha256"], forged["fileSha256"]) =
            (digest.to_string().into(), Digest::of("other").to_string().into());
        let remotes =
            json!([{ "type": "streamable-http", "url": servers.url("header"), "headers": [token] }]);
        [("git-remote", "remotes", remotes), ("git-image", "packages", json!([image])), ("bundle", "packages", json!([bundle])), ("forged", "packages", json!([forged]))]
            .map(|(name, key, value)| json!({ "name": format!("test.example/{name}"), "description": "Words\u{1b}[2J", "version": "1", key: value }))
            .into()
    });
    let found = site.capsule(&["search", "git"]).ok().stdout;
    for source in ["git", "registry:test.example/git-remote", "registry:test.example/git-image"] {
        assert!(found.lines().any(|line| line == source) && !found.contains('\u{1b}'), "{found}");
    }

    let add = |name: &str, flags: &[&str]| {
        let mut add = site.program();
        Ran::of(
            add.env("TOKEN", "made-up-token")
                .args(["add", &format!("registry:test.example/{name}"), "--yes", "--secrets-from-env"])
                .args(flags),
        )
    };
    add("absent", &[]).fails(&["404"]);
    add("forged", &[]).fails(&["does not have the digest"]);
    add(
        "git-remote",
        &["--allow-private", &servers.address, "--secret", &format!("TOKEN={}", servers.address)],
    )
    .ok();
    assert_eq!(site.capsule(&["call", "echo_header", "text=a"]).ok().stdout, "a\n");
    add("git-image", &[]).fails(&["--config GREETING=VALUE"]);
    add("git-image", &["--config", "GREETING=hi", "--allow-fetch", &images.address]).ok();
    assert!(site.capsule(&["call", "look"]).ok().stdout.starts_with("fast hi"));
    add("bundle", &["--config", "folders=../one", "--reveal", "API_KEY"]).ok();
}
