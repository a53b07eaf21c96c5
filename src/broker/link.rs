//! A supervised connection: reconnects by itself, and chooses a channel for each message.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::Broker;
use super::channel::ConfirmChannel;
use super::connect::Connected;
use super::declarer::Declarer;
use super::dialer::{Dialed, Dialer, STEADY};
use super::replay::ReplayRouter;
use super::verdict::{Outgoing, Report, Undeclared, Verdict};
use crate::model::failure::Reason;
use crate::model::health::BrokerState;
use crate::topology::Topology;
use crate::util::text;

/// How long to wait for the error that explains a closed connection. lapin marks a connection as
/// closed a moment before it reports the error.
const CLOSE_REASON_WAIT: Duration = Duration::from_millis(200);

/// The relay's connection. It has no timer for confirms: poll it several times a second, so that
/// overdue confirms are noticed.
pub(crate) struct Link {
    dialer: Dialer,
    confirm_timeout: Duration,
    phase: Phase,
    state: BrokerState,
    reports: Vec<Report>,
}

enum Phase {
    Dialing(BoxFuture<'static, Result<Dialed, String>>),
    Up(Box<Session>),
}

/// One connection and its channels.
struct Session {
    connected: Arc<Connected>,
    events: BoxStream<'static, lapin::Event>,
    /// The channel for every message that need not be sent alone.
    main: ConfirmChannel,
    /// Channels for messages that are sent alone, and retired channels that still await confirms.
    others: Vec<ConfirmChannel>,
    replays: ReplayRouter,
    /// The parts of the topology that are missing, as last reported.
    undeclared: Vec<Undeclared>,
    /// Yields a new list after each attempt to declare those parts.
    declaring: BoxStream<'static, Vec<Undeclared>>,
    /// Why the broker has blocked the connection, while it has.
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
            if let (Phase::Up(session), BrokerState::Connected) = (&self.phase, &state) {
                self.reports.push(Report::VirtualHost(session.connected.virtual_host()));
                self.reports.push(Report::Undeclared(session.undeclared.clone()));
            }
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
                Poll::Ready(Ok((connected, declarer))) => {
                    (Phase::Up(Box::new(Session::new(connected, declarer))), BrokerState::Connected)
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
                session.replays.abandon(&mut self.reports);
                self.reports.push(Report::Disconnected(why));
                (Phase::Dialing(self.dialer.dial().boxed()), BrokerState::Connecting)
            }
        };
        self.phase = phase;
        Some(state)
    }

    /// Closes with AMQP's handshake, unless the connection is blocked or down. Dropping the link,
    /// or this future, only closes the socket.
    pub(crate) async fn close(self) {
        if let Phase::Up(session) = self.phase
            && session.state() == BrokerState::Connected
        {
            session.connected.close().await;
        }
    }
}

impl Session {
    fn new(connected: Arc<Connected>, declarer: Declarer) -> Self {
        Self {
            events: connected.connection.events_listener().boxed(),
            main: ConfirmChannel::open(connected.clone()),
            others: Vec::new(),
            replays: ReplayRouter::new(connected.clone()),
            undeclared: declarer.undeclared(),
            declaring: declarer.keep_retrying(),
            // Read after subscribing to events, so that a block in between is not missed.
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

    fn send(&mut self, mut outgoing: Outgoing, now: Instant, reports: &mut Vec<Report>) {
        outgoing.never_retry_direct_reply();
        if let Some(outgoing) = self.replays.route(outgoing, now) {
            self.publish(outgoing, now, reports);
        }
    }

    fn publish(&mut self, mut outgoing: Outgoing, now: Instant, reports: &mut Vec<Report>) {
        if let Err(flaw) = outgoing.fit(&self.connected.connection) {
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
        while let Poll::Ready(Some(undeclared)) = self.declaring.poll_next_unpin(cx) {
            if undeclared != self.undeclared {
                reports.push(Report::Undeclared(undeclared.clone()));
                self.undeclared = undeclared;
            }
        }
        for replay in self.replays.poll(cx, reports) {
            self.publish(replay, Instant::now(), reports);
        }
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
        // lapin fails the pending sends a moment before the connection's status changes. Treat the
        // connection as closed from the first such failure, so that nothing more is sent on it.
        let told = |report| matches!(report, &Report::Verdict(_, Verdict::ConnectionClosed(_)));
        let closing = self.closed_at.is_some() || reports[seen..].iter().any(told);
        if closing || !self.connected.connection.status().connected() {
            let closed_at = *self.closed_at.get_or_insert_with(Instant::now);
            return match &self.error {
                Some(error) => Some((text::clean(error), error.into())),
                None if closed_at.elapsed() < CLOSE_REASON_WAIT => None,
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Queue;

    /// Runs against the real broker that `scripts/with-services` starts.
    #[tokio::test]
    async fn a_clash_is_reported_before_connected_and_again_when_it_is_resolved() {
        let url =
            std::env::var("AMQP_URL").expect("AMQP_URL is not set; use scripts/with-services");
        let broker = Broker::url(&url).unwrap();
        let name = format!("test_{}", uuid::Uuid::now_v7().simple());
        let queue = Queue::classic(&name).bind("amq.direct", &name);
        broker.declare(&Topology::new().queue(queue.clone())).await.unwrap();
        let connection = lapin::Connection::connect(&url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        let delete = || channel.queue_delete(name.as_str().into(), Default::default());

        let clashing = Topology::new().queue(queue.with_max_length(1));
        let mut link = Link::new(broker, Arc::new(clashing), Duration::from_secs(30));
        let reports = std::future::poll_fn(|cx| link.poll(cx)).await;
        let [Report::VirtualHost(virtual_host), Report::Undeclared(undeclared), connected] =
            &reports[..]
        else {
            panic!("the reports are not in the promised order")
        };
        assert!(matches!(connected, Report::State(BrokerState::Connected)));
        assert_eq!(virtual_host, connection.status().vhost().as_str());
        let [Undeclared { why, waiting }] = &undeclared[..] else { panic!("{undeclared:?}") };
        assert!(why.contains(&name) && why.contains("inequivalent arg"), "{why}");
        assert_eq!(waiting.iter().map(|to| &to.exchange).collect::<Vec<_>>(), ["", "amq.direct"]);

        delete().await.unwrap();
        let resolved =
            |report: &Report| matches!(report, Report::Undeclared(now) if now.is_empty());
        while !std::future::poll_fn(|cx| link.poll(cx)).await.iter().any(resolved) {}
        link.close().await;
        delete().await.unwrap();
    }
}
