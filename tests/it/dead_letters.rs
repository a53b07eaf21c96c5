//! Seeing, replaying and clearing dead letters.

use std::assert_matches;
use std::time::SystemTime;

use lapin_outbox::{Error, Filter, Message, Outcome, Reason};

use crate::support::*;

on_both!(
    filters_select_and_pages_cover_every_letter,
    replay_resets_attempts_and_keeps_the_history,
    discard_keeps_a_letter_and_only_purge_deletes_it,
    concurrent_replays_end_and_lose_nothing_while_letters_die_again,
);

async fn filters_select_and_pages_cover_every_letter<DB: TestDb>(w: &World<DB>) {
    w.enqueue((0..25).map(|n| w.message(["a", "b"][n % 2], n))).await;
    w.enqueue([Message::new(w.named("missing"), "a", "").with_id("7")]).await;
    let _publisher = connected(w.builder().retry_policy(quick_retries(1))).await;
    w.drained().await;

    let (letters, all, hour) = (w.outbox.dead_letters(), Filter::all, ms(3_600_000));
    let cases = [
        (all(), 26),
        (all().id("7"), 2),
        (all().exchange(&w.name), 25),
        (all().routing_key("a"), 14),
        (all().routing_key("a").reason(Reason::Unroutable), 13),
        (all().routing_key("' OR ''='"), 0),
        (all().since(SystemTime::now() - hour).until(SystemTime::now() + hour), 26),
        (all().since(SystemTime::now() + hour), 0),
        (all().until(SystemTime::now() - hour), 0),
    ];
    for (filter, expected) in cases {
        assert_eq!(letters.count(filter.clone()).await.unwrap(), expected, "{filter:?}");
    }
    let first = letters.list(all().routing_key("b"), 6).await.unwrap();
    let second = letters.list(first.next.unwrap(), 6).await.unwrap();
    let ids: Vec<_> = first.letters.iter().chain(&second.letters).map(|l| l.message.id()).collect();
    assert_eq!(ids, numbered((1..25).step_by(2)));
    assert_eq!((second.next, letters.get("none").await.unwrap()), (None, None));
}

async fn replay_resets_attempts_and_keeps_the_history<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let publisher = connected(w.builder().retry_policy(quick_retries(2))).await;
    let receipt = publisher.publish(w.message("wrong", 1)).await.unwrap();
    let Outcome::Dead(before) = receipt.wait(PATIENCE).await else { panic!() };
    let letters = w.outbox.dead_letters();
    let refused = letters.replay_to(Filter::all(), None, &*"k".repeat(256)).await;
    assert_matches!(refused, Err(Error::InvalidDestination(_)));

    assert_eq!(letters.replay_to(Filter::all(), None, "also wrong").await.unwrap(), 1);
    let Outcome::Dead(after) = receipt.wait(PATIENCE).await else { panic!() };
    assert_eq!(
        (after.sequence, after.enqueued_at, after.attempts),
        (before.sequence, before.enqueued_at, 2)
    );
    assert_eq!((after.history.len(), &after.history[..2]), (4, &before.history[..]));

    letters.replay_to(Filter::all(), "", &*w.named("q")).await.unwrap();
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    assert_eq!(w.take_ids("q").await, ["1"]);
}

async fn discard_keeps_a_letter_and_only_purge_deletes_it<DB: TestDb>(w: &World<DB>) {
    let publisher = connected(w.builder().retry_policy(quick_retries(1))).await;
    let receipts = publisher.publish_all(w.messages("nowhere", 0..3)).await.unwrap();
    w.drained().await;
    publisher.shutdown(PATIENCE).await.unwrap();
    let letters = w.outbox.dead_letters();

    let is_dead = async || matches!(receipts[1].wait(ms(0)).await, Outcome::Dead(_));
    until("a caller with no patience learns it too", is_dead).await;
    assert_eq!(letters.discard(Filter::all().id("0")).await.unwrap(), 1);
    assert!(letters.get("0").await.unwrap().unwrap().discarded_at.is_some());
    assert_matches!(receipts[0].wait(PATIENCE).await, Outcome::Dead(_));
    assert_eq!(
        (w.stats().await.dead, letters.count(Filter::all().only_discarded()).await.unwrap()),
        (2, 1)
    );
    assert_eq!(letters.replay(Filter::all().id("0")).await.unwrap(), 0);

    assert_eq!(letters.purge(Filter::all()).await.unwrap(), 3);
    assert_eq!(w.count("outbox_dead_letters").await, 0);
    for receipt in receipts {
        assert_eq!(receipt.wait(PATIENCE).await, Outcome::Cancelled);
    }
}

async fn concurrent_replays_end_and_lose_nothing_while_letters_die_again<DB: TestDb>(
    w: &World<DB>,
) {
    w.enqueue((0..2500).map(|n| w.message(&n.to_string(), n))).await;
    let _publisher = connected(w.builder().retry_policy(quick_retries(1))).await;
    w.drained().await;
    let letters = w.outbox.dead_letters();
    let (one, other) = tokio::join!(letters.replay(Filter::all()), letters.replay(Filter::all()));
    assert!((2500..=5000).contains(&(one.unwrap() + other.unwrap())));
    w.drained().await;
    let dead: Vec<_> = w.dead().await.iter().map(|letter| letter.message.id().to_owned()).collect();
    assert_eq!(dead, numbered(0..2500));
}
