//! A scratch schema or file for each test, and plain SQL on either database.

use futures_util::future::BoxFuture;
use lapin_outbox::{Database, Outbox, Statement};
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, Postgres, Sqlite};

use super::setting;

pub trait TestDb: Database {
    const POSTGRES: bool;

    /// Makes an empty place called `name`, and returns its URL.
    async fn create(name: &str) -> String;
    async fn destroy(name: &str);
    /// A new pool, as another process would have.
    async fn open(url: &str) -> Outbox<Self>;
    fn run(conn: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<()>>;
    fn ints(conn: &mut Self::Connection, sql: String) -> BoxFuture<'_, Vec<i64>>;
    #[allow(dead_code, reason = "the benchmark uses it")]
    fn blobs(conn: &mut Self::Connection, sql: String) -> BoxFuture<'_, Vec<Vec<u8>>>;
    /// Runs a prepared statement with one value.
    #[allow(dead_code, reason = "the benchmark uses it")]
    fn add_row<'a>(
        conn: &'a mut Self::Connection,
        sql: &'static str,
        data: &[u8],
    ) -> BoxFuture<'a, ()>;
    fn run_statement(conn: &mut Self::Connection, statement: Statement) -> BoxFuture<'_, ()>;
    /// An SQL literal.
    fn blob(bytes: &[u8]) -> String;
}

macro_rules! plain_sql {
    () => {
        fn run(conn: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<()>> {
            let done = conn.execute(sqlx::raw_sql(AssertSqlSafe(sql)));
            Box::pin(async { done.await.map(drop) })
        }

        fn add_row<'a>(
            conn: &'a mut Self::Connection,
            sql: &'static str,
            data: &[u8],
        ) -> BoxFuture<'a, ()> {
            let done = sqlx::query(sql).bind(data).execute(conn);
            // SQLite counts no rows for a view.
            let expected = u64::from(Self::POSTGRES || !sql.contains("outbox_enqueue"));
            Box::pin(async move { assert_eq!(done.await.unwrap().rows_affected(), expected) })
        }

        fn run_statement(conn: &mut Self::Connection, insert: Statement) -> BoxFuture<'_, ()> {
            let query = sqlx::query(AssertSqlSafe(insert.sql)).bind(insert.fields);
            let done = query.bind(insert.properties).bind(insert.body).execute(conn);
            Box::pin(async { assert!(done.await.unwrap().rows_affected() <= 1) })
        }

        plain_sql!(ints i64);
        plain_sql!(blobs Vec<u8>);
    };
    ($name:ident $column:ty) => {
        fn $name(conn: &mut Self::Connection, sql: String) -> BoxFuture<'_, Vec<$column>> {
            Box::pin(async {
                sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(conn).await.unwrap()
            })
        }
    };
}

/// Text as an SQL literal.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Runs SQL on a connection of its own.
pub async fn on_postgres(url: &str, sql: String) {
    let mut conn = PgConnection::connect(url).await.expect("Postgres must be running");
    Postgres::run(&mut conn, sql).await.unwrap();
    conn.close().await.unwrap();
}

impl TestDb for Postgres {
    const POSTGRES: bool = true;

    async fn create(name: &str) -> String {
        let url = setting("DATABASE_URL");
        on_postgres(&url, format!("CREATE SCHEMA {name}")).await;
        let joint = if url.contains('?') { '&' } else { '?' };
        // With the catalogue last, a test can give its schema a clock of its own.
        format!("{url}{joint}options=-csearch_path%3D{name},pg_catalog&application_name={name}")
    }

    async fn destroy(name: &str) {
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = '{name}';
             DROP SCHEMA {name} CASCADE"
        );
        // A relay that is still stopping connects again, and its statement can deadlock with this one.
        let mut conn = PgConnection::connect(&setting("DATABASE_URL")).await.unwrap();
        while let Err(error) = Self::run(&mut conn, sql.clone()).await {
            let code = error.as_database_error().and_then(|error| error.code());
            assert_eq!(code.as_deref(), Some("40P01"), "{error}");
        }
        conn.close().await.unwrap();
    }

    async fn open(url: &str) -> Outbox<Self> {
        Outbox::new(PoolOptions::new().connect(url).await.unwrap())
    }

    plain_sql!();

    fn blob(bytes: &[u8]) -> String {
        format!("decode('{}', 'hex')", hex(bytes))
    }
}

impl TestDb for Sqlite {
    const POSTGRES: bool = false;

    async fn create(name: &str) -> String {
        let folder = std::env::temp_dir().join(name);
        std::fs::create_dir(&folder).unwrap();
        format!("sqlite:{}", folder.join("outbox.db").display())
    }

    async fn destroy(name: &str) {
        // A connection that is still closing may add a file meanwhile.
        let folder = std::env::temp_dir().join(name);
        super::until("the folder is gone", async || std::fs::remove_dir_all(&folder).is_ok()).await;
    }

    async fn open(url: &str) -> Outbox<Self> {
        Outbox::open_sqlite(url.trim_start_matches("sqlite:")).await.unwrap()
    }

    plain_sql!();

    fn blob(bytes: &[u8]) -> String {
        format!("x'{}'", hex(bytes))
    }
}
