//! What a consumer's reader does with each delivery.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use super::observer::Observer;
use super::reader::Recipient;
use super::{ConsumerConfig, death};
use crate::broker::subscription::Ack;
use crate::message::short_string;
use crate::model::delivery::{Delivery, Received};
use crate::model::failure::Reason;
use crate::model::health::BrokerState;
use crate::store::inbox::{Fate, Incoming};
use crate::store::notify::{Arrivals, Notifier};
use crate::util::hash::stable_hash;
use crate::util::text;

pub(super) type KeyFrom = dyn Fn(&Delivery) -> Option<String> + Send + Sync;

/// What the driver tells the reader.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Permits {
    pub(super) may_read: bool,
    pub(super) is_paused: bool,
    pub(super) is_paused_by_operator: bool,
}

pub(super) struct Intake {
    pub(super) config: Arc<ConsumerConfig>,
    pub(super) key_from: Option<Box<KeyFrom>>,
    pub(super) observer: Arc<Observer>,
    pub(super) notifier: Notifier,
    pub(super) permits: watch::Receiver<Permits>,
    /// Without the inbox, deliveries go straight to the handlers.
    pub(super) direct: Option<mpsc::Sender<(Delivery, Ack)>>,
}

/// A row for `delivery`. With the inbox, its id is checked and its ordering key obeyed.
pub(super) fn incoming(delivery: &Delivery, with_inbox: bool) -> Incoming {
    let mut checked = delivery.to_store();
    if with_inbox {
        Arc::make_mut(&mut checked.message).ordering_key =
            delivery.ordering_key().map(storable_key);
    }
    let fingerprint = (with_inbox && delivery.id().is_some())
        .then(|| stable_hash([delivery.routing_key().as_bytes(), b"\0", delivery.body()]) as i64);
    let (attempts, history) = (delivery.attempt() - 1, delivery.history.clone());
    Incoming {
        checked,
        in_stream: None,
        fingerprint,
        fate: Fate::Handle { attempts, history, retry_after: None },
    }
}

/// Another producer's key may be empty, long, or hold NUL. Such a key is replaced by its hash.
fn storable_key(key: &str) -> String {
    match !key.is_empty() && short_string("ordering key", key).is_ok() {
        true => key.to_owned(),
        false => format!("#{:016x}", stable_hash([key.as_bytes(), b"", b""])),
    }
}

impl Intake {
    fn delivery(&self, received: Received) -> Delivery {
        let delivery = Delivery::new(received);
        if delivery.id().is_none() {
            self.observer.without_id();
        }
        delivery
    }
}

impl Recipient for Intake {
    const LIMITS_BACKLOG: bool = true;

    async fn until_ready(&self) {
        let _ = self.permits.clone().wait_for(|permits| permits.may_read).await;
    }

    /// A redelivery may be what crashed a process, which only a stored row can find out. And while
    /// the consumer is paused, its probes must be able to reach past the head of the queue, and nothing
    /// may stay unacked until the broker's consumer timeout. A deadline is kept by the database's clock.
    async fn take_directly(&self, (received, ack): (Received, Ack)) -> Option<(Received, Ack)> {
        let is_plain =
            !received.redelivered && !received.has_deadline() && received.unreadable.is_none();
        let direct = self.direct.as_ref().filter(|_| is_plain);
        let Some(direct) = direct else { return Some((received, ack)) };
        let mut permits = self.permits.clone();
        if permits.borrow().is_paused_by_operator {
            return Some((received, ack));
        }
        tokio::select! {
            biased;
            Ok(slot) = direct.reserve() => slot.send((self.delivery(received), ack)),
            _ = permits.wait_for(|permits| permits.is_paused || permits.is_paused_by_operator) => return Some((received, ack)),
        }
        None
    }

    fn takes_any_directly(&self) -> bool {
        self.direct.is_some()
    }

    fn convert(&self, received: Received) -> Incoming {
        if received.unreadable.is_some() {
            return death::unreadable_letter(received, &self.config.inbox.queue);
        }
        let mut delivery = self.delivery(received);
        let key_from = || self.key_from.as_ref().and_then(|key_from| key_from(&delivery));
        let key = catch_unwind(AssertUnwindSafe(key_from));
        if let Ok(Some(key)) = &key {
            delivery.ordering_key = Some(key.clone());
        }
        let mut incoming = incoming(&delivery, self.direct.is_none());
        if let Err(panic) = key {
            let why = format!("`ordering_key_from` {}", text::panic_message(&*panic));
            incoming.bury(&self.config.inbox, Reason::HandlerFailed, why);
        }
        incoming
    }

    fn stored(&self, stored: &[Incoming], duplicates: u64) {
        self.observer.stored(stored, duplicates);
        let mut arrivals = Arrivals::default();
        stored
            .iter()
            .for_each(|incoming| arrivals.add(incoming.checked.message.ordering_key.is_some()));
        self.notifier.announce(arrivals);
    }

    fn state(&self, broker: BrokerState, reading: bool) {
        let mut health = self.observer.health.lock();
        (health.broker, health.reading) = (broker, reading);
    }
}
