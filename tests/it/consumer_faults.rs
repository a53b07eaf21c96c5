//! A message that crashes, fails or is huge costs the consumer that message, and no other.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use lapin_outbox::{Consumer, Filter, HandlerError, Message, RetryPolicy};

use crate::support::*;

on_both!(in run_with_replicas:
    a_message_that_crashes_the_process_is_the_only_dead_letter_of_a_classic_queue,
    a_message_that_crashes_the_process_is_the_only_dead_letter_of_a_quorum_queue,
    a_message_that_crashes_the_process_is_the_only_dead_letter_of_a_stream,
    #[ignore = "slow"]
    sixty_bodies_of_16_mib_take_under_512_mib,
);

on_both!(
    a_good_message_passes_120_that_keep_failing,
    two_replicas_never_pause_when_every_second_message_fails_once,
    a_dependency_that_is_wholly_down_sees_few_calls_and_costs_no_message,
    a_message_whose_headers_fill_the_frame_is_retried_and_replayed,
    a_user_who_may_only_read_the_queue_can_retry_and_replay,
    a_handlers_dead_letter_is_found_by_its_first_destination_and_by_its_queue,
);

async fn outlast_a_crashing_message<DB: TestDb>(w: &World<DB>, kind: &str) {
    w.queue_of_kind("q", kind).await;
    w.create_records().await;
    let _relay = w.start().await;
    let crashing = w.message("q", "crashing").with_header(CRASHES, true);
    w.enqueue([w.messages("q", 0..10), vec![crashing], w.messages("q", 10..100)].concat()).await;
    w.drained().await;

    let mut crashes = 0;
    loop {
        let mut replica = w.spawn_replica("q");
        let is_done = async || w.count("effects").await >= 100 && w.stats().await.dead > 0;
        until("it crashes or is done", async || {
            replica.try_wait().unwrap().is_some() || is_done().await
        })
        .await;
        let Some(exit) = replica.try_wait().unwrap() else { break };
        assert_eq!(exit.code(), None, "the replica ended without crashing");
        crashes += 1;
        // The first crash does not say which message is to blame. Then it has three attempts.
        assert!(crashes <= 6, "{crashes} crashes, and {:?} are dead", w.dead_ids().await);
    }
    assert_eq!(w.dead_ids().await, ["crashing"]);
    assert_each_once(&w.effects().await, &numbered(0..100));
    assert!(crashes >= 3, "it was given up after {crashes} crashes");
}

async fn a_message_that_crashes_the_process_is_the_only_dead_letter_of_a_classic_queue<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    outlast_a_crashing_message(w, "classic").await;
}

async fn a_message_that_crashes_the_process_is_the_only_dead_letter_of_a_quorum_queue<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    outlast_a_crashing_message(w, "quorum").await;
}

async fn a_message_that_crashes_the_process_is_the_only_dead_letter_of_a_stream<DB: TestDb>(
    w: &World<DB>,
) {
    outlast_a_crashing_message(w, "stream").await;
}

async fn sixty_bodies_of_16_mib_take_under_512_mib<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.create_records().await;
    let body = "x".repeat(16 << 20);
    // The handlers are far slower than the broker, so only a bound stops the consumer from reading.
    // On SQLite they take turns.
    let mut headers = FieldTable::default();
    headers.insert(TAKES.into(), AMQPValue::LongLongInt(if DB::POSTGRES { 4000 } else { 500 }));
    for id in numbered(0..60) {
        let properties = BasicProperties::default().with_message_id(id.into());
        w.send(&w.name, "q", properties.with_headers(headers.clone()), &body).await;
    }
    w.until_depth("q", 60).await;
    let replica = w.spawn_replica("q");
    let peak = || process_status(replica.id().unwrap(), "VmHWM") / 1024;
    within(PATIENCE * 8, "all are handled", async || w.count("effects").await == 60).await;
    println!("it took {} MiB", peak());
    assert!((1..512).contains(&peak()), "it took {} MiB", peak());
}

async fn a_good_message_passes_120_that_keep_failing<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.create_records().await;
    w.send_ids("q", 0..120).await;
    w.send_ids("q", ["good"]).await;
    let builder = w.consumer("q").await.retry_policy(RetryPolicy::default());
    let consumer = Recorder::start(builder, async |delivery| {
        if delivery.id() == Some("good") { Ok(()) } else { Err("never".into()) }
    });
    let consumer = consumer.await;
    w.until_effects(1).await;
    assert_eq!(w.effects().await, ["good"]);
    let calls = consumer.calls().len();
    assert!(calls < 3 * 120, "it waited behind {calls} calls");
}

async fn two_replicas_never_pause_when_every_second_message_fails_once<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.create_records().await;
    let replica = async || Recorder::start(w.consumer("q").await, obey_headers).await;
    let replicas = [replica().await, replica().await];
    w.enqueue((0..600_i64).map(|n| w.message("q", n).with_header(FAILS, n % 2))).await;
    until("all are handled", async || {
        assert!(replicas.iter().all(|replica| !replica.health().paused), "a replica has paused");
        w.count("effects").await >= 600
    })
    .await;
    assert_each_once(&w.effects().await, &numbered(0..600));
    let calls = replicas.each_ref().map(|replica| replica.calls().len());
    assert_eq!(calls[0] + calls[1], 900);
    // SQLite has one writer, so one replica may get every turn.
    assert!(!DB::POSTGRES || !calls.contains(&0), "one replica did all the work");
}

async fn a_dependency_that_is_wholly_down_sees_few_calls_and_costs_no_message<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.create_records().await;
    w.send_ids("q", 0..1000).await;
    let builder = w.consumer("q").await.retry_policy(RetryPolicy::default());
    let consumer = Recorder::broken(builder, |_| Some("down".into())).await;
    until("it pauses", async || consumer.health().paused).await;
    // A slow machine only makes fewer calls in the time.
    let (before, began) = (consumer.calls().len(), std::time::Instant::now());
    throughout(ms(3000), "it only probes", async || {
        (consumer.calls().len() - before) as f64 <= 30.0 + 20.0 * began.elapsed().as_secs_f64()
    })
    .await;
    consumer.mend();
    w.until_effects(1000).await;
    assert_each_once(&w.effects().await, &numbered(0..1000));
}

/// Has `message` fail for now, then for good, and then replays it, which fails once more and works.
/// The consumer connects to `amqp_url`.
async fn retry_and_replay<DB: TestDb>(w: &World<DB>, amqp_url: &str, message: Message) -> Recorder {
    w.create_records().await;
    w.enqueue([message.with_header(FAILS, 1_i64)]).await;
    w.cli("relay --until-empty").await.ok();
    let builder = Consumer::builder(connected(w.builder_at(amqp_url)).await, w.named("q"));
    let builder = builder.retry_policy(quick_retries(5));
    let consumer = Recorder::broken(builder, |_| Some(HandlerError::permanent("no"))).await;
    w.until_dead(1).await;
    let letter = &w.dead().await[0];
    assert_eq!((letter.reason.as_str(), letter.attempts), ("handler_failed", 2), "{letter:?}");
    consumer.mend();
    assert_eq!(w.outbox.dead_letters().replay(Filter::all()).await.unwrap(), 1);
    w.until_effects(1).await;
    let attempts: Vec<_> = consumer.calls().iter().map(|call| call.attempt()).collect();
    assert_eq!(attempts, [1, 2, 1, 2]);
    consumer
}

async fn a_message_whose_headers_fill_the_frame_is_retried_and_replayed<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let large = "x".repeat(130_900);
    let message = w.message("q", 1).with_header("large", large.clone());
    let consumer = retry_and_replay(w, &w.url, message).await;
    assert!(consumer.calls().iter().all(|call| call.header("large") == Some(&text(&large))));
}

async fn a_user_who_may_only_read_the_queue_can_retry_and_replay<DB: TestDb>(w: &World<DB>) {
    w.quorum_queue("q").await;
    let url = w.user_who_may_read("q").await;
    let consumer = retry_and_replay(w, &url, w.message("q", 1)).await;
    until("it is healthy", async || consumer.health().is_healthy()).await;
}

#[test]
fn health_gives_the_concurrency_that_the_pool_allows() {
    run(async |w: &World<sqlx::Postgres>| {
        w.create_records().await;
        assert_eq!(w.outbox.pool().options().get_max_connections(), 10);
        for (wanted, allowed, limited) in [(32, 9, true), (4, 4, false)] {
            let queue = wanted.to_string();
            w.queue(&queue).await;
            w.send_ids(&queue, 0..40).await;
            let builder = w.consumer(&queue).await.concurrency(wanted);
            let consumer = Recorder::start(builder, |_| std::future::pending()).await;
            until("the handlers run", async || consumer.calls().len() == allowed).await;
            let health = format!("{:?}", consumer.health());
            let fields: Vec<_> = health.split([',', '{', '}']).map(str::trim).collect();
            for field in [format!("concurrency: {allowed}"), format!("limited_by_pool: {limited}")]
            {
                assert!(fields.contains(&&*field), "{field} is not in {health}");
            }
            consumer.shutdown(ms(100)).await.unwrap();
        }
    });
}

async fn a_handlers_dead_letter_is_found_by_its_first_destination_and_by_its_queue<DB: TestDb>(
    w: &World<DB>,
) {
    w.create_records().await;
    let mut consumers = Vec::new();
    for queue in ["billing", "shipping"] {
        w.queue(queue).await;
        w.bind(queue, &w.name, "placed").await;
        let builder = w.consumer(queue).await;
        consumers.push(Recorder::broken(builder, |_| Some(HandlerError::permanent("no"))).await);
    }
    w.enqueue([w.message("placed", 1)]).await;
    w.until_dead(2).await;
    consumers.iter().for_each(Recorder::mend);
    let calls = || consumers.iter().map(|one| one.calls().len()).collect::<Vec<_>>();
    let found = async |filter: String| w.cli_json(&format!("dead list {filter}")).await.len();
    assert_eq!(found(format!("--exchange {} --routing-key placed", w.name)).await, 2);
    assert_eq!(found(format!("--queue {}", w.named("billing"))).await, 1);
    assert_eq!(found(format!("--queue {}", w.named("other"))).await, 0);

    w.cli(&format!("dead replay --queue {}", w.named("billing"))).await.ok();
    w.until_effects(1).await;
    assert_eq!((calls(), w.stats().await.dead), (vec![2, 1], 1));
    w.cli(&format!("dead replay --exchange {}", w.name)).await.ok();
    w.until_effects(2).await;
    assert_eq!((calls(), w.stats().await.dead), (vec![2, 2], 0));
    // A replay through the exchange would have reached billing again, as a duplicate.
    assert_eq!(consumers[0].health().duplicates, 0);
}
