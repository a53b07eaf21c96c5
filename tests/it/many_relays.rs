//! Relays that crash, pause, and share one outbox.

use std::assert_matches;

use futures_util::future::join_all;
use lapin_outbox::{Broker, Outbox, Outcome, ReliablePublisher};
use sqlx::pool::PoolOptions;

use crate::support::*;

on_both!(
    another_relay_finishes_after_a_kill_between_claim_and_send,
    another_relay_finishes_after_a_kill_between_send_and_confirm,
    another_relay_finishes_after_a_kill_between_confirm_and_settle,
    four_relays_duplicate_nothing_when_confirms_are_slower_than_the_lease,
    a_relay_that_wakes_after_its_lease_changes_nothing,
    a_clean_shutdown_hands_over_at_once,
    a_receipt_resolves_when_another_process_sends_the_message,
    eight_writers_and_two_relay_processes_share_a_database,
    a_pool_of_one_connection_is_enough,
);

const WINDOW: usize = 4096;
const BACKLOG: usize = 5000;

/// Starts a relay process, lets it claim a window, and kills it once `reach` is done.
async fn kill_and_take_over<DB: TestDb, Held>(
    w: &World<DB>,
    faults: fn(&mut Faults),
    reach: impl AsyncFnOnce(&Proxy) -> Held,
) -> usize {
    w.queue("q").await;
    w.enqueue(w.messages("q", 0..BACKLOG)).await;
    let proxy = w.proxy().await;
    proxy.set(faults);
    let mut relay = w.spawn_relay(&proxy.url);
    until("a window is sent", async || proxy.seen().publishes == WINDOW).await;
    let held = reach(&proxy).await;
    relay.kill().await.unwrap();
    drop(held);
    let _next = w.builder().start().await.unwrap();
    until("another relay finishes", async || w.stats().await.pending == 0).await;
    duplicates(&w.take_ids("q").await, &numbered(0..BACKLOG))
}

async fn another_relay_finishes_after_a_kill_between_claim_and_send<DB: TestDb>(w: &World<DB>) {
    assert_eq!(
        kill_and_take_over(w, |faults| faults.swallow_messages = true, async |_| ()).await,
        0
    );
}

async fn another_relay_finishes_after_a_kill_between_send_and_confirm<DB: TestDb>(w: &World<DB>) {
    let arrive =
        async |proxy: &Proxy| until("they arrive", async || proxy.seen().withheld == WINDOW).await;
    assert_eq!(kill_and_take_over(w, |faults| faults.withhold = Some(""), arrive).await, WINDOW);
}

async fn another_relay_finishes_after_a_kill_between_confirm_and_settle<DB: TestDb>(w: &World<DB>) {
    let confirm = async |proxy: &Proxy| {
        until("they arrive", async || proxy.seen().withheld == WINDOW).await;
        let lock = w.lock_table().await;
        proxy.heal();
        throughout(ms(500), "none is settled", async || w.stats().await.pending == BACKLOG as u64)
            .await;
        lock
    };
    assert_eq!(kill_and_take_over(w, |faults| faults.withhold = Some(""), confirm).await, WINDOW);
}

async fn four_relays_duplicate_nothing_when_confirms_are_slower_than_the_lease<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.withhold = Some(""));
    let relay = async |_| {
        connected(w.other_builder_at(&proxy.url).await.lease(ms(3000)).window(100, 1 << 20)).await
    };
    let relays = join_all((0..4).map(relay)).await;
    // One has room to spare, and would take any claim that ran out.
    w.enqueue(w.messages("q", 0..350)).await;
    until("all are in flight", async || proxy.seen().withheld == 350).await;
    throughout(ms(7000), "none is sent again", async || proxy.seen().publishes == 350).await;
    proxy.heal();
    let key = |n: usize| w.message("q", n).with_ordering_key((n % 50).to_string());
    w.enqueue(w.messages("q", 350..4000).into_iter().chain((4000..5000).map(key))).await;
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &numbered(0..5000));
    assert!(relays.iter().all(|relay| relay.health().confirmed >= 50));
}

async fn a_relay_that_wakes_after_its_lease_changes_nothing<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.enqueue([w.message("q", "routed"), w.message("later", "returned")]).await;
    let (first, second) = (w.proxy().await, w.proxy().await);
    first.set(|faults| faults.withhold = Some(""));
    let mut sleeper = command(&w.database_url, &first.url);
    let sleeper = sleeper.args(["relay", "--max-attempts", "1"]).spawn().unwrap();
    until("both are in flight", async || first.seen().withheld == 2).await;
    // Not in the middle of a write: a process that is paused keeps SQLite's lock.
    let lock = w.lock_table().await;
    signal(&sleeper, "STOP").await;
    drop(lock);

    w.bind("q", &w.name, "later").await;
    second.set(|faults| faults.withhold = Some(""));
    let _successor = connected(w.builder_at(&second.url)).await;
    until("they are taken over", async || second.seen().withheld == 2).await;
    first.heal();
    signal(&sleeper, "CONT").await;
    signal(&sleeper, "TERM").await;
    assert_eq!(finish(sleeper, b"").await.ok(), "0 confirmed, 0 dead-lettered, 2 pending\n");
    second.heal();
    w.drained().await;
    assert!(w.dead().await.is_empty());
}

async fn a_clean_shutdown_hands_over_at_once<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.enqueue((0..100).map(|n| w.message("q", n).with_ordering_key("k"))).await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.withhold = Some(""));
    let hour = ms(3_600_000);
    let leaving = connected(w.builder_at(&proxy.url).lease(hour)).await;
    w.until_claimed(100).await;
    until("the first is in flight", async || proxy.seen().withheld == 1).await;
    let _staying = connected(w.other_builder_at(&w.url).await).await;
    tokio::join!(biased; leaving.shutdown(PATIENCE), async { proxy.heal() }).0.unwrap();
    w.drained().await;
    assert_eq!(w.take_ids("q").await, numbered(0..100));
}

async fn a_receipt_resolves_when_another_process_sends_the_message<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.down = true);
    let cut_off = w.builder_at(&proxy.url).start().await.unwrap();
    let receipts = cut_off.publish_all(w.messages("q", 0..3000)).await.unwrap();
    let doomed = cut_off.publish(w.message("nowhere", "doomed")).await.unwrap();
    let (_, outcome) =
        tokio::join!(w.cli("relay --until-empty --max-attempts 1"), doomed.wait(PATIENCE));
    assert_matches!(outcome, Outcome::Dead(letter) if letter.message.id() == "doomed");
    for receipt in receipts {
        assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    }
}

async fn eight_writers_and_two_relay_processes_share_a_database<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.sql("CREATE TABLE orders (id BIGINT)").await;
    let relays = [w.spawn_relay(&w.url), w.spawn_relay(&w.url)];
    let write = async |writer: usize| {
        let outbox = DB::open(&w.database_url).await;
        for n in writer * 150..writer * 150 + 150 {
            let mut tx = outbox.begin().await.unwrap();
            // Reading first is what makes a deferred SQLite transaction fail.
            DB::ints(&mut tx, "SELECT count(*) FROM orders".into()).await;
            DB::run(&mut tx, format!("INSERT INTO orders VALUES ({n})")).await.unwrap();
            outbox.enqueue(&mut tx, w.message("q", n)).await.unwrap();
            tx.commit().await.unwrap();
        }
    };
    join_all((0..8).map(write)).await;
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &numbered(0..1200));
    for relay in relays {
        signal(&relay, "TERM").await;
        let ran = finish(relay, b"").await;
        assert!(ran.code == 0 && !ran.err.contains("WARN"), "{}", ran.err);
    }
}

/// Uses every part of the outbox that touches the database, from several tasks at once.
pub async fn exercise<DB: TestDb>(w: &World<DB>, outbox: Outbox<DB>) {
    w.queue("q").await;
    outbox.migrate().await.unwrap();
    let builder = ReliablePublisher::builder(outbox.clone(), Broker::url(&w.url).unwrap());
    let builder =
        builder.on_confirmed(|tx, _| Box::pin(async { Ok(DB::run(tx, "SELECT 1".into()).await?) }));
    let publisher = connected(builder.retry_policy(quick_retries(2))).await;
    let write = async |n: usize| {
        let mut tx = outbox.begin().await.unwrap();
        let later = w.message("q", format!("cancelled {n}")).with_delay(PATIENCE);
        outbox
            .enqueue_all(&mut tx, [w.message("q", n).with_ordering_key("k"), later.clone()])
            .await
            .unwrap();
        outbox.cancel(&mut tx, later.id()).await.unwrap();
        tx.commit().await.unwrap();
        let message = w.message("typo", 50 + n).with_idempotency_key(n.to_string());
        let receipt = publisher.publish(message).await.unwrap();
        assert_matches!(receipt.wait(PATIENCE).await, Outcome::Dead(_));
        let letter = lapin_outbox::Filter::all().id(receipt.id());
        outbox.dead_letters().replay_to(letter, None, "q").await.unwrap();
    };
    join_all((0..50).map(write)).await;
    until("it drains", async || outbox.stats().await.unwrap() == Default::default()).await;
    assert_each_once(&w.take_ids("q").await, &numbered(0..100));
    assert!(publisher.health().is_healthy());
}

async fn a_pool_of_one_connection_is_enough<DB: TestDb>(w: &World<DB>) {
    let options = w.outbox.pool().connect_options().as_ref().clone();
    exercise(w, Outbox::new(PoolOptions::new().max_connections(1).connect_lazy_with(options)))
        .await;
}
