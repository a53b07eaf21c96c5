//! Turns what the relay does into health, events, metrics and logs.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::time::Instant;
use tracing::{debug, error, info, warn};

use super::engine::Engine;
use super::hook::HookOutcome;
use crate::claims::Settled;
use crate::claims::clock::Clock;
use crate::claims::split::Fate;
use crate::error::Error;
use crate::model::event::{Event, MessageInfo};
use crate::model::failure::Reason;
use crate::model::health::{BrokerState, Health, HeldBack};
use crate::store::job::Write;
use crate::telemetry::database::DatabaseErrors;
use crate::telemetry::events::Emitter;
use crate::telemetry::log::{Throttle, Topic};
use crate::telemetry::meter::{self, Meter};
use crate::tuning::{HOOK_BACKOFF, IDLE_POLL, REMEMBERED_NAMES};

/// Where a relay's news goes.
#[derive(Clone)]
pub(crate) struct Outlets {
    health: Arc<Mutex<Health>>,
    /// The outbox's virtual host and the broker's, while they differ.
    wrong_host: Arc<Mutex<Option<(String, String)>>>,
    pub(crate) database: DatabaseErrors,
    pub(crate) events: Emitter,
    pub(crate) meter: Meter,
}

impl Outlets {
    pub(crate) fn health(&self) -> Health {
        let wrong_virtual_host = self.check_virtual_host().err().map(crate::util::text::clean);
        Health {
            database_error: self.database.current(),
            database_down: self.database.is_down(),
            wrong_virtual_host,
            ..self.health.lock().clone()
        }
    }

    /// Fails while the relay is known to have the wrong virtual host.
    pub(crate) fn check_virtual_host(&self) -> Result<(), Error> {
        let wrong = self.wrong_host.lock().clone();
        wrong.map_or(Ok(()), |(served, given)| Err(Error::WrongVirtualHost { served, given }))
    }

    fn broker(&self, state: &BrokerState) {
        if std::mem::replace(&mut self.health.lock().broker, state.clone()) != *state {
            self.events.emit([Event::Connection(Arc::new(state.clone()))]);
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
        let ((events, _events), (wrong_host, database)) = (Emitter::new(), Default::default());
        Self {
            outlets: Outlets { health, wrong_host, database, events, meter: Meter::new(outbox) },
            _events,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.outlets.broker(&BrokerState::Closed);
        let mut health = self.outlets.health.lock();
        (health.running, health.in_flight) = (false, 0);
        drop(health);
        self.outlets.meter.relay(&self.outlets.health());
    }
}

pub(crate) struct Observer {
    pub(crate) outlets: Outlets,
    pub(super) log: Throttle,
    /// The rows that the hook has refused, and when it last refused any.
    refused: HashSet<i64>,
    refused_at: Instant,
    /// Listing thousands of held-back destinations is too much to do on every turn.
    next_listing: Option<Instant>,
}

impl Observer {
    pub(crate) fn new(outlets: Outlets) -> Self {
        let (log, (refused, next_listing)) = (outlets.database.log(), Default::default());
        Self { outlets, log, refused, refused_at: Instant::now(), next_listing }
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

    pub(super) fn virtual_host(&mut self, error: Option<Error>) {
        if let Some(error) = &error {
            self.log.warn(Topic::VirtualHost, format_args!("sending nothing: {error}"));
        }
        *self.outlets.wrong_host.lock() = match error {
            Some(Error::WrongVirtualHost { served, given }) => Some((served, given)),
            _ => None,
        };
    }

    pub(super) fn undeclared(&mut self, reasons: Vec<String>) {
        if let Some(why) = reasons.first() {
            self.log.warn(
                Topic::Undeclared,
                format_args!("{why}; the messages that it would get wait"),
            );
        }
        self.outlets.health.lock().undeclared = reasons;
    }

    pub(crate) fn hook_finished(&mut self, outcome: &HookOutcome) {
        let Some(why) = &outcome.error else { return };
        self.log.warn(Topic::Hook, format_args!("the confirm hook failed: {why}"));
        let refused = outcome.fates.iter().filter(|(_, fate)| !matches!(fate, Fate::Done));
        let room = REMEMBERED_NAMES.saturating_sub(self.refused.len());
        self.refused.extend(refused.map(|(seq, _)| *seq).take(room));
        self.refused_at = Instant::now();
        self.outlets.health.lock().hook_error = Some(why.clone());
    }

    pub(crate) fn progress(&mut self, engine: &mut Engine, clock: &Clock) {
        if let Some(complaint) = engine.complaint.take() {
            self.log.warn(Topic::Handler, format_args!("the failure handler {complaint}"));
        }
        let held_back =
            (self.next_listing <= Some(clock.now)).then(|| engine.held_back()).flatten();
        let mut health = self.outlets.health.lock();
        health.in_flight = engine.claims.window.len();
        // Past the longest backoff, another relay must have settled what the hook refused here.
        if self.refused.is_empty() || self.refused_at.elapsed() > HOOK_BACKOFF[1] * 2 {
            self.refused.clear();
            health.hook_error = None;
        }
        let Some(held_back) = held_back else { return };
        self.next_listing = Some(clock.now + IDLE_POLL);
        let new =
            held_back.iter().find(|held| health.held_back.binary_search(held).is_err()).cloned();
        health.held_back = held_back;
        drop(health);
        if let Some(HeldBack { exchange, routing_key }) = new
            && let Some(skipped) = self.log.turn(Topic::HeldBack)
        {
            warn!(?exchange, ?routing_key, skipped, "holding back a destination");
        }
    }

    pub(crate) fn panicked(&mut self, what: &str) {
        if let Some(skipped) = self.log.turn(Topic::Panic) {
            error!(skipped, "the relay {what}; starting it again");
        }
        self.outlets.health.lock().restarts += 1;
        self.outlets.meter.count(meter::RESTARTS, None, 1);
        self.broker(&BrokerState::Connecting);
    }

    /// `in_flight` is how many rows the relay still holds.
    pub(crate) fn settled(&mut self, settled: &[Settled], in_flight: usize) {
        if settled.is_empty() {
            return;
        }
        let (mut confirmed, mut retried, mut dead_lettered) = (0, 0, 0);
        for Settled { row, write } in settled {
            let message = &row.message;
            if let Some((failure, retry)) = write.failure() {
                *if retry.is_some() { &mut retried } else { &mut dead_lettered } += 1;
                self.log.failed(&self.outlets.meter, message.id(), failure, retry);
            } else if write.is_deletion() {
                confirmed += 1;
                self.refused.remove(&row.position.seq);
                debug!(id = ?message.id(), exchange = ?message.exchange(), routing_key = ?message.routing_key(), "confirmed");
            }
        }
        self.outlets.meter.count(meter::CONFIRMED, None, confirmed);
        let mut health = self.outlets.health.lock();
        health.confirmed += confirmed;
        health.retried += retried;
        health.dead_lettered += dead_lettered;
        health.in_flight = in_flight;
        drop(health);
        self.outlets.events.emit(settled.iter().flat_map(events).flatten());
    }
}

fn events(Settled { row, write }: &Settled) -> [Option<Event>; 2] {
    let (Write::Retry(_, failed) | Write::Bury(failed)) = write else {
        let info = || {
            Arc::new(MessageInfo::new(&row.message, row.attempts.saturating_add(1), &row.history))
        };
        return [write.is_deletion().then(|| Event::Confirmed(info())), None];
    };
    let info = Arc::new(MessageInfo::new(&row.message, failed.attempts, &failed.history));
    let cause = match info.last_failure.as_ref().map(|failure| failure.reason) {
        Some(Reason::Nacked) => Some(Event::Nacked(info.clone())),
        Some(Reason::Unroutable) => Some(Event::Returned(info.clone())),
        _ => None,
    };
    [cause, write.failure().map(|(_, retry)| Event::after_failure(info, retry))]
}
