//! A queue to declare.

use std::time::Duration;

use super::{Binding, Declaration};
use crate::message::HeaderValue;
use crate::util::millis;

/// A durable queue in a [`Topology`](crate::Topology).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Queue {
    pub(crate) declaration: Declaration,
    pub(super) bindings: Vec<Binding>,
    /// The name of the dead-letter exchange to declare with it.
    pub(super) net: Option<String>,
    pub(super) delay_queues: Vec<Queue>,
}

impl Queue {
    pub(super) fn declared(declaration: Declaration) -> Self {
        Self { declaration, bindings: Vec::new(), net: None, delay_queues: Vec::new() }
    }

    /// A quorum queue, which has a message on disk before it confirms.
    pub fn new(name: impl Into<String>) -> Self {
        Self::declared(Declaration::durable(name.into())).with_argument("x-queue-type", "quorum")
    }

    /// A classic queue: faster, but on one node, and it confirms without an fsync.
    pub fn classic(name: impl Into<String>) -> Self {
        Self::new(name).with_argument("x-queue-type", "classic")
    }

    /// Takes in what `exchange` routes by `routing_key`.
    pub fn bind(mut self, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        self.bindings.push(self.declaration.binding(true, exchange.into(), routing_key.into()));
        self
    }

    /// Takes in what a `headers` exchange matches with these arguments.
    pub fn bind_headers(
        mut self,
        exchange: impl Into<String>,
        arguments: impl IntoIterator<Item = (impl Into<String>, impl Into<HeaderValue>)>,
    ) -> Self {
        let arguments = arguments.into_iter().map(|(name, value)| (name.into(), value.into().0));
        let plain = self.declaration.binding(true, exchange.into(), String::new());
        self.bindings.push(Binding { arguments: arguments.collect(), ..plain });
        self
    }

    /// Catches what is rejected, expires or is delivered too often, in an exchange and a queue
    /// that are both called `NAME.dead`. A quorum queue hands these over at least once.
    ///
    /// Give that queue to an [`Archiver`](crate::Archiver), or nobody will see them.
    pub fn with_dead_letter_queue(mut self) -> Self {
        let net = format!("{}.dead", self.declaration.name);
        self.net = Some(net.clone());
        self.dead_letter_to(net)
    }

    /// Adds a queue for each delay, called `NAME.delay.MILLISECONDSms`. A message that is sent to
    /// one, through the default exchange, moves on to this queue after that long.
    ///
    /// [`Message::with_delay`](crate::Message::with_delay) needs none of this, takes any delay and
    /// can be cancelled. These are for those who want the wait on the broker.
    pub fn with_delay_queues(mut self, delays: impl IntoIterator<Item = Duration>) -> Self {
        let name = &self.declaration.name;
        let queues = delays.into_iter().map(millis::of).map(|delay| {
            self.sibling(format!("{name}.delay.{delay}ms"))
                .with_argument("x-message-ttl", delay)
                .with_argument("x-dead-letter-routing-key", name)
                .dead_letter_to(String::new())
        });
        let queues: Vec<_> = queues.collect();
        self.delay_queues.extend(queues);
        self
    }

    /// Once the queue holds this many messages it nacks new ones, which the outbox then retries.
    /// RabbitMQ's own default would drop the oldest.
    pub fn with_max_length(self, messages: u32) -> Self {
        self.with_argument("x-max-length", i64::from(messages)).rejecting_when_full()
    }

    /// Like [`with_max_length`](Self::with_max_length), for the bytes of the bodies.
    pub fn with_max_bytes(self, bytes: u64) -> Self {
        let bytes = i64::try_from(bytes).unwrap_or(i64::MAX);
        self.with_argument("x-max-length-bytes", bytes).rejecting_when_full()
    }

    /// Sets one of RabbitMQ's optional arguments, such as `x-message-ttl`.
    pub fn with_argument(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        self.declaration.arguments.insert(name.into(), value.into().0);
        self
    }

    fn is_quorum(&self) -> bool {
        self.declaration.arguments.get("x-queue-type") == Some(&HeaderValue::from("quorum").0)
    }

    /// A new queue of the same type.
    pub(super) fn sibling(&self, name: String) -> Self {
        if self.is_quorum() { Self::new(name) } else { Self::classic(name) }
    }

    fn rejecting_when_full(self) -> Self {
        self.with_argument("x-overflow", "reject-publish")
    }

    fn dead_letter_to(self, exchange: String) -> Self {
        let queue = self.with_argument("x-dead-letter-exchange", exchange);
        if !queue.is_quorum() {
            return queue;
        }
        // With any other overflow, RabbitMQ quietly falls back to at most once.
        queue.with_argument("x-dead-letter-strategy", "at-least-once").rejecting_when_full()
    }

    /// A quorum queue drops a message after 20 deliveries. RabbitMQ 3 refuses -1 for no limit.
    pub(super) fn with_no_delivery_limit(self) -> Self {
        if self.is_quorum() { self.with_argument("x-delivery-limit", i32::MAX) } else { self }
    }
}
