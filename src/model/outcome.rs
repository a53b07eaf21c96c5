//! What calls answer, as plain values.

use crate::model::failure::Failure;
use crate::model::letter::DeadLetter;

/// What `enqueue` did with a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enqueued {
    pub(crate) id: String,
    pub(crate) duplicate: bool,
}

impl Enqueued {
    /// The message's id; for a duplicate, the id of the first message with its idempotency key.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether the message was not stored because its idempotency key was taken.
    pub fn is_duplicate(&self) -> bool {
        self.duplicate
    }
}

/// What [`Outbox::cancel`](crate::Outbox::cancel) found. It takes effect if the transaction commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cancellation {
    /// No relay had claimed the message. It will never be sent.
    Cancelled,
    /// A relay had claimed it, so it may have reached a queue or be on its way. It gets no further
    /// attempts. A dead letter answers this too, and is discarded.
    MayHaveBeenSent,
    /// No such message is left: it was delivered, cancelled, discarded, or never stored.
    NotFound,
}

/// What has become of a published message so far.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// The broker confirmed it, and its row is deleted.
    Confirmed,
    /// It is still in the outbox and will be sent: do not publish it again. Holds its latest
    /// failure, if it has had one.
    Pending(Option<Failure>),
    /// It is in the dead-letter table.
    Dead(Box<DeadLetter>),
    /// It was cancelled, erased, or purged as a dead letter. It may have reached a queue first.
    Cancelled,
    /// It has left the outbox, but was last seen more than a day ago, so nothing records how. Or its
    /// SQLite file has been moved away.
    Unknown,
}

/// What a publisher's shutdown left behind. None of it is lost: the next relay sends it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// The messages still in the outbox, if the database said in time.
    pub pending: Option<u64>,
    /// Those that were sent but not confirmed in time. They may arrive twice.
    pub unconfirmed: usize,
    /// Those whose outcome could not be written in time. They may arrive twice.
    pub unsettled: usize,
}

/// What a consumer's shutdown left behind. None of it is lost: it waits in the database or the queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumerShutdownReport {
    /// The handlers that did not finish in time. Their transactions roll back.
    pub cut_off: usize,
}
