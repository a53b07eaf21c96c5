//! Turns what a consumer does into health, events, metrics and logs.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::debug;

use crate::claims::Settled;
use crate::message::Message;
use crate::model::delivery::Delivery;
use crate::model::event::{Event, MessageInfo};
use crate::model::failure::History;
use crate::model::health::ConsumerHealth;
use crate::store::inbox::{Fate, Incoming};
use crate::store::job::Write;
use crate::telemetry::database::DatabaseErrors;
use crate::telemetry::events::Emitter;
use crate::telemetry::log::Throttle;
use crate::telemetry::meter::{self, Meter};

pub(super) struct Observer {
    pub(super) health: Mutex<ConsumerHealth>,
    pub(super) database: DatabaseErrors,
    pub(super) log: Throttle,
    /// With the queue as a label, and without.
    pub(super) meter: Meter,
    pub(super) outbox_meter: Meter,
    /// The publisher's, if the consumer was built on one.
    pub(super) events: Option<Emitter>,
}

impl Observer {
    pub(super) fn health(&self) -> ConsumerHealth {
        ConsumerHealth {
            database_error: self.database.current(),
            database_down: self.database.is_down(),
            ..self.health.lock().clone()
        }
    }

    fn count(
        &self,
        outcome: &'static str,
        by: u64,
        counter: impl FnOnce(&mut ConsumerHealth) -> &mut u64,
    ) {
        if by > 0 {
            self.meter.count(meter::CONSUMED, Some(("outcome", outcome)), by);
            *counter(&mut self.health.lock()) += by;
        }
    }

    pub(super) fn without_id(&self) {
        self.meter.count(meter::WITHOUT_ID, None, 1);
        self.health.lock().without_id += 1;
    }

    pub(super) fn handled(&self, deliveries: &[Delivery]) {
        deliveries.iter().for_each(|delivery| debug!(id = ?delivery.id(), "handled"));
        self.count("handled", deliveries.len() as u64, |health| &mut health.handled);
    }

    /// These messages have been stored, and this many others dropped as duplicates.
    pub(super) fn stored(&self, stored: &[Incoming], duplicates: u64) {
        self.count("duplicate", duplicates, |health| &mut health.duplicates);
        for Incoming { checked, fate, .. } in stored {
            match fate {
                Fate::Handle { retry_after: None, .. } => {}
                Fate::Handle { history, retry_after, .. } => {
                    self.failed(&checked.message, history, *retry_after)
                }
                Fate::Dead { failed, .. } => self.failed(&checked.message, &failed.history, None),
            }
        }
    }

    pub(super) fn settled(&self, settled: &[Settled]) {
        for Settled { row, write } in settled {
            match write {
                Write::Retry(after, failed) => {
                    self.failed(&row.message, &failed.history, Some(*after))
                }
                Write::Bury(failed) => self.failed(&row.message, &failed.history, None),
                _ => {}
            }
        }
    }

    /// `history` ends with the failure that is retried after this long, or else made a dead letter.
    fn failed(&self, message: &Message, history: &History, retry: Option<Duration>) {
        let Some(failure) = history.0.last() else { return };
        self.log.failed(&self.outbox_meter, message.id(), failure, retry);
        match retry {
            Some(_) => self.count("retried", 1, |health| &mut health.retried),
            None => self.count("dead_lettered", 1, |health| &mut health.dead_lettered),
        }
        if let Some(events) = &self.events {
            let destination = failure.destination.clone();
            let info =
                MessageInfo { destination, ..MessageInfo::new(message, failure.attempt, history) };
            events.emit([Event::after_failure(Arc::new(info), retry)]);
        }
    }
}
