//! `keep-sent` with `resend`, and `keep-discarded`.

use lapin_outbox::{Filter, Message, Reason, Setting, State};

use crate::steering::until_workers_have_heard;
use crate::support::*;

on_both!(
    every_relay_keeps_what_it_sends_only_while_the_setting_is_on,
    a_resend_has_its_own_ids_and_order_and_is_neither_kept_nor_hooked_again,
    a_resend_to_one_queue_reaches_no_other_and_keeps_its_routing_key,
    a_resend_keeps_its_deadline,
    only_letters_that_were_discarded_long_enough_ago_are_purged,
);

async fn every_relay_keeps_what_it_sends_only_while_the_setting_is_on<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let _relays = (w.start().await, w.spawn_relay(&w.url));
    w.enqueue(w.messages("q", 0..10)).await;
    w.drained().await;
    assert!(w.cli("find --id 0").await.ok().contains("unless you `set keep-sent`"));

    w.cli("set keep-sent 7d").await.ok();
    w.enqueue(w.messages("q", 10..3000)).await;
    w.drained().await;
    let kept = async || w.outbox.count(Filter::all().state(State::Sent)).await.unwrap();
    assert_eq!(kept().await, 2990);
    w.sql(
        "UPDATE outbox_sent SET sent_at = sent_at - 8 * 86400000 WHERE CAST(id AS INTEGER) < 2500",
    )
    .await;
    w.until_state(State::Sent, 500).await;
    assert_eq!(w.find_ids(Filter::all()).await, numbered(2500..3000));
    w.cli("set keep-sent off").await.ok();
    w.until_state(State::Sent, 0).await;
}

async fn a_resend_has_its_own_ids_and_order_and_is_neither_kept_nor_hooked_again<DB: TestDb>(
    w: &World<DB>,
) {
    w.create_records().await;
    w.queue("q").await;
    w.outbox.set(Setting::KeepSent(Some(ms(86_400_000)))).await.unwrap();
    let builder = with_hook(w.builder().retry_policy(quick_retries(1)), async |_| Ok(()));
    let _relay = connected(builder).await;
    w.enqueue(
        (0..1500).map(|n| w.step("q", n % 7, n).with_reference("r").with_header("h", n as i64)),
    )
    .await;
    w.drained().await;
    let by_id = |mut deliveries: Vec<lapin::message::Delivery>| {
        assert_keys_in_order(&Vec::from_iter(deliveries.iter().map(id_of)));
        deliveries.sort_by_key(id_of);
        Vec::from_iter(
            deliveries.into_iter().map(|one| (one.routing_key, one.properties, one.data)),
        )
    };
    let first = by_id(w.take("q").await);

    assert_eq!(w.cli("resend --reference r").await.ok(), "resent 1500 messages\n");
    w.drained().await;
    assert!(by_id(w.take("q").await) == first);
    // Nor after it has died and been replayed.
    w.remove_queue("q").await;
    assert_eq!(w.outbox.resend(Filter::all().id("0 0")).await.unwrap(), 1);
    w.until_dead(1).await;
    w.queue("q").await;
    w.outbox.dead_letters().replay(Filter::all()).await.unwrap();
    w.drained().await;
    assert_eq!(
        (w.count("outbox_sent").await, w.count("hooked").await, w.depth("q").await),
        (1500, 1500, 1)
    );
}

async fn a_resend_to_one_queue_reaches_no_other_and_keeps_its_routing_key<DB: TestDb>(
    w: &World<DB>,
) {
    w.create_records().await;
    w.queue("q").await;
    w.queue("new").await;
    w.cli("set keep-sent 1d").await.ok();
    let consumer = Recorder::broken(w.consumer("new").await, |_| None).await;
    w.enqueue((0..60).map(|n| w.step("q", n % 3, n).with_reference("r"))).await;
    w.drained().await;
    w.cli(&format!("resend --since 1h --to-queue {}", w.named("new"))).await.ok();
    w.drained().await;
    w.cli("pause --exchange=").await.ok();
    until_workers_have_heard(w).await;
    w.cli("resend --all --to-queue mistyped").await.ok();
    until("they are set aside", async || {
        w.stats().await.held == 3
            && w.count("outbox_messages WHERE token > 0 AND lane = 0").await == 0
    })
    .await;
    w.cli(&format!("redirect --queue mistyped --to-routing-key {}", w.named("new"))).await.ok();
    w.cli("resume --all").await.ok();
    until("the second round is dropped", async || consumer.health().duplicates == 60).await;
    w.until_effects(60).await;
    assert_keys_in_order(&w.effects().await);
    assert_eq!((w.depth("q").await, w.count("effects").await), (60, 60));
    for call in consumer.calls() {
        assert_eq!(
            (call.exchange(), call.routing_key(), call.reference()),
            (&*w.name, "q", Some("r"))
        );
        assert_eq!(
            (call.id().map(str::as_bytes), call.ordering_key()),
            (Some(call.body()), call.id().map(|id| &id[..1]))
        );
    }
}

async fn a_resend_keeps_its_deadline<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.cli("set keep-sent 1d").await.ok();
    let _relay = w.start().await;
    w.enqueue([Message::new(&w.name, "q", "code").with_expires_in(ms(600_000))]).await;
    w.drained().await;
    w.sql("UPDATE outbox_sent SET expires_at = sent_at").await;
    w.outbox.resend(Filter::all()).await.unwrap();
    w.outbox.resend_to_queue(Filter::all(), &w.named("q")).await.unwrap();
    w.until_dead(2).await;
    assert!(
        w.dead().await.iter().all(|letter| letter.reason == Reason::Expired)
            && w.depth("q").await == 1
    );
}

async fn only_letters_that_were_discarded_long_enough_ago_are_purged<DB: TestDb>(w: &World<DB>) {
    w.kill(
        [
            w.messages("old", 0..1500),
            vec![w.message("recent", "recent"), w.message("open", "open")],
        ]
        .concat(),
    )
    .await;
    for key in ["old", "recent"] {
        w.cli(&format!("dead discard --routing-key {key}")).await.ok();
    }
    w.sql("UPDATE outbox_dead_letters SET died_at = 1").await;
    w.sql("UPDATE outbox_dead_letters SET discarded_at = 2 WHERE routing_key = 'old'").await;
    let _relay = w.start().await;
    throughout(ms(1000), "all are kept by default", async || {
        w.count("outbox_dead_letters").await == 1502
    })
    .await;
    assert_eq!(w.cli_json("set keep-discarded 30d").await[0]["keep-discarded"], "30days");
    w.until_state(State::Discarded, 1).await;
    let left = w.find(Filter::all()).await;
    assert_eq!(
        Vec::from_iter(left.iter().map(|one| (&*one.id, one.next_at.is_some()))),
        [("recent", true), ("open", false)]
    );
}
