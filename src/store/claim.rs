//! Finds and claims rows that are due. `keys.rs` does so for rows with an ordering key.

use super::backend::{Access, Param};
use super::job::{Answer, Budget, Claimed, Lane, Peek, Position, Query, Range, Token};
use super::new_row::json;
use super::sql::{Returns, Routine};
use super::{Database, Store};
use crate::error::Error;
use crate::message::Destination;
use crate::tuning::PROBED_DESTINATIONS;

pub(super) const ROUTINES: &[&Routine] =
    &[&PEEK, &CLAIM_OLDEST, &CLAIM_NEWEST, &LIST_HELD, &CLAIM_HELD, &CLAIM_EXPIRED];

/// `$8` is 1 in a full scan.
const PEEK: Routine = Routine {
    name: "peek",
    parameters: "bigint, bigint, bigint, bigint, bigint, bigint, bigint, bigint",
    returns: Returns::Rows(&[
        "bigint", "bigint", "bigint", "bigint", "bigint", "bigint", "bigint", "bigint", "bigint",
    ]),
    impatient: false,
    sql: &["
    SELECT {now}, untimed.due_at, untimed.seq, timed.due_at, timed.seq,
        (SELECT due_at FROM outbox_messages
         WHERE place <= 1 AND lane = $2 AND {range} = 2 AND due_at > $7 AND {claimable}
         ORDER BY due_at DESC LIMIT 1),
        (SELECT due_at FROM outbox_messages
         WHERE place <= 1 AND lane = $2 AND {range} = 1 AND due_at > {now}
         ORDER BY due_at LIMIT 1),
        CASE WHEN $8 = 1 AND $2 = 0 THEN
            (SELECT seq FROM outbox_messages WHERE place = {held} ORDER BY exchange LIMIT 1) END,
        CASE WHEN $8 = 1 AND $2 = 0 THEN
            (SELECT seq FROM outbox_messages
             WHERE place <= 1 AND lane = -1 AND {range} = 1 AND due_at <= {now} AND {claimable}
             ORDER BY due_at LIMIT 1) END
    FROM (SELECT 1) AS one_row
    LEFT JOIN (SELECT due_at, seq FROM outbox_messages
               WHERE place <= 1 AND lane = $2 AND {range} = 0 AND (due_at, seq) > ($3, $4) AND {claimable}
               ORDER BY due_at, seq LIMIT 1) AS untimed ON true
    LEFT JOIN (SELECT due_at, seq FROM outbox_messages
               WHERE place <= 1 AND lane = $2 AND {range} = 1 AND (due_at, seq) > ($5, $6)
                 AND due_at <= {now} AND {claimable}
               ORDER BY due_at, seq LIMIT 1) AS timed ON true"],
};

/// Goes around a selection of `address` and `size`, and keeps the rows that begin within `$3` bytes.
const WITHIN_BYTES: [&str; 2] = [
    "SELECT address FROM (
         SELECT address, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before FROM (",
    " LIMIT $2 FOR UPDATE SKIP LOCKED) AS selected) AS measured WHERE bytes_before < $3",
];

const DUE_ROWS: &str = "
    SELECT ctid AS address, {size} AS size FROM outbox_messages
    WHERE place <= 1 AND lane = $4 AND {range} = $5 AND (due_at, seq) > ($6, $7)
      AND due_at <= CASE WHEN $5 = 1 THEN {now} ELSE 9223372036854775807 END AND {claimable}";

const CLAIM_OLDEST: Routine = Routine {
    name: "claim_oldest",
    parameters: "bigint, bigint, bigint, bigint, bigint, bigint, bigint",
    returns: Returns::Claimed,
    impatient: false,
    sql: &[WITHIN_BYTES[0], DUE_ROWS, " ORDER BY due_at, seq", WITHIN_BYTES[1]],
};

const CLAIM_NEWEST: Routine = Routine {
    name: "claim_newest",
    sql: &[WITHIN_BYTES[0], DUE_ROWS, " ORDER BY due_at DESC, seq DESC", WITHIN_BYTES[1]],
    ..CLAIM_OLDEST
};

/// One index descent for each destination. `$4` is the least character, which SQLite needs appended
/// to seek past a destination rather than read through it.
const LIST_HELD: Routine = Routine {
    name: "list_held",
    parameters: "text, text, bigint, text",
    returns: Returns::Rows(&["text", "text"]),
    impatient: false,
    sql: &["
    WITH RECURSIVE firsts (seq, step) AS (
        SELECT (SELECT seq FROM outbox_messages
                WHERE place = {held} AND (exchange, routing_key) >= ($1, $2)
                ORDER BY exchange, routing_key LIMIT 1), 1
        UNION ALL
        SELECT (SELECT seq FROM outbox_messages
                WHERE place = {held} AND (exchange, routing_key) >= (previous.exchange, previous.routing_key || $4)
                ORDER BY exchange, routing_key LIMIT 1), step + 1
        FROM firsts AS wanted CROSS JOIN outbox_messages AS previous
        WHERE previous.seq BETWEEN wanted.seq AND wanted.seq AND step < $3)
    SELECT m.exchange, m.routing_key FROM firsts AS wanted CROSS JOIN outbox_messages AS m
    WHERE m.seq BETWEEN wanted.seq AND wanted.seq"],
};

const CLAIM_HELD: Routine = Routine {
    name: "claim_held",
    parameters: "bigint, bigint, bigint, text, bigint",
    returns: Returns::Claimed,
    impatient: false,
    sql: &[
        WITHIN_BYTES[0],
        "SELECT ctid AS address, {size} AS size FROM outbox_messages
         WHERE place + 0 = {held} AND {claimable} AND seq = ANY(ARRAY(
             SELECT m.seq FROM jsonb_array_elements(CAST($4 AS jsonb)) AS r CROSS JOIN outbox_messages AS m
             WHERE m.seq = ANY(ARRAY(
                 SELECT seq FROM outbox_messages
                 WHERE place = {held} AND exchange = r.value ->> 0
                   AND routing_key BETWEEN r.value ->> 1 AND r.value ->> 1 AND {claimable}
                 ORDER BY routing_key, seq LIMIT $5))))",
        WITHIN_BYTES[1],
    ],
};

const CLAIM_EXPIRED: Routine = Routine {
    name: "claim_expired",
    parameters: "bigint, bigint, bigint, bigint",
    returns: Returns::Claimed,
    impatient: false,
    sql: &[
        WITHIN_BYTES[0],
        "SELECT ctid AS address, {size} AS size FROM outbox_messages
         WHERE lane = $4 AND expires_at <= {now} AND {claimable} ORDER BY expires_at",
        WITHIN_BYTES[1],
    ],
};

impl<DB: Database> Store<DB> {
    /// Answers one step in the search for work in `lane`. What it claims, it claims for `token`.
    pub(crate) async fn answer(
        &self,
        query: &Query,
        lane: Lane,
        token: Token,
    ) -> Result<Answer, Error> {
        Ok(match query {
            Query::Peek { after } => Answer::Peek(self.peek(lane, token, *after).await?),
            &Query::Claim { range, after, newest_first, budget } => {
                let routine = if newest_first { &CLAIM_NEWEST } else { &CLAIM_OLDEST };
                Answer::Rows(self.claim_due(routine, lane, range, after, budget, token).await?)
            }
            &Query::ClaimAwaitingHook { budget } => {
                let (lane, start) = (Lane::AWAITING_HOOK, Position::default());
                Answer::Rows(
                    self.claim_due(&CLAIM_OLDEST, lane, Range::Timed, start, budget, token).await?,
                )
            }
            &Query::ClaimExpired { budget } => Answer::Expired(
                self.claim_within(&CLAIM_EXPIRED, budget, token, &[Param::Int(lane.0)]).await?,
            ),
            Query::ListHeld { from } => Answer::Held(self.list_held(from).await?),
            Query::ClaimHeld { destinations, each, budget } => {
                let pairs: Vec<_> =
                    destinations.iter().map(|to| (&to.exchange, &to.routing_key)).collect();
                let pairs = json(&pairs);
                let params = [Param::Text(&pairs), Param::count(*each)];
                Answer::Rows(self.claim_within(&CLAIM_HELD, *budget, token, &params).await?)
            }
            Query::RecentKeys { since } => self.recent_keys(lane, token, *since).await?,
            Query::ScanKeys { after } => self.scan_keys(lane, after).await?,
            Query::Fronts { keys, depth } => {
                Answer::Fronts(self.fronts(lane, token, keys, *depth).await?)
            }
            Query::ClaimRuns { runs, .. } => Answer::Rows(self.claim_runs(runs, token).await?),
            Query::TidyKeys { keys } => self.tidy_keys(lane, keys).await?,
        })
    }

    async fn peek(
        &self,
        lane: Lane,
        token: Token,
        after: Option<([Position; 2], i64)>,
    ) -> Result<Peek, Error> {
        let ([untimed, timed], keyed_since) = after.unwrap_or_default();
        let is_full = after.is_none().into();
        let params =
            [token.0, lane.0, untimed.due, untimed.seq, timed.due, timed.seq, keyed_since, is_full];
        let mut rows =
            self.fetch(Access::ReadRoutine, (&PEEK).into(), &params.map(Param::Int)).await?;
        let row = rows.pop().ok_or(sqlx::Error::RowNotFound)?;
        let position = |column| {
            let found = row.maybe_int(column)?.zip(row.maybe_int(column + 1)?);
            Ok::<_, Error>(found.map(|(due, seq)| Position { due, seq }))
        };
        Ok(Peek {
            now: row.int(0)?,
            first: [position(1)?, position(3)?],
            latest_keyed: row.maybe_int(5)?,
            next_due: row.maybe_int(6)?,
            has_held: row.maybe_int(7)?.is_some(),
            has_awaiting_hook: row.maybe_int(8)?.is_some(),
        })
    }

    async fn claim_due(
        &self,
        routine: &'static Routine,
        lane: Lane,
        range: Range,
        after: Position,
        budget: Budget,
        token: Token,
    ) -> Result<Vec<Claimed>, Error> {
        let params = [lane.0, range as i64, after.due, after.seq].map(Param::Int);
        self.claim_within(routine, budget, token, &params).await
    }

    /// Runs a routine that uses [`WITHIN_BYTES`]. `params` are its values from `$4` on.
    async fn claim_within(
        &self,
        routine: &'static Routine,
        budget: Budget,
        token: Token,
        params: &[Param<'_>],
    ) -> Result<Vec<Claimed>, Error> {
        let params = [&[Param::count(budget.rows), Param::count(budget.bytes)], params].concat();
        let mut rows = self.claim(routine, token, &params).await?;
        rows.sort_unstable_by_key(|row| row.position);
        Ok(rows)
    }

    /// `params` are the routine's values from `$2` on.
    pub(super) async fn claim(
        &self,
        routine: &'static Routine,
        token: Token,
        params: &[Param<'_>],
    ) -> Result<Vec<Claimed>, Error> {
        self.run(Access::ClaimRoutine, |mut session| {
            Box::pin(async move { session.claim(routine, token, params).await })
        })
        .await
    }

    async fn list_held(&self, from: &Destination) -> Result<Vec<Destination>, Error> {
        let params = [
            Param::Text(&from.exchange),
            Param::Text(&from.routing_key),
            Param::count(PROBED_DESTINATIONS),
            Param::Text("\u{1}"),
        ];
        let rows = self.fetch(Access::ReadRoutine, (&LIST_HELD).into(), &params).await?;
        let destinations = rows.iter().map(|row| Ok(Destination::new(row.text(0)?, row.text(1)?)));
        let mut destinations = destinations.collect::<Result<Vec<_>, Error>>()?;
        destinations.sort_unstable();
        Ok(destinations)
    }
}
