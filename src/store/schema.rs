//! Finds, checks, creates and upgrades the tables.
//!
//! sqlx's migrator would share its table and a session lock with the application's.

use futures_util::FutureExt;
use sqlx::{AssertSqlSafe, Pool, SqlSafeStr};

use super::backend::{Access, Param};
use super::session::{Ending, Session, Sql};
use super::sql::{Routine, Statements, quoted};
use super::{Database, Store, Tables, claim, keys, settle, transact, workers};
use crate::error::{ConfigError, Error};

const ROUTINES: [&[&Routine]; 4] =
    [claim::ROUTINES, keys::ROUTINES, settle::ROUTINES, workers::ROUTINES];

/// What a database has of one outbox.
struct Found {
    /// Where the tables are, if they exist and the database has schemas.
    schema: Option<String>,
    version: Option<i64>,
    oldest_compatible: i64,
    read_committed_by_default: bool,
}

impl<DB: Database> Store<DB> {
    const VERSION: i64 = DB::MIGRATIONS.len() as i64;

    fn statements_in(&self, schema: Option<&str>) -> Statements {
        Statements::new(schema, &self.name, DB::translate)
    }

    pub(crate) async fn migrate(&self) -> Result<(), Error> {
        match self.check_schema().await {
            Err(Error::SchemaMissing { .. }) => {}
            current_or_broken => return current_or_broken,
        }
        let (begin, statements) = (DB::begin(Access::Migration), self.statements_in(None));
        transact(self.write_pool(), begin, &statements, |mut session| {
            Box::pin(async move {
                if let Some(prepare) = DB::prepare_migration(&self.name, self.schema()) {
                    DB::script(session.conn, prepare).await?;
                }
                let found = self.find_tables(&mut session).await?;
                if found.version < Some(Self::VERSION) {
                    let script = self.migration_sql(found.version.unwrap_or(0));
                    // No deadline: a large table takes as long as it takes.
                    DB::script(session.conn, AssertSqlSafe(script).into_sql_str()).await?;
                }
                Ok(())
            })
        })
        .await?;
        self.check_schema().await
    }

    /// The SQL that takes the tables from version `from` to the current one.
    pub(crate) fn migration_sql(&self, from: i64) -> String {
        if from >= Self::VERSION {
            return String::new();
        }
        let scripts = DB::MIGRATIONS[from.max(0) as usize..].concat();
        let routines = DB::install(&[&ROUTINES.concat(), DB::OWN_ROUTINES].concat());
        let script = self.statements_in(None).build(scripts + &routines);
        let in_schema =
            self.schema().map(|name| format!("SET LOCAL search_path = {};\n", quoted(name)));
        in_schema.unwrap_or_default() + script.as_str()
    }

    /// Asks the database until it has once said yes.
    pub(crate) async fn check_schema(&self) -> Result<(), Error> {
        self.tables().await.map(drop)
    }

    pub(super) async fn tables(&self) -> Result<&Tables, Error> {
        match self.tables.get() {
            Some(tables) => Ok(tables),
            // Boxed, to keep every statement's future small.
            None => self.find_through(&self.pool).boxed().await,
        }
    }

    /// Like [`tables`](Self::tables), for a caller who holds `conn`, perhaps the pool's last.
    pub(super) async fn tables_beside(&self, conn: &mut DB::Connection) -> Result<&Tables, Error> {
        if let Some(tables) = self.tables.get() {
            return Ok(tables);
        }
        let look_on = async |conn: &mut DB::Connection| {
            let (statements, mut ending) = (self.statements_in(None), Ending::Commit);
            self.accept(
                self.find_tables(&mut Session::new(conn, &statements, &mut ending)).boxed().await?,
            )
        };
        if DB::SINGLE_WRITER {
            return look_on(conn).await;
        }
        // The caller's transaction may have a search path of its own, which the relay would not use.
        if let Some(mut idle) = self.pool.try_acquire()
            && let Ok(tables) = look_on(&mut idle).await
        {
            return Ok(tables);
        }
        let extra = self.extra_pool();
        let tables = self.find_through(&extra).boxed().await;
        extra.close().await;
        tables
    }

    async fn find_through(&self, pool: &Pool<DB>) -> Result<&Tables, Error> {
        let statements = self.statements_in(None);
        let found = transact(pool, DB::begin(Access::Read), &statements, |mut session| {
            Box::pin(async move { self.find_tables(&mut session).await })
        });
        self.accept(found.await?)
    }

    /// Asks the catalogue first: on Postgres, a missing table would abort the transaction.
    async fn find_tables(&self, session: &mut Session<'_, '_, DB>) -> Result<Found, Error> {
        let described = session.fetch_one(DB::DESCRIBE, &[]).await?;
        ConfigError::unless(described.flag(0)?, "the database's encoding", "UTF-8")?;
        let read_committed_by_default = described.flag(1)?;
        let table = format!("{}_schema", self.name);
        let params = [Param::Text(&table), Param::Text(self.schema().unwrap_or_default())];
        let Some(place) = session.fetch(DB::FIND_TABLE, &params).await?.pop() else {
            return Ok(Found {
                schema: None,
                version: None,
                oldest_compatible: 0,
                read_committed_by_default,
            });
        };
        let schema = place.maybe_text(0)?;
        let statements = self.statements_in(schema.as_deref());
        let sql = Sql::Cached("SELECT max(version), max(oldest_compatible) FROM outbox_schema");
        let row = Session::<DB>::new(session.conn, &statements, session.ending)
            .fetch_one(sql, &[])
            .await?;
        let (version, oldest_compatible) = (row.maybe_int(0)?, row.int(1)?);
        Ok(Found { schema, version, oldest_compatible, read_committed_by_default })
    }

    fn accept(&self, found: Found) -> Result<&Tables, Error> {
        let Found { schema, version, oldest_compatible, read_committed_by_default } = found;
        let (name, known) = (self.name.clone(), Self::VERSION);
        match version {
            Some(found) if oldest_compatible > known => {
                Err(Error::SchemaTooNew { name, found, oldest_compatible, known })
            }
            Some(found) if found >= known => Ok(self.tables.get_or_init(|| Tables {
                statements: self.statements_in(schema.as_deref()),
                read_committed_by_default,
            })),
            found => Err(Error::SchemaMissing { name, found, needed: known }),
        }
    }
}
