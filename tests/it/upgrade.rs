//! What the release with schema 1 wrote opens whole after the migration, and that release can run
//! beside this one meanwhile. `tests/fixtures/schema-1/README.md` lists the data and its origin.

use std::path::Path;
use std::process::Stdio;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use lapin_outbox::{Cancellation, Consumer, Filter, HandlerError, Reason};
use serde_json::json;
use tokio::process::{Child, Command};

use crate::cli::status;
use crate::support::*;

on_both!(in run_unmigrated:
    released_data_is_whole_after_migrate,
    released_data_is_whole_after_the_printed_sql,
    a_released_consumers_retry_and_dead_letter_never_reach_the_confirm_hook,
    #[ignore = "needs scripts/build-released"]
    a_released_relay_and_writer_at_work_during_the_migration_lose_and_reorder_nothing,
    #[ignore = "needs scripts/build-released"]
    a_released_consumer_beside_a_new_one_has_each_effect_once,
    #[ignore = "needs scripts/build-released"]
    the_release_can_neither_replay_nor_cancel_what_a_new_consumer_holds,
);

/// What the fixtures call their exchange. A test's own name is just as long.
const FIXTURE_NAME: &str = "test_00000000000000000000000000000000";

fn in_repository(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

async fn load_released_data<DB: TestDb>(w: &World<DB>) {
    let database = if DB::POSTGRES { "postgres" } else { "sqlite" };
    let read = |path: String| std::fs::read_to_string(in_repository(&path)).unwrap();
    w.sql(read(format!("migrations/{database}/0001_create.sql"))).await;
    let hex = |name: &str| name.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
    let rows = read(format!("tests/fixtures/schema-1/{database}.sql"))
        .replace("{now}", &now_in_millis().to_string())
        .replace(FIXTURE_NAME, &w.name)
        .replace(&hex(FIXTURE_NAME), &hex(&w.name))
        .replace(&hex(FIXTURE_NAME).to_uppercase(), &hex(&w.name));
    w.sql(rows).await;
    w.create_records().await;
    for queue in ["q", "late", "work"] {
        w.queue(queue).await;
    }
}

/// A publisher with a confirm hook, and a consumer of `work`, as in the service that left the data.
async fn start_service<DB: TestDb>(w: &World<DB>) -> Recorder {
    let publisher = connected(with_hook(w.builder(), async |_| Ok(()))).await;
    Recorder::start(Consumer::builder(publisher, w.named("work")), async |_| Ok(())).await
}

async fn released_data_is_whole_after_migrate<DB: TestDb>(w: &World<DB>) {
    load_released_data(w).await;
    w.cli("migrate").await.ok();
    assert_released_data_is_whole(w).await;
}

async fn released_data_is_whole_after_the_printed_sql<DB: TestDb>(w: &World<DB>) {
    load_released_data(w).await;
    w.sql(w.cli("migrate --print --from 1").await.ok()).await;
    assert_released_data_is_whole(w).await;
}

async fn assert_released_data_is_whole<DB: TestDb>(w: &World<DB>) {
    let (stats, status) = (w.stats().await, status(w).await);
    assert_eq!((stats.scheduled, stats.parked, stats.parked_keys, stats.dead), (1, 2, 1, 3));
    assert_failures_keep_their_history(w).await;
    for key in ["sent-once", "pending-once"] {
        assert!(w.is_duplicate(w.message("q", "second").with_idempotency_key(key)).await, "{key}");
    }

    let consumer = start_service(w).await;
    assert_unsent_messages_are_sent_as_written(w).await;
    assert_the_parked_key_resumes_in_order(w).await;
    assert_the_consumer_resumes(w, &consumer).await;

    let mut tx = w.outbox.begin().await.unwrap();
    assert_eq!(w.outbox.cancel(&mut tx, "scheduled").await.unwrap(), Cancellation::Cancelled);
    tx.commit().await.unwrap();
    w.drained().await;
    assert_eq!(status["awaiting_hook"], 1, "{status}");
    assert_eq!(w.count("outbox_schema WHERE version = 2").await, 1);
}

async fn assert_failures_keep_their_history<DB: TestDb>(w: &World<DB>) {
    let letter = async |id| w.outbox.dead_letters().get(id).await.unwrap().expect(id);
    let dead = letter("dead").await;
    let message = &dead.message;
    assert_eq!((message.exchange(), message.routing_key()), (&*w.name, "typo"));
    assert_eq!((message.body(), message.header("tenant")), (&b"dead"[..], Some(&text("acme"))));
    let history: Vec<_> = dead.history.iter().map(|one| (one.attempt, one.reason)).collect();
    assert_eq!(history, [(1, Reason::Unroutable), (2, Reason::Unroutable)]);
    assert_eq!((dead.reason, dead.attempts, dead.discarded_at), (Reason::Unroutable, 2, None));
    assert!(dead.enqueued_at < dead.died_at);

    assert!(letter("discarded").await.discarded_at.is_some());
    assert_eq!(letter("parking").await.message.ordering_key(), Some("parked"));
    let refused = letter("refused").await;
    assert_eq!((refused.reason, &*refused.detail), (Reason::HandlerFailed, "no such card"));

    let retrying = w.outbox.stuck().await.unwrap().retrying;
    let late = retrying.iter().find(|group| group.routing_key.as_deref() == Some("late"));
    assert_eq!(late.map(|group| (group.count, group.reason)), Some((1, Reason::Unroutable)));
}

async fn assert_unsent_messages_are_sent_as_written<DB: TestDb>(w: &World<DB>) {
    let own = ["pending", "optional", "keyed-1", "keyed-2", "keyed-3", "retrying", "hooked"];
    let hooked = async || {
        let ids = w.hooked().await.into_iter();
        ids.filter(|id| own.contains(&id.as_str())).collect::<Vec<_>>()
    };
    until("the hook has seen them all", async || hooked().await.len() >= own.len()).await;
    assert_each_once(&hooked().await, &own.map(String::from));
    assert_eq!(w.take_ids("late").await, ["retrying"]);

    // The broker had confirmed `hooked` before the upgrade, so it is not among these.
    let (pending, keyed): (Vec<_>, Vec<_>) =
        w.take("q").await.into_iter().partition(|delivery| id_of(delivery) == "pending");
    assert_eq!(keyed.iter().map(id_of).collect::<Vec<_>>(), ["keyed-1", "keyed-2", "keyed-3"]);
    let mut headers = FieldTable::default();
    headers.insert("count".into(), AMQPValue::LongLongInt(7));
    headers.insert("tenant".into(), text("äcme"));
    let [pending] = &pending[..] else { panic!("`pending` came {} times", pending.len()) };
    let properties = &pending.properties;
    assert_eq!((&pending.data[..], properties.headers()), (&b"\0\xff'\n"[..], &Some(headers)));
    assert_eq!(properties.content_type(), &Some("image/png".into()));
    assert_eq!(properties.correlation_id(), &Some("c-1".into()));
    assert_eq!((properties.priority(), properties.delivery_mode()), (&Some(3), &Some(2)));
}

async fn assert_the_parked_key_resumes_in_order<DB: TestDb>(w: &World<DB>) {
    w.enqueue([w.message("q", "parked-3").with_ordering_key("parked")]).await;
    let letters = w.outbox.dead_letters();
    assert_eq!(letters.replay_to(Filter::all().id("parking"), None, "q").await.unwrap(), 1);
    w.until_depth("q", 4).await;
    assert_eq!(w.take_ids("q").await, ["parking", "parked-1", "parked-2", "parked-3"]);
}

async fn assert_the_consumer_resumes<DB: TestDb>(w: &World<DB>, consumer: &Recorder) {
    w.send_ids("work", ["handled"]).await;
    send_released_retry(w).await;
    assert_eq!(w.outbox.dead_letters().replay(Filter::all().id("refused")).await.unwrap(), 1);
    w.until_effects(3).await;
    until("the inbox drops the id it knew", async || consumer.health().duplicates == 1).await;
    assert_each_once(&w.effects().await, &["again", "queued", "refused"].map(String::from));

    for (id, attempt) in [("again", 2), ("queued", 3), ("refused", 1)] {
        let call = &consumer.calls_with(id)[0];
        let seen = (call.exchange(), call.routing_key(), call.attempt());
        assert_eq!(seen, (&*w.name, "work", attempt), "{id}");
        assert_eq!(call.header("x-outbox-exchange"), None, "{id}");
    }
    for (id, detail) in [("again", "the bank is closed"), ("queued", "try 2")] {
        let call = &consumer.calls_with(id)[0];
        assert_eq!(call.last_failure().map(|failure| &*failure.detail), Some(detail));
        assert_eq!(call.header("tenant"), Some(&text("acme")), "{id}");
    }
}

/// The release sent a handler's retries back through the default exchange, with these headers.
async fn send_released_retry<DB: TestDb>(w: &World<DB>) {
    let history = [1, 2].map(|attempt| {
        json!({"reason": "handler_failed", "detail": format!("try {attempt}"), "attempt": attempt,
               "exchange": "", "routing_key": w.named("work"), "at": now_in_millis()})
    });
    let mut headers = FieldTable::default();
    headers.insert("tenant".into(), text("acme"));
    headers.insert("x-outbox-exchange".into(), text(&w.name));
    headers.insert("x-outbox-routing-key".into(), text("work"));
    headers.insert("x-outbox-attempts".into(), AMQPValue::LongLongInt(2));
    headers.insert("x-outbox-history".into(), text(&json!(history).to_string()));
    let properties = BasicProperties::default().with_message_id("queued".into());
    w.send("", &w.named("work"), properties.with_headers(headers), "queued").await;
}

async fn a_released_consumers_retry_and_dead_letter_never_reach_the_confirm_hook<DB: TestDb>(
    w: &World<DB>,
) {
    load_released_data(w).await;
    w.outbox.migrate().await.unwrap();
    let _consumer = start_service(w).await;
    w.outbox.dead_letters().replay(Filter::all().id("refused")).await.unwrap();
    w.until_effects(2).await;
    // The scheduled message and the two parked ones.
    w.until_pending(3).await;
    let hooked = w.hooked().await;
    assert!(!hooked.iter().any(|id| id == "again" || id == "refused"), "{hooked:?}");
}

/// Starts the released `lapin-outbox`, or the `service` that is built on its library.
fn released<DB: TestDb>(w: &World<DB>, program: &str, args: &[&str]) -> Child {
    let mut command = Command::new(in_repository("target/released").join(program));
    command.args(args).env("DATABASE_URL", &w.database_url).env("AMQP_URL", &w.url);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command.spawn().expect("scripts/build-released must have been run")
}

async fn set_up_with_the_release<DB: TestDb>(w: &World<DB>) {
    finish(released(w, "lapin-outbox", &["migrate"]), b"").await.ok();
    w.create_records().await;
    w.quorum_queue("q").await;
}

async fn a_released_relay_and_writer_at_work_during_the_migration_lose_and_reorder_nothing<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    set_up_with_the_release(w).await;
    let _released_relay = released(w, "lapin-outbox", &["relay"]);
    let writer = released(w, "service", &["write", &w.name]);
    let writes_more = async || w.until_effects(w.count("effects").await as usize + 300).await;
    until("the released relay is at work", async || w.depth("q").await >= 300).await;
    w.cli("migrate").await.ok();
    writes_more().await;
    let _relay = w.start().await;
    writes_more().await;
    finish(writer, b"").await.ok();

    w.drained().await;
    let arrived = w.take_ids("q").await;
    // What the released relay had sent but could no longer settle is sent again.
    duplicates(&arrived, &w.effects().await);
    assert_keys_in_order(&arrived);
    assert!(w.dead().await.is_empty());
    assert_eq!(w.count("outbox_schema WHERE version = 2").await, 1);
}

async fn a_released_consumer_beside_a_new_one_has_each_effect_once<DB: TestDb>(w: &World<DB>) {
    set_up_with_the_release(w).await;
    let released_replica = released(w, "service", &["consume", &w.named("q")]);
    let mut sent = 0;
    // Two messages in three are sent twice, so that the replicas get copies of each other's. The new
    // replica stores a copy first nearly every time, so the released one needs the third.
    let copies = |number: usize| std::iter::repeat_n(number, 1 + (number % 3).min(1));
    let mut send_more = async |count: usize| {
        w.send_ids("q", (sent..sent + count).flat_map(copies)).await;
        sent += count;
        sent
    };
    send_more(200).await;
    w.until_effects(100).await;
    w.cli("migrate").await.ok();

    let replica = Recorder::start(w.consumer("q").await, async |delivery| {
        let fails = delivery.json::<u32>()? % 5 == 0 && delivery.attempt() <= 2;
        if fails { Err("not yet".into()) } else { Ok(()) }
    });
    let replica = replica.await;
    let by_the_release = async || w.count("effects").await - replica.health().handled as i64;
    let before = by_the_release().await;
    within(PATIENCE * 2, "both replicas have handled many", async || {
        if w.depth("q").await == 0 {
            send_more(20).await;
        }
        replica.health().handled >= 200 && by_the_release().await >= before + 200
    })
    .await;
    let sent = send_more(200).await;
    finish(released_replica, b"").await.ok();

    w.until_effects(sent).await;
    w.until_depth("q", 0).await;
    w.drained().await;
    replica.shutdown(PATIENCE).await.unwrap();
    assert_each_once(&w.effects().await, &numbered(0..sent));
    assert_eq!(w.dead_ids().await, [""; 0]);
    assert_eq!(w.count("outbox_schema WHERE version = 2").await, 1);
}

async fn the_release_can_neither_replay_nor_cancel_what_a_new_consumer_holds<DB: TestDb>(
    w: &World<DB>,
) {
    set_up_with_the_release(w).await;
    w.cli("migrate").await.ok();
    let fault = |_: &_| Some(HandlerError::permanent("no"));
    let consumer = Recorder::broken(w.consumer("q").await, fault).await;
    w.enqueue([0, 1].map(|step| w.step("q", "key", step))).await;
    until("one is dead, and one waits behind it", async || {
        let stats = w.stats().await;
        (stats.pending, stats.dead, stats.received) == (0, 1, 1)
    })
    .await;
    for (program, args) in
        [("lapin-outbox", &["dead", "replay", "--all"][..]), ("service", &["cancel", "key 1"])]
    {
        let ran = released(w, program, args).wait_with_output().await.unwrap();
        let said = String::from_utf8_lossy(&ran.stderr);
        assert!(!ran.status.success() && said.contains("upgrade this program"), "{said}");
    }
    consumer.mend();
    w.outbox.dead_letters().replay(Filter::all()).await.unwrap();
    w.until_effects(2).await;
    assert_eq!(w.effects().await, ["key 0", "key 1"]);
}
