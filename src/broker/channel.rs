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

/// If opening a channel takes longer, the connection is taken to be dead. A healthy broker needs
/// milliseconds, and heartbeats would take longer still to show the fault.
const OPEN_DEADLINE: Duration = Duration::from_secs(8);

/// A send's number on this channel, the hash of its id, and its message.
type Ticket = (u64, u64, Arc<Message>);

enum State {
    Opening(BoxFuture<'static, lapin::Result<Channel>>, Vec<Outgoing>),
    Open(Arc<Channel>),
    /// Accepts no new messages, and waits for the confirms that are outstanding.
    Retired,
}

pub(super) struct ConfirmChannel {
    state: State,
    /// One future for each published message, until its confirm. Never drop one while the channel
    /// is in use: lapin could attach another message's return to it, and that return would be lost.
    sends: FuturesUnordered<BoxFuture<'static, (Ticket, lapin::Result<Confirmation>)>>,
    /// By send number, the sequence number and send time of each message that has no verdict yet.
    in_flight: BTreeMap<u64, (i64, Instant)>,
    /// A return identifies its message only by id, so messages that share an id are sent one after
    /// another. Maps the hash of each id in flight to the messages that wait for that id. A hash
    /// collision only causes a needless wait.
    same_id: HashMap<u64, VecDeque<Outgoing>>,
    returns: Returns<Ticket>,
    next_number: u64,
    /// When the oldest message last got its verdict, or the connection was last blocked. Deadlines
    /// count from here at the earliest, so that a slow connection is not taken for a stuck one.
    last_progress: Instant,
    wake_flag: Arc<WakeFlag>,
}

/// A waker that records each wake, and then wakes the relay's task.
#[derive(Default)]
struct WakeFlag {
    woken: AtomicBool,
    task: AtomicWaker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, SeqCst);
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
            same_id: HashMap::default(),
            returns: Returns::default(),
            next_number: 0,
            last_progress: Instant::now(),
            wake_flag: Arc::default(),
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
                let id = self.same_id.hasher().hash_one(outgoing.message.id());
                match self.same_id.entry(id) {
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
            // Await this call directly. Storing its future in a variable first would double the size
            // of the boxed future, and allocations above 1 KiB are far slower.
            let written = channel
                .basic_publish(
                    message.exchange().into(),
                    message.routing_key().into(),
                    options,
                    message.body(),
                    message.wire_properties(),
                )
                .await;
            let confirmation = match written {
                Ok(confirm) => confirm.await,
                Err(error) => Err(error),
            };
            ((number, id, message), confirmation)
        }));
    }

    /// Writes queued messages and reports finished ones. Fails if the channel could not be opened.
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
        self.wake_flag.task.register(cx.waker());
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

    /// Reads every confirm that has completed, as [`Returns`] requires. `FuturesUnordered` may
    /// return `Pending` just to yield, but then it wakes itself. So only `Pending` with no wake
    /// shows that nothing is left.
    fn read_confirms(&mut self) -> Vec<(Ticket, Verdict)> {
        let waker = Waker::from(self.wake_flag.clone());
        let mut verdicts = Vec::new();
        loop {
            self.wake_flag.woken.store(false, SeqCst);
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
                Poll::Pending if self.wake_flag.woken.load(SeqCst) => {}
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
        if let Some(mut waiting) = self.same_id.remove(&id)
            && let Some(next) = waiting.pop_front()
        {
            self.same_id.insert(id, waiting);
            self.publish(next, id, now);
        }
    }

    /// Stops accepting messages, and reports those that were never published as lost.
    fn retire(&mut self, reports: &mut Vec<Report>) {
        let queued = match std::mem::replace(&mut self.state, State::Retired) {
            State::Opening(_, queued) => queued,
            State::Open(_) => Vec::new(),
            State::Retired => return,
        };
        let unsent =
            queued.into_iter().chain(self.same_id.drain().flat_map(|(_, waiting)| waiting));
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

    /// Reports overdue confirms. Returns false if opening the channel is overdue.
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
            // Retire first, so that the retry goes to a new channel. On this channel it would wait
            // for the overdue confirm, which has the same message id.
            self.retire(reports);
            reports.push(Report::Verdict(seq, Verdict::Overdue));
        }
        // No further confirm can come to show whether the remaining messages were returned.
        if self.is_retired() && self.sends.is_empty() {
            self.abandon(&Verdict::Lost, reports);
        }
        true
    }
}
