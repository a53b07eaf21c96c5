//! Reads and acts on dead letters, a bounded batch at a time.

use std::fmt::Write;

use futures_util::FutureExt;

use super::backend::{Access, Param};
use super::cancel::REMEMBER_WITHDRAWN;
use super::job::{Claimed, Token};
use super::row::Row;
use super::session::Session;
use super::{Database, Store, fitting};
use crate::error::Error;
use crate::message::{Destination, json, wire};
use crate::model::failure::Reason;
use crate::model::letter::{DeadLetter, DeadLetterPage, Discarded, Filter};
use crate::util::millis;

/// The limits of a page that `DeadLetters::list` documents. Changes commit in the same amounts.
const PAGE_ROWS: usize = 1000;
const PAGE_BYTES: usize = 8 << 20;

/// What to do with the letters that match a filter.
#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    /// Each part of the destination that is given replaces the letter's own.
    Replay {
        exchange: Option<&'a str>,
        routing_key: Option<&'a str>,
    },
    Discard,
    Purge,
}

/// The letters that matched a filter at one instant.
pub(crate) struct Snapshot {
    /// In ascending order.
    seqs: Vec<i64>,
    /// How many of them have been dealt with.
    done: usize,
    /// A letter that is replayed and dies again keeps its number, but dies later than this.
    latest_death: i64,
    /// How many have an empty exchange and routing key, and so nowhere to be replayed to.
    pub(crate) without_destination: u64,
}

/// The row keeps its sequence number, and with it its place at the front of its ordering key. A
/// consumer's letter goes straight back to its consumer, unless it is given another destination.
const REPLAY: &str = "
    INSERT INTO outbox_messages (seq, token, lease_until, enqueued_at, due_at, mandatory, id, lane,
        exchange, routing_key, ordering_key, idempotency_key, history, properties, body, is_replay, reference)
    SELECT seq, $2, {now}, enqueued_at, {now}, mandatory, id, CASE WHEN $3 + $5 = 0 THEN lane ELSE 0 END,
        CASE WHEN $3 = 1 THEN $4 WHEN $5 = 0 AND lane > 0 THEN origin_exchange ELSE exchange END,
        CASE WHEN $5 = 1 THEN $6 WHEN $3 = 0 AND lane > 0 THEN origin_routing_key ELSE routing_key END,
        ordering_key, idempotency_key, history, properties, body, 1, reference
    FROM outbox_dead_letters WHERE seq = ANY($1)";

/// These messages will never be handled from here, so their ids are free to arrive again. The id of
/// a `duplicate_id` letter belongs to another message.
const FORGET_IDS: &str = "
    DELETE FROM outbox_inbox WHERE ctid = ANY(ARRAY(
        SELECT (SELECT ctid FROM outbox_inbox
                WHERE consumer = (SELECT name FROM outbox_consumers WHERE id = letter.lane) AND id = letter.id)
        FROM outbox_dead_letters AS letter WHERE seq = ANY($1) AND lane + 0 > 0 AND reason <> 'duplicate_id'))";

/// So that a receipt does not take a letter's absence for a confirm.
const RECORD_PURGE: &str = "
    INSERT INTO outbox_withdrawn (seq, expires_at)
    SELECT value, {now} + $2 FROM unnest($1) AS given (value) WHERE true
    ON CONFLICT (seq) DO NOTHING";

const DELETE: &str = "DELETE FROM outbox_dead_letters WHERE seq = ANY($1)";

/// A filter as SQL.
pub(super) struct Matching<'a> {
    /// A letter matches if it meets any of these. Each can be served by an index.
    alternatives: Vec<String>,
    pub(super) params: Vec<Param<'a>>,
}

impl<'a> Matching<'a> {
    pub(super) fn new(filter: &'a Filter) -> Self {
        let time = |time| Param::Int(millis::since_epoch(time));
        let text = |text: &'a Option<String>| text.as_deref().map(Param::Text);
        let as_of =
            if filter.discarded == Discarded::Only { "discarded_at < ?" } else { "died_at < ?" };
        let conditions = [
            ("seq > ?", Some(filter.after).filter(|after| *after > 0).map(Param::Int)),
            ("seq <= ?", Some(filter.through).filter(|last| *last < i64::MAX).map(Param::Int)),
            ("id = ?", text(&filter.id)),
            ("reference = ?", text(&filter.reference)),
            ("#exchange = ?", text(&filter.exchange)),
            ("#routing_key = ?", text(&filter.routing_key)),
            ("exchange = '' AND routing_key = ?", text(&filter.queue)),
            ("reason = ?", filter.reason.map(|reason| Param::Text(reason.as_str()))),
            ("died_at >= ?", filter.since.map(time)),
            ("died_at < ?", filter.until.map(time)),
            (as_of, filter.as_of.map(Param::Int)),
        ];
        let mut sql = String::from(match filter.discarded {
            Discarded::Without => "discarded_at IS NULL",
            Discarded::Only => "discarded_at IS NOT NULL",
            Discarded::With => "true",
        });
        let mut params = Vec::new();
        for (condition, param) in conditions {
            if let Some(param) = param {
                params.push(param);
                let _ =
                    write!(sql, " AND {}", condition.replace('?', &format!("${}", params.len())));
            }
        }
        // A letter that died in a queue is also found by where it was first published.
        let mut alternatives = ["", "origin_"].map(|prefix| sql.replace('#', prefix)).to_vec();
        alternatives.dedup();
        Self { alternatives, params }
    }

    /// `FROM … WHERE …`.
    pub(super) fn rows(&self) -> String {
        format!("FROM outbox_dead_letters WHERE (({}))", self.alternatives.join(") OR ("))
    }

    /// Selects the sequence numbers and sizes of the first `limit` letters.
    fn first(&self, limit: usize) -> String {
        let page = |condition| {
            format!(
                "SELECT * FROM (SELECT seq, {{size}} AS size FROM outbox_dead_letters
                                WHERE {condition} ORDER BY seq LIMIT {limit}) AS page"
            )
        };
        let pages: Vec<_> = self.alternatives.iter().map(page).collect();
        format!("{} ORDER BY seq LIMIT {limit}", pages.join(" UNION "))
    }
}

impl<DB: Database> Store<DB> {
    pub(crate) async fn count_dead(&self, filter: &Filter) -> Result<u64, Error> {
        let matching = Matching::new(filter);
        let sql = format!("SELECT count(*) {}", matching.rows());
        self.read_one(Access::Read, &sql, &matching.params).await?.count(0)
    }

    /// Letters are paged by sequence number, so the first page for a period finds which numbers
    /// that has. Otherwise it would pass every letter before them, and the last page all after.
    async fn narrowed(&self, filter: &Filter) -> Result<Filter, Error> {
        let Filter { since, until, after, discarded, .. } = *filter;
        if since.or(until).is_none() || after > 0 || discarded != Discarded::Without {
            return Ok(filter.clone());
        }
        let period = Filter { since, until, ..Filter::all() };
        let matching = Matching::new(&period);
        // Adding 0 keeps the planner from walking the primary key after all.
        let sql = format!("SELECT min(seq + 0) - 1, max(seq + 0) {}", matching.rows());
        let row = self.read_one(Access::Page, &sql, &matching.params).await?;
        Ok(Filter {
            after: row.int(0)?,
            through: row.int(1)?.min(filter.through),
            ..filter.clone()
        })
    }

    pub(crate) async fn list_dead(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<DeadLetterPage, Error> {
        let (limit, filter) = (limit.clamp(1, PAGE_ROWS), self.narrowed(filter).await?);
        let matching = Matching::new(&filter);
        let rows = self.read(Access::Page, &matching.first(limit + 1), &matching.params).await?;
        let sizes = rows.iter().take(limit).map(|row| row.count(1).unwrap_or(0));
        let taken = &rows[..fitting(sizes, PAGE_BYTES)];
        let seqs = taken.iter().map(|row| row.int(0)).collect::<Result<Vec<_>, _>>()?;
        let last = seqs.last().filter(|_| taken.len() < rows.len());
        let next = last.map(|&after| Filter { after, ..filter.clone() });
        Ok(DeadLetterPage { letters: self.letters(&seqs).await?, next })
    }

    /// The letter with this sequence number, discarded or not.
    pub(crate) async fn letter(&self, seq: i64) -> Result<Option<DeadLetter>, Error> {
        Ok(self.letters(&[seq]).await?.pop())
    }

    async fn letters(&self, seqs: &[i64]) -> Result<Vec<DeadLetter>, Error> {
        let sql = "SELECT seq, died_at, attempts, NULL, NULL, mandatory, id, exchange, routing_key,
                          ordering_key, history, properties, body, NULL,
                          reason, detail, enqueued_at, discarded_at, origin_exchange, origin_routing_key
                   FROM outbox_dead_letters WHERE seq = ANY($1) ORDER BY seq";
        self.read(Access::IndexedRead, sql, &[Param::Ints(seqs)])
            .await?
            .iter()
            .map(Row::letter)
            .collect()
    }

    /// One statement, so that a letter which dies while a change is under way is no part of it.
    pub(crate) async fn snapshot_dead(&self, filter: &Filter) -> Result<Snapshot, Error> {
        let matching = Matching::new(filter);
        let sql = format!(
            "SELECT string_agg(CAST(seq AS TEXT), ','), max(died_at),
                    count(*) FILTER (WHERE exchange = '' AND routing_key = '') {}",
            matching.rows()
        );
        let row = self.read_one(Access::Read, &sql, &matching.params).await?;
        let mut seqs: Vec<i64> =
            row.text(0)?.split(',').filter_map(|seq| seq.parse().ok()).collect();
        seqs.sort_unstable();
        Ok(Snapshot {
            seqs,
            done: 0,
            latest_death: row.int(1)?,
            without_destination: row.count(2)?,
        })
    }

    /// Acts on the snapshot's next batch, and returns how many letters that was. `None` at its end.
    pub(crate) async fn act_on_dead(
        &self,
        filter: &Filter,
        snapshot: &mut Snapshot,
        action: Action<'_>,
    ) -> Result<Option<u64>, Error> {
        let Some(page) = snapshot.seqs[snapshot.done..].chunks(PAGE_ROWS).next() else {
            return Ok(None);
        };
        let latest_death = snapshot.latest_death;
        let acted = self.run(Access::Write, |mut session| {
            async move { session.act_on_dead(filter, page, latest_death, action).await }.boxed()
        });
        let (count, through) = acted.await?;
        snapshot.done += page.partition_point(|seq| *seq <= through);
        Ok(Some(count))
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    /// Returns how many letters it acted on, and the last of `page` that it got to.
    async fn act_on_dead(
        &mut self,
        filter: &Filter,
        page: &[i64],
        latest_death: i64,
        action: Action<'_>,
    ) -> Result<(u64, i64), Error> {
        // Acting only on locked rows keeps two replays from deleting a letter that died again.
        let lock = "SELECT lane, ordering_key, seq, {size} FROM outbox_dead_letters
                    WHERE seq = ANY($1) AND died_at + 0 <= $2 AND (discarded_at IS NULL) IN ($3 = 1, $4 = 0)
                    ORDER BY seq FOR UPDATE";
        let takes_open = Param::Int((filter.discarded != Discarded::Only).into());
        let takes_discarded = Param::Int((filter.discarded != Discarded::Without).into());
        let params = [Param::Ints(page), Param::Int(latest_death), takes_open, takes_discarded];
        let rows = self.fetch(lock, &params).await?;
        let taken = &rows[..fitting(rows.iter().map(|row| row.count(3).unwrap_or(0)), PAGE_BYTES)];
        let seqs = taken.iter().map(|row| row.int(2)).collect::<Result<Vec<_>, _>>()?;
        let locked = Param::Ints(&seqs);
        match action {
            Action::Replay { exchange, routing_key } => {
                let mut params = vec![locked, Param::Int(Token::RELEASED.0)];
                for part in [exchange, routing_key] {
                    params.push(Param::Int(part.is_some().into()));
                    params.push(Param::Text(part.unwrap_or_default()));
                }
                self.execute(REPLAY, &params).await?;
                if exchange.or(routing_key).is_some() {
                    self.execute(FORGET_IDS, &[locked]).await?;
                }
                self.execute(DELETE, &[locked]).await?;
            }
            Action::Discard => {
                let sql = "UPDATE outbox_dead_letters
                           SET discarded_at = coalesce(discarded_at, {now}) WHERE seq = ANY($1)";
                self.execute(sql, &[locked]).await?;
            }
            Action::Purge => {
                self.execute(FORGET_IDS, &[locked]).await?;
                self.execute(RECORD_PURGE, &[locked, Param::Int(millis::of(REMEMBER_WITHDRAWN))])
                    .await?;
                self.execute(DELETE, &[locked]).await?;
            }
        }
        self.wake_keys_of(taken).await?;
        let through = seqs.last().filter(|_| taken.len() < rows.len()).copied();
        Ok((seqs.len() as u64, through.unwrap_or(i64::MAX)))
    }
}

impl<DB: Database> Row<DB> {
    pub(super) fn reason(&self, column: usize) -> Result<Reason, Error> {
        Ok(self.text(column)?.parse().unwrap_or(Reason::Other))
    }

    fn letter(&self) -> Result<DeadLetter, Error> {
        let Claimed { position, message, attempts, history, damage, .. } = self.claimed()?;
        let properties = self.bytes(11)?.unwrap_or_default();
        let unreadable = damage.is_some()
            && (json::is_from_sql(properties) || wire::decode(properties).is_none());
        let origin = self.maybe_text(18)?.zip(self.maybe_text(19)?);
        Ok(DeadLetter {
            sequence: position.seq,
            message: std::sync::Arc::unwrap_or_clone(message),
            published_to: origin.map(|(exchange, key)| Destination::new(exchange, key)),
            reason: self.reason(14)?,
            detail: self.text(15)?,
            attempts,
            history: history.0,
            enqueued_at: millis::to_time(self.int(16)?),
            died_at: millis::to_time(self.int(1)?),
            discarded_at: self.maybe_int(17)?.map(millis::to_time),
            unreadable_properties: unreadable.then(|| properties.to_vec()),
        })
    }
}
