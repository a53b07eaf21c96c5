//! SQLite.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous,
};
use sqlx::{SqlStr, Sqlite, SqliteConnection, SqlitePool};

use super::backend::{Access, Backend, BoundQuery, Database, Fault, Param, driver_methods, fault};
use super::job::{Claimed, Token};
use super::new_row::{Blob, NewRow, json};
use super::row::{Header, text};
use super::session::in_time;
use super::sql::{Returns, Routine, Statements};
use crate::error::Error;
use crate::tuning::{DATABASE_BACKOFF, SERVER_DEADLINE};

/// How SQLite spells what the statements say in the words of Postgres. `$N` is any parameter.
const IDIOMS: &[(&str, &str)] = &[
    // Triggers use this too, so it must work in other programs' older SQLite. The day is 1970's first.
    ("{now}", "(SELECT CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER))"),
    ("= ANY($N)", "IN (SELECT value FROM json_each($N))"),
    ("= ANY(ARRAY(", "IN (("),
    ("unnest($N) AS given (value)", "json_each($N) AS given"),
    ("jsonb_array_elements(CAST($N AS jsonb))", "json_each($N)"),
    ("BETWEEN wanted.seq AND wanted.seq", "= wanted.seq"),
    ("ctid", "rowid"),
    ("json_object_agg", "json_group_object"),
    // A write transaction already holds the whole database.
    ("FOR UPDATE SKIP LOCKED", ""),
    ("FOR UPDATE", ""),
];

const INSERT: &str = "
    INSERT INTO outbox_messages (token, lease_until, enqueued_at, due_at, mandatory, id, exchange,
                                 routing_key, ordering_key, idempotency_key, properties, body,
                                 reference, expires_at)
    SELECT value ->> 0, {now}, {now}, max({now} + (value ->> 1), value ->> 2), value ->> 3,
           value ->> 4, value ->> 5, value ->> 6, value ->> 7, value ->> 8,
           substr($2, value ->> 9, value ->> 10), substr($2, value ->> 11, value ->> 12),
           value ->> 13, coalesce({now} + (value ->> 14), value ->> 15)
    FROM json_each($1)";

/// Returns a batch as one JSON array and one blob, because sqlx spends several times longer on
/// handing over a row, value by value, than SQLite does on finding it. The casts keep a damaged row
/// from failing the batch.
const CLAIM: &str = "
    SELECT json_group_array(json_array(
               json_array(seq, CAST(due_at AS INTEGER), CAST(attempts AS INTEGER),
                          CAST(hook_attempts AS INTEGER),
                          CAST(CASE WHEN token > 0 THEN coalesce(crashes, 0) ELSE crashes END AS INTEGER),
                          mandatory <> 0, CAST(id AS TEXT), CAST(exchange AS TEXT),
                          CAST(routing_key AS TEXT), CAST(ordering_key AS TEXT), CAST(history AS TEXT),
                          CAST(expires_at AS INTEGER), is_resend IS NOT NULL),
               octet_length(properties), octet_length(body))),
           CAST(group_concat(properties || body, '') AS BLOB)
    FROM outbox_messages WHERE seq IN ({selection})";

/// What the write-ahead log shrinks to after a large transaction. Steady work needs about 4 MiB.
const WAL_BYTES: u32 = 16 << 20;

/// Opens or creates a file with settings under which a commit survives a power cut.
pub(crate) async fn open(path: &Path) -> Result<SqlitePool, Error> {
    let options = SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .busy_timeout(SERVER_DEADLINE);
    let options = Sqlite::writer_options(options);
    let began = tokio::time::Instant::now();
    loop {
        let pool = SqlitePoolOptions::new().test_before_acquire(false);
        match in_time(pool.connect_with(options.clone())).await {
            // Switching a new file to WAL ignores the busy timeout when two processes try at once.
            Err(error) if is_busy(&error, began.elapsed()) => {
                tokio::time::sleep(DATABASE_BACKOFF[0]).await;
            }
            outcome => {
                // If the file is moved away later, a new connection must not put an empty one in its place.
                let keep_to_it =
                    |pool: &SqlitePool| pool.set_connect_options(options.create_if_missing(false));
                return outcome.inspect(keep_to_it);
            }
        }
    }
}

fn is_busy(error: &Error, waited: Duration) -> bool {
    fault::<Sqlite>(error) == Fault::LockTimeout && waited < SERVER_DEADLINE
}

impl Database for Sqlite {}

impl Backend for Sqlite {
    const OWN_ROUTINES: &[&Routine] = &[];
    const MIGRATIONS: &[&str] = &[
        include_str!("../../migrations/sqlite/0001_create.sql"),
        include_str!("../../migrations/sqlite/0002_shared_state.sql"),
    ];
    const FIND_TABLE: &str = "SELECT NULL FROM sqlite_master WHERE name = $1 AND $2 = ''";
    const DESCRIBE: &str = "SELECT encoding = 'UTF-8', true FROM pragma_encoding";
    const READ_SEQUENCE: &str = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = $1";
    const SET_SEQUENCE: &str = "
        INSERT OR REPLACE INTO sqlite_sequence (rowid, name, seq)
        VALUES ((SELECT rowid FROM sqlite_sequence WHERE name = $1), $1, $2)";
    const SINGLE_WRITER: bool = true;
    const STAMP_CLAIM: Option<&str> = Some(
        "UPDATE outbox_messages
         SET token = $1, crashes = CASE WHEN token > 0 THEN coalesce(crashes, 0) ELSE crashes END
         WHERE seq = ANY($2)",
    );

    fn begin(access: Access) -> Option<SqlStr> {
        // A deferred transaction that reads and then writes fails if another writer came between.
        (!access.only_reads() && access != Access::WriteRoutine)
            .then_some(SqlStr::from_static("BEGIN IMMEDIATE"))
    }

    fn prepare_migration(_: &str, _: Option<&str>) -> Option<SqlStr> {
        None
    }

    fn translate(sql: String) -> String {
        IDIOMS.iter().fold(sql, |sql, (postgres, sqlite)| {
            let numbers = if postgres.contains("$N") { 1..=12 } else { 0..=0 };
            numbers.fold(sql, |sql, number| {
                let parameter = format!("${number}");
                sql.replace(&postgres.replace("$N", &parameter), &sqlite.replace("$N", &parameter))
            })
        })
    }

    fn install(_: &[&Routine]) -> String {
        String::new()
    }

    fn call(routine: &Routine) -> String {
        match routine.returns {
            Returns::Claimed => CLAIM.replace("{selection}", &routine.sql.concat()),
            Returns::Rows(_) | Returns::Count => routine.sql.concat(),
        }
    }

    fn address(pool: &SqlitePool) -> String {
        pool.connect_options().get_filename().display().to_string()
    }

    fn file(pool: &SqlitePool) -> Option<PathBuf> {
        std::path::absolute(pool.connect_options().get_filename()).ok()
    }

    fn writer_options(options: SqliteConnectOptions) -> SqliteConnectOptions {
        // On macOS a plain fsync leaves the data in the drive's cache.
        options.pragma("fullfsync", "ON").pragma("journal_size_limit", WAL_BYTES.to_string())
    }

    fn classify(error: &dyn sqlx::error::DatabaseError) -> Fault {
        const BUSY: i32 = 5;
        const IO_ERROR: i32 = 10;
        const TOO_BIG: i32 = 18;
        const CONSTRAINT: i32 = 19;
        const MISMATCH: i32 = 20;
        match error.code().and_then(|code| code.parse::<i32>().ok()).map(|code| code & 0xff) {
            Some(BUSY) => Fault::LockTimeout,
            Some(TOO_BIG | CONSTRAINT | MISMATCH) => Fault::RowRefused,
            Some(IO_ERROR) | None => Fault::Uncertain,
            Some(_) => Fault::Refused,
        }
    }

    // SQLite plans without statistics, so a kept plan never goes stale.
    fn query(sql: SqlStr, params: &[Param<'_>], _cache_plan: bool) -> BoundQuery<Self> {
        params.iter().fold(sqlx::query(sql), |query, param| match *param {
            Param::Int(value) => query.bind(value),
            Param::Text(value) => query.bind(value),
            Param::Blob(value) => query.bind(value),
            Param::Ints(values) => query.bind(json(&values)),
            Param::Texts(values) => query.bind(json(&values)),
        })
    }

    driver_methods!();

    fn count(
        conn: &mut SqliteConnection,
        query: BoundQuery<Self>,
    ) -> BoxFuture<'_, sqlx::Result<u64>> {
        Self::execute(conn, query)
    }

    fn claimed(rows: Vec<SqliteRow>) -> Result<Vec<Claimed>, Error> {
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        let garbled = || sqlx::Error::Protocol("a batch of claimed rows is garbled".to_owned());
        let headers = text(Self::bytes(row, 0)?.unwrap_or_default());
        let headers: Vec<(Header, usize, usize)> =
            serde_json::from_str(&headers).map_err(|_| garbled())?;
        let mut blob = Self::bytes(row, 1)?.unwrap_or_default();
        let unpack = |(header, properties, body): (Header, usize, usize)| {
            let properties = blob.split_off(..properties).ok_or_else(garbled)?;
            Ok(header.with(properties, blob.split_off(..body).ok_or_else(garbled)?))
        };
        headers.into_iter().map(unpack).collect()
    }

    fn insert<'a>(
        conn: &'a mut SqliteConnection,
        statements: &Statements,
        rows: &[NewRow],
        token: Token,
        _alone: bool,
    ) -> BoxFuture<'a, sqlx::Result<Vec<i64>>> {
        let mut blob = Blob(Vec::with_capacity(rows.iter().map(|row| row.checked.size()).sum()));
        let records = rows.iter().map(|row| {
            let message = row.message();
            let (properties, body) = (blob.push(row.properties()), blob.push(message.body()));
            (
                row.token(token),
                row.delay(),
                row.send_at(),
                message.mandatory,
                message.id(),
                message.exchange(),
                message.routing_key(),
                message.ordering_key(),
                message.idempotency_key(),
                properties.0,
                properties.1,
                body.0,
                body.1,
                message.reference(),
                row.expires_in(),
                row.expires_at(),
            )
        });
        let records = json(&records.collect::<Vec<_>>());
        let query =
            sqlx::query(statements.get(INSERT, || INSERT.into())).bind(records).bind(blob.0);
        Box::pin(async {
            // One writer at a time, so one statement's rows are numbered in a run.
            let done = query.execute(conn).await?;
            let last = done.last_insert_rowid();
            Ok((last + 1 - done.rows_affected() as i64..=last).collect())
        })
    }
}
