//! What a relay tells those who watch it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use futures_util::{Stream, StreamExt, stream};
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

impl Event {
    /// What follows a failure: a retry after this long, or else a dead letter.
    pub(crate) fn after_failure(info: Arc<MessageInfo>, retry: Option<Duration>) -> Self {
        match retry {
            Some(after) => Self::RetryScheduled(info, after),
            None => Self::DeadLettered(info),
        }
    }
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
///
/// Read it with [`recv`](Self::recv), or as a [`Stream`].
pub struct Events(Pin<Box<dyn Stream<Item = Event> + Send + Sync>>);

impl Events {
    pub(crate) fn new(receiver: broadcast::Receiver<Event>) -> Self {
        let events = stream::unfold(receiver, |mut receiver| async move {
            let event = match receiver.recv().await {
                Ok(event) => event,
                Err(RecvError::Lagged(missed)) => Event::Missed(missed),
                Err(RecvError::Closed) => return None,
            };
            Some((event, receiver))
        });
        // Fused, because `unfold` panics if it is polled after its end.
        Self(Box::pin(events.fuse()))
    }

    /// The next event, or `None` once the relay has stopped and all have been read.
    ///
    /// Cancelling loses no event.
    pub async fn recv(&mut self) -> Option<Event> {
        self.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.as_mut().poll_next(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_stream_survives_a_cancelled_recv_reports_a_gap_and_stays_ended() {
        let (sender, receiver) = broadcast::channel(1);
        let mut events = Events::new(receiver);
        let connected = Event::Connection(Arc::new(BrokerState::Connected));
        assert_eq!(events.recv().now_or_never(), None);
        sender.send(connected.clone()).unwrap();
        assert_eq!(events.next().await.as_ref(), Some(&connected));

        for _ in 0..3 {
            sender.send(connected.clone()).unwrap();
        }
        drop(sender);
        assert_eq!(events.by_ref().collect::<Vec<_>>().await, [Event::Missed(2), connected]);
        assert_eq!(events.recv().await, None);
    }
}
