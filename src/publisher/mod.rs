//! The handle on a running relay.

mod builder;
mod group_commit;
mod receipt;
mod task;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{timeout, timeout_at};
use tracing::{debug, info_span};

pub use builder::PublisherBuilder;
pub use receipt::Receipt;

use crate::broker::Broker;
use crate::error::{Error, PublishError};
use crate::message::{Checked, Message};
use crate::model::event::Events;
use crate::model::health::Health;
use crate::model::outcome::ShutdownReport;
use crate::outbox::Outbox;
use crate::relay::Context;
use crate::relay::observer::{Outlets, Running};
use crate::store::Database;
use crate::telemetry::trace;
use crate::tuning::STATEMENT_DEADLINE;
use crate::util::task::{Handle, after};
use group_commit::{Caller, Committer, Request, Unstored};
use receipt::Board;
use task::{Stopped, Task};

/// The bytes of messages that may wait to be stored. Further calls wait their turn.
const WAITING_BYTES: usize = 16 << 20;
/// What a waiting message takes besides its body and properties.
const MESSAGE_OVERHEAD: usize = 1024;

/// An outbox, a confirm channel, and the background task, the relay, that moves messages from one
/// to the other. Cheap to clone; dropping the last clone shuts the relay down.
///
/// ```
/// # use lapin_outbox::*;
/// # use std::time::Duration;
/// # async fn example<DB: Database>(outbox: Outbox<DB>) -> Result<(), BoxError> {
/// let broker = Broker::url("amqp://localhost")?;
/// let publisher = ReliablePublisher::builder(outbox, broker).start().await?;
///
/// let receipt = publisher.publish(Message::new("billing", "invoice.due", "42")).await?;
/// if receipt.wait(Duration::from_secs(2)).await == Outcome::Confirmed {
///     println!("{} is in a queue", receipt.id());
/// }
/// publisher.shutdown(Duration::from_secs(10)).await?;
/// # Ok(()) }
/// ```
pub struct ReliablePublisher<DB: Database>(Arc<Shared<DB>>);

struct Shared<DB: Database> {
    outbox: Outbox<DB>,
    requests: mpsc::UnboundedSender<Request>,
    /// Bounds `requests`, by bytes.
    room: Arc<Semaphore>,
    relay: Handle<Stopped>,
    context: Arc<Context<DB>>,
    outlets: Outlets,
    #[cfg(feature = "testing")]
    board: Arc<Board>,
}

impl<DB: Database> ReliablePublisher<DB> {
    /// Starts from the default settings.
    pub fn builder(outbox: Outbox<DB>, broker: Broker) -> PublisherBuilder<DB> {
        PublisherBuilder::new(outbox, broker)
    }

    pub(crate) fn spawn(outbox: Outbox<DB>, context: Context<DB>) -> Self {
        let (requests, waiting) = mpsc::unbounded_channel();
        let (context, running) = (Arc::new(context), Running::new(outbox.name()));
        let outlets = running.outlets.clone();
        let span = info_span!(parent: None, "relay", outbox = outbox.name());
        let board = Board::new(context.store.clone());
        let committer = Arc::new(Committer {
            store: context.store.clone(),
            idempotency_period: outbox.keep_keys,
            notifier: outbox.notifier.clone(),
            board: board.clone(),
            errors: outlets.database.clone(),
        });
        let relay = Handle::spawn(span, |stop| {
            Task { context: context.clone(), committer, requests: waiting, stop }.run(running)
        });
        let room = Arc::new(Semaphore::new(WAITING_BYTES));
        Self(Arc::new(Shared {
            outbox,
            requests,
            room,
            relay,
            context,
            outlets,
            #[cfg(feature = "testing")]
            board,
        }))
    }

    #[cfg(feature = "testing")]
    pub(crate) fn board(&self) -> &Board {
        &self.0.board
    }

    pub(crate) fn context(&self) -> &Context<DB> {
        &self.0.context
    }

    pub(crate) fn outlets(&self) -> &Outlets {
        &self.0.outlets
    }

    /// The outbox that it relays.
    pub fn outbox(&self) -> &Outbox<DB> {
        &self.0.outbox
    }

    /// Stores `message` durably, in a transaction of its own, and has it sent. It returns without
    /// waiting for the broker, which may be down. Concurrent calls share one commit.
    ///
    /// On SQLite, do not call it while the same task holds a write transaction: it would wait for
    /// that lock. Use [`Outbox::enqueue`] there.
    ///
    /// If cancelled, the message may or may not be stored; if it is, it is sent.
    pub async fn publish(&self, message: Message) -> Result<Receipt, PublishError> {
        Ok(self.publish_all([message]).await?.swap_remove(0))
    }

    /// Like [`publish`](Self::publish) for each of `messages`, in order, all or nothing.
    ///
    /// If cancelled, either all are stored and sent, or none.
    #[tracing::instrument(name = "publish", level = "debug", skip_all, fields(outbox = self.outbox().name()))]
    pub async fn publish_all(
        &self,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Receipt>, PublishError> {
        let messages: Vec<_> = messages.into_iter().map(trace::creating()).map(Arc::new).collect();
        match self.store(messages.clone()).await {
            Ok(receipts) => {
                for (message, receipt) in messages.iter().zip(&receipts) {
                    let (exchange, routing_key) = (message.exchange(), message.routing_key());
                    let (id, duplicate) = (receipt.id(), receipt.is_duplicate());
                    debug!(?id, ?exchange, ?routing_key, duplicate, "stored");
                }
                Ok(receipts)
            }
            Err(Unstored { certainly, cause }) => {
                let ids = messages.iter().map(|message| message.id.clone()).collect();
                Err(match certainly {
                    true => PublishError::NotStored { ids, cause },
                    false => PublishError::MaybeStored { ids, cause },
                })
            }
        }
    }

    async fn store(&self, messages: Vec<Arc<Message>>) -> Result<Vec<Receipt>, Unstored> {
        let shared = &self.0;
        shared.outbox.store.refuse_deadlock().map_err(Unstored::certainly)?;
        // The outbox's own relays would send the messages to a virtual host that the caller did not mean.
        shared.outlets.check_virtual_host().map_err(Unstored::certainly)?;
        let messages =
            Checked::all(messages, shared.outbox.max_body_size).map_err(Unstored::certainly)?;
        if messages.is_empty() {
            return Ok(Vec::new());
        }
        let size: usize = messages.iter().map(|message| message.size() + MESSAGE_OVERHEAD).sum();
        let room = shared.room.clone().acquire_many_owned(size.min(WAITING_BYTES) as u32);
        let room = timeout(STATEMENT_DEADLINE, room).await;
        let room = room.map_err(|_| Unstored::certainly(Error::TimedOut(STATEMENT_DEADLINE)))?;
        let (reply, answer) = oneshot::channel();
        let request = room.ok().map(|_room| Request { messages, caller: Caller { reply, _room } });
        if request.is_none_or(|request| shared.requests.send(request).is_err()) {
            return Err(Unstored::certainly(Error::ShutDown));
        }
        // No answer means that the relay ended in the middle of the commit.
        let cut_off = |_| Err(Unstored { certainly: false, cause: Arc::new(Error::ShutDown) });
        answer.await.unwrap_or_else(cut_off)
    }

    /// Listens to what the relay does from now on.
    pub fn events(&self) -> Events {
        self.0.outlets.events.listen()
    }

    /// How the relay is doing.
    pub fn health(&self) -> Health {
        self.0.outlets.health()
    }

    /// Stops the relay, for all clones, within `deadline`: it takes no new work, waits for the
    /// confirms of what is in flight, settles them and frees its other claims. It does not wait
    /// for the backlog, which the next relay sends.
    ///
    /// It fails only if the relay's runtime ended first. If cancelled, the shutdown goes on in the
    /// background.
    pub async fn shutdown(&self, deadline: Duration) -> Result<ShutdownReport, Error> {
        let deadline = after(deadline);
        self.0.room.close();
        let Stopped { unconfirmed, unsettled } = self.0.relay.stop(deadline).await?;
        let stats = timeout_at(deadline, self.0.outbox.stats()).await.ok().and_then(Result::ok);
        Ok(ShutdownReport { pending: stats.map(|stats| stats.pending), unconfirmed, unsettled })
    }
}

impl<DB: Database> Clone for ReliablePublisher<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Database> fmt::Debug for ReliablePublisher<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("ReliablePublisher");
        debug.field("outbox", self.outbox()).field("health", &self.health()).finish()
    }
}
