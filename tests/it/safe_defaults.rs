//! With default settings, and with processes that are set up differently, nothing is lost, repeated
//! or sent to the wrong place.

use std::sync::{Arc, OnceLock};

use lapin_outbox::{
    Archiver, BoxError, Broker, Consumer, Filter, Message, Outbox, ReliablePublisher,
};
use sqlx::pool::PoolOptions;
use sqlx::{Postgres, Sqlite};
use tokio::time::sleep;

use crate::cli::status;
use crate::support::*;

on_both!(
    an_archiver_that_cannot_write_takes_no_delivery,
    a_consumer_that_cannot_write_takes_no_delivery,
    a_relay_for_another_virtual_host_claims_nothing_and_names_both,
    the_relay_command_exits_for_another_virtual_host_until_the_setting_is_changed,
    the_hook_sees_every_message_though_a_relay_without_it_runs_too,
    a_relay_without_the_hook_leaves_confirmed_messages_to_one_that_has_it,
    a_handlers_retries_and_replays_never_reach_the_hook,
    the_replay_of_an_archived_message_never_reaches_the_hook,
    a_hook_that_outlasts_the_lease_causes_no_duplicate,
    the_search_for_a_message_that_a_slow_hook_refuses_causes_no_duplicate,
    purge_spares_an_older_message_that_dies_meanwhile,
    discard_spares_an_older_message_that_dies_meanwhile,
    an_idempotency_key_lasts_while_its_message_waits_and_for_the_period_after,
    replaying_a_dead_letter_with_no_destination_asks_for_one,
    set_prints_and_changes_each_setting,
    set_refuses_bad_names_and_values_and_changes_nothing,
);

const DAY: u64 = 86_400_000;

/// Fills a queue, and checks that `read`, given a read-only outbox, takes nothing from it. Each
/// delivery that is taken and given back brings a message nearer to its queue's delivery limit.
async fn assert_takes_no_delivery<DB: TestDb>(
    w: &World<DB>,
    read: impl AsyncFnOnce(Outbox<DB>, Broker),
) {
    w.quorum_queue("q").await;
    w.send_ids("q", 0..50).await;
    w.until_depth("q", 50).await;
    let url = if DB::POSTGRES {
        w.database_url.replace("options=", "options=-cdefault_transaction_read_only%3Don%20")
    } else {
        format!("{}?mode=ro", w.database_url)
    };
    let read_only = Outbox::new(PoolOptions::new().connect(&url).await.unwrap());
    tokio::select! {
        // It may refuse to start, or wait for the database.
        () = read(read_only, Broker::url(&w.url).unwrap()) => {}
        () = throughout(ms(2000), "all are in the queue", async || w.depth("q").await == 50) => {}
    }
    let deliveries = w.take("q").await;
    assert_eq!(deliveries.iter().filter(|delivery| !delivery.redelivered).count(), 50);
}

async fn an_archiver_that_cannot_write_takes_no_delivery<DB: TestDb>(w: &World<DB>) {
    assert_takes_no_delivery(w, async |outbox, broker| {
        let archiver = Archiver::new(outbox, broker, w.named("q"));
        archiver.run_until(std::future::pending()).await.unwrap_err();
    })
    .await;
}

async fn a_consumer_that_cannot_write_takes_no_delivery<DB: TestDb>(w: &World<DB>) {
    assert_takes_no_delivery(w, async |outbox, broker| {
        let Ok(publisher) = ReliablePublisher::builder(outbox, broker).start().await else {
            return;
        };
        let builder = Consumer::builder(publisher, w.named("q"));
        if let Ok(_consumer) = builder.start(|_, _| Box::pin(async { Ok(()) })).await {
            std::future::pending::<()>().await;
        }
    })
    .await;
}

/// Makes the virtual hosts `east` and `west`, each with a queue `q`. The outbox has served `east`,
/// and holds 20 messages more.
async fn serving_east<DB: TestDb>(w: &World<DB>) -> (Rabbit, Rabbit) {
    let (east, west) = (w.in_virtual_host("east").await, w.in_virtual_host("west").await);
    east.queue("q").await;
    west.queue("q").await;
    let relay = connected(w.builder_at(&east.url)).await;
    relay.publish(w.message("q", "first")).await.unwrap();
    w.drained().await;
    relay.shutdown(PATIENCE).await.unwrap();
    assert_eq!(east.take_ids("q").await, ["first"]);
    w.enqueue(w.messages("q", 0..20)).await;
    (east, west)
}

async fn a_relay_for_another_virtual_host_claims_nothing_and_names_both<DB: TestDb>(w: &World<DB>) {
    let (east, west) = serving_east(w).await;
    let names_both =
        |said: &str| said.contains(&w.named("east")) && said.contains(&w.named("west"));
    let started = w.other_builder_at(&west.url).await.start().await;
    match &started {
        Err(error) => assert!(names_both(&error.to_string()), "{error}"),
        Ok(relay) => {
            until("its health names both", async || {
                assert_eq!(west.depth("q").await, 0, "it sends to the wrong virtual host");
                names_both(&format!("{:?}", relay.health()))
            })
            .await;
            assert!(!relay.health().is_healthy());
            // `publish` may store the message, but must leave the sending to the right relay.
            let _ = relay.publish(w.message("nowhere", "published").allow_unroutable()).await;
        }
    }
    let is_unclaimed = async || w.count("outbox_messages WHERE token > 0").await == 0;
    throughout(ms(500), "nothing is claimed", is_unclaimed).await;
    assert!(started.as_ref().ok().is_none_or(|relay| relay.health().confirmed == 0));

    let _relay = connected(w.builder_at(&east.url)).await;
    w.drained().await;
    assert_each_once(&east.take_ids("q").await, &numbered(0..20));
    assert_eq!(west.depth("q").await, 0);
}

async fn the_relay_command_exits_for_another_virtual_host_until_the_setting_is_changed<
    DB: TestDb,
>(
    w: &World<DB>,
) {
    let (_east, west) = serving_east(w).await;
    let relay_to_west = async |args: &[&str]| {
        let relay = command(&w.database_url, &west.url).args(args).spawn().unwrap();
        ends("the relay", finish(relay, b"")).await
    };
    for args in [&["relay", "--until-empty"][..], &["relay"]] {
        let ran = relay_to_west(args).await;
        ran.fails(1, &w.named("east"));
        ran.fails(1, &w.named("west"));
    }
    assert_eq!((west.depth("q").await, w.stats().await.pending), (0, 20));
    assert_eq!(w.cli_json("set").await[0]["vhost"], w.named("east"));

    w.cli(&format!("set vhost {}", w.named("west"))).await.ok();
    relay_to_west(&["relay", "--until-empty"]).await.ok();
    assert_each_once(&west.take_ids("q").await, &numbered(0..20));
}

async fn start_with_hook<DB: TestDb>(w: &World<DB>) -> ReliablePublisher<DB> {
    connected(with_hook(w.builder(), async |_| Ok(()))).await
}

async fn the_hook_sees_every_message_though_a_relay_without_it_runs_too<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.create_records().await;
    let _service = start_with_hook(w).await;
    let sidecar = connected(w.other_builder_at(&w.url).await).await;
    for batch in 0..10 {
        w.enqueue(w.messages("q", batch * 100..batch * 100 + 50)).await;
        sidecar.publish_all(w.messages("q", batch * 100 + 50..batch * 100 + 100)).await.unwrap();
    }
    w.drained().await;
    until("none waits for the hook", async || w.count("outbox_messages").await == 0).await;
    assert_each_once(&w.hooked().await, &numbered(0..1000));
    assert_each_once(&w.take_ids("q").await, &numbered(0..1000));
}

async fn a_relay_without_the_hook_leaves_confirmed_messages_to_one_that_has_it<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.create_records().await;
    start_with_hook(w).await.shutdown(PATIENCE).await.unwrap();
    // A message that only waits for the hook must not hold up the rest of its ordering key.
    w.enqueue((0..200).map(|n| w.message("q", n).with_ordering_key((n % 50).to_string()))).await;
    let _sidecar = w.spawn_relay(&w.url);
    w.until_depth("q", 200).await;
    until("status counts them", async || {
        assert_eq!(w.count("outbox_messages").await, 200, "they are deleted without the hook");
        status(w).await["awaiting_hook"] == 200
    })
    .await;
    let table = w.cli("status").await.ok();
    assert!(table.lines().any(|line| line.contains("hook") && line.contains("200")), "{table}");

    let _service = start_with_hook(w).await;
    until("none waits for the hook", async || status(w).await["awaiting_hook"] == 0).await;
    assert_each_once(&w.hooked().await, &numbered(0..200));
    assert_each_once(&w.take_ids("q").await, &numbered(0..200));
}

async fn a_handlers_retries_and_replays_never_reach_the_hook<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.create_records().await;
    let builder = Consumer::builder(start_with_hook(w).await, w.named("q"));
    let builder = builder.retry_policy(quick_retries(2));
    let consumer = Recorder::broken(builder, |_| Some("broken".into())).await;
    w.enqueue([w.message("q", "own")]).await;
    w.send_ids("q", ["another service's"]).await;
    w.until_dead(2).await;
    consumer.mend();
    w.outbox.dead_letters().replay(Filter::all()).await.unwrap();
    w.until_effects(2).await;
    until("all is settled", async || w.count("outbox_messages").await == 0).await;
    assert_eq!(w.hooked().await, ["own"]);
}

async fn the_replay_of_an_archived_message_never_reaches_the_hook<DB: TestDb>(w: &World<DB>) {
    w.queue("dead").await;
    let expires_at_once = [
        ("x-message-ttl", 0.into()),
        ("x-dead-letter-exchange", text(&w.name)),
        ("x-dead-letter-routing-key", text("dead")),
    ];
    w.queue_with("q", expires_at_once).await;
    w.create_records().await;
    let _service = start_with_hook(w).await;
    w.enqueue([w.message("q", "own")]).await;
    w.send_ids("q", ["another service's"]).await;
    w.until_depth("dead", 2).await;
    w.archiver("dead").run_until_empty().await.unwrap();
    assert_eq!(w.outbox.dead_letters().replay(Filter::all()).await.unwrap(), 2);
    w.until_depth("dead", 2).await;
    until("all is settled", async || w.count("outbox_messages").await == 0).await;
    assert_eq!(w.hooked().await, ["own"]);
}

/// Two relays with a lease of 2 s share `hook`. One sends messages 0 to 7, and gets the confirms
/// for 4 to 7 only when the hook has accepted three others: it must keep those claims meanwhile.
async fn assert_a_slow_hook_causes_no_duplicate<DB: TestDb, F>(
    w: &World<DB>,
    hook: impl Fn(Vec<String>) -> F + Clone + Send + Sync + 'static,
    accepted: usize,
) where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    w.queue("q").await;
    w.bind("q", &w.name, "withheld").await;
    w.create_records().await;
    w.enqueue([w.messages("q", 0..4), w.messages("withheld", 4..8)].concat()).await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.withhold = Some(""));
    let relay = async |url: &str| {
        let builder = w.other_builder_at(url).await.lease(ms(2000)).confirm_timeout(PATIENCE);
        // With its window full, the first relay cannot win back a claim that it has let lapse.
        connected(with_hook(builder.window(8, 1 << 20), hook.clone())).await
    };
    let _first = relay(&proxy.url).await;
    until("it has sent them all", async || proxy.seen().withheld == 8).await;
    let _second = relay(&w.url).await;
    proxy.set(|faults| faults.withhold = Some("withheld"));
    until("the hook accepts three", async || {
        // On SQLite the hook holds the write lock, so nobody can renew or claim meanwhile.
        let lapsed = "outbox_messages WHERE routing_key = 'withheld'
                      AND token NOT IN (SELECT token FROM outbox_workers)";
        assert!(!DB::POSTGRES || w.count(lapsed).await == 0, "claims lapse behind the hook");
        w.count("hooked").await >= 3
    })
    .await;
    throughout(ms(1500), "none is sent again", async || w.depth("q").await == 8).await;
    proxy.heal();
    until("the hook accepts the rest", async || w.hooked().await.len() >= accepted).await;
    assert_eq!(w.hooked().await.len(), accepted);
    assert_each_once(&w.take_ids("q").await, &numbered(0..8));
}

async fn a_hook_that_outlasts_the_lease_causes_no_duplicate<DB: TestDb>(w: &World<DB>) {
    let hook = async |_| {
        sleep(ms(3000)).await;
        Ok(())
    };
    assert_a_slow_hook_causes_no_duplicate(w, hook, 8).await;
}

async fn the_search_for_a_message_that_a_slow_hook_refuses_causes_no_duplicate<DB: TestDb>(
    w: &World<DB>,
) {
    let hook = async |ids: Vec<String>| {
        sleep(ms(1500)).await;
        if ids.iter().any(|id| id == "1") { Err("refused".into()) } else { Ok(()) }
    };
    assert_a_slow_hook_causes_no_duplicate(w, hook, 7).await;
}

/// Runs `action` on 1,199 dead letters, which is more than one batch. After the first batch,
/// message 1100 dies: it was enqueued before some of them, but nobody has seen it as a dead letter.
async fn assert_spares_what_dies_meanwhile<DB: TestDb>(
    w: &World<DB>,
    action: impl AsyncFnOnce(lapin_outbox::DeadLetters<DB>) -> Result<u64, lapin_outbox::Error>,
) {
    w.kill(w.messages("typo", 0..1200)).await;
    w.outbox.dead_letters().replay(Filter::all().id("1100")).await.unwrap();
    let (database_url, amqp_url, died) = (w.database_url.clone(), w.url.clone(), OnceLock::new());
    let letters = w.outbox.dead_letters().with_progress(move |done| {
        died.get_or_init(|| {
            assert!(done < 1100, "the first batch took {done}");
            let mut relay = command(&database_url, &amqp_url);
            relay.args(["relay", "--until-empty", "--max-attempts", "1"]);
            assert_eq!(relay.as_std_mut().output().unwrap().status.code(), Some(3));
        });
    });
    assert_eq!(action(letters).await.unwrap(), 1199);
    assert_eq!(w.dead_ids().await, ["1100"]);
}

async fn purge_spares_an_older_message_that_dies_meanwhile<DB: TestDb>(w: &World<DB>) {
    assert_spares_what_dies_meanwhile(w, async |letters| letters.purge(Filter::all()).await).await;
}

async fn discard_spares_an_older_message_that_dies_meanwhile<DB: TestDb>(w: &World<DB>) {
    assert_spares_what_dies_meanwhile(w, async |letters| letters.discard(Filter::all()).await)
        .await;
}

#[test]
fn an_outbox_writes_where_its_relay_reads_whatever_the_transactions_search_path() {
    run(async |w: &World<Postgres>| {
        w.queue("q").await;
        let other = World::<Postgres>::new().await;
        let mut tx = w.outbox.begin().await.unwrap();
        Postgres::run(&mut tx, format!("SET LOCAL search_path = {}", other.name)).await.unwrap();
        w.outbox.enqueue(&mut tx, w.message("q", 1).with_idempotency_key("once")).await.unwrap();
        let path_is_kept = format!("SELECT count(*) WHERE current_schema() = '{}'", other.name);
        let path_is_kept = Postgres::ints(&mut tx, path_is_kept).await == [1];
        tx.commit().await.unwrap();
        let strays = other.count("outbox_messages").await;
        let stray_keys = other.count("outbox_idempotency_keys").await;
        other.destroy().await;

        assert_eq!((strays, stray_keys), (0, 0), "it wrote to the other schema");
        assert!(path_is_kept, "it changed the application's search_path");
        w.cli("relay --until-empty").await.ok();
        assert_eq!(w.take_ids("q").await, ["1"]);
    });
}

/// Makes every stored time older, as if `millis` had passed.
async fn let_time_pass<DB: TestDb>(w: &World<DB>, millis: u64) {
    w.sql(format!(
        "UPDATE outbox_messages SET enqueued_at = enqueued_at - {millis}, due_at = due_at - {millis};
         UPDATE outbox_idempotency_keys
         SET stored_at = stored_at - {millis}, expires_at = expires_at - {millis}"
    ))
    .await;
}

async fn an_idempotency_key_lasts_while_its_message_waits_and_for_the_period_after<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let once = |key: &str| w.message("q", key).with_idempotency_key(key);
    w.enqueue([once("sent")]).await;
    w.cli("relay --until-empty").await.ok();
    w.enqueue([once("scheduled").with_delay(ms(3 * DAY)), once("unsent")]).await;

    // The period is a day.
    let_time_pass(w, 2 * DAY).await;
    for key in ["scheduled", "unsent"] {
        assert!(w.is_duplicate(once(key)).await, "{key} is forgotten while its message waits");
    }
    let relay = w.start().await;
    w.until_pending(1).await;
    let is_pruned = async || w.count("outbox_idempotency_keys WHERE name = 'sent'").await == 0;
    until("the key of the message that was sent long ago is pruned", is_pruned).await;
    relay.shutdown(PATIENCE).await.unwrap();
    assert!(w.is_duplicate(once("scheduled")).await, "it is pruned while its message waits");
    assert!(w.is_duplicate(once("unsent")).await, "it is forgotten as soon as its message is sent");

    let_time_pass(w, DAY + DAY / 2).await;
    w.cli("relay --until-empty").await.ok();
    assert_eq!(w.take_ids("q").await, ["sent", "unsent", "scheduled"]);
    assert!(w.is_duplicate(once("scheduled")).await, "it is forgotten as soon as it is sent");
    assert!(!w.is_duplicate(once("unsent")).await, "it is remembered beyond the period");
}

#[test]
fn on_sqlite_a_hook_that_publishes_is_told_to_enqueue() {
    run(async |w: &World<Sqlite>| {
        w.queue("q").await;
        w.create_records().await;
        let slot = Arc::new(OnceLock::<ReliablePublisher<Sqlite>>::new());
        let (publisher, message) = (slot.clone(), w.message("q", "from the hook"));
        let (answers, mut answered) = tokio::sync::mpsc::unbounded_channel();
        let builder = with_hook(w.builder(), move |_| {
            let (publisher, message) = (publisher.get().unwrap().clone(), message.clone());
            let answers = answers.clone();
            async move { Ok(answers.send(publisher.publish(message).await.map(drop))?) }
        });
        slot.set(connected(builder).await).unwrap();
        w.enqueue([w.message("q", 1)]).await;
        let refused = ends("the hook's `publish`", answered.recv()).await.unwrap().unwrap_err();
        assert!(refused.to_string().contains("`enqueue` in the transaction"), "{refused}");
        w.drained().await;
        assert_eq!(w.take_ids("q").await, ["1"]);
    });
}

/// Without `fullfsync`, a commit on macOS may still be in the drive's cache.
#[test]
fn sqlite_is_opened_with_fullfsync() {
    run(async |w: &World<Sqlite>| {
        let mut writer = w.outbox.begin().await.unwrap();
        assert_eq!(Sqlite::ints(&mut writer, "PRAGMA fullfsync".into()).await, [1]);
        assert_eq!(w.ints("PRAGMA fullfsync").await, [1]);
    });
}

async fn replaying_a_dead_letter_with_no_destination_asks_for_one<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.kill([Message::new("", "", "body").with_id("homeless")]).await;
    let refused = w.cli("dead replay --all").await;
    refused.fails(1, "--to-exchange");
    refused.fails(1, "--to-routing-key");
    assert_eq!((w.dead_ids().await, w.stats().await.pending), (vec!["homeless".to_owned()], 0));

    w.cli(&format!("dead replay --all --to-exchange {} --to-routing-key q", w.name)).await.ok();
    w.cli("relay --until-empty").await.ok();
    assert_eq!(w.take_ids("q").await, ["homeless"]);
}

async fn set_prints_and_changes_each_setting<DB: TestDb>(w: &World<DB>) {
    let settings = async || w.cli_json("set").await.remove(0);
    let assert_shows = async |name: &str, value: &str| {
        let table = w.cli("set").await.ok();
        let line = table.lines().find_map(|line| line.trim_start().strip_prefix(name));
        assert!(line.is_some_and(|rest| rest.trim_start().starts_with(value)), "{table}");
    };
    let defaults = settings().await;
    let changes = [("keep-sent", "7d"), ("confirm-hook", "on"), ("vhost", "orders")];
    for (name, value) in changes {
        let mut expected = settings().await;
        w.cli(&format!("set {name} {value}")).await.ok();
        assert_shows(name, value).await;
        let changed = settings().await;
        assert_ne!(&changed[name], expected.get(name).expect(name));
        expected[name] = changed[name].clone();
        assert_eq!(changed, expected, "setting {name} changed another setting");
    }
    assert_eq!(settings().await["vhost"], "orders");
    for name in ["keep-sent", "confirm-hook"] {
        w.cli(&format!("set {name} off")).await.ok();
        assert_shows(name, "off").await;
        assert_eq!(settings().await[name], defaults[name]);
    }
}

async fn set_refuses_bad_names_and_values_and_changes_nothing<DB: TestDb>(w: &World<DB>) {
    let before = w.cli_json("set").await;
    let too_long = format!("vhost {}", "v".repeat(256));
    let cases = [
        ("colour blue", "colour"),
        ("keep-sent soon", "keep-sent"),
        ("keep-sent 7", "keep-sent"),
        ("confirm-hook maybe", "confirm-hook"),
        (&too_long, "vhost"),
        ("keep-sent", ""),
    ];
    for (args, named) in cases {
        w.cli(&format!("set {args}")).await.fails(2, named);
    }
    assert_eq!(w.cli_json("set").await, before);
}
