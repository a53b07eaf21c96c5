//! Runs real engines against models of the database and the broker, on a simulated clock, with
//! random faults, and checks promises 1 to 6.

mod table;
mod wire;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::time::Instant;

use super::Settings;
use super::clock::Clock;
use super::engine::Engine;
use super::settler::Batch;
use crate::broker::verdict::{Report, Verdict};
use crate::message::{Checked, Message};
use crate::model::failure::Reason;
use crate::model::health::BrokerState;
use crate::model::policy::{RetryPolicy, Rules};
use crate::store::claim::{Budget, Found, Query};
use crate::store::insert::Stamp;
use crate::store::settle::{Unsettled, Write};
use crate::util::millis;
use table::{Row, Table};
use wire::{BAD, FULL, GOOD, Queue, Wire, destination};

const LEASE: i64 = 1000;
const START: i64 = 1_000_000;
const MESSAGES: i64 = 150;

#[derive(Clone, Copy, Debug)]
struct Case {
    seed: u64,
    relays: usize,
    window: usize,
    faults: bool,
    bad_messages: bool,
    /// Whether some confirms take longer than a lease.
    slow: bool,
}

/// Database work: it takes effect at one time, and the answer arrives at a later one.
enum Work {
    Seek(Arc<Query>),
    Settle(Batch),
    Found(Option<Found>),
    Settled(Option<Unsettled>),
    Born(Checked, i64, Instant),
}

struct Relay {
    engine: Engine,
    stamp: Stamp,
    wire: Wire,
    work: Vec<(i64, Work)>,
    paused_until: i64,
    wake: i64,
}

struct World {
    case: Case,
    random: fastrand::Rng,
    epoch: Instant,
    now: i64,
    relays: Vec<Relay>,
    table: Table,
    queue: Queue,
    /// Rows in open transactions, and when those commit.
    uncommitted: Vec<(i64, i64, Row)>,
    /// Every accepted message, and when it is due.
    accepted: BTreeMap<i64, (Arc<Message>, i64)>,
    database_down_until: i64,
    /// How many windows the faults so far may have duplicated.
    excuses: usize,
}

impl World {
    fn instant(&self) -> Instant {
        self.epoch + millis::to_duration(self.now - START)
    }

    fn new_relay(&mut self) -> Relay {
        let mut rules = Rules {
            fallback: RetryPolicy::ladder([Duration::from_millis(30)]),
            ..Rules::default()
        };
        rules
            .by_destination
            .insert(destination(FULL), rules.fallback.clone().with_max_attempts(99));
        let (window, lease) =
            (Budget { rows: self.case.window, bytes: 1 << 20 }, millis::to_duration(LEASE));
        let settings = Arc::new(Settings { window, lease, rules, ..Settings::default() });
        // The relay's own wall clock is ten minutes off.
        let wall = millis::to_time(self.now + 600_000);
        let engine = Engine::new(settings, self.instant(), wall, self.random.u64(..));
        let stamp = Stamp { token: self.random.i64(1..), lease: LEASE };
        Relay { engine, stamp, wire: Wire::default(), work: Vec::new(), paused_until: 0, wake: 0 }
    }

    fn produce(&mut self) {
        let (seq, now, instant) = (self.accepted.len() as i64 + 1, self.now, self.instant());
        let random = &mut self.random;
        let fate = match random.u8(..12) {
            0 if self.case.bad_messages => BAD[random.usize(..BAD.len())].0,
            1 | 2 => FULL,
            _ => GOOD,
        };
        let mut message = Message::from_parts(seq.to_string(), destination(fate), "".into());
        // Only messages whose transactions do not overlap have an order.
        let key = random.u8(..7).to_string();
        let is_open =
            self.uncommitted.iter().any(|(.., row)| row.message.ordering_key() == Some(&key));
        if random.bool() && !is_open {
            message = message.with_ordering_key(key);
        } else if random.u8(..8) == 0 {
            message = message.with_delay(Duration::from_millis(random.u64(..3000)));
        }
        let due = now + message.delay().map_or(0, millis::of);
        let checked = Checked { message: Arc::new(message), properties: vec![0] };
        let mut row = Row::new(checked.message.clone(), due);
        self.accepted.insert(seq, (checked.message.clone(), due));
        let relay = &mut self.relays[random.usize(..self.case.relays)];
        let is_awake = relay.paused_until <= now;
        if is_awake && random.bool() && relay.engine.admit(&checked) {
            (row.token, row.lease_until) = (relay.stamp.token, now + LEASE);
            self.table.rows.insert(seq, row);
            relay.work.push((now + 2, Work::Born(checked, seq, instant)));
            return;
        }
        if is_awake && random.bool() {
            let keyed = u64::from(row.message.ordering_key.is_some());
            relay.engine.announce(1 - keyed, keyed, instant);
            relay.wake = now;
        }
        let commit_at = now + if random.u8(..10) == 0 { random.i64(0..1500) } else { 1 };
        self.uncommitted.push((commit_at, seq, row));
    }

    fn strike(&mut self) {
        let (index, until) =
            (self.random.usize(..self.case.relays), self.now + self.random.i64(1..3 * LEASE));
        let wire = &mut self.relays[index].wire;
        self.excuses += 1;
        match self.random.u8(..6) {
            0 => wire.cut(&Verdict::Lost, BrokerState::Connecting, self.now + 5),
            1 => wire.cut(&Verdict::Lost, BrokerState::Down(String::new()), until),
            2 if wire.state == BrokerState::Connected => {
                wire.enter(BrokerState::Blocked(String::new()), until);
                self.excuses -= 1;
            }
            3 => self.relays[index].paused_until = until,
            4 => self.relays[index] = self.new_relay(),
            _ => {
                self.database_down_until = until;
                self.excuses += self.case.relays - 1;
            }
        }
    }

    /// Promises 2, 4 and 5: only what has arrived is deleted, and only a culprit is charged.
    fn check_writes(&self, batch: &Batch) {
        for (seq, write) in batch.iter() {
            if let Write::Delete(_) = write {
                assert!(self.queue.arrivals.contains(seq), "{seq} is deleted, but never arrived");
            } else if let Write::Retry(_, failed) | Write::Bury(failed) = write {
                let failure = failed.history.0.last().unwrap();
                let fate = (&*failure.destination.routing_key, failure.reason);
                assert!(
                    fate == (FULL, Reason::Nacked) || BAD.contains(&fate),
                    "{seq} is charged: {fate:?}"
                );
            }
        }
    }

    fn step_database(&mut self, relay: &mut Relay) {
        let now = self.now;
        for (at, work) in relay.work.iter_mut().filter(|(at, _)| *at <= now) {
            // When the database is down, a write may still commit, with its answer lost.
            let is_up = now >= self.database_down_until;
            let runs = is_up || self.random.u8(..4) == 0;
            *work = match work {
                Work::Seek(query) => Work::Found(
                    runs.then(|| self.table.seek(query, relay.stamp, now)).filter(|_| is_up),
                ),
                Work::Settle(batch) => {
                    self.check_writes(batch);
                    Work::Settled(
                        runs.then(|| self.table.settle(batch, relay.stamp, now)).filter(|_| is_up),
                    )
                }
                _ => continue,
            };
            *at = now + self.random.i64(0..6);
        }
    }

    fn step_relay(&mut self, relay: &mut Relay) {
        let (now, instant) = (self.now, self.instant());
        self.step_database(relay);
        let slowest = if self.case.slow { 2 * LEASE } else { 5 };
        relay.wire.step(&mut self.queue, slowest, &mut self.random, now);
        let Relay { engine, wire, work, paused_until, wake, .. } = relay;
        if now < *paused_until {
            return;
        }
        for report in wire.reports.drain(..) {
            match report {
                Report::Verdict(seq, verdict) => engine.verdict(seq, verdict, instant),
                Report::State(state) => engine.broker_changed(state, instant),
                Report::Disconnected(_) | Report::Took(_) => {}
                Report::VirtualHost(_) | Report::Undeclared(_) => {}
            }
            *wake = now;
        }
        for (_, answer) in work.extract_if(.., |(at, _)| *at <= now) {
            match answer {
                Work::Found(found) => engine.answered(found, instant),
                Work::Settled(outcome) => drop(engine.written(outcome.as_ref(), instant)),
                Work::Born(new, seq, began) => engine.born(vec![(new, Some(seq))], began, instant),
                Work::Seek(_) | Work::Settle(_) => unreachable!("the database has answered"),
            }
            *wake = now;
        }
        if now < *wake {
            return;
        }
        let mut clock = Clock::at(instant);
        work.extend(
            engine
                .next_query(&mut clock)
                .map(|query| (now + self.random.i64(1..6), Work::Seek(query))),
        );
        while let Some(outgoing) = engine.next_send(&mut clock) {
            assert!(now >= self.accepted[&outgoing.seq].1, "{} is sent early", outgoing.seq);
            wire.send(outgoing, now);
        }
        let batch = engine.next_batch(false, &mut clock);
        work.extend(batch.map(|batch| (now + self.random.i64(1..6), Work::Settle(batch))));
        assert!(engine.claimed() <= self.case.window);
        *wake = now + millis::of(clock.wake - instant);
    }

    fn step(&mut self) {
        let producing = (self.accepted.len() as i64) < MESSAGES;
        if producing && self.random.u8(..50) == 0 {
            (0..self.random.u8(1..10)).for_each(|_| self.produce());
        }
        if producing && self.case.faults && self.random.u8(..150) == 0 {
            self.strike();
        }
        let now = self.now;
        let committed = self.uncommitted.extract_if(.., |(at, ..)| *at <= now);
        self.table.rows.extend(committed.map(|(_, seq, row)| (seq, row)));
        // An operator corrects and replays a dead letter now and then.
        if self.random.u8(..) == 0
            && let Some((seq, mut row)) = self.table.dead.pop_last()
        {
            row.readdress(destination(GOOD));
            self.table.rows.insert(seq, Row { due: now, attempts: 0, ..row });
        }
        let mut relays = std::mem::take(&mut self.relays);
        relays.iter_mut().for_each(|relay| self.step_relay(relay));
        self.relays = relays;
        self.now += 1;
    }

    fn is_done(&self) -> bool {
        let is_idle = |relay: &Relay| relay.engine.claimed() == 0 && !relay.wire.is_busy();
        self.accepted.len() as i64 >= MESSAGES
            && self.uncommitted.len() + self.table.rows.len() + self.table.dead.len() == 0
            && self.relays.iter().all(is_idle)
    }
}

fn simulate(case: Case) {
    let (relays, table, queue, uncommitted, accepted) = Default::default();
    let (random, epoch) = (fastrand::Rng::with_seed(case.seed), Instant::now());
    let (now, database_down_until, excuses) = (START, 0, 0);
    let mut world = World {
        case,
        random,
        epoch,
        now,
        relays,
        table,
        queue,
        uncommitted,
        accepted,
        database_down_until,
        excuses,
    };
    world.relays = (0..case.relays).map(|_| world.new_relay()).collect();
    while !world.is_done() {
        assert!(world.now < START + 120_000, "stuck with {:#?}", world.table.rows);
        world.step();
    }

    let (mut arrived, mut latest) = (HashSet::new(), HashMap::new());
    for seq in world.queue.arrivals.iter().filter(|seq| arrived.insert(**seq)) {
        if let Some(key) = world.accepted[seq].0.ordering_key() {
            assert!(latest.insert(key, seq) < Some(seq), "promise 6: {seq} came after a later one");
        }
    }
    assert_eq!(arrived.len(), world.accepted.len(), "promise 1: some are lost");
    let duplicates = world.queue.arrivals.len() - arrived.len();
    let allowed = (world.excuses + world.queue.surprises) * case.window;
    assert!(
        duplicates <= allowed,
        "promise 3: {duplicates} duplicates, where {allowed} are excused"
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_relays_decisions_keep_every_promise_under_random_faults(
        (seed, faults, bad_messages, slow) in any::<(u64, bool, bool, bool)>(),
        relays in 1..=3_usize,
        window in prop::sample::select(vec![1, 4, 16, 64]),
    ) {
        simulate(Case { seed, relays, window, faults, bad_messages, slow });
    }
}
