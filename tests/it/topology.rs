//! Topologies and their nets, and archiving what the nets catch.

use std::assert_matches;

use futures_util::StreamExt;
use lapin::BasicProperties;
use lapin::options::BasicRejectOptions;
use lapin::types::{AMQPValue, FieldArray};
use lapin_outbox::{
    Archiver, Broker, BrokerState, Consumer, Error, Exchange, Filter, Message, Outcome, Queue,
    Reason, Topology,
};

use crate::support::*;

on_both!(
    it_is_declared_on_every_connect,
    a_clash_is_named_and_loses_nothing,
    a_clash_stops_neither_other_publishing_nor_other_consumers_and_is_retried,
    a_default_queue_outlasts_a_consumer_that_keeps_crashing,
    a_queue_that_was_declared_with_no_delivery_limit_argument_does_not_clash,
    an_alternate_exchange_takes_a_message_before_a_return_does,
    an_alternate_exchange_that_routes_nowhere_still_returns_it,
    rejected_expired_and_overflowing_messages_are_archived_and_replayed_to_their_queue,
    a_length_limit_nacks_and_drops_nothing,
    a_delay_queue_hands_its_messages_on_after_its_delay,
    a_malformed_x_death_is_archived_too,
    a_user_who_may_only_read_the_queue_can_archive_it,
    the_archiver_acks_nothing_that_it_could_not_store,
);

fn broker<DB: TestDb>(w: &World<DB>) -> Broker {
    Broker::url(&w.url).unwrap()
}

fn archiver<DB: TestDb>(w: &World<DB>, queue: &str) -> Archiver<DB> {
    Archiver::new(w.outbox.clone(), broker(w), w.named(queue))
}

async fn until_depth(w: &Rabbit, queue: &str, depth: usize) {
    until(&format!("{queue} has {depth}"), async || w.depth(queue).await == depth).await;
}

async fn it_is_declared_on_every_connect<DB: TestDb>(w: &World<DB>) {
    w.own(["x", "q"]);
    let topology = Topology::new()
        .queue(Queue::new(w.named("q")).bind_headers(w.named("x"), [("kind", "wanted")]))
        .exchange(Exchange::new(w.named("x"), "headers").bind(&w.name, "in"));
    let proxy = w.proxy().await;
    let publisher = connected(w.builder_at(&proxy.url).topology(topology.clone())).await;
    for id in ["before", "after"] {
        w.enqueue([w.message("in", id).with_header("kind", "wanted")]).await;
        w.drained().await;
        assert_eq!(w.take_ids("q").await, [id]);
        w.remove_queue("q").await;
        proxy.cut();
    }
    publisher.shutdown(PATIENCE).await.unwrap();
    w.remove_queue("q").await;
    let consumer = Consumer::builder(w.start().await, w.named("q")).topology(topology);
    let consumer = consumer.start_without_inbox(async |_| Ok(())).await.unwrap();
    until("the consumer has made its queue", async || consumer.health().is_healthy()).await;

    let long = Topology::new().queue(Queue::new("q").with_argument("x".repeat(256), 1));
    assert_matches!(w.builder().topology(long).start().await, Err(Error::Config(_)));
}

async fn a_clash_is_named_and_loses_nothing<DB: TestDb>(w: &World<DB>) {
    w.short_queue("q", 5).await;
    w.send(&w.name, "q", BasicProperties::default().with_message_id("old".into()), "").await;
    let queue = Queue::classic(w.named("q")).with_max_length(9).bind(&w.name, "q");
    let topology = Topology::new().queue(queue);
    let names_it = |why: &str| why.contains(&w.named("q")) && why.contains("x-max-length");
    let refused = broker(w).declare(&topology).await.unwrap_err();
    assert!(matches!(refused, Error::TopologyRefused { .. }) && names_it(&refused.to_string()));

    let builder = w.builder().topology(topology).retry_policy(quick_retries(1));
    let publisher = builder.start().await.unwrap();
    let receipt = publisher.publish(w.message("q", "new")).await.unwrap();
    let is_named = async || publisher.health().undeclared.iter().any(|why| names_it(why));
    until("health names it", is_named).await;
    assert_eq!(w.take_ids("q").await, ["old"]);
    w.remove_queue("q").await;
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    assert_eq!(w.take_ids("q").await, ["new"]);
}

async fn an_alternate_exchange_takes_a_message_before_a_return_does<DB: TestDb>(w: &World<DB>) {
    w.own(["x", "x.unrouted"]);
    let topology =
        Topology::new().exchange(Exchange::topic(w.named("x")).with_alternate_exchange());
    let publisher = connected(w.builder().topology(topology)).await;
    let receipt = publisher.publish(Message::new(w.named("x"), "key", "").with_id("1")).await;
    assert_eq!(receipt.unwrap().wait(PATIENCE).await, Outcome::Confirmed);

    let archived = w.cli(&format!("archive --until-empty --queue {}", w.named("x.unrouted"))).await;
    assert_eq!((archived.ok(), w.depth("x.unrouted").await), ("archived 1 message\n".into(), 0));
    let letter = &w.dead().await[0];
    assert_eq!((letter.reason, letter.message.exchange()), (Reason::Unroutable, &*w.named("x")));
    w.queue("q").await;
    w.bind("q", &w.named("x"), "key").await;
    w.outbox.dead_letters().replay(Filter::all()).await.unwrap();
    w.drained().await;
    assert_eq!(w.take_ids("q").await, ["1"]);
    w.cli("archive --until-empty --queue no.such.queue").await.fails(1, "NOT_FOUND");
}

async fn an_alternate_exchange_that_routes_nowhere_still_returns_it<DB: TestDb>(w: &World<DB>) {
    w.own(["x"]);
    let exchange = Exchange::topic(w.named("x")).with_argument("alternate-exchange", &w.name);
    let builder = w.builder().topology(Topology::new().exchange(exchange));
    let publisher = connected(builder.retry_policy(quick_retries(1))).await;
    let receipt = publisher.publish(Message::new(w.named("x"), "key", "")).await.unwrap();
    let outcome = receipt.wait(PATIENCE).await;
    assert_matches!(outcome, Outcome::Dead(letter) if letter.reason == Reason::Unroutable);
}

async fn rejected_expired_and_overflowing_messages_are_archived_and_replayed_to_their_queue<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    w.own(["q", "q.dead", "short", "short.dead"]);
    w.queue("bystander").await;
    w.bind("bystander", &w.name, "#").await;
    let short = Queue::classic(w.named("short")).with_argument("x-max-length", 1);
    let topology = Topology::new()
        .queue(Queue::new(w.named("q")).bind(&w.name, "q").with_dead_letter_queue())
        .queue(short.bind(&w.name, "short").with_dead_letter_queue());
    let _publisher = connected(w.builder().topology(topology)).await;
    let archivers = [archiver(w, "q.dead"), archiver(w, "short.dead")];
    let until_dead = |count| until("it is archived", async move || w.stats().await.dead == count);
    let script = async {
        let brief = BasicProperties::default().with_expiration("1".into());
        w.enqueue([w.message("q", "expired").with_properties(brief)]).await;
        until_dead(1).await;

        w.enqueue([w.message("q", "rejected")]).await;
        let (options, arguments) = Default::default();
        let consumer = w.channel.basic_consume(w.named("q").into(), "c".into(), options, arguments);
        let delivery = consumer.await.unwrap().next().await.unwrap().unwrap();
        delivery.reject(BasicRejectOptions { requeue: false }).await.unwrap();
        w.channel.basic_cancel("c".into(), Default::default()).await.unwrap();
        until_dead(2).await;

        w.enqueue(["pushed out", "kept"].map(|id| w.message("short", id).with_ordering_key("k")))
            .await;
        until_dead(3).await;
    };
    let script = futures_util::FutureExt::shared(script);
    let (first, second) =
        tokio::join!(archivers[0].run_until(script.clone()), archivers[1].run_until(script));
    first.and(second).unwrap();

    let dead = w.dead().await;
    let seen: Vec<_> =
        dead.iter().map(|one| (one.message.id(), one.reason, one.message.routing_key())).collect();
    let (q, short) = (&*w.named("q"), &*w.named("short"));
    let expected = [
        ("expired", Reason::Expired, q),
        ("rejected", Reason::Rejected, q),
        ("pushed out", Reason::Maxlen, short),
    ];
    assert_eq!(seen, expected);
    assert_eq!(w.take_ids("short").await, ["kept"]);
    w.outbox.dead_letters().replay(Filter::all()).await.unwrap();
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &["expired".into(), "rejected".into()]);
    assert_eq!(
        (w.take_ids("short").await, w.depth("bystander").await),
        (vec!["pushed out".into()], 3)
    );
}

async fn a_length_limit_nacks_and_drops_nothing<DB: TestDb>(w: &World<DB>) {
    w.own(["q"]);
    let queue = Queue::classic(w.named("q")).bind(&w.name, "q").with_max_length(3);
    let builder = w.builder().topology(Topology::new().queue(queue));
    let _publisher = connected(builder.retry_policy(quick_retries(9999))).await;
    w.enqueue(w.messages("q", 0..10)).await;
    until("seven are nacked", async || {
        (w.stats().await.retrying, w.stats().await.pending) == (7, 7)
    })
    .await;
    let mut arrived = Vec::new();
    until("all arrive", async || {
        arrived.extend(w.poll_ids("q").await);
        arrived.len() >= 10
    })
    .await;
    assert_each_once(&arrived, &numbered(0..10));
}

async fn a_delay_queue_hands_its_messages_on_after_its_delay<DB: TestDb>(w: &World<DB>) {
    w.own(["q", "q.delay.300ms", "q.delay.3600000ms"]);
    let queue = Queue::new(w.named("q")).with_delay_queues([ms(3_600_000), ms(300)]);
    let _publisher = connected(w.builder().topology(Topology::new().queue(queue))).await;
    let began = std::time::Instant::now();
    let via = |queue: &str| Message::new("", w.named(queue), "").with_id(queue);
    w.enqueue([via("q.delay.3600000ms"), via("q.delay.300ms")]).await;
    until_depth(w, "q", 1).await;
    assert!(began.elapsed() >= ms(300));
    assert_eq!(w.take_ids("q").await, ["q.delay.300ms"]);
}

async fn a_malformed_x_death_is_archived_too<DB: TestDb>(w: &World<DB>) {
    w.queue("dead").await;
    let record = |fields| AMQPValue::from(lapin_outbox::HeaderValue::try_from(fields).unwrap());
    let deaths = [
        text("nonsense"),
        FieldArray::default().into(),
        record(serde_json::json!([{"queue": "q".repeat(300), "reason": "rejected"}])),
        record(
            serde_json::json!([{"queue": "work", "reason": 5, "time": "now", "routing-keys": 1}]),
        ),
    ];
    let mut sent = 0;
    for death in deaths {
        let headers = std::collections::BTreeMap::from([("x-death".into(), death)]);
        w.send(&w.name, "dead", BasicProperties::default().with_headers(headers.into()), "kept")
            .await;
        sent += 1;
    }
    until_depth(w, "dead", sent).await;
    archiver(w, "dead").run_until_empty().await.unwrap();
    let dead = w.dead().await;
    assert!(
        dead.iter()
            .all(|letter| letter.message.body() == b"kept" && letter.reason == Reason::Other)
    );
    let keys: Vec<_> = dead.iter().map(|letter| letter.message.routing_key()).collect();
    assert_eq!(keys, ["", "", "", "work"]);
}

async fn the_archiver_acks_nothing_that_it_could_not_store<DB: TestDb>(w: &World<DB>) {
    w.quorum_queue("dead").await;
    w.enqueue(w.messages("dead", 0..2000)).await;
    w.cli("relay --until-empty").await.ok();
    let archiver = archiver(w, "dead");
    w.sql("CREATE UNIQUE INDEX only_one ON outbox_dead_letters (reason)").await;
    archiver.run_until_empty().await.unwrap_err();
    until("the rest is back", async || w.depth("dead").await + w.dead().await.len() == 2000).await;
    w.sql("DROP INDEX only_one").await;
    archiver.run_until_empty().await.unwrap();
    let ids: Vec<_> = w.dead().await.iter().map(|letter| letter.message.id().to_owned()).collect();
    assert_each_once(&ids, &numbered(0..2000));
    assert_eq!((archiver.archived(), w.depth("dead").await, w.stats().await.pending), (2000, 0, 0));
}

async fn a_clash_stops_neither_other_publishing_nor_other_consumers_and_is_retried<DB: TestDb>(
    w: &World<DB>,
) {
    w.own(["x", "odd", "sound"]);
    w.short_queue("q", 5).await;
    let topology = Topology::new()
        .exchange(Exchange::new(w.named("odd"), "no-such-type"))
        .exchange(Exchange::topic(w.named("x")))
        .queue(Queue::classic(w.named("q")).with_max_length(9).bind(&w.name, "new"))
        .queue(Queue::new(w.named("sound")).bind(w.named("x"), "#"));
    let publisher =
        connected(w.builder().topology(topology).retry_policy(quick_retries(9999))).await;
    let start = |queue| {
        Consumer::builder(publisher.clone(), w.named(queue)).start_without_inbox(async |_| Ok(()))
    };
    let (sound, clashing) = (start("sound").await.unwrap(), start("q").await.unwrap());
    w.enqueue([Message::new(w.named("x"), "key", "")]).await;
    until("the other queue is consumed", async || sound.health().handled == 1).await;
    let names_it = |state| matches!(state, BrokerState::Down(why) if why.contains("x-max-length"));
    until("its own consumer says why", async || names_it(clashing.health().broker)).await;
    clashing.shutdown(PATIENCE).await.unwrap();
    sound.shutdown(PATIENCE).await.unwrap();

    w.remove_queue("q").await;
    let receipt = publisher.publish(w.message("new", 1)).await.unwrap();
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    assert_eq!(w.take_ids("q").await, ["1"]);
}

#[test]
#[ignore = "starts a cluster"]
fn a_classic_queue_whose_node_is_down_stops_nothing_else() {
    run(async |w: &World<sqlx::Sqlite>| {
        let mut nodes = [(); 3].map(|()| Server::new("rabbitmq"));
        let url = nodes[0].start().await;
        let (first, first_name) = (nodes[0].dir.clone(), nodes[0].node());
        for node in &mut nodes[1..] {
            node.cluster = Some(first.clone());
            node.start().await;
            for step in ["stop_app", &format!("join_cluster {first_name}"), "start_app"] {
                node.ctl(step).await;
            }
        }
        let stranded = Topology::new().queue(Queue::classic(w.named("stranded")));
        Broker::url(nodes[2].start().await).unwrap().declare(&stranded).await.unwrap();
        nodes[2].stop().await;

        let w = &w.elsewhere(&w.database_url, &url).await;
        let topology = stranded.queue(Queue::classic(w.named("q")).bind(&w.name, "q"));
        let publisher = connected(w.builder().topology(topology)).await;
        let receipt = publisher.publish(w.message("q", 1)).await.unwrap();
        assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    });
}

async fn a_default_queue_outlasts_a_consumer_that_keeps_crashing<DB: TestDb>(w: &World<DB>) {
    w.own(["q"]);
    broker(w).declare(&Topology::new().queue(Queue::new(w.named("q")))).await.unwrap();
    w.send("", &w.named("q"), BasicProperties::default(), "").await;
    let connection = lapin::Connection::connect(&w.url, Default::default()).await.unwrap();
    for crashes in 0..25 {
        let channel = connection.create_channel().await.unwrap();
        let get = async || channel.basic_get(w.named("q").into(), Default::default()).await;
        until(&format!("it comes after {crashes} crashes"), async || {
            get().await.unwrap().is_some()
        })
        .await;
        channel.close(200, "crashed".into()).await.unwrap();
    }
}

async fn a_queue_that_was_declared_with_no_delivery_limit_argument_does_not_clash<DB: TestDb>(
    w: &World<DB>,
) {
    w.quorum_queue("q").await;
    let queue = Queue::new(w.named("q")).bind(&w.name, "new");
    let topology = Topology::new().queue(queue.clone());
    broker(w).declare(&topology).await.unwrap();
    let _publisher = connected(w.builder().topology(topology)).await;
    w.enqueue([w.message("new", 1)]).await;
    until_depth(w, "q", 1).await;

    let chosen = Topology::new().queue(queue.with_argument("x-delivery-limit", 5));
    assert_matches!(broker(w).declare(&chosen).await, Err(Error::TopologyRefused { .. }));
}

async fn a_user_who_may_only_read_the_queue_can_archive_it<DB: TestDb>(w: &World<DB>) {
    w.quorum_queue("dead").await;
    w.send(&w.name, "dead", BasicProperties::default(), "").await;
    until_depth(w, "dead", 1).await;
    let url = w.user_who_may_write("").await;
    let vhost = url.parse::<lapin::uri::AMQPUri>().unwrap().vhost.replace('/', "%2f");
    let read_only = serde_json::json!({"configure": "", "write": "", "read": w.named("dead")});
    w.manage("PUT", &format!("permissions/{vhost}/{}", w.name), read_only).await;
    let archiver = Archiver::new(w.outbox.clone(), Broker::url(url).unwrap(), w.named("dead"));
    archiver.run_until_empty().await.unwrap();
    assert_eq!(archiver.archived(), 1);
}
