//! Which messages an operation is about.

use std::time::SystemTime;

use crate::model::failure::Reason;
use crate::model::state::State;

/// Selects messages. Conditions add up.
///
/// [`Outbox`](crate::Outbox)'s methods apply it to messages in any state.
/// [`DeadLetters`](crate::DeadLetters)' methods apply it to dead letters, and leave discarded ones out
/// unless asked for, except `purge`, which takes them too.
///
/// ```
/// use lapin_outbox::{Filter, Reason, State};
///
/// let mistyped = Filter::all().exchange("orders").reason(Reason::Unroutable);
/// let stuck = Filter::all().reference("order-1234").states([State::Retrying, State::Parked]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) id: Option<String>,
    pub(crate) reference: Option<String>,
    pub(crate) ordering_key: Option<String>,
    /// Any of those three.
    pub(crate) name: Option<String>,
    pub(crate) exchange: Option<String>,
    pub(crate) routing_key: Option<String>,
    pub(crate) queue: Option<String>,
    pub(crate) reason: Option<Reason>,
    pub(crate) since: Option<SystemTime>,
    pub(crate) until: Option<SystemTime>,
    pub(crate) discarded_at: Option<SystemTime>,
    /// `None` if no state was asked for.
    pub(crate) states: Option<Vec<State>>,
    with_discarded: bool,
    pub(crate) only_outgoing: bool,
    /// Leaves out what came to match at or after this many milliseconds.
    pub(crate) as_of: Option<i64>,
    /// Sequence numbers in `after + 1 ..= through`.
    pub(crate) after: i64,
    pub(crate) through: i64,
    /// Whether those two are already as close together as `since` and `until` allow.
    pub(crate) is_narrowed: bool,
    pub(crate) newest_first: bool,
    /// Handled messages have no sequence numbers, and are listed last: those after this consumer's
    /// name and id.
    pub(crate) handled_after: Option<(String, String)>,
}

impl Filter {
    /// Every message.
    pub fn all() -> Self {
        Self {
            id: None,
            reference: None,
            ordering_key: None,
            name: None,
            exchange: None,
            routing_key: None,
            queue: None,
            reason: None,
            since: None,
            until: None,
            discarded_at: None,
            states: None,
            with_discarded: false,
            only_outgoing: false,
            as_of: None,
            after: 0,
            through: i64::MAX,
            is_narrowed: false,
            newest_first: false,
            handled_after: None,
        }
    }

    /// Only messages with this id.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Only messages with this [reference](crate::Message::with_reference).
    pub fn reference(self, reference: impl Into<String>) -> Self {
        Self { reference: Some(reference.into()), ..self }
    }

    /// Only messages with this ordering key.
    pub fn ordering_key(self, key: impl Into<String>) -> Self {
        Self { ordering_key: Some(key.into()), ..self }
    }

    /// Only messages whose id, reference or ordering key is exactly `name`.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Only the message with this [`sequence`](crate::Found::sequence) number.
    pub fn sequence(self, sequence: i64) -> Self {
        Self { after: sequence.saturating_sub(1), through: sequence, ..self }
    }

    /// Only messages addressed to this exchange, or first published to it.
    pub fn exchange(self, exchange: impl Into<String>) -> Self {
        Self { exchange: Some(exchange.into()), ..self }
    }

    /// Only messages with exactly this routing key, now or when first published.
    pub fn routing_key(self, routing_key: impl Into<String>) -> Self {
        Self { routing_key: Some(routing_key.into()), ..self }
    }

    /// Only messages for this queue alone: those that its consumer has, those that died in it, and
    /// those sent to it through the default exchange.
    pub fn queue(self, queue: impl Into<String>) -> Self {
        Self { queue: Some(queue.into()), ..self }
    }

    /// Only messages that died for this reason, or are waiting and last failed for it.
    pub fn reason(self, reason: Reason) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Only messages that died, were sent, or else were stored, at or after `time`.
    pub fn since(self, time: impl Into<SystemTime>) -> Self {
        Self { since: Some(time.into()), ..self }
    }

    /// Only messages that died, were sent, or else were stored, before `time`.
    pub fn until(self, time: impl Into<SystemTime>) -> Self {
        Self { until: Some(time.into()), ..self }
    }

    /// Only messages in this state.
    pub fn state(self, state: State) -> Self {
        self.states([state])
    }

    /// Only messages in one of these states.
    pub fn states(self, states: impl IntoIterator<Item = State>) -> Self {
        let states = states.into_iter().filter(|state| self.takes(*state)).collect();
        Self { states: Some(states), ..self }
    }

    /// Only discarded letters.
    pub fn only_discarded(self) -> Self {
        self.state(State::Discarded)
    }

    /// Discarded letters as well as the others.
    pub fn with_discarded(self) -> Self {
        Self { with_discarded: true, ..self }
    }

    /// Only the letters of the [`Discard`](crate::Discard) that began at `time`.
    pub fn discarded_at(self, time: impl Into<SystemTime>) -> Self {
        Self { discarded_at: Some(time.into()), ..self.only_discarded() }
    }

    /// Only what [`redirect`](crate::Outbox::redirect) takes: messages that are still to be sent, and
    /// dead letters that a relay has given up on.
    pub fn unsent(self) -> Self {
        let states = State::WAITING.iter().copied().chain([State::Dead]);
        Self { only_outgoing: true, ..self.states(states) }
    }

    /// Lists the message that was stored last first. By default, lists begin with the oldest.
    pub fn newest_first(self) -> Self {
        Self { newest_first: true, ..self }
    }

    pub(crate) fn takes(&self, state: State) -> bool {
        self.states.as_ref().is_none_or(|states| states.contains(&state))
    }

    /// Whether it takes no state but this one.
    pub(crate) fn takes_only(&self, state: State) -> bool {
        self.states.as_ref().is_some_and(|states| states.iter().all(|taken| *taken == state))
    }

    /// What it means to [`DeadLetters`](crate::DeadLetters).
    pub(crate) fn letters(self) -> Self {
        match self.with_discarded || self.states.is_some() {
            true => self.states([State::Dead, State::Discarded]),
            false => self.state(State::Dead),
        }
    }

    /// The rest of a list whose page ended at this sequence number.
    pub(crate) fn beyond(self, sequence: i64) -> Self {
        match self.newest_first {
            true => Self { through: sequence.saturating_sub(1).min(self.through), ..self },
            false => Self { after: sequence.max(self.after), ..self },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_letters_leave_out_the_discarded_unless_asked_for_them() {
        use State::{Dead, Discarded, Retrying};
        for (filter, states) in [
            (Filter::all(), &[Dead][..]),
            (Filter::all().with_discarded(), &[Dead, Discarded]),
            (Filter::all().only_discarded().with_discarded(), &[Discarded]),
            (Filter::all().state(Dead).with_discarded(), &[Dead]),
            (Filter::all().state(Retrying), &[]),
        ] {
            assert_eq!(filter.letters().letters().states.unwrap(), states);
        }
    }
}
