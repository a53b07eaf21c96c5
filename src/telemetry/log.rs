//! Keeps a trouble that repeats from flooding the log, and remembers the latest.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{error, warn};

use crate::error::Error;
use crate::model::failure::{Failure, Reason};
use crate::model::worker::LastError;
use crate::telemetry::meter::Meter;
use crate::util::text;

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

/// One worker's log. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Throttle {
    /// When each topic may next be logged, and how many lines were left out since the last.
    topics: Arc<Mutex<HashMap<Topic, (Instant, u64)>>>,
    last_error: Arc<Mutex<Option<LastError>>>,
}

impl Throttle {
    /// The latest warning or failure, whether or not it was logged.
    pub(crate) fn last_error(&self) -> Option<LastError> {
        self.last_error.lock().clone()
    }

    fn remember(&self, what: impl Display) {
        *self.last_error.lock() =
            Some(LastError { text: text::clean(what), at: SystemTime::now() });
    }

    /// If `topic` may be logged now, how many lines about it were left out.
    pub(crate) fn turn(&self, topic: Topic) -> Option<u64> {
        let (now, mut topics) = (Instant::now(), self.topics.lock());
        let (until, skipped) = topics.entry(topic).or_insert((now, 0));
        if now < *until {
            *skipped += 1;
            return None;
        }
        *until = now + LOG_EVERY;
        Some(std::mem::take(skipped))
    }

    pub(crate) fn warn(&self, topic: Topic, what: impl Display) {
        self.remember(&what);
        if let Some(skipped) = self.turn(topic) {
            warn!(skipped, "{what}");
        }
    }

    /// Also returns the error as a line fit for health.
    pub(crate) fn database(&self, to_do: &str, error: &Error) -> String {
        let error = text::clean(error);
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
        self.remember(format_args!("{reason}: {detail}"));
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
