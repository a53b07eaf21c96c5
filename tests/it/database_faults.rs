//! When the database fails, `publish` tells the truth, and the relay retries writes, not sends.

use std::path::PathBuf;

use lapin_outbox::{Broker, Message, Outbox, Outcome, PublishError, ReliablePublisher};
use sqlx::pool::PoolOptions;
use sqlx::{Postgres, Sqlite};
use tokio::process::Command;

use crate::support::*;

on_both!(
    #[ignore = "needs root, to mount a small disk"]
    a_full_disk_loses_nothing_and_resends_nothing,
);

/// Has the broker confirm 100 messages just as `fault` strikes. That lasts longer than the lease,
/// and until `mend` is called.
async fn strike_after_the_confirm<DB: TestDb, Held>(
    w: &World<DB>,
    relay: Outbox<DB>,
    fault: impl AsyncFnOnce(&ReliablePublisher<DB>) -> Held,
    mend: impl AsyncFnOnce(Held),
) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.withhold = Some("q"));
    let builder = ReliablePublisher::builder(relay, Broker::url(&proxy.url).unwrap());
    let publisher = connected(builder.lease(ms(1000)).confirm_timeout(PATIENCE)).await;
    let receipts = publisher.publish_all(w.messages("q", 0..100)).await.unwrap();
    until("they have arrived", async || proxy.seen().withheld == 100).await;
    let held = fault(&publisher).await;
    proxy.heal();
    until("health shows it", async || publisher.health().database_error.is_some()).await;
    assert_eq!(receipts[0].wait(ms(1500)).await, Outcome::Pending(None));

    mend(held).await;
    for receipt in receipts {
        assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    }
    until("it is healthy again", async || publisher.health().is_healthy()).await;
    assert_each_once(&w.take_ids("q").await, &numbered(0..100));
    assert_eq!(publisher.health().restarts, 0);
}

async fn assert_not_stored<DB: TestDb>(w: &World<DB>, publisher: &ReliablePublisher<DB>) {
    let refused = publisher.publish(w.message("q", "refused")).await;
    assert!(matches!(refused, Err(PublishError::NotStored { .. })), "{refused:?}");
}

/// Gives up on an unreachable server sooner than sqlx would.
async fn impatient<DB: TestDb>(url: &str) -> Outbox<DB> {
    Outbox::new(PoolOptions::new().acquire_timeout(ms(2000)).connect(url).await.unwrap())
}

#[test]
fn sqlites_write_lock_held_past_its_timeout_delays_the_write_and_repeats_no_send() {
    run(async |w: &World<Sqlite>| {
        let options = w.outbox.pool().connect_options().as_ref().clone().busy_timeout(ms(200));
        let lock = async |publisher: &_| {
            let lock = w.lock_table().await;
            assert_not_stored(w, publisher).await;
            lock
        };
        let relay = Outbox::new(PoolOptions::new().connect_lazy_with(options));
        strike_after_the_confirm(w, relay, lock, async |lock| drop(lock)).await;
    });
}

#[test]
#[ignore = "needs a server of its own"]
fn a_postgres_restart_or_crash_delays_the_write_and_repeats_no_send() {
    for crash in [false, true] {
        run(async |w: &World<Postgres>| {
            let server = Server::new("postgres");
            let w = &w.elsewhere(&server.start().await, &w.url).await;
            let stop = async |publisher: &_| {
                if crash {
                    server.kill().await
                } else {
                    server.stop().await
                }
                assert_not_stored(w, publisher).await;
            };
            let relay = impatient(&w.database_url).await;
            strike_after_the_confirm(w, relay, stop, async |()| drop(server.start().await)).await;
            w.remove_queue("q").await;
        });
    }
}

#[test]
fn a_commit_whose_answer_is_lost_is_reported_as_maybe_stored_and_is_sent() {
    run(async |w: &World<Postgres>| {
        w.queue("q").await;
        let link = Proxy::tcp(&w.database_url).await;
        let builder = ReliablePublisher::builder(
            impatient::<Postgres>(&link.url).await,
            Broker::url(&w.url).unwrap(),
        );
        let publisher = connected(builder.lease(ms(1000))).await;
        // The insert waits to learn whether its number is taken, so that its answer can be lost.
        let mut lock = w.outbox.begin().await.unwrap();
        w.outbox.enqueue(&mut lock, w.message("q", "rolled back")).await.unwrap();
        Postgres::run(&mut lock, "UPDATE outbox_messages SET seq = seq + 1".into()).await.unwrap();
        let message = w.message("q", "unsure");
        let (outcome, ()) = tokio::join!(publisher.publish(message), async {
            let waiting = format!(
                "pg_stat_activity WHERE application_name = '{}' AND wait_event_type = 'Lock' AND query ILIKE '%insert%'",
                w.name
            );
            until("the insert waits", async || w.count(&waiting).await == 1).await;
            link.set(|faults| faults.lose_answers = true);
            drop(lock);
            w.until_pending(1).await;
            link.cut();
            link.heal();
        });
        assert!(
            matches!(&outcome, Err(error @ PublishError::MaybeStored { .. }) if error.id() == "unsure")
        );
        w.drained().await;
        assert_eq!(w.take_ids("q").await, ["unsure"]);
    });
}

#[test]
fn a_distant_database_is_still_drained() {
    run(async |w: &World<Postgres>| {
        w.queue("q").await;
        let link = Proxy::tcp(&w.database_url).await;
        link.set(|faults| faults.delay = ms(30));
        w.enqueue([w.message("q", 0), w.message("q", 1).with_ordering_key("k")]).await;
        let outbox = Postgres::open(&link.url).await;
        let _relay =
            connected(ReliablePublisher::builder(outbox, Broker::url(&w.url).unwrap())).await;
        w.drained().await;
        assert_each_once(&w.take_ids("q").await, &numbered(0..2));
    });
}

/// A small file system, for as long as this lives.
struct Disk(PathBuf);

impl Disk {
    async fn mount(at: PathBuf, size: &str) -> Self {
        std::fs::create_dir_all(&at).unwrap();
        let options = format!("size={size},mode=700");
        output_of(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&at))
            .await;
        Self(at)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = std::process::Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

async fn a_full_disk_loses_nothing_and_resends_nothing<DB: TestDb>(w: &World<DB>) {
    let server = Server::new("postgres");
    let disk = Disk::mount(server.dir.join("data"), "128m").await;
    let url = if DB::POSTGRES {
        server.start().await
    } else {
        format!("sqlite:{}/outbox.db", disk.0.display())
    };
    let w = &w.elsewhere(&url, &w.url).await;
    w.queue("q").await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.withhold = Some(""));
    let publisher = connected(w.builder_at(&proxy.url)).await;
    publisher.publish_all(w.messages("q", 0..100)).await.unwrap();
    until("they have arrived", async || proxy.seen().withheld == 100).await;

    let ballast = disk.0.join("ballast");
    std::fs::write(&ballast, vec![1; 128 << 20]).unwrap_err();
    proxy.heal();
    let (mut expected, mut unsure, mut failures) = (numbered(0..100), Vec::new(), 0);
    for n in 100..200 {
        match publisher
            .publish(Message::new(&w.name, "q", vec![1; 100_000]).with_id(n.to_string()))
            .await
        {
            Ok(receipt) => expected.push(receipt.id().to_owned()),
            Err(PublishError::NotStored { .. }) => failures += 1,
            Err(error) => unsure.push(error.id().to_owned()),
        }
    }
    assert!(failures + unsure.len() > 0, "the disk never filled");

    std::fs::remove_file(ballast).unwrap();
    let receipt = publisher.publish(w.message("q", 200)).await.unwrap();
    expected.push(receipt.id().to_owned());
    w.drained().await;
    let arrived: Vec<_> =
        w.take_ids("q").await.into_iter().filter(|id| !unsure.contains(id)).collect();
    assert_each_once(&arrived, &expected);
    assert_eq!((publisher.health().running, publisher.health().restarts), (true, 0));
    w.remove_queue("q").await;
}

#[test]
#[ignore = "needs a server of its own"]
fn everything_works_behind_pgbouncer_in_transaction_mode() {
    run(async |w: &World<Postgres>| {
        let (postgres, bouncer) = (Server::new("postgres"), Server::new("pgbouncer"));
        let direct = postgres.start().await;
        bouncer.configure(&format!(
            "[databases]\n* = host=127.0.0.1 port={}\n",
            postgres.port("postgres").await
        ));
        let w = &w.elsewhere(&direct, &w.url).await;
        let outbox = Postgres::open(&bouncer.start().await).await;
        outbox.clone().with_name("second").unwrap().migrate().await.unwrap();
        crate::many_relays::exercise(w, outbox).await;
        w.remove_queue("q").await;
    });
}

on_both!(
    #[ignore = "slow"]
    an_old_snapshot_and_a_million_scheduled_rows_hide_no_message,
);

/// How fast it goes meanwhile is the benchmark's business.
async fn an_old_snapshot_and_a_million_scheduled_rows_hide_no_message<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let _snapshot = w.old_snapshot().await;
    // It starts on an empty table, so any plan that it keeps is made for one.
    let publisher = w.start().await;
    for _ in 0..100 {
        w.enqueue((0..10_000).map(|_| Message::new("", "", "").with_delay(ms(7 * 86_400_000))))
            .await;
        w.enqueue((0..4000).map(|_| Message::new(&w.name, "nowhere", "").allow_unroutable())).await;
    }
    until("400,000 have passed", async || publisher.health().confirmed == 400_000).await;
    let mut tx = w.outbox.begin().await.unwrap();
    w.outbox
        .enqueue_all(&mut tx, [w.message("q", 0), w.message("q", 1).with_ordering_key("k")])
        .await
        .unwrap();
    throughout(ms(500), "they stay unsent", async || w.depth("q").await == 0).await;
    tx.commit().await.unwrap();
    until("the late commit arrives", async || w.depth("q").await == 2).await;
    w.until_pending(1_000_000).await;
}

/// With a wrong plan this takes minutes.
#[test]
fn failures_are_settled_when_postgres_takes_a_full_table_for_empty() {
    run(async |w: &World<sqlx::Postgres>| {
        w.sql("ALTER TABLE outbox_messages SET (autovacuum_enabled = false)").await;
        w.enqueue([w.message("q", "gone")]).await;
        w.sql("DELETE FROM outbox_messages").await;
        w.sql("ANALYZE outbox_messages").await;
        let later = |n| w.message("q", n).with_delay(PATIENCE * 99);
        w.enqueue((0..60_000).map(later).chain((0..2000).map(|n| w.message(&n.to_string(), n))))
            .await;
        let relay = connected(w.builder().retry_policy(quick_retries(2))).await;
        until("all are dead", async || relay.health().dead_lettered == 2000).await;
        relay.shutdown(PATIENCE).await.unwrap();
    });
}
