//! What a search says about a message, as plain values.

use std::time::SystemTime;

use crate::message::Destination;
use crate::model::failure::Failure;
use crate::model::filter::Filter;
use crate::model::state::State;

/// Where one message is, why, and what happens next. It has no body.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found {
    /// The message's id.
    pub id: String,
    /// Its row's number: unique, unlike the id, and the same in every state. A handled message has none.
    pub sequence: Option<i64>,
    /// Where it is.
    pub state: State,
    /// Why it is there, in words for people.
    pub why: String,
    /// The first message with its ordering key, if it must wait for that one.
    pub waits_behind: Option<Ahead>,
    /// What happens to it next, in words for people.
    pub next: String,
    /// When that is due, if it waits for a time.
    pub next_at: Option<SystemTime>,
    /// Where it is going, or where it was first published. That is not kept for a handled message.
    pub destination: Option<Destination>,
    /// The queue that it was received from, or died in.
    pub queue: Option<String>,
    /// Its ordering key.
    pub ordering_key: Option<String>,
    /// Its [reference](crate::Message::with_reference).
    pub reference: Option<String>,
    /// Whether a consumer has handled it. Its state is then [`State::Received`].
    pub is_handled: bool,
    /// The attempts that have failed since it was stored or last replayed.
    pub attempts: u32,
    /// Its failures, as in [`DeadLetter::history`](crate::DeadLetter::history).
    pub history: Vec<Failure>,
    /// When it was enqueued, or received. Release 0.1.0 did not record that for a handled message.
    pub stored_at: Option<SystemTime>,
    /// Its deadline.
    pub expires_at: Option<SystemTime>,
    /// When the broker's confirm was recorded.
    pub sent_at: Option<SystemTime>,
    /// When it became a dead letter.
    pub died_at: Option<SystemTime>,
    /// When it was discarded.
    pub discarded_at: Option<SystemTime>,
}

/// The message that another waits behind.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Ahead {
    /// Its id.
    pub id: String,
    /// Its [`sequence`](Found::sequence) number.
    pub sequence: i64,
    /// Where it is.
    pub state: State,
}

/// One page of messages, in the order they were stored. Handled messages come last.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FoundPage {
    /// The messages.
    pub messages: Vec<Found>,
    /// The filter that lists the next page, unless this is the last.
    pub next: Option<Filter>,
}

impl Found {
    /// A message of which nothing else is known yet.
    pub(crate) fn new(id: String, state: State) -> Self {
        Self {
            id,
            state,
            sequence: None,
            why: String::new(),
            waits_behind: None,
            next: String::new(),
            next_at: None,
            destination: None,
            queue: None,
            ordering_key: None,
            reference: None,
            is_handled: false,
            attempts: 0,
            history: Vec::new(),
            stored_at: None,
            expires_at: None,
            sent_at: None,
            died_at: None,
            discarded_at: None,
        }
    }
}
