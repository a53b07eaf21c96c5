//! What to do after a failed attempt.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::error::ConfigError;
use crate::message::{Destination, LONGEST_DELAY, Message};
use crate::model::failure::Failure;
use crate::util::backoff::doubling;

/// How long to wait between attempts, and when to give up.
///
/// The default waits 1 s, doubling to at most 5 min, with ±20% jitter, for 20 attempts: about
/// an hour in all.
///
/// ```
/// use std::time::Duration;
/// use lapin_outbox::RetryPolicy;
///
/// let patient = RetryPolicy::default().with_max_attempts(300);
/// let ladder = RetryPolicy::ladder([5, 60, 600].map(Duration::from_secs));
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct RetryPolicy {
    delays: Delays,
    max_attempts: u32,
    jitter: f64,
}

#[derive(Clone, Debug, PartialEq)]
enum Delays {
    Doubling { initial: Duration, max: Duration },
    Ladder(Vec<Duration>),
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self::exponential(Duration::from_secs(1), Duration::from_secs(300))
    }
}

impl RetryPolicy {
    /// Waits `initial`, then twice as long each time, never more than `max`; 20 attempts.
    pub fn exponential(initial: Duration, max: Duration) -> Self {
        let max = max.min(LONGEST_DELAY);
        let delays = Delays::Doubling { initial: initial.min(max), max };
        Self { delays, max_attempts: 20, jitter: 0.2 }
    }

    /// Waits each of `delays` in turn, with no jitter, and gives up after the last. If given
    /// more attempts, it repeats the last.
    pub fn ladder(delays: impl IntoIterator<Item = Duration>) -> Self {
        let delays: Vec<_> = delays.into_iter().map(|delay| delay.min(LONGEST_DELAY)).collect();
        let max_attempts = u32::try_from(delays.len() + 1).unwrap_or(u32::MAX);
        Self { delays: Delays::Ladder(delays), max_attempts, jitter: 0.0 }
    }

    /// Gives up after this many attempts, counting the first. At least 1.
    #[must_use]
    pub fn with_max_attempts(mut self, max_attempts: u32) -> Self {
        self.max_attempts = max_attempts;
        self
    }

    /// Varies each wait by up to this fraction either way, from 0 to 1.
    #[must_use]
    pub fn with_jitter(mut self, jitter: f64) -> Self {
        self.jitter = jitter;
        self
    }

    pub(crate) fn max_attempts(&self) -> u32 {
        self.max_attempts
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        ConfigError::unless(self.max_attempts > 0, "max_attempts", "at least 1")?;
        ConfigError::unless((0.0..=1.0).contains(&self.jitter), "jitter", "from 0 to 1")
    }

    /// The wait after failed attempt number `attempt`, unless that was the last.
    pub(crate) fn next_delay(&self, attempt: u32, random: &mut fastrand::Rng) -> Option<Duration> {
        (attempt < self.max_attempts).then(|| self.delay(attempt, random))
    }

    /// The wait after failed attempt number `attempt`, whether or not attempts remain.
    pub(crate) fn delay(&self, attempt: u32, random: &mut fastrand::Rng) -> Duration {
        let step = attempt.saturating_sub(1) as usize;
        let (delay, max) = match &self.delays {
            &Delays::Doubling { initial, max } => (Some(doubling([initial, max], attempt)), max),
            Delays::Ladder(delays) => (delays.get(step).or(delays.last()).copied(), LONGEST_DELAY),
        };
        // backon's own jitter only adds, and does so after the cap.
        let factor = 1.0 + self.jitter * (2.0 * random.f64() - 1.0);
        delay.unwrap_or_default().mul_f64(factor).min(max)
    }
}

/// What becomes of a message whose attempt failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// Send it again after this long, even past its policy's last attempt.
    Retry(Duration),
    /// Send it at once to this exchange and routing key. Each reroute spends an attempt, and a
    /// message gets at most one beyond its policy's last, so reroutes cannot loop.
    Reroute(String, String),
    /// Move it to the dead-letter table.
    DeadLetter,
}

/// Overrules the [`RetryPolicy`] for single failures. Any closure of the same shape is one.
///
/// It runs on the relay's task, so it must not block. If it panics, or reroutes to a name that
/// AMQP cannot express, the default stands.
pub trait FailureHandler: Send + Sync + 'static {
    /// Decides the fate of `message`. `default` is what the policy would do.
    fn decide(&self, failure: &Failure, message: &Message, default: Decision) -> Decision;
}

impl<F> FailureHandler for F
where
    F: Fn(&Failure, &Message, Decision) -> Decision + Send + Sync + 'static,
{
    fn decide(&self, failure: &Failure, message: &Message, default: Decision) -> Decision {
        self(failure, message, default)
    }
}

/// A relay's policies and handler.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub(crate) fallback: RetryPolicy,
    pub(crate) by_exchange: HashMap<String, RetryPolicy>,
    pub(crate) by_destination: HashMap<Destination, RetryPolicy>,
    pub(crate) handler: Option<Arc<dyn FailureHandler>>,
}

impl Rules {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let specific = self.by_exchange.values().chain(self.by_destination.values());
        specific.chain([&self.fallback]).try_for_each(RetryPolicy::check)
    }

    /// Also returns a complaint if the handler misbehaved and was overruled.
    pub(crate) fn decide(
        &self,
        failure: &Failure,
        message: &Message,
        random: &mut fastrand::Rng,
    ) -> (Decision, Option<String>) {
        let policy = (self.by_destination.get(&failure.destination))
            .or_else(|| self.by_exchange.get(&failure.destination.exchange))
            .unwrap_or(&self.fallback);
        let retry = policy.next_delay(failure.attempt, random);
        let retry = retry.filter(|_| !failure.reason.is_permanent());
        let default = retry.map_or(Decision::DeadLetter, Decision::Retry);
        let Some(handler) = &self.handler else { return (default, None) };
        match catch_unwind(AssertUnwindSafe(|| handler.decide(failure, message, default.clone()))) {
            Err(panic) => (default, Some(crate::util::text::panic_message(&*panic))),
            Ok(Decision::Retry(after)) => (Decision::Retry(after.min(LONGEST_DELAY)), None),
            Ok(Decision::Reroute(exchange, key)) if failure.attempt <= policy.max_attempts => {
                match Destination::new(&exchange, &key).check() {
                    Ok(()) => (Decision::Reroute(exchange, key), None),
                    Err(flaw) => (default, Some(format!("gave a bad reroute: {flaw}"))),
                }
            }
            Ok(Decision::Reroute(..) | Decision::DeadLetter) => (Decision::DeadLetter, None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(policy: &RetryPolicy) -> Vec<u64> {
        let mut random = fastrand::Rng::with_seed(1);
        (1..policy.max_attempts).map(|n| policy.delay(n, &mut random).as_secs()).collect()
    }

    #[test]
    fn the_default_doubles_from_a_second_to_five_minutes_for_about_an_hour() {
        let delays = delays(&RetryPolicy::default().with_jitter(0.0));
        assert_eq!(delays[..11], [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!((delays.len(), delays.iter().sum::<u64>()), (19, 3511));
    }

    #[test]
    fn jitter_goes_a_fifth_either_way_and_never_past_the_cap() {
        let (policy, mut random) = (RetryPolicy::default(), fastrand::Rng::with_seed(1));
        let first: Vec<_> = (0..999).map(|_| policy.delay(1, &mut random).as_millis()).collect();
        assert!((800..820).contains(first.iter().min().unwrap()));
        assert!((1180..=1200).contains(first.iter().max().unwrap()));
        assert!((0..999).all(|_| policy.delay(19, &mut random) <= Duration::from_secs(300)));
    }

    #[test]
    fn a_ladder_is_climbed_once_and_then_repeats_its_top() {
        let ladder = RetryPolicy::ladder([5, 60].map(Duration::from_secs));
        assert_eq!(delays(&ladder), [5, 60]);
        assert_eq!(delays(&ladder.with_max_attempts(4)), [5, 60, 60]);
    }

    #[test]
    fn huge_attempts_and_delays_are_capped() {
        let mut random = fastrand::Rng::with_seed(1);
        let endless = RetryPolicy::exponential(Duration::from_secs(1), Duration::MAX);
        for policy in [endless, RetryPolicy::ladder([Duration::MAX])] {
            for attempt in [64, 65, u32::MAX] {
                let delay = policy.delay(attempt, &mut random);
                assert!((LONGEST_DELAY / 2..=LONGEST_DELAY).contains(&delay));
            }
        }
    }
}
