//! Withdraws messages. The view `outbox_cancel` does the work, for SQL and for the library alike.

use std::time::Duration;

use super::backend::Param;
use super::job::Token;
use super::session::{Session, Sql};
use super::{Database, Store};
use crate::error::Error;
use crate::model::outcome::Cancellation;
use crate::util::millis;

/// How long the outbox remembers that a row was cancelled, purged or erased. `outbox_cancel` has it too.
const REMEMBER_WITHDRAWN: Duration = Duration::from_hours(25);

/// Which messages to cancel.
#[derive(Clone, Copy)]
pub(crate) enum Named<'a> {
    Id(&'a str),
    Reference(&'a str),
}

impl<DB: Database> Store<DB> {
    pub(crate) async fn cancel(
        &self,
        conn: &mut DB::Connection,
        named: Named<'_>,
    ) -> Result<Cancellation, Error> {
        self.join(conn, |mut session| Box::pin(async move { session.cancel(named).await })).await
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    /// So that a receipt does not take the absence of these rows for a confirm.
    pub(super) async fn record_withdrawal(&mut self, seqs: &[i64]) -> Result<(), Error> {
        let sql = "INSERT INTO outbox_withdrawn (seq, expires_at)
                   SELECT value, {now} + $2 FROM unnest($1) AS given (value) WHERE true
                   ON CONFLICT (seq) DO NOTHING";
        self.execute(sql, &[Param::Ints(seqs), Param::Int(millis::of(REMEMBER_WITHDRAWN))])
            .await
            .map(drop)
    }

    async fn cancel(&mut self, named: Named<'_>) -> Result<Cancellation, Error> {
        let (column, value) = match named {
            Named::Id(id) => ("id", id),
            Named::Reference(reference) => ("reference", reference),
        };
        // No such name can be stored, and Postgres would abort the transaction over it.
        if value.contains('\0') {
            return Ok(Cancellation::NotFound);
        }
        let params = [Param::Text(value)];
        // The locks keep the answer true. A message can move either way between the two tables while
        // this looks, so it looks at the first again.
        let pending = format!(
            "SELECT token FROM outbox_messages WHERE {column} = $1 AND lane + 0 <= 0 FOR UPDATE"
        );
        let dead = format!(
            "SELECT seq FROM outbox_dead_letters
             WHERE {column} = $1 AND lane + 0 = 0 AND discarded_at IS NULL FOR UPDATE"
        );
        self.fetch_ints(Sql::Fresh(&pending), &params).await?;
        let letters = self.fetch_ints(Sql::Fresh(&dead), &params).await?;
        let tokens = self.fetch_ints(Sql::Fresh(&pending), &params).await?;
        if letters.is_empty() && tokens.is_empty() {
            return Ok(Cancellation::NotFound);
        }
        let cancel = format!("INSERT INTO outbox_cancel ({column}) VALUES ($1)");
        self.execute(Sql::Fresh(&cancel), &params).await?;
        let is_unsent =
            letters.is_empty() && tokens.iter().all(|token| Token(*token) == Token::NEVER_CLAIMED);
        Ok(if is_unsent { Cancellation::Cancelled } else { Cancellation::MayHaveBeenSent })
    }
}
