//! Limits the rate of work that keeps failing: sends to one destination, or calls to a handler.

use tokio::time::Instant;

use super::clock::Clock;
use crate::tuning::{PROBE_ROUND, Tolerance};

/// Opens after some failures in a row. While it is open, only a few probes pass in each round. A
/// round with a success and no failure closes it.
#[derive(Default)]
pub(crate) struct CircuitBreaker {
    failures_in_a_row: u32,
    open: Option<Round>,
}

struct Round {
    probes: usize,
    allowance: usize,
    unanswered: usize,
    succeeded: usize,
    has_failed: bool,
    ends: Instant,
}

impl CircuitBreaker {
    pub(crate) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub(crate) fn failures_in_a_row(&self) -> u32 {
        self.failures_in_a_row
    }

    /// The probes that have no outcome yet.
    pub(crate) fn unanswered(&self) -> usize {
        self.open.as_ref().map_or(0, |round| round.unanswered)
    }

    /// How many more probes may pass, in this round or, if that is over, in the next.
    pub(crate) fn refill(&mut self, clock: &mut Clock) -> usize {
        let Some(round) = &mut self.open else { return usize::MAX };
        if round.unanswered == 0 && clock.reached(round.ends) {
            // A queue that takes some messages is offered more than it took.
            round.allowance = round.probes.max(2 * round.succeeded);
            (round.succeeded, round.has_failed, round.ends) = (0, false, clock.now + PROBE_ROUND);
        }
        round.allowance
    }

    /// How many probes a round has, unless they are limited.
    pub(crate) fn probes(&self) -> usize {
        self.open.as_ref().map_or(usize::MAX, |round| round.probes)
    }

    /// Lets no more than `most` further probes pass in this round.
    pub(crate) fn limit(&mut self, most: usize) {
        self.open.iter_mut().for_each(|round| round.allowance = round.allowance.min(most));
    }

    pub(crate) fn allows(&self) -> bool {
        self.open.as_ref().is_none_or(|round| round.allowance > 0)
    }

    pub(crate) fn started(&mut self) {
        if let Some(round) = &mut self.open {
            round.allowance = round.allowance.saturating_sub(1);
            round.unanswered += 1;
        }
    }

    pub(crate) fn succeeded(&mut self) {
        self.failures_in_a_row = 0;
        if let Some(round) = &mut self.open {
            round.unanswered = round.unanswered.saturating_sub(1);
            round.succeeded += 1;
        }
        self.open.take_if(|round| round.unanswered == 0 && !round.has_failed);
    }

    pub(crate) fn failed(&mut self, Tolerance { failures, probes }: Tolerance, now: Instant) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if let Some(round) = &mut self.open {
            round.unanswered = round.unanswered.saturating_sub(1);
            (round.has_failed, round.probes) = (true, probes);
        } else if self.failures_in_a_row >= failures {
            let ends = now + PROBE_ROUND;
            self.open = Some(Round {
                probes,
                allowance: 0,
                unanswered: 0,
                succeeded: 0,
                has_failed: true,
                ends,
            });
        }
    }

    /// The outcome says nothing either way, so the probe is given back.
    pub(crate) fn inconclusive(&mut self) {
        if let Some(round) = self.open.as_mut().filter(|round| round.unanswered > 0) {
            round.unanswered -= 1;
            round.allowance += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOLERANCE: Tolerance = Tolerance { failures: 3, probes: 2 };

    #[test]
    fn it_opens_on_failures_in_a_row_and_closes_on_a_round_with_none() {
        let (mut breaker, mut now) = (CircuitBreaker::default(), Instant::now());
        for _ in 0..9 {
            breaker.succeeded();
            (0..2).for_each(|_| breaker.failed(TOLERANCE, now));
            assert!(!breaker.is_open());
        }
        breaker.failed(TOLERANCE, now);
        assert_eq!((breaker.allows(), breaker.refill(&mut Clock::at(now))), (false, 0));
        for first_probe_fails in [true, false] {
            now += PROBE_ROUND;
            assert_eq!(breaker.refill(&mut Clock::at(now)), 2);
            (0..2).for_each(|_| breaker.started());
            if first_probe_fails {
                breaker.failed(TOLERANCE, now)
            } else {
                breaker.succeeded()
            }
            assert!(!breaker.allows());
            breaker.succeeded();
            assert_eq!(breaker.is_open(), first_probe_fails);
        }
    }
}
