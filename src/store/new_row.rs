//! A message on its way into the outbox, and what became of it.

use std::time::Duration;

use super::job::Token;
use crate::message::{Checked, Message, Schedule};
use crate::util::millis;

/// A message to insert, and whether it is born claimed.
#[derive(Clone)]
pub(crate) struct NewRow {
    pub(crate) checked: Checked,
    pub(crate) claimed: bool,
}

impl NewRow {
    pub(crate) fn unclaimed(checked: Checked) -> Self {
        Self { checked, claimed: false }
    }

    pub(crate) fn message(&self) -> &Message {
        &self.checked.message
    }

    pub(super) fn properties(&self) -> &[u8] {
        &self.checked.properties
    }

    pub(super) fn token(&self, claimer: Token) -> i64 {
        if self.claimed { claimer.0 } else { Token::NEVER_CLAIMED.0 }
    }

    pub(super) fn delay(&self) -> i64 {
        match self.message().schedule {
            // The clock was rounded down, by up to this one millisecond.
            Some(Schedule::After(delay)) if !delay.is_zero() => millis::of(delay) + 1,
            _ => 0,
        }
    }

    /// The deadline is this long after the insert, or else at [`expires_at`](Self::expires_at).
    pub(super) fn expires_in(&self) -> Option<i64> {
        self.message().expires_in().map(millis::of)
    }

    pub(super) fn expires_at(&self) -> Option<i64> {
        self.message().expires_at().map(millis::since_epoch)
    }

    pub(super) fn send_at(&self) -> i64 {
        self.message().send_at().map_or(0, millis::since_epoch)
    }
}

/// What became of a [`NewRow`].
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    /// Its row; for a duplicate, the first message's.
    pub(crate) seq: i64,
    /// For a duplicate: the first message's id, and how long ago that message was last seen.
    pub(crate) first: Option<(String, Duration)>,
}

/// Properties and bodies in one run of bytes, so that a batch of any size is one prepared statement
/// with two parameters: this, and a JSON array of rows that point into it.
#[derive(Default)]
pub(super) struct Blob(pub(super) Vec<u8>);

impl Blob {
    /// Appends `bytes`. Returns the start and the length that SQL's `substr` needs to find them.
    pub(super) fn push(&mut self, bytes: &[u8]) -> (usize, usize) {
        self.0.extend_from_slice(bytes);
        (self.0.len() - bytes.len() + 1, bytes.len())
    }
}

/// Rows of numbers and text, as a JSON array.
pub(super) fn json(rows: &impl serde::Serialize) -> String {
    serde_json::to_string(rows).expect("numbers and strings are always JSON")
}
