//! What an outbox holds and what is stuck in it, as plain values.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::model::failure::Reason;

/// What an outbox holds, at one instant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Every message still to send, including the next five.
    pub pending: u64,
    /// Those that have failed at least once.
    pub retrying: u64,
    /// Those whose delay is not yet over.
    pub scheduled: u64,
    /// Those that wait behind a dead letter with their ordering key.
    pub parked: u64,
    /// Those that have been set aside because their destination is held back or paused.
    pub held: u64,
    /// Those that are confirmed, and wait for the confirm hook.
    pub awaiting_hook: u64,
    /// The ordering keys that a dead letter has parked, whether or not anything waits behind it.
    pub parked_keys: u64,
    /// Dead letters that have not been discarded.
    pub dead: u64,
    /// How long ago the oldest pending message first fell due.
    pub oldest_pending: Option<Duration>,
    /// The messages that consumers have stored and not yet handled.
    pub received: u64,
    /// How long ago the oldest of those was stored.
    pub oldest_received: Option<Duration>,
}

/// Messages that failed, or dead letters, with one reason and destination.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FailureGroup {
    /// How many there are.
    pub count: u64,
    /// Their exchange.
    pub exchange: String,
    /// Their routing key. Where over 20 keys of one exchange fail for one reason, the 20 largest that
    /// have more than one message keep their groups, and the group with `None` stands for the rest.
    pub routing_key: Option<String>,
    /// Why they last failed.
    pub reason: Reason,
    /// What was said about the latest failure.
    pub detail: String,
    /// When any of them first failed, even before a replay.
    pub first_failed_at: SystemTime,
    /// When any of them last failed.
    pub failed_at: SystemTime,
}

/// An ordering key that waits behind a dead letter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ParkedKey {
    /// The key.
    pub key: String,
    /// The messages that wait.
    pub waiting: u64,
    /// The dead letter's [`sequence`](crate::DeadLetter::sequence) number.
    pub sequence: i64,
    /// Its id.
    pub id: String,
    /// Why it died.
    pub reason: Reason,
    /// What was said then.
    pub detail: String,
}

/// What is still in the outbox because something failed, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stuck {
    /// The 10,000 messages that have been retrying longest, in up to 100 groups, largest first.
    pub retrying: Vec<FailureGroup>,
    /// Of the first 1,000 parked keys, the 20 with the most messages waiting.
    pub parked: Vec<ParkedKey>,
}
