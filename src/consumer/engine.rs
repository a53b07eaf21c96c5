//! A consumer's decisions about calling its handler. Like the relay's engine, it does no I/O and is
//! handed the time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::ConsumerConfig;
use crate::claims::circuit_breaker::CircuitBreaker;
use crate::claims::clock::Clock;
use crate::claims::split::Fate;
use crate::claims::window::{State, Suspicion};
use crate::claims::{Claims, Demand, Job, JobOutcome, OwnQueries, Settled};
use crate::error::HandlerError;
use crate::message::{Destination, LONGEST_DELAY};
use crate::model::failure::Reason;
use crate::store::job::{Budget, Claimed, Failed, Pulse, Token, Write};
use crate::tuning::{
    BACKLOG_ROWS, BATCHES_PER_WINDOW, CRASHES_TO_BURY, HANDLER_FAILURES, IDLE_POLL, PAGE,
};
use crate::util::text;

/// Rows for one call of the handler, each key's in order.
pub(crate) struct Call {
    pub(crate) rows: Vec<Claimed>,
    /// For a suspect, which runs alone: the count of crashes to record before it does.
    pub(crate) crashes: Option<u32>,
    /// What the database's clock reads as the call begins.
    pub(crate) database_time: i64,
}

/// What a call says about whatever the handler depends on.
#[derive(Clone, Copy)]
pub(crate) enum Sign {
    Works,
    /// A message that has failed before says little, so only a first attempt can start a pause.
    Fails {
        is_first_attempt: bool,
    },
    Nothing,
}

impl Sign {
    pub(crate) fn of(error: &HandlerError, attempt: u32) -> Self {
        if error.is_permanent() {
            Self::Nothing
        } else {
            Self::Fails { is_first_attempt: attempt == 1 }
        }
    }
}

impl OwnQueries for CircuitBreaker {
    fn is_failing(&self, _: &Destination) -> bool {
        self.is_open()
    }
}

pub(crate) struct Engine {
    config: Arc<ConsumerConfig>,
    pub(crate) claims: Claims,
    breaker: CircuitBreaker,
    /// The calls that are under way.
    running: usize,
    /// The suspect whose crash is counted in advance. Nothing else runs until its outcome has been
    /// written, or another message's crash would be charged to it.
    on_trial: Option<i64>,
    suspects: VecDeque<i64>,
    /// Whether the search for work has yet to come to rest since a worker came or went.
    may_find_suspects: bool,
    has_replicas: bool,
    probes_newest: bool,
    /// The rows handled since the window was last sized, and when that is next done.
    handled: usize,
    next_sizing: Option<Instant>,
    stopping: bool,
    /// Whether the shared settings pause its queue.
    pub(crate) is_paused_by_operator: bool,
    random: fastrand::Rng,
}

impl Engine {
    pub(crate) fn new(config: Arc<ConsumerConfig>, token: Token) -> Self {
        Self {
            claims: Claims::new(
                Budget { rows: 1, bytes: config.window_bytes },
                config.lease,
                token,
                Some(config.inbox.queue.clone()),
            ),
            breaker: CircuitBreaker::default(),
            running: 0,
            on_trial: None,
            suspects: VecDeque::new(),
            may_find_suspects: true,
            has_replicas: false,
            probes_newest: false,
            handled: 0,
            next_sizing: None,
            stopping: false,
            is_paused_by_operator: false,
            random: fastrand::Rng::with_seed(token.0 as u64),
            config,
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.breaker.is_open()
    }

    pub(crate) fn running(&self) -> usize {
        self.running
    }

    /// Whether the reader may take deliveries. If a suspect crashes the process, every delivery that
    /// is unacked comes nearer to its queue's delivery limit.
    pub(crate) fn may_read(&self, now: Instant) -> bool {
        self.claims.lease.is_valid(now) && !self.may_find_suspects && !self.has_suspects()
    }

    fn takes_work(&self) -> bool {
        !self.stopping && !self.is_paused_by_operator
    }

    fn release_unless_working(&mut self) {
        if !self.takes_work() {
            self.suspects.clear();
            self.claims.window.release_unstarted();
        }
    }

    fn has_suspects(&self) -> bool {
        self.on_trial.is_some() || !self.suspects.is_empty()
    }

    /// One handler in one replica keeps the queue's order across keys too.
    fn keeps_queue_order(&self) -> bool {
        self.config.concurrency == 1 && !self.has_replicas && !self.is_paused()
    }

    /// Says whether a worker has come or gone.
    pub(crate) fn heard_heartbeat(&mut self, pulse: Option<&Pulse>, now: Instant) -> bool {
        self.has_replicas = pulse.map_or(self.has_replicas, |pulse| pulse.has_replicas);
        let peers_changed = self.claims.heard_heartbeat(pulse, now);
        self.may_find_suspects |= peers_changed;
        let is_paused = pulse.map(|pulse| pulse.settings.pauses_queue(&self.config.inbox.queue));
        if let Some(is_paused) = is_paused.filter(|now| *now != self.is_paused_by_operator) {
            (self.is_paused_by_operator, self.may_find_suspects) = (is_paused, true);
            self.claims.poller.scan_now();
        }
        self.release_unless_working();
        peers_changed
    }

    /// Holds about a tenth of a second of work, so that claims are efficient and other replicas still
    /// get their share.
    fn size_window(&mut self, now: Instant) {
        if self.next_sizing > Some(now) {
            return;
        }
        self.next_sizing = Some(now + IDLE_POLL);
        let least = (2 * self.config.concurrency).max(BATCHES_PER_WINDOW * self.config.batch);
        let wanted = match std::mem::take(&mut self.handled) {
            // It must see the whole backlog to know which message is first.
            _ if self.keeps_queue_order() => BATCHES_PER_WINDOW * BACKLOG_ROWS,
            // Probes must be able to reach a good message behind many bad ones.
            _ if self.is_paused() => PAGE / BATCHES_PER_WINDOW,
            handled => handled.min(PAGE),
        };
        let was_larger = self.claims.window.limit.rows > PAGE.max(least);
        self.claims.window.limit.rows = wanted.max(least);
        if was_larger && self.has_replicas {
            self.claims.window.release_unstarted();
        }
    }

    pub(crate) fn next_job(&mut self, clock: &mut Clock) -> Option<Arc<Job>> {
        if self.claims.lease.is_valid(clock.now) {
            self.size_window(clock.now);
        }
        let is_urgent = self.stopping || self.on_trial.is_some();
        let demand =
            Demand { takes_work: self.takes_work(), is_stopping: self.stopping, is_urgent };
        let job = self.claims.next_job(demand, &mut self.breaker, clock);
        self.may_find_suspects &= self.claims.has_job() || !self.claims.may_claim(clock.now);
        job
    }

    pub(crate) fn finished(&mut self, outcome: JobOutcome, now: Instant) -> Vec<Settled> {
        let settled = self.claims.finished(outcome, &mut self.breaker, now);
        self.end_settled_trial();
        self.release_unless_working();
        settled
    }

    fn end_settled_trial(&mut self) {
        self.on_trial.take_if(|seq| self.claims.window.get(*seq).is_none());
    }

    /// Whether a call may start that is not a suspect's. An operator's pause does not stop the few
    /// deliveries that were already on their way to a handler, since they must not stay unacked.
    pub(crate) fn has_room(&mut self, clock: &mut Clock) -> bool {
        let most = if self.is_paused() { 1 } else { self.config.concurrency };
        !self.stopping
            && !self.has_suspects()
            && self.running < most
            && self.breaker.refill(clock) > 0
    }

    /// A call has started on a delivery that is not stored.
    pub(crate) fn started(&mut self) {
        self.running += 1;
        self.breaker.started();
    }

    /// Such a call has ended.
    pub(crate) fn ended(&mut self, sign: Sign, now: Instant) {
        self.running -= 1;
        match sign {
            Sign::Works => self.breaker = CircuitBreaker::default(),
            Sign::Fails { is_first_attempt } if is_first_attempt || self.is_paused() => {
                self.breaker.failed(HANDLER_FAILURES, now);
            }
            Sign::Fails { .. } | Sign::Nothing => self.breaker.inconclusive(),
        }
    }

    pub(crate) fn next_call(&mut self, clock: &mut Clock) -> Option<Call> {
        if !self.takes_work() || !self.claims.lease.is_valid(clock.now) {
            return None;
        }
        loop {
            if let Some(&seq) = self.suspects.front() {
                if self.running > 0 || self.on_trial.is_some() {
                    return None;
                }
                self.suspects.pop_front();
                match self.try_suspect(seq, clock.now) {
                    None => continue,
                    call => return call,
                }
            }
            if !self.has_room(clock) {
                return None;
            }
            let rows = self.take_batch(clock.now);
            if !rows.is_empty() {
                self.started();
                return Some(Call {
                    rows,
                    crashes: None,
                    database_time: self.claims.lease.database_time(clock.now),
                });
            }
            self.suspects.front()?;
        }
    }

    fn try_suspect(&mut self, seq: i64, now: Instant) -> Option<Call> {
        let entry =
            self.claims.window.get(seq).filter(|entry| matches!(entry.state, State::Ready(_)))?;
        let (row, crashes) = (entry.row.clone(), entry.row.crashes.unwrap_or(0));
        if crashes >= CRASHES_TO_BURY.min(self.config.policy.max_attempts()) {
            let why = format!("the process ended {crashes} times while handling only this message");
            self.fail(seq, Reason::DeliveryLimit, why, None, now);
            return None;
        }
        if self.claims.expire_if_late(seq, now) {
            return None;
        }
        self.claims.window.set(seq, State::Active(Suspicion::Crash));
        self.on_trial = Some(seq);
        self.started();
        Some(Call {
            rows: vec![row],
            crashes: Some(crashes + 1),
            database_time: self.claims.lease.database_time(now),
        })
    }

    /// Makes rows active, up to a batch. It stops at a suspect, which it sets aside.
    fn take_batch(&mut self, now: Instant) -> Vec<Claimed> {
        let most = if self.is_paused() { 1 } else { self.config.batch };
        let mut seqs = Vec::new();
        while seqs.len() < most
            && let Some(seq) = self.next_ready()
        {
            if self.claims.expire_if_late(seq, now) {
                continue;
            }
            let Some(entry) = self.claims.window.get(seq) else { break };
            if let Some(damage) = entry.row.damage.clone() {
                self.fail(seq, Reason::Invalid, damage, None, now);
            } else if matches!(entry.state, State::Ready(Suspicion::Crash)) {
                self.suspects.push_back(seq);
                break;
            } else {
                self.claims.window.set(seq, State::Active(Suspicion::None));
                seqs.push(seq);
            }
        }
        // Then the rows behind those, a round at a time.
        let (mut index, database_time) = (0, self.claims.lease.database_time(now));
        while seqs.len() < most && index < seqs.len() {
            seqs.extend(self.claims.window.activate_follower(seqs[index], database_time));
            index += 1;
        }
        seqs.sort_unstable();
        seqs.iter().filter_map(|seq| Some(self.claims.window.get(*seq)?.row.clone())).collect()
    }

    fn next_ready(&mut self) -> Option<i64> {
        if !self.is_paused() && !self.keeps_queue_order() {
            return self.claims.window.next_ready();
        }
        let ready = self
            .claims
            .window
            .entries()
            .filter(|(_, entry)| matches!(entry.state, State::Ready(_)));
        let seq = if self.keeps_queue_order() {
            // An earlier row may be on its way.
            ready.map(|(seq, _)| seq).min().filter(|_| !self.claims.has_job())
        } else {
            // Messages that have not failed yet make the best probes, taken from both ends in turn.
            let direction = if self.probes_newest { -1 } else { 1 };
            ready
                .min_by_key(|(seq, entry)| (entry.row.attempts > 0, seq * direction))
                .map(|(seq, _)| seq)
        }?;
        self.probes_newest = !self.probes_newest;
        self.claims.window.take_ready(seq);
        Some(seq)
    }

    /// Learns how a call went. `deleted` says that the rows which are done were deleted with it.
    pub(crate) fn call_finished(&mut self, fates: Vec<(i64, Fate)>, deleted: bool, now: Instant) {
        let was_suspect = self.on_trial.is_some();
        let mut sign = Sign::Nothing;
        for (seq, fate) in fates {
            let Some(entry) =
                self.claims.window.get(seq).filter(|entry| matches!(entry.state, State::Active(_)))
            else {
                continue;
            };
            match fate {
                Fate::Done => {
                    (sign, self.handled) = (Sign::Works, self.handled + 1);
                    match deleted {
                        true => drop(self.claims.deleted(seq)),
                        false => self.claims.window.finish(seq, State::Settling(Write::Delete)),
                    }
                }
                Fate::Failed(error) => {
                    let attempt = entry.row.attempts.saturating_add(1);
                    if !matches!(sign, Sign::Works) {
                        sign = Sign::of(&error, attempt);
                    }
                    let retry = self.config.retry_after(&error, attempt, &mut self.random);
                    self.fail(seq, Reason::HandlerFailed, text::clean(error), retry, now);
                }
                Fate::Skipped => {
                    self.claims.window.finish(seq, State::Settling(unhandled(was_suspect)))
                }
            }
        }
        self.ended(sign, now);
        self.end_settled_trial();
        self.release_unless_working();
    }

    fn fail(
        &mut self,
        seq: i64,
        reason: Reason,
        detail: String,
        retry: Option<Duration>,
        now: Instant,
    ) {
        let Some(entry) = self.claims.window.get(seq) else { return };
        let queue = Destination::new("", &self.config.inbox.queue);
        let (failure, history) =
            self.claims.failure(&entry.row, reason, detail, queue.clone(), now);
        let failed =
            |destination| Box::new(Failed { attempts: failure.attempt, destination, history });
        let write = match retry {
            Some(after) => Write::Retry(after, failed(entry.row.message.destination.clone())),
            None => Write::Bury(failed(queue)),
        };
        self.claims.window.finish(seq, State::Settling(write));
    }

    /// Starts no more calls, and gives up the rows that are waiting.
    pub(crate) fn stop(&mut self) {
        self.stopping = true;
        self.release_unless_working();
    }

    /// The calls under way have been dropped. Returns how many there were.
    pub(crate) fn give_up(&mut self) -> usize {
        self.claims
            .window
            .give_up(|state| Some(unhandled(matches!(state, State::Active(Suspicion::Crash)))));
        std::mem::take(&mut self.running)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.stopping && self.running == 0 && self.claims.is_idle()
    }
}

/// Gives a row back. For a suspect, that also takes back the crash that was counted in advance.
fn unhandled(was_suspect: bool) -> Write {
    if was_suspect { Write::Postpone(Duration::ZERO) } else { Write::Release }
}

impl ConsumerConfig {
    /// How long to wait after this failure of attempt number `attempt`, if there is to be another.
    pub(crate) fn retry_after(
        &self,
        error: &HandlerError,
        attempt: u32,
        random: &mut fastrand::Rng,
    ) -> Option<Duration> {
        let by_policy =
            self.policy.next_delay(attempt, random).filter(|_| !error.is_permanent())?;
        Some(error.delay().unwrap_or(by_policy).min(LONGEST_DELAY))
    }
}
