//! Takes deliveries from a queue, stores them in batches, and only then acks them. Consumers and
//! archivers both read this way.
//!
//! It never nacks or requeues, and takes no delivery before a write has been shown to work: every
//! delivery that goes back comes nearer to its queue's delivery limit.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::backlog::Backlog;
use super::handover::Handover;
use crate::broker::queue_kind::QueueKind;
use crate::broker::stream_offset::StreamPosition;
use crate::broker::subscription::{Ack, End, Subscription};
use crate::error::Error;
use crate::model::delivery::Received;
use crate::model::failure::Reason;
use crate::model::health::BrokerState;
use crate::store::inbox::{Fate, Inbox, Incoming, Receipt};
use crate::store::{Database, Fault, Store, fault};
use crate::telemetry::database::{DatabaseErrors, Use};
use crate::telemetry::log::Topic;
use crate::tuning::*;
use crate::util::backoff::doubling;
use crate::util::text;

/// Whom a reader reads for.
pub(super) trait Recipient: Sync {
    /// Whether the reader rests while enough rows wait, so that a backlog stays in the broker.
    const LIMITS_BACKLOG: bool;

    /// Ends when a subscription may begin.
    fn until_ready(&self) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Takes a delivery that need not be stored, or hands it back.
    fn take_directly(
        &self,
        delivery: (Received, Ack),
    ) -> impl Future<Output = Option<(Received, Ack)>> + Send {
        async { Some(delivery) }
    }

    fn takes_any_directly(&self) -> bool {
        false
    }

    fn convert(&self, received: Received) -> Incoming;

    /// These messages have been stored, and this many others dropped as duplicates.
    fn stored(&self, stored: &[Incoming], duplicates: u64);

    fn state(&self, _: BrokerState, _reading: bool) {}
}

/// When a reader ends.
#[derive(Clone)]
pub(super) enum Until {
    /// When this becomes true. Until then it outlasts every error.
    Stopped(watch::Receiver<bool>),
    /// When the queue is empty, or at the first error.
    Empty,
}

impl Until {
    async fn stopped(&self) {
        match self {
            Self::Stopped(stopped) => drop(stopped.clone().wait_for(|stopped| *stopped).await),
            Self::Empty => std::future::pending().await,
        }
    }

    fn is_stopped(&self) -> bool {
        matches!(self, Self::Stopped(stopped) if *stopped.borrow())
    }
}

pub(super) struct Reader<DB: Database, R> {
    pub(super) store: Arc<Store<DB>>,
    pub(super) inbox: Inbox,
    pub(super) handover: Handover,
    pub(super) recipient: R,
    pub(super) errors: DatabaseErrors,
    pub(super) until: Until,
}

/// One subscription, and what is known about it.
struct Session {
    subscription: Subscription,
    backlog: Backlog,
    /// Deliveries that the database refuses even as dead letters, and those that follow them in their
    /// ordering keys. They stay unacked, and are tried again now and then.
    refused: Vec<(Incoming, Ack)>,
    refusal: Option<Error>,
    /// While the broker must send no more: the deliveries that have been stored but not acked.
    acks_put_off: Option<Vec<Ack>>,
    next_check: Instant,
}

impl<DB: Database, R: Recipient> Reader<DB, R> {
    /// Reads until it is stopped.
    pub(super) async fn run(mut self) {
        let (log, mut failures) = (self.errors.log(), 0_u32);
        while !self.until.is_stopped() {
            let rest = match self.read_once().await {
                Ok(()) => {
                    failures = 0;
                    STANDBY_POLL
                }
                Err(error @ (Error::Broker(_) | Error::WrongVirtualHost { .. })) => {
                    log.warn(Topic::BrokerDown, format_args!("not reading: {error}"));
                    self.recipient.state(BrokerState::Down(text::clean(&error)), false);
                    // Subscribing has a backoff of its own.
                    if matches!(error, Error::Broker(_)) { DATABASE_BACKOFF[0] } else { HEARTBEAT }
                }
                Err(error) => {
                    self.errors.note(Use::Reader, Some(&error));
                    self.recipient.state(BrokerState::Connecting, false);
                    failures = failures.saturating_add(1);
                    doubling(DATABASE_BACKOFF, failures)
                }
            };
            let _ = timeout(rest, self.until.stopped()).await;
        }
    }

    /// One subscription, from start to end. It returns at once if another replica reads the queue.
    pub(super) async fn read_once(&mut self) -> Result<(), Error> {
        let subscribing = async {
            self.recipient.until_ready().await;
            self.handover
                .subscribe(&self.store, &self.inbox, |why| {
                    self.recipient.state(BrokerState::Down(why), false)
                })
                .await
        };
        let subscribed = tokio::select! {
            biased;
            () = self.until.stopped() => return Ok(()),
            subscribed = subscribing => subscribed,
        };
        if !matches!(subscribed, Err(Error::Database(_) | Error::TimedOut(_))) {
            self.errors.note(Use::Reader, None);
        }
        let subscribed = subscribed?;
        self.recipient.state(BrokerState::Connected, subscribed.is_some());
        let Some(subscription) = subscribed else { return Ok(()) };
        let next_check = Instant::now() + HEARTBEAT;
        let mut session = Session {
            subscription,
            backlog: Backlog::unknown(),
            refused: Vec::new(),
            refusal: None,
            acks_put_off: None,
            next_check,
        };
        let outcome = self.read(&mut session).await;
        drop((session.refused, session.acks_put_off));
        self.handover.end(&self.store, self.inbox.lane, session.subscription).await;
        outcome.and(session.refusal.map_or(Ok(()), Err))
    }

    async fn read(&self, session: &mut Session) -> Result<(), Error> {
        let mut empty_answers = 0;
        loop {
            let is_until_empty = matches!(self.until, Until::Empty);
            let wake =
                if is_until_empty { Instant::now() + QUIET_QUEUE } else { session.next_check };
            let next = tokio::select! {
                biased;
                () = self.until.stopped() => return self.finish(session).await,
                next = session.subscription.next() => Some(next.map_err(|end| Error::Broker(end.into()))?),
                () = sleep_until(wake) => None,
            };
            if let Some(first) = next {
                empty_answers = 0;
                self.take_batch(first, session).await?;
            } else if is_until_empty {
                let depth = session.subscription.depth().await.map_err(Error::Broker)?;
                empty_answers = if depth == 0 { empty_answers + 1 } else { 0 };
                // Refused deliveries can fill the prefetch, and then the queue never empties.
                if empty_answers == 2 || session.refusal.is_some() {
                    return self.finish(session).await;
                }
            }
            self.check(session).await?;
            if R::LIMITS_BACKLOG && session.backlog.is_full(&self.store, self.inbox.lane).await {
                self.rest(session).await?;
            }
        }
    }

    /// Every second: checks that this replica is still the reader, and tries refused deliveries again.
    async fn check(&self, session: &mut Session) -> Result<(), Error> {
        if Instant::now() >= session.next_check {
            self.handover.check(&self.store, self.inbox.lane).await?;
            let refused = std::mem::take(&mut session.refused);
            self.store_and_ack(refused, session).await?;
            session.next_check = Instant::now() + HEARTBEAT;
        }
        Ok(())
    }

    /// Stops the deliveries, and stores those that were on their way.
    async fn pause(&self, session: &mut Session) -> Result<(), Error> {
        // Once the consumer is cancelled, the next reader cannot see that this one still holds
        // deliveries. So they are stored first, and acked afterwards.
        session.subscription.fill_prefetch().await;
        self.store_without_acking(session).await?;
        session.subscription.pause().await;
        self.ack_what_was_put_off(session).await;
        loop {
            match session.subscription.next().await {
                Ok(first) => self.take_batch(first, session).await?,
                Err(End::Paused) => return Ok(()),
                Err(End::Closed(why)) => return Err(Error::Broker(why)),
            }
        }
    }

    /// Stores the deliveries that have arrived.
    async fn store_without_acking(&self, session: &mut Session) -> Result<(), Error> {
        session.acks_put_off.get_or_insert_default();
        while let Some(Ok(first)) = session.subscription.next().now_or_never() {
            self.take_batch(first, session).await?;
        }
        Ok(())
    }

    async fn ack_what_was_put_off(&self, session: &mut Session) {
        let stored = session.acks_put_off.take().unwrap_or_default();
        self.ack(stored, session).await;
    }

    /// Leaves nothing unacked, so that the next reader need not wait. Deliveries that would not have
    /// been stored anyway just go back.
    async fn finish(&self, session: &mut Session) -> Result<(), Error> {
        if self.recipient.takes_any_directly() { Ok(()) } else { self.pause(session).await }
    }

    /// Takes no more from the queue until the handlers have caught up, or for [`LONGEST_READER_REST`].
    ///
    /// A quorum queue counts each delivery that a crash gives back, so the reader cancels and holds
    /// none. Other queues count none, so it stays subscribed and lets its prefetch fill: a classic
    /// queue may delete itself with its last consumer, and only a consumer hears of a stream's deletion.
    async fn rest(&self, session: &mut Session) -> Result<(), Error> {
        if session.subscription.kind() == QueueKind::Quorum {
            self.pause(session).await?;
        }
        let began = Instant::now();
        for checks in 1.. {
            if self.until.is_stopped() {
                self.ack_what_was_put_off(session).await;
                return Ok(());
            }
            if session.backlog.has_shrunk(&self.store, self.inbox.lane).await {
                break;
            }
            if began.elapsed() >= LONGEST_READER_REST {
                self.store_without_acking(session).await?;
                break;
            }
            let next_count = Instant::now() + doubling([BUSY_POLL, STANDBY_POLL], checks);
            // The broker closes a connection that stays stalled.
            if let Ok(stalled) = timeout_at(next_count, session.subscription.until_stalled()).await
            {
                stalled.map_err(Error::Broker)?;
                self.store_without_acking(session).await?;
                sleep_until(next_count).await;
            }
            self.check(session).await?;
        }
        self.ack_what_was_put_off(session).await;
        self.handover.check(&self.store, self.inbox.lane).await?;
        session.subscription.resume(None).await.map_err(|end| Error::Broker(end.into()))
    }

    /// Stores `first` together with whatever else has arrived.
    async fn take_batch(&self, first: (Received, Ack), session: &mut Session) -> Result<(), Error> {
        let (mut batch, mut bytes, mut next) = (Vec::new(), 0, Some(first));
        let is_stream = session.subscription.kind() == QueueKind::Stream;
        while let Some(delivery) = next.take() {
            // A stream's offset may only pass what is stored.
            let kept = match is_stream {
                true => Some(delivery),
                false => tokio::select! {
                    biased;
                    kept = self.recipient.take_directly(delivery) => kept,
                    () = self.until.stopped() => break,
                },
            };
            if let Some((received, ack)) = kept {
                let in_stream =
                    StreamPosition::of(&received.properties, &received.body).filter(|_| is_stream);
                bytes += received.body.len();
                batch.push((Incoming { in_stream, ..self.recipient.convert(received) }, ack));
            }
            if !batch.is_empty() && batch.len() < PAGE && bytes < BATCH_BYTES {
                // An end of the subscription is reported again by the next call.
                next = session.subscription.next().now_or_never().and_then(Result::ok);
            }
        }
        session.backlog.add(batch.len(), bytes);
        self.store_and_ack(batch, session).await
    }

    /// Halves a batch that the database refuses, so that a refused message hurts only itself.
    async fn store_and_ack(
        &self,
        batch: Vec<(Incoming, Ack)>,
        session: &mut Session,
    ) -> Result<(), Error> {
        let key = |incoming: &Incoming| incoming.checked.message.ordering_key.clone();
        let mut parts = vec![batch];
        while let Some(mut part) = parts.pop() {
            let stuck_keys: HashSet<_> =
                session.refused.iter().filter_map(|(incoming, _)| key(incoming)).collect();
            if !stuck_keys.is_empty() {
                let is_stuck = |(incoming, _): &mut (Incoming, Ack)| {
                    key(incoming).is_some_and(|key| stuck_keys.contains(&key))
                };
                session.refused.extend(part.extract_if(.., is_stuck));
            }
            if part.is_empty() {
                continue;
            }
            let messages: Vec<_> = part.iter().map(|(incoming, _)| incoming.clone()).collect();
            match self.store(&messages).await {
                Ok(()) => self.ack(part.into_iter().map(|(_, ack)| ack).collect(), session).await,
                Err(error) if fault::<DB>(&error) != Fault::RowRefused => return Err(error),
                Err(_) if part.len() > 1 => parts.extend([part.split_off(part.len() / 2), part]),
                Err(error) if matches!(messages[0].fate, Fate::Handle { .. }) => {
                    let why =
                        text::clean(format_args!("the database refuses to store it: {error}"));
                    part[0].0.bury(&self.inbox, Reason::Invalid, why);
                    part[0].0.fingerprint = None;
                    parts.push(part);
                }
                // A stream has no way to hold one message back.
                Err(error) if messages[0].in_stream.is_some() => return Err(error),
                Err(error) => {
                    session.refused.append(&mut part);
                    session.refusal = Some(error);
                }
            }
        }
        session.refusal.take_if(|_| session.refused.is_empty());
        self.errors.note(Use::Reader, session.refusal.as_ref());
        Ok(())
    }

    async fn ack(&self, mut stored: Vec<Ack>, session: &mut Session) {
        if let Some(put_off) = &mut session.acks_put_off {
            stored.iter_mut().for_each(Ack::release_body);
            return put_off.append(&mut stored);
        }
        let acks_all_before = session.refusal.is_none() && !self.recipient.takes_any_directly();
        if let Some(last) = stored.pop_if(|_| acks_all_before) {
            return last.this_and_all_before().await;
        }
        for ack in stored {
            ack.this_one().await;
        }
    }

    /// Holds on to the deliveries through a short outage, and after that for as long as this replica
    /// is known to be the reader. Otherwise they go back, since another may be waiting for them.
    async fn store(&self, batch: &[Incoming]) -> Result<(), Error> {
        let storing = async {
            let mut failures = 0;
            loop {
                match self.store.receive(&self.inbox, self.handover.worker(), batch).await {
                    Err(error)
                        if fault::<DB>(&error) != Fault::RowRefused
                            && !matches!(self.until, Until::Empty) =>
                    {
                        self.errors.note(Use::Reader, Some(&error));
                    }
                    outcome => return outcome,
                }
                failures += 1;
                sleep(doubling(DATABASE_BACKOFF, failures)).await;
            }
        };
        let giving_up = async {
            loop {
                sleep(SERVER_DEADLINE).await;
                self.errors.note(Use::Reader, Some(&Error::TimedOut(SERVER_DEADLINE)));
                let check = timeout(HEARTBEAT, self.handover.check(&self.store, self.inbox.lane));
                if self.handover.worker().is_none() || !matches!(check.await, Ok(Ok(()))) {
                    return Error::TimedOut(SERVER_DEADLINE);
                }
            }
        };
        let receipt = tokio::select! {
            receipt = storing => receipt?,
            error = giving_up => return Err(error),
        };
        let Receipt::Stored { stored, duplicates } = receipt else {
            return Err(Handover::taken_over());
        };
        self.recipient.stored(&stored, duplicates);
        Ok(())
    }
}
