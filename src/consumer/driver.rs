//! Carries out a consumer's decisions, beside its reader.

use std::pin::pin;
use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::engine::{Engine, Sign};
use super::handler::{Context, Handler};
use super::intake::Permits;
use crate::broker::subscription::Ack;
use crate::claims::clock::Clock;
use crate::claims::runner::{News, Runner};
use crate::claims::split::Fate;
use crate::model::delivery::Delivery;
use crate::model::health::BrokerState;
use crate::store::Database;
use crate::store::notify::Listener;
use crate::telemetry::gauges::keep_gauges_current;
use crate::telemetry::log::Topic;
use crate::util::task::{Alarm, Deadlines, Stop, joined};

/// The end of one call of the handler.
enum Finished {
    Rows(Vec<(i64, Fate)>),
    Direct(Sign),
}

/// The driver's ends of its links to the reader.
pub(super) struct ReaderLinks {
    pub(super) arrivals: Listener,
    pub(super) direct: mpsc::Receiver<(Delivery, Ack)>,
    pub(super) permits: watch::Sender<Permits>,
    pub(super) stop: watch::Sender<bool>,
}

/// However the consumer ends, even with its runtime, health then says so.
struct Running<DB: Database>(Arc<Context<DB>>);

impl<DB: Database> Drop for Running<DB> {
    fn drop(&mut self) {
        let observer = &self.0.observer;
        let mut health = observer.health.lock();
        (health.running, health.reading, health.broker, health.in_flight) =
            (false, false, BrokerState::Closed, 0);
        observer.meter.consumer(&health);
    }
}

/// Consumes until told to stop, and returns how many handlers the shutdown cut off.
pub(super) fn run<DB: Database>(
    context: Arc<Context<DB>>,
    engine: Engine,
    reader: impl Future<Output = ()> + Send + 'static,
    links: ReaderLinks,
    stop: Stop,
) -> impl Future<Output = usize> {
    let running = Running(context.clone());
    async move {
        let observer = &running.0.observer;
        let own_gauges = || observer.meter.consumer(&observer.health());
        // A publisher's relay counts the tables already.
        let count = || async {
            if observer.events.is_some() {
                std::future::pending().await
            } else {
                context.store.stats().await
            }
        };
        tokio::select! {
            cut_off = drive(context.clone(), engine, reader, links, stop) => cut_off,
            never = keep_gauges_current(own_gauges, &observer.outbox_meter, count) => never,
        }
    }
}

async fn drive<DB: Database>(
    context: Arc<Context<DB>>,
    mut engine: Engine,
    reader: impl Future<Output = ()> + Send + 'static,
    mut links: ReaderLinks,
    mut stop: Stop,
) -> usize {
    let (observer, has_inbox) =
        (&context.observer, matches!(context.handler, Handler::WithInbox(_)));
    let (lane, errors, observed) =
        (context.config.inbox.lane, observer.database.clone(), observer.clone());
    let mut runner =
        Runner::new(context.store.clone(), lane, errors, move || observed.health().condition());
    let (mut reading, mut calls) = (JoinSet::new(), JoinSet::new());
    reading.spawn(reader.in_current_span());
    let (mut alarm, mut deadlines, mut cut_off) = (Alarm::new(), None::<Deadlines>, 0);
    loop {
        let mut clock = Clock::at(Instant::now());
        if let Some(deadlines) = deadlines {
            if clock.reached(deadlines.work) {
                calls.shutdown().await;
                cut_off += engine.give_up();
            }
            // Without the inbox, the handlers' acks need the reader's connection.
            links.stop.send_if_modified(|stop| {
                !std::mem::replace(stop, has_inbox || calls.is_empty()) && *stop
            });
            if engine.is_finished() || clock.reached(deadlines.database) {
                let _ = timeout_at(deadlines.database, pin!(joined(&mut reading))).await;
                runner.leave(&engine.claims, deadlines.database).await;
                return cut_off;
            }
        }
        let job = engine.next_job(&mut clock);
        runner.start(job, &mut engine.claims, &mut clock);
        while let Some(call) = engine.next_call(&mut clock) {
            let (context, token) = (context.clone(), engine.claims.lease.token());
            calls.spawn(
                async move { Finished::Rows(context.handle_rows(call, token).await) }
                    .in_current_span(),
            );
        }
        let is_paused = engine.is_paused();
        let permits = Permits {
            may_read: engine.may_read(clock.now),
            is_paused,
            is_paused_by_operator: engine.is_paused_by_operator,
        };
        links.permits.send_if_modified(|old| std::mem::replace(old, permits) != permits);
        let was_paused = {
            let mut health = observer.health.lock();
            health.paused_by_operator = engine.is_paused_by_operator;
            health.in_flight = engine.running();
            std::mem::replace(&mut health.paused, is_paused)
        };
        if is_paused && !was_paused {
            observer
                .log
                .warn(Topic::Paused, "nearly everything fails; trying a few messages a second");
        }
        let takes_direct = !has_inbox && engine.has_room(&mut clock);
        tokio::select! {
            finished = joined(&mut calls) => match finished {
                Finished::Rows(fates) => engine.call_finished(fates, has_inbox, Instant::now()),
                Finished::Direct(sign) => engine.ended(sign, Instant::now()),
            },
            Some((delivery, ack)) = links.direct.recv(), if takes_direct => {
                engine.started();
                let context = context.clone();
                calls.spawn(async move { Finished::Direct(context.handle_directly(delivery, ack).await) }.in_current_span());
            }
            news = runner.next() => match news {
                News::Job(outcome) => observer.settled(&engine.finished(outcome, Instant::now())),
                News::Heartbeat(pulse) => {
                    if engine.heard_heartbeat(pulse.as_ref(), Instant::now()) {
                        runner.peers_changed();
                    }
                }
            },
            arrivals = links.arrivals.next() => engine.claims.poller.look_for(arrivals, Instant::now()),
            // The reader ends early only by a panic, which this passes on.
            () = joined(&mut reading), if deadlines.is_none() => {}
            Ok(()) = stop.changed() => {
                deadlines = Deadlines::of(&mut stop);
                engine.stop();
            }
            () = alarm.by(clock.wake) => {}
        }
    }
}
