//! Carries out the database work of one worker's [`Claims`]: its jobs, its heartbeats, and its
//! housekeeping.

use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::clock::Clock;
use super::housekeeping::{Housekeeping, Round};
use super::{Claims, Job, JobOutcome};
use crate::model::worker::{Condition, Worker};
use crate::store::job::{Lane, Pulse, Token};
use crate::store::{Database, Fault, Store, fault};
use crate::telemetry::database::{DatabaseErrors, Use};
use crate::util::task::joined;

/// What a worker must pass on to its [`Claims`].
pub(crate) enum News {
    Job(JobOutcome),
    Heartbeat(Option<Pulse>),
}

enum Done {
    News(News),
    Housekeeping(Round),
}

pub(crate) struct Runner<DB: Database> {
    store: Arc<Store<DB>>,
    lane: Lane,
    errors: DatabaseErrors,
    tasks: JoinSet<Done>,
    housekeeping: Housekeeping,
    /// What stays the same in each heartbeat's report, and where the rest comes from.
    worker: Worker,
    condition: Box<dyn Fn() -> Condition + Send + Sync>,
    file_changes: u64,
}

/// Does one job, and reports any error.
async fn run_job<DB: Database>(
    store: &Store<DB>,
    job: &Job,
    lane: Lane,
    token: Token,
    errors: &DatabaseErrors,
) -> JobOutcome {
    match job {
        Job::Settle(batch) => {
            let outcome = store.settle(batch, token).await;
            errors.note(Use::Settle, outcome.error.as_ref().or(outcome.refusal.as_ref()));
            JobOutcome::Settled(Box::new(outcome))
        }
        Job::Query(query) => {
            let answer = store.answer(query, lane, token).await;
            errors.note(Use::Poll, answer.as_ref().err());
            answer.map_or_else(
                |error| JobOutcome::QueryFailed {
                    may_have_committed: fault::<DB>(&error) == Fault::Uncertain,
                },
                JobOutcome::Answered,
            )
        }
    }
}

impl<DB: Database> Runner<DB> {
    pub(crate) fn new(
        store: Arc<Store<DB>>,
        lane: Lane,
        errors: DatabaseErrors,
        condition: impl Fn() -> Condition + Send + Sync + 'static,
    ) -> Self {
        Self {
            housekeeping: Housekeeping::new(condition().totals, Instant::now()),
            worker: Worker::starting(),
            condition: Box::new(condition),
            file_changes: store.file_changes(),
            tasks: JoinSet::new(),
            store,
            lane,
            errors,
        }
    }

    /// Starts `job`, and a heartbeat or housekeeping if either is due.
    pub(crate) fn start(&mut self, job: Option<Arc<Job>>, claims: &mut Claims, clock: &mut Clock) {
        let file_changes = self.store.file_changes();
        if std::mem::replace(&mut self.file_changes, file_changes) != file_changes {
            // Another file's rows have the same numbers as those in the window.
            claims.lost_an_answer();
        }
        let (lane, token) = (self.lane, claims.lease.token());
        if let Some(job) = job {
            self.spawn(async move |store, errors| {
                Done::News(News::Job(run_job(&store, &job, lane, token, &errors).await))
            });
        }
        if let Some(beat) = claims.lease.next_heartbeat(clock) {
            let Condition { broker, in_flight, totals } = (self.condition)();
            let last_error = self.errors.log().last_error();
            let report = Worker { broker, in_flight, totals, last_error, ..self.worker.clone() };
            self.spawn(async move |store, errors| {
                let pulse = store.heartbeat(beat, lane, &report).await;
                Done::News(News::Heartbeat(errors.check(Use::Heartbeat, pulse)))
            });
        }
        if let Some(mut round) = self.housekeeping.next_round(|| (self.condition)().totals, clock) {
            self.spawn(async move |store, errors| {
                errors.check(Use::Housekeeping, round.run(&store, lane).await);
                Done::Housekeeping(round)
            });
        }
    }

    fn spawn<F>(&mut self, work: impl FnOnce(Arc<Store<DB>>, DatabaseErrors) -> F)
    where
        F: Future<Output = Done> + Send + 'static,
    {
        self.tasks.spawn(work(self.store.clone(), self.errors.clone()).in_current_span());
    }

    /// A worker has come or gone, and may have left keys asleep anywhere.
    pub(crate) fn peers_changed(&mut self) {
        self.housekeeping.hurry();
    }

    /// The next job or heartbeat to end. Dropping this future loses nothing.
    pub(crate) async fn next(&mut self) -> News {
        loop {
            match joined(&mut self.tasks).await {
                Done::News(news) => return news,
                Done::Housekeeping(round) => self.housekeeping.finished(round, Instant::now()),
            }
        }
    }

    /// Ends the worker's lease, which hands over whatever it has not settled.
    pub(crate) async fn leave(mut self, claims: &Claims, deadline: Instant) {
        let leave = async {
            // A heartbeat that is under way would otherwise join again.
            while let Some(done) = self.tasks.join_next().await {
                if let Ok(Done::Housekeeping(round)) = done {
                    self.housekeeping.finished(round, Instant::now());
                }
            }
            self.store.leave(claims.lease.worker()).await?;
            let unrecorded = self.housekeeping.unrecorded((self.condition)().totals);
            self.store.record_activity(unrecorded, false).await
        };
        let _ = timeout_at(deadline, leave).await;
    }
}
