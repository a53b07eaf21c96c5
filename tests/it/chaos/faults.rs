//! Relay processes, some of which also consume, and what befalls them and their servers.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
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
    /// The consumers freeze for good while one is subscribed, and others start. The broker goes on
    /// holding deliveries for the frozen reader, and its successor must not get ahead of those.
    ReaderFrozen,
}
use Fault::*;

/// Each fault and its weight. A run begins with one of each.
const MENU: [(Fault, usize); 8] = [
    (RelayKilled, 8),
    (RelayPaused, 4),
    (ConnectionCut, 12),
    (ConnectionSilenced, 4),
    (Alarm, 1),
    (BrokerKilled, 1),
    (PostgresRestarted, 2),
    (ReaderFrozen, 2),
];
/// Well past the lease of 5 s, after which another replica becomes the reader.
const FROZEN_FOR: Duration = Duration::from_secs(10);

struct Relay<'a> {
    /// For a consumer, the test that plays it.
    role: Option<&'a str>,
    process: Child,
    link: Proxy,
    /// When its pause or silence ends.
    recovers_at: Option<Instant>,
}

async fn pause<DB: TestDb>(w: &World<DB>, process: &Child) {
    // One that is paused in a write keeps SQLite's lock, and nothing else would happen.
    let _lock = if DB::POSTGRES { None } else { Some(w.lock_table().await) };
    signal(process, "STOP").await;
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

    fn has_consumers(&self) -> bool {
        self.relays.iter().any(|relay| relay.role.is_some())
    }

    fn menu(&self) -> impl Iterator<Item = &'static (Fault, usize)> + Clone + use<DB> {
        let has_consumers = self.has_consumers();
        MENU.iter().filter(move |(fault, _)| match fault {
            PostgresRestarted => DB::POSTGRES,
            ReaderFrozen => has_consumers,
            _ => true,
        })
    }

    /// How many rounds it takes for each kind of fault to strike.
    pub fn kinds(&self) -> usize {
        self.menu().count() + usize::from(self.has_consumers())
    }

    fn choose(&mut self, round: usize) -> Fault {
        let Some(round) = round.checked_sub(self.has_consumers().into()) else {
            return HandlerCrashed;
        };
        let menu = self.menu();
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
                pause(self.w, &relay.process).await;
                relay.recovers_at = Some(Instant::now() + lasts);
            }
            HandlerCrashed => self.w.enqueue([super::ledger::crashing_message(self.w)]).await,
            ReaderFrozen => self.freeze_the_reader().await,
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

    async fn freeze_the_reader(&mut self) {
        // A reader that is resting has no subscription, so this may take several tries.
        within(PATIENCE * 3, "the reader is frozen while it is subscribed", async || {
            self.calm().await;
            for relay in self.relays.iter_mut().filter(|relay| relay.role.is_some()) {
                pause(self.w, &relay.process).await;
                relay.recovers_at = Some(Instant::now());
            }
            let subscribed =
                Rabbit::consumers(&self.w.url, &self.w.named(super::ledger::QUEUE)).await > 0;
            if !subscribed {
                self.calm().await;
                sleep(ms(self.random.u64(..500))).await;
            }
            subscribed
        })
        .await;
        for relay in self.relays.iter_mut().filter(|relay| relay.role.is_some()) {
            let successor = Self::spawn(self.w, &relay.link, relay.role);
            let frozen = std::mem::replace(&mut relay.process, successor);
            // Dropping a process kills it.
            tokio::spawn(sleep(FROZEN_FOR).map(|()| drop(frozen)));
        }
    }

    /// Ends the pauses and silences that are over by `now`, and restarts what has crashed.
    pub async fn recover(&mut self, now: Instant) {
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
