//! Finds out a queue's type, which AMQP has no way to ask.

use lapin::Connection;

use super::connect::refused_argument;
use super::stream_offset::{STREAM_OFFSET, peek};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueKind {
    Classic,
    Quorum,
    Stream,
}

impl QueueKind {
    /// Only a stream accepts an offset, so no message is taken. The refusal names the queue's type,
    /// unless a very long name leaves no room. What is safe for a classic queue is safe for any.
    pub(super) async fn of(connection: &Connection, queue: &str) -> lapin::Result<Self> {
        match peek(connection, queue, "next").await {
            Ok(_) => Ok(Self::Stream),
            Err(error) if !refused_argument(STREAM_OFFSET, &error) => Err(error),
            Err(error) if error.to_string().ends_with("rabbit_quorum_queue") => Ok(Self::Quorum),
            Err(_) => Ok(Self::Classic),
        }
    }
}
