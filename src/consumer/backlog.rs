//! Estimates how much waits for a consumer's handlers, and asks the database only when that may be
//! too much.

use crate::store::job::{Budget, Lane};
use crate::store::{Database, Store};
use crate::tuning::{BACKLOG_BYTES, BACKLOG_ROWS};

pub(super) struct Backlog {
    /// The last count, and what has been stored since.
    at_most: Budget,
    /// When the earliest row of the last count arrived. Counting from there passes no dead index entries.
    since: i64,
}

impl Backlog {
    /// Earlier readers may have left any number of rows.
    pub(super) fn unknown() -> Self {
        Self { at_most: Budget { rows: BACKLOG_ROWS, bytes: 0 }, since: 0 }
    }

    pub(super) fn add(&mut self, rows: usize, bytes: usize) {
        self.at_most = Budget { rows: self.at_most.rows + rows, bytes: self.at_most.bytes + bytes };
    }

    /// Whether it may be at least this many quarters of its limit.
    fn may_reach(&self, quarters: usize) -> bool {
        self.at_most.rows >= BACKLOG_ROWS / 4 * quarters
            || self.at_most.bytes >= BACKLOG_BYTES / 4 * quarters
    }

    /// If the database does not answer, the estimate stands. Other uses report the error.
    async fn count<DB: Database>(&mut self, store: &Store<DB>, lane: Lane) {
        if let Ok((counted, earliest)) = store.backlog(lane, self.since, BACKLOG_ROWS).await {
            (self.at_most, self.since) = (counted, earliest.unwrap_or(0));
        }
    }

    pub(super) async fn is_full<DB: Database>(&mut self, store: &Store<DB>, lane: Lane) -> bool {
        if self.may_reach(4) {
            self.count(store, lane).await;
        }
        self.may_reach(4)
    }

    /// Whether there is room for enough to make resuming worth it.
    pub(super) async fn has_shrunk<DB: Database>(&mut self, store: &Store<DB>, lane: Lane) -> bool {
        self.count(store, lane).await;
        !self.may_reach(3)
    }
}
