//! The installed capsules as an MCP server, in both the stateless protocol and the earlier ones.
//!
//! Arguments and results pass through as they are written, and only what policy needs of them is read.

mod handler;
pub mod http;
mod peer;
mod prompts;
mod request;
mod resources;
mod rounds;
mod selection;
pub mod stdio;
mod tools;

use std::sync::{Arc, Weak};

use anyhow::Result;
use capsule_host::policy::{Base, EscapedLines, WorkspaceOrigin};
use capsule_host::{Active, Caller, Catalog, Error, Host};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use self::handler::Handler;
pub use self::selection::{CapsulePredicate, Selection};
pub(crate) use self::tools::MAX_STRUCTURED_BYTES;

/// An MCP server over a host's capsules. Each connection gets a [`Handler`] from it.
#[derive(Clone)]
pub struct McpServer {
    host: Arc<Host>,
    selection: Arc<Selection>,
    handlers: Arc<Mutex<Vec<Weak<Handler>>>>,
    _reports: Arc<AbortOnDropHandle<()>>,
}

/// A client that is connected.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Agent {
    /// What it calls itself.
    pub name: String,
    /// On whose behalf its calls run.
    pub principal: String,
    /// Its workspace.
    pub workspace: String,
}

impl McpServer {
    /// Reports the capsules that cannot be served, now and whenever the policy changes.
    pub async fn start(host: &Arc<Host>, caller: &Caller, selection: Selection) -> Result<Self> {
        let (changes, catalog) = (host.state().changes(), host.catalog()?);
        selection.named_capsules().iter().try_for_each(|name| catalog.capsule(name).map(drop))?;
        let selection = Arc::new(selection);
        report(host, &catalog, caller, &selection).await;
        // Most of what the first call to a server must set up is the same for any of them.
        let is_server = |capsule: &&Arc<Active>| {
            capsule.manifest().runtime.is_session() && selection.contains(&capsule.manifest().name)
        };
        if let (Some(tool), host, caller) =
            (catalog.active().filter(is_server).flat_map(Active::tools).next(), host.clone(), caller.clone())
        {
            tokio::spawn(async move { host.calls().preload(&caller, &tool).await });
        }
        let reports =
            tokio::spawn(report_changes(host.clone(), caller.clone(), selection.clone(), catalog, changes));
        Ok(Self {
            host: host.clone(),
            selection,
            handlers: Arc::default(),
            _reports: AbortOnDropHandle::new(reports).into(),
        })
    }

    /// The server for one connection.
    pub fn handler(&self, caller: Caller) -> Arc<Handler> {
        let (handler, mut all) = (Arc::new(Handler::new(self.clone(), caller)), self.handlers.lock());
        // The list is tidied only when it would have to grow.
        if all.len() == all.capacity() {
            all.retain(|handler| handler.strong_count() > 0);
        }
        all.push(Arc::downgrade(&handler));
        handler
    }

    /// The clients that have sent a request, and are still connected.
    pub fn agents(&self) -> Vec<Agent> {
        let open: Vec<_> = self.handlers.lock().iter().filter_map(Weak::upgrade).collect();
        let describe = |handler: &Arc<Handler>| {
            let (principal, workspace) = (
                handler.caller.principal().to_string(),
                handler.caller.workspace().path.display().to_string(),
            );
            Some(Agent { name: handler.client_name.get()?.clone(), principal, workspace })
        };
        open.iter().filter(|handler| !handler.closed.is_cancelled()).filter_map(describe).collect()
    }

    /// The capsules that `caller` is offered.
    async fn capsules(&self, caller: &Caller) -> Result<Vec<Arc<Active>>, Error> {
        let all = self.host.catalogs().offered(&*self.host.catalog()?, caller).await;
        Ok(all
            .into_iter()
            .filter(|(name, _)| self.selection.contains(name))
            .flat_map(|(_, capsule)| capsule)
            .collect())
    }
}

/// A new name for a session or a waiting request.
fn unguessable() -> Result<String, getrandom::Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map(|()| hex::encode(bytes))
}

async fn report_changes(
    host: Arc<Host>,
    caller: Caller,
    selection: Arc<Selection>,
    first: Arc<Catalog>,
    mut changes: watch::Receiver<()>,
) {
    let mut known = Some(first);
    while changes.changed().await.is_ok() {
        let now = host.catalog();
        match (&known, &now) {
            (Some(known), Ok(now)) if Arc::ptr_eq(known, now) => {}
            (None, Err(_)) => {}
            (_, Ok(now)) => report(&host, now, &caller, &selection).await,
            (_, Err(error)) => tracing::warn!("every call is refused until the policy is mended: {error}"),
        }
        known = now.ok();
    }
}

async fn report(host: &Host, catalog: &Catalog, caller: &Caller, selection: &Selection) {
    for (name, capsule) in
        host.catalogs().offered(catalog, None).await.iter().filter(|(name, _)| selection.contains(name))
    {
        match capsule {
            Err(error) => {
                host.state().leave_out(caller, name, error);
                tracing::warn!("{name} is not served: {}", EscapedLines(error));
            }
            Ok(capsule) => {
                capsule.withholding().inspect(|notice| tracing::warn!("{notice}"));
                let mut scopes = capsule.authority().held().scopes();
                if caller.workspace().origin == WorkspaceOrigin::ImpliedHome
                    && scopes.any(|scope| scope.base() == Base::Workspace)
                {
                    tracing::warn!(
                        "{name} gets no workspace, since this is the home folder or above it; pass --workspace DIR"
                    );
                }
            }
        }
    }
}
