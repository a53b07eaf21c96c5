//! Carries out the engine's decisions. Database work, sending and the confirm hook all overlap.

use std::future::poll_fn;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::Context;
use super::engine::Engine;
use super::hook::{HookOutcome, call_hook};
use super::observer::Observer;
use crate::broker::link::Link;
use crate::broker::verdict::{Report, Verdict};
use crate::claims::Settled;
use crate::claims::clock::Clock;
use crate::claims::runner::{News, Runner};
use crate::model::health::BrokerState;
use crate::model::settings::Settings;
use crate::store::Database;
use crate::store::job::{Lane, Token};
use crate::store::notify::Listener;
use crate::telemetry::database::Use;
use crate::telemetry::log::Topic;
use crate::telemetry::meter;
use crate::util::task::{Deadlines, joined};

pub(crate) struct Driver<'a, DB: Database> {
    context: Arc<Context<DB>>,
    observer: &'a mut Observer,
    pub(crate) engine: Engine,
    runner: Runner<DB>,
    link: Link,
    announcements: Listener,
    hook: JoinSet<HookOutcome>,
    /// The virtual host of the broker's URL, or else of the connection once there is one.
    virtual_host: Option<String>,
    has_connected: bool,
    settings: Settings,
    recording_host: JoinSet<Option<Settings>>,
    has_asked_database: bool,
    unreported: Option<BrokerState>,
}

impl<'a, DB: Database> Driver<'a, DB> {
    pub(crate) fn new(context: Arc<Context<DB>>, observer: &'a mut Observer) -> Self {
        let Context { store, broker, topology, config, notifier, .. } = &*context;
        let mut engine = Engine::new(config.clone(), Token::unique(), Instant::now());
        engine.obey(false, &Settings::default());
        let outlets = observer.outlets.clone();
        let (errors, condition) = (outlets.database.clone(), move || outlets.health().condition());
        Self {
            engine,
            runner: Runner::new(store.clone(), Lane::OUTGOING, errors, condition),
            link: Link::new(broker.clone(), topology.clone(), config.confirm_timeout),
            announcements: notifier.listen(),
            hook: JoinSet::new(),
            virtual_host: broker.virtual_host().map(str::to_owned),
            has_connected: false,
            settings: Settings::default(),
            recording_host: JoinSet::new(),
            has_asked_database: false,
            unreported: None,
            context,
            observer,
        }
    }

    /// Starts all that can be started. `is_awaited` says that somebody is waiting on a receipt.
    pub(crate) fn act(&mut self, is_awaited: bool, clock: &mut Clock) {
        while let Some(outgoing) = self.engine.next_send(clock) {
            self.link.send(outgoing, clock.now);
        }
        if let Some(batch) = self.engine.next_for_hook(is_awaited, clock) {
            let (context, errors) = (self.context.clone(), self.observer.outlets.database.clone());
            let token = self.engine.claims.lease.token();
            let call = async move {
                let hook =
                    context.hook.as_deref().expect("only a relay with a hook has rows for it");
                call_hook(&context.store, hook, &batch, token, &errors).await
            };
            self.hook.spawn(call.in_current_span());
        }
        let job = self.engine.next_job(is_awaited, clock);
        self.runner.start(job, &mut self.engine.claims, clock);
        self.observer.progress(&mut self.engine, clock);
    }

    /// Waits for one thing to happen, and returns the rows that it settled. Dropping this future
    /// loses nothing.
    pub(crate) async fn next(&mut self) -> Vec<Settled> {
        let mut settled = Vec::new();
        tokio::select! {
            reports = poll_fn(|cx| self.link.poll(cx)) => self.heard_broker(reports),
            news = self.runner.next() => match news {
                News::Job(outcome) => settled = self.engine.finished(outcome, Instant::now()),
                News::Heartbeat(pulse) => {
                    self.has_asked_database = true;
                    if self.engine.claims.heard_heartbeat(pulse.as_ref(), Instant::now()) {
                        self.runner.peers_changed();
                    }
                    pulse.into_iter().for_each(|pulse| self.heard_settings(pulse.settings));
                }
            },
            outcome = joined(&mut self.hook) => {
                self.observer.hook_finished(&outcome);
                settled = self.engine.hook_finished(outcome.fates);
            }
            settings = joined(&mut self.recording_host) => {
                settings.into_iter().for_each(|settings| self.heard_settings(settings));
            }
            arrivals = self.announcements.next() => {
                self.engine.claims.poller.announce(arrivals, Instant::now());
            }
        }
        self.report_broker();
        self.observer.settled(&settled, self.engine.claims.window.len());
        settled
    }

    /// Callers take "connected" to mean that messages flow, so that news waits until the relay has
    /// asked for its lease and has agreed on the virtual host.
    fn report_broker(&mut self) {
        let is_ready = self.has_asked_database && self.recording_host.is_empty();
        let is_due = |state: &mut BrokerState| is_ready || *state != BrokerState::Connected;
        if let Some(state) = self.unreported.take_if(is_due) {
            self.observer.broker(&state);
        }
    }

    fn heard_settings(&mut self, settings: Settings) {
        let ours = self.virtual_host.as_deref();
        self.observer.virtual_host(settings.check_virtual_host(ours).err());
        let serves_this_host = ours.is_some() && settings.virtual_host.as_deref() == ours;
        self.engine.obey(serves_this_host, &settings);
        let is_unrecorded = settings.virtual_host.is_none() && self.recording_host.is_empty();
        if let Some(ours) =
            self.virtual_host.clone().filter(|_| self.has_connected && is_unrecorded)
        {
            let (store, errors) =
                (self.context.store.clone(), self.observer.outlets.database.clone());
            let record =
                async move { errors.check(Use::Poll, store.offer_virtual_host(&ours).await) };
            self.recording_host.spawn(record.in_current_span());
        }
        self.settings = settings;
    }

    fn heard_broker(&mut self, reports: Vec<Report>) {
        let now = Instant::now();
        let mut times = Vec::new();
        for report in reports {
            match report {
                Report::Took(time) => times.push(time),
                Report::Verdict(seq, verdict) => {
                    if verdict == Verdict::Overdue {
                        self.observer
                            .log
                            .warn(Topic::Overdue, "a confirm is overdue; sending again");
                    }
                    self.engine.verdict(seq, verdict, now);
                }
                Report::State(state) => {
                    self.unreported = Some(state.clone());
                    self.report_broker();
                    self.engine.broker_changed(state, now);
                }
                Report::VirtualHost(name) => {
                    (self.virtual_host, self.has_connected) = (Some(name), true);
                    self.heard_settings(self.settings.clone());
                }
                Report::Undeclared(parts) => {
                    self.observer.undeclared(parts.iter().map(|part| part.why.clone()).collect());
                    self.engine
                        .set_undeclared(parts.into_iter().flat_map(|part| part.waiting).collect());
                }
                Report::Disconnected(why) => {
                    self.observer
                        .log
                        .warn(Topic::Disconnected, format_args!("lost the broker: {why}"));
                }
            }
        }
        self.observer.outlets.meter.time(meter::CONFIRM_TIME, times);
    }

    /// Ends the relay's lease and its connection.
    pub(crate) async fn close(self, deadlines: Deadlines) {
        let leave = self.runner.leave(&self.engine.claims, deadlines.database);
        let _ = tokio::join!(leave, timeout_at(deadlines.work, self.link.close()));
    }
}
