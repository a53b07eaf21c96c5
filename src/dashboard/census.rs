//! Counts everything for the first page. That takes time in proportion to the tables, so it happens
//! in the background, and a page never waits long for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::chart::Chart;
use crate::error::Error;
use crate::model::letter::Filter;
use crate::model::stats::{FailureGroup, Stats, Stuck};
use crate::outbox::Outbox;
use crate::store::Database;

/// How long a page waits for a new count.
const PATIENCE: Duration = Duration::from_millis(120);

pub(super) struct Census {
    pub(super) stats: Stats,
    pub(super) stuck: Stuck,
    pub(super) dead: Vec<FailureGroup>,
    pub(super) chart: Chart,
}

pub(super) struct Count {
    pub(super) census: Result<Census, String>,
    pub(super) began: Instant,
    took: Duration,
}

#[derive(Clone, Default)]
pub(super) struct Counts {
    pub(super) latest: Option<Arc<Count>>,
    pub(super) counting: bool,
    /// When the dashboard itself last changed something.
    changed: Option<Instant>,
}

impl Counts {
    /// A quick count is made for every page. A slow one gets about a tenth of the time at most.
    fn is_due(&self) -> bool {
        let is_stale = |count: &Arc<Count>| {
            count.took < PATIENCE
                || count.began.elapsed()
                    > count.took * if count.census.is_ok() { 10 } else { 1 }
                        + Duration::from_secs(3)
                || self.changed > Some(count.began)
        };
        !self.counting && self.latest.as_ref().is_none_or(is_stale)
    }
}

#[derive(Clone, Default)]
pub(super) struct Counter(watch::Sender<Counts>);

impl Counter {
    pub(super) fn changed(&self) {
        self.0.send_modify(|counts| counts.changed = Some(Instant::now()));
    }

    pub(super) async fn read<DB: Database>(&self, outbox: &Outbox<DB>) -> Counts {
        self.start_if_due(outbox);
        let _ = timeout(PATIENCE, self.0.subscribe().wait_for(|counts| !counts.counting)).await;
        self.0.borrow().clone()
    }

    pub(super) fn start_if_due<DB: Database>(&self, outbox: &Outbox<DB>) {
        let start =
            |counts: &mut Counts| counts.is_due() && !std::mem::replace(&mut counts.counting, true);
        if !self.0.send_if_modified(start) {
            return;
        }
        let (counts, outbox, began) = (self.0.clone(), outbox.clone(), Instant::now());
        tokio::spawn(async move {
            let census = Census::take(&outbox).await.map_err(crate::util::text::clean);
            let count = Arc::new(Count { census, began, took: began.elapsed() });
            counts.send_modify(|counts| (counts.latest, counts.counting) = (Some(count), false));
        });
    }
}

impl Census {
    /// One query at a time, so that it takes one connection.
    async fn take<DB: Database>(outbox: &Outbox<DB>) -> Result<Self, Error> {
        Ok(Self {
            stats: outbox.stats().await?,
            stuck: outbox.stuck().await?,
            dead: outbox.dead_letters().summary(Filter::all()).await?,
            chart: Chart::count(&outbox.store).await?,
        })
    }
}
