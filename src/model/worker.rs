//! What relays and consumers tell the database about themselves, as plain values.

use std::sync::LazyLock;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::model::health::BrokerState;

/// A relay or a consumer that is running, as of its last heartbeat.
///
/// Its JSON is stored, so later releases may only add fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Worker {
    /// The name of its machine, or container.
    pub host: String,
    /// Its process's id there.
    pub process_id: u32,
    /// The release of this crate that it runs.
    pub version: String,
    /// A consumer's queue. A relay has none.
    pub queue: Option<String>,
    /// Its connection to the broker.
    pub broker: BrokerState,
    /// Its latest trouble with the broker, the database or a message, which may be long over.
    pub last_error: Option<LastError>,
    /// The messages that a relay has claimed, or a consumer's running handlers.
    pub in_flight: usize,
    /// What it has done since it started.
    pub totals: Totals,
    /// When it started, by its own clock.
    pub started_at: SystemTime,
    /// Its last heartbeat, by the database's clock.
    pub seen_at: SystemTime,
}

/// A [`Worker`]'s latest trouble.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LastError {
    /// One line of at most 1 KiB.
    pub text: String,
    /// When, by the worker's clock.
    pub at: SystemTime,
}

/// Counts of what became of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Totals {
    /// Confirmed by the broker.
    pub confirmed: u64,
    /// Handled by a consumer.
    pub handled: u64,
    /// Failed attempts that were to be retried.
    pub retried: u64,
    /// Made dead letters.
    pub dead_lettered: u64,
}

impl Totals {
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            confirmed: self.confirmed - earlier.confirmed,
            handled: self.handled - earlier.handled,
            retried: self.retried - earlier.retried,
            dead_lettered: self.dead_lettered - earlier.dead_lettered,
        }
    }
}

impl Default for Worker {
    fn default() -> Self {
        let (host, process_id, version, queue, broker, last_error, in_flight, totals) =
            Default::default();
        let [started_at, seen_at] = [SystemTime::UNIX_EPOCH; 2];
        Self {
            host,
            process_id,
            version,
            queue,
            broker,
            last_error,
            in_flight,
            totals,
            started_at,
            seen_at,
        }
    }
}

impl Worker {
    /// A worker that is starting in this process.
    pub(crate) fn starting() -> Self {
        static HOST: LazyLock<String> = LazyLock::new(|| whoami::hostname().unwrap_or_default());
        Self {
            host: HOST.clone(),
            process_id: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            started_at: SystemTime::now(),
            ..Self::default()
        }
    }
}

/// The part of a [`Worker`] that its health gives.
pub(crate) struct Condition {
    pub(crate) broker: BrokerState,
    pub(crate) in_flight: usize,
    pub(crate) totals: Totals,
}
