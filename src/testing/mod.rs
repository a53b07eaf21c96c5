//! Helpers for testing your own code with a database and no broker. They panic when something is
//! wrong, as assertions do, and work under `#[sqlx::test]`.
//!
//! ```
//! # #[cfg(feature = "sqlite")]
//! # tokio::runtime::Runtime::new()?.block_on(async {
//! # let folder = tempfile::tempdir()?;
//! use lapin_outbox::testing::{FakeBroker, Reply, assert_enqueued};
//! use lapin_outbox::{Message, Outbox, ReliablePublisher};
//!
//! let outbox = Outbox::open_sqlite(folder.path().join("test.db")).await?;
//! outbox.migrate().await?;
//! let fake = FakeBroker::new();
//! let publisher = ReliablePublisher::builder(outbox.clone(), fake.broker()).start().await?;
//!
//! publisher.publish(Message::new("orders", "order.placed", "42")).await?; // your code
//! assert_eq!(assert_enqueued(&outbox, "orders", "order.placed").await.body(), b"42");
//!
//! fake.script("orders", "order.placed", [Reply::Nack, Reply::LoseConfirm]);
//! assert_eq!(fake.drain(&publisher).await.len(), 2); // a lost confirm makes a duplicate
//! # Ok::<(), lapin_outbox::BoxError>(()) })?;
//! # Ok::<(), lapin_outbox::BoxError>(())
//! ```

mod drain;
mod fake;

pub use fake::{FakeBroker, Reply};

use crate::message::Message;
use crate::model::delivery::{Delivery, Received};
use crate::model::failure::{Failure, Reason};
use crate::outbox::Outbox;
use crate::store::Database;

/// How many messages a failure lists.
const LISTED: usize = 50;

/// Every committed message that is still to send, in the order enqueued. Each has the
/// [`delay`](Message::delay) that it was given, also if that was as a send time.
///
/// It only reads, so cancelling it is harmless.
pub async fn enqueued<DB: Database>(outbox: &Outbox<DB>) -> Vec<Message> {
    outbox.store.pending().await.expect("cannot read the outbox")
}

/// Asserts that exactly one committed message for this destination is still to send, and returns it.
///
/// It only reads, so cancelling it is harmless.
pub async fn assert_enqueued<DB: Database>(
    outbox: &Outbox<DB>,
    exchange: &str,
    routing_key: &str,
) -> Message {
    let all = enqueued(outbox).await;
    let is_wanted = |one: &&Message| (one.exchange(), one.routing_key()) == (exchange, routing_key);
    match all.iter().filter(is_wanted).collect::<Vec<_>>()[..] {
        [one] => one.clone(),
        ref found => panic!(
            "expected one message for {exchange:?} with {routing_key:?}, but found {}; {}",
            found.len(),
            listing(&all)
        ),
    }
}

/// Asserts that no committed message is still to send.
///
/// It only reads, so cancelling it is harmless.
pub async fn assert_nothing_enqueued<DB: Database>(outbox: &Outbox<DB>) {
    let all = enqueued(outbox).await;
    assert!(all.is_empty(), "expected no message, but {}", listing(&all));
}

/// What a consumer's handler would be given for `message`, so that a test can call it directly.
pub fn delivery(message: &Message) -> Delivery {
    message.check_names().expect("no broker would deliver this message");
    let properties = message.wire_properties();
    let (routed, body) = (message.destination.clone(), message.body.clone());
    Delivery::new(Received { routed, properties, body, redelivered: false, unreadable: None })
}

/// A first failure of `message`, so that a test can call a failure handler directly.
pub fn failure(message: &Message, reason: Reason) -> Failure {
    let (destination, at) = (message.destination.clone(), std::time::SystemTime::now());
    Failure { reason, detail: String::new(), attempt: 1, destination, at }
}

fn listing(messages: &[Message]) -> String {
    if messages.is_empty() {
        return "the outbox is empty (was the transaction committed?)".to_owned();
    }
    let lines = messages.iter().take(LISTED).map(|message| {
        let (exchange, key, id) = (message.exchange(), message.routing_key(), message.id());
        let body = String::from_utf8_lossy(message.body());
        format!(
            "\n  {exchange:?} {key:?}, id {id:?}: {}",
            crate::util::text::clean(format_args!("{body:.200}"))
        )
    });
    format!("the outbox holds {}:{}", messages.len(), lines.collect::<String>())
}
