//! Reads and acts on dead letters, a bounded batch at a time.

use std::fmt::Write;

use futures_util::FutureExt;

use super::backend::{Access, Param};
use super::claim::Claimed;
use super::insert::Stamp;
use super::row::Row;
use super::session::{Session, Sql};
use super::{Database, Store, fitting};
use crate::error::Error;
use crate::message::wire;
use crate::model::failure::Reason;
use crate::model::letter::{DeadLetter, DeadLetterPage, Discarded, Filter};
use crate::util::millis;

const BATCH_ROWS: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;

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

/// The row keeps its sequence number, and with it its place at the front of its ordering key.
const REPLAY: &str = "
    INSERT INTO outbox_messages (seq, token, lease_until, enqueued_at, due_at, mandatory, id,
                                 exchange, routing_key, ordering_key, history, properties, body)
    SELECT seq, $2, now!(), enqueued_at, now!(), mandatory, id,
           CASE WHEN $3 = 1 THEN $4 ELSE exchange END, CASE WHEN $5 = 1 THEN $6 ELSE routing_key END,
           ordering_key, history, properties, body
    FROM outbox_dead_letters WHERE seq in!($1)";

const DELETE: &str = "DELETE FROM outbox_dead_letters WHERE seq in!($1)";

/// `FROM … WHERE …` for a filter, and optionally only among `seqs`, with the values to bind.
pub(super) fn matching<'a>(
    filter: &'a Filter,
    seqs: Option<&'a [i64]>,
) -> (String, Vec<Param<'a>>) {
    let time = |time| Param::Int(millis::since_epoch(time));
    let as_of =
        if filter.discarded == Discarded::Only { "discarded_at < ?" } else { "died_at < ?" };
    let conditions = [
        ("seq > ?", Some(filter.after).filter(|after| *after > 0).map(Param::Int)),
        ("seq <= ?", Some(filter.through).filter(|last| *last < i64::MAX).map(Param::Int)),
        ("seq in!(?)", seqs.map(Param::Ints)),
        ("id = ?", filter.id.as_deref().map(Param::Text)),
        ("exchange = ?", filter.exchange.as_deref().map(Param::Text)),
        ("routing_key = ?", filter.routing_key.as_deref().map(Param::Text)),
        ("reason = ?", filter.reason.map(|reason| Param::Text(reason.as_str()))),
        ("died_at >= ?", filter.since.map(time)),
        ("died_at < ?", filter.until.map(time)),
        (as_of, filter.as_of.map(Param::Int)),
    ];
    let mut sql = String::from(match filter.discarded {
        Discarded::Without => "FROM outbox_dead_letters WHERE discarded_at IS NULL",
        Discarded::Only => "FROM outbox_dead_letters WHERE discarded_at IS NOT NULL",
        Discarded::With => "FROM outbox_dead_letters WHERE true",
    });
    let mut params = Vec::new();
    for (condition, param) in conditions {
        if let Some(param) = param {
            params.push(param);
            let _ = write!(sql, " AND {}", condition.replace('?', &format!("${}", params.len())));
        }
    }
    (sql, params)
}

impl<DB: Database> Store<DB> {
    pub(crate) async fn count_dead(&self, filter: &Filter) -> Result<u64, Error> {
        let (matching, params) = matching(filter, None);
        self.read_one(Access::Read, &format!("SELECT count(*) {matching}"), &params).await?.count(0)
    }

    /// Letters are paged by sequence number, so the first page for a period finds which numbers
    /// that has. Otherwise it would pass every letter before them, and the last page all after.
    async fn narrowed(&self, filter: &Filter) -> Result<Filter, Error> {
        let Filter { since, until, after, discarded, .. } = *filter;
        if since.or(until).is_none() || after > 0 || discarded != Discarded::Without {
            return Ok(filter.clone());
        }
        let period = Filter { since, until, ..Filter::all() };
        let (matching, params) = matching(&period, None);
        // Adding 0 keeps the planner from walking the primary key after all.
        let sql = format!("SELECT min(seq + 0) - 1, max(seq + 0) {matching}");
        let row = self.read_one(Access::Page, &sql, &params).await?;
        Ok(Filter {
            after: row.int(0)?,
            through: row.int(1)?.min(filter.through),
            ..filter.clone()
        })
    }

    /// The first letters that match, bounded by count and bytes, and the filter for the rest.
    async fn next_dead(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<(Vec<i64>, Option<Filter>), Error> {
        let limit = limit.clamp(1, BATCH_ROWS);
        let filter = &self.narrowed(filter).await?;
        let (matching, params) = matching(filter, None);
        let size = "length(body) + length(properties)";
        let sql = format!("SELECT seq, {size} {matching} ORDER BY seq LIMIT {}", limit + 1);
        let rows = self.read(Access::Page, &sql, &params).await?;
        let sizes = rows.iter().take(limit).map(|row| row.count(1).unwrap_or(0));
        let taken = &rows[..fitting(sizes, BATCH_BYTES)];
        let seqs = taken.iter().map(|row| row.int(0)).collect::<Result<Vec<_>, _>>()?;
        let last = seqs.last().filter(|_| taken.len() < rows.len());
        let rest = last.map(|&after| Filter { after, ..filter.clone() });
        Ok((seqs, rest))
    }

    pub(crate) async fn list_dead(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<DeadLetterPage, Error> {
        let (seqs, next) = self.next_dead(filter, limit).await?;
        let sql = "SELECT seq, died_at, attempts, 0, mandatory, id, exchange, routing_key,
                          ordering_key, history, properties, body,
                          reason, detail, enqueued_at, discarded_at
                   FROM outbox_dead_letters WHERE seq in!($1) ORDER BY seq";
        let rows = self.read(Access::IndexedRead, sql, &[Param::Ints(&seqs)]).await?;
        Ok(DeadLetterPage {
            letters: rows.iter().map(Row::letter).collect::<Result<_, _>>()?,
            next,
        })
    }

    /// Narrows `filter` to the letters that exist now, so that working through it comes to an end.
    pub(crate) async fn dead_so_far(&self, filter: Filter) -> Result<Filter, Error> {
        let last = self
            .read_one(Access::Page, "SELECT max(seq) FROM outbox_dead_letters", &[])
            .await?
            .int(0)?;
        Ok(Filter { through: filter.through.min(last), ..filter })
    }

    /// Acts on one batch. Returns its size, and the filter for the rest.
    pub(crate) async fn act_on_dead(
        &self,
        filter: &Filter,
        action: Action<'_>,
    ) -> Result<(u64, Option<Filter>), Error> {
        // The search may be long, so it happens before the write lock is taken.
        let (seqs, rest) = self.next_dead(filter, BATCH_ROWS).await?;
        if seqs.is_empty() {
            return Ok((0, None));
        }
        let seqs = &seqs;
        let done = self.run(Access::IndexedWrite, |mut session| {
            async move { session.act_on_dead(filter, seqs, action).await }.boxed()
        });
        Ok((done.await?, rest))
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    async fn act_on_dead(
        &mut self,
        filter: &Filter,
        seqs: &[i64],
        action: Action<'_>,
    ) -> Result<u64, Error> {
        // Acting only on locked rows keeps two replays from deleting a letter that died again.
        let (matching, params) = matching(filter, Some(seqs));
        let lock = format!("SELECT seq {matching} ORDER BY seq locked!()");
        let seqs = self.fetch_ints(Sql::Fresh(&lock), &params).await?;
        let locked = Param::Ints(&seqs);
        match action {
            Action::Replay { exchange, routing_key } => {
                let mut params = vec![locked, Param::Int(Stamp::RELEASED)];
                for part in [exchange, routing_key] {
                    params.push(Param::Int(part.is_some().into()));
                    params.push(Param::Text(part.unwrap_or_default()));
                }
                self.execute(Sql::Fresh(REPLAY), &params).await?;
                self.execute(Sql::Fresh(DELETE), &[locked]).await?;
            }
            Action::Discard => {
                let sql = "UPDATE outbox_dead_letters
                           SET discarded_at = coalesce(discarded_at, now!()) WHERE seq in!($1)";
                self.execute(Sql::Fresh(sql), &[locked]).await?;
            }
            Action::Purge => self.withdraw(DELETE, &seqs).await?,
        }
        Ok(seqs.len() as u64)
    }
}

impl<DB: Database> Row<DB> {
    pub(super) fn reason(&self, column: usize) -> Result<Reason, Error> {
        Ok(self.text(column)?.parse().unwrap_or(Reason::Other))
    }

    fn letter(&self) -> Result<DeadLetter, Error> {
        let Claimed { position, message, attempts, history, damage, .. } = self.claimed()?;
        let properties = self.bytes(10)?.unwrap_or_default();
        let unreadable = damage.is_some() && wire::decode(properties).is_none();
        Ok(DeadLetter {
            sequence: position.seq,
            message: std::sync::Arc::unwrap_or_clone(message),
            reason: self.reason(12)?,
            detail: self.text(13)?,
            attempts,
            history: history.0,
            enqueued_at: millis::to_time(self.int(14)?),
            died_at: millis::to_time(self.int(1)?),
            discarded_at: self.maybe_int(15)?.map(millis::to_time),
            unreadable_properties: unreadable.then(|| properties.to_vec()),
        })
    }
}
