//! Drives a relay's engine on a clock that jumps, against the real database and a broker that
//! answers at once.

use std::time::Duration;

use tokio::time::Instant;

use crate::broker::verdict::Verdict;
use crate::claims::clock::Clock;
use crate::claims::{Job, JobOutcome};
use crate::error::Error;
use crate::message::Message;
use crate::model::health::BrokerState;
use crate::model::worker::Worker;
use crate::publisher::ReliablePublisher;
use crate::relay::Context;
use crate::relay::engine::Engine;
use crate::relay::hook::call_hook;
use crate::relay::observer::Observer;
use crate::store::Database;
use crate::store::job::{Heartbeat, Lane, Pulse, Token};
use crate::tuning::{CERTAINLY_DEAD, IDLE_POLL, PROBE_ROUND};

/// An engine that has settled nothing for this long has found all that is due.
const QUIET: Duration = PROBE_ROUND.saturating_add(IDLE_POLL.saturating_mul(3));
/// How often it may skip ahead with nothing confirmed or dead-lettered in between.
const MOST_SKIPS: usize = 1000;

/// Relays until only parked or paused messages are left, and returns `true`; or until it is plain that that
/// will never be.
pub(super) async fn drain<DB: Database>(
    publisher: &ReliablePublisher<DB>,
    mut broker: impl FnMut(&Message) -> Verdict,
) -> Result<bool, Error> {
    let Context { store, hook, config, .. } = publisher.context();
    let (mut observer, errors) =
        (Observer::new(publisher.outlets().clone()), &publisher.outlets().database);
    let mut now = Instant::now();
    let mut engine = Engine::new(config.clone(), Token::unique(), now);
    engine.broker_changed(BrokerState::Connected, now);
    let (mut last_work, mut skips, mut last_pending) = (now, 0, u64::MAX);
    let (mut pulse, mut is_paused) = (None, false);
    while skips < MOST_SKIPS {
        let (mut clock, mut settled, mut is_busy) = (Clock::at(now), Vec::new(), false);
        if let Some(beat) = engine.claims.lease.next_heartbeat(&mut clock) {
            // This clock runs far ahead of the database's, so one real heartbeat stands for all.
            if pulse.is_none() {
                let first = store
                    .heartbeat(
                        Heartbeat { lease: CERTAINLY_DEAD, ..beat },
                        Lane::OUTGOING,
                        &Worker::starting(),
                    )
                    .await?;
                engine.obey(true, &first.settings);
                is_paused = !first.settings.paused.is_empty();
                pulse = Some(Pulse { joined: false, ..first });
            }
            engine.claims.heard_heartbeat(pulse.as_ref(), now);
        }
        let token = engine.claims.lease.token();
        while let Some(outgoing) = engine.next_send(&mut clock) {
            engine.verdict(outgoing.seq, broker(&outgoing.message), now);
        }
        if let Some((batch, hook)) = engine.next_for_hook(true, &mut clock).zip(hook.as_deref()) {
            let outcome = call_hook(store, hook, &batch, token, errors).await;
            observer.hook_finished(&outcome);
            settled = engine.hook_finished(outcome.fates);
            (is_busy, last_work) = (true, now);
        }
        if let Some(job) = engine.next_job(true, &mut clock) {
            let outcome = match &*job {
                Job::Query(query) => {
                    JobOutcome::Answered(store.answer(query, Lane::OUTGOING, token).await?)
                }
                Job::Settle(batch) => {
                    let mut unsettled = store.settle(batch, token).await;
                    unsettled.error.take().map_or(Ok(()), Err)?;
                    last_work = now;
                    JobOutcome::Settled(Box::new(unsettled))
                }
            };
            settled.extend(engine.finished(outcome, now));
            is_busy = true;
        }
        observer.settled(&settled, engine.claims.window.len());
        observer.progress(&mut engine, &clock);
        publisher.board().post(&settled);
        now += if is_busy { Duration::from_millis(1) } else { IDLE_POLL };
        if !is_busy && now - last_work > QUIET {
            let stats = store.stats().await?;
            let left_for_others = if config.has_hook { 0 } else { stats.awaiting_hook };
            let is_stuck_on_a_pause = is_paused && stats.pending == last_pending;
            if stats.pending <= stats.parked + left_for_others || is_stuck_on_a_pause {
                break;
            }
            skips = if stats.pending < last_pending { 0 } else { skips + 1 };
            (last_work, last_pending) = (now, stats.pending);
            store.skip_waits().await?;
        }
    }
    store.leave(engine.claims.lease.worker()).await?;
    Ok(skips < MOST_SKIPS)
}
