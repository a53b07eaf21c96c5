//! One connection, with one outbox's statements.

use std::marker::PhantomData;

use super::backend::{Backend, BoundQuery, Param};
use super::job::{Claimed, Token};
use super::row::Row;
use super::sql::{Routine, Statements};
use crate::error::Error;
use crate::tuning::STATEMENT_DEADLINE;

pub(super) async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
    let outcome = tokio::time::timeout(STATEMENT_DEADLINE, work).await;
    Ok(outcome.map_err(|_| Error::TimedOut(STATEMENT_DEADLINE))??)
}

/// A statement, and how it is planned.
#[derive(Clone, Copy)]
pub(super) enum Sql<'a> {
    Cached(&'static str),
    /// Planned afresh. Outside the store's own transactions, a plan that Postgres cached while the
    /// table was empty would go on scanning the whole table after it has grown.
    Fresh(&'a str),
    Routine(&'static Routine),
}

impl From<&'static str> for Sql<'_> {
    fn from(template: &'static str) -> Self {
        Self::Cached(template)
    }
}

impl From<&'static Routine> for Sql<'_> {
    fn from(routine: &'static Routine) -> Self {
        Self::Routine(routine)
    }
}

/// How the store's own transaction ends once its work has returned `Ok`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Commit,
    RollBack,
    /// The connection may be stuck in a statement, so it must not go back to the pool.
    Disconnect,
}

/// `'s: 'c` lets a closure that is generic over `'c` borrow what lives for `'s`.
pub(super) struct Session<'c, 's: 'c, DB: Backend> {
    pub(super) conn: &'c mut DB::Connection,
    pub(super) statements: &'s Statements,
    pub(super) ending: &'c mut Ending,
    _outlives: PhantomData<&'c &'s ()>,
}

impl<'c, 's, DB: Backend> Session<'c, 's, DB> {
    pub(super) fn new(
        conn: &'c mut DB::Connection,
        statements: &'s Statements,
        ending: &'c mut Ending,
    ) -> Self {
        Self { conn, statements, ending, _outlives: PhantomData }
    }

    fn query(&self, sql: Sql<'_>, params: &[Param<'_>]) -> BoundQuery<DB> {
        let text = match sql {
            Sql::Cached(template) => self.statements.get(template, || template.to_owned()),
            Sql::Routine(routine) => self.statements.get(routine.name, || DB::call(routine)),
            Sql::Fresh(template) => self.statements.build(template),
        };
        DB::query(text, params, !matches!(sql, Sql::Fresh(_)))
    }

    pub(super) async fn fetch(
        &mut self,
        sql: impl Into<Sql<'_>>,
        params: &[Param<'_>],
    ) -> Result<Vec<Row<DB>>, Error> {
        let query = self.query(sql.into(), params);
        Ok(in_time(DB::fetch(self.conn, query)).await?.into_iter().map(Row).collect())
    }

    /// For a statement that always returns one row.
    pub(super) async fn fetch_one(
        &mut self,
        sql: impl Into<Sql<'_>>,
        params: &[Param<'_>],
    ) -> Result<Row<DB>, Error> {
        Ok(self.fetch(sql, params).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
    }

    /// For a statement that returns one integer column.
    pub(super) async fn fetch_ints(
        &mut self,
        sql: impl Into<Sql<'_>>,
        params: &[Param<'_>],
    ) -> Result<Vec<i64>, Error> {
        self.fetch(sql, params).await?.iter().map(|row| row.int(0)).collect()
    }

    /// For a statement that returns one text column.
    pub(super) async fn fetch_texts(
        &mut self,
        sql: impl Into<Sql<'_>>,
        params: &[Param<'_>],
    ) -> Result<Vec<String>, Error> {
        self.fetch(sql, params).await?.iter().map(|row| row.text(0)).collect()
    }

    /// Returns the number of rows changed.
    pub(super) async fn execute(
        &mut self,
        sql: impl Into<Sql<'_>>,
        params: &[Param<'_>],
    ) -> Result<u64, Error> {
        let sql = sql.into();
        let run = if matches!(sql, Sql::Routine(_)) { DB::count } else { DB::execute };
        let query = self.query(sql, params);
        in_time(run(self.conn, query)).await
    }

    /// Runs a routine that claims for `token`. `params` are its values from `$2` on.
    pub(super) async fn claim(
        &mut self,
        routine: &'static Routine,
        token: Token,
        params: &[Param<'_>],
    ) -> Result<Vec<Claimed>, Error> {
        let token = Param::Int(token.0);
        let query = self.query(routine.into(), &[&[token], params].concat());
        let claimed = DB::claimed(in_time(DB::fetch(self.conn, query)).await?)?;
        if let Some(stamp) = DB::STAMP_CLAIM.filter(|_| !claimed.is_empty()) {
            let seqs: Vec<_> = claimed.iter().map(|row| row.position.seq).collect();
            self.execute(stamp, &[token, Param::Ints(&seqs)]).await?;
        }
        Ok(claimed)
    }
}
