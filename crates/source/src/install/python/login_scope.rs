//! Restricts an index's login in a step that runs package code.
//!
//! A source build shares its cell with pip or uv, so the broker cannot tell their requests apart. It adds the login
//! only for the pages and files of a fixed set of projects, which no package's metadata extends.

use std::collections::BTreeSet;

use capsule_broker::net::SecretFilter;
use percent_encoding::percent_decode_str;
use url::Url;

use crate::install::registries::PythonSettings;
use crate::source::normalized;

/// The common public build backends and their dependencies.
const BUILD_TOOLS: &str = "calver cffi cmake cython editables flit-core hatch-fancy-pypi-readme hatch-vcs \
    hatchling maturin meson meson-python ninja numpy packaging patchelf \
    pathspec pbr pdm-backend pip pluggy poetry-core pycparser pyproject-metadata \
    pytest-runner scikit-build-core semantic-version setuptools setuptools-rust setuptools-scm tomli tomlkit \
    trove-classifiers typing-extensions uv-build vcs-versioning wheel";

struct LoginScope {
    /// The `--index-url`, `--extra-index-url` and `--find-links` that have a login.
    login_urls: Vec<Url>,
    /// Normalized project names.
    projects: BTreeSet<String>,
}

/// Returns the filter for a step that installs `requirements`, or `None` if no index has a login.
/// `operator_requirements` are those of `--with`.
pub(super) fn create_filter(
    settings: &PythonSettings,
    requirements: &[String],
    operator_requirements: &[String],
) -> Option<SecretFilter> {
    if settings.access.secrets.is_empty() {
        return None;
    }
    // A project's author can list a name that is never installed from the index: with a false marker, or with a URL.
    let unconditional = requirements.iter().filter(|requirement| !requirement.contains([';', '@']));
    let names = unconditional
        .chain(operator_requirements)
        .filter_map(|requirement| parse_requirement_name(requirement));
    let urls = settings.options.iter().filter_map(|option| Url::parse(option.split_once('=')?.1).ok());
    let scope = LoginScope {
        login_urls: urls.filter(|url| !url.username().is_empty() || url.password().is_some()).collect(),
        projects: names.chain(BUILD_TOOLS.split(' ').map(String::from)).collect(),
    };
    Some(SecretFilter(Box::new(move |url| scope.check_request(url))))
}

impl LoginScope {
    /// Fails with the reason if a request for `url` must not have the login.
    fn check_request(&self, url: &Url) -> Result<(), String> {
        match self.find_requested_project(url)? {
            Some(project) if !self.projects.contains(&project) => {
                let project = capsule_policy::Escaped::brief(&project);
                Err(format!(
                    "a source build gets no login for {project}. If it needs that, pass --with {project}"
                ))
            }
            _ => Ok(()),
        }
    }

    /// Returns the project whose page or file `url` is, or `None` if `url` is a configured one or has no login.
    fn find_requested_project(&self, url: &Url) -> Result<Option<String>, &'static str> {
        let path = decode_path(url);
        let (parent, name) = path.rsplit_once('/').unwrap_or_default();
        // A secret is bound to its host, whatever the scheme.
        let same_host = self.login_urls.iter().filter(|index| index.host() == url.host());
        let index_paths = Vec::from_iter(same_host.map(decode_path));
        if index_paths.is_empty() || (index_paths.contains(&path) && url.query().is_none()) {
            return Ok(None);
        }
        // Some indexes redirect a project's page to another directory, such as devpi's `+simple`.
        let is_in_index = index_paths.iter().any(|index| index == parent) || parent.ends_with("simple");
        let page_project = (is_in_index && url.query().is_none()).then(|| normalized(name));
        // A server could end the path at one of these characters, or resolve it to another one.
        let is_ambiguous = path.contains([';', '?', '#', '\\', '%', '\0']) || path.contains("/..");
        match parse_file_project(name).or(page_project) {
            Some(project) if !is_ambiguous => Ok(Some(project)),
            _ => Err("the URL is neither a project's page nor a distribution"),
        }
    }
}

/// Returns the normalized name at the start of the PEP 508 `requirement`.
pub(super) fn parse_requirement_name(requirement: &str) -> Option<String> {
    let name =
        requirement.trim_start().split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).next()?;
    name.starts_with(|c: char| c.is_ascii_alphanumeric()).then(|| normalized(name))
}

/// Returns the project of a wheel, a source distribution or the PEP 658 metadata of either.
pub(super) fn parse_file_project(file_name: &str) -> Option<String> {
    let file_name = file_name.strip_suffix(".metadata").unwrap_or(file_name);
    let project = match file_name.strip_suffix(".whl") {
        Some(stem) => stem.split_once('-')?.0,
        None => {
            [".tar.gz", ".zip"].iter().find_map(|suffix| file_name.strip_suffix(suffix))?.rsplit_once('-')?.0
        }
    };
    Some(normalized(project))
}

/// Returns the percent-decoded path of `url`, without a trailing slash.
fn decode_path(url: &Url) -> String {
    percent_decode_str(url.path()).decode_utf8_lossy().trim_end_matches('/').to_owned()
}
