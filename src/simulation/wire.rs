//! A model of one relay's connection to the broker. A message's destination says how it fares.

use std::collections::VecDeque;

use crate::broker::verdict::{Outgoing, Report, Verdict};
use crate::message::Destination;
use crate::model::failure::Reason;
use crate::model::health::BrokerState;

pub(super) const GOOD: &str = "good";
/// Nacks one time in three.
pub(super) const FULL: &str = "full";
/// Takes the message, but half of the time never confirms it.
pub(super) const SILENT: &str = "silent";
/// When a confirm that never comes is overdue.
const CONFIRM_TIMEOUT: i64 = 2500;
pub(super) const BAD: [(&str, Reason); 5] = [
    ("unbound", Reason::Unroutable),
    ("missing", Reason::ExchangeNotFound),
    ("forbidden", Reason::AccessRefused),
    ("malformed", Reason::Invalid),
    ("poison", Reason::BrokerError),
];

/// All share an exchange, apart from the missing one, so that nothing gives a culprit away.
pub(super) fn destination(fate: &str) -> Destination {
    Destination::new(if fate == "missing" { fate } else { "x" }, fate)
}

/// What the broker has done for all relays.
#[derive(Default)]
pub(super) struct Queue {
    pub(super) arrivals: Vec<i64>,
    /// Overdue confirms, and closed channels and connections that took other messages with them.
    pub(super) surprises: usize,
}

#[derive(Default)]
pub(super) struct Wire {
    pub(super) state: BrokerState,
    /// When an outage or alarm ends.
    pub(super) recovers_at: i64,
    /// On their way to the broker, which takes them in order.
    sent: VecDeque<(i64, Outgoing)>,
    /// Verdicts on their way back, in any order.
    confirms: Vec<(i64, Outgoing, Verdict)>,
    pub(super) reports: Vec<Report>,
}

impl Wire {
    pub(super) fn send(&mut self, outgoing: Outgoing, now: i64) {
        self.sent.push_back((now + 1, outgoing));
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.sent.is_empty() && self.state == BrokerState::Connected || !self.confirms.is_empty()
    }

    pub(super) fn enter(&mut self, state: BrokerState, until: i64) {
        (self.state, self.recovers_at) = (state.clone(), until);
        self.reports.push(Report::State(state));
    }

    /// Gives `verdict` to everything in flight on the main channel, or on all.
    fn fail(&mut self, verdict: &Verdict, all: bool) {
        let (hit, spared) = self.sent.drain(..).partition(|(_, sent)| all || !sent.alone);
        self.sent = spared;
        let unconfirmed = self.confirms.extract_if(.., |(_, sent, _)| all || !sent.alone);
        let seqs =
            unconfirmed.map(|(_, sent, _)| sent.seq).chain(hit.iter().map(|(_, sent)| sent.seq));
        self.reports.extend(seqs.map(|seq| Report::Verdict(seq, verdict.clone())));
    }

    pub(super) fn cut(&mut self, verdict: &Verdict, state: BrokerState, until: i64) {
        self.fail(verdict, true);
        self.enter(state, until);
    }

    /// `slowest` is the longest that a confirm takes.
    pub(super) fn step(
        &mut self,
        queue: &mut Queue,
        slowest: i64,
        random: &mut fastrand::Rng,
        now: i64,
    ) {
        if self.state != BrokerState::Connected && now >= self.recovers_at {
            self.enter(BrokerState::Connected, 0);
        }
        while self.state == BrokerState::Connected
            && let Some((_, sent)) = self.sent.pop_front_if(|(at, _)| *at <= now)
        {
            let fate = sent.message.routing_key();
            let verdict =
                match BAD.iter().find(|(name, _)| *name == fate).map(|(_, reason)| *reason) {
                    None if fate == FULL && random.u8(..3) == 0 => {
                        Verdict::Failed(Reason::Nacked, String::new())
                    }
                    None => Verdict::Confirmed,
                    Some(Reason::Unroutable) => Verdict::Failed(Reason::Unroutable, String::new()),
                    Some(Reason::BrokerError) => Verdict::ConnectionClosed(String::new()),
                    Some(reason) => Verdict::ChannelClosed(reason, String::new()),
                };
            queue.arrivals.extend((verdict == Verdict::Confirmed).then_some(sent.seq));
            let (alone, delay) = (sent.alone, if random.u8(..20) == 0 { slowest } else { 5 });
            let delay = if verdict == Verdict::Confirmed { random.i64(0..delay) } else { 0 };
            if sent.message.routing_key() == SILENT && random.bool() {
                queue.surprises += 1;
                self.confirms.push((now + CONFIRM_TIMEOUT, sent, Verdict::Overdue));
                continue;
            }
            self.confirms.push((now + delay, sent, verdict.clone()));
            match verdict {
                Verdict::ConnectionClosed(_) => {
                    self.cut(&verdict, BrokerState::Connecting, now + 5)
                }
                Verdict::ChannelClosed(..) if !alone => self.fail(&verdict, false),
                _ => continue,
            }
            queue.surprises += 1;
        }
        let arrived = self.confirms.extract_if(.., |(at, ..)| *at <= now);
        self.reports.extend(arrived.map(|(_, sent, verdict)| Report::Verdict(sent.seq, verdict)));
    }
}
