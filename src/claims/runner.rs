//! Carries out the database work of one worker's [`Claims`]: its jobs, its heartbeats, and the
//! housekeeping of its lane.

use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::clock::Clock;
use super::{Claims, Job, JobOutcome};
use crate::error::Error;
use crate::store::job::{Lane, Pulse, Token};
use crate::store::{Database, Fault, Store, fault};
use crate::telemetry::database::{DatabaseErrors, Use};
use crate::tuning::HOUSEKEEPING;
use crate::util::backoff::Pacer;
use crate::util::task::joined;

/// What a worker must pass on to its [`Claims`].
pub(crate) enum News {
    Job(JobOutcome),
    Heartbeat(Option<Pulse>),
}

enum Done {
    News(News),
    /// Whether there is more to prune, and the key at which waking goes on.
    Housekeeping(Option<(bool, Option<String>)>, Instant),
}

#[derive(Default)]
struct Housekeeping {
    is_running: bool,
    next: Option<Instant>,
    pacer: Pacer,
    wake_after: String,
    /// How many more times to reach the last key before slowing down to one page a round.
    hurried_passes: u8,
}

pub(crate) struct Runner<DB: Database> {
    store: Arc<Store<DB>>,
    lane: Lane,
    errors: DatabaseErrors,
    tasks: JoinSet<Done>,
    housekeeping: Housekeeping,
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
    pub(crate) fn new(store: Arc<Store<DB>>, lane: Lane, errors: DatabaseErrors) -> Self {
        let housekeeping = Housekeeping { hurried_passes: 1, ..Housekeeping::default() };
        Self { store, lane, errors, tasks: JoinSet::new(), housekeeping }
    }

    /// Starts `job`, and a heartbeat or housekeeping if either is due.
    pub(crate) fn start(&mut self, job: Option<Arc<Job>>, claims: &mut Claims, clock: &mut Clock) {
        let (lane, token) = (self.lane, claims.lease.token());
        if let Some(job) = job {
            self.spawn(async move |store, errors| {
                Done::News(News::Job(run_job(&store, &job, lane, token, &errors).await))
            });
        }
        if let Some(beat) = claims.lease.next_heartbeat(clock) {
            self.spawn(async move |store, errors| {
                Done::News(News::Heartbeat(
                    errors.check(Use::Heartbeat, store.heartbeat(beat, lane).await),
                ))
            });
        }
        if !self.housekeeping.is_running && clock.reached(self.housekeeping.next) {
            self.housekeeping.is_running = true;
            let (after, began) = (self.housekeeping.wake_after.clone(), clock.now);
            self.spawn(async move |store, errors| {
                Done::Housekeeping(
                    errors.check(Use::Housekeeping, keep_house(&store, lane, &after).await),
                    began,
                )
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
        let house = &mut self.housekeeping;
        house.hurried_passes = if house.wake_after.is_empty() && !house.is_running { 1 } else { 2 };
        house.next = None;
    }

    /// The next job or heartbeat to end. Dropping this future loses nothing.
    pub(crate) async fn next(&mut self) -> News {
        loop {
            match joined(&mut self.tasks).await {
                Done::News(news) => return news,
                Done::Housekeeping(outcome, began) => self.kept_house(outcome, began),
            }
        }
    }

    fn kept_house(&mut self, outcome: Option<(bool, Option<String>)>, began: Instant) {
        let (house, cost) = (&mut self.housekeeping, began.elapsed());
        let mut rest = house.pacer.rest_after(cost);
        let mut is_hurried = false;
        if let Some((more_to_prune, wake_after)) = outcome {
            house.hurried_passes = house.hurried_passes.saturating_sub(wake_after.is_none().into());
            house.wake_after = wake_after.unwrap_or_default();
            is_hurried = more_to_prune || house.hurried_passes > 0;
            // Pruning must keep up with writers that work flat out.
            rest = if more_to_prune { cost } else { rest };
        }
        house.next = Some(Instant::now() + if is_hurried { rest } else { HOUSEKEEPING });
        house.is_running = false;
    }

    /// Ends the worker's lease, which hands over whatever it has not settled.
    pub(crate) async fn leave(mut self, claims: &Claims, deadline: Instant) {
        let leave = async {
            // A heartbeat that is under way would otherwise join again.
            while self.tasks.join_next().await.is_some() {}
            self.store.leave(claims.lease.worker()).await
        };
        let _ = timeout_at(deadline, leave).await;
    }
}

async fn keep_house<DB: Database>(
    store: &Store<DB>,
    lane: Lane,
    wake_after: &str,
) -> Result<(bool, Option<String>), Error> {
    let more_to_prune = store.prune().await?;
    let wake_after = store.wake_forgotten_keys(lane, wake_after).await?;
    store.repair_sequence(&[]).await?;
    Ok((more_to_prune, wake_after))
}
