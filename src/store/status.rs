//! Counts what is in the outbox, and tells where single messages are.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::FutureExt;

use super::backend::{Access, Param};
use super::{Database, Store};
use crate::error::Error;
use crate::model::failure::{Failure, History};
use crate::model::stats::Stats;
use crate::util::millis;

/// A row that was there this recently, and is gone with no record, was confirmed. It is shorter
/// than the records are kept, because they date from before their transaction commits.
pub(crate) const ABSENCE_MEANS_CONFIRMED: Duration = Duration::from_hours(24);

/// Where a message is, unless it was confirmed.
pub(crate) enum Whereabouts {
    Pending(Option<Failure>),
    Dead,
    Withdrawn,
}

/// One statement, so one snapshot. Each part is answered from an index, which is why some counts
/// are differences. Parked rows are counted key by key: with stale statistics, Postgres may plan a
/// join that takes quadratic time. The keys are taken in their indexes' order, which is several times faster.
const STATS: &str = "
    WITH parking AS MATERIALIZED (
        SELECT DISTINCT lane, ordering_key FROM outbox_dead_letters
        WHERE {parks} ORDER BY lane, ordering_key),
    received AS MATERIALIZED (
        SELECT count(*) AS n, min(due_at) AS due FROM outbox_messages WHERE place <= 1 AND lane > 0
        UNION ALL SELECT count(*), min(due_at) FROM outbox_messages
                  WHERE ordering_key IS NOT NULL AND place > 0 AND lane > 0 AND place + 0 > 1
        UNION ALL SELECT 0, min(first_due_at) FROM outbox_messages WHERE first_due_at IS NOT NULL AND lane > 0),
    held AS MATERIALIZED (SELECT count(*) AS n, min(due_at) AS due FROM outbox_messages WHERE place = {held})
    SELECT
        (SELECT count(*) FROM outbox_messages),
        (SELECT count(*) FROM outbox_messages WHERE first_due_at IS NOT NULL AND lane <= 0),
        (SELECT count(*) FROM outbox_messages WHERE place <= 1 AND lane = 0 AND {range} = 1 AND due_at > {now})
          - (SELECT count(*) FROM outbox_messages WHERE first_due_at IS NOT NULL AND lane = 0 AND due_at > {now}),
        (SELECT CAST(sum(
            (SELECT count(*) FROM outbox_messages WHERE lane = 0 AND ordering_key = p.ordering_key AND place = {in_line})
            + (SELECT count(*) FROM outbox_messages WHERE lane = 0 AND ordering_key = p.ordering_key AND place > 0)
         ) AS BIGINT) FROM parking AS p WHERE p.lane = 0),
        (SELECT count(*) FROM parking),
        (SELECT count(*) FROM outbox_dead_letters WHERE discarded_at IS NULL),
        (SELECT CASE WHEN min(due) > {now} THEN 0 ELSE {now} - min(due) END FROM (
            SELECT min(due_at) AS due FROM outbox_messages WHERE place <= 1 AND lane = 0 AND {range} = 0
            UNION ALL SELECT min(due_at) FROM outbox_messages
                      WHERE place <= 1 AND lane = 0 AND {range} = 1 AND due_at <= {now}
            UNION ALL SELECT min(due_at) FROM outbox_messages WHERE place <= 1 AND lane = 0 AND {range} = 2
            UNION ALL SELECT min(due_at) FROM outbox_messages
                      WHERE place <= 1 AND lane = -1 AND {range} = 1 AND due_at <= {now}
            UNION ALL SELECT min(due_at) FROM outbox_messages
                      WHERE ordering_key IS NOT NULL AND place > 0 AND lane = 0 AND place + 0 = {behind}
            UNION ALL SELECT min(first_due_at) FROM outbox_messages WHERE first_due_at IS NOT NULL AND lane = 0
            UNION ALL SELECT min(first_due_at) FROM outbox_messages WHERE first_due_at IS NOT NULL AND lane = -1
            UNION ALL SELECT due FROM held) AS earliest),
        (SELECT n FROM held),
        (SELECT count(*) FROM outbox_messages WHERE place <= 1 AND lane = -1),
        (SELECT CAST(sum(n) AS BIGINT) FROM received),
        (SELECT {now} - min(due) FROM received)";

/// One statement, so that a row moving between the tables is never missed.
const LOCATE: &str = "
    SELECT seq, 0, history FROM outbox_messages WHERE seq = ANY($1)
    UNION ALL SELECT seq, 1, NULL FROM outbox_dead_letters WHERE seq = ANY($1)
    UNION ALL SELECT seq, 2, NULL FROM outbox_withdrawn WHERE seq = ANY($1)";

impl<DB: Database> Store<DB> {
    /// The database's clock.
    pub(crate) async fn now(&self) -> Result<i64, Error> {
        self.read_one(Access::Read, "SELECT {now}", &[]).await?.int(0)
    }

    pub(crate) async fn stats(&self) -> Result<Stats, Error> {
        let row = self.read_one(Access::Read, STATS, &[]).await?;
        let received = row.count(9)?;
        Ok(Stats {
            pending: row.count::<u64>(0)?.saturating_sub(received),
            retrying: row.count(1)?,
            scheduled: row.count(2)?,
            parked: row.count(3)?,
            parked_keys: row.count(4)?,
            dead: row.count(5)?,
            oldest_pending: row.maybe_int(6)?.map(millis::to_duration),
            held: row.count(7)?,
            awaiting_hook: row.count(8)?,
            received,
            oldest_received: row.maybe_int(10)?.map(millis::to_duration),
        })
    }

    pub(crate) async fn locate(&self, seqs: &[i64]) -> Result<HashMap<i64, Whereabouts>, Error> {
        let rows = self.run(Access::IndexedRead, |mut session| {
            async move { session.fetch(LOCATE, &[Param::Ints(seqs)]).await }.boxed()
        });
        let mut found = HashMap::new();
        for row in rows.await? {
            let place = match row.int(1)? {
                0 => Whereabouts::Pending(History::decode(row.bytes(2)?).0.pop()),
                1 => Whereabouts::Dead,
                _ => Whereabouts::Withdrawn,
            };
            found.entry(row.int(0)?).or_insert(place);
        }
        Ok(found)
    }
}
