//! Claims, leases, ordering keys and settling, for any worker: a relay, or a consumer.
//!
//! Apart from `runner`, `housekeeping` and `split`, nothing here does I/O or reads a clock. A worker asks [`Claims`]
//! for the next database job, tells it how that went, and works on the rows in its window.

pub(crate) mod circuit_breaker;
pub(crate) mod clock;
mod cursor;
mod expiry;
mod housekeeping;
mod key_queue;
mod lease;
mod poller;
pub(crate) mod runner;
pub(crate) mod settler;
pub(crate) mod split;
mod wakeup;
pub(crate) mod window;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::message::Destination;
use crate::model::failure::{Failure, History, Reason};
use crate::store::job::{Answer, Batch, Budget, Claimed, Pulse, Query, Token, Unsettled, Write};
use crate::util::millis;
use clock::Clock;
use lease::Lease;
use poller::Poller;
use settler::Settler;
use window::{State, Window};

/// One use of the database. A worker has one under way at a time, so a claim never crosses a settle.
pub(crate) enum Job {
    Settle(Batch),
    Query(Query),
}

/// How a [`Job`] ended.
pub(crate) enum JobOutcome {
    Settled(Box<Unsettled>),
    Answered(Answer),
    /// `may_have_committed` says that only the answer may have been lost.
    QueryFailed {
        may_have_committed: bool,
    },
}

/// What the worker wants of its next job.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    pub(crate) takes_work: bool,
    pub(crate) is_stopping: bool,
    /// Whether somebody is waiting for rows to be settled.
    pub(crate) is_urgent: bool,
}

/// What a worker adds to the search for work.
pub(crate) trait OwnQueries {
    fn next_query(&mut self, _: &Window, _: Budget, _: &mut Clock) -> Option<Query> {
        None
    }

    /// Sees the answer to every query, not only to its own.
    fn answered(&mut self, _: &Query, _: &Answer, _now: Instant) {}

    /// Whether work on rows for this destination has been failing.
    fn is_failing(&self, destination: &Destination) -> bool;
}

/// A row that has left the window, with a write that the database has committed.
pub(crate) struct Settled {
    pub(crate) row: Claimed,
    pub(crate) write: Write,
}

pub(crate) struct Claims {
    pub(crate) window: Window,
    pub(crate) poller: Poller,
    pub(crate) lease: Lease,
    settler: Settler,
    /// The job that is under way, and when it set out.
    job: Option<(Arc<Job>, Instant)>,
    last_job_settled: bool,
    /// Whether rows may have this worker's token without being in its window. Only a new token frees
    /// them, and that must wait until the window is empty.
    has_orphans: bool,
    peers: i64,
    recalls: u64,
    /// The consumer's queue. A relay has none.
    queue: Option<String>,
    /// Whether rows in the table may be past their deadlines.
    has_expired: bool,
    last_query_expired: bool,
}

impl Claims {
    pub(crate) fn new(
        window: Budget,
        lease: Duration,
        token: Token,
        queue: Option<String>,
    ) -> Self {
        Self {
            window: Window::new(window),
            poller: Poller::new(),
            lease: Lease::new(token, lease),
            settler: Settler::default(),
            job: None,
            last_job_settled: false,
            has_orphans: false,
            peers: 0,
            recalls: 0,
            queue,
            has_expired: false,
            last_query_expired: false,
        }
    }

    /// Whether it holds no row and is asking for none.
    pub(crate) fn is_idle(&self) -> bool {
        self.window.is_empty() && self.job.is_none()
    }

    pub(crate) fn has_job(&self) -> bool {
        self.job.is_some()
    }

    /// Whether rows may be claimed, or be born claimed.
    pub(crate) fn may_claim(&self, now: Instant) -> bool {
        self.lease.is_valid(now) && !self.has_orphans && !self.settler.is_failing()
    }

    /// A claim or an insert may have committed though its answer was lost.
    pub(crate) fn lost_an_answer(&mut self) {
        self.has_orphans = true;
        self.window.release_unstarted();
    }

    pub(crate) fn next_job(
        &mut self,
        demand: Demand,
        own: &mut impl OwnQueries,
        clock: &mut Clock,
    ) -> Option<Arc<Job>> {
        if self.job.is_some() {
            return None;
        }
        if self.has_orphans && self.window.is_empty() && self.lease.change_token() {
            self.has_orphans = false;
            self.poller.scan_now();
        }
        // Settling and claiming take turns, so that neither starves the other.
        let job =
            [!self.last_job_settled, self.last_job_settled].into_iter().find_map(|settles| {
                match settles {
                    true => self
                        .settler
                        .next_batch(&mut self.window, demand.is_urgent, clock)
                        .map(Job::Settle),
                    false if self.may_claim(clock.now) => {
                        self.next_query(demand, own, clock).map(Job::Query)
                    }
                    false => None,
                }
            })?;
        self.last_job_settled = matches!(job, Job::Settle(_));
        if let Job::Query(query) = &job {
            self.window.reserve(query.budget().unwrap_or_default());
        }
        Some(self.job.insert((Arc::new(job), clock.now)).0.clone())
    }

    /// Expired rows and the search for work take turns too.
    fn next_query(
        &mut self,
        demand: Demand,
        own: &mut impl OwnQueries,
        clock: &mut Clock,
    ) -> Option<Query> {
        let query = [!self.last_query_expired, self.last_query_expired].into_iter().find_map(
            |expires| match expires {
                true if !demand.is_stopping => self.next_expiry_query(),
                false if demand.takes_work => self.poller.next_query(&self.window, own, clock),
                _ => None,
            },
        )?;
        self.last_query_expired = matches!(query, Query::ClaimExpired { .. });
        Some(query)
    }

    /// Learns how the job under way ended, and returns the rows that it settled as asked.
    pub(crate) fn finished(
        &mut self,
        outcome: JobOutcome,
        own: &mut impl OwnQueries,
        now: Instant,
    ) -> Vec<Settled> {
        let Some((job, began)) = self.job.take() else { return Vec::new() };
        match (&*job, outcome) {
            (Job::Settle(batch), JobOutcome::Settled(outcome)) => {
                return self.settled(batch, &outcome, now);
            }
            (Job::Settle(_), _) => unreachable!("a settle ends as settled"),
            (Job::Query(query), outcome) => {
                self.window.unreserve(query.budget().unwrap_or_default());
                if let JobOutcome::Answered(Answer::Expired(rows)) = outcome {
                    self.claimed_expired(rows, now);
                    return Vec::new();
                }
                if let JobOutcome::Answered(answer) = outcome {
                    let asked_at = self.lease.database_time(began);
                    self.poller.answered((query, answer), &mut self.window, own, asked_at, now);
                    return Vec::new();
                }
                self.poller.failed(query, now);
                if query.budget().is_some()
                    && matches!(outcome, JobOutcome::QueryFailed { may_have_committed: true })
                {
                    self.lost_an_answer();
                }
            }
        }
        Vec::new()
    }

    fn settled(&mut self, batch: &Batch, outcome: &Unsettled, now: Instant) -> Vec<Settled> {
        let mut settled = Vec::with_capacity(batch.len());
        for seq in self.settler.written(batch, outcome, &mut self.window, now) {
            let Some((row, State::Settling(write))) = self.remove(seq) else { continue };
            if let Write::Retry(after, _) = &write {
                self.poller.peek_by(now + *after);
            }
            if let Some(key) = row.message.ordering_key().filter(|_| write.is_expiry()) {
                self.poller.keys.list(key.to_owned());
            }
            if !outcome.lost.contains(&seq) && !outcome.left_for_hook.contains(&seq) {
                settled.push(Settled { row, write });
            }
        }
        settled
    }

    /// Lets go of a row that was deleted in the transaction of a hook or a handler.
    pub(crate) fn deleted(&mut self, seq: i64) -> Option<Claimed> {
        if matches!(self.window.get(seq)?.state, State::Active(_)) {
            self.window.advance_run(seq, true);
        }
        self.remove(seq).map(|(row, _)| row)
    }

    fn remove(&mut self, seq: i64) -> Option<(Claimed, State)> {
        let (entry, ended_run) = self.window.remove(seq)?;
        if let Some(run) = ended_run {
            self.poller.keys.run_ended(run);
        }
        Some((entry.row, entry.state))
    }

    /// The answer to the last heartbeat, or `None` if it failed. Says whether a worker has come or
    /// gone, which may have left work anywhere.
    pub(crate) fn heard_heartbeat(&mut self, pulse: Option<&Pulse>, now: Instant) -> bool {
        self.lease.answered(pulse, now);
        let Some(pulse) = pulse else { return false };
        self.has_expired |= pulse.has_expired;
        let is_recalled = std::mem::replace(&mut self.recalls, pulse.recalls) != pulse.recalls;
        if pulse.joined || is_recalled {
            // Its rows may have been erased; or taken over, if this worker was taken for dead.
            self.window.release_unstarted();
            self.poller.scan_now();
        }
        let peers_changed = std::mem::replace(&mut self.peers, pulse.peers) != pulse.peers;
        if peers_changed {
            self.poller.scan_now();
        }
        peers_changed
    }

    /// `row`'s next attempt, as a failure to reach `destination`, and its history with that added.
    pub(crate) fn failure(
        &self,
        row: &Claimed,
        reason: Reason,
        detail: String,
        destination: Destination,
        now: Instant,
    ) -> (Failure, History) {
        let (attempt, at) =
            (row.attempts.saturating_add(1), millis::to_time(self.lease.database_time(now)));
        let (failure, mut history) =
            (Failure { reason, detail, attempt, destination, at }, row.history.clone());
        history.push(failure.clone());
        (failure, history)
    }
}
