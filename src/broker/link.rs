//! A supervised connection: reconnects by itself, and shares its channels out among messages.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::Broker;
use super::channel::ConfirmChannel;
use super::connect::{Connected, Dialer, STEADY};
use super::verdict::{Outgoing, Report, Verdict};
use crate::message::wire;
use crate::model::failure::Reason;
use crate::model::health::BrokerState;
use crate::topology::Topology;
use crate::util::text;

/// lapin marks a connection as closed a moment before it says why.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// Must be polled several times a second, which is also what drives its deadlines.
pub(crate) struct Link {
    dialer: Dialer,
    confirm_timeout: Duration,
    phase: Phase,
    state: BrokerState,
    reports: Vec<Report>,
}

enum Phase {
    Dialing(BoxFuture<'static, Result<Connected, String>>),
    Up(Box<Session>),
}

struct Session {
    connected: Arc<Connected>,
    events: BoxStream<'static, lapin::Event>,
    /// The pipelined channel.
    main: ConfirmChannel,
    /// Channels for one message at a time, and retired ones.
    others: Vec<ConfirmChannel>,
    blocked: Option<String>,
    opened_at: Instant,
    closed_at: Option<Instant>,
    error: Option<lapin::Error>,
}

/// Why a session is over, and the verdict for what was in flight.
type Ending = (String, Verdict);

impl Link {
    pub(crate) fn new(broker: Broker, topology: Arc<Topology>, confirm_timeout: Duration) -> Self {
        let mut dialer = Dialer::new(broker, topology);
        let phase = Phase::Dialing(dialer.dial().boxed());
        Self { dialer, confirm_timeout, phase, state: BrokerState::Connecting, reports: Vec::new() }
    }

    pub(crate) fn send(&mut self, outgoing: Outgoing, now: Instant) {
        match &mut self.phase {
            Phase::Up(session) => session.send(outgoing, now, &mut self.reports),
            Phase::Dialing(_) => self.reports.push(Report::Verdict(outgoing.seq, Verdict::Lost)),
        }
    }

    /// Writes what was sent, and yields what has happened since the last call.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Vec<Report>> {
        while let Some(state) = self.step(cx) {
            self.state = state.clone();
            self.reports.push(Report::State(state));
        }
        if self.reports.is_empty() {
            return Poll::Pending;
        }
        Poll::Ready(std::mem::take(&mut self.reports))
    }

    /// Returns the new state, if it changed or the link has entered a new phase.
    fn step(&mut self, cx: &mut Context<'_>) -> Option<BrokerState> {
        let (phase, state) = match &mut self.phase {
            Phase::Dialing(dialing) => match dialing.poll_unpin(cx) {
                Poll::Pending => return None,
                Poll::Ready(Ok(connected)) => {
                    (Phase::Up(Box::new(Session::new(connected))), BrokerState::Connected)
                }
                Poll::Ready(Err(why)) => {
                    (Phase::Dialing(self.dialer.dial().boxed()), BrokerState::Down(why))
                }
            },
            Phase::Up(session) => {
                let seen = self.reports.len();
                let ending = session.poll(cx, self.confirm_timeout, &mut self.reports);
                let confirmed = |report| matches!(report, &Report::Verdict(_, Verdict::Confirmed));
                if self.reports[seen..].iter().any(confirmed)
                    || session.opened_at.elapsed() > STEADY
                {
                    self.dialer.reset();
                }
                let Some((why, verdict)) = ending else {
                    return Some(session.state()).filter(|state| *state != self.state);
                };
                for channel in session.others.iter_mut().chain([&mut session.main]) {
                    channel.abandon(&verdict, &mut self.reports);
                }
                self.reports.push(Report::Disconnected(why));
                (Phase::Dialing(self.dialer.dial().boxed()), BrokerState::Connecting)
            }
        };
        self.phase = phase;
        Some(state)
    }

    /// Says goodbye if the broker is listening. Dropping the link, or this future, just hangs up.
    pub(crate) async fn close(self) {
        if let Phase::Up(session) = self.phase
            && session.state() == BrokerState::Connected
        {
            session.connected.close().await;
        }
    }
}

impl Session {
    fn new(connected: Connected) -> Self {
        let connected = Arc::new(connected);
        Self {
            events: connected.connection.events_listener().boxed(),
            main: ConfirmChannel::open(connected.clone()),
            others: Vec::new(),
            // Read after subscribing, so that a block in between is not missed.
            blocked: connected.connection.status().blocked().then(|| "an alarm".to_owned()),
            opened_at: Instant::now(),
            closed_at: None,
            error: None,
            connected,
        }
    }

    fn state(&self) -> BrokerState {
        match (&self.closed_at, &self.blocked) {
            (Some(_), _) => BrokerState::Connecting,
            (None, Some(why)) => BrokerState::Blocked(why.clone()),
            (None, None) => BrokerState::Connected,
        }
    }

    fn send(&mut self, outgoing: Outgoing, now: Instant, reports: &mut Vec<Report>) {
        let frame_max = self.connected.connection.configuration().frame_max() as usize;
        if let Err(flaw) = wire::fit(outgoing.properties_size, outgoing.message.id(), frame_max) {
            let verdict = Verdict::Failed(Reason::Invalid, flaw.to_string());
            return reports.push(Report::Verdict(outgoing.seq, verdict));
        }
        if !outgoing.alone {
            return self.main.send(outgoing, now, reports);
        }
        let free = self.others.iter().position(|other| other.is_idle() && !other.is_retired());
        let index = free.unwrap_or_else(|| {
            self.others.push(ConfirmChannel::open(self.connected.clone()));
            self.others.len() - 1
        });
        self.others[index].send(outgoing, now, reports);
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        confirm_timeout: Duration,
        reports: &mut Vec<Report>,
    ) -> Option<Ending> {
        let (was_blocked, seen) = (self.blocked.is_some(), reports.len());
        self.read_events(cx);
        let mut trouble = None;
        for channel in self.others.iter_mut().chain([&mut self.main]) {
            if let Err(error) = channel.poll(cx, reports) {
                trouble = Some(text::clean(format_args!("cannot open a channel: {error}")));
            }
            let now = Instant::now();
            if was_blocked || self.blocked.is_some() {
                channel.restart_deadlines(now);
            }
            if !channel.check_deadlines(now, confirm_timeout, reports) {
                trouble = Some("the broker has stopped answering".to_owned());
            }
        }
        // lapin fails the sends a moment before its status changes. Nothing may be sent meanwhile.
        let told = |report| matches!(report, &Report::Verdict(_, Verdict::ConnectionClosed(_)));
        let closing = self.closed_at.is_some() || reports[seen..].iter().any(told);
        if closing || !self.connected.connection.status().connected() {
            let closed_at = *self.closed_at.get_or_insert_with(Instant::now);
            return match &self.error {
                Some(error) => Some((text::clean(error), error.into())),
                None if closed_at.elapsed() < LAST_WORDS => None,
                None => Some(("the connection closed".to_owned(), Verdict::Lost)),
            };
        }
        if self.main.is_retired() {
            let fresh = ConfirmChannel::open(self.connected.clone());
            self.others.push(std::mem::replace(&mut self.main, fresh));
            cx.waker().wake_by_ref();
        }
        // Dropping a channel closes it.
        self.others.retain(|channel| !(channel.is_retired() && channel.is_idle()));
        trouble.map(|why| (why, Verdict::Lost))
    }

    fn read_events(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some(event)) = self.events.poll_next_unpin(cx) {
            match event {
                lapin::Event::ConnectionBlocked(why) => self.blocked = Some(text::clean(why)),
                lapin::Event::ConnectionUnblocked => self.blocked = None,
                // A channel's own errors reach its messages through their confirms.
                lapin::Event::Error(error)
                    if !error.is_amqp_soft_error()
                        && !self.connected.connection.status().connected() =>
                {
                    self.error.get_or_insert(error);
                }
                _ => {}
            }
        }
    }
}
