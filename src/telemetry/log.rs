//! Keeps a trouble that repeats from flooding the log.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{error, warn};

use crate::error::Error;
use crate::model::failure::{Failure, Reason};
use crate::telemetry::meter::Meter;

/// How often one topic is logged at most.
const LOG_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Retry(Reason),
    DeadLetter(Reason),
    Connected,
    Disconnected,
    BrokerDown,
    Blocked,
    Undeclared,
    VirtualHost,
    Overdue,
    HeldBack,
    Paused,
    Database,
    Hook,
    Handler,
    Panic,
}

/// When each topic may next be logged, and how many lines were left out since the last.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<HashMap<Topic, (Instant, u64)>>);

impl Throttle {
    /// If `topic` may be logged now, how many lines about it were left out.
    pub(crate) fn turn(&self, topic: Topic) -> Option<u64> {
        let (now, mut topics) = (Instant::now(), self.0.lock());
        let (until, skipped) = topics.entry(topic).or_insert((now, 0));
        if now < *until {
            *skipped += 1;
            return None;
        }
        *until = now + LOG_EVERY;
        Some(std::mem::take(skipped))
    }

    pub(crate) fn warn(&self, topic: Topic, what: impl Display) {
        if let Some(skipped) = self.turn(topic) {
            warn!(skipped, "{what}");
        }
    }

    /// Also returns the error as a line fit for health.
    pub(crate) fn database(&self, to_do: &str, error: &Error) -> String {
        let error = crate::util::text::clean(error);
        self.warn(Topic::Database, format_args!("cannot {to_do}: {error}"));
        error
    }

    /// Logs and counts that the message `id` is retried after this long, or else is a dead letter.
    pub(crate) fn failed(
        &self,
        meter: &Meter,
        id: &str,
        failure: &Failure,
        retry: Option<Duration>,
    ) {
        let Failure { reason, detail, attempt, destination: to, .. } = failure;
        let (exchange, routing_key) = (&to.exchange, &to.routing_key);
        meter.failed(*reason, retry.is_some());
        if let Some(after) = retry {
            if let Some(skipped) = self.turn(Topic::Retry(*reason)) {
                warn!(?id, ?exchange, ?routing_key, %reason, detail, attempt, ?after, skipped, "will retry");
            }
        } else if let Some(skipped) = self.turn(Topic::DeadLetter(*reason)) {
            error!(?id, ?exchange, ?routing_key, %reason, detail, attempt, skipped, "dead letter");
        }
    }
}
