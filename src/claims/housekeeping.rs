//! What every worker does now and then: prunes, wakes forgotten ordering keys, repairs the sequence,
//! and records its activity.

use tokio::time::Instant;

use super::clock::Clock;
use crate::error::Error;
use crate::model::worker::Totals;
use crate::store::job::Lane;
use crate::store::{Database, Store};
use crate::tuning::{BACKLOG_SAMPLE, HOUSEKEEPING};
use crate::util::backoff::Pacer;

/// Decides when the next round is due.
pub(super) struct Housekeeping {
    is_running: bool,
    next: Option<Instant>,
    pacer: Pacer,
    /// The ordering key at which waking goes on.
    wake_after: String,
    /// How many more times to reach the last key before slowing down to one page a round.
    hurried_passes: u8,
    /// The worker's totals, as far as the database has them.
    recorded: Totals,
    next_record: Instant,
    next_sample: Instant,
}

/// One round: what it is to do, and then what it did.
pub(super) struct Round {
    began: Instant,
    wake_after: String,
    /// The worker's totals, and how much of them is new.
    totals: Totals,
    unrecorded: Totals,
    samples_backlog: bool,
    has_more_to_prune: bool,
    has_succeeded: bool,
}

impl Round {
    pub(super) async fn run<DB: Database>(
        &mut self,
        store: &Store<DB>,
        lane: Lane,
    ) -> Result<(), Error> {
        let has_more_to_prune = store.prune().await?;
        let wake_after = store.wake_forgotten_keys(lane, &self.wake_after).await?;
        store.repair_sequence(&[]).await?;
        store.record_activity(self.unrecorded, self.samples_backlog).await?;
        (self.has_more_to_prune, self.has_succeeded) = (has_more_to_prune, true);
        self.wake_after = wake_after.unwrap_or_default();
        Ok(())
    }
}

impl Housekeeping {
    pub(super) fn new(recorded: Totals, now: Instant) -> Self {
        Self {
            is_running: false,
            next: None,
            pacer: Pacer::default(),
            wake_after: String::new(),
            hurried_passes: 1,
            recorded,
            next_record: now + HOUSEKEEPING,
            next_sample: now,
        }
    }

    pub(super) fn unrecorded(&self, totals: Totals) -> Totals {
        totals.since(self.recorded)
    }

    pub(super) fn next_round(
        &mut self,
        totals: impl FnOnce() -> Totals,
        clock: &mut Clock,
    ) -> Option<Round> {
        if self.is_running || !clock.reached(self.next) {
            return None;
        }
        self.is_running = true;
        // Hurried rounds follow each other too closely to be worth a record each.
        let (began, records) = (clock.now, clock.now >= self.next_record);
        let samples_backlog = records && began >= self.next_sample;
        if records {
            self.next_record = began + HOUSEKEEPING;
        }
        if samples_backlog {
            self.next_sample = began + BACKLOG_SAMPLE;
        }
        let totals = if records { totals() } else { self.recorded };
        Some(Round {
            began,
            wake_after: self.wake_after.clone(),
            totals,
            unrecorded: self.unrecorded(totals),
            samples_backlog,
            has_more_to_prune: false,
            has_succeeded: false,
        })
    }

    /// Looks at every ordering key soon.
    pub(super) fn hurry(&mut self) {
        self.hurried_passes = if self.wake_after.is_empty() && !self.is_running { 1 } else { 2 };
        self.next = None;
    }

    pub(super) fn finished(&mut self, round: Round, now: Instant) {
        let cost = now - round.began;
        let paced = self.pacer.rest_after(cost);
        if round.has_succeeded {
            self.hurried_passes =
                self.hurried_passes.saturating_sub(round.wake_after.is_empty().into());
            (self.wake_after, self.recorded) = (round.wake_after, round.totals);
        }
        let rest = if round.has_more_to_prune {
            // Pruning must keep up with writers that work flat out.
            cost
        } else if round.has_succeeded && self.hurried_passes > 0 {
            paced
        } else {
            HOUSEKEEPING
        };
        (self.next, self.is_running) = (Some(now + rest), false);
    }
}
