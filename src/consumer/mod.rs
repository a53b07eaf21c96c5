//! The consuming half: runs a handler on a queue's messages, and lets none of them get lost.

mod archiver;
mod backlog;
mod builder;
mod death;
mod driver;
pub(crate) mod engine;
mod handler;
mod handover;
mod intake;
mod observer;
mod reader;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use archiver::Archiver;
pub use builder::ConsumerBuilder;
pub use handler::{AsyncHandler, async_handler};

use crate::error::Error;
use crate::model::health::ConsumerHealth;
use crate::model::outcome::ConsumerShutdownReport;
use crate::model::policy::RetryPolicy;
use crate::publisher::ReliablePublisher;
use crate::store::Database;
use crate::store::inbox::Inbox;
use crate::util::task::Handle;
use observer::Observer;

/// What a consumer's builder sets.
pub(crate) struct ConsumerConfig {
    pub(crate) inbox: Inbox,
    pub(crate) policy: RetryPolicy,
    pub(crate) handler_timeout: Duration,
    pub(crate) concurrency: usize,
    /// The most messages in one call of the handler.
    pub(crate) batch: usize,
    pub(crate) window_bytes: usize,
    pub(crate) lease: Duration,
}

/// Runs a handler on the messages of one queue, in the background. Cheap to clone; dropping the
/// last clone shuts it down.
///
/// Each message takes effect once, and in its ordering key's order, or becomes a dead letter. That
/// holds across retries, crashes and any number of replicas.
///
/// A message is acked as soon as it is stored. From then on **it lives only in the consumer's
/// database**, which must therefore be durable.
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
    observer: Arc<Observer>,
    /// Ends with the number of handlers that were cut off.
    task: Arc<Handle<usize>>,
}

impl Consumer {
    /// Starts from the default settings. The consumer opens its own connection to `publisher`'s
    /// broker, and keeps the publisher running. With no publisher, use [`ConsumerBuilder::new`].
    pub fn builder<DB: Database>(
        publisher: ReliablePublisher<DB>,
        queue: impl Into<String>,
    ) -> ConsumerBuilder<DB> {
        ConsumerBuilder::on(publisher, queue.into())
    }

    /// How it is doing.
    pub fn health(&self) -> ConsumerHealth {
        self.observer.health()
    }

    /// Stops the consumer, for all clones, within `deadline`: it starts no more handlers, and lets
    /// those that are running finish. What is not handled by then waits, in the database or the
    /// queue, for another replica or the next start.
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
