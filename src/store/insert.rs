//! Stores new messages.

use futures_util::FutureExt;

use super::backend::Access;
use super::job::Token;
use super::new_row::{NewRow, Stored};
use super::session::{Session, in_time};
use super::{Database, Fault, Store, fault, fitting};
use crate::error::Error;
use crate::tuning::{BATCH_BYTES, INSERT_ROWS};
use std::time::Duration;

/// Why the rows of a group commit are not known to be stored.
pub(crate) enum NotInserted {
    /// The database could not be reached, or takes no rows at all. Nothing was written.
    Unavailable(Error),
    /// The database said no, perhaps to just one of the rows. Nothing was written.
    RowRefused(Error),
    /// An open transaction holds one of the idempotency keys. Nothing was written.
    Waiting,
    /// The answer was lost.
    Unknown(Error),
}

impl<DB: Database> Store<DB> {
    /// Inserts in the application's transaction.
    pub(crate) async fn insert_in(
        &self,
        conn: &mut DB::Connection,
        rows: &[NewRow],
        keep_keys: Duration,
    ) -> Result<Vec<Stored>, Error> {
        self.join(conn, |mut session| {
            async move { session.insert(rows, Token::NEVER_CLAIMED, keep_keys, false).await }
                .boxed()
        })
        .await
    }

    /// Inserts and commits, all or nothing.
    pub(crate) async fn insert(
        &self,
        rows: &[NewRow],
        token: Token,
        keep_keys: Duration,
    ) -> Result<Vec<Stored>, NotInserted> {
        let access = if rows.iter().any(|row| row.message().idempotency_key.is_some()) {
            Access::ImpatientWrite
        } else if next_batch(rows).len() == rows.len() {
            Access::WriteRoutine
        } else {
            Access::Write
        };
        let (mut began, alone) = (false, access == Access::WriteRoutine);
        let outcome = self.run(access, |mut session| {
            began = true;
            async move { session.insert(rows, token, keep_keys, alone).await }.boxed()
        });
        outcome.await.map_err(|error| match fault::<DB>(&error) {
            _ if !began => NotInserted::Unavailable(error),
            Fault::LockTimeout if access == Access::ImpatientWrite => NotInserted::Waiting,
            Fault::RowRefused => NotInserted::RowRefused(error),
            Fault::Uncertain => NotInserted::Unknown(error),
            Fault::LockTimeout | Fault::ReadOnly | Fault::Refused => {
                NotInserted::Unavailable(error)
            }
        })
    }
}

fn next_batch(rows: &[NewRow]) -> &[NewRow] {
    &rows[..fitting(rows.iter().take(INSERT_ROWS).map(|row| row.checked.size()), BATCH_BYTES)]
}

impl<DB: Database> Session<'_, '_, DB> {
    /// Inserts `rows` with one statement, and returns their sequence numbers.
    pub(super) async fn insert_batch(
        &mut self,
        rows: &[NewRow],
        token: Token,
        alone: bool,
    ) -> Result<Vec<i64>, Error> {
        let seqs = in_time(DB::insert(self.conn, self.statements, rows, token, alone)).await?;
        if seqs.len() != rows.len() {
            return Err(sqlx::Error::Protocol("a trigger skipped some rows".into()).into());
        }
        Ok(seqs)
    }

    async fn insert(
        &mut self,
        rows: &[NewRow],
        token: Token,
        keep_keys: Duration,
        alone: bool,
    ) -> Result<Vec<Stored>, Error> {
        let mut stored = Vec::with_capacity(rows.len());
        while stored.len() < rows.len() {
            let (start, batch) = (stored.len(), next_batch(&rows[stored.len()..]));
            let seqs = self.insert_batch(batch, token, alone).await?;
            stored.extend(seqs.into_iter().map(|seq| Stored { seq, first: None }));
            // Rows before keys: if the caller gives up in between and commits anyway, that is a
            // duplicate. The other way round it would be a key with no message, which is a loss.
            self.drop_duplicates(batch, &mut stored[start..], keep_keys).await?;
        }
        Ok(stored)
    }
}
