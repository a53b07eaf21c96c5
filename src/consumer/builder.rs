//! Configures and starts a consumer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tracing::info_span;

use super::driver::{self, ReaderLinks};
use super::engine::Engine;
use super::handler::{Context, Handler};
use super::handover::Handover;
use super::intake::{Intake, KeyFrom};
use super::observer::Observer;
use super::reader::{Reader, Until};
use super::{Consumer, ConsumerConfig};
use crate::broker::Broker;
use crate::broker::subscription::Feed;
use crate::error::{ConfigError, Error, HandlerError};
use crate::message::{LONGEST_DELAY, short_string};
use crate::model::delivery::Delivery;
use crate::model::health::ConsumerHealth;
use crate::model::policy::RetryPolicy;
use crate::outbox::Outbox;
use crate::publisher::ReliablePublisher;
use crate::store::Database;
use crate::store::inbox::Inbox;
use crate::store::job::{Lane, Token};
use crate::store::notify::Notifier;
use crate::telemetry::database::DatabaseErrors;
use crate::telemetry::meter::Meter;
use crate::topology::Topology;
use crate::util::task::Handle;

/// With the inbox, deliveries are unacked only until they are stored, and large batches store fastest.
const PREFETCH_TO_STORE: u16 = 512;
/// Without it they are unacked until they are handled, and competing consumers need their share.
const PREFETCH_TO_HANDLE: u16 = 64;
/// Shorter than a relay's, because a crashed consumer's keys stand still for this long.
const LEASE: Duration = Duration::from_secs(5);

/// The settings of a [`Consumer`].
#[must_use]
pub struct ConsumerBuilder<DB: Database> {
    outbox: Outbox<DB>,
    publisher: Option<ReliablePublisher<DB>>,
    feed: Feed,
    prefetch: Option<u16>,
    key_from: Option<Box<KeyFrom>>,
    config: ConsumerConfig,
}

impl<DB: Database> ConsumerBuilder<DB> {
    /// Starts from the default settings, for a service that has no publisher.
    ///
    /// ```
    /// # use lapin_outbox::*;
    /// # async fn example<DB: Database>(outbox: Outbox<DB>) -> Result<(), BoxError> {
    /// let consumer = ConsumerBuilder::new(outbox, Broker::url("amqp://localhost")?, "billing")
    ///     .start(|tx, delivery| Box::pin(async move { Ok(()) }))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn new(outbox: Outbox<DB>, broker: Broker, queue: impl Into<String>) -> Self {
        let queue = queue.into();
        let period = Duration::from_hours(7 * 24);
        let feed = Feed::new(broker, queue.clone(), PREFETCH_TO_STORE);
        let config = ConsumerConfig {
            inbox: Inbox { lane: Lane::OUTGOING, name: queue.clone(), queue, period },
            policy: RetryPolicy::default(),
            handler_timeout: Duration::from_secs(30),
            concurrency: 8,
            batch: 256,
            window_bytes: feed.prefetch_bytes,
            lease: LEASE,
        };
        Self { outbox, publisher: None, feed, prefetch: None, key_from: None, config }
    }

    pub(super) fn on(publisher: ReliablePublisher<DB>, queue: String) -> Self {
        let context = publisher.context();
        let mut builder = Self::new(publisher.outbox().clone(), context.broker.clone(), queue);
        builder.feed.topology = context.topology.clone();
        builder.config.lease = context.config.lease.min(LEASE);
        Self { publisher: Some(publisher), ..builder }
    }

    /// What to declare on every connect. By default, the publisher's topology.
    pub fn topology(mut self, topology: Topology) -> Self {
        self.feed.topology = Arc::new(topology);
        self
    }

    /// The name under which the inbox remembers messages. By default, the queue's. Consumers that
    /// share a name and a database handle each id once between them.
    ///
    /// Stored messages belong to a queue and a name, so rename a consumer only while it has none.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.config.inbox.name = name.into();
        self
    }

    /// How a transient failure is retried. The publisher's policies do not apply to handlers.
    pub fn retry_policy(mut self, policy: RetryPolicy) -> Self {
        self.config.policy = policy;
        self
    }

    /// The most handlers that run at once: 8 by default. Between them, the handlers of one `Outbox`
    /// leave one connection of its pool free, and on SQLite they take turns.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.config.concurrency = handlers;
        self
    }

    /// The most messages that are unacked at once: 512 by default, or 64 without the inbox.
    pub fn prefetch(mut self, messages: u16) -> Self {
        self.prefetch = Some(messages);
        self
    }

    /// The most bytes of bodies that are unacked, and the most that are claimed for handlers: 32 MiB
    /// each by default. One message may go over.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        (self.feed.prefetch_bytes, self.config.window_bytes) = (bytes, bytes);
        self
    }

    /// The most messages in one call of [`start_batch`](Self::start_batch)'s handler: 256 by default.
    pub fn batch_size(mut self, messages: usize) -> Self {
        self.config.batch = messages;
        self
    }

    /// Takes each message's ordering key from the message, for producers that send none. Where `key`
    /// gives `None`, the producer's key stands. If it panics, the message becomes a dead letter.
    pub fn ordering_key_from(
        mut self,
        key: impl Fn(&Delivery) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.key_from = Some(Box::new(key));
        self
    }

    /// How long a handler may take before it is dropped, and has failed: 30 s by default.
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.config.handler_timeout = timeout.min(LONGEST_DELAY);
        self
    }

    /// How long the inbox remembers a message: 7 days by default.
    pub fn inbox_period(mut self, period: Duration) -> Self {
        self.config.inbox.period = period.min(LONGEST_DELAY);
        self
    }

    /// Starts consuming, with the inbox. What `handler` writes and enqueues in the transaction that it
    /// is given takes effect once for each id, and in order for each ordering key. It must not commit
    /// or roll back: returning `Ok` commits. A message with no id is handled every time that it
    /// arrives. Send with [`enqueue`](crate::Outbox::enqueue): `publish` would commit by itself, on
    /// every attempt.
    ///
    /// For a plain `async fn`, see [`async_handler`](crate::async_handler). The broker need not be up.
    /// Dropping this future starts nothing.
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
        self.batch_size(1).start_batch(move |tx, deliveries| handler(tx, &deliveries[0])).await
    }

    /// Like [`start`](Self::start), but `handler` gets whatever is ready, each key's messages in order,
    /// and one transaction for them all. It never waits for more.
    ///
    /// If it fails, it is called with each half of the batch, and so on. Only a message that fails in a
    /// call of its own is charged an attempt.
    pub async fn start_batch<F>(self, handler: F) -> Result<Consumer, Error>
    where
        F: for<'a> Fn(
                &'a mut DB::Connection,
                &'a [Delivery],
            ) -> BoxFuture<'a, Result<(), HandlerError>>
            + Send
            + Sync
            + 'static,
    {
        self.spawn(Handler::WithInbox(Box::new(handler))).await
    }

    /// Starts consuming with no transaction and no inbox, so `handler` may see a message twice, and in
    /// any order. Replicas compete for the queue. Only what fails or is redelivered is stored.
    ///
    /// The broker need not be up. Dropping this future starts nothing.
    pub async fn start_without_inbox<F>(
        self,
        handler: impl Fn(Delivery) -> F + Send + Sync + 'static,
    ) -> Result<Consumer, Error>
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        self.batch_size(1)
            .spawn(Handler::Plain(Box::new(move |delivery| Box::pin(handler(delivery)))))
            .await
    }

    fn check(&self) -> Result<(), Error> {
        let config = &self.config;
        config.policy.check()?;
        ConfigError::unless(config.concurrency > 0, "concurrency", "at least 1")?;
        ConfigError::unless(
            (1..=10_000).contains(&config.batch),
            "batch_size",
            "from 1 to 10,000",
        )?;
        ConfigError::unless(
            (1..=usize::MAX / 4).contains(&config.window_bytes),
            "memory_limit",
            "at least 1",
        )?;
        ConfigError::unless(!config.handler_timeout.is_zero(), "handler_timeout", "above zero")?;
        let is_storable = short_string("name", &config.inbox.name).is_ok();
        ConfigError::unless(is_storable, "name", "at most 255 bytes, with no NUL")?;
        match &self.publisher {
            Some(publisher) if !publisher.health().running => Err(Error::ShutDown),
            _ => Ok(()),
        }
    }

    async fn spawn(mut self, handler: Handler<DB>) -> Result<Consumer, Error> {
        let (has_inbox, token) = (matches!(handler, Handler::WithInbox(_)), Token::unique());
        self.feed.prefetch =
            self.prefetch.unwrap_or(if has_inbox { PREFETCH_TO_STORE } else { PREFETCH_TO_HANDLE });
        let handover = Handover::new(&self.feed, has_inbox.then_some(token.0))?;
        self.check()?;
        let Self { outbox, publisher, feed, key_from, mut config, .. } = self;
        let store = outbox.store.clone();
        store.settings().await?.check_virtual_host(feed.broker.virtual_host())?;
        config.inbox.lane = store.lane(&feed.queue, &config.inbox.name).await?;

        let asked_for = config.concurrency.min(u16::MAX.into());
        let concurrency = if has_inbox { asked_for.min(store.most_handlers()) } else { asked_for };
        // On SQLite a second handler gets ready while the first writes.
        config.concurrency = asked_for.min(concurrency.max(2));
        if has_inbox && store.callbacks_block_heartbeats() {
            config.lease += config.handler_timeout;
        }
        let limited_by_pool = concurrency < asked_for;
        let (outbox_meter, database) = (Meter::new(outbox.name()), DatabaseErrors::default());
        let observer = Arc::new(Observer {
            health: Mutex::new(ConsumerHealth {
                running: true,
                concurrency,
                limited_by_pool,
                ..Default::default()
            }),
            log: database.log(),
            database,
            meter: outbox_meter.for_queue(&feed.queue),
            outbox_meter,
            events: publisher.as_ref().map(|publisher| publisher.outlets().events.clone()),
        });

        let (config, notifier) = (Arc::new(config), Notifier::default());
        let (to_handlers, direct) = mpsc::channel(concurrency);
        let ((permits, permitted), (stop, stopped)) =
            (watch::channel(Default::default()), watch::channel(false));
        let links = ReaderLinks { arrivals: notifier.listen(), direct, permits, stop };
        let recipient = Intake {
            config: config.clone(),
            key_from,
            observer: observer.clone(),
            notifier,
            permits: permitted,
            direct: (!has_inbox).then_some(to_handlers),
        };
        let (inbox, errors) = (config.inbox.clone(), observer.database.clone());
        let reader = Reader {
            store: store.clone(),
            inbox,
            handover,
            recipient,
            errors,
            until: Until::Stopped(stopped),
        };
        let engine = Engine::new(config.clone(), token);
        let context = Arc::new(Context { store, config, handler, observer: observer.clone() });
        let span = info_span!(parent: None, "consumer", queue = ?feed.queue);
        let task = Handle::spawn(span, |stop| {
            let consuming = driver::run(context, engine, reader.run(), links, stop);
            async move {
                // What the handlers enqueue needs a relay for as long as they run.
                let _publisher = publisher;
                consuming.await
            }
        });
        Ok(Consumer { observer, task: Arc::new(task) })
    }
}

impl<DB: Database> fmt::Debug for ConsumerBuilder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsumerBuilder").field("queue", &self.feed.queue).finish_non_exhaustive()
    }
}
