//! Keeps the gauges current.

use tokio::time::{Instant, sleep};

use super::log::Throttle;
use super::meter::Meter;
use crate::error::Error;
use crate::model::stats::Stats;
use crate::tuning::{HEARTBEAT, HOUSEKEEPING, REST_FACTOR};

/// Sets a worker's own gauges every second, and those of the tables as often as counting allows.
/// Without the feature `metrics`, it does nothing.
pub(crate) async fn keep_gauges_current<F: Future<Output = Result<Stats, Error>>>(
    set_own: impl Fn(),
    meter: &Meter,
    count: impl Fn() -> F,
) -> ! {
    if !cfg!(feature = "metrics") {
        std::future::pending::<()>().await;
    }
    let own = async {
        loop {
            set_own();
            sleep(HEARTBEAT).await;
        }
    };
    let tables = async {
        let log = Throttle::default();
        loop {
            let began = Instant::now();
            if meter.has_recorder() {
                match count().await {
                    Ok(stats) => meter.table(&stats),
                    Err(error) => drop(log.database("count the outbox for its gauges", &error)),
                }
            }
            sleep((began.elapsed() * REST_FACTOR).max(HOUSEKEEPING)).await;
        }
    };
    tokio::select! {
        never = own => never,
        never = tables => never,
    }
}
