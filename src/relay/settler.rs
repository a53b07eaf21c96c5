//! The relay's decisions about settling and renewing, one batch at a time.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::clock::{Clock, Pause, TICK};
use super::engine::Engine;
use super::window::Stage;
use crate::message::Message;
use crate::model::failure::History;
use crate::model::policy::RetryPolicy;
use crate::store::settle::{Unsettled, Write};

/// The least time between small batches that nobody is waiting for. Each costs a commit.
const SPACING: Duration = Duration::from_millis(50);
/// So many rows are worth a commit of their own.
const GOOD_BATCH: usize = 256;
/// How long to leave a row that an open transaction has locked.
const BUSY_PAUSE: Duration = Duration::from_millis(250);

pub(crate) type Batch = Arc<Vec<(i64, Write)>>;

pub(super) struct Settler {
    /// The batch on its way, and when it set out.
    writing: Option<(Batch, Instant)>,
    next_batch: Instant,
    next_renewal: Instant,
    busy: Vec<i64>,
    retry_busy: Instant,
    pause: Pause,
}

impl Settler {
    pub(super) fn new(now: Instant) -> Self {
        let (busy, pause) = Default::default();
        Self { writing: None, next_batch: now, next_renewal: now, busy, retry_busy: now, pause }
    }
}

/// A write that the database has committed.
pub(crate) struct Settled {
    pub(crate) seq: i64,
    pub(crate) message: Arc<Message>,
    pub(crate) write: Write,
    /// The failed attempts before the one that `write` records.
    pub(crate) attempts: u32,
    pub(crate) history: History,
    pub(crate) hook_failures: u32,
}

impl Engine {
    /// `awaited` says that somebody is waiting on a receipt.
    pub(crate) fn next_batch(&mut self, awaited: bool, clock: &mut Clock) -> Option<Batch> {
        let settler = &mut self.settler;
        if settler.writing.is_some() || self.window.len() == 0 || !settler.pause.is_over(clock) {
            return None;
        }
        if !settler.busy.is_empty() && clock.reached(settler.retry_busy) {
            self.window.done().append(&mut settler.busy);
        }
        let mut batch = Vec::new();
        let lease = self.settings.lease;
        if clock.reached(settler.next_renewal) {
            settler.next_renewal = clock.now + lease / 8;
            let soon = clock.now + lease * 3 / 4;
            for (seq, entry) in self.window.entries() {
                // A confirmed row may yet wait a long time for the hook.
                let wanted = match &entry.stage {
                    Stage::Done(write) => matches!(write, Write::Delete(_)),
                    Stage::Behind | Stage::Ready | Stage::InFlight(_) => true,
                };
                if wanted && entry.lease_until.is_some_and(|until| until < soon) {
                    batch.push((seq, Write::Renew));
                }
            }
        }
        let (room, limit, done) =
            (self.window.room(), self.window.limit(), self.window.done().len());
        let crowded = done >= limit.rows / 4 || room.bytes < limit.bytes / 4;
        // A key's next run cannot be claimed until its last has been settled.
        let stalled = self.in_flight == 0 && self.window.has_runs();
        // The end of a backlog: no more is coming to share the commit.
        let last = done >= GOOD_BATCH && done == self.window.len() && self.asking.is_none();
        let urgent = awaited || crowded || stalled || last || self.stopping;
        if batch.is_empty() && (done == 0 || !urgent && !clock.reached(settler.next_batch)) {
            return None;
        }
        for seq in std::mem::take(self.window.done()) {
            if let Some(Stage::Done(write)) = self.window.get(seq).map(|entry| &entry.stage) {
                batch.push((seq, write.clone()));
            }
        }
        batch.sort_by_key(|(seq, _)| *seq);
        let batch = Arc::new(batch);
        settler.next_batch = clock.now + SPACING;
        settler.writing = Some((batch.clone(), clock.now));
        Some(batch)
    }

    /// The outcome of the last batch, or `None` if it failed. Then it is the writes that are
    /// tried again, not the sends.
    pub(crate) fn written(&mut self, outcome: Option<&Unsettled>, now: Instant) -> Vec<Settled> {
        let Some((batch, began)) = self.settler.writing.take() else { return Vec::new() };
        let Some(unsettled) = outcome else {
            self.settler.pause.failed(now);
            self.settler.next_renewal = now;
            let writes = batch.iter().filter(|(_, write)| !matches!(write, Write::Renew));
            self.window.done().extend(writes.map(|(seq, _)| *seq));
            return Vec::new();
        };
        self.settler.pause = Pause::default();
        let mut settled = Vec::with_capacity(batch.len());
        for (seq, write) in Arc::unwrap_or_clone(batch) {
            let Some(entry) = self.window.get(seq) else { continue };
            let (lost, busy) = (unsettled.lost.contains(&seq), unsettled.busy.contains(&seq));
            if matches!(write, Write::Renew) {
                if !busy {
                    entry.lease_until = (!lost).then(|| began + self.settings.lease);
                }
            } else if busy {
                self.settler.busy.push(seq);
                self.settler.retry_busy = now + BUSY_PAUSE;
            } else if unsettled.refused.contains(&seq) {
                // The wide jitter parts a message on which the hook hangs from those in its batch.
                let backoff =
                    RetryPolicy::exponential(TICK * 4, Duration::from_secs(60)).with_jitter(0.9);
                let after = backoff.delay(entry.hook_failures.saturating_add(1), &mut self.random);
                self.window.write(seq, Write::Defer(after));
            } else {
                if !lost {
                    let (attempts, hook_failures) = (entry.attempts, entry.hook_failures);
                    let (message, history) =
                        (entry.message.clone(), std::mem::take(&mut entry.history));
                    self.look_again(&write, now);
                    settled.push(Settled { seq, message, write, attempts, history, hook_failures });
                }
                self.let_go(seq, now);
            }
        }
        settled
    }

    fn look_again(&mut self, write: &Write, now: Instant) {
        if let Write::Retry(after, _) | Write::Defer(after) = write {
            self.seeker.survey_by(now + *after);
        }
    }

    fn let_go(&mut self, seq: i64, now: Instant) {
        // A claim that crossed with the write may have left the row ours again.
        if self.window.get(seq).is_some_and(|entry| std::mem::take(&mut entry.reclaimed)) {
            return self.window.write(seq, Write::Release);
        }
        let Some((entry, next_key)) = self.window.remove(seq) else { return };
        if self.asking.is_some() && !entry.is_leased(now) {
            self.settled_late.insert(seq);
        }
        if let Some(key) = next_key {
            self.seeker.keys.suggest(key);
        }
    }
}
