//! Finds the ways in which one virtual host can lose a message after its confirm.

use std::collections::{HashMap, HashSet};

use super::file::Resource;
use super::finding::{Finding, Rule};
use super::model::{Eviction, Exchange, Model, Overflow, Queue};
use super::policy::Settings;
use super::routes::{Hop, Key, Routes};
use crate::model::delivery::REPLAY_EXCHANGE;

/// How many of a cycle's other queues a finding names, so that it stays one readable line.
const NAMED_QUEUES: usize = 10;

/// A rule that is broken, the problem without its subject, and the fix.
type Flaw = (Rule, String, String);

pub(super) fn check(vhost: Option<&str>, model: &Model<'_>) -> Vec<Finding> {
    let routes = Routes::new(model);
    let fallbacks = Fallbacks::new(model, &routes);
    let mut cycles = cycles(model, &routes);
    let mut findings = Vec::new();
    let mut report = |kind: &str, name: &str, flaws: Vec<Option<Flaw>>| {
        findings.extend(flaws.into_iter().flatten().map(|(rule, problem, fix)| Finding {
            rule,
            vhost: vhost.map(Into::into),
            name: name.to_owned(),
            problem: format!("{kind} {name:?} {problem}"),
            fix,
        }));
    };
    for (name, exchange) in &model.exchanges {
        let Some(declared) = exchange.declared else { continue };
        let unroutable = match exchange.alternate_exchange() {
            Some(alternate) => fallbacks.broken("alternate", alternate, vec![Key::ANY]),
            // Replays are mandatory, so one that matches no binding is returned and not lost.
            None if *name == REPLAY_EXCHANGE => None,
            None => (!fallbacks.names.contains(name)).then(|| no_alternate_exchange(exchange)),
        };
        report("exchange", name, vec![unroutable, not_durable(declared)]);
    }
    for (name, queue) in &model.queues {
        let dead_letters = match queue.dead_letter_exchange() {
            Some(exchange) => {
                fallbacks.broken("dead-letter", exchange, example_keys(&routes, queue))
            }
            None => drops_messages(queue),
        };
        let flaws = vec![
            dead_letters,
            cycles.remove(name),
            copies_nacked_messages(queue),
            not_durable(queue.declared),
            expires(queue),
        ];
        report("queue", name, flaws);
    }
    findings
}

/// Routing keys that a queue's dead letters can have, each of which must lead to a queue.
fn example_keys<'a>(routes: &Routes<'_, 'a>, queue: &Queue<'a>) -> Vec<Key<'a>> {
    routes.dead_letter_keys(queue).into_iter().map(|(example, _)| Key::Exactly(example)).collect()
}

/// The alternate and dead-letter exchanges of a virtual host.
struct Fallbacks<'m, 'a> {
    model: &'m Model<'a>,
    /// Their names, and the names of the exchanges that they are bound on to.
    names: HashSet<&'a str>,
    leading_to_a_queue: HashSet<Hop<'a>>,
}

impl<'m, 'a> Fallbacks<'m, 'a> {
    fn new(model: &'m Model<'a>, routes: &Routes<'m, 'a>) -> Self {
        let alternates = model.exchanges.values().filter_map(Exchange::alternate_exchange);
        let mut pending: Vec<_> = alternates.collect();
        let mut starts: Vec<_> = pending.iter().map(|name| Hop::Exchange(name, Key::ANY)).collect();
        for queue in model.queues.values() {
            if let Some(name) = queue.dead_letter_exchange() {
                pending.push(name);
                starts.extend(
                    example_keys(routes, queue).into_iter().map(|key| Hop::Exchange(name, key)),
                );
            }
        }
        let mut names = HashSet::new();
        while let Some(name) = pending.pop() {
            if let Some(exchange) = model.exchanges.get(name).filter(|_| names.insert(name)) {
                let onward = exchange.bindings.iter().filter(|binding| !binding.is_to_queue());
                pending.extend(onward.map(|&binding| &*binding.destination));
            }
        }
        Self { model, names, leading_to_a_queue: routes.leading_to_a_queue(starts) }
    }

    /// The flaw, if `exchange` is missing or routes one of `keys` to no queue.
    fn broken(&self, role: &str, exchange: &'a str, keys: Vec<Key<'a>>) -> Option<Flaw> {
        let is_lost =
            |key: &Key<'a>| !self.leading_to_a_queue.contains(&Hop::Exchange(exchange, *key));
        let (problem, fix) = match keys.into_iter().find(is_lost)? {
            _ if !self.model.exchanges.contains_key(exchange) => (
                "does not exist".to_owned(),
                format!("declare {exchange:?} as a fanout, and bind a queue to it"),
            ),
            // The default exchange routes by the queue's name, which only the publisher knows.
            Key::StartsWith(_) if exchange.is_empty() => return None,
            Key::StartsWith(_) => {
                ("leads to no queue".to_owned(), format!("bind a queue to {exchange:?}"))
            }
            Key::Exactly(key) if exchange.is_empty() => (
                format!("leads to no queue: none is called {key:?}"),
                "set `dead-letter-routing-key` to the name of a queue".to_owned(),
            ),
            Key::Exactly(key) => (
                format!("leads to no queue for the routing key {key:?}"),
                format!("bind a queue to {exchange:?} for the routing key {key:?}"),
            ),
        };
        Some((
            Rule::BrokenNet,
            format!("has the {role} exchange {exchange:?}, which {problem}"),
            fix,
        ))
    }
}

fn how_to_set(settings: &Settings<'_>, setting: &str) -> String {
    match settings.policy {
        Some(policy) => {
            format!("add `{setting}` to policy {:?}, the only one that applies to it", policy.name)
        }
        None => format!("set `{setting}` in a policy"),
    }
}

fn no_alternate_exchange(exchange: &Exchange<'_>) -> Flaw {
    let problem =
        "has no alternate exchange, so it drops what no binding matches unless that is mandatory";
    let set = how_to_set(&exchange.settings, "alternate-exchange");
    (
        Rule::NoAlternateExchange,
        problem.to_owned(),
        format!("{set}, naming a fanout that has a queue"),
    )
}

fn not_durable(resource: &Resource) -> Option<Flaw> {
    let (problem, fix) = match (resource.durable, resource.auto_delete) {
        (true, false) => return None,
        (true, true) => ("deletes itself once it is unused", r#"set "auto_delete": false"#),
        (false, false) => ("is not durable, so a restart deletes it", r#"set "durable": true"#),
        (false, true) => (
            "is not durable, and deletes itself once it is unused",
            r#"set "durable": true and "auto_delete": false"#,
        ),
    };
    Some((Rule::NotDurable, problem.to_owned(), fix.to_owned()))
}

fn expires(queue: &Queue<'_>) -> Option<Flaw> {
    let unused = queue.settings.limit("expires")?;
    let problem =
        format!("is deleted after {unused} ms unused, and its messages are not dead-lettered");
    Some((Rule::DropsMessages, problem, "remove `expires`".to_owned()))
}

/// When a queue evicts messages, and what would end that, each as one phrase.
fn describe(evictions: &[Eviction]) -> (String, String) {
    let (when, remedies): (Vec<_>, Vec<_>) =
        evictions.iter().map(|eviction| (eviction.when(), eviction.remedy())).unzip();
    (when.join(" and "), remedies.join(" and "))
}

fn drops_messages(queue: &Queue<'_>) -> Option<Flaw> {
    let evictions = queue.evictions();
    (!evictions.is_empty()).then(|| {
        let (when, remedies) = describe(&evictions);
        let set = how_to_set(&queue.settings, "dead-letter-exchange");
        let problem = format!("drops messages {when}, and has no dead-letter exchange");
        let fix = format!("{set}, naming an exchange that does not lead back here; or {remedies}");
        (Rule::DropsMessages, problem, fix)
    })
}

fn copies_nacked_messages(queue: &Queue<'_>) -> Option<Flaw> {
    queue.dead_letter_exchange()?;
    (queue.overflow()? == Overflow::RejectPublishDlx).then(|| {
        let problem = "dead-letters each message that it nacks when it is full, so every retry by \
                       the publisher makes another copy";
        (Rule::RejectPublishDlx, problem.to_owned(), Eviction::Full.remedy().to_owned())
    })
}

/// One flaw for each dead-letter cycle that spins or drops messages, under its first queue's name.
fn cycles<'a>(model: &Model<'a>, routes: &Routes<'_, 'a>) -> HashMap<&'a str, Flaw> {
    let leave = "dead-letter to a queue outside the cycle";
    let delays = |queue: &Queue<'_>| queue.settings.limit("message-ttl").is_some_and(|ttl| ttl > 0);
    let mut flaws = HashMap::new();
    for cycle in routes.cycles(|queue| !delays(queue)) {
        let problem = format!("gets its own dead letters back with no delay{}", through(&cycle));
        flaws.insert(cycle[0], (Rule::DeadLetterCycle, problem, leave.to_owned()));
    }
    // A cycle of both kinds is reported for the loss, which is the worse flaw.
    for cycle in routes.cycles(|queue| !queue.evictions().is_empty()) {
        let problem = format!(
            "can get its own dead letters back with no reject on the way{}, and RabbitMQ drops those",
            through(&cycle)
        );
        // A retry loop, of one queue that works and one that waits, is sound once only a reject can
        // take a message out of the working queue.
        let fix = match cycle.iter().partition::<Vec<&str>, _>(|name| delays(&model.queues[**name]))
        {
            (waiting, working) if !waiting.is_empty() && working.len() == 1 => {
                let (when, remedies) = describe(&model.queues[working[0]].evictions());
                format!("{leave}; or for {:?}, which dead-letters {when}, {remedies}", working[0])
            }
            _ => leave.to_owned(),
        };
        flaws.insert(cycle[0], (Rule::DeadLetterCycle, problem, fix));
    }
    flaws
}

/// Names the queues of a cycle after the first.
fn through(cycle: &[&str]) -> String {
    let others = &cycle[1..];
    let named: Vec<_> = others.iter().take(NAMED_QUEUES).map(|name| format!("{name:?}")).collect();
    match others.len() {
        0 => String::new(),
        1..=NAMED_QUEUES => format!(", through {}", named.join(", ")),
        all => format!(", through {} and {} more", named.join(", "), all - NAMED_QUEUES),
    }
}
