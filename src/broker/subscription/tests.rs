//! Subscriptions against the real broker that `scripts/with-services` starts.

use std::ops::Range;

use lapin::{BasicProperties, Connection};

use super::*;
use crate::{Broker, Queue, Topology};

/// A queue of one test's own.
struct Scratch {
    feed: Feed,
    channel: Channel,
}

impl Scratch {
    async fn new(kind: &str) -> Self {
        let url =
            std::env::var("AMQP_URL").expect("AMQP_URL is not set; use scripts/with-services");
        let name = format!("test_{}", uuid::Uuid::now_v7().simple());
        let feed = Feed::new(Broker::url(&url).unwrap(), name.clone(), 10);
        let queue = Queue::new(name).with_argument("x-queue-type", kind);
        feed.broker.declare(&Topology::new().queue(queue)).await.unwrap();
        let connection = Connection::connect(&url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        Self { feed, channel }
    }

    async fn send(&self, bodies: Range<u8>) {
        for body in bodies {
            let (queue, body) = (self.feed.queue.as_str().into(), [body]);
            let (options, properties) = (Default::default(), BasicProperties::default());
            let sent = self.channel.basic_publish("".into(), queue, options, &body, properties);
            sent.await.unwrap().await.unwrap();
        }
    }

    async fn delete(self) {
        self.channel.queue_delete(self.feed.queue.into(), Default::default()).await.unwrap();
    }
}

const FROM_THE_START: SubscribeOptions =
    SubscribeOptions { stream_offset: Some(StreamOffset::First), alone: true };

#[tokio::test]
async fn pausing_requeues_nothing_and_resuming_keeps_the_order() {
    for kind in ["classic", "quorum", "stream"] {
        let scratch = Scratch::new(kind).await;
        scratch.send(0..100).await;
        let mut subscriber = scratch.feed.subscriber().unwrap();
        let mut subscription = subscriber.subscribe(FROM_THE_START).await.unwrap();
        assert_eq!(subscription.is_stream(), kind == "stream");
        let mut bodies = Vec::new();
        while bodies.len() < 100 {
            assert!(bodies.is_empty() || subscription.depth().await.unwrap() > 0, "{kind}");
            subscription.resume(None).await.unwrap();
            let mut next = subscription.next().await;
            let mut paused = false;
            while let Ok((received, ack)) = next {
                bodies.push(received.body[0]);
                assert_eq!(crate::Delivery::new(received).redeliveries(), 0);
                ack.this_one().await;
                if !std::mem::replace(&mut paused, true) {
                    subscription.pause().await;
                }
                next = subscription.next().await;
            }
            assert_eq!(next.err(), Some(End::Paused));
        }
        assert_eq!(bodies, Vec::from_iter(0..100), "{kind}");
        assert_eq!(subscription.depth().await, Ok(0));
        assert!(!subscriber.end(subscription).await.may_have_left_unacked);
        scratch.delete().await;
    }
}

#[tokio::test]
async fn a_stream_is_read_from_the_given_offset_and_an_empty_one_has_no_depth() {
    let scratch = Scratch::new("stream").await;
    let mut subscriber = scratch.feed.subscriber().unwrap();
    let first = subscriber.subscribe(FROM_THE_START).await.unwrap();
    assert_eq!(first.depth().await, Ok(0));
    scratch.send(0..5).await;
    let options = SubscribeOptions { stream_offset: Some(StreamOffset::At(3)), alone: true };
    let mut second = subscriber.subscribe(options).await.unwrap();
    let (received, _) = second.next().await.unwrap();
    assert_eq!((received.body[0], offset_of(&received.properties)), (3, Some(3)));
    subscriber.end(first).await;
    subscriber.end(second).await;
    scratch.delete().await;
}

#[tokio::test]
async fn a_subscriber_that_must_be_alone_waits_for_the_other_consumer() {
    let scratch = Scratch::new("quorum").await;
    scratch.send(0..1).await;
    let mut subscriber = scratch.feed.subscriber().unwrap();
    let mut first = subscriber.subscribe(FROM_THE_START).await.unwrap();
    first.next().await.unwrap();
    let why = subscriber.subscribe(FROM_THE_START).await.err().unwrap();
    assert!(why.contains("no other consumer"), "{why}");
    assert!(subscriber.end(first).await.may_have_left_unacked);
    let mut second = subscriber.subscribe(FROM_THE_START).await.unwrap();
    second.next().await.unwrap();
    subscriber.end(second).await;
    scratch.delete().await;
}
