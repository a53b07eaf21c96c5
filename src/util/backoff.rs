//! The two ways in which this crate waits before it tries again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::Instant;

use crate::tuning::{DATABASE_BACKOFF, LONGEST_REST, REST_FACTOR};

/// The wait after failure number `failures`, from 1: `first`, doubling up to `longest`.
pub(crate) fn doubling([first, longest]: [Duration; 2], failures: u32) -> Duration {
    let delays = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
    // 64 doublings take a nanosecond past any longest wait.
    let step = failures.saturating_sub(1).min(64) as usize;
    delays.without_max_times().build().nth(step).unwrap_or(longest)
}

/// Tries `work` until it succeeds, with growing pauses, and tells `complain` of each error.
pub(crate) async fn insist<T, E, F: Future<Output = Result<T, E>>>(
    mut work: impl FnMut() -> F,
    complain: impl Fn(&E),
) -> T {
    let mut failures = 0_u32;
    loop {
        match work().await {
            Ok(value) => return value,
            Err(error) => complain(&error),
        }
        failures = failures.saturating_add(1);
        tokio::time::sleep(doubling(DATABASE_BACKOFF, failures)).await;
    }
}

/// A pause after database errors, which grows while the errors go on.
#[derive(Default)]
pub(crate) struct Backoff {
    failures: u32,
    until: Option<Instant>,
}

impl Backoff {
    pub(crate) fn failed(&mut self, now: Instant) {
        self.failures = self.failures.saturating_add(1);
        self.until = Some(now + doubling(DATABASE_BACKOFF, self.failures));
    }

    /// The failures since the last success.
    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    /// When the pause ends, if there has been a failure.
    pub(crate) fn until(&self) -> Option<Instant> {
        self.until
    }
}

/// Spaces out background work in proportion to what it costs.
#[derive(Default)]
pub(crate) struct Pacer {
    last_cost: Duration,
}

impl Pacer {
    /// How long to rest after work that took `cost`. It goes by the cheaper of the last two runs,
    /// so that one hiccup causes no long rest.
    pub(crate) fn rest_after(&mut self, cost: Duration) -> Duration {
        let typical = cost.min(std::mem::replace(&mut self.last_cost, cost));
        (typical * REST_FACTOR).min(LONGEST_REST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn waits_double_up_to_the_longest() {
        let waits = [1, 2, 3, 4, u32::MAX].map(|failures| doubling([MS * 8, MS * 50], failures));
        assert_eq!(waits.map(|wait| wait.as_millis()), [8, 16, 32, 50, 50]);
    }

    #[test]
    fn one_slow_run_causes_no_long_rest_but_two_do() {
        let mut pacer = Pacer::default();
        pacer.rest_after(MS);
        assert_eq!(pacer.rest_after(MS * 900), MS * REST_FACTOR);
        assert_eq!(pacer.rest_after(MS * 900), LONGEST_REST);
    }
}
