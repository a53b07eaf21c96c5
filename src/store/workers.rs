//! Heartbeats. A worker's claims hold for as long as its row in `outbox_workers` exists.

use super::backend::{Access, Param};
use super::job::{Heartbeat, Lane, Pulse};
use super::session::Sql;
use super::settings;
use super::sql::{Returns, Routine};
use super::{Database, Store};
use crate::error::Error;
use crate::util::millis;

pub(super) const ROUTINES: &[&Routine] = &[&HEARTBEAT];

const HEARTBEAT: Routine = Routine {
    name: "heartbeat",
    parameters: "bigint, bigint, bigint",
    returns: Returns::Rows(&["text", "text", "text", "bigint", "bigint", "bigint", "bigint", "bigint"]),
    impatient: false,
    sql: &[
        "UPDATE outbox_workers SET token = $2, heartbeat_at = {now} WHERE id = $1 RETURNING ",
        settings::COLUMNS,
        ", heartbeat_at,
         (SELECT CAST(sum(other.token / 1048576) AS BIGINT) FROM outbox_workers AS other WHERE other.id <> $1),
         (SELECT max(abs({now} - other.heartbeat_at) - other.lease) FROM outbox_workers AS other
          WHERE other.id <> $1),
         (SELECT count(*) FROM outbox_workers AS other WHERE other.id <> $1 AND other.lane = $3),
         (SELECT seq FROM outbox_messages WHERE lane = $3 AND expires_at <= {now} ORDER BY expires_at LIMIT 1)",
    ],
};

const JOIN: &str = "
    INSERT INTO outbox_workers (id, token, lane, lease, heartbeat_at) VALUES ($1, $2, $3, $4, {now})
    ON CONFLICT (id) DO NOTHING";

/// A heartbeat in the future is as stale as one in the past: the clock has been set back since.
const REMOVE_DEAD: &str = "
    DELETE FROM outbox_workers WHERE id = ANY(ARRAY(
        SELECT id FROM outbox_workers WHERE id <> $1 AND abs({now} - heartbeat_at) - lease > $2
        FOR UPDATE SKIP LOCKED))";

impl<DB: Database> Store<DB> {
    /// Renews a worker's lease, removes dead workers, and reads the shared settings.
    pub(crate) async fn heartbeat(&self, beat: Heartbeat, lane: Lane) -> Result<Pulse, Error> {
        let [worker, token, lane] = [beat.worker, beat.token.0, lane.0].map(Param::Int);
        let mut joined = false;
        let row = loop {
            let mut rows = self
                .fetch(Access::WriteRoutine, (&HEARTBEAT).into(), &[worker, token, lane])
                .await?;
            if let Some(row) = rows.pop() {
                break row;
            }
            let lease = Param::Int(millis::of(beat.lease));
            if joined {
                return Err(sqlx::Error::RowNotFound.into());
            }
            self.execute(Access::Write, Sql::Cached(JOIN), &[worker, token, lane, lease]).await?;
            joined = true;
        };
        let (now, mut peers) = (row.int(3)?, row.int(4)?);
        let grace = millis::of(beat.grace_at(now));
        if row.maybe_int(5)?.is_some_and(|overdue| overdue > grace) {
            let params = [worker, Param::Int(grace)];
            // Any change to the checksum will do.
            peers ^= self.execute(Access::Write, Sql::Cached(REMOVE_DEAD), &params).await? as i64;
        }
        Ok(Pulse {
            now,
            joined,
            peers,
            has_replicas: row.flag(6)?,
            has_expired: row.flag(7)?,
            settings: row.settings()?,
        })
    }

    /// Ends a worker's lease. Whatever it still has claimed is free at once.
    pub(crate) async fn leave(&self, worker: i64) -> Result<(), Error> {
        let sql = Sql::Cached("DELETE FROM outbox_workers WHERE id = $1");
        self.execute(Access::Write, sql, &[Param::Int(worker)]).await.map(drop)
    }
}
