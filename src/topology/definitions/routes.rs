//! Where a message can go within one virtual host, as a graph.
//!
//! An edge from each queue to each queue that gets its dead letters would make the graph quadratic
//! in size. So routes pass through [`Hop`]s, which all messages that go the same way share.

use std::collections::{BTreeSet, HashMap, HashSet};

use petgraph::Direction::Incoming;
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

use super::model::{Model, Queue};
use super::trie::{NodeId, ROOT, Trie};

/// What is known of a message's routing key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Key<'a> {
    Exactly(&'a str),
    /// The key begins with these words, and may have more.
    StartsWith(&'a str),
}

impl<'a> Key<'a> {
    pub(super) const ANY: Self = Self::StartsWith("");

    /// Covers every key that a topic pattern matches.
    fn of_pattern(pattern: &'a str) -> Self {
        let literal_words = pattern.split('.').take_while(|word| !matches!(*word, "*" | "#"));
        let length_with_dots: usize = literal_words.map(|word| word.len() + 1).sum();
        if length_with_dots > pattern.len() {
            Self::Exactly(pattern)
        } else {
            Self::StartsWith(&pattern[..length_with_dots.saturating_sub(1)])
        }
    }
}

/// A point on a message's route.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Hop<'a> {
    /// The message enters an exchange.
    Exchange(&'a str, Key<'a>),
    /// The message goes to the queues at one node of an exchange's trie.
    Node(&'a str, NodeId),
    /// The message may match any binding at or below one node of an exchange's trie.
    Subtree(&'a str, NodeId),
    Queue(&'a str),
}

pub(super) struct Routes<'m, 'a> {
    model: &'m Model<'a>,
    tries: HashMap<&'a str, Trie<'a>>,
}

fn routes_by_key(exchange_type: &str) -> bool {
    matches!(exchange_type, "direct" | "topic")
}

impl<'m, 'a> Routes<'m, 'a> {
    pub(super) fn new(model: &'m Model<'a>) -> Self {
        let tries = model.exchanges.iter().map(|(&name, exchange)| {
            let mut trie = Trie::new(exchange.kind == "topic");
            for &binding in &exchange.bindings {
                let key = if routes_by_key(exchange.kind) { &*binding.routing_key } else { "" };
                trie.insert(key, binding);
            }
            (name, trie)
        });
        Self { model, tries: tries.collect() }
    }

    /// The routing keys that a queue's messages are dead-lettered with. Each comes as one example,
    /// which for a topic binding is the pattern itself, and as all that the example stands for.
    pub(super) fn dead_letter_keys(&self, queue: &Queue<'a>) -> BTreeSet<(&'a str, Key<'a>)> {
        // A queue with no binding is reached through the default exchange, by its name.
        let own_name = queue.bindings.is_empty().then_some(&*queue.declared.name);
        if let Some(key) = queue.settings.text("dead-letter-routing-key").or(own_name) {
            return [(key, Key::Exactly(key))].into();
        }
        let keys = queue.bindings.iter().map(|&binding| {
            let source = self.model.exchanges.get(&*binding.source);
            match (source.map(|exchange| exchange.kind), &*binding.routing_key) {
                (Some("direct"), key) => (key, Key::Exactly(key)),
                (Some("topic"), pattern) => (pattern, Key::of_pattern(pattern)),
                _ => ("#", Key::ANY),
            }
        });
        keys.collect()
    }

    /// The hops that lead to a queue, among `starts` and all that follow them.
    pub(super) fn leading_to_a_queue(&self, starts: Vec<Hop<'a>>) -> HashSet<Hop<'a>> {
        let graph = self.explore(starts);
        let mut pending: Vec<_> =
            graph.nodes().filter(|hop| matches!(hop, Hop::Queue(_))).collect();
        let mut found = HashSet::new();
        while let Some(hop) = pending.pop() {
            if found.insert(hop) {
                pending.extend(graph.neighbors_directed(hop, Incoming));
            }
        }
        found
    }

    /// The groups of queues that get their own dead letters back, passing only through queues that
    /// `takes_part` accepts. Each group is sorted by name.
    pub(super) fn cycles(&self, takes_part: impl Fn(&Queue<'a>) -> bool) -> Vec<Vec<&'a str>> {
        let mut exits = Vec::new();
        for (&name, queue) in &self.model.queues {
            if let Some(exchange) = queue.dead_letter_exchange().filter(|_| takes_part(queue)) {
                let keys = self.dead_letter_keys(queue).into_iter();
                exits.extend(keys.map(|(_, key)| (Hop::Queue(name), Hop::Exchange(exchange, key))));
            }
        }
        let mut graph = self.explore(exits.iter().map(|(_, exchange)| *exchange).collect());
        graph.extend(exits);
        // Even a cycle of one queue has a second hop: the dead-letter exchange.
        let components = kosaraju_scc(&graph).into_iter().filter(|hops| hops.len() > 1);
        let groups = components.map(|hops| {
            let queues = hops.into_iter().filter_map(|hop| match hop {
                Hop::Queue(name) => Some(name),
                _ => None,
            });
            Vec::from_iter(queues.collect::<BTreeSet<_>>())
        });
        groups.filter(|queues| !queues.is_empty()).collect()
    }

    /// Every route from the hops in `pending`, as far as the first queue.
    fn explore(&self, mut pending: Vec<Hop<'a>>) -> DiGraphMap<Hop<'a>, ()> {
        let (mut graph, mut seen) = (DiGraphMap::new(), HashSet::new());
        while let Some(hop) = pending.pop() {
            if seen.insert(hop) {
                for next in self.after(hop) {
                    graph.add_edge(hop, next, ());
                    pending.push(next);
                }
            }
        }
        graph
    }

    fn after(&self, hop: Hop<'a>) -> Vec<Hop<'a>> {
        match hop {
            Hop::Exchange("", Key::Exactly(queue)) => self.queue(queue).into_iter().collect(),
            Hop::Exchange("", Key::StartsWith(_)) | Hop::Queue(_) => Vec::new(),
            Hop::Exchange(name, key) => self.after_exchange(name, key),
            Hop::Node(exchange, id) => {
                let queues = self.tries[exchange].node(id).queues.iter();
                queues.filter_map(|name| self.queue(name)).collect()
            }
            Hop::Subtree(exchange, id) => {
                let node = self.tries[exchange].node(id);
                let children = node.children.values().map(|&child| Hop::Subtree(exchange, child));
                let onward = node.exchanges.iter().map(|name| Hop::Exchange(name, Key::ANY));
                children.chain(onward).chain([Hop::Node(exchange, id)]).collect()
            }
        }
    }

    fn after_exchange(&self, name: &'a str, key: Key<'a>) -> Vec<Hop<'a>> {
        let Some(exchange) = self.model.exchanges.get(name) else { return Vec::new() };
        let trie = &self.tries[name];
        let bound_at = |id| {
            let node = trie.node(id);
            let queues = (!node.queues.is_empty()).then_some(Hop::Node(name, id));
            node.exchanges.iter().map(move |onward| Hop::Exchange(onward, key)).chain(queues)
        };
        let (mut hops, is_certain): (Vec<_>, _) = match key {
            // Which bindings of a headers exchange or a plugin's exchange match is unknown.
            _ if !routes_by_key(exchange.kind) => {
                (bound_at(ROOT).collect(), exchange.kind == "fanout")
            }
            Key::Exactly(key) => {
                (trie.matching(key).into_iter().flat_map(bound_at).collect(), true)
            }
            Key::StartsWith(words) => {
                (trie.matching(words).into_iter().map(|id| Hop::Subtree(name, id)).collect(), false)
            }
        };
        if hops.is_empty() || !is_certain {
            hops.extend(exchange.alternate_exchange().map(|next| Hop::Exchange(next, key)));
        }
        hops
    }

    fn queue(&self, name: &'a str) -> Option<Hop<'a>> {
        self.model.queues.contains_key(name).then_some(Hop::Queue(name))
    }
}
