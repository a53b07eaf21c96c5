//! Carries out the engine's decisions. Inserting, claiming, sending and settling all overlap.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::bell::Rung;
use super::clock::Clock;
use super::engine::Engine;
use super::intake::{Committed, Group, Request};
use super::observer::{Lane, Observer};
use super::{Context, Controls, Stopped};
use crate::broker::link::Link;
use crate::broker::verdict::{Report, Verdict};
use crate::error::Error;
use crate::store::Database;
use crate::store::claim::Found;
use crate::store::insert::NewRow;
use crate::store::prune;
use crate::store::settle::Unsettled;
use crate::telemetry::log::Topic;
use crate::telemetry::meter;

/// The end of one piece of database work.
enum Finished {
    Seek(Result<Found, Error>),
    Settle(Result<Unsettled, Error>),
    Commit(Committed, Instant),
    CommitApart,
    Prune(Result<bool, Error>),
}

/// When a shutdown stops waiting for the broker, and when for the database too.
#[derive(Clone, Copy)]
struct Deadlines {
    broker: Instant,
    database: Instant,
}

pub(super) struct Driver<'a, DB: Database> {
    context: Arc<Context<DB>>,
    controls: &'a mut Controls,
    observer: &'a mut Observer,
    engine: Engine,
    link: Link,
    tasks: JoinSet<Finished>,
    bell: watch::Receiver<Rung>,
    heard: Rung,
    committing: bool,
    /// `None` while pruning.
    next_prune: Option<Instant>,
    deadlines: Option<Deadlines>,
    unconfirmed: usize,
}

impl<'a, DB: Database> Driver<'a, DB> {
    pub(super) fn new(
        context: Arc<Context<DB>>,
        controls: &'a mut Controls,
        observer: &'a mut Observer,
    ) -> Self {
        let (settings, now, bell) = (&context.settings, Instant::now(), context.bell.listen());
        let heard = *bell.borrow();
        Self {
            engine: Engine::new(settings.clone(), now, SystemTime::now(), fastrand::u64(..)),
            link: Link::new(
                context.broker.clone(),
                context.topology.clone(),
                settings.confirm_timeout,
            ),
            tasks: JoinSet::new(),
            committing: false,
            next_prune: Some(now),
            deadlines: None,
            unconfirmed: 0,
            context,
            controls,
            observer,
            bell,
            heard,
        }
    }

    pub(super) async fn run(mut self) -> Stopped {
        // After a restart, a shutdown may be under way already.
        self.stop();
        let mut alarm = std::pin::pin!(sleep_until(Instant::now()));
        loop {
            let mut clock = Clock::at(Instant::now());
            if let Some(deadlines) = self.deadlines {
                if clock.reached(deadlines.broker) {
                    self.unconfirmed += self.engine.give_up();
                }
                if self.is_finished() || clock.reached(deadlines.database) {
                    return self.close(deadlines).await;
                }
            }
            self.act(&mut clock);
            let may_commit = !self.committing && self.engine.is_ready_to_store(&mut clock);
            // Moving a timer later costs more than waking once for nothing.
            if alarm.is_elapsed() || clock.wake < alarm.deadline() {
                alarm.as_mut().reset(clock.wake);
            }
            tokio::select! {
                reports = poll_fn(|cx| self.link.poll(cx)) => self.heard_broker(reports),
                Some(finished) = self.tasks.join_next() => match finished {
                    Ok(finished) => self.finished(finished),
                    Err(error) => std::panic::resume_unwind(
                        error.try_into_panic().unwrap_or_else(|_| Box::new("the runtime is ending")),
                    ),
                },
                Some(request) = self.controls.requests.recv(), if may_commit => {
                    self.commit(request);
                }
                Ok(()) = self.bell.changed() => self.heard_bell(),
                Ok(()) = self.controls.stop.changed() => self.stop(),
                () = &mut alarm => {}
            }
        }
    }

    fn stop(&mut self) {
        let now = Instant::now();
        let Some(database) = *self.controls.stop.borrow_and_update() else { return };
        let for_settling =
            (database.saturating_duration_since(now) / 3).min(Duration::from_secs(2));
        self.deadlines = Some(Deadlines { broker: database - for_settling, database });
        self.controls.requests.close();
        self.engine.stop();
    }

    /// Calls that were waiting when the shutdown began are still stored.
    fn is_finished(&self) -> bool {
        let pruning = usize::from(self.next_prune.is_none());
        self.engine.is_finished()
            && self.controls.requests.is_empty()
            && self.tasks.len() == pruning
    }

    async fn close(self, deadlines: Deadlines) -> Stopped {
        let stopped = Stopped { unconfirmed: self.unconfirmed, unsettled: self.engine.claimed() };
        let _ = timeout_at(deadlines.broker, self.link.close()).await;
        stopped
    }

    fn spawn<F>(&mut self, work: impl FnOnce(Arc<Context<DB>>) -> F)
    where
        F: Future<Output = Finished> + Send + 'static,
    {
        self.tasks.spawn(tracing::Instrument::in_current_span(work(self.context.clone())));
    }

    fn act(&mut self, clock: &mut Clock) {
        if let Some(query) = self.engine.next_query(clock) {
            self.spawn(|cx| async move { Finished::Seek(cx.store.seek(&query, cx.stamp).await) });
        }
        while let Some(outgoing) = self.engine.next_send(clock) {
            self.link.send(outgoing, clock.now);
        }
        if let Some(batch) = self.engine.next_batch(self.observer.board.is_awaited(), clock) {
            self.spawn(|cx| async move {
                Finished::Settle(cx.store.settle(&batch, cx.stamp, cx.hook.as_deref()).await)
            });
        }
        if self.deadlines.is_none() && self.next_prune.take_if(|at| clock.reached(*at)).is_some() {
            self.spawn(|cx| async move { Finished::Prune(cx.store.prune(prune::OUTBOX).await) });
        }
        if let Some(complaint) = self.engine.complaint.take() {
            self.observer.log.warn(Topic::Handler, format_args!("the failure handler {complaint}"));
        }
        self.observer.progress(self.engine.claimed(), self.engine.held_back());
    }

    /// Commits `first` together with every other call that is waiting.
    fn commit(&mut self, first: Request) {
        let mut group = Group::default();
        let others = std::iter::from_fn(|| self.controls.requests.try_recv().ok());
        for Request { messages, caller } in std::iter::once(first).chain(others) {
            group.callers.push((caller, messages.len()));
            let row = |checked| NewRow { claimed: self.engine.admit(&checked), checked };
            group.rows.extend(messages.into_iter().map(row));
        }
        self.committing = true;
        let began = Instant::now();
        self.spawn(|cx| async move { Finished::Commit(cx.commit(group).await, began) });
    }

    fn heard_bell(&mut self) {
        let rung = *self.bell.borrow_and_update();
        let (plain, keyed) = (rung.plain - self.heard.plain, rung.keyed - self.heard.keyed);
        self.heard = rung;
        self.engine.announce(plain, keyed, Instant::now());
    }

    fn heard_broker(&mut self, reports: Vec<Report>) {
        let now = Instant::now();
        let mut times = Vec::new();
        for report in reports {
            match report {
                Report::VirtualHost(_) | Report::Undeclared(_) => {}
                Report::Took(time) => times.push(time),
                Report::Verdict(seq, verdict) => {
                    if verdict == Verdict::Overdue {
                        self.observer
                            .log
                            .warn(Topic::Overdue, "a confirm is overdue; sending again");
                    }
                    self.engine.verdict(seq, verdict, now);
                }
                Report::State(state) => {
                    self.observer.broker(&state);
                    self.engine.broker_changed(state, now);
                }
                Report::Disconnected(why) => {
                    self.observer
                        .log
                        .warn(Topic::Disconnected, format_args!("lost the broker: {why}"));
                }
            }
        }
        self.observer.outlets.meter.time(meter::CONFIRM_TIME, times);
    }

    fn finished(&mut self, finished: Finished) {
        let now = Instant::now();
        match finished {
            Finished::Seek(found) => {
                self.engine.answered(self.observer.database(Lane::Seek, found), now);
            }
            Finished::Settle(outcome) => settled(&mut self.engine, self.observer, outcome, now),
            Finished::Commit(Committed { admitted, apart }, began) => {
                self.committing = false;
                self.engine.born(admitted, began, now);
                for request in apart {
                    self.spawn(|cx| async move {
                        cx.commit_apart(request).await;
                        Finished::CommitApart
                    });
                }
            }
            Finished::CommitApart => {}
            Finished::Prune(more) => {
                let more = self.observer.database(Lane::Prune, more);
                self.next_prune = Some(now + prune::rest(more));
            }
        }
    }
}

/// Tells the engine, and then everyone else, how a batch was settled.
pub(super) fn settled(
    engine: &mut Engine,
    observer: &mut Observer,
    outcome: Result<Unsettled, Error>,
    now: Instant,
) {
    let (outcome, error) = match outcome {
        Ok(mut unsettled) => {
            let error = unsettled.error.take();
            (Some(unsettled), error)
        }
        Err(error) => (None, Some(error)),
    };
    observer.database(Lane::Settle, error.map_or(Ok(()), Err));
    if let Some(Unsettled { hook_error: Some(why), refused, .. }) = &outcome {
        observer.hook_failed(why.clone(), refused.iter().copied());
    }
    let settled = engine.written(outcome.as_ref(), now);
    observer.progress(engine.claimed(), engine.held_back());
    observer.settled(&settled);
}
