//! What the relay asks of the broker, and what it hears back.

use std::sync::Arc;

use lapin::{Connection, ErrorKind};

use super::connect::{ACCESS_REFUSED, CONNECTION_FORCED, NOT_FOUND, PRECONDITION_FAILED};
use crate::error::InvalidMessage;
use crate::message::{Message, wire};
use crate::model::failure::Reason;
use crate::model::health::{BrokerState, HeldBack};
use crate::util::text;

/// The default exchange hands a message with such a routing key straight to a waiting requester.
pub(super) const DIRECT_REPLY_PREFIX: &str = "amq.rabbitmq.reply-to.";
/// AMQP reply code: the body is over the broker's limit.
const CONTENT_TOO_LARGE: u16 = 311;

/// A message to send. It gets exactly one [`Verdict`].
pub(crate) struct Outgoing {
    pub(crate) seq: i64,
    pub(crate) message: Arc<Message>,
    pub(crate) properties_size: usize,
    /// Send it on a channel with nothing else in flight, so that a channel error can only be about
    /// this message.
    pub(crate) alone: bool,
}

impl Outgoing {
    /// Checks that the properties fit one frame. Larger ones would close the connection.
    ///
    /// Leaves out the ordering key's header if only that header does not fit, as can happen to a row
    /// that an earlier version stored, or on a connection with a small `frame_max`.
    pub(super) fn fit(&mut self, connection: &Connection) -> Result<(), InvalidMessage> {
        let frame_max = connection.configuration().frame_max() as usize;
        let fit = |size| wire::fit(size, self.message.id(), frame_max);
        if fit(self.properties_size + self.message.ordering_key_header_size()).is_err() {
            fit(self.properties_size)?;
            Arc::make_mut(&mut self.message).ordering_key = None;
        }
        Ok(())
    }

    /// Clears `mandatory` on a direct reply. Before 4.2, RabbitMQ returns such a reply even when it
    /// has delivered it. From 4.2, a return means that the requester has gone for good. In neither
    /// case can a retry help.
    pub(super) fn never_retry_direct_reply(&mut self) {
        let to = &self.message.destination;
        if to.exchange.is_empty() && to.routing_key.starts_with(DIRECT_REPLY_PREFIX) {
            Arc::make_mut(&mut self.message).mandatory = false;
        }
    }
}

/// How one send ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Acked, and certainly not returned.
    Confirmed,
    /// This message, and no other, was returned or nacked, or cannot be sent.
    Failed(Reason, String),
    /// The broker closed the channel, over this message or another on it.
    ChannelClosed(Reason, String),
    /// The broker closed the connection with an error, over this message or another on it.
    ConnectionClosed(String),
    /// No confirm came in time.
    Overdue,
    /// The message may or may not have arrived, and no message is to blame.
    Lost,
}

/// A part of the topology that could not be declared. The link keeps retrying it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Undeclared {
    /// Names the exchange, queue or binding, and quotes the broker.
    pub(crate) why: String,
    /// The destinations that feed this part. A message sent to one of them could miss a queue.
    pub(crate) waiting: Vec<HeldBack>,
}

/// What a link tells the relay.
pub(crate) enum Report {
    /// The verdict for the message with this sequence number.
    Verdict(i64, Verdict),
    /// How long a confirm took.
    Took(std::time::Duration),
    State(BrokerState),
    /// A connection ended, for this reason.
    Disconnected(String),
    /// The connection's virtual host. Comes before each `State(Connected)`.
    VirtualHost(String),
    /// All that is undeclared now. Comes before each `State(Connected)`, and at each change.
    Undeclared(Vec<Undeclared>),
}

impl From<&lapin::Error> for Verdict {
    fn from(error: &lapin::Error) -> Self {
        let ErrorKind::ProtocolError(cause) = error.kind() else { return Self::Lost };
        let detail = text::clean(format_args!("{} {}", cause.get_id(), cause.get_message()));
        match cause.get_id() {
            NOT_FOUND => Self::ChannelClosed(Reason::ExchangeNotFound, detail),
            ACCESS_REFUSED => Self::ChannelClosed(Reason::AccessRefused, detail),
            CONTENT_TOO_LARGE | PRECONDITION_FAILED => Self::ChannelClosed(Reason::Invalid, detail),
            CONNECTION_FORCED => Self::Lost,
            _ if error.is_amqp_soft_error() => Self::ChannelClosed(Reason::BrokerError, detail),
            _ => Self::ConnectionClosed(detail),
        }
    }
}
