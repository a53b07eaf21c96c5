//! Exchanges, queues and bindings, as plain values.

#[cfg(feature = "cli")]
pub mod definitions;
mod exchange;
pub(crate) mod part;
mod queue;

use lapin::types::{AMQPValue, FieldTable, ShortString};

pub use exchange::Exchange;
pub use queue::Queue;

use crate::error::ConfigError;
use crate::message::{short_string, text_of};
use crate::util::text;

/// Ends the name of the exchange and the queue that [`Exchange::with_alternate_exchange`] adds.
const UNROUTED_SUFFIX: &str = ".unrouted";
const ALTERNATE_EXCHANGE: &str = "alternate-exchange";
const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
pub(crate) const DELIVERY_LIMIT: &str = "x-delivery-limit";

/// What must exist on the broker. Given to a publisher, a consumer or an archiver, it is declared
/// on every connect, before anything is sent or received.
///
/// If the broker has something of the same name with other arguments, that part is left as it is
/// and tried again later, and the rest is declared. Health and the log name the argument. Only the
/// messages that could reach that part wait, with no attempt charged.
///
/// ```
/// use lapin_outbox::{Exchange, Queue, Topology};
///
/// let topology = Topology::new()
///     .exchange(Exchange::topic("orders").with_alternate_exchange())
///     .queue(Queue::new("billing").bind("orders", "order.*").with_dead_letter_queue());
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Topology {
    pub(crate) exchanges: Vec<Exchange>,
    pub(crate) queues: Vec<Queue>,
    pub(crate) bindings: Vec<Binding>,
}

/// What an exchange and a queue have in common.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Declaration {
    pub(crate) name: String,
    pub(crate) durable: bool,
    pub(crate) auto_delete: bool,
    pub(crate) arguments: Arguments,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Binding {
    pub(crate) source: String,
    pub(crate) destination: String,
    pub(crate) to_queue: bool,
    pub(crate) routing_key: String,
    pub(crate) arguments: Arguments,
}

/// Not a `FieldTable`, which panics on a long name.
pub(crate) type Arguments = std::collections::BTreeMap<String, AMQPValue>;

/// The arguments must have passed [`Topology::check`].
pub(crate) fn table(arguments: &Arguments) -> FieldTable {
    let fields = arguments.iter().map(|(name, value)| (name.as_str().into(), value.clone()));
    fields.collect::<std::collections::BTreeMap<ShortString, _>>().into()
}

impl Declaration {
    fn durable(name: String) -> Self {
        Self { name, durable: true, auto_delete: false, arguments: Arguments::new() }
    }

    fn text_argument(&self, name: &str) -> Option<&str> {
        text_of(self.arguments.get(name)?)
    }

    fn binding(&self, to_queue: bool, source: String, routing_key: String) -> Binding {
        let (destination, arguments) = (self.name.clone(), Arguments::new());
        Binding { source, destination, to_queue, routing_key, arguments }
    }
}

impl Topology {
    /// Declares nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an exchange, and its alternate exchange if it has asked for one.
    pub fn exchange(mut self, mut exchange: Exchange) -> Self {
        if let Some(name) = exchange.net.take() {
            self = self.net(name, Queue::new);
        }
        self.bindings.append(&mut exchange.bindings);
        self.exchanges.push(exchange);
        self
    }

    /// Adds a queue, its bindings, and whatever dead-letter and delay queues it has asked for.
    pub fn queue(mut self, mut queue: Queue) -> Self {
        if let Some(name) = queue.net.take() {
            self = self.net(name, |name| queue.sibling(name));
        }
        self.queues.append(&mut queue.delay_queues);
        self.bindings.append(&mut queue.bindings);
        self.queues.push(queue);
        self
    }

    /// Whether there is nothing to declare.
    pub fn is_empty(&self) -> bool {
        self.exchanges.is_empty() && self.queues.is_empty() && self.bindings.is_empty()
    }

    /// A fanout and a queue, both called `name`, that keep whatever reaches them.
    fn net(self, name: String, queue: impl FnOnce(String) -> Queue) -> Self {
        let queue = queue(name.clone()).bind(&name, "").with_no_delivery_limit();
        self.exchange(Exchange::fanout(name)).queue(queue)
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let exchanges = self.exchanges.iter().map(|exchange| &exchange.declaration);
        let mut all = exchanges.chain(self.queues.iter().map(|queue| &queue.declaration));
        let declared = all.clone().flat_map(|one| one.arguments.keys().chain([&one.name]));
        let kinds = self.exchanges.iter().map(|exchange| &exchange.kind);
        let bound = self.bindings.iter().flat_map(|one| {
            one.arguments.keys().chain([&one.source, &one.destination, &one.routing_key])
        });
        let mut names = declared.chain(kinds).chain(bound);
        if let Some(bad) = names.find(|name| short_string("name", name).is_err()) {
            return Err(ConfigError::BadTopology(text::cut(bad, 64).to_owned()));
        }
        let named = all.all(|declaration| !declaration.name.is_empty());
        ConfigError::unless(named, "topology", "free of exchanges and queues with no name")
    }
}

/// Says how many of each it has.
impl std::fmt::Display for Topology {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [exchanges, queues, bindings] = [
            (self.exchanges.len(), "exchange"),
            (self.queues.len(), "queue"),
            (self.bindings.len(), "binding"),
        ]
        .map(|(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }));
        write!(f, "{exchanges}, {queues} and {bindings}")
    }
}
