//! An exchange's bindings, indexed by the words of their keys, so that matching a routing key does
//! not look at every binding.

use std::collections::{BTreeSet, HashMap};

use super::file::Binding;

/// The position of a node in its [`Trie`].
pub(super) type NodeId = usize;

pub(super) const ROOT: NodeId = 0;

pub(super) struct Trie<'a> {
    nodes: Vec<Node<'a>>,
    /// Whether `*` and `#` are wildcards, as on a topic exchange.
    has_wildcards: bool,
}

#[derive(Default)]
pub(super) struct Node<'a> {
    pub(super) children: HashMap<&'a str, NodeId>,
    /// The destinations of the bindings whose key ends here.
    pub(super) queues: Vec<&'a str>,
    pub(super) exchanges: Vec<&'a str>,
    /// Whether the word that leads here is the wildcard `#`, which can match further words.
    repeats: bool,
}

/// RabbitMQ counts empty words, except that an empty key has no word at all.
fn words(key: &str) -> impl Iterator<Item = &str> {
    key.split('.').filter(move |_| !key.is_empty())
}

impl<'a> Trie<'a> {
    pub(super) fn new(has_wildcards: bool) -> Self {
        Self { nodes: vec![Node::default()], has_wildcards }
    }

    pub(super) fn insert(&mut self, key: &'a str, binding: &'a Binding) {
        let mut id = ROOT;
        for word in words(key) {
            let unused_id = self.nodes.len();
            id = *self.nodes[id].children.entry(word).or_insert(unused_id);
            if id == unused_id {
                self.nodes
                    .push(Node { repeats: self.has_wildcards && word == "#", ..Node::default() });
            }
        }
        let Node { queues, exchanges, .. } = &mut self.nodes[id];
        if binding.is_to_queue() { queues } else { exchanges }.push(&binding.destination);
    }

    pub(super) fn node(&self, id: NodeId) -> &Node<'a> {
        &self.nodes[id]
    }

    /// The nodes whose path matches the whole of `key`.
    pub(super) fn matching(&self, key: &str) -> BTreeSet<NodeId> {
        let mut current = BTreeSet::new();
        self.enter(ROOT, &mut current);
        for word in words(key) {
            let mut next = BTreeSet::new();
            for id in current {
                let node = &self.nodes[id];
                let successors = [
                    node.children.get(word).copied(),
                    self.wildcard_child(id, "*"),
                    node.repeats.then_some(id),
                ];
                successors.into_iter().flatten().for_each(|id| self.enter(id, &mut next));
            }
            current = next;
        }
        current
    }

    /// Adds a node to `matches`, and each `#` directly after it, since `#` can match no word.
    fn enter(&self, id: NodeId, matches: &mut BTreeSet<NodeId>) {
        matches.extend(std::iter::successors(Some(id), |&id| self.wildcard_child(id, "#")));
    }

    fn wildcard_child(&self, id: NodeId, wildcard: &str) -> Option<NodeId> {
        self.nodes[id].children.get(wildcard).copied().filter(|_| self.has_wildcards)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(has_wildcards: bool, binding_key: &str, routing_key: &str) -> bool {
        let binding = serde_json::from_str(r#"{"source": "x", "destination": "q"}"#).unwrap();
        let mut trie = Trie::new(has_wildcards);
        trie.insert(binding_key, &binding);
        trie.matching(routing_key).into_iter().any(|id| !trie.node(id).queues.is_empty())
    }

    #[test]
    fn topics_match_as_in_rabbitmq() {
        for (pattern, key) in [
            ("#", ""),
            ("a.#", "a"),
            ("#.c", "a.b.c"),
            ("*.b", "a.b"),
            ("a.#.#.d", "a.d"),
            ("a.*", "a."),
        ] {
            assert!(matches(true, pattern, key), "{pattern} {key}");
        }
        for (pattern, key) in
            [("*", ""), ("a.*", "a"), ("a", "a.b"), ("#.b", "a.b.c"), ("", "a"), ("a", "a.")]
        {
            assert!(!matches(true, pattern, key), "{pattern} {key}");
        }
    }

    #[test]
    fn a_direct_exchange_has_no_wildcards() {
        assert!(matches(false, "a.#", "a.#") && !matches(false, "a.#", "a.b"));
    }
}
