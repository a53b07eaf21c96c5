//! Decides what to ask the database next.

use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use tokio::time::Instant;

use super::OwnQueries;
use super::clock::Clock;
use super::cursor::Cursor;
use super::key_queue::KeyQueue;
use super::wakeup::spacing;
use super::window::{State, Window};
use crate::store::job::{Answer, Budget, Claimed, Peek, Position, Query, Range, Write};
use crate::store::notify::Arrivals;
use crate::tuning::{BATCH_BYTES, BUSY_POLL, CLAIM_SPACING, COMMIT_LAG, IDLE_POLL, LONGEST_REST};
use crate::util::backoff::{Backoff, Pacer};
use crate::util::millis;

/// The sources of work, which take turns: the peek, two cursors, the keys, and the worker's own.
const SOURCES: usize = 5;

pub(crate) struct Poller {
    /// One for each [`Range`].
    cursors: [Cursor; 2],
    pub(super) keys: KeyQueue,
    /// The source whose turn it is.
    turn: usize,
    last_peek: Option<Instant>,
    next_peek: Option<Instant>,
    next_full_scan: Option<Instant>,
    full_scans: Pacer,
    /// When a peek last found a row that nobody had announced.
    last_surprise: Option<Instant>,
    latest_keyed: i64,
    last_asked: Option<Instant>,
    average_size: usize,
    backoff: Backoff,
    /// The kind of query that failed last.
    failing: Option<Discriminant<Query>>,
}

impl Poller {
    pub(super) fn new() -> Self {
        Self {
            cursors: [Range::Immediate, Range::Timed].map(Cursor::new),
            keys: KeyQueue::default(),
            turn: 0,
            last_peek: None,
            next_peek: None,
            next_full_scan: None,
            full_scans: Pacer::default(),
            last_surprise: None,
            latest_keyed: 0,
            last_asked: None,
            average_size: 0,
            backoff: Backoff::default(),
            failing: None,
        }
    }

    /// Whether rows with no ordering key are waiting in the table.
    pub(crate) fn has_backlog(&self) -> bool {
        self.cursors.iter().any(|cursor| cursor.has_backlog)
    }

    /// This process is about to commit these rows.
    pub(crate) fn announce(&mut self, arrivals: Arrivals, now: Instant) {
        self.cursors[Range::Immediate as usize].wakeup.announce(arrivals.unkeyed, now);
        self.keys.wakeup.announce(arrivals.keyed, now);
    }

    /// This process has committed these rows.
    pub(crate) fn look_for(&mut self, arrivals: Arrivals, now: Instant) {
        if arrivals.unkeyed > 0 {
            self.cursors[Range::Immediate as usize].wakeup.look_now(now);
        }
        if arrivals.keyed > 0 {
            self.keys.wakeup.look_now(now);
        }
    }

    pub(crate) fn peek_by(&mut self, moment: Instant) {
        self.next_peek = self.next_peek.min(Some(moment));
    }

    /// There may be work behind the cursors.
    pub(crate) fn scan_now(&mut self) {
        (self.next_peek, self.next_full_scan) = (None, None);
    }

    pub(super) fn next_query(
        &mut self,
        window: &Window,
        own: &mut impl OwnQueries,
        clock: &mut Clock,
    ) -> Option<Query> {
        let (room, batch) = (window.room(), window.batch());
        if room.rows == 0 || room.bytes == 0 || !clock.reached(self.backoff.until()) {
            return None;
        }
        if !window.has_room_for_a_batch()
            && !clock.reached(self.last_asked.map(|at| at + CLAIM_SPACING))
        {
            return None;
        }
        let bytes = room.bytes.min(batch.bytes).min(BATCH_BYTES);
        // Rows beyond the bytes would be locked for nothing. After each failure, ask for half.
        let rows = room.rows.min(batch.rows).min(bytes / self.average_size.max(1) + 1);
        let budget =
            Budget { rows: rows.checked_shr(self.backoff.failures()).unwrap_or(0).max(1), bytes };
        let first = self.turn;
        let query = (first..first + SOURCES).find_map(|source| {
            self.turn = (source + 1) % SOURCES;
            match source % SOURCES {
                0 => self.peek(clock),
                range @ (1 | 2) => self.cursors[range - 1].next_query(budget, clock),
                3 => self.keys.next_query(window, budget, clock),
                _ => own.next_query(window, budget, clock),
            }
        })?;
        self.last_asked = Some(clock.now);
        Some(query)
    }

    fn peek(&mut self, clock: &mut Clock) -> Option<Query> {
        if !clock.reached(self.next_peek) {
            return None;
        }
        (self.last_peek, self.next_peek) = (Some(clock.now), Some(clock.now + IDLE_POLL));
        let is_full = self.next_full_scan <= Some(clock.now);
        let after = (self.cursors.each_ref().map(|cursor| cursor.after), self.keys.since);
        Some(Query::Peek { after: (!is_full).then_some(after) })
    }

    pub(super) fn failed(&mut self, query: &Query, now: Instant) {
        self.backoff.failed(now);
        self.failing = Some(discriminant(query));
        self.keys.failed(query);
        self.next_peek = None;
        if *query == (Query::Peek { after: None }) {
            // The scan itself may be what is too much for the database.
            self.next_full_scan = Some(now + LONGEST_REST);
        }
    }

    /// Learns from the answer to `query`, and puts any rows into the window. `asked_at` is what the
    /// database's clock read when the query set out.
    pub(super) fn answered(
        &mut self,
        (query, answer): (&Query, Answer),
        window: &mut Window,
        own: &mut impl OwnQueries,
        asked_at: i64,
        now: Instant,
    ) {
        // A cheap query that succeeds says nothing about a claim that asked for too much.
        if query.budget().is_some() || self.failing == Some(discriminant(query)) {
            self.backoff = Backoff::default();
        }
        own.answered(query, &answer, now);
        let cost =
            self.last_asked.map_or(Duration::ZERO, |asked| now.saturating_duration_since(asked));
        let floor = asked_at - millis::of(COMMIT_LAG);
        match (query, answer) {
            (Query::Peek { after }, Answer::Peek(peek)) => {
                if after.is_none() {
                    self.next_full_scan = Some(now + self.full_scans.rest_after(cost));
                }
                self.peeked(&peek, after.is_none(), now);
            }
            (Query::ScanKeys { .. }, Answer::Keys { keys, more }) => {
                self.keys.scanned(keys, more, cost, now)
            }
            (_, Answer::Keys { keys, more }) => self.keys.listed_recent(keys, more, floor, now),
            (Query::Fronts { keys, .. }, Answer::Fronts(fronts)) => {
                self.keys.read_fronts(keys, fronts, cost, now)
            }
            (_, Answer::Tidied { woken, unfinished }) => {
                self.keys.tidied(woken, unfinished, cost, now)
            }
            (_, Answer::Rows(rows)) => self.claimed(query, rows, window, own, floor, now),
            (_, Answer::Peek(_) | Answer::Fronts(_) | Answer::Held(_) | Answer::Expired(_)) => {}
        }
    }

    fn claimed(
        &mut self,
        query: &Query,
        mut rows: Vec<Claimed>,
        window: &mut Window,
        own: &impl OwnQueries,
        floor: i64,
        now: Instant,
    ) {
        let bytes: usize = rows.iter().map(Claimed::size).sum();
        self.average_size = bytes.checked_div(rows.len()).unwrap_or(self.average_size);
        match query {
            Query::Claim { range, .. } => {
                // Only peeks find another process's rows, so those are what must be spaced.
                if let Some((next, last)) = self.next_peek.as_mut().zip(self.last_peek) {
                    *next = (last + spacing(rows.len() as u64)).max(*next);
                }
                let failing =
                    rows.iter().filter(|row| own.is_failing(&row.message.destination)).count();
                self.cursors[*range as usize].claimed(
                    query,
                    &rows,
                    failing,
                    Position { due: floor, seq: 0 },
                    now,
                );
            }
            Query::ClaimRuns { runs, .. } => {
                let after_a_gap;
                (rows, after_a_gap) = self.keys.claimed(runs, rows);
                for row in after_a_gap {
                    window.insert_finished(row, State::Settling(Write::Release));
                }
            }
            Query::ClaimAwaitingHook { .. } => {
                rows.drain(..).for_each(|row| window.insert_finished(row, State::Confirmed));
            }
            _ => {}
        }
        rows.into_iter().for_each(|row| window.insert(row));
    }

    fn peeked(&mut self, peek: &Peek, was_full_scan: bool, now: Instant) {
        let floor = Position { due: peek.now - millis::of(COMMIT_LAG), seq: 0 };
        let [immediate, timed] = &mut self.cursors;
        let mut is_surprised = immediate.peeked(peek.first[0], floor, now);
        timed.peeked(peek.first[1], floor, now);
        match peek.latest_keyed {
            None => self.keys.since = floor.due,
            Some(latest) => {
                if was_full_scan {
                    self.keys.since = 0;
                }
                if !self.keys.wakeup.is_expecting() {
                    is_surprised |= latest > self.latest_keyed.max(floor.due);
                    self.latest_keyed = latest;
                    self.keys.wakeup.look_now(now);
                }
            }
        }
        if let Some(due) = peek.next_due {
            self.peek_by(now + millis::to_duration(due - peek.now).clamp(BUSY_POLL, IDLE_POLL));
        }
        // Another process that is enqueueing will probably go on. The longer ago that was, the less
        // often it is worth asking.
        self.last_surprise = is_surprised.then_some(now).or(self.last_surprise);
        if let Some(surprise) = self.last_surprise {
            self.peek_by(now + ((now - surprise) / 8).clamp(BUSY_POLL, IDLE_POLL));
        }
    }
}
