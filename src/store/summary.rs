//! Says what has failed and why, in a bounded number of rows.

use super::backend::Access;
use super::dead::Matching;
use super::row::Row;
use super::{Database, Store};
use crate::error::Error;
use crate::model::failure::{History, Reason};
use crate::model::letter::Filter;
use crate::model::stats::{FailureGroup, ParkedKey, Stuck};
use crate::util::millis;

/// Groups the rows of `from` by `reason` and destination, and adds `columns` of each group's newest
/// row in `table`. Routing keys may be unique to each message, so many of them make one group.
fn grouped(from: &str, table: &str, columns: &str) -> String {
    format!(
        "WITH exact AS (
             SELECT reason, exchange, routing_key, count(*) AS n, max(seq) AS newest {from}
             GROUP BY reason, exchange, routing_key
         ), counted AS (
             SELECT *, count(*) OVER (PARTITION BY reason, exchange) AS keys FROM exact
         ), merged AS (
             SELECT reason, exchange, CASE WHEN keys <= 20 THEN routing_key END AS routing_key,
                    CAST(sum(n) AS BIGINT) AS n, max(newest) AS newest
             FROM counted GROUP BY 1, 2, 3 ORDER BY 4 DESC, 5 LIMIT 100)
         SELECT g.n, g.exchange, g.routing_key, {columns}
         FROM merged AS g JOIN {table} AS t ON t.seq = g.newest ORDER BY g.n DESC, g.newest"
    )
}

const RETRYING: &str = "
    FROM (SELECT hook_attempts > 0 AS reason, exchange, routing_key, seq FROM outbox_messages
          WHERE first_due_at IS NOT NULL ORDER BY lane, first_due_at LIMIT 10000) AS oldest";

const PARKED: &str = "
    SELECT d.ordering_key,
           (SELECT count(*) FROM outbox_messages AS m
            WHERE m.lane = d.lane AND m.ordering_key = d.ordering_key AND m.place = {in_line})
           + (SELECT count(*) FROM outbox_messages AS m
              WHERE m.lane = d.lane AND m.ordering_key = d.ordering_key AND m.place > 0),
           d.seq, d.id, d.reason, d.detail
    FROM (SELECT min(seq) AS seq FROM outbox_dead_letters
          WHERE {parks}
          GROUP BY lane, ordering_key ORDER BY lane, ordering_key LIMIT 1000) AS parking
    JOIN outbox_dead_letters AS d ON d.seq = parking.seq ORDER BY 2 DESC, 3 LIMIT 20";

impl<DB: Database> Store<DB> {
    pub(crate) async fn summarize_dead(&self, filter: &Filter) -> Result<Vec<FailureGroup>, Error> {
        let matching = Matching::new(filter);
        let sql = grouped(&matching.rows(), "outbox_dead_letters", "t.died_at, t.reason, t.detail");
        let rows = self.read(Access::Read, &sql, &matching.params).await?;
        rows.iter().map(|row| row.group(row.reason(4)?, row.text(5)?)).collect()
    }

    pub(crate) async fn stuck(&self) -> Result<Stuck, Error> {
        let sql = grouped(RETRYING, "outbox_messages", "t.lease_until, t.hook_attempts, t.history");
        let retrying = |row: &Row<DB>| match History::decode(row.bytes(5)?).0.pop() {
            _ if row.flag(4)? => row.group(Reason::Other, "the confirm hook refuses it".into()),
            Some(failure) => Ok(FailureGroup {
                failed_at: failure.at,
                ..row.group(failure.reason, failure.detail)?
            }),
            None => row.group(Reason::Other, "it was put off with no attempt counted".into()),
        };
        let parked = |row: &Row<DB>| {
            Ok::<_, Error>(ParkedKey {
                key: row.text(0)?,
                waiting: row.count(1)?,
                sequence: row.int(2)?,
                id: row.text(3)?,
                reason: row.reason(4)?,
                detail: row.text(5)?,
            })
        };
        let rows = self.read(Access::Read, &sql, &[]).await?;
        let retrying = rows.iter().map(retrying).collect::<Result<_, _>>()?;
        let rows = self.read(Access::Read, PARKED, &[]).await?;
        Ok(Stuck { retrying, parked: rows.iter().map(parked).collect::<Result<_, _>>()? })
    }
}

#[cfg(feature = "dashboard")]
impl<DB: Database> Store<DB> {
    /// When the first letter that is not discarded died, and the time now.
    pub(crate) async fn first_death(&self) -> Result<[i64; 2], Error> {
        let sql = "SELECT min(died_at), {now} FROM outbox_dead_letters WHERE discarded_at IS NULL";
        let row = self.read_one(Access::Page, sql, &[]).await?;
        Ok([row.int(0)?, row.int(1)?])
    }

    /// How many died in each of `steps` periods from `start`.
    pub(crate) async fn deaths_by_time(
        &self,
        start: i64,
        step: i64,
        steps: i64,
    ) -> Result<Vec<u64>, Error> {
        let sql = "SELECT (SELECT count(*) FROM outbox_dead_letters WHERE discarded_at IS NULL
                           AND died_at >= given.value AND died_at < given.value + $2)
                   FROM unnest($1) AS given (value) ORDER BY given.value";
        let starts: Vec<_> = (0..steps).map(|index| start + index * step).collect();
        let params = [super::Param::Ints(&starts), super::Param::Int(step)];
        self.read(Access::Page, sql, &params).await?.iter().map(|row| row.count(0)).collect()
    }
}

impl<DB: Database> Row<DB> {
    fn group(&self, reason: Reason, detail: String) -> Result<FailureGroup, Error> {
        Ok(FailureGroup {
            count: self.count(0)?,
            exchange: self.text(1)?,
            routing_key: self.maybe_text(2)?,
            failed_at: millis::to_time(self.int(3)?),
            reason,
            detail,
        })
    }
}
