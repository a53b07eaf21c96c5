//! Retries, redirects, resends and erases one batch of messages.

use super::Database;
use super::backend::Param;
use super::change::Readdress;
use super::job::Token;
use super::matching::Matching;
use super::new_row::NewRow;
use super::row::Row;
use super::session::{Session, Sql};
use super::table::Table;
use super::workers::IS_ALIVE;
use crate::error::Error;
use crate::message::{Checked, Message};
use crate::model::delivery::for_queue;

/// The columns are those that `Row::claimed` reads.
const KEPT: &str = "
    SELECT seq, 0, 0, 0, 0, mandatory, id, exchange, routing_key, ordering_key, NULL, properties, body, expires_at, 0
    FROM outbox_sent WHERE seq = ANY($1) ORDER BY seq";

/// Hides the ids that these rows have in the inbox. The id of a `duplicate_id` letter belongs to another
/// message.
fn erase_ids(table: Table) -> String {
    format!(
        "UPDATE outbox_inbox SET is_erased = 1, reference = NULL WHERE ctid = ANY(ARRAY(
             SELECT (SELECT ctid FROM outbox_inbox
                     WHERE consumer = (SELECT name FROM outbox_consumers WHERE id = t.lane) AND id = t.id)
             FROM {} AS t WHERE seq = ANY($1) AND lane + 0 > 0 AND coalesce(reason, '') <> 'duplicate_id'))",
        table.name()
    )
}

impl<DB: Database> Session<'_, '_, DB> {
    /// A row that a worker has claimed is being tried already.
    pub(super) async fn retry(
        &mut self,
        matching: &Matching<'_>,
        page: &[i64],
    ) -> Result<u64, Error> {
        let sql = format!(
            "UPDATE outbox_messages AS t SET due_at = CASE WHEN due_at > {{now}} THEN {{now}} ELSE due_at END {}",
            matching.within_page(Table::Messages)
        );
        self.execute(Sql::Fresh(&sql), &matching.with_page(page)).await
    }

    /// Leaves out the rows that a relay may be sending. The others start their attempts afresh.
    pub(super) async fn redirect(
        &mut self,
        matching: &Matching<'_>,
        page: &[i64],
        to: Readdress<'_>,
    ) -> Result<u64, Error> {
        let sql = format!(
            "UPDATE outbox_messages AS t SET attempts = 0,
                 exchange = CASE WHEN $9 = 1 THEN $10 ELSE exchange END,
                 routing_key = CASE WHEN $11 = 1 THEN $12 ELSE routing_key END,
                 due_at = CASE WHEN first_due_at IS NOT NULL AND due_at > {{now}} THEN {{now}} ELSE due_at END,
                 token = CASE WHEN token > 0 THEN {} ELSE token END
             {} AND token NOT IN (SELECT token FROM outbox_workers WHERE {IS_ALIVE})",
            Token::RELEASED.0,
            matching.within_page(Table::Messages)
        );
        let params: Vec<_> = matching.with_page(page).into_iter().chain(to.params()).collect();
        self.execute(Sql::Fresh(&sql), &params).await
    }

    pub(super) async fn resend(&mut self, page: &[i64], queue: Option<&str>) -> Result<u64, Error> {
        let copy = |row: &Row<DB>| {
            let kept = row.claimed()?;
            let copy = match queue {
                _ if kept.damage.is_some() => None,
                Some(queue) => Some(for_queue(&kept.message, queue)),
                None => Checked::trusted(Message::clone(&kept.message)),
            };
            let damaged = || {
                sqlx::Error::Protocol(format!(
                    "the kept message {:?} is damaged",
                    kept.message.id()
                ))
            };
            Ok(NewRow::unclaimed(copy.ok_or_else(damaged)?))
        };
        let kept = self.fetch(KEPT, &[Param::Ints(page)]).await?;
        let copies = kept.iter().map(copy).collect::<Result<Vec<_>, Error>>()?;
        if copies.is_empty() {
            return Ok(0);
        }
        let seqs = self.insert_batch(&copies, Token::NEVER_CLAIMED, false).await?;
        let mark = "UPDATE outbox_messages SET is_resend = 1 WHERE seq = ANY($1)";
        self.execute(mark, &[Param::Ints(&seqs)]).await
    }

    pub(super) async fn erase(
        &mut self,
        matching: &Matching<'_>,
        page: &[i64],
    ) -> Result<u64, Error> {
        let (mut erased, mut tables) = (0, matching.tables());
        // A letter may be replayed while this waits for its lock.
        if tables.starts_with(&[Table::Messages, Table::Dead]) {
            tables.insert(2, Table::Messages);
        }
        for table in tables {
            let (lane, is_claimed) = match table {
                Table::Messages => ("lane", "token > 0"),
                Table::Dead => ("lane", "false"),
                Table::Sent => ("0", "false"),
            };
            let lock = format!(
                "SELECT {lane}, ordering_key, seq, {is_claimed} FROM {} AS t {} ORDER BY seq FOR UPDATE",
                table.name(),
                matching.within_page(table)
            );
            let rows = self.fetch(Sql::Fresh(&lock), &matching.with_page(page)).await?;
            let seqs = rows.iter().map(|row| row.int(2)).collect::<Result<Vec<_>, _>>()?;
            if seqs.is_empty() {
                continue;
            }
            let (locked, was_waiting) = ([Param::Ints(&seqs)], table != Table::Sent);
            if was_waiting {
                self.execute(Sql::Fresh(&erase_ids(table)), &locked).await?;
                self.start_key_periods(&seqs).await?;
            }
            let delete = format!("DELETE FROM {} WHERE seq = ANY($1)", table.name());
            erased += self.execute(Sql::Fresh(&delete), &locked).await?;
            if was_waiting {
                self.record_withdrawal(&seqs).await?;
                self.wake_keys_of(&rows).await?;
            }
            if rows.iter().any(|row| row.flag(3).unwrap_or(true)) {
                self.recall_claims().await?;
            }
        }
        Ok(erased)
    }
}
