//! Which relays and consumers are running, and which should be.

use maud::{Html, html};

use super::action::Action;
use super::layout::{link, name, number, sentence, table, time};
use super::params::{Params, quoted};
use crate::error::Error;
use crate::model::health::BrokerState;
use crate::model::settings::Pause;
use crate::model::worker::Worker;
use crate::outbox::Outbox;
use crate::store::Database;

pub(super) struct Workers {
    running: Vec<Worker>,
    /// The queues with stored messages and no consumer; `None` for unsent messages and no relay.
    unattended: Vec<Option<String>>,
    paused: Vec<Pause>,
}

impl Workers {
    pub(super) async fn read<DB: Database>(outbox: &Outbox<DB>) -> Result<Self, Error> {
        Ok(Self {
            running: outbox.store.workers().await?,
            unattended: outbox.store.unattended().await?,
            paused: outbox.settings().await?.paused,
        })
    }

    fn relays(&self) -> impl Iterator<Item = &Worker> {
        self.running.iter().filter(|worker| worker.queue.is_none())
    }

    /// The state of some relay, if there are relays and none of them can send.
    fn broker_trouble(&self) -> Option<&BrokerState> {
        let can_send = self.relays().any(|relay| relay.broker == BrokerState::Connected);
        self.relays().map(|relay| &relay.broker).next().filter(|_| !can_send)
    }

    pub(super) fn are_at_work(&self) -> bool {
        self.running.iter().any(|worker| worker.broker == BrokerState::Connected)
    }

    pub(super) fn have_warnings(&self) -> bool {
        !self.unattended.is_empty() || !self.paused.is_empty() || self.broker_trouble().is_some()
    }

    pub(super) fn warnings(&self) -> Html {
        html! {
            @for queue in &self.unattended { p.notice.bad role="alert" {
                @match queue {
                    None => { strong { "No relay is running." } " Nothing is sent or retried until one starts." }
                    Some(queue) => {
                        strong { "No consumer of " (name(queue)) " is running." }
                        " The messages that it has stored wait until one starts."
                    }
                }
            } }
            @if let Some(state) = self.broker_trouble() {
                p.notice.bad role="alert" { strong { "No relay can send." } " The broker is " (state) "." }
            }
            @for what in &self.paused { p.notice.warn {
                (sentence(&format!("{what} is paused"))) " " (link(&pause_params(what).doing(Action::Resume), html! { "Resume…" }))
            } }
        }
    }

    pub(super) fn table(&self) -> Html {
        if self.running.is_empty() {
            return html! { p.quiet { "None is running." } };
        }
        let row = |worker: &Worker| {
            let totals = worker.totals;
            [
                html! { @if let Some(queue) = &worker.queue { "Consumer of " (name(queue)) } @else { "Relay" } },
                html! { (name(&worker.host)) br; span.quiet { "process " (worker.process_id) ", version " (worker.version) } },
                html! { span.state.(if worker.broker == BrokerState::Connected { "good" } else { "bad" }) { (worker.broker) } },
                html! {
                    @if worker.queue.is_some() { (number(totals.handled)) " handled" } @else { (number(totals.confirmed)) " confirmed" }
                    br; span.quiet { (number(totals.retried)) " retried, " (number(totals.dead_lettered)) " dead" }
                },
                time(worker.seen_at),
                html! { @if let Some(error) = &worker.last_error { (time(error.at)) br; span.detail { (error.text) } } @else { "–" } },
            ]
        };
        table(
            ["What", "Where", "Broker", "Since it started", "Last seen", "Last error"],
            self.running.iter().map(row),
        )
    }
}

/// The address that names `what`.
pub(super) fn pause_params(what: &Pause) -> Params {
    match what {
        Pause::All => Params::default(),
        Pause::Exchange(name) => Params { exchange: quoted(name), ..Params::default() },
        Pause::Queue(name) => Params { queue: quoted(name), ..Params::default() },
    }
}
