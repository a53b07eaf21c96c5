//! The helpers that users test their own code with.

use std::iter::repeat;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use lapin_outbox::testing::{self, FakeBroker, Reply, assert_enqueued, assert_nothing_enqueued};
use lapin_outbox::{
    Database, Decision, Failure, Message, Outbox, Outcome, PublisherBuilder, Reason,
    ReliablePublisher, RetryPolicy,
};

use crate::support::*;

on_both!(
    a_failed_assertion_prints_what_was_there,
    a_drain_skips_delays_and_backoff_and_keeps_their_order,
    a_drain_runs_the_failure_handler_the_hook_and_the_holds,
    a_drain_that_can_never_end_says_so,
);

const HOUR: Duration = Duration::from_hours(1);

fn faked<DB: Database>(outbox: &Outbox<DB>) -> (FakeBroker, PublisherBuilder<DB>) {
    let fake = FakeBroker::new();
    (fake.clone(), ReliablePublisher::builder(outbox.clone(), fake.broker()))
}

fn ids(messages: &[Message]) -> Vec<String> {
    messages.iter().map(|message| message.id().to_owned()).collect()
}

async fn panic_of<T>(work: impl Future<Output = T>) -> String {
    let panic = AssertUnwindSafe(work).catch_unwind().await.err().expect("it should have panicked");
    *panic.downcast().unwrap()
}

async fn a_failed_assertion_prints_what_was_there<DB: TestDb>(w: &World<DB>) {
    assert_nothing_enqueued(&w.outbox).await;
    assert!(panic_of(assert_enqueued(&w.outbox, "x", "k")).await.contains("empty"));
    w.enqueue([Message::new("x", "typo", "[1]").with_delay(HOUR)]).await;
    for said in [
        panic_of(assert_enqueued(&w.outbox, "x", "k")).await,
        panic_of(assert_nothing_enqueued(&w.outbox)).await,
    ] {
        assert!(said.contains(r#""x" "typo""#) && said.contains("[1]"), "{said}");
    }
    let message = assert_enqueued(&w.outbox, "x", "typo").await;
    assert_eq!(testing::failure(&message, Reason::Nacked).destination.routing_key, "typo");
    let delivery = testing::delivery(&message);
    assert_eq!((message.delay(), delivery.id()), (Some(HOUR), Some(message.id())));
    assert_eq!(delivery.json::<[u8; 1]>().unwrap(), [1]);
}

async fn a_drain_skips_delays_and_backoff_and_keeps_their_order<DB: TestDb>(w: &World<DB>) {
    let (fake, builder) = faked(&w.outbox);
    let publisher = builder.start().await.unwrap();
    fake.script(&w.name, "keyed", [Reply::Nack, Reply::Return, Reply::LoseConfirm]);
    fake.script(&w.name, "never", repeat(Reply::Return));
    let messages = [
        w.message("q", "next year").with_delay(HOUR * 9000),
        w.message("q", "in an hour").with_delay(HOUR),
        w.message("q", "now"),
        w.message("never", "parks").with_ordering_key("parked"),
        w.message("q", "parked").with_ordering_key("parked"),
    ];
    let receipts = publisher.publish_all(messages).await.unwrap();
    w.enqueue((0..2).map(|n| w.message("keyed", n).with_ordering_key("key"))).await;
    assert_eq!(
        ids(&fake.drain(&publisher).await),
        ["now", "in an hour", "next year", "0", "0", "1"]
    );
    assert_eq!(receipts[0].wait(PATIENCE).await, Outcome::Confirmed);
    let dead = &w.dead().await[0];
    assert_eq!((dead.attempts, dead.reason, w.stats().await.parked), (20, Reason::Unroutable, 1));
    assert!(fake.drain(&publisher).await.is_empty());
}

async fn a_drain_runs_the_failure_handler_the_hook_and_the_holds<DB: TestDb>(w: &World<DB>) {
    w.sql("CREATE TABLE notified (n BIGINT)").await;
    let (fake, builder) = faked(&w.outbox);
    let builder =
        builder.failure_handler(|failure: &Failure, _: &Message, default| match failure.reason {
            Reason::Unroutable => Decision::Reroute("".into(), "mended".into()),
            _ => default,
        });
    let builder = builder.on_confirmed(|tx, messages| {
        Box::pin(async {
            Ok(DB::run(tx, format!("INSERT INTO notified VALUES ({})", messages.len())).await?)
        })
    });
    let publisher = builder.start().await.unwrap();
    fake.script(&w.name, "typo", repeat(Reply::Return));
    fake.script(&w.name, "full", vec![Reply::Nack; 3000]);
    w.enqueue([w.messages("full", 0..1000), w.messages("typo", 1000..1001)].concat()).await;
    let arrived = fake.drain(&publisher).await;
    assert_each_once(&ids(&arrived), &numbered(0..1001));
    assert!(arrived.iter().any(|message| message.routing_key() == "mended"));
    assert_eq!(w.ints("SELECT n FROM notified").await.iter().sum::<i64>(), 1001);
}

async fn a_drain_that_can_never_end_says_so<DB: TestDb>(w: &World<DB>) {
    let (fake, builder) = faked(&w.outbox);
    let publisher = builder
        .retry_policy(RetryPolicy::default().with_max_attempts(u32::MAX))
        .start()
        .await
        .unwrap();
    fake.script(&w.name, "full", repeat(Reply::Nack));
    w.enqueue([w.message("full", 1)]).await;
    let said = panic_of(fake.drain(&publisher)).await;
    assert!(said.contains("never empties") && said.contains("\"full\""), "{said}");
}

async fn round_trip<DB: Database>(pool: sqlx::Pool<DB>) {
    let outbox = Outbox::new(pool);
    outbox.migrate().await.unwrap();
    let (fake, builder) = faked(&outbox);
    let publisher = builder.start().await.unwrap();
    publisher.publish(Message::new("x", "k", "")).await.unwrap();
    let message = assert_enqueued(&outbox, "x", "k").await;
    fake.script("x", "k", [Reply::Nack]);
    assert_eq!(fake.drain(&publisher).await, [message]);
}

#[sqlx::test(migrations = false)]
async fn they_work_under_sqlx_test_on_postgres(pool: sqlx::PgPool) {
    round_trip(pool).await;
}

#[sqlx::test(migrations = false)]
async fn they_work_under_sqlx_test_on_sqlite(pool: sqlx::SqlitePool) {
    round_trip(pool).await;
}
