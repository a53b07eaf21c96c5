//! The little that differs between the databases. All other SQL is written once.

use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::query::Query;
use sqlx::{Pool, SqlStr};

use super::job::{Claimed, Token};
use super::new_row::NewRow;
use super::sql::{Routine, Statements};
use crate::error::Error;

/// A database that can hold an outbox: [`sqlx::Postgres`] or [`sqlx::Sqlite`].
///
/// It is sealed. Name it to write code that works on both:
///
/// ```
/// use lapin_outbox::{Database, Error, Outbox};
///
/// async fn backlog<DB: Database>(outbox: &Outbox<DB>) -> Result<u64, Error> {
///     Ok(outbox.stats().await?.pending)
/// }
/// ```
///
/// What the outbox needs of a database is private:
///
/// ```compile_fail
/// fn peek<DB: lapin_outbox::Database>() -> bool { DB::SINGLE_WRITER }
/// ```
#[expect(private_bounds, reason = "the private supertrait is the seal")]
pub trait Database: sqlx::Database + Backend {}

/// A value bound to a statement.
#[derive(Clone, Copy)]
pub(crate) enum Param<'a> {
    Int(i64),
    Text(&'a str),
    Blob(&'a [u8]),
    Ints(&'a [i64]),
    Texts(&'a [String]),
}

impl Param<'_> {
    pub(super) fn count(count: usize) -> Self {
        Self::Int(count.try_into().unwrap_or(i64::MAX))
    }
}

/// How a piece of work uses its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Reads that may scan a whole table.
    Read,
    /// Reads a page at a time, in the order of whichever index suits the values given.
    Page,
    /// Reads that must use their indexes whatever the statistics say.
    IndexedRead,
    /// One routine that reads.
    ReadRoutine,
    /// One routine that writes.
    WriteRoutine,
    /// One routine that claims.
    ClaimRoutine,
    /// A write transaction that must use its indexes.
    Write,
    /// `Write`, but it fails rather than wait for a row that another transaction has locked.
    ImpatientWrite,
    /// A write transaction that may scan whole tables.
    Repair,
    /// A write transaction with no time limit.
    Migration,
    /// A write transaction with the settings that the application has chosen.
    Application,
    /// `Application`, but the database ends it if one step takes longer than this: a client that
    /// has given up, or vanished, must not keep its locks.
    Callback(Duration),
}

impl Access {
    pub(super) fn only_reads(self) -> bool {
        matches!(self, Self::Read | Self::Page | Self::IndexedRead | Self::ReadRoutine)
    }
}

/// What an error from the database says about a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// A constraint or a trigger refused one of the rows.
    RowRefused,
    /// Another transaction held a lock for too long.
    LockTimeout,
    /// This connection leads to a server that takes no writes, as after a failover.
    ReadOnly,
    /// The database said no for another reason, or was not reached.
    Refused,
    /// The write may have committed.
    Uncertain,
}

pub(crate) type BoundQuery<DB> = Query<'static, DB, <DB as sqlx::Database>::Arguments>;
pub(super) type Options<DB> = <<DB as sqlx::Database>::Connection as sqlx::Connection>::Options;

pub(crate) trait Backend: sqlx::Database {
    /// The routines that only this database has.
    const OWN_ROUTINES: &[&Routine];
    /// The schema's versions, from 1.
    const MIGRATIONS: &[&str];
    /// Returns the schema that holds the table `$1`, if it exists: in the schema `$2`, or if that is
    /// empty, wherever the connection finds it. SQLite returns NULL as the schema.
    const FIND_TABLE: &str;
    /// Returns whether text is stored as UTF-8, and whether transactions are READ COMMITTED or alike
    /// by default.
    const DESCRIBE: &str;
    /// Returns the last sequence number given out for the table named `$1`.
    const READ_SEQUENCE: &str;
    /// Makes `$2` the last sequence number given out for the table named `$1`.
    const SET_SEQUENCE: &str;
    /// Whether one connection writes at a time.
    const SINGLE_WRITER: bool;
    /// Claims the rows `$2` for the token `$1`, if a claim routine only reads them.
    const STAMP_CLAIM: Option<&str>;

    /// The statement that opens a transaction, if this access needs one.
    fn begin(access: Access) -> Option<SqlStr>;
    /// Makes other migrations wait for this transaction, and has it create tables in `schema`.
    fn prepare_migration(name: &str, schema: Option<&str>) -> Option<SqlStr>;
    /// Replaces `{now}`, and the idioms of Postgres that this database lacks.
    fn translate(sql: String) -> String;
    /// The SQL that installs `routines`.
    fn install(routines: &[&Routine]) -> String;
    /// The statement that runs `routine`.
    fn call(routine: &Routine) -> String;
    /// Which database `pool` leads to.
    fn address(pool: &Pool<Self>) -> String;
    /// The file that holds the database, if a file does.
    fn file(_: &Pool<Self>) -> Option<std::path::PathBuf> {
        None
    }
    /// The options for the connection that a single writer writes through.
    fn writer_options(options: Options<Self>) -> Options<Self> {
        options
    }
    fn classify(error: &dyn sqlx::error::DatabaseError) -> Fault;

    fn query(sql: SqlStr, params: &[Param<'_>], cache_plan: bool) -> BoundQuery<Self>;
    fn fetch(
        conn: &mut Self::Connection,
        query: BoundQuery<Self>,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Self::Row>>>;
    /// Returns the number of rows changed.
    fn execute(
        conn: &mut Self::Connection,
        query: BoundQuery<Self>,
    ) -> BoxFuture<'_, sqlx::Result<u64>>;
    /// Runs a routine that returns a count.
    fn count(
        conn: &mut Self::Connection,
        query: BoundQuery<Self>,
    ) -> BoxFuture<'_, sqlx::Result<u64>>;
    fn script(conn: &mut Self::Connection, sql: SqlStr) -> BoxFuture<'_, sqlx::Result<()>>;
    /// Reads any integer or boolean column.
    fn int(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>>;
    /// Reads any text or binary column.
    fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Option<&[u8]>>;

    /// Unpacks what a claim routine returned.
    fn claimed(rows: Vec<Self::Row>) -> Result<Vec<Claimed>, Error>;
    /// Inserts `rows` with one statement, and returns their ascending sequence numbers. `alone`
    /// says that the statement is not in a transaction.
    fn insert<'a>(
        conn: &'a mut Self::Connection,
        statements: &Statements,
        rows: &[NewRow],
        token: Token,
        alone: bool,
    ) -> BoxFuture<'a, sqlx::Result<Vec<i64>>>;
}

/// What `error` says about the write that it ended.
pub(crate) fn fault<DB: Backend>(error: &Error) -> Fault {
    match error {
        Error::Database(sqlx::Error::Database(error)) => DB::classify(&**error),
        Error::Database(sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed) => Fault::Refused,
        Error::Database(_) | Error::TimedOut(_) => Fault::Uncertain,
        _ => Fault::Refused,
    }
}

/// The methods that read the same for every database, but that sqlx's bounds keep from being
/// generic.
macro_rules! driver_methods {
    () => {
        fn fetch(
            conn: &mut Self::Connection,
            query: BoundQuery<Self>,
        ) -> BoxFuture<'_, sqlx::Result<Vec<Self::Row>>> {
            Box::pin(query.fetch_all(conn))
        }

        fn execute(
            conn: &mut Self::Connection,
            query: BoundQuery<Self>,
        ) -> BoxFuture<'_, sqlx::Result<u64>> {
            Box::pin(async { Ok(query.execute(conn).await?.rows_affected()) })
        }

        fn script(conn: &mut Self::Connection, sql: SqlStr) -> BoxFuture<'_, sqlx::Result<()>> {
            let done = sqlx::Executor::execute(conn, sqlx::raw_sql(sql));
            Box::pin(async { done.await.map(drop) })
        }

        fn int(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>> {
            sqlx::Row::try_get_unchecked(row, column)
        }

        fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Option<&[u8]>> {
            sqlx::Row::try_get_unchecked(row, column)
        }
    };
}
pub(super) use driver_methods;
