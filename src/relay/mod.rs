//! The background task that claims, sends and settles.

pub(crate) mod bell;
mod clock;
mod doubts;
mod driver;
mod engine;
mod holds;
pub(crate) mod intake;
mod key_search;
mod lookout;
pub(crate) mod observer;
pub(crate) mod receipt;
#[cfg(feature = "testing")]
pub(crate) mod rehearsal;
mod seeker;
mod settler;
#[cfg(test)]
mod simulation;
mod window;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc;

use crate::broker::Broker;
use crate::model::policy::Rules;
use crate::store::claim::Budget;
use crate::store::insert::Stamp;
use crate::store::settle::Hook;
use crate::store::{Database, Store};
use crate::telemetry::log::Throttle;
use crate::telemetry::meter::keep_reading;
use crate::topology::Topology;
use crate::util::task::Stop;
use bell::Bell;
use driver::Driver;
use observer::{Observer, Running};
use receipt::Board;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) window: Budget,
    pub(crate) lease: Duration,
    pub(crate) confirm_timeout: Duration,
    pub(crate) rules: Rules,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            window: Budget { rows: 4096, bytes: 32 << 20 },
            lease: Duration::from_secs(10),
            confirm_timeout: Duration::from_secs(20),
            rules: Rules::default(),
        }
    }
}

/// What a relay's tasks share.
pub(crate) struct Context<DB: Database> {
    pub(crate) store: Arc<Store<DB>>,
    pub(crate) broker: Broker,
    pub(crate) topology: Arc<Topology>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) stamp: Stamp,
    pub(crate) keep_keys: Duration,
    pub(crate) hook: Option<Box<Hook<DB>>>,
    pub(crate) bell: Arc<Bell>,
    pub(crate) board: Arc<Board>,
}

/// How the publisher steers its relay.
pub(crate) struct Controls {
    pub(crate) requests: mpsc::UnboundedReceiver<intake::Request>,
    pub(crate) stop: Stop,
}

/// What a relay left undone.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stopped {
    pub(crate) unconfirmed: usize,
    pub(crate) unsettled: usize,
}

/// Relays, and keeps the gauges current, until told to stop.
pub(crate) async fn run<DB: Database>(
    context: Arc<Context<DB>>,
    controls: Controls,
    running: Running,
) -> Stopped {
    let outlets = &running.outlets;
    let health = || async { outlets.meter.relay(&outlets.health.lock()) };
    let log = Throttle::default();
    let table = || async {
        match context.store.stats().await {
            Ok(stats) => outlets.meter.table(&stats),
            Err(error) => drop(log.database("count the outbox for its gauges", &error)),
        }
    };
    let observer = Observer::new(outlets.clone(), context.board.clone());
    tokio::select! {
        stopped = supervise(&context, controls, observer) => stopped,
        never = keep_reading(Duration::from_secs(1), health) => match never {},
        never = keep_reading(Duration::from_secs(5), table) => match never {},
    }
}

/// A panic is logged and counted, and the relay starts afresh; the claims that it held run out like
/// those of any relay that died.
async fn supervise<DB: Database>(
    context: &Arc<Context<DB>>,
    mut controls: Controls,
    mut observer: Observer,
) -> Stopped {
    let stopped = loop {
        let driver = Driver::new(context.clone(), &mut controls, &mut observer);
        match AssertUnwindSafe(driver.run()).catch_unwind().await {
            Ok(stopped) => break stopped,
            Err(panic) => observer.panicked(&crate::util::text::panic_message(&*panic)),
        }
        tokio::time::sleep(clock::TICK).await;
    };
    while let Ok(request) = controls.requests.try_recv() {
        let _ = request.caller.reply.send(Err(intake::Unstored::certainly(crate::Error::ShutDown)));
    }
    stopped
}
