//! Receives from one queue, with manual acks.
//!
//! Nothing here nacks or requeues. Either would count towards a quorum queue's delivery limit, past
//! which the queue drops the message.

mod ack;
mod subscriber;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use ack::Ack;
use ack::Unacked;
use futures_util::StreamExt;
use lapin::options::QueueDeclareOptions;
use lapin::{Channel, Connection, ErrorKind};
pub(crate) use subscriber::{Feed, SubscribeError, SubscribeOptions, Subscriber};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::Broker;
use super::connect::{Connected, answer, connect};
use super::queue_kind::QueueKind;
use super::stream_offset::{StreamOffset, last_chunk, offset_of};
use crate::message::Destination;
use crate::model::delivery::Received;
use crate::util::text;

const UNREADABLE: &str = "lapin cannot parse the next message; with `Broker::url` in place of \
                          `Broker::connect_with`, such a message becomes a dead letter";
/// Before a pause, a queue that sends nothing for this long is taken to have nothing on its way.
const QUIET: Duration = Duration::from_millis(100);
/// A pause waits no longer than this for a queue to be quiet: a steady trickle never is.
const LONGEST_WAIT_FOR_QUIET: Duration = Duration::from_secs(1);

/// Why a subscription has no next message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum End {
    /// The subscription is paused, and has yielded every delivery. It can be resumed.
    #[error("the subscription is paused")]
    Paused,
    /// The subscription is over, for a reason that is fit for logs and health.
    #[error("{0}")]
    Closed(String),
}

impl From<End> for String {
    fn from(end: End) -> Self {
        end.to_string()
    }
}

/// One consumer of one queue, on a connection of its own.
pub(crate) struct Subscription {
    broker: Broker,
    queue: String,
    prefetch: u16,
    kind: QueueKind,
    /// In a stream, the offset after the last one received. `None` while that is unknown.
    next_offset: Option<i64>,
    /// `None` while there is an `end`.
    consumer: Option<lapin::Consumer>,
    /// Deliveries that arrived during a pause, which `next` yields first.
    arrived: VecDeque<(Received, Ack)>,
    /// What `next` returns once `arrived` is empty.
    end: Option<End>,
    /// Whether the consumer's cancel has been sent, and its last deliveries have yet to be read.
    pausing: bool,
    unacked: Unacked,
    /// While taking one message at a time, how many more to take before the full prefetch is safe
    /// again. See `Subscriber::isolate_next`.
    isolating: Option<u16>,
    met_unreadable: bool,
    cancelled_by_broker: bool,
    channel: Channel,
    connected: Arc<Connected>,
    began: Instant,
    /// Retries the undeclared parts of the topology, until it is dropped.
    _retrying: JoinSet<()>,
}

impl Subscription {
    /// Opens the channel. The subscription starts out paused.
    async fn open(
        connected: Arc<Connected>,
        feed: &Feed,
        kind: QueueKind,
        isolating: bool,
        retrying: JoinSet<()>,
    ) -> lapin::Result<Self> {
        let prefetch = if isolating { 1 } else { feed.prefetch };
        let channel = connected.connection.create_channel().await?;
        channel.basic_qos(prefetch, Default::default()).await?;
        connected.budget.limit(channel.id(), feed.prefetch_bytes);
        Ok(Self {
            broker: feed.broker.clone(),
            queue: feed.queue.clone(),
            prefetch,
            kind,
            next_offset: None,
            consumer: None,
            arrived: VecDeque::new(),
            end: Some(End::Paused),
            pausing: false,
            unacked: Unacked::default(),
            isolating: isolating.then_some(feed.prefetch),
            met_unreadable: false,
            cancelled_by_broker: false,
            channel,
            connected,
            began: Instant::now(),
            _retrying: retrying,
        })
    }

    /// The next message, or why there is none. Dropping this future loses no message.
    pub(crate) async fn next(&mut self) -> Result<(Received, Ack), End> {
        loop {
            if let Some(delivery) = self.arrived.pop_front() {
                // If the channel has closed, what it had prefetched is back in the queue.
                if self.channel.status().connected() {
                    return Ok(delivery);
                }
            } else if self.end == Some(End::Paused) && !self.channel.status().connected() {
                self.close("the channel closed during a pause".to_owned());
            } else if let Some(end) = &self.end {
                return Err(end.clone());
            } else if self.isolating == Some(0) {
                self.close("past the unreadable message; subscribing again".to_owned());
            } else {
                self.receive().await;
            }
        }
    }

    /// Waits for a delivery, which goes to `arrived`, or for the consumer's end, which sets `end`.
    async fn receive(&mut self) {
        let Some(consumer) = &mut self.consumer else { return };
        match consumer.next().await {
            None if self.pausing => {
                (self.consumer, self.end, self.pausing) = (None, Some(End::Paused), false);
            }
            None => {
                self.cancelled_by_broker = true;
                self.close("the broker cancelled the subscription".to_owned());
            }
            Some(Err(error)) => {
                self.met_unreadable = matches!(error.kind(), ErrorKind::ParsingError(_));
                self.close(if self.met_unreadable {
                    UNREADABLE.into()
                } else {
                    text::clean(error)
                });
            }
            Some(Ok(delivery)) => {
                self.isolating = self.isolating.map(|left| left.saturating_sub(1));
                if let Some(offset) =
                    offset_of(&delivery.properties).filter(|_| self.kind == QueueKind::Stream)
                {
                    self.next_offset = Some(offset.saturating_add(1));
                }
                let tag = delivery.delivery_tag;
                let held = self.connected.budget.hold(delivery.data.len());
                let received = Received {
                    routed: Destination::new(
                        delivery.exchange.as_str(),
                        delivery.routing_key.as_str(),
                    ),
                    properties: delivery.properties,
                    body: delivery.data.into(),
                    redelivered: delivery.redelivered,
                    unreadable: self.connected.replaced.take(self.channel.id(), tag),
                };
                self.arrived.push_back((received, self.unacked.add(tag, delivery.acker, held)));
            }
        }
    }

    fn close(&mut self, why: String) {
        self.connected.budget.discard_deliveries();
        (self.consumer, self.end) = (None, Some(End::Closed(why)));
    }

    /// Lets the prefetch fill up, or the queue fall quiet. Call this before [`pause`](Self::pause),
    /// and send no acks in between: a quorum queue requeues what it has sent but the channel has not
    /// yet passed on when the cancel arrives.
    pub(crate) async fn fill_prefetch(&mut self) {
        // A stall counts as quiet: the broker fills the prefetch whether or not the socket is read.
        let deadline = Instant::now() + LONGEST_WAIT_FOR_QUIET;
        while self.end.is_none()
            && self.unacked.count() < self.prefetch.into()
            && Instant::now() < deadline
            && timeout(QUIET, self.receive()).await.is_ok()
        {}
    }

    /// Lets deliveries gather until they exceed `Feed::prefetch_bytes`. Fails if the subscription is
    /// closed first. Dropping this future loses no message.
    pub(crate) async fn until_stalled(&mut self) -> Result<(), String> {
        let budget = self.connected.budget.clone();
        loop {
            match &self.end {
                Some(End::Closed(why)) => return Err(why.clone()),
                Some(End::Paused) => return std::future::pending().await,
                None => tokio::select! {
                    biased;
                    () = self.receive() => {}
                    () = budget.until_stalled() => return Ok(()),
                },
            }
        }
    }

    /// Stops the deliveries. [`next`](Self::next) then yields those that were already on their way,
    /// and after them [`End::Paused`], or [`End::Closed`] if pausing failed.
    ///
    /// If those deliveries exceed `Feed::prefetch_bytes`, this returns before they have all been
    /// read. So go on calling `next`, and using or dropping each [`Ack`], until the end comes.
    ///
    /// If this future is dropped, end the subscription.
    pub(crate) async fn pause(&mut self) {
        if self.pausing {
            return;
        }
        let Some(consumer) = &self.consumer else { return };
        self.pausing = true;
        let cancelled = tokio::select! {
            // The first poll queues the cancel, which must go out even during a stall.
            biased;
            cancelled = answer(self.channel.basic_cancel(consumer.tag(), Default::default())) => cancelled,
            // The reply is behind deliveries. When it comes, lapin ends the consumer, as `next` sees.
            () = self.connected.budget.until_stalled() => return,
        };
        if let Err(why) = cancelled {
            return self.close(why);
        }
        while self.end.is_none() {
            self.receive().await;
        }
    }

    /// Starts the deliveries again after a pause. A stream goes on from `stream_offset`, or by
    /// default from where it was paused. Other queues ignore `stream_offset`.
    ///
    /// Fails with [`End::Paused`], and changes nothing, while the pause still has deliveries to
    /// read. Call this again once [`next`](Self::next) has returned [`End::Paused`].
    pub(crate) async fn resume(&mut self, stream_offset: Option<StreamOffset>) -> Result<(), End> {
        match &self.end {
            None if self.pausing => return Err(End::Paused),
            None => return Ok(()),
            Some(End::Paused) => {}
            Some(closed) => return Err(closed.clone()),
        }
        let offset = stream_offset.or(self.next_offset.map(StreamOffset::At));
        let offset = offset.filter(|_| self.kind == QueueKind::Stream);
        self.next_offset = offset.map(StreamOffset::lowest);
        let (queue, arguments) = (self.queue.as_str().into(), offset.map(StreamOffset::arguments));
        let arguments = arguments.unwrap_or_default();
        let consume = self.channel.basic_consume(queue, "".into(), Default::default(), arguments);
        match answer(consume).await {
            Ok(consumer) => (self.consumer, self.end) = (Some(consumer), None),
            Err(why) => self.close(why),
        }
        self.end.clone().map_or(Ok(()), Err)
    }

    /// How many messages the queue has yet to deliver.
    ///
    /// For a stream this is a lower bound, and is 0 once the last chunk has begun to arrive. As with
    /// any queue, the end has come when the depth is 0, all is acked, and nothing more arrives.
    pub(crate) async fn depth(&self) -> Result<u32, String> {
        tokio::select! {
            biased;
            () = self.connected.budget.until_stalled() => {}
            depth = self.ask_depth(&self.connected.connection, &self.channel) => return depth,
        }
        // The reply would wait behind deliveries, so ask on another connection.
        let other = connect(&self.broker, 0).await?;
        let channel = answer(other.connection.create_channel()).await?;
        let depth = self.ask_depth(&other.connection, &channel).await;
        other.close().await;
        depth
    }

    async fn ask_depth(&self, connection: &Connection, channel: &Channel) -> Result<u32, String> {
        if self.kind == QueueKind::Stream {
            let Some(next_offset) = self.next_offset else { return Ok(0) };
            let last = answer(last_chunk(connection, &self.queue)).await?;
            let left = last.map_or(0, |last| last.saturating_add(1).saturating_sub(next_offset));
            return Ok(left.max(0).try_into().unwrap_or(u32::MAX));
        }
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = channel.queue_declare(self.queue.as_str().into(), passive, Default::default());
        Ok(answer(queue).await?.message_count())
    }

    pub(crate) fn kind(&self) -> QueueKind {
        self.kind
    }

    /// The virtual host that the queue is in.
    pub(crate) fn virtual_host(&self) -> String {
        self.connected.virtual_host()
    }
}
