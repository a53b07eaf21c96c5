//! Dead letters, as plain values.

use std::fmt;
use std::time::SystemTime;

use crate::message::{Destination, Message};
use crate::model::failure::{Failure, Reason};
use crate::model::filter::Filter;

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

/// The letters that one call of [`discard`](crate::DeadLetters::discard) gave up, and that are still
/// discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Discard {
    /// When it began. [`Filter::discarded_at`] selects its letters by this time.
    pub at: SystemTime,
    /// How many letters there are.
    pub count: u64,
}
