//! Moves a broker-side dead-letter or unrouted queue into the dead-letter table.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::watch;

use super::death;
use super::handover::Handover;
use super::reader::{Reader, Recipient, Until};
use crate::broker::Broker;
use crate::broker::subscription::Feed;
use crate::error::Error;
use crate::model::delivery::Received;
use crate::outbox::Outbox;
use crate::store::Database;
use crate::store::inbox::{Fate, Inbox, Incoming};
use crate::telemetry::log::Throttle;
use crate::telemetry::meter::Meter;
use crate::topology::Topology;
use crate::util::task::DROP_DEADLINE;

/// The name under which archivers record how far they have read a stream.
const NAME: &str = "(archiver)";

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

    /// The most messages that are unacked at once: 500 by default. Their bodies are also limited to
    /// 32 MiB, and one message more.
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
    /// fails only at the start, over its settings, the schema or the virtual host.
    ///
    /// If cancelled rather than stopped, the batch in hand may be archived again later.
    pub async fn run_until(&self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let (stopping, stopped) = watch::channel(false);
        let work = self.reader(Until::Stopped(stopped)).await?.run();
        let grace = async {
            stop.await;
            stopping.send_replace(true);
            tokio::time::sleep(DROP_DEADLINE).await;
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
        self.reader(Until::Empty).await?.read_once().await
    }

    async fn reader(&self, until: Until) -> Result<Reader<DB, Self>, Error> {
        let (handover, store) = (Handover::new(&self.feed, None)?, self.outbox.store.clone());
        store.settings().await?.check_virtual_host(self.feed.broker.virtual_host())?;
        let (queue, name) = (self.feed.queue.clone(), NAME.to_owned());
        let inbox =
            Inbox { lane: store.lane(&queue, &name).await?, queue, name, period: Duration::ZERO };
        Ok(Reader {
            store,
            inbox,
            handover,
            recipient: self.clone(),
            errors: Default::default(),
            until,
        })
    }
}

impl<DB: Database> Recipient for Archiver<DB> {
    const LIMITS_BACKLOG: bool = false;

    fn convert(&self, received: Received) -> Incoming {
        death::letter(received, &self.feed.queue, &self.feed.topology)
    }

    fn stored(&self, stored: &[Incoming], _duplicates: u64) {
        self.archived.fetch_add(stored.len() as u64, Relaxed);
        for Incoming { checked, fate, .. } in stored {
            if let Fate::Dead { failed, .. } = fate
                && let Some(failure) = failed.history.0.last()
            {
                self.log.failed(&self.meter, checked.message.id(), failure, None);
            }
        }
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
