//! What a relay tells those who watch it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::broadcast::{self, error::RecvError};

use crate::message::{Destination, Message};
use crate::model::failure::{Failure, History};
use crate::model::health::BrokerState;

/// Something that this publisher's relay did or saw, or a retry or dead letter of a consumer that
/// was built on it. Events about a message come after the database has recorded them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The broker confirmed a message, and its row is deleted.
    Confirmed(Arc<MessageInfo>),
    /// The broker nacked a message. A retry or a dead letter follows.
    Nacked(Arc<MessageInfo>),
    /// The broker returned a message as unroutable. A retry or a dead letter follows.
    Returned(Arc<MessageInfo>),
    /// A message failed, for any reason, and will be sent again after this long.
    RetryScheduled(Arc<MessageInfo>, Duration),
    /// A message moved to the dead-letter table.
    DeadLettered(Arc<MessageInfo>),
    /// The connection to the broker changed state.
    Connection(Arc<BrokerState>),
    /// The listener fell behind, and this many events were dropped.
    Missed(u64),
}

/// The message that an [`Event`] is about.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MessageInfo {
    /// Its id.
    pub id: String,
    /// Its AMQP `type` property.
    pub kind: Option<String>,
    /// Where it was sent.
    pub destination: Destination,
    /// The attempts so far, this one included.
    pub attempts: u32,
    /// The latest failure, with its reason.
    pub last_failure: Option<Failure>,
    /// When it first failed.
    pub first_failed_at: Option<SystemTime>,
}

impl MessageInfo {
    pub(crate) fn new(message: &Message, attempts: u32, history: &History) -> Self {
        Self {
            id: message.id.clone(),
            kind: message.properties.kind().as_ref().map(ToString::to_string),
            destination: message.destination.clone(),
            attempts,
            last_failure: history.0.last().cloned(),
            first_failed_at: history.0.first().map(|failure| failure.at),
        }
    }
}

/// A listener's place in the stream of [`Event`]s. A slow one never slows the relay.
#[derive(Debug)]
pub struct Events(pub(crate) broadcast::Receiver<Event>);

impl Events {
    /// The next event, or `None` once the relay has stopped and all have been read.
    ///
    /// Cancelling loses no event.
    pub async fn recv(&mut self) -> Option<Event> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(RecvError::Lagged(missed)) => Some(Event::Missed(missed)),
            Err(RecvError::Closed) => None,
        }
    }
}
