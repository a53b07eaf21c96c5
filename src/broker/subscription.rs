//! Receives from one queue, with manual acks.
//!
//! Nothing here nacks or requeues: each of those would count towards a quorum queue's delivery
//! limit, past which it drops the message.

use std::sync::Arc;

use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::{Acker, Channel, ErrorKind};
use tokio::time::Instant;

use super::Broker;
use super::connect::{Connected, Dialer, STEADY, answer};
use crate::error::ConfigError;
use crate::message::Destination;
use crate::model::delivery::Received;
use crate::topology::Topology;
use crate::util::text;

const UNREADABLE: &str = "the next message has an id, key or header name that is not UTF-8, which \
                          lapin cannot read; take it off the queue with another client";

/// What to subscribe to.
#[derive(Clone, Debug)]
pub(crate) struct Feed {
    pub(crate) broker: Broker,
    pub(crate) topology: Arc<Topology>,
    pub(crate) queue: String,
    pub(crate) prefetch: u16,
}

impl Feed {
    pub(crate) fn new(broker: Broker, queue: String, prefetch: u16) -> Self {
        Self { broker, topology: Arc::default(), queue, prefetch }
    }

    pub(crate) fn subscriber(&self) -> Result<Subscriber, ConfigError> {
        self.topology.check()?;
        let named = !self.queue.is_empty() && Destination::new("", &self.queue).check().is_ok();
        ConfigError::unless(named, "queue", "1 to 255 bytes, with no NUL")?;
        ConfigError::unless(self.prefetch > 0, "prefetch", "at least 1")?;
        let dialer = Dialer::new(self.broker.clone(), self.topology.clone());
        Ok(Subscriber { dialer, feed: self.clone(), careful: false })
    }
}

/// Subscribes again and again, each time on a connection of its own.
pub(crate) struct Subscriber {
    dialer: Dialer,
    feed: Feed,
    /// lapin drops the connection over a message that it cannot parse, which charges a delivery to
    /// all that are prefetched with it. So after that, messages are taken one at a time for a while.
    careful: bool,
}

pub(crate) struct Subscription {
    /// While careful, how many more messages to take before going back to the full prefetch.
    singly: Option<u16>,
    met_unreadable: bool,
    deliveries: lapin::Consumer,
    channel: Channel,
    connected: Connected,
    began: Instant,
}

impl Subscriber {
    /// One try, after a wait that grows while tries fail. The error is fit for logs and health.
    pub(crate) async fn subscribe(&mut self) -> Result<Subscription, String> {
        let (connected, queue) = (self.dialer.dial().await?, self.feed.queue.as_str());
        let opened = answer(async {
            let channel = connected.connection.create_channel().await?;
            channel
                .basic_qos(if self.careful { 1 } else { self.feed.prefetch }, Default::default())
                .await?;
            let (options, arguments) = Default::default();
            let deliveries = channel.basic_consume(queue.into(), "".into(), options, arguments);
            lapin::Result::Ok((deliveries.await?, channel))
        });
        match opened.await {
            Ok((deliveries, channel)) => {
                let (singly, began) = (self.careful.then_some(self.feed.prefetch), Instant::now());
                Ok(Subscription {
                    singly,
                    met_unreadable: false,
                    deliveries,
                    channel,
                    connected,
                    began,
                })
            }
            Err(why) => {
                connected.close().await;
                Err(format!("cannot consume from {queue:?}: {why}"))
            }
        }
    }

    /// Whatever is still unacked goes back to the queue.
    pub(crate) async fn end(&mut self, subscription: Subscription) {
        self.careful = subscription.met_unreadable;
        if subscription.began.elapsed() > STEADY || subscription.singly == Some(0) {
            self.dialer.reset();
        }
        subscription.connected.close().await;
    }
}

impl Subscription {
    /// The next message, or why there will be no more. Cancelling loses none.
    pub(crate) async fn next(&mut self) -> Result<(Received, Ack), String> {
        if self.singly == Some(0) {
            return Err("past the unreadable message; subscribing again".to_owned());
        }
        loop {
            let next = self.deliveries.next().await;
            let delivery = next.ok_or("the broker cancelled the subscription")?;
            let delivery = delivery.map_err(|error| {
                self.met_unreadable = matches!(error.kind(), ErrorKind::ParsingError(_));
                if self.met_unreadable { UNREADABLE.to_owned() } else { text::clean(error) }
            })?;
            self.singly = self.singly.map(|left| left.saturating_sub(1));
            // What was prefetched on a channel that has closed is back in the queue.
            if self.channel.status().connected() {
                let routed =
                    Destination::new(delivery.exchange.as_str(), delivery.routing_key.as_str());
                let (properties, body) = (delivery.properties, delivery.data.into());
                return Ok((Received { routed, properties, body }, Ack(delivery.acker)));
            }
        }
    }

    /// How many messages the queue has yet to deliver.
    pub(crate) async fn depth(&self) -> Result<u32, String> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue =
            self.channel.queue_declare(self.deliveries.queue(), passive, Default::default());
        Ok(answer(queue).await?.message_count())
    }
}

/// An ack that fails is no loss: the message comes again.
pub(crate) struct Ack(Acker);

impl Ack {
    pub(crate) async fn this_one(self) {
        let _ = answer(self.0.ack(BasicAckOptions { multiple: false })).await;
    }

    pub(crate) async fn this_and_all_before(self) {
        let _ = answer(self.0.ack(BasicAckOptions { multiple: true })).await;
    }
}
