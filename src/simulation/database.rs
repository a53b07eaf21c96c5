//! A model of one worker's link to the database: work takes effect at one time, and its answer
//! arrives at a later one, or is lost.

use std::sync::Arc;

use super::table::Table;
use crate::claims::clock::Clock;
use crate::claims::runner::News;
use crate::claims::{Claims, Job, JobOutcome};
use crate::error::Error;
use crate::store::job::{Batch, Heartbeat, Lane, Token, Unsettled};

enum Work {
    Job(Arc<Job>, Token),
    Heartbeat(Heartbeat),
    Answered(News),
}

#[derive(Default)]
pub(super) struct Link(Vec<(i64, Work)>);

impl Link {
    /// Starts `job`, and a heartbeat if one is due.
    pub(super) fn start(
        &mut self,
        job: Option<Arc<Job>>,
        claims: &mut Claims,
        clock: &mut Clock,
        arrives: i64,
    ) {
        self.0.extend(job.map(|job| (arrives, Work::Job(job, claims.lease.token()))));
        self.0.extend(
            claims.lease.next_heartbeat(clock).map(|beat| (arrives, Work::Heartbeat(beat))),
        );
    }

    /// Runs what has arrived. While the database is down a write may still commit, with its answer lost.
    pub(super) fn step(
        &mut self,
        table: &mut Table,
        lane: Lane,
        is_up: bool,
        check: impl Fn(&Batch),
        random: &mut fastrand::Rng,
        now: i64,
    ) {
        for (at, work) in self.0.iter_mut().filter(|(at, _)| *at <= now) {
            let runs = is_up || random.u8(..4) == 0;
            let news = match work {
                Work::Answered(_) => continue,
                Work::Heartbeat(beat) => {
                    News::Heartbeat(runs.then(|| table.heartbeat(*beat, now)).filter(|_| is_up))
                }
                Work::Job(job, token) => News::Job(match &**job {
                    Job::Query(query) => {
                        let answer =
                            runs.then(|| table.answer(query, lane, *token, now)).filter(|_| is_up);
                        answer.map_or(
                            JobOutcome::QueryFailed { may_have_committed: true },
                            JobOutcome::Answered,
                        )
                    }
                    Job::Settle(batch) => {
                        check(batch);
                        let outcome =
                            runs.then(|| table.settle(batch, *token, now)).filter(|_| is_up);
                        JobOutcome::Settled(Box::new(outcome.unwrap_or_else(|| Unsettled {
                            busy: batch.iter().map(|(seq, _)| *seq).collect(),
                            error: Some(Error::TimedOut(Default::default())),
                            ..Unsettled::default()
                        })))
                    }
                }),
            };
            (*at, *work) = (now + random.i64(0..6), Work::Answered(news));
        }
    }

    /// The answers that have come back.
    pub(super) fn news(&mut self, now: i64) -> Vec<News> {
        let back =
            self.0.extract_if(.., |(at, work)| *at <= now && matches!(work, Work::Answered(_)));
        back.filter_map(|(_, work)| if let Work::Answered(news) = work { Some(news) } else { None })
            .collect()
    }
}
