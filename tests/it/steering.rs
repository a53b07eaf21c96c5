//! `retry`, `pause`, `resume`, `redirect`, `erase`, `restore`, and a replay with a corrected body.

use lapin_outbox::{Consumer, Error, Filter, HandlerError, Message, Outcome, Pause, Reason, State};
use serde_json::json;

use crate::finding::one_in_each_state;
use crate::support::*;

on_both!(
    retry_makes_what_matches_due_now,
    a_paused_exchange_keeps_its_order_and_attempts_and_holds_up_no_other,
    pausing_everything_stops_relays_and_consumers,
    a_paused_queue_is_handled_by_no_replica_until_it_is_resumed,
    a_parked_key_with_a_typo_is_redirected_as_a_whole_and_in_order,
    erase_deletes_every_match_in_any_state_and_frees_its_key,
    an_erased_message_is_not_brought_back_by_a_duplicate,
    an_erased_message_that_a_consumer_had_fetched_does_not_reach_its_handler,
    the_rows_of_a_dead_relay_are_redirected_too,
    a_corrected_body_is_replayed_in_its_letters_place,
    a_corrected_body_that_is_plainly_wrong_is_refused,
    one_discard_is_undone_and_nothing_is_sent,
    every_change_needs_a_filter_and_a_dry_run_changes_nothing,
    a_change_that_finds_nothing_says_what_was_probably_meant,
);

/// A change takes effect within this time.
const OBEYED: std::time::Duration = ms(2000);

/// Waits until every relay and consumer has sent a whole heartbeat since now, and so has read the settings.
pub async fn until_workers_have_heard<DB: TestDb>(w: &World<DB>) {
    for _ in 0..2 {
        let since = std::time::SystemTime::now();
        let have_beaten = async || {
            let workers =
                [w.outbox.relays().await.unwrap(), w.outbox.consumers().await.unwrap()].concat();
            !workers.is_empty() && workers.iter().all(|worker| worker.seen_at > since)
        };
        until("they send heartbeats", have_beaten).await;
    }
}

async fn retry_makes_what_matches_due_now<DB: TestDb>(w: &World<DB>) {
    w.leave_retrying(
        [w.messages("q", 0..3), vec![w.step("q", "key", 0), w.message("other", 9)]].concat(),
    )
    .await;
    w.enqueue([w.step("q", "key", 1), w.message("q", "later").with_delay(ms(3_600_000))]).await;
    w.queue("q").await;
    w.queue("other").await;
    let _relay = w.start().await;
    assert_eq!(w.cli("retry --routing-key q").await.ok(), "retried 4 messages\n");
    w.until_pending(2).await;
    assert_each_once(&w.take_ids("q").await, &["0", "1", "2", "key 0", "key 1"].map(String::from));
    assert_eq!(w.find_ids(Filter::all()).await, ["9", "later"]);
}

async fn a_paused_exchange_keeps_its_order_and_attempts_and_holds_up_no_other<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.queue("free").await;
    let relays = [w.start().await, connected(w.other_builder_at(&w.url).await).await];
    assert!(
        w.cli(&format!("pause --exchange {}", w.name))
            .await
            .ok()
            .starts_with("paused the exchange")
    );
    assert!(!w.outbox.pause(Pause::Exchange(w.name.clone())).await.unwrap());
    until_workers_have_heard(w).await;

    let keyed = (0..300).map(|n| w.step("q", n % 3, n));
    let paused: Vec<_> =
        keyed.chain((0..300).map(|n| w.message("q", format!("free{n} 0")))).collect();
    relays[0].publish_all(paused.clone()).await.unwrap();
    let other = relays[1].publish(Message::new("", w.named("free"), "")).await.unwrap();
    assert_eq!(other.wait(PATIENCE).await, Outcome::Confirmed);
    until("they are set aside", async || w.stats().await.held == 303).await;
    throughout(OBEYED, "nothing is sent", async || w.depth("q").await == 0).await;
    assert!(
        w.find(Filter::all())
            .await
            .iter()
            .all(|one| (one.state, one.attempts) == (State::Paused, 0))
    );
    assert!(relays[0].health().is_healthy() && relays[0].health().held_back.is_empty());
    assert_eq!(w.cli_json("status").await[0]["paused"], json!([{"exchange": w.name}]));

    assert_eq!(w.cli_json(&format!("resume --exchange {}", w.name)).await[0]["changed"], true);
    w.drained().await;
    let arrived = w.take_ids("q").await;
    assert_each_once(
        &arrived,
        &Vec::from_iter(paused.iter().map(|message| message.id().to_owned())),
    );
    assert_keys_in_order(&arrived);
}

async fn pausing_everything_stops_relays_and_consumers<DB: TestDb>(w: &World<DB>) {
    w.create_records().await;
    w.queue("q").await;
    w.cli("pause --all").await.ok();
    w.cli("pause --queue another").await.ok();
    let _consumer = Recorder::broken(w.consumer("q").await, |_| None).await;
    w.enqueue([w.message("q", 0)]).await;
    w.send_ids("q", [1]).await;
    w.until_state(State::Paused, 2).await;
    throughout(OBEYED, "all waits", async || {
        w.stats().await.pending == 1 && w.effects().await.is_empty()
    })
    .await;
    w.cli(&format!("resume --exchange {}", w.name)).await.fails(0, "everything is still paused");
    w.cli("resume --all").await.ok();
    w.until_effects(2).await;
    assert_eq!(w.outbox.settings().await.unwrap().paused, []);
}

async fn a_paused_queue_is_handled_by_no_replica_until_it_is_resumed<DB: TestDb>(w: &World<DB>) {
    w.create_records().await;
    w.queue("q").await;
    w.queue("plain").await;
    let replicas = [
        Recorder::broken(w.consumer("q").await, |_| None).await,
        Recorder::broken(w.consumer("q").await, |_| None).await,
    ];
    let plain = w.consumer("plain").await.start_without_inbox(async |_| Ok(())).await.unwrap();
    let all: [&Consumer; 3] = [&replicas[0], &replicas[1], &plain];
    for queue in ["q", "plain"] {
        w.cli(&format!("pause --queue {}", w.named(queue))).await.ok();
    }
    until("all obey", async || all.iter().all(|one| one.health().paused_by_operator)).await;
    w.enqueue((0..60).map(|n| w.step("q", n % 3, n)).chain(w.messages("plain", 0..200))).await;
    w.drained().await;
    w.until_state(State::Paused, 260).await;
    throughout(OBEYED, "nothing is handled", async || {
        all.iter().all(|one| one.health().handled == 0)
    })
    .await;
    assert!(all.iter().all(|one| one.health().is_ready() && !one.health().paused));
    assert_eq!(
        w.outbox.count(Filter::all().queue(w.named("q")).state(State::Paused)).await.unwrap(),
        60
    );

    assert!(w.outbox.resume(Pause::Queue(w.named("plain"))).await.unwrap());
    until("one queue goes on", async || plain.health().handled == 200).await;
    assert_eq!(w.count("effects").await, 0);
    assert!(w.outbox.resume(Pause::Queue(w.named("q"))).await.unwrap());
    w.until_effects(60).await;
    assert_keys_in_order(&w.effects().await);
    assert!(replicas.iter().flat_map(Recorder::calls).all(|call| call.attempt() == 1));
}

async fn a_parked_key_with_a_typo_is_redirected_as_a_whole_and_in_order<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let steps = (0..1200).map(|n| w.step(if n == 7 { "q" } else { "typo" }, "key", n));
    w.kill(steps.chain([w.step("typo", "other", 0)])).await;
    let _relay = w.start().await;
    let redirect = "redirect --ordering-key key --routing-key typo";
    w.cli(redirect).await.fails(2, "--to-routing-key");
    assert_eq!(
        w.cli(&format!("{redirect} --to-routing-key q")).await.ok(),
        "redirected 1199 messages\n"
    );
    w.drained().await;
    assert_eq!(w.take_ids("q").await, Vec::from_iter((0..1200).map(|n| format!("key {n}"))));
    assert_eq!(w.dead_ids().await, ["other 0"]);
}

async fn erase_deletes_every_match_in_any_state_and_frees_its_key<DB: TestDb>(w: &World<DB>) {
    one_in_each_state(w).await;
    w.enqueue(["stuck", "slow"].map(|key| w.step("q", key, 1))).await;
    let relay = connected(w.builder().retry_policy(hourly_retries())).await;
    let once = || {
        w.message("q", "once")
            .with_reference("order")
            .with_idempotency_key("k")
            .with_delay(ms(3_600_000))
    };
    let receipt = relay.publish(once()).await.unwrap();

    assert_eq!(
        w.cli("erase --reference order --state scheduled,sent").await.ok(),
        "erased 3 messages\n"
    );
    assert_eq!(w.outbox.erase(Filter::all().reference("order")).await.unwrap(), 6);
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Cancelled);
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &["sent", "stuck 1", "slow 1"].map(String::from));
    for table in ["messages", "dead_letters", "sent"] {
        assert_eq!(w.count(&format!("outbox_{table} WHERE reference IS NOT NULL")).await, 0);
    }
    assert!(w.is_duplicate(once()).await);
}

async fn an_erased_message_is_not_brought_back_by_a_duplicate<DB: TestDb>(w: &World<DB>) {
    w.create_records().await;
    w.queue("q").await;
    let consumer =
        Recorder::broken(w.consumer("q").await.retry_policy(hourly_retries()), |delivery| {
            match delivery.id() {
                Some("failing") => Some("later".into()),
                Some("dying") => Some(HandlerError::permanent("never")),
                _ => None,
            }
        })
        .await;
    let theirs = ["handled", "failing", "dying"]
        .map(|id| w.message("q", id).with_reference("them").with_ordering_key(id));
    w.enqueue(theirs.iter().cloned().chain([w.step("q", "failing", 1), w.step("q", "dying", 1)]))
        .await;
    w.drained().await;
    until("they are stuck", async || (w.stats().await.dead, w.stats().await.received) == (1, 3))
        .await;
    w.until_state(State::Retrying, 1).await;

    assert_eq!(w.cli_json("erase --reference them --dry-run").await, [json!({"matching": 3})]);
    assert_eq!(w.cli_json("erase --reference them").await, [json!({"erased": 3})]);
    w.until_effects(3).await;
    consumer.mend();
    w.enqueue(theirs).await;
    until("the duplicates are dropped", async || consumer.health().duplicates == 3).await;
    w.drained().await;
    assert_each_once(&w.effects().await, &["handled", "failing 1", "dying 1"].map(String::from));
    for name in ["them", "handled"] {
        assert_eq!(w.find(Filter::all().named(name)).await, []);
    }
    assert_eq!(w.count("outbox_inbox WHERE reference IS NOT NULL").await, 0);
}

async fn a_corrected_body_is_replayed_in_its_letters_place<DB: TestDb>(w: &World<DB>) {
    w.create_records().await;
    w.queue("q").await;
    let refuses = |delivery: &lapin_outbox::Delivery| {
        (delivery.body() == b"key 1").then(|| HandlerError::permanent("bad"))
    };
    let consumer = Recorder::broken(w.consumer("q").await, refuses).await;
    w.enqueue((0..4).map(|n| w.step("q", "key", n).with_header("kept", n as i64))).await;
    w.until_dead(1).await;
    let replay = "dead replay --ordering-key key --body-file -";
    assert_eq!(
        w.cli_with(&format!("{replay} --dry-run"), "mended").await.ok(),
        "would replay 1 dead letter\n"
    );
    assert_eq!(w.cli_with(replay, "mended").await.ok(), "replayed 1 dead letter\n");
    w.until_effects(4).await;
    assert_eq!(w.effects().await, ["key 0", "mended", "key 2", "key 3"]);
    assert_eq!(consumer.calls_with("key 1")[1].header_integer("kept"), Some(1));
}

async fn a_corrected_body_that_is_plainly_wrong_is_refused<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.kill([
        Message::json(&w.name, "typo", &1).unwrap().with_id("json"),
        w.message("typo", "text"),
    ])
    .await;
    for (filter, body, why) in [
        ("--all", &b"2"[..], "but 2 match"),
        ("--id other", b"2", "but 0 match"),
        ("--id json", b"{\"a\": ", "must be JSON"),
        ("--id json", b"\xef\xbb\xbf2", "byte order mark"),
        ("--id text", b"\xff\xfea\0", "byte order mark"),
        ("--id text", b"a\0b\0", "UTF-16"),
        ("--id text", b"", "is empty"),
        ("--id text", &vec![0; (16 << 20) + 1], "over 16 MiB"),
    ] {
        let ran = w.cli_with(&format!("dead replay {filter} --body-file -"), body).await;
        assert_eq!((ran.code, ran.err.matches(why).count()), (1, 1), "{}", ran.err);
    }
    let small = w.outbox.clone().with_max_body_size(1).dead_letters();
    let outcome = small.replay_with_body(Filter::all().id("text"), b"22", None, None).await;
    assert!(matches!(outcome, Err(Error::InvalidMessage { .. })) && w.stats().await.dead == 2);

    w.cli_with("dead replay --id json --body-file - --to-routing-key q", "[2]\r\n").await.ok();
    w.cli_with(
        "dead replay --id text --body-file - --to-routing-key q",
        w.cli("dead show text --body").await.ok() + "!",
    )
    .await
    .ok();
    w.cli("relay --until-empty").await.ok();
    let mut bodies: Vec<_> = w.take("q").await.into_iter().map(|delivery| delivery.data).collect();
    bodies.sort();
    assert_eq!(bodies, [&b"[2]\r\n"[..], b"text!"]);
}

async fn one_discard_is_undone_and_nothing_is_sent<DB: TestDb>(w: &World<DB>) {
    w.kill([w.messages("meant", 0..10), w.messages("mistaken", 10..2110)].concat()).await;
    w.cli("dead discard --routing-key meant").await.ok();
    let mistake = w.cli("dead discard --all").await;
    let discards = w.cli_json("dead discards").await;
    assert_eq!(Vec::from_iter(discards.iter().map(|one| &one["count"])), [2100, 10]);
    let undo =
        format!("dead restore --discarded-at {}", discards[0]["discarded_at"].as_str().unwrap());
    mistake.fails(0, &undo);
    assert_eq!(w.cli(&undo).await.ok(), "restored 2100 dead letters\n");
    assert_eq!((w.dead_ids().await, w.stats().await.pending), (numbered(10..2110), 0));
    assert!(w.dead().await.iter().all(|letter| letter.reason == Reason::Unroutable));
}

async fn every_change_needs_a_filter_and_a_dry_run_changes_nothing<DB: TestDb>(w: &World<DB>) {
    one_in_each_state(w).await;
    let before = (w.find(Filter::all()).await, w.outbox.settings().await.unwrap());
    let changes = [
        ("retry", 1),
        ("resend", 1),
        ("erase", 8),
        ("redirect --to-exchange x", 6),
        ("dead restore", 1),
        ("pause", 5),
        ("resume", 5),
    ];
    for (change, matching) in changes {
        w.cli(change).await.fails(2, "--all");
        assert_eq!(
            w.cli_json(&format!("{change} --all --dry-run")).await,
            [json!({"matching": matching})],
            "{change}"
        );
    }
    assert_eq!((w.find(Filter::all()).await, w.outbox.settings().await.unwrap()), before);
}

async fn an_erased_message_that_a_consumer_had_fetched_does_not_reach_its_handler<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let (gate, seen) = (
        tokio::sync::watch::Sender::new(false),
        std::sync::Arc::new(parking_lot::Mutex::new(Vec::new())),
    );
    let (is_open, calls) = (gate.subscribe(), seen.clone());
    let consumer = w.consumer("q").await.concurrency(1).start_without_inbox(move |delivery| {
        calls.lock().push(delivery.id().unwrap().to_owned());
        let mut is_open = is_open.clone();
        async move { Ok(is_open.wait_for(|is_open| *is_open).await.map(drop)?) }
    });
    let _consumer = consumer.await.unwrap();
    // A message with a deadline is stored, even without the inbox.
    w.enqueue((0..4).map(|n| w.message("q", n).with_expires_in(ms(3_600_000)))).await;
    // Until the relay has settled them, the outgoing rows match the same ids.
    w.drained().await;
    until("it holds them all", async || {
        w.count("outbox_messages WHERE lane > 0 AND token > 0").await == 4
    })
    .await;
    until("one is running", async || seen.lock().len() == 1).await;
    let erased = if seen.lock()[0] == "2" { "1" } else { "2" };
    assert_eq!(w.outbox.erase(Filter::all().id(erased)).await.unwrap(), 1);
    until_workers_have_heard(w).await;
    gate.send_replace(true);
    until("the rest is handled", async || w.stats().await.received == 0).await;
    assert!(seen.lock().len() == 3 && !seen.lock().iter().any(|id| id == erased));
}

async fn the_rows_of_a_dead_relay_are_redirected_too<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.enqueue(w.messages("typo", 0..3)).await;
    w.sql("INSERT INTO outbox_workers (id, token, lane, lease, heartbeat_at) VALUES (7, 7, 0, 10000, 1)").await;
    w.sql("UPDATE outbox_messages SET token = 7").await;
    assert_eq!(w.outbox.redirect(Filter::all(), None, "q").await.unwrap(), 3);
    w.cli("relay --until-empty").await.ok();
    assert_each_once(&w.take_ids("q").await, &numbered(0..3));
}

async fn a_change_that_finds_nothing_says_what_was_probably_meant<DB: TestDb>(w: &World<DB>) {
    one_in_each_state(w).await;
    for (call, code, remark) in [
        ("dead replay --id discarded", 0, "only with --discarded"),
        ("retry --id parked", 0, "the messages that match are parked"),
        ("dead replay --id stuck", 0, "an ordering key of other messages"),
        ("dead restore --discarded-at 2030-01-31T09:00:00Z", 0, "`dead discards`"),
        ("resend --since 1d --until 2d", 2, "later than --until"),
        ("erase --reference=", 2, "a value is required"),
        ("pause --exchange ordres", 0, "check its name"),
        ("resume --exchange orders", 0, "\"ordres\" is still paused"),
    ] {
        w.cli(call).await.fails(code, remark);
    }
    assert_eq!(w.cli("set keep-sent 1ms --dry-run").await.ok(), "would delete 1 message\n");
    assert_eq!(w.outbox.settings().await.unwrap().keep_sent, Some(ms(86_400_000)));
    w.cli("set keep-sent off").await.fails(0, "1 message will be deleted");
}
