//! The relay's decisions about sending. It does no I/O and is handed the time: a driver asks it
//! what to do next, and tells it what happened.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::RelayConfig;
use super::held::{Held, SendOutcome};
use super::isolation::{Isolation, Risk};
use crate::broker::verdict::{Outgoing, Verdict};
use crate::claims::clock::Clock;
use crate::claims::settler::Spacing;
use crate::claims::split::Fate;
use crate::claims::window::{State, Suspicion, Window};
use crate::claims::{Claims, Demand, Job, JobOutcome, OwnQueries, Settled};
use crate::message::{Checked, DEADLINE_BYTES, Destination, Message};
use crate::model::delivery::resendable;
use crate::model::failure::Reason;
use crate::model::health::{BrokerState, HeldBack};
use crate::model::policy::{Decision, RetryPolicy};
use crate::model::settings::{Pause, Settings};
use crate::store::job::{Answer, Budget, Claimed, Failed, Position, Query, Token, Write};
use crate::tuning::{HOOK_BACKOFF, IDLE_POLL, ISOLATION_TIMEOUT, PIPELINE};

/// The rows that only a relay looks for: those held back, and those that wait for the hook.
struct SideQueues {
    held: Held,
    /// Whether this relay may settle rows that wait for the hook, and whether there are any.
    takes_confirmed: bool,
    has_confirmed: bool,
}

impl OwnQueries for SideQueues {
    fn next_query(&mut self, window: &Window, budget: Budget, clock: &mut Clock) -> Option<Query> {
        self.held.next_query(window, budget, clock).or_else(|| {
            let is_wanted = std::mem::take(&mut self.has_confirmed) && self.takes_confirmed;
            is_wanted.then_some(Query::ClaimAwaitingHook { budget })
        })
    }

    fn answered(&mut self, query: &Query, answer: &Answer, now: Instant) {
        match (query, answer) {
            (_, Answer::Peek(peek)) => {
                self.has_confirmed |= peek.has_awaiting_hook;
                if peek.has_held {
                    self.held.start_scan();
                }
            }
            (_, Answer::Held(destinations)) => self.held.listed(destinations, now),
            (Query::ClaimAwaitingHook { .. }, Answer::Rows(rows)) => {
                self.has_confirmed = !rows.is_empty()
            }
            (Query::ClaimHeld { .. }, Answer::Rows(rows)) => {
                rows.iter().for_each(|row| self.held.claimed(&row.message.destination));
            }
            _ => {}
        }
    }

    fn is_failing(&self, destination: &Destination) -> bool {
        self.held.is_failing(destination)
    }
}

pub(crate) struct Engine {
    config: Arc<RelayConfig>,
    pub(crate) claims: Claims,
    side: SideQueues,
    isolation: Isolation,
    broker: BrokerState,
    /// Whether the broker's virtual host is known to be the outbox's, and not everything is paused.
    is_allowed_to_send: bool,
    /// How many messages may be unconfirmed.
    pipeline: usize,
    /// When the last message was published, or the connection was last unblocked.
    last_send: Instant,
    /// Since when `publish` has been waiting for room in the window.
    crowded_since: Option<Instant>,
    is_in_hook: bool,
    hook_spacing: Spacing,
    stopping: bool,
    random: fastrand::Rng,
    /// What the failure handler last did wrong, for the driver to log.
    pub(super) complaint: Option<String>,
}

impl Engine {
    pub(crate) fn new(config: Arc<RelayConfig>, token: Token, now: Instant) -> Self {
        Self {
            claims: Claims::new(config.window, config.lease, token, None),
            side: SideQueues {
                held: Held::seeded(token.0 as u64),
                takes_confirmed: true,
                has_confirmed: false,
            },
            isolation: Isolation::default(),
            broker: BrokerState::Connecting,
            is_allowed_to_send: true,
            pipeline: PIPELINE,
            last_send: now,
            crowded_since: None,
            is_in_hook: false,
            hook_spacing: Spacing::default(),
            stopping: false,
            random: fastrand::Rng::with_seed(token.0 as u64),
            complaint: None,
            config,
        }
    }

    /// The destinations that are held back, if the list may have changed since the last call.
    pub(super) fn held_back(&mut self) -> Option<Vec<HeldBack>> {
        std::mem::take(&mut self.side.held.has_changed).then(|| self.side.held.list())
    }

    pub(super) fn set_undeclared(&mut self, waiting: Vec<HeldBack>) {
        self.side.held.set_undeclared(waiting);
    }

    /// Obeys the outbox's shared settings.
    pub(crate) fn obey(&mut self, serves_this_host: bool, settings: &Settings) {
        let was_allowed = self.is_allowed_to_send;
        self.is_allowed_to_send = serves_this_host && !settings.paused.contains(&Pause::All);
        if self.is_allowed_to_send && !was_allowed {
            self.claims.poller.scan_now();
        }
        self.side.takes_confirmed = self.config.has_hook || !settings.confirm_hook;
        self.side.held.set_paused(&settings.paused);
        self.release_if_stalled();
    }

    fn can_send(&self) -> bool {
        self.broker == BrokerState::Connected && self.is_allowed_to_send
    }

    fn takes_work(&self) -> bool {
        self.can_send() && !self.stopping
    }

    pub(crate) fn broker_changed(&mut self, state: BrokerState, now: Instant) {
        if state == BrokerState::Connected {
            self.last_send = now;
            self.claims.poller.scan_now();
        } else if !matches!(state, BrokerState::Blocked(_)) {
            self.isolation.forget_accepted();
        }
        self.broker = state;
        self.release_if_stalled();
    }

    /// Claims are kept through one quick reconnect, and while the broker blocks publishing. Beyond
    /// that, another relay may have better luck.
    fn release_if_stalled(&mut self) {
        let is_down = matches!(self.broker, BrokerState::Down(_)) || !self.is_allowed_to_send;
        if is_down || self.stopping && !self.can_send() {
            self.claims.window.release_unstarted();
        }
    }

    /// Takes no more work, and finishes what can be finished.
    pub(crate) fn stop(&mut self) {
        self.stopping = true;
        self.release_if_stalled();
    }

    /// Stops waiting for the broker and the hook. Returns how many messages were left unconfirmed.
    pub(crate) fn give_up(&mut self) -> usize {
        let window = &mut self.claims.window;
        let unconfirmed = window.active();
        self.broker = BrokerState::Closed;
        window.give_up(|_| Some(Write::Release));
        for seq in std::mem::take(&mut window.confirmed) {
            window.set(seq, State::Settling(Write::RetryHook(Duration::ZERO)));
        }
        unconfirmed
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.stopping && self.claims.is_idle()
    }

    /// `is_awaited` says that somebody is waiting on a receipt.
    pub(crate) fn next_job(&mut self, is_awaited: bool, clock: &mut Clock) -> Option<Arc<Job>> {
        let demand = Demand {
            takes_work: self.takes_work(),
            is_stopping: self.stopping,
            is_urgent: is_awaited || self.stopping,
        };
        self.claims.next_job(demand, &mut self.side, clock)
    }

    pub(crate) fn finished(&mut self, outcome: JobOutcome, now: Instant) -> Vec<Settled> {
        let settled = self.claims.finished(outcome, &mut self.side, now);
        if settled.iter().any(|one| matches!(one.write, Write::Hold)) {
            self.side.held.start_scan();
        }
        self.release_if_stalled();
        settled
    }

    /// Whether to store what `publish` has brought now. When callers outrun the broker, a short wait
    /// for room saves claiming their rows and reading them back. A window that stays full is not
    /// waited for.
    pub(crate) fn is_ready_to_store(&mut self, clock: &mut Clock) -> bool {
        if self.claims.window.has_room_for_a_batch()
            || !self.takes_work()
            || self.claims.poller.has_backlog()
        {
            self.crowded_since = None;
            return true;
        }
        clock.reached(*self.crowded_since.get_or_insert(clock.now) + IDLE_POLL)
    }

    /// Whether a message about to be stored can be born claimed. If so, reserves its room.
    pub(crate) fn admit(&mut self, new: &Checked, now: Instant) -> bool {
        let (message, room) = (&new.message, self.claims.window.room());
        let admitted = self.takes_work()
            && self.claims.may_claim(now)
            && message.ordering_key.is_none()
            && message.schedule.is_none()
            && message.deadline.is_none()
            && room.rows > 0
            && room.bytes > 0
            // Newcomers must not starve the rows that wait in the table.
            && !self.claims.poller.has_backlog();
        if admitted {
            self.claims.window.reserve(Budget { rows: 1, bytes: new.size() });
        }
        admitted
    }

    /// The end of an insert: each admitted message, and its row if it is known to have one.
    pub(crate) fn born(&mut self, admitted: Vec<(Checked, Option<i64>)>) {
        for (new, seq) in admitted {
            self.claims.window.unreserve(Budget { rows: 1, bytes: new.size() });
            if let Some(seq) = seq {
                self.claims.window.insert(Claimed::fresh(
                    Position { due: 0, seq },
                    new.message,
                    new.properties.len(),
                ));
            }
        }
        self.release_if_stalled();
    }

    /// Whether the pipeline has room. If no confirm arrives for a while, it grows, so that one slow
    /// queue cannot fill it.
    fn has_room_to_send(&mut self, clock: &mut Clock) -> bool {
        let unconfirmed = self.claims.window.active();
        if unconfirmed < PIPELINE / 2 {
            self.pipeline = PIPELINE;
        } else if unconfirmed >= self.pipeline && clock.reached(self.last_send + IDLE_POLL) {
            self.pipeline += PIPELINE;
        }
        unconfirmed < self.pipeline
    }

    pub(crate) fn next_send(&mut self, clock: &mut Clock) -> Option<Outgoing> {
        if !self.can_send() || !self.claims.lease.is_valid(clock.now) {
            return None;
        }
        for seq in self.isolation.end_slow_trials(clock) {
            self.claims.window.set(seq, State::Active(Suspicion::None));
        }
        if !self.has_room_to_send(clock) {
            return None;
        }
        let is_quiet = self.claims.window.active() == 0
            || self.isolation.needs_whole_connection()
                && clock.reached(self.last_send + ISOLATION_TIMEOUT);
        loop {
            let seq = match self.isolation.next_waiting(is_quiet) {
                Some(seq) => seq,
                None if self.isolation.needs_whole_connection() => return None,
                None => self.claims.window.next_ready()?,
            };
            if let Some(outgoing) = self.try_to_send(seq, is_quiet, clock.now) {
                return Some(outgoing);
            }
        }
    }

    /// Sends a ready message, or settles it unsent, or leaves it waiting to go alone.
    fn try_to_send(&mut self, seq: i64, is_quiet: bool, now: Instant) -> Option<Outgoing> {
        let State::Ready(suspicion) = self.claims.window.get(seq)?.state else { return None };
        if self.claims.expire_if_late(seq, now) {
            return None;
        }
        let window = &mut self.claims.window;
        let entry = window.get(seq)?;
        let (mut message, mut properties_size) =
            (entry.row.message.clone(), entry.row.properties_size);
        if let Some(damage) = entry.row.damage.clone() {
            self.count_attempt(seq, Reason::Invalid, damage, Some(Decision::DeadLetter), now);
            return None;
        }
        if entry.row.history.began_in_a_consumer() {
            let copy = resendable(&message);
            (message, properties_size) = (copy.message, copy.properties.len());
        }
        if let Some(copy) = message.announcing_deadline(self.claims.lease.database_time(now)) {
            (message, properties_size) = (Arc::new(copy), properties_size + DEADLINE_BYTES);
        }
        // A key's run could take longer than a shutdown has, so the rest of it is handed over.
        let is_handed_over = self.stopping && message.ordering_key.is_some();
        if is_handed_over || !self.side.held.allows(&message.destination) {
            window.finish(
                seq,
                State::Settling(if is_handed_over { Write::Release } else { Write::Hold }),
            );
            return None;
        }
        let risk = self.isolation.risk_of(&message, suspicion);
        let alone = risk.is_some();
        if let Some(risk) = risk {
            if !self.isolation.may_try(&risk, is_quiet) {
                self.isolation.wait(risk, seq);
                return None;
            }
            self.isolation.begin_trial(seq, risk, message.clone(), now);
        }
        window.set(seq, State::Active(suspicion));
        self.last_send = now;
        self.side.held.sending(&message.destination);
        Some(Outgoing { seq, message, properties_size, alone })
    }

    pub(crate) fn verdict(&mut self, seq: i64, verdict: Verdict, now: Instant) {
        let Some(entry) = self.claims.window.get(seq) else { return };
        let State::Active(mut suspicion) = entry.state else { return };
        let message = entry.row.message.clone();
        let is_own = !entry.row.is_resend && !entry.row.history.began_on_receipt();
        let (to, risk) = (&message.destination, self.isolation.end_trial(seq));
        let was_routed = matches!(
            verdict,
            Verdict::Confirmed | Verdict::Failed(Reason::Unroutable | Reason::Nacked, _)
        );
        if risk.is_some() && was_routed {
            self.isolation.note_accepted(&message);
        }
        let (outcome, detail) = match verdict {
            Verdict::Confirmed => (SendOutcome::Confirmed, String::new()),
            Verdict::Failed(reason, detail) => (SendOutcome::Failed(reason), detail),
            Verdict::ChannelClosed(reason, detail) if risk.is_some() => {
                self.isolation.note_refused(to, reason);
                self.acquit_all_but_the_culprit(suspicion);
                (SendOutcome::Failed(reason), detail)
            }
            Verdict::ConnectionClosed(detail) if risk == Some(Risk::ClosesConnection) => {
                self.acquit_all_but_the_culprit(suspicion);
                (SendOutcome::Failed(Reason::BrokerError), detail)
            }
            Verdict::ChannelClosed(reason @ Reason::ExchangeNotFound, _)
                if suspicion != Suspicion::MissingExchange =>
            {
                self.isolation.note_refused(to, reason);
                suspicion = Suspicion::MissingExchange;
                (SendOutcome::Unknown, String::new())
            }
            Verdict::ChannelClosed(..) => {
                suspicion = Suspicion::ClosedChannel;
                (SendOutcome::Unknown, String::new())
            }
            Verdict::ConnectionClosed(_) => {
                suspicion = Suspicion::ClosedConnection;
                (SendOutcome::Unknown, String::new())
            }
            Verdict::Overdue => (SendOutcome::Overdue, String::new()),
            Verdict::Lost => (SendOutcome::Unknown, String::new()),
        };
        self.side.held.answered(to, outcome, now);
        let window = &mut self.claims.window;
        match outcome {
            // A resend has been through the hook already, and the replay of what was received is not this
            // service's message. No hook sees them.
            SendOutcome::Confirmed if !is_own => window.finish(seq, State::Settling(Write::Delete)),
            SendOutcome::Confirmed if self.config.has_hook => window.finish(seq, State::Confirmed),
            SendOutcome::Confirmed => window.finish(seq, State::Settling(Write::Confirmed)),
            SendOutcome::Failed(reason) => self.count_attempt(seq, reason, detail, None, now),
            SendOutcome::Overdue | SendOutcome::Unknown => window.set(seq, State::Ready(suspicion)),
        }
    }

    /// The broker dropped whatever came after the culprit, so the other suspects can go together.
    /// A message that has closed a connection before stays a suspect.
    fn acquit_all_but_the_culprit(&mut self, proven: Suspicion) {
        if matches!(proven, Suspicion::ClosedChannel | Suspicion::ClosedConnection) {
            self.claims.window.reconsider(|row, suspicion| {
                if suspicion == proven && !row.history.killed_connection() {
                    Suspicion::None
                } else {
                    suspicion
                }
            });
        }
    }

    /// Records a failed attempt, and decides what comes next unless that is given.
    fn count_attempt(
        &mut self,
        seq: i64,
        reason: Reason,
        detail: String,
        decision: Option<Decision>,
        now: Instant,
    ) {
        let Some(entry) = self.claims.window.get(seq) else { return };
        let (message, sent_to) = (&entry.row.message, &entry.row.message.destination);
        let (failure, history) =
            self.claims.failure(&entry.row, reason, detail, sent_to.clone(), now);
        let decision = decision.unwrap_or_else(|| {
            let (decision, complaint) =
                self.config.rules.decide(&failure, message, &mut self.random);
            self.complaint = complaint.or(self.complaint.take());
            decision
        });
        let addressed_to = history.addressed_to().unwrap_or(sent_to).clone();
        let failed =
            |destination| Box::new(Failed { attempts: failure.attempt, destination, history });
        let write = match decision {
            Decision::Retry(after) => Write::Retry(after, failed(sent_to.clone())),
            Decision::Reroute(exchange, key) => {
                Write::Retry(Duration::ZERO, failed(Destination::new(exchange, key)))
            }
            Decision::DeadLetter => Write::Bury(failed(addressed_to)),
        };
        self.claims.window.finish(seq, State::Settling(write));
    }

    /// The confirmed messages to give the hook next, in the order of their rows.
    pub(crate) fn next_for_hook(
        &mut self,
        is_awaited: bool,
        clock: &mut Clock,
    ) -> Option<Vec<(i64, Arc<Message>)>> {
        let (window, is_urgent) = (&mut self.claims.window, is_awaited || self.stopping);
        if !self.config.has_hook {
            // They were left for a hook that the outbox no longer requires.
            for seq in std::mem::take(&mut window.confirmed) {
                window.set(seq, State::Settling(Write::Confirmed));
            }
        }
        if self.is_in_hook
            || !self.hook_spacing.begin(window.confirmed.len(), is_urgent, window, clock)
        {
            return None;
        }
        self.is_in_hook = true;
        let mut seqs = std::mem::take(&mut window.confirmed);
        seqs.sort_unstable();
        Some(
            seqs.into_iter()
                .filter_map(|seq| Some((seq, window.get(seq)?.row.message.clone())))
                .collect(),
        )
    }

    /// Learns how the hook fared, and returns the rows that were deleted with it.
    pub(crate) fn hook_finished(&mut self, fates: Vec<(i64, Fate)>) -> Vec<Settled> {
        self.is_in_hook = false;
        // The wide jitter parts a message on which the hook hangs from the others in its batch.
        let backoff = RetryPolicy::exponential(HOOK_BACKOFF[0], HOOK_BACKOFF[1]).with_jitter(0.9);
        let mut settled = Vec::with_capacity(fates.len());
        for (seq, fate) in fates {
            if matches!(fate, Fate::Done) {
                settled.extend(
                    self.claims.deleted(seq).map(|row| Settled { row, write: Write::Confirmed }),
                );
            } else if let Some(entry) = self.claims.window.get(seq) {
                let after =
                    backoff.delay(entry.row.hook_attempts.saturating_add(1), &mut self.random);
                self.claims.window.set(seq, State::Settling(Write::RetryHook(after)));
            }
        }
        settled
    }
}
