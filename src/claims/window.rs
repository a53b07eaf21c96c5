//! The rows that a worker holds, from claim to settle, and the order among those of one key.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::store::job::{Budget, Claimed, Write};
use crate::tuning::BATCHES_PER_WINDOW;

/// Where a claimed message is. `docs/design.md` has the diagram.
#[derive(Clone, Debug)]
pub(crate) enum State {
    /// Waits for an earlier message with its ordering key.
    Behind,
    /// Waits for its turn.
    Ready(Suspicion),
    /// Sent and unconfirmed, or with a handler.
    Active(Suspicion),
    /// Confirmed, and waiting for the confirm hook or inside it.
    Confirmed,
    /// Waits for this to be written.
    Settling(Write),
}

/// What a message may have caused. A suspect goes alone, to find out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Suspicion {
    None,
    /// It was unconfirmed when the channel closed over a missing exchange. Trying one message for
    /// each exchange is enough, so this alone does not isolate it.
    MissingExchange,
    ClosedChannel,
    ClosedConnection,
    /// A process died while it held the message.
    Crash,
}

impl Suspicion {
    fn of(row: &Claimed) -> Self {
        match row.crashes {
            _ if row.history.killed_connection() => Self::ClosedConnection,
            Some(_) => Self::Crash,
            None => Self::None,
        }
    }
}

pub(crate) struct Entry {
    pub(crate) row: Claimed,
    pub(crate) state: State,
    /// Whether it belongs to its ordering key's [`Run`].
    in_run: bool,
}

impl Entry {
    fn run_key(&self) -> Option<&str> {
        self.row.message.ordering_key().filter(|_| self.in_run)
    }
}

/// The claimed rows of one ordering key. The key is not claimed again until all have left.
#[derive(Default)]
struct Run {
    behind: VecDeque<i64>,
    /// Those that are `Ready` or `Active`. More than one only in a handler's batch.
    leading: usize,
    entries: usize,
    /// Whether one of them did not succeed, so that the rest were given up.
    broken: bool,
}

/// An ordering key whose run has left the window.
pub(super) struct EndedRun {
    pub(super) key: String,
    pub(super) broken: bool,
}

#[derive(Default)]
pub(crate) struct Window {
    pub(crate) limit: Budget,
    entries: HashMap<i64, Entry>,
    runs: HashMap<String, Run>,
    /// May name entries that have since moved on.
    ready: VecDeque<i64>,
    /// The `Confirmed` entries that the hook has not been given.
    pub(crate) confirmed: Vec<i64>,
    /// The `Settling` entries whose writes have not set out.
    pub(super) settling: Vec<i64>,
    /// What the entries take, and what is promised to a claim or an insert that is under way.
    taken: Budget,
    behind: usize,
    active: usize,
}

impl Window {
    pub(crate) fn new(limit: Budget) -> Self {
        Self { limit, ..Self::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it holds no row and expects none.
    pub(crate) fn is_empty(&self) -> bool {
        self.taken.rows == 0
    }

    /// How many entries are `Active`.
    pub(crate) fn active(&self) -> usize {
        self.active
    }

    pub(crate) fn room(&self) -> Budget {
        Budget {
            rows: self.limit.rows.saturating_sub(self.taken.rows),
            bytes: self.limit.bytes.saturating_sub(self.taken.bytes),
        }
    }

    /// The size of a good claim or settle.
    pub(crate) fn batch(&self) -> Budget {
        let Budget { rows, bytes } = self.limit;
        Budget {
            rows: rows.div_ceil(BATCHES_PER_WINDOW),
            bytes: bytes.div_ceil(BATCHES_PER_WINDOW),
        }
    }

    pub(crate) fn has_room_for_a_batch(&self) -> bool {
        let (room, batch) = (self.room(), self.batch());
        room.rows >= batch.rows && room.bytes >= batch.bytes
    }

    /// Rows that wait behind slow keys must leave half the window to other keys.
    fn most_behind(&self) -> Budget {
        Budget { rows: self.limit.rows / 2, bytes: self.limit.bytes / 2 }
    }

    pub(super) fn room_behind(&self) -> usize {
        self.most_behind().rows.saturating_sub(self.behind)
    }

    /// How much may wait behind one key's first row, while `other_keys` that have no run want theirs
    /// too. No one key may take the room that a few others would need.
    pub(super) fn share_behind(&self, other_keys: usize) -> Budget {
        let (keys, most) = ((self.runs.len() + other_keys).max(1), self.most_behind());
        Budget {
            rows: (most.rows / keys).min(self.batch().rows.div_ceil(BATCHES_PER_WINDOW) - 1),
            bytes: most.bytes / keys,
        }
    }

    pub(super) fn has_runs(&self) -> bool {
        !self.runs.is_empty()
    }

    pub(crate) fn reserve(&mut self, budget: Budget) {
        self.taken.rows += budget.rows;
        self.taken.bytes += budget.bytes;
    }

    pub(crate) fn unreserve(&mut self, budget: Budget) {
        self.taken.rows -= budget.rows;
        self.taken.bytes -= budget.bytes;
    }

    pub(crate) fn get(&self, seq: i64) -> Option<&Entry> {
        self.entries.get(&seq)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (i64, &Entry)> {
        self.entries.iter().map(|(seq, entry)| (*seq, entry))
    }

    /// Takes in a row to work on. The rows of one key must come in order.
    pub(crate) fn insert(&mut self, row: Claimed) {
        let (seq, mut state) = (row.position.seq, State::Ready(Suspicion::of(&row)));
        if self.entries.contains_key(&seq) {
            return;
        }
        if let Some(key) = row.message.ordering_key() {
            let run = self.runs.entry(key.to_owned()).or_default();
            run.entries += 1;
            if run.broken {
                state = State::Settling(Write::Release);
            } else if run.leading > 0 {
                run.behind.push_back(seq);
                state = State::Behind;
            } else {
                run.leading = 1;
            }
        }
        self.add(row, true, state);
    }

    /// Takes in a row that is past being worked on, and so has no place in its key's order.
    pub(super) fn insert_finished(&mut self, row: Claimed, state: State) {
        if !self.entries.contains_key(&row.position.seq) {
            self.add(row, false, state);
        }
    }

    fn add(&mut self, row: Claimed, in_run: bool, state: State) {
        let seq = row.position.seq;
        self.reserve(Budget { rows: 1, bytes: row.size() });
        self.enter(seq, &state);
        self.entries.insert(seq, Entry { row, state, in_run });
    }

    fn enter(&mut self, seq: i64, state: &State) {
        match state {
            State::Behind => self.behind += 1,
            State::Ready(_) => self.ready.push_back(seq),
            State::Active(_) => self.active += 1,
            State::Confirmed => self.confirmed.push(seq),
            State::Settling(_) => self.settling.push(seq),
        }
    }

    /// Changes an entry's state with no effect on its run. Leave `Ready` and `Active` by
    /// [`finish`](Self::finish), except for each other.
    pub(crate) fn set(&mut self, seq: i64, state: State) {
        if self.entries.contains_key(&seq) {
            self.enter(seq, &state);
        }
        let Some(entry) = self.entries.get_mut(&seq) else { return };
        match std::mem::replace(&mut entry.state, state) {
            State::Behind => self.behind -= 1,
            State::Active(_) => self.active -= 1,
            State::Ready(_) | State::Confirmed | State::Settling(_) => {}
        }
    }

    /// Changes the suspicion of each entry that is `Ready` or `Active`.
    pub(crate) fn reconsider(&mut self, change: impl Fn(&Claimed, Suspicion) -> Suspicion) {
        for Entry { row, state, .. } in self.entries.values_mut() {
            if let State::Ready(suspicion) | State::Active(suspicion) = state {
                *suspicion = change(row, *suspicion);
            }
        }
    }

    /// The entry that has been `Ready` longest. The caller must move it on, or remember it.
    pub(crate) fn next_ready(&mut self) -> Option<i64> {
        std::iter::from_fn(|| self.ready.pop_front()).find(|seq| {
            self.entries.get(seq).is_some_and(|entry| matches!(entry.state, State::Ready(_)))
        })
    }

    /// Takes a `Ready` entry out of turn, as [`next_ready`](Self::next_ready) would in its turn.
    pub(crate) fn take_ready(&mut self, seq: i64) {
        self.ready.retain(|other| *other != seq);
    }

    /// Makes the next row behind `seq` active as well, for one batch. A suspect stays behind, and
    /// so does a row that has expired by the database's time `now`.
    pub(crate) fn activate_follower(&mut self, seq: i64, now: i64) -> Option<i64> {
        let run = self.runs.get_mut(self.entries.get(&seq)?.run_key()?)?;
        let next = run.behind.pop_front_if(|next| {
            let row = &self.entries[next].row;
            row.crashes.is_none() && row.damage.is_none() && !row.message.has_expired(now)
        })?;
        run.leading += 1;
        self.set(next, State::Active(Suspicion::None));
        Some(next)
    }

    /// Ends the work on an entry that is `Ready` or `Active`. Success lets the next row of its key
    /// go; anything else gives up the rest of the run.
    pub(crate) fn finish(&mut self, seq: i64, state: State) {
        let succeeded =
            matches!(state, State::Confirmed | State::Settling(Write::Confirmed | Write::Delete));
        self.advance_run(seq, succeeded);
        self.set(seq, state);
    }

    pub(super) fn advance_run(&mut self, seq: i64, succeeded: bool) {
        let key = self.entries.get(&seq).and_then(Entry::run_key);
        let Some(run) = key.and_then(|key| self.runs.get_mut(key)) else { return };
        run.leading -= 1;
        if !succeeded {
            run.broken = true;
            for follower in std::mem::take(&mut run.behind) {
                self.set(follower, State::Settling(Write::Release));
            }
        } else if run.leading == 0
            && let Some(next) = run.behind.pop_front()
        {
            run.leading = 1;
            self.set(next, State::Ready(Suspicion::of(&self.entries[&next].row)));
        }
    }

    /// Ends every entry for which `ending` gives a write. It is asked about `Ready` and `Active` ones.
    pub(crate) fn give_up(&mut self, ending: impl Fn(&State) -> Option<Write>) {
        let leading = self
            .entries()
            .filter(|(_, entry)| matches!(entry.state, State::Ready(_) | State::Active(_)));
        let mut endings: Vec<_> =
            leading.filter_map(|(seq, entry)| Some((seq, ending(&entry.state)?))).collect();
        endings.sort_unstable_by_key(|(seq, _)| *seq);
        for (seq, write) in endings {
            self.finish(seq, State::Settling(write));
        }
    }

    /// Gives up every row on which work has not begun.
    pub(crate) fn release_unstarted(&mut self) {
        self.give_up(|state| matches!(state, State::Ready(_)).then_some(Write::Release));
        let mut followers = Vec::new();
        for run in self.runs.values_mut().filter(|run| !run.behind.is_empty()) {
            run.broken = true;
            followers.extend(run.behind.drain(..));
        }
        followers.into_iter().for_each(|seq| self.set(seq, State::Settling(Write::Release)));
    }

    pub(super) fn remove(&mut self, seq: i64) -> Option<(Entry, Option<EndedRun>)> {
        let entry = self.entries.remove(&seq)?;
        self.unreserve(Budget { rows: 1, bytes: entry.row.size() });
        self.active -= usize::from(matches!(entry.state, State::Active(_)));
        let mut ended = None;
        if let Some(key) = entry.run_key()
            && let Some(run) = self.runs.get_mut(key)
        {
            run.entries -= 1;
            if run.entries == 0 {
                ended = self
                    .runs
                    .remove_entry(key)
                    .map(|(key, run)| EndedRun { key, broken: run.broken });
            }
        }
        Some((entry, ended))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::message::Message;
    use crate::store::job::Position;

    pub(crate) fn row(seq: i64, key: Option<&str>) -> Claimed {
        let message = key.into_iter().fold(Message::new("x", "k", ""), Message::with_ordering_key);
        Claimed::fresh(Position { due: seq, seq }, message.into(), 1)
    }

    fn three_of_one_key() -> Window {
        let mut window = Window::new(Budget { rows: 8, bytes: 100 });
        (1..=3).for_each(|seq| window.insert(row(seq, Some("key"))));
        window
    }

    #[test]
    fn a_success_lets_the_next_row_of_its_key_go_and_a_failure_gives_up_the_rest() {
        let mut window = three_of_one_key();
        assert_eq!((window.next_ready(), window.next_ready()), (Some(1), None));
        window.finish(1, State::Settling(Write::Confirmed));
        assert_eq!((window.next_ready(), window.next_ready()), (Some(2), None));
        window.finish(2, State::Settling(Write::Hold));
        assert!(matches!(window.get(3).unwrap().state, State::Settling(Write::Release)));
        let ended: Vec<_> =
            (1..=3).map(|seq| window.remove(seq).unwrap().1.map(|run| run.broken)).collect();
        assert_eq!((ended, window.is_empty()), (vec![None, None, Some(true)], true));
    }

    #[test]
    fn a_row_waits_for_the_whole_batch_ahead_of_it() {
        let mut window = three_of_one_key();
        window.set(1, State::Active(Suspicion::None));
        assert_eq!((window.activate_follower(1, 0), window.active()), (Some(2), 2));
        window.finish(1, State::Settling(Write::Delete));
        assert_eq!(window.next_ready(), None);
        window.finish(2, State::Settling(Write::Delete));
        assert_eq!(window.next_ready(), Some(3));
    }
}
