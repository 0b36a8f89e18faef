//! A broker with no host and no cell, in a scratch folder.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use capsule_broker::audit::{AuditLog, Outcome, Reader};
use capsule_broker::bus::{Bus, Delivery, Event, Handlers};
use capsule_broker::{Broker, CallReason, CapsuleConfig, Secret, Services, StorePaths};
use capsule_policy::{
    Authority, Capabilities, Grants, Limits, Runtime, ScopeRoots, Settings, Workspace, WorkspaceOrigin,
};

struct NoHandlers;

impl Handlers for NoHandlers {
    fn dispatch(&self, _: &Arc<Event>) -> Delivery {
        Delivery::default()
    }
}

pub struct Rig {
    root: tempfile::TempDir,
    pub services: Arc<Services>,
    pub config: CapsuleConfig,
    pub secrets: Vec<Secret>,
    pub reason: CallReason,
    pub origin: WorkspaceOrigin,
}

impl Rig {
    /// `grants` is a table of capabilities.
    pub fn new(grants: &str) -> Self {
        let root = tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap();
        let state = root.path().join("state");
        [&state, &root.path().join("workspace")]
            .into_iter()
            .for_each(|folder| std::fs::create_dir(folder).unwrap());
        let grants: Capabilities = toml::from_str(grants).unwrap();
        let config = CapsuleConfig {
            authority: Authority::new(&grants, &Grants::all(&grants)).unwrap(),
            stores: StorePaths {
                own: state.join("own"),
                shared: state.join("shared"),
                identities: state.join("identities"),
                socket: state.join("socket"),
            },
            ..CapsuleConfig::without_grants(
                "tool".parse().unwrap(),
                Limits::defaults(Runtime::Wasm),
                Settings::default(),
            )
        };
        let audit = Arc::new(AuditLog::new(state.join("audit"), 8 << 20).unwrap());
        let services = Services {
            audit: audit.clone(),
            moves_lock: state.join("moves"),
            journal: capsule_journal::Journal::new(state.join("undo")),
            databases: Default::default(),
            protection_index: Default::default(),
            content_scanner: Default::default(),
            programs: capsule_broker::programs::Programs::new(state.join("writable")).into(),
            bus: Bus::new(audit, Weak::<NoHandlers>::new()),
        };
        Self {
            root,
            services: services.into(),
            config,
            secrets: Vec::new(),
            reason: CallReason::Tool(None),
            origin: WorkspaceOrigin::Named,
        }
    }

    /// A path relative to the workspace.
    pub fn path(&self, path: &str) -> PathBuf {
        path.strip_prefix("../")
            .map_or_else(|| self.root.path().join("workspace").join(path), |path| self.root.path().join(path))
    }

    pub fn broker(&self) -> Arc<Broker> {
        let roots = ScopeRoots {
            workspace: Workspace { path: self.path("../workspace").into(), origin: self.origin },
            home: self.path("../state/home"),
            data: self.path("../state/data"),
            state: [self.path("../state")].into(),
        };
        let (config, secrets) = (self.config.clone().into(), self.secrets.clone());
        Arc::new(Broker::new(
            self.services.clone(),
            config,
            Default::default(),
            roots,
            secrets,
            self.reason.clone(),
        ))
    }

    /// How many records of the audit log have this outcome.
    pub fn recorded(&self, outcome: Outcome) -> usize {
        Reader::new(&self.path("../state/audit"))
            .last(usize::MAX, |record| record.outcome == outcome)
            .unwrap()
            .len()
    }
}
