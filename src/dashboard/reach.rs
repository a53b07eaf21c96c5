//! Tells a database that is slow from one that is gone.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::Dashboard;
use super::problem::Problem;
use crate::error::Error;
use crate::store::{Database, is_disconnected};

/// Work that has taken this long is suspect, and a new connection gets this long to open. Together they
/// are under three seconds.
const SUSPECT_AFTER: Duration = Duration::from_millis(500);
const CONNECT_WITHIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Reach {
    /// While the database is known to be gone, no request takes a connection from the pool, only to hang on it.
    is_lost: AtomicBool,
}

impl<DB: Database> Dashboard<DB> {
    /// Does the reading that `start` begins, or says soon that the database cannot be reached. It starts
    /// again if it met a connection that had been cut.
    pub(super) async fn reaching_database<T, F>(&self, start: impl Fn() -> F) -> Result<T, Problem>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Problem>> + Send + 'static,
    {
        if self.reach.is_lost.load(SeqCst) {
            self.try_connecting().await?;
        }
        match self.watched(start()).await {
            Err(Problem::Failed(error)) if is_disconnected::<DB>(&error) => {
                self.try_connecting().await?;
                self.watched(start()).await
            }
            outcome => outcome,
        }
    }

    async fn watched<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Problem>> + Send + 'static,
    ) -> Result<T, Problem> {
        let watch = async {
            loop {
                tokio::time::sleep(SUSPECT_AFTER).await;
                self.try_connecting().await?;
            }
        };
        // A task, which is left to run: dropped on a silent connection, it would keep that from the pool.
        tokio::select! {
            done = tokio::spawn(work) => done.map_err(|_| Error::ShutDown)?,
            lost = watch => lost,
        }
    }

    async fn try_connecting(&self) -> Result<(), Problem> {
        let outcome = self.outbox.store.try_connecting(CONNECT_WITHIN).await;
        self.reach.is_lost.store(outcome.is_err(), SeqCst);
        outcome.map_err(Problem::Unreachable)
    }
}
