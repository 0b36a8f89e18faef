//! The capsules that a host offers, kept in step with the policy.

pub(crate) mod handler;
pub(crate) mod overlay;
pub(crate) mod version;

use std::path::Path;
use std::sync::{Arc, Weak};

use capsule_broker::bus::Event;
use capsule_journal::Retention;
use capsule_policy::{Base, Capability, CapsuleName, Runtime};
use parking_lot::{Mutex, RwLock};

use crate::caller::Caller;
use crate::capsule::Active;
use crate::catalog::handler::Handler;
use crate::catalog::overlay::Overlay;
use crate::catalog::version::Catalog;
use crate::engines::Engines;
use crate::error::{ActivationError, Error};
use crate::state::State;
use crate::state::policy_file::PolicyFile;

/// Builds the [`Catalog`] again whenever the policy has changed.
pub struct Catalogs {
    pub(crate) state: Arc<State>,
    pub(crate) engines: Engines,
    pub(crate) overlay: Overlay,
    latest: RwLock<Option<Arc<Catalog>>>,
    /// Capsules that are being tried without being installed.
    trials: Mutex<Vec<Weak<Active>>>,
}

impl Catalogs {
    pub(crate) fn new(state: Arc<State>, engines: Engines) -> Self {
        Self {
            state,
            engines,
            overlay: Overlay::default(),
            latest: RwLock::default(),
            trials: Mutex::default(),
        }
    }

    /// The installed capsules as the policy has them now. This costs one `stat` when nothing has
    /// changed, and then returns the same `Arc` as before.
    pub fn current(&self) -> Result<Arc<Catalog>, Error> {
        let known = self.latest.read().clone();
        if let Some(catalog) = known.filter(|catalog| catalog.file.is_current()) {
            return Ok(catalog);
        }
        let mut known = self.latest.write();
        if let Some(catalog) = known.clone().filter(|catalog| catalog.file.is_current()) {
            return Ok(catalog);
        }
        let mut file = PolicyFile::read(&self.state.folders.policy())?;
        self.overlay.adjust(&mut file.policy);
        self.state.services.journal.set_retention(self.get_retention(&file));
        for grant in file.policy.capsules.values().flat_map(|approval| approval.grants.iter()) {
            if let Capability::FsWrite(scope) = grant
                && scope.base() == Base::Root
            {
                self.state.services.programs.distrust(&Path::new("/").join(scope.path()));
            }
        }
        self.state.services.audit.set_cap(file.policy.settings.max_audit_bytes);
        let catalog = Arc::new(Catalog::build(&self.state, &self.overlay, file, known.as_deref()));
        Ok(known.insert(catalog).clone())
    }

    /// The journal's limits. A policy file that is missing, perhaps only while an editor saves it, must not shorten them.
    /// An agent's own configuration needs no such file.
    pub(crate) fn get_retention(&self, file: &PolicyFile) -> Retention {
        match file.exists() || self.overlay.configuration.get().is_some() {
            true => (&file.policy.settings).into(),
            false => Retention::UNLIMITED,
        }
    }

    /// Drops the catalog, with its loaded guests and their spare cells.
    pub(crate) fn forget(&self) {
        self.latest.write().take();
    }

    /// Those of [`Catalog::capsules`] that serve `caller`, as agents are to be offered them. One is
    /// refused too if this machine cannot give it a cell. Where there is a JavaScript capsule, the first use may wait for a trial cell.
    pub async fn offered<'a>(
        &self,
        catalog: &Catalog,
        caller: impl Into<Option<&'a Caller>>,
    ) -> Vec<(CapsuleName, Result<Arc<Active>, Error>)> {
        let caller = caller.into().inspect(|caller| self.state.distrust_workspace(caller));
        let needs_linux = |capsule: &Active| capsule.manifest().runtime == Runtime::Node;
        let linux = match catalog.active().any(|capsule| needs_linux(capsule)) {
            true => {
                let (Engines { linux, sandbox_check, .. }, state) = (&self.engines, self.state.clone());
                sandbox_check.run(linux, &catalog.policy().settings, move || state.watcher.notify()).await
            }
            false => Ok(()),
        };
        let check = |(name, capsule): (&CapsuleName, &Result<Arc<Active>, Error>)| match (capsule, &linux) {
            (Ok(capsule), Err(why)) if needs_linux(capsule) => {
                (name.clone(), Err(ActivationError::from(why.clone()).of(name)))
            }
            _ => (name.clone(), capsule.clone()),
        };
        let serves = |name| {
            caller.is_none_or(|caller| {
                catalog.policy().capsules[name].serves(&caller.principal, &caller.workspace)
            })
        };
        catalog.capsules().filter(|(name, _)| serves(*name)).map(check).collect()
    }

    /// Lets the handlers of a capsule that is not installed run, for as long as it is in use.
    pub(crate) fn add_trial(&self, capsule: &Arc<Active>) {
        let (mut trials, capsule) = (self.trials.lock(), Arc::downgrade(capsule));
        trials.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&capsule));
        trials.push(capsule);
    }

    pub(crate) fn handlers_of(&self, catalog: &Catalog, event: &Event) -> Vec<Handler> {
        let mut all: Vec<_> = catalog.handlers.matching(&event.topic).into_iter().cloned().collect();
        for capsule in self.trials.lock().iter().filter_map(Weak::upgrade) {
            let own = Handler::all_of(&capsule).filter(|(topics, _)| topics.covers(event.topic.as_pattern()));
            all.extend(own.map(|(_, handler)| handler));
        }
        all.retain(|handler| handler.capsule.approval().serves(&event.principal, &event.workspace));
        all.sort_by(|one, other| one.id().cmp(&other.id()));
        all.dedup_by(|one, other| one.id() == other.id());
        all
    }
}
