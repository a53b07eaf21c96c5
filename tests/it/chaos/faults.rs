//! Relay processes, some of which also consume, and what befalls them and their servers.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Instant;

use tokio::process::Child;
use tokio::time::sleep;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    RelayKilled,
    RelayPaused,
    ConnectionCut,
    ConnectionSilenced,
    Alarm,
    BrokerKilled,
    PostgresRestarted,
    /// A message whose handler aborts its process. A run with consumers begins with the only one.
    HandlerCrashed,
}
use Fault::*;

/// Each fault and its weight. A run begins with one of each.
const MENU: [(Fault, usize); KINDS] = [
    (RelayKilled, 8),
    (RelayPaused, 4),
    (ConnectionCut, 12),
    (ConnectionSilenced, 4),
    (Alarm, 1),
    (BrokerKilled, 1),
    (PostgresRestarted, 2),
];
pub const KINDS: usize = 7;

struct Relay<'a> {
    /// For a consumer, the test that plays it.
    role: Option<&'a str>,
    process: Child,
    link: Proxy,
    /// When its pause or silence ends.
    recovers_at: Option<Instant>,
}

pub struct Stage<'a, DB: TestDb> {
    w: &'a World<DB>,
    rabbit: &'a Server,
    postgres: &'a Server,
    relays: Vec<Relay<'a>>,
    random: fastrand::Rng,
    struck: BTreeMap<Fault, usize>,
}

impl<'a, DB: TestDb> Stage<'a, DB> {
    pub fn new(w: &'a World<DB>, rabbit: &'a Server, postgres: &'a Server, seed: u64) -> Self {
        let (random, (relays, struck)) = (fastrand::Rng::with_seed(seed), Default::default());
        Self { w, rabbit, postgres, relays, random, struck }
    }

    pub async fn add(&mut self, role: Option<&'a str>) {
        let link = Proxy::tcp(&self.w.url).await;
        let process = Self::spawn(self.w, &link, role);
        self.relays.push(Relay { role, process, link, recovers_at: None });
    }

    fn spawn(w: &World<DB>, link: &Proxy, role: Option<&str>) -> Child {
        let mut process = match role {
            Some(test) => respawn(test, &format!("consume {}", w.named(super::ledger::QUEUE))),
            None => command("", ""),
        };
        process.args(role.is_none().then_some("relay")).stderr(Stdio::null());
        process.env("DATABASE_URL", &w.database_url).env("AMQP_URL", &link.url).spawn().unwrap()
    }

    fn choose(&mut self, round: usize) -> Fault {
        let has_consumers = self.relays.iter().any(|relay| relay.role.is_some());
        let Some(round) = round.checked_sub(has_consumers.into()) else { return HandlerCrashed };
        let menu = MENU.iter().filter(|(fault, _)| DB::POSTGRES || *fault != PostgresRestarted);
        let weighted: Vec<_> =
            menu.clone().flat_map(|(fault, weight)| vec![*fault; *weight]).collect();
        menu.map(|(fault, _)| *fault)
            .nth(round)
            .unwrap_or(weighted[self.random.usize(..weighted.len())])
    }

    pub async fn strike(&mut self, round: usize) {
        sleep(ms(self.random.u64(..600))).await;
        self.recover(Instant::now()).await;
        let fault = self.choose(round);
        *self.struck.entry(fault).or_default() += 1;
        let (coin, lasts) = (self.random.bool(), ms(self.random.u64(..25_000)));
        let victim = self.random.usize(..self.relays.len());
        let relay = &mut self.relays[victim];
        match fault {
            RelayKilled => {
                relay.process.kill().await.unwrap();
                relay.process = Self::spawn(self.w, &relay.link, relay.role);
            }
            RelayPaused => {
                // One that is paused in a write keeps SQLite's lock, and nothing else would happen.
                let lock = if DB::POSTGRES { None } else { Some(self.w.lock_table().await) };
                signal(&relay.process, "STOP").await;
                drop(lock);
                relay.recovers_at = Some(Instant::now() + lasts);
            }
            HandlerCrashed => self.w.enqueue([super::ledger::crashing_message(self.w)]).await,
            ConnectionCut => relay.link.cut(),
            ConnectionSilenced => {
                relay.link.set(|faults| faults.silent = true);
                relay.recovers_at = Some(Instant::now() + lasts);
            }
            Alarm => {
                let resource = if coin { "memory" } else { "disk" };
                self.rabbit.alarm(resource, true).await;
                sleep(lasts / 10).await;
                self.rabbit.alarm(resource, false).await;
            }
            BrokerKilled => {
                self.rabbit.kill().await;
                self.rabbit.start().await;
            }
            PostgresRestarted => {
                if coin {
                    self.postgres.kill().await
                } else {
                    self.postgres.stop().await
                }
                self.postgres.start().await;
            }
        }
    }

    /// Ends the pauses and silences that are over by `now`.
    async fn recover(&mut self, now: Instant) {
        for relay in &mut self.relays {
            // A consumer has crashed, or a process that started while Postgres was down gave up.
            if relay.process.try_wait().unwrap().is_some() {
                relay.process = Self::spawn(self.w, &relay.link, relay.role);
            }
            if relay.recovers_at.take_if(|at| *at <= now).is_some() {
                relay.link.heal();
                signal(&relay.process, "CONT").await;
            }
        }
    }

    /// Ends all faults, restarts what has crashed, and says how many of each there were.
    pub async fn calm(&mut self) -> BTreeMap<Fault, usize> {
        self.recover(Instant::now() + PATIENCE).await;
        self.struck.clone()
    }
}
