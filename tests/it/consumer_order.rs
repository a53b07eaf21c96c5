//! The messages of one ordering key take effect once and in order, and hold up no other key.

use lapin::BasicProperties;
use lapin_outbox::{Filter, HandlerError, Message};

use crate::cli::status;
use crate::support::*;

on_both!(in run_with_replicas:
    keys_keep_their_order_on_a_classic_queue_through_retries_and_a_killed_replica,
    keys_keep_their_order_on_a_quorum_queue_through_retries_and_a_killed_replica,
    keys_keep_their_order_on_a_stream_through_retries_and_a_killed_replica,
);

on_both!(
    keys_keep_their_order_among_the_handlers_of_one_replica,
    a_retrying_key_holds_up_only_itself,
    a_handlers_dead_letter_parks_its_key_until_it_is_replayed_or_discarded,
    a_different_message_with_a_handled_id_is_a_dead_letter_that_can_be_replayed,
    different_messages_that_arrive_together_with_one_id_are_told_apart,
    a_stream_is_consumed_from_its_beginning_and_then_from_where_the_consumer_stopped,
    a_stream_is_archived_from_its_beginning_and_then_from_where_the_archiver_stopped,
    a_stream_that_is_created_again_is_read_from_its_beginning,
);

/// 100 keys of five steps.
fn steps<DB: TestDb>(w: &World<DB>) -> Vec<Message> {
    (0..500).map(|n| w.step("q", n / 5, n % 5)).collect()
}

async fn assert_steps_took_effect_once_and_in_order<DB: TestDb>(w: &World<DB>) {
    let effects: Vec<_> = w.effects().await.into_iter().filter(|id| id != "ready").collect();
    let ids: Vec<_> = steps(w).iter().map(|message| message.id().to_owned()).collect();
    assert_each_once(&effects, &ids);
    assert_keys_in_order(&effects);
    assert_eq!(w.dead_ids().await, [""; 0]);
}

async fn keep_order_through_retries_and_a_kill<DB: TestDb>(w: &World<DB>, kind: &str) {
    w.queue_of_kind("q", kind).await;
    w.create_records().await;
    // The replica that is killed has the queue to itself at first, so it is the one that reads it.
    let mut first = w.spawn_replica("q");
    until("the first replica is at work", async || {
        w.send_ids("q", ["ready"]).await;
        w.count("effects").await == 1
    })
    .await;
    let _second = w.spawn_replica("q");
    let failing = |(n, step): (usize, Message)| {
        step.with_header(FAILS, if n.is_multiple_of(7) { 2_i64 } else { 0 })
    };
    let mut early: Vec<_> = steps(w).into_iter().enumerate().map(failing).collect();
    // The cut is in the middle of a key.
    let late = early.split_off(352);
    w.enqueue(early).await;
    let _relay = w.start().await;
    w.until_effects(150).await;
    first.kill().await.unwrap();
    w.enqueue(late).await;
    let _restarted = w.spawn_replica("q");
    w.until_effects(501).await;
    assert_steps_took_effect_once_and_in_order(w).await;
}

async fn keys_keep_their_order_on_a_classic_queue_through_retries_and_a_killed_replica<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    keep_order_through_retries_and_a_kill(w, "classic").await;
}

async fn keys_keep_their_order_on_a_quorum_queue_through_retries_and_a_killed_replica<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    keep_order_through_retries_and_a_kill(w, "quorum").await;
}

async fn keys_keep_their_order_on_a_stream_through_retries_and_a_killed_replica<DB: TestDb>(
    w: &World<DB>,
) {
    keep_order_through_retries_and_a_kill(w, "stream").await;
}

async fn keys_keep_their_order_among_the_handlers_of_one_replica<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.create_records().await;
    // A relay sends every key's first message first. With two keys at a time, a key's messages are
    // close together in the queue, so that several handlers could take them at once.
    let relay = w.start().await;
    for keys in steps(w).chunks(10) {
        let receipts = relay.publish_all(keys.to_vec()).await.unwrap();
        for receipt in receipts {
            receipt.wait(PATIENCE).await;
        }
    }
    let _consumer = Recorder::start(w.consumer("q").await, obey_headers).await;
    w.until_effects(500).await;
    assert_steps_took_effect_once_and_in_order(w).await;
}

/// Starts a consumer whose handler fails with `error` on each step 0, until it is mended.
async fn failing_on_first_steps<DB: TestDb>(
    w: &World<DB>,
    error: fn() -> HandlerError,
) -> Recorder {
    w.queue("q").await;
    w.create_records().await;
    let builder = w.consumer("q").await.retry_policy(quick_retries(99_999));
    Recorder::broken(builder, move |delivery| delivery.body().ends_with(b" 0").then(error)).await
}

/// Sends a keyed and an unkeyed message after all others, and checks that only they take effect.
async fn assert_only_other_keys_pass<DB: TestDb>(w: &World<DB>) {
    w.drained().await;
    w.enqueue([w.step("q", "free", 1), w.message("q", "unkeyed")]).await;
    w.until_effects(2).await;
    throughout(ms(500), "the other steps wait", async || w.count("effects").await == 2).await;
    assert_each_once(&w.effects().await, &["free 1", "unkeyed"].map(String::from));
}

async fn a_retrying_key_holds_up_only_itself<DB: TestDb>(w: &World<DB>) {
    let consumer = failing_on_first_steps(w, || "not yet".into()).await;
    w.enqueue((0..3).map(|step| w.step("q", "stuck", step))).await;
    until("it has been retried", async || consumer.calls_with("stuck 0").len() >= 3).await;
    assert_only_other_keys_pass(w).await;
    assert_eq!((status(w).await["received"].as_u64(), w.stats().await.pending), (Some(3), 0));
    consumer.mend();
    w.until_effects(5).await;
    assert_eq!(w.effects().await[2..], ["stuck 0", "stuck 1", "stuck 2"]);
}

async fn a_handlers_dead_letter_parks_its_key_until_it_is_replayed_or_discarded<DB: TestDb>(
    w: &World<DB>,
) {
    let consumer = failing_on_first_steps(w, || HandlerError::permanent("no")).await;
    let step = |step| ["replayed", "discarded"].map(|key| w.step("q", key, step));
    w.enqueue([step(0), step(1)].concat()).await;
    w.until_dead(2).await;
    // The outbox shares these keys with the consumer, but a handler's dead letter parks no sending.
    w.enqueue(step(2)).await;
    assert_only_other_keys_pass(w).await;

    let letters = w.outbox.dead_letters();
    letters.discard(Filter::all().id("discarded 0")).await.unwrap();
    w.until_effects(4).await;
    assert_eq!(w.effects().await[2..], ["discarded 1", "discarded 2"]);
    consumer.mend();
    letters.replay(Filter::all().id("replayed 0")).await.unwrap();
    w.until_effects(7).await;
    assert_eq!(w.effects().await[4..], ["replayed 0", "replayed 1", "replayed 2"]);
}

async fn a_different_message_with_a_handled_id_is_a_dead_letter_that_can_be_replayed<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.bind("q", &w.name, "other").await;
    w.create_records().await;
    let consumer = Recorder::start(w.consumer("q").await, async |_| Ok(())).await;
    let shared = |routing_key: &str, body: &'static str| {
        Message::new(&w.name, routing_key, body).with_id("shared").with_ordering_key("key")
    };
    w.enqueue([shared("q", "first")]).await;
    w.until_effects(1).await;
    let (copy, other_body, other_key) =
        (shared("q", "first"), shared("q", "second"), shared("other", "first"));
    w.enqueue([copy, other_body, other_key, w.step("q", "key", 1)]).await;
    w.until_effects(2).await;
    until("all are seen", async || consumer.health().duplicates + w.stats().await.dead == 3).await;
    let dead = w.dead().await;
    let dead: Vec<_> = dead.iter().map(|one| (one.reason.as_str(), one.message.body())).collect();
    assert_eq!(dead, [("duplicate_id", &b"second"[..]), ("duplicate_id", b"first")]);
    assert_eq!(w.effects().await, ["first", "key 1"], "they park nothing");
    assert_eq!(w.stats().await.parked_keys, 0);

    assert_eq!(w.outbox.dead_letters().replay(Filter::all()).await.unwrap(), 2);
    w.until_effects(4).await;
    assert_each_once(&w.effects().await[2..], &["second", "first"].map(String::from));
    assert!(consumer.calls().iter().any(|call| call.routing_key() == "other"));
}

async fn different_messages_that_arrive_together_with_one_id_are_told_apart<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.create_records().await;
    for body in ["first", "first", "second"] {
        let properties = BasicProperties::default().with_message_id("shared".into());
        w.send(&w.name, "q", properties, body).await;
    }
    w.until_depth("q", 3).await;
    let consumer = Recorder::start(w.consumer("q").await, async |_| Ok(())).await;
    w.until_effects(1).await;
    until("all are seen", async || consumer.health().duplicates + w.stats().await.dead == 2).await;
    let dead = w.dead().await;
    let dead: Vec<_> = dead.iter().map(|one| (one.reason.as_str(), one.message.body())).collect();
    assert_eq!(dead, [("duplicate_id", &b"second"[..])]);
    assert_eq!(w.effects().await, ["first"]);
}

/// Returns once the stream has confirmed them.
async fn write_to_the_stream<DB: TestDb>(w: &World<DB>, round: usize) {
    w.enqueue(w.messages("q", round * 50..round * 50 + 50)).await;
    w.cli("relay --until-empty").await.ok();
}

async fn a_stream_is_consumed_from_its_beginning_and_then_from_where_the_consumer_stopped<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    w.queue_of_kind("q", "stream").await;
    w.create_records().await;
    for round in 0..3 {
        write_to_the_stream(w, round).await;
        let consumer = Recorder::start(w.consumer("q").await, async |_| Ok(())).await;
        w.until_effects(round * 50 + 50).await;
        consumer.shutdown(PATIENCE).await.unwrap();
        assert_eq!(consumer.health().duplicates, 0, "it has read part of the stream again");
    }
    assert_each_once(&w.effects().await, &numbered(0..150));
}

async fn a_stream_is_archived_from_its_beginning_and_then_from_where_the_archiver_stopped<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    w.queue_of_kind("q", "stream").await;
    let archive = format!("archive --queue {} --until-empty", w.named("q"));
    let archived = async || ends("the archiver", w.cli_json(&archive)).await[0]["archived"].clone();
    assert_eq!(archived().await, 0);
    for round in 0..2 {
        write_to_the_stream(w, round).await;
        assert_eq!(archived().await, 50);
    }
    assert_eq!(archived().await, 0);
    assert_each_once(&w.dead_ids().await, &numbered(0..100));
}

async fn a_stream_that_is_created_again_is_read_from_its_beginning<DB: TestDb>(w: &World<DB>) {
    w.create_records().await;
    let archive = format!("archive --queue {} --until-empty", w.named("q"));
    // The second stream is shorter than the first, and the third is longer than the second.
    for ids in [0..50, 50..60, 60..100] {
        w.queue_of_kind("q", "stream").await;
        w.enqueue(w.messages("q", ids.clone())).await;
        w.cli("relay --until-empty").await.ok();
        let consumer = Recorder::start(w.consumer("q").await, async |_| Ok(())).await;
        w.until_effects(ids.end).await;
        consumer.shutdown(PATIENCE).await.unwrap();
        assert_eq!(w.cli_json(&archive).await[0]["archived"], ids.len());
        w.remove_queue("q").await;
    }
    let _consumer = Recorder::start(w.consumer("q").await, async |_| Ok(())).await;
    w.queue_of_kind("q", "stream").await;
    w.send_ids("q", [100]).await;
    w.until_effects(101).await;
    assert_each_once(&w.effects().await, &numbered(0..101));
}
