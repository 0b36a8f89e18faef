//! Filling a virtual environment with uv or, where the user has none, with pip.

mod staged;

use std::{fs, io};

use capsule_cell::{InstallStep, Interpreter, Language, Launch};

pub(super) use self::staged::CHECKOUT_WHEEL_DIRECTORY;
use super::{Venv, login_scope};
use crate::install::interpreters::have;
use crate::install::registries::{self, PythonSettings};
use crate::install::{Job, lock, manager, problem};

/// How each of them says that a package does not run on this Python.
const WRONG_PYTHON: [&str; 5] = [
    "`requires-python` value",
    "does not satisfy Python",
    "requires Python",
    "equires a different",
    "Python ABI tag",
];

/// What one run of pip or uv may do. Package code never runs in a step that has an index's login for every project.
#[derive(Clone, Copy)]
enum StepMode<'a> {
    /// Source builds run. The login is added for the projects of these requirements, `--with` and the build tools.
    Build(&'a [String]),
    /// The step fails instead of running a source build, and has the login for every project.
    NoBuild,
}

pub(super) struct Pip<'a> {
    job: &'a Job,
    settings: PythonSettings,
    has_uv: bool,
    usual: Interpreter,
}

impl<'a> Pip<'a> {
    pub fn new(job: &'a Job) -> io::Result<Self> {
        let usual = job.usual(Language::Python)?;
        Ok(Self {
            job,
            settings: registries::of_python(job, &usual)?,
            has_uv: job.has_program("uv".as_ref()),
            usual,
        })
    }

    /// The version of the newest release of `name` that `requirement` allows, whatever Python it needs. Left to
    /// themselves, both programs quietly take an older release that runs on the Python at hand.
    pub fn newest(&self, name: &str, requirement: &str) -> io::Result<Option<String>> {
        let _shown = self.job.show(&format!("Looking for {requirement}"));
        let mode = StepMode::Build(&[name.to_owned()]);
        if self.has_uv {
            // A universal resolution lists a release for each range of Pythons, the newest last.
            let words = [
                "compile",
                "--quiet",
                "--universal",
                "--no-deps",
                "--no-header",
                "--no-annotate",
                "/etc/requirements.in",
            ];
            let listed =
                self.on_a_fitting_python(|python| self.run(&python, mode, &words, &[], requirement))?;
            return Ok(listed
                .lines()
                .rev()
                .find_map(|line| Some(line.split([' ', ';']).next()?.split_once("==")?.1.to_owned())));
        }
        let folder = format!("{}/newest", InstallStep::SCRATCH);
        let words = ["install", "--no-deps", "--no-compile", "--ignore-requires-python", "--target", &folder];
        self.run(&self.usual, mode, &words, &[requirement.into()], "")?;
        let mut found = fs::read_dir(self.job.root.join(folder))?
            .flatten()
            .filter_map(|entry| super::about(&entry.path()));
        Ok(found.find(|about| about.name == name).map(|about| about.version))
    }

    /// An environment with `requirements`, on the usual Python or else the nearest one that they run on.
    pub fn install(&self, requirements: &[String]) -> io::Result<Venv<'a>> {
        let requirements = [requirements, &self.job.options.with].concat();
        self.on_a_fitting_python(|python| self.install_on(python, &requirements))
    }

    /// Makes `attempt` with the usual Python and, for as long as that is what it fails on, with the user's others.
    fn on_a_fitting_python<T>(&self, attempt: impl Fn(Interpreter) -> io::Result<T>) -> io::Result<T> {
        let is_wrong_python = |error: &io::Error| {
            let said = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
            WRONG_PYTHON.iter().any(|words| said.contains(words))
        };
        let first = match attempt(self.usual.clone()) {
            Err(error) if is_wrong_python(&error) && !self.job.is_chosen(Language::Python) => error,
            outcome => return outcome,
        };
        let (all, own) = (self.job.installed(Language::Python), self.job.version_of(&self.usual));
        let newer = all.iter().filter(|(version, _)| Some(version) > own.as_ref());
        let older = all.iter().rev().filter(|(version, _)| Some(version) < own.as_ref()).take(2);
        for (_, python) in newer.chain(older) {
            match attempt(python.clone()) {
                Err(error) if is_wrong_python(&error) => {}
                outcome => return outcome,
            }
        }
        Err(problem(format!(
            "{first}\nIt needs another Python, and {}\nTo fix it: install the one that it names, as `uv python install` does",
            have(&all)
        )))
    }

    fn install_on(&self, python: Interpreter, requirements: &[String]) -> io::Result<Venv<'a>> {
        if requirements.is_empty() {
            return Venv::new(self.job, python, false);
        }
        let _shown =
            self.job.show(&format!("Installing {:.80} for {}", requirements.join(" "), python.command));
        if !self.settings.access.secrets.is_empty() {
            return self.install_in_stages(&python, requirements);
        }
        let venv = Venv::new(self.job, python, false)?;
        self.run_install(&venv, StepMode::Build(requirements), &[], requirements).map(|()| venv)
    }

    /// Installs `requirements` in `venv`, with the additional command-line `options`.
    fn run_install(
        &self,
        venv: &Venv<'_>,
        mode: StepMode<'_>,
        options: &[&str],
        requirements: &[String],
    ) -> io::Result<()> {
        let locked: String = lock::versions(self.job)
            .filter(|(name, _)| !name.contains(['@', '/']))
            .map(|(name, version)| format!("{name}=={version}\n"))
            .collect();
        let install = ["install", "--quiet", "--constraint", "/etc/requirements.in"];
        let install = &install[..if locked.is_empty() { 2 } else { 4 }];
        if self.has_uv {
            let python = venv.in_cell(&venv.bin().join("python")).display().to_string();
            self.run(
                &venv.python,
                mode,
                &[install, options, &["--python", &python]].concat(),
                requirements,
                &locked,
            )?;
        } else {
            let target = venv.in_cell(&venv.packages()).to_string_lossy().into_owned();
            self.run(
                &venv.python,
                mode,
                &[install, options, &["--no-compile", "--target", &target]].concat(),
                requirements,
                &locked,
            )?;
            venv.add_programs(&venv.packages().join("bin"))?;
            _ = fs::remove_dir_all(venv.packages().join("bin"));
        }
        Ok(())
    }

    fn run(
        &self,
        python: &Interpreter,
        mode: StepMode<'_>,
        words: &[&str],
        requirements: &[String],
        input: &str,
    ) -> io::Result<String> {
        let own = format!("{}/bin/{}", Launch::PREFIX, python.command);
        let (name, program) = match mode {
            _ if self.has_uv => ("uv", vec!["uv", "pip"]),
            StepMode::Build(_) => ("pip", vec![&*own, "-m", "pip"]),
            StepMode::NoBuild => ("pip", vec![&*own, "-I", "-c", staged::PIP_WITHOUT_BUILDS]),
        };
        let options = self.settings.options.iter().map(String::as_str);
        let end = (!requirements.is_empty()).then_some("--");
        let command =
            program.into_iter().chain(words.iter().copied()).chain(options).chain(end).map(str::to_owned);
        let env = [
            ("UV_PYTHON", &*own),
            ("UV_PYTHON_DOWNLOADS", "never"),
            ("UV_NO_CONFIG", "1"),
            ("PIP_NO_INPUT", "1"),
            ("PIP_RETRIES", "2"),
            ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
            ("PIP_ROOT_USER_ACTION", "ignore"),
        ];
        let mut step = InstallStep {
            command: command.chain(requirements.iter().cloned()).collect(),
            env: env.map(|(name, value)| (name.into(), value.into())).into(),
            interpreter: Some(python.clone()),
            programs: self.has_uv.then(|| "uv".into()).into_iter().collect(),
            files: vec![("/etc/requirements.in", input.into())],
            ..InstallStep::default()
        };
        let filter = match mode {
            StepMode::Build(requested) => {
                login_scope::create_filter(&self.settings, requested, &self.job.options.with)
            }
            StepMode::NoBuild if self.has_uv => self.disable_uv_builds(&mut step).map(|()| None)?,
            StepMode::NoBuild => None,
        };
        manager::run_with_filter(self.job, name, &self.settings.access, step, filter).map_err(|error| {
            match error.to_string().contains("No module named pip") {
                true => problem(format!(
                    "{} has no pip; install uv, or pip (on Debian and Ubuntu: apt install python3-pip)",
                    python.path.display()
                )),
                false => error,
            }
        })
    }
}
