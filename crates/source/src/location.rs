//! Where a source is fetched from, for callers that got the source from a third party.

use std::io;
use std::path::PathBuf;

use capsule_policy::{Endpoint, Host};
use url::Url;

use crate::errors::problem;
use crate::source::{ImageName, Origin, ServerSource, Source};

const SCHEMES: [&str; 8] = ["npm:", "pypi:", "oci:", "git+", "github:", "registry:", "https://", "http://"];

/// Where the bytes of a source are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SourceLocation {
    /// A package on the user's own npm or Python registry.
    PackageRegistry,
    /// An image, a git repository or a packed capsule that is downloaded from this URL.
    Download(Url),
    /// A remote server, of which nothing is downloaded.
    RemoteServer,
    /// A path on this machine.
    Local(PathBuf),
}

impl SourceLocation {
    /// Locates `source`, which is anything that [`Source::parse`] takes. This sends no request.
    pub fn parse(source: &str) -> io::Result<Self> {
        let parse_url = |text: &str| {
            Url::parse(text).map_err(|error| problem(format!("the source's URL is invalid: {error}")))
        };
        Ok(match Source::parse(source)? {
            Source::Component(path) => Self::Local(path),
            Source::Packed(pack) if pack.is_remote() => Self::Download(parse_url(&pack.place)?),
            Source::Packed(pack) => Self::Local(pack.place.into()),
            Source::Remote(_) => Self::RemoteServer,
            Source::Server(ServerSource { origin, .. }) => match origin {
                Origin::Npm(_) | Origin::PyPi(_) => Self::PackageRegistry,
                Origin::Image(name) => Self::Download(parse_url(&name.format_api_url())?),
                Origin::Local(path) => Self::Local(path),
                Origin::Git(repository) => match parse_url(&repository.url)? {
                    url if url.scheme() == "file" => Self::Local(
                        url.to_file_path()
                            .map_err(|()| problem("the source's file: URL has no local path"))?,
                    ),
                    url => Self::Download(url),
                },
            },
        })
    }
}

/// Returns whether `source` starts with a scheme such as `npm:`. Such a source is never a relative path.
pub fn has_source_scheme(source: &str) -> bool {
    SCHEMES.iter().any(|scheme| source.starts_with(scheme))
}

/// Returns the host and port of `address`, which is a URL or a `HOST[:PORT]` that is reached over HTTPS.
pub fn parse_endpoint(address: &str) -> Option<Endpoint> {
    let url = match address.contains("://") {
        true => Url::parse(address.trim_start_matches("git+")),
        false => Url::parse(&format!("https://{address}")),
    };
    let url = url.ok().filter(|_| !address.starts_with('/'))?;
    Some(Endpoint { host: Host::of(&url).ok()?, port: url.port_or_known_default()? })
}

impl ImageName {
    /// Returns the base URL of the repository in its registry's API.
    pub(crate) fn format_api_url(&self) -> String {
        let host = if self.registry == "docker.io" { "registry-1.docker.io" } else { &self.registry };
        // As for Docker, only a registry on this machine goes without TLS.
        let is_local = ["localhost", "127.0.0.1"].contains(&host.split(':').next().unwrap_or(host));
        format!("{}://{host}/v2/{}", if is_local { "http" } else { "https" }, self.repository)
    }
}
