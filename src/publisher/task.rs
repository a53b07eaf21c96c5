//! A publisher's background task: the relay, and the group commit that feeds it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use super::group_commit::{Committed, Committer, Group, Request, Unstored};
use crate::claims::clock::Clock;
use crate::error::Error;
use crate::relay::Context;
use crate::relay::driver::Driver;
use crate::relay::engine::Engine;
use crate::relay::observer::{Observer, Running};
use crate::store::Database;
use crate::store::new_row::NewRow;
use crate::telemetry::gauges::keep_gauges_current;
use crate::tuning::IDLE_POLL;
use crate::util::task::{Alarm, Deadlines, Stop, joined};
use crate::util::text;

/// What a relay left undone.
#[derive(Clone, Copy, Default)]
pub(super) struct Stopped {
    pub(super) unconfirmed: usize,
    pub(super) unsettled: usize,
}

pub(super) struct Task<DB: Database> {
    pub(super) context: Arc<Context<DB>>,
    pub(super) committer: Arc<Committer<DB>>,
    pub(super) requests: mpsc::UnboundedReceiver<Request>,
    pub(super) stop: Stop,
}

impl<DB: Database> Task<DB> {
    /// Relays, and keeps the gauges current, until told to stop.
    pub(super) async fn run(self, running: Running) -> Stopped {
        let (outlets, store) = (&running.outlets, self.context.store.clone());
        let own_gauges = || outlets.meter.relay(&outlets.health());
        tokio::select! {
            stopped = self.supervise(Observer::new(outlets.clone())) => stopped,
            never = keep_gauges_current(own_gauges, &outlets.meter, || store.stats()) => never,
        }
    }

    /// A panic is logged and counted, and the relay starts afresh. The claims that it held are
    /// freed like those of any relay that died.
    async fn supervise(mut self, mut observer: Observer) -> Stopped {
        let stopped = loop {
            match AssertUnwindSafe(self.relay(&mut observer)).catch_unwind().await {
                Ok(stopped) => break stopped,
                Err(panic) => observer.panicked(&text::panic_message(&*panic)),
            }
            tokio::time::sleep(IDLE_POLL).await;
        };
        while let Ok(request) = self.requests.try_recv() {
            let _ = request.caller.reply.send(Err(Unstored::certainly(Error::ShutDown)));
        }
        stopped
    }

    async fn relay(&mut self, observer: &mut Observer) -> Stopped {
        let mut driver = Driver::new(self.context.clone(), observer);
        let (mut group_commit, mut commits_apart) = (JoinSet::new(), JoinSet::new());
        let (mut alarm, mut unconfirmed) = (Alarm::new(), 0);
        // After a panic, a shutdown may be under way already.
        let mut deadlines = self.heed_stop(&mut driver.engine);
        loop {
            let mut clock = Clock::at(Instant::now());
            if let Some(deadlines) = deadlines {
                if clock.reached(deadlines.work) {
                    unconfirmed += driver.engine.give_up();
                }
                // Calls that were waiting when the shutdown began are still stored.
                let has_stored_all =
                    self.requests.is_empty() && group_commit.is_empty() && commits_apart.is_empty();
                if has_stored_all && driver.engine.is_finished()
                    || clock.reached(deadlines.database)
                {
                    let unsettled = driver.engine.claims.window.len();
                    driver.close(deadlines).await;
                    return Stopped { unconfirmed, unsettled };
                }
            }
            driver.act(self.committer.board.is_awaited(), &mut clock);
            let may_commit = group_commit.is_empty() && driver.engine.is_ready_to_store(&mut clock);
            tokio::select! {
                settled = driver.next() => self.committer.board.post(&settled),
                Some(first) = self.requests.recv(), if may_commit => {
                    let (group, committer) = (self.gather(first, &mut driver.engine), self.committer.clone());
                    let token = driver.engine.claims.lease.token();
                    group_commit.spawn(async move { committer.commit(group, token).await }.in_current_span());
                }
                committed = joined(&mut group_commit) => {
                    let Committed { admitted, may_have_left_claims, apart } = committed;
                    driver.engine.born(admitted);
                    if may_have_left_claims {
                        driver.engine.claims.lost_an_answer();
                    }
                    for request in apart {
                        let committer = self.committer.clone();
                        commits_apart.spawn(async move { committer.commit_apart(request).await }.in_current_span());
                    }
                }
                () = joined(&mut commits_apart) => {}
                Ok(()) = self.stop.changed() => deadlines = self.heed_stop(&mut driver.engine),
                () = alarm.by(clock.wake) => {}
            }
        }
    }

    fn heed_stop(&mut self, engine: &mut Engine) -> Option<Deadlines> {
        let deadlines = Deadlines::of(&mut self.stop)?;
        self.requests.close();
        engine.stop();
        Some(deadlines)
    }

    /// Puts `first` together with every other call that is waiting.
    fn gather(&mut self, first: Request, engine: &mut Engine) -> Group {
        let (mut group, now) = (Group::default(), Instant::now());
        let others = std::iter::from_fn(|| self.requests.try_recv().ok());
        for Request { messages, caller } in std::iter::once(first).chain(others) {
            group.callers.push((caller, messages.len()));
            let row = |checked| NewRow { claimed: engine.admit(&checked, now), checked };
            group.rows.extend(messages.into_iter().map(row));
        }
        group
    }
}
