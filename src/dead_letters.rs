//! The handle on an outbox's dead letters.

use std::fmt;
use std::sync::Arc;

use crate::error::Error;
use crate::message::Destination;
use crate::model::letter::{DeadLetter, DeadLetterPage, Filter};
use crate::model::stats::FailureGroup;
use crate::outbox::Outbox;
use crate::store::Database;
use crate::store::dead::Action;

/// Lists, replays and clears dead letters. It needs no broker.
///
/// `replay`, `discard` and `purge` work through the letters that exist when they begin, in
/// batches that each commit by themselves. So they do not lock the application out, and they end
/// even if messages die again meanwhile. Cancelling one, or an error, leaves each letter either
/// untouched or fully dealt with; run it again for the rest.
///
/// ```
/// # use lapin_outbox::{Database, Error, Filter, Outbox};
/// # async fn example<DB: Database>(outbox: Outbox<DB>) -> Result<(), Error> {
/// let mistyped = Filter::all().exchange("orders").routing_key("order.plcaed");
/// let replayed = outbox.dead_letters().replay_to(mistyped, "orders", "order.placed").await?;
/// # Ok(()) }
/// ```
pub struct DeadLetters<DB: Database> {
    outbox: Outbox<DB>,
    progress: Arc<dyn Fn(u64) + Send + Sync>,
}

impl<DB: Database> DeadLetters<DB> {
    pub(crate) fn new(outbox: Outbox<DB>) -> Self {
        Self { outbox, progress: Arc::new(drop) }
    }

    /// Has `replay`, `discard` and `purge` call `progress` after each batch, with their count so far.
    #[must_use]
    pub fn with_progress(self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }

    /// The first letters that match: up to `limit`, and no more than 1,000 or about 8 MiB.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn list(&self, filter: Filter, limit: usize) -> Result<DeadLetterPage, Error> {
        self.outbox.store.list_dead(&filter, limit).await
    }

    /// The earliest letter with this message id, discarded or not.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn get(&self, id: &str) -> Result<Option<DeadLetter>, Error> {
        Ok(self.list(Filter::all().with_discarded().id(id), 1).await?.letters.pop())
    }

    /// How many letters match.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn count(&self, filter: Filter) -> Result<u64, Error> {
        self.outbox.store.count_dead(&filter).await
    }

    /// The letters that match, grouped by reason and destination: up to 100 groups, largest first.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn summary(&self, filter: Filter) -> Result<Vec<FailureGroup>, Error> {
        self.outbox.store.summarize_dead(&filter).await
    }

    /// Puts the letters that match back in the outbox, with their attempts reset, and returns how
    /// many. Each goes ahead of whatever waits behind its ordering key. A consumer's letter goes
    /// straight back to that consumer. If a letter has no destination, nothing is replayed.
    ///
    /// For cancelling, see [`DeadLetters`].
    pub async fn replay(&self, filter: Filter) -> Result<u64, Error> {
        self.replay_to(filter, None, None).await
    }

    /// Like [`replay`](Self::replay), but to another exchange, routing key or both. `None` keeps
    /// each letter's own.
    ///
    /// For cancelling, see [`DeadLetters`].
    pub async fn replay_to<'a>(
        &self,
        filter: Filter,
        exchange: impl Into<Option<&'a str>>,
        routing_key: impl Into<Option<&'a str>>,
    ) -> Result<u64, Error> {
        let (exchange, routing_key) = (exchange.into(), routing_key.into());
        Destination::check_replay(exchange, routing_key)?;
        self.apply(filter, Action::Replay { exchange, routing_key }).await
    }

    /// Marks the letters that match as given up, and returns how many. They are kept, but no
    /// longer count as dead or park their ordering keys.
    ///
    /// For cancelling, see [`DeadLetters`].
    pub async fn discard(&self, filter: Filter) -> Result<u64, Error> {
        self.apply(filter, Action::Discard).await
    }

    /// Deletes the letters that match, discarded or not, and returns how many.
    ///
    /// For cancelling, see [`DeadLetters`].
    pub async fn purge(&self, filter: Filter) -> Result<u64, Error> {
        self.apply(filter.with_discarded(), Action::Purge).await
    }

    async fn apply(&self, filter: Filter, action: Action<'_>) -> Result<u64, Error> {
        let store = &self.outbox.store;
        let (mut total, mut snapshot) = (0, store.snapshot_dead(&filter).await?);
        let count = snapshot.without_destination;
        if count > 0 && matches!(action, Action::Replay { exchange: None, routing_key: None }) {
            return Err(Error::NoDestination { count });
        }
        while let Some(done) = store.act_on_dead(&filter, &mut snapshot, action).await? {
            total += done;
            (self.progress)(total);
        }
        Ok(total)
    }
}

impl<DB: Database> Clone for DeadLetters<DB> {
    fn clone(&self) -> Self {
        Self { outbox: self.outbox.clone(), progress: self.progress.clone() }
    }
}

impl<DB: Database> fmt::Debug for DeadLetters<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeadLetters").field(&self.outbox).finish()
    }
}
