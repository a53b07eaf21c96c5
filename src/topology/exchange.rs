//! An exchange to declare.

use super::{ALTERNATE_EXCHANGE, Binding, Declaration, UNROUTED_SUFFIX};
use crate::message::HeaderValue;

/// A durable exchange in a [`Topology`](crate::Topology).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Exchange {
    pub(crate) declaration: Declaration,
    pub(crate) kind: String,
    pub(crate) internal: bool,
    pub(super) bindings: Vec<Binding>,
    /// The name of the alternate exchange to declare with it.
    pub(super) net: Option<String>,
}

impl Exchange {
    /// An exchange of any type, such as `headers` or a plugin's.
    pub fn new(name: impl Into<String>, kind: impl Into<String>) -> Self {
        let declaration = Declaration::durable(name.into());
        Self { declaration, kind: kind.into(), internal: false, bindings: Vec::new(), net: None }
    }

    /// Routes by patterns such as `order.*`.
    pub fn topic(name: impl Into<String>) -> Self {
        Self::new(name, "topic")
    }

    /// Routes by the exact routing key.
    pub fn direct(name: impl Into<String>) -> Self {
        Self::new(name, "direct")
    }

    /// Routes to everything that is bound to it.
    pub fn fanout(name: impl Into<String>) -> Self {
        Self::new(name, "fanout")
    }

    /// Catches what no binding matches, in an exchange and a quorum queue that are both called
    /// `NAME.unrouted`.
    ///
    /// Such a message counts as routed, so the outbox no longer retries it. Give that queue to an
    /// [`Archiver`](crate::Archiver), or nobody will see it.
    pub fn with_alternate_exchange(mut self) -> Self {
        let net = format!("{}{UNROUTED_SUFFIX}", self.declaration.name);
        self.net = Some(net.clone());
        self.with_argument(ALTERNATE_EXCHANGE, net)
    }

    /// Sets one of RabbitMQ's optional arguments.
    pub fn with_argument(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        self.declaration.arguments.insert(name.into(), value.into().0);
        self
    }

    /// Takes in what the exchange `source` routes by `routing_key`.
    pub fn bind(mut self, source: impl Into<String>, routing_key: impl Into<String>) -> Self {
        self.bindings.push(self.declaration.binding(false, source.into(), routing_key.into()));
        self
    }
}
