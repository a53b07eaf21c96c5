//! Keeps a consumer subscribed, and its handlers within their bounds.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::{Instrument, info};

use super::breaker::Breaker;
use super::worker::{Sign, Worker};
use crate::broker::subscription::{Subscriber, Subscription};
use crate::model::delivery::Delivery;
use crate::model::health::BrokerState;
use crate::store::Database;
use crate::store::prune::{self, INBOX};
use crate::telemetry::log::Topic;
use crate::telemetry::meter::keep_reading;
use crate::util::task::Stop;

pub(super) struct Supervisor<DB: Database> {
    worker: Arc<Worker<DB>>,
    subscriber: Subscriber,
    subscription: Option<Subscription>,
    running: JoinSet<Sign>,
    concurrency: usize,
    breaker: Breaker,
}

impl<DB: Database> Supervisor<DB> {
    pub(super) fn new(worker: Worker<DB>, subscriber: Subscriber, concurrency: usize) -> Self {
        let (worker, (running, breaker)) = (Arc::new(worker), Default::default());
        Self { worker, subscriber, subscription: None, running, concurrency, breaker }
    }

    /// Returns how many handlers the shutdown cut off.
    pub(super) async fn run(mut self, mut stop: Stop) -> usize {
        let worker = self.worker.clone();
        let health = || async { worker.meter.consumer(&worker.health.lock()) };
        tokio::select! {
            never = keep_reading(Duration::from_secs(1), health) => match never {},
            never = self.consume() => match never {},
            never = prune_inbox(&worker) => match never {},
            _ = stop.wait_for(Option::is_some) => {}
        }
        let deadline = loop {
            let deadline = stop.borrow_and_update().unwrap_or_else(Instant::now);
            // The acks count only if the broker reads them before the connection ends.
            let for_goodbye = deadline.saturating_duration_since(Instant::now()) / 10;
            let handlers = deadline - for_goodbye.min(Duration::from_secs(1));
            tokio::select! {
                _ = timeout_at(handlers, self.finish_handlers()) => break deadline,
                Ok(()) = stop.changed() => {}
            }
        };
        let cut_off = self.running.len();
        self.running.abort_all();
        let _ = timeout_at(deadline, self.unsubscribe()).await;
        cut_off
    }

    async fn consume(&mut self) -> Infallible {
        loop {
            let why = match self.subscriber.subscribe(Default::default()).await {
                Ok(subscription) => {
                    self.subscription = Some(subscription);
                    self.worker.health.lock().broker = BrokerState::Connected;
                    if let Some(skipped) = self.worker.log.turn(Topic::Connected) {
                        info!(skipped, "consuming");
                    }
                    self.dispatch().await
                }
                Err(why) => why,
            };
            self.worker.log.warn(Topic::BrokerDown, format_args!("not consuming: {why}"));
            self.worker.health.lock().broker = BrokerState::Down(why);
            // Handlers that wait for the database keep it from taking messages that it could only
            // give back, one delivery nearer to the queue's limit each time.
            self.finish_handlers().await;
            self.unsubscribe().await;
        }
    }

    /// Starts handlers until the subscription ends, and says why it did.
    async fn dispatch(&mut self) -> String {
        loop {
            let probe = self.breaker.next_probe();
            let has_room = self.running.len() < if probe.is_some() { 1 } else { self.concurrency };
            let subscription = &mut self.subscription;
            let next = async {
                if let Some(at) = probe {
                    sleep_until(at).await;
                }
                subscription.as_mut().ok_or("not subscribed")?.next().await.map_err(String::from)
            };
            tokio::select! {
                biased;
                Some(finished) = self.running.join_next() => {
                    // Its message is unacked, and only a new subscription brings that back.
                    if let Err(error) = self.finished(finished) {
                        return crate::util::text::clean(error);
                    }
                }
                next = next, if has_room => {
                    let (received, ack) = match next {
                        Ok(next) => next,
                        Err(why) => return why,
                    };
                    let worker = self.worker.clone();
                    let work = async move {
                        let sign = if received.unreadable.is_some() {
                            worker.bury_unreadable(received).await
                        } else {
                            worker.process(&Delivery::new(received)).await
                        };
                        ack.this_one().await;
                        sign
                    };
                    self.running.spawn(work.in_current_span());
                    self.worker.health.lock().in_flight = self.running.len();
                }
            }
        }
    }

    fn finished(&mut self, finished: Result<Sign, JoinError>) -> Result<(), JoinError> {
        match finished {
            Ok(Sign::Works) => self.breaker.succeeded(),
            Ok(Sign::Fails { first }) => self.breaker.failed(first, Instant::now()),
            Ok(Sign::Nothing) | Err(_) => {}
        }
        let paused = self.breaker.next_probe().is_some();
        if paused {
            self.worker.log.warn(Topic::Paused, "nearly everything fails; trying one at a time");
        }
        let mut health = self.worker.health.lock();
        (health.paused, health.in_flight) = (paused, self.running.len());
        finished.map(drop)
    }

    async fn finish_handlers(&mut self) {
        while let Some(finished) = self.running.join_next().await {
            let _ = self.finished(finished);
        }
    }

    async fn unsubscribe(&mut self) {
        if let Some(subscription) = self.subscription.take() {
            self.subscriber.end(subscription).await;
        }
    }
}

async fn prune_inbox<DB: Database>(worker: &Worker<DB>) -> Infallible {
    loop {
        let more = worker.store().prune(INBOX).await;
        let more = more.map_err(|error| worker.log.database("prune the inbox", &error));
        sleep(prune::rest(more.ok())).await;
    }
}

// However the consumer ends, even with its runtime, health says so.
impl<DB: Database> Drop for Supervisor<DB> {
    fn drop(&mut self) {
        let mut health = self.worker.health.lock();
        (health.running, health.broker, health.in_flight) = (false, BrokerState::Closed, 0);
        self.worker.meter.consumer(&health);
    }
}
