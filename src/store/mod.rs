//! All SQL.
//!
//! `job`, `new_row`, `sql`, `backend`, `table`, `matching`, `row` and `session` each import only those before them. The
//! other files add one group of statements each to [`Store`].

pub(crate) mod activity;
mod backend;
pub(crate) mod callback;
pub(crate) mod cancel;
pub(crate) mod change;
mod claim;
mod dead;
mod file;
mod find;
mod handled;
mod idempotency;
pub(crate) mod inbox;
pub(crate) mod insert;
pub(crate) mod job;
mod keys;
mod matching;
pub(crate) mod new_row;
pub(crate) mod notify;
#[cfg(feature = "postgres")]
mod postgres;
mod prune;
pub(crate) mod readers;
mod row;
mod schema;
mod sequence;
mod session;
mod settings;
mod settle;
pub(crate) mod sql;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
pub(crate) mod status;
mod steer;
mod summary;
mod table;
#[cfg(feature = "testing")]
mod testing;
mod workers;

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use sqlx::{Connection, Pool, Transaction};
use tokio::sync::Semaphore;

pub use backend::Database;
pub(crate) use backend::{Fault, fault};

use crate::error::Error;
use crate::tuning::COMMIT_LAG;
use backend::{Access, Param};
use file::FileWatch;
use row::Row;
use session::{Ending, Session, Sql, in_time};
use sql::Statements;

/// One outbox's tables, and the pool that leads to them.
pub(crate) struct Store<DB: Database> {
    pool: Pool<DB>,
    /// See [`Self::write_pool`].
    writer: Arc<OnceLock<Pool<DB>>>,
    /// Goes with the pool, like `writer`.
    file: Option<Arc<FileWatch>>,
    /// Shared by all consumers, so that the relay and the application still get a connection.
    handler_slots: Semaphore,
    name: String,
    /// The schema that the user named, if any.
    schema: Option<String>,
    /// Set once the tables have been found and checked. They are not looked for again.
    tables: Arc<OnceLock<Tables>>,
}

struct Tables {
    statements: Statements,
    /// If not, even a single statement needs a transaction that says READ COMMITTED.
    read_committed_by_default: bool,
}

impl<DB: Database> Store<DB> {
    pub(crate) fn new(pool: Pool<DB>) -> Self {
        Self {
            handler_slots: Semaphore::new(Self::handler_connections(&pool)),
            file: DB::file(&pool).map(|path| Arc::new(FileWatch::new(path))),
            pool,
            writer: Arc::default(),
            name: sql::DEFAULT_NAME.to_owned(),
            schema: None,
            tables: Arc::default(),
        }
    }

    /// Other tables in the same database. `name` must have passed [`sql::check_name`].
    pub(crate) fn renamed(&self, schema: Option<&str>, name: &str) -> Self {
        let (schema, name) = (schema.map(str::to_owned), name.to_owned());
        Self {
            writer: self.writer.clone(),
            file: self.file.clone(),
            schema,
            name,
            ..Self::new(self.pool.clone())
        }
    }

    /// The same tables, through another pool.
    pub(crate) fn with_pool(&self, pool: Pool<DB>) -> Self {
        // Each pool must close its own connections to a file that has moved.
        let file = DB::file(&pool).map(|path| Arc::new(FileWatch::new(path)));
        Self { pool, file, tables: self.tables.clone(), ..self.renamed(self.schema(), &self.name) }
    }

    pub(crate) fn pool(&self) -> &Pool<DB> {
        &self.pool
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn schema(&self) -> Option<&str> {
        self.schema.as_deref()
    }

    /// Equal for stores that are plainly the same outbox.
    pub(crate) fn identity(&self) -> String {
        format!("{} {:?} {}", self.name, self.schema, DB::address(&self.pool))
    }

    /// How many handlers can ask for a transaction at once. On SQLite, one writes while the next is
    /// ready to.
    fn handler_connections(pool: &Pool<DB>) -> usize {
        let spare = pool.options().get_max_connections().saturating_sub(1).max(1) as usize;
        if DB::SINGLE_WRITER { 2 } else { spare }
    }

    /// How many handlers can hold a transaction at once.
    pub(crate) fn most_handlers(&self) -> usize {
        if DB::SINGLE_WRITER { 1 } else { Self::handler_connections(&self.pool) }
    }

    /// Whether users' code, in a transaction of this store, keeps this process alone from sending
    /// heartbeats. On SQLite it keeps all processes from doing so, which they allow for.
    pub(crate) fn callbacks_block_heartbeats(&self) -> bool {
        !DB::SINGLE_WRITER && self.pool.options().get_max_connections() == 1
    }

    /// A pool of one connection, made like those of the user's pool.
    fn extra_pool(&self) -> Pool<DB> {
        let options = self.pool.options().clone().min_connections(0).max_connections(1);
        let connect = DB::writer_options(self.pool.connect_options().as_ref().clone());
        options.test_before_acquire(false).connect_lazy_with(connect)
    }

    /// SQLite's writers wait for its lock by sleeping and retrying, which is slow and starves the
    /// unlucky. So this outbox's writers queue in turn for one connection of their own instead.
    fn write_pool(&self) -> &Pool<DB> {
        let has_one_connection = self.pool.options().get_max_connections() == 1;
        if !DB::SINGLE_WRITER || has_one_connection || self.pool.is_closed() {
            return &self.pool;
        }
        self.writer.get_or_init(|| self.extra_pool())
    }

    /// Closes the pool, and the connection for writing if there is one.
    pub(crate) async fn close(&self) {
        self.pool.close().await;
        if let Some(writer) = self.writer.get() {
            writer.close().await;
        }
    }

    /// Fails, with the cause, unless a new connection can be made in time. The pool would hide the cause,
    /// and go on trying for half a minute.
    #[cfg(feature = "dashboard")]
    pub(crate) async fn try_connecting(&self, patience: std::time::Duration) -> Result<(), Error> {
        if self.file.is_some() {
            return self.check_file().await;
        }
        let options = self.pool.connect_options();
        let connect = async { sqlx::ConnectOptions::connect(&*options).await?.close().await };
        Ok(tokio::time::timeout(patience, connect)
            .await
            .map_err(|_| Error::TimedOut(patience))??)
    }

    /// Begins a transaction for the application.
    pub(crate) async fn begin(&self) -> Result<Transaction<'static, DB>, Error> {
        self.refuse_deadlock()?;
        self.check_file().await?;
        let begin = DB::begin(Access::Application).expect("it is a transaction");
        Ok(self.write_pool().begin_with(begin).await?)
    }

    /// Runs `work` in the application's transaction. Never begins one on its connection: cancelling
    /// a nested begin would silently roll back the outer one.
    async fn join<'s, T>(
        &'s self,
        conn: &mut DB::Connection,
        work: impl for<'c> FnOnce(Session<'c, 's, DB>) -> BoxFuture<'c, Result<T, Error>>,
    ) -> Result<T, Error> {
        if !conn.is_in_transaction() {
            return Err(Error::NotInTransaction);
        }
        self.check_file().await?;
        let tables = self.tables_beside(conn).await?;
        let outcome = work(Session::new(conn, &tables.statements, &mut Ending::Commit)).await;
        if outcome.as_ref().is_err_and(|error| fault::<DB>(error) == Fault::ReadOnly) {
            // The application is about to roll back, which returns this connection to the pool.
            let pool = self.pool.clone();
            tokio::spawn(async move {
                tokio::time::sleep(COMMIT_LAG).await;
                close_idle_connections(&pool);
            });
        }
        outcome
    }

    /// Runs one query that is planned afresh.
    async fn read(
        &self,
        access: Access,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Vec<Row<DB>>, Error> {
        self.fetch(access, Sql::Fresh(sql), params).await
    }

    /// For a query that always returns one row.
    async fn read_one(
        &self,
        access: Access,
        sql: &str,
        params: &[Param<'_>],
    ) -> Result<Row<DB>, Error> {
        Ok(self.read(access, sql, params).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Runs one statement by itself.
    async fn fetch(
        &self,
        access: Access,
        sql: Sql<'_>,
        params: &[Param<'_>],
    ) -> Result<Vec<Row<DB>>, Error> {
        self.run(access, |mut session| Box::pin(async move { session.fetch(sql, params).await }))
            .await
    }

    /// Runs one statement by itself, and returns the number of rows changed.
    async fn execute(
        &self,
        access: Access,
        sql: Sql<'_>,
        params: &[Param<'_>],
    ) -> Result<u64, Error> {
        self.run(access, |mut session| Box::pin(async move { session.execute(sql, params).await }))
            .await
    }

    /// Runs `work` on a pooled connection, once the schema is known to be right.
    async fn run<'s, T>(
        &'s self,
        access: Access,
        work: impl for<'c> FnOnce(Session<'c, 's, DB>) -> BoxFuture<'c, Result<T, Error>>,
    ) -> Result<T, Error> {
        self.check_file().await?;
        let tables = self.tables().await?;
        let pool = if access.only_reads() { &self.pool } else { self.write_pool() };
        let begin = DB::begin(access);
        let begin = begin
            .or_else(|| DB::begin(Access::Write).filter(|_| !tables.read_committed_by_default));
        transact(pool, begin, &tables.statements, work).await
    }
}

/// Runs `work`, in a transaction if there is a `begin`. Commits unless `work` fails or says otherwise.
async fn transact<'s, DB: Database, T>(
    pool: &Pool<DB>,
    begin: Option<sqlx::SqlStr>,
    statements: &'s Statements,
    work: impl for<'c> FnOnce(Session<'c, 's, DB>) -> BoxFuture<'c, Result<T, Error>>,
) -> Result<T, Error> {
    let (mut conn, mut ending) = (pool.acquire().await?, Ending::Commit);
    let outcome = async {
        let Some(begin) = begin else {
            return work(Session::new(&mut *conn, statements, &mut ending)).await;
        };
        let mut tx = in_time(conn.begin_with(begin)).await?;
        let value = work(Session::new(&mut *tx, statements, &mut ending)).await?;
        if ending == Ending::Commit {
            in_time(tx.commit()).await?;
        }
        Ok(value)
    }
    .await;
    let is_read_only = outcome.as_ref().is_err_and(|error| fault::<DB>(error) == Fault::ReadOnly);
    // The pool would wait for ever for a silent server to answer its ping.
    let is_silent = ending == Ending::Disconnect || matches!(outcome, Err(Error::TimedOut(_)));
    if is_read_only || is_silent && !DB::SINGLE_WRITER {
        conn.close_on_drop();
    }
    if is_read_only || outcome.as_ref().is_err_and(is_disconnected::<DB>) {
        close_idle_connections(pool);
    }
    outcome
}

/// Whether the server has gone, or has ended the session.
pub(crate) fn is_disconnected<DB: Database>(error: &Error) -> bool {
    match error {
        Error::Database(sqlx::Error::Io(_) | sqlx::Error::Tls(_)) => true,
        Error::Database(_) => !DB::SINGLE_WRITER && fault::<DB>(error) == Fault::Uncertain,
        _ => false,
    }
}

/// After a restart of the server, each idle connection would fail once. After a failover, the pool would
/// keep its connections to the demoted server for half an hour.
fn close_idle_connections<DB: Database>(pool: &Pool<DB>) {
    let idle = std::iter::from_fn(|| pool.try_acquire()).take(pool.num_idle());
    idle.for_each(|conn| drop(conn.detach()));
}

/// The length of the longest prefix within `budget` bytes, but at least one item: nothing is too
/// large to move.
fn fitting(sizes: impl IntoIterator<Item = usize>, budget: usize) -> usize {
    let mut total = 0;
    let fits = |&(index, size): &(usize, usize)| {
        total += size;
        index == 0 || total <= budget
    };
    sizes.into_iter().enumerate().take_while(fits).count()
}
