//! The consuming half: handles a message once, and takes over those that fail.

use std::time::Duration;

use futures_util::future::BoxFuture;

use super::backend::{Access, Param};
use super::insert::{NewRow, Stamp};
use super::lend::Lent;
use super::settle::{Unsettled, Write};
use super::{DEADLINE, Database, Store};
use crate::error::{Error, HandlerError};
use crate::message::Checked;
use crate::util::millis;

/// How long after a handler's deadline the database ends its transaction, if nobody else has.
const MARGIN: Duration = Duration::from_secs(2);

/// On Postgres this waits for another transaction that is recording the same pair.
const RECORD: &str = "
    INSERT INTO outbox_inbox (consumer, id, expires_at) VALUES ($1, $2, now!() + $3)
    ON CONFLICT (consumer, id) DO NOTHING";

/// What the inbox remembers about a message, and for how long.
pub(crate) struct Entry<'a> {
    pub(crate) consumer: &'a str,
    pub(crate) id: &'a str,
    pub(crate) keep: Duration,
}

/// How an attempt at handling a message ended.
pub(crate) enum Handled {
    Done,
    /// The inbox had it already, so the handler was not called.
    Duplicate,
    Failed(HandlerError),
}

impl<DB: Database> Store<DB> {
    /// Calls `handle` in a transaction that records `entry`. An error means that it was not called.
    pub(crate) async fn once<'s>(
        &'s self,
        entry: Option<Entry<'s>>,
        deadline: Duration,
        handle: impl for<'c> FnOnce(Lent<'c, 's, DB>) -> BoxFuture<'c, Result<(), HandlerError>>
        + Send
        + 's,
    ) -> Result<Handled, Error> {
        let (mut called, mut complaint) = (false, None);
        let (call, complain) = (&mut called, &mut complaint);
        let (_turn, longest) = (self.handlers.acquire().await, deadline + MARGIN);
        let outcome = self.run(Access::Handler(longest), |mut session| {
            Box::pin(async move {
                if let Some(Entry { consumer, id, keep }) = entry {
                    let params =
                        [Param::Text(consumer), Param::Text(id), Param::Int(millis::of(keep))];
                    // It may wait for as long as another handler may take.
                    if session.execute_within(longest + DEADLINE, RECORD, &params).await? == 0 {
                        return Ok(Handled::Duplicate);
                    }
                }
                *call = true;
                let lent = session.lend(deadline, complain, handle);
                self.while_lent(lent).await.map(|()| Handled::Done)
            })
        });
        match outcome.await {
            // Even if the commit's answer was only lost: the inbox then drops the retry.
            Err(error) if called => Ok(Handled::Failed(complaint.unwrap_or_else(|| error.into()))),
            outcome => outcome,
        }
    }

    /// Stores messages that failed elsewhere, as if they had failed here: each with a
    /// [`Write::Retry`] or a [`Write::Bury`]. All or nothing.
    pub(crate) async fn adopt(&self, failed: &[(Checked, Write)]) -> Result<(), Error> {
        self.adopt_then(failed, Ok(())).await
    }

    /// Fails as [`adopt`](Self::adopt) would, but keeps nothing.
    pub(crate) async fn try_adopting(&self, failed: &[(Checked, Write)]) -> Result<(), Error> {
        match self.adopt_then(failed, Err(Error::ShutDown)).await {
            Err(Error::ShutDown) => Ok(()),
            outcome => outcome,
        }
    }

    async fn adopt_then(
        &self,
        failed: &[(Checked, Write)],
        end: Result<(), Error>,
    ) -> Result<(), Error> {
        let claim = Stamp::new(Duration::ZERO);
        let born = |(checked, _): &(Checked, _)| NewRow { checked: checked.clone(), claimed: true };
        let rows: Vec<_> = failed.iter().map(born).collect();
        self.run(Access::IndexedWrite, |mut session| {
            Box::pin(async move {
                let stored = session.insert(&rows, claim, Duration::ZERO).await?;
                let changes =
                    stored.iter().zip(failed).map(|(row, (_, write))| (row.seq, write.clone()));
                let changes: Vec<_> = changes.collect();
                let changes: Vec<_> = changes.iter().collect();
                session.write(&changes, claim, &mut Unsettled::default()).await.and(end)
            })
        })
        .await
    }
}
