//! The consumer: its retries, its inbox, and faults around it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::FutureExt;
use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use lapin_outbox::{
    Broker, BrokerState, Consumer, ConsumerBuilder, Delivery, Event, Filter, HandlerError, Message,
    Outbox, Reason, ReliablePublisher, RetryPolicy, async_handler,
};
use parking_lot::Mutex;
use sqlx::pool::PoolOptions;

use crate::support::*;

on_both!(
    consuming_resumes_after_the_queue_is_recreated_or_the_connection_cut,
    #[ignore = "starts a broker"]
    consuming_resumes_after_the_broker_restarts,
    twenty_five_failures_outlast_a_quorum_queues_delivery_limit,
    a_message_that_is_never_acked_is_stored_before_the_queue_drops_it,
    a_batch_keeps_each_keys_order_and_charges_only_the_culprit,
    another_producers_messages_are_ordered_by_a_key_taken_from_them,
    a_handler_chooses_the_delay_of_its_retry,
    one_handler_in_one_replica_keeps_the_queues_order_across_keys,
    a_backlog_stays_in_a_quorum_queue_with_nothing_unacked,
    a_backlog_stays_in_an_auto_delete_queue_and_none_is_lost,
    while_the_database_is_down_messages_wait_in_the_queue,
    a_panic_a_hang_and_a_huge_error_are_recorded_clean_and_short,
    the_original_is_acked_only_once_its_copy_is_stored,
    copies_that_arrive_at_once_take_effect_once_and_so_does_what_they_enqueue,
    a_retry_and_a_replay_reach_only_the_queue_that_failed,
    a_retry_keeps_the_message_whole_and_survives_a_restart,
    a_message_with_no_id_is_handled_every_time_and_counted,
    the_inbox_forgets_after_its_period,
    it_pauses_while_everything_fails_and_resumes_by_itself,
    shutdown_finishes_what_it_can_and_gives_the_rest_back,
    bad_settings_are_refused,
);

async fn builder<DB: TestDb>(w: &World<DB>, queue: &str) -> ConsumerBuilder<DB> {
    Consumer::builder(w.start().await, w.named(queue))
}

/// Records each message's body, a number, in `effects`, and then does as `then` says.
async fn recording<DB: TestDb, F>(
    w: &World<DB>,
    builder: ConsumerBuilder<DB>,
    then: impl Fn(Delivery) -> F + Send + Sync + 'static,
) -> Consumer
where
    F: Future<Output = Result<(), HandlerError>> + Send + 'static,
{
    w.sql("CREATE TABLE IF NOT EXISTS effects (n BIGINT)").await;
    let started = builder.start(move |tx, delivery| {
        let then = then(delivery.clone());
        Box::pin(async move {
            DB::run(tx, format!("INSERT INTO effects VALUES ({})", delivery.json::<u32>()?))
                .await?;
            then.await
        })
    });
    started.await.unwrap()
}

async fn effects<DB: TestDb>(w: &World<DB>) -> Vec<i64> {
    w.ints("SELECT n FROM effects ORDER BY n").await
}

async fn until_handled(consumer: &Consumer, messages: u64) {
    until(&format!("{messages} are handled"), async || consumer.health().handled == messages).await;
}

async fn subscribed(consumer: &Consumer) {
    until("it subscribes", async || consumer.health().broker == BrokerState::Connected).await;
}

async fn consuming_resumes_after_the_queue_is_recreated_or_the_connection_cut<DB: TestDb>(
    w: &World<DB>,
) {
    let proxy = w.proxy().await;
    let publisher = connected(w.builder_at(&proxy.url).retry_policy(quick_retries(999))).await;
    let consumer = recording(w, Consumer::builder(publisher, w.named("q")), async |_| Ok(())).await;
    let says =
        |what| matches!(consumer.health().broker, BrokerState::Down(why) if why.contains(what));
    until("it misses the queue", async || says("NOT_FOUND")).await;
    for round in 0..2 {
        w.quorum_queue("q").await;
        w.enqueue(w.messages("q", round * 100..round * 100 + 50)).await;
        until("half is handled", async || w.count("effects").await as usize == round * 100 + 50)
            .await;
        w.enqueue(w.messages("q", round * 100 + 50..round * 100 + 100)).await;
        proxy.cut();
        until("all is handled", async || w.count("effects").await as usize == round * 100 + 100)
            .await;
        w.drained().await;
        w.remove_queue("q").await;
        until("it notices", async || says("NOT_FOUND")).await;
    }
    assert_eq!(effects(w).await, Vec::from_iter(0..200));
}

async fn consuming_resumes_after_the_broker_restarts<DB: TestDb>(w: &World<DB>) {
    let server = Server::new("rabbitmq");
    // The broker closes the channel of a consumer that holds a message for longer than this.
    server.configure("consumer_timeout = 1000\n");
    let w = &w.elsewhere(&w.database_url, &server.start().await).await;
    server.ctl("eval application:set_env(rabbit,channel_tick_interval,500).").await;
    w.queue("q").await;
    let slow = Arc::new(AtomicBool::new(true));
    let consumer = recording(w, builder(w, "q").await, move |_| {
        tokio::time::sleep(ms(if slow.swap(false, SeqCst) { 4000 } else { 0 })).map(Ok)
    });
    let consumer = consumer.await;
    w.enqueue(w.messages("q", 0..1)).await;
    // The message was acked when it was stored, so the slow handler costs no second delivery.
    until_handled(&consumer, 1).await;
    assert_eq!(consumer.health().duplicates, 0);
    server.kill().await;
    w.enqueue(w.messages("q", 1..100)).await;
    server.start().await;
    until_handled(&consumer, 100).await;
    assert_eq!(effects(w).await, Vec::from_iter(0..100));
}

async fn twenty_five_failures_outlast_a_quorum_queues_delivery_limit<DB: TestDb>(w: &World<DB>) {
    w.quorum_queue("q").await;
    let exchange = w.name.clone();
    let builder = builder(w, "q").await.retry_policy(quick_retries(26));
    let consumer = recording(w, builder, move |delivery| {
        assert_eq!((delivery.exchange(), delivery.routing_key()), (&*exchange, "q"));
        let fails = delivery.id() == Some("2") || delivery.attempt() <= 25;
        async move { if fails { Err(format!("try {}", delivery.attempt()).into()) } else { Ok(()) } }
    });
    let consumer = consumer.await;
    w.enqueue(w.messages("q", 1..3)).await;
    until("both end", async || {
        (consumer.health().handled, consumer.health().dead_lettered) == (1, 1)
    })
    .await;
    let dead = &w.dead().await[0];
    assert_eq!((dead.message.id(), dead.reason, dead.attempts), ("2", Reason::HandlerFailed, 26));
    assert_eq!((&*dead.history[0].detail, &*dead.detail), ("try 1", "try 26"));
    assert_eq!((effects(w).await, consumer.health().retried), (vec![1], 50));
}

async fn a_message_that_is_never_acked_is_stored_before_the_queue_drops_it<DB: TestDb>(
    w: &World<DB>,
) {
    w.quorum_queue("q").await;
    let publisher = w.start().await;
    w.enqueue([w.message("q", 1)]).await;
    // Each of these ends in the middle of the handler, more often than the queue would deliver.
    for _ in 0..22 {
        let builder = Consumer::builder(publisher.clone(), w.named("q"));
        let called = Arc::new(AtomicBool::new(false));
        let call = called.clone();
        let consumer = builder.retry_policy(quick_retries(1)).start_without_inbox(move |_| {
            call.store(true, SeqCst);
            std::future::pending()
        });
        let consumer = consumer.await.unwrap();
        until("it comes", async || called.load(SeqCst)).await;
        assert_eq!(consumer.shutdown(ms(300)).await.unwrap().cut_off, 1);
    }
    assert_eq!((w.stats().await.received, w.stats().await.dead), (1, 0));
}

async fn while_the_database_is_down_messages_wait_in_the_queue<DB: TestDb>(w: &World<DB>) {
    w.quorum_queue("q").await;
    w.enqueue(w.messages("q", 0..200)).await;
    w.cli("relay --until-empty").await.ok();
    let proxy = w.proxy().await;
    let publisher = connected(w.builder_at(&proxy.url)).await;
    w.sql("ALTER TABLE outbox_inbox RENAME TO away").await;
    let consumer = recording(w, Consumer::builder(publisher, w.named("q")), async |_| Ok(())).await;
    until("health says so", async || consumer.health().database_error.is_some()).await;
    throughout(ms(3000), "it takes no delivery", async || {
        let health = consumer.health();
        health.retried + health.dead_lettered == 0 && proxy.seen().connections == 1
    })
    .await;
    w.sql("ALTER TABLE away RENAME TO outbox_inbox").await;
    until_handled(&consumer, 200).await;
    until("it is healthy again", async || consumer.health().is_healthy()).await;
    assert_eq!(effects(w).await, Vec::from_iter(0..200));
}

async fn a_panic_a_hang_and_a_huge_error_are_recorded_clean_and_short<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let publisher = w.start().await;
    let mut events = publisher.events();
    let builder = Consumer::builder(publisher, w.named("q")).retry_policy(quick_retries(2));
    let consumer =
        recording(w, builder.handler_timeout(ms(500)), async |delivery| match delivery.body() {
            b"0" => panic!("oops"),
            b"1" => std::future::pending().await,
            b"2" => Err("\0é".repeat(350_000).into()),
            b"3" => Err(HandlerError::permanent("no such card")),
            _ => Ok(()),
        });
    let consumer = consumer.await;
    w.enqueue(w.messages("q", 0..5).into_iter().chain([w.message("q", "not JSON")])).await;
    until("five are dead", async || consumer.health().dead_lettered == 5).await;
    let mut dead = w.dead().await;
    dead.sort_by_key(|letter| letter.message.id().to_owned());
    let seen: Vec<_> =
        dead.iter().map(|letter| (letter.attempts, format!("{:.12}", letter.detail))).collect();
    let expected = [
        (2, "panicked: oo"),
        (2, "no answer wi"),
        (2, " é é é é é é"),
        (1, "no such card"),
        (1, "the body is "),
    ];
    assert_eq!(seen, expected.map(|(attempts, detail)| (attempts, detail.to_owned())));
    assert!(dead[2].detail.len() <= 1024);
    assert_eq!(effects(w).await, [4]);
    while !matches!(events.recv().await.unwrap(), Event::DeadLettered(_)) {}
}

async fn the_original_is_acked_only_once_its_copy_is_stored<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let builder = builder(w, "q").await;
    let consumer = builder.start_without_inbox(async |_| Err(HandlerError::permanent("no")));
    let consumer = consumer.await.unwrap();
    subscribed(&consumer).await;
    w.sql("ALTER TABLE outbox_dead_letters RENAME TO away").await;
    w.send(&w.name, "q", BasicProperties::default(), "1").await;
    until("it cannot store it", async || {
        consumer.health().in_flight == 1 && consumer.health().database_error.is_some()
    })
    .await;
    assert_eq!(consumer.shutdown(ms(300)).await.unwrap().cut_off, 1);
    until("it is back in the queue", async || w.depth("q").await == 1).await;
    assert_eq!(w.count("outbox_messages").await, 0);
}

async fn copies_that_arrive_at_once_take_effect_once_and_so_does_what_they_enqueue<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.queue("next").await;
    let publisher = w.start().await;
    w.enqueue((0..400).map(|n| w.message("q", n / 4).with_ordering_key("together"))).await;
    w.drained().await;
    let mut consumers = Vec::new();
    for _ in 0..2 {
        let (outbox, exchange) = (w.outbox.clone(), w.name.clone());
        let builder = Consumer::builder(publisher.clone(), w.named("q")).prefetch(2);
        let started = builder.start(move |tx, delivery| {
            let next = Message::new(&exchange, "next", "").with_id(delivery.id().unwrap());
            let outbox = outbox.clone();
            Box::pin(async move { Ok(outbox.enqueue(tx, next).await.map(drop)?) })
        });
        consumers.push(started.await.unwrap());
    }
    let sum = |of: fn(&Consumer) -> u64| consumers.iter().map(of).sum::<u64>();
    until("all are seen", async || {
        sum(|one| one.health().handled + one.health().duplicates) == 400
    })
    .await;
    w.drained().await;
    assert_each_once(&w.take_ids("next").await, &numbered(0..100));
}

async fn a_retry_and_a_replay_reach_only_the_queue_that_failed<DB: TestDb>(w: &World<DB>) {
    for queue in ["sound", "broken"] {
        w.queue(queue).await;
        w.bind(queue, &w.name, "both").await;
    }
    let mended = Arc::new(AtomicBool::new(false));
    let is_mended = mended.clone();
    let sound = recording(w, builder(w, "sound").await, async |_| Ok(())).await;
    let builder = builder(w, "broken").await.retry_policy(quick_retries(3));
    let broken = recording(w, builder, move |delivery| {
        let works =
            is_mended.load(SeqCst) && (delivery.routing_key(), delivery.attempt()) == ("both", 1);
        async move { if works { Ok(()) } else { Err("broken".into()) } }
    });
    let broken = broken.await;
    // The default exchange would take this header for more queues.
    let cc = lapin::types::FieldArray::from(vec![text(&w.named("sound"))]);
    w.enqueue([w.message("both", 7).with_header("CC", cc)]).await;
    until("it dies", async || broken.health().dead_lettered == 1).await;
    mended.store(true, SeqCst);
    assert_eq!(w.outbox.dead_letters().replay(Filter::all()).await.unwrap(), 1);
    until_handled(&broken, 1).await;
    w.enqueue([w.message("sound", 8)]).await;
    until_handled(&sound, 2).await;
    assert_eq!((effects(w).await, sound.health().duplicates), (vec![7, 7, 8], 0));
}

async fn a_retry_keeps_the_message_whole_and_survives_a_restart<DB: TestDb>(w: &World<DB>) {
    w.quorum_queue("q").await;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let start = async || {
        let (publisher, seen) = (w.start().await, seen.clone());
        let builder = Consumer::builder(publisher.clone(), w.named("q"));
        let builder = builder.retry_policy(RetryPolicy::ladder([ms(1500)]));
        let started = builder.start_without_inbox(move |delivery: Delivery| {
            seen.lock().push(delivery.clone());
            async move { if delivery.attempt() == 1 { Err("later".into()) } else { Ok(()) } }
        });
        (publisher, started.await.unwrap())
    };
    let (publisher, consumer) = start().await;
    let properties = BasicProperties::default().with_priority(3).with_correlation_id("c".into());
    w.enqueue([w.message("q", 1).with_properties(properties).with_header("h", 1.5)]).await;
    until("it fails", async || consumer.health().retried == 1).await;
    consumer.shutdown(PATIENCE).await.unwrap();
    publisher.shutdown(PATIENCE).await.unwrap();

    let (_publisher, consumer) = start().await;
    until_handled(&consumer, 1).await;
    let [first, second] = &seen.lock().clone()[..] else { panic!("not two attempts") };
    assert_eq!((first.properties(), first.body()), (second.properties(), second.body()));
    assert_eq!(second.last_failure().unwrap().detail, "later");
}

async fn a_message_with_no_id_is_handled_every_time_and_counted<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let consumer = recording(w, builder(w, "q").await, async |_| Ok(())).await;
    let none = BasicProperties::default();
    for properties in [none.clone(), none.clone(), none.with_message_id("".into())] {
        w.send(&w.name, "q", properties, "5").await;
    }
    until_handled(&consumer, 3).await;
    assert_eq!((effects(w).await, consumer.health().without_id), (vec![5; 3], 3));
}

async fn the_inbox_forgets_after_its_period<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let consumer = recording(w, builder(w, "q").await, async |_| Ok(())).await;
    w.enqueue(w.messages("q", 0..3)).await;
    until_handled(&consumer, 3).await;
    let day = 86_400_000;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let expiry = w.ints("SELECT min(expires_at) FROM outbox_inbox").await[0];
    assert_eq!((expiry - now + day / 2) / day, 7);
    w.sql("UPDATE outbox_inbox SET expires_at = 1 WHERE id <> '1'").await;
    until("two are pruned", async || w.count("outbox_inbox").await == 1).await;
    w.enqueue(w.messages("q", 0..3)).await;
    until("all are seen", async || consumer.health().handled + consumer.health().duplicates == 6)
        .await;
    assert_eq!(effects(w).await, [0, 0, 1, 2, 2]);
}

async fn it_pauses_while_everything_fails_and_resumes_by_itself<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let shared = Arc::new((AtomicUsize::new(0), AtomicBool::new(false)));
    let (state, builder) = (shared.clone(), builder(w, "q").await.retry_policy(quick_retries(20)));
    let consumer = recording(w, builder, move |_| {
        state.0.fetch_add(1, SeqCst);
        std::future::ready(if state.1.load(SeqCst) { Ok(()) } else { Err("down".into()) })
    });
    let (consumer, (calls, mended)) = (consumer.await, &*shared);
    w.enqueue(w.messages("q", 0..1000)).await;
    until("it pauses", async || consumer.health().paused).await;
    throughout(ms(2000), "it only probes", async || calls.load(SeqCst) < 100).await;
    mended.store(true, SeqCst);
    until_handled(&consumer, 1000).await;
    assert!(consumer.health().is_healthy() && w.dead().await.is_empty());
}

async fn shutdown_finishes_what_it_can_and_gives_the_rest_back<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let builder = builder(w, "q").await;
    w.enqueue((0..10).map(|n| w.message("q", n).with_ordering_key("in order"))).await;
    w.drained().await;
    let (go, gate) = tokio::sync::watch::channel(false);
    let consumer = builder.concurrency(3).start_without_inbox(move |delivery| {
        let mut gate = gate.clone();
        async move { Ok(gate.wait_for(|open| *open && delivery.id() != Some("0")).await.map(drop)?) }
    });
    let consumer = consumer.await.unwrap();
    until("three run", async || consumer.health().in_flight == 3).await;
    let (report, _) = tokio::join!(biased; consumer.shutdown(ms(1500)), async { go.send(true) });
    let health = consumer.health();
    assert_eq!((report.unwrap().cut_off, health.handled, health.running), (1, 2, false));
    until("the rest is back", async || w.depth("q").await == 8).await;
}

async fn bad_settings_are_refused<DB: TestDb>(w: &World<DB>) {
    let publisher = w.start().await;
    let on = |queue: &str| Consumer::builder(publisher.clone(), queue);
    let cases = [
        (on(""), "queue"),
        (on(&"q".repeat(256)), "queue"),
        (on("q").name("\0"), "name"),
        (on("q").prefetch(0), "prefetch"),
        (on("q").concurrency(0), "concurrency"),
        (on("q").handler_timeout(ms(0)), "handler_timeout"),
        (on("q").retry_policy(quick_retries(0)), "max_attempts"),
    ];
    for (builder, setting) in cases {
        let error = builder.start(|_, _| Box::pin(async { Ok(()) })).await.unwrap_err();
        assert!(error.to_string().contains(setting), "{error}");
    }
}

#[test]
fn a_postgres_that_is_unreachable_costs_no_attempt_and_one_connection_is_enough() {
    run(async |w: &World<sqlx::Postgres>| {
        w.quorum_queue("q").await;
        let proxy = Proxy::tcp(&w.database_url).await;
        let pool = PoolOptions::new().max_connections(1).acquire_timeout(ms(500));
        let outbox = Outbox::new(pool.connect(&proxy.url).await.unwrap());
        let publisher = connected(ReliablePublisher::builder(outbox, Broker::url(&w.url).unwrap()));
        let builder =
            Consumer::builder(publisher.await, w.named("q")).retry_policy(quick_retries(1));
        let consumer = recording(w, builder, async |_| Ok(())).await;
        subscribed(&consumer).await;
        proxy.set(|faults| faults.down = true);
        let _relay = w.start().await;
        w.enqueue(w.messages("q", 0..100)).await;
        until("health says so", async || consumer.health().database_error.is_some()).await;
        throughout(ms(2000), "nothing dies", async || w.stats().await.dead == 0).await;
        proxy.heal();
        until_handled(&consumer, 100).await;
        assert_eq!(effects(w).await, Vec::from_iter(0..100));
    });
}

#[test]
fn postgres_ends_the_statement_of_a_handler_that_ran_out_of_time() {
    run(async |w: &World<sqlx::Postgres>| {
        w.queue("q").await;
        let builder = builder(w, "q").await.handler_timeout(ms(300)).retry_policy(quick_retries(2));
        let consumer = builder.start(|tx, delivery| {
            let sql = if delivery.attempt() == 1 { "SELECT pg_sleep(999)" } else { "SELECT 1" };
            Box::pin(async move { Ok(sqlx::query(sql).execute(tx).await.map(drop)?) })
        });
        let consumer = consumer.await.unwrap();
        w.enqueue([w.message("q", 1)]).await;
        until_handled(&consumer, 1).await;
    });
}

#[test]
fn on_sqlite_a_handler_that_publishes_is_told_to_enqueue() {
    run(async |w: &World<sqlx::Sqlite>| {
        w.queue("q").await;
        let publisher = w.start().await;
        let builder =
            Consumer::builder(publisher.clone(), w.named("q")).retry_policy(quick_retries(1));
        let consumer = recording(w, builder, move |_| {
            let publisher = publisher.clone();
            async move { Ok(publisher.publish(Message::new("", "", "")).await.map(drop)?) }
        });
        let consumer = consumer.await;
        w.enqueue([w.message("q", 1)]).await;
        until("it dies", async || consumer.health().dead_lettered == 1).await;
        assert!(w.dead().await[0].detail.contains("`enqueue` in the transaction"));
    });
}

/// Fills the queue with the numbers below `count`, in order. `key` gives each its ordering key.
async fn fill<DB: TestDb>(w: &World<DB>, count: usize, key: impl Fn(usize) -> Option<String>) {
    w.queue("q").await;
    send_numbers(w, count, key).await;
}

async fn send_numbers<DB: TestDb>(
    w: &World<DB>,
    count: usize,
    key: impl Fn(usize) -> Option<String>,
) {
    for n in 0..count {
        let headers = key(n).map(|key| ("x-outbox-ordering-key".into(), text(&key)));
        let headers = std::collections::BTreeMap::from_iter(headers).into();
        let properties = BasicProperties::default().with_message_id(n.to_string().into());
        w.send(&w.name, "q", properties.with_headers(headers), &n.to_string()).await;
    }
    until("the queue is full", async || w.depth("q").await == count).await;
}

/// A consumer with no publisher, which writes to `effects` in the order of its calls.
async fn alone<DB: TestDb>(w: &World<DB>) -> ConsumerBuilder<DB> {
    let turn = if DB::POSTGRES { "BIGSERIAL" } else { "INTEGER PRIMARY KEY" };
    w.sql(format!("CREATE TABLE effects (turn {turn}, n BIGINT)")).await;
    ConsumerBuilder::new(w.outbox.clone(), Broker::url(&w.url).unwrap(), w.named("q"))
}

async fn record<DB: TestDb>(
    tx: &mut DB::Connection,
    delivery: &Delivery,
) -> Result<(), HandlerError> {
    Ok(DB::run(tx, format!("INSERT INTO effects (n) VALUES ({})", delivery.json::<u32>()?)).await?)
}

/// Asserts that the effects with one remainder by `keys` ascend, and returns how many there are.
async fn ascending<DB: TestDb>(w: &World<DB>, keys: i64) -> usize {
    let effects = w.ints("SELECT n FROM effects ORDER BY turn").await;
    for key in 0..keys {
        assert!(effects.iter().filter(|n| *n % keys == key).is_sorted(), "{effects:?}");
    }
    effects.len()
}

async fn a_batch_keeps_each_keys_order_and_charges_only_the_culprit<DB: TestDb>(w: &World<DB>) {
    fill(w, 600, |n| Some((n % 10).to_string())).await;
    let largest = Arc::new(AtomicUsize::new(0));
    let (builder, sizes) = (alone(w).await.batch_size(50), largest.clone());
    let consumer = builder.retry_policy(quick_retries(2)).start_batch(move |tx, deliveries| {
        sizes.fetch_max(deliveries.len(), SeqCst);
        Box::pin(async move {
            for delivery in deliveries {
                record::<DB>(tx, delivery).await?;
                assert_eq!(delivery.attempt() > 1, delivery.last_failure().is_some());
                if delivery.id() == Some("303") || delivery.attempt() > 1 {
                    return Err("the culprit".into());
                }
            }
            Ok(())
        })
    });
    let consumer = consumer.await.unwrap();
    until("all else is done", async || {
        (consumer.health().handled, consumer.health().dead_lettered) == (570, 1)
    })
    .await;
    assert_eq!((ascending(w, 10).await, consumer.health().retried), (570, 1));
    assert_eq!((w.dead().await[0].message.id(), w.stats().await.received), ("303", 29));
    assert!((2..=50).contains(&largest.load(SeqCst)));
}

async fn another_producers_messages_are_ordered_by_a_key_taken_from_them<DB: TestDb>(
    w: &World<DB>,
) {
    fill(w, 201, |_| None).await;
    let builder = alone(w).await.retry_policy(quick_retries(2)).ordering_key_from(|delivery| {
        let number = delivery.json::<usize>().unwrap();
        assert!(number < 200, "no key");
        // Empty, short, and far longer than a stored key.
        Some("k".repeat(number % 3 * 200))
    });
    let consumer = builder.start(|tx, delivery| {
        Box::pin(async move {
            if delivery.attempt() == 1 && delivery.json::<u32>()? % 7 == 0 {
                return Err("later".into());
            }
            assert!(delivery.ordering_key().is_some() && delivery.reference().is_none());
            record::<DB>(tx, delivery).await
        })
    });
    let consumer = consumer.await.unwrap();
    until_handled(&consumer, 200).await;
    assert_eq!(ascending(w, 3).await, 200);
    assert!(w.dead().await[0].detail.contains("`ordering_key_from` panicked: no key"));
}

async fn a_handler_chooses_the_delay_of_its_retry<DB: TestDb>(w: &World<DB>) {
    fill(w, 1, |_| None).await;
    let builder =
        alone(w).await.retry_policy(RetryPolicy::ladder([PATIENCE * 99]).with_max_attempts(3));
    let consumer =
        builder.start(|_, _| Box::pin(async { Err(HandlerError::retry_after(ms(1), "busy")) }));
    let consumer = consumer.await.unwrap();
    until("its attempts are spent", async || consumer.health().dead_lettered == 1).await;
    assert_eq!(w.dead().await[0].attempts, 3);
}

async fn one_handler_in_one_replica_keeps_the_queues_order_across_keys<DB: TestDb>(w: &World<DB>) {
    fill(w, 700, |n| (n % 3 > 0).then(|| (n * 7 % 40).to_string())).await;
    let consumer = alone(w).await.concurrency(1).start(async_handler(record::<DB>)).await.unwrap();
    until_handled(&consumer, 700).await;
    assert_eq!(ascending(w, 1).await, 700);
}

async fn a_backlog_stays_in_a_quorum_queue_with_nothing_unacked<DB: TestDb>(w: &World<DB>) {
    w.quorum_queue("q").await;
    rest_and_resume(w, 0).await;
}

async fn a_backlog_stays_in_an_auto_delete_queue_and_none_is_lost<DB: TestDb>(w: &World<DB>) {
    let options = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
    w.channel.queue_declare(w.named("q").into(), options, Default::default()).await.unwrap();
    w.own(["q"]);
    w.bind("q", &w.name, "q").await;
    rest_and_resume(w, 512).await;
}

async fn rest_and_resume<DB: TestDb>(w: &World<DB>, unacked: usize) {
    send_numbers(w, 8000, |_| None).await;
    let (open, gate) = tokio::sync::watch::channel(false);
    let consumer = alone(w).await.start_batch(move |_, _| {
        let is_open = *gate.borrow();
        Box::pin(tokio::time::sleep(ms(if is_open { 0 } else { 100 })).map(move |()| {
            if is_open { Ok(()) } else { Err(HandlerError::retry_after(ms(0), "closed")) }
        }))
    });
    let consumer = consumer.await.unwrap();
    let is_resting = async || {
        let (stored, queued) = (w.stats().await.received as usize, w.depth("q").await);
        stored > 0 && stored + unacked + queued == 8000 && queued > 3000
    };
    until("the reader rests", is_resting).await;
    throughout(ms(500), "it takes no more", async || w.depth("q").await > 3000).await;
    open.send_replace(true);
    until_handled(&consumer, 8000).await;
}
