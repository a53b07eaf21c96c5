//! Matches returns to the messages that they belong to.
//!
//! lapin keeps returns in one queue, and gives the front one to whichever mandatory message is
//! confirmed next. So a returned message can get a clean ack, and a routed one can carry a return.
//! A return is therefore filed under its own message's id. An ack with no filed return is believed
//! only once the message is *cleared*: its return cannot still be in lapin's queue. Two facts show
//! that:
//!
//! - A confirm that carries no return found lapin's queue empty. That clears the confirm's own
//!   message, and every message that was confirmed before it.
//! - A confirmed message's return can still be queued only if its confirm took the return of a
//!   message that is not confirmed yet. So when no filed return awaits its confirm, all are cleared.
//!
//! Both facts need every confirm up to some point to have been read. So verdicts are given in
//! rounds, and a round reads all the confirms that have completed.

use std::collections::HashMap;

use super::verdict::Verdict;
use crate::model::failure::Reason;

/// The confirms of mandatory messages on one channel, whose ids differ while they are in flight.
pub(super) struct Returns<T> {
    /// What the broker said, by the id of the message that it returned.
    filed: HashMap<String, String>,
    /// Confirms that have been read but have no verdict yet.
    waiting: Vec<Confirm<T>>,
}

struct Confirm<T> {
    token: T,
    acked: bool,
    /// Whether this confirm carried no return.
    cleared: bool,
    /// Whether this confirm was read before the current round.
    earlier_round: bool,
}

impl<T> Default for Returns<T> {
    fn default() -> Self {
        Self { filed: HashMap::new(), waiting: Vec::new() }
    }
}

impl<T> Returns<T> {
    /// Notes a confirm, with the id and text of the return that it carried.
    pub(super) fn read(&mut self, token: T, acked: bool, carried: Option<(String, String)>) {
        self.waiting.push(Confirm {
            token,
            acked,
            cleared: carried.is_none(),
            earlier_round: false,
        });
        self.filed.extend(carried);
    }

    /// Ends a round. Every confirm that completed before one that was read must have been read.
    pub(super) fn end_round(&mut self, id: impl Fn(&T) -> &str) -> Vec<(T, Verdict)> {
        // The order of confirms within a round is unknown, but all came after earlier rounds.
        let queue_was_empty = self.waiting.iter().any(|confirm| confirm.cleared);
        let mut verdicts = Vec::with_capacity(self.waiting.len());
        let mut unreturned = Vec::new();
        for confirm in self.waiting.drain(..) {
            let filed = (!self.filed.is_empty()).then(|| self.filed.remove(id(&confirm.token)));
            match filed.flatten() {
                Some(text) => {
                    verdicts.push((confirm.token, Verdict::Failed(Reason::Unroutable, text)))
                }
                None => unreturned.push(confirm),
            }
        }
        for confirm in unreturned {
            if confirm.cleared || self.filed.is_empty() || confirm.earlier_round && queue_was_empty
            {
                verdicts.push((confirm.token, unreturned_verdict(confirm.acked)));
            } else {
                self.waiting.push(Confirm { earlier_round: true, ..confirm });
            }
        }
        verdicts
    }
}

/// The verdict for a message that is known not to have been returned.
pub(super) fn unreturned_verdict(acked: bool) -> Verdict {
    if acked {
        return Verdict::Confirmed;
    }
    Verdict::Failed(Reason::Nacked, "the broker nacked it; a queue may be full".to_owned())
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Plays lapin's queue against a broker that returns, and then confirms in any order.
    #[test]
    fn verdicts_are_exact_however_returns_and_confirms_interleave() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let unroutable: Vec<bool> = (0..30).map(|_| random.u8(..3) == 0).collect();
            // One routed message is never confirmed, and must hold up nobody.
            let stuck = unroutable.iter().position(|returned| !returned);
            let (mut queue, mut unconfirmed, mut round) = (VecDeque::new(), Vec::new(), Vec::new());
            let (mut returns, mut verdicts, mut next) = (Returns::default(), HashMap::new(), 0);
            while next < unroutable.len() || !unconfirmed.is_empty() || !round.is_empty() {
                match random.u8(..5) {
                    0 | 1 if next < unroutable.len() => {
                        queue.extend(unroutable[next].then(|| (next.to_string(), String::new())));
                        unconfirmed.extend((Some(next) != stuck).then(|| next.to_string()));
                        next += 1;
                    }
                    2 | 3 if !unconfirmed.is_empty() => {
                        let id = unconfirmed.swap_remove(random.usize(..unconfirmed.len()));
                        round.push((id, queue.pop_front()));
                    }
                    4 => {
                        random.shuffle(&mut round);
                        round.drain(..).for_each(|(id, carried)| returns.read(id, true, carried));
                        verdicts.extend(returns.end_round(String::as_str));
                    }
                    _ => {}
                }
            }
            for (index, returned) in unroutable.iter().enumerate() {
                let confirmed = verdicts.get(&index.to_string()).map(|v| *v == Verdict::Confirmed);
                assert_eq!(confirmed, (Some(index) != stuck).then_some(!returned), "seed {seed}");
            }
        }
    }
}
