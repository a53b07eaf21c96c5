//! Calls users' code, the confirm hook or a consumer's handler, in the transaction that deletes
//! the rows that the call is about.

use std::marker::PhantomData;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::backend::{Access, Param};
use super::job::Token;
use super::session::{Ending, Sql};
use super::settle::DELETE;
use super::{Database, Store};
use crate::error::{Error, HandlerError};
use crate::tuning::{ABANDONED_TRANSACTION, HOOK_DEADLINE};
use crate::util::user_code::{Mishap, guarded};

/// How long after a callback's deadline the database ends its transaction, if nobody else has.
const MARGIN: Duration = ABANDONED_TRANSACTION.saturating_sub(HOOK_DEADLINE);

/// A connection in a transaction. `'s: 'c` lets a closure that is generic over `'c` borrow what
/// lives for `'s`.
pub(crate) struct Lent<'c, 's: 'c, DB: Database> {
    pub(crate) conn: &'c mut DB::Connection,
    _outlives: PhantomData<&'c &'s ()>,
}

/// Whose code is called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Callback {
    Hook,
    /// With this deadline.
    Handler(Duration),
}

/// How a call ended.
pub(crate) enum Called {
    /// The callback's writes are committed, and the rows deleted.
    Committed,
    /// Rolled back, because a row is no longer ours or is locked.
    Lost,
    /// Rolled back; or the commit's answer was lost, which the next write to the rows finds out.
    Failed(HandlerError),
}

tokio::task_local! {
    /// The address of the database whose write lock this task's callback holds.
    static HOLDS_LOCK_OF: String;
}

impl<DB: Database> Store<DB> {
    /// A callback on SQLite that waited for a second transaction would wait for its own. And once
    /// it had timed out, what it had published would be stored after all, on every attempt.
    pub(crate) fn refuse_deadlock(&self) -> Result<(), Error> {
        let is_this = |address: &String| DB::SINGLE_WRITER && *address == DB::address(&self.pool);
        if HOLDS_LOCK_OF.try_with(is_this) == Ok(true) { Err(Error::InHandler) } else { Ok(()) }
    }

    /// Calls `call`, and deletes the rows `seqs` with it. An error means that it was not called.
    pub(crate) async fn call_and_delete<'s>(
        &'s self,
        callback: Callback,
        seqs: &'s [i64],
        token: Token,
        call: impl for<'c> FnOnce(Lent<'c, 's, DB>) -> BoxFuture<'c, Result<(), HandlerError>>
        + Send
        + 's,
    ) -> Result<Called, Error> {
        let (deadline, _slot) = match callback {
            Callback::Hook => (HOOK_DEADLINE, None),
            Callback::Handler(deadline) => (deadline, self.handler_slots.acquire().await.ok()),
        };
        let address = if DB::SINGLE_WRITER { DB::address(&self.pool) } else { String::new() };
        let mut was_called = false;
        let called = &mut was_called;
        let outcome = self.run(Access::Callback(deadline + MARGIN), |mut session| {
            Box::pin(async move {
                if callback == Callback::Hook {
                    // A message that was cancelled meanwhile must not reach the hook.
                    if session.lock_ours(seqs, token).await?.len() < seqs.len() {
                        *session.ending = Ending::RollBack;
                        return Ok(Called::Lost);
                    }
                    session.record_sending(seqs).await?;
                }
                *called = true;
                let lent = Lent { conn: &mut *session.conn, _outlives: PhantomData };
                let calling = HOLDS_LOCK_OF.scope(address, async { call(lent).await });
                let (ending, called) = match guarded(deadline, calling).await {
                    Err(hung @ Mishap::Hung(_)) => {
                        (Ending::Disconnect, Called::Failed(hung.into()))
                    }
                    Err(panic) => (Ending::RollBack, Called::Failed(panic.into())),
                    Ok(Err(error)) => (Ending::RollBack, Called::Failed(error)),
                    // Deleting comes last, so that it also fails if the callback swallowed an error
                    // that aborted the transaction. Committing that would say `Ok`.
                    Ok(Ok(())) => {
                        let params = [Param::Int(token.0), Param::Ints(seqs)];
                        match session.execute(&DELETE, &params).await? == seqs.len() as u64 {
                            true => (Ending::Commit, Called::Committed),
                            false => (Ending::RollBack, Called::Lost),
                        }
                    }
                };
                *session.ending = ending;
                Ok(called)
            })
        });
        match outcome.await {
            Err(error) if was_called => Ok(Called::Failed(error.into())),
            outcome => outcome,
        }
    }

    /// Counts a crash for a row that is about to run alone. Any other outcome takes that back.
    pub(crate) async fn expect_crash(
        &self,
        seq: i64,
        token: Token,
        crashes: u32,
    ) -> Result<(), Error> {
        let sql =
            Sql::Cached("UPDATE outbox_messages SET crashes = $3 WHERE token = $1 AND seq = $2");
        let params = [token.0, seq, crashes.into()].map(Param::Int);
        self.execute(Access::Write, sql, &params).await.map(drop)
    }
}
