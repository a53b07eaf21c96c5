//! Puts the sequence of row numbers right after it has been set back.
//!
//! Logical replication, and some ways of restoring a backup, copy rows but not sequences. New rows
//! would then share numbers with dead letters, and overtake older rows with their ordering key.

use super::backend::{Access, Param};
use super::job::Token;
use super::new_row::json;
use super::session::{Session, Sql};
use super::{Database, Store};
use crate::error::Error;

/// More than writers can insert between reading the sequence and setting it.
const MARGIN: i64 = 1_000_000;

const HIGHEST: &str = "
    SELECT max(seq) FROM (
        SELECT max(seq) AS seq FROM outbox_messages UNION ALL SELECT max(seq) FROM outbox_dead_letters
        UNION ALL SELECT max(seq) FROM outbox_withdrawn UNION ALL SELECT max(seq) FROM outbox_sent) AS highest";

/// The rows that need new numbers, in their order: those of `$1` that share a dead letter's number;
/// those numbered up to `$2` that came after a row with their key and a higher number; and the rows
/// that follow either kind in their keys.
const MISNUMBERED: &str = "
    WITH wrong AS (
        SELECT seq, lane, ordering_key, enqueued_at FROM outbox_messages
        WHERE seq = ANY($1) AND seq IN (SELECT seq FROM outbox_dead_letters WHERE seq = ANY($1))
        UNION
        SELECT m.seq, m.lane, m.ordering_key, m.enqueued_at FROM outbox_messages AS m JOIN (
            SELECT lane, ordering_key, max(enqueued_at) AS latest FROM (
                SELECT lane, ordering_key, enqueued_at FROM outbox_messages WHERE seq > $2 AND $2 > 0
                UNION ALL SELECT lane, ordering_key, enqueued_at FROM outbox_dead_letters WHERE seq > $2 AND $2 > 0
            ) AS higher WHERE ordering_key IS NOT NULL GROUP BY lane, ordering_key) AS older
        ON m.lane = older.lane AND m.ordering_key = older.ordering_key AND m.enqueued_at > older.latest
        WHERE m.seq <= $2)
    SELECT seq FROM wrong
    UNION
    SELECT m.seq FROM outbox_messages AS m JOIN (
        SELECT lane, ordering_key, min(seq) AS seq, min(enqueued_at) AS enqueued_at FROM wrong
        GROUP BY lane, ordering_key) AS first
    ON m.lane = first.lane AND m.ordering_key = first.ordering_key
       AND m.seq > first.seq AND m.enqueued_at >= first.enqueued_at
    ORDER BY 1";

const RENUMBER: &str = "
    UPDATE outbox_messages SET seq = wanted.new_seq, token = $2
    FROM (SELECT CAST(value ->> 0 AS BIGINT) AS seq, CAST(value ->> 1 AS BIGINT) AS new_seq
          FROM jsonb_array_elements(CAST($1 AS jsonb)) AS r) AS wanted
    WHERE outbox_messages.seq = wanted.seq";

impl<DB: Database> Session<'_, '_, DB> {
    /// The highest number in use, and the last one given out if this role may read that.
    async fn read_sequence(&mut self) -> Result<(i64, Option<i64>), Error> {
        // In this order, so that a healthy sequence is never behind.
        let highest = self.fetch_one(Sql::Fresh(HIGHEST), &[]).await?.int(0)?;
        let table = self.statements.messages_table();
        let last = self.fetch_one(Sql::Fresh(DB::READ_SEQUENCE), &[Param::Text(&table)]).await?;
        Ok((highest, last.maybe_int(0)?))
    }
}

impl<DB: Database> Store<DB> {
    /// Moves the sequence past every row, and renumbers rows that it has misnumbered. `refused` are
    /// rows that could not be written. Returns the old numbers of the rows that it renumbered.
    pub(crate) async fn repair_sequence(&self, refused: &[i64]) -> Result<Vec<i64>, Error> {
        let read = self.run(Access::IndexedRead, |mut session| {
            Box::pin(async move { session.read_sequence().await })
        });
        let (highest, last) = read.await?;
        if refused.is_empty() && last.is_none_or(|last| last >= highest) {
            return Ok(Vec::new());
        }
        self.run(Access::Repair, |mut session| {
            Box::pin(async move {
                let (highest, last) = session.read_sequence().await?;
                let behind_at = last.filter(|last| *last < highest);
                let params = [Param::Ints(refused), Param::Int(behind_at.unwrap_or(0))];
                let misnumbered = session.fetch_ints(Sql::Fresh(MISNUMBERED), &params).await?;
                if behind_at.is_none() && misnumbered.is_empty() {
                    return Ok(misnumbered);
                }
                let first = highest.max(last.unwrap_or(0)).saturating_add(MARGIN);
                let table = session.statements.messages_table();
                let params = [
                    Param::Text(&table),
                    Param::Int(first.saturating_add(misnumbered.len() as i64)),
                ];
                session.fetch(Sql::Fresh(DB::SET_SEQUENCE), &params).await?;
                let moves = json(&misnumbered.iter().zip(first..).collect::<Vec<_>>());
                session
                    .execute(
                        Sql::Fresh(RENUMBER),
                        &[Param::Text(&moves), Param::Int(Token::RELEASED.0)],
                    )
                    .await?;
                tracing::warn!(
                    renumbered = misnumbered.len(),
                    "the sequence had been set back; moved it on"
                );
                Ok(misnumbered)
            })
        })
        .await
    }
}
