//! The handle on an outbox's dead letters.

use std::fmt;

use crate::error::Error;
use crate::model::filter::Filter;
use crate::model::letter::{DeadLetter, DeadLetterPage, Discard};
use crate::model::stats::FailureGroup;
use crate::outbox::Outbox;
use crate::store::Database;
use crate::store::change::{Change, Readdress};
use crate::util::millis;

/// Lists, replays and clears dead letters. It needs no broker.
///
/// `replay`, `discard`, `restore` and `purge` work through the letters that exist when they begin, in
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
}

impl<DB: Database> DeadLetters<DB> {
    pub(crate) fn new(outbox: Outbox<DB>) -> Self {
        Self { outbox }
    }

    /// Has each change call `progress` after each batch, with their count so far.
    #[must_use]
    pub fn with_progress(self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { outbox: self.outbox.with_progress(progress) }
    }

    /// The first letters that match: up to `limit`, and no more than 1,000 or about 8 MiB.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn list(&self, filter: Filter, limit: usize) -> Result<DeadLetterPage, Error> {
        self.outbox.store.list_dead(&filter.letters(), limit).await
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
        self.outbox.store.count(&filter.letters()).await
    }

    /// The letters that match, grouped by reason and destination: up to 100 groups, largest first.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn summary(&self, filter: Filter) -> Result<Vec<FailureGroup>, Error> {
        self.outbox.store.summarize_dead(&filter.letters()).await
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
        let to = Readdress::checked(exchange.into(), routing_key.into())?;
        self.outbox.change(&filter.letters(), Change::Replay { to, body: None }).await
    }

    /// Like [`replay_to`](Self::replay_to), for the one letter that matches, with `body` in place of its own.
    /// It keeps its id, its properties and its place in its ordering key. If its content type is JSON, so
    /// must `body` be.
    ///
    /// If this future is dropped, the letter may or may not have been replayed.
    pub async fn replay_with_body<'a>(
        &self,
        filter: Filter,
        body: &[u8],
        exchange: impl Into<Option<&'a str>>,
        routing_key: impl Into<Option<&'a str>>,
    ) -> Result<(), Error> {
        let to = Readdress::checked(exchange.into(), routing_key.into())?;
        let letter = self.check_correction(filter.clone(), body).await?;
        let change = Change::Replay { to, body: Some(body) };
        match self.outbox.change(&filter.sequence(letter.sequence).letters(), change).await? {
            1 => Ok(()),
            count => Err(Error::NotOneLetter { count }),
        }
    }

    /// Fails as [`replay_with_body`](Self::replay_with_body) would over `filter` and `body`, and otherwise
    /// returns the letter that it would replay.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn check_correction(&self, filter: Filter, body: &[u8]) -> Result<DeadLetter, Error> {
        let mut page = self.list(filter.clone(), 1).await?;
        let Some(letter) = page.letters.pop().filter(|_| page.next.is_none()) else {
            return Err(Error::NotOneLetter { count: self.count(filter).await? });
        };
        match letter.message.check_correction(body, self.outbox.max_body_size) {
            Ok(()) => Ok(letter),
            Err(cause) => Err(Error::InvalidMessage { index: 0, id: letter.message.id, cause }),
        }
    }

    /// Marks the letters that match as given up, and returns how many. They are kept, but no
    /// longer count as dead or park their ordering keys.
    ///
    /// For cancelling, see [`DeadLetters`].
    pub async fn discard(&self, filter: Filter) -> Result<u64, Error> {
        Ok(self.undoable_discard(filter).await?.count)
    }

    /// Like [`discard`](Self::discard), but also says when, so that [`restore`](Self::restore) can undo it.
    ///
    /// For cancelling, see [`DeadLetters`].
    pub async fn undoable_discard(&self, filter: Filter) -> Result<Discard, Error> {
        let filter = filter.letters();
        let snapshot = self.outbox.store.snapshot(&filter).await?;
        let at = millis::to_time(snapshot.taken_at);
        Ok(Discard {
            at,
            count: self.outbox.work_through(&filter, snapshot, Change::Discard, 0).await?,
        })
    }

    /// The latest 20 discards, newest first. To undo one, [`restore`](Self::restore) the letters
    /// [`discarded_at`](Filter::discarded_at) its time.
    ///
    /// It only reads, so cancelling it is harmless.
    pub async fn discards(&self) -> Result<Vec<Discard>, Error> {
        self.outbox.store.discards().await
    }

    /// Makes the discarded letters that match dead letters again, and returns how many. Nothing is sent.
    /// They park their ordering keys again, but later messages may have gone on meanwhile.
    ///
    /// For cancelling, see [`DeadLetters`].
    pub async fn restore(&self, filter: Filter) -> Result<u64, Error> {
        self.outbox.change(&filter.only_discarded(), Change::Restore).await
    }

    /// Deletes the letters that match, discarded or not, and returns how many.
    ///
    /// For cancelling, see [`DeadLetters`].
    pub async fn purge(&self, filter: Filter) -> Result<u64, Error> {
        self.outbox.change(&filter.with_discarded().letters(), Change::Purge).await
    }
}

impl<DB: Database> Clone for DeadLetters<DB> {
    fn clone(&self) -> Self {
        Self { outbox: self.outbox.clone() }
    }
}

impl<DB: Database> fmt::Debug for DeadLetters<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeadLetters").field(&self.outbox).finish()
    }
}
