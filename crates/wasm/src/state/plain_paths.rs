//! What a plain component's paths mean.

use std::path::{Path, PathBuf};

use capsule_broker::Broker;
use capsule_policy::Base;

/// The host path for `path` in the guest's `/`. WASI's libc starts in `/` and hands `a` and `/a`
/// over alike, and no SDK enters the workspace first. So a path starts in the workspace unless it
/// leads into a place that the guest knows by an absolute name. The broker checks the outcome.
pub fn host_path(broker: &Broker, path: &str) -> PathBuf {
    let (absolute, roots) = (Path::new("/").join(path), broker.roots());
    let mut scopes = broker.config().authority.requested().scopes();
    let is_absolute = absolute.starts_with(&roots.workspace.path)
        || [Base::Workspace, Base::Home, Base::Data]
            .iter()
            .any(|base| absolute.starts_with(base.guest_path()))
        || scopes.any(|scope| scope.base() == Base::Root && roots.contains(scope, &absolute));
    broker.host_path(&if is_absolute { absolute } else { Base::Workspace.guest_path().join(path) })
}
