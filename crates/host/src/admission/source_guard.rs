//! Keeps the private-address guard on for a source that a third party chose.
//!
//! An installation's brokers exempt the source's endpoint from that guard, because the operator normally typed it. The
//! exemption is removed from the brokers themselves, so the address that is checked is the one that is dialled.

use std::sync::Arc;

use capsule_broker::{CapsuleConfig, FailureNote};
use capsule_policy::{Endpoint, Reason, Settings};
use capsule_source::{InstallCells, SourceLocation, parse_endpoint};

use crate::admission::wrap::WrapOptions;
use crate::error::Error;

/// The endpoint of a source that the operator neither typed nor allowed with `allow_fetch`.
pub(super) struct SourceGuard {
    endpoint: Endpoint,
    origin: String,
}

impl SourceGuard {
    /// Returns `None` if the operator named the endpoint of `source`, or if nothing is downloaded from one.
    pub fn new(source: &str, options: &WrapOptions) -> Option<Self> {
        if !options.is_third_party_source {
            return None;
        }
        let Ok(SourceLocation::Download(url)) = SourceLocation::parse(source) else { return None };
        let endpoint = parse_endpoint(url.as_str())?;
        let is_allowed =
            options.allow_fetch.iter().any(|address| parse_endpoint(address).as_ref() == Some(&endpoint));
        (!is_allowed).then(|| Self { endpoint, origin: url.origin().ascii_serialization() })
    }

    /// Returns `cells` with brokers that refuse the endpoint if it has a private address.
    pub fn restrict_cells(&self, InstallCells { linux, new_broker }: InstallCells) -> InstallCells {
        let endpoint = self.endpoint.clone();
        InstallCells {
            linux,
            new_broker: Arc::new(move |mut config: CapsuleConfig, secrets| {
                let mut private = config.authority.private().clone();
                private.remove(&endpoint);
                config.authority = config.authority.allowing_private(private);
                new_broker(config, secrets)
            }),
        }
    }

    /// Returns [`Error::PrivateSource`] if the endpoint has a private address, and otherwise `error`, with which the
    /// installation failed. This opens no connection.
    pub async fn explain_failure(self, cells: &InstallCells, settings: &Settings, error: Error) -> Error {
        let Ok(name) = "installation".parse() else { return error };
        let config = CapsuleConfig::for_any_host(name, settings.clone(), Default::default());
        let broker = (cells.new_broker)(config, Vec::new());
        let call = broker.begin_call();
        _ = broker.admit_http(&self.endpoint).await;
        let is_private = call.into_notes(true).iter().any(|note| {
            matches!(note, FailureNote::Denied { denial, .. } if matches!(denial.reason, Reason::PrivateAddress { .. }))
        });
        if is_private { Error::PrivateSource { origin: self.origin } } else { error }
    }
}
