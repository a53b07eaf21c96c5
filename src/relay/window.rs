//! The messages that a relay holds, from claim to settle, and the order among those of one key.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use tokio::time::Instant;

use super::doubts::{Doubt, Suspicion};
use crate::message::Message;
use crate::model::failure::History;
use crate::store::claim::{Budget, Claimed};
use crate::store::settle::Write;

pub(super) enum Stage {
    /// Waits for the confirm of an earlier message with its ordering key.
    Behind,
    Ready,
    /// Sent; alone, if for a doubt.
    InFlight(Option<Doubt>),
    /// Waits for this to be written.
    Done(Write),
}

pub(super) struct Entry {
    pub(super) message: Arc<Message>,
    pub(super) properties_size: usize,
    pub(super) attempts: u32,
    pub(super) hook_failures: u32,
    pub(super) history: History,
    pub(super) stage: Stage,
    /// Counted from before the claim was asked for, so it ends before the database's lease does.
    /// `None` once the row is known to be someone else's.
    pub(super) lease_until: Option<Instant>,
    pub(super) suspicion: Option<Suspicion>,
    /// Whether it has been in flight when a channel closed over some other message.
    pub(super) surprised: bool,
    /// Whether a claim returned the row again while its write was on the way.
    pub(super) reclaimed: bool,
}

impl Entry {
    fn size(&self) -> usize {
        self.message.body.len() + self.properties_size
    }

    pub(super) fn is_leased(&self, now: Instant) -> bool {
        self.lease_until.is_some_and(|until| now < until)
    }
}

/// The claimed run of one ordering key. Only its front is ever `Ready` or `InFlight`, and the key
/// is not claimed again until the whole run has left the window.
#[derive(Default)]
struct Run {
    behind: VecDeque<i64>,
    entries: usize,
    /// Whether it ended early, so that the key is not worth claiming again at once.
    broken: bool,
}

pub(super) struct Window {
    limit: Budget,
    entries: HashMap<i64, Entry>,
    runs: HashMap<String, Run>,
    /// May name entries that have since moved on.
    ready: VecDeque<i64>,
    done: Vec<i64>,
    /// What the entries take, and what is promised to claims and inserts on their way.
    taken: Budget,
    behind: usize,
}

impl Window {
    pub(super) fn new(limit: Budget) -> Self {
        Self {
            limit,
            entries: HashMap::default(),
            runs: HashMap::default(),
            ready: VecDeque::new(),
            done: Vec::new(),
            taken: Budget { rows: 0, bytes: 0 },
            behind: 0,
        }
    }

    pub(super) fn limit(&self) -> Budget {
        self.limit
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn room(&self) -> Budget {
        Budget {
            rows: self.limit.rows.saturating_sub(self.taken.rows),
            bytes: self.limit.bytes.saturating_sub(self.taken.bytes),
        }
    }

    /// Whether there is room for a good batch.
    pub(super) fn is_roomy(&self) -> bool {
        let room = self.room();
        room.rows >= self.limit.rows / 4 && room.bytes >= self.limit.bytes / 4
    }

    /// Messages that wait behind a slow key must leave half the window to the others.
    pub(super) fn room_behind(&self) -> usize {
        (self.limit.rows / 2).saturating_sub(self.behind)
    }

    pub(super) fn reserve(&mut self, budget: Budget) {
        self.taken.rows += budget.rows;
        self.taken.bytes += budget.bytes;
    }

    pub(super) fn unreserve(&mut self, budget: Budget) {
        self.taken.rows -= budget.rows;
        self.taken.bytes -= budget.bytes;
    }

    pub(super) fn get(&mut self, seq: i64) -> Option<&mut Entry> {
        self.entries.get_mut(&seq)
    }

    pub(super) fn entries(&mut self) -> impl Iterator<Item = (i64, &mut Entry)> {
        self.entries.iter_mut().map(|(seq, entry)| (*seq, entry))
    }

    pub(super) fn has_run(&self, key: &str) -> bool {
        self.runs.contains_key(key)
    }

    /// The rows of one key must arrive in order, and `row` must not be in the window yet.
    pub(super) fn insert(&mut self, row: Claimed, lease_until: Instant) {
        let seq = row.position.seq;
        let mut stage = Stage::Ready;
        if let Some(key) = row.message.ordering_key() {
            let run = self.runs.entry(key.to_owned()).or_default();
            run.entries += 1;
            if run.entries > 1 {
                run.behind.push_back(seq);
                self.behind += 1;
                stage = Stage::Behind;
            }
        }
        if matches!(stage, Stage::Ready) {
            self.ready.push_back(seq);
        }
        self.reserve(Budget { rows: 1, bytes: row.size() });
        let suspicion = row.history.killed_connection().then_some(Suspicion::Connection);
        let entry = Entry {
            message: row.message,
            properties_size: row.properties_size,
            attempts: row.attempts,
            hook_failures: row.hook_failures,
            history: row.history,
            stage,
            lease_until: Some(lease_until),
            suspicion,
            surprised: false,
            reclaimed: false,
        };
        self.entries.insert(seq, entry);
    }

    pub(super) fn next_ready(&mut self) -> Option<i64> {
        self.ready.pop_front()
    }

    pub(super) fn make_ready(&mut self, seq: i64) {
        if let Some(entry) = self.entries.get_mut(&seq) {
            entry.stage = Stage::Ready;
            self.ready.push_back(seq);
        }
    }

    /// Ends the sending of a message that is not `Behind`. A confirm lets the next of its key go;
    /// anything else gives up the rest of the run.
    pub(super) fn finish(&mut self, seq: i64, write: Write) {
        let Some(entry) = self.entries.get(&seq) else { return };
        if let Some(run) = entry.message.ordering_key().and_then(|key| self.runs.get_mut(key)) {
            if !matches!(write, Write::Delete(_)) {
                run.broken = true;
                let rest = std::mem::take(&mut run.behind);
                self.behind -= rest.len();
                rest.into_iter().for_each(|seq| self.write(seq, Write::Release));
            } else if let Some(next) = run.behind.pop_front() {
                self.behind -= 1;
                self.make_ready(next);
            }
        }
        self.write(seq, write);
    }

    /// Queues a write for an entry whose place in its run is already accounted for.
    pub(super) fn write(&mut self, seq: i64, write: Write) {
        if let Some(entry) = self.entries.get_mut(&seq) {
            entry.stage = Stage::Done(write);
            self.done.push(seq);
        }
    }

    /// Gives up everything that has not been sent, or also what has no verdict yet.
    pub(super) fn release_unsent(&mut self, in_flight_too: bool) {
        let given_up = |entry: &Entry| match entry.stage {
            Stage::Ready => true,
            Stage::InFlight(_) => in_flight_too,
            Stage::Behind | Stage::Done(_) => false,
        };
        let seqs = self.entries.iter().filter(|(_, entry)| given_up(entry)).map(|(seq, _)| *seq);
        let mut seqs: Vec<i64> = seqs.collect();
        seqs.sort_unstable();
        seqs.into_iter().for_each(|seq| self.finish(seq, Write::Release));
        self.ready.clear();
    }

    pub(super) fn done(&mut self) -> &mut Vec<i64> {
        &mut self.done
    }

    /// Also returns the entry's key, if this ended its run and the key may well have more.
    pub(super) fn remove(&mut self, seq: i64) -> Option<(Entry, Option<String>)> {
        let entry = self.entries.remove(&seq)?;
        self.unreserve(Budget { rows: 1, bytes: entry.size() });
        let mut next_key = None;
        if let Some(key) = entry.message.ordering_key()
            && let Some(run) = self.runs.get_mut(key)
        {
            run.entries -= 1;
            if run.entries == 0 {
                next_key = self.runs.remove_entry(key).filter(|(_, run)| !run.broken);
            }
        }
        Some((entry, next_key.map(|(key, _)| key)))
    }

    pub(super) fn has_runs(&self) -> bool {
        !self.runs.is_empty()
    }
}
