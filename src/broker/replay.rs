//! Sends a replay to its queue alone, with its original routing key.
//!
//! A message that died in a queue is stored for the default exchange, with the queue's name as its
//! routing key. Sent like that and rejected again, it would miss a direct or topic dead-letter
//! exchange and be lost. So it goes by the first of these routes that is open:
//!
//! 1. Through [`REPLAY_EXCHANGE`], a headers exchange that routes by a header naming the queue. The
//!    user needs permission to declare that exchange and to bind the queue to it.
//! 2. Through the default exchange, with the original routing key and the queue in `BCC`. A queue
//!    named like the routing key would get a copy, so there must be no such queue.
//! 3. As stored.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldArray, FieldTable};
use lapin::{Connection, ExchangeKind};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::connect::{ACCESS_REFUSED, Connected, NOT_FOUND, answer, refusal, refused_with};
use super::verdict::{DIRECT_REPLY_PREFIX, Outgoing, Report, Verdict};
use crate::message::{Destination, Message, wire};
use crate::model::delivery::{REPLAY_EXCHANGE, REPLAY_QUEUE, original_routing_key};
use crate::model::failure::Reason;
use crate::util::text;

/// How long an answer is reused. Short, because deleting a queue deletes its binding, and a queue
/// can be declared at any time. A large replay still asks only once a second.
const ANSWER_LIFETIME: Duration = Duration::from_secs(1);
/// Each question takes a channel, and a connection has about 2,000 of those.
const CONCURRENT_QUESTIONS: usize = 16;

/// What must be asked of the broker before a route can be used.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Question {
    /// Can this queue be reached through the replay exchange? Asking binds the queue.
    CanBind(String),
    /// Is it certain that no queue has this name?
    NoQueueNamed(String),
}

/// Yes or no, or else the verdict for the messages that wait for the answer.
type Answer = Result<bool, Verdict>;

/// Chooses the routes of the replays on one connection. Other messages never wait for it.
pub(super) struct ReplayRouter {
    connected: Arc<Connected>,
    answers: HashMap<Question, (bool, Instant)>,
    /// The replays that wait for each open question, in the order in which they were sent.
    waiting: HashMap<Question, Vec<Outgoing>>,
    asking: FuturesUnordered<BoxFuture<'static, (Question, Answer)>>,
    channels: Arc<Semaphore>,
}

impl ReplayRouter {
    pub(super) fn new(connected: Arc<Connected>) -> Self {
        let (answers, waiting, asking) = Default::default();
        let channels = Arc::new(Semaphore::new(CONCURRENT_QUESTIONS));
        Self { connected, answers, waiting, asking, channels }
    }

    /// Returns the message as it should be published, or keeps it for [`poll`](Self::poll) to
    /// return later. Anything but a replay comes back at once, unchanged.
    pub(super) fn route(&mut self, outgoing: Outgoing, now: Instant) -> Option<Outgoing> {
        let Some(key) = key_to_restore(&outgoing.message) else { return Some(outgoing) };
        let question = Question::CanBind(outgoing.message.routing_key().to_owned());
        match self.known(&question, now) {
            Some(can_bind) => self.proceed(&question, can_bind, key, outgoing, now),
            None => self.wait_for(question, outgoing),
        }
    }

    /// Returns the replays whose route has been found since the last call.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        reports: &mut Vec<Report>,
    ) -> Vec<Outgoing> {
        let mut routed = Vec::new();
        while let Poll::Ready(Some((question, answer))) = self.asking.poll_next_unpin(cx) {
            let (waiting, now) =
                (self.waiting.remove(&question).unwrap_or_default(), Instant::now());
            match answer {
                Ok(yes) => {
                    for outgoing in waiting {
                        let key = key_to_restore(&outgoing.message).unwrap_or_default();
                        routed.extend(self.proceed(&question, yes, key, outgoing, now));
                    }
                    self.answers.retain(|_, (_, expires_at)| now < *expires_at);
                    self.answers.insert(question, (yes, now + ANSWER_LIFETIME));
                }
                Err(verdict) => reports
                    .extend(waiting.iter().map(|one| Report::Verdict(one.seq, verdict.clone()))),
            }
        }
        routed
    }

    /// Reports every waiting replay as lost. None of them has been published.
    pub(super) fn abandon(&mut self, reports: &mut Vec<Report>) {
        let waiting = self.waiting.drain().flat_map(|(_, waiting)| waiting);
        reports.extend(waiting.map(|outgoing| Report::Verdict(outgoing.seq, Verdict::Lost)));
    }

    /// Takes the route that an answer has opened, or goes on to the next route.
    fn proceed(
        &mut self,
        answered: &Question,
        yes: bool,
        key: String,
        outgoing: Outgoing,
        now: Instant,
    ) -> Option<Outgoing> {
        let queue = AMQPValue::LongString(outgoing.message.routing_key().into());
        match (answered, yes) {
            (Question::CanBind(_), true) => {
                let to = Destination::new(REPLAY_EXCHANGE, key);
                Some(self.readdress(outgoing, to, REPLAY_QUEUE, queue))
            }
            (Question::CanBind(_), false) => {
                let question = Question::NoQueueNamed(key.clone());
                match self.known(&question, now) {
                    Some(yes) => self.proceed(&question, yes, key, outgoing, now),
                    None => self.wait_for(question, outgoing),
                }
            }
            (Question::NoQueueNamed(_), true) => {
                let queues = FieldArray::from(vec![queue]).into();
                Some(self.readdress(outgoing, Destination::new("", key), "BCC", queues))
            }
            (Question::NoQueueNamed(_), false) => Some(outgoing),
        }
    }

    /// Changes the destination and adds a header, unless the frame has no room for the header.
    fn readdress(
        &self,
        stored: Outgoing,
        to: Destination,
        name: &str,
        value: AMQPValue,
    ) -> Outgoing {
        let mut message = Message::clone(&stored.message).with_header(name, value);
        message.destination = to;
        let Ok(properties) = wire::encode(&message.properties) else { return stored };
        let mut readdressed =
            Outgoing { message: Arc::new(message), properties_size: properties.len(), ..stored };
        if readdressed.fit(&self.connected.connection).is_ok() { readdressed } else { stored }
    }

    fn known(&self, question: &Question, now: Instant) -> Option<bool> {
        self.answers.get(question).filter(|(_, expires_at)| now < *expires_at).map(|(yes, _)| *yes)
    }

    /// Keeps `outgoing` until the question is answered, and so always returns `None`.
    fn wait_for(&mut self, question: Question, outgoing: Outgoing) -> Option<Outgoing> {
        let waiting = self.waiting.entry(question.clone()).or_default();
        waiting.push(outgoing);
        if waiting.len() == 1 {
            let (connected, channels) = (self.connected.clone(), self.channels.clone());
            let asking = async move {
                let _permit = channels.acquire().await;
                let answered = answer(ask(&connected.connection, &question)).await;
                (question, answered.unwrap_or(Err(Verdict::Lost)))
            };
            self.asking.push(asking.boxed());
        }
        None
    }
}

/// The original routing key of a replay, if sending the replay as stored would lose that key.
fn key_to_restore(message: &Message) -> Option<String> {
    let key = original_routing_key(message)?;
    // With `CC` or `BCC`, the sender means the default exchange to reach further queues.
    let one_queue = message.header("CC").or(message.header("BCC")).is_none();
    let queue = message.routing_key();
    let is_queue = !queue.is_empty() && !queue.starts_with(DIRECT_REPLY_PREFIX);
    (one_queue && is_queue && key != queue).then(|| key.to_owned())
}

/// Fails only if the connection does.
async fn ask(connection: &Connection, question: &Question) -> lapin::Result<Answer> {
    match question {
        Question::CanBind(queue) => match bind(connection, queue).await {
            Err(error) if refusal(&error).is_some() => Ok(Ok(false)),
            answer => answer,
        },
        Question::NoQueueNamed(name) => no_queue_named(connection, name).await.map(Ok),
    }
}

async fn bind(connection: &Connection, queue: &str) -> lapin::Result<Answer> {
    let exchange = || REPLAY_EXCHANGE.into();
    let declare = async |passive| {
        let channel = connection.create_channel().await?;
        let options = ExchangeDeclareOptions { passive, durable: true, ..Default::default() };
        let arguments = FieldTable::default();
        channel.exchange_declare(exchange(), ExchangeKind::Headers, options, arguments).await?;
        lapin::Result::Ok(channel)
    };
    let channel = match declare(false).await {
        // Another user may have declared the exchange.
        Err(error) if refused_with(ACCESS_REFUSED, &error) => declare(true).await?,
        declared => declared?,
    };
    // Removing a binding that does not exist changes nothing, but needs write permission on the
    // exchange. Finding that out by publishing would make the replay a dead letter.
    let (options, arguments) = Default::default();
    channel.exchange_unbind(exchange(), exchange(), "".into(), options, arguments).await?;

    let mut matching = FieldTable::default();
    // Plain `all` ignores headers that start with `x-`, and so would match every message.
    matching.insert("x-match".into(), AMQPValue::LongString("all-with-x".into()));
    matching.insert(REPLAY_QUEUE.into(), AMQPValue::LongString(queue.into()));
    match channel
        .queue_bind(queue.into(), exchange(), "".into(), Default::default(), matching)
        .await
    {
        Err(error) if refused_with(NOT_FOUND, &error) => {
            let (code, said) = refusal(&error).unwrap_or_default();
            Ok(Err(Verdict::Failed(Reason::Unroutable, text::clean(format_args!("{code} {said}")))))
        }
        bound => bound.map(|()| Ok(true)),
    }
}

async fn no_queue_named(connection: &Connection, name: &str) -> lapin::Result<bool> {
    // No queue has the empty name. The default exchange takes a reply address for a queue's name.
    if name.is_empty() || name.starts_with(DIRECT_REPLY_PREFIX) {
        return Ok(name.is_empty());
    }
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let channel = connection.create_channel().await?;
    match channel.queue_declare(name.into(), passive, FieldTable::default()).await {
        Ok(_) => Ok(false),
        // A queue whose node is down is `NOT_FOUND` too, but in other words.
        Err(error) => match refusal(&error) {
            Some((code, said)) => Ok(code == NOT_FOUND && said.contains("no queue")),
            None => Err(error),
        },
    }
}
