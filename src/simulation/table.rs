//! A model of the store: what its SQL does to committed rows, at a given time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::message::{Destination, Message};
use crate::model::failure::History;
use crate::store::job::*;
use crate::util::millis;

/// Far smaller than the real one, so that scans take several steps.
const PAGE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    InLine,
    Retrying,
    Behind,
    Held,
}

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub(super) message: Arc<Message>,
    pub(super) lane: Lane,
    pub(super) place: Place,
    pub(super) due: i64,
    pub(super) token: Token,
    pub(super) attempts: u32,
    pub(super) crashes: Option<u32>,
    pub(super) history: History,
    /// How many more times the database refuses to bury it.
    pub(super) refusals: u32,
}

impl Row {
    pub(super) fn new(message: Arc<Message>, lane: Lane, due: i64) -> Self {
        let (attempts, crashes, history, refusals) = Default::default();
        let (place, token) = (Place::InLine, Token::NEVER_CLAIMED);
        Self { message, lane, place, due, token, attempts, crashes, history, refusals }
    }

    pub(super) fn key(&self) -> Option<&str> {
        self.message.ordering_key()
    }

    pub(super) fn readdress(&mut self, to: Destination) {
        Arc::make_mut(&mut self.message).destination = to;
    }

    fn range(&self) -> Option<Range> {
        match self.place {
            Place::Retrying => Some(Range::Timed),
            Place::InLine if self.key().is_some() => None,
            Place::InLine if self.message.schedule.is_some() => Some(Range::Timed),
            Place::InLine => Some(Range::Immediate),
            Place::Behind | Place::Held => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Table {
    pub(super) rows: BTreeMap<i64, Row>,
    pub(super) dead: BTreeMap<i64, Row>,
    /// Each worker's last heartbeat, and its time.
    pub(super) workers: BTreeMap<i64, (Heartbeat, i64)>,
    pub(super) refused: usize,
}

/// The table as one worker's statement sees it.
struct View<'a> {
    table: &'a Table,
    lane: Lane,
    token: Token,
    now: i64,
}

impl View<'_> {
    fn is_claimable(&self, row: &Row) -> bool {
        let is_live = || self.table.workers.values().any(|(beat, _)| beat.token == row.token);
        row.token.0 < 0 || row.token != self.token && !is_live()
    }

    fn rows(&self) -> impl DoubleEndedIterator<Item = (i64, &Row)> {
        self.table
            .rows
            .iter()
            .filter(|(_, row)| row.lane == self.lane)
            .map(|(seq, row)| (*seq, row))
    }

    fn due(&self, range: Range, after: Position) -> BTreeSet<Position> {
        let rows = self.rows().filter(|(_, row)| {
            row.range() == Some(range) && row.due <= self.now && self.is_claimable(row)
        });
        rows.map(|(seq, row)| Position { due: row.due, seq })
            .filter(|position| *position > after)
            .collect()
    }

    fn keyed(&self, since: i64) -> impl DoubleEndedIterator<Item = &Row> {
        let in_line = self
            .rows()
            .map(|(_, row)| row)
            .filter(|row| row.key().is_some() && row.place == Place::InLine);
        in_line.filter(move |row| row.due > since && self.is_claimable(row))
    }

    fn front(&self, key: &str, depth: usize) -> Front {
        let mut front = Front { key: key.to_owned(), rows: Vec::new(), then: Beyond::Stuck };
        if self
            .table
            .dead
            .values()
            .any(|letter| letter.lane == self.lane && letter.key() == Some(key))
        {
            return front;
        }
        for (seq, row) in self.rows().filter(|(_, row)| row.key() == Some(key)) {
            front.then = match row.place {
                Place::Behind => Beyond::Asleep,
                Place::Retrying | Place::Held => Beyond::Stuck,
                Place::InLine if front.rows.len() == depth || !self.is_claimable(row) => {
                    Beyond::More
                }
                Place::InLine => {
                    front.rows.push((seq, 1));
                    continue;
                }
            };
            return front;
        }
        Front { then: Beyond::Nothing, ..front }
    }
}

fn page<'a>(keys: impl Iterator<Item = &'a str>) -> Answer {
    let keys: Vec<_> = keys.take(PAGE).map(str::to_owned).collect();
    Answer::Keys { more: keys.len() == PAGE, keys }
}

impl Table {
    pub(super) fn answer(&mut self, query: &Query, lane: Lane, token: Token, now: i64) -> Answer {
        let view = View { table: self, lane, token, now };
        let held = || view.rows().filter(|(_, row)| row.place == Place::Held);
        let seqs: Vec<i64> = match query {
            Query::Peek { after } => {
                let ([immediate, timed], since) = after.unwrap_or_default();
                return Answer::Peek(Peek {
                    now,
                    first: [
                        view.due(Range::Immediate, immediate).pop_first(),
                        view.due(Range::Timed, timed).pop_first(),
                    ],
                    latest_keyed: view.keyed(since).map(|row| row.due).max(),
                    has_held: after.is_none() && held().next().is_some(),
                    ..Peek::default()
                });
            }
            Query::RecentKeys { since } => {
                return page(view.keyed(*since).rev().filter_map(Row::key));
            }
            Query::ScanKeys { after } => {
                let in_line = view.rows().filter(|(_, row)| row.place == Place::InLine);
                let keys: BTreeSet<_> = in_line.filter_map(|(_, row)| row.key()).collect();
                return page(keys.into_iter().filter(|key| *key > after.as_str()));
            }
            Query::Fronts { keys, depth } => {
                return Answer::Fronts(keys.iter().map(|key| view.front(key, *depth)).collect());
            }
            Query::TidyKeys { keys } => return self.tidy(lane, keys, true),
            Query::ListHeld { from } => {
                let all: BTreeSet<_> =
                    held().map(|(_, row)| row.message.destination.clone()).collect();
                return Answer::Held(all.into_iter().filter(|to| to >= from).collect());
            }
            Query::Claim { range, after, newest_first, budget } => {
                let due = view.due(*range, *after);
                let skipped = if *newest_first { due.len().saturating_sub(budget.rows) } else { 0 };
                due.iter().skip(skipped).take(budget.rows).map(|position| position.seq).collect()
            }
            Query::ClaimRuns { runs, .. } => {
                let is_free = |seq: &i64| {
                    self.rows
                        .get(seq)
                        .is_some_and(|row| row.place == Place::InLine && view.is_claimable(row))
                };
                runs.concat().into_iter().filter(is_free).collect()
            }
            Query::ClaimHeld { destinations, each, budget } => {
                let free = |to| {
                    held()
                        .filter(move |(_, row)| &row.message.destination == to)
                        .filter(|(_, row)| view.is_claimable(row))
                };
                destinations
                    .iter()
                    .flat_map(|to| free(to).take(*each))
                    .take(budget.rows)
                    .map(|(seq, _)| seq)
                    .collect()
            }
            Query::ClaimAwaitingHook { .. } => unreachable!("no simulated relay has a hook"),
            Query::ClaimExpired { .. } => unreachable!("no simulated message has a deadline"),
        };
        let claim = |seq| {
            let row = self.rows.get_mut(&seq).unwrap();
            row.crashes = row.crashes.or((row.token.0 > 0).then_some(0));
            row.token = token;
            let fresh = Claimed::fresh(Position { due: row.due, seq }, row.message.clone(), 1);
            Claimed {
                attempts: row.attempts,
                crashes: row.crashes,
                history: row.history.clone(),
                ..fresh
            }
        };
        Answer::Rows(seqs.into_iter().map(claim).collect())
    }

    /// Moves one row of each key: back in line if the key is asleep, and aside if it is stuck.
    pub(super) fn tidy(&mut self, lane: Lane, keys: &[String], sets_aside: bool) -> Answer {
        let (mut woken, mut unfinished) = (Vec::new(), Vec::new());
        for key in keys {
            let has_key = |row: &Row| row.lane == lane && row.key() == Some(key);
            let is_parked = self.dead.values().any(has_key);
            let first_aside =
                self.rows.values_mut().find(|row| has_key(row) && row.place != Place::InLine);
            let is_stuck = is_parked
                || first_aside
                    .as_ref()
                    .is_some_and(|row| row.place != Place::Behind && row.token.0 < 0);
            if let Some(row) = first_aside.filter(|row| !is_parked && row.place == Place::Behind) {
                row.place = Place::InLine;
                woken.push(key.clone());
            } else if let Some(row) = self
                .rows
                .values_mut()
                .find(|row| has_key(row) && row.place == Place::InLine && row.token.0 < 0)
                && is_stuck
                && sets_aside
            {
                row.place = Place::Behind;
                unfinished.push(key.clone());
            }
        }
        Answer::Tidied { woken, unfinished }
    }

    pub(super) fn settle(&mut self, batch: &Batch, token: Token, now: i64) -> Unsettled {
        let mut unsettled = Unsettled::default();
        for (seq, write) in batch {
            let Some(row) = self.rows.get_mut(seq).filter(|row| row.token == token) else {
                unsettled.lost.insert(*seq);
                continue;
            };
            if matches!(write, Write::Bury(_)) && row.refusals > 0 {
                (row.refusals, self.refused) = (row.refusals - 1, self.refused + 1);
                unsettled.refused.insert(*seq);
                continue;
            }
            row.token = Token::RELEASED;
            if let Write::Retry(_, failed) | Write::Bury(failed) = write {
                (row.attempts, row.history) = (failed.attempts, failed.history.clone());
            }
            match write {
                Write::Retry(after, _) | Write::Postpone(after) => {
                    (row.place, row.due, row.crashes) =
                        (Place::Retrying, now + millis::of(*after), None);
                }
                Write::Bury(_) => self.dead.extend(self.rows.remove_entry(seq)),
                Write::Confirmed | Write::Delete => drop(self.rows.remove(seq)),
                Write::Hold => row.place = Place::Held,
                Write::Release => {}
                Write::RetryHook(_) => unreachable!("no simulated relay has a hook"),
            }
        }
        unsettled
    }

    pub(super) fn heartbeat(&mut self, beat: Heartbeat, now: i64) -> Pulse {
        let joined = self.workers.insert(beat.worker, (beat, now)).is_none();
        let grace = millis::of(beat.grace_at(now));
        self.workers.retain(|_, (other, at)| now - *at - millis::of(other.lease) <= grace);
        let others = self.workers.values().filter(|(other, _)| other.worker != beat.worker);
        let peers = others.map(|(other, _)| other.token.0 >> 20).sum();
        Pulse { now, joined, peers, has_replicas: peers != 0, ..Pulse::default() }
    }
}
