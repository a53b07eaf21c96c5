//! The relay's decisions about sending. It does no I/O and is handed the time: the driver asks it
//! what to do next, and tells it what happened.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::Settings;
use super::clock::{Clock, TICK};
use super::doubts::{Doubt, Doubts, FATAL, PRESUME_INNOCENT, Suspicion};
use super::holds::{Holds, Sign};
use super::seeker::Seeker;
use super::settler::Settler;
use super::window::{Stage, Window};
use crate::broker::verdict::{Outgoing, Verdict};
use crate::message::{Checked, Destination};
use crate::model::failure::{Failure, History, Reason};
use crate::model::health::{BrokerState, HeldBack};
use crate::model::policy::Decision;
use crate::store::claim::{Budget, Claimed, Found, Position, Query};
use crate::store::settle::{Failed, Write};
use crate::util::millis;

/// How many unconfirmed messages keep a broker busy. More would only sit in lapin's queue, taking
/// memory and time, and be duplicated by a fault.
const PIPELINE: usize = 1024;
/// If none of those is answered for this long, they are not what the broker is busy with, and as
/// many again may go.
const STALLED: Duration = Duration::from_millis(100);

pub(crate) struct Engine {
    pub(super) settings: Arc<Settings>,
    pub(super) window: Window,
    pub(super) seeker: Seeker,
    pub(super) settler: Settler,
    pub(super) random: fastrand::Rng,
    holds: Holds,
    doubts: Doubts,
    broker: BrokerState,
    /// The query on its way, and when it was asked.
    pub(super) asking: Option<(Arc<Query>, Instant)>,
    /// Rows settled, after their lease had run out, while that query was on its way. It may have
    /// claimed them again just before, and they must not be sent again for that.
    pub(super) settled_late: HashSet<i64>,
    pub(super) in_flight: usize,
    pipeline: usize,
    /// Or the end of a block, which is when the broker reads what was sent.
    last_send: Instant,
    crowded_since: Option<Instant>,
    pub(super) stopping: bool,
    /// What the failure handler last did wrong, for the driver to log.
    pub(crate) complaint: Option<String>,
}

impl Engine {
    pub(crate) fn new(settings: Arc<Settings>, now: Instant, wall: SystemTime, seed: u64) -> Self {
        Self {
            window: Window::new(settings.window),
            seeker: Seeker::new(now, wall),
            settler: Settler::new(now),
            random: fastrand::Rng::with_seed(seed),
            holds: Holds::default(),
            doubts: Doubts::default(),
            broker: BrokerState::Connecting,
            asking: None,
            settled_late: HashSet::new(),
            in_flight: 0,
            pipeline: PIPELINE,
            last_send: now,
            crowded_since: None,
            stopping: false,
            complaint: None,
            settings,
        }
    }

    pub(crate) fn held_back(&self) -> Vec<HeldBack> {
        self.holds.list()
    }

    pub(crate) fn claimed(&self) -> usize {
        self.window.len()
    }

    fn is_taking_work(&self) -> bool {
        self.broker == BrokerState::Connected && !self.stopping
    }

    /// This process is about to commit this many unkeyed and keyed messages.
    pub(crate) fn announce(&mut self, plain: u64, keyed: u64, now: Instant) {
        self.seeker.announce(plain, keyed, now);
    }

    pub(crate) fn broker_changed(&mut self, state: BrokerState, now: Instant) {
        if state == BrokerState::Connected {
            self.last_send = now;
            self.seeker.sweep(now);
        } else if !matches!(state, BrokerState::Blocked(_)) {
            self.doubts.forget();
        }
        self.broker = state;
        self.release_if_stalled();
    }

    /// Claims are kept through one quick reconnect, and while blocked. Beyond that, another relay
    /// may have better luck.
    fn release_if_stalled(&mut self) {
        if matches!(self.broker, BrokerState::Down(_)) || self.stopping {
            self.window.release_unsent(false);
            self.doubts.clear_waiting();
        }
    }

    /// Takes no more work, and finishes what can be finished.
    pub(crate) fn stop(&mut self) {
        self.stopping = true;
        if self.broker != BrokerState::Connected {
            self.release_if_stalled();
        }
    }

    /// Stops waiting for the broker. Returns how many messages were sent and got no verdict.
    pub(crate) fn give_up(&mut self) -> usize {
        self.broker = BrokerState::Closed;
        self.window.release_unsent(true);
        std::mem::take(&mut self.in_flight)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.stopping && self.window.len() == 0 && self.asking.is_none()
    }

    pub(crate) fn next_query(&mut self, clock: &mut Clock) -> Option<Arc<Query>> {
        if self.asking.is_some() || !self.is_taking_work() {
            return None;
        }
        if self.holds.turn_rounds(clock) {
            self.seeker.sweep(clock.now);
        }
        let query = Arc::new(self.seeker.next(&self.window, &mut self.holds, clock)?);
        self.window.reserve(query.budget());
        self.asking = Some((query.clone(), clock.now));
        Some(query)
    }

    /// The answer to the last query, or `None` if it failed.
    pub(crate) fn answered(&mut self, found: Option<Found>, now: Instant) {
        let Some((query, asked)) = self.asking.take() else { return };
        self.window.unreserve(query.budget());
        match found {
            Some(found) => {
                let rows = self.seeker.answered(&query, found, &mut self.holds, now);
                self.take(rows, asked, now);
            }
            None => self.seeker.failed(now),
        }
        self.settled_late.clear();
    }

    /// Whether to store what `publish` has brought now. When callers outrun the broker, a short wait
    /// for room saves claiming their rows and reading them back. A window that stays full is not
    /// waited for.
    pub(crate) fn is_ready_to_store(&mut self, clock: &mut Clock) -> bool {
        if self.window.is_roomy() || !self.is_taking_work() || self.seeker.has_backlog() {
            self.crowded_since = None;
            return true;
        }
        clock.reached(*self.crowded_since.get_or_insert(clock.now) + TICK)
    }

    /// Whether a message about to be stored can be born claimed. If so, reserves its room.
    pub(crate) fn admit(&mut self, new: &Checked) -> bool {
        let (message, room) = (&new.message, self.window.room());
        let admitted = self.is_taking_work()
            && message.ordering_key.is_none()
            && message.schedule.is_none()
            && room.rows > 0
            && room.bytes > 0
            // Newcomers must not starve those that wait in the table.
            && !self.seeker.has_backlog()
            && !self.holds.is_held(&message.destination);
        if admitted {
            self.window.reserve(Budget { rows: 1, bytes: new.size() });
        }
        admitted
    }

    /// The end of an insert begun at `began`: each admitted message, and its row if it got one.
    pub(crate) fn born(
        &mut self,
        admitted: Vec<(Checked, Option<i64>)>,
        began: Instant,
        now: Instant,
    ) {
        let mut rows = Vec::with_capacity(admitted.len());
        for (new, seq) in admitted {
            self.window.unreserve(Budget { rows: 1, bytes: new.size() });
            rows.extend(seq.map(|seq| Claimed {
                position: Position { due: 0, seq },
                properties_size: new.properties.len(),
                message: new.message,
                attempts: 0,
                hook_failures: 0,
                history: History::default(),
                damage: None,
            }));
        }
        self.take(rows, began, now);
    }

    fn take(&mut self, rows: Vec<Claimed>, asked: Instant, now: Instant) {
        let lease_until = asked + self.settings.lease;
        let mut unsendable = Vec::new();
        for mut row in rows {
            let seq = row.position.seq;
            if let Some(entry) = self.window.get(seq) {
                // Our own, claimed again after a write or because the lease ran out.
                entry.reclaimed = matches!(entry.stage, Stage::Done(_));
                entry.lease_until = entry.lease_until.max(Some(lease_until));
                continue;
            }
            let damage = row.damage.take();
            if damage.is_some() || row.hook_failures > 0 || self.settled_late.contains(&seq) {
                unsendable.push((seq, damage));
            }
            self.window.insert(row, lease_until);
        }
        for (seq, damage) in unsendable {
            let Some(entry) = self.window.get(seq) else { continue };
            if !matches!(entry.stage, Stage::Ready) || self.settled_late.contains(&seq) {
                // Released when its turn comes, and dealt with once it is first of its key.
                entry.lease_until = None;
            } else if let Some(damage) = damage.filter(|_| entry.hook_failures == 0) {
                self.charge(seq, Reason::Invalid, damage, Some(Decision::DeadLetter), now);
            } else {
                let confirmed = Write::Delete(entry.message.clone());
                self.window.finish(seq, confirmed);
            }
        }
        if self.broker != BrokerState::Connected {
            self.release_if_stalled();
        }
    }

    pub(crate) fn next_send(&mut self, clock: &mut Clock) -> Option<Outgoing> {
        if self.broker != BrokerState::Connected {
            return None;
        }
        for seq in self.doubts.presume_innocence(clock) {
            // It no longer has the connection to itself, so it is not to blame if that closes.
            if let Some(entry) = self.window.get(seq) {
                entry.suspicion = None;
                entry.stage = Stage::InFlight(Some(Doubt::Suspect(Suspicion::Channel)));
            }
        }
        if self.in_flight < PIPELINE / 2 {
            self.pipeline = PIPELINE;
        } else if self.in_flight >= self.pipeline {
            if !clock.reached(self.last_send + STALLED) {
                return None;
            }
            self.pipeline += PIPELINE;
        }
        let quiet = self.in_flight == 0
            || self.doubts.is_exclusive() && clock.reached(self.last_send + PRESUME_INNOCENT);
        loop {
            let seq = match self.doubts.next_waiting(quiet) {
                Some(seq) => seq,
                None if self.doubts.is_exclusive() => return None,
                None => self.window.next_ready()?,
            };
            let ready = self.window.get(seq).filter(|entry| matches!(entry.stage, Stage::Ready));
            let Some(entry) = ready else { continue };
            let message = entry.message.clone();
            // A run could take longer than a shutdown has, so the rest of it is handed over.
            let handed_over = self.stopping && message.ordering_key.is_some();
            if handed_over
                || !entry.is_leased(clock.now)
                || !self.holds.allows(&message.destination)
            {
                self.window.finish(seq, Write::Release);
                continue;
            }
            let doubt = self.doubts.about(&message, entry.suspicion);
            if let Some(doubt) = doubt.clone() {
                if !self.doubts.may_try(&doubt, quiet) {
                    self.doubts.wait(doubt, seq);
                    continue;
                }
                self.doubts.begin_trial(seq, doubt, message.clone(), clock.now);
            }
            let (alone, properties_size) = (doubt.is_some(), entry.properties_size);
            entry.stage = Stage::InFlight(doubt);
            self.in_flight += 1;
            self.last_send = clock.now;
            self.holds.sending(&message.destination);
            return Some(Outgoing { seq, message, properties_size, alone });
        }
    }

    pub(crate) fn verdict(&mut self, seq: i64, verdict: Verdict, now: Instant) {
        let Some(entry) = self.window.get(seq) else { return };
        let Stage::InFlight(doubt) = &mut entry.stage else { return };
        let (doubt, message) = (doubt.take(), entry.message.clone());
        self.in_flight -= 1;
        if doubt.is_some() {
            self.doubts.end_trial(seq);
            let routed = matches!(verdict, Verdict::Failed(Reason::Unroutable | Reason::Nacked, _));
            if routed || verdict == Verdict::Confirmed {
                self.doubts.accepted(&message);
            }
        }
        let to = &message.destination;
        let (sign, detail) = match verdict {
            Verdict::Confirmed => (Sign::Success, String::new()),
            Verdict::Failed(reason, detail) => (Sign::Failure(reason), detail),
            Verdict::ChannelClosed(reason, detail) if doubt.is_some() => {
                self.doubts.refused(to, reason);
                self.found_culprit(doubt);
                (Sign::Failure(reason), detail)
            }
            Verdict::ConnectionClosed(detail) if doubt == Some(FATAL) => {
                self.found_culprit(doubt);
                (Sign::Failure(Reason::BrokerError), detail)
            }
            Verdict::ChannelClosed(reason, _) => {
                // For a missing exchange it is enough to try one message for each exchange.
                if reason == Reason::ExchangeNotFound && !entry.surprised {
                    self.doubts.refused(to, reason);
                } else {
                    entry.suspicion = Some(Suspicion::Channel);
                }
                entry.surprised = true;
                (Sign::Nothing, String::new())
            }
            Verdict::ConnectionClosed(_) => {
                entry.suspicion = Some(Suspicion::Connection);
                (Sign::Nothing, String::new())
            }
            Verdict::Overdue => (Sign::Overdue, String::new()),
            Verdict::Lost => (Sign::Nothing, String::new()),
        };
        self.holds.answered(to, sign, now);
        match sign {
            Sign::Success => self.window.finish(seq, Write::Delete(message)),
            Sign::Failure(reason) => self.charge(seq, reason, detail, None, now),
            // With too many destinations to hold back, it must still make room for others.
            Sign::Overdue if !self.holds.is_held(to) => {
                self.window.finish(seq, Write::Postpone(self.settings.confirm_timeout * 3));
            }
            Sign::Overdue | Sign::Nothing => self.window.make_ready(seq),
        }
    }

    /// The broker dropped whatever came after the culprit, so the other suspects can go together.
    fn found_culprit(&mut self, doubt: Option<Doubt>) {
        if let Some(Doubt::Suspect(suspicion)) = doubt {
            for (_, entry) in self.window.entries() {
                // One with a record of its own stays suspect.
                let record = entry.history.killed_connection();
                entry.suspicion.take_if(|held| *held == suspicion && !record);
            }
        }
    }

    /// Spends an attempt, and decides what comes next unless that is given.
    fn charge(
        &mut self,
        seq: i64,
        reason: Reason,
        detail: String,
        decision: Option<Decision>,
        now: Instant,
    ) {
        let Some(entry) = self.window.get(seq) else { return };
        let attempts = entry.attempts.saturating_add(1);
        let (sent_to, at) = (&entry.message.destination, self.seeker.database_time(now));
        let at = millis::to_time(at);
        let failure =
            Failure { reason, detail, attempt: attempts, destination: sent_to.clone(), at };
        let decision = decision.unwrap_or_else(|| {
            let (decision, complaint) =
                self.settings.rules.decide(&failure, &entry.message, &mut self.random);
            self.complaint = complaint.or(self.complaint.take());
            decision
        });
        let mut history = std::mem::take(&mut entry.history);
        history.push(failure);
        let addressed_to = history.addressed_to().unwrap_or(sent_to).clone();
        let failed = |destination| Box::new(Failed { attempts, destination, history });
        let write = match decision {
            Decision::Retry(after) => Write::Retry(after, failed(sent_to.clone())),
            Decision::Reroute(exchange, key) => {
                Write::Retry(Duration::ZERO, failed(Destination::new(exchange, key)))
            }
            Decision::DeadLetter => Write::Bury(failed(addressed_to)),
        };
        self.window.finish(seq, write);
    }
}
