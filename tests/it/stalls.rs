//! No backlog, refused row, failover or change of clock stops the messages that could be sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join_all;
use lapin_outbox::{Broker, Filter, Message, Outbox, ReliablePublisher};
use sqlx::pool::PoolOptions;
use sqlx::{Postgres, Sqlite};

use crate::cli::status;
use crate::support::*;

on_both!(
    a_good_message_passes_a_backlog_for_100_missing_exchanges,
    #[ignore = "slow"]
    a_good_message_passes_a_million_for_10_000_missing_exchanges,
    a_late_commit_is_found_among_20_000_parked_keys,
    #[ignore = "slow"]
    a_late_commit_is_found_among_a_million_parked_keys,
    a_sequence_that_is_set_back_stops_nothing_and_repeats_nothing,
    the_relay_puts_the_sequence_right_so_that_keys_keep_their_order,
    a_message_that_cannot_be_deleted_stops_no_other,
    a_message_that_cannot_become_a_dead_letter_stops_no_other,
    a_message_that_the_archiver_cannot_store_stops_no_other,
    a_message_that_the_inbox_refuses_stops_no_other,
    a_message_that_the_consumer_cannot_store_stops_no_other,
    a_message_with_no_delay_is_due_after_the_clock_steps_back,
);

/// Stores messages far faster than `enqueue` would. `exchange` and `ordering_key` are SQL, in which
/// `n` numbers the rows from 0.
async fn insert_rows<DB: TestDb>(w: &World<DB>, rows: usize, exchange: &str, ordering_key: &str) {
    let (now, no_properties, body) = (now_in_millis(), DB::blob(&[0, 0]), DB::blob(b""));
    w.sql(format!(
        "INSERT INTO outbox_messages (token, lease_until, enqueued_at, due_at, mandatory, id,
                                      exchange, routing_key, ordering_key, properties, body)
         WITH RECURSIVE numbers (n) AS (
             SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {rows}
         )
         SELECT -1000000000000000000, {now}, {now}, {now}, true, 'backlog ' || n,
                {exchange}, 'q', {ordering_key}, {no_properties}, {body}
         FROM numbers"
    ))
    .await;
}

/// The rows and index entries that Postgres has read from the outbox's tables, and the messages
/// that it has deleted. Each connection reports both together, a little after the fact.
async fn rows_read_and_deleted<DB: TestDb>(w: &World<DB>) -> (i64, i64) {
    let sum = |column: &str, view: &str| {
        format!("(SELECT sum({column}) FROM {view} WHERE schemaname = current_schema())")
    };
    let read =
        [sum("seq_tup_read", "pg_stat_user_tables"), sum("idx_tup_read", "pg_stat_user_indexes")];
    let deleted =
        "SELECT n_tup_del FROM pg_stat_user_tables WHERE relid = 'outbox_messages'::regclass";
    let both = format!("SELECT unnest(ARRAY[({})::BIGINT, ({deleted})])", read.join(" + "));
    let both = w.ints(both).await;
    (both[0], both[1])
}

/// Sends three messages. The transaction of one, with `late_key`, stays open for half a second,
/// and where the database allows it the other two overtake it.
async fn send_with_a_late_commit<DB: TestDb>(w: &World<DB>, late_key: &str) {
    let overtake = async || {
        w.enqueue([w.message("q", "plain"), w.step("q", "prompt", 0)]).await;
        w.until_depth("q", 2).await;
    };
    if !DB::POSTGRES {
        overtake().await;
    }
    let mut late = w.outbox.begin().await.unwrap();
    w.outbox.enqueue(&mut late, w.step("q", late_key, 0)).await.unwrap();
    if DB::POSTGRES {
        overtake().await;
    }
    throughout(ms(500), "it is unsent", async || w.depth("q").await == 2).await;
    late.commit().await.unwrap();
    w.until_depth("q", 3).await;
    let expected = ["plain".to_owned(), "prompt 0".to_owned(), format!("{late_key} 0")];
    assert_each_once(&w.take_ids("q").await, &expected);
}

/// Sends good messages until the backlog costs them nothing: three rounds in a row each read fewer
/// rows than one pass over the backlog would. Only Postgres counts what it reads.
async fn send_until_the_backlog_is_not_read<DB: TestDb>(w: &World<DB>, backlog: usize) {
    // These sort before, among and after the ordering keys of a backlog.
    let late_keys = ["a", "key 5 and a half", "z"];
    if !DB::POSTGRES {
        for key in late_keys {
            send_with_a_late_commit(w, key).await;
        }
        return;
    }
    // The relay may first have to move the backlog aside, which reads it.
    let (mut costs, rounds) = (Vec::new(), 20 + backlog / 10_000);
    for key in late_keys.into_iter().cycle().take(rounds) {
        let (read, deleted) = rows_read_and_deleted(w).await;
        send_with_a_late_commit(w, key).await;
        until("Postgres has counted", async || rows_read_and_deleted(w).await.1 >= deleted + 3)
            .await;
        costs.push((rows_read_and_deleted(w).await.0 - read) as usize);
        if costs.last_chunk::<3>().is_some_and(|last| last.iter().all(|read| *read < backlog)) {
            return;
        }
    }
    panic!("rounds of three messages read {costs:?} rows");
}

async fn pass_missing_exchanges<DB: TestDb>(w: &World<DB>, rows: usize, exchanges: usize) {
    w.queue("q").await;
    insert_rows(w, rows, &format!("'{}.' || (n % {exchanges})", w.named("missing")), "NULL").await;
    w.enqueue([w.message("q", "good")]).await;
    let proxy = w.proxy().await;
    let _relay = connected(w.other_builder_at(&proxy.url).await).await;
    // Meeting a destination takes a few sends, each of which closes a channel.
    let meeting = PATIENCE * (1 + exchanges as u32 / 2000);
    within(meeting, "the good message arrives", async || {
        let sent = proxy.seen().publishes;
        assert!(sent < rows / 5, "it has tried {sent} of the backlog first");
        w.depth("q").await == 1
    })
    .await;
    assert_eq!(w.take_ids("q").await, ["good"]);

    let held = async || status(w).await["held"].as_u64().expect("a count of held messages");
    within(meeting, "most of the backlog is held", async || held().await as usize > rows / 2).await;
    send_until_the_backlog_is_not_read(w, rows).await;
    w.until_pending(rows as u64).await;
}

async fn a_good_message_passes_a_backlog_for_100_missing_exchanges<DB: TestDb>(w: &World<DB>) {
    pass_missing_exchanges(w, 50_000, 100).await;
}

async fn a_good_message_passes_a_million_for_10_000_missing_exchanges<DB: TestDb>(w: &World<DB>) {
    pass_missing_exchanges(w, 1_000_000, 10_000).await;
}

async fn pass_parked_keys<DB: TestDb>(w: &World<DB>, keys: usize) {
    w.queue("q").await;
    let exchange = format!("'{}'", w.name);
    insert_rows(w, keys, &exchange, "'key ' || n").await;
    let kept =
        "seq, enqueued_at, mandatory, id, exchange, routing_key, ordering_key, properties, body";
    w.sql(format!(
        "INSERT INTO outbox_dead_letters ({kept}, died_at, attempts, reason, detail)
         SELECT {kept}, enqueued_at, 1, 'unroutable', 'NO_ROUTE' FROM outbox_messages;
         DELETE FROM outbox_messages"
    ))
    .await;
    insert_rows(w, keys, &exchange, "'key ' || n").await;
    let _relay = connected(w.other_builder_at(&w.url).await).await;
    send_until_the_backlog_is_not_read(w, keys).await;
    assert_eq!(w.stats().await.parked, keys as u64);

    // Setting a key's messages aside must not keep them from following its dead letter.
    w.outbox.dead_letters().replay(Filter::all().id("backlog 7")).await.unwrap();
    w.until_depth("q", 2).await;
}

async fn a_late_commit_is_found_among_20_000_parked_keys<DB: TestDb>(w: &World<DB>) {
    pass_parked_keys(w, 20_000).await;
}

async fn a_late_commit_is_found_among_a_million_parked_keys<DB: TestDb>(w: &World<DB>) {
    pass_parked_keys(w, 1_000_000).await;
}

/// Logical replication copies a table's rows, but not its sequence.
async fn set_the_sequence_back<DB: TestDb>(w: &World<DB>) {
    w.sql(if DB::POSTGRES {
        "SELECT setval(pg_get_serial_sequence('outbox_messages', 'seq'), 1, false)"
    } else {
        "UPDATE sqlite_sequence SET seq = 0 WHERE name = 'outbox_messages'"
    })
    .await;
}

async fn a_sequence_that_is_set_back_stops_nothing_and_repeats_nothing<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.kill([w.message("typo", "before")]).await;
    set_the_sequence_back(w).await;
    // This gets the number that the dead letter has.
    w.enqueue([w.message("typo", "after")]).await;
    w.enqueue(w.messages("q", 0..6000)).await;
    let relay = connected(w.builder().retry_policy(quick_retries(1))).await;
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &numbered(0..6000));
    let both = ["before", "after"].map(String::from);
    assert_each_once(&w.dead_ids().await, &both);
    until("it is healthy", async || relay.health().is_healthy()).await;

    assert_eq!(w.outbox.dead_letters().replay_to(Filter::all(), None, "q").await.unwrap(), 2);
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &both);
}

async fn the_relay_puts_the_sequence_right_so_that_keys_keep_their_order<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let earlier = (0..100).map(|n| w.message("nowhere", n).allow_unroutable());
    w.kill(earlier.chain([w.step("typo", "key", 0)])).await;
    set_the_sequence_back(w).await;
    let _relay = w.start().await;
    let last_number = if DB::POSTGRES {
        "SELECT coalesce(pg_sequence_last_value(pg_get_serial_sequence('outbox_messages', 'seq')), 0)"
    } else {
        "SELECT seq FROM sqlite_sequence WHERE name = 'outbox_messages'"
    };
    let dead = w.dead().await[0].sequence;
    until("the sequence is right", async || w.ints(last_number).await[0] >= dead).await;

    w.enqueue([w.step("q", "key", 1)]).await;
    assert_eq!(w.stats().await.parked, 1);
    w.outbox.dead_letters().replay_to(Filter::all(), None, "q").await.unwrap();
    w.drained().await;
    assert_eq!(w.take_ids("q").await, ["key 0", "key 1"]);
}

/// Ids that [`refuse`] picks on: more of them than a consumer has handlers.
fn cursed_ids() -> Vec<String> {
    (0..10).map(|n| format!("cursed {n}")).collect()
}

/// Has the database refuse to `INSERT` or `DELETE` those ids in `table`, with a trigger or a
/// constraint. Returns the SQL that puts an end to that.
async fn refuse<DB: TestDb>(w: &World<DB>, action: &str, table: &str) -> String {
    let row = if action == "DELETE" { "OLD" } else { "NEW" };
    let trigger = format!(
        "CREATE TRIGGER curse BEFORE {action} ON {table} FOR EACH ROW WHEN ({row}.id LIKE 'cursed%')"
    );
    let (begin, end) = match (DB::POSTGRES, action) {
        (true, "INSERT") => (
            format!("ALTER TABLE {table} ADD CONSTRAINT curse CHECK (id NOT LIKE 'cursed%')"),
            format!("ALTER TABLE {table} DROP CONSTRAINT curse"),
        ),
        (true, _) => (
            format!(
                "CREATE FUNCTION curse() RETURNS trigger LANGUAGE plpgsql
                 AS $$ BEGIN RAISE 'refused'; END $$;
                 {trigger} EXECUTE FUNCTION curse()"
            ),
            format!("DROP TRIGGER curse ON {table}"),
        ),
        (false, _) => (
            format!("{trigger} BEGIN SELECT RAISE(ABORT, 'refused'); END"),
            "DROP TRIGGER curse".to_owned(),
        ),
    };
    w.sql(begin).await;
    end
}

/// Relays the cursed messages, with `routing_key`, and then more others than the window holds.
/// Those must be settled before `lift` is run, and the cursed ones after it.
async fn relay_past_the_cursed<DB: TestDb>(w: &World<DB>, routing_key: &str, lift: String) {
    w.queue("q").await;
    w.enqueue(cursed_ids().iter().map(|id| w.message(routing_key, id))).await;
    w.enqueue([w.messages("q", 0..500), w.messages("typo", 500..510)].concat()).await;
    let relay = connected(w.builder().window(100, 1 << 20).retry_policy(quick_retries(1))).await;
    w.until_pending(10).await;
    assert_each_once(&w.take_ids("q").await, &numbered(0..500));
    assert_each_once(&w.dead_ids().await, &numbered(500..510));
    w.sql(lift).await;
    w.drained().await;
    until("it is healthy", async || relay.health().is_healthy()).await;
}

async fn a_message_that_cannot_be_deleted_stops_no_other<DB: TestDb>(w: &World<DB>) {
    w.queue("cursed").await;
    relay_past_the_cursed(w, "cursed", refuse(w, "DELETE", "outbox_messages").await).await;
    assert_each_once(&w.take_ids("cursed").await, &cursed_ids());
}

async fn a_message_that_cannot_become_a_dead_letter_stops_no_other<DB: TestDb>(w: &World<DB>) {
    relay_past_the_cursed(w, "typo", refuse(w, "INSERT", "outbox_dead_letters").await).await;
    assert_each_once(&w.dead_ids().await, &[numbered(500..510), cursed_ids()].concat());
}

async fn dead_bodies<DB: TestDb>(w: &World<DB>) -> Vec<String> {
    let body = |message: &Message| String::from_utf8(message.body().to_vec()).unwrap();
    w.dead().await.iter().map(|letter| body(&letter.message)).collect()
}

/// Fills the queue with the cursed messages and then 200 others, and returns all their ids.
async fn send_cursed_and_others<DB: TestDb>(w: &World<DB>) -> Vec<String> {
    w.quorum_queue("q").await;
    let ids = [cursed_ids(), numbered(0..200)].concat();
    w.send_ids("q", &ids).await;
    ids
}

fn count_others(bodies: &[String]) -> usize {
    bodies.iter().filter(|body| !body.starts_with("cursed")).count()
}

async fn a_message_that_the_archiver_cannot_store_stops_no_other<DB: TestDb>(w: &World<DB>) {
    let (ids, lift) =
        (send_cursed_and_others(w).await, refuse(w, "INSERT", "outbox_dead_letters").await);
    let watch = async {
        until("the others are archived", async || count_others(&dead_bodies(w).await) >= 200).await;
        w.sql(lift).await;
        w.until_dead(210).await;
    };
    w.archiver("q").with_prefetch(50).run_until(watch).await.unwrap();
    assert_each_once(&dead_bodies(w).await, &ids);
    w.until_depth("q", 0).await;
}

async fn consume_past_the_cursed<DB: TestDb>(w: &World<DB>, table: &str) {
    w.create_records().await;
    let (ids, lift) = (send_cursed_and_others(w).await, refuse(w, "INSERT", table).await);
    let _consumer = Recorder::start(w.consumer("q").await, async |delivery| {
        let fails = delivery.body().starts_with(b"cursed") && delivery.attempt() == 1;
        if fails { Err("not yet".into()) } else { Ok(()) }
    })
    .await;
    until("the others are handled", async || count_others(&w.effects().await) >= 200).await;
    w.sql(lift).await;
    let ended = async || [w.effects().await, dead_bodies(w).await].concat();
    until("the cursed ones are handled, or dead", async || ended().await.len() >= 210).await;
    assert_each_once(&ended().await, &ids);
}

async fn a_message_that_the_inbox_refuses_stops_no_other<DB: TestDb>(w: &World<DB>) {
    consume_past_the_cursed(w, "outbox_inbox").await;
}

async fn a_message_that_the_consumer_cannot_store_stops_no_other<DB: TestDb>(w: &World<DB>) {
    consume_past_the_cursed(w, "outbox_messages").await;
}

#[test]
fn a_postgres_database_that_is_not_in_utf8_is_refused_at_the_start() {
    run(async |w: &World<Postgres>| {
        let (server, name) = (setting("DATABASE_URL"), &w.name);
        let latin1 = "ENCODING 'LATIN1' LC_COLLATE 'C' LC_CTYPE 'C' TEMPLATE template0";
        on_postgres(&server, format!("CREATE DATABASE {name} {latin1}")).await;
        let options = server.parse::<sqlx::postgres::PgConnectOptions>().unwrap().database(name);
        let pool = sqlx::PgPool::connect_lazy_with(options);
        let migrating = Outbox::new(pool.clone()).migrate().await;
        // Another migration tool may have made the tables, unless the SQL itself refuses.
        let mut conn = pool.acquire().await.unwrap();
        let _ = Postgres::run(&mut conn, w.outbox.migration_sql()).await;
        conn.close().await.unwrap();
        let builder = ReliablePublisher::builder(Outbox::new(pool), Broker::url(&w.url).unwrap());
        let starting = builder.start().await.map(drop);
        on_postgres(&server, format!("DROP DATABASE {name} WITH (FORCE)")).await;

        for outcome in [migrating, starting] {
            let refusal = outcome.expect_err("LATIN1 is accepted").to_string();
            assert!(refusal.contains("UTF"), "{refusal}");
        }
    });
}

/// Starts a publisher, and then makes all its connections read-only, as those to a primary that
/// has been demoted are. New connections are too, for as long as `still_demoted` is set.
async fn publisher_on_a_demoted_primary(
    w: &World<Postgres>,
    still_demoted: bool,
) -> (ReliablePublisher<Postgres>, Arc<AtomicBool>) {
    const READ_ONLY: &str = "SET default_transaction_read_only = on";
    let demoted = Arc::new(AtomicBool::new(false));
    let is_demoted = demoted.clone();
    let pool = PoolOptions::<Postgres>::new().max_connections(4).after_connect(move |conn, _| {
        Postgres::run(conn, if is_demoted.load(SeqCst) { READ_ONLY } else { "SELECT 1" }.into())
    });
    let pool = pool.connect(&w.database_url).await.unwrap();
    let builder =
        ReliablePublisher::builder(Outbox::new(pool.clone()), Broker::url(&w.url).unwrap());
    let publisher = connected(builder).await;
    let mut connections = join_all((0..4).map(|_| pool.acquire())).await;
    for conn in &mut connections {
        Postgres::run(conn.as_mut().unwrap(), READ_ONLY.into()).await.unwrap();
    }
    demoted.store(still_demoted, SeqCst);
    (publisher, demoted)
}

#[test]
fn connections_to_a_demoted_primary_are_replaced() {
    run(async |w: &World<Postgres>| {
        w.queue("q").await;
        let (publisher, _) = publisher_on_a_demoted_primary(w, false).await;
        w.enqueue(w.messages("q", 0..20)).await;
        let mut failures = 0;
        for message in w.messages("q", 20..40) {
            while let Err(error) = publisher.publish(message.clone()).await {
                failures += 1;
                assert!(failures <= 4, "more failures than there were connections: {error}");
            }
        }
        w.drained().await;
        assert_each_once(&w.take_ids("q").await, &numbered(0..40));
        until("it is healthy", async || publisher.health().is_healthy()).await;
    });
}

#[test]
fn inserts_that_fail_show_in_health_until_one_works() {
    run(async |w: &World<Postgres>| {
        w.queue("q").await;
        let (publisher, demoted) = publisher_on_a_demoted_primary(w, true).await;
        publisher.publish(w.message("q", "refused")).await.unwrap_err();
        let says_why =
            || publisher.health().database_error.is_some_and(|e| e.contains("read-only"));
        until("health says why", async || says_why()).await;

        demoted.store(false, SeqCst);
        until("one is stored", async || publisher.publish(w.message("q", 1)).await.is_ok()).await;
        until("it is healthy", async || publisher.health().is_healthy()).await;
        w.drained().await;
        assert_eq!(w.take_ids("q").await, ["1"]);
    });
}

/// The client gives a statement 30 s, so the lock must last several times as long.
#[test]
#[ignore = "slow"]
fn a_long_table_lock_never_leaves_more_backends_than_the_pools_allow() {
    run(async |w: &World<Postgres>| {
        w.queue("q").await;
        // The URL ends with the application's name.
        let url = format!("{}_relay", w.database_url);
        let mut relays = Vec::new();
        for _ in 0..3 {
            let pool = PoolOptions::<Postgres>::new().max_connections(2).connect(&url).await;
            let (outbox, broker) = (Outbox::new(pool.unwrap()), Broker::url(&w.url).unwrap());
            relays.push(connected(ReliablePublisher::builder(outbox, broker)).await);
        }
        let mut lock = w.outbox.begin().await.unwrap();
        Postgres::run(&mut lock, "LOCK TABLE outbox_messages".into()).await.unwrap();
        let waiting = format!(
            "pg_stat_activity WHERE application_name = '{}_relay' AND wait_event_type = 'Lock'",
            w.name
        );
        until("a relay waits for the lock", async || w.count(&waiting).await > 0).await;
        throughout(ms(110_000), "at most six wait", async || w.count(&waiting).await <= 6).await;

        lock.rollback().await.unwrap();
        w.enqueue(w.messages("q", 0..100)).await;
        w.drained().await;
        assert_each_once(&w.take_ids("q").await, &numbered(0..100));
        until("all are healthy", async || relays.iter().all(|one| one.health().is_healthy())).await;
    });
}

async fn a_message_with_no_delay_is_due_after_the_clock_steps_back<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let clock = |hours_ahead: u8| {
        format!(
            "CREATE OR REPLACE FUNCTION statement_timestamp() RETURNS timestamptz STABLE LANGUAGE sql
             AS $$ SELECT pg_catalog.statement_timestamp() + interval '{hours_ahead} hours' $$"
        )
    };
    if DB::POSTGRES {
        w.sql(clock(1)).await;
    }
    w.kill([w.message("typo", "replayed")]).await;
    w.outbox.dead_letters().replay_to(Filter::all(), None, "q").await.unwrap();
    let delayed = w.message("q", "delayed").with_delay(ms(86_400_000));
    w.enqueue([w.message("q", "plain"), w.step("q", "key", 0), w.step("q", "key", 1), delayed])
        .await;
    w.sql(if DB::POSTGRES {
        clock(0)
    } else {
        // SQLite's clock is the machine's, so the stored times move forward instead.
        let columns = ["enqueued_at", "due_at", "lease_until"];
        let later = columns.map(|column| format!("{column} = {column} + 3600000"));
        format!("UPDATE outbox_messages SET {}", later.join(", "))
    })
    .await;

    let scheduled = w.stats().await.scheduled;
    ends("the relay", w.cli("relay --until-empty")).await.ok();
    let due = ["replayed", "plain", "key 0", "key 1"].map(String::from);
    assert_each_once(&w.take_ids("q").await, &due);
    assert_eq!(scheduled, 1);
}

#[test]
fn sqlites_write_ahead_log_shrinks_after_a_backlog_is_drained() {
    run(async |w: &World<Sqlite>| {
        let log = format!("{}-wal", w.database_url.trim_start_matches("sqlite:"));
        let mebibytes = || std::fs::metadata(&log).unwrap().len() >> 20;
        let message = |_| Message::new(&w.name, "nowhere", vec![7; 64 << 10]).allow_unroutable();
        w.enqueue((0..2400).map(message)).await;
        let peak = mebibytes();
        assert!(peak >= 150, "one transaction of 150 MiB left a log of {peak} MiB");
        let _relay = w.start().await;
        w.drained().await;
        until("the log has shrunk", async || mebibytes() < peak / 2).await;
    });
}
