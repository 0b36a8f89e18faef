//! Recognising the commands that fetch a package, or set a project up, and run it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use capsule_host::policy::InstallOptions;
use capsule_host::policy::token_detection::has_url_credentials;

use crate::clients::text_of;

#[derive(Clone, Copy, PartialEq)]
enum Launcher {
    Npx,
    Uvx,
    UvRun,
}

const LAUNCHERS: &[(&str, &[&str], Launcher)] = &[
    ("npx", &[], Launcher::Npx),
    ("bunx", &[], Launcher::Npx),
    ("npm", &["exec"], Launcher::Npx),
    ("pnpm", &["dlx"], Launcher::Npx),
    ("yarn", &["dlx"], Launcher::Npx),
    ("uvx", &[], Launcher::Uvx),
    ("uv", &["tool", "run"], Launcher::Uvx),
    ("pipx", &["run"], Launcher::Uvx),
    ("uv", &["run"], Launcher::UvRun),
];

/// Options that change neither which package runs nor how.
#[rustfmt::skip]
const IDLE: &[&str] = &[
    "-y", "--yes", "-q", "--quiet", "--silent", "--prefer-online", "--prefer-offline", "--refresh", "--no-cache", "--",
    "--isolated", "--native-tls", "--no-progress", "--frozen", "--locked", "--no-sync", "--no-dev", "--no-project",
];

/// What a launcher's command line starts, in the terms of `capsule add`.
#[derive(Default)]
pub struct Launch {
    pub source: String,
    pub args: Vec<String>,
    pub install: InstallOptions,
    /// The directory that the launcher changes to, relative to the entry's own.
    pub working_directory: Option<PathBuf>,
}

/// A launcher's options, and the words after them.
#[derive(Default)]
struct Line<'a> {
    packages: Vec<&'a str>,
    project_directory: Option<&'a str>,
    working_directory: Option<&'a str>,
    install: InstallOptions,
    words: &'a [String],
}

/// `None` if `program` is no launcher. Relative paths are taken from `directory`.
pub fn read(program: &str, args: &[String], directory: &Path) -> Result<Option<Launch>> {
    let mut line = Line { words: args, ..Line::default() };
    // uv takes some options before its verb.
    if program == "uv" {
        line.read_options(program, Launcher::UvRun)?;
    }
    let is_used = |verb: &[&str]| line.words.get(..verb.len()).is_some_and(|words| words == verb);
    let Some(&(_, verb, launcher)) =
        LAUNCHERS.iter().find(|(name, verb, _)| *name == program && is_used(verb))
    else {
        return Ok(None);
    };
    line.words = &line.words[verb.len()..];
    line.read_options(program, launcher)?;
    let (first, mut rest) =
        line.words.split_first().with_context(|| format!("{program} is given no package"))?;
    if program == "npm" {
        rest = rest.strip_prefix(&["--".to_owned()]).unwrap_or(rest);
    }
    let mut launch = match launcher {
        Launcher::UvRun => {
            line.of_project(&directory.join(line.project_directory.unwrap_or_default()), first, rest)?
        }
        _ => line.of_package(launcher, first, rest)?,
    };
    if launch.source.starts_with(['/', '.']) {
        launch.source = text_of(&directory.join(&launch.source).components().collect::<PathBuf>())?;
    }
    // The message omits the URL, since that holds the credential.
    ensure!(
        !launch
            .install
            .with
            .iter()
            .chain([&launch.source])
            .any(|url| has_userinfo(url) || has_url_credentials(url)),
        "the address of its package holds a login or a token"
    );
    Ok(Some(Launch { working_directory: line.working_directory.map(PathBuf::from), ..launch }))
}

fn has_userinfo(url: &str) -> bool {
    url.split("://").nth(1).is_some_and(|rest| rest.split('/').next().unwrap_or(rest).contains('@'))
}

impl<'a> Line<'a> {
    fn read_options(&mut self, program: &str, launcher: Launcher) -> Result<()> {
        while let [word, rest @ ..] = self.words
            && word.starts_with('-')
            && word != "-m"
        {
            self.words = rest;
            let (option, attached) =
                word.split_once('=').map_or((&**word, None), |(option, value)| (option, Some(value)));
            if IDLE.contains(&option) {
                continue;
            }
            let value = attached.or_else(|| self.words.split_off_first().map(String::as_str));
            match (launcher, option, value) {
                (Launcher::Npx, "-p" | "--package", Some(package))
                | (Launcher::Uvx, "--from" | "--spec", Some(package)) => self.packages.push(package),
                (Launcher::Uvx | Launcher::UvRun, "--with" | "-w", Some(more)) => {
                    self.install.with.extend(requirements(more))
                }
                (Launcher::Uvx | Launcher::UvRun, "--python" | "-p", Some(python)) => {
                    self.install.python = Some(python.into())
                }
                (Launcher::UvRun, "--directory", Some(directory)) => {
                    (self.project_directory, self.working_directory) = (Some(directory), Some(directory))
                }
                (Launcher::UvRun, "--project", Some(directory)) => self.project_directory = Some(directory),
                _ => bail!("a capsule has no match for {program}'s option {option}"),
            }
        }
        Ok(())
    }

    /// `first` is a package, or else a program of those that options have named.
    fn of_package(&self, launcher: Launcher, first: &str, args: &[String]) -> Result<Launch> {
        let (mut packages, mut install) = (self.packages.clone(), self.install.clone());
        let own = packages.iter().position(|package| name_of(package).rsplit('/').next() == Some(first));
        let (package, program) = match own {
            _ if packages.is_empty() => (first, String::new()),
            Some(own) => (packages.remove(own), String::new()),
            None => (packages.remove(0), format!("#{first}")),
        };
        install.with.extend(packages.into_iter().map(str::to_owned));
        let package = package.trim_end_matches("@latest");
        let source = match (launcher, package.find("git+").or(package.find("github:"))) {
            (Launcher::Npx, Some(start)) => format!("npm:{}", package[start..].replacen('#', "@", 1)),
            (_, Some(start)) => package[start..].to_owned(),
            _ if package.starts_with(['/', '.']) => package.to_owned(),
            _ if package.contains(':') => bail!("its package comes from neither a registry nor git"),
            (Launcher::Npx, None) => format!("npm:{package}"),
            _ => format!("pypi:{}", package.replace("==", "@").replace(' ', "")),
        };
        let is_local = source.starts_with(['/', '.']);
        install.program = is_local.then(|| first.to_owned()).filter(|_| !self.packages.is_empty());
        Ok(Launch {
            source: if is_local { source } else { source + &program },
            args: args.into(),
            install,
            working_directory: None,
        })
    }

    /// `first` is a script, Python, or a program of the project in `directory` or of a package named by `--with`.
    fn of_project(&self, directory: &Path, first: &str, args: &[String]) -> Result<Launch> {
        let mut install = self.install.clone();
        let (script, args) = match (first, args) {
            // The SDKs' own runners, as `mcp install` writes them.
            ("mcp" | "fastmcp", [run, script, rest @ ..]) if run == "run" => {
                (script.split(':').next().unwrap_or(script), rest)
            }
            ("python" | "python3", [script, rest @ ..]) => (script.as_str(), rest),
            _ => (first, args),
        };
        if let ("-m", [module, rest @ ..]) = (script, args) {
            let path = module.replace('.', "/");
            let spellings =
                ["", "src/"].map(|top| [format!("{top}{path}/__main__.py"), format!("{top}{path}.py")]);
            ensure!(
                spellings.as_flattened().iter().any(|file| directory.join(file).is_file()),
                "its module {module} is not in its folder"
            );
            install.program = Some(format!("-m {module}"));
            return Ok(Launch {
                source: text_of(directory)?,
                args: rest.into(),
                install,
                working_directory: None,
            });
        }
        if directory.join(script).is_file() {
            return Ok(Launch {
                source: text_of(&directory.join(script))?,
                args: args.into(),
                install,
                working_directory: None,
            });
        }
        if let Some(own) = install
            .with
            .iter()
            .position(|package| name_of(package) == script)
            .filter(|_| self.project_directory.is_none())
        {
            let package = install.with.remove(own);
            return Line { install, ..Line::default() }.of_package(Launcher::Uvx, &package, args);
        }
        ensure!(
            directory.join("pyproject.toml").is_file(),
            "`{script}` is no file in its folder, which holds no project"
        );
        install.program = Some(script.into());
        Ok(Launch { source: text_of(directory)?, args: args.into(), install, working_directory: None })
    }
}

/// A package's name without its version and extras.
fn name_of(package: &str) -> &str {
    let end = package.char_indices().skip(1).find(|(_, c)| "@=<>~![ ".contains(*c));
    &package[..end.map_or(package.len(), |(index, _)| index)]
}

/// `--with` takes a list, whose commas must be told from those between extras or bounds.
fn requirements(list: &str) -> Vec<String> {
    let mut all = Vec::<String>::new();
    for part in list.split(',') {
        let is_open = |last: &&mut String| last.contains('[') && !last.contains(']');
        match all
            .last_mut()
            .filter(|last| is_open(last) || part.trim_start().starts_with(['<', '>', '=', '!', '~']))
        {
            Some(last) => *last += &format!(",{part}"),
            None => all.push(part.into()),
        }
    }
    all
}
