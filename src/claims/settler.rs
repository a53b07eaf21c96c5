//! Decides when to write what became of rows, and learns how that went.

use tokio::time::Instant;

use super::clock::Clock;
use super::window::{State, Window};
use crate::store::job::{Batch, Unsettled, Write};
use crate::tuning::{BATCHES_PER_WINDOW, LOCKED_ROW_PAUSE, REFUSED_ROW_PAUSE, SETTLE_SPACING};
use crate::util::backoff::Backoff;

/// Lets finished rows gather, so that they share a commit.
#[derive(Default)]
pub(crate) struct Spacing {
    next: Option<Instant>,
}

impl Spacing {
    /// Whether to commit `finished` of the window's rows now. If so, the commit is taken to have begun.
    pub(crate) fn begin(
        &mut self,
        finished: usize,
        is_urgent: bool,
        window: &Window,
        clock: &mut Clock,
    ) -> bool {
        let batch = window.batch();
        let is_crowded = finished >= batch.rows || window.room().bytes < batch.bytes;
        // A key's next run cannot be claimed until its last has been settled.
        let is_stalled = window.active() == 0 && window.has_runs();
        // The end of a backlog: no more is coming to share the commit.
        let is_last = finished == window.len() && finished >= batch.rows / BATCHES_PER_WINDOW;
        let is_due = finished > 0
            && (is_urgent || is_crowded || is_stalled || is_last || clock.reached(self.next));
        if is_due {
            self.next = Some(clock.now + SETTLE_SPACING);
        }
        is_due
    }
}

#[derive(Default)]
pub(super) struct Settler {
    spacing: Spacing,
    /// Rows whose writes could not be made, and when to try each again.
    waiting: Vec<(i64, Instant)>,
    backoff: Backoff,
}

impl Settler {
    /// Whether the last settle failed. It may have committed all the same, so nothing is claimed
    /// until it has been repeated: the claim could return rows that are still in the window.
    pub(super) fn is_failing(&self) -> bool {
        self.backoff.failures() > 0
    }

    pub(super) fn next_batch(
        &mut self,
        window: &mut Window,
        is_urgent: bool,
        clock: &mut Clock,
    ) -> Option<Batch> {
        if !clock.reached(self.backoff.until()) {
            return None;
        }
        let again = self.waiting.extract_if(.., |(_, at)| clock.reached(*at));
        window.settling.extend(again.map(|(seq, _)| seq));
        let is_urgent = is_urgent || self.is_failing();
        if !self.spacing.begin(window.settling.len(), is_urgent, window, clock) {
            return None;
        }
        let mut seqs = std::mem::take(&mut window.settling);
        seqs.sort_unstable();
        let write = |seq| match &window.get(seq)?.state {
            State::Settling(write) => Some((seq, write.clone())),
            _ => None,
        };
        Some(seqs.into_iter().filter_map(write).collect())
    }

    /// Returns the rows that the worker is done with. When a write fails, it is the write that is
    /// tried again, never the work.
    pub(super) fn written(
        &mut self,
        batch: &Batch,
        outcome: &Unsettled,
        window: &mut Window,
        now: Instant,
    ) -> Vec<i64> {
        match outcome.error {
            Some(_) => self.backoff.failed(now),
            None => self.backoff = Backoff::default(),
        }
        let mut done = Vec::with_capacity(batch.len());
        for &(seq, ref write) in batch {
            if outcome.refused.contains(&seq) {
                match plainer(write) {
                    Some(write) => window.set(seq, State::Settling(write)),
                    None => self.waiting.push((seq, now + REFUSED_ROW_PAUSE)),
                }
            } else if !outcome.busy.contains(&seq) {
                done.push(seq);
            } else if outcome.error.is_some() {
                window.settling.push(seq);
            } else {
                self.waiting.push((seq, now + LOCKED_ROW_PAUSE));
            }
        }
        done
    }
}

/// A write that gets a row out of the window when the database refuses `write`. A confirmed row must
/// not be sent again, so it waits where confirmed rows do.
fn plainer(write: &Write) -> Option<Write> {
    match write {
        Write::Confirmed | Write::Delete => Some(Write::RetryHook(REFUSED_ROW_PAUSE)),
        Write::Retry(..) | Write::Bury(_) | Write::Hold => Some(Write::Postpone(REFUSED_ROW_PAUSE)),
        Write::RetryHook(_) | Write::Postpone(_) | Write::Release => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::window::tests::row;
    use crate::store::job::Budget;

    #[test]
    fn a_locked_row_waits_a_refused_row_is_put_off_and_the_rest_are_done() {
        let (mut window, mut settler, now) =
            (Window::new(Budget { rows: 99, bytes: 99 }), Settler::default(), Instant::now());
        (1..=3)
            .for_each(|seq| window.insert_finished(row(seq, None), State::Settling(Write::Hold)));
        let batch = settler.next_batch(&mut window, true, &mut Clock::at(now)).unwrap();
        let outcome = Unsettled { busy: [1].into(), refused: [2].into(), ..Unsettled::default() };
        assert_eq!(settler.written(&batch, &outcome, &mut window, now), [3]);
        let mut next = |at| settler.next_batch(&mut window, true, &mut Clock::at(at)).unwrap();
        assert!(matches!(next(now)[..], [(2, Write::Postpone(_))]));
        assert!(matches!(next(now + LOCKED_ROW_PAUSE)[..], [(1, Write::Hold)]));
    }
}
