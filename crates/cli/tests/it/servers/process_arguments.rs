//! Revealed secrets in a server's arguments.

use serde_json::json;

use crate::support::python_server::PYTHON;
use crate::support::session::{Session, all_text};
use crate::support::shell_server::{add, source};
use crate::support::site::{Ran, Site};

const PASSWORD: &str = "made-up \"pässword\"";
const WARNING: &str = "KEY is in its command line";

/// Adds `program` with the secret among its arguments. Returns whether the approval screen warns of that, and
/// whether the secret is in the command line of any process of a running host.
fn check_exposure(context: &Site, program: &str, leading_args: &[&str]) -> (bool, bool) {
    let mut command = add(context, program);
    command.args(["--secrets-from-env", "--reveal", "KEY", "--"]).args(leading_args);
    let screen = Ran::of(command.args(["first", "--key=${KEY}", "last"]).env("KEY", PASSWORD)).ok().stderr;

    let mut session = Session::start(context);
    let comparison = r#"test "$ARGUMENTS" = "first --key=$KEY last" && echo equal"#;
    let result =
        session.request("tools/call", json!({ "name": "sh", "arguments": { "command": comparison } }));
    assert_eq!(all_text(&result).trim(), "equal", "{program} {leading_args:?}");
    let command_lines = session
        .processes()
        .into_iter()
        .flat_map(|pid| std::fs::read_to_string(format!("/proc/{pid}/cmdline")));
    let command_lines = String::from_iter(command_lines);
    assert!(command_lines.contains("/runtime/launcher"), "{command_lines}");
    (screen.contains(WARNING), command_lines.contains(PASSWORD))
}

#[test]
fn node_and_python_servers_get_a_secret_in_argv_but_not_in_a_command_line() {
    let python_code = source("py");
    let rows: [(&str, &[&str]); 6] = [
        ("../server/shell.mjs", &[]),
        ("node", &["--no-warnings", "../server/shell.mjs"]),
        ("../server/shell.py", &[]),
        (PYTHON, &["-I", "../server/shell.py"]),
        (PYTHON, &["-u", "-c", &python_code]),
        ("../project/.venv/bin/python", &["-m", "shell"]),
    ];
    for (program, leading_args) in rows {
        let context = Site::new();
        context.write("../server/shell.mjs", source("mjs"));
        context.write("../server/shell.py", source("py"));
        if program.contains(".venv") {
            let create_venv =
                "-m venv --without-pip project/.venv; cp server/shell.py project/.venv/lib/*/site-packages";
            super::packages::run(&context, "../", &format!("{PYTHON} {create_venv}"));
        }
        assert_eq!(
            check_exposure(&context, program, leading_args),
            (false, false),
            "{program} {leading_args:?}"
        );
    }
}

#[test]
fn the_approval_screen_says_that_a_native_programs_arguments_are_public() {
    let context = Site::new();
    let script = format!(
        "#!/bin/sh\ncat >/tmp/shell.py <<'END'\n{}\nEND\nexec {PYTHON} /tmp/shell.py \"$@\"",
        source("py")
    );
    context.script("../server/native", &script);
    assert_eq!(check_exposure(&context, "../server/native", &[]), (true, true));
}
