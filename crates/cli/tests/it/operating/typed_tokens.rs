//! A token in a URL, a variable or an argument becomes a secret of one principal, whichever command is given it.

use capsule_host::policy::Digest;
use capsule_host::policy::token_detection::{is_token, redact_urls};

use super::team::teammate;
use crate::servers::remote::TOKEN;
use crate::support::python_server::add_python;
use crate::support::registry::Registry;
use crate::support::remote::RemoteServers;
use crate::support::shell_server;
use crate::support::site::{Ran, Site};
use crate::support::terminal::Terminal;

const UUID: &str = "7c9e6679-7425-40de-944b-e07fc1f90ae7";
const VARIABLE: &str = "API_TOKEN=made-up-token";
const PRINT_VARIABLE: [&str; 3] = ["call", "sh", "command=printf %s \"$API_TOKEN\""];

fn create_site() -> Site {
    let context = Site::new();
    context.write("server.mjs", shell_server::source("mjs"));
    context
}

fn add_shell(context: &Site, flags: &[&str]) -> Ran {
    Ran::of(shell_server::add(context, "./server.mjs").args(flags))
}

#[track_caller]
fn assert_not_printed(context: &Site, name: &str, token: &str) {
    let commands: [&[&str]; 7] = [
        &["export", "-o", "-"],
        &["show", name],
        &["show", name, "--format", "json"],
        &["list"],
        &["list", "--format", "json"],
        &["audit"],
        &["audit", "--format", "json"],
    ];
    for args in commands {
        let output = context.capsule(args);
        assert!(output.success || args[0] == "export", "{args:?}: {output:?}");
        assert!(!format!("{output:?}").contains(token), "{args:?}: {output:?}");
    }
}

/// Lists the names of the state's files that have `token`.
fn list_files_with(context: &Site, token: &str) -> Vec<String> {
    let paths = Ran::of(context.command("grep").args(["-rlF", token, "../state"])).stdout;
    paths.lines().map(|path| path.rsplit('/').next().unwrap().to_owned()).collect()
}

/// Asserts that the server gets `API_TOKEN` as a secret of the default principal alone.
#[track_caller]
fn assert_private_variable(context: &Site) {
    assert_eq!(context.capsule(&PRINT_VARIABLE).ok().stdout.trim(), TOKEN);
    context
        .capsule(&[&PRINT_VARIABLE[..], &["--principal", "bob"]].concat())
        .fails(&["API_TOKEN has no value"]);
    assert_not_printed(context, "shell", TOKEN);
    assert_eq!(list_files_with(context, TOKEN), ["secrets.json"]);
}

#[test]
fn urls_are_redacted() {
    let commit = "0123456789abcdef0123456789abcdef01234567";
    for (url, expected) in [
        ("https://a.test/mcp?page=1&apiKey=abc#x", "https://a.test/mcp?page=1&apiKey=***#x"),
        (&*format!("POST https://a.test/{UUID}/mcp?id={UUID}"), "POST https://a.test/***/mcp?id=***"),
        (&*format!("https://a.test/s/{commit}?{commit}"), "https://a.test/s/***?***"),
        (&*format!("https://a.test/mcp?{commit}=="), "https://a.test/mcp?***"),
        ("git+https://me:abc@a.test/a", "git+https://***@a.test/a"),
    ] {
        assert_eq!(redact_urls(url), expected);
    }
    for url in [
        "https://a.test/${PATH_KEY}/mcp/?key=${KEY}&&a=%20",
        "https://a.test?",
        "git+ssh://git@a.test/a",
        &format!("git+https://a.test/a@{commit}"),
        &format!("https://a.test/{commit}/a.capsule#sha256={commit}"),
        "/home/you/a b",
    ] {
        assert_eq!(redact_urls(url), url);
    }
}

#[test]
fn a_key_in_a_url_becomes_a_secret() {
    let context = Site::new();
    let servers = RemoteServers::start(&context);
    let (url, private_flag) =
        (servers.url(&format!("query?api_key={TOKEN}")), format!("--allow-private={}", servers.address));
    assert_eq!(
        context.capsule(&["run", &url, "echo_query", "text=a", "--yes", &private_flag]).ok().stdout,
        "a\n"
    );
    context.capsule(&["add", &url, "--name", "remote", "--yes", &private_flag]).ok();
    context.capsule(&["update", "remote", "--yes"]).ok();
    assert_eq!(context.capsule(&["call", "echo_query", "text=a"]).ok().stdout, "a\n");
    context.capsule(&["call", "echo_query", "text=a", "--principal", "bob"]).fails(&["API_KEY has no value"]);
    assert!(context.capsule(&["export", "-o", "-"]).ok().stdout.contains("?api_key=${API_KEY}"));
    assert_not_printed(&context, "remote", TOKEN);
    assert_eq!(list_files_with(&context, TOKEN), ["secrets.json"]);
}

#[test]
fn a_package_address_with_a_credential_is_refused() {
    let context = Site::new();
    let servers = RemoteServers::start(&context);
    let login_url = format!("git+http://me:{TOKEN}@{}/a", servers.address);
    let packed_url = servers.url(&format!("a.capsule?token={TOKEN}#sha256={}", "0".repeat(64)));
    for args in [&[&*login_url][..], &[&*packed_url], &["./server.py", "--with", &*login_url]] {
        let output =
            context.capsule(&[&["add", "--yes"], args].concat()).fails(&["holds a login or a token"]);
        assert!(!output.stderr.contains(TOKEN), "{}", output.stderr);
    }
    assert!(list_files_with(&context, TOKEN).is_empty());
}

#[test]
fn a_token_in_a_variable_becomes_a_secret_in_every_command() {
    for command in [
        &["add", "./server.mjs", "--name", "shell", "--yes"][..],
        &["grant", "shell"],
        &["update", "shell", "--yes"],
    ] {
        let context = create_site();
        if command[0] != "add" {
            add_shell(&context, &[]).ok();
        }
        let run = |flags: &[&str]| context.capsule(&[command, &["--env", VARIABLE], flags].concat());
        assert!(run(&[]).ok().stderr.contains("--secret API_TOKEN=HOST"));
        assert_private_variable(&context);
        context.capsule(&["grant", "shell", "--env", "REGION=eu"]).ok();
        assert!(context.capsule(&["show", "shell"]).ok().stdout.contains("REGION = eu"));
        if command[0] != "add" {
            context.capsule(&[command, &["--env", "API_TOKEN=rotated"]].concat()).ok();
            assert_eq!(context.capsule(&PRINT_VARIABLE).ok().stdout.trim(), "rotated");
        }
    }
}

#[test]
fn run_gives_a_typed_token_as_a_secret() {
    let context = create_site();
    let run = |flags: &[&str]| {
        context.capsule(
            &[&["run", "./server.mjs"][..], &PRINT_VARIABLE[1..], &["--yes", "--env", VARIABLE], flags]
                .concat(),
        )
    };
    assert_eq!(run(&[]).ok().stdout.trim(), TOKEN);
    assert!(run(&["--secret", "API_TOKEN=api.example.test"]).ok().stdout.contains("placeholder"));
    assert!(list_files_with(&context, TOKEN).is_empty());
}

#[test]
fn a_token_in_an_argument_takes_its_hosts_from_an_answer() {
    let context = create_site();
    let args = ["add", "./server.mjs", "--name", "shell", "--", "--api-key", TOKEN];
    let mut terminal = Terminal::with_env(&context, &[], &args);
    for (question, answer) in [("no token):", "api.example.test"), ("[y/N]", "y"), ("[y/N]", "y")] {
        terminal.answer(question, answer);
    }
    terminal.finish();
    shell_server::expect(
        &context,
        &[("echo $ARGUMENTS", Some("--api-key capsule-secret-API_KEY-placeholder"))],
    );
    assert!(context.capsule(&["export", "-o", "-"]).ok().stdout.contains("${API_KEY}"));
    assert_eq!(list_files_with(&context, TOKEN), ["secrets.json"]);
}

#[test]
fn a_token_in_an_argument_reaches_the_server_of_one_principal() {
    let context = create_site();
    add_shell(&context, &["--", "--api-key", TOKEN]).ok();
    shell_server::expect(&context, &[("echo $ARGUMENTS", Some(&format!("--api-key {TOKEN}")))]);
    assert_not_printed(&context, "shell", TOKEN);
    assert_eq!(list_files_with(&context, TOKEN), ["secrets.json"]);
}

#[test]
fn a_secret_is_not_named_after_the_value_of_the_previous_argument() {
    let context = create_site();
    let arguments = ["--", "--password=earlier", "postgres://a:b@db", "--connection", "Server=a;Password=b"];
    add_shell(&context, &arguments).ok();
    let output = context.capsule(&["show", "shell"]).ok().stdout;
    assert!(output.contains(r#""${ARGUMENT_2}", "--connection", "${CONNECTION}""#), "{output}");
    assert_not_printed(&context, "shell", "EARLIER");
}

#[test]
fn a_setting_that_concerns_a_token_is_no_token() {
    for (name, value, expected) in [
        ("AUTH", "basic", true),
        ("AUTH_TYPE", "basic", false),
        ("TOKEN_LIMIT", "500", false),
        ("JIRA_PROJECT_KEY", "ABC", false),
        ("WALLET_MNEMONIC", "one two three", true),
        ("ORACLE_CONNECTION_STRING", "user/word@db:1521/xe", true),
        ("CONNECTION_STRING", "db:1521/xe", false),
    ] {
        assert_eq!(is_token(name, value), expected, "{name}");
    }
}

#[test]
fn a_manifest_reads_no_variable_that_the_operator_did_not_name() {
    let context =
        Site::with_node_probe("[env]\nCLOUD_KEY = { type = 'secret', hosts = ['api.example.test'] }");
    let add = |flags: &[&str]| {
        let args = ["add", "../probe", "--yes", "--secrets-from-env"];
        Ran::of(context.program().env("CLOUD_KEY", TOKEN).args(args).args(flags))
    };
    add(&[]).fails(&["$CLOUD_KEY", "--secret 'CLOUD_KEY=api.example.test'"]);
    assert!(list_files_with(&context, TOKEN).is_empty());
    add(&["--secret", "CLOUD_KEY=api.example.test"]).ok();
    assert_eq!(list_files_with(&context, TOKEN), ["secrets.json"]);
}

#[test]
fn a_plain_variable_of_a_manifest_takes_a_token_only_with_a_flag() {
    let context =
        Site::with_node_probe("[env]\nAPI_TOKEN = { type = 'string' }\nOTHER_TOKEN = { type = 'secret' }");
    context.capsule(&["grant", "probe", "--env", VARIABLE]).fails(&["every principal", "--plain API_TOKEN"]);
    context.capsule(&["add", "../probe", "--yes", "--env", VARIABLE]).fails(&["--plain API_TOKEN"]);
    context.capsule(&["update", "probe", "--yes", "--env", &format!("OTHER_TOKEN={UUID}")]).ok();
    assert_eq!(list_files_with(&context, UUID), ["secrets.json"]);
    context.capsule(&["grant", "probe", "--env", VARIABLE, "--plain", "API_TOKEN"]).ok();
    assert_eq!(list_files_with(&context, TOKEN), ["policy.toml"]);
}

#[test]
fn sync_stores_a_local_token_as_a_secret() {
    let author = create_site();
    add_shell(&author, &["--env", VARIABLE, "--plain", "API_TOKEN"]).ok();
    author.capsule(&["export"]).ok();
    let context = teammate(&author);
    let sync = |flags: &[&str]| {
        let accept_flag = format!("--accept={}", Digest::of(context.read("capsules.toml")));
        Ran::of(context.program().env("API_TOKEN", TOKEN).args(["sync", "--yes", &accept_flag]).args(flags))
    };
    sync(&["--secrets-from-env"]).ok();
    assert_private_variable(&context);
    context.capsule(&["sync", "--check"]).ok();

    let file = context.read("capsules.toml");
    context.write("capsules.toml", file.replace("local_env", "args = ['--verbose']\nlocal_env"));
    sync(&[]).ok();
    assert_private_variable(&context);
    context.write("capsules.toml", file.replace("local_env", &format!("args = ['--key={UUID}']\nlocal_env")));
    context.capsule(&["sync", "--yes"]).fails(&["its `args` seems to hold a token", "--accept"]);
    assert!(list_files_with(&context, UUID).is_empty());
}

/// `--plain` stores what the last release stored for the same command line without it.
#[test]
fn a_token_that_is_stored_in_the_policy_still_works_and_is_not_printed() {
    let context = create_site();
    let servers = RemoteServers::start(&context);
    let private_flag = format!("--allow-private={}", servers.address);
    let url = servers.url(&format!("query?api_key={TOKEN}"));
    context.capsule(&["add", &url, "--name", "remote", "--yes", &private_flag, "--plain", "API_KEY"]).ok();
    add_shell(&context, &["--env", VARIABLE, "--plain", "API_TOKEN", "--plain", "KEY", "--", "--key", UUID])
        .ok();
    assert!(context.read("../state/policy.toml").contains(&url));
    for name in ["remote", "shell"] {
        let output = context.capsule(&["update", name, "--yes"]).ok();
        assert!(!output.stderr.contains(TOKEN) && !output.stderr.contains(UUID), "{}", output.stderr);
    }
    assert_eq!(context.capsule(&["call", "echo_query", "text=a"]).ok().stdout, "a\n");
    shell_server::expect(&context, &[("echo $API_TOKEN $ARGUMENTS", Some(&format!("{TOKEN} --key {UUID}")))]);
    for (name, token) in [("remote", TOKEN), ("shell", TOKEN), ("shell", UUID)] {
        assert_not_printed(&context, name, token);
    }
    let search = Ran::of(context.command("grep").args(["-rF", TOKEN, "../state/audit"]));
    assert_eq!((&*search.stdout, &*search.stderr), ("", ""));

    // Giving the values again moves them out of the policy.
    context.capsule(&["grant", "shell", "--env", VARIABLE, "--reveal", "API_TOKEN"]).ok();
    context.capsule(&["add", &url, "--name", "remote", "--yes", &private_flag, "--replace"]).ok();
    assert!(!context.read("../state/policy.toml").contains(TOKEN));
    assert_eq!(context.capsule(&["call", "echo_query", "text=a"]).ok().stdout, "a\n");
}

fn format_accept_flag(context: &Site) -> String {
    format!("--accept={}", Digest::of(context.read("capsules.toml")))
}

#[test]
fn a_value_that_looks_like_a_token_is_exported_and_synced_only_with_flags() {
    let author = create_site();
    let servers = RemoteServers::start(&author);
    let url = servers.url(&format!("query?api_key={TOKEN}"));
    author
        .capsule(&[
            "add",
            &url,
            "--name",
            "remote",
            "--yes",
            "--allow-private",
            &servers.address,
            "--plain",
            "API_KEY",
        ])
        .ok();
    let variable = format!("SORT_KEY={UUID}");
    add_shell(&author, &["--env", &variable, "--plain", "SORT_KEY", "--plain", "KEY", "--", "--key", UUID])
        .ok();
    author.capsule(&["export", "remote"]).fails(&["capsule export remote --plain source"]);
    author.capsule(&["export", "shell", "--plain", "source"]).fails(&["--plain args"]);
    assert!(
        author.capsule(&["export", "shell", "--plain", "args", "-o", "-"]).ok().stdout.contains("local_env")
    );
    author.capsule(&["export", "remote", "shell", "--plain=source", "--plain=args", "--plain=SORT_KEY"]).ok();

    let context = teammate(&author);
    let refusal = context.capsule(&["sync", "--yes"]).fails(&[
        "`source` seems",
        "`args` seems",
        "`env` seems",
        "--accept",
    ]);
    let success = context.capsule(&["sync", "--yes", &format_accept_flag(&context)]).ok();
    for output in [refusal, success] {
        assert!(!output.stderr.contains(TOKEN) && !output.stderr.contains(UUID), "{}", output.stderr);
    }
    context.capsule(&["sync", "--check"]).ok();
    assert_eq!(context.capsule(&["call", "echo_query", "text=a"]).ok().stdout, "a\n");
    shell_server::expect(&context, &[("echo $SORT_KEY $ARGUMENTS", Some(&format!("{UUID} --key {UUID}")))]);

    // The masked values are equal, and the change still needs a confirmation.
    context.write("capsules.toml", context.read("capsules.toml").replace(UUID, "other"));
    context.capsule(&["sync", "--yes"]).fails(&["--accept"]);
}

#[test]
fn audit_masks_a_token_in_a_request_of_a_removed_capsule() {
    let context = Site::new();
    let server = Registry::start(&context, "../server");
    let address = server.origin.trim_start_matches("http://");
    add_python(&context, "python", &["--net", "127.0.0.1", "--allow-private", address], "").ok();
    for path in [UUID, "ordinary"] {
        let code =
            format!("code=import urllib.request; urllib.request.urlopen('{}/{path}/mcp')", server.origin);
        context.capsule(&["call", "python", &code]);
    }
    context.capsule(&["remove", "python"]).ok();
    assert!(!list_files_with(&context, UUID).is_empty());
    for format in ["text", "json"] {
        let log = context.capsule(&["audit", "--format", format]).ok().stdout;
        assert!(log.contains("/***/mcp") && log.contains("/ordinary/mcp") && !log.contains(UUID), "{log}");
    }
}

#[test]
fn a_uuid_in_a_url_of_a_variable_or_an_argument_becomes_a_secret() {
    let context = create_site();
    let url = format!("https://api.example.test/{UUID}/sse");
    let flags = [
        "--env",
        &format!("MCP_URL={url}?a"),
        "--env",
        &format!("TENANT={}", UUID.to_uppercase()),
        "--",
        &url,
    ];
    add_shell(&context, &flags).ok();
    shell_server::expect(&context, &[("echo \"$MCP_URL\" $ARGUMENTS", Some(&format!("{url}?a {url}")))]);
    assert_not_printed(&context, "shell", UUID);
    assert_eq!(list_files_with(&context, UUID), ["secrets.json"]);
    assert!(context.capsule(&["export", "-o", "-"]).ok().stdout.contains(&UUID.to_uppercase()));
}

#[test]
fn a_failed_installation_keeps_the_installed_secret() {
    let context = create_site();
    add_shell(&context, &["--env", VARIABLE]).ok();
    add_shell(&context, &["--env", "API_TOKEN=rotated", "--tool", "absent"]).fails(&["absent"]);
    assert_private_variable(&context);
    let args = [
        "add",
        "./server.mjs",
        "--name",
        "shell",
        "--env",
        "API_TOKEN=rotated",
        "--reveal",
        "API_TOKEN",
        "--fs-read",
        "cwd://",
    ];
    let mut terminal = Terminal::start(&context, &args);
    terminal.answer("[y/N]", "y");
    assert!(terminal.answer("[y/N]", "n").contains("Install it?"));
    terminal.until(&[]);
    assert_private_variable(&context);

    // This version starts only with the new value, so discovery must be given that.
    let check = "if (process.env.API_TOKEN !== 'rotated') process.exit(1)";
    context.write("server.mjs", format!("{check}\n{}", shell_server::source("mjs")));
    add_shell(&context, &["--env", "API_TOKEN=rotated"]).ok();
    assert_eq!(context.capsule(&PRINT_VARIABLE).ok().stdout.trim(), "rotated");
}

#[test]
fn a_failed_sync_keeps_the_installed_secret() {
    let author = create_site();
    add_shell(&author, &["--env", VARIABLE, "--plain", "API_TOKEN"]).ok();
    author.capsule(&["export"]).ok();
    let context = teammate(&author);
    let sync = |token: &str| {
        let args = ["sync", "--yes", "--secrets-from-env", &format_accept_flag(&context)];
        Ran::of(context.program().env("API_TOKEN", token).args(args))
    };
    sync(TOKEN).ok();
    let file = context.read("capsules.toml");
    context.write("capsules.toml", file.replace("\"sh\"", "\"absent\""));
    sync("rotated").fails(&["not installed"]);
    assert_private_variable(&context);
    context.write("capsules.toml", file.replace("local_env", "args = ['--verbose']\nlocal_env"));
    sync("rotated").ok();
    assert_eq!(context.capsule(&PRINT_VARIABLE).ok().stdout.trim(), "rotated");
}

#[test]
fn a_token_without_a_parameter_name_stays_in_the_url_only_with_a_flag() {
    let context = Site::new();
    let servers = RemoteServers::start(&context);
    let url = servers.url(&format!("query?{UUID}&api_key={TOKEN}"));
    let add = |flags: &[&str]| {
        context.capsule(
            &[&["add", &url, "--name", "remote", "--yes", "--allow-private", &servers.address], flags]
                .concat(),
        )
    };
    assert!(!add(&[]).fails(&["without a parameter name", "--plain SECRET"]).stderr.contains(UUID));
    add(&["--plain", "SECRET"]).ok();
    assert_eq!(context.capsule(&["call", "echo_query", "text=a"]).ok().stdout, "a\n");
    assert_eq!(list_files_with(&context, TOKEN), ["secrets.json"]);
}
