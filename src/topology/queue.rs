//! A queue to declare.

use std::time::Duration;

use super::{Arguments, Binding, DEAD_LETTER_EXCHANGE, DELIVERY_LIMIT, Declaration};
use crate::message::HeaderValue;
use crate::util::millis;

/// A delivery limit that is never reached. RabbitMQ 4 takes -1 for no limit, but RabbitMQ 3 does not.
const NO_DELIVERY_LIMIT: i32 = i32::MAX;

/// A durable queue in a [`Topology`](crate::Topology).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Queue {
    pub(crate) declaration: Declaration,
    pub(super) bindings: Vec<Binding>,
    /// The name of the dead-letter exchange to declare with it.
    pub(super) net: Option<String>,
    pub(super) delay_queues: Vec<Queue>,
    /// Whether to declare the given arguments and no others, as for a definitions file.
    verbatim: bool,
}

impl Queue {
    pub(super) fn declared(declaration: Declaration) -> Self {
        Self {
            declaration,
            bindings: Vec::new(),
            net: None,
            delay_queues: Vec::new(),
            verbatim: true,
        }
    }

    /// A quorum queue, which has a message on disk before it confirms.
    ///
    /// RabbitMQ 4 would drop a message after 20 deliveries, so the queue is created with no delivery
    /// limit, unless it has a dead-letter exchange to catch such a message or you set
    /// `x-delivery-limit`. A queue that already exists keeps the limit that it has.
    pub fn new(name: impl Into<String>) -> Self {
        let queue = Self { verbatim: false, ..Self::declared(Declaration::durable(name.into())) };
        queue.with_argument("x-queue-type", "quorum")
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
        let queue = self.with_argument(DEAD_LETTER_EXCHANGE, exchange);
        if !queue.is_quorum() {
            return queue;
        }
        // With any other overflow, RabbitMQ quietly falls back to at most once.
        queue.with_argument("x-dead-letter-strategy", "at-least-once").rejecting_when_full()
    }

    /// For a queue that must keep every message, and that has always been declared so.
    pub(super) fn with_no_delivery_limit(self) -> Self {
        if self.is_quorum() { self.with_argument(DELIVERY_LIMIT, NO_DELIVERY_LIMIT) } else { self }
    }

    /// The arguments to create the queue with, if they differ from those that an existing queue
    /// must have. They lift the broker's default delivery limit where that would drop messages.
    pub(crate) fn arguments_if_new(&self) -> Option<Arguments> {
        let has = |name| self.declaration.arguments.contains_key(name);
        let would_drop = self.is_quorum() && !has(DELIVERY_LIMIT) && !has(DEAD_LETTER_EXCHANGE);
        (would_drop && !self.verbatim)
            .then(|| self.clone().with_no_delivery_limit().declaration.arguments)
    }
}
