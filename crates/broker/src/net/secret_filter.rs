//! Restricts the secrets of an installation's cell to some of the URLs on their hosts.

use http::header::AUTHORIZATION;
use http::request::Parts;
use url::Url;

use crate::audit::{Area, Outcome};
use crate::cell_state::SecretFilter;
use crate::{Broker, Refusal};

impl Broker {
    /// Applies `filter` to each later request. Only the first call has an effect.
    pub fn set_secret_filter(&self, filter: SecretFilter) {
        _ = self.net.secret_filter.set(filter);
    }

    /// Returns whether the request `head` for `url` gets its secrets. If not, it is made anonymous.
    pub(super) fn apply_secret_filter(
        &self,
        url: &Url,
        head: &mut Parts,
        target: &str,
    ) -> Result<bool, Refusal> {
        let Some(SecretFilter(filter)) = self.net.secret_filter.get() else { return Ok(true) };
        // The filter sees the normalized `url`, and the server the path as it was written.
        let decision = match url.path() == head.uri.path() {
            true => filter(url),
            false => Err("the path is not normalized".to_owned()),
        };
        let Err(reason) = decision else { return Ok(true) };
        head.headers.remove(AUTHORIZATION);
        self.record(Area::Http, "inject-secret", target, Outcome::Denied, &reason)?;
        self.note(format!("sent {} without your login: {reason}", capsule_policy::Escaped::brief(target)));
        Ok(false)
    }
}
