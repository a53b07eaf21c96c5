//! Replicas of a consumer under random faults: each stored message takes effect once and in its key's
//! order, and only a message that fails or crashes by itself becomes a dead letter.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::database::Link;
use super::table::Row;
use super::{LEASE, Shared, assert_in_order};
use crate::claims::clock::Clock;
use crate::claims::runner::News;
use crate::claims::split::{Fate, call_in_halves};
use crate::consumer::ConsumerConfig;
use crate::consumer::engine::{Call, Engine};
use crate::error::HandlerError;
use crate::message::{Destination, Message};
use crate::model::failure::Reason;
use crate::model::policy::RetryPolicy;
use crate::store::callback::Called;
use crate::store::inbox::Inbox;
use crate::store::job::{Batch, Lane, Token};
use crate::util::millis;

const LANE: Lane = Lane(1);
const MESSAGES: usize = 150;

/// What a message does to its handler, until an operator mends it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Nature {
    Good,
    FailsTwice,
    FailsPermanently,
    Crashes,
}

struct Replica {
    engine: Engine,
    database: Link,
    /// The calls under way, and when each commits.
    calls: Vec<(i64, Call, Token)>,
    paused_until: i64,
    wake: i64,
}

struct World {
    shared: Shared,
    config: Arc<ConsumerConfig>,
    has_faults: bool,
    natures: BTreeMap<i64, (Nature, Option<String>)>,
    effects: Vec<i64>,
    crashes: usize,
}

impl World {
    fn new_replica(&mut self) -> Replica {
        let engine =
            Engine::new(self.config.clone(), Token::from_random(self.shared.random.u64(..)));
        let (database, calls, paused_until, wake) = Default::default();
        Replica { engine, database, calls, paused_until, wake }
    }

    fn store_one(&mut self) {
        let (seq, random) = (self.natures.len() as i64 + 1, &mut self.shared.random);
        let nature = match random.u8(..100) {
            0 => Nature::Crashes,
            1..4 => Nature::FailsPermanently,
            4..20 => Nature::FailsTwice,
            _ => Nature::Good,
        };
        let key = (random.u8(..4) > 0).then(|| random.u8(..7).to_string());
        let message = Message::from_parts(seq.to_string(), Destination::new("x", "k"), "".into());
        let message = key.iter().fold(message, Message::with_ordering_key);
        self.shared.table.rows.insert(seq, Row::new(Arc::new(message), LANE, self.shared.now));
        self.natures.insert(seq, (nature, key));
    }

    fn check_writes(&self, batch: &Batch) {
        for (seq, write) in batch {
            if let Some((failure, retry)) = write.failure() {
                let is_its_own_fault = match (failure.reason, retry) {
                    (Reason::DeliveryLimit, None) => self.natures[seq].0 == Nature::Crashes,
                    (Reason::HandlerFailed, None) => {
                        self.natures[seq].0 == Nature::FailsPermanently
                    }
                    _ => self.natures[seq].0 == Nature::FailsTwice,
                };
                // A replica that was taken for dead may report on a row that has since been mended.
                assert!(is_its_own_fault || self.has_faults, "{seq} is charged: {failure:?}");
            }
        }
    }

    /// Runs a call to its end, as the store would. `None` if it crashes the process.
    fn finish(
        &mut self,
        Call { rows, crashes, .. }: &Call,
        token: Token,
    ) -> Option<Vec<(i64, Fate)>> {
        let seqs: Vec<_> = rows.iter().map(|row| row.position.seq).collect();
        if let Some(row) = self.shared.table.rows.get_mut(&seqs[0]).filter(|row| row.token == token)
        {
            row.crashes = crashes.or(row.crashes);
        }
        if seqs.iter().any(|seq| self.natures[seq].0 == Nature::Crashes) {
            return None;
        }
        let keys: Vec<_> = rows.iter().map(|row| row.message.ordering_key()).collect();
        let call =
            |taken: Vec<usize>| {
                let table = &mut self.shared.table;
                let error = taken.iter().find_map(|index| match self.natures[&seqs[*index]].0 {
                    Nature::FailsTwice if rows[*index].attempts < 2 => {
                        Some(HandlerError::from("later"))
                    }
                    Nature::FailsPermanently => Some(HandlerError::permanent("never")),
                    _ => None,
                });
                let are_ours = taken.iter().all(|index| {
                    table.rows.get(&seqs[*index]).is_some_and(|row| row.token == token)
                });
                if error.is_none() && are_ours {
                    self.effects.extend(
                        taken
                            .iter()
                            .filter_map(|index| Some(table.rows.remove_entry(&seqs[*index])?.0)),
                    );
                }
                std::future::ready(error.map_or(
                    if are_ours { Called::Committed } else { Called::Lost },
                    Called::Failed,
                ))
            };
        let (fates, _) = call_in_halves(&keys, call, |failures| failures >= 6).now_or_never()?;
        Some(seqs.into_iter().zip(fates).collect())
    }

    fn step_replica(&mut self, replica: &mut Replica) {
        let (now, instant, is_up) =
            (self.shared.now, self.shared.instant(), self.shared.is_database_up());
        let (mut table, mut random) =
            (std::mem::take(&mut self.shared.table), self.shared.random.fork());
        replica.database.step(
            &mut table,
            LANE,
            is_up,
            |batch| self.check_writes(batch),
            &mut random,
            now,
        );
        self.shared.table = table;
        if now < replica.paused_until {
            return;
        }
        for news in replica.database.news(now) {
            match news {
                News::Job(outcome) => drop(replica.engine.finished(outcome, instant)),
                News::Heartbeat(pulse)
                    if replica.engine.heard_heartbeat(pulse.as_ref(), instant) =>
                {
                    self.shared.wake_forgotten_keys(LANE);
                }
                News::Heartbeat(_) => {}
            }
            replica.wake = now;
        }
        let ended: Vec<_> = replica.calls.extract_if(.., |(at, ..)| *at <= now && is_up).collect();
        for (_, call, token) in ended {
            let Some(fates) = self.finish(&call, token) else {
                self.crashes += 1;
                *replica = self.new_replica();
                return;
            };
            replica.engine.call_finished(fates, true, instant);
            replica.wake = now;
        }
        if replica.engine.is_finished() {
            self.shared.table.workers.remove(&replica.engine.claims.lease.worker());
            *replica = self.new_replica();
        }
        if now < replica.wake {
            return;
        }
        let (Replica { engine, database, calls, wake, .. }, mut clock) =
            (replica, Clock::at(instant));
        let job = engine.next_job(&mut clock);
        database.start(job, &mut engine.claims, &mut clock, now + random.i64(1..6));
        while let Some(call) = engine.next_call(&mut clock) {
            assert!(call.crashes.is_none() || calls.is_empty(), "a suspect is not alone");
            calls.push((now + random.i64(1..20), call, engine.claims.lease.token()));
        }
        assert!(calls.len() <= self.config.concurrency);
        *wake = now + millis::of(clock.wake - instant);
    }

    fn strike(&mut self, replica: &mut Replica) {
        let until = self.shared.now + self.shared.random.i64(1..3 * LEASE);
        match self.shared.random.u8(..4) {
            0 => replica.paused_until = until,
            1 => *replica = self.new_replica(),
            2 => replica.engine.stop(),
            _ => self.shared.database_down_until = until,
        }
    }
}

/// Returns how many crashes there were.
fn simulate(seed: u64) -> usize {
    println!("seed {seed}");
    let mut shared = Shared::new(seed);
    let (has_faults, replicas) = (shared.random.bool(), shared.random.usize(1..=3));
    let config = ConsumerConfig {
        inbox: Inbox { lane: LANE, queue: "q".into(), name: "q".into(), period: Duration::ZERO },
        policy: RetryPolicy::ladder([Duration::from_millis(30)]).with_max_attempts(9),
        handler_timeout: Duration::MAX,
        concurrency: [1, 2, 8][shared.random.usize(..3)],
        batch: [1, 1, 16][shared.random.usize(..3)],
        window_bytes: 1 << 20,
        lease: millis::to_duration(LEASE),
    };
    let (natures, effects, crashes) = Default::default();
    let mut world =
        World { shared, config: Arc::new(config), has_faults, natures, effects, crashes };
    let mut replicas: Vec<_> = (0..replicas).map(|_| world.new_replica()).collect();
    while world.effects.len() < MESSAGES {
        if world.natures.len() < MESSAGES && world.shared.random.u8(..10) == 0 {
            world.store_one();
            if has_faults && world.shared.random.u8(..15) == 0 {
                let victim = world.shared.random.usize(..replicas.len());
                world.strike(&mut replicas[victim]);
            }
        }
        if world.shared.random.u8(..) == 0 {
            world.shared.replay_a_letter(|seq, row| {
                let nature =
                    std::mem::replace(&mut world.natures.get_mut(&seq).unwrap().0, Nature::Good);
                assert!(
                    matches!(nature, Nature::Crashes | Nature::FailsPermanently),
                    "wrongly dead: {row:?}"
                );
            });
        }
        replicas.iter_mut().for_each(|replica| world.step_replica(replica));
        world.shared.tick();
    }
    assert_in_order(
        world.effects.iter().filter_map(|seq| Some((world.natures[seq].1.as_deref()?, *seq))),
    );
    world.effects.sort_unstable();
    assert_eq!(world.effects, Vec::from_iter(1..=MESSAGES as i64));
    world.crashes
}

#[test]
fn a_consumers_decisions_give_each_message_one_effect_in_order_under_random_faults() {
    let crashes: usize = (0..120).map(simulate).sum();
    assert!(crashes > 100, "only {crashes} crashes were reached");
}
