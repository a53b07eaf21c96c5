//! Relays under random faults: nothing is lost, sent early, wrongly charged or out of order, and
//! only a fault makes duplicates.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::database::Link;
use super::table::Row;
use super::wire::{BAD, FULL, GOOD, Queue, SILENT, Wire, destination};
use super::{LEASE, Shared, assert_in_order};
use crate::broker::verdict::{Report, Verdict};
use crate::claims::clock::Clock;
use crate::claims::runner::News;
use crate::message::{Checked, Message};
use crate::model::failure::Reason;
use crate::model::health::BrokerState;
use crate::model::policy::{RetryPolicy, Rules};
use crate::relay::RelayConfig;
use crate::relay::engine::Engine;
use crate::store::job::{Batch, Budget, Lane, Token, Write};
use crate::store::notify::Arrivals;
use crate::tuning::PIPELINE;
use crate::util::millis;

#[derive(Clone, Copy, Debug)]
struct Case {
    seed: u64,
    relays: usize,
    window: usize,
    messages: i64,
    /// The most messages that are produced at once.
    burst: u32,
    faults: bool,
    bad_messages: bool,
    /// Whether some confirms take longer than a lease.
    slow: bool,
}

/// How often the runs have reached each rare state.
#[derive(Debug, Default)]
struct Reached {
    overdue_confirms: usize,
    refused_rows: usize,
    shutdowns: usize,
    full_pipelines: usize,
    held_rows: usize,
}

struct Relay {
    engine: Engine,
    wire: Wire,
    database: Link,
    /// Rows that were born claimed, and when the insert's answer arrives.
    born: Vec<(i64, Checked, i64)>,
    paused_until: i64,
    /// When a shutdown stops waiting for the broker.
    gives_up_at: Option<i64>,
    wake: i64,
}

struct World<'a> {
    case: Case,
    shared: Shared,
    relays: Vec<Relay>,
    queue: Queue,
    /// Rows in open transactions, and when those commit.
    uncommitted: Vec<(i64, i64, Row)>,
    /// Every accepted message, and when it is due.
    accepted: BTreeMap<i64, (Arc<Message>, i64)>,
    /// How many windows the faults so far may have duplicated.
    excuses: usize,
    reached: &'a mut Reached,
}

/// Only what has arrived is deleted, and only a culprit is charged.
fn check_writes(batch: &Batch, queue: &Queue) {
    for (seq, write) in batch {
        assert!(
            !write.is_deletion() || queue.arrivals.contains(seq),
            "{seq} is deleted, but never arrived"
        );
        if let Some((failure, _)) = write.failure() {
            let fate = (&*failure.destination.routing_key, failure.reason);
            assert!(
                fate == (FULL, Reason::Nacked) || BAD.contains(&fate),
                "{seq} is charged: {fate:?}"
            );
        }
    }
}

impl World<'_> {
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
        let config = RelayConfig { window, lease, confirm_timeout: lease, rules, has_hook: false };
        let engine = Engine::new(
            Arc::new(config),
            Token::from_random(self.shared.random.u64(..)),
            self.shared.instant(),
        );
        let (wire, database, born, paused_until, gives_up_at, wake) = Default::default();
        Relay { engine, wire, database, born, paused_until, gives_up_at, wake }
    }

    fn produce(&mut self) {
        let (seq, now, instant) =
            (self.accepted.len() as i64 + 1, self.shared.now, self.shared.instant());
        let random = &mut self.shared.random;
        let fate = match random.u8(..24) {
            0 | 1 if self.case.bad_messages => BAD[random.usize(..BAD.len())].0,
            2 if self.case.faults => SILENT,
            3..6 => FULL,
            _ => GOOD,
        };
        let mut message = Message::from_parts(seq.to_string(), destination(fate), "".into());
        // Only messages whose transactions do not overlap have an order.
        let key = random.u8(..7).to_string();
        let is_open = self.uncommitted.iter().any(|(.., row)| row.key() == Some(&key));
        if random.bool() && !is_open {
            message = message.with_ordering_key(key);
        } else if random.u8(..8) == 0 {
            message = message.with_delay(Duration::from_millis(random.u64(..3000)));
        }
        let due = now + message.delay().map_or(0, millis::of);
        let checked = Checked { message: Arc::new(message), properties: vec![0] };
        let mut row = Row::new(checked.message.clone(), Lane::OUTGOING, due);
        row.refusals = u32::from(random.u8(..20) == 0);
        self.accepted.insert(seq, (checked.message.clone(), due));
        let relay = &mut self.relays[random.usize(..self.case.relays)];
        let is_awake = relay.paused_until <= now;
        if is_awake && random.bool() && relay.engine.admit(&checked, instant) {
            self.shared
                .table
                .rows
                .insert(seq, Row { token: relay.engine.claims.lease.token(), ..row });
            return relay.born.push((now + 2, checked, seq));
        }
        if is_awake && random.bool() {
            let mut arrivals = Arrivals::default();
            arrivals.add(row.key().is_some());
            relay.engine.claims.poller.announce(arrivals, instant);
            relay.wake = now;
        }
        let commit_at = now + if random.u8(..10) == 0 { random.i64(0..1500) } else { 1 };
        self.uncommitted.push((commit_at, seq, row));
    }

    fn strike(&mut self) {
        let Shared { random, now, .. } = &mut self.shared;
        let (index, until) = (random.usize(..self.case.relays), *now + random.i64(1..3 * LEASE));
        let relay = &mut self.relays[index];
        self.excuses += 1;
        match random.u8(..7) {
            0 => relay.wire.cut(&Verdict::Lost, BrokerState::Connecting, *now + 5),
            1 => relay.wire.cut(&Verdict::Lost, BrokerState::Down(String::new()), until),
            2 if relay.wire.state == BrokerState::Connected => {
                relay.wire.enter(BrokerState::Blocked(String::new()), until);
                self.excuses -= 1;
            }
            3 => relay.paused_until = until,
            4 => self.relays[index] = self.new_relay(),
            5 => {
                relay.engine.stop();
                (relay.gives_up_at, relay.wake) = (Some(until), *now);
                // Only what it gives up unconfirmed may be duplicated.
                self.excuses -= 1;
            }
            _ => {
                self.shared.database_down_until = until;
                self.excuses += self.case.relays - 1;
            }
        }
    }

    fn step_relay(&mut self, relay: &mut Relay) {
        let (instant, is_up) = (self.shared.instant(), self.shared.is_database_up());
        let Shared { table, random, now, .. } = &mut self.shared;
        let (now, Relay { engine, wire, database, born, paused_until, gives_up_at, wake }) =
            (*now, &mut *relay);
        database.step(
            table,
            Lane::OUTGOING,
            is_up,
            |batch| check_writes(batch, &self.queue),
            random,
            now,
        );
        wire.step(&mut self.queue, if self.case.slow { 2 * LEASE } else { 5 }, random, now);
        if now < *paused_until {
            return;
        }
        for report in wire.reports.drain(..) {
            match report {
                Report::Verdict(seq, verdict) => {
                    self.reached.overdue_confirms += usize::from(verdict == Verdict::Overdue);
                    engine.verdict(seq, verdict, instant);
                }
                Report::State(state) if gives_up_at.is_none_or(|at| now < at) => {
                    engine.broker_changed(state, instant)
                }
                _ => {}
            }
            *wake = now;
        }
        for (_, new, seq) in born.extract_if(.., |(at, ..)| *at <= now) {
            engine.born(vec![(new, Some(seq))]);
            *wake = now;
        }
        for news in database.news(now) {
            match news {
                News::Job(outcome) => {
                    let settled = engine.finished(outcome, instant);
                    self.reached.held_rows +=
                        settled.iter().filter(|one| matches!(one.write, Write::Hold)).count();
                }
                News::Heartbeat(pulse)
                    if engine.claims.heard_heartbeat(pulse.as_ref(), instant) =>
                {
                    self.shared.wake_forgotten_keys(Lane::OUTGOING);
                }
                News::Heartbeat(_) => {}
            }
            *wake = now;
        }
        if now < *wake {
            return;
        }
        if gives_up_at.is_some_and(|at| now >= at) {
            self.excuses += engine.give_up().min(1);
        }
        if engine.is_finished() {
            let table = &mut self.shared.table;
            let has_claims =
                table.rows.values().any(|row| row.token == engine.claims.lease.token());
            assert!(!has_claims || self.excuses > 0, "a shutdown left claims behind");
            table.workers.remove(&engine.claims.lease.worker());
            self.reached.shutdowns += 1;
            *relay = self.new_relay();
            return;
        }
        let mut clock = Clock::at(instant);
        while let Some(outgoing) = engine.next_send(&mut clock) {
            assert!(now >= self.accepted[&outgoing.seq].1, "{} is sent early", outgoing.seq);
            wire.send(outgoing, now);
        }
        let job = engine.next_job(false, &mut clock);
        database.start(job, &mut engine.claims, &mut clock, now + self.shared.random.i64(1..6));
        assert!(engine.claims.window.len() <= self.case.window);
        self.reached.full_pipelines += usize::from(engine.claims.window.active() >= PIPELINE);
        *wake = now + millis::of(clock.wake - instant);
    }

    fn step(&mut self) {
        let is_producing = (self.accepted.len() as i64) < self.case.messages;
        if is_producing && self.shared.random.u8(..50) == 0 {
            (0..self.shared.random.u32(1..self.case.burst)).for_each(|_| self.produce());
        }
        if is_producing && self.case.faults && self.shared.random.u8(..150) == 0 {
            self.strike();
        }
        let committed = self.uncommitted.extract_if(.., |(at, ..)| *at <= self.shared.now);
        self.shared.table.rows.extend(committed.map(|(_, seq, row)| (seq, row)));
        if self.shared.random.u8(..) == 0 {
            self.shared.replay_a_letter(|_, row| row.readdress(destination(GOOD)));
        }
        let mut relays = std::mem::take(&mut self.relays);
        relays.iter_mut().for_each(|relay| self.step_relay(relay));
        self.relays = relays;
        self.shared.tick();
    }

    fn is_done(&self) -> bool {
        let is_idle =
            |relay: &Relay| relay.engine.claims.window.is_empty() && !relay.wire.is_busy();
        self.accepted.len() as i64 >= self.case.messages
            && self.uncommitted.len() + self.shared.table.rows.len() + self.shared.table.dead.len()
                == 0
            && self.relays.iter().all(is_idle)
    }
}

fn simulate(case: Case, reached: &mut Reached) {
    println!("{case:?}");
    let (relays, queue, uncommitted, accepted, excuses) = Default::default();
    let mut world = World {
        case,
        shared: Shared::new(case.seed),
        relays,
        queue,
        uncommitted,
        accepted,
        excuses,
        reached,
    };
    world.relays = (0..case.relays).map(|_| world.new_relay()).collect();
    while !world.is_done() {
        world.step();
    }
    let mut arrived = HashSet::new();
    let first_arrivals = world.queue.arrivals.iter().filter(|seq| arrived.insert(**seq));
    assert_in_order(
        first_arrivals.filter_map(|seq| Some((world.accepted[seq].0.ordering_key()?, *seq))),
    );
    assert_eq!(arrived.len(), world.accepted.len(), "some are lost");
    let duplicates = world.queue.arrivals.len() - arrived.len();
    let allowed = (world.excuses + world.queue.surprises) * case.window;
    assert!(duplicates <= allowed, "{duplicates} duplicates, where {allowed} are excused");
    world.reached.refused_rows += world.shared.table.refused;
}

#[test]
fn the_relays_decisions_keep_every_promise_under_random_faults() {
    let mut reached = Reached::default();
    for seed in 0..160 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [faults, bad_messages, slow] = [(); 3].map(|()| random.bool());
        let (relays, window) = (random.usize(1..=3), [1, 4, 16, 64][random.usize(..4)]);
        simulate(
            Case { seed, relays, window, messages: 150, burst: 10, faults, bad_messages, slow },
            &mut reached,
        );
    }
    let Reached { overdue_confirms, refused_rows, shutdowns, held_rows, .. } = reached;
    assert!(
        [overdue_confirms, refused_rows, shutdowns, held_rows].iter().all(|count| *count > 10),
        "{reached:?}"
    );
}

#[test]
fn a_backlog_larger_than_the_pipeline_keeps_them_too() {
    let mut reached = Reached::default();
    for seed in 0..3 {
        let case = Case {
            seed,
            relays: 1,
            window: 4096,
            messages: 3000,
            burst: 4000,
            faults: false,
            bad_messages: false,
            slow: true,
        };
        simulate(case, &mut reached);
    }
    assert!(reached.full_pipelines > 0, "{reached:?}");
}
