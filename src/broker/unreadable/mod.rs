//! Keeps deliveries that lapin cannot parse from ending the connection.
//!
//! RabbitMQ passes on bytes that lapin refuses, such as a short string that is not UTF-8 or a table
//! nested too deeply. lapin then closes the connection, and every prefetched message goes back to
//! its queue. So the bytes from the broker pass through a filter first, above TLS. The filter
//! replaces each such frame with a well-formed one, and records the original in [`Replaced`].
//!
//! That record is keyed by channel and delivery tag, which the broker chooses. Nothing in a message
//! can therefore make another message, or itself, look replaced.

mod filter;
mod salvage;
mod stream;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
pub(super) use stream::{FilteredStream, runtime};

use crate::model::delivery::Unreadable;

/// The deliveries on one connection whose frames were replaced, until the subscription reads them.
#[derive(Clone, Default)]
pub(super) struct Replaced(Arc<Mutex<HashMap<(u16, u64), Unreadable>>>);

impl Replaced {
    /// What was wrong with this delivery, if anything.
    pub(super) fn take(&self, channel: u16, delivery_tag: u64) -> Option<Unreadable> {
        self.0.lock().remove(&(channel, delivery_tag))
    }

    fn insert(&self, channel: u16, delivery_tag: u64, unreadable: Unreadable) {
        self.0.lock().insert((channel, delivery_tag), unreadable);
    }

    /// Delivery tags start again when a channel number is reused.
    fn forget_channel(&self, channel: u16) {
        self.0.lock().retain(|(number, _), _| *number != channel);
    }
}
