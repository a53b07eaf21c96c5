//! Tells the workers in this process that rows are about to be committed.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::new_row::{NewRow, Stored};

/// A number of rows that can be claimed at once.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arrivals {
    pub(crate) unkeyed: u64,
    pub(crate) keyed: u64,
}

impl Arrivals {
    pub(crate) fn add(&mut self, has_ordering_key: bool) {
        *if has_ordering_key { &mut self.keyed } else { &mut self.unkeyed } += 1;
    }
}

/// Holds the running totals of the rows announced.
#[derive(Default)]
pub(crate) struct Notifier(watch::Sender<Arrivals>);

impl Notifier {
    /// The one notifier for this outbox, however many `Outbox` values were made for it.
    pub(crate) fn shared(identity: String) -> Arc<Self> {
        static ALL: Mutex<BTreeMap<String, Weak<Notifier>>> = Mutex::new(BTreeMap::new());
        let mut all = ALL.lock();
        if let Some(notifier) = all.get(&identity).and_then(Weak::upgrade) {
            return notifier;
        }
        all.retain(|_, notifier| notifier.strong_count() > 0);
        let notifier = Arc::default();
        all.insert(identity, Arc::downgrade(&notifier));
        notifier
    }

    pub(crate) fn listen(&self) -> Listener {
        let totals = self.0.subscribe();
        let heard = *totals.borrow();
        Listener { totals, heard }
    }

    pub(crate) fn announce(&self, Arrivals { unkeyed, keyed }: Arrivals) {
        if unkeyed + keyed > 0 {
            self.0.send_modify(|totals| {
                *totals =
                    Arrivals { unkeyed: totals.unkeyed + unkeyed, keyed: totals.keyed + keyed }
            });
        }
    }

    /// Announces those of `rows` that are there to be claimed at once.
    pub(crate) fn announce_rows(&self, rows: &[NewRow], stored: &[Stored]) {
        let mut arrivals = Arrivals::default();
        for (row, stored) in rows.iter().zip(stored) {
            if !row.claimed && stored.first.is_none() && row.message().schedule.is_none() {
                arrivals.add(row.message().ordering_key.is_some());
            }
        }
        self.announce(arrivals);
    }
}

pub(crate) struct Listener {
    totals: watch::Receiver<Arrivals>,
    heard: Arrivals,
}

impl Listener {
    /// The rows announced since the last call. Dropping this future loses none.
    pub(crate) async fn next(&mut self) -> Arrivals {
        if self.totals.changed().await.is_err() {
            return std::future::pending().await;
        }
        let totals = *self.totals.borrow_and_update();
        let heard = std::mem::replace(&mut self.heard, totals);
        Arrivals { unkeyed: totals.unkeyed - heard.unkeyed, keyed: totals.keyed - heard.keyed }
    }
}
