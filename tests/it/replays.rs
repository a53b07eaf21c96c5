//! Where the replay of an archived message goes, and with which routing key.

use lapin::BasicProperties;
use lapin::options::BasicRejectOptions;
use lapin_outbox::{
    Archiver, Broker, Consumer, DeadLetter, Exchange, Filter, Message, Outcome, Queue, Reason,
    Topology,
};

use crate::support::*;

on_both!(
    a_replay_reaches_only_its_queue_and_can_die_there_again,
    a_user_who_may_write_only_to_the_default_exchange_replays_with_the_routing_key,
    a_user_who_may_write_only_to_the_default_exchange_never_replays_to_a_namesake_queue,
    a_replay_to_a_missing_queue_is_unroutable_until_the_queue_is_back,
    a_message_from_an_error_queue_has_no_destination_until_it_is_given_one,
    a_message_from_an_alternate_exchange_in_the_topology_is_unroutable,
    a_replay_that_an_alternate_exchange_caught_is_still_for_its_queue_alone,
    a_direct_reply_is_sent_once,
);

fn archiver<DB: TestDb>(w: &World<DB>, queue: &str) -> Archiver<DB> {
    Archiver::new(w.outbox.clone(), Broker::url(&w.url).unwrap(), w.named(queue))
}

async fn until_depth(w: &Rabbit, queue: &str, depth: usize) {
    until(&format!("{queue} has {depth}"), async || w.depth(queue).await == depth).await;
}

/// Binds `q`, `bystander` and the direct dead-letter exchange of `q` with `key`, and sends one
/// message.
async fn send_one<DB: TestDb>(w: &World<DB>, key: &str) {
    w.own(["q", "dlx", "dead", "bystander"]);
    let queue = Queue::new(w.named("q")).with_argument("x-dead-letter-exchange", w.named("dlx"));
    let topology = Topology::new()
        .exchange(Exchange::direct(w.named("dlx")))
        .queue(queue.bind(&w.name, key))
        .queue(Queue::classic(w.named("dead")).bind(w.named("dlx"), key))
        .queue(Queue::classic(w.named("bystander")).bind(&w.name, key));
    Broker::url(&w.url).unwrap().declare(&topology).await.unwrap();
    w.send(&w.name, key, BasicProperties::default().with_message_id("1".into()), "").await;
}

/// Rejects the message in `q` and archives it. Returns the routing key that it had in `q`.
async fn reject_and_archive<DB: TestDb>(w: &World<DB>) -> String {
    until_depth(w, "q", 1).await;
    let got = w.channel.basic_get(w.named("q").into(), Default::default()).await.unwrap().unwrap();
    got.delivery.reject(BasicRejectOptions { requeue: false }).await.unwrap();
    until_depth(w, "dead", 1).await;
    archiver(w, "dead").run_until_empty().await.unwrap();
    let letter = only_letter(w).await;
    let stored = (letter.reason, letter.message.exchange(), letter.message.routing_key());
    assert_eq!(stored, (Reason::Rejected, "", &*w.named("q")));
    got.delivery.routing_key.to_string()
}

async fn only_letter<DB: TestDb>(w: &World<DB>) -> DeadLetter {
    let [letter] = w.dead().await.try_into().unwrap();
    letter
}

async fn replay<DB: TestDb>(w: &World<DB>) {
    assert_eq!(w.outbox.dead_letters().replay(Filter::all()).await.unwrap(), 1);
    w.drained().await;
}

async fn dies_twice_and_is_then_handled<DB: TestDb>(w: &World<DB>, relay_url: &str, key: &str) {
    send_one(w, key).await;
    let _relay = connected(w.builder_at(relay_url)).await;
    for _ in 0..2 {
        assert_eq!(reject_and_archive(w).await, key);
        replay(w).await;
    }
    let (sender, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let consumer =
        Consumer::builder(w.start().await, w.named("q")).start_without_inbox(move |delivery| {
            std::future::ready(sender.send(delivery).map_err(|_| "the test has ended".into()))
        });
    let _consumer = consumer.await.unwrap();
    let delivery = seen.recv().await.unwrap();
    assert_eq!((delivery.exchange(), delivery.routing_key()), (&*w.name, key));
    assert_eq!((delivery.header("x-outbox-queue"), delivery.header("BCC")), (None, None));
    assert_eq!(w.depth("bystander").await, 1);
}

async fn a_replay_reaches_only_its_queue_and_can_die_there_again<DB: TestDb>(w: &World<DB>) {
    // The routing key is another queue's name, which the default exchange would deliver to.
    dies_twice_and_is_then_handled(w, &w.url, &w.named("bystander")).await;
}

async fn a_user_who_may_write_only_to_the_default_exchange_replays_with_the_routing_key<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    let url = w.user_who_may_write("^amq\\.default$").await;
    dies_twice_and_is_then_handled(w, &url, &w.named("key")).await;
}

async fn a_user_who_may_write_only_to_the_default_exchange_never_replays_to_a_namesake_queue<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    send_one(w, &w.named("bystander")).await;
    let _relay = connected(w.builder_at(&w.user_who_may_write("^amq\\.default$").await)).await;
    reject_and_archive(w).await;
    replay(w).await;
    assert_eq!((w.take_ids("q").await, w.depth("bystander").await), (vec!["1".into()], 1));
}

async fn a_replay_to_a_missing_queue_is_unroutable_until_the_queue_is_back<DB: TestDb>(
    w: &World<DB>,
) {
    send_one(w, &w.named("key")).await;
    reject_and_archive(w).await;
    w.remove_queue("q").await;
    for url in [w.user_who_may_write("^amq\\.default$").await, w.url.clone()] {
        let relay = connected(w.builder_at(&url).retry_policy(quick_retries(1))).await;
        replay(w).await;
        assert_eq!(only_letter(w).await.reason, Reason::Unroutable);
        if url == w.url {
            w.queue("q").await;
            replay(w).await;
        }
        relay.shutdown(PATIENCE).await.unwrap();
    }
    assert_eq!(w.take_ids("q").await, ["1"]);
}

async fn a_message_from_an_error_queue_has_no_destination_until_it_is_given_one<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("errors").await;
    w.queue("work").await;
    w.send(&w.name, "errors", BasicProperties::default().with_message_id("1".into()), "").await;
    until_depth(w, "errors", 1).await;
    archiver(w, "errors").run_until_empty().await.unwrap();
    let letter = only_letter(w).await;
    let stored = (letter.reason.as_str(), letter.message.exchange(), letter.message.routing_key());
    assert_eq!(stored, ("archived", "", ""));

    let _relay = w.start().await;
    let letters = w.outbox.dead_letters();
    letters.replay_to(Filter::all(), Some(&*w.name), Some("work")).await.unwrap();
    w.drained().await;
    assert_eq!((w.take_ids("work").await, w.depth("errors").await), (vec!["1".into()], 0));
}

async fn a_message_from_an_alternate_exchange_in_the_topology_is_unroutable<DB: TestDb>(
    w: &World<DB>,
) {
    w.own(["x", "lost"]);
    let topology = Topology::new()
        .exchange(
            Exchange::topic(w.named("x")).with_argument("alternate-exchange", w.named("lost")),
        )
        .exchange(Exchange::fanout(w.named("lost")))
        .queue(Queue::classic(w.named("lost")).bind(w.named("lost"), ""));
    Broker::url(&w.url).unwrap().declare(&topology).await.unwrap();
    w.send(&w.named("x"), "typo", BasicProperties::default(), "").await;
    until_depth(w, "lost", 1).await;
    archiver(w, "lost").with_topology(topology).run_until_empty().await.unwrap();
    let letter = only_letter(w).await;
    let stored = (letter.reason, letter.message.exchange(), letter.message.routing_key());
    assert_eq!(stored, (Reason::Unroutable, &*w.named("x"), "typo"));
}

async fn a_replay_that_an_alternate_exchange_caught_is_still_for_its_queue_alone<DB: TestDb>(
    w: &World<DB>,
) {
    send_one(w, &w.named("key")).await;
    reject_and_archive(w).await;
    // The binding stands in for a policy that gives every exchange an alternate exchange.
    w.queue("all.unrouted").await;
    let _relay = w.start().await;
    replay(w).await;
    let mut only_ours = lapin::types::FieldTable::default();
    only_ours.insert("x-match".into(), text("all-with-x"));
    only_ours.insert("x-outbox-queue".into(), text(&w.named("q")));
    let (queue, exchange) = (w.named("all.unrouted").into(), "lapin-outbox.replay".into());
    w.channel.queue_bind(queue, exchange, "".into(), Default::default(), only_ours).await.unwrap();
    reject_and_archive(w).await;
    replay(w).await;

    until_depth(w, "all.unrouted", 1).await;
    archiver(w, "all.unrouted").run_until_empty().await.unwrap();
    let letter = only_letter(w).await;
    let stored = (letter.reason, letter.message.exchange(), letter.message.routing_key());
    assert_eq!(stored, (Reason::Unroutable, "", &*w.named("q")));
}

/// RabbitMQ 4.2 returns a reply whose requester has gone, as earlier versions return every reply.
async fn a_direct_reply_is_sent_once<DB: TestDb>(w: &World<DB>) {
    let proxy = w.proxy().await;
    let publisher = connected(w.builder_at(&proxy.url).retry_policy(quick_retries(3))).await;
    let reply = Message::new("", "amq.rabbitmq.reply-to.gone", "");
    let outcome = publisher.publish(reply).await.unwrap().wait(PATIENCE).await;
    assert_eq!((outcome, proxy.seen().publishes), (Outcome::Confirmed, 1));
}
