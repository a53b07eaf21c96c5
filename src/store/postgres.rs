//! Postgres.

use futures_util::future::BoxFuture;
use sqlx::{AssertSqlSafe, PgPool, Postgres, SqlSafeStr, SqlStr};

use super::backend::{Access, Backend, BoundQuery, Database, Param, driver_methods};
use super::claim::Claimed;
use super::insert::{NewRow, Stamp};
use super::row::Row;
use super::session::{Session, in_time};
use crate::error::Error;

/// A queue's statistics are always wrong: it is empty when analysed and full a second later. So
/// the relay leaves the planner no choice but its indexes, and keeps the plans. The timeouts end
/// the transaction of a relay that is paused or cut off, which frees its row locks.
macro_rules! begin_indexed {
    () => {
        "BEGIN ISOLATION LEVEL READ COMMITTED;
         SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
         SET LOCAL enable_sort = off; SET LOCAL enable_material = off;
         SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
         SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_generic_plan;
         SET LOCAL max_parallel_workers_per_gather = 0;
         SET LOCAL idle_in_transaction_session_timeout = '8s'; SET LOCAL tcp_user_timeout = '8s'"
    };
}

const INSERT_ONE: &str = "
    INSERT INTO outbox_messages (token, lease_until, enqueued_at, due_at, mandatory, id, exchange,
                                 routing_key, ordering_key, properties, body)
    VALUES ($1, now!() + $2, now!(), greatest(now!() + $3, $4), $5, $6, $7, $8, $9, $10, $11)
    RETURNING seq";

const INSERT_MANY: &str = "
    INSERT INTO outbox_messages (token, lease_until, enqueued_at, due_at, mandatory, id, exchange,
                                 routing_key, ordering_key, properties, body)
    SELECT unnest($1), now!() + unnest($2), now!(), greatest(now!() + unnest($3), unnest($4)),
           unnest($5), unnest($6), unnest($7), unnest($8), unnest($9), unnest($10), unnest($11)
    RETURNING seq";

fn code(error: &sqlx::Error) -> Option<String> {
    Some(error.as_database_error()?.code()?.into_owned())
}

impl Database for Postgres {}

impl Backend for Postgres {
    const MIGRATIONS: &[&str] = &[include_str!("../../migrations/postgres/0001_create.sql")];
    const COUNT_TABLES: &str = "SELECT count(*) FROM pg_catalog.pg_class
                                WHERE relname = CAST($1 AS name) AND pg_table_is_visible(oid)";
    const LOCK_SCHEMA: Option<&str> =
        Some("SELECT pg_advisory_xact_lock(hashtextextended('lapin-outbox outbox_schema', 0))");
    const RESET_SETTINGS: Option<&str> = Some(
        "SET LOCAL enable_seqscan TO DEFAULT; SET LOCAL enable_bitmapscan TO DEFAULT;
         SET LOCAL enable_sort TO DEFAULT; SET LOCAL enable_material TO DEFAULT;
         SET LOCAL enable_hashjoin TO DEFAULT; SET LOCAL enable_mergejoin TO DEFAULT;
         SET LOCAL plan_cache_mode TO DEFAULT; SET LOCAL statement_timeout = '8s'",
    );
    const SINGLE_WRITER: bool = false;
    const CLAIM_STAMPS: bool = true;
    const IS_UTF8: Option<&str> = None;

    fn begin_statement(access: Access) -> Option<SqlStr> {
        Some(SqlStr::from_static(match access {
            Access::Statement => return None,
            // A freshly planned statement is parsed and run in two steps, and outside a
            // transaction PgBouncer may send those to different servers.
            // Compiling a count of a large table takes several times as long as running it.
            Access::Read => "BEGIN READ ONLY; SET LOCAL jit = off",
            Access::Page => {
                "BEGIN READ ONLY; SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off;
                 SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0"
            }
            Access::Write => "BEGIN ISOLATION LEVEL READ COMMITTED",
            Access::Application => "BEGIN",
            Access::Handler(longest) => {
                let ms = crate::util::millis::of(longest).min(i32::MAX.into());
                let begin = format!(
                    "BEGIN; SET LOCAL statement_timeout = {ms};
                     SET LOCAL idle_in_transaction_session_timeout = {ms}"
                );
                return Some(AssertSqlSafe(begin).into_sql_str());
            }
            Access::IndexedRead | Access::IndexedWrite => begin_indexed!(),
            Access::Impatient => concat!(begin_indexed!(), "; SET LOCAL lock_timeout = '10ms'"),
        }))
    }

    fn dialect(name: &str) -> &'static str {
        match name {
            "now" => "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS BIGINT)",
            // The clock is read once, not for each row; and NULL is cheaper to send than 0.
            "claim" => {
                "UPDATE outbox_messages SET token = $1, lease_until = (SELECT now!() + $2)
                 WHERE ctid among!(@)
                 RETURNING seq, due_at, nullif(attempts, 0), nullif(hook_failures, 0), mandatory, id,
                           nullif(exchange, ''), routing_key, ordering_key, history, properties, body"
            }
            "in" => "= ANY(@)",
            // Given `=`, and statistics that say the table is empty, the planner walks the whole
            // primary key, and the other side of the join for each row. A range allows only lookups.
            "is" => "BETWEEN @ AND @",
            "among" => "= ANY(ARRAY(@))",
            "list" => "(SELECT unnest(@) AS value)",
            "records" => "(SELECT value FROM jsonb_array_elements(CAST(@ AS jsonb)))",
            "place" => "ctid",
            "locked" => "FOR UPDATE",
            "skip_locked" => "FOR UPDATE SKIP LOCKED",
            _ => unreachable!("no SQL macro is named {name}"),
        }
    }

    fn address(pool: &PgPool) -> String {
        let options = pool.connect_options();
        let (host, port) = (options.get_host(), options.get_port());
        format!("{host}:{port} {:?} {:?}", options.get_database(), options.get_options())
    }

    fn is_refusal(error: &sqlx::Error) -> bool {
        // A lost connection, a shutdown, a full disk or a crash can strike after the commit.
        let doubtful = ["08", "53", "57P", "58", "XX", "40003"];
        code(error).is_some_and(|code| !doubtful.iter().any(|class| code.starts_with(class)))
    }

    fn is_lock_timeout(error: &sqlx::Error) -> bool {
        code(error).is_some_and(|code| code == "55P03")
    }

    fn query(sql: SqlStr, params: &[Param<'_>], cache_plan: bool) -> BoundQuery<Self> {
        params.iter().fold(sqlx::query(sql).persistent(cache_plan), |query, param| match *param {
            Param::Int(value) => query.bind(value),
            Param::Text(value) => query.bind(value),
            Param::Ints(values) => query.bind(values),
            Param::Texts(values) => query.bind(values),
        })
    }

    driver_methods!();

    fn claimed(rows: Vec<Row<Self>>) -> Result<Vec<Claimed>, Error> {
        rows.into_iter().map(|row| row.claimed()).collect()
    }

    fn insert<'a>(
        session: &'a mut Session<'_, '_, Self>,
        rows: &'a [NewRow],
        claim: Stamp,
    ) -> BoxFuture<'a, Result<Vec<i64>, Error>> {
        // One row, the common case in a caller's transaction, is cheaper without arrays.
        macro_rules! bind {
            ($row:ident => $($column:expr),*) => {
                if let [$row] = rows {
                    sqlx::query(session.statements.get(INSERT_ONE))$(.bind($column))*
                } else {
                    sqlx::query(session.statements.get(INSERT_MANY))
                        $(.bind(rows.iter().map(|$row| $column).collect::<Vec<_>>()))*
                }
            };
        }
        let query = bind!(row =>
            row.stamp(claim).token, row.stamp(claim).lease, row.delay(), row.send_at(),
            row.message().mandatory, row.message().id(), row.message().exchange(),
            row.message().routing_key(), row.message().ordering_key(), row.properties(),
            row.message().body()
        );
        Box::pin(async {
            let inserted = in_time(Self::fetch(session.conn, query)).await?;
            Ok(inserted.iter().map(|row| sqlx::Row::try_get(row, 0)).collect::<Result<_, _>>()?)
        })
    }
}
