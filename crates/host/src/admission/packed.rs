//! Capsules that are handed over as one file.

use std::io;

use capsule_source::{Downloader, InstallCells, PackSource, Source};

use crate::admission::Admission;
use crate::admission::verified::{Verified, max_pack_bytes, read_alone};
use crate::caller::Caller;
use crate::error::{Error, cannot};

impl Admission {
    /// Reads or downloads a packed capsule. One from an address needs a digest, unless it `is_pinned` some other way.
    pub(super) async fn fetch_packed(
        &self,
        cells: &InstallCells,
        source: PackSource,
        is_pinned: bool,
    ) -> Result<Verified, Error> {
        let (catalog, location) = (self.cells.catalogs.current()?, source.place.as_str());
        let (limit, failed) = (max_pack_bytes(catalog.policy()), |error: io::Error| {
            cannot("install", location.as_ref())(error)
        });
        let (identity, bytes) = if !source.is_remote() {
            read_alone(location.as_ref(), limit).map(|(identity, file)| (identity, file.bytes().to_vec()))?
        } else if source.digest.is_some() || is_pinned {
            let downloader = Downloader::new(cells, &catalog.policy().settings, location).map_err(failed)?;
            let download =
                async { downloader.get(location, "*/*", None).await?.successful()?.bytes(limit).await };
            (location.to_owned(), download.await.map_err(failed)?)
        } else {
            return Err(failed(io::Error::other(
                "add it with the digest that its author gives, as ADDRESS#sha256=DIGEST",
            )));
        };
        source.check(&bytes).map_err(failed)?;
        Verified::unpack(identity, &bytes, catalog.policy())
    }

    /// Uploads `capsule` to `oci:REGISTRY/NAME[:TAG]` with the user's Docker login, and returns the source that pins it.
    pub async fn push(&self, caller: &Caller, capsule: &Verified, to: &str) -> Result<String, Error> {
        let (installer, cells) = (self.state.installer.clone(), self.install_cells(caller));
        let (settings, capsule) = (self.cells.catalogs.current()?.policy().settings.clone(), capsule.clone());
        let name = format!("oci:{}", to.strip_prefix("oci:").unwrap_or(to));
        let push = move || match Source::parse(&name)? {
            Source::Server(to) => {
                installer.push(&to, (&capsule.pack()?, &capsule.manifest.version), &settings, &cells)
            }
            _ => Err(io::ErrorKind::InvalidInput.into()),
        };
        tokio::task::spawn_blocking(push)
            .await
            .map_err(io::Error::from)
            .flatten()
            .map_err(cannot("push to", to.as_ref()))
    }
}
