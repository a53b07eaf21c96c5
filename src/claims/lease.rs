//! A worker's lease: one heartbeat keeps all of its claims, however many there are.

use std::time::Duration;

use tokio::time::Instant;

use super::clock::Clock;
use crate::store::job::{Heartbeat, Pulse, Token};
use crate::tuning::CERTAINLY_DEAD;
use crate::util::millis;

pub(crate) struct Lease {
    worker: i64,
    token: Token,
    length: Duration,
    /// Counted from before the last heartbeat set out, so it ends before anyone else thinks so.
    valid_until: Option<Instant>,
    /// The heartbeat that is under way, and when it set out.
    beating: Option<(Heartbeat, Instant)>,
    next_beat: Option<Instant>,
    /// The database's clock, and when that was read.
    reading: Option<(i64, Instant)>,
    /// After an outage or a step of the clock, other workers' heartbeats were late too. Until this
    /// moment, they get this much grace.
    lenience: Option<(Instant, Duration)>,
}

impl Lease {
    pub(super) fn new(token: Token, length: Duration) -> Self {
        let (valid_until, beating, next_beat, reading, lenience) = Default::default();
        Self { worker: token.0, token, length, valid_until, beating, next_beat, reading, lenience }
    }

    /// The worker's id in the database.
    pub(crate) fn worker(&self) -> i64 {
        self.worker
    }

    pub(crate) fn token(&self) -> Token {
        self.token
    }

    /// Whether no other worker can have taken this one's rows. If not, no work may begin.
    pub(crate) fn is_valid(&self, now: Instant) -> bool {
        self.valid_until.is_some_and(|until| now < until)
    }

    /// An estimate of the database's clock. It is 0 before the first heartbeat.
    pub(crate) fn database_time(&self, at: Instant) -> i64 {
        self.reading.map_or(0, |(time, read_at)| {
            time + millis::of(at.saturating_duration_since(read_at))
                - millis::of(read_at.saturating_duration_since(at))
        })
    }

    /// Takes a new token, which frees every row that has the old one. Says whether it could.
    pub(super) fn change_token(&mut self) -> bool {
        if self.beating.is_some() {
            return false;
        }
        let random = fastrand::Rng::with_seed(self.token.0 as u64).u64(..);
        (self.token, self.valid_until, self.next_beat) = (Token::from_random(random), None, None);
        true
    }

    pub(crate) fn next_heartbeat(&mut self, clock: &mut Clock) -> Option<Heartbeat> {
        if self.beating.is_some() || !clock.reached(self.next_beat) {
            return None;
        }
        let (now, interval) = (clock.now, Heartbeat::interval(self.length));
        if self.reading.is_some_and(|(_, read_at)| now > read_at + 2 * interval) {
            self.be_lenient(Duration::ZERO, now);
        }
        let beat = Heartbeat {
            worker: self.worker,
            token: self.token,
            lease: self.length,
            grace: self
                .lenience
                .filter(|(until, _)| now < *until)
                .map_or(Duration::ZERO, |(_, grace)| grace),
            expected_at: self.reading.map(|_| self.database_time(now)),
        };
        (self.beating, self.next_beat) = (Some((beat, now)), Some(now + interval));
        Some(beat)
    }

    /// The answer to the last heartbeat, or `None` if it failed.
    pub(super) fn answered(&mut self, pulse: Option<&Pulse>, now: Instant) {
        let Some(((beat, asked), pulse)) = self.beating.take().zip(pulse) else { return };
        (self.valid_until, self.reading) = (Some(asked + self.length), Some((pulse.now, now)));
        if let Some(off_by) = beat.surprise(pulse.now) {
            self.be_lenient(off_by, now);
        }
    }

    fn be_lenient(&mut self, clock_step: Duration, now: Instant) {
        self.lenience = Some((now + self.length, CERTAINLY_DEAD + clock_step));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Makes one heartbeat, and returns the grace that it gave.
    fn beat(lease: &mut Lease, at: Instant, database_clock: i64) -> Duration {
        let beat = lease.next_heartbeat(&mut Clock::at(at)).unwrap();
        lease.answered(Some(&Pulse { now: database_clock, ..Pulse::default() }), at);
        beat.grace_at(database_clock)
    }

    #[test]
    fn a_lease_is_valid_from_a_heartbeats_answer_until_one_length_after_it_set_out() {
        let (mut lease, start) = (Lease::new(Token(1), SECOND * 10), Instant::now());
        lease.next_heartbeat(&mut Clock::at(start)).unwrap();
        assert!(!lease.is_valid(start));
        lease.answered(Some(&Pulse::default()), start + SECOND * 3);
        assert!(lease.is_valid(start + SECOND * 9) && !lease.is_valid(start + SECOND * 10));
    }

    #[test]
    fn after_an_outage_or_a_step_of_the_clock_others_get_a_whole_lease_to_come_back() {
        for (outage, step) in [(20, 0), (0, 3_600_000), (0, -3_600_000)] {
            let (mut lease, start) = (Lease::new(Token(1), SECOND * 4), Instant::now());
            assert_eq!(beat(&mut lease, start, 0), Duration::ZERO);
            let is_lenient = (1..=5).map(|second: u32| {
                let grace = beat(
                    &mut lease,
                    start + SECOND * (outage + second),
                    i64::from(outage + second) * 1000 + step,
                );
                grace > Duration::from_millis(step.unsigned_abs())
            });
            assert_eq!(is_lenient.collect::<Vec<_>>(), [true, true, true, true, false]);
        }
    }
}
