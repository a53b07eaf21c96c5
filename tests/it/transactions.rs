//! A message is sent if and only if its transaction commits.

use std::assert_matches;

use lapin_outbox::Error;
use sqlx::Connection;

use crate::support::*;

on_both!(
    nothing_is_sent_from_a_transaction_that_did_not_commit,
    a_connection_outside_a_transaction_is_refused,
    a_late_commit_is_delivered,
);

async fn nothing_is_sent_from_a_transaction_that_did_not_commit<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let _publisher = w.start().await;
    let begin_with = async |id| {
        let mut tx = w.outbox.begin().await.unwrap();
        w.outbox.enqueue(&mut tx, w.message("q", id)).await.unwrap();
        tx
    };
    begin_with("rolled back").await.rollback().await.unwrap();
    drop(begin_with("dropped").await);
    if DB::POSTGRES {
        let mut tx = begin_with("aborted").await;
        DB::run(&mut tx, "SELECT 1 / 0".into()).await.unwrap_err();
        let _ = tx.commit().await;
    }
    let mut tx = begin_with("kept").await;
    let mut savepoint = (*tx).begin().await.unwrap();
    w.outbox.enqueue(&mut savepoint, w.message("q", "undone")).await.unwrap();
    savepoint.rollback().await.unwrap();
    throughout(ms(300), "nothing is sent before the commit", async || w.depth("q").await == 0)
        .await;
    tx.commit().await.unwrap();
    w.drained().await;
    assert_eq!(w.take_ids("q").await, ["kept"]);
}

async fn a_connection_outside_a_transaction_is_refused<DB: TestDb>(w: &World<DB>) {
    let mut conn = w.outbox.pool().acquire().await.unwrap();
    let refused = w.outbox.enqueue(&mut conn, w.message("q", 1)).await;
    assert_matches!(refused, Err(Error::NotInTransaction));
    assert_matches!(w.outbox.cancel(&mut conn, "1").await, Err(Error::NotInTransaction));
    assert_eq!(w.stats().await.pending, 0);
}

async fn a_late_commit_is_delivered<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let publisher = w.start().await;
    let mut tx = w.outbox.begin().await.unwrap();
    let late = [w.message("q", "late"), w.message("q", "late, keyed").with_ordering_key("k")];
    w.outbox.enqueue_all(&mut tx, late).await.unwrap();
    // SQLite has one writer, so there nothing can overtake it; the relay's cursor still moves on.
    let overtaking = if DB::POSTGRES { 100 } else { 0 };
    if DB::POSTGRES {
        w.enqueue(w.messages("q", 0..overtaking)).await;
    }
    until("the later ones arrive", async || publisher.health().confirmed == overtaking as u64)
        .await;
    throughout(ms(1000), "it stays unsent", async || w.depth("q").await == overtaking).await;

    tx.commit().await.unwrap();
    until("it arrives", async || w.depth("q").await == overtaking + 2).await;
}
