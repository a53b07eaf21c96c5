//! Records, minute by minute, what the workers have done and how much was waiting.

use super::backend::{Access, Param};
use super::session::Sql;
use super::{Database, Store};
use crate::error::Error;
use crate::model::worker::Totals;

/// NULL if another worker has counted this minute's backlog already.
const BACKLOG: &str = "
    SELECT CASE WHEN NOT EXISTS (SELECT 1 FROM outbox_activity WHERE minute = {now} / 60000 AND backlog IS NOT NULL)
                THEN (SELECT count(*) FROM outbox_messages) END";

const ADD: &str = "
    INSERT INTO outbox_activity AS stored (minute, confirmed, handled, retried, dead_lettered, backlog)
    VALUES ({now} / 60000, $1, $2, $3, $4, nullif($5, -1))
    ON CONFLICT (minute) DO UPDATE SET
        confirmed = stored.confirmed + $1, handled = stored.handled + $2, retried = stored.retried + $3,
        dead_lettered = stored.dead_lettered + $4, backlog = coalesce(excluded.backlog, stored.backlog)";

impl<DB: Database> Store<DB> {
    /// Adds `done` to this minute. It writes nothing if there is nothing to add.
    pub(crate) async fn record_activity(
        &self,
        done: Totals,
        counts_backlog: bool,
    ) -> Result<(), Error> {
        let backlog = match counts_backlog {
            true => self.read_one(Access::Read, BACKLOG, &[]).await?.maybe_int(0)?,
            false => None,
        };
        if done == Totals::default() && backlog.is_none() {
            return Ok(());
        }
        let counts = [done.confirmed, done.handled, done.retried, done.dead_lettered]
            .map(|count| count as i64);
        let params: Vec<_> =
            counts.into_iter().chain([backlog.unwrap_or(-1)]).map(Param::Int).collect();
        self.execute(Access::Write, Sql::Cached(ADD), &params).await.map(drop)
    }
}

/// What happened in one step of a chart.
#[cfg(feature = "dashboard")]
pub(crate) struct Activity {
    /// The step's first minute, since 1970.
    pub(crate) minute: i64,
    pub(crate) totals: Totals,
    /// The most that was counted. Nothing is counted while no worker runs.
    pub(crate) backlog: Option<u64>,
}

#[cfg(feature = "dashboard")]
impl<DB: Database> Store<DB> {
    /// The activity from `first_minute` on, in steps of `minutes`. Steps with no record are left out.
    pub(crate) async fn activity(
        &self,
        first_minute: i64,
        minutes: i64,
    ) -> Result<Vec<Activity>, Error> {
        let sql = "SELECT minute / $2 * $2, CAST(sum(confirmed) AS BIGINT), CAST(sum(handled) AS BIGINT),
                       CAST(sum(retried) AS BIGINT), CAST(sum(dead_lettered) AS BIGINT), max(backlog)
                   FROM outbox_activity WHERE minute >= $1 GROUP BY 1";
        let step = |row: &super::Row<DB>| {
            let (confirmed, handled) = (row.count(1)?, row.count(2)?);
            let totals =
                Totals { confirmed, handled, retried: row.count(3)?, dead_lettered: row.count(4)? };
            Ok(Activity {
                minute: row.int(0)?,
                totals,
                backlog: row.maybe_int(5)?.map(i64::unsigned_abs),
            })
        };
        let params = [first_minute, minutes].map(Param::Int);
        self.read(Access::Read, sql, &params).await?.iter().map(step).collect()
    }

    /// How many of the letters that are still dead died in each minute since 1970.
    pub(crate) async fn deaths_by_minute(&self) -> Result<Vec<(i64, u64)>, Error> {
        let sql = "SELECT died_at / 60000, count(*) FROM outbox_dead_letters WHERE discarded_at IS NULL GROUP BY 1";
        self.read(Access::Read, sql, &[])
            .await?
            .iter()
            .map(|row| Ok((row.int(0)?, row.count(1)?)))
            .collect()
    }
}
