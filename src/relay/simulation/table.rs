//! A model of the store: what its SQL does to committed rows, at a given time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::message::{Destination, Message};
use crate::model::failure::History;
use crate::store::claim::{Claimed, Found, Keys, Position, Query, Scope, Survey};
use crate::store::insert::Stamp;
use crate::store::settle::{Unsettled, Write};
use crate::util::millis;

/// Far smaller than the real one, so that the walk takes several steps.
const PAGE: usize = 3;

#[derive(Clone, Debug)]
pub(super) struct Row {
    pub(super) message: Arc<Message>,
    pub(super) due: i64,
    pub(super) token: i64,
    pub(super) lease_until: i64,
    pub(super) attempts: u32,
    pub(super) history: History,
}

impl Row {
    pub(super) fn new(message: Arc<Message>, due: i64) -> Self {
        Self { message, due, token: 0, lease_until: 0, attempts: 0, history: History::default() }
    }

    fn is_free(&self, now: i64) -> bool {
        self.due <= now && self.lease_until <= now
    }

    pub(super) fn readdress(&mut self, to: Destination) {
        Arc::make_mut(&mut self.message).destination = to;
    }
}

#[derive(Default)]
pub(super) struct Table {
    pub(super) rows: BTreeMap<i64, Row>,
    pub(super) dead: BTreeMap<i64, Row>,
}

impl Table {
    fn claimable(&self, after: Position, scope: &Scope, now: i64) -> BTreeSet<Position> {
        let in_scope = |to| match scope {
            Scope::Except(held) => !held.iter().any(|held| held.covers(to)),
            Scope::Only(held) => held.covers(to),
        };
        (self.rows.iter())
            .filter(|(_, row)| row.message.ordering_key.is_none() && row.is_free(now))
            .filter(|(_, row)| in_scope(&row.message.destination))
            .map(|(&seq, row)| Position { due: row.due, seq })
            .filter(|position| *position > after)
            .collect()
    }

    fn keyed(&self, since: i64, now: i64) -> impl Iterator<Item = (&str, i64)> {
        let free = self.rows.values().filter(move |row| row.due > since && row.is_free(now));
        free.filter_map(|row| Some((row.message.ordering_key()?, row.due)))
    }

    fn free_front(&self, key: &str, now: i64) -> Vec<i64> {
        let has_key = |(_, row): &(&i64, &Row)| row.message.ordering_key() == Some(key);
        let parked_at = self.dead.iter().find(has_key).map_or(i64::MAX, |(seq, _)| *seq);
        let front = self.rows.iter().filter(has_key);
        front
            .take_while(|(seq, row)| **seq < parked_at && row.is_free(now))
            .map(|(seq, _)| *seq)
            .collect()
    }

    fn heads(&self, keys: BTreeSet<&str>, now: i64) -> Found {
        let page: Vec<_> = keys.into_iter().take(PAGE).collect();
        let ready = page.iter().filter_map(|key| {
            let head = &self.rows[self.free_front(key, now).first()?];
            Some((key.to_string(), head.message.destination.clone()))
        });
        Found::Keys(Keys {
            ready: ready.collect(),
            stopped_at: page.get(PAGE - 1).map(|key| key.to_string()),
        })
    }

    pub(super) fn seek(&mut self, query: &Query, stamp: Stamp, now: i64) -> Found {
        let seqs: Vec<i64> = match query {
            Query::Survey { after, keyed_since, except } => {
                let first_claimable =
                    self.claimable(*after, &Scope::Except(except.clone()), now).pop_first();
                let latest_keyed = self.keyed(*keyed_since, now).map(|(_, due)| due).max();
                return Found::Survey(Survey { now, first_claimable, latest_keyed });
            }
            Query::RecentKeys { since } => {
                return self.heads(self.keyed(*since, now).map(|(key, _)| key).collect(), now);
            }
            Query::WalkKeys { after } => {
                let keys = self.rows.values().filter_map(|row| row.message.ordering_key());
                return self.heads(keys.filter(|key| *key > after.as_str()).collect(), now);
            }
            Query::Claim { after, scope, budget } => self
                .claimable(*after, scope, now)
                .iter()
                .take(budget.rows)
                .map(|at| at.seq)
                .collect(),
            Query::ClaimKeys { keys, run, .. } => keys
                .iter()
                .flat_map(|key| self.free_front(key, now).into_iter().take(*run))
                .collect(),
        };
        let claim = |seq| {
            let row = self.rows.get_mut(&seq).unwrap();
            (row.token, row.lease_until) = (stamp.token, now + stamp.lease);
            Claimed {
                position: Position { due: row.due, seq },
                message: row.message.clone(),
                properties_size: 1,
                attempts: row.attempts,
                hook_failures: 0,
                history: row.history.clone(),
                damage: None,
            }
        };
        Found::Rows(seqs.into_iter().map(claim).collect())
    }

    pub(super) fn settle(&mut self, changes: &[(i64, Write)], stamp: Stamp, now: i64) -> Unsettled {
        let mut unsettled = Unsettled::default();
        for (seq, write) in changes {
            let Some(row) = self.rows.get_mut(seq).filter(|row| row.token == stamp.token) else {
                unsettled.lost.insert(*seq);
                continue;
            };
            (row.token, row.lease_until) = (0, now);
            if let Write::Retry(_, failed) | Write::Bury(failed) = write {
                (row.attempts, row.history) = (failed.attempts, failed.history.clone());
                row.readdress(failed.destination.clone());
            }
            match write {
                Write::Renew => (row.token, row.lease_until) = (stamp.token, now + stamp.lease),
                Write::Retry(after, _) | Write::Defer(after) | Write::Postpone(after) => {
                    row.due = now + millis::of(*after)
                }
                Write::Bury(_) => self.dead.extend(self.rows.remove_entry(seq)),
                Write::Delete(_) => drop(self.rows.remove(seq)),
                Write::Release => {}
            }
        }
        unsettled
    }
}
