//! The time, as decisions are handed it.

use tokio::time::Instant;

use crate::tuning::IDLE_POLL;

/// The present, and the earliest moment that anyone has asked about and found still to come.
pub(crate) struct Clock {
    pub(crate) now: Instant,
    pub(crate) wake: Instant,
}

impl Clock {
    pub(crate) fn at(now: Instant) -> Self {
        Self { now, wake: now + IDLE_POLL }
    }

    /// Whether `moment` has come. If not, the worker wakes when it does. `None` has always come.
    pub(crate) fn reached(&mut self, moment: impl Into<Option<Instant>>) -> bool {
        let Some(moment) = moment.into().filter(|moment| self.now < *moment) else { return true };
        self.wake = self.wake.min(moment);
        false
    }
}
