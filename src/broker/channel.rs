//! One channel in confirm mode: pipelines messages and gives each an exact verdict.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::task::AtomicWaker;
use futures_util::{FutureExt, StreamExt};
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::{Channel, Confirmation};
use tokio::time::Instant;

use super::connect::Connected;
use super::returns::{Returns, unreturned_verdict};
use super::verdict::{Outgoing, Report, Verdict};
use crate::message::Message;
use crate::util::text;

/// A broker that takes longer to open a channel is silent.
const OPEN_DEADLINE: Duration = Duration::from_secs(8);

/// A send's number on this channel, the hash of its id, and its message.
type Ticket = (u64, u64, Arc<Message>);

enum State {
    Opening(BoxFuture<'static, lapin::Result<Channel>>, Vec<Outgoing>),
    Open(Arc<Channel>),
    /// Takes nothing new, and waits for what is in flight.
    Retired,
}

pub(super) struct ConfirmChannel {
    state: State,
    /// Dropping one of these while the channel is in use would swallow another message's return.
    sends: FuturesUnordered<BoxFuture<'static, (Ticket, lapin::Result<Confirmation>)>>,
    /// The row and send time of each message that has no verdict yet.
    in_flight: BTreeMap<u64, (i64, Instant)>,
    /// A return names its message only by id, so those that share one take turns. Holds the hash of
    /// each id in flight, and who is next. Two ids with one hash only wait when they need not.
    turns: HashMap<u64, VecDeque<Outgoing>>,
    returns: Returns<Ticket>,
    next_number: u64,
    /// Deadlines count from here at the earliest, so that a slow link is not taken for a stuck one.
    last_progress: Instant,
    alarm: Arc<Alarm>,
}

/// Remembers that it was woken, and passes that on.
#[derive(Default)]
struct Alarm {
    rang: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.rang.store(true, SeqCst);
        self.task.wake();
    }
}

impl ConfirmChannel {
    pub(super) fn open(connected: Arc<Connected>) -> Self {
        let opening = async move {
            let channel = connected.connection.create_channel().await?;
            channel.confirm_select(ConfirmSelectOptions::default()).await?;
            Ok(channel)
        };
        Self {
            state: State::Opening(opening.boxed(), Vec::new()),
            sends: FuturesUnordered::new(),
            in_flight: BTreeMap::new(),
            turns: HashMap::default(),
            returns: Returns::default(),
            next_number: 0,
            last_progress: Instant::now(),
            alarm: Arc::default(),
        }
    }

    pub(super) fn is_retired(&self) -> bool {
        matches!(self.state, State::Retired)
    }

    /// Whether every message has had its verdict.
    pub(super) fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && !matches!(self.state, State::Opening(..))
    }

    pub(super) fn send(&mut self, outgoing: Outgoing, now: Instant, reports: &mut Vec<Report>) {
        match &mut self.state {
            State::Opening(_, queued) => queued.push(outgoing),
            State::Retired => reports.push(Report::Verdict(outgoing.seq, Verdict::Lost)),
            State::Open(_) => {
                let id = self.turns.hasher().hash_one(outgoing.message.id());
                match self.turns.entry(id) {
                    Entry::Occupied(turn) => turn.into_mut().push_back(outgoing),
                    Entry::Vacant(turn) => {
                        turn.insert(VecDeque::new());
                        self.publish(outgoing, id, now);
                    }
                }
            }
        }
    }

    /// The message goes out when `sends` is next polled, in the order of these calls.
    fn publish(&mut self, Outgoing { seq, message, .. }: Outgoing, id: u64, now: Instant) {
        let State::Open(channel) = &self.state else { return };
        let (channel, number) = (channel.clone(), self.next_number);
        self.next_number += 1;
        self.in_flight.insert(number, (seq, now));
        self.sends.push(Box::pin(async move {
            let options = BasicPublishOptions { mandatory: message.mandatory, immediate: false };
            // Awaited where it is made: a future that is moved takes its room twice, and above
            // 1 KiB the allocator is far slower.
            let written = channel
                .basic_publish(
                    message.exchange().into(),
                    message.routing_key().into(),
                    options,
                    message.body(),
                    message.properties.clone().with_message_id(message.id().into()),
                )
                .await;
            let confirmation = match written {
                Ok(confirm) => confirm.await,
                Err(error) => Err(error),
            };
            ((number, id, message), confirmation)
        }));
    }

    /// Does all that can be done now. Fails if the channel could not be opened.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        reports: &mut Vec<Report>,
    ) -> lapin::Result<()> {
        if let State::Opening(opening, queued) = &mut self.state {
            let Poll::Ready(opened) = opening.poll_unpin(cx) else { return Ok(()) };
            let queued = std::mem::take(queued);
            self.state = opened.clone().map_or(State::Retired, |open| State::Open(Arc::new(open)));
            let now = Instant::now();
            queued.into_iter().for_each(|outgoing| self.send(outgoing, now, reports));
            opened?;
        }
        self.alarm.task.register(cx.waker());
        let sent = self.next_number;
        let mut verdicts = self.read_confirms();
        verdicts.extend(self.returns.end_round(|(.., message)| message.id()));
        for (ticket, verdict) in verdicts {
            self.conclude(ticket, verdict, reports);
        }
        if self.next_number != sent {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    /// Reads until every confirm that has completed is read, as [`Returns`] needs. `Pending` alone
    /// does not say that, since `FuturesUnordered` may be yielding; `Pending` with no wake does.
    fn read_confirms(&mut self) -> Vec<(Ticket, Verdict)> {
        let waker = Waker::from(self.alarm.clone());
        let mut verdicts = Vec::new();
        loop {
            self.alarm.rang.store(false, SeqCst);
            match self.sends.poll_next_unpin(&mut Context::from_waker(&waker)) {
                Poll::Ready(Some((ticket, Ok(confirmation)))) if ticket.2.mandatory => {
                    let acked = confirmation.is_ack();
                    let carried = confirmation.take_message().map(|returned| {
                        let id = returned.properties.message_id().as_ref().map(ToString::to_string);
                        let (code, said) = (returned.reply_code, &returned.reply_text);
                        (id.unwrap_or_default(), text::clean(format_args!("{code} {said}")))
                    });
                    self.returns.read(ticket, acked, carried);
                }
                Poll::Ready(Some((ticket, Ok(confirmation)))) => {
                    verdicts.push((ticket, unreturned_verdict(confirmation.is_ack())));
                }
                Poll::Ready(Some((ticket, Err(error)))) => verdicts.push((ticket, (&error).into())),
                Poll::Pending if self.alarm.rang.load(SeqCst) => {}
                Poll::Pending | Poll::Ready(None) => return verdicts,
            }
        }
    }

    fn conclude(&mut self, (number, id, _): Ticket, verdict: Verdict, reports: &mut Vec<Report>) {
        let now = Instant::now();
        if self.in_flight.first_key_value().is_some_and(|(oldest, _)| *oldest == number) {
            self.last_progress = now;
        }
        if !matches!(verdict, Verdict::Confirmed | Verdict::Failed(..)) {
            self.retire(reports);
        }
        // Absent if it was already reported as overdue.
        if let Some((seq, sent_at)) = self.in_flight.remove(&number) {
            if cfg!(feature = "metrics") && verdict == Verdict::Confirmed {
                reports.push(Report::Took(now - sent_at));
            }
            reports.push(Report::Verdict(seq, verdict));
        }
        if let Some(mut waiting) = self.turns.remove(&id)
            && let Some(next) = waiting.pop_front()
        {
            self.turns.insert(id, waiting);
            self.publish(next, id, now);
        }
    }

    /// Hands back whatever has not been sent.
    fn retire(&mut self, reports: &mut Vec<Report>) {
        let queued = match std::mem::replace(&mut self.state, State::Retired) {
            State::Opening(_, queued) => queued,
            State::Open(_) => Vec::new(),
            State::Retired => return,
        };
        let unsent = queued.into_iter().chain(self.turns.drain().flat_map(|(_, waiting)| waiting));
        reports.extend(unsent.map(|outgoing| Report::Verdict(outgoing.seq, Verdict::Lost)));
    }

    /// Gives `verdict` to everything in flight.
    pub(super) fn abandon(&mut self, verdict: &Verdict, reports: &mut Vec<Report>) {
        self.retire(reports);
        let in_flight = std::mem::take(&mut self.in_flight).into_values();
        reports.extend(in_flight.map(|(seq, _)| Report::Verdict(seq, verdict.clone())));
    }

    /// Time spent blocked does not count against any deadline.
    pub(super) fn restart_deadlines(&mut self, now: Instant) {
        self.last_progress = now;
    }

    /// Reports what is overdue. Returns false if the channel itself is, in opening.
    pub(super) fn check_deadlines(
        &mut self,
        now: Instant,
        confirm_timeout: Duration,
        reports: &mut Vec<Report>,
    ) -> bool {
        if matches!(self.state, State::Opening(..)) {
            return now < self.last_progress + OPEN_DEADLINE;
        }
        while let Some(oldest) = self.in_flight.first_entry()
            && now >= oldest.get().1.max(self.last_progress) + confirm_timeout
        {
            let (seq, _) = oldest.remove();
            // In this order, so that one that shares its id does not wait behind it again.
            self.retire(reports);
            reports.push(Report::Verdict(seq, Verdict::Overdue));
        }
        // A closed channel gives no further confirm that could clear those still in doubt.
        if self.is_retired() && self.sends.is_empty() {
            self.abandon(&Verdict::Lost, reports);
        }
        true
    }
}
