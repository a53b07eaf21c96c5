//! What an operator asks of an outbox, and does to it while it runs.

use std::sync::Arc;

use crate::error::{ConfigError, Error};
use crate::message::Destination;
use crate::model::filter::Filter;
use crate::model::found::FoundPage;
use crate::model::settings::Pause;
use crate::model::state::State;
use crate::model::worker::Worker;
use crate::outbox::Outbox;
use crate::store::Database;
use crate::store::change::{Change, Readdress, Snapshot};

/// # Following and steering messages
///
/// These need no broker. [`retry`](Self::retry), [`redirect`](Self::redirect), [`resend`](Self::resend)
/// and [`erase`](Self::erase) work through the messages that match when they begin, in batches that each
/// commit by themselves. Dropping one, or an error, leaves each message either untouched or fully dealt with.
impl<DB: Database> Outbox<DB> {
    /// The first messages that match, up to `limit` and no more than 1,000, wherever they are: waiting
    /// to be sent or handled, kept after sending, or dead, discarded or not.
    ///
    /// A message that a consumer has handled is found only by its id or its reference. One that the broker
    /// has confirmed is found only while [`keep_sent`](crate::Settings::keep_sent) keeps it.
    ///
    /// ```
    /// # use lapin_outbox::{Database, Error, Filter, Outbox};
    /// # async fn example<DB: Database>(outbox: Outbox<DB>) -> Result<(), Error> {
    /// for found in outbox.find(Filter::all().reference("order-1234"), 100).await?.messages {
    ///     println!("{} is {}: {}. Next, {}.", found.id, found.state, found.why, found.next);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// It only reads, so dropping the future is harmless.
    pub async fn find(&self, filter: Filter, limit: usize) -> Result<FoundPage, Error> {
        self.store.find(&filter, limit).await
    }

    /// How many messages [`find`](Self::find) would list.
    ///
    /// It only reads, so dropping the future is harmless.
    pub async fn count(&self, filter: Filter) -> Result<u64, Error> {
        self.store.count(&filter).await
    }

    /// The relays that are running, in any process. One that dies is listed until its lease ends.
    ///
    /// It only reads, so dropping the future is harmless.
    pub async fn relays(&self) -> Result<Vec<Worker>, Error> {
        Ok(self
            .store
            .workers()
            .await?
            .into_iter()
            .filter(|worker| worker.queue.is_none())
            .collect())
    }

    /// Like [`relays`](Self::relays), for the replicas of every consumer.
    pub async fn consumers(&self) -> Result<Vec<Worker>, Error> {
        Ok(self
            .store
            .workers()
            .await?
            .into_iter()
            .filter(|worker| worker.queue.is_some())
            .collect())
    }

    /// Stops sending to an exchange, or handling a queue's messages, in every process and within two
    /// seconds, until [`resume`](Self::resume). Messages are still stored, keep their order, and use up no
    /// attempts; but their deadlines run on. Returns `false` if that was paused already.
    ///
    /// If this future is dropped, the pause may or may not have been recorded.
    pub async fn pause(&self, what: Pause) -> Result<bool, Error> {
        what.check()?;
        self.store.set_paused(&what, true).await
    }

    /// Ends one [`pause`](Self::pause), or with [`Pause::All`] every one. Returns `false` if there was none.
    ///
    /// If this future is dropped, the pause may or may not have ended.
    pub async fn resume(&self, what: Pause) -> Result<bool, Error> {
        what.check()?;
        match what {
            Pause::All => self.store.resume_all().await,
            one => self.store.set_paused(&one, false).await,
        }
    }

    /// Makes the [retrying](State::Retrying) messages that match due now, and returns how many.
    pub async fn retry(&self, filter: Filter) -> Result<u64, Error> {
        self.change(&filter.state(State::Retrying), Change::Retry).await
    }

    /// Gives the [unsent](Filter::unsent) messages that match another exchange, routing key or both, and
    /// returns how many. `None` keeps each message's own. Dead letters among them are replayed, so one call
    /// mends a parked ordering key whose messages all share a typo. A message that a relay is sending just
    /// then is left out.
    pub async fn redirect<'a>(
        &self,
        filter: Filter,
        exchange: impl Into<Option<&'a str>>,
        routing_key: impl Into<Option<&'a str>>,
    ) -> Result<u64, Error> {
        let to = Readdress::checked(exchange.into(), routing_key.into())?;
        ConfigError::unless(
            to.is_given(),
            "the new destination",
            "an exchange, a routing key or both",
        )?;
        let filter = filter.unsent();
        let (waiting, dead) =
            (filter.clone().states(State::WAITING.iter().copied()), filter.state(State::Dead));
        // The letters come last, since they keep relays away from the messages behind them.
        let redirected = self.change(&waiting, Change::Redirect(to)).await?;
        let snapshot = self.store.snapshot(&dead).await?;
        self.work_through(&dead, snapshot, Change::Replay { to, body: None }, redirected).await
    }

    /// Enqueues the [kept](crate::Settings::keep_sent) messages that match again, and returns how many. They
    /// have their own ids, so an inbox that still knows one drops it. Each key's go in order, behind
    /// whatever of that key is waiting. They keep their deadlines, and no confirm hook sees them again.
    pub async fn resend(&self, filter: Filter) -> Result<u64, Error> {
        self.change(&filter.state(State::Sent), Change::Resend(None)).await
    }

    /// Like [`resend`](Self::resend), but to this queue alone. The messages arrive with their own routing
    /// keys, as a replay does.
    pub async fn resend_to_queue(&self, filter: Filter, queue: &str) -> Result<u64, Error> {
        Destination::check_replay(None, Some(queue))?;
        ConfigError::unless(!queue.is_empty(), "the queue", "a name")?;
        self.change(&filter.state(State::Sent), Change::Resend(Some(queue))).await
    }

    /// Deletes the messages that match, in any state, bodies and all, and returns how many. That frees
    /// their ordering keys. A message that is being sent or handled then, or within the next second, still is.
    ///
    /// Idempotency keys, and ids in the inbox, stay until their periods end, so that no duplicate brings an
    /// erased message back.
    pub async fn erase(&self, filter: Filter) -> Result<u64, Error> {
        let mut erased = self.change(&filter, Change::Erase).await?;
        while let handled @ 1.. = self.store.erase_handled(&filter).await? {
            erased += handled;
        }
        Ok(erased)
    }

    /// Has each change that works in batches call `progress` after each, with its count so far.
    #[must_use]
    pub fn with_progress(self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    pub(crate) async fn change(&self, filter: &Filter, change: Change<'_>) -> Result<u64, Error> {
        self.work_through(filter, self.store.snapshot(filter).await?, change, 0).await
    }

    /// Adds to the count `done`.
    pub(crate) async fn work_through(
        &self,
        filter: &Filter,
        mut snapshot: Snapshot,
        change: Change<'_>,
        mut done: u64,
    ) -> Result<u64, Error> {
        let count = snapshot.without_destination;
        if count > 0 && matches!(change, Change::Replay { to, .. } if !to.is_given()) {
            return Err(Error::NoDestination { count });
        }
        while let Some(batch) = self.store.change_next(filter, &mut snapshot, change).await? {
            done += batch;
            self.progress.iter().for_each(|progress| progress(done));
        }
        Ok(done)
    }
}
