//! What only the testing helpers need.

use super::backend::Access;
use super::session::Sql;
use super::{Database, Store};
use crate::error::Error;
use crate::message::{Message, Schedule};
use crate::util::millis;

/// Moves every time that is still to come into the past, and keeps their order.
const SKIP_WAITS: &str = "
    UPDATE outbox_messages SET place = {retrying}, due_at = {now} - later.turn
    FROM (SELECT seq, row_number() OVER (ORDER BY due_at DESC, seq DESC) AS turn
          FROM outbox_messages WHERE lane <= 0 AND due_at > {now}) AS later
    WHERE outbox_messages.seq = later.seq";

impl<DB: Database> Store<DB> {
    /// Every pending message, in the order enqueued, with the delay that it was given.
    pub(crate) async fn pending(&self) -> Result<Vec<Message>, Error> {
        let sql = "SELECT seq, due_at, attempts, hook_attempts, crashes, mandatory, id, exchange, routing_key,
                          ordering_key, history, properties, body, expires_at, is_resend,
                          CASE WHEN history IS NULL THEN coalesce(first_due_at, due_at) - enqueued_at - 1 END
                   FROM outbox_messages WHERE lane <= 0 ORDER BY seq";
        let rows = self.read(Access::Read, sql, &[]).await?;
        let messages = rows.iter().map(|row| {
            let delay = Some(millis::to_duration(row.int(15)?)).filter(|delay| !delay.is_zero());
            let message = Message::clone(&row.claimed()?.message);
            Ok(Message { schedule: delay.map(Schedule::After), ..message })
        });
        messages.collect()
    }

    pub(crate) async fn skip_waits(&self) -> Result<(), Error> {
        self.execute(Access::Repair, Sql::Fresh(SKIP_WAITS), &[]).await.map(drop)
    }
}
