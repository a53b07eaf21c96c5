//! Lends a transaction to users' code: the confirm hook, or a consumer's handler.

use std::marker::PhantomData;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::session::Session;
use super::{Database, Store};
use crate::error::{Error, HandlerError};
use crate::util::user_code::{Mishap, guarded};

/// A connection in a transaction. `'s: 'c` lets a closure that is generic over `'c` borrow what
/// lives for `'s`.
pub(crate) struct Lent<'c, 's: 'c, DB: Database> {
    pub(crate) conn: &'c mut DB::Connection,
    _outlives: PhantomData<&'c &'s ()>,
}

tokio::task_local! {
    /// Which writer's connection this task's handler holds.
    static LENT: usize;
}

impl<DB: Database> Store<DB> {
    fn writer_id(&self) -> usize {
        std::sync::Arc::as_ptr(&self.writer).addr()
    }

    pub(super) fn while_lent<F: Future>(
        &self,
        handler: F,
    ) -> impl Future<Output = F::Output> + use<F, DB> {
        LENT.scope(self.writer_id(), handler)
    }

    /// A handler on SQLite that waited for a second transaction would wait for its own. And once
    /// it had timed out, what it had published would be stored after all, on every attempt.
    pub(crate) fn refuse_deadlock(&self) -> Result<(), Error> {
        let holds_it = DB::SINGLE_WRITER && LENT.try_get().ok() == Some(self.writer_id());
        if holds_it { Err(Error::InHandler) } else { Ok(()) }
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    /// If `call` fails, this fills in `complaint` and fails too, which rolls the transaction back.
    pub(super) async fn lend<'s>(
        &mut self,
        deadline: Duration,
        complaint: &mut Option<HandlerError>,
        call: impl for<'c> FnOnce(Lent<'c, 's, DB>) -> BoxFuture<'c, Result<(), HandlerError>>,
    ) -> Result<(), Error> {
        let lent = Lent { conn: &mut *self.conn, _outlives: PhantomData };
        let outcome = guarded(deadline, async { call(lent).await }).await;
        let hung = matches!(outcome, Err(Mishap::Hung(_)));
        *complaint = outcome.unwrap_or_else(|mishap| Err(mishap.into())).err();
        if hung {
            // It may be stuck in a statement, so the connection must not go back to the pool.
            Err(Error::TimedOut(deadline))
        } else if complaint.is_some() {
            Err(sqlx::Error::RowNotFound.into())
        } else {
            // It may have swallowed an error, and committing an aborted transaction says `Ok`.
            self.execute("SELECT 1", &[]).await.map(drop)
        }
    }
}
