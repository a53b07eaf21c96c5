//! The errors of the public API.

mod config;
mod handler;
mod message;
mod publish;

use std::fmt;
use std::time::Duration;

pub use config::ConfigError;
pub use handler::HandlerError;
pub use message::InvalidMessage;
pub use publish::PublishError;

/// What a user's callback may fail with.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why an operation on the outbox failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A message can never be sent. Nothing was written, and the transaction is still usable.
    #[error("message {id:?} was refused: {cause}")]
    InvalidMessage {
        /// Its position in the batch, from 0.
        index: usize,
        /// Its id, cut to 255 bytes.
        id: String,
        /// What is wrong with it.
        #[source]
        cause: InvalidMessage,
    },
    /// A replay was aimed at a destination that AMQP cannot express.
    #[error("cannot replay there: {0}")]
    InvalidDestination(#[source] InvalidMessage),
    /// Some of the letters to replay have no known destination. Nothing was replayed.
    #[error(
        "{count} of these dead letters have no known destination; say where they go \
         (`replay_to`, or --to-exchange and --to-routing-key), or leave them out"
    )]
    NoDestination {
        /// How many.
        count: u64,
    },
    /// A corrected body needs a filter that matches exactly one dead letter. Nothing was replayed.
    #[error("a corrected body is for one dead letter, but {count} match")]
    NotOneLetter {
        /// How many match.
        count: u64,
    },
    /// The broker's virtual host is not the one that the outbox serves.
    #[error(
        "the outbox serves the virtual host {served:?}, but the broker's is {given:?}; give each \
         virtual host an outbox with its own name, or move this one with `lapin-outbox set vhost`"
    )]
    WrongVirtualHost {
        /// The outbox's.
        served: String,
        /// The broker's.
        given: String,
    },
    /// The connection is not in a transaction that sqlx began.
    #[error("the connection is not in a transaction; use `outbox.begin()`, or `publish` instead")]
    NotInTransaction,
    /// A handler or a hook holds SQLite's one write lock, so it cannot write apart from that.
    #[error(
        "on SQLite a handler or hook cannot `publish` or `begin`; `enqueue` in the transaction that it is given"
    )]
    InHandler,
    /// The outbox's tables do not exist, or are from an older release.
    #[error(
        "outbox {name:?} needs schema version {needed} but the database has {}; \
         call `Outbox::migrate` or run `lapin-outbox migrate`",
        found.map_or("no schema for it".to_owned(), |version| format!("version {version}"))
    )]
    SchemaMissing {
        /// The outbox's name.
        name: String,
        /// The version in the database, if any.
        found: Option<i64>,
        /// The version that this release uses.
        needed: i64,
    },
    /// A later release migrated the tables and recorded that this one may not use them.
    #[error(
        "outbox {name:?} has schema version {found}, which needs a release that knows version \
         {oldest_compatible} or later; this one knows version {known}, so upgrade lapin-outbox"
    )]
    SchemaTooNew {
        /// The outbox's name.
        name: String,
        /// The version in the database.
        found: i64,
        /// The oldest version that may use it.
        oldest_compatible: i64,
        /// The version that this release uses.
        known: i64,
    },
    /// A setting is out of range.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The publisher or consumer was shut down.
    #[error("the publisher or consumer has been shut down")]
    ShutDown,
    /// The broker could not be reached, or ended the connection.
    #[error("{0}")]
    Broker(String),
    /// The broker has something of that name with other arguments, or will not declare it.
    #[error("cannot declare {what}: {detail}")]
    TopologyRefused {
        /// The exchange, queue or binding.
        what: String,
        /// What the broker said, which names any argument that differs.
        detail: String,
    },
    /// The SQLite file is no longer at its path, or another has taken its place. The outbox goes on
    /// with the file at that path as soon as that is safe.
    #[error("the database file {path:?} {what}")]
    FileMoved {
        /// The path that the pool opens.
        path: std::path::PathBuf,
        /// What has happened, and what to do about it.
        what: &'static str,
    },
    /// The database did not answer in time.
    #[error("the database did not answer within {0:?}")]
    TimedOut(Duration),
    /// The database refused, or could not be reached. This is no `source`, because the `Debug` of a
    /// Postgres error can quote a row.
    #[error("{0}")]
    Database(sqlx::Error),
}

/// So that `?` works on [`Message::json`](crate::Message::json). There is no message yet, so no id.
impl From<InvalidMessage> for Error {
    fn from(cause: InvalidMessage) -> Self {
        Self::InvalidMessage { index: 0, id: String::new(), cause }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

// Not derived: the `Debug` of a Postgres error can quote the failing row, body and all.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Error({self})")
    }
}
