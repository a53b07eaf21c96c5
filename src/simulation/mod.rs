//! Runs the real engines against models of the database and the broker, on a simulated clock, with
//! random faults.

mod consuming;
mod database;
mod relaying;
mod table;
mod wire;

use std::collections::HashMap;

use tokio::time::Instant;

use crate::store::job::Lane;
use crate::util::millis;
use table::{Place, Row, Table};

const LEASE: i64 = 1000;
const START: i64 = 1_000_000;
/// Any run that takes longer, in simulated milliseconds, is stuck.
const LONGEST_RUN: i64 = 600_000;

/// What every simulation has.
struct Shared {
    random: fastrand::Rng,
    epoch: Instant,
    now: i64,
    table: Table,
    database_down_until: i64,
}

impl Shared {
    fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            epoch: Instant::now(),
            now: START,
            table: Table::default(),
            database_down_until: 0,
        }
    }

    fn instant(&self) -> Instant {
        self.epoch + millis::to_duration(self.now - START)
    }

    fn is_database_up(&self) -> bool {
        self.now >= self.database_down_until
    }

    /// What an operator's replay does, once `mend` has corrected the letter.
    fn replay_a_letter(&mut self, mend: impl FnOnce(i64, &mut Row)) {
        let Some((seq, mut row)) = self.table.dead.pop_last() else { return };
        mend(seq, &mut row);
        let (lane, keys) = (row.lane, Vec::from_iter(row.key().map(str::to_owned)));
        self.table.tidy(lane, &keys, false);
        self.table.rows.insert(
            seq,
            Row { due: self.now, place: Place::InLine, attempts: 0, crashes: None, ..row },
        );
    }

    /// What housekeeping does when a worker has come or gone.
    fn wake_forgotten_keys(&mut self, lane: Lane) {
        let keys = self.table.rows.values().filter_map(|row| row.key().map(str::to_owned));
        let keys: Vec<_> = std::collections::BTreeSet::from_iter(keys).into_iter().collect();
        self.table.tidy(lane, &keys, false);
    }

    fn tick(&mut self) {
        assert!(self.now < START + LONGEST_RUN, "stuck with {:#?}", self.table.rows);
        self.now += 1;
    }
}

/// Asserts that the sequence numbers of each key ascend.
fn assert_in_order<'a>(keyed: impl Iterator<Item = (&'a str, i64)>) {
    let mut latest = HashMap::new();
    for (key, seq) in keyed {
        assert!(latest.insert(key, seq) < Some(seq), "{seq} came after a later one of its key");
    }
}
