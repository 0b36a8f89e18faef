//! Command lines such as `node /srv/server.js --flag`, which is how client configs name local servers.

use std::io;
use std::path::{Path, PathBuf};

use capsule_broker::programs::{Programs, candidates};
use capsule_cell::{Interpreter, Language};

use super::{at, block_on, problem};
use crate::source::{Origin, ServerSource};

/// Options whose value is the next word.
const WITH_VALUE: [&str; 8] = ["-X", "-W", "-r", "--require", "--import", "--loader", "-C", "--conditions"];

/// What a command line says about how its script is run.
#[derive(Default)]
pub(super) struct InterpreterChoice {
    pub language: Option<Language>,
    /// An interpreter of the operator's own.
    pub interpreter: Option<Interpreter>,
    /// The virtual environment whose Python was named. That is a project's program, and is not run here.
    pub venv: Option<PathBuf>,
    pub options: Vec<String>,
}

/// What to install for `command`. If that is a script among `args`, only its own arguments are left there.
pub(super) fn unwrap(
    programs: &Programs,
    ServerSource { command, origin: source }: ServerSource,
    args: &mut Vec<String>,
) -> io::Result<(Origin, InterpreterChoice)> {
    let command = command.as_str();
    let (Origin::Local(path), Some(language)) = (&source, Language::of_program(command.as_ref())) else {
        return Ok((source, InterpreterChoice::default()));
    };
    if path.is_dir() {
        return Ok((source, InterpreterChoice::default()));
    }
    let venv = path.ancestors().nth(2).filter(|venv| venv.join("pyvenv.cfg").exists()).map(Path::to_owned);
    // As it was spelled, since a shim may go by the name that it is called by.
    let spelled = if command.contains('/') { std::path::absolute(command)? } else { command.into() };
    // A shim is run to learn what it stands for, and any project can call a script `node`.
    let is_users_own = || candidates(spelled.file_name().unwrap_or_default().as_ref()).contains(&spelled);
    if command.contains('/') && venv.is_none() && Interpreter::at(&spelled).is_none() && !is_users_own() {
        return Err(problem("it is a script that is not on PATH; give the path of the real interpreter"));
    }
    let find = || block_on(Interpreter::find(programs, language, &spelled)).map_err(problem);
    let interpreter = venv.is_none().then(find).transpose()?;

    let mut script = 0;
    while let Some(option) = args.get(script).filter(|word| word.starts_with('-')) {
        // A module or a line of code is no file, so all that can be installed is what it may import.
        if ["-m", "-c", "-e", "--eval"].contains(&option.as_str()) {
            let program = interpreter.as_ref().map_or(path, |interpreter| &interpreter.path).clone();
            return Ok((
                Origin::Local(program),
                InterpreterChoice { interpreter, ..InterpreterChoice::default() },
            ));
        }
        script += 1 + usize::from(WITH_VALUE.contains(&option.as_str()));
    }
    let file = Path::new(args.get(script).ok_or_else(|| problem("give the server's script after `--`"))?);
    let file = file.canonicalize().map_err(at(file))?;
    let options = args.drain(..=script).take(script).collect();
    Ok((Origin::Local(file), InterpreterChoice { language: Some(language), interpreter, venv, options }))
}
