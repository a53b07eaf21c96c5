//! Decides when to look for rows that this process has announced.
//!
//! `enqueue` announces a row before its transaction commits, and cannot say when that happens.

use std::time::Duration;

use tokio::time::Instant;

use super::clock::Clock;
use crate::tuning::{CLAIM_SPACING, IDLE_POLL};

/// A look for each of many rows would take the database's time from their writers. So each row beyond the
/// first puts the next look off by a millisecond.
pub(super) fn spacing(rows: u64) -> Duration {
    Duration::from_millis(rows.saturating_sub(1)).min(CLAIM_SPACING)
}

#[derive(Default)]
pub(super) struct Wakeup {
    next_look: Option<Instant>,
    /// The rows that were announced and have not been found.
    expected: u64,
    /// The rows announced since the last look began.
    news: u64,
    /// The looks since the last announcement.
    misses: u32,
    not_before: Option<Instant>,
}

impl Wakeup {
    pub(super) fn announce(&mut self, rows: u64, now: Instant) {
        if rows > 0 {
            self.expected = self.expected.saturating_add(rows);
            self.news += rows;
            (self.misses, self.next_look) = (0, Some(now));
        }
    }

    /// There is certainly something to find.
    pub(super) fn look_now(&mut self, now: Instant) {
        (self.next_look, self.not_before) = (Some(now), None);
    }

    pub(super) fn is_expecting(&self) -> bool {
        self.expected > 0
    }

    /// Whether to look now. If so, the look is taken to have begun.
    pub(super) fn begin(&mut self, clock: &mut Clock) -> bool {
        let is_due = self.next_look.is_some() && clock.reached(self.next_look.max(self.not_before));
        if is_due {
            (self.not_before, self.next_look, self.news) =
                (Some(clock.now + spacing(self.news)), None, 0);
        }
        is_due
    }

    /// While rows are still expected, looks again: four times at once, since a commit takes less
    /// than a timer's millisecond, and then after 1, 2, 4… ms until the regular poll takes over.
    pub(super) fn found(&mut self, rows: usize, now: Instant) {
        self.expected = self.expected.saturating_sub(rows as u64);
        let gap = Duration::from_millis((1 << self.misses.min(u32::BITS)) >> 4);
        if self.expected > 0 && gap < IDLE_POLL / 2 {
            self.next_look = self.next_look.or(Some(now + gap));
        } else {
            self.expected = 0;
        }
        self.misses = self.misses.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_that_never_shows_up_is_looked_for_at_growing_gaps_and_then_forgotten() {
        let (mut wakeup, start) = (Wakeup::default(), Instant::now());
        wakeup.announce(1, start);
        let (mut looks, mut now) = (Vec::new(), start);
        while wakeup.is_expecting() {
            let mut clock = Clock::at(now);
            if wakeup.begin(&mut clock) {
                looks.push((now - start).as_millis());
                wakeup.found(0, now);
            } else {
                now = clock.wake;
            }
        }
        assert_eq!(looks, [0, 0, 0, 0, 0, 1, 3, 7, 15, 31, 63]);
    }
}
