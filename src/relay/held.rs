//! Holds back destinations that keep failing, are paused, or whose part of the topology is not declared.
//!
//! A row for such a destination leaves the claim range when a claim meets it, and then costs nothing.
//! A slow scan lists the destinations that have held rows. It claims a few rows as probes for each
//! that is still held back, and whole batches for each that is not.

use std::collections::VecDeque;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use crate::claims::circuit_breaker::CircuitBreaker;
use crate::claims::clock::Clock;
use crate::claims::window::Window;
use crate::message::Destination;
use crate::model::failure::Reason;
use crate::model::health::HeldBack;
use crate::model::settings::Pause;
use crate::store::job::{Budget, Query};
use crate::tuning::*;

/// How one send bears on its destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SendOutcome {
    Confirmed,
    Failed(Reason),
    Overdue,
    Unknown,
}

impl SendOutcome {
    fn tolerance(self) -> Option<Tolerance> {
        Some(match self {
            Self::Confirmed | Self::Unknown => return None,
            // Each probe keeps its place in the window for a whole confirm timeout.
            Self::Overdue => Tolerance { failures: 1, ..COSTLY_FAILURES },
            Self::Failed(Reason::Unroutable) => RETURNS,
            Self::Failed(Reason::Nacked | Reason::Invalid) => CHEAP_FAILURES,
            Self::Failed(Reason::ExchangeNotFound) => CHANNEL_FAILURES,
            Self::Failed(_) => COSTLY_FAILURES,
        })
    }
}

struct Breaker {
    circuit: CircuitBreaker,
    /// When a row for it was last sent or listed.
    last_used: Instant,
}

/// Counts a failure against the circuit breaker with this name.
fn fail<K: Eq + Hash>(
    breakers: &mut HashMap<K, Breaker>,
    name: K,
    tolerance: Tolerance,
    now: Instant,
) -> &CircuitBreaker {
    let new = Breaker { circuit: CircuitBreaker::default(), last_used: now };
    let breaker = breakers.entry(name).or_insert(new);
    breaker.last_used = now;
    breaker.circuit.failed(tolerance, now);
    &breaker.circuit
}

#[derive(Default)]
pub(super) struct Held {
    by_exchange: HashMap<String, Breaker>,
    by_destination: HashMap<Destination, Breaker>,
    undeclared: Vec<HeldBack>,
    /// The exchanges that are paused.
    paused: HashSet<String>,
    /// Set when the list of what is held back may have changed.
    pub(super) has_changed: bool,
    /// Where the scan goes on, while there may be held rows.
    scan: Option<Destination>,
    scan_began: Option<Instant>,
    next_step: Option<Instant>,
    /// The destinations that the last step listed, and those of them that are still to be claimed.
    listed: Vec<Destination>,
    claims: VecDeque<(Vec<Destination>, usize)>,
    /// Whether the last step's claims have found rows for a destination that works.
    is_recovering: bool,
    random: fastrand::Rng,
}

impl Held {
    pub(super) fn seeded(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), ..Self::default() }
    }

    /// The open circuit breaker that covers `to`, if any.
    fn open_breaker(&mut self, to: &Destination) -> Option<&mut Breaker> {
        let is_open = |breaker: &&mut Breaker| breaker.circuit.is_open();
        let exchange = self.by_exchange.get_mut(&to.exchange).filter(is_open);
        exchange.or_else(|| self.by_destination.get_mut(to).filter(is_open))
    }

    /// Whether nothing at all may be sent to `to`, not even a probe.
    fn is_closed(&self, to: &Destination) -> bool {
        self.paused.contains(&to.exchange) || self.undeclared.iter().any(|held| held.covers(to))
    }

    /// Whether one cause holds back all of an exchange's routing keys.
    fn holds_all_of(&self, exchange: &str) -> bool {
        let is_whole = |held: &HeldBack| held.exchange == exchange && held.routing_key.is_none();
        self.by_exchange.contains_key(exchange)
            || self.paused.contains(exchange)
            || self.undeclared.iter().any(is_whole)
    }

    /// Whether the last send to `to` failed, or it is held back.
    pub(super) fn is_failing(&self, to: &Destination) -> bool {
        let exchange = self.by_exchange.get(&to.exchange);
        self.is_closed(to) || exchange.is_some() || self.by_destination.contains_key(to)
    }

    pub(super) fn list(&self) -> Vec<HeldBack> {
        let exchanges = self.by_exchange.iter().filter(|(_, breaker)| breaker.circuit.is_open());
        let exchanges = exchanges
            .map(|(exchange, _)| HeldBack { exchange: exchange.clone(), routing_key: None });
        let destinations =
            self.by_destination.iter().filter(|(_, breaker)| breaker.circuit.is_open());
        let destinations = destinations.map(|(to, _)| HeldBack {
            exchange: to.exchange.clone(),
            routing_key: Some(to.routing_key.clone()),
        });
        let mut list: Vec<_> =
            exchanges.chain(destinations).chain(self.undeclared.clone()).collect();
        list.sort_unstable();
        list
    }

    pub(super) fn set_undeclared(&mut self, undeclared: Vec<HeldBack>) {
        (self.undeclared, self.has_changed, self.next_step) = (undeclared, true, None);
    }

    pub(super) fn set_paused(&mut self, pauses: &[Pause]) {
        let exchanges = pauses.iter().filter_map(|pause| match pause {
            Pause::Exchange(name) => Some(name.clone()),
            Pause::All | Pause::Queue(_) => None,
        });
        let before = std::mem::replace(&mut self.paused, exchanges.collect());
        if before != self.paused {
            self.next_step = None;
        }
    }

    pub(super) fn allows(&mut self, to: &Destination) -> bool {
        !self.is_closed(to) && self.open_breaker(to).is_none_or(|breaker| breaker.circuit.allows())
    }

    pub(super) fn sending(&mut self, to: &Destination) {
        if let Some(breaker) = self.open_breaker(to) {
            breaker.circuit.started();
        }
    }

    pub(super) fn answered(&mut self, to: &Destination, outcome: SendOutcome, now: Instant) {
        if let Some(Breaker { circuit, last_used }) = self.open_breaker(to) {
            *last_used = now;
            match outcome.tolerance() {
                Some(tolerance) => circuit.failed(tolerance, now),
                None if outcome == SendOutcome::Confirmed => circuit.succeeded(),
                None => circuit.inconclusive(),
            }
            if circuit.is_open() {
                return;
            }
            (self.has_changed, self.next_step) = (true, None);
        }
        if let Some(tolerance) = outcome.tolerance() {
            self.count_failure(to, outcome, tolerance, now);
        } else if outcome == SendOutcome::Confirmed
            && !(self.by_exchange.is_empty() && self.by_destination.is_empty())
        {
            self.by_exchange.remove(&to.exchange);
            self.by_destination.remove(to);
        }
    }

    fn count_failure(
        &mut self,
        to: &Destination,
        outcome: SendOutcome,
        tolerance: Tolerance,
        now: Instant,
    ) {
        if self.by_destination.len().max(self.by_exchange.len()) >= REMEMBERED_NAMES {
            // Forgetting a circuit breaker costs only the few failures that open it again.
            self.by_destination.clear();
            self.by_exchange.clear();
            self.has_changed = true;
        }
        let mut for_exchange = Some(tolerance);
        if outcome != SendOutcome::Failed(Reason::ExchangeNotFound) {
            let circuit = fail(&mut self.by_destination, to.clone(), tolerance, now);
            self.has_changed |= circuit.is_open();
            // An exchange that closes the channel on one routing key after another refuses them all.
            let closed = matches!(
                outcome,
                SendOutcome::Failed(Reason::AccessRefused | Reason::Invalid | Reason::BrokerError)
            );
            for_exchange = (closed && circuit.failures_in_a_row() == 1)
                .then_some(Tolerance { failures: ROUTING_KEYS_TO_JUDGE, ..tolerance });
        }
        if let Some(tolerance) = for_exchange
            && fail(&mut self.by_exchange, to.exchange.clone(), tolerance, now).is_open()
        {
            self.has_changed = true;
            // The exchange's circuit breaker will hear the answers that these are waiting for.
            self.by_destination.retain(|other, breaker| {
                other.exchange != to.exchange || breaker.circuit.unanswered() == 0
            });
        }
        if self.has_changed {
            self.start_scan();
        }
    }

    /// The table may have held rows.
    pub(super) fn start_scan(&mut self) {
        self.scan.get_or_insert_with(|| Destination::new("", ""));
    }

    pub(super) fn next_query(
        &mut self,
        window: &Window,
        budget: Budget,
        clock: &mut Clock,
    ) -> Option<Query> {
        if !self.listed.is_empty() {
            self.plan_claims(window, budget, clock);
        }
        if let Some((destinations, each)) = self.claims.pop_front() {
            return Some(Query::ClaimHeld { destinations, each, budget });
        }
        let from = self.scan.clone().filter(|_| clock.reached(self.next_step))?;
        self.next_step = Some(clock.now + PROBE_ROUND);
        self.scan_began.get_or_insert(clock.now);
        Some(Query::ListHeld { from })
    }

    /// Takes in one step of the scan.
    pub(super) fn listed(&mut self, destinations: &[Destination], now: Instant) {
        self.next_step = self.next_step.map(|_| now + PROBE_ROUND);
        self.listed = destinations.to_vec();
        let last =
            destinations.last().filter(|_| destinations.len() >= PROBED_DESTINATIONS).cloned();
        // While a page's destinations are being worked off, the scan stays on it.
        let stays = destinations.iter().any(|to| !self.is_failing(to))
            && std::mem::take(&mut self.is_recovering);
        match last {
            _ if stays => {}
            Some(last) if self.holds_all_of(&last.exchange) => {
                self.scan = Some(Destination::new(last.exchange + "\u{1}", ""));
            }
            Some(last) => {
                self.scan = Some(Destination::new(last.exchange, last.routing_key + "\u{1}"))
            }
            None => self.end_pass(destinations, now),
        }
    }

    fn end_pass(&mut self, last_page: &[Destination], now: Instant) {
        for to in last_page {
            self.open_breaker(to).into_iter().for_each(|breaker| breaker.last_used = now);
        }
        let began = self.scan_began.take().unwrap_or(now);
        let count = self.by_exchange.len() + self.by_destination.len();
        // The more destinations fail in turn, the longer it takes to meet each of them again.
        let remembered_for = FORGET_BREAKER * (1 + count / PAGE) as u32;
        let is_in_use = |breaker: &Breaker| {
            breaker.last_used + remembered_for > began || breaker.circuit.unanswered() > 0
        };
        self.by_exchange.retain(|_, breaker| is_in_use(breaker));
        self.by_destination.retain(|_, breaker| is_in_use(breaker));
        let left = self.by_exchange.len() + self.by_destination.len();
        self.has_changed |= left < count;
        let was_only_page = self.scan.take() == Some(Destination::new("", ""));
        if left > 0 || !last_page.is_empty() || !was_only_page {
            self.start_scan();
        }
    }

    fn plan_claims(&mut self, window: &Window, budget: Budget, clock: &mut Clock) {
        let breakers = self.by_exchange.values().chain(self.by_destination.values());
        // Probes that are never confirmed must leave most of the window to other messages.
        let unanswered: usize = breakers.map(|breaker| breaker.circuit.unanswered()).sum();
        let most_probes =
            window.batch().rows.min(2 * PROBED_DESTINATIONS).saturating_sub(unanswered);
        let (mut working, mut probed, mut allowance) =
            (Vec::new(), Vec::<Destination>::new(), usize::MAX);
        let mut on_exchange = 0;
        // There may be too few probes for all, so each round starts with another destination.
        let first = self.random.usize(..self.listed.len());
        let (mut costly, costly_share) = (0, COSTLY_PROBES.div_ceil(self.listed.len()));
        self.listed.rotate_left(first);
        for to in std::mem::take(&mut self.listed) {
            let shares_breaker =
                self.by_exchange.get(&to.exchange).is_some_and(|breaker| breaker.circuit.is_open());
            if self.is_closed(&to) {
                continue;
            }
            let Some(breaker) = self.open_breaker(&to) else {
                working.push(to);
                continue;
            };
            breaker.last_used = clock.now;
            let follows =
                shares_breaker && probed.last().is_some_and(|last| last.exchange == to.exchange);
            on_exchange = if follows { on_exchange + 1 } else { 1 };
            let is_costly = breaker.circuit.probes() <= CHANNEL_FAILURES.probes;
            if probed.len() >= most_probes || is_costly && costly >= COSTLY_PROBES {
                continue;
            }
            let mut each = breaker.circuit.refill(clock);
            if is_costly {
                each = each.min(costly_share);
                breaker.circuit.limit(each);
            }
            each /= on_exchange;
            if each > 0 {
                costly += usize::from(is_costly);
                allowance = allowance.min(each);
                probed.push(to);
            }
        }
        for (rows, most_each, destinations) in
            [(most_probes, allowance, probed), (budget.rows, usize::MAX, working)]
        {
            if !destinations.is_empty() {
                let each = (rows / destinations.len()).clamp(1, most_each);
                self.claims.push_back((destinations, each));
            }
        }
    }

    /// Held rows were claimed for `to`. If it works, its other rows need not wait for the next round.
    pub(super) fn claimed(&mut self, to: &Destination) {
        if self.open_breaker(to).is_none() {
            (self.is_recovering, self.next_step) = (true, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(held: &mut Held, now: Instant) -> Option<Query> {
        let window = Window::new(Budget { rows: 4096, bytes: 1 << 20 });
        held.next_query(&window, window.batch(), &mut Clock::at(now))
    }

    #[test]
    fn thousands_of_missing_exchanges_are_held_back_although_each_fails_seldom() {
        let (mut held, mut now) = (Held::default(), Instant::now());
        let all: Vec<_> =
            (0..5000).map(|number| Destination::new(number.to_string(), "")).collect();
        for _ in 0..CHANNEL_FAILURES.failures {
            all.iter().for_each(|to| {
                held.answered(to, SendOutcome::Failed(Reason::ExchangeNotFound), now)
            });
            now += 2 * FORGET_BREAKER;
            held.listed(&[], now);
        }
        assert_eq!(held.list().len(), 5000);
        held.listed(&[], now + 10 * FORGET_BREAKER);
        assert_eq!(held.list(), []);
    }

    #[test]
    fn a_missing_exchange_is_held_back_probed_and_released() {
        let (mut held, to, start) = (Held::default(), Destination::new("x", "k"), Instant::now());
        for _ in 0..CHANNEL_FAILURES.failures {
            assert!(held.allows(&to));
            held.answered(&to, SendOutcome::Failed(Reason::ExchangeNotFound), start);
        }
        assert!(
            !held.allows(&Destination::new("x", "another"))
                && held.allows(&Destination::new("y", "k"))
        );
        let now = start + PROBE_ROUND;
        for rows in [CHANNEL_FAILURES.probes, 1024] {
            assert!(matches!(next(&mut held, now), Some(Query::ListHeld { .. })));
            held.listed(std::slice::from_ref(&to), now);
            assert!(
                matches!(next(&mut held, now), Some(Query::ClaimHeld { each, .. }) if each == rows)
            );
            assert_eq!(next(&mut held, now), None);
            held.sending(&to);
            held.answered(&to, SendOutcome::Confirmed, now);
            assert_eq!(held.list(), []);
        }
    }
}
