//! Takes one message as far as it can be acked.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tracing::debug;

use crate::error::{Error, HandlerError};
use crate::message::Destination;
use crate::model::delivery::{Delivery, Received};
use crate::model::event::{Event, MessageInfo};
use crate::model::failure::{Failure, Reason};
use crate::model::health::ConsumerHealth;
use crate::model::policy::RetryPolicy;
use crate::publisher::ReliablePublisher;
use crate::store::inbox::{Entry, Handled};
use crate::store::settle::{Failed, Write};
use crate::store::{Database, Store, insist};
use crate::telemetry::log::Throttle;
use crate::telemetry::meter::{self, Meter};
use crate::telemetry::trace;
use crate::util::text;
use crate::util::user_code::guarded;

type Call<'a> = BoxFuture<'a, Result<(), HandlerError>>;
type WithInbox<DB> = dyn for<'a> Fn(&'a mut <DB as sqlx::Database>::Connection, &'a Delivery) -> Call<'a>
    + Send
    + Sync;

pub(super) enum Handler<DB: Database> {
    WithInbox(Box<WithInbox<DB>>),
    Plain(Box<dyn Fn(Delivery) -> Call<'static> + Send + Sync>),
}

pub(super) struct Settings {
    /// In the inbox.
    pub(super) name: String,
    pub(super) policy: RetryPolicy,
    pub(super) deadline: Duration,
    pub(super) keep: Duration,
    /// A message that has come this often with no ack may be what kills the process, so it goes
    /// through the outbox before the queue can drop it.
    pub(super) most_redeliveries: u32,
}

/// What one message says about whatever the handler depends on.
pub(super) enum Sign {
    Works,
    Fails { first: bool },
    Nothing,
}

pub(super) struct Worker<DB: Database> {
    publisher: ReliablePublisher<DB>,
    queue: String,
    settings: Settings,
    handler: Handler<DB>,
    pub(super) health: Arc<Mutex<ConsumerHealth>>,
    pub(super) log: Throttle,
    pub(super) meter: Meter,
}

impl<DB: Database> Worker<DB> {
    pub(super) fn new(
        publisher: ReliablePublisher<DB>,
        queue: String,
        settings: Settings,
        handler: Handler<DB>,
        health: Arc<Mutex<ConsumerHealth>>,
    ) -> Self {
        let meter = publisher.outlets().meter.for_queue(&queue);
        Self { publisher, queue, settings, handler, health, log: Throttle::default(), meter }
    }

    pub(super) fn store(&self) -> &Store<DB> {
        &self.publisher.outbox().store
    }

    /// Returns only once the message is handled or its copy is stored, however long the database
    /// is down: giving it back would count towards the queue's delivery limit.
    pub(super) async fn process(&self, delivery: &Delivery) -> Sign {
        trace::processing(&self.queue, delivery, self.attempt(delivery)).await
    }

    /// Stores a message that lapin could not parse as a dead letter.
    pub(super) async fn bury_unreadable(&self, received: Received) -> Sign {
        let rows = [super::death::unreadable_letter(received, &self.queue)];
        self.insist(|| self.store().adopt(&rows)).await;
        self.count("dead_lettered", |health| &mut health.dead_lettered);
        Sign::Nothing
    }

    fn count(&self, outcome: &'static str, counter: impl FnOnce(&mut ConsumerHealth) -> &mut u64) {
        self.meter.count(meter::CONSUMED, Some(("outcome", outcome)), 1);
        *counter(&mut self.health.lock()) += 1;
    }

    async fn attempt(&self, delivery: &Delivery) -> Sign {
        let redeliveries = delivery.redeliveries();
        if redeliveries >= self.settings.most_redeliveries {
            let why =
                format!("delivered {redeliveries} times with no ack; it may crash the handler");
            self.take_over(delivery, Reason::DeliveryLimit, &why.into()).await;
            return Sign::Nothing;
        }
        if delivery.id().is_none() {
            self.meter.count(meter::WITHOUT_ID, None, 1);
            self.health.lock().without_id += 1;
        }
        let began = std::time::Instant::now();
        let handled = self.call(delivery).await;
        self.meter.time(meter::HANDLER_TIME, [began.elapsed()]);
        match handled {
            Handled::Done => {
                debug!(id = ?delivery.id(), "handled");
                self.count("handled", |health| &mut health.handled);
                Sign::Works
            }
            Handled::Duplicate => {
                debug!(id = ?delivery.id(), "already handled");
                self.count("duplicate", |health| &mut health.duplicates);
                Sign::Nothing
            }
            Handled::Failed(error) => {
                self.take_over(delivery, Reason::HandlerFailed, &error).await;
                let first = delivery.attempt() == 1;
                if error.is_permanent() { Sign::Nothing } else { Sign::Fails { first } }
            }
        }
    }

    async fn call(&self, delivery: &Delivery) -> Handled {
        let Settings { name: ref consumer, deadline, keep, .. } = self.settings;
        match &self.handler {
            Handler::WithInbox(handler) => {
                self.insist(|| {
                    let entry = delivery.id().map(|id| Entry { consumer, id, keep });
                    self.store().once(entry, deadline, |tx| handler(tx.conn, delivery))
                })
                .await
            }
            Handler::Plain(handler) => {
                let outcome = guarded(deadline, async { handler(delivery.clone()).await }).await;
                let outcome = outcome.unwrap_or_else(|mishap| Err(mishap.into()));
                outcome.map_or_else(Handled::Failed, |()| Handled::Done)
            }
        }
    }

    /// Stores a copy, to be retried or as a dead letter.
    async fn take_over(&self, delivery: &Delivery, reason: Reason, error: &HandlerError) {
        let (attempt, destination) = (delivery.attempt(), Destination::new("", &self.queue));
        let (detail, at) = (text::clean(error), SystemTime::now());
        let failure = Failure { reason, detail, attempt, destination: destination.clone(), at };
        let mut history = delivery.history.clone();
        history.push(failure.clone());
        let retry = self.settings.policy.next_delay(attempt, &mut fastrand::Rng::new());
        let retry = retry.filter(|_| !error.is_permanent());

        let copy = delivery.copy_for(&self.queue, retry.map(|_| &history));
        let info = Arc::new(MessageInfo::new(&copy.message, attempt, &history));
        let failed = |attempts| Box::new(Failed { attempts, destination, history });
        let write = match retry {
            // The row counts the relay's attempts at sending it; a header counts the handler's.
            Some(after) => Write::Retry(after, failed(0)),
            None => Write::Bury(failed(attempt)),
        };
        let rows = [(copy, write)];
        self.insist(|| self.store().adopt(&rows)).await;

        trace::failed(&failure);
        let outlets = self.publisher.outlets();
        self.log.failed(&outlets.meter, &info.id, &failure, retry);
        match retry {
            Some(_) => self.count("retried", |health| &mut health.retried),
            None => self.count("dead_lettered", |health| &mut health.dead_lettered),
        }
        outlets.emit(|| match retry {
            Some(after) => Event::RetryScheduled(info, after),
            None => Event::DeadLettered(info),
        });
    }

    async fn insist<T, F: Future<Output = Result<T, Error>>>(&self, work: impl FnMut() -> F) -> T {
        let value = insist(work, |error| {
            self.health.lock().database_error = Some(self.log.database("use the database", error));
        });
        let value = value.await;
        self.health.lock().database_error = None;
        value
    }
}
