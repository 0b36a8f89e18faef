//! `capsule serve`.

pub mod imported;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use capsule_host::policy::CapsuleName;
use capsule_host::{Caller, Host};

use capsule_serve::control;
use capsule_serve::mcp::{self, CapsulePredicate, McpServer, Selection};

use self::imported::{ImportedCapsules, list_capsules_with_original_names, list_duplicated_capsules};
use crate::terminal;

/// How long the events that are queued get to be handled, once the clients and uplinks have gone.
const DRAIN: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// Run the uplinks too, and go on until a signal comes, even if standard input ends
    #[arg(long)]
    uplinks: bool,
    /// Serve only this capsule
    #[arg(long, value_name = "NAME")]
    only: Vec<CapsuleName>,
    #[command(flatten)]
    http: mcp::http::Options,
}

fn select_capsules(host: &Arc<Host>, caller: &Caller, options: &Options) -> Selection {
    let create_predicate = |capsules: ImportedCapsules| -> CapsulePredicate {
        // No imported entry, and no entry from `connect`, uses HTTP.
        let is_stdio = options.http.http.is_none();
        Box::new(move |name: &CapsuleName| is_stdio && capsules.contains(name))
    };
    match &options.only[..] {
        [] => Selection::All {
            is_excluded: create_predicate(ImportedCapsules::new(host, caller, list_duplicated_capsules)),
        },
        [name] => Selection::Single {
            name: name.clone(),
            keeps_original_names: create_predicate(ImportedCapsules::new(
                host,
                caller,
                list_capsules_with_original_names,
            )),
        },
        names => Selection::Several(names.to_vec()),
    }
}

pub async fn run(host: Arc<Host>, caller: Caller, options: Options) -> Result<()> {
    let served = McpServer::start(&host, &caller, select_capsules(&host, &caller, &options)).await?;
    let uplinks = options.uplinks.then(|| host.events().start_uplinks(&caller)).transpose()?;
    let control = async {
        let Err(error) = control::serve(&host, &caller, &served, uplinks.as_ref()).await;
        tracing::warn!("`capsule publish` and `capsule watch` cannot reach this host: {error:#}");
        std::future::pending().await
    };
    let clients = async {
        // It hears signals itself, in order to drain.
        if options.http.http.is_some() {
            return mcp::http::serve(served.clone(), caller.clone(), options.http).await;
        }
        let stdio = async {
            mcp::stdio::serve(served.handler(caller.clone())).await?;
            if options.uplinks { std::future::pending().await } else { Ok(()) }
        };
        tokio::select! {
            outcome = stdio => outcome,
            stopped = capsule_serve::told_to_stop() => Ok(stopped?),
        }
    };
    let outcome = tokio::select! {
        biased;
        never = control => never,
        outcome = clients => outcome,
    };
    if let Some(uplinks) = uplinks {
        uplinks.stop().await;
    }
    _ = terminal::unless_stopped(async { Ok(tokio::time::timeout(DRAIN, host.events().settle()).await?) })
        .await;
    outcome
}
