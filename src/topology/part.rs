//! The parts of a topology, and how they depend on each other.

use std::collections::{BTreeSet, HashMap};

use super::{ALTERNATE_EXCHANGE, Binding, DEAD_LETTER_EXCHANGE, Topology, UNROUTED_SUFFIX};
use crate::model::health::HeldBack;

/// One thing to declare, by its index in the topology. Parts sort in the order of declaring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Part {
    Exchange(usize),
    Queue(usize),
    Binding(usize),
}

/// An exchange or a queue, by name. The topology need not declare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Node<'a> {
    Exchange(&'a str),
    Queue(&'a str),
}

impl Binding {
    fn ends(&self) -> [Node<'_>; 2] {
        let destination = if self.to_queue { Node::Queue } else { Node::Exchange };
        [destination(&self.destination), Node::Exchange(&self.source)]
    }
}

impl Topology {
    /// Every part, in the order of declaring.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Part> + use<> {
        let exchanges = (0..self.exchanges.len()).map(Part::Exchange);
        let queues = (0..self.queues.len()).map(Part::Queue);
        exchanges.chain(queues).chain((0..self.bindings.len()).map(Part::Binding))
    }

    /// Names a part in an error.
    pub(crate) fn describe(&self, part: Part) -> String {
        match part {
            Part::Exchange(at) => format!("exchange {:?}", self.exchanges[at].declaration.name),
            Part::Queue(at) => format!("queue {:?}", self.queues[at].declaration.name),
            Part::Binding(at) => {
                let Binding { source, destination, .. } = &self.bindings[at];
                format!("the binding of {destination:?} to {source:?}")
            }
        }
    }

    /// The exchange or queue that a part declares. `None` for a binding.
    pub(crate) fn node(&self, part: Part) -> Option<Node<'_>> {
        match part {
            Part::Exchange(at) => Some(Node::Exchange(&self.exchanges[at].declaration.name)),
            Part::Queue(at) => Some(Node::Queue(&self.queues[at].declaration.name)),
            Part::Binding(_) => None,
        }
    }

    /// What must exist before a part can be declared: for a binding, its two ends.
    pub(crate) fn needs(&self, part: Part) -> impl Iterator<Item = Node<'_>> {
        let binding = if let Part::Binding(at) = part { self.bindings.get(at) } else { None };
        binding.into_iter().flat_map(Binding::ends)
    }

    /// The queue itself, its dead-letter exchange, and the bindings of both.
    pub(crate) fn needed_to_consume<'a>(&'a self, queue: &'a str) -> impl Iterator<Item = Part> {
        let declared = self.queues.iter().find(|one| one.declaration.name == queue);
        let dead_letter_exchange =
            declared.and_then(|one| one.declaration.text_argument(DEAD_LETTER_EXCHANGE));
        let own = [Some(Node::Queue(queue)), dead_letter_exchange.map(Node::Exchange)];
        self.parts().filter(move |part| {
            self.node(*part).into_iter().chain(self.needs(*part)).any(|n| own.contains(&Some(n)))
        })
    }

    /// Whether a message that was published to `exchange` and is now in `queue` came through an
    /// alternate exchange, as far as the queue's name and this topology show.
    pub(crate) fn is_unrouted(&self, exchange: &str, queue: &str) -> bool {
        // The default exchange cannot have an alternate exchange.
        if exchange.is_empty() {
            return false;
        }
        if queue.ends_with(UNROUTED_SUFFIX) {
            return exchange != queue;
        }
        let bound = |source: &str| {
            let ends = [Node::Queue(queue), Node::Exchange(source)];
            self.bindings.iter().any(|binding| binding.ends() == ends)
        };
        let declared = self.exchanges.iter().map(|exchange| &exchange.declaration);
        let mut alternates = declared.filter_map(|one| one.text_argument(ALTERNATE_EXCHANGE));
        !bound(exchange) && alternates.any(bound)
    }

    /// Indexes the topology for following routes backwards.
    pub(crate) fn routes(&self) -> Routes<'_> {
        let mut sources: HashMap<_, Vec<&str>> = HashMap::new();
        for binding in &self.bindings {
            let [destination, _] = binding.ends();
            sources.entry(destination).or_default().push(&binding.source);
        }
        for exchange in self.exchanges.iter().map(|exchange| &exchange.declaration) {
            if let Some(alternate) = exchange.text_argument(ALTERNATE_EXCHANGE) {
                sources.entry(Node::Exchange(alternate)).or_default().push(&exchange.name);
            }
        }
        Routes { topology: self, sources }
    }
}

/// Which exchanges route to each exchange and queue.
pub(crate) struct Routes<'a> {
    topology: &'a Topology,
    sources: HashMap<Node<'a>, Vec<&'a str>>,
}

impl<'a> Routes<'a> {
    /// Every destination from which a published message could reach `part`.
    pub(crate) fn destinations_feeding(&self, part: Part) -> Vec<HeldBack> {
        let start = match part {
            Part::Binding(at) => Some(Node::Exchange(&self.topology.bindings[at].source)),
            _ => self.topology.node(part),
        };
        let mut to_visit: Vec<Node<'a>> = start.into_iter().collect();
        let mut found = BTreeSet::new();
        while let Some(node) = to_visit.pop() {
            let (exchange, routing_key) = match node {
                Node::Exchange(name) => (name.to_owned(), None),
                Node::Queue(name) => (String::new(), Some(name.to_owned())),
            };
            if found.insert(HeldBack { exchange, routing_key }) {
                let sources = self.sources.get(&node).into_iter().flatten();
                to_visit.extend(sources.map(|source| Node::Exchange(source)));
            }
        }
        found.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Exchange, Queue};

    #[test]
    fn a_queue_is_fed_through_bindings_alternate_exchanges_and_cycles() {
        let topology = Topology::new()
            .exchange(Exchange::topic("front").with_argument("alternate-exchange", "middle"))
            .exchange(Exchange::topic("middle").bind("back", "loop"))
            .exchange(Exchange::topic("back").bind("middle", "#"))
            .queue(Queue::new("q").bind("back", "#"))
            .queue(Queue::new("other").bind("unrelated", "#"));
        let feeding = topology.routes().destinations_feeding(Part::Queue(0));
        let feeding: Vec<_> =
            feeding.iter().map(|one| (&*one.exchange, one.routing_key.as_deref())).collect();
        assert_eq!(feeding, [("", Some("q")), ("back", None), ("front", None), ("middle", None)]);
    }
}
