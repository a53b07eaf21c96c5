//! `publish`, receipts, events and shutdown.

use std::assert_matches;

use futures_util::future::join_all;
use lapin_outbox::{Broker, BrokerState, Error, Event, Outcome, PublishError, ReliablePublisher};

use crate::support::*;

on_both!(
    concurrent_publishes_are_each_delivered_once_and_persistent,
    one_callers_refused_row_does_not_fail_the_others_in_its_commit,
    a_slow_listener_misses_events_and_slows_nothing,
    shutdown_settles_what_is_in_flight_and_stops_every_clone,
    shutdown_ends_on_time_and_frees_its_claims_when_confirms_never_come,
    dropping_the_last_handle_stops_the_relay,
    a_relay_that_panics_says_so_and_starts_again,
    a_custom_connection_and_a_pool_of_its_own_serve_the_relay,
);

async fn concurrent_publishes_are_each_delivered_once_and_persistent<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let publisher = connected(w.builder().window(256, 1 << 20)).await;
    let tasks = (0..64).map(|task| {
        let (publisher, messages) = (publisher.clone(), w.messages("q", task * 50..task * 50 + 50));
        tokio::spawn(async move {
            let mut receipts = Vec::new();
            for message in messages {
                receipts.push(publisher.publish(message).await.unwrap());
            }
            for receipt in receipts {
                assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
            }
        })
    });
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    assert_eq!(w.stats().await.pending, 0);
    let arrived = w.take("q").await;
    assert!(arrived.iter().all(|delivery| *delivery.properties.delivery_mode() == Some(2)));
    assert_each_once(&arrived.iter().map(id_of).collect::<Vec<_>>(), &numbered(0..3200));
    assert!(publisher.publish_all([]).await.unwrap().is_empty());
}

async fn one_callers_refused_row_does_not_fail_the_others_in_its_commit<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.sql("ALTER TABLE outbox_messages ADD picky INTEGER CHECK (id <> '13')").await;
    let publisher = w.start().await;
    let outcomes = join_all((0..30).map(|n| publisher.publish(w.message("q", n)))).await;
    for (n, outcome) in outcomes.iter().enumerate() {
        assert_eq!(matches!(outcome, Err(PublishError::NotStored { .. })), n == 13, "{outcome:?}");
    }
    let batch = publisher.publish_all([w.message("q", "with it"), w.message("q", 13)]).await;
    assert_matches!(batch, Err(PublishError::NotStored { ids, .. }) if ids == ["with it", "13"]);
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &numbered((0..30).filter(|n| *n != 13)));
}

async fn a_slow_listener_misses_events_and_slows_nothing<DB: TestDb>(w: &World<DB>) {
    let publisher = w.start().await;
    let mut events = publisher.events();
    w.enqueue((0..17_000).map(|n| w.message("nowhere", n).allow_unroutable())).await;
    w.drained().await;
    publisher.shutdown(PATIENCE).await.unwrap();

    let Some(Event::Missed(mut total)) = events.recv().await else { panic!() };
    while let Some(Event::Confirmed(_)) = events.recv().await {
        total += 1;
    }
    assert_eq!(total, 17_000);
    assert_eq!((events.recv().await, publisher.events().recv().await), (None, None));
}

async fn shutdown_settles_what_is_in_flight_and_stops_every_clone<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.withhold = Some(""));
    w.enqueue(w.messages("q", 0..300)).await;
    let publisher = connected(w.builder_at(&proxy.url).window(100, 1 << 20)).await;
    let clone = publisher.clone();
    until("a window is in flight", async || proxy.seen().withheld == 100).await;
    let (report, refused) = tokio::join!(biased; publisher.shutdown(PATIENCE), async {
        let refused = clone.publish(w.message("q", "too late")).await.unwrap_err();
        proxy.heal();
        refused
    });
    let report = report.unwrap();
    assert_eq!((report.pending, report.unconfirmed, report.unsettled), (Some(200), 0, 0));
    assert!(
        matches!(refused, PublishError::NotStored { cause, .. } if matches!(*cause, Error::ShutDown))
    );
    assert!(!clone.health().running && clone.health().broker == BrokerState::Closed);
    assert_eq!(clone.shutdown(PATIENCE).await.unwrap(), report);

    let _next = w.start().await;
    w.drained().await;
    assert_each_once(&w.take_ids("q").await, &numbered(0..300));
}

async fn shutdown_ends_on_time_and_frees_its_claims_when_confirms_never_come<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.withhold = Some(""));
    let publisher = connected(w.builder_at(&proxy.url)).await;
    publisher.publish_all(w.messages("q", 0..10)).await.unwrap();
    until("all are in flight", async || proxy.seen().withheld == 10).await;
    let report = publisher.shutdown(ms(3000)).await.unwrap();
    assert_eq!((report.pending, report.unconfirmed, report.unsettled), (Some(10), 10, 0));
    assert_eq!(w.count("outbox_messages WHERE token > 0").await, 0);
}

async fn dropping_the_last_handle_stops_the_relay<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let proxy = w.proxy().await;
    let publisher = connected(w.builder_at(&proxy.url)).await;
    let mut events = publisher.events();
    let receipt = publisher.publish(w.message("q", 1)).await.unwrap();
    drop(publisher);
    while events.recv().await.is_some() {}
    until("the connection closes", async || proxy.seen().open_connections == 0).await;
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
}

async fn a_custom_connection_and_a_pool_of_its_own_serve_the_relay<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let url = w.url.clone();
    let broker = Broker::connect_with(move || {
        let url = url.clone();
        async move { lapin::Connection::connect(&url, Default::default()).await }
    });
    let (application, own) = (DB::open(&w.database_url).await, w.outbox.pool().clone());
    let builder = ReliablePublisher::builder(application.clone(), broker).relay_pool(own);
    let publisher = connected(builder).await;
    application.pool().close().await;
    let receipt = publisher.publish(w.message("q", 1)).await.unwrap();
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    assert_eq!(w.take_ids("q").await, ["1"]);
}

/// Panics where the relay does not expect it: on being printed.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.0.expect("a bug"))]
struct Unprintable(Option<u8>);

async fn a_relay_that_panics_says_so_and_starts_again<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let first = std::sync::atomic::AtomicBool::new(true);
    let builder = w.builder().lease(ms(500)).on_confirmed(move |_, _| {
        let fails = first.swap(false, std::sync::atomic::Ordering::SeqCst);
        Box::pin(async move { if fails { Err(Unprintable(None).into()) } else { Ok(()) } })
    });
    let publisher = connected(builder).await;
    let receipt = publisher.publish(w.message("q", 1)).await.unwrap();
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);
    assert_eq!((publisher.health().restarts, publisher.health().running), (1, true));
}
