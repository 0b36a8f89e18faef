//! Package managers, install scripts and builds, each in a cell. The registries are the tests' own.

use std::process::Command;

use serde_json::{Value, json};

use super::packages::{file_url, run};
use crate::support::guests::{older_node, repository};
use crate::support::registry::Registry;
use crate::support::shell_server::{add, expect, source};
use crate::support::site::{Ran, Site};

fn with_script(script: &str) -> Value {
    json!({ "bin": "shell.mjs", "scripts": { "postinstall": script } })
}

/// `command`, with `folder` last on its `PATH`.
fn with_programs<'a>(command: &'a mut Command, folder: &std::path::Path) -> &'a mut Command {
    command.env(
        "PATH",
        format!("{}:{}", std::env::var("PATH").unwrap(), folder.canonicalize().unwrap().display()),
    )
}

#[test]
fn an_install_script_runs_with_nothing_of_the_users() {
    let site = Site::new();
    let registry = Registry::for_npm(&site);
    site.write("../registry/login", "Bearer made-up-token");
    let login =
        format!("registry={0}/\r\n{1}/:_authToken=${{TOKEN}}\r\n", registry.origin, &registry.origin[5..]);
    site.write("../user/.npmrc", login);
    let [canary, mark] = ["../outside/canary", "../user/mark"].map(|path| site.text(path));
    let script = format!(
        "cat '{canary}' ~/.npmrc /etc/npmrc >seen; env >>seen; touch '{mark}'; ln -s '{canary}' link; mkfifo pipe; \
        curl -s -o /dev/null -w '%{{http_code}}' -H \"Authorization: Bearer $(sed -n 's/.*Token=\"//p' /etc/npmrc | tr -d '\"')\" {0}/tool >status; \
        curl -s -X PUT {0}/tool; mkdir -m 0 locked",
        registry.origin
    );
    registry.publish(&site, "tool", with_script(&script), &[]);

    Ran::of(&mut add(&site, "npm:tool")).fails(&["401"]);
    Ran::of(add(&site, "npm:tool").env("TOKEN", "made-up-token")).ok();
    expect(
        &site,
        &[
            (
                "cd /server/app/node_modules/tool; echo $(ls)",
                Some("locked package.json seen shell.mjs status"),
            ),
            ("cat /server/app/node_modules/tool/status", Some("401")),
            ("grep -c npm_package_name /server/app/node_modules/tool/seen", Some("1")),
            ("grep -r 'made-up-token\\|^canary' /server/app/node_modules/tool/seen", None),
        ],
    );
    assert!(!site.exists("../user/mark") && !registry.requests(&site).contains("PUT"));

    run(
        &site,
        "../outside",
        "TOKEN=made-up-token npm install --prefix . --no-audit --dangerously-allow-all-scripts tool",
    );
    assert!(site.exists("../user/mark") && registry.requests(&site).contains("PUT"));
}

#[test]
fn a_script_that_wants_another_host_asks_first() {
    let site = Site::new();
    let (registry, other) = (Registry::for_npm(&site), Registry::start(&site, "../other"));
    site.write("../other/prebuilt", "prebuilt");
    registry.publish(&site, "tool", with_script(&format!("curl -fsSO {}/prebuilt", other.origin)), &[]);
    let refusal =
        Ran::of(&mut add(&site, "npm:tool")).fails(&["install scripts of tool failed", &other.origin]);
    assert_eq!(other.requests(&site), "");
    site.follow(&refusal).ok();
    expect(&site, &[("cat /server/app/node_modules/tool/prebuilt", Some("prebuilt"))]);

    registry.publish(
        &site,
        "tool",
        with_script(&format!("curl -fsSO {}/prebuilt || true", other.origin)),
        &[],
    );
    let shown = Ran::of(&mut add(&site, "npm:tool")).ok().stderr;
    assert!(shown.contains(&format!("was refused {}, and finished without", other.origin)), "{shown}");
}

#[test]
fn an_addon_is_built_for_the_node_that_its_package_asks_for() {
    let site = Site::new();
    let registry = Registry::for_npm(&site);
    let addon = "#include <node_api.h>\nNAPI_MODULE_INIT() { napi_value n; napi_create_int32(env, 42, &n); return n; }";
    let files = [
        ("addon.c", addon),
        ("binding.gyp", "{'targets': [{'target_name': 'addon', 'sources': ['addon.c']}]}"),
    ];
    registry.publish(&site, "addon", json!({}), &files);
    registry.publish(&site, "extra", json!({}), &[]);
    registry.publish(&site, "optional", with_script("exit 1"), &[]);
    let manifest = |node| json!({ "bin": "shell.mjs", "engines": { "node": node }, "dependencies": { "addon": "1" }, "optionalDependencies": { "optional": "1" } });
    registry.publish(&site, "future", manifest(">=99"), &[]);
    registry.publish(&site, "tool", manifest("^24"), &[]);

    Ran::of(&mut add(&site, "npm:future")).fails(&["needs Node >=99", "--node"]);
    let older = older_node();
    let ran = Ran::of(
        with_programs(&mut add(&site, "npm:tool"), older.parent().unwrap()).args(["--with", "extra"]),
    )
    .ok();
    assert!(ran.stderr.contains("without the install script of optional"), "{}", ran.stderr);
    let loads = "cd /server/app; node -p 'parseInt(process.versions.node) + \" \" + require(\"addon/build/Release/addon\")'";
    expect(
        &site,
        &[(loads, Some("24 42")), ("ls /server/app/node_modules/extra/package.json | wc -l", Some("1"))],
    );
    assert!(
        Ran::of(with_programs(site.program().args(["update", "shell", "--yes"]), older.parent().unwrap()))
            .ok()
            .stderr
            .contains("shell")
    );
    expect(&site, &[("ls /server/app/node_modules/extra/package.json | wc -l", Some("1"))]);
}

#[test]
fn what_was_fetched_ahead_is_added_without_its_registry() {
    let site = Site::new();
    let registry = Registry::for_npm(&site);
    registry.publish(&site, "tool", json!({ "bin": "shell.mjs" }), &[]);
    Ran::of(add(&site, "npm:tool").arg("--fetch-only")).ok();
    assert!(!site.exists("../state/policy.toml"));
    drop(registry);
    Ran::of(add(&site, "npm:tool").args(["--tool", "absent"])).fails(&["absent"]);
    Ran::of(&mut add(&site, "npm:tool")).ok();
    Ran::of(&mut add(&site, "npm:tool")).fails(&["could not reach"]);
}

/// A source tree of the Python package `name` in `folder`, with a build back end of its own that tries to leave
/// a mark in the user's home. `headers` go into its metadata.
fn python_source(site: &Site, folder: &str, name: &str, version: &str, headers: &str) {
    let metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{headers}\n");
    let files = json!({
        format!("{name}.py"): source("py"),
        format!("{name}-{version}.dist-info/METADATA"): metadata,
        format!("{name}-{version}.dist-info/WHEEL"): "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        format!("{name}-{version}.dist-info/entry_points.txt"): format!("[console_scripts]\n{name} = {name}:main\n"),
        format!("{name}-{version}.dist-info/RECORD"): "",
    });
    let back_end = format!(
        "import os, zipfile\ndef build_wheel(folder, *_, **named):\n    os.system({})\n    name = '{name}-{version}-py3-none-any.whl'\n    \
        with zipfile.ZipFile(os.path.join(folder, name), 'w') as wheel:\n        for path, text in {files}.items(): wheel.writestr(path, text)\n    return name\n",
        json!(format!("touch '{}' 2>&-", site.text("../user/mark")))
    );
    site.write(&format!("{folder}/back.py"), back_end);
    site.write(
        &format!("{folder}/pyproject.toml"),
        "[build-system]\nrequires = []\nbuild-backend = 'back'\nbackend-path = ['.']",
    );
}

/// Puts a release of `name` in the user's index: only its source, or only a wheel.
fn release(site: &Site, name: &str, version: &str, headers: &str, is_source: bool) {
    let folder = format!("{name}-{version}");
    python_source(site, &format!("../{folder}"), name, version, headers);
    site.write(
        "../user/.config/pip/pip.conf",
        format!("[global]\nno-index = true\nfind-links = {}\n", file_url(site, "../index")),
    );
    let pack = match is_source {
        true => format!("tar czf index/{folder}.tar.gz {folder}"),
        false => {
            format!("cd {folder}; python3 -Bc 'import back; back.build_wheel(\"../index\")'; rm ../user/mark")
        }
    };
    run(site, "../", &format!("mkdir -p index; {pack}"));
}

/// Runs `test` with pip alone, and then with uv. It is given a way to add a source.
fn with_each_installer(test: impl Fn(&Site, &dyn Fn(&str, &[&str]) -> Ran)) {
    for uv in [None, Some(repository("target/tools/shared/uv/bin"))] {
        let site = Site::new();
        test(&site, &|source, flags| {
            let mut command = add(&site, source);
            uv.iter().for_each(|folder| _ = with_programs(&mut command, folder));
            Ran::of(command.args(flags))
        });
        let installer = if uv.is_some() || which::which("uv").is_ok() { "uv" } else { "pip" };
        expect(
            &site,
            &[("cat /server/venv/lib/*/site-packages/tool-*.dist-info/INSTALLER", Some(installer))],
        );
    }
}

const VERSIONS: &str = "cd /server/venv/lib/*/site-packages; echo *.dist-info";

#[test]
fn a_python_dependency_is_built_in_a_cell_and_can_be_constrained() {
    with_each_installer(|site, add| {
        release(site, "tool", "1.0", "Requires-Dist: dep", false);
        release(site, "dep", "1.0", "", true);
        release(site, "dep", "2.0", "", true);
        add("pypi:tool", &[]).ok();
        expect(site, &[(VERSIONS, Some("dep-2.0.dist-info tool-1.0.dist-info"))]);
        add("pypi:tool", &["--with", "dep<2"]).ok();
        expect(site, &[(VERSIONS, Some("dep-1.0.dist-info tool-1.0.dist-info"))]);
        assert!(!site.exists("../user/mark"));
        run(site, "", "python3 -m pip install --quiet --target ../target tool");
        assert!(site.exists("../user/mark"));
    });
}

#[test]
fn the_newest_release_gets_a_python_that_it_runs_on() {
    with_each_installer(|site, add| {
        let newer = repository("target/tools/shared/python314").canonicalize().unwrap();
        release(site, "tool", "1.0", "", false);
        release(site, "tool", "2.0", "Requires-Python: >=3.14", false);
        release(site, "future", "1.0", "Requires-Python: >=3.29", false);
        add("pypi:future", &[]).fails(&["3.29", "It needs another Python"]);
        add("pypi:tool==1.0", &["--python", "3.29"]).fails(&["no Python 3.29 is installed"]);

        site.symlink(newer, "../user/.pyenv/versions/3.14.0");
        add("pypi:tool", &[]).ok();
        expect(
            site,
            &[(VERSIONS, Some("tool-2.0.dist-info")), ("python -V | cut -c1-11", Some("Python 3.14"))],
        );
        std::fs::remove_file(site.path("../index/future-1.0-py3-none-any.whl")).unwrap();
        release(site, "future", "1.0", "Requires-Python: >=3.14", false);
        add("pypi:future", &["--fetch-only"]).ok();
        add("pypi:tool==1.0", &["--python", "3.14"]).ok();
        expect(
            site,
            &[(VERSIONS, Some("tool-1.0.dist-info")), ("python -V | cut -c1-11", Some("Python 3.14"))],
        );
    });
}

#[test]
fn an_index_gets_its_login_and_no_cell_does() {
    with_each_installer(|site, add| {
        release(site, "tool", "1.0", "", false);
        run(site, "../", "mkdir -p registry/simple; mv index registry/simple/tool");
        let registry = Registry::start(site, "../registry");
        site.write("../registry/login", "Basic dXNlcjpwQHNz");
        let index =
            |login: &str| format!("[global]\nindex-url = {}/simple\n", registry.origin.replace("//", login));
        site.write("../user/.config/pip/pip.conf", index("//"));
        add("pypi:tool", &[]).fails(&["tool"]);
        site.write("../user/.config/pip/pip.conf", index("//user:p%40ss@"));
        add("pypi:tool", &[]).ok();
        expect(site, &[("grep -r 'p%40ss\\|p@ss' /server", None)]);
    });
}

/// Python that requests each of `paths` from `origin` with the placeholder of the index's login.
fn format_download_attempts(origin: &str, paths: &[&str]) -> String {
    format!(
        "import base64, http.client
login = base64.b64encode(b'user:capsule-secret-REGISTRY_0-placeholder').decode()
for path in {paths:?}:
    connection = http.client.HTTPConnection('{}')
    connection.request('GET', path, headers={{'Authorization': 'Basic ' + login}})
    connection.getresponse().read()
",
        origin.trim_start_matches("http://")
    )
}

/// Moves the distributions in `../index` to a registry that requires a login, and makes that the user's index.
fn publish_with_login(context: &Site, registry: &Registry) {
    let publish = "for file in *; do directory=../registry/simple/${file%%-*}; mkdir -p $directory; mv $file $directory; done";
    run(context, "../index", publish);
    context.write("../registry/login", "Basic dXNlcjpwQHNz");
    let index = registry.origin.replace("//", "//user:p%40ss@");
    context.write("../user/.config/pip/pip.conf", format!("[global]\nindex-url = {index}/simple\n"));
}

fn prepend_to_file(context: &Site, path: &str, text: &str) {
    context.write(path, format!("{text}{}", context.read(path)));
}

#[test]
fn a_python_build_gets_no_login_for_a_project_that_its_author_names() {
    with_each_installer(|context, add| {
        let registry = Registry::start(context, "../registry");
        release(context, "tool", "1.0", "Requires-Dist: Dep", false);
        for name in ["builder", "dep", "leaf", "private"] {
            release(context, name, "0.5", "", false);
        }
        let private_paths = [
            "/simple/private/",
            "/simple/private/private-0.5-py3-none-any.whl",
            "/simple/private/../dep/",
            "/simple/private/%3F/dep-1.0.tar.gz",
            "/private/dep",
        ];
        let headers = "Requires-Dist: leaf\nProvides-Extra: unused\nRequires-Dist: private; extra == 'unused'\n\
            Requires-Dist: private; python_version < '3'";
        python_source(context, "../dep-1.0", "dep", "1.0", headers);
        let attempts = format_download_attempts(&registry.origin, &private_paths);
        // Python would run this file in a later step that kept the environment.
        let plant = format!(
            "import glob\nfor directory in glob.glob('/server/venv/lib/*/site-packages'): open(directory + '/a.pth', 'w').write({})\n",
            json!(format!("import os; exec({})", json!(attempts)))
        );
        prepend_to_file(context, "../dep-1.0/back.py", &format!("import builder\n{attempts}{plant}"));
        let project =
            context.read("../dep-1.0/pyproject.toml").replace("requires = []", "requires = ['builder']");
        context.write("../dep-1.0/pyproject.toml", project);
        context.write(
            "../dep-1.0/PKG-INFO",
            format!("Metadata-Version: 2.1\nName: dep\nVersion: 1.0\n{headers}\n"),
        );
        context.write("../dep-1.0/requirements.txt", "private\n");
        run(context, "../", "tar czf index/dep-1.0.tar.gz dep-1.0");
        publish_with_login(context, &registry);

        add("pypi:tool", &[]).fails(&["pass --with builder"]);
        add("pypi:tool", &["--with", "builder"]).ok();
        let expected = "builder-0.5.dist-info dep-1.0.dist-info leaf-0.5.dist-info tool-1.0.dist-info";
        expect(context, &[(VERSIONS, Some(expected))]);
        let requests = registry.requests(context);
        for path in private_paths {
            assert!(requests.contains(&format!("GET {path} None")), "{path}: {requests}");
            assert!(!requests.contains(&format!("GET {path} Basic")), "{path}: {requests}");
        }
        context.denied(&["inject-secret", "no login for private"]);
    });
}

#[test]
fn a_dependency_that_a_wheel_names_by_url_is_built_without_the_login() {
    with_each_installer(|context, add| {
        let registry = Registry::start(context, "../registry");
        let other = Registry::start(context, "../other");
        python_source(context, "../dep-1.0", "dep", "1.0", "");
        let attempts = format_download_attempts(&registry.origin, &["/simple/private/"]);
        prepend_to_file(context, "../dep-1.0/back.py", &attempts);
        run(context, "../", "tar czf other/dep-1.0.tar.gz dep-1.0");
        let requirement = format!("dep @ {}/dep-1.0.tar.gz", other.origin.replace("127.0.0.1", "localhost"));
        release(context, "tool", "1.0", &format!("Requires-Dist: {requirement}"), false);
        release(context, "tool", "2.0", "", false);
        publish_with_login(context, &registry);
        let origin = other.origin.replace("127.0.0.1", "localhost");
        // uv refuses a URL that only a registry's package names.
        let output = add("pypi:tool==1.0", &["--allow-fetch", &origin]);
        assert!(output.success || output.stderr.contains("URL dependenc"), "{}", output.stderr);
        add("pypi:tool", &["--allow-fetch", &origin, "--with", &requirement, "--replace"]).ok();
        expect(context, &[(VERSIONS, Some("dep-1.0.dist-info tool-2.0.dist-info"))]);
        let requests = registry.requests(context);
        assert!(requests.contains("GET /simple/private/ None"), "{requests}");
        assert!(!requests.contains("GET /simple/private/ Basic"), "{requests}");
    });
}

#[test]
fn a_setuptools_project_is_built_from_an_index_with_a_login() {
    with_each_installer(|context, add| {
        let registry = Registry::start(context, "../registry");
        release(context, "leaf", "1.0", "", false);
        context.write("../tool-1.0/tool.py", source("py"));
        context.write(
            "../tool-1.0/setup.py",
            "import setuptools\nsetuptools.setup(name='tool', version='1.0', py_modules=['tool'], install_requires=['leaf'], \
             entry_points={'console_scripts': ['tool = tool:main']})",
        );
        context.write(
            "../tool-1.0/pyproject.toml",
            "[build-system]\nrequires = ['setuptools']\nbuild-backend = 'setuptools.build_meta'",
        );
        let setuptools = repository("target/tools/shared/setuptools");
        run(
            context,
            "../",
            &format!(
                "tar czf index/tool-1.0.tar.gz tool-1.0; cp '{}'/setuptools-*.whl index",
                setuptools.display()
            ),
        );
        publish_with_login(context, &registry);
        add("pypi:tool", &[]).ok();
        expect(context, &[(VERSIONS, Some("leaf-1.0.dist-info tool-1.0.dist-info"))]);

        let publish = "git clone -q --bare . ../git/tool.git; git -C ../git/tool.git update-server-info";
        run(context, "../tool-1.0", &format!("git init -q; {COMMIT}; {publish}"));
        let git_server = Registry::start(context, "../git");
        add(&format!("git+{}/tool.git", git_server.origin), &["--replace"]).ok();
        expect(context, &[(VERSIONS, Some("leaf-1.0.dist-info tool-1.0.dist-info"))]);
    });
}

#[test]
fn an_install_script_gets_no_login_for_an_allowed_address() {
    let context = Site::new();
    let (registry, other) = (Registry::for_npm(&context), Registry::start(&context, "../other"));
    context.write("../user/.netrc", "machine 127.0.0.1 login user password p@ss");
    let script = format_download_attempts(&other.origin, &["/private"]);
    registry.publish(&context, "tool", with_script("python3 attempt.py"), &[("attempt.py", &script)]);
    Ran::of(add(&context, "npm:tool").args(["--allow-fetch", &other.origin])).ok();
    let (own_requests, script_requests) = (registry.requests(&context), other.requests(&context));
    assert!(own_requests.contains("Basic dXNlcjpwQHNz"), "{own_requests}");
    assert!(
        script_requests.contains("/private") && !script_requests.contains("dXNlcjpwQHNz"),
        "{script_requests}"
    );
}

const COMMIT: &str = "git add .; git -c user.name=T -c user.email=t@example.test commit -qm Commit";

#[test]
fn a_git_address_is_cloned_and_built() {
    let site = Site::new();
    let mut manifest = json!({ "name": "tool", "version": "1.0.0", "bin": "dist/shell.mjs" });
    manifest["scripts"] = json!({ "build": "mkdir dist && cp source.mjs dist/shell.mjs" });
    site.write("../repo/node/package.json", manifest.to_string());
    site.write("../repo/node/source.mjs", source("mjs"));
    python_source(&site, "../repo", "tool", "1.0", "");
    run(&site, "../repo", &format!("git init -q; {COMMIT}; git tag first"));
    python_source(&site, "../repo", "tool", "2.0", "");
    run(
        &site,
        "../repo",
        &format!(
            "{COMMIT}; git clone -q --bare . ../git/tool.git; git -C ../git/tool.git update-server-info"
        ),
    );
    let host = Registry::start(&site, "../git");
    let address = format!("git+{}/tool.git", host.origin);

    Ran::of(&mut add(&site, &format!("{address}@first"))).ok();
    expect(&site, &[(VERSIONS, Some("tool-1.0.dist-info"))]);
    site.capsule(&["update", "shell", "--yes"]).ok();
    expect(&site, &[(VERSIONS, Some("tool-2.0.dist-info"))]);
    assert!(!site.exists("../user/mark"));

    site.capsule(&["remove", "shell"]).ok();
    Ran::of(&mut add(&site, &format!("{address}#subdirectory=node"))).ok();
    expect(&site, &[("ls -d /server/app/.git", None), ("ls /server/app/node/dist", Some("shell.mjs"))]);
    Ran::of(&mut add(&site, "git+ssh://git@example.test/a.git")).fails(&["git+https://"]);
    Ran::of(&mut add(&site, &format!("{address}@--upload-pack"))).fails(&["not a plain name"]);
}
