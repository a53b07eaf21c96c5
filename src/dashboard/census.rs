//! Counts everything for the first page. That takes time in proportion to the tables, so it happens
//! in the background, and a page never waits long for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::Dashboard;
use super::problem::Problem;
use crate::model::filter::Filter;
use crate::model::letter::Discard;
use crate::model::state::State;
use crate::model::stats::{FailureGroup, Stats, Stuck};
use crate::outbox::Outbox;
use crate::store::Database;

/// How long a page waits for a new count.
const PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Census {
    states: BTreeMap<State, u64>,
    pub(super) stats: Stats,
    pub(super) stuck: Stuck,
    pub(super) dead: Vec<FailureGroup>,
    /// How many of the dead letters died in each minute since 1970.
    pub(super) deaths: Vec<(i64, u64)>,
    pub(super) discards: Vec<Discard>,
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
                || count.census.is_err() && count.began.elapsed() > count.took * 2
                || count.began.elapsed() > count.took * 10 + Duration::from_secs(3)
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

    /// The last count may be wrong altogether.
    pub(super) fn forget(&self) {
        self.0.send_modify(|counts| (counts.latest, counts.changed) = (None, Some(Instant::now())));
    }
}

impl<DB: Database> Dashboard<DB> {
    pub(super) async fn counts(self: &Arc<Self>) -> Counts {
        self.count_if_due();
        let _ =
            timeout(PATIENCE, self.counter.0.subscribe().wait_for(|counts| !counts.counting)).await;
        self.counter.0.borrow().clone()
    }

    pub(super) fn count_if_due(self: &Arc<Self>) {
        let start =
            |counts: &mut Counts| counts.is_due() && !std::mem::replace(&mut counts.counting, true);
        if !self.counter.0.send_if_modified(start) {
            return;
        }
        let (dashboard, began) = (self.clone(), Instant::now());
        tokio::spawn(async move {
            let census =
                dashboard.reaching_database(|| Census::take(dashboard.outbox.clone())).await;
            // Each page finds out for itself whether the database can be reached.
            let is_news = !matches!(census, Err(Problem::Unreachable(_)));
            let count = Count {
                census: census.map_err(|problem| problem.text()),
                began,
                took: began.elapsed(),
            };
            let latest = is_news.then(|| Arc::new(count));
            dashboard
                .counter
                .0
                .send_modify(|counts| (counts.latest, counts.counting) = (latest, false));
        });
    }
}

impl Census {
    /// One query at a time, so that it takes one connection.
    async fn take<DB: Database>(outbox: Outbox<DB>) -> Result<Self, Problem> {
        Ok(Self {
            states: outbox.store.count_states().await?,
            stats: outbox.stats().await?,
            stuck: outbox.stuck().await?,
            dead: outbox.dead_letters().summary(Filter::all()).await?,
            deaths: outbox.store.deaths_by_minute().await?,
            discards: outbox.dead_letters().discards().await?,
        })
    }

    pub(super) fn count(&self, state: State) -> u64 {
        self.states.get(&state).copied().unwrap_or(0)
    }
}
