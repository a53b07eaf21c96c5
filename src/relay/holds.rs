//! Holds back destinations that keep failing.
//!
//! A held destination is left out of ordinary claims, so it cannot fill the window. It gets a
//! small allowance of sends each round instead, and is released by a round with no failure.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::clock::Clock;
use crate::message::Destination;
use crate::model::failure::Reason;
use crate::model::health::HeldBack;

const MOST_HOLDS: usize = 64;
/// Routing keys may be unique to each message, so what is counted about them is bounded.
const MOST_COUNTED: usize = 10_000;
/// A hold that has had nothing to send for this long is forgotten.
const FORGET: Duration = Duration::from_secs(10);

/// How one send bears on its destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sign {
    Success,
    Failure(Reason),
    Overdue,
    Nothing,
}

/// How costly one kind of failure is.
#[derive(Clone, Copy)]
struct Terms {
    /// Failures in a row that start a hold.
    tolerance: u32,
    /// Sends in a round.
    allowance: usize,
    round: Duration,
    /// Failures in a row, on different routing keys, that hold the whole exchange.
    exchange_tolerance: Option<u32>,
}

impl Sign {
    fn terms(self) -> Option<Terms> {
        let (tolerance, allowance, round, exchange_tolerance) = match self {
            Self::Success | Self::Nothing => return None,
            Self::Overdue => (1, 8, 250, Some(1000)),
            Self::Failure(Reason::Unroutable) => (5000, 100, 250, None),
            Self::Failure(Reason::Nacked) => (64, 50, 250, None),
            Self::Failure(Reason::ExchangeNotFound) => (4, 5, 250, Some(4)),
            // Each of these is a dead letter at once, so a brief loss of permission must cost few.
            Self::Failure(Reason::AccessRefused) => (3, 1, 500, Some(32)),
            // The fault is the message's, and good ones may be waiting behind it.
            Self::Failure(Reason::Invalid) => (32, 50, 250, Some(32)),
            Self::Failure(_) => (2, 1, 2000, Some(32)),
        };
        Some(Terms {
            tolerance,
            allowance,
            round: Duration::from_millis(round),
            exchange_tolerance,
        })
    }
}

struct Hold {
    target: HeldBack,
    terms: Terms,
    allowance: usize,
    unanswered: usize,
    succeeded: usize,
    failed: usize,
    round_ends: Instant,
    last_answer: Instant,
    /// Whether this round's messages are still to be claimed.
    wants_probe: bool,
    rounds: usize,
    /// Ordering keys whose next message goes here, for the next probe.
    keys: Vec<String>,
}

/// What to claim for a held destination.
pub(super) struct Probe {
    pub(super) target: HeldBack,
    pub(super) rows: usize,
    /// Only messages that fell due within this time, rather than the oldest.
    pub(super) since: Option<Duration>,
    pub(super) keys: Vec<String>,
}

#[derive(Default)]
pub(super) struct Holds {
    /// Single destinations come before whole exchanges.
    held: Vec<Hold>,
    /// Failures since the last success.
    by_destination: HashMap<Destination, u32>,
    by_exchange: HashMap<String, u32>,
}

impl Holds {
    fn find(&mut self, to: &Destination) -> Option<&mut Hold> {
        self.held.iter_mut().find(|hold| hold.target.covers(to))
    }

    pub(super) fn list(&self) -> Vec<HeldBack> {
        self.held.iter().map(|hold| hold.target.clone()).collect()
    }

    pub(super) fn is_held(&self, to: &Destination) -> bool {
        self.held.iter().any(|hold| hold.target.covers(to))
    }

    pub(super) fn allows(&mut self, to: &Destination) -> bool {
        self.find(to).is_none_or(|hold| hold.allowance > 0)
    }

    pub(super) fn sending(&mut self, to: &Destination) {
        if let Some(hold) = self.find(to) {
            hold.allowance = hold.allowance.saturating_sub(1);
            hold.unanswered += 1;
        }
    }

    /// Gives `key` back, unless its next message is for a held destination.
    pub(super) fn divert(&mut self, key: String, to: &Destination) -> Option<String> {
        let Some(hold) = self.find(to) else { return Some(key) };
        if hold.keys.len() < hold.terms.allowance && !hold.keys.contains(&key) {
            hold.keys.push(key);
        }
        None
    }

    pub(super) fn answered(&mut self, to: &Destination, sign: Sign, now: Instant) {
        let terms = sign.terms();
        if let Some(hold) = self.find(to) {
            // A send that settled nothing is made again, or a culprit would never be tried alone.
            hold.allowance += usize::from(sign == Sign::Nothing && hold.unanswered > 0);
            hold.unanswered = hold.unanswered.saturating_sub(1);
            hold.succeeded += usize::from(sign == Sign::Success);
            hold.failed += usize::from(terms.is_some());
            hold.terms = terms.unwrap_or(hold.terms);
            hold.last_answer = now;
        } else if let Some(terms) = terms {
            self.count_failure(to, sign, terms, now);
        } else if sign == Sign::Success && !self.by_destination.is_empty() {
            self.by_destination.remove(to);
            self.by_exchange.remove(&to.exchange);
        }
    }

    fn count_failure(&mut self, to: &Destination, sign: Sign, terms: Terms, now: Instant) {
        if self.by_destination.len().max(self.by_exchange.len()) >= MOST_COUNTED {
            self.by_destination.clear();
            self.by_exchange.clear();
        }
        let missing = sign == Sign::Failure(Reason::ExchangeNotFound);
        let here = self.by_destination.entry(to.clone()).or_default();
        *here += 1;
        let mut routing_key = (*here >= terms.tolerance).then(|| Some(to.routing_key.clone()));
        if let Some(tolerance) = terms.exchange_tolerance.filter(|_| missing || *here == 1) {
            let anywhere = self.by_exchange.entry(to.exchange.clone()).or_default();
            *anywhere += 1;
            if *anywhere >= tolerance {
                self.held.retain(|hold| hold.target.exchange != to.exchange);
                self.by_exchange.remove(&to.exchange);
                routing_key = Some(None);
            }
        }
        let Some(routing_key) = routing_key.filter(|_| self.held.len() < MOST_HOLDS) else {
            return;
        };
        self.by_destination.remove(to);
        let index = if routing_key.is_some() { 0 } else { self.held.len() };
        let hold = Hold {
            target: HeldBack { exchange: to.exchange.clone(), routing_key },
            terms,
            allowance: 0,
            unanswered: 0,
            succeeded: 0,
            failed: 0,
            round_ends: now + terms.round,
            last_answer: now,
            wants_probe: false,
            rounds: 0,
            keys: Vec::new(),
        };
        self.held.insert(index, hold);
    }

    /// Ends the rounds that are over, and says whether that released anything.
    pub(super) fn turn_rounds(&mut self, clock: &mut Clock) -> bool {
        let before = self.held.len();
        self.held.retain_mut(|hold| {
            if hold.unanswered > 0 || hold.wants_probe || !clock.reached(hold.round_ends) {
                return true;
            }
            let recovered = hold.succeeded > 0 && hold.failed == 0;
            // A queue that takes some is offered a little more than it took.
            hold.allowance = hold.terms.allowance.max(hold.succeeded * 2);
            (hold.succeeded, hold.failed, hold.wants_probe) = (0, 0, true);
            !recovered && clock.now < hold.last_answer + FORGET
        });
        self.held.len() < before
    }

    /// The probe that has waited longest. Its round starts now.
    pub(super) fn next_probe(&mut self, now: Instant) -> Option<Probe> {
        let waiting = self.held.iter_mut().filter(|hold| hold.wants_probe);
        let hold = waiting.min_by_key(|hold| hold.round_ends)?;
        hold.wants_probe = false;
        hold.round_ends = now + hold.terms.round;
        let keys = std::mem::take(&mut hold.keys);
        let rows = hold.allowance.saturating_sub(keys.len()).max(1);
        hold.allowance = rows + keys.len();
        hold.rounds += 1;
        // An exchange may refuse only some keys, and good newcomers must get past their backlog.
        let takes_newcomers = hold.target.routing_key.is_none() && hold.rounds.is_multiple_of(4);
        let since = takes_newcomers.then(|| hold.terms.round * 4);
        Some(Probe { target: hold.target.clone(), rows, since, keys })
    }

    pub(super) fn wants_probe(&self) -> bool {
        self.held.iter().any(|hold| hold.wants_probe)
    }
}
