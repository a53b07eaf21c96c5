//! Lists and counts the messages that match a filter, wherever they are.

use super::backend::{Access, Param};
use super::matching::Matching;
use super::row::Row;
use super::table::{PARKING_LETTER, Table, waiting_state};
use super::workers::IS_ALIVE;
use super::{Database, Store};
use crate::error::Error;
use crate::message::Destination;
use crate::model::failure::History;
use crate::model::filter::Filter;
use crate::model::found::{Ahead, Found, FoundPage};
use crate::model::outlook::Outlook;
use crate::model::state::State;

/// The limits of a page, as the public methods document them. Changes commit in the same amounts.
pub(super) const PAGE_ROWS: usize = 1000;
pub(super) const PAGE_BYTES: usize = 8 << 20;
/// Sorting this many rows takes a few tens of milliseconds.
const FEW_ROWS: usize = 10_000;

/// Many sequence numbers as one value, since a row costs the client far more than its bytes.
pub(super) const SEQS: &str = "string_agg(CAST(seq AS TEXT), ',')";

/// Describes the rows `$1`, with one statement so that a message which is moving is never missed.
/// [`Row::found`] reads the columns.
fn describe() -> String {
    let first_of_key = |place| {
        format!(
            "(SELECT seq FROM outbox_messages
              WHERE lane = t.lane AND t.lane >= 0 AND ordering_key IS NOT NULL AND {place}
                AND ordering_key BETWEEN t.ordering_key AND t.ordering_key ORDER BY ordering_key, seq LIMIT 1)"
        )
    };
    let (in_line, aside) = (first_of_key("place = {in_line}"), first_of_key("place > 0"));
    let period = |setting| {
        format!("(SELECT CAST(value AS BIGINT) FROM outbox_settings WHERE name = '{setting}')")
    };
    let (keep_sent, keep_discarded) = (period("keep-sent"), period("keep-discarded"));
    let (state, not_waiting) = (waiting_state(), "0, false, false, false, NULL, NULL, NULL");
    format!(
        "SELECT seq, {state}, id, exchange, routing_key, ordering_key, reference, attempts, history, enqueued_at,
             expires_at, (SELECT queue FROM outbox_consumers WHERE id = t.lane),
             CASE WHEN due_at > {{now}} THEN due_at END,
             lane, token IN (SELECT token FROM outbox_workers WHERE {IS_ALIVE}), place = {{held}},
             CASE WHEN lane > 0 THEN lane ELSE 0 END IN (SELECT lane FROM outbox_workers WHERE {IS_ALIVE}),
             {PARKING_LETTER}, {in_line}, {aside},
             CAST(NULL AS BIGINT), CAST(NULL AS BIGINT), CAST(NULL AS BIGINT), CAST(NULL AS TEXT), CAST(NULL AS TEXT)
         FROM outbox_messages AS t WHERE seq = ANY($1)
         UNION ALL
         SELECT seq, CASE WHEN discarded_at IS NULL THEN 'dead' ELSE 'discarded' END, id,
             coalesce(origin_exchange, exchange), coalesce(origin_routing_key, routing_key), ordering_key, reference,
             attempts, history, enqueued_at, NULL,
             CASE WHEN origin_exchange IS NOT NULL AND exchange = '' THEN nullif(routing_key, '') END,
             discarded_at + {keep_discarded}, {not_waiting}, NULL, died_at, discarded_at, reason, detail
         FROM outbox_dead_letters WHERE seq = ANY($1)
         UNION ALL
         SELECT seq, 'sent', id, exchange, routing_key, ordering_key, reference, attempts, history, enqueued_at,
             expires_at, NULL, sent_at + coalesce({keep_sent}, 0), {not_waiting}, sent_at, NULL, NULL, NULL, NULL
         FROM outbox_sent WHERE seq = ANY($1)"
    )
}

/// A message, what its row says besides, and the sequence number of the message that it waits behind.
type Described = (Found, Outlook, Option<i64>);

impl<DB: Database> Row<DB> {
    fn found(&self) -> Result<Described, Error> {
        let (seq, lane) = (self.int(0)?, self.int(13)?);
        let found = Found {
            sequence: Some(seq),
            destination: Some(Destination::new(self.text(3)?, self.text(4)?)),
            ordering_key: self.maybe_text(5)?,
            reference: self.maybe_text(6)?,
            attempts: self.count(7)?,
            history: History::decode(self.bytes(8)?).0,
            stored_at: self.maybe_time(9)?,
            expires_at: self.maybe_time(10)?,
            queue: self.maybe_text(11)?,
            sent_at: self.maybe_time(20)?,
            died_at: self.maybe_time(21)?,
            discarded_at: self.maybe_time(22)?,
            ..Found::new(self.text(2)?, self.text(1)?.parse()?)
        };
        let cause = match self.maybe_text(24)? {
            Some(detail) => Some((self.reason(23)?, detail)),
            None => found.history.last().map(|last| (last.reason, last.detail.clone())),
        };
        let outlook = Outlook {
            due_at: self.maybe_time(12)?,
            is_incoming: lane > 0,
            awaits_hook: lane < 0,
            is_claimed: self.flag(14)?,
            is_held: self.flag(15)?,
            has_worker: self.flag(16)?,
            cause,
        };
        let first_of_key = self.maybe_int(18)?.into_iter().chain(self.maybe_int(19)?).min();
        Ok((found, outlook, self.maybe_int(17)?.or(first_of_key.filter(|first| *first < seq))))
    }
}

impl<DB: Database> Store<DB> {
    /// Dead letters are paged by sequence number, so the first page for a period finds which numbers
    /// that has. Otherwise it would pass every letter before them, and the last page all after.
    async fn narrowed(&self, filter: &Filter) -> Result<Filter, Error> {
        let Filter { since, until, is_narrowed, .. } = *filter;
        if since.or(until).is_none() || is_narrowed || !filter.takes_only(State::Dead) {
            return Ok(filter.clone());
        }
        let mut period = Filter::all().state(State::Dead);
        (period.since, period.until) = (since, until);
        let matching = Matching::new(&period);
        // Adding 0 keeps the planner from walking the primary key after all.
        let sql = format!("SELECT min(seq + 0) - 1, max(seq + 0) {}", matching.rows(Table::Dead));
        let row = self.read_one(Access::Page, &sql, &matching.params).await?;
        let mut narrowed = filter.clone();
        narrowed.after = row.int(0)?.max(filter.after);
        narrowed.through = row.int(1)?.min(filter.through);
        narrowed.is_narrowed = true;
        Ok(narrowed)
    }

    /// Up to [`FEW_ROWS`] candidates in each table that has an index for them, and whether those are all.
    async fn candidates(
        &self,
        matching: &Matching<'_>,
    ) -> Result<Vec<(Table, Vec<i64>, bool)>, Error> {
        let mut found = Vec::new();
        for table in matching.tables() {
            let Some(candidates) = matching.candidates(table) else { continue };
            let sql = format!(
                "SELECT {SEQS}, count(*) FROM ({candidates} LIMIT {FEW_ROWS}) AS some_rows"
            );
            let row = self.read_one(Access::Page, &sql, &[]).await?;
            found.push((table, row.ascending(0)?, row.count::<usize>(1)? < FEW_ROWS));
        }
        Ok(found)
    }

    /// The sequence numbers of the first `limit` matches, in ascending order. In the tables that `among`
    /// names, it looks only at the rows given.
    async fn first_among(
        &self,
        matching: &Matching<'_>,
        limit: usize,
        among: &[(Table, Vec<i64>, bool)],
    ) -> Result<Vec<i64>, Error> {
        let tables: Vec<_> = among.iter().map(|(table, ..)| *table).collect();
        let lists = among.iter().map(|(_, seqs, _)| Param::Ints(seqs));
        let params: Vec<_> = matching.params.iter().copied().chain(lists).collect();
        let sql = format!("SELECT {SEQS} FROM ({}) AS matches", matching.first(limit, &tables));
        self.read_one(Access::Page, &sql, &params).await?.ascending(0)
    }

    /// The sequence numbers of the first `limit` matches, and a filter for them that is quicker to page with.
    pub(super) async fn first_matches(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<(Vec<i64>, Filter), Error> {
        let filter = self.narrowed(filter).await?;
        let matching = Matching::new(&filter);
        let mut candidates = self.candidates(&matching).await?;
        candidates.retain(|(.., are_all)| *are_all);
        let mut seqs = self.first_among(&matching, limit, &candidates).await?;
        if filter.newest_first {
            seqs.reverse();
        }
        Ok((seqs, filter))
    }

    pub(crate) async fn find(&self, filter: &Filter, limit: usize) -> Result<FoundPage, Error> {
        let (limit, mut messages) = (limit.clamp(1, PAGE_ROWS), Vec::new());
        if filter.handled_after.is_none() {
            let (seqs, narrowed) = self.first_matches(filter, limit + 1).await?;
            messages = self.explained(&seqs[..seqs.len().min(limit)]).await?;
            if filter.newest_first {
                messages.reverse();
            }
            if seqs.len() > limit {
                return Ok(FoundPage { messages, next: Some(narrowed.beyond(seqs[limit - 1])) });
            }
        }
        let room = limit.saturating_sub(messages.len());
        let mut handled = self.handled(filter, room + 1).await?;
        let has_more = handled.len() > room;
        handled.truncate(room);
        let last = handled.last().map(|(consumer, found)| (consumer.clone(), found.id.clone()));
        let mut rest = filter.clone();
        rest.handled_after = Some(last.unwrap_or_default());
        messages.extend(handled.into_iter().map(|(_, found)| found));
        Ok(FoundPage { messages, next: has_more.then_some(rest) })
    }

    async fn described(&self, seqs: &[i64]) -> Result<Vec<Described>, Error> {
        if seqs.is_empty() {
            return Ok(Vec::new());
        }
        let rows = self.read(Access::IndexedRead, &describe(), &[Param::Ints(seqs)]).await?;
        let mut described = rows.iter().map(Row::found).collect::<Result<Vec<_>, _>>()?;
        described.sort_by_key(|(found, ..)| found.sequence);
        Ok(described)
    }

    /// The messages with these sequence numbers, in ascending order.
    pub(crate) async fn explained(&self, seqs: &[i64]) -> Result<Vec<Found>, Error> {
        let described = self.described(seqs).await?;
        let firsts: Vec<_> = described.iter().filter_map(|(.., first)| *first).collect();
        let firsts = self.described(&firsts).await?;
        let ahead = |sequence| {
            let index =
                firsts.binary_search_by_key(&Some(sequence), |(first, ..)| first.sequence).ok()?;
            let Found { id, state, .. } = &firsts[index].0;
            Some(Ahead { id: id.clone(), sequence, state: *state })
        };
        let explain = |(mut found, outlook, first): Described| {
            found.waits_behind = first.and_then(ahead);
            outlook.explain(&mut found);
            found
        };
        Ok(described.into_iter().map(explain).collect())
    }

    pub(crate) async fn count(&self, filter: &Filter) -> Result<u64, Error> {
        let matching = Matching::new(filter);
        let everywhere = matching
            .tables()
            .into_iter()
            .map(|table| matching.rows(table))
            .chain(matching.inbox_rows());
        let counts: String =
            everywhere.map(|rows| format!(" + (SELECT count(*) {rows})")).collect();
        self.read_one(Access::Read, &format!("SELECT CAST(0 AS BIGINT){counts}"), &matching.params)
            .await?
            .count(0)
    }
}

#[cfg(feature = "dashboard")]
impl<DB: Database> Store<DB> {
    /// Like [`count`](Self::count), but it looks at no more than [`FEW_ROWS`] of each table, and says
    /// whether there may be more. A search by name stops at a page's worth, since it must feel instant.
    pub(crate) async fn count_few(&self, filter: &Filter) -> Result<(u64, bool), Error> {
        let filter = self.narrowed(filter).await?;
        let matching = Matching::new(&filter);
        let most = if matching.has_name() { PAGE_ROWS } else { FEW_ROWS };
        let candidates = self.candidates(&matching).await?;
        let stored = self.first_among(&matching, most, &candidates).await?.len();
        let count = stored + self.handled(&filter, most - stored).await?.len();
        Ok((count as u64, count >= most || candidates.iter().any(|(.., are_all)| !are_all)))
    }

    /// How many messages are in each state. Handled messages are left out.
    pub(crate) async fn count_states(
        &self,
    ) -> Result<std::collections::BTreeMap<State, u64>, Error> {
        let sql = format!(
            "SELECT {}, count(*) FROM outbox_messages AS t GROUP BY 1
             UNION ALL SELECT 'sent', count(*) FROM outbox_sent
             UNION ALL SELECT 'dead', count(*) FROM outbox_dead_letters WHERE discarded_at IS NULL
             UNION ALL SELECT 'discarded', count(*) FROM outbox_dead_letters WHERE discarded_at IS NOT NULL",
            waiting_state()
        );
        let rows = self.read(Access::Read, &sql, &[]).await?;
        rows.iter().map(|row| Ok((row.text(0)?.parse()?, row.count(1)?))).collect()
    }

    /// The whole message with this sequence number, and the bytes of its properties if they are unreadable.
    pub(crate) async fn content(
        &self,
        seq: i64,
    ) -> Result<Option<(crate::Message, Option<Vec<u8>>)>, Error> {
        let select = |table: Table| {
            format!(
                "SELECT seq, 0, 0, 0, 0, mandatory, id, exchange, routing_key, ordering_key, history, properties, body,
                     CAST(NULL AS BIGINT), 0 FROM {} WHERE seq = $1",
                table.name()
            )
        };
        let sql = [Table::Messages, Table::Dead, Table::Sent].map(select).join(" UNION ALL ");
        let row = self.read(Access::IndexedRead, &sql, &[Param::Int(seq)]).await?.pop();
        let content = |row: Row<DB>| {
            let claimed = row.claimed()?;
            Ok((crate::Message::clone(&claimed.message), row.unreadable_properties(&claimed)?))
        };
        row.map(content).transpose()
    }
}
