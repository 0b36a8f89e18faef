//! The `capsule:guest/host` interface.

use capsule_cell::GuestRequests;

use super::State;
use crate::bindings::capsule::guest::host::{Failure, Host};

impl Host for State {
    async fn request(&mut self, message: String) -> wasmtime::Result<Result<String, Failure>> {
        let requests = self.requests.get_or_insert_with(|| {
            Box::new(GuestRequests::new(self.broker.clone(), self.linux_cells.clone()))
        });
        let answer = requests.answer(&message).await?;
        Ok(answer
            .map(|value| value.to_string())
            .map_err(|failure| Failure { code: failure.code, message: failure.message }))
    }
}
