//! Acks, and the record of which deliveries still need one.

use std::collections::BTreeSet;
use std::sync::Arc;

use lapin::Acker;
use lapin::options::BasicAckOptions;
use parking_lot::Mutex;

use crate::broker::byte_budget::HeldBytes;
use crate::broker::connect::answer;

/// The delivery tags on one channel that have not been acked.
#[derive(Clone, Default)]
pub(super) struct Unacked(Arc<Mutex<BTreeSet<u64>>>);

impl Unacked {
    /// Records a delivery, and returns the means to ack it.
    pub(super) fn add(&self, delivery_tag: u64, acker: Acker, held: HeldBytes) -> Ack {
        self.0.lock().insert(delivery_tag);
        Ack { acker, delivery_tag, unacked: self.clone(), held: Some(held) }
    }

    pub(super) fn count(&self) -> usize {
        self.0.lock().len()
    }
}

/// Acks one delivery. An ack that fails loses nothing: the broker delivers the message again.
///
/// The body counts against `Feed::prefetch_bytes` until this is used or dropped.
pub(crate) struct Ack {
    acker: Acker,
    delivery_tag: u64,
    unacked: Unacked,
    held: Option<HeldBytes>,
}

impl Ack {
    /// Says that the body has left memory, although the ack is put off.
    pub(crate) fn release_body(&mut self) {
        self.held = None;
    }

    pub(crate) async fn this_one(self) {
        if self.send(false).await {
            self.unacked.0.lock().remove(&self.delivery_tag);
        }
    }

    pub(crate) async fn this_and_all_before(self) {
        if self.send(true).await {
            self.unacked.0.lock().retain(|tag| *tag > self.delivery_tag);
        }
    }

    async fn send(&self, multiple: bool) -> bool {
        answer(self.acker.ack(BasicAckOptions { multiple })).await == Ok(true)
    }
}
