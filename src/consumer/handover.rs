//! Decides when a replica may subscribe, so that deliveries are stored in the queue's order.
//!
//! One replica at a time is the reader. After a reader has died, the broker may hold its deliveries
//! for a while yet, so the next reader waits until the queue has no consumer.

use tokio::time::{Instant, timeout};

use crate::broker::subscription::{
    Feed, SubscribeError, SubscribeOptions, Subscriber, Subscription,
};
use crate::error::{ConfigError, Error};
use crate::store::inbox::Inbox;
use crate::store::job::Lane;
use crate::store::readers::Reading;
use crate::store::{Database, Store};
use crate::tuning::{HANDOVER, HEARTBEATS_TO_NOTICE, SERVER_DEADLINE};

pub(super) struct Handover {
    subscriber: Subscriber,
    prefetch: u16,
    /// This replica's id, if replicas take turns. Otherwise they all read at once.
    worker: Option<i64>,
    /// The virtual host of the broker's URL, or else of the last connection.
    virtual_host: Option<String>,
}

impl Handover {
    pub(super) fn new(feed: &Feed, worker: Option<i64>) -> Result<Self, ConfigError> {
        Ok(Self {
            subscriber: feed.subscriber()?,
            prefetch: feed.prefetch,
            worker,
            virtual_host: feed.broker.virtual_host().map(str::to_owned),
        })
    }

    pub(super) fn worker(&self) -> Option<i64> {
        self.worker
    }

    pub(super) fn taken_over() -> Error {
        Error::Broker("another replica has taken over the queue".to_owned())
    }

    /// Returns `None` if another replica is the reader. `waiting` is told what any wait is for.
    pub(super) async fn subscribe<DB: Database>(
        &mut self,
        store: &Store<DB>,
        inbox: &Inbox,
        waiting: impl Fn(String),
    ) -> Result<Option<Subscription>, Error> {
        let mut reading = store.reading_for(inbox).await?;
        if self.worker.is_some() && reading.is_taken_from(self.worker) {
            return Ok(None);
        }
        // A replay would go to the outbox's virtual host, and so to another queue.
        store.settings().await?.check_virtual_host(self.virtual_host.as_deref())?;
        store.try_receiving(inbox).await?;
        if let Some(worker) = self.worker {
            let Some(before) = store.become_reader(inbox.lane, worker, self.prefetch).await? else {
                return Ok(None);
            };
            self.subscriber.set_prefetch(before.prefetch);
            reading = before;
        }
        let subscription = self.subscribe_after(store, inbox.lane, reading, waiting).await?;
        let ours = self.virtual_host.insert(subscription.virtual_host());
        let served = store.offer_virtual_host(ours).await;
        if let Err(error) = served.and_then(|settings| settings.check_virtual_host(Some(ours))) {
            self.end(store, inbox.lane, subscription).await;
            return Err(error);
        }
        Ok(Some(subscription))
    }

    /// Subscribes, after the reader that `before` describes. On failure it gives up this replica's
    /// place, since another may have better luck.
    async fn subscribe_after<DB: Database>(
        &mut self,
        store: &Store<DB>,
        lane: Lane,
        before: Reading,
        waiting: impl Fn(String),
    ) -> Result<Subscription, Error> {
        let follows_a_crash = self.worker.is_some() && before.reader.is_some();
        let mut options = SubscribeOptions { stored: before.in_stream, alone: follows_a_crash };
        let began = Instant::now();
        let (error, has_consumed) = loop {
            match self.subscriber.subscribe(options).await {
                Ok(subscription) => return Ok(subscription),
                Err(SubscribeError::NotAlone { why, heartbeat }) => {
                    // A consumer that stays for longer than this is not a dead reader's.
                    options.alone =
                        began.elapsed() < HANDOVER.max(heartbeat * HEARTBEATS_TO_NOTICE);
                    waiting(why);
                }
                Err(SubscribeError::BeforeConsuming(why)) => break (Error::Broker(why), false),
                Err(SubscribeError::WhileConsuming(why)) => break (Error::Broker(why), true),
            }
            if let Err(error) = self.check(store, lane).await {
                break (error, false);
            }
        };
        self.resign(store, lane, follows_a_crash || has_consumed).await;
        Err(error)
    }

    /// Fails unless this replica is known to be the reader still.
    pub(super) async fn check<DB: Database>(
        &self,
        store: &Store<DB>,
        lane: Lane,
    ) -> Result<(), Error> {
        if self.worker.is_none() {
            return Ok(());
        }
        let reading = timeout(SERVER_DEADLINE, store.reading(lane)).await;
        let reader = reading.map_err(|_| Error::TimedOut(SERVER_DEADLINE))??.reader;
        if reader == self.worker { Ok(()) } else { Err(Self::taken_over()) }
    }

    pub(super) async fn end<DB: Database>(
        &mut self,
        store: &Store<DB>,
        lane: Lane,
        subscription: Subscription,
    ) {
        let ended = self.subscriber.end(subscription).await;
        self.resign(store, lane, ended.may_have_left_unacked).await;
    }

    /// If this fails, the next reader takes it for a crash, which is safe.
    async fn resign<DB: Database>(
        &self,
        store: &Store<DB>,
        lane: Lane,
        may_have_left_unacked: bool,
    ) {
        if let Some(worker) = self.worker {
            let _ = store.resign_as_reader(lane, worker, may_have_left_unacked).await;
        }
    }
}
