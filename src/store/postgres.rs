//! Postgres.

use std::fmt::Write;

use futures_util::future::BoxFuture;
use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, PgConnection, PgPool, Postgres, SqlSafeStr, SqlStr};

use super::backend::{Access, Backend, BoundQuery, Database, Fault, Param, driver_methods};
use super::job::{Claimed, Token};
use super::new_row::NewRow;
use super::row::Row;
use super::sql::{Returns, Routine, Statements, quoted};
use crate::error::Error;
use crate::tuning::{ABANDONED_TRANSACTION, SERVER_DEADLINE};

/// A queue's statistics are always wrong: it is empty when analysed and full a second later. These
/// settings leave the planner no choice but the indexes, and keep the plans.
const USE_INDEXES: &[&str] = &[
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "enable_sort = off",
    "enable_material = off",
    "enable_hashjoin = off",
    "enable_mergejoin = off",
    "jit = off",
    "plan_cache_mode = force_generic_plan",
    "max_parallel_workers_per_gather = 0",
];

/// Long enough for a lock that is about to be released, and too short to hold up a batch.
const IMPATIENT: &str = "lock_timeout = '10ms'";

/// The columns are those that `Row::claimed` reads. NULL is cheaper to send than 0 or ''.
const CLAIM: &str = "
    UPDATE outbox_messages
    SET token = $1, lease_until = (SELECT {now}),
        crashes = CASE WHEN token > 0 THEN coalesce(crashes, 0) ELSE crashes END
    WHERE ctid = ANY(ARRAY({selection}))
    RETURNING seq, due_at, nullif(attempts, 0), nullif(hook_attempts, 0), crashes, mandatory, id,
              nullif(exchange, ''), routing_key, ordering_key, history, properties, body, expires_at,
              is_resend";
const CLAIMED_TYPES: &[&str] = &[
    "bigint", "bigint", "bigint", "bigint", "bigint", "boolean", "text", "text", "text", "text",
    "text", "bytea", "bytea", "bigint", "bigint",
];

/// One row, the common case in a caller's transaction, is cheaper without arrays.
const INSERT_ONE: &str = "
    INSERT INTO outbox_messages (token, lease_until, enqueued_at, due_at, mandatory, id, exchange,
                                 routing_key, ordering_key, idempotency_key, properties, body,
                                 reference, expires_at)
    VALUES ($1, {now}, {now}, greatest({now} + $2, $3), $4, $5, $6, $7, $8, $9, $10, $11,
            $12, greatest({now} + $13, $14))
    RETURNING seq";

const INSERT_MANY: &str = "
    INSERT INTO outbox_messages (token, lease_until, enqueued_at, due_at, mandatory, id, exchange,
                                 routing_key, ordering_key, idempotency_key, properties, body,
                                 reference, expires_at)
    SELECT unnest($1), (SELECT {now}), (SELECT {now}), greatest((SELECT {now}) + unnest($2), unnest($3)),
           unnest($4), unnest($5), unnest($6), unnest($7), unnest($8), unnest($9), unnest($10), unnest($11),
           unnest($12), greatest((SELECT {now}) + unnest($13), unnest($14))
    RETURNING seq";

const INSERT: Routine = Routine {
    name: "insert",
    parameters: "bigint[], bigint[], bigint[], boolean[], text[], text[], text[], text[], text[], \
                 bytea[], bytea[], text[], bigint[], bigint[]",
    returns: Returns::Rows(&["bigint"]),
    impatient: false,
    sql: &[INSERT_MANY],
};

fn trusted(sql: String) -> SqlStr {
    AssertSqlSafe(sql).into_sql_str()
}

/// `begin`, and settings that last until the transaction ends.
fn begin_with(begin: &str, settings: &[&[&str]]) -> Option<SqlStr> {
    let set = |sql: String, setting: &&str| sql + "; SET LOCAL " + setting;
    Some(trusted(settings.iter().copied().flatten().fold(begin.to_owned(), set)))
}

/// The name has the schema's version, so that a later release can add its own beside it.
fn function_name(routine: &Routine) -> String {
    format!("outbox_{}_v2", routine.name)
}

fn create_function(routine: &Routine) -> String {
    let table = |types: &[&str]| {
        let columns = types.iter().enumerate().map(|(index, kind)| format!("column{index} {kind}"));
        format!("TABLE ({})", columns.collect::<Vec<_>>().join(", "))
    };
    let sql = routine.sql.concat();
    let (returns, body) = match routine.returns {
        Returns::Rows(types) => (table(types), format!("BEGIN RETURN QUERY {sql}; END")),
        Returns::Claimed => {
            let claim = CLAIM.replace("{selection}", &sql);
            (table(CLAIMED_TYPES), format!("BEGIN RETURN QUERY {claim}; END"))
        }
        Returns::Count => (
            "bigint".to_owned(),
            format!("DECLARE n bigint; BEGIN {sql}; GET DIAGNOSTICS n = ROW_COUNT; RETURN n; END"),
        ),
    };
    let patient = format!("lock_timeout = {}", SERVER_DEADLINE.as_millis());
    let lock_timeout = if routine.impatient { IMPATIENT } else { &patient };
    format!(
        "\nCREATE FUNCTION {}({})\nRETURNS {returns}\nLANGUAGE plpgsql SET {lock_timeout} SET {}\nAS $$ {body} $$;\n",
        function_name(routine),
        routine.parameters,
        USE_INDEXES.join(" SET "),
    )
}

impl Database for Postgres {}

impl Backend for Postgres {
    const OWN_ROUTINES: &[&Routine] = &[&INSERT];
    const MIGRATIONS: &[&str] = &[
        include_str!("../../migrations/postgres/0001_create.sql"),
        include_str!("../../migrations/postgres/0002_shared_state.sql"),
    ];
    const FIND_TABLE: &str = "
        SELECT CAST(nspname AS text)
        FROM pg_catalog.pg_class AS c JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace
        WHERE relname = CAST($1 AS name)
          AND CASE WHEN $2 = '' THEN pg_table_is_visible(c.oid) ELSE nspname = CAST($2 AS name) END";
    // SQL_ASCII stores any bytes as they are, so it holds UTF-8 too.
    const DESCRIBE: &str = "
        SELECT current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII'),
               current_setting('default_transaction_isolation') = 'read committed'";
    // NULL for a role with no rights on the sequence, which inserting does not need.
    const READ_SEQUENCE: &str = "
        SELECT CASE WHEN has_sequence_privilege(name, 'SELECT, USAGE')
                    THEN coalesce(pg_sequence_last_value(name), 0) END
        FROM CAST(pg_get_serial_sequence($1, 'seq') AS regclass) AS name";
    const SET_SEQUENCE: &str = "SELECT setval(pg_get_serial_sequence($1, 'seq'), $2)";
    const SINGLE_WRITER: bool = false;
    const STAMP_CLAIM: Option<&str> = None;

    fn begin(access: Access) -> Option<SqlStr> {
        let statement = format!("statement_timeout = {}", SERVER_DEADLINE.as_millis());
        let abandoned = ABANDONED_TRANSACTION.as_millis();
        let idle = format!("idle_in_transaction_session_timeout = {abandoned}");
        let silent = format!("tcp_user_timeout = {abandoned}");
        let limits = &[&*statement, &*idle, &*silent][..];
        let write = "BEGIN ISOLATION LEVEL READ COMMITTED";
        match access {
            Access::ReadRoutine | Access::WriteRoutine | Access::ClaimRoutine => None,
            // A freshly planned statement is parsed and run in two steps, and outside a transaction
            // PgBouncer may send those to different servers. Compiling a count of a large table
            // takes several times as long as running it.
            Access::Read => begin_with("BEGIN READ ONLY", &[limits, &["jit = off"]]),
            Access::Page => {
                begin_with("BEGIN READ ONLY", &[limits, USE_INDEXES, &["plan_cache_mode = auto"]])
            }
            Access::IndexedRead => begin_with("BEGIN READ ONLY", &[limits, USE_INDEXES]),
            Access::Write => begin_with(write, &[limits, USE_INDEXES]),
            Access::ImpatientWrite => begin_with(write, &[limits, USE_INDEXES, &[IMPATIENT]]),
            Access::Repair => begin_with(write, &[limits]),
            Access::Migration => begin_with(write, &[]),
            Access::Application => begin_with("BEGIN", &[]),
            Access::Callback(longest) => {
                let longest = longest.as_millis().min(i32::MAX as u128);
                Some(trusted(format!(
                    "BEGIN; SET LOCAL statement_timeout = {longest};
                     SET LOCAL idle_in_transaction_session_timeout = {longest}"
                )))
            }
        }
    }

    fn prepare_migration(name: &str, schema: Option<&str>) -> Option<SqlStr> {
        let mut sql = format!(
            "SELECT pg_advisory_xact_lock(hashtextextended('lapin-outbox {name}_schema', 0));
             SET LOCAL lock_timeout = {}",
            SERVER_DEADLINE.as_millis()
        );
        if let Some(schema) = schema {
            let _ = write!(sql, "; SET LOCAL search_path = {}", quoted(schema));
        }
        Some(trusted(sql))
    }

    fn translate(sql: String) -> String {
        sql.replace(
            "{now}",
            "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS BIGINT)",
        )
    }

    fn install(routines: &[&Routine]) -> String {
        let functions: String = routines.iter().map(|routine| create_function(routine)).collect();
        let names: Vec<_> = routines.iter().map(|routine| function_name(routine)).collect();
        format!(
            "{functions}
-- The functions use the tables beside them, whatever their caller's search path is.
DO $$
DECLARE
    routine text;
BEGIN
    FOREACH routine IN ARRAY ARRAY['{}'] LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = %s, pg_catalog', routine,
            (SELECT CAST(relnamespace AS regnamespace) FROM pg_class WHERE oid = CAST('outbox_schema' AS regclass)));
    END LOOP;
END $$;
",
            names.join("', '")
        )
    }

    fn call(routine: &Routine) -> String {
        let count = routine.parameters.split(',').count();
        let arguments: Vec<_> = (1..=count).map(|number| format!("${number}")).collect();
        format!("SELECT * FROM {}({})", function_name(routine), arguments.join(", "))
    }

    fn address(pool: &PgPool) -> String {
        let options = pool.connect_options();
        let (host, port) = (options.get_host(), options.get_port());
        format!("{host}:{port} {:?} {:?}", options.get_database(), options.get_options())
    }

    fn classify(error: &dyn sqlx::error::DatabaseError) -> Fault {
        let code = error.code().unwrap_or_default();
        let is_in = |classes: &[&str]| classes.iter().any(|class| code.starts_with(class));
        match &*code {
            "55P03" => Fault::LockTimeout,
            "25006" => Fault::ReadOnly,
            // Bad data, a constraint, a trigger, a view's check, a limit, or an error raised by hand.
            _ if is_in(&["22", "23", "27", "44", "54", "P0"]) => Fault::RowRefused,
            // A lost connection, a full disk, a shutdown or a crash can strike after the commit.
            _ if is_in(&["08", "53", "57P", "58", "XX", "40003"]) => Fault::Uncertain,
            _ => Fault::Refused,
        }
    }

    fn query(sql: SqlStr, params: &[Param<'_>], cache_plan: bool) -> BoundQuery<Self> {
        params.iter().fold(sqlx::query(sql).persistent(cache_plan), |query, param| match *param {
            Param::Int(value) => query.bind(value),
            Param::Text(value) => query.bind(value),
            Param::Blob(value) => query.bind(value),
            Param::Ints(values) => query.bind(values),
            Param::Texts(values) => query.bind(values),
        })
    }

    driver_methods!();

    fn count(conn: &mut PgConnection, query: BoundQuery<Self>) -> BoxFuture<'_, sqlx::Result<u64>> {
        Box::pin(async {
            // Reading to the end of the answer also reads an error in the commit.
            let row = query.fetch_all(conn).await?.pop().ok_or(sqlx::Error::RowNotFound)?;
            Ok(Self::int(&row, 0)?.unwrap_or(0).unsigned_abs())
        })
    }

    fn claimed(rows: Vec<PgRow>) -> Result<Vec<Claimed>, Error> {
        rows.into_iter().map(|row| Row::<Self>(row).claimed()).collect()
    }

    fn insert<'a>(
        conn: &'a mut PgConnection,
        statements: &Statements,
        rows: &[NewRow],
        token: Token,
        alone: bool,
    ) -> BoxFuture<'a, sqlx::Result<Vec<i64>>> {
        macro_rules! bind {
            ($row:ident => $($column:expr),*) => {
                if let ([$row], false) = (rows, alone) {
                    sqlx::query(statements.get(INSERT_ONE, || INSERT_ONE.into()))$(.bind($column))*
                } else {
                    sqlx::query(statements.get(INSERT.name, || Self::call(&INSERT)))
                        $(.bind(rows.iter().map(|$row| $column).collect::<Vec<_>>()))*
                }
            };
        }
        let query = bind!(row =>
            row.token(token), row.delay(), row.send_at(), row.message().mandatory,
            row.message().id(), row.message().exchange(), row.message().routing_key(),
            row.message().ordering_key(), row.message().idempotency_key(), row.properties(),
            row.message().body(), row.message().reference(), row.expires_in(), row.expires_at()
        );
        Box::pin(async {
            Self::fetch(conn, query).await?.iter().map(|row| sqlx::Row::try_get(row, 0)).collect()
        })
    }
}
