//! Decides which messages must be sent alone.
//!
//! A channel error fails every unconfirmed message without naming the culprit, and those that had
//! already reached a queue are then sent twice. So a message that might cause such an error goes
//! alone, on a channel of its own, and messages like it wait for the answer.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use crate::claims::clock::Clock;
use crate::claims::window::Suspicion;
use crate::message::{Destination, Message};
use crate::model::failure::Reason;
use crate::tuning::{
    ISOLATED_AT_ONCE, ISOLATION_TIMEOUT, REMEMBERED_NAMES, ROUTING_KEYS_TO_JUDGE, SAFE_BODY_SIZE,
};

/// Why a message has to go alone. One message at a time is tried for each risk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Risk {
    /// It may close the connection, so it goes alone on the whole connection.
    ClosesConnection,
    ClosesChannel,
    NewExchange(String),
    /// Its exchange has refused another routing key.
    NewRoutingKey(Destination),
    NewUser(String),
    LargestYet,
}

/// A message that has been sent alone.
struct Trial {
    seq: i64,
    risk: Risk,
    message: Arc<Message>,
    began: Instant,
}

/// What the broker has accepted on this connection.
#[derive(Default)]
struct Accepted {
    exchanges: HashSet<String>,
    /// For an exchange that has refused a routing key, the keys that it has accepted since.
    routing_keys: HashMap<String, HashSet<String>>,
    users: HashSet<String>,
    body_size: usize,
}

#[derive(Default)]
pub(super) struct Isolation {
    accepted: Accepted,
    trials: Vec<Trial>,
    /// Messages whose trial took too long to wait for. Each still has its channel to itself.
    slow: HashSet<i64>,
    waiting: BTreeMap<Risk, VecDeque<i64>>,
    /// Risks take turns, so that those which keep failing do not starve the others.
    last_turn: Option<Risk>,
}

impl Isolation {
    pub(super) fn risk_of(&self, message: &Message, suspicion: Suspicion) -> Option<Risk> {
        let (accepted, to) = (&self.accepted, &message.destination);
        let user = message.properties.user_id().as_ref().map(|user| user.as_str());
        let is_new_key = |keys: &HashSet<String>| !keys.contains(&to.routing_key);
        if suspicion == Suspicion::ClosedConnection {
            Some(Risk::ClosesConnection)
        } else if suspicion == Suspicion::ClosedChannel {
            Some(Risk::ClosesChannel)
        } else if !accepted.exchanges.contains(&to.exchange) {
            Some(Risk::NewExchange(to.exchange.clone()))
        } else if accepted.routing_keys.get(&to.exchange).is_some_and(is_new_key) {
            Some(Risk::NewRoutingKey(to.clone()))
        } else if let Some(user) = user.filter(|user| !accepted.users.contains(*user)) {
            Some(Risk::NewUser(user.to_owned()))
        } else {
            (message.body.len() > accepted.body_size.max(SAFE_BODY_SIZE))
                .then_some(Risk::LargestYet)
        }
    }

    fn is_trying(&self, risk: &Risk) -> bool {
        self.trials.iter().any(|trial| trial.risk == *risk)
    }

    /// Whether all other messages must wait for a message that needs the connection to itself.
    pub(super) fn needs_whole_connection(&self) -> bool {
        self.waiting.contains_key(&Risk::ClosesConnection)
            || self.is_trying(&Risk::ClosesConnection)
    }

    /// `is_quiet` says that no unconfirmed message could still make the broker close the connection.
    pub(super) fn may_try(&self, risk: &Risk, is_quiet: bool) -> bool {
        let has_turn = match risk {
            Risk::ClosesConnection => is_quiet,
            _ => self.trials.len() < ISOLATED_AT_ONCE && !self.needs_whole_connection(),
        };
        has_turn && !self.is_trying(risk)
    }

    pub(super) fn wait(&mut self, risk: Risk, seq: i64) {
        self.waiting.entry(risk).or_default().push_back(seq);
    }

    /// A waiting message whose risk is not being tried, and which is therefore worth another look.
    pub(super) fn next_waiting(&mut self, is_quiet: bool) -> Option<i64> {
        // If this many risks cannot be tried, there is no room for a trial at all.
        let after_last = (self.last_turn.as_ref().map_or(Unbounded, Excluded), Unbounded);
        let in_turn = self.waiting.range::<Risk, _>(after_last).take(ISOLATED_AT_ONCE + 1);
        let mut risks = in_turn.chain(self.waiting.iter().take(ISOLATED_AT_ONCE + 1));
        let risk = risks.find(|(risk, _)| self.may_try(risk, is_quiet))?.0.clone();
        self.last_turn = Some(risk.clone());
        let queue = self.waiting.get_mut(&risk)?;
        let seq = queue.pop_front();
        if queue.is_empty() {
            self.waiting.remove(&risk);
        }
        seq
    }

    pub(super) fn begin_trial(
        &mut self,
        seq: i64,
        risk: Risk,
        message: Arc<Message>,
        now: Instant,
    ) {
        self.trials.push(Trial { seq, risk, message, began: now });
    }

    /// Returns the risk that the message was sent alone for, if it still is alone.
    pub(super) fn end_trial(&mut self, seq: i64) -> Option<Risk> {
        if self.slow.remove(&seq) {
            return Some(Risk::ClosesChannel);
        }
        let index = self.trials.iter().position(|trial| trial.seq == seq)?;
        Some(self.trials.swap_remove(index).risk)
    }

    /// Ends slow trials, so that a queue that never confirms holds up nothing else. Returns their
    /// messages' sequence numbers.
    pub(super) fn end_slow_trials(&mut self, clock: &mut Clock) -> Vec<i64> {
        let is_slow = |trial: &mut Trial| clock.reached(trial.began + ISOLATION_TIMEOUT);
        let ended: Vec<_> = self.trials.extract_if(.., is_slow).collect();
        // A large body may simply still be on its way, so its size proves nothing yet.
        let body_size = self.accepted.body_size;
        ended.iter().for_each(|trial| self.note_accepted(&trial.message));
        self.accepted.body_size = body_size;
        self.slow.extend(ended.iter().map(|trial| trial.seq));
        ended.iter().map(|trial| trial.seq).collect()
    }

    /// The broker took `message` without closing anything.
    pub(super) fn note_accepted(&mut self, message: &Message) {
        let (accepted, to) = (&mut self.accepted, &message.destination);
        if accepted.exchanges.len() + accepted.users.len() >= REMEMBERED_NAMES {
            *accepted = Accepted::default();
        }
        accepted.exchanges.insert(to.exchange.clone());
        accepted.users.extend(message.properties.user_id().as_ref().map(ToString::to_string));
        accepted.body_size = accepted.body_size.max(message.body.len());
        if let Some(keys) = accepted.routing_keys.get_mut(&to.exchange) {
            keys.insert(to.routing_key.clone());
            if keys.len() >= ROUTING_KEYS_TO_JUDGE as usize {
                accepted.routing_keys.remove(&to.exchange);
            }
        }
    }

    /// The broker closed a channel, certainly or perhaps over a message to `to`.
    pub(super) fn note_refused(&mut self, to: &Destination, reason: Reason) {
        let accepted = &mut self.accepted;
        if reason == Reason::ExchangeNotFound {
            accepted.exchanges.remove(&to.exchange);
        } else if reason == Reason::AccessRefused && accepted.routing_keys.len() < REMEMBERED_NAMES
        {
            accepted.routing_keys.entry(to.exchange.clone()).or_default().remove(&to.routing_key);
        }
    }

    /// A new connection may lead to a broker that has lost exchanges, or has other limits.
    pub(super) fn forget_accepted(&mut self) {
        self.accepted = Accepted::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_message_for_an_exchange_goes_alone_and_the_others_wait_for_it() {
        let (mut isolation, message) = (Isolation::default(), Arc::new(Message::new("x", "k", "")));
        let risk = isolation.risk_of(&message, Suspicion::None).unwrap();
        isolation.begin_trial(1, risk.clone(), message.clone(), Instant::now());
        isolation.wait(risk.clone(), 2);
        assert_eq!((isolation.may_try(&risk, true), isolation.next_waiting(true)), (false, None));
        assert_eq!(isolation.end_trial(1), Some(risk));
        isolation.note_accepted(&message);
        assert_eq!(
            (isolation.next_waiting(true), isolation.risk_of(&message, Suspicion::None)),
            (Some(2), None)
        );
    }

    #[test]
    fn a_slow_trial_still_answers_for_its_channel_and_proves_no_size() {
        let message = Arc::new(Message::new("x", "k", vec![0; SAFE_BODY_SIZE + 1]));
        let (mut isolation, began) = (Isolation::default(), Instant::now());
        isolation.begin_trial(1, Risk::LargestYet, message.clone(), began);
        assert_eq!(isolation.end_slow_trials(&mut Clock::at(began + ISOLATION_TIMEOUT)), [1]);
        assert_eq!(isolation.risk_of(&message, Suspicion::None), Some(Risk::LargestYet));
        assert_eq!(isolation.end_trial(1), Some(Risk::ClosesChannel));
    }

    #[test]
    fn a_message_that_may_close_the_connection_waits_for_quiet_and_keeps_all_others_waiting() {
        let mut isolation = Isolation::default();
        isolation.wait(Risk::LargestYet, 1);
        isolation.wait(Risk::ClosesConnection, 2);
        assert_eq!((isolation.next_waiting(false), isolation.next_waiting(true)), (None, Some(2)));
    }
}
