//! The identity store: users, and the platform accounts that are theirs.

use std::io::{self, ErrorKind};
use std::path::Path;

use capsule_policy::gate::{IdentityOperation, Operation};
use capsule_policy::{Escaped, Principal};
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior};
use serde::{Deserialize, Serialize};

use crate::audit::Area;
use crate::database::Format;
use crate::{Broker, Databases, Exceeded, Refusal};

const FORMAT: Format = Format {
    version: 1,
    schema: "
        CREATE TABLE users (id TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE, principal TEXT);
        CREATE TABLE links (platform TEXT, account TEXT, user TEXT NOT NULL, PRIMARY KEY (platform, account));
        CREATE INDEX links_of_user ON links (user);",
};

const MAX_TEXT_BYTES: usize = 256;

/// No name starts with this, so a name never passes for another user's id.
const ID_PREFIX: &str = "uid-";

/// A person or an agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct User {
    /// Made by the host, and never used again.
    pub id: String,
    /// Unique among users.
    pub name: String,
    /// The principal that stands for the user: the id, or the name if the operator chose it and it is a valid one.
    pub principal: String,
}

/// An account on some platform.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// Such as `telegram`.
    pub platform: String,
    /// The account's id there.
    pub id: String,
}

/// A look-up or a change in the identity store. A `user` is an id or a name.
#[derive(Debug, Clone, Deserialize)]
#[serde(tag = "op")]
#[expect(missing_docs, reason = "the fields say what they are")]
pub enum Query {
    /// The user behind an account, if there is one.
    #[serde(rename = "identityResolve")]
    Resolve(Account),
    /// Makes an account a user's, unless it is another's.
    #[serde(rename = "identityLink")]
    Link { account: Account, user: String },
    /// Frees an account, and says whether it was linked.
    #[serde(rename = "identityUnlink")]
    Unlink(Account),
    /// A user's accounts.
    #[serde(rename = "identityListLinks")]
    ListLinks { user: String },
    /// Adds a user.
    #[serde(rename = "identityCreateUser")]
    CreateUser { name: String },
}

/// The answer to a [`Query`].
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Answer {
    /// The user that was found, linked or created.
    User(Option<User>),
    /// Whether there was a link to remove.
    Unlinked(bool),
    /// A user's accounts.
    Links(Vec<Account>),
}

impl Query {
    /// Its name and its target in the audit log.
    pub fn label(&self) -> (&'static str, String) {
        match self {
            Self::Resolve(account) => ("identity-resolve", account.to_string()),
            Self::Link { account, user } => ("identity-link", format!("{account} to {user}")),
            Self::Unlink(account) => ("identity-unlink", account.to_string()),
            Self::ListLinks { user } => ("identity-list-links", user.clone()),
            Self::CreateUser { name } => ("identity-create-user", name.clone()),
        }
    }

    fn operation(&self) -> IdentityOperation {
        match self {
            Self::Resolve(_) => IdentityOperation::Resolve,
            Self::Link { .. } => IdentityOperation::Link,
            Self::Unlink(_) => IdentityOperation::Unlink,
            Self::ListLinks { .. } => IdentityOperation::ListLinks,
            Self::CreateUser { .. } => IdentityOperation::CreateUser,
        }
    }
}

impl std::fmt::Display for Account {
    fn fmt(&self, to: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(to, "{}/{}", self.platform, self.id)
    }
}

/// Whether the operator or a guest makes a query, which decides its limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    /// The operator, who alone can name a user after a principal.
    Operator,
    /// A guest.
    Guest {
        /// The users and links beyond which it adds none.
        limit: u64,
    },
}

/// The identity store, which maps platforms' accounts to users. It asks no gate, so it is the operator's to
/// use directly.
pub struct Identities<'a>(pub &'a Databases, pub &'a Path);

impl Identities<'_> {
    /// Answers `query`. `None` if that would leave more users and links than the asker may.
    pub fn answer(&self, query: &Query, asker: Asker) -> io::Result<Option<Answer>> {
        let database = self.0.get(self.1, &FORMAT)?;
        let mut database = database.lock();
        let reads = matches!(query, Query::Resolve(_) | Query::ListLinks { .. });
        let behavior = if reads { TransactionBehavior::Deferred } else { TransactionBehavior::Immediate };
        let change = database.transaction_with_behavior(behavior).map_err(io::Error::other)?;
        let answer = perform(&change, query, asker).map_err(io::Error::from)?;
        if let (Query::Link { .. } | Query::CreateUser { .. }, Asker::Guest { limit }) = (query, asker) {
            let rows = "SELECT (SELECT count(*) FROM users) + (SELECT count(*) FROM links)";
            if change.query_row(rows, [], |row| row.get::<_, i64>(0)).map_err(io::Error::other)? as u64
                > limit
            {
                return Ok(None);
            }
        }
        change.commit().map(|()| Some(answer)).map_err(io::Error::other)
    }

    /// Every user, in order of name, with their accounts.
    pub fn users(&self) -> io::Result<Vec<(User, Vec<Account>)>> {
        let list = |database: &Connection| {
            let mut query = database.prepare("SELECT id, name, principal FROM users ORDER BY name")?;
            let users = query.query_map([], user)?;
            users
                .map(|user| user.and_then(|user| links(database, &user).map(|all| (user, all))))
                .collect::<rusqlite::Result<_>>()
        };
        list(&self.0.get(self.1, &FORMAT)?.lock()).map_err(io::Error::other)
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Database(#[from] rusqlite::Error),
    #[error("{1}")]
    ActivationError(ErrorKind, String),
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::ActivationError(kind, why) => Self::new(kind, why),
            failure => Self::other(failure),
        }
    }
}

fn perform(database: &Connection, query: &Query, asker: Asker) -> Result<Answer, Failure> {
    let unfit = |kind, text: &str, why| {
        Err(Failure::ActivationError(kind, format!("`{}` {why}", Escaped::brief(text))))
    };
    let by_name = |name: &str| {
        database
            .query_row("SELECT id, name, principal FROM users WHERE ?1 IN (id, name)", [name], user)
            .optional()
    };
    let existing =
        |name: &str| by_name(name)?.map_or_else(|| unfit(ErrorKind::NotFound, name, "is not a user"), Ok);
    let owner = |Account { platform, id }: &Account| {
        let query = "SELECT id, name, principal FROM links JOIN users ON id = user WHERE platform = ?1 AND account = ?2";
        database.prepare_cached(query)?.query_row([platform, id], user).optional()
    };
    Ok(match query {
        Query::Resolve(account) => Answer::User(owner(account)?),
        Query::ListLinks { user } => Answer::Links(links(database, &existing(user)?)?),
        Query::Unlink(Account { platform, id }) => Answer::Unlinked(
            database.execute("DELETE FROM links WHERE platform = ?1 AND account = ?2", [platform, id])? > 0,
        ),
        Query::Link { account, user } => {
            let (user, row) = (existing(user)?, [plain(&account.platform)?, plain(&account.id)?]);
            if owner(account)?.is_some_and(|owner| owner != user) {
                unfit(ErrorKind::AlreadyExists, &account.to_string(), "is another user's; unlink it first")?;
            }
            database
                .execute("INSERT OR IGNORE INTO links VALUES (?1, ?2, ?3)", [row[0], row[1], &user.id])?;
            Answer::User(Some(user))
        }
        Query::CreateUser { name } => {
            if plain(name)?.starts_with(ID_PREFIX) {
                unfit(ErrorKind::InvalidInput, name, "looks like a user's id")?;
            } else if by_name(name)?.is_some() {
                unfit(ErrorKind::AlreadyExists, name, "is a user already")?;
            }
            let principal = (asker == Asker::Operator && name.parse::<Principal>().is_ok()).then_some(name);
            database.execute(
                "INSERT INTO users VALUES (?1 || lower(hex(randomblob(12))), ?2, ?3)",
                (ID_PREFIX, name, principal),
            )?;
            Answer::User(by_name(name)?)
        }
    })
}

fn plain(text: &str) -> Result<&str, Failure> {
    if text.is_empty() || text.len() > MAX_TEXT_BYTES || text.contains(char::is_control) {
        let why = format!(
            "`{}` must be 1 to {MAX_TEXT_BYTES} bytes, with no control character",
            Escaped::brief(text)
        );
        return Err(Failure::ActivationError(ErrorKind::InvalidInput, why));
    }
    Ok(text)
}

fn user(row: &Row<'_>) -> rusqlite::Result<User> {
    let (id, principal): (String, Option<String>) = (row.get(0)?, row.get(2)?);
    Ok(User { principal: principal.unwrap_or_else(|| id.clone()), id, name: row.get(1)? })
}

fn links(database: &Connection, user: &User) -> rusqlite::Result<Vec<Account>> {
    let mut query =
        database.prepare_cached("SELECT platform, account FROM links WHERE user = ?1 ORDER BY 1, 2")?;
    query.query_map([&user.id], |row| Ok(Account { platform: row.get(0)?, id: row.get(1)? }))?.collect()
}

impl Broker {
    /// Answers a guest's `query`, if its level of `identity` allows it.
    pub fn identity(&self, query: &Query) -> Result<Answer, Refusal> {
        let ((operation, target), limit) = (query.label(), self.config.limits.max_identities);
        self.authorize(Area::Identity, operation, &target, Operation::Identity(query.operation()))?;
        let answer = Identities(&self.services.databases, &self.config.stores.identities)
            .answer(query, Asker::Guest { limit });
        let answer = answer.inspect_err(|error| {
            if error.kind() == ErrorKind::Other {
                self.note(format!(
                    "could not use the identity store at {}: {error}",
                    self.config.stores.identities.display()
                ));
            }
        })?;
        let exceeded = Exceeded { what: "the number of users and links", setting: "maxIdentities", limit };
        answer.ok_or_else(|| self.exceed(Area::Identity, operation, &target, exceeded))
    }
}
