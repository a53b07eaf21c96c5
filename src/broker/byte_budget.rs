//! Bounds the bytes that a subscription holds, which AMQP's prefetch count cannot do.
//!
//! RabbitMQ does not implement `prefetch_size`, and lapin buffers every delivery that it reads. So
//! the connection's stream *stalls*, leaving the next delivery in the socket, while the budget is
//! exceeded. Whatever the broker sent after that delivery waits too, replies included.
//!
//! RabbitMQ closes a connection when one of its writes has been blocked for 30 s, which is its TCP
//! `send_timeout`. So if more is prefetched than the budget and the socket's buffers hold, a stall
//! of that length ends the subscription, and the broker requeues every unacked delivery.

use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// The body bytes that one connection has handed to lapin, and that are not yet released. There is
/// no limit until a subscription sets one, so a publishing connection never stalls.
#[derive(Clone, Default)]
pub(super) struct ByteBudget(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    stall_began: Notify,
}

#[derive(Default)]
struct State {
    /// The subscription's channel. Deliveries on other channels are not counted.
    channel: Option<u16>,
    limit: usize,
    held: usize,
    discarding: bool,
    /// Wakes the stream. `Some` exactly while the stream is stalled.
    stalled: Option<Waker>,
}

/// What to do with the next delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    /// Hand the delivery to lapin.
    Pass,
    /// Read no further until woken.
    Stall,
    /// Skip this delivery and all later ones on its channel.
    Discard,
}

impl ByteBudget {
    /// Sets the limit. Call this before consuming on `channel`.
    pub(super) fn limit(&self, channel: u16, bytes: usize) {
        let mut state = self.0.state.lock();
        (state.channel, state.limit) = (Some(channel), bytes);
    }

    /// Decides on a delivery whose size is not known yet, so one message can go over the limit.
    pub(super) fn admit(&self, channel: u16, stream: &Waker) -> Admission {
        let mut state = self.0.state.lock();
        if state.channel != Some(channel) {
            Admission::Pass
        } else if state.discarding {
            Admission::Discard
        } else if state.held <= state.limit {
            Admission::Pass
        } else {
            state.stalled = Some(stream.clone());
            self.0.stall_began.notify_waiters();
            Admission::Stall
        }
    }

    /// Counts the body of an admitted delivery, until its [`HeldBytes`] is dropped.
    pub(super) fn charge(&self, channel: u16, body_size: usize) {
        let mut state = self.0.state.lock();
        if state.channel == Some(channel) {
            state.held = state.held.saturating_add(body_size);
        }
    }

    /// Takes over the charge for a body that has come out of lapin.
    pub(super) fn hold(&self, body_size: usize) -> HeldBytes {
        HeldBytes { budget: self.clone(), body_size }
    }

    /// Skips all further deliveries, so that the reply to a close is reached in bounded memory. The
    /// broker requeues the skipped deliveries when the connection ends.
    pub(super) fn discard_deliveries(&self) {
        self.update(|state| state.discarding = true);
    }

    /// Completes once the stream is stalled.
    pub(super) async fn until_stalled(&self) {
        // Made before the check, so that a stall in between is not missed.
        let stall_began = self.0.stall_began.notified();
        if self.0.state.lock().stalled.is_none() {
            stall_began.await;
        }
    }

    #[cfg(test)]
    pub(super) fn held(&self) -> usize {
        self.0.state.lock().held
    }

    /// Makes a change, and wakes the stream if the change ends a stall.
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.state.lock();
        change(&mut state);
        let may_read = state.discarding || state.held <= state.limit;
        let stream = state.stalled.take_if(|_| may_read);
        drop(state);
        if let Some(stream) = stream {
            stream.wake();
        }
    }
}

/// One body's share of the budget, which is released on drop.
pub(super) struct HeldBytes {
    budget: ByteBudget,
    body_size: usize,
}

impl Drop for HeldBytes {
    fn drop(&mut self) {
        // Saturating, because nothing is charged on a connection from `Broker::connect_with`.
        self.budget.update(|state| state.held = state.held.saturating_sub(self.body_size));
    }
}
