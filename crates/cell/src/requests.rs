//! What a guest asks of its host where it has no standard interface: one JSON message for each
//! operation, the same from every engine. This only translates; the broker decides.

mod events;
mod files;
mod kv;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use capsule_broker::identity::Query;
use capsule_broker::{Broker, Exceeded, Fault, ProgressUpdate, Refusal};
use parking_lot::Mutex;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::events::EventRequest;
use self::files::FileRequest;
use self::kv::KvRequest;
use crate::command::{Command, Spawn};
use crate::linux::cells::LinuxCells;

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "camelCase")]
enum Request {
    Env,
    Progress(ProgressUpdate),
    Spawn(Spawn),
    CommandRead {
        id: u64,
    },
    CommandWait {
        id: u64,
    },
    CommandKill {
        id: u64,
    },
    #[serde(untagged)]
    File(FileRequest),
    #[serde(untagged)]
    Kv(KvRequest),
    #[serde(untagged)]
    Event(EventRequest),
    #[serde(untagged)]
    Identity(Query),
}

/// A failed request, as the guest sees it.
#[derive(Debug, Serialize)]
pub struct RequestFailure {
    /// The name of its error number, such as `EACCES`.
    pub code: String,
    /// Its cause.
    pub message: String,
}

/// Answers a guest's requests to its host, such as for a store or a command, during one call. Dropping it
/// ends the call's commands.
pub struct GuestRequests {
    broker: Arc<Broker>,
    linux_cells: Arc<LinuxCells>,
    turns: Arc<Semaphore>,
    background_room: Arc<Semaphore>,
    background: Mutex<HashMap<u64, (Arc<Command>, OwnedSemaphorePermit)>>,
    last_id: AtomicU64,
}

impl GuestRequests {
    /// Commands run in `linux_cells`, whichever engine asks for them.
    pub fn new(broker: Arc<Broker>, linux_cells: Arc<LinuxCells>) -> Self {
        let [turns, background_room] =
            [(); 2].map(|()| Arc::new(Semaphore::new(broker.config().limits.max_commands as usize)));
        Self {
            broker,
            linux_cells,
            turns,
            background_room,
            background: Mutex::default(),
            last_id: AtomicU64::new(0),
        }
    }

    /// The outer error ends the call, and the inner one is the guest's to handle.
    pub async fn answer(&self, message: &str) -> Result<Result<Value, RequestFailure>, Fault> {
        match self.perform(message).await {
            Ok(value) => Ok(Ok(value)),
            Err(Refusal::Fault(fault)) => Err(fault),
            Err(refusal) => {
                let code = format!("{:?}", nix::errno::Errno::from_raw(refusal.errno().raw_os_error()));
                Ok(Err(RequestFailure { code, message: refusal.to_string() }))
            }
        }
    }

    async fn perform(&self, message: &str) -> Result<Value, Refusal> {
        let malformed =
            |_| std::io::Error::new(std::io::ErrorKind::InvalidInput, "no operation takes these arguments");
        match serde_json::from_str(message).map_err(malformed)? {
            Request::Env => {
                Ok(self.broker.env().map(|(name, value)| (name.to_string(), Value::from(value))).collect())
            }
            Request::File(request) => self.off_thread(|broker| request.answer(broker)).await,
            Request::Kv(request) => self.off_thread(|broker| request.answer(broker)).await,
            Request::Event(request) => request.answer(&self.broker).await,
            Request::Identity(query) => {
                self.off_thread(move |broker| Ok(json!(broker.identity(&query)?))).await
            }
            Request::Progress(step) => Ok(json!(self.broker.report(self.broker.reason().progress(), step))),
            Request::Spawn(spawn) => self.spawn(spawn).await,
            Request::CommandRead { id } => Ok(json!(self.command(id)?.read()?)),
            Request::CommandKill { id } => self.command(id).map(|command| json!(command.kill())),
            Request::CommandWait { id } => {
                let command = self.command(id)?;
                command.wait().await;
                self.background.lock().remove(&id);
                Ok(json!(command.read()?))
            }
        }
    }

    /// A background command counts until it is waited for, since its output is kept until then. While
    /// `maxCommands` of those stand, every command is refused; otherwise it waits for a turn.
    async fn spawn(&self, spawn: Spawn) -> Result<Value, Refusal> {
        let limit = self.broker.config().limits.max_commands;
        let Ok(room) = self.background_room.clone().try_acquire_owned() else {
            let exceeded = Exceeded { what: "the number of commands at once", setting: "maxCommands", limit };
            return Err(self.broker.command_exceeded(&spawn.argv, exceeded));
        };
        let room = spawn.background.then_some(room);
        let turn = self.turns.clone().acquire_owned().await.map_err(|_| Fault::Over)?;
        let command = Command::start(&self.linux_cells, &self.broker, spawn, turn).await?;
        if let Some(room) = room {
            let id = self.last_id.fetch_add(1, Ordering::Relaxed);
            self.background.lock().insert(id, (Arc::new(command), room));
            return Ok(id.into());
        }
        command.wait().await;
        Ok(json!(command.read()?))
    }

    fn command(&self, id: u64) -> Result<Arc<Command>, Refusal> {
        Ok(self.background.lock().get(&id).ok_or(Errno::SRCH)?.0.clone())
    }

    async fn off_thread(
        &self,
        work: impl FnOnce(&Arc<Broker>) -> Result<Value, Refusal> + Send + 'static,
    ) -> Result<Value, Refusal> {
        let broker = self.broker.clone();
        tokio::task::spawn_blocking(move || work(&broker)).await.map_err(std::io::Error::from)?
    }
}
