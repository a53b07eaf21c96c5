//! A snapshot of how a relay or a consumer is doing.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::message::Destination;
use crate::model::worker::{Condition, Totals};

/// A relay's or a consumer's connection to the broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BrokerState {
    /// Connecting for the first time, or just after losing a connection.
    #[default]
    Connecting,
    /// Connected and at work.
    Connected,
    /// Connected, but the broker accepts nothing, for this reason: a memory or disk alarm.
    Blocked(String),
    /// The last try to connect failed, for this reason. It keeps trying.
    Down(String),
    /// The relay or consumer has stopped.
    Closed,
}

impl fmt::Display for BrokerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connecting => f.write_str("connecting"),
            Self::Connected => f.write_str("connected"),
            Self::Blocked(why) => write!(f, "blocked: {why}"),
            Self::Down(why) => write!(f, "down: {why}"),
            Self::Closed => f.write_str("closed"),
        }
    }
}

/// A destination whose rate the relay has limited because it keeps failing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[non_exhaustive]
pub struct HeldBack {
    /// The exchange.
    pub exchange: String,
    /// The routing key, or `None` for the whole exchange.
    pub routing_key: Option<String>,
}

impl HeldBack {
    pub(crate) fn covers(&self, to: &Destination) -> bool {
        self.exchange == to.exchange
            && self.routing_key.as_ref().is_none_or(|key| *key == to.routing_key)
    }
}

/// How a relay is doing. Reading it touches neither the database nor the broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// Whether the relay is running. Use this for a liveness check: an outage of the broker or
    /// the database is no reason to restart the process.
    pub running: bool,
    /// The connection to the broker.
    pub broker: BrokerState,
    /// Why the relay's use of the database is failing, until it works again.
    pub database_error: Option<String>,
    /// Whether its last heartbeat failed, which means that the database takes no writes at all.
    pub database_down: bool,
    /// Why the confirm hook last failed, until the messages that it refused are settled.
    pub hook_error: Option<String>,
    /// Names both virtual hosts, while the broker's is not the one that the outbox serves. The relay
    /// then sends nothing, and `publish` fails.
    pub wrong_virtual_host: Option<String>,
    /// Why parts of the topology cannot be declared. The destinations that feed them are held back.
    pub undeclared: Vec<String>,
    /// The destinations that are held back.
    pub held_back: Vec<HeldBack>,
    /// The messages that the relay has claimed and not yet settled.
    pub in_flight: usize,
    /// The messages that it has settled as confirmed since it started.
    pub confirmed: u64,
    /// The retries that it has scheduled since it started.
    pub retried: u64,
    /// The messages that it has dead-lettered since it started.
    pub dead_lettered: u64,
    /// How often it panicked and was started again. Anything but 0 is a bug worth reporting.
    pub restarts: u64,
}

impl Health {
    /// Whether messages are flowing: running, connected, and with no error of any kind.
    pub fn is_healthy(&self) -> bool {
        self.running
            && self.broker == BrokerState::Connected
            && self.database_error.is_none()
            && self.hook_error.is_none()
            && self.wrong_virtual_host.is_none()
            && self.undeclared.is_empty()
    }

    /// Whether `publish` and `enqueue` can work. Use this for a readiness check. It stays true while
    /// the broker is down, since messages are still stored then.
    pub fn is_ready(&self) -> bool {
        self.running && !self.database_down && self.wrong_virtual_host.is_none()
    }

    pub(crate) fn condition(self) -> Condition {
        let Self { broker, in_flight, confirmed, retried, dead_lettered, .. } = self;
        Condition {
            broker,
            in_flight,
            totals: Totals { confirmed, handled: 0, retried, dead_lettered },
        }
    }
}

/// How a consumer is doing. Reading it touches neither the database nor the broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ConsumerHealth {
    /// Whether the consumer is running. Use this for a liveness check.
    pub running: bool,
    /// Its subscription to the queue. A replica that leaves the reading to another is `Connected`.
    pub broker: BrokerState,
    /// Whether this replica reads the queue. With the inbox, one replica does at a time.
    pub reading: bool,
    /// The most handlers that can run at once.
    pub concurrency: usize,
    /// Whether that is fewer than were asked for, because the pool has too few connections. SQLite
    /// has one for writing.
    pub limited_by_pool: bool,
    /// Why its use of the database is failing, until it works again.
    pub database_error: Option<String>,
    /// Whether its last heartbeat failed, which means that the database takes no writes at all.
    pub database_down: bool,
    /// Whether nearly everything has failed, so that it tries only a few messages a second.
    pub paused: bool,
    /// Whether [`Outbox::pause`](crate::Outbox::pause) has stopped its handlers. That is no fault, so it
    /// leaves the consumer healthy.
    pub paused_by_operator: bool,
    /// The messages that it is handling.
    pub in_flight: usize,
    /// The messages that its handler has succeeded with since it started.
    pub handled: u64,
    /// Those that the inbox had already.
    pub duplicates: u64,
    /// Those that came with no id, and so could not be checked against the inbox.
    pub without_id: u64,
    /// The retries that it has scheduled.
    pub retried: u64,
    /// The messages that it has dead-lettered.
    pub dead_lettered: u64,
}

impl ConsumerHealth {
    /// Whether messages are flowing: running, subscribed, not paused, and with no database error.
    pub fn is_healthy(&self) -> bool {
        self.running
            && self.broker == BrokerState::Connected
            && self.database_error.is_none()
            && !self.paused
    }

    /// Whether it can handle what it is given. Use this for a readiness check. It stays true while
    /// the broker is down, since the messages that it has stored are still handled then.
    pub fn is_ready(&self) -> bool {
        self.running && !self.database_down
    }

    pub(crate) fn condition(self) -> Condition {
        let Self { broker, in_flight, handled, retried, dead_lettered, .. } = self;
        Condition {
            broker,
            in_flight,
            totals: Totals { confirmed: 0, handled, retried, dead_lettered },
        }
    }
}
