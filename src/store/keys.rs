//! Finds, claims and sets aside rows that have an ordering key.
//!
//! Work is found by key, with one index descent each, so a key's backlog is never read through. A
//! key is matched with `BETWEEN k AND k ORDER BY ordering_key, seq`, which only an index on both
//! can serve. With `=`, Postgres may walk the primary key instead.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::backend::{Access, Param};
use super::job::{Answer, Beyond, Claimed, Front, Lane, Token};
use super::row::Row;
use super::session::{Session, Sql};
use super::sql::{Returns, Routine};
use super::{Database, Store};
use crate::error::Error;
use crate::tuning::PAGE;

pub(super) const ROUTINES: &[&Routine] = &[&RECENT_KEYS, &SCAN_KEYS, &FRONTS, &CLAIM_ROWS];

const RECENT_KEYS: Routine = Routine {
    name: "recent_keys",
    parameters: "bigint, bigint, bigint, bigint",
    returns: Returns::Rows(&["text", "bigint"]),
    impatient: false,
    sql: &["
    SELECT ordering_key, count(*) FROM (
        SELECT ordering_key FROM outbox_messages
        WHERE place <= 1 AND lane = $2 AND {range} = 2 AND due_at > $3 AND {claimable}
        ORDER BY due_at DESC LIMIT $4) AS recent
    GROUP BY ordering_key"],
};

/// Lists up to `$3` keys after `$2`. A condition on `place` goes between each two pieces.
const EACH_KEY: [&str; 3] = [
    "WITH RECURSIVE keys (name, step) AS (
         SELECT (SELECT ordering_key FROM outbox_messages WHERE lane = $1 AND ordering_key > $2 AND ",
    "            ORDER BY ordering_key LIMIT 1), 1
         UNION ALL
         SELECT (SELECT ordering_key FROM outbox_messages WHERE lane = $1 AND ordering_key > keys.name AND ",
    "            ORDER BY ordering_key LIMIT 1), step + 1
         FROM keys WHERE name IS NOT NULL AND step < $3)
     SELECT name FROM keys WHERE name IS NOT NULL",
];

const SCAN_KEYS: Routine = Routine {
    name: "scan_keys",
    parameters: "bigint, text, bigint",
    returns: Returns::Rows(&["text"]),
    impatient: false,
    sql: &[EACH_KEY[0], "place = {in_line}", EACH_KEY[1], "place = {in_line}", EACH_KEY[2]],
};

/// What stands in the way of each of the keys `$3`: a dead letter, and its first row that is not in
/// line. This is part of the check for a predecessor, so it has no floor and skips no lock.
const OBSTACLES: &str = "
    WITH wanted AS MATERIALIZED (
        SELECT given.value AS name,
            (SELECT seq FROM outbox_dead_letters
             WHERE lane = $2 AND {parks}
               AND ordering_key BETWEEN given.value AND given.value
             ORDER BY ordering_key, seq LIMIT 1) AS letter,
            (SELECT seq FROM outbox_messages
             WHERE lane = $2 AND ordering_key IS NOT NULL AND place > 0
               AND ordering_key BETWEEN given.value AND given.value
             ORDER BY ordering_key, seq LIMIT 1) AS seq
        FROM unnest($3) AS given (value)),
    obstacles AS MATERIALIZED (
        SELECT name, letter, wanted.seq AS aside, coalesce(a.place = {behind}, false) AS is_behind
        FROM wanted LEFT JOIN outbox_messages AS a ON a.seq BETWEEN wanted.seq AND wanted.seq)";

/// The rows of the key `k.name` that are in line. A limit goes after it.
const IN_LINE: &str = "
    SELECT seq FROM outbox_messages
    WHERE lane = $2 AND ordering_key IS NOT NULL AND place = {in_line}
      AND ordering_key BETWEEN k.name AND k.name
    ORDER BY ordering_key, seq";

/// One row for each key, since a row costs the client far more than its bytes. The last column lists
/// `seq:size`, with no size for a row that cannot be claimed. A key whose first row is claimed is
/// read no further.
const FRONTS: Routine = Routine {
    name: "fronts",
    parameters: "bigint, bigint, text[], bigint",
    returns: Returns::Rows(&["text", "bigint", "bigint", "boolean", "text"]),
    impatient: false,
    sql: &[
        OBSTACLES,
        "SELECT k.name, k.letter, k.aside, k.is_behind, coalesce((
             SELECT CASE WHEN {claimable} THEN (
                 SELECT string_agg(seq || CASE WHEN {claimable} THEN ':' || ({size}) ELSE ':' END, ',')
                 FROM outbox_messages WHERE seq = ANY(ARRAY(",
        IN_LINE,
        "    LIMIT $4))) ELSE seq || ':' END
             FROM outbox_messages WHERE k.letter IS NULL AND seq = ANY(ARRAY(",
        IN_LINE,
        " LIMIT 1))),'') FROM obstacles AS k",
    ],
};

const CLAIM_ROWS: Routine = Routine {
    name: "claim_rows",
    parameters: "bigint, bigint[]",
    returns: Returns::Claimed,
    impatient: false,
    sql: &["SELECT ctid FROM outbox_messages
            WHERE seq = ANY($2) AND place = {in_line} AND {claimable} FOR UPDATE SKIP LOCKED"],
};

/// Skips rows that a transaction is cancelling, since that transaction wakes the key itself.
const WAKE: &str = "
    UPDATE outbox_messages SET place = {in_line} WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM outbox_messages WHERE place = {behind} AND seq = ANY(ARRAY(
            SELECT m.seq FROM unnest($2) AS given (value) CROSS JOIN outbox_messages AS m
            WHERE m.seq = ANY(ARRAY(
                SELECT seq FROM outbox_messages
                WHERE lane = $1 AND ordering_key IS NOT NULL AND place > 0
                  AND ordering_key BETWEEN given.value AND given.value
                ORDER BY ordering_key, seq LIMIT $3))))
        FOR UPDATE SKIP LOCKED))
    RETURNING ordering_key";

/// The first columns of a query on [`OBSTACLES`].
struct Obstacle {
    letter: Option<i64>,
    aside: Option<i64>,
    is_behind: bool,
}

impl Obstacle {
    fn read<DB: Database>(row: &Row<DB>) -> Result<Self, Error> {
        Ok(Self { letter: row.maybe_int(1)?, aside: row.maybe_int(2)?, is_behind: row.flag(3)? })
    }

    fn kind(&self) -> Beyond {
        match self {
            Self { letter: None, aside: None, .. } => Beyond::Nothing,
            Self { letter: None, is_behind: true, .. } => Beyond::Asleep,
            _ => Beyond::Stuck,
        }
    }

    /// `rows` are the key's first rows in line, each with its size if it can be claimed.
    fn front(&self, key: String, mut rows: Vec<(i64, Option<usize>)>, depth: usize) -> Front {
        rows.sort_unstable();
        rows.retain(|(seq, _)| self.aside.is_none_or(|aside| *seq < aside));
        let free: Vec<_> = rows.iter().map_while(|(seq, size)| Some((*seq, (*size)?))).collect();
        let has_more = free.len() < rows.len() || rows.len() >= depth;
        Front { key, rows: free, then: if has_more { Beyond::More } else { self.kind() } }
    }
}

impl<DB: Database> Store<DB> {
    pub(super) async fn recent_keys(
        &self,
        lane: Lane,
        token: Token,
        since: i64,
    ) -> Result<Answer, Error> {
        let params =
            [Param::Int(token.0), Param::Int(lane.0), Param::Int(since), Param::count(PAGE)];
        let (mut keys, mut read) = (Vec::new(), 0);
        for row in self.fetch(Access::ReadRoutine, (&RECENT_KEYS).into(), &params).await? {
            keys.push(row.text(0)?);
            read += row.count::<usize>(1)?;
        }
        Ok(Answer::Keys { keys, more: read >= PAGE })
    }

    pub(super) async fn scan_keys(&self, lane: Lane, after: &str) -> Result<Answer, Error> {
        let params = [Param::Int(lane.0), Param::Text(after), Param::count(PAGE)];
        let rows = self.fetch(Access::ReadRoutine, (&SCAN_KEYS).into(), &params).await?;
        let keys = rows.iter().map(|row| row.text(0)).collect::<Result<Vec<_>, _>>()?;
        Ok(Answer::Keys { more: keys.len() >= PAGE, keys })
    }

    pub(super) async fn fronts(
        &self,
        lane: Lane,
        token: Token,
        keys: &[String],
        depth: usize,
    ) -> Result<Vec<Front>, Error> {
        let params =
            [Param::Int(token.0), Param::Int(lane.0), Param::Texts(keys), Param::count(depth)];
        let rows = self.fetch(Access::ReadRoutine, (&FRONTS).into(), &params).await?;
        let front = |row: &Row<DB>| {
            let listed = row.text(4)?;
            let in_line = listed.split(',').filter_map(|one| {
                let (seq, size) = one.split_once(':')?;
                Some((seq.parse().ok()?, size.parse().ok()))
            });
            Ok(Obstacle::read(row)?.front(row.text(0)?, in_line.collect(), depth))
        };
        rows.iter().map(front).collect()
    }

    /// Returns the rows that it could claim, in order. A run may have gaps.
    pub(super) async fn claim_runs(
        &self,
        runs: &[Vec<i64>],
        token: Token,
    ) -> Result<Vec<Claimed>, Error> {
        let mut rows = self.claim(&CLAIM_ROWS, token, &[Param::Ints(&runs.concat())]).await?;
        rows.sort_unstable_by_key(|row| row.position.seq);
        Ok(rows)
    }

    pub(super) async fn tidy_keys(&self, lane: Lane, keys: &[String]) -> Result<Answer, Error> {
        self.run(Access::Write, |mut session| {
            Box::pin(async move {
                let obstacles = session.obstacles(lane, keys).await?;
                let woken = session.wake(lane, &asleep(&obstacles)).await?;
                Ok(Answer::Tidied { woken, unfinished: session.set_aside(lane, &obstacles).await? })
            })
        })
        .await
    }

    /// Wakes keys whose rows wait behind nothing, as a worker that died at the wrong moment leaves
    /// them. Looks at one page of keys, and returns the key to go on after.
    pub(crate) async fn wake_forgotten_keys(
        &self,
        lane: Lane,
        after: &str,
    ) -> Result<Option<String>, Error> {
        let sql = EACH_KEY.join("place > 0");
        let params = [Param::Int(lane.0), Param::Text(after), Param::count(PAGE)];
        let found = self.run(Access::IndexedRead, |mut session| {
            Box::pin(async move {
                let keys = session.fetch_texts(Sql::Fresh(&sql), &params).await?;
                Ok((session.obstacles(lane, &keys).await?, keys))
            })
        });
        let (obstacles, keys) = found.await?;
        let asleep = asleep(&obstacles);
        if !asleep.is_empty() {
            self.tidy_keys(lane, &asleep).await?;
        }
        Ok(keys.iter().max().filter(|_| keys.len() >= PAGE).cloned())
    }
}

fn asleep(obstacles: &[(String, Obstacle)]) -> Vec<String> {
    let asleep = obstacles.iter().filter(|(_, obstacle)| obstacle.kind() == Beyond::Asleep);
    asleep.map(|(key, _)| key.clone()).collect()
}

/// How many rows of each key one statement moves.
fn share(keys: &[String]) -> usize {
    PAGE.div_ceil(keys.len().max(1))
}

impl<DB: Database> Session<'_, '_, DB> {
    async fn obstacles(
        &mut self,
        lane: Lane,
        keys: &[String],
    ) -> Result<Vec<(String, Obstacle)>, Error> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let sql = format!(
            "{OBSTACLES} SELECT name, letter, aside, is_behind FROM obstacles WHERE $1 = 0"
        );
        let params = [Param::Int(0), Param::Int(lane.0), Param::Texts(keys)];
        let rows = self.fetch(Sql::Fresh(&sql), &params).await?;
        rows.iter().map(|row| Ok((row.text(0)?, Obstacle::read(row)?))).collect()
    }

    /// Puts the first rows of each key back in line, and returns the keys that had any. Whoever works
    /// those off wakes the next. Waking too early is harmless, since a row in line still waits for
    /// every earlier row.
    async fn wake(&mut self, lane: Lane, keys: &[String]) -> Result<Vec<String>, Error> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let params = [Param::Int(lane.0), Param::Texts(keys), Param::count(share(keys))];
        let mut woken = self.fetch_texts(Sql::Fresh(WAKE), &params).await?;
        woken.sort_unstable();
        woken.dedup();
        Ok(woken)
    }

    /// Wakes what waited behind these rows, whose first columns are `lane` and `ordering_key`.
    pub(super) async fn wake_keys_of(&mut self, rows: &[Row<DB>]) -> Result<(), Error> {
        let mut by_lane = BTreeMap::<Lane, Vec<String>>::new();
        for row in rows {
            if let Some(key) = row.maybe_text(1)? {
                by_lane.entry(Lane(row.int(0)?)).or_default().push(key);
            }
        }
        for (lane, keys) in by_lane {
            self.wake(lane, &keys).await?;
        }
        Ok(())
    }

    /// Moves rows of stuck keys out of line. Returns the keys that may have more to move.
    async fn set_aside(
        &mut self,
        lane: Lane,
        obstacles: &[(String, Obstacle)],
    ) -> Result<Vec<String>, Error> {
        let letters: Vec<_> =
            obstacles.iter().filter_map(|(_, obstacle)| obstacle.letter).collect();
        let unparked = obstacles.iter().filter(|(_, obstacle)| obstacle.letter.is_none());
        let firsts: Vec<_> = unparked.filter_map(|(_, obstacle)| obstacle.aside).collect();
        // Whoever removes an obstacle wakes its key afterwards. The locks make that wait for this
        // transaction, so that it finds the rows that are moved here.
        let mut keys = Vec::new();
        for (sql, seqs) in [
            ("SELECT ordering_key FROM outbox_dead_letters
              WHERE seq = ANY($1) AND discarded_at IS NULL FOR UPDATE SKIP LOCKED", letters),
            ("SELECT ordering_key FROM outbox_messages
              WHERE seq = ANY($1) AND place IN ({retrying}, {held}) AND token < 0 FOR UPDATE SKIP LOCKED", firsts),
        ] {
            keys.extend(self.fetch_texts(sql, &[Param::Ints(&seqs)]).await?);
        }
        if keys.is_empty() {
            return Ok(keys);
        }
        let sql = format!(
            "UPDATE outbox_messages SET place = {{behind}} WHERE ctid = ANY(ARRAY(
                 SELECT ctid FROM outbox_messages WHERE place = {{in_line}} AND {{claimable}} AND seq = ANY(ARRAY(
                     SELECT m.seq FROM (SELECT value AS name FROM unnest($3) AS given (value)) AS k
                     CROSS JOIN outbox_messages AS m WHERE m.seq = ANY(ARRAY({IN_LINE} LIMIT $4))))
                 FOR UPDATE SKIP LOCKED))
             RETURNING ordering_key"
        );
        let each = share(&keys);
        let params = [Param::Int(0), Param::Int(lane.0), Param::Texts(&keys), Param::count(each)];
        let mut moved: HashMap<String, usize> = HashMap::default();
        for key in self.fetch_texts(Sql::Fresh(&sql), &params).await? {
            *moved.entry(key).or_default() += 1;
        }
        keys.retain(|key| moved.get(key) == Some(&each));
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn front(
        aside: Option<i64>,
        is_behind: bool,
        rows: &[(i64, Option<usize>)],
    ) -> (Vec<i64>, Beyond) {
        let front =
            Obstacle { letter: None, aside, is_behind }.front(String::new(), rows.to_vec(), 3);
        (front.rows.iter().map(|(seq, _)| *seq).collect(), front.then)
    }

    #[test]
    fn a_front_ends_at_a_claimed_row_at_a_row_that_is_aside_or_at_its_depth() {
        let free = |seq| (seq, Some(1));
        assert_eq!(front(None, false, &[free(2), free(1)]), (vec![1, 2], Beyond::Nothing));
        assert_eq!(front(None, false, &[free(1), (2, None)]), (vec![1], Beyond::More));
        assert_eq!(front(None, false, &[1, 2, 3].map(free)), (vec![1, 2, 3], Beyond::More));
        assert_eq!(front(Some(2), false, &[1, 3, 4].map(free)), (vec![1], Beyond::Stuck));
        assert_eq!(front(Some(2), true, &[free(3)]), (vec![], Beyond::Asleep));
    }
}
