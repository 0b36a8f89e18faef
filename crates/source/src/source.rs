//! What the operator asks to install.

use std::io;
use std::path::{Path, PathBuf};

use capsule_broker::programs::candidates;
use capsule_policy::{CapsuleName, Escaped};

use crate::errors::{at, problem};

/// Code that is not in a capsule's own folder, as the operator names it.
pub enum Source {
    /// A `.wasm` file.
    Component(PathBuf),
    /// A file from `capsule pack`.
    Packed(crate::PackSource),
    /// The address of a remote MCP server.
    Remote(String),
    /// An MCP server, or whatever an OCI registry holds.
    Server(ServerSource),
}

/// Where an MCP server comes from: a registry, a project's folder, or a program.
pub struct ServerSource {
    /// As the operator wrote it.
    pub(crate) command: String,
    pub(crate) origin: Origin,
}

impl ServerSource {
    /// Whether it can turn out to hold a capsule or a component, in place of a server.
    pub fn may_be_capsule(&self) -> bool {
        matches!(self.origin, Origin::Npm(_) | Origin::Git(_) | Origin::Image(_))
    }
}

impl Source {
    /// Reads `npm:NAME[@VERSION]` or `pypi:NAME[==VERSION]`, either with `#PROGRAM` to choose among
    /// several, a git address, `oci:IMAGE`, a remote server's address, a bundle, a `.wasm` file, a project's folder, or a program's path or name on `PATH`.
    pub fn parse(text: &str) -> io::Result<Self> {
        if let Some(packed) = crate::PackSource::parse(text) {
            return packed.map(Self::Packed);
        }
        let origin = match text.split_once(':') {
            Some(("https" | "http", _)) => return Ok(Self::Remote(text.into())),
            Some(("oci", rest)) => Origin::Image(
                image(rest)
                    .ok_or_else(|| problem("write it as oci:REGISTRY/NAME, with :TAG or @sha256:DIGEST"))?,
            ),
            _ if text.ends_with(".wasm") => return Ok(Self::Component(text.into())),
            _ if let Some(repository) = git(text)? => Origin::Git(repository),
            Some(("npm", rest)) => {
                Origin::Npm(npm(rest).ok_or_else(|| problem("write it as npm:NAME or npm:NAME@VERSION"))?)
            }
            Some(("pypi", rest)) => Origin::PyPi(
                pypi(rest).ok_or_else(|| problem("write it as pypi:NAME or pypi:NAME==VERSION"))?,
            ),
            _ => Origin::Local(local(text)?),
        };
        Ok(Self::Server(ServerSource { command: text.into(), origin }))
    }
}

/// A [`crate::Package::identity`] with `version` put in, if it names a package on a registry or in git.
pub fn at_version(identity: &str, version: &str) -> Option<String> {
    let (package, program) = identity.split_at(identity.find('#').unwrap_or(identity.len()));
    let mark = if package.starts_with("oci:") && !version.starts_with("sha256:") { ':' } else { '@' };
    (!package.starts_with('/') && !package.starts_with("http"))
        .then(|| format!("{package}{mark}{version}{program}"))
}

pub(crate) enum Origin {
    Npm(RegistryPackage),
    PyPi(RegistryPackage),
    Git(Repository),
    Image(ImageName),
    /// Canonical, except that a virtual environment's Python keeps its own name.
    Local(PathBuf),
}

/// A package on a registry. No part of it can pass for an option, a path or a URL.
pub(crate) struct RegistryPackage {
    pub name: String,
    /// Python's extras, in their brackets.
    pub extras: String,
    /// Empty for the latest.
    pub version: String,
    pub program: Option<String>,
}

/// An image in an OCI registry. No part of it can change the path of an address.
pub(crate) struct ImageName {
    pub registry: String,
    pub repository: String,
    /// A tag or a digest.
    pub reference: String,
}

/// A package in a git repository. No part of it can pass for an option.
pub(crate) struct Repository {
    /// An `https:`, `http:` or `file:` address, with no login.
    pub url: String,
    pub revision: Option<String>,
    /// The package's folder in it.
    pub subdirectory: String,
    pub program: Option<String>,
    /// Whether it was named as a Node package, which decides where it is a Python one too.
    pub is_npm: bool,
}

impl Origin {
    pub fn identity(&self) -> String {
        let spell = |scheme, RegistryPackage { name, extras, program, .. }: &RegistryPackage| match program {
            Some(program) => format!("{scheme}:{name}{extras}#{program}"),
            None => format!("{scheme}:{name}{extras}"),
        };
        match self {
            Self::Npm(wanted) => spell("npm", wanted),
            Self::PyPi(wanted) => spell("pypi", wanted),
            Self::Git(Repository { url, subdirectory, program, is_npm, .. }) => {
                let folder = (!subdirectory.is_empty()).then(|| format!("subdirectory={subdirectory}"));
                let fragments = folder.iter().chain(program).map(|fragment| format!("#{fragment}"));
                format!("{}git+{url}{}", if *is_npm { "npm:" } else { "" }, fragments.collect::<String>())
            }
            Self::Image(ImageName { registry, repository, .. }) => format!("oci:{registry}/{repository}"),
            Self::Local(path) => path_identity(path),
        }
    }
}

/// The one of the `programs` of `package` that is `named`, or else is its server.
pub(crate) fn choose_program<'a>(
    package: &str,
    named: Option<&str>,
    programs: &[&'a str],
) -> io::Result<&'a str> {
    let chosen = match named {
        Some(program) => programs.iter().copied().find(|name| *name == program),
        None => likely_server(package, programs),
    };
    chosen.ok_or_else(|| match programs {
        [] => problem("it has no program to run"),
        _ => problem(format!("end the source with `#` and one of its programs: {}", programs.join(", "))),
    })
}

/// The only program, or the one that is named after `package`, or the only one with "mcp" in its name.
pub(crate) fn likely_server<'a>(package: &str, programs: &[&'a str]) -> Option<&'a str> {
    let only = |fits: &dyn Fn(&str) -> bool| {
        let mut fitting = programs.iter().copied().filter(|name| fits(name));
        fitting.next().filter(|_| fitting.next().is_none())
    };
    let short = normalized(package.rsplit('/').next().unwrap_or(package));
    only(&|_| true)
        .or_else(|| only(&|name| normalized(name) == short))
        .or_else(|| only(&|name| name.contains("mcp")))
}

/// The spelling by which PyPI compares names.
pub(crate) fn normalized(name: &str) -> String {
    let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    words.join("-").to_ascii_lowercase()
}

/// A package's name without its scope, and without the words that every server's name has.
pub fn capsule_name(package: &str) -> String {
    let words = |text: &str| {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric()).map(str::to_ascii_lowercase);
        words.filter(|word| !["", "mcp", "server"].contains(&word.as_str())).collect::<Vec<_>>().join("-")
    };
    let mut names = package.rsplit('/').map(words);
    names.find(|name| name.parse::<CapsuleName>().is_ok()).unwrap_or("server".into())
}

fn made_of(text: &str, punctuation: &str) -> bool {
    text.len() <= 214 && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn is_name(text: &str) -> bool {
    let is_archive = [".tgz", ".tar", ".tar.gz", ".whl", ".zip"].iter().any(|end| text.ends_with(end));
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && made_of(text, "-_.") && !is_archive
}

fn split_program(text: &str) -> (&str, Option<String>) {
    text.split_once('#').map_or((text, None), |(rest, program)| (rest, Some(program.to_owned())))
}

fn npm(text: &str) -> Option<RegistryPackage> {
    let (text, program) = split_program(text);
    let (name, version) = text.rsplit_once('@').filter(|(name, _)| !name.is_empty()).unwrap_or((text, ""));
    let is_named = match name.strip_prefix('@') {
        Some(scoped) => scoped.split_once('/').is_some_and(|(scope, name)| is_name(scope) && is_name(name)),
        None => is_name(name),
    };
    let is_range = made_of(version, "-+.^~<>=*| ")
        && !version.starts_with('.')
        && !version.ends_with("gz")
        && !version.ends_with(".tar");
    (is_named && is_range).then(|| RegistryPackage {
        name: name.into(),
        extras: String::new(),
        version: version.into(),
        program,
    })
}

fn pypi(text: &str) -> Option<RegistryPackage> {
    let (text, program) = split_program(text);
    let (named, version) = text.split_at(text.find(['=', '@', '<', '>', '~', '!']).unwrap_or(text.len()));
    let (name, extras) = named.split_at(named.find('[').unwrap_or(named.len()));
    let version = match version.strip_prefix('@') {
        Some("latest") => String::new(),
        Some(exact) => format!("=={exact}"),
        None => version.into(),
    };
    (is_name(name) && made_of(extras, "[],-_.") && made_of(&version, "=<>~!.,*+-")).then(|| RegistryPackage {
        name: normalized(name),
        extras: extras.into(),
        version,
        program,
    })
}

/// As Docker reads a name: one with no registry is on Docker Hub.
fn image(text: &str) -> Option<ImageName> {
    let (name, digest) =
        text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest.to_lowercase())));
    let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let (registry, repository) = match name.split_once('/') {
        Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (first, rest),
        _ => ("docker.io", name),
    };
    let official = if registry == "docker.io" && !repository.contains('/') { "library/" } else { "" };
    let is_digest = |digest: &String| {
        digest.strip_prefix("sha256:").is_some_and(|hex| hex.parse::<capsule_policy::Digest>().is_ok())
    };
    let is_valid = made_of(registry, "-.:")
        && repository.split('/').all(is_name)
        && is_name(tag)
        && digest.as_ref().is_none_or(is_digest);
    is_valid.then(|| ImageName {
        registry: registry.into(),
        repository: format!("{official}{repository}"),
        reference: digest.unwrap_or(tag.into()),
    })
}

/// Reads `git+URL[@REVISION][#subdirectory=FOLDER][#PROGRAM]` or `github:OWNER/NAME…`, bare or after `npm:` or `pypi:`.
fn git(text: &str) -> io::Result<Option<Repository>> {
    let bare = text.strip_prefix("npm:").or(text.strip_prefix("pypi:")).unwrap_or(text);
    let address = match (bare.strip_prefix("git+"), bare.strip_prefix("github:")) {
        (Some(address), _) => address.to_owned(),
        (_, Some(path)) => format!("https://github.com/{path}"),
        _ => return Ok(None),
    };
    let mut parts = address.split('#');
    let url = url::Url::parse(parts.next().unwrap_or_default())
        .ok()
        .filter(|url| ["https", "http", "file"].contains(&url.scheme()));
    let mut url =
        url.ok_or_else(|| problem("write it as git+https://HOST/PATH; a cell has none of your SSH keys"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(problem(
            "its address holds a login, which would be stored and shown; put that in ~/.netrc",
        ));
    }
    let path = url.path().to_owned();
    let (path, revision) =
        path.split_once('@').map_or((&*path, None), |(path, revision)| (path, Some(revision.to_owned())));
    url.set_path(path);
    let mut repository = Repository {
        url: url.into(),
        revision,
        subdirectory: String::new(),
        program: None,
        is_npm: text.starts_with("npm:"),
    };
    for fragment in parts {
        match fragment.strip_prefix("subdirectory=") {
            Some(folder) => repository.subdirectory = folder.trim_matches('/').into(),
            None => repository.program = Some(fragment.into()),
        }
    }
    let is_plain = |text: &str| made_of(text, "-_./+") && !text.starts_with('-') && !text.contains("..");
    match repository.revision.as_deref().is_none_or(is_plain) && is_plain(&repository.subdirectory) {
        true => Ok(Some(repository)),
        false => Err(problem("its revision or its subdirectory is not a plain name")),
    }
}

/// A bare name is a program on `PATH`, as in a shell, or else a directory or a file here. One that is both a program
/// and a directory is refused, since a repository chooses the names of its directories.
fn local(text: &str) -> io::Result<PathBuf> {
    let given = Path::new(text);
    let program = (!text.contains('/')).then(|| candidates(given).into_iter().next()).flatten();
    if let Some(program) = program.as_ref().filter(|_| given.is_dir()) {
        return Err(problem(format!(
            "it names both a directory here and a program on PATH; write ./{} for the directory, or {} for the program",
            Escaped(text),
            Escaped(program.display())
        )));
    }
    let path = program.unwrap_or(given.to_owned());
    if text.is_empty() || !path.try_exists().map_err(at(&path))? {
        return Err(problem(
            "it is no folder, file or program on PATH, no name in the catalogue, and starts with none of npm:, pypi:, git+, oci:, registry: and https:",
        ));
    }
    let real = path.canonicalize()?;
    let spelled = std::path::absolute(&path)?;
    match (spelled.parent(), spelled.file_name()) {
        (Some(bin), Some(name)) if real.is_file() && bin.join("../pyvenv.cfg").exists() => {
            Ok(bin.canonicalize()?.join(name))
        }
        _ => Ok(real),
    }
}

/// The name under which a local source is known, and its data is stored.
/// A lossy name could be shared by two paths, and with it their stored data.
pub fn path_identity(path: &Path) -> String {
    path.to_str().map_or_else(|| format!("{path:?}"), str::to_owned)
}
