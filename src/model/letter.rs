//! Dead letters, and how to select them, as plain values.

use std::fmt;
use std::time::SystemTime;

use crate::message::{Destination, Message};
use crate::model::failure::{Failure, Reason};

/// A message that a relay, a consumer or the broker gave up on.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The row's sequence number: unique, unlike the id, and kept through replay.
    pub sequence: i64,
    /// The whole message, addressed as it was before any reroute. A replay sends this.
    pub message: Message,
    /// For a message that died in a queue or a handler, where it was first published. `message` is
    /// then addressed to that queue, through the default exchange.
    pub published_to: Option<Destination>,
    /// Why its last attempt failed.
    pub reason: Reason,
    /// What the broker or the handler said then.
    pub detail: String,
    /// The attempts since it was enqueued or last replayed.
    pub attempts: u32,
    /// Its failures, oldest first, each with its destination: the first and the latest, up to 25.
    pub history: Vec<Failure>,
    /// When it was enqueued.
    pub enqueued_at: SystemTime,
    /// When it became a dead letter.
    pub died_at: SystemTime,
    /// When it was discarded, if it was.
    pub discarded_at: Option<SystemTime>,
    /// The stored bytes of its properties, if they cannot be read. `message` then has none.
    pub unreadable_properties: Option<Vec<u8>>,
}

impl fmt::Debug for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetter")
            .field("sequence", &self.sequence)
            .field("message", &self.message)
            .field("reason", &self.reason)
            .field("detail", &self.detail)
            .field("attempts", &self.attempts)
            .field("discarded", &self.discarded_at.is_some())
            .finish_non_exhaustive()
    }
}

/// One page of dead letters, in the order they were enqueued.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeadLetterPage {
    /// The letters.
    pub letters: Vec<DeadLetter>,
    /// The filter that lists the next page, unless this is the last.
    pub next: Option<Filter>,
}

/// Selects dead letters. Conditions add up.
///
/// Discarded letters are left out unless asked for, except by `purge`, which takes them too.
///
/// ```
/// use lapin_outbox::{Filter, Reason};
///
/// let mistyped = Filter::all().exchange("orders").reason(Reason::Unroutable);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) id: Option<String>,
    pub(crate) reference: Option<String>,
    pub(crate) exchange: Option<String>,
    pub(crate) routing_key: Option<String>,
    pub(crate) queue: Option<String>,
    pub(crate) reason: Option<Reason>,
    pub(crate) since: Option<SystemTime>,
    pub(crate) until: Option<SystemTime>,
    pub(crate) discarded: Discarded,
    /// Only those that were dead, or with `Discarded::Only` discarded, before this many milliseconds.
    pub(crate) as_of: Option<i64>,
    /// Sequence numbers in `after + 1 ..= through`.
    pub(crate) after: i64,
    pub(crate) through: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Discarded {
    Without,
    With,
    Only,
}

impl Filter {
    /// Every letter.
    pub fn all() -> Self {
        Self {
            id: None,
            reference: None,
            exchange: None,
            routing_key: None,
            queue: None,
            reason: None,
            since: None,
            until: None,
            discarded: Discarded::Without,
            as_of: None,
            after: 0,
            through: i64::MAX,
        }
    }

    /// Only letters with this message id.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Only letters with this [reference](crate::Message::with_reference).
    pub fn reference(self, reference: impl Into<String>) -> Self {
        Self { reference: Some(reference.into()), ..self }
    }

    /// Only the letter with this [`sequence`](DeadLetter::sequence) number.
    pub fn sequence(self, sequence: i64) -> Self {
        Self { after: sequence.saturating_sub(1), through: sequence, ..self }
    }

    /// Only letters addressed to this exchange, or first published to it.
    pub fn exchange(self, exchange: impl Into<String>) -> Self {
        Self { exchange: Some(exchange.into()), ..self }
    }

    /// Only letters with exactly this routing key, now or when first published.
    pub fn routing_key(self, routing_key: impl Into<String>) -> Self {
        Self { routing_key: Some(routing_key.into()), ..self }
    }

    /// Only letters for this queue alone: those that died in it, or in its consumer.
    pub fn queue(self, queue: impl Into<String>) -> Self {
        Self { queue: Some(queue.into()), ..self }
    }

    /// Only letters that died for this reason.
    pub fn reason(self, reason: Reason) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Only letters that died at or after `time`.
    pub fn since(self, time: impl Into<SystemTime>) -> Self {
        Self { since: Some(time.into()), ..self }
    }

    /// Only letters that died before `time`.
    pub fn until(self, time: impl Into<SystemTime>) -> Self {
        Self { until: Some(time.into()), ..self }
    }

    /// Only discarded letters.
    pub fn only_discarded(self) -> Self {
        Self { discarded: Discarded::Only, ..self }
    }

    /// Discarded letters as well as the others.
    pub fn with_discarded(self) -> Self {
        match self.discarded {
            Discarded::Without => Self { discarded: Discarded::With, ..self },
            Discarded::With | Discarded::Only => self,
        }
    }
}
