//! Why an attempt failed, and a message's record of those that did.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::ConfigError;
use crate::message::Destination;
use crate::util::millis;

/// The kind of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The broker returned the message: no queue is bound to its routing key.
    Unroutable,
    /// The broker nacked it, most often because a queue is full.
    Nacked,
    /// Its exchange does not exist.
    ExchangeNotFound,
    /// The user may not publish there, or the exchange is internal.
    AccessRefused,
    /// The broker refused the message itself, or its row is unreadable.
    Invalid,
    /// The broker closed the connection with an error while this message alone was in flight.
    BrokerError,
    /// A consumer's handler returned an error, panicked or ran out of time.
    HandlerFailed,
    /// Some consumer rejected it, and its queue dead-lettered it.
    Rejected,
    /// Its deadline passed, or it outlived its TTL in a queue.
    Expired,
    /// A full queue pushed it out.
    Maxlen,
    /// It was delivered again and again with no ack, or crashed its consumer's process.
    DeliveryLimit,
    /// It was archived from a queue that records no cause, such as another framework's error queue.
    /// Where it should go is unknown, so its exchange and routing key are both empty.
    Archived,
    /// A consumer had already received another message with its id.
    DuplicateId,
    /// A reason that this release does not know.
    #[serde(other)]
    Other,
}

impl Reason {
    /// Every reason.
    pub const ALL: &[Self] = &[
        Self::Unroutable,
        Self::Nacked,
        Self::ExchangeNotFound,
        Self::AccessRefused,
        Self::Invalid,
        Self::BrokerError,
        Self::HandlerFailed,
        Self::Rejected,
        Self::Expired,
        Self::Maxlen,
        Self::DeliveryLimit,
        Self::Archived,
        Self::DuplicateId,
        Self::Other,
    ];

    /// The name in tables, logs and the command line.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unroutable => "unroutable",
            Self::Nacked => "nacked",
            Self::ExchangeNotFound => "exchange_not_found",
            Self::AccessRefused => "access_refused",
            Self::Invalid => "invalid",
            Self::BrokerError => "broker_error",
            Self::HandlerFailed => "handler_failed",
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Maxlen => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
            Self::Archived => "archived",
            Self::DuplicateId => "duplicate_id",
            Self::Other => "other",
        }
    }

    /// Whether trying again would only fail again.
    pub(crate) fn is_permanent(self) -> bool {
        matches!(self, Self::AccessRefused | Self::Invalid)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Reason {
    type Err = ConfigError;

    fn from_str(name: &str) -> Result<Self, ConfigError> {
        let known = Self::ALL.iter().find(|reason| reason.as_str() == name);
        known
            .copied()
            .ok_or_else(|| ConfigError::UnknownReason(crate::util::text::cut(name, 64).into()))
    }
}

/// One failed attempt to send or to handle a message. It serializes as it is stored, with `at` in
/// milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    /// Its kind.
    pub reason: Reason,
    /// What the broker or the handler said, as one line of at most 1 KiB.
    pub detail: String,
    /// Which attempt this was, from 1. A replay starts again at 1.
    pub attempt: u32,
    /// Where the message was sent.
    #[serde(flatten)]
    pub destination: Destination,
    /// When.
    #[serde(serialize_with = "write_time", deserialize_with = "read_time")]
    pub at: SystemTime,
}

/// What an archiver adds to a failure's detail, before its queue's name. It is part of the stored
/// format, since nothing else tells an archived `unroutable` letter from a relay's.
pub(crate) const ARCHIVED_FROM: &str = "; archived from ";

/// The detail of a deadline that passed in a consumer. It is part of the stored format, since nothing
/// else tells that letter from a relay's.
pub(crate) const EXPIRED_UNHANDLED: &str = "its deadline passed before it was handled";

impl Failure {
    fn was_archived(&self) -> bool {
        self.detail.contains(ARCHIVED_FROM)
    }
}

fn write_time<S: serde::Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
    millis::since_epoch(*time).serialize(to)
}

fn read_time<'de, D: serde::Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
    i64::deserialize(from).map(millis::to_time)
}

/// A message's failures, oldest first. Bounded, since a policy may retry for ever: it keeps the
/// very first, the first since the last replay, and the latest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct History(pub(crate) Vec<Failure>);

impl History {
    const LONGEST: usize = 25;

    /// A damaged history must not stop its message, so it reads as empty.
    pub(crate) fn decode(json: Option<&[u8]>) -> Self {
        Self(json.and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default())
    }

    pub(crate) fn encode(&self) -> String {
        serde_json::json!(self.0).to_string()
    }

    pub(crate) fn push(&mut self, failure: Failure) {
        if self.0.len() >= Self::LONGEST {
            self.0.remove(if self.latest_start() == Some(1) { 2 } else { 1 });
        }
        self.0.push(failure);
    }

    /// Where the message was addressed when it was enqueued or last replayed, before any reroute.
    pub(crate) fn addressed_to(&self) -> Option<&Destination> {
        Some(&self.0[self.latest_start()?].destination)
    }

    /// Whether the broker closed the connection over the last attempt.
    pub(crate) fn killed_connection(&self) -> bool {
        self.0.last().is_some_and(|failure| failure.reason == Reason::BrokerError)
    }

    /// Whether the message came from a queue, and so is not one that this outbox's users enqueued.
    pub(crate) fn began_on_receipt(&self) -> bool {
        self.began_in_a_consumer() || self.0.first().is_some_and(Failure::was_archived)
    }

    /// Whether the message first failed in a consumer.
    pub(crate) fn began_in_a_consumer(&self) -> bool {
        use Reason::{DeliveryLimit, DuplicateId, HandlerFailed};
        let is_consumers = |first: &Failure| {
            matches!(first.reason, HandlerFailed | DeliveryLimit | DuplicateId)
                || first.detail == EXPIRED_UNHANDLED
        };
        self.0.first().is_some_and(|first| is_consumers(first) && !first.was_archived())
    }

    fn latest_start(&self) -> Option<usize> {
        self.0.iter().rposition(|failure| failure.attempt == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_keeps_both_beginnings_and_the_end() {
        let mut history = History::default();
        for (exchange, attempts) in [("first", 30), ("replayed", 100)] {
            for attempt in 1..=attempts {
                history.push(Failure {
                    reason: Reason::Nacked,
                    detail: String::new(),
                    attempt,
                    destination: Destination::new(exchange, attempt.to_string()),
                    at: millis::to_time(1),
                });
            }
        }
        assert_eq!(history.0.len(), History::LONGEST);
        assert_eq!(history.0[0].destination, Destination::new("first", "1"));
        assert_eq!(history.addressed_to(), Some(&Destination::new("replayed", "1")));
        assert_eq!(history.0.last().unwrap().attempt, 100);
        assert_eq!(History::decode(Some(history.encode().as_bytes())), history);
    }

    #[test]
    fn a_reason_has_one_name_everywhere() {
        for reason in Reason::ALL {
            assert_eq!(serde_json::json!(reason), reason.as_str());
            assert_eq!(reason.as_str().parse(), Ok(*reason));
        }
    }
}
