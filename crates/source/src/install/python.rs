//! Python packages. Each tree gets a virtual environment that is laid out for the cell.

mod login_scope;
mod pip;
mod project;

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use capsule_cell::{InstallStep, Interpreter, Language, Launch, RuntimeNeeds, StartCommand};

use self::pip::Pip;
pub(super) use self::project::{from_bundle, from_folder, from_script, is_project};
use super::registries::Access;
use super::{Job, PackageInfo, block_on, copy, manager, problem, read_text};
use crate::source::{RegistryPackage, choose_program, normalized};

/// A virtual environment that is being filled.
struct Venv<'a> {
    job: &'a Job,
    python: Interpreter,
}

pub(super) fn from_registry(job: &Job, wanted: &RegistryPackage) -> io::Result<(PackageInfo, StartCommand)> {
    let RegistryPackage { name, extras, version, .. } = wanted;
    let (pip, mut requirement) = (Pip::new(job)?, format!("{name}{extras}{version}"));
    let is_exact = version.starts_with("==") && !version.contains(['*', ',']);
    // More requirements may rule the newest release out, and so may the operator's choice of Python.
    if !is_exact && job.options.with.is_empty() && !job.is_chosen(Language::Python) {
        requirement =
            pip.newest(name, &requirement)?.map_or(requirement, |newest| format!("{name}{extras}=={newest}"));
    }
    let venv = pip.install(&[requirement])?;
    server_in(venv, |about, _| about.name == *name, wanted.program.as_deref())
}

pub(super) fn newest(
    job: &Job,
    RegistryPackage { name, .. }: &RegistryPackage,
) -> io::Result<Option<String>> {
    Pip::new(job)?.newest(name, name)
}

/// Builds and installs the package that git has checked out in `folder`.
pub(super) fn from_checkout(
    job: &Job,
    folder: &Path,
    program: Option<&str>,
) -> io::Result<(PackageInfo, StartCommand)> {
    let in_cell = Path::new(Launch::ROOT).join(folder.strip_prefix(&job.root).unwrap_or(folder));
    let venv = Pip::new(job)?.install(&[in_cell.to_string_lossy().into_owned()])?;
    copy::remove(&job.app())?;
    let is_from_checkout = |_: &_, info: &Path| {
        read_text(&info.join("direct_url.json")).is_ok_and(|origin| {
            origin.contains("file:///server/app") || origin.contains(pip::CHECKOUT_WHEEL_DIRECTORY)
        })
    };
    server_in(venv, is_from_checkout, program)
}

/// The program that is `named`, or else the server, of the distribution in `venv` whose `.dist-info` folder `is_wanted`.
fn server_in(
    venv: Venv<'_>,
    is_wanted: impl Fn(&PackageInfo, &Path) -> bool,
    named: Option<&str>,
) -> io::Result<(PackageInfo, StartCommand)> {
    let mut installed = fs::read_dir(venv.packages())?
        .flatten()
        .filter_map(|entry| Some((about(&entry.path())?, entry.path())));
    let (about, info) = installed
        .find(|(about, info)| is_wanted(about, info))
        .ok_or_else(|| problem("it was not installed"))?;

    let entry_points = read_text(&info.join("entry_points.txt")).unwrap_or_default();
    let section = entry_points.lines().map(str::trim).skip_while(|line| *line != "[console_scripts]").skip(1);
    let declared = section
        .take_while(|line| !line.starts_with('['))
        .filter_map(|line| Some(line.split_once('=')?.0.trim()));
    // A wheel may also carry a program as a plain file, which its record lists.
    let record = read_text(&info.join("RECORD")).unwrap_or_default();
    let carried =
        record.lines().filter_map(|line| line.split(',').next()?.split_once("../bin/")).map(|(_, name)| name);
    let mut programs: Vec<_> = declared
        .chain(carried)
        .filter(|name| !name.contains('/') && venv.bin().join(name).is_file())
        .collect();
    programs.sort_unstable();
    programs.dedup();

    let module = about.name.replace('-', "_");
    let file = if programs.is_empty() && venv.packages().join(&module).join("__main__.py").exists() {
        venv.add_module_runner(&module)?
    } else {
        venv.bin().join(choose_program(&about.name, named, &programs)?)
    };
    Ok((about, venv.finish(Some(&file))?))
}

/// What the distribution whose `.dist-info` folder is `info` says of itself.
pub(super) fn about(info: &Path) -> Option<PackageInfo> {
    let metadata = read_text(&info.join("METADATA"))
        .ok()
        .filter(|_| info.extension().is_some_and(|end| end == "dist-info"))?;
    let field = |key: &str| {
        let mut headers = metadata.lines().take_while(|line| !line.is_empty());
        headers.find_map(|line| line.strip_prefix(key)).unwrap_or_default().trim().to_owned()
    };
    Some(PackageInfo {
        name: normalized(&field("Name:")),
        version: field("Version:"),
        description: field("Summary:"),
    })
}

impl<'a> Venv<'a> {
    /// If it `inherits`, it also has the packages that are installed in the interpreter's own prefix.
    fn new(job: &'a Job, python: Interpreter, inherits: bool) -> io::Result<Self> {
        let (venv, home) = (Self { job, python }, Path::new(Launch::PREFIX).join("bin"));
        copy::remove(&venv.root())?;
        let config = format!("home = {}\ninclude-system-site-packages = {inherits}\n", home.display());
        copy::write(job, &venv.root().join("pyvenv.cfg"), &config)?;
        for folder in [venv.bin(), venv.packages()] {
            copy::create_folders(job, &folder)?;
        }
        for name in ["python", "python3"] {
            symlink(home.join(&venv.python.command), venv.bin().join(name))?;
        }
        Ok(venv)
    }

    fn root(&self) -> PathBuf {
        self.job.root.join(Launch::VENV)
    }

    fn bin(&self) -> PathBuf {
        self.root().join("bin")
    }

    fn packages(&self) -> PathBuf {
        self.root().join("lib").join(&self.python.command).join("site-packages")
    }

    fn in_cell(&self, path: &Path) -> PathBuf {
        Path::new(Launch::ROOT).join(path.strip_prefix(&self.job.root).unwrap_or(path))
    }

    /// Copies the programs in the folder `bin`, each script pointed at this environment's Python.
    fn add_programs(&self, bin: &Path) -> io::Result<()> {
        for entry in fs::read_dir(bin).into_iter().flatten().flatten() {
            let (from, to) = (entry.path(), self.bin().join(entry.file_name()));
            let is_environments_own = Language::of_program(&from).is_some()
                || from.file_stem().is_some_and(|name| name.eq_ignore_ascii_case("activate"));
            if is_environments_own || !entry.file_type()?.is_file() {
                continue;
            }
            let is_script = super::local::head(&from)?.starts_with(b"#!");
            match is_script.then(|| read_text(&from)).transpose()?.as_deref().and_then(python_body) {
                Some(body) => self.add_script(&to, body)?,
                None => _ = copy::copy(self.job, &from, &to)?,
            }
        }
        Ok(())
    }

    fn add_script(&self, path: &Path, body: &str) -> io::Result<()> {
        copy::write(
            self.job,
            path,
            &format!("#!{}\n{body}", self.in_cell(&self.bin()).join("python").display()),
        )
    }

    /// A program for a package that comes without one.
    fn add_runner(&self, body: &str) -> io::Result<PathBuf> {
        let path = self.bin().join("serve");
        self.add_script(&path, &format!("{body}\n")).map(|()| path)
    }

    fn add_module_runner(&self, module: &str) -> io::Result<PathBuf> {
        self.add_runner(&format!(
            "import runpy\nrunpy.run_module({}, run_name='__main__', alter_sys=True)",
            serde_json::Value::from(module)
        ))
    }

    /// Compiles the tree, which Python cannot do for itself once that is read-only.
    fn finish(self, file: Option<&Path>) -> io::Result<StartCommand> {
        // A project's environment may name any program as its Python.
        if let Ok(python) = block_on(self.python.or_successor(&self.job.programs, &self.job.settings)) {
            let _shown = self.job.show("Compiling Python bytecode");
            // Its own prefix is all that it imports from, and the fixed seed makes the same bytes each time.
            let words = [
                "-s",
                "-S",
                "-m",
                "compileall",
                "-qq",
                "-f",
                "--invalidation-mode=unchecked-hash",
                "-e",
                Launch::ROOT,
            ];
            let workers = if self.packages().read_dir()?.count() > 8 { "-j0" } else { "-j1" };
            let program = format!("{}/bin/{}", Launch::PREFIX, python.command);
            let folders = [Launch::APP, Launch::VENV].map(|folder| format!("{}/{folder}", Launch::ROOT));
            let step = InstallStep {
                command: [program]
                    .into_iter()
                    .chain(words.into_iter().chain([workers]).map(Into::into))
                    .chain(folders)
                    .collect(),
                folder: "/".into(),
                env: vec![("PYTHONHASHSEED".into(), "0".into())],
                interpreter: Some(python),
                ..InstallStep::default()
            };
            // Packages carry files that are not meant to compile, such as templates.
            _ = manager::run(self.job, "Python", &Access::new(), step);
        }
        let is_native = |file: &Path| super::local::head(file).is_ok_and(|head| head.starts_with(b"\x7fELF"));
        let runtime = if file.is_some_and(is_native) {
            RuntimeNeeds::System
        } else {
            RuntimeNeeds::Interpreter(self.python)
        };
        Ok(StartCommand::new(
            file.map(|file| file.strip_prefix(&self.job.root).unwrap_or(file).to_owned()),
            runtime,
        ))
    }
}

/// A Python script without the lines that name its interpreter. pip writes three of them for a path
/// that is long or has spaces.
fn python_body(script: &str) -> Option<&str> {
    match script.split_once('\n')? {
        ("#!/bin/sh", rest) if rest.starts_with("'''exec'") => rest.splitn(3, '\n').nth(2),
        (first, rest) => {
            (Language::of_file("".as_ref(), first.as_bytes()) == Some(Language::Python)).then_some(rest)
        }
    }
}
