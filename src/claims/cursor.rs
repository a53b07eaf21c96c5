//! Where the next claim in one range starts.
//!
//! The cursor stays near the present, so that index entries which an old snapshot keeps alive cost
//! nothing. Rows are still chosen by state: a full scan finds what commits late, is released or
//! loses its worker, and moves the cursor back to it.

use tokio::time::Instant;

use super::clock::Clock;
use super::wakeup::Wakeup;
use crate::store::job::{Budget, Claimed, Position, Query, Range};
use crate::tuning::DETOUR;

pub(super) struct Cursor {
    range: Range,
    pub(super) after: Position,
    /// Whether the last claim left rows behind.
    pub(super) has_backlog: bool,
    pub(super) wakeup: Wakeup,
    /// Until then, claims take the newest rows, to get past old ones that are failing.
    detour_until: Option<Instant>,
}

impl Cursor {
    pub(super) fn new(range: Range) -> Self {
        let (after, has_backlog, wakeup, detour_until) = Default::default();
        Self { range, after, has_backlog, wakeup, detour_until }
    }

    pub(super) fn next_query(&mut self, budget: Budget, clock: &mut Clock) -> Option<Query> {
        let newest_first = self.detour_until.is_some_and(|until| clock.now < until);
        let claim = Query::Claim { range: self.range, after: self.after, newest_first, budget };
        self.wakeup.begin(clock).then_some(claim)
    }

    /// Learns of the first row that can be claimed. `floor` is as far as the cursor may go without
    /// a row to go to. Says whether the row was a surprise, and so came from another process.
    pub(super) fn peeked(
        &mut self,
        first: Option<Position>,
        floor: Position,
        now: Instant,
    ) -> bool {
        let Some(first) = first else {
            (self.after, self.has_backlog) = (floor, false);
            return false;
        };
        self.after = Position { seq: first.seq - 1, ..first }.min(floor);
        if !self.wakeup.is_expecting() || first < floor {
            self.wakeup.look_now(now);
        }
        !self.has_backlog && !self.wakeup.is_expecting()
    }

    /// Learns from a claim. `failing` of its `rows` go where sends are failing.
    pub(super) fn claimed(
        &mut self,
        claim: &Query,
        rows: &[Claimed],
        failing: usize,
        floor: Position,
        now: Instant,
    ) {
        let &Query::Claim { newest_first, budget, .. } = claim else { return };
        let bytes: usize = rows.iter().map(Claimed::size).sum();
        self.has_backlog = rows.len() >= budget.rows || bytes >= budget.bytes;
        self.wakeup.found(rows.len(), now);
        if self.has_backlog && failing * 2 > rows.len() {
            self.detour_until = (!newest_first).then_some(now + DETOUR);
        }
        // A short batch of old rows may only mean that another worker was at the same place.
        let last =
            rows.last().map(|row| row.position).filter(|last| self.has_backlog || *last < floor);
        if last.is_some() {
            self.wakeup.look_now(now);
        }
        if !newest_first {
            self.after = last.unwrap_or(floor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::window::tests::row;

    #[test]
    fn claims_turn_round_whenever_they_run_into_failing_rows() {
        let (mut cursor, now) = (Cursor::new(Range::Immediate), Instant::now());
        cursor.wakeup.look_now(now);
        let directions = [2, 0, 2, 0, 0].map(|failing| {
            let claim =
                cursor.next_query(Budget { rows: 2, bytes: 99 }, &mut Clock::at(now)).unwrap();
            cursor.claimed(
                &claim,
                &[row(1, None), row(2, None)],
                failing,
                Position::default(),
                now,
            );
            matches!(claim, Query::Claim { newest_first: true, .. })
        });
        assert_eq!(directions, [false, true, true, false, false]);
    }
}
