//! What an operator can do: its words, what it covers, and the call that does it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::params::{Params, unquoted};
use super::problem::{Problem, bad};
use super::{body, message};
use crate::error::Error;
use crate::message::Destination;
use crate::model::filter::Filter;
use crate::model::settings::{Pause, Setting};
use crate::model::state::State;
use crate::outbox::Outbox;
use crate::store::Database;
use crate::util::millis;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    Replay,
    /// A replay with another body.
    Correct,
    Discard,
    Restore,
    Retry,
    Redirect,
    Resend,
    Erase,
    Pause,
    Resume,
    KeepSent,
    KeepDiscarded,
}

impl Action {
    /// Those that apply to all that match a filter.
    pub(super) const ON_LISTS: &[Self] = &[
        Self::Retry,
        Self::Replay,
        Self::Redirect,
        Self::Resend,
        Self::Discard,
        Self::Restore,
        Self::Erase,
    ];

    /// As in an address.
    pub(super) fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    /// The verb, its past tense, and what it does.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::Replay => [
                "Replay",
                "Replayed",
                "They go back in line with their attempts reset, each ahead of what waits behind its ordering key.",
            ],
            Self::Correct => [
                "Replay",
                "Replayed",
                "It goes back in line with this body, and keeps its id and its place in its ordering key.",
            ],
            Self::Discard => [
                "Discard",
                "Discarded",
                "They are kept, but no longer count as dead. Messages that wait behind them go on without them.",
            ],
            Self::Restore => [
                "Restore",
                "Restored",
                "They become dead letters again, and nothing is sent. Later messages with their ordering keys may have gone on meanwhile.",
            ],
            Self::Retry => {
                ["Retry", "Retried", "They are due now. An attempt that fails counts as any other."]
            }
            Self::Redirect => [
                "Redirect",
                "Redirected",
                "They get the new destination and keep their order. Dead letters among them are replayed.",
            ],
            Self::Resend => [
                "Resend",
                "Resent",
                "They are sent again under their own ids, each key's in order. A consumer that still knows an id drops it.",
            ],
            Self::Erase => [
                "Erase",
                "Erased",
                "They are deleted, bodies and all. Those that are waiting are not sent or handled, unless that begins within a second. This cannot be undone.",
            ],
            Self::Pause => [
                "Pause",
                "Paused",
                "Within two seconds, every process leaves these messages and later ones waiting. That costs no attempts, but deadlines run on.",
            ],
            Self::Resume => {
                ["Resume", "Resumed", "Within two seconds, these messages go on in their order."]
            }
            Self::KeepSent => [
                "Change",
                "Changed",
                "Every relay obeys within two seconds. What has been kept for longer than this allows is deleted, which cannot be undone.",
            ],
            Self::KeepDiscarded => [
                "Change",
                "Changed",
                "A letter that has been discarded for longer than this allows is purged, which cannot be undone.",
            ],
        }
    }

    pub(super) fn verb(self) -> &'static str {
        self.words()[0]
    }

    pub(super) fn past(self) -> &'static str {
        self.words()[1]
    }

    pub(super) fn effect(self) -> &'static str {
        self.words()[2]
    }

    pub(super) fn noun(self) -> &'static str {
        match self {
            Self::Replay | Self::Correct | Self::Discard | Self::Restore => "dead letter",
            _ => "message",
        }
    }

    /// Whether it changes what all processes share, rather than some messages.
    pub(super) fn is_setting(self) -> bool {
        matches!(self, Self::Pause | Self::Resume | Self::KeepSent | Self::KeepDiscarded)
    }

    pub(super) fn takes(self, state: State) -> bool {
        self.narrow(Filter::all().state(state)).takes(state)
    }

    /// The part of `filter` that it applies to.
    fn narrow(self, filter: Filter) -> Filter {
        match self {
            Self::Replay | Self::Correct => filter.letters(),
            Self::Discard => filter.state(State::Dead),
            Self::Restore => filter.only_discarded(),
            Self::Retry => filter.state(State::Retrying),
            Self::Redirect => filter.unsent(),
            Self::Resend => filter.state(State::Sent),
            Self::Erase | Self::Pause | Self::Resume | Self::KeepSent | Self::KeepDiscarded => {
                filter
            }
        }
    }
}

impl Params {
    pub(super) fn action(&self) -> Result<Action, Problem> {
        self.action.ok_or_else(|| bad("The address names no action."))
    }

    pub(super) fn pause(&self) -> Result<Pause, Problem> {
        match (unquoted(&self.exchange), unquoted(&self.queue)) {
            (Some(exchange), None) => Ok(Pause::Exchange(exchange)),
            (None, Some(queue)) => Ok(Pause::Queue(queue)),
            (None, None) => Ok(Pause::All),
            (Some(_), Some(_)) => Err(bad("Give an exchange or a queue, not both.")),
        }
    }

    /// `None` for off.
    pub(super) fn keep(&self) -> Result<Option<Duration>, Problem> {
        let wrong = |_| bad("Write off, or a duration like 7d.");
        let keep = self.keep.trim();
        (keep != "off").then(|| humantime::parse_duration(keep).map_err(wrong)).transpose()
    }

    /// Stands for exactly the messages that match, if the action is hard to take back and older messages
    /// can come to match in place of those that were confirmed.
    pub(super) async fn digest<DB: Database>(
        &self,
        outbox: &Outbox<DB>,
        covered: &Filter,
    ) -> Result<Option<u64>, Problem> {
        let can_change =
            self.state()?.map_or(covered.reason.is_some(), |state| State::WAITING.contains(&state));
        if !can_change || !matches!(self.action()?, Action::Erase | Action::Redirect) {
            return Ok(None);
        }
        Ok(Some(outbox.store.snapshot(covered).await?.digest()))
    }

    /// The messages that the action changes. For a retention, those that it deletes if it is set at `now`.
    pub(super) fn covered(&self, now: i64) -> Result<Filter, Problem> {
        Ok(match self.action()? {
            Action::Pause | Action::Resume => self.pause()?.waiting(),
            Action::KeepSent => Setting::KeepSent(self.keep()?).deletes(now),
            Action::KeepDiscarded => Setting::KeepDiscarded(self.keep()?).deletes(now),
            action => action.narrow(self.filter()?),
        })
    }
}

/// An action, with all that it needs, checked.
pub(super) struct Order {
    pub(super) action: Action,
    pub(super) filter: Filter,
    exchange: Option<String>,
    routing_key: Option<String>,
    queue: Option<String>,
    body: Vec<u8>,
    pause: Pause,
    keep: Option<Duration>,
}

/// What came of an [`Order`].
#[derive(Clone, Copy)]
pub(super) struct Done {
    pub(super) count: u64,
    /// For a discard, the time by which it can be undone.
    pub(super) discarded_at: Option<i64>,
}

impl Order {
    pub(super) async fn check<DB: Database>(
        outbox: &Outbox<DB>,
        params: &Params,
    ) -> Result<Self, Problem> {
        let (action, filter) = (params.action()?, params.covered(0)?);
        let [exchange, routing_key, queue] =
            [&params.to_exchange, &params.to_routing_key, &params.to_queue]
                .map(|field| unquoted(field));
        Destination::check_replay(exchange.as_deref(), routing_key.as_deref())?;
        Destination::check_replay(None, queue.as_deref())?;
        let mut order = Self {
            action,
            filter,
            exchange,
            routing_key,
            queue,
            body: Vec::new(),
            pause: Pause::All,
            keep: None,
        };
        match action {
            Action::Redirect if order.exchange.is_none() && order.routing_key.is_none() => {
                return Err(bad("Give a new exchange, a new routing key, or both."));
            }
            Action::Correct => {
                let typed = params.body.as_deref().ok_or_else(|| bad("The form has no body."))?;
                order.body = body::edited(typed, message::content(outbox, params).await?.0.body());
                outbox.dead_letters().check_correction(order.filter.clone(), &order.body).await?;
            }
            Action::Pause | Action::Resume => order.pause = params.pause()?,
            Action::KeepSent | Action::KeepDiscarded => order.keep = params.keep()?,
            _ => {}
        }
        Ok(order)
    }

    /// A setting counts as one, or as none if it was so already.
    pub(super) async fn carry_out<DB: Database>(self, outbox: Outbox<DB>) -> Result<Done, Error> {
        let (exchange, key) = (self.exchange.as_deref(), self.routing_key.as_deref());
        let (filter, letters, mut discarded_at) = (self.filter, outbox.dead_letters(), None);
        let count = match self.action {
            Action::Replay => letters.replay_to(filter, exchange, key).await?,
            Action::Correct => {
                letters.replay_with_body(filter, &self.body, exchange, key).await.map(|()| 1)?
            }
            Action::Discard => {
                let discard = letters.undoable_discard(filter).await?;
                discarded_at = Some(millis::since_epoch(discard.at));
                discard.count
            }
            Action::Restore => letters.restore(filter).await?,
            Action::Retry => outbox.retry(filter).await?,
            Action::Redirect => outbox.redirect(filter, exchange, key).await?,
            Action::Resend => match &self.queue {
                Some(queue) => outbox.resend_to_queue(filter, queue).await?,
                None => outbox.resend(filter).await?,
            },
            Action::Erase => outbox.erase(filter).await?,
            Action::Pause => outbox.pause(self.pause).await?.into(),
            Action::Resume => outbox.resume(self.pause).await?.into(),
            Action::KeepSent => outbox.set(Setting::KeepSent(self.keep)).await.map(|()| 1)?,
            Action::KeepDiscarded => {
                outbox.set(Setting::KeepDiscarded(self.keep)).await.map(|()| 1)?
            }
        };
        Ok(Done { count, discarded_at })
    }
}
