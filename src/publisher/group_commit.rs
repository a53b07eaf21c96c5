//! Group commit: stores what all waiting `publish` calls brought with one insert.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, sleep};

use super::receipt::{Board, Receipt};
use crate::error::Error;
use crate::message::Checked;
use crate::store::insert::NotInserted;
use crate::store::job::Token;
use crate::store::new_row::{NewRow, Stored};
use crate::store::notify::Notifier;
use crate::store::{Database, Store};
use crate::telemetry::database::{DatabaseErrors, Use};
use crate::tuning::{DATABASE_BACKOFF, STATEMENT_DEADLINE};
use crate::util::backoff::doubling;

/// One `publish` or `publish_all` call.
pub(super) struct Request {
    pub(super) messages: Vec<Checked>,
    pub(super) caller: Caller,
}

pub(super) struct Caller {
    pub(super) reply: oneshot::Sender<Result<Vec<Receipt>, Unstored>>,
    /// Its share of the memory for messages that are not stored yet.
    pub(super) _room: OwnedSemaphorePermit,
}

/// Why a caller gets no receipts.
#[derive(Clone)]
pub(super) struct Unstored {
    /// If not, the messages may have been stored all the same.
    pub(super) certainly: bool,
    pub(super) cause: Arc<Error>,
}

impl Unstored {
    pub(super) fn certainly(cause: Error) -> Self {
        Self { certainly: true, cause: Arc::new(cause) }
    }
}

impl From<NotInserted> for Unstored {
    fn from(why: NotInserted) -> Self {
        match why {
            NotInserted::Unavailable(cause) | NotInserted::RowRefused(cause) => {
                Self::certainly(cause)
            }
            NotInserted::Waiting => Self::certainly(Error::TimedOut(STATEMENT_DEADLINE)),
            NotInserted::Unknown(cause) => Self { certainly: false, cause: Arc::new(cause) },
        }
    }
}

/// The rows of several calls, and how many of them are each caller's.
#[derive(Default)]
pub(super) struct Group {
    pub(super) rows: Vec<NewRow>,
    pub(super) callers: Vec<(Caller, usize)>,
}

pub(super) struct Committed {
    /// The rows that were to be born claimed, each with its sequence number if it is known to be.
    pub(super) admitted: Vec<(Checked, Option<i64>)>,
    /// Whether some of those may be in the table, claimed, though the answer was lost.
    pub(super) may_have_left_claims: bool,
    /// Calls to try again one by one, so that the one at fault hurts only itself.
    pub(super) apart: Vec<Request>,
}

/// What storing needs.
pub(super) struct Committer<DB: Database> {
    pub(super) store: Arc<Store<DB>>,
    pub(super) idempotency_period: Duration,
    pub(super) notifier: Arc<Notifier>,
    pub(super) board: Arc<Board>,
    pub(super) errors: DatabaseErrors,
}

impl<DB: Database> Committer<DB> {
    async fn insert(&self, rows: &[NewRow], token: Token) -> Result<Vec<Stored>, NotInserted> {
        let inserted = self.store.insert(rows, token, self.idempotency_period).await;
        match &inserted {
            Ok(_) => self.errors.note(Use::Insert, None),
            Err(
                NotInserted::Unavailable(error)
                | NotInserted::Unknown(error)
                | NotInserted::RowRefused(error),
            ) => {
                self.errors.note(Use::Insert, Some(error));
            }
            Err(NotInserted::Waiting) => {}
        }
        inserted
    }

    pub(super) async fn commit(&self, Group { rows, callers }: Group, token: Token) -> Committed {
        let (mut seqs, mut apart, mut is_certain) = (Vec::new(), Vec::new(), true);
        let (mut start, is_shared) = (0, callers.len() > 1);
        let callers = callers.into_iter().map(|(caller, count)| {
            start += count;
            (caller, start - count..start)
        });
        match self.insert(&rows, token).await {
            Ok(stored) => {
                for (caller, share) in callers {
                    self.reply(caller, &rows[share.clone()], &stored[share]);
                }
                if is_shared {
                    // Callers that come straight back then join the next group, not the one after.
                    tokio::task::yield_now().await;
                }
                self.notifier.announce_rows(&rows, &stored);
                seqs.extend(stored.iter().map(|one| one.first.is_none().then_some(one.seq)));
            }
            Err(why)
                if matches!(why, NotInserted::Waiting)
                    || matches!(why, NotInserted::RowRefused(_)) && is_shared =>
            {
                apart.extend(callers.map(|(caller, share)| {
                    let messages = rows[share].iter().map(|row| row.checked.clone()).collect();
                    Request { messages, caller }
                }));
            }
            Err(why) => {
                let unstored = Unstored::from(why);
                is_certain = unstored.certainly;
                callers.for_each(|(caller, _)| drop(caller.reply.send(Err(unstored.clone()))));
            }
        }
        seqs.resize(rows.len(), None);
        let admitted = rows.into_iter().zip(seqs).filter(|(row, _)| row.claimed);
        let admitted: Vec<_> = admitted.map(|(row, seq)| (row.checked, seq)).collect();
        Committed { may_have_left_claims: !is_certain && !admitted.is_empty(), admitted, apart }
    }

    /// Waits for an idempotency key between tries rather than in the database, where it would hold
    /// a connection that the key's holder may need.
    pub(super) async fn commit_apart(&self, Request { messages, caller }: Request) {
        let rows: Vec<_> = messages.into_iter().map(NewRow::unclaimed).collect();
        let began = Instant::now();
        for tries in 1.. {
            match self.insert(&rows, Token::NEVER_CLAIMED).await {
                Ok(stored) => {
                    self.notifier.announce_rows(&rows, &stored);
                    return self.reply(caller, &rows, &stored);
                }
                Err(NotInserted::Waiting) if began.elapsed() < STATEMENT_DEADLINE => {
                    sleep(doubling(DATABASE_BACKOFF, tries)).await;
                }
                Err(why) => return drop(caller.reply.send(Err(why.into()))),
            }
        }
    }

    fn reply(&self, caller: Caller, rows: &[NewRow], stored: &[Stored]) {
        let receipts =
            rows.iter().zip(stored).map(|(row, one)| self.board.receipt(row.message(), one));
        let _ = caller.reply.send(Ok(receipts.collect()));
    }
}
