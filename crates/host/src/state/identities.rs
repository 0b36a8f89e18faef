//! The operator's use of the identity store.

use std::io;

use capsule_broker::identity::{Account, Answer, Asker, Identities, Query, User};

use crate::caller::Caller;
use crate::error::{Error, cannot};
use crate::state::State;

impl State {
    /// Answers `query` with no gate and no limit. A change is audited before it is made.
    pub fn identity(&self, caller: &Caller, query: &Query) -> Result<Answer, Error> {
        if !matches!(query, Query::Resolve(_) | Query::ListLinks { .. }) {
            let (operation, target) = query.label();
            self.record_change(caller, "", operation, &target, "")?;
        }
        self.with_identities(|store| {
            store.answer(query, Asker::Operator)?.ok_or(io::ErrorKind::StorageFull.into())
        })
    }

    /// Every user, in order of name, with their accounts.
    pub fn users(&self) -> Result<Vec<(User, Vec<Account>)>, Error> {
        self.with_identities(|store| store.users())
    }

    fn with_identities<T>(&self, work: impl FnOnce(Identities<'_>) -> io::Result<T>) -> Result<T, Error> {
        let path = self.folders.identities();
        work(Identities(&self.services.databases, &path))
            .map_err(cannot("do that in the identity store", &path))
    }
}
