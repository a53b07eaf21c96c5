//! Configures and starts a consumer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tracing::info_span;

use super::Consumer;
use super::supervisor::Supervisor;
use super::worker::{Handler, Settings, Worker};
use crate::broker::subscription::Feed;
use crate::error::{ConfigError, Error, HandlerError};
use crate::message::{LONGEST_DELAY, short_string};
use crate::model::delivery::Delivery;
use crate::model::health::ConsumerHealth;
use crate::model::policy::RetryPolicy;
use crate::publisher::ReliablePublisher;
use crate::relay::Context;
use crate::store::Database;
use crate::topology::Topology;
use crate::util::task::Handle;

/// The settings of a [`Consumer`].
#[must_use]
pub struct ConsumerBuilder<DB: Database> {
    publisher: ReliablePublisher<DB>,
    feed: Feed,
    settings: Settings,
    concurrency: usize,
}

impl<DB: Database> ConsumerBuilder<DB> {
    pub(super) fn new(publisher: ReliablePublisher<DB>, queue: String) -> Self {
        let settings = Settings {
            name: queue.clone(),
            most_redeliveries: 0,
            policy: RetryPolicy::default(),
            deadline: Duration::from_secs(30),
            keep: Duration::from_secs(7 * 24 * 3600),
        };
        let Context { broker, topology, .. } = publisher.context();
        let feed = Feed { topology: topology.clone(), ..Feed::new(broker.clone(), queue, 64) };
        Self { publisher, feed, settings, concurrency: 8 }
    }

    /// What to declare on every connect. By default, the publisher's topology.
    pub fn topology(mut self, topology: Topology) -> Self {
        self.feed.topology = Arc::new(topology);
        self
    }

    /// The name under which the inbox remembers messages. By default, the queue's. Consumers that
    /// share a name and a database handle each id once between them.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// How a failure for now is retried. The publisher's policies do not apply to handlers.
    pub fn retry_policy(mut self, policy: RetryPolicy) -> Self {
        self.settings.policy = policy;
        self
    }

    /// The most handlers that run at once: 8 by default. Between them, the handlers of one `Outbox`
    /// leave one connection of its pool free, and on SQLite they take turns.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.concurrency = handlers;
        self
    }

    /// The most messages that are unacked, and so in memory, at once: 64 by default.
    pub fn prefetch(mut self, messages: u16) -> Self {
        self.feed.prefetch = messages;
        self
    }

    /// How long a handler may take before it is dropped, and has failed for now: 30 s by default.
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.settings.deadline = timeout.min(LONGEST_DELAY);
        self
    }

    /// How long the inbox remembers a message: 7 days by default.
    pub fn inbox_period(mut self, period: Duration) -> Self {
        self.settings.keep = period.min(LONGEST_DELAY);
        self
    }

    /// Starts consuming, with the inbox. `handler` is given a transaction in which the message's
    /// id is recorded, so what it writes and enqueues there takes effect once, however often that
    /// id arrives. It must not commit or roll back: returning `Ok` commits. A message with no id is
    /// handled every time. Send with [`enqueue`](crate::Outbox::enqueue): `publish` would commit by
    /// itself, on every attempt.
    ///
    /// The broker need not be up. Cancelling this starts nothing.
    pub async fn start<F>(self, handler: F) -> Result<Consumer, Error>
    where
        F: for<'a> Fn(
                &'a mut DB::Connection,
                &'a Delivery,
            ) -> BoxFuture<'a, Result<(), HandlerError>>
            + Send
            + Sync
            + 'static,
    {
        self.spawn(Handler::WithInbox(Box::new(handler))).await
    }

    /// Starts consuming with no transaction and no inbox, so `handler` may see a message twice.
    /// The database is used only for what fails.
    ///
    /// The broker need not be up. Cancelling this starts nothing.
    pub async fn start_without_inbox<F>(
        self,
        handler: impl Fn(Delivery) -> F + Send + Sync + 'static,
    ) -> Result<Consumer, Error>
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        self.spawn(Handler::Plain(Box::new(move |delivery| Box::pin(handler(delivery))))).await
    }

    async fn spawn(self, handler: Handler<DB>) -> Result<Consumer, Error> {
        let Self { publisher, feed, settings, concurrency } = self;
        let subscriber = feed.subscriber()?;
        settings.policy.check()?;
        ConfigError::unless(concurrency > 0, "concurrency", "at least 1")?;
        ConfigError::unless(!settings.deadline.is_zero(), "handler_timeout", "above zero")?;
        let storable = short_string("name", &settings.name).is_ok();
        ConfigError::unless(storable, "name", "at most 255 bytes, with no NUL")?;
        if !publisher.health().running {
            return Err(Error::ShutDown);
        }
        publisher.outbox().store.check_schema().await?;

        let health = Arc::new(Mutex::new(ConsumerHealth { running: true, ..Default::default() }));
        let span = info_span!(parent: None, "consumer", queue = ?feed.queue);
        // A quorum queue drops a message after 20 deliveries, unless it is declared otherwise.
        let limit = feed.topology.delivery_limit(&feed.queue).unwrap_or(20).min(20);
        let settings = Settings { most_redeliveries: (limit / 2).max(1), ..settings };
        let worker = Worker::new(publisher, feed.queue, settings, handler, health.clone());
        let supervisor = Supervisor::new(worker, subscriber, concurrency);
        Ok(Consumer { health, task: Arc::new(Handle::spawn(span, |stop| supervisor.run(stop))) })
    }
}

impl<DB: Database> fmt::Debug for ConsumerBuilder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsumerBuilder").field("queue", &self.feed.queue).finish_non_exhaustive()
    }
}
