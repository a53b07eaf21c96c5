//! A message past its deadline is neither sent nor handled, and a reference follows it everywhere.

use std::assert_matches;

use lapin::BasicProperties;
use lapin_outbox::{Cancellation, Filter, HandlerError, Outcome, Reason, RetryPolicy};

use crate::support::*;

on_both!(
    a_code_expires_during_an_outage_and_its_replay_has_no_deadline,
    a_retrying_message_that_expires_frees_its_key,
    a_message_that_expires_in_a_consumer_is_not_handled_and_frees_its_key,
    a_late_delivery_reaches_no_handler_of_a_batch_or_without_the_inbox,
    a_deadline_that_passes_while_a_batch_fails_keeps_the_message_from_its_half,
    the_replay_of_a_message_that_expired_in_its_queue_has_no_deadline,
    cancelling_by_reference_takes_every_match_but_nothing_that_was_received,
);

async fn a_code_expires_during_an_outage_and_its_replay_has_no_deadline<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let link = w.proxy().await;
    link.set(|faults| faults.down = true);
    let publisher = w.builder_at(&link.url).start().await.unwrap();
    let code = w.message("q", "code").with_expires_in(ms(300)).with_reference("login-1");
    let receipt = publisher.publish(code).await.unwrap();
    let _ = publisher.publish(w.message("q", "lasting")).await.unwrap();
    assert_matches!(receipt.wait(PATIENCE).await, Outcome::Dead(_));
    assert_eq!(publisher.health().dead_lettered, 1);
    link.heal();
    w.drained().await;
    assert_eq!(w.take_ids("q").await, ["lasting"]);

    let listed = w.cli_json("dead list --reference login-1").await;
    assert!(listed[0]["reason"] == "expired" && listed[0]["reference"] == "login-1", "{listed:?}");
    assert!(w.cli_json("dead list --reference login-2").await.is_empty());
    w.cli("dead replay --reference login-1").await.ok();
    w.drained().await;
    assert_eq!(w.take("q").await[0].properties.expiration(), &None);
}

async fn a_retrying_message_that_expires_frees_its_key<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let _relay = connected(w.builder().retry_policy(RetryPolicy::ladder([ms(3_600_000)]))).await;
    let first = w.step("nowhere", "key", 0).with_expires_in(ms(1500));
    let behind = w.step("q", "key", 1).with_expires_in(ms(1000));
    w.enqueue([first, behind, w.step("q", "key", 2)]).await;
    w.drained().await;
    w.enqueue([w.step("q", "key", 3)]).await;
    w.drained().await;
    assert_eq!(w.take_ids("q").await, ["key 2", "key 3"]);
    let dead = w.dead().await;
    let dead: Vec<_> = dead.iter().map(|one| (one.reason, one.message.ordering_key())).collect();
    assert_eq!(dead, [(Reason::Expired, Some("key")); 2]);
    assert_eq!(w.stats().await.parked_keys, 0);
}

async fn a_message_that_expires_in_a_consumer_is_not_handled_and_frees_its_key<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.create_records().await;
    let fault = |delivery: &lapin_outbox::Delivery| {
        (delivery.id() == Some("key 0")).then(|| HandlerError::retry_after(ms(3_600_000), "busy"))
    };
    let consumer = Recorder::broken(w.consumer("q").await, fault).await;
    until("it reads", async || consumer.health().reading).await;
    let first = w.step("q", "key", 0).with_expires_in(ms(4000)).with_reference("order-1");
    w.enqueue([first, w.step("q", "key", 1)]).await;
    w.until_effects(1).await;
    assert_eq!(consumer.calls_with("key 0")[0].reference(), Some("order-1"));
    let expired = Filter::all().reference("order-1").queue(w.named("q")).reason(Reason::Expired);
    consumer.mend();
    assert_eq!(w.outbox.dead_letters().replay(expired).await.unwrap(), 1);
    w.until_effects(2).await;
    assert_eq!(w.effects().await, ["key 1", "key 0"]);
}

/// Sends three steps of one key, as a relay would. The second is past its deadline.
async fn send_a_late_one<DB: TestDb>(w: &World<DB>, queue: &str) {
    w.queue(queue).await;
    for (id, deadline) in [("0", i64::MAX), ("1", 1), ("2", i64::MAX)] {
        let headers = [
            ("x-outbox-expires-at".into(), deadline.into()),
            ("x-outbox-ordering-key".into(), text("key")),
        ];
        let properties = BasicProperties::default().with_message_id(id.into());
        w.send(
            &w.name,
            queue,
            properties.with_headers(std::collections::BTreeMap::from(headers).into()),
            id,
        )
        .await;
    }
    w.until_depth(queue, 3).await;
}

async fn a_late_delivery_reaches_no_handler_of_a_batch_or_without_the_inbox<DB: TestDb>(
    w: &World<DB>,
) {
    send_a_late_one(w, "batch").await;
    send_a_late_one(w, "plain").await;
    let batch = w.consumer("batch").await.start_batch(|_, _| Box::pin(async { Ok(()) }));
    let plain = w.consumer("plain").await.start_without_inbox(async |_| Ok(()));
    for consumer in [batch.await.unwrap(), plain.await.unwrap()] {
        let ended = || (consumer.health().handled, consumer.health().dead_lettered);
        until("all three have ended", async || ended().0 + ended().1 == 3).await;
        assert_eq!(ended(), (2, 1));
    }
    assert_eq!(w.dead_ids().await, ["1", "1"]);
}

async fn a_deadline_that_passes_while_a_batch_fails_keeps_the_message_from_its_half<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let deadline = std::time::SystemTime::now() + ms(4000);
    w.enqueue([w.step("q", "key", 0), w.step("q", "key", 1).with_expires_at(deadline)]).await;
    let _relay = w.start().await;
    w.until_depth("q", 2).await;
    let consumer = w.consumer("q").await.start_batch(move |_, batch| {
        Box::pin(async move {
            // The first call outlasts the deadline, and fails unless it has only the first message.
            tokio::time::sleep(
                deadline.duration_since(std::time::SystemTime::now()).unwrap_or_default() + ms(300),
            )
            .await;
            if batch.len() > 1 { Err("too many".into()) } else { Ok(()) }
        })
    });
    let consumer = consumer.await.unwrap();
    let ended = || (consumer.health().handled, consumer.health().dead_lettered);
    until("both have ended", async || ended().0 + ended().1 == 2).await;
    assert_eq!(w.dead_ids().await, ["key 1"]);
}

async fn the_replay_of_a_message_that_expired_in_its_queue_has_no_deadline<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("dead").await;
    let net =
        [("x-dead-letter-exchange", text(&w.name)), ("x-dead-letter-routing-key", text("dead"))];
    w.queue_with("q", net).await;
    let _relay = w.start().await;
    w.enqueue([w.message("q", "code").with_expires_in(ms(2000)).with_reference("login-1")]).await;
    w.until_depth("dead", 1).await;
    w.archiver("dead").run_until_empty().await.unwrap();
    assert_eq!(
        w.outbox.dead_letters().replay(Filter::all().reference("login-1")).await.unwrap(),
        1
    );
    w.drained().await;
    let replayed = w.take("q").await.remove(0).properties;
    assert_eq!(replayed.expiration(), &None);
    assert!(!replayed.headers().as_ref().unwrap().contains_key("x-outbox-expires-at"));
}

async fn cancelling_by_reference_takes_every_match_but_nothing_that_was_received<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.create_records().await;
    let fault = |_: &_| Some(HandlerError::permanent("no"));
    let _consumer = Recorder::broken(w.consumer("q").await, fault).await;
    w.enqueue([0, 1].map(|step| w.step("q", "key", step).with_reference("order-1"))).await;
    let held = async || {
        let stats = w.stats().await;
        (stats.pending, stats.dead, stats.received)
    };
    until("one is dead, and one waits behind it", async || held().await == (0, 1, 1)).await;
    let timeout =
        |id: &str, order: &str| w.message("q", id).with_delay(ms(3_600_000)).with_reference(order);
    w.enqueue([timeout("a", "order-1"), timeout("b", "order-1"), timeout("c", "order-2")]).await;

    for expected in [Cancellation::Cancelled, Cancellation::NotFound] {
        let mut tx = w.outbox.begin().await.unwrap();
        assert_eq!(w.outbox.cancel_by_reference(&mut tx, "order-1").await.unwrap(), expected);
        tx.commit().await.unwrap();
        assert_eq!(held().await, (1, 1, 1));
    }
    assert!(w.cli("cancel --reference order-2").await.ok().contains("never sent"));
    w.cli("cancel --reference order-2").await.fails(1, "no message");
    assert_eq!(held().await, (0, 1, 1));
}
