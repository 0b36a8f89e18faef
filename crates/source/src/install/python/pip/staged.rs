//! Installs from an index that has a login, without giving that login to package code.
//!
//! The step that resolves and installs has the login and cannot run a build. When it fails for a source distribution,
//! a separate step builds that one into a wheel, and the first step is repeated with the wheel. No step sees the cache
//! or the environment of an earlier one, so a build neither reads other downloads nor plants code for the next step.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use capsule_cell::{InstallStep, Interpreter, Launch};
use walkdir::WalkDir;

use super::{Pip, StepMode};
use crate::install::manager::ForeignDependency;
use crate::install::python::login_scope::parse_file_project;
use crate::install::python::{Venv, about};
use crate::install::{copy, problem};

pub(super) const PIP_WITHOUT_BUILDS: &str = include_str!("without_builds.py");

/// The directories in the tree for the wheel of a git checkout, and for the other built wheels.
pub(in crate::install::python) const CHECKOUT_WHEEL_DIRECTORY: &str = ".scratch/checkout-wheel";
const WHEEL_DIRECTORY: &str = ".scratch/wheels";
const UV_CACHE_DIRECTORY: &str = ".scratch/uv-cache";

const MAX_BUILD_COUNT: usize = 256;

/// A wheel that is held open, and has no name in the tree, while other builds run.
struct BuiltWheel {
    /// Its path relative to the tree, in a step that installs it.
    path: PathBuf,
    content: File,
}

impl<'a> Pip<'a> {
    pub(super) fn install_in_stages(
        &self,
        python: &Interpreter,
        requirements: &[String],
    ) -> io::Result<Venv<'a>> {
        let mut wheels = Vec::new();
        let requirements = requirements
            .iter()
            .map(|requirement| self.build_direct_reference(python, requirement, &mut wheels));
        let requirements = requirements.collect::<io::Result<Vec<_>>>()?;
        let find_links = format!("--find-links={}/{WHEEL_DIRECTORY}", Launch::ROOT);
        let (direct_wheel_count, mut built_requirements) = (wheels.len(), Vec::new());
        while built_requirements.len() < MAX_BUILD_COUNT {
            let venv = self.reset_tree(python, &wheels)?;
            let Err(error) = self.run_install(&venv, StepMode::NoBuild, &[&find_links], &requirements) else {
                return Ok(venv);
            };
            let Some(requirement) = parse_blocked_build(&error) else { return Err(error) };
            if !is_pinned_release(&requirement) || built_requirements.contains(&requirement) {
                // No wheel can replace a dependency that a package names by URL, so it is built in the installing step.
                // That step gets no wheel of a release that the final resolution might not select.
                let venv = self.reset_tree(python, &wheels[..direct_wheel_count])?;
                return self
                    .run_install(&venv, StepMode::Build(&requirements), &[], &requirements)
                    .map(|()| venv);
            }
            wheels.push(self.build_wheel(python, &requirement, WHEEL_DIRECTORY)?);
            built_requirements.push(requirement);
        }
        Err(problem(format!("it needs more than {MAX_BUILD_COUNT} source builds")))
    }

    /// Makes each build that uv starts in `step` fail. `--no-build` would instead select older releases that have
    /// wheels. Either measure suffices: uv cannot create a build environment, and a backend's Python cannot start.
    pub(super) fn disable_uv_builds(&self, step: &mut InstallStep) -> io::Result<()> {
        let cache_directory = format!("{}/{UV_CACHE_DIRECTORY}", Launch::ROOT);
        let env = [("UV_CACHE_DIR", &*cache_directory), ("PYTHONHOME", "/nonexistent"), ("UV_NO_WRAP", "1")];
        step.env.extend(env.map(|(name, value)| (name.into(), value.into())));
        copy::write(self.job, &self.job.root.join(UV_CACHE_DIRECTORY).join("builds-v0"), "")
    }

    /// If `requirement` is a checkout or `NAME @ URL` of a source tree, adds its wheel to `wheels` and returns a
    /// requirement for that. Returns any other unchanged.
    fn build_direct_reference(
        &self,
        python: &Interpreter,
        requirement: &str,
        wheels: &mut Vec<BuiltWheel>,
    ) -> io::Result<String> {
        let (prefix, directory) = match requirement.split_once('@') {
            _ if Path::new(requirement).starts_with(Launch::ROOT) => {
                (String::new(), CHECKOUT_WHEEL_DIRECTORY)
            }
            Some((name, url)) if !name.contains(':') && !url.contains(';') && !url.contains(".whl") => {
                (format!("{name} @ file://"), WHEEL_DIRECTORY)
            }
            _ => return Ok(requirement.to_owned()),
        };
        let wheel = wheels.push_mut(self.build_wheel(python, requirement, directory)?);
        Ok(format!("{prefix}{}/{}", Launch::ROOT, wheel.path.display()))
    }

    /// Builds `requirement` without its dependencies. The wheel is later copied to `directory`.
    fn build_wheel(
        &self,
        python: &Interpreter,
        requirement: &str,
        directory: &str,
    ) -> io::Result<BuiltWheel> {
        let (venv, requirements) = (self.reset_tree(python, &[])?, [requirement.to_owned()]);
        let mode = StepMode::Build(&requirements);
        let wheel_path = if self.has_uv {
            // uv has no `pip wheel`, but its cache keeps the wheel that it installs.
            self.run_install(&venv, mode, &["--no-deps"], &requirements)?;
            let installed = fs::read_dir(venv.packages())?.flatten().find_map(|entry| about(&entry.path()));
            installed.and_then(|package| {
                list_wheels(&self.job.root.join(InstallStep::SCRATCH)).find(|path| {
                    path.file_name().and_then(|name| parse_file_project(name.to_str()?)).as_ref()
                        == Some(&package.name)
                })
            })
        } else {
            let words = ["wheel", "--quiet", "--no-deps", "--wheel-dir", WHEEL_DIRECTORY];
            self.run(python, mode, &words, &requirements, "")?;
            list_wheels(&self.job.root.join(WHEEL_DIRECTORY)).next()
        };
        let wheel_path =
            wheel_path.ok_or_else(|| problem(format!("the build of {requirement} produced no wheel")))?;
        // The open file outlives the scratch directory.
        let content = File::open(&wheel_path)?;
        Ok(BuiltWheel {
            path: Path::new(directory).join(wheel_path.file_name().unwrap_or_default()),
            content,
        })
    }

    /// Deletes the scratch directory and the environment of the previous step, and adds `wheels` to the tree.
    fn reset_tree(&self, python: &Interpreter, wheels: &[BuiltWheel]) -> io::Result<Venv<'a>> {
        copy::remove(&self.job.root.join(InstallStep::SCRATCH))?;
        for directory in [WHEEL_DIRECTORY, CHECKOUT_WHEEL_DIRECTORY] {
            copy::create_folders(self.job, &self.job.root.join(directory))?;
        }
        for BuiltWheel { path, content } in wheels {
            let mut reader = content;
            reader.rewind()?;
            io::copy(&mut reader, &mut File::create(self.job.root.join(path))?)?;
        }
        Venv::new(self.job, python.clone(), false)
    }
}

/// Returns the regular files beneath `directory` that are wheels.
fn list_wheels(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let files = WalkDir::new(directory)
        .sort_by_file_name()
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file());
    files
        .map(walkdir::DirEntry::into_path)
        .filter(|path| path.extension().is_some_and(|extension| extension == "whl"))
}

/// Returns the requirement whose build `error` reports as failed, in the wording of uv and of [`PIP_WITHOUT_BUILDS`].
fn parse_blocked_build(error: &io::Error) -> Option<String> {
    if error.get_ref().is_some_and(|inner| inner.is::<ForeignDependency>()) {
        return None;
    }
    let message = error.to_string();
    let (_, rest) = ["Failed to build `", "Failed to download and build `"]
        .iter()
        .find_map(|start| message.split_once(start))?;
    Some(rest.split('`').next()?.to_owned())
}

/// Whether `requirement` is `NAME==VERSION`.
fn is_pinned_release(requirement: &str) -> bool {
    let is_plain = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-+!".contains(c))
    };
    requirement.split_once("==").is_some_and(|(name, version)| is_plain(name) && is_plain(version))
}
