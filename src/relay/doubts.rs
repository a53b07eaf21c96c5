//! Decides which messages must be sent apart from the rest.
//!
//! A channel error fails everything in flight without naming the culprit, and whatever had already
//! reached a queue is then sent twice. So a message that might cause one goes alone, on a channel
//! of its own, and others like it wait for the answer.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::clock::Clock;
use crate::message::{Destination, Message};
use crate::model::failure::Reason;

const MOST_TRIALS: usize = 8;
const MOST_REMEMBERED: usize = 10_000;
/// The broker does not announce its size limit, but no sensible one is below this.
const SAFE_SIZE: usize = 64 << 10;
/// The broker closes a channel promptly. A message that waits this long is waiting for its queue.
pub(super) const PRESUME_INNOCENT: Duration = Duration::from_secs(1);
/// An exchange that refused one routing key is trusted again once this many others have passed.
const ROUTES_TO_TRUST: usize = 256;

/// What a message was caught up in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Suspicion {
    Channel,
    Connection,
}

/// Why a message has to go alone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    Suspect(Suspicion),
    Exchange(String),
    Route(Destination),
    User(String),
    Size,
}

/// Goes alone on the whole connection, not just on its channel.
pub(super) const FATAL: Doubt = Doubt::Suspect(Suspicion::Connection);

struct Trial {
    seq: i64,
    doubt: Doubt,
    message: Arc<Message>,
    began: Instant,
}

/// What this connection has accepted.
#[derive(Default)]
struct Proven {
    exchanges: HashSet<String>,
    /// For an exchange that has refused a routing key, those that it has accepted since.
    routes: HashMap<String, HashSet<String>>,
    users: HashSet<String>,
    size: usize,
}

#[derive(Default)]
pub(super) struct Doubts {
    proven: Proven,
    trials: Vec<Trial>,
    waiting: BTreeMap<Doubt, VecDeque<i64>>,
}

impl Doubts {
    pub(super) fn about(&self, message: &Message, suspicion: Option<Suspicion>) -> Option<Doubt> {
        let (proven, to) = (&self.proven, &message.destination);
        let user = message.properties.user_id().as_ref().map(|user| user.as_str());
        if let Some(suspicion) = suspicion {
            Some(Doubt::Suspect(suspicion))
        } else if !proven.exchanges.contains(&to.exchange) {
            Some(Doubt::Exchange(to.exchange.clone()))
        } else if proven
            .routes
            .get(&to.exchange)
            .is_some_and(|keys| !keys.contains(&to.routing_key))
        {
            Some(Doubt::Route(to.clone()))
        } else if let Some(user) = user.filter(|user| !proven.users.contains(*user)) {
            Some(Doubt::User(user.to_owned()))
        } else {
            (message.body.len() > proven.size.max(SAFE_SIZE)).then_some(Doubt::Size)
        }
    }

    fn is_trying(&self, doubt: &Doubt) -> bool {
        self.trials.iter().any(|trial| trial.doubt == *doubt)
    }

    /// Whether everything else must wait for a message that needs the connection to itself.
    pub(super) fn is_exclusive(&self) -> bool {
        self.waiting.contains_key(&FATAL) || self.is_trying(&FATAL)
    }

    /// `quiet` says that nothing in flight could still make the broker close the connection.
    pub(super) fn may_try(&self, doubt: &Doubt, quiet: bool) -> bool {
        if *doubt == FATAL {
            return quiet && !self.is_trying(doubt);
        }
        !self.is_exclusive() && self.trials.len() < MOST_TRIALS && !self.is_trying(doubt)
    }

    pub(super) fn wait(&mut self, doubt: Doubt, seq: i64) {
        self.waiting.entry(doubt).or_default().push_back(seq);
    }

    /// A waiting message that is worth another look.
    pub(super) fn next_waiting(&mut self, quiet: bool) -> Option<i64> {
        let open = self.trials.len() < MOST_TRIALS && !self.is_exclusive();
        let mut candidates = self.waiting.keys().filter(|doubt| open || **doubt == FATAL);
        let doubt = candidates.find(|doubt| self.may_try(doubt, quiet))?.clone();
        let queue = self.waiting.get_mut(&doubt)?;
        let seq = queue.pop_front();
        if queue.is_empty() {
            self.waiting.remove(&doubt);
        }
        seq
    }

    pub(super) fn begin_trial(
        &mut self,
        seq: i64,
        doubt: Doubt,
        message: Arc<Message>,
        now: Instant,
    ) {
        self.trials.push(Trial { seq, doubt, message, began: now });
    }

    pub(super) fn end_trial(&mut self, seq: i64) {
        self.trials.retain(|trial| trial.seq != seq);
    }

    /// Ends slow trials, so that a queue that never confirms holds up nothing else. Returns those
    /// that had the connection to themselves.
    pub(super) fn presume_innocence(&mut self, clock: &mut Clock) -> Vec<i64> {
        let slow = |trial: &mut Trial| clock.reached(trial.began + PRESUME_INNOCENT);
        let ended: Vec<_> = self.trials.extract_if(.., slow).collect();
        ended.iter().for_each(|trial| self.accepted(&trial.message));
        ended.iter().filter(|trial| trial.doubt == FATAL).map(|trial| trial.seq).collect()
    }

    /// The broker took `message` without closing anything.
    pub(super) fn accepted(&mut self, message: &Message) {
        let (proven, to) = (&mut self.proven, &message.destination);
        if proven.exchanges.len() + proven.users.len() >= MOST_REMEMBERED {
            *proven = Proven::default();
        }
        proven.exchanges.insert(to.exchange.clone());
        proven.users.extend(message.properties.user_id().as_ref().map(ToString::to_string));
        proven.size = proven.size.max(message.body.len());
        if let Some(keys) = proven.routes.get_mut(&to.exchange) {
            keys.insert(to.routing_key.clone());
            if keys.len() >= ROUTES_TO_TRUST {
                proven.routes.remove(&to.exchange);
            }
        }
    }

    /// The broker closed a channel, certainly or perhaps over a message to `to`.
    pub(super) fn refused(&mut self, to: &Destination, reason: Reason) {
        let proven = &mut self.proven;
        if reason == Reason::ExchangeNotFound {
            proven.exchanges.remove(&to.exchange);
        } else if reason == Reason::AccessRefused && proven.routes.len() < MOST_REMEMBERED {
            proven.routes.entry(to.exchange.clone()).or_default().remove(&to.routing_key);
        }
    }

    /// A new connection may lead to a broker that has lost exchanges, or has other limits.
    pub(super) fn forget(&mut self) {
        self.proven = Proven::default();
    }

    pub(super) fn clear_waiting(&mut self) {
        self.waiting.clear();
    }
}
