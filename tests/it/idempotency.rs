//! The second message with an idempotency key is not stored.

use futures_util::future::join_all;
use lapin_outbox::{Message, Outcome};

use crate::support::*;

on_both!(
    a_duplicate_learns_the_first_id_even_after_delivery,
    concurrent_transactions_store_one_message_and_all_commit,
    a_key_from_a_rolled_back_transaction_is_free,
    an_expired_key_is_free_and_the_relay_prunes_it,
);

fn once<DB: TestDb>(w: &World<DB>, key: impl ToString, id: impl ToString) -> Message {
    w.message("q", id).with_idempotency_key(key.to_string())
}

async fn a_duplicate_learns_the_first_id_even_after_delivery<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let mut tx = w.outbox.begin().await.unwrap();
    let batch =
        [once(w, "a", 1), w.message("q", 2), once(w, "a", 3), once(w, "a", 1), once(w, "b", 4)];
    let enqueued = w.outbox.enqueue_all(&mut tx, batch).await.unwrap();
    tx.commit().await.unwrap();
    let told: Vec<_> = enqueued.iter().map(|one| (one.id(), one.is_duplicate())).collect();
    assert_eq!(told, [("1", false), ("2", false), ("1", true), ("1", true), ("4", false)]);

    let publisher = w.start().await;
    w.drained().await;
    let receipt = publisher.publish(once(w, "b", 5)).await.unwrap();
    assert_eq!((receipt.id(), receipt.is_duplicate()), ("4", true));
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    assert_each_once(&w.take_ids("q").await, &numbered([1, 2, 4]));
}

async fn concurrent_transactions_store_one_message_and_all_commit<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.sql("CREATE TABLE orders (id BIGINT)").await;
    let publisher = w.start().await;
    let write = async |writer: usize| {
        // Opposite orders must not deadlock.
        let mut batch: Vec<_> =
            (0..20).map(|key| once(w, key, format!("{key} by {writer}"))).collect();
        batch.rotate_left(writer * 2);
        let mut ids: Vec<String> = if writer.is_multiple_of(2) {
            publisher.publish_all(batch).await.unwrap().iter().map(|one| one.id().into()).collect()
        } else {
            let mut tx = w.outbox.begin().await.unwrap();
            let enqueued = w.outbox.enqueue_all(&mut tx, batch).await.unwrap();
            DB::run(&mut tx, "INSERT INTO orders VALUES (1)".into()).await.unwrap();
            tx.commit().await.unwrap();
            enqueued.iter().map(|one| one.id().into()).collect()
        };
        ids.rotate_right(writer * 2);
        ids
    };
    let told = join_all((0..8).map(write)).await;
    assert!(told.iter().all(|ids| *ids == told[0]));
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &told[0]);
    assert_eq!(w.count("orders").await, 4);
}

async fn a_key_from_a_rolled_back_transaction_is_free<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let publisher = w.start().await;
    let mut tx = w.outbox.begin().await.unwrap();
    w.outbox.enqueue(&mut tx, once(w, "k", "rolled back")).await.unwrap();
    let (waited, ()) = tokio::join!(biased; publisher.publish(once(w, "k", "kept")), async {
        // On Postgres, a call that waits for a key holds up no other.
        for n in 0..if DB::POSTGRES { 20 } else { 0 } {
            let receipt = publisher.publish(once(w, n, n)).await.unwrap();
            assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
        }
        tx.rollback().await.unwrap();
    });
    assert!(!waited.unwrap().is_duplicate());
    w.drained().await;
    assert_eq!(w.take_ids("q").await.last().unwrap(), "kept");
}

async fn an_expired_key_is_free_and_the_relay_prunes_it<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.enqueue([once(w, "lasting", "lasting")]).await;
    let forgetful = w.outbox.clone().with_idempotency_period(ms(0));
    for first in [0, 2500] {
        let mut tx = w.outbox.begin().await.unwrap();
        let batch = (0..2500).map(|key| once(w, key, first + key));
        assert!(
            forgetful
                .enqueue_all(&mut tx, batch)
                .await
                .unwrap()
                .iter()
                .all(|one| !one.is_duplicate())
        );
        tx.commit().await.unwrap();
        // A key lasts for as long as its message waits.
        w.cli("relay --until-empty").await.ok();
    }
    let _publisher = w.start().await;
    until("they are pruned", async || w.count("outbox_idempotency_keys").await == 1).await;
    let day =
        "outbox_idempotency_keys WHERE name = 'lasting' AND expires_at - stored_at = 86400000";
    assert_eq!(w.count(day).await, 1);
    w.drained().await;
    assert_eq!(w.depth("q").await, 5001);
}
