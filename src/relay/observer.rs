//! Turns what the relay does into health, events, metrics, logs and news for receipts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::time::Instant;
use tracing::{debug, error, info, warn};

use super::receipt::{Board, News};
use super::settler::Settled;
use crate::model::event::{Event, MessageInfo};
use crate::model::failure::{History, Reason};
use crate::model::health::{BrokerState, Health, HeldBack};
use crate::store::settle::Write;
use crate::telemetry::log::{Throttle, Topic};
use crate::telemetry::meter::{self, Meter};

/// How far a listener may fall behind: a few windows.
const EVENT_BACKLOG: usize = 16_384;
/// A message that the hook refused is tried again within this time, by this relay or another.
const HOOK_RETRIES_WITHIN: Duration = Duration::from_secs(90);

/// One of the relay's uses of the database, each of which fails and recovers by itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Seek,
    Settle,
    Prune,
}

/// Where a relay's news goes.
#[derive(Clone)]
pub(crate) struct Outlets {
    pub(crate) health: Arc<Mutex<Health>>,
    /// Weak, so that listeners learn when the relay has ended.
    pub(crate) events: broadcast::WeakSender<Event>,
    pub(crate) meter: Meter,
}

impl Outlets {
    pub(crate) fn emit(&self, event: impl FnOnce() -> Event) {
        if let Some(events) = self.events.upgrade().filter(|events| events.receiver_count() > 0) {
            let _ = events.send(event());
        }
    }

    fn broker(&self, state: &BrokerState) {
        if std::mem::replace(&mut self.health.lock().broker, state.clone()) != *state {
            self.emit(|| Event::Connection(Arc::new(state.clone())));
        }
    }
}

/// Lives as long as the relay. However that ends, even with its runtime, health then says so.
pub(crate) struct Running {
    pub(crate) outlets: Outlets,
    _events: broadcast::Sender<Event>,
}

impl Running {
    pub(crate) fn new(outbox: &str) -> Self {
        let health = Arc::new(Mutex::new(Health { running: true, ..Health::default() }));
        let events = broadcast::Sender::new(EVENT_BACKLOG);
        let outlets = Outlets { health, events: events.downgrade(), meter: Meter::new(outbox) };
        Self { outlets, _events: events }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.outlets.broker(&BrokerState::Closed);
        let mut health = self.outlets.health.lock();
        (health.running, health.in_flight) = (false, 0);
        self.outlets.meter.relay(&health);
    }
}

pub(super) struct Observer {
    pub(super) outlets: Outlets,
    pub(super) board: Arc<Board>,
    database_errors: HashMap<Lane, String>,
    /// The rows that the hook has refused, bounded, and when it last refused any.
    refused: (std::collections::HashSet<i64>, Instant),
    pub(super) log: Throttle,
}

impl Observer {
    pub(super) fn new(outlets: Outlets, board: Arc<Board>) -> Self {
        let (database_errors, log) = Default::default();
        Self { outlets, board, database_errors, refused: (Default::default(), Instant::now()), log }
    }

    pub(super) fn broker(&mut self, state: &BrokerState) {
        match state {
            BrokerState::Connected => {
                if let Some(skipped) = self.log.turn(Topic::Connected) {
                    info!(skipped, "connected to the broker");
                }
            }
            BrokerState::Down(why) => {
                self.log.warn(Topic::BrokerDown, format_args!("cannot reach the broker: {why}"));
            }
            BrokerState::Blocked(why) => {
                self.log.warn(Topic::Blocked, format_args!("the broker blocks publishing: {why}"));
            }
            BrokerState::Connecting | BrokerState::Closed => {}
        }
        self.outlets.broker(state);
    }

    /// Notes how one use of the database went, and hands on its value.
    pub(super) fn database<T>(
        &mut self,
        lane: Lane,
        outcome: Result<T, crate::Error>,
    ) -> Option<T> {
        if let Err(error) = &outcome {
            self.database_errors.insert(lane, self.log.database("use the database", error));
        } else {
            self.database_errors.remove(&lane);
            // With no broker there is no next seek that could say so.
            if self.outlets.health.lock().broker != BrokerState::Connected {
                self.database_errors.remove(&Lane::Seek);
            }
        }
        self.outlets.health.lock().database_error = self.database_errors.values().next().cloned();
        outcome.ok()
    }

    pub(super) fn hook_failed(&mut self, why: String, rows: impl Iterator<Item = i64>) {
        self.log.warn(Topic::Hook, format_args!("the confirm hook failed: {why}"));
        let room = 10_000_usize.saturating_sub(self.refused.0.len());
        self.refused.0.extend(rows.take(room));
        self.refused.1 = Instant::now();
        self.outlets.health.lock().hook_error = Some(why);
    }

    pub(super) fn progress(&mut self, in_flight: usize, held_back: Vec<HeldBack>) {
        let mut health = self.outlets.health.lock();
        health.in_flight = in_flight;
        if self.refused.0.is_empty() || self.refused.1.elapsed() > HOOK_RETRIES_WITHIN {
            self.refused.0.clear();
            health.hook_error = None;
        }
        let new = held_back.iter().find(|held| !health.held_back.contains(held)).cloned();
        health.held_back = held_back;
        drop(health);
        if let Some(HeldBack { exchange, routing_key }) = new
            && let Some(skipped) = self.log.turn(Topic::HeldBack)
        {
            warn!(
                ?exchange,
                ?routing_key,
                skipped,
                "holding back a destination that keeps failing"
            );
        }
    }

    pub(super) fn panicked(&mut self, what: &str) {
        if let Some(skipped) = self.log.turn(Topic::Panic) {
            error!(skipped, "the relay {what}; starting it again");
        }
        self.outlets.health.lock().restarts += 1;
        self.outlets.meter.count(meter::RESTARTS, None, 1);
        self.broker(&BrokerState::Connecting);
    }

    pub(super) fn settled(&mut self, settled: &[Settled]) {
        let count = |is: fn(&Write) -> bool| settled.iter().filter(|s| is(&s.write)).count() as u64;
        let confirmed = count(|write| matches!(write, Write::Delete(_)));
        self.outlets.meter.count(meter::CONFIRMED, None, confirmed);
        let mut health = self.outlets.health.lock();
        health.confirmed += confirmed;
        health.dead_lettered += count(|write| matches!(write, Write::Bury(_)));
        drop(health);
        settled.iter().for_each(|one| self.report(one));
        self.board.post(settled.iter().filter_map(|one| {
            let news = match &one.write {
                Write::Delete(_) => News::Confirmed,
                Write::Retry(_, failed) => News::Pending(failed.history.0.last().cloned()),
                Write::Bury(_) => News::Dead,
                Write::Defer(_) | Write::Postpone(_) | Write::Release | Write::Renew => {
                    return None;
                }
            };
            Some((one.seq, news))
        }));
    }

    fn report(&mut self, one: &Settled) {
        let message = &one.message;
        let (id, exchange, routing_key) = (message.id(), message.exchange(), message.routing_key());
        let attempts = one.attempts.saturating_add(1);
        let info = |history: &History| Arc::new(MessageInfo::new(message, attempts, history));
        let (failed, retry) = match &one.write {
            Write::Retry(after, failed) => (failed, Some(*after)),
            Write::Bury(failed) => (failed, None),
            Write::Delete(_) => {
                if one.hook_failures > 0 {
                    self.refused.0.remove(&one.seq);
                }
                debug!(?id, ?exchange, ?routing_key, "confirmed");
                return self.outlets.emit(|| Event::Confirmed(info(&one.history)));
            }
            Write::Defer(_) | Write::Postpone(_) | Write::Release | Write::Renew => return,
        };
        let Some(failure) = failed.history.0.last() else { return };
        match failure.reason {
            Reason::Nacked => self.outlets.emit(|| Event::Nacked(info(&failed.history))),
            Reason::Unroutable => self.outlets.emit(|| Event::Returned(info(&failed.history))),
            _ => {}
        }
        self.outlets.emit(|| match retry {
            Some(after) => Event::RetryScheduled(info(&failed.history), after),
            None => Event::DeadLettered(info(&failed.history)),
        });
        self.log.failed(&self.outlets.meter, id, failure, retry);
    }
}
