//! Questions that wait for `capsule approvals`. Each has a socket in the state folder, which no cell can reach.
//! A connection is sent the question as a line of JSON, and may send an answer, which is echoed if it counts.

use std::io;

use capsule_broker::Answer;
use capsule_os::socket::ExclusiveSocket;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::net::UnixStream;

use crate::json_lines::{receive_message, send_message};
use crate::state::folders::Folders;

/// What the user is asked, in Capsule's own words.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Question {
    /// Its lines. Whatever a guest chose is escaped in them.
    pub text: String,
    /// The answers that it takes.
    pub choices: Vec<Answer>,
}

impl Question {
    /// What it means to give `answer`.
    pub fn meaning(answer: Answer) -> &'static str {
        match answer {
            Answer::Once => "Yes, for this call",
            Answer::Connection => "Yes, until this agent disconnects",
            Answer::Always => "Yes, always",
            Answer::No => "No",
        }
    }
}

/// A question that some host is waiting on.
pub struct WaitingQuestion {
    /// When it was asked, a dash, and the id of its host's process.
    pub id: String,
    /// The question.
    pub question: Question,
    socket: BufReader<UnixStream>,
}

impl WaitingQuestion {
    /// Gives `answer`, and says whether the question was still waiting.
    pub async fn answer(mut self, answer: Answer) -> bool {
        send_message(&mut self.socket, &answer).await.is_some()
            && receive_message(&mut self.socket).await == Some(answer)
    }
}

/// Waits for someone to answer `question`.
pub(super) async fn ask(folders: &Folders, question: &Question) -> io::Result<Answer> {
    let name = format!("{}-{}.sock", jiff::Timestamp::now().as_nanosecond(), std::process::id());
    let (_own, listener) = ExclusiveSocket::bind(&folders.questions().join(name))?;
    let exchange = async |socket| {
        let mut socket = BufReader::new(socket);
        send_message(&mut socket, question).await?;
        receive_message(&mut socket)
            .await
            .filter(|answer| question.choices.contains(answer))
            .map(|answer| (answer, socket))
    };
    let mut readers = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => readers.push(exchange(accepted?.0)),
            Some(answered) = readers.next() => if let Some((answer, mut socket)) = answered {
                send_message(&mut socket, &answer).await;
                return Ok(answer);
            },
        }
    }
}

/// The questions that are waiting, the oldest first. What killed hosts have left is deleted on the way.
pub(crate) async fn all(folders: &Folders) -> Vec<WaitingQuestion> {
    const STOPPED: std::time::Duration = std::time::Duration::from_secs(1);
    let paths = ExclusiveSocket::list_bound(&folders.questions());
    let read = async |path: &std::path::PathBuf| {
        let mut socket = BufReader::new(ExclusiveSocket::connect(path).ok()?);
        let question = tokio::time::timeout(STOPPED, receive_message(&mut socket)).await.ok()??;
        Some(WaitingQuestion { id: path.file_stem()?.to_str()?.into(), question, socket })
    };
    futures_util::future::join_all(paths.iter().map(read)).await.into_iter().flatten().collect()
}
