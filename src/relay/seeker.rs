//! Decides what to ask the database next, one query at a time.
//!
//! Claims scan from a cursor near the present, so that index entries left behind by an old
//! snapshot cost nothing. Rows are still chosen by state: a sweep from the very beginning finds
//! what commits late, loses its lease or is released, and moves the cursor back to it.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::clock::{Clock, Pause, TICK};
use super::holds::Holds;
use super::key_search::KeySearch;
use super::lookout::Lookout;
use super::window::Window;
use crate::store::claim::{Budget, Claimed, Found, Position, Query, Scope, Survey};
use crate::util::millis;

/// How many milliseconds the cursor stays behind the clock: enough for most transactions.
const LAG: i64 = 200;
/// The time between surveys while another process is enqueueing.
const BRISK: Duration = Duration::from_millis(5);
/// A database that never answers sooner is at the end of a long link.
const FAR: Duration = Duration::from_millis(5);
/// Sweeps and probes may scan far, so together they get about a tenth of the time.
const SCAN_SPACING: u32 = 20;
const LONGEST_SPACING: Duration = Duration::from_secs(4);
/// How long to wait for the window to have room for a good batch before claiming a small one.
const PATIENCE: Duration = Duration::from_millis(25);
const KEYS_PER_CLAIM: usize = 256;
const LONGEST_RUN: usize = 256;

/// Spaces out a scan by what the last two cost, so that one hiccup does not.
struct Spacing {
    next: Instant,
    last_cost: Duration,
}

impl Spacing {
    fn paid(&mut self, cost: Duration, now: Instant) {
        self.next = now + (cost.min(self.last_cost) * SCAN_SPACING).min(LONGEST_SPACING);
        self.last_cost = cost;
    }
}

pub(super) struct Seeker {
    /// The database's clock, and when it was read.
    reading: (i64, Instant),
    cursor: Position,
    /// Whether the last claim left unkeyed messages behind.
    backlog: bool,
    plain: Lookout,
    keyed: Lookout,
    /// Keyed messages due before this are left to the walk.
    keyed_since: i64,
    latest_keyed: i64,
    pub(super) keys: KeySearch,
    keys_first: bool,
    next_survey: Instant,
    /// Whether the last query was a survey. On a slow link the next is due by the time it answers.
    just_surveyed: bool,
    sweeps: Spacing,
    probes: Spacing,
    /// The quickest answer so far: the part of any query's time that is not the database's work.
    round_trip: Duration,
    /// When a survey last found a message that nobody had announced.
    last_surprise: Option<Instant>,
    last_asked: Instant,
    average_size: usize,
    pause: Pause,
}

impl Seeker {
    pub(super) fn new(now: Instant, wall: SystemTime) -> Self {
        Self {
            reading: (millis::since_epoch(wall), now),
            cursor: Position::default(),
            backlog: false,
            plain: Lookout::new(now),
            keyed: Lookout::new(now),
            keyed_since: 0,
            latest_keyed: 0,
            keys: KeySearch::new(now),
            keys_first: false,
            next_survey: now,
            just_surveyed: false,
            sweeps: Spacing { next: now, last_cost: Duration::ZERO },
            probes: Spacing { next: now, last_cost: Duration::ZERO },
            round_trip: Duration::MAX,
            last_surprise: None,
            last_asked: now,
            average_size: 0,
            pause: Pause::default(),
        }
    }

    /// An estimate of the database's clock.
    pub(super) fn database_time(&self, at: Instant) -> i64 {
        self.reading.0 + millis::of(at.saturating_duration_since(self.reading.1))
    }

    /// Whether round trips cost so much that fewer and larger queries pay.
    fn is_distant(&self) -> bool {
        self.round_trip > FAR
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.backlog
    }

    pub(super) fn announce(&mut self, plain: u64, keyed: u64, now: Instant) {
        self.plain.announce(plain, now);
        self.keyed.announce(keyed, now);
    }

    pub(super) fn survey_by(&mut self, moment: Instant) {
        self.next_survey = self.next_survey.min(moment);
    }

    /// There is work behind the cursor.
    pub(super) fn sweep(&mut self, now: Instant) {
        self.next_survey = now;
        self.sweeps.next = now;
    }

    pub(super) fn next(
        &mut self,
        window: &Window,
        holds: &mut Holds,
        clock: &mut Clock,
    ) -> Option<Query> {
        let (room, limit) = (window.room(), window.limit());
        if room.rows == 0 || room.bytes == 0 || !self.pause.is_over(clock) {
            return None;
        }
        if !window.is_roomy() && !clock.reached(self.last_asked + PATIENCE) {
            return None;
        }
        // Part of the window at most, so that the next claim overlaps with the sending of this one.
        let share = limit.rows.div_ceil(if self.is_distant() { 2 } else { 4 });
        let bytes = room.bytes.min(limit.bytes.div_ceil(16));
        let rows = room.rows.min(share).min(bytes / self.average_size.max(1) + 1);
        let budget = Budget { rows, bytes };
        let query = (!self.just_surveyed)
            .then(|| self.survey(holds, clock))
            .flatten()
            .or_else(|| self.probe(holds, budget, clock))
            .or_else(|| self.keys_first.then(|| self.seek_keys(window, budget, clock))?)
            .or_else(|| self.claim(holds, budget, clock))
            .or_else(|| self.seek_keys(window, budget, clock))
            .or_else(|| self.survey(holds, clock))?;
        self.just_surveyed = matches!(query, Query::Survey { .. });
        if !self.just_surveyed {
            self.keys_first = matches!(query, Query::Claim { .. });
        }
        self.last_asked = clock.now;
        Some(query)
    }

    fn survey(&mut self, holds: &Holds, clock: &mut Clock) -> Option<Query> {
        if !clock.reached(self.next_survey) {
            return None;
        }
        self.next_survey = clock.now + TICK * if self.backlog && self.is_distant() { 4 } else { 1 };
        let (after, keyed_since) = if clock.now >= self.sweeps.next {
            (Position::default(), 0)
        } else {
            (self.cursor, self.keyed_since)
        };
        Some(Query::Survey { after, keyed_since, except: holds.list() })
    }

    fn probe(&mut self, holds: &mut Holds, budget: Budget, clock: &mut Clock) -> Option<Query> {
        if !holds.wants_probe() || !clock.reached(self.probes.next) {
            return None;
        }
        let probe = holds.next_probe(clock.now)?;
        probe.keys.into_iter().for_each(|key| self.keys.suggest(key));
        let budget = Budget { rows: budget.rows.min(probe.rows), ..budget };
        let due = probe.since.map_or(0, |ago| self.database_time(clock.now) - millis::of(ago));
        Some(Query::Claim {
            after: Position { due, seq: 0 },
            scope: Scope::Only(probe.target),
            budget,
        })
    }

    fn claim(&mut self, holds: &Holds, budget: Budget, clock: &mut Clock) -> Option<Query> {
        let claim =
            || Query::Claim { after: self.cursor, scope: Scope::Except(holds.list()), budget };
        self.plain.begin(clock).then(claim)
    }

    fn seek_keys(&mut self, window: &Window, budget: Budget, clock: &mut Clock) -> Option<Query> {
        if self.keys.may_search() {
            if let Some(after) = self.keys.next_step(clock) {
                return Some(Query::WalkKeys { after });
            }
            if self.keyed.begin(clock) {
                return Some(Query::RecentKeys { since: self.keyed_since });
            }
        }
        let keys = self.keys.take(budget.rows.min(KEYS_PER_CLAIM), |key| window.has_run(key));
        let rows = budget.rows.min(keys.len() + window.room_behind());
        let run = rows.checked_div(keys.len())?.min(LONGEST_RUN);
        Some(Query::ClaimKeys { budget: Budget { rows: run * keys.len(), ..budget }, keys, run })
    }

    pub(super) fn failed(&mut self, now: Instant) {
        self.pause.failed(now);
        self.sweep(now);
    }

    /// Learns from the answer to `query`, and hands on any rows in it.
    pub(super) fn answered(
        &mut self,
        query: &Query,
        found: Found,
        holds: &mut Holds,
        now: Instant,
    ) -> Vec<Claimed> {
        self.pause = Pause::default();
        let took = now.saturating_duration_since(self.last_asked);
        self.round_trip = self.round_trip.min(took);
        let cost = took - self.round_trip;
        let floor = self.database_time(self.last_asked) - LAG;
        match (query, found) {
            (Query::Survey { keyed_since, .. }, Found::Survey(survey)) => {
                if *keyed_since == 0 {
                    self.sweeps.paid(cost, now);
                    if survey.latest_keyed.is_some() {
                        self.keys.start_walk();
                    }
                }
                self.surveyed(&survey, now);
            }
            (Query::WalkKeys { .. }, Found::Keys(keys)) => self.keys.walked(keys, holds, cost, now),
            (_, Found::Keys(keys)) => {
                self.keyed_since = floor;
                self.keyed.found(keys.ready.len(), now);
                self.keys.looked(keys, holds);
            }
            (_, Found::Rows(rows)) => {
                let bytes: usize = rows.iter().map(Claimed::size).sum();
                self.average_size = bytes.checked_div(rows.len()).unwrap_or(self.average_size);
                match query {
                    Query::Claim { scope: Scope::Only(_), .. } => self.probes.paid(cost, now),
                    Query::Claim { budget, .. } => {
                        let full = rows.len() >= budget.rows || bytes >= budget.bytes;
                        self.claimed(&rows, full, floor, now);
                    }
                    _ => {}
                }
                return rows;
            }
            (_, Found::Survey(_)) => {}
        }
        Vec::new()
    }

    fn surveyed(&mut self, survey: &Survey, now: Instant) {
        self.reading = (survey.now, now);
        let floor = survey.now - LAG;
        let mut surprise = false;
        if let Some(first) = survey.first_claimable {
            self.cursor = Position { seq: first.seq - 1, ..first };
            surprise = !self.backlog && !self.plain.is_expecting();
            if !self.plain.is_expecting() || first.due < floor {
                self.plain.look_now(now);
            }
        } else {
            (self.cursor, self.backlog) = (Position { due: floor, seq: 0 }, false);
        }
        match survey.latest_keyed.filter(|due| *due > self.keyed_since) {
            Some(due) if !self.keyed.is_expecting() => {
                surprise |= due > self.latest_keyed.max(floor);
                self.latest_keyed = due;
                self.keyed.look_now(now);
            }
            Some(_) => {}
            None => self.keyed_since = floor,
        }
        self.last_surprise = surprise.then_some(now).or(self.last_surprise);
        if let Some(surprise) = self.last_surprise {
            self.survey_by(now + ((now - surprise) / 8).max(BRISK));
        }
    }

    fn claimed(&mut self, rows: &[Claimed], full: bool, floor: i64, now: Instant) {
        self.plain.found(rows.len(), now);
        // A short batch of old rows may only mean that another relay was at the same place.
        let last = rows.last().map(|row| row.position).filter(|last| full || last.due < floor);
        self.backlog = full;
        self.cursor = last.unwrap_or(Position { due: floor, seq: 0 });
        if last.is_some() {
            self.plain.look_now(now);
        }
    }
}
