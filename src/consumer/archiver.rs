//! Moves a broker-side dead-letter or unrouted queue into the dead-letter table.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::timeout;

use super::death;
use crate::broker::Broker;
use crate::broker::subscription::{Ack, Feed, SubscribeOptions, Subscriber, Subscription};
use crate::error::Error;
use crate::message::{Checked, Destination};
use crate::model::delivery::Received;
use crate::outbox::Outbox;
use crate::store::settle::Write;
use crate::store::{Database, insist};
use crate::telemetry::log::{Throttle, Topic};
use crate::telemetry::meter::Meter;
use crate::topology::Topology;

/// A queue that says it is empty, and sends nothing for this long before and after, is.
const QUIET: Duration = Duration::from_millis(50);
/// How long a batch in hand has to commit, once the archiver is asked to stop.
const GRACE: Duration = Duration::from_secs(5);
const BATCH_BYTES: usize = 4 << 20;

/// Moves the messages of a dead-letter or unrouted queue into the outbox's dead letters, where
/// they can be seen and replayed. It acks each only after the commit, so a fault can archive a
/// message twice, but loses none.
///
/// A message that died in a queue is replayed to that queue alone. One that was unrouted is
/// replayed to its exchange and routing key. Any other has no known destination, and needs
/// [`replay_to`](crate::DeadLetters::replay_to).
///
/// ```
/// # use lapin_outbox::*;
/// # async fn example<DB: Database>(outbox: Outbox<DB>, broker: Broker) -> Result<(), Error> {
/// let archiver = Archiver::new(outbox, broker, "billing.dead");
/// tokio::spawn(async move { archiver.run_until(std::future::pending()).await });
/// # Ok(()) }
/// ```
pub struct Archiver<DB: Database> {
    outbox: Outbox<DB>,
    feed: Feed,
    archived: Arc<AtomicU64>,
    log: Arc<Throttle>,
    meter: Meter,
}

impl<DB: Database> Archiver<DB> {
    /// An archiver for `queue`. Making one does not connect.
    pub fn new(outbox: Outbox<DB>, broker: Broker, queue: impl Into<String>) -> Self {
        let (archived, log) = Default::default();
        let meter = Meter::new(outbox.name());
        Self { outbox, feed: Feed::new(broker, queue.into(), 500), archived, log, meter }
    }

    /// What to declare on every connect. It also tells the archiver whether an alternate exchange
    /// of your own feeds the queue, in which case the messages there are `unroutable`.
    #[must_use]
    pub fn with_topology(mut self, topology: Topology) -> Self {
        self.feed.topology = Arc::new(topology);
        self
    }

    /// The most messages that are unacked, and so in memory, at once: 500 by default.
    #[must_use]
    pub fn with_prefetch(mut self, messages: u16) -> Self {
        self.feed.prefetch = messages;
        self
    }

    /// How many messages it and its clones have archived.
    pub fn archived(&self) -> u64 {
        self.archived.load(Relaxed)
    }

    /// Archives until `stop` completes, outlasting any outage of the broker or the database. It
    /// fails only at the start, over its settings or the schema.
    ///
    /// If cancelled rather than stopped, the batch in hand may be archived again later.
    pub async fn run_until(&self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let mut subscriber = self.prepare().await?;
        let (stopping, stopped) = watch::channel(false);
        let work = async {
            while !*stopped.borrow() {
                if let Err(why) = self.session(&mut subscriber, Until::Stopped(&stopped)).await {
                    self.log.warn(Topic::BrokerDown, format_args!("not archiving: {why}"));
                }
            }
        };
        let grace = async {
            stop.await;
            stopping.send_replace(true);
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            () = work => {}
            () = grace => {}
        }
        Ok(())
    }

    /// Archives until the queue is empty. Unlike [`run_until`](Self::run_until), it gives up at the
    /// first error.
    ///
    /// If cancelled, the batch in hand may be archived again later.
    pub async fn run_until_empty(&self) -> Result<(), Error> {
        let mut subscriber = self.prepare().await?;
        // Each run that took messages only to give them back would bring them nearer to their
        // queue's delivery limit.
        let (routed, (properties, body)) = (Destination::new("", ""), Default::default());
        let sample = self.letter(Received { routed, properties, body, unreadable: None });
        self.outbox.store.try_adopting(&[sample]).await?;
        self.session(&mut subscriber, Until::Empty).await
    }

    fn letter(&self, received: Received) -> (Checked, Write) {
        death::letter(received, &self.feed.queue, &self.feed.topology)
    }

    async fn prepare(&self) -> Result<Subscriber, Error> {
        let subscriber = self.feed.subscriber()?;
        self.outbox.store.check_schema().await?;
        Ok(subscriber)
    }

    async fn session(&self, subscriber: &mut Subscriber, until: Until<'_>) -> Result<(), Error> {
        let mut subscription = tokio::select! {
            subscribed = subscriber.subscribe(SubscribeOptions::default()) => {
                subscribed.map_err(Error::Broker)?
            }
            () = until.stopped() => return Ok(()),
        };
        let outcome = async {
            while let Some(first) = until.next(&mut subscription).await.map_err(Error::Broker)? {
                self.archive(first, &mut subscription, until).await?;
            }
            Ok(())
        };
        let outcome = outcome.await;
        subscriber.end(subscription).await;
        outcome
    }

    /// Archives `first` together with whatever else has arrived.
    async fn archive(
        &self,
        first: (Received, Ack),
        subscription: &mut Subscription,
        until: Until<'_>,
    ) -> Result<(), Error> {
        let (mut bytes, mut rows, mut last) = (first.0.body.len(), Vec::new(), first.1);
        rows.push(self.letter(first.0));
        let mut ended = Ok(());
        while bytes < BATCH_BYTES
            && let Some(next) = subscription.next().now_or_never()
            && let Ok((received, ack)) = next.map_err(|end| ended = Err(Error::Broker(end.into())))
        {
            (bytes, last) = (bytes + received.body.len(), ack);
            rows.push(self.letter(received));
        }
        let adopt = || self.outbox.store.adopt(&rows);
        if matches!(until, Until::Empty) {
            adopt().await?;
        } else {
            insist(adopt, |error| drop(self.log.database("use the database", error))).await;
        }
        last.this_and_all_before().await;
        self.archived.fetch_add(rows.len() as u64, Relaxed);
        for (copy, write) in &rows {
            if let Write::Bury(failed) = write
                && let Some(failure) = failed.history.0.last()
            {
                self.log.failed(&self.meter, copy.message.id(), failure, None);
            }
        }
        ended
    }
}

#[derive(Clone, Copy)]
enum Until<'a> {
    Stopped(&'a watch::Receiver<bool>),
    Empty,
}

impl Until<'_> {
    async fn stopped(self) {
        match self {
            Self::Stopped(stopped) => drop(stopped.clone().wait_for(|stopped| *stopped).await),
            Self::Empty => std::future::pending().await,
        }
    }

    /// The next message, unless it is time to end.
    async fn next(
        self,
        subscription: &mut Subscription,
    ) -> Result<Option<(Received, Ack)>, String> {
        if let Self::Stopped(_) = self {
            return tokio::select! {
                biased;
                () = self.stopped() => Ok(None),
                next = subscription.next() => Ok(Some(next?)),
            };
        }
        let mut empty_answers = 0;
        while empty_answers < 2 {
            if let Ok(next) = timeout(QUIET, subscription.next()).await {
                return Ok(Some(next?));
            }
            empty_answers = if subscription.depth().await? == 0 { empty_answers + 1 } else { 0 };
        }
        Ok(subscription.next().now_or_never().transpose()?)
    }
}

impl<DB: Database> Clone for Archiver<DB> {
    fn clone(&self) -> Self {
        let (archived, log, meter) = (self.archived.clone(), self.log.clone(), self.meter.clone());
        Self { outbox: self.outbox.clone(), feed: self.feed.clone(), archived, log, meter }
    }
}

impl<DB: Database> fmt::Debug for Archiver<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Archiver").field("queue", &self.feed.queue).finish_non_exhaustive()
    }
}
