//! The handle on an outbox's tables.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use sqlx::{Pool, Transaction};
use tracing::debug;

use crate::dead_letters::DeadLetters;
use crate::error::{ConfigError, Error};
use crate::message::{Checked, DEFAULT_MAX_BODY_SIZE, LONGEST_DELAY, Message};
use crate::model::outcome::{Cancellation, Enqueued};
use crate::model::settings::{Setting, Settings};
use crate::model::stats::{Stats, Stuck};
use crate::store::cancel::Named;
use crate::store::new_row::NewRow;
use crate::store::notify::Notifier;
use crate::store::{Database, Store, sql};
use crate::telemetry::trace;

/// The tables that hold messages until the broker has them. It needs no broker, and is cheap to
/// clone.
///
/// ```
/// # #[cfg(feature = "postgres")]
/// # async fn example(pool: lapin_outbox::sqlx::PgPool) -> Result<(), lapin_outbox::Error> {
/// use lapin_outbox::{Message, Outbox, sqlx};
///
/// let outbox = Outbox::new(pool);
/// outbox.migrate().await?;
///
/// let mut tx = outbox.begin().await?;
/// sqlx::query("INSERT INTO orders (id) VALUES (42)").execute(&mut *tx).await?;
/// outbox.enqueue(&mut tx, Message::new("orders", "order.placed", "42")).await?;
/// tx.commit().await?;
/// # Ok(()) }
/// ```
pub struct Outbox<DB: Database> {
    pub(crate) store: Arc<Store<DB>>,
    pub(crate) notifier: Arc<Notifier>,
    pub(crate) max_body_size: usize,
    pub(crate) keep_keys: Duration,
    pub(crate) progress: Option<Arc<dyn Fn(u64) + Send + Sync>>,
}

#[cfg(feature = "sqlite")]
impl Outbox<sqlx::Sqlite> {
    /// Opens or creates a SQLite file, in WAL mode and with `synchronous=FULL`. The application's
    /// own tables can live in it too, through [`pool`](Self::pool).
    ///
    /// Cancelling it may leave an empty file.
    pub async fn open_sqlite(path: impl AsRef<std::path::Path>) -> Result<Self, Error> {
        Ok(Self::new(crate::store::sqlite::open(path.as_ref()).await?))
    }
}

#[cfg(feature = "postgres")]
impl Outbox<sqlx::Postgres> {
    /// The outbox whose tables are in this schema, which must exist. Make one for each tenant's
    /// schema: the search path of a transaction never changes where an outbox writes.
    pub fn with_schema(self, schema: &str) -> Result<Self, ConfigError> {
        sql::check_schema_name(schema)?;
        Ok(self.with_store(self.store.renamed(Some(schema), self.name())))
    }
}

impl<DB: Database> Outbox<DB> {
    /// The outbox named `outbox` in the database that `pool` leads to. On Postgres, its tables are
    /// where a connection of the pool first finds them.
    pub fn new(pool: Pool<DB>) -> Self {
        let store = Arc::new(Store::new(pool));
        let (max_body_size, keep_keys) = (DEFAULT_MAX_BODY_SIZE, Duration::from_hours(24));
        Self {
            notifier: Notifier::shared(store.identity()),
            store,
            max_body_size,
            keep_keys,
            progress: None,
        }
    }

    /// Another outbox in the same database. The name prefixes its tables: 1 to 32 of `a-z`, `0-9`
    /// and `_`, starting with a letter.
    pub fn with_name(self, name: &str) -> Result<Self, ConfigError> {
        sql::check_name(name)?;
        Ok(self.with_store(self.store.renamed(self.store.schema(), name)))
    }

    fn with_store(&self, store: Store<DB>) -> Self {
        Self {
            notifier: Notifier::shared(store.identity()),
            store: Arc::new(store),
            ..self.clone()
        }
    }

    /// Refuses bodies over this many bytes. The default, 16 MiB, is also the broker's.
    #[must_use]
    pub fn with_max_body_size(self, max_body_size: usize) -> Self {
        Self { max_body_size, ..self }
    }

    /// How long an idempotency key is remembered after its message has left the outbox. 24 hours by
    /// default.
    #[must_use]
    pub fn with_idempotency_period(self, period: Duration) -> Self {
        Self { keep_keys: period.min(LONGEST_DELAY), ..self }
    }

    /// The name that prefixes its tables.
    pub fn name(&self) -> &str {
        self.store.name()
    }

    /// The pool that it was made with.
    pub fn pool(&self) -> &Pool<DB> {
        self.store.pool()
    }

    /// Creates or upgrades the tables. Runs no DDL when they are current, and is safe to call from
    /// many processes at once.
    ///
    /// Cancelling it leaves the schema either as it was or fully migrated.
    pub async fn migrate(&self) -> Result<(), Error> {
        self.store.migrate().await
    }

    /// The SQL that [`migrate`](Self::migrate) runs on an empty database, for another migration tool.
    pub fn migration_sql(&self) -> String {
        self.migration_sql_from(0)
    }

    /// The SQL that takes the tables from schema `version` to the current one. Run it in one
    /// transaction. It is empty if `version` is current.
    pub fn migration_sql_from(&self, version: u32) -> String {
        self.store.migration_sql(version.into())
    }

    /// The settings that all processes of this outbox share.
    ///
    /// It only reads, so dropping the future is harmless.
    pub async fn settings(&self) -> Result<Settings, Error> {
        self.store.settings().await
    }

    /// Changes one of the shared settings. Every relay and consumer obeys within two seconds.
    ///
    /// If this future is dropped, the setting may or may not have changed.
    pub async fn set(&self, setting: Setting) -> Result<(), Error> {
        setting.check()?;
        self.store.set(&setting).await
    }

    /// Fails as [`set`](Self::set) would, and otherwise counts the kept or discarded messages that are too old
    /// for `setting`, and so would be deleted. It changes nothing.
    pub async fn would_delete(&self, setting: &Setting) -> Result<u64, Error> {
        setting.check()?;
        self.store.count(&setting.deletes(self.store.now().await?)).await
    }

    /// Closes the pool, for all clones, and the extra connection that SQLite writes through. It waits
    /// for connections that are in use, so shut publishers and consumers down first.
    pub async fn close(&self) {
        self.store.close().await;
    }

    /// Begins a plain sqlx transaction. On Postgres this is `pool.begin()`. On SQLite it waits its
    /// turn among this outbox's writers and takes the write lock at once, so that a transaction
    /// which reads first cannot fail as busy.
    ///
    /// Cancelling it begins nothing.
    pub async fn begin(&self) -> Result<Transaction<'static, DB>, Error> {
        self.store.begin().await
    }

    /// Writes `message` in the transaction that `tx` is in. It is sent if and only if that commits.
    ///
    /// A message that can never be sent is refused before any write, which leaves the transaction
    /// usable. If another open transaction holds its idempotency key, this waits for that to end,
    /// and fails with [`Error::TimedOut`] after 30 s; then roll back.
    ///
    /// If this future is dropped, roll the transaction back.
    pub async fn enqueue(
        &self,
        tx: &mut DB::Connection,
        message: Message,
    ) -> Result<Enqueued, Error> {
        Ok(self.enqueue_all(tx, [message]).await?.swap_remove(0))
    }

    /// Like [`enqueue`](Self::enqueue) for each of `messages`, in order and in few statements. If
    /// one is refused, none is written.
    ///
    /// If this future is dropped, roll the transaction back.
    #[tracing::instrument(name = "enqueue", level = "debug", skip_all, fields(outbox = self.name()))]
    pub async fn enqueue_all(
        &self,
        tx: &mut DB::Connection,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Enqueued>, Error> {
        let messages = messages.into_iter().map(trace::creating()).map(Arc::new).collect();
        let checked = Checked::all(messages, self.max_body_size)?;
        let rows: Vec<_> = checked.into_iter().map(NewRow::unclaimed).collect();
        let stored = self.store.insert_in(tx, &rows, self.keep_keys).await?;
        self.notifier.announce_rows(&rows, &stored);
        let enqueued = rows.iter().zip(stored).map(|(row, stored)| {
            let (message, duplicate) = (row.message(), stored.first.is_some());
            let id = stored.first.map_or_else(|| message.id.clone(), |(id, _)| id);
            let (exchange, routing_key) = (message.exchange(), message.routing_key());
            debug!(?id, ?exchange, ?routing_key, duplicate, "enqueued");
            Enqueued { id, duplicate }
        });
        Ok(enqueued.collect())
    }

    /// Withdraws every message with this id, if the transaction that `tx` is in commits. This frees
    /// an ordering key, but not an idempotency key.
    ///
    /// If this future is dropped, roll the transaction back.
    pub async fn cancel(&self, tx: &mut DB::Connection, id: &str) -> Result<Cancellation, Error> {
        self.store.cancel(tx, Named::Id(id)).await
    }

    /// Like [`cancel`](Self::cancel), for every message with this
    /// [reference](Message::with_reference).
    ///
    /// If this future is dropped, roll the transaction back.
    pub async fn cancel_by_reference(
        &self,
        tx: &mut DB::Connection,
        reference: &str,
    ) -> Result<Cancellation, Error> {
        self.store.cancel(tx, Named::Reference(reference)).await
    }

    /// Counts what the outbox holds.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn stats(&self) -> Result<Stats, Error> {
        self.store.stats().await
    }

    /// What is retrying or parked, and why.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn stuck(&self) -> Result<Stuck, Error> {
        self.store.stuck().await
    }

    /// The messages that were given up on.
    pub fn dead_letters(&self) -> DeadLetters<DB> {
        DeadLetters::new(self.clone())
    }
}

impl<DB: Database> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            notifier: self.notifier.clone(),
            progress: self.progress.clone(),
            ..*self
        }
    }
}

impl<DB: Database> fmt::Debug for Outbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("database", &DB::NAME).field("name", &self.name()).finish()
    }
}
