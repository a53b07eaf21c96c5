//! Puts into words why a message is where it is, and what happens to it next.

use std::time::SystemTime;

use crate::model::failure::Reason;
use crate::model::found::Found;
use crate::model::state::State;

/// What the tables say about a message, beyond the fields of a [`Found`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Outlook {
    /// When it falls due, or is deleted, if that is still to come.
    pub(crate) due_at: Option<SystemTime>,
    /// Whether a consumer, rather than a relay, works on it.
    pub(crate) is_incoming: bool,
    pub(crate) awaits_hook: bool,
    /// Whether a live worker has claimed it.
    pub(crate) is_claimed: bool,
    pub(crate) is_held: bool,
    /// Whether any worker that could take it is alive.
    pub(crate) has_worker: bool,
    /// Its last failure.
    pub(crate) cause: Option<(Reason, String)>,
}

impl Outlook {
    /// Fills in `why`, `next` and `next_at`.
    pub(crate) fn explain(&self, found: &mut Found) {
        let cause = self.cause.as_ref().map(|(reason, detail)| format!("{reason}: {detail}"));
        let cause = cause.unwrap_or_else(|| "it was put off with no attempt counted".to_owned());
        let is_expired = matches!(self.cause, Some((Reason::Expired, _)));
        let (why, next) = match found.state {
            State::Sent => ("the broker has confirmed it".into(), "this copy is deleted"),
            State::Received if found.is_handled => {
                ("a consumer has handled it".into(), "the inbox forgets its id")
            }
            State::Dead if found.ordering_key.is_some() && !is_expired => {
                (cause, "nothing, for it or its ordering key, until it is replayed or discarded")
            }
            State::Dead => (cause, "nothing, until it is replayed or discarded"),
            State::Discarded if self.due_at.is_some() => (cause, "it is purged"),
            State::Discarded => (cause, "nothing, until it is restored, replayed or purged"),
            _ => return self.explain_wait(found, cause),
        };
        (found.why, found.next, found.next_at) = (why, next.to_owned(), self.due_at);
    }

    fn explain_wait(&self, found: &mut Found, cause: String) {
        let (worker, done) =
            if self.is_incoming { ("consumer", "handled") } else { ("relay", "sent") };
        let ahead = found.waits_behind.as_ref().map(|ahead| (&ahead.id, ahead.state));
        let behind = ahead.map(|(id, state)| format!("it waits behind {id:?}, which is {state}"));
        let (why, mut next) = match found.state {
            State::Parked => (
                behind.unwrap_or_else(|| "a dead letter has its ordering key".to_owned()),
                format!("it is {done} once that letter is replayed or discarded"),
            ),
            State::Paused => {
                let paused = if self.is_incoming { "queue" } else { "exchange" };
                (
                    format!("its {paused} is paused, or everything is"),
                    format!("it is {done} once that is resumed"),
                )
            }
            State::Retrying if self.awaits_hook => (
                "the broker has confirmed it, but the confirm hook refuses it".to_owned(),
                "the hook is offered it again".to_owned(),
            ),
            _ if self.awaits_hook => (
                "the broker has confirmed it".to_owned(),
                "a relay that has the confirm hook calls that".to_owned(),
            ),
            _ if self.is_held => (
                match found.state {
                    State::Retrying => format!("{cause}; its destination is held back"),
                    _ => "its destination is held back".to_owned(),
                },
                "it is sent once its destination works again".to_owned(),
            ),
            State::Retrying => (cause, "it is tried again".to_owned()),
            State::Scheduled => ("its delay is not over".to_owned(), "it is sent".to_owned()),
            _ => match behind {
                Some(behind) => (behind, format!("it is {done} after that message")),
                None if self.is_claimed => {
                    (format!("a {worker} has taken it"), format!("it is being {done}"))
                }
                None => (format!("it waits for a {worker}"), format!("it is {done} in its turn")),
            },
        };
        if !self.has_worker {
            next += &format!(", but no {worker} is running");
        }
        let waits_for_a_time = matches!(found.state, State::Retrying | State::Scheduled);
        found.next_at = self.due_at.filter(|_| waits_for_a_time && !self.is_held);
        (found.why, found.next) = (why, next);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_no_worker_can_take_says_so() {
        for &state in State::WAITING {
            for (is_incoming, missing) in [(false, "no relay"), (true, "no consumer")] {
                for has_worker in [false, true] {
                    let mut found = Found::new(String::new(), state);
                    Outlook { is_incoming, has_worker, ..Outlook::default() }.explain(&mut found);
                    assert_eq!(found.next.contains(missing), !has_worker, "{}", found.next);
                }
            }
        }
    }
}
