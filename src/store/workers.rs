//! Heartbeats. A worker's claims hold for as long as its row in `outbox_workers` exists.

use super::backend::{Access, Param};
use super::job::{Heartbeat, Lane, Pulse};
use super::new_row::json;
use super::row::Row;
use super::session::Sql;
use super::settings;
use super::sql::{Returns, Routine};
use super::{Database, Store};
use crate::error::Error;
use crate::model::worker::Worker;
use crate::util::millis;

pub(super) const ROUTINES: &[&Routine] = &[&HEARTBEAT];

const HEARTBEAT: Routine = Routine {
    name: "heartbeat",
    parameters: "bigint, bigint, bigint, text",
    returns: Returns::Rows(&["text", "bigint", "bigint", "bigint", "bigint", "bigint"]),
    impatient: false,
    sql: &[
        "UPDATE outbox_workers SET token = $2, heartbeat_at = {now}, report = $4 WHERE id = $1 RETURNING ",
        settings::COLUMN,
        ", heartbeat_at,
         (SELECT CAST(sum(other.token / 1048576) AS BIGINT) FROM outbox_workers AS other WHERE other.id <> $1),
         (SELECT max(abs({now} - other.heartbeat_at) - other.lease) FROM outbox_workers AS other
          WHERE other.id <> $1),
         (SELECT count(*) FROM outbox_workers AS other WHERE other.id <> $1 AND other.lane = $3),
         (SELECT seq FROM outbox_messages WHERE lane = $3 AND expires_at <= {now} ORDER BY expires_at LIMIT 1)",
    ],
};

/// Whether a worker's lease still runs. A dead worker's row stays until another worker removes it.
pub(super) const IS_ALIVE: &str = "abs({now} - heartbeat_at) <= lease";

const JOIN: &str = "
    INSERT INTO outbox_workers (id, token, lane, lease, report, heartbeat_at) VALUES ($1, $2, $3, $5, $4, {now})
    ON CONFLICT (id) DO NOTHING";

/// A heartbeat in the future is as stale as one in the past: the clock has been set back since.
const REMOVE_DEAD: &str = "
    DELETE FROM outbox_workers WHERE id = ANY(ARRAY(
        SELECT id FROM outbox_workers WHERE id <> $1 AND abs({now} - heartbeat_at) - lease > $2
        FOR UPDATE SKIP LOCKED))";

impl<DB: Database> Store<DB> {
    /// Renews a worker's lease, removes dead workers, and reads the shared settings.
    pub(crate) async fn heartbeat(
        &self,
        beat: Heartbeat,
        lane: Lane,
        report: &Worker,
    ) -> Result<Pulse, Error> {
        let report = json(report);
        let report = Param::Text(&report);
        let [worker, token, lane] = [beat.worker, beat.token.0, lane.0].map(Param::Int);
        let mut joined = false;
        let row = loop {
            let mut rows = self
                .fetch(Access::WriteRoutine, (&HEARTBEAT).into(), &[worker, token, lane, report])
                .await?;
            if let Some(row) = rows.pop() {
                break row;
            }
            let lease = Param::Int(millis::of(beat.lease));
            if joined {
                return Err(sqlx::Error::RowNotFound.into());
            }
            self.execute(Access::Write, Sql::Cached(JOIN), &[worker, token, lane, report, lease])
                .await?;
            joined = true;
        };
        let (now, mut peers) = (row.int(1)?, row.int(2)?);
        let grace = millis::of(beat.grace_at(now));
        if row.maybe_int(3)?.is_some_and(|overdue| overdue > grace) {
            let params = [worker, Param::Int(grace)];
            // Any change to the checksum will do.
            peers ^= self.execute(Access::Write, Sql::Cached(REMOVE_DEAD), &params).await? as i64;
        }
        Ok(Pulse {
            now,
            joined,
            peers,
            has_replicas: row.flag(4)?,
            has_expired: row.flag(5)?,
            recalls: row.recalls()?,
            settings: row.settings()?,
        })
    }

    /// The relays and consumers whose leases still run, by queue and then by age.
    pub(crate) async fn workers(&self) -> Result<Vec<Worker>, Error> {
        let sql = format!(
            "SELECT report, heartbeat_at, (SELECT queue FROM outbox_consumers WHERE id = lane)
             FROM outbox_workers WHERE {IS_ALIVE}"
        );
        let worker = |row: &Row<DB>| {
            let report =
                serde_json::from_slice(row.bytes(0)?.unwrap_or_default()).unwrap_or_default();
            Ok(Worker {
                seen_at: millis::to_time(row.int(1)?),
                queue: row.maybe_text(2)?,
                ..report
            })
        };
        let rows = self.read(Access::Read, &sql, &[]).await?;
        let mut workers = rows.iter().map(worker).collect::<Result<Vec<_>, Error>>()?;
        workers.sort_by_key(|worker| (worker.queue.clone(), worker.started_at));
        Ok(workers)
    }

    /// The queues whose consumers have messages stored but are not running, and `None` if that is so
    /// for the relays.
    #[cfg(feature = "dashboard")]
    pub(crate) async fn unattended(&self) -> Result<Vec<Option<String>>, Error> {
        let sql = format!(
            "SELECT queue FROM (SELECT id AS id_of_lane, queue FROM outbox_consumers UNION ALL SELECT 0, NULL) AS lanes
             WHERE id_of_lane NOT IN (SELECT lane FROM outbox_workers WHERE {IS_ALIVE}) AND coalesce(
                 (SELECT lane FROM outbox_messages
                  WHERE place <= 1 AND lane BETWEEN CASE id_of_lane WHEN 0 THEN -1 ELSE id_of_lane END AND id_of_lane
                  ORDER BY lane LIMIT 1),
                 (SELECT 0 FROM outbox_messages WHERE id_of_lane = 0 AND place = {{held}} ORDER BY exchange LIMIT 1)
             ) IS NOT NULL ORDER BY id_of_lane"
        );
        let rows = self.read(Access::IndexedRead, &sql, &[]).await?;
        rows.iter().map(|row| row.maybe_text(0)).collect()
    }

    /// Ends a worker's lease. Whatever it still has claimed is free at once.
    pub(crate) async fn leave(&self, worker: i64) -> Result<(), Error> {
        let sql = Sql::Cached("DELETE FROM outbox_workers WHERE id = $1");
        self.execute(Access::Write, sql, &[Param::Int(worker)]).await.map(drop)
    }
}
