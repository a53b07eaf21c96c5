//! Makes dead letters of rows that are past their deadlines.
//!
//! A worker checks each row just before it begins work on it. Rows that nobody is about to work on,
//! because they are retrying, scheduled, held or parked or the broker is down, are found by heartbeats.

use tokio::time::Instant;

use super::Claims;
use super::window::State;
use crate::message::Destination;
use crate::model::failure::{EXPIRED_UNHANDLED, Reason};
use crate::store::job::{Budget, Claimed, Failed, Query, Write};
use crate::tuning::BATCH_BYTES;

impl Claims {
    /// Finishes a ready row if its deadline has come, and says whether it has.
    pub(crate) fn expire_if_late(&mut self, seq: i64, now: Instant) -> bool {
        let is_late = |row: &&Claimed| row.message.has_expired(self.lease.database_time(now));
        let Some(row) = self.window.get(seq).map(|entry| &entry.row).filter(is_late) else {
            return false;
        };
        let burial = self.burial(row, now);
        self.window.finish(seq, burial);
        true
    }

    pub(super) fn next_expiry_query(&mut self) -> Option<Query> {
        let (room, batch) = (self.window.room(), self.window.batch());
        let budget = Budget { rows: room.rows.min(batch.rows), bytes: room.bytes.min(BATCH_BYTES) };
        let may_ask = budget.rows > 0 && budget.bytes > 0;
        (may_ask && std::mem::take(&mut self.has_expired)).then_some(Query::ClaimExpired { budget })
    }

    pub(super) fn claimed_expired(&mut self, rows: Vec<Claimed>, now: Instant) {
        self.has_expired = !rows.is_empty();
        for row in rows {
            let burial = self.burial(&row, now);
            self.window.insert_finished(row, burial);
        }
    }

    fn burial(&self, row: &Claimed, now: Instant) -> State {
        let (detail, destination) = match &self.queue {
            Some(queue) => (EXPIRED_UNHANDLED, Destination::new("", queue)),
            None => {
                ("its deadline passed before it was confirmed", row.message.destination.clone())
            }
        };
        let (failure, history) =
            self.failure(row, Reason::Expired, detail.to_owned(), destination.clone(), now);
        // As for any dead letter of a relay, a reroute does not change the address.
        let addressed_to = history.addressed_to().filter(|_| self.queue.is_none());
        let destination = addressed_to.cloned().unwrap_or(destination);
        State::Settling(Write::Bury(Box::new(Failed {
            attempts: failure.attempt,
            destination,
            history,
        })))
    }
}
