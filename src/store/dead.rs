//! Reads dead letters, and changes one batch of them.

use super::backend::{Access, Param};
use super::change::Change;
use super::find::PAGE_ROWS;
use super::job::{Claimed, Token};
use super::row::Row;
use super::session::Session;
use super::table::Table;
use super::{Database, Store};
use crate::error::Error;
use crate::message::Destination;
use crate::model::filter::Filter;
use crate::model::letter::{DeadLetter, DeadLetterPage, Discard};
use crate::util::millis;

/// The row keeps its sequence number, and with it its place at the front of its ordering key. A
/// consumer's letter goes straight back to its consumer, unless it is given another destination.
const REPLAY: &str = "
    INSERT INTO outbox_messages (seq, token, lease_until, enqueued_at, due_at, mandatory, id, lane,
        exchange, routing_key, ordering_key, idempotency_key, history, properties, body, is_replay, reference,
        is_resend, first_failed_at)
    SELECT seq, $2, {now}, enqueued_at, {now}, mandatory, id, CASE WHEN $3 + $5 = 0 THEN lane ELSE 0 END,
        CASE WHEN $3 = 1 THEN $4 WHEN $5 = 0 AND lane > 0 THEN origin_exchange ELSE exchange END,
        CASE WHEN $5 = 1 THEN $6 WHEN $3 = 0 AND lane > 0 THEN origin_routing_key ELSE routing_key END,
        ordering_key, idempotency_key, history, properties, CASE WHEN $7 = 1 THEN $8 ELSE body END, 1, reference,
        is_resend, coalesce(first_failed_at, died_at)
    FROM outbox_dead_letters WHERE seq = ANY($1)";

/// These messages will never be handled from here, so their ids are free to arrive again. The id of
/// a `duplicate_id` letter belongs to another message.
const FORGET_IDS: &str = "
    DELETE FROM outbox_inbox WHERE ctid = ANY(ARRAY(
        SELECT (SELECT ctid FROM outbox_inbox
                WHERE consumer = (SELECT name FROM outbox_consumers WHERE id = letter.lane) AND id = letter.id)
        FROM outbox_dead_letters AS letter WHERE seq = ANY($1) AND lane + 0 > 0 AND reason <> 'duplicate_id'))";

const DELETE: &str = "DELETE FROM outbox_dead_letters WHERE seq = ANY($1)";

/// The columns begin with those that `Row::claimed` reads.
const LETTERS: &str = "
    SELECT seq, died_at, attempts, NULL, NULL, mandatory, id, exchange, routing_key,
           ordering_key, history, properties, body, NULL, NULL,
           reason, detail, enqueued_at, discarded_at, origin_exchange, origin_routing_key
    FROM outbox_dead_letters WHERE seq = ANY($1) ORDER BY seq";

/// As many as `DeadLetters::discards` documents.
const LATEST_DISCARDS: &str = "
    SELECT discarded_at, count(*) FROM outbox_dead_letters WHERE discarded_at IS NOT NULL
    GROUP BY discarded_at ORDER BY discarded_at DESC LIMIT 20";

impl<DB: Database> Store<DB> {
    pub(crate) async fn list_dead(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<DeadLetterPage, Error> {
        let limit = limit.clamp(1, PAGE_ROWS);
        let (seqs, filter) = self.first_matches(filter, limit + 1).await?;
        let page = &seqs[..seqs.len().min(limit)];
        let read = self.run(Access::IndexedRead, |mut session| {
            Box::pin(async move {
                let page = session.within_bytes(&[Table::Dead], page).await?;
                Ok((page, session.letters(page).await?))
            })
        });
        let (page, mut letters) = read.await?;
        if filter.newest_first {
            letters.reverse();
        }
        let last = page.last().filter(|_| page.len() < seqs.len());
        Ok(DeadLetterPage { letters, next: last.map(|last| filter.beyond(*last)) })
    }

    /// The letter with this sequence number, discarded or not.
    pub(crate) async fn letter(&self, seq: i64) -> Result<Option<DeadLetter>, Error> {
        let read = self.run(Access::IndexedRead, |mut session| {
            Box::pin(async move { session.letters(&[seq]).await })
        });
        Ok(read.await?.pop())
    }

    pub(crate) async fn discards(&self) -> Result<Vec<Discard>, Error> {
        let rows = self.read(Access::Page, LATEST_DISCARDS, &[]).await?;
        rows.iter()
            .map(|row| Ok(Discard { at: millis::to_time(row.int(0)?), count: row.count(1)? }))
            .collect()
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    async fn letters(&mut self, seqs: &[i64]) -> Result<Vec<DeadLetter>, Error> {
        self.fetch(LETTERS, &[Param::Ints(seqs)]).await?.iter().map(Row::letter).collect()
    }

    /// Changing only locked rows keeps two replays from deleting a letter that died again. The flags say
    /// whether to take letters that are not discarded, and those that are.
    pub(super) async fn lock_letters(
        &mut self,
        page: &[i64],
        latest_death: i64,
        [takes_open, takes_discarded]: [bool; 2],
    ) -> Result<Vec<Row<DB>>, Error> {
        let lock = "SELECT lane, ordering_key, seq FROM outbox_dead_letters
                    WHERE seq = ANY($1) AND died_at + 0 <= $2 AND (discarded_at IS NULL) IN ($3 = 1, $4 = 0)
                    ORDER BY seq FOR UPDATE";
        let [latest_death, open, discarded] =
            [latest_death, takes_open.into(), takes_discarded.into()].map(Param::Int);
        self.fetch(lock, &[Param::Ints(page), latest_death, open, discarded]).await
    }

    /// `letters` are from [`lock_letters`](Self::lock_letters). All batches of one discard record the
    /// same `began_at`, by which it can be undone.
    pub(super) async fn change_letters(
        &mut self,
        letters: &[Row<DB>],
        change: Change<'_>,
        began_at: i64,
    ) -> Result<u64, Error> {
        let seqs = letters.iter().map(|row| row.int(2)).collect::<Result<Vec<_>, _>>()?;
        let locked = Param::Ints(&seqs);
        match change {
            Change::Replay { to, body } => {
                let mut params = vec![locked, Param::Int(Token::RELEASED.0)];
                params.extend(to.params());
                params.extend([
                    Param::Int(body.is_some().into()),
                    Param::Blob(body.unwrap_or_default()),
                ]);
                self.execute(REPLAY, &params).await?;
                if to.is_given() {
                    self.execute(FORGET_IDS, &[locked]).await?;
                }
                self.execute(DELETE, &[locked]).await?;
            }
            Change::Discard => {
                let sql = "UPDATE outbox_dead_letters SET discarded_at = coalesce(discarded_at, $2) WHERE seq = ANY($1)";
                self.execute(sql, &[locked, Param::Int(began_at)]).await?;
            }
            Change::Restore => {
                let sql = "UPDATE outbox_dead_letters SET discarded_at = NULL WHERE seq = ANY($1)";
                return self.execute(sql, &[locked]).await;
            }
            Change::Purge => {
                self.execute(FORGET_IDS, &[locked]).await?;
                self.record_withdrawal(&seqs).await?;
                self.execute(DELETE, &[locked]).await?;
            }
            Change::Retry | Change::Redirect(_) | Change::Resend(_) | Change::Erase => {
                unreachable!("these are not changes to dead letters")
            }
        }
        self.wake_keys_of(letters).await?;
        Ok(seqs.len() as u64)
    }
}

impl<DB: Database> Row<DB> {
    fn letter(&self) -> Result<DeadLetter, Error> {
        let claimed = self.claimed()?;
        let unreadable_properties = self.unreadable_properties(&claimed)?;
        let Claimed { position, message, attempts, history, .. } = claimed;
        let origin = self.maybe_text(19)?.zip(self.maybe_text(20)?);
        Ok(DeadLetter {
            sequence: position.seq,
            message: std::sync::Arc::unwrap_or_clone(message),
            published_to: origin.map(|(exchange, key)| Destination::new(exchange, key)),
            reason: self.reason(15)?,
            detail: self.text(16)?,
            attempts,
            history: history.0,
            enqueued_at: millis::to_time(self.int(17)?),
            died_at: millis::to_time(self.int(1)?),
            discarded_at: self.maybe_time(18)?,
            unreadable_properties,
        })
    }
}
