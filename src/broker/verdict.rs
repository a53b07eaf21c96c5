//! What the relay asks of the broker, and what it hears back.

use std::sync::Arc;

use lapin::ErrorKind;

use crate::message::Message;
use crate::model::failure::Reason;
use crate::model::health::BrokerState;
use crate::util::text;

/// A message to send. It gets exactly one [`Verdict`].
pub(crate) struct Outgoing {
    pub(crate) seq: i64,
    pub(crate) message: Arc<Message>,
    pub(crate) properties_size: usize,
    /// On a channel with nothing else in flight, so that an error names its culprit.
    pub(crate) alone: bool,
}

/// How one send ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Acked, and certainly not returned.
    Confirmed,
    /// This very message was returned or nacked, or cannot be sent.
    Failed(Reason, String),
    /// The broker closed the channel, over this message or another on it.
    ChannelClosed(Reason, String),
    /// The broker closed the connection with an error, over this message or another on it.
    ConnectionClosed(String),
    /// No confirm came in time.
    Overdue,
    /// No fault of any message: it may or may not have arrived.
    Lost,
}

pub(crate) enum Report {
    Verdict(i64, Verdict),
    /// How long a confirm took.
    Took(std::time::Duration),
    State(BrokerState),
    /// A connection ended, for this reason.
    Disconnected(String),
}

impl From<&lapin::Error> for Verdict {
    fn from(error: &lapin::Error) -> Self {
        let ErrorKind::ProtocolError(cause) = error.kind() else { return Self::Lost };
        let detail = text::clean(format_args!("{} {}", cause.get_id(), cause.get_message()));
        match cause.get_id() {
            404 => Self::ChannelClosed(Reason::ExchangeNotFound, detail),
            403 => Self::ChannelClosed(Reason::AccessRefused, detail),
            311 | 406 => Self::ChannelClosed(Reason::Invalid, detail),
            // Shutting down, or closed by an operator.
            320 => Self::Lost,
            _ if error.is_amqp_soft_error() => Self::ChannelClosed(Reason::BrokerError, detail),
            _ => Self::ConnectionClosed(detail),
        }
    }
}
