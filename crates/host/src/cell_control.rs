//! Lets an undo in any process stop the servers and uplinks that use its files.
//!
//! A host with such a cell listens on a socket in the state directory, which no cell can reach. A connection carries
//! one [`Request`] and one reply, each a line of JSON.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use capsule_broker::Broker;
use capsule_journal::FileId;
use capsule_os::socket::ExclusiveSocket;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::json_lines::{receive_message, send_message};

/// A host that does not answer a query within this time has been suspended.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// Covers the end of a running call, and then the cell's exit.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// Selects the cells that have one of `file_ids` open, or have one of `cell_ids`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub file_ids: HashSet<FileId>,
    pub cell_ids: Vec<u64>,
    /// Whether to stop them, and to reply once they have exited.
    pub should_stop: bool,
}

/// A cell that a [`Request`] selected.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct AffectedCell {
    pub capsule: String,
    pub host_pid: u32,
    pub cell_id: Option<u64>,
}

/// The long-running cells of one host.
pub(crate) struct CellControl {
    directory: PathBuf,
    cells: Arc<Mutex<Vec<Weak<Cell>>>>,
    listener: Mutex<Option<(ExclusiveSocket, AbortOnDropHandle<io::Result<()>>)>>,
}

struct Cell {
    broker: Arc<Broker>,
    stop_requested: CancellationToken,
    exited: CancellationToken,
}

/// Held by a cell's supervisor. Dropping it reports that the cell has exited.
pub(crate) struct Registration(Arc<Cell>);

impl Registration {
    /// Returns when an undo needs the cell to stop.
    pub async fn wait_for_stop_request(&self) {
        self.0.stop_requested.cancelled().await;
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.broker.end();
        self.0.broker.journal().flush();
        self.0.exited.cancel();
    }
}

impl CellControl {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, cells: Arc::default(), listener: Mutex::default() }
    }

    /// Registers the cell of `broker`. If the socket cannot be bound, an undo finds the cell's files in use and refuses.
    pub fn register(&self, broker: Arc<Broker>) -> Registration {
        let mut listener = self.listener.lock();
        if listener.as_ref().is_none_or(|(_, task)| task.is_finished()) {
            *listener = self
                .bind()
                .inspect_err(|error| {
                    tracing::warn!("cannot listen in {:?} for `capsule undo`: {error}", self.directory)
                })
                .ok();
        }
        let cell = Arc::new(Cell {
            broker,
            stop_requested: CancellationToken::new(),
            exited: CancellationToken::new(),
        });
        let mut cells = self.cells.lock();
        cells.retain(|cell| cell.strong_count() > 0);
        cells.push(Arc::downgrade(&cell));
        Registration(cell)
    }

    fn bind(&self) -> io::Result<(ExclusiveSocket, AbortOnDropHandle<io::Result<()>>)> {
        // Listing deletes the sockets that killed hosts have left.
        ExclusiveSocket::list_bound(&self.directory);
        let name = format!("{:016x}.sock", getrandom::u64().map_err(io::Error::other)?);
        let (socket, listener) = ExclusiveSocket::bind(&self.directory.join(name))?;
        Ok((socket, AbortOnDropHandle::new(tokio::spawn(accept_requests(listener, self.cells.clone())))))
    }

    /// Waits until every registered server has exited, and then stops listening.
    pub async fn close(&self) {
        let cells: Vec<_> = self.cells.lock().iter().filter_map(Weak::upgrade).collect();
        let servers = cells.into_iter().filter(|cell| !cell.broker.reason().is_uplink());
        let exits: Vec<_> = servers.map(|cell| cell.exited.clone()).collect();
        join_all(exits.iter().map(CancellationToken::cancelled)).await;
        self.listener.lock().take();
    }

    /// Sends `request` to every host of the state directory, this one included.
    pub async fn broadcast(&self, request: &Request) -> Vec<AffectedCell> {
        let exchange = async |path: &Path| {
            let mut socket = BufReader::new(ExclusiveSocket::connect(path).ok()?);
            send_message(&mut socket, request).await?;
            receive_message::<Vec<AffectedCell>>(&mut socket).await
        };
        let timeout = if request.should_stop { STOP_TIMEOUT } else { QUERY_TIMEOUT };
        let paths = ExclusiveSocket::list_bound(&self.directory);
        let replies = join_all(paths.iter().map(|path| tokio::time::timeout(timeout, exchange(path)))).await;
        replies.into_iter().flatten().flatten().flatten().collect()
    }
}

async fn accept_requests(listener: UnixListener, cells: Arc<Mutex<Vec<Weak<Cell>>>>) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let socket = listener.accept().await?.0;
        while connections.try_join_next().is_some() {}
        connections.spawn(handle_request(socket, cells.clone()));
    }
}

async fn handle_request(socket: UnixStream, cells: Arc<Mutex<Vec<Weak<Cell>>>>) -> Option<()> {
    let mut socket = BufReader::new(socket);
    let Request { file_ids, cell_ids, should_stop } = receive_message(&mut socket).await?;
    let mut cells: Vec<_> = cells.lock().iter().filter_map(Weak::upgrade).collect();
    cells.retain(|cell| cell.broker.journal().is_affected(&file_ids, &cell_ids));
    if should_stop {
        for cell in &cells {
            // What the cell writes as it exits goes to a record of its own.
            cell.broker.journal().flush();
            cell.stop_requested.cancel();
        }
        join_all(cells.iter().map(|cell| cell.exited.cancelled())).await;
    }
    let describe = |cell: Arc<Cell>| AffectedCell {
        capsule: cell.broker.config().capsule.to_string(),
        host_pid: std::process::id(),
        cell_id: cell.broker.journal().cell_id(),
    };
    send_message(&mut socket, &cells.into_iter().map(describe).collect::<Vec<_>>()).await
}
