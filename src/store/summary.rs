//! Says what has failed and why, in a bounded number of rows.

use super::backend::Access;
use super::matching::Matching;
use super::row::Row;
use super::table::Table;
use super::{Database, Store};
use crate::error::Error;
use crate::model::failure::{History, Reason};
use crate::model::filter::Filter;
use crate::model::stats::{FailureGroup, ParkedKey, Stuck};
use crate::util::millis;

/// Groups the rows of `from` by `reason` and destination, and adds `columns` of the row in `table` that
/// failed last, by the column `failed_at`. Routing keys may be unique to each message, so where there
/// are many, all but the largest make one group.
///
/// `latest` is a time of 15 digits and then a row's number, so that one `max` finds both.
fn grouped(from: &str, failed_at: &str, table: Table, columns: &str) -> String {
    format!(
        "WITH exact AS (
             SELECT reason, exchange, routing_key, count(*) AS n,
                    min(coalesce(first_failed_at, {failed_at})) AS earliest,
                    max(CAST(100000000000000 + {failed_at} AS TEXT) || CAST(seq AS TEXT)) AS latest {from}
             GROUP BY reason, exchange, routing_key
         ), ranked AS (
             SELECT *, count(*) OVER (PARTITION BY reason, exchange) AS keys,
                    row_number() OVER (PARTITION BY reason, exchange ORDER BY n DESC) AS position
             FROM exact
         ), merged AS (
             SELECT reason, exchange, CASE WHEN keys <= 20 OR position <= 20 AND n > 1 THEN routing_key END AS routing_key,
                    CAST(sum(n) AS BIGINT) AS n, min(earliest) AS earliest, max(latest) AS latest
             FROM ranked GROUP BY 1, 2, 3 ORDER BY 4 DESC, 6 LIMIT 100)
         SELECT g.n, g.exchange, g.routing_key, g.earliest, CAST(substr(g.latest, 1, 15) AS BIGINT) - 100000000000000, {columns}
         FROM merged AS g JOIN {} AS t ON t.seq = CAST(substr(g.latest, 16) AS BIGINT) ORDER BY g.n DESC, g.latest",
        table.name()
    )
}

/// A row that last failed under schema 1 has no `reason` or `failed_at`. It failed just after its claim.
const RETRYING: &str = "
    FROM (SELECT CASE WHEN lane < 0 THEN 'hook' ELSE reason END AS reason, exchange, routing_key, seq,
                 first_failed_at, coalesce(failed_at, lease_until) AS failed_at
          FROM outbox_messages WHERE first_due_at IS NOT NULL ORDER BY lane, first_due_at LIMIT 10000) AS oldest";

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
        let sql =
            grouped(&matching.rows(Table::Dead), "died_at", Table::Dead, "t.reason, t.detail");
        let rows = self.read(Access::Read, &sql, &matching.params).await?;
        rows.iter().map(|row| row.group(row.reason(5)?, row.text(6)?)).collect()
    }

    pub(crate) async fn stuck(&self) -> Result<Stuck, Error> {
        let sql = grouped(RETRYING, "failed_at", Table::Messages, "t.hook_attempts, t.history");
        let retrying = |row: &Row<DB>| match History::decode(row.bytes(6)?).0.pop() {
            _ if row.flag(5)? => row.group(Reason::Other, "the confirm hook refuses it".into()),
            Some(failure) => row.group(failure.reason, failure.detail),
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

impl<DB: Database> Row<DB> {
    fn group(&self, reason: Reason, detail: String) -> Result<FailureGroup, Error> {
        Ok(FailureGroup {
            count: self.count(0)?,
            exchange: self.text(1)?,
            routing_key: self.maybe_text(2)?,
            first_failed_at: millis::to_time(self.int(3)?),
            failed_at: millis::to_time(self.int(4)?),
            reason,
            detail,
        })
    }
}
