//! A broker that answers as a test tells it to.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::broker::Broker;
use crate::broker::verdict::Verdict;
use crate::error::BoxError;
use crate::message::{Destination, Message};
use crate::model::failure::Reason;
use crate::publisher::ReliablePublisher;
use crate::store::Database;

/// What a [`FakeBroker`] does with one send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply {
    /// Takes the message and confirms it.
    Confirm,
    /// Refuses it, as a full queue does.
    Nack,
    /// Returns it as unroutable; or drops it, if the message allows that.
    Return,
    /// Takes it, but the confirm never arrives. It is sent again, with no attempt charged.
    LoseConfirm,
}

type Script = Box<dyn Iterator<Item = Reply> + Send>;

/// Stands in for RabbitMQ. It confirms everything, unless it has a script that says otherwise.
/// Clones share their scripts.
#[derive(Clone, Default)]
pub struct FakeBroker(Arc<Mutex<HashMap<Destination, Script>>>);

impl FakeBroker {
    /// One with no script.
    pub fn new() -> Self {
        Self::default()
    }

    /// What to build the publisher with. It never connects, so messages stay in the outbox, and
    /// receipts pending, until [`drain`](Self::drain).
    pub fn broker(&self) -> Broker {
        Broker::connect_with(std::future::pending::<Result<_, BoxError>>)
    }

    /// Sets the replies to the next sends to this destination. After the last, it confirms again;
    /// for a destination that never works, use [`std::iter::repeat`].
    pub fn script(
        &self,
        exchange: &str,
        routing_key: &str,
        replies: impl IntoIterator<Item = Reply, IntoIter: Send + 'static>,
    ) {
        self.0
            .lock()
            .insert(Destination::new(exchange, routing_key), Box::new(replies.into_iter()));
    }

    /// Runs `publisher`'s relay, with its policies, failure handler and confirm hook, until only
    /// parked messages are left. Returns what reached this broker, in order, duplicates included.
    ///
    /// It never sleeps. Whenever nothing is due, it ends every delay and backoff at once, keeping
    /// their order. It panics if the outbox never empties, as under a policy that retries for ever.
    ///
    /// If cancelled, some messages stay claimed until their lease is over.
    pub async fn drain<DB: Database>(&self, publisher: &ReliablePublisher<DB>) -> Vec<Message> {
        let (mut taken, mut lost_in_a_row) = (Vec::new(), 0);
        let drained = super::drain::drain(publisher, |message| {
            let reply = self.0.lock().get_mut(&message.destination).and_then(Iterator::next);
            lost_in_a_row = if reply == Some(Reply::LoseConfirm) { lost_in_a_row + 1 } else { 0 };
            assert!(lost_in_a_row < 100_000, "the outbox never empties: every confirm is lost");
            if matches!(reply, None | Some(Reply::Confirm | Reply::LoseConfirm)) {
                taken.push(message.clone());
            }
            match reply {
                Some(Reply::Nack) => Verdict::Failed(Reason::Nacked, "nacked by the script".into()),
                Some(Reply::Return) if message.mandatory => {
                    Verdict::Failed(Reason::Unroutable, "312 NO_ROUTE".into())
                }
                Some(Reply::LoseConfirm) => Verdict::Lost,
                None | Some(Reply::Confirm | Reply::Return) => Verdict::Confirmed,
            }
        });
        if !drained.await.expect("cannot drain the outbox") {
            let hook =
                publisher.health().hook_error.map(|why| format!(" the confirm hook fails: {why};"));
            let left = super::listing(&super::enqueued(publisher.outbox()).await);
            panic!("the outbox never empties;{} {left}", hook.unwrap_or_default());
        }
        taken
    }
}

impl std::fmt::Debug for FakeBroker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FakeBroker").finish_non_exhaustive()
    }
}
