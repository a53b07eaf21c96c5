//! Retry policies and the failure handler.

use std::assert_matches;

use lapin_outbox::{Decision, Event, Failure, Message, Outcome, Reason, RetryPolicy};

use crate::support::*;

on_both!(
    each_failure_is_retried_after_its_delay_and_reported,
    the_most_specific_policy_applies,
    a_handler_can_reroute_retry_or_give_up,
    reroutes_cannot_loop_and_the_letter_keeps_its_destination,
    the_default_stands_when_the_handler_misbehaves,
);

async fn attempts<DB: TestDb>(w: &World<DB>) -> Vec<u32> {
    w.drained().await;
    w.dead().await.iter().map(|letter| letter.attempts).collect()
}

async fn each_failure_is_retried_after_its_delay_and_reported<DB: TestDb>(w: &World<DB>) {
    let publisher = connected(w.builder().retry_policy(RetryPolicy::ladder([ms(300)]))).await;
    let mut events = publisher.events();
    let typed = lapin::BasicProperties::default().with_type("order.placed".into());
    let receipt = publisher.publish(w.message("nowhere", 1).with_properties(typed)).await.unwrap();
    let Outcome::Dead(letter) = receipt.wait(PATIENCE).await else { panic!() };
    let [first, second] = &letter.history[..] else { panic!() };
    assert!(second.at.duration_since(first.at).unwrap() >= ms(290));

    let mut next = async || events.recv().await.unwrap();
    assert_matches!(next().await, Event::Returned(info) if info.attempts == 1);
    assert_matches!(next().await, Event::RetryScheduled(_, after) if after == ms(300));
    assert_matches!(next().await, Event::Returned(info) if info.attempts == 2);
    let Event::DeadLettered(info) = next().await else { panic!() };
    assert_eq!((&*info.id, info.kind.as_deref(), info.attempts), ("1", Some("order.placed"), 2));
    assert_eq!((info.first_failed_at, info.last_failure.as_ref()), (Some(first.at), Some(second)));
    assert_eq!((second.reason, &*second.detail), (Reason::Unroutable, "312 NO_ROUTE"));
}

async fn the_most_specific_policy_applies<DB: TestDb>(w: &World<DB>) {
    let other = w.exchange("other", false).await;
    w.enqueue([Message::new(other, "special", ""), w.message("plain", 2), w.message("special", 3)])
        .await;
    let builder = (w.builder().retry_policy(quick_retries(1)))
        .retry_policy_for_destination(&w.name, "special", quick_retries(3))
        .retry_policy_for_exchange(&w.name, quick_retries(2));
    let _publisher = connected(builder).await;
    assert_eq!(attempts(w).await, [1, 2, 3]);
}

async fn a_handler_can_reroute_retry_or_give_up<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.enqueue(["typo", "hopeless", "stubborn"].map(|key| w.message(key, key))).await;
    let handler = |failure: &Failure, message: &Message, default| match message.routing_key() {
        "typo" => Decision::Reroute(message.exchange().into(), "q".into()),
        "hopeless" => Decision::DeadLetter,
        _ if failure.attempt < 5 => Decision::Retry(ms(1)),
        _ => default,
    };
    let _publisher =
        connected(w.builder().retry_policy(quick_retries(2)).failure_handler(handler)).await;
    assert_eq!(attempts(w).await, [1, 5]);
    assert_eq!(w.take_ids("q").await, ["typo"]);
}

async fn reroutes_cannot_loop_and_the_letter_keeps_its_destination<DB: TestDb>(w: &World<DB>) {
    w.enqueue([w.message("0", 1)]).await;
    let handler = |failure: &Failure, message: &Message, _| {
        Decision::Reroute(message.exchange().into(), failure.attempt.to_string())
    };
    let _publisher =
        connected(w.builder().retry_policy(quick_retries(3)).failure_handler(handler)).await;
    assert_eq!(attempts(w).await, [4]);
    let letter = &w.dead().await[0];
    let tried: Vec<_> =
        letter.history.iter().map(|failure| &failure.destination.routing_key).collect();
    assert_eq!(tried, ["0", "1", "2", "3"]);
    assert_eq!(letter.message.routing_key(), "0");
}

async fn the_default_stands_when_the_handler_misbehaves<DB: TestDb>(w: &World<DB>) {
    w.enqueue([w.message("panic", 1), w.message("too long", 2)]).await;
    let handler = |_: &Failure, message: &Message, _| {
        assert_ne!(message.routing_key(), "panic");
        Decision::Reroute("x".repeat(256), String::new())
    };
    let publisher =
        connected(w.builder().retry_policy(quick_retries(2)).failure_handler(handler)).await;
    assert_eq!(attempts(w).await, [2, 2]);
    assert_eq!(publisher.health().restarts, 0);
}
