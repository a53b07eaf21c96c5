//! Drives an engine on a clock that jumps, against the real database and a broker that answers at
//! once.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::Context;
use super::clock::{Clock, TICK};
use super::engine::Engine;
use super::observer::{Observer, Outlets};
use crate::broker::verdict::Verdict;
use crate::error::Error;
use crate::message::Message;
use crate::model::health::BrokerState;
use crate::store::Database;

/// An engine that has sent nothing for this long has found all that is due.
const QUIET: Duration = TICK.saturating_mul(3);
/// How often it may skip ahead with nothing confirmed or dead-lettered in between.
const MOST_SKIPS: usize = 1000;

/// Relays until only parked messages are left, and returns `true`; or until it is plain that that
/// will never be.
pub(crate) async fn drain<DB: Database>(
    context: &Context<DB>,
    outlets: &Outlets,
    mut broker: impl FnMut(&Message) -> Verdict,
) -> Result<bool, Error> {
    let Context { store, stamp, hook, settings, board, .. } = context;
    let mut observer = Observer::new(outlets.clone(), board.clone());
    let mut now = Instant::now();
    let mut engine = Engine::new(settings.clone(), now, SystemTime::now(), 0);
    engine.broker_changed(BrokerState::Connected, now);
    let (mut last_work, mut skips, mut last_pending) = (now, 0, u64::MAX);
    while skips < MOST_SKIPS {
        let (mut clock, mut busy) = (Clock::at(now), false);
        if let Some(query) = engine.next_query(&mut clock) {
            engine.answered(Some(store.seek(&query, *stamp).await?), now);
            busy = true;
        }
        while let Some(outgoing) = engine.next_send(&mut clock) {
            engine.verdict(outgoing.seq, broker(&outgoing.message), now);
        }
        if let Some(batch) = engine.next_batch(true, &mut clock) {
            let mut unsettled = store.settle(&batch, *stamp, hook.as_deref()).await?;
            unsettled.error.take().map_or(Ok(()), Err)?;
            super::driver::settled(&mut engine, &mut observer, Ok(unsettled), now);
            (busy, last_work) = (true, now);
        }
        now = if busy { now + Duration::from_millis(1) } else { clock.wake };
        if !busy && now - last_work > QUIET {
            let stats = store.stats().await?;
            if stats.pending <= stats.parked {
                return Ok(true);
            }
            skips = if stats.pending < last_pending { 0 } else { skips + 1 };
            (last_work, last_pending) = (now, stats.pending);
            store.skip_waits().await?;
        }
    }
    Ok(false)
}
