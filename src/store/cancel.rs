//! Withdraws messages.

use std::collections::BTreeMap;
use std::time::Duration;

use super::backend::Param;
use super::job::{Lane, Token};
use super::row::Row;
use super::session::{Session, Sql};
use super::{Database, Store};
use crate::error::Error;
use crate::model::outcome::Cancellation;
use crate::util::millis;

/// How long the outbox remembers that a row was cancelled or purged.
pub(super) const REMEMBER_WITHDRAWN: Duration = Duration::from_secs(25 * 3600);

impl<DB: Database> Store<DB> {
    pub(crate) async fn cancel(
        &self,
        conn: &mut DB::Connection,
        id: &str,
    ) -> Result<Cancellation, Error> {
        self.join(conn, |mut session| Box::pin(async move { session.cancel(id).await })).await
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    async fn cancel(&mut self, id: &str) -> Result<Cancellation, Error> {
        // No such id can be stored, and Postgres would abort the transaction over it.
        if id.contains('\0') {
            return Ok(Cancellation::NotFound);
        }
        // A message can move either way between the two tables while this looks.
        let pending = self.cancel_pending(id).await?;
        let sql = "UPDATE outbox_dead_letters SET discarded_at = {now}
                   WHERE id = $1 AND discarded_at IS NULL RETURNING lane, ordering_key";
        let discarded = self.fetch(Sql::Fresh(sql), &[Param::Text(id)]).await?;
        self.wake_keys_of(&discarded).await?;
        match pending {
            _ if !discarded.is_empty() => Ok(Cancellation::MayHaveBeenSent),
            Cancellation::NotFound => self.cancel_pending(id).await,
            found => Ok(found),
        }
    }

    /// What a consumer has received is no longer the sender's to cancel.
    async fn cancel_pending(&mut self, id: &str) -> Result<Cancellation, Error> {
        let sql = "SELECT lane, ordering_key, seq, token FROM outbox_messages
                   WHERE id = $1 AND lane + 0 <= 0 FOR UPDATE";
        let rows = self.fetch(Sql::Fresh(sql), &[Param::Text(id)]).await?;
        let (mut seqs, mut found) = (Vec::new(), Cancellation::Cancelled);
        for row in &rows {
            seqs.push(row.int(2)?);
            if Token(row.int(3)?) != Token::NEVER_CLAIMED {
                found = Cancellation::MayHaveBeenSent;
            }
        }
        if seqs.is_empty() {
            return Ok(Cancellation::NotFound);
        }
        self.start_key_periods(&seqs).await?;
        self.withdraw("DELETE FROM outbox_messages WHERE seq = ANY($1)", &seqs).await?;
        self.wake_keys_of(&rows).await?;
        Ok(found)
    }

    /// Runs `delete` on locked rows, having first recorded that they were not delivered.
    pub(super) async fn withdraw(&mut self, delete: &str, seqs: &[i64]) -> Result<(), Error> {
        let record = "INSERT INTO outbox_withdrawn (seq, expires_at)
                      SELECT value, {now} + $2 FROM unnest($1) AS given (value) WHERE true
                      ON CONFLICT (seq) DO NOTHING";
        let remember = Param::Int(millis::of(REMEMBER_WITHDRAWN));
        self.execute(record, &[Param::Ints(seqs), remember]).await?;
        self.execute(Sql::Fresh(delete), &[Param::Ints(seqs)]).await.map(drop)
    }

    /// Wakes what waited behind these rows, whose first columns are `lane` and `ordering_key`.
    pub(super) async fn wake_keys_of(&mut self, rows: &[Row<DB>]) -> Result<(), Error> {
        let mut by_lane = BTreeMap::<Lane, Vec<String>>::new();
        for row in rows {
            if let Some(key) = row.maybe_text(1)? {
                by_lane.entry(Lane(row.int(0)?)).or_default().push(key);
            }
        }
        for (lane, keys) in by_lane {
            self.wake(lane, &keys).await?;
        }
        Ok(())
    }
}
