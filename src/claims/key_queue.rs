//! Keeps track of the ordering keys that are worth claiming.
//!
//! Keys come from rows that arrived lately, which is quick, and from a scan of all keys, which
//! misses nothing. Each key's front is read once and then claimed a run at a time:
//!
//! ```text
//! listed ─▶ unread ─▶ ready ⇄ in the window
//!             ▲  └──▶ stuck or asleep ─▶ tidied
//!             └────────────────────────────┘ (woken)
//! ```

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::clock::Clock;
use super::wakeup::Wakeup;
use super::window::{EndedRun, Window};
use crate::store::job::{Beyond, Budget, Claimed, Front, Query};
use crate::tuning::{PAGE, PROBE_ROUND, TRACKED_KEYS, WINDOWS_PER_FRONTS};
use crate::util::backoff::Pacer;

/// What is left of a key's front.
///
/// These rows stay the key's first for as long as its runs succeed: a row that commits later was not
/// committed when any of them was enqueued, so it is no predecessor of theirs.
struct Tracked {
    rows: VecDeque<(i64, usize)>,
    then: Beyond,
    in_window: bool,
}

/// A scan of all keys.
#[derive(Default)]
struct Scan {
    /// The key that it has reached, while it is under way.
    after: Option<String>,
    cost: Duration,
    not_before: Option<Instant>,
    pacer: Pacer,
}

#[derive(Default)]
pub(super) struct KeyQueue {
    tracked: HashMap<String, Tracked>,
    unread: VecDeque<String>,
    ready: VecDeque<String>,
    asleep: BTreeSet<String>,
    stuck: BTreeSet<String>,
    next_tidy: Option<Instant>,
    tidy_pacer: Pacer,
    /// Rows that arrived before this time are left to the scan.
    pub(super) since: i64,
    pub(super) wakeup: Wakeup,
    /// Whether the last query listed keys. They get their turn first, or listing could go on for ever.
    just_listed: bool,
    /// Keys that other workers hold are listed again and again, so listing rests after meeting them.
    next_listing: Option<Instant>,
    listing_pacer: Pacer,
    scan: Scan,
}

impl KeyQueue {
    pub(super) fn next_query(
        &mut self,
        window: &Window,
        budget: Budget,
        clock: &mut Clock,
    ) -> Option<Query> {
        let listing_waits = std::mem::take(&mut self.just_listed) && !self.unread.is_empty();
        if !listing_waits && clock.reached(self.next_listing) && self.wakeup.begin(clock) {
            return Some(Query::RecentKeys { since: self.since });
        }
        if !self.asleep.is_empty() {
            return Some(Query::TidyKeys { keys: take_page(&mut self.asleep) });
        }
        if !self.ready.is_empty() {
            return Some(self.claim_runs(window, budget));
        }
        if !self.unread.is_empty() {
            let count = self.unread.len().min(window.batch().rows).min(PAGE);
            let depth = (WINDOWS_PER_FRONTS * window.limit.rows / count).min(2 * PAGE);
            return Some(Query::Fronts { keys: self.unread.drain(..count).collect(), depth });
        }
        if !self.stuck.is_empty() && (window.is_empty() || clock.reached(self.next_tidy)) {
            return Some(Query::TidyKeys { keys: take_page(&mut self.stuck) });
        }
        let after =
            self.scan.after.as_ref().filter(|_| self.tracked.len() + PAGE <= TRACKED_KEYS)?;
        clock.reached(self.scan.not_before).then(|| Query::ScanKeys { after: after.clone() })
    }

    /// Fills the budget with a run for each of the first ready keys. Runs are as long as the window
    /// allows every key, so that some keys are at work while the others are settled and claimed again.
    fn claim_runs(&mut self, window: &Window, budget: Budget) -> Query {
        let share = window.share_behind(self.ready.len());
        let (mut runs, mut taken) = (Vec::new(), Budget::default());
        let mut room_behind = window.room_behind();
        for key in &self.ready {
            let (mut run, mut run_bytes) = (Vec::new(), 0);
            for &(seq, size) in self.tracked[key].rows.iter().take(1 + share.rows.min(room_behind))
            {
                run_bytes += size;
                let is_over_share = !run.is_empty() && run_bytes > share.bytes;
                if is_over_share || taken.rows >= budget.rows || taken.bytes >= budget.bytes {
                    break;
                }
                run.push(seq);
                taken = Budget { rows: taken.rows + 1, bytes: taken.bytes + size };
            }
            let Some(behind) = run.len().checked_sub(1) else { break };
            room_behind -= behind;
            runs.push(run);
        }
        Query::ClaimRuns { runs, budget: taken }
    }

    /// Takes in the answer to [`Query::ClaimRuns`], whose runs belong to the first ready keys.
    /// Returns the rows to work on, and those that were claimed after a gap and must be released.
    pub(super) fn claimed(
        &mut self,
        runs: &[Vec<i64>],
        rows: Vec<Claimed>,
    ) -> (Vec<Claimed>, Vec<Claimed>) {
        let mut won: HashMap<_, _> = rows.into_iter().map(|row| (row.position.seq, row)).collect();
        let mut unbroken = Vec::with_capacity(won.len());
        for (run, key) in runs.iter().zip(self.ready.drain(..runs.len())) {
            let before = unbroken.len();
            unbroken.extend(run.iter().map_while(|seq| won.remove(seq)));
            let count = unbroken.len() - before;
            let Some(tracked) = self.tracked.get_mut(&key).filter(|_| count > 0) else {
                self.tracked.remove(&key);
                continue;
            };
            tracked.in_window = true;
            tracked.rows.drain(..count);
            if count < run.len() {
                (tracked.rows, tracked.then) = (VecDeque::new(), Beyond::More);
            }
        }
        (unbroken, won.into_values().collect())
    }

    pub(super) fn run_ended(&mut self, EndedRun { key, broken }: EndedRun) {
        // With too many keys to track, busy ones take turns with those that the scan has yet to find.
        let is_crowded = self.tracked.len() + PAGE > TRACKED_KEYS && self.scan.after.is_some();
        let Some(tracked) = self.tracked.get_mut(&key).filter(|tracked| tracked.in_window) else {
            // The row was a retry or was held back, and other rows may have been waiting for it.
            return self.list(key);
        };
        tracked.in_window = false;
        match tracked.then {
            _ if broken => drop(self.tracked.remove(&key)),
            _ if !tracked.rows.is_empty() => self.ready.push_back(key),
            Beyond::Nothing => drop(self.tracked.remove(&key)),
            Beyond::More if is_crowded => {
                self.tracked.remove(&key);
                self.scan.cost = Duration::ZERO;
            }
            Beyond::More | Beyond::Stuck | Beyond::Asleep => self.unread.push_back(key),
        }
    }

    /// Notes that `key` has rows.
    pub(super) fn list(&mut self, key: String) {
        match self.tracked.get_mut(&key) {
            Some(tracked) if tracked.then == Beyond::Nothing => tracked.then = Beyond::More,
            Some(_) => {}
            None => {
                let unread =
                    Tracked { rows: VecDeque::new(), then: Beyond::More, in_window: false };
                self.tracked.insert(key.clone(), unread);
                self.unread.push_back(key);
            }
        }
    }

    /// Takes in the keys of the rows that arrived lately. `floor` is where the next listing starts.
    pub(super) fn listed_recent(
        &mut self,
        keys: Vec<String>,
        more: bool,
        floor: i64,
        now: Instant,
    ) {
        self.wakeup.found(keys.len(), now);
        (self.since, self.just_listed) = (floor, true);
        let mut left_some_out = more;
        for key in keys {
            if self.tracked.len() < TRACKED_KEYS || self.tracked.contains_key(&key) {
                self.list(key);
            } else {
                left_some_out = true;
            }
        }
        if left_some_out {
            self.scan.after.get_or_insert_default();
        }
    }

    pub(super) fn scanned(&mut self, keys: Vec<String>, more: bool, cost: Duration, now: Instant) {
        let scan = &mut self.scan;
        scan.after = keys.iter().max().filter(|_| more).cloned();
        scan.cost += cost;
        if !more {
            scan.not_before = Some(now + scan.pacer.rest_after(std::mem::take(&mut scan.cost)));
        }
        keys.into_iter().for_each(|key| self.list(key));
    }

    pub(super) fn read_fronts(
        &mut self,
        asked: &[String],
        fronts: Vec<Front>,
        cost: Duration,
        now: Instant,
    ) {
        self.forget(asked);
        let is_taken = |front: &&Front| front.rows.is_empty() && front.then == Beyond::More;
        let taken = fronts.iter().filter(is_taken).count() as f64 / asked.len().max(1) as f64;
        let rest = self.listing_pacer.rest_after(cost.mul_f64(taken)).min(PROBE_ROUND);
        self.next_listing = (taken > 0.0).then_some(now + rest).max(self.next_listing);
        for Front { key, rows, then } in fronts {
            match then {
                _ if !rows.is_empty() => {
                    self.tracked
                        .insert(key.clone(), Tracked { rows: rows.into(), then, in_window: false });
                    self.ready.push_back(key);
                }
                Beyond::Asleep => drop(self.asleep.insert(key)),
                // Skipping a stuck key is far cheaper than moving its rows, so the search goes on.
                Beyond::Stuck if self.stuck.len() < PAGE => drop(self.stuck.insert(key)),
                // With `More`, another worker has the key.
                Beyond::Stuck | Beyond::More | Beyond::Nothing => {}
            }
        }
    }

    pub(super) fn tidied(
        &mut self,
        woken: Vec<String>,
        unfinished: Vec<String>,
        cost: Duration,
        now: Instant,
    ) {
        woken.into_iter().for_each(|key| self.list(key));
        self.stuck.extend(unfinished);
        self.next_tidy = Some(now + self.tidy_pacer.rest_after(cost));
    }

    /// Lists the keys of a query that failed again, since no scan finds a key with no row in line.
    pub(super) fn failed(&mut self, query: &Query) {
        match query {
            Query::Fronts { keys, .. } => {
                self.forget(keys);
                keys.iter().for_each(|key| self.list(key.clone()));
            }
            Query::ClaimRuns { runs, .. } => {
                let keys: Vec<_> = self.ready.drain(..runs.len()).collect();
                self.forget(&keys);
            }
            Query::TidyKeys { keys } => keys.iter().for_each(|key| self.list(key.clone())),
            _ => {}
        }
    }

    fn forget(&mut self, keys: &[String]) {
        keys.iter().for_each(|key| drop(self.tracked.remove(key)));
    }
}

fn take_page(keys: &mut BTreeSet<String>) -> Vec<String> {
    std::iter::from_fn(|| keys.pop_first()).take(PAGE).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::window::tests::row;

    fn next(queue: &mut KeyQueue) -> Option<Query> {
        let window = Window::new(Budget { rows: 32, bytes: 999 });
        queue.next_query(&window, window.batch(), &mut Clock::at(Instant::now()))
    }

    /// A queue that has read the front of the key `k`.
    fn with_front(seqs: &[i64], then: Beyond) -> KeyQueue {
        let (mut queue, key) = (KeyQueue::default(), vec!["k".to_owned()]);
        queue.listed_recent(key.clone(), false, 0, Instant::now());
        assert!(matches!(next(&mut queue), Some(Query::Fronts { keys, .. }) if keys == key));
        let rows = seqs.iter().map(|seq| (*seq, 1)).collect();
        queue.read_fronts(
            &key,
            vec![Front { key: "k".into(), rows, then }],
            Duration::ZERO,
            Instant::now(),
        );
        queue
    }

    fn claim(queue: &mut KeyQueue, won: &[i64]) -> (Vec<Vec<i64>>, usize, usize) {
        let Some(Query::ClaimRuns { runs, .. }) = next(queue) else { panic!("no claim") };
        let (kept, released) =
            queue.claimed(&runs, won.iter().map(|seq| row(*seq, Some("k"))).collect());
        (runs, kept.len(), released.len())
    }

    #[test]
    fn a_front_is_read_once_and_claimed_a_run_at_a_time() {
        let mut queue = with_front(&[1, 2, 3], Beyond::Nothing);
        assert_eq!(claim(&mut queue, &[1, 2]), (vec![vec![1, 2]], 2, 0));
        assert_eq!(next(&mut queue), None);
        queue.run_ended(EndedRun { key: "k".into(), broken: false });
        assert_eq!(claim(&mut queue, &[3]), (vec![vec![3]], 1, 0));
        queue.run_ended(EndedRun { key: "k".into(), broken: false });
        assert_eq!((next(&mut queue), queue.tracked.len()), (None, 0));
    }

    #[test]
    fn a_run_of_large_rows_leaves_other_keys_their_share_of_the_bytes() {
        let mut queue = with_front(&[], Beyond::Nothing);
        let keys = ["a", "b", "c", "d"].map(String::from);
        let front = |(key, first): (&String, i64)| Front {
            key: key.clone(),
            rows: [(first, 100), (first + 10, 100)].into(),
            then: Beyond::Nothing,
        };
        queue.read_fronts(
            &keys,
            keys.iter().zip(1..).map(front).collect(),
            Duration::ZERO,
            Instant::now(),
        );
        assert_eq!(claim(&mut queue, &[]).0, [[1], [2], [3]]);
    }

    #[test]
    fn a_row_claimed_after_a_gap_is_released() {
        let mut queue = with_front(&[1, 2], Beyond::Nothing);
        assert_eq!(claim(&mut queue, &[2]), (vec![vec![1, 2]], 0, 1));
    }

    #[test]
    fn a_key_that_is_stuck_or_asleep_is_tidied() {
        for then in [Beyond::Stuck, Beyond::Asleep] {
            assert_eq!(
                next(&mut with_front(&[], then)),
                Some(Query::TidyKeys { keys: vec!["k".into()] })
            );
        }
    }
}
