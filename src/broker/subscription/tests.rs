//! Subscriptions against the real broker that `scripts/with-services` starts.

use std::ops::Range;

use lapin::{BasicProperties, Connection};

use super::*;
use crate::broker::stream_offset::StreamPosition;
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
        self.send_sized(bodies, 1).await;
    }

    /// Sends bodies that each repeat their number `size` times.
    async fn send_sized(&self, bodies: Range<u8>, size: usize) {
        for body in bodies {
            let (queue, body) = (self.feed.queue.as_str().into(), vec![body; size]);
            let (options, properties) = (Default::default(), BasicProperties::default());
            let sent = self.channel.basic_publish("".into(), queue, options, &body, properties);
            sent.await.unwrap().await.unwrap();
        }
    }

    /// A queue with far more bytes than the budget and the socket's buffers, all within the prefetch.
    async fn over_budget(kind: &str) -> Self {
        let mut scratch = Self::new(kind).await;
        (scratch.feed.prefetch, scratch.feed.prefetch_bytes) = (512, BUDGET);
        scratch.send_sized(0..LARGE_BODIES, LARGE).await;
        scratch
    }

    async fn delete(self) {
        self.channel.queue_delete(self.feed.queue.into(), Default::default()).await.unwrap();
    }
}

const LARGE: usize = 1 << 20;
const LARGE_BODIES: u8 = 40;
const BUDGET: usize = 2 * LARGE;

const FROM_THE_START: SubscribeOptions = SubscribeOptions { stored: None, alone: true };

#[tokio::test]
async fn pausing_requeues_nothing_and_resuming_keeps_the_order() {
    for kind in ["classic", "quorum", "stream"] {
        let scratch = Scratch::new(kind).await;
        scratch.send(0..100).await;
        let mut subscriber = scratch.feed.subscriber().unwrap();
        let mut subscription = subscriber.subscribe(FROM_THE_START).await.unwrap();
        assert_eq!(format!("{:?}", subscription.kind()).to_lowercase(), kind);
        let mut bodies = Vec::new();
        while bodies.len() < 100 {
            assert!(bodies.is_empty() || subscription.depth().await.unwrap() > 0, "{kind}");
            subscription.resume(None).await.unwrap();
            let mut next = subscription.next().await;
            let mut paused = false;
            while let Ok((received, ack)) = next {
                bodies.push(received.body[0]);
                assert!(!received.redelivered);
                ack.this_one().await;
                if !std::mem::replace(&mut paused, true) {
                    subscription.fill_prefetch().await;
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
    let mut first = subscriber.subscribe(FROM_THE_START).await.unwrap();
    assert_eq!(first.depth().await, Ok(0));
    scratch.send(0..5).await;
    let (oldest, _) = first.next().await.unwrap();
    let start = StreamPosition::of(&oldest.properties, &oldest.body).unwrap();
    let options =
        SubscribeOptions { stored: Some(StreamPosition { offset: 2, ..start }), alone: true };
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
    // A quorum queue goes on counting a cancelled consumer that holds deliveries.
    for _ in ["subscribed", "cancelled"] {
        let error = subscriber.subscribe(FROM_THE_START).await.err().unwrap();
        assert!(matches!(error, SubscribeError::NotAlone { .. }), "{error}");
        first.pause().await;
    }
    assert!(subscriber.end(first).await.may_have_left_unacked);
    let mut second = subscriber.subscribe(FROM_THE_START).await.unwrap();
    second.next().await.unwrap();
    subscriber.end(second).await;
    scratch.delete().await;
}

#[tokio::test]
async fn the_bodies_held_stay_within_the_budget_and_acking_or_dropping_releases_them() {
    for kind in ["classic", "quorum", "stream"] {
        let scratch = Scratch::over_budget(kind).await;
        let mut subscriber = scratch.feed.subscriber().unwrap();
        let mut subscription = subscriber.subscribe(FROM_THE_START).await.unwrap();
        let budget = subscription.connected.budget.clone();
        for number in 0..LARGE_BODIES {
            if number < LARGE_BODIES - 3 {
                budget.until_stalled().await;
                assert_eq!(budget.held(), BUDGET + LARGE, "{kind}");
            }
            let (received, ack) = subscription.next().await.unwrap();
            assert!(received.body == vec![number; LARGE], "{kind}");
            if number % 2 == 0 {
                ack.this_one().await;
            }
        }
        assert_eq!(budget.held(), 0);
        subscriber.end(subscription).await;
        scratch.delete().await;
    }
}

#[tokio::test]
async fn a_pause_during_a_stall_stays_within_the_budget_and_requeues_nothing() {
    for kind in ["classic", "quorum", "stream"] {
        let mut scratch = Scratch::over_budget(kind).await;
        scratch.feed.prefetch = 16;
        let mut subscriber = scratch.feed.subscriber().unwrap();
        let mut subscription = subscriber.subscribe(FROM_THE_START).await.unwrap();
        let budget = subscription.connected.budget.clone();
        budget.until_stalled().await;
        assert!(subscription.depth().await.unwrap() > 0, "{kind}");
        let mut numbers = Vec::new();
        while numbers.len() < LARGE_BODIES.into() {
            subscription.resume(None).await.unwrap();
            subscription.fill_prefetch().await;
            subscription.pause().await;
            if numbers.is_empty() {
                assert_eq!(subscription.resume(None).await, Err(End::Paused));
            }
            while let Ok((received, ack)) = subscription.next().await {
                assert!(budget.held() <= BUDGET + LARGE, "{kind}");
                numbers.push(received.body[0]);
                assert!(!received.redelivered, "{kind}");
                ack.this_one().await;
            }
            assert_eq!(subscription.next().await.err(), Some(End::Paused));
        }
        assert_eq!(numbers, Vec::from_iter(0..LARGE_BODIES), "{kind}");
        assert!(!subscriber.end(subscription).await.may_have_left_unacked);
        scratch.delete().await;
    }
}

#[tokio::test]
async fn acks_go_out_while_a_reply_is_stuck_behind_deliveries() {
    let scratch = Scratch::over_budget("quorum").await;
    let mut subscriber = scratch.feed.subscriber().unwrap();
    let mut subscription = subscriber.subscribe(FROM_THE_START).await.unwrap();
    subscription.connected.budget.until_stalled().await;
    subscription.fill_prefetch().await;
    subscription.pause().await;
    let (_, ack) = subscription.next().await.unwrap();
    let unacked = subscription.unacked.count();
    ack.this_one().await;
    assert_eq!(subscription.unacked.count(), unacked - 1);
    assert!(subscriber.end(subscription).await.may_have_left_unacked);
    let mut second = subscriber.subscribe(FROM_THE_START).await.unwrap();
    assert_ne!(second.next().await.unwrap().0.body[0], 0);
    subscriber.end(second).await;
    scratch.delete().await;
}

#[tokio::test]
async fn closing_during_a_stall_is_answered_and_holds_no_further_bodies() {
    let scratch = Scratch::over_budget("classic").await;
    let subscription = scratch.feed.subscriber().unwrap().subscribe(FROM_THE_START).await.unwrap();
    let connected = &subscription.connected;
    connected.budget.until_stalled().await;
    // `close` gives up after a second, which a busy machine can need, so look at the outcome.
    connected.close().await;
    while connected.connection.status().closing() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert!(connected.connection.status().closed());
    assert_eq!(connected.budget.held(), BUDGET + LARGE);
    scratch.delete().await;
}

#[tokio::test]
async fn a_stall_is_not_taken_for_missed_heartbeats() {
    let mut scratch = Scratch::over_budget("classic").await;
    let url = std::env::var("AMQP_URL").unwrap();
    scratch.feed.broker = Broker::url(format!("{url}?heartbeat=1")).unwrap();
    let mut subscriber = scratch.feed.subscriber().unwrap();
    let mut subscription = subscriber.subscribe(FROM_THE_START).await.unwrap();
    subscription.connected.budget.until_stalled().await;
    // Time must pass here: lapin gives up after two heartbeat intervals of silence.
    tokio::time::sleep(Duration::from_secs(4)).await;
    for number in 0..LARGE_BODIES {
        let (received, ack) = subscription.next().await.unwrap();
        assert_eq!(received.body[0], number);
        ack.this_one().await;
    }
    subscriber.end(subscription).await;
    scratch.delete().await;
}
