//! Declares as much of a topology as the broker allows, and retries the rest.
//!
//! The first round runs on the connection that then publishes or consumes. Retries use a connection
//! of their own, because the broker answers some declarations by closing the whole connection.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use lapin::Channel;

use super::Broker;
use super::connect::{Connected, back_off, connect, refusal};
use super::declare::{declare, explain};
use super::verdict::Undeclared;
use crate::topology::Topology;
use crate::topology::part::{Node, Part};
use crate::util::text;

/// How long a round waits for an answer before it moves on to the next part. A healthy broker needs
/// far less, while a classic queue whose node is down gets no answer for a long time.
const PATIENCE: Duration = Duration::from_secs(2);
/// The same, after one part has gone unanswered: a node that is down may hold many queues.
const SHORT_PATIENCE: Duration = Duration::from_millis(100);

type Request = BoxFuture<'static, lapin::Result<Channel>>;

/// The parts of a topology that are not declared yet.
pub(super) struct Declarer {
    broker: Broker,
    first_url: usize,
    topology: Arc<Topology>,
    /// Opened when needed.
    connected: Option<Arc<Connected>>,
    /// Ordered, so that bindings come after what they bind.
    remaining: BTreeMap<Part, Failure>,
    /// Requests that the broker has not answered. A later round waits for these instead of asking
    /// again, which would use up a channel each time.
    unanswered: HashMap<Part, Request>,
}

/// Why a part is not declared.
#[derive(Clone, Default)]
pub(super) struct Failure {
    /// Fit for logs and health.
    pub(super) why: String,
    /// Whether the broker said no, as opposed to nothing yet.
    pub(super) refused: bool,
    /// Whether the part is a binding that was skipped because one of its ends failed.
    skipped: bool,
}

impl Declarer {
    pub(super) fn new(broker: Broker, first_url: usize, topology: Arc<Topology>) -> Self {
        let remaining = topology.parts().map(|part| (part, Failure::default())).collect();
        Self { broker, first_url, topology, connected: None, remaining, unanswered: HashMap::new() }
    }

    /// One round: tries each remaining part once. Fails only if the broker cannot be reached.
    pub(super) async fn declare_remaining(&mut self) -> Result<(), String> {
        let topology = self.topology.clone();
        let mut failed: HashMap<Node<'_>, Failure> = HashMap::new();
        let (mut channel, mut patience) = (None, PATIENCE);
        for part in self.remaining.keys().copied().collect::<Vec<_>>() {
            // Binding to something that exists with other settings could misroute messages.
            if let Some(cause) = topology.needs(part).find_map(|end| failed.get(&end)) {
                self.remaining.insert(part, Failure { skipped: true, ..cause.clone() });
                continue;
            }
            let mut request = match self.unanswered.remove(&part) {
                Some(request) => request,
                None => self.request(part, channel.take()).await?,
            };
            let (why, refused) = match tokio::time::timeout(patience, &mut request).await {
                Ok(Ok(open)) => {
                    channel = Some(open);
                    self.remaining.remove(&part);
                    continue;
                }
                Ok(Err(error)) => {
                    if !error.is_amqp_soft_error() {
                        (self.connected, channel) = (None, None);
                    }
                    let why = text::clean(explain(&topology, part, &error));
                    if refusal(&error).is_none() {
                        return Err(why);
                    }
                    (why, true)
                }
                Err(_) => {
                    self.unanswered.insert(part, request);
                    patience = SHORT_PATIENCE;
                    let what = topology.describe(part);
                    (format!("no answer to declaring {what}; its node may be down"), false)
                }
            };
            let failure = Failure { why, refused, skipped: false };
            failed.extend(topology.node(part).map(|node| (node, failure.clone())));
            self.remaining.insert(part, failure);
        }
        Ok(())
    }

    async fn request(&mut self, part: Part, channel: Option<Channel>) -> Result<Request, String> {
        let (connected, topology) = (self.take_connection().await?, self.topology.clone());
        self.connected = Some(connected.clone());
        Ok(async move { declare(&connected.connection, channel, &topology, part).await }.boxed())
    }

    /// Hands over the connection that the last round used, or a new one if there is none.
    pub(super) async fn take_connection(&mut self) -> Result<Arc<Connected>, String> {
        match self.connected.take() {
            Some(connected) => Ok(connected),
            None => connect(&self.broker, self.first_url).await.map(Arc::new),
        }
    }

    /// What keeps `queue` from being safe to consume, if anything. Prefers a refusal.
    pub(super) fn failure_for_consumer(&self, queue: &str) -> Option<Failure> {
        let needed = self.topology.needed_to_consume(queue);
        let failures = needed.filter_map(|part| self.remaining.get(&part));
        failures.min_by_key(|failure| !failure.refused).cloned()
    }

    /// What has failed. A skipped binding is covered by the entry for its failed end.
    pub(super) fn undeclared(&self) -> Vec<Undeclared> {
        if self.remaining.is_empty() {
            return Vec::new();
        }
        let routes = self.topology.routes();
        let failed = self.remaining.iter().filter(|(_, failure)| !failure.skipped);
        let entry = |(part, failure): (&Part, &Failure)| Undeclared {
            why: failure.why.clone(),
            waiting: routes.destinations_feeding(*part),
        };
        failed.map(entry).collect()
    }

    /// Retries with backoff for as long as the stream is polled, and yields what is undeclared
    /// after each round. Ends once everything is declared.
    pub(super) fn keep_retrying(self) -> BoxStream<'static, Vec<Undeclared>> {
        let rounds = stream::unfold((self, 1), async |(mut declarer, failures)| {
            if declarer.remaining.is_empty() {
                declarer.connected?.close().await;
                return None;
            }
            back_off(failures).await;
            // If the broker cannot be reached, the earlier reasons stand until the next round.
            let _ = declarer.declare_remaining().await;
            Some((declarer.undeclared(), (declarer, failures + 1)))
        });
        rounds.fuse().boxed()
    }
}
