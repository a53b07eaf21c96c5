//! Opens subscriptions to one queue, each on a connection of its own.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::Connection;
use lapin::options::QueueDeclareOptions;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::{End, Subscription};
use crate::broker::Broker;
use crate::broker::connect::{
    ACCESS_REFUSED, ANSWER_DEADLINE, Connected, answer, back_off, refused_with,
};
use crate::broker::declarer::Declarer;
use crate::broker::dialer::{Dialer, STEADY};
use crate::broker::queue_kind::QueueKind;
use crate::broker::stream_offset::{StreamOffset, StreamPosition, is_same_stream};
use crate::error::ConfigError;
use crate::message::Destination;
use crate::topology::Topology;

/// How long one attempt waits for other consumers to leave. Enough for a clean handover; after that
/// the error tells health what the wait is for.
const HANDOVER: Duration = Duration::from_secs(1);
/// Twice RabbitMQ's default limit on a message, so that the next message can arrive while the
/// largest is being handled.
const DEFAULT_PREFETCH_BYTES: usize = 32 << 20;

/// Why an attempt to subscribe failed. The text is fit for logs and health.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SubscribeError {
    /// The subscriber must be alone, and is not yet. `heartbeat` is what the broker has agreed to.
    #[error("{why}")]
    NotAlone { why: String, heartbeat: Duration },
    #[error("{0}")]
    BeforeConsuming(String),
    /// The broker may have sent deliveries.
    #[error("{0}")]
    WhileConsuming(String),
}

/// What to subscribe to.
#[derive(Clone, Debug)]
pub(crate) struct Feed {
    pub(crate) broker: Broker,
    pub(crate) topology: Arc<Topology>,
    pub(crate) queue: String,
    pub(crate) prefetch: u16,
    /// No further delivery is read while the bodies whose [`Ack`](super::Ack) is neither used nor
    /// dropped exceed this. One message can go over. Has no effect with [`Broker::connect_with`].
    pub(crate) prefetch_bytes: usize,
}

impl Feed {
    pub(crate) fn new(broker: Broker, queue: String, prefetch: u16) -> Self {
        Self {
            broker,
            topology: Arc::default(),
            queue,
            prefetch,
            prefetch_bytes: DEFAULT_PREFETCH_BYTES,
        }
    }

    pub(crate) fn subscriber(&self) -> Result<Subscriber, ConfigError> {
        self.topology.check()?;
        let named = !self.queue.is_empty() && Destination::new("", &self.queue).check().is_ok();
        ConfigError::unless(named, "queue", "1 to 255 bytes, with no NUL")?;
        ConfigError::unless(self.prefetch > 0, "prefetch", "at least 1")?;
        let dialer = Dialer::new(self.broker.clone(), self.topology.clone());
        Ok(Subscriber { dialer, feed: self.clone(), known_kind: None, isolate_next: false })
    }
}

/// How to start a subscription.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SubscribeOptions {
    /// A stream goes on after this, unless it may be a new stream. Otherwise it starts at its first
    /// message.
    pub(crate) stored: Option<StreamPosition>,
    /// Start only when the queue has no consumer, and so no deliveries that could come back out of
    /// order. Ignored for a stream, whose consumers take nothing from each other.
    pub(crate) alone: bool,
}

/// Subscribes to one queue, and again whenever a subscription has ended.
pub(crate) struct Subscriber {
    dialer: Dialer,
    feed: Feed,
    /// Saves asking again, which costs an error in the broker's log. Forgotten at any sign that the
    /// queue was deleted, since it may come back with another type.
    known_kind: Option<QueueKind>,
    /// Whether the next subscription takes one message at a time.
    ///
    /// Only for [`Broker::connect_with`], whose frames cannot be filtered. There lapin closes the
    /// connection over an unreadable message, which counts against the delivery limit of every
    /// prefetched message. With a prefetch of 1, only the unreadable message is affected.
    isolate_next: bool,
}

/// How a subscription left its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ended {
    /// False only if the subscription was paused, every delivery was acked, and the broker answered
    /// the close. Otherwise the broker may requeue deliveries, perhaps not for some time.
    pub(crate) may_have_left_unacked: bool,
}

impl Subscriber {
    /// For the next subscription.
    pub(crate) fn set_prefetch(&mut self, prefetch: u16) {
        self.feed.prefetch = prefetch;
    }

    /// One attempt, after a wait that grows while attempts fail.
    pub(crate) async fn subscribe(
        &mut self,
        options: SubscribeOptions,
    ) -> Result<Subscription, SubscribeError> {
        let (connected, declarer) =
            self.dialer.dial().await.map_err(SubscribeError::BeforeConsuming)?;
        let opened = self.open(connected.clone(), declarer, options).await;
        if opened.is_err() {
            connected.close().await;
        }
        opened
    }

    async fn open(
        &mut self,
        connected: Arc<Connected>,
        mut declarer: Declarer,
        options: SubscribeOptions,
    ) -> Result<Subscription, SubscribeError> {
        let (connection, queue) = (&connected.connection, self.feed.queue.as_str());
        let explain = |why: String| format!("cannot consume from {queue:?}: {why}");
        let failed = |why| SubscribeError::BeforeConsuming(explain(why));
        let known_kind = self.known_kind.take();
        until_declared(&mut declarer, queue).await.map_err(failed)?;
        let kind = match known_kind {
            Some(kind) => kind,
            None => answer(QueueKind::of(connection, queue)).await.map_err(failed)?,
        };
        let mut start = StreamOffset::First;
        if kind == QueueKind::Stream {
            if let Some(StreamPosition { offset, identity }) = options.stored
                && answer(is_same_stream(connection, queue, identity)).await.map_err(failed)?
            {
                start = StreamOffset::At(offset.saturating_add(1));
            }
        } else if options.alone {
            let consumers = wait_for_no_consumers(connection, queue).await.map_err(failed)?;
            if consumers != Some(0) {
                self.known_kind = Some(kind);
                let found = match consumers {
                    Some(consumers) => format!("it has {consumers}"),
                    None => "the broker refuses to tell this user how many it has".to_owned(),
                };
                return Err(SubscribeError::NotAlone {
                    why: explain(format!("waiting until it has no other consumer; {found}")),
                    heartbeat: Duration::from_secs(connection.configuration().heartbeat().into()),
                });
            }
        }
        let mut retrying = JoinSet::new();
        retrying.spawn(declarer.keep_retrying().for_each(async |_| ()));
        let opening = Subscription::open(connected, &self.feed, kind, self.isolate_next, retrying);
        let mut subscription = answer(opening).await.map_err(failed)?;
        let consuming = subscription.resume(Some(start)).await;
        consuming.map_err(|end| SubscribeError::WhileConsuming(explain(end.into())))?;
        self.known_kind = Some(kind);
        Ok(subscription)
    }

    /// Closes the connection. Whatever is still unacked goes back to the queue.
    pub(crate) async fn end(&mut self, subscription: Subscription) -> Ended {
        self.isolate_next = subscription.met_unreadable;
        self.known_kind.take_if(|_| subscription.cancelled_by_broker);
        let paused = subscription.end == Some(End::Paused);
        if paused || subscription.began.elapsed() > STEADY || subscription.isolating == Some(0) {
            self.dialer.reset();
        }
        let all_acked = paused && subscription.unacked.count() == 0;
        let acks_were_read = subscription.connected.close().await;
        Ended { may_have_left_unacked: !(all_acked && acks_were_read) }
    }
}

/// Waits for the parts of the topology that `queue` needs, if the broker is only slow to answer.
async fn until_declared(declarer: &mut Declarer, queue: &str) -> Result<(), String> {
    let deadline = Instant::now() + ANSWER_DEADLINE;
    while let Some(failure) = declarer.failure_for_consumer(queue) {
        if failure.refused || Instant::now() > deadline {
            return Err(failure.why);
        }
        declarer.declare_remaining().await?;
    }
    Ok(())
}

/// Returns how many consumers the queue still has when the wait is over, or `None` if the broker
/// refuses to say.
async fn wait_for_no_consumers(
    connection: &Connection,
    queue: &str,
) -> Result<Option<u32>, String> {
    let channel = answer(connection.create_channel()).await?;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let (deadline, mut checks) = (Instant::now() + HANDOVER, 0);
    loop {
        let consumers = answer(async {
            match channel.queue_declare(queue.into(), passive, Default::default()).await {
                // Some versions refuse a passive declare to a user who may only read the queue.
                Err(error) if refused_with(ACCESS_REFUSED, &error) => Ok(None),
                declared => declared.map(|queue| Some(queue.consumer_count())),
            }
        });
        let consumers = consumers.await?;
        if matches!(consumers, None | Some(0)) || Instant::now() > deadline {
            return Ok(consumers);
        }
        checks += 1;
        back_off(checks).await;
    }
}
