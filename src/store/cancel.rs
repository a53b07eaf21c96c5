//! Withdraws messages.

use std::time::Duration;

use super::backend::Param;
use super::insert::Stamp;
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
        let mut session = self.join(conn).await?;
        // No such id can be stored, and Postgres would abort the transaction over it.
        if id.contains('\0') {
            return Ok(Cancellation::NotFound);
        }
        // A message can move either way between the two tables while this looks.
        let pending = session.cancel_pending(id).await?;
        let sql = "UPDATE outbox_dead_letters SET discarded_at = now!()
                   WHERE id = $1 AND discarded_at IS NULL";
        if session.execute(Sql::Fresh(sql), &[Param::Text(id)]).await? > 0 {
            return Ok(Cancellation::MayHaveBeenSent);
        }
        match pending {
            Cancellation::NotFound => session.cancel_pending(id).await,
            found => Ok(found),
        }
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    async fn cancel_pending(&mut self, id: &str) -> Result<Cancellation, Error> {
        let sql = Sql::Fresh("SELECT seq, token FROM outbox_messages WHERE id = $1 locked!()");
        let (mut seqs, mut found) = (Vec::new(), Cancellation::Cancelled);
        for row in self.fetch(sql, &[Param::Text(id)]).await? {
            seqs.push(row.int(0)?);
            if row.int(1)? != Stamp::NEVER_CLAIMED {
                found = Cancellation::MayHaveBeenSent;
            }
        }
        if seqs.is_empty() {
            return Ok(Cancellation::NotFound);
        }
        self.withdraw("DELETE FROM outbox_messages WHERE seq in!($1)", &seqs).await?;
        Ok(found)
    }

    /// Runs `delete` on locked rows, having first recorded that they were not delivered.
    pub(super) async fn withdraw(&mut self, delete: &str, seqs: &[i64]) -> Result<(), Error> {
        let record = "INSERT INTO outbox_withdrawn (seq, expires_at)
                      SELECT value, now!() + $2 FROM list!($1) AS given WHERE true
                      ON CONFLICT (seq) DO NOTHING";
        let remember = Param::Int(millis::of(REMEMBER_WITHDRAWN));
        self.execute(record, &[Param::Ints(seqs), remember]).await?;
        self.execute(Sql::Fresh(delete), &[Param::Ints(seqs)]).await.map(drop)
    }
}
