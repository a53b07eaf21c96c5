//! Says which worker reads each consumer's queue, and how far it has got.

use super::backend::{Access, Param};
use super::inbox::Inbox;
use super::job::{Budget, Lane};
use super::row::Row;
use super::session::{Session, Sql};
use super::{Database, Store};
use crate::broker::stream_offset::StreamPosition;
use crate::error::Error;
use crate::util::hash::stable_hash;

/// The state of one consumer's reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reading {
    /// The worker that reads, or that stopped without giving up its place.
    pub(crate) reader: Option<i64>,
    pub(crate) reader_is_alive: bool,
    pub(crate) prefetch: u16,
    pub(crate) in_stream: Option<StreamPosition>,
}

impl Reading {
    /// Whether a worker other than `worker` reads, and is alive.
    pub(crate) fn is_taken_from(&self, worker: Option<i64>) -> bool {
        self.reader_is_alive && self.reader != worker
    }
}

const READING: &str = "
    SELECT reader, (SELECT id FROM outbox_workers WHERE id = reader), prefetch, stream_offset,
        stream_identity
    FROM outbox_consumers WHERE id = $1";

/// Counts the rows in line that arrived at or after `$2`, up to `$3` of each range.
const BACKLOG: &str = "
    SELECT count(*), CAST(sum(size) AS BIGINT), min(due_at) FROM (
        SELECT * FROM (SELECT due_at, {size} AS size FROM outbox_messages
                       WHERE place <= 1 AND lane = $1 AND {range} = 0 AND due_at >= $2
                       ORDER BY due_at LIMIT $3) AS unkeyed
        UNION ALL
        SELECT * FROM (SELECT due_at, {size} AS size FROM outbox_messages
                       WHERE place <= 1 AND lane = $1 AND {range} = 2 AND due_at >= $2
                       ORDER BY due_at LIMIT $3) AS keyed) AS in_line";

impl<DB: Database> Row<DB> {
    fn reading(&self) -> Result<Reading, Error> {
        let identity = self.maybe_int(4)?;
        Ok(Reading {
            reader: self.maybe_int(0)?,
            reader_is_alive: self.maybe_int(1)?.is_some(),
            prefetch: self.count(2)?,
            in_stream: self.maybe_int(3)?.map(|offset| StreamPosition { offset, identity }),
        })
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    async fn lock_reading(&mut self, lane: Lane) -> Result<Reading, Error> {
        self.fetch_one(Sql::Fresh(&format!("{READING} FOR UPDATE")), &[Param::Int(lane.0)])
            .await?
            .reading()
    }

    /// Records that a stream is stored up to the last of `positions`, and returns the state from
    /// before. If they show that the stream is a new one, that state has no position.
    pub(super) async fn advance_reader(
        &mut self,
        lane: Lane,
        positions: &[StreamPosition],
    ) -> Result<Reading, Error> {
        let mut before = self.lock_reading(lane).await?;
        let identity = positions.iter().find_map(|position| position.identity);
        before.in_stream.take_if(|stored| identity.is_some() && identity != stored.identity);
        let stored = before.in_stream.map(|stored| stored.offset);
        if let Some(last) = positions.last().filter(|last| Some(last.offset) > stored) {
            let sql = "UPDATE outbox_consumers
                       SET stream_offset = $2, stream_identity = coalesce(nullif($3, 0), stream_identity)
                       WHERE id = $1";
            let params = [lane.0, last.offset, identity.unwrap_or(0)];
            self.execute(sql, &params.map(Param::Int)).await?;
        }
        Ok(before)
    }
}

impl<DB: Database> Store<DB> {
    /// The lane of the consumer with this queue and name, which is made the first time.
    pub(crate) async fn lane(&self, queue: &str, name: &str) -> Result<Lane, Error> {
        let params = [Param::Text(queue), Param::Text(name)];
        let find = "SELECT id FROM outbox_consumers WHERE queue = $1 AND name = $2";
        if let Some(row) = self.read(Access::Read, find, &params).await?.pop() {
            return Ok(Lane(row.int(0)?));
        }
        // The number comes from the names, not from a sequence that could be set back. So it is also the
        // same in a database that takes this one's place. 47 bits fit six bytes in SQLite.
        let make = "INSERT INTO outbox_consumers (id, queue, name) VALUES ($3, $1, $2) ON CONFLICT DO NOTHING";
        let id =
            Param::Int((stable_hash([queue.as_bytes(), b"\0", name.as_bytes()]) >> 17) as i64 | 1);
        self.execute(Access::Write, Sql::Fresh(make), &[params[0], params[1], id]).await?;
        Ok(Lane(self.read_one(Access::Read, find, &params).await?.int(0)?))
    }

    /// Like [`reading`](Self::reading), but makes the lane again if the database has lost it.
    pub(crate) async fn reading_for(&self, inbox: &Inbox) -> Result<Reading, Error> {
        match self.reading(inbox.lane).await {
            Err(Error::Database(sqlx::Error::RowNotFound)) => {
                self.lane(&inbox.queue, &inbox.name).await?;
                self.reading(inbox.lane).await
            }
            outcome => outcome,
        }
    }

    pub(crate) async fn reading(&self, lane: Lane) -> Result<Reading, Error> {
        self.read_one(Access::Read, READING, &[Param::Int(lane.0)]).await?.reading()
    }

    /// Makes `worker` the reader, unless another that is alive reads. Returns the state from before,
    /// with the prefetch to use: never less than a reader that died may have given back.
    pub(crate) async fn become_reader(
        &self,
        lane: Lane,
        worker: i64,
        prefetch: u16,
    ) -> Result<Option<Reading>, Error> {
        self.run(Access::Write, |mut session| {
            Box::pin(async move {
                // The second read sees a worker that joined while the first waited for the lock.
                session.lock_reading(lane).await?;
                let before = session.lock_reading(lane).await?;
                if before.is_taken_from(Some(worker)) {
                    return Ok(None);
                }
                let prefetch = before.reader.map_or(prefetch, |_| prefetch.max(before.prefetch));
                let sql = "UPDATE outbox_consumers SET reader = $2, prefetch = $3 WHERE id = $1";
                session.execute(sql, &[lane.0, worker, prefetch.into()].map(Param::Int)).await?;
                Ok(Some(Reading { prefetch, ..before }))
            })
        })
        .await
    }

    /// Records that `worker` has stopped reading. If it may have left deliveries unacked, its place
    /// goes to a worker that does not exist, so that the next reader takes it for a crash.
    pub(crate) async fn resign_as_reader(
        &self,
        lane: Lane,
        worker: i64,
        may_have_left_unacked: bool,
    ) -> Result<(), Error> {
        let sql = Sql::Cached(
            "UPDATE outbox_consumers SET reader = nullif($3, 0) WHERE id = $1 AND reader = $2",
        );
        self.execute(
            Access::Write,
            sql,
            &[lane.0, worker, may_have_left_unacked.into()].map(Param::Int),
        )
        .await
        .map(drop)
    }

    /// How much waits for a handler, counting from the time `since` and up to `limit` rows. Also
    /// returns when the earliest of those rows arrived.
    pub(crate) async fn backlog(
        &self,
        lane: Lane,
        since: i64,
        limit: usize,
    ) -> Result<(Budget, Option<i64>), Error> {
        let params = [Param::Int(lane.0), Param::Int(since), Param::count(limit)];
        let mut rows = self.fetch(Access::IndexedRead, Sql::Cached(BACKLOG), &params).await?;
        let row = rows.pop().ok_or(sqlx::Error::RowNotFound)?;
        Ok((Budget { rows: row.count(0)?, bytes: row.count(1)? }, row.maybe_int(2)?))
    }
}
