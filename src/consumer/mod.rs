//! The consuming half: runs a handler on a queue's messages, and lets none of them get lost.

mod archiver;
mod breaker;
mod builder;
mod death;
mod supervisor;
mod worker;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use archiver::Archiver;
pub use builder::ConsumerBuilder;

use crate::error::Error;
use crate::model::health::ConsumerHealth;
use crate::model::outcome::ConsumerShutdownReport;
use crate::publisher::ReliablePublisher;
use crate::store::Database;
use crate::util::task::Handle;

/// Runs a handler on the messages of one queue, in the background. Cheap to clone; dropping the
/// last clone shuts it down.
///
/// A message is acked only once the handler's work has committed, or a copy of the message is safe
/// in the outbox. A failure for now is retried from there, to this queue alone, so the message
/// loses its place. A failure for good, or the last attempt, makes a dead letter.
///
/// ```
/// # #[cfg(feature = "postgres")]
/// # async fn example(publisher: lapin_outbox::ReliablePublisher<lapin_outbox::sqlx::Postgres>)
/// # -> Result<(), lapin_outbox::Error> {
/// use lapin_outbox::{Consumer, sqlx};
///
/// let consumer = Consumer::builder(publisher, "billing")
///     .start(|tx, delivery| {
///         Box::pin(async move {
///             let cents: i64 = delivery.json()?;
///             let sql = "UPDATE accounts SET balance = balance + $1";
///             sqlx::query(sql).bind(cents).execute(tx).await?; // once, however often it arrives
///             Ok(())
///         })
///     })
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Consumer {
    health: Arc<Mutex<ConsumerHealth>>,
    /// Ends with the number of handlers that were cut off.
    task: Arc<Handle<usize>>,
}

impl Consumer {
    /// Starts from the default settings. The consumer opens its own connection to `publisher`'s
    /// broker, and that publisher sends its retries.
    pub fn builder<DB: Database>(
        publisher: ReliablePublisher<DB>,
        queue: impl Into<String>,
    ) -> ConsumerBuilder<DB> {
        ConsumerBuilder::new(publisher, queue.into())
    }

    /// How it is doing.
    pub fn health(&self) -> ConsumerHealth {
        self.health.lock().clone()
    }

    /// Stops the consumer, for all clones, within `deadline`: it starts no more handlers, and lets
    /// those that are running finish. Whatever is not handled by then goes back to the queue.
    ///
    /// It fails only if the consumer's runtime ended first. If cancelled, the shutdown goes on in
    /// the background.
    pub async fn shutdown(&self, deadline: Duration) -> Result<ConsumerShutdownReport, Error> {
        Ok(ConsumerShutdownReport {
            cut_off: self.task.stop(crate::util::task::after(deadline)).await?,
        })
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("health", &self.health()).finish()
    }
}
