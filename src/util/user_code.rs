//! Runs users' code, which may panic or hang.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;

use crate::util::text;

/// How a call went wrong without returning.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Mishap {
    #[error("{0}")]
    Panicked(String),
    #[error("no answer within {0:?}")]
    Hung(Duration),
}

pub(crate) async fn guarded<T>(
    deadline: Duration,
    call: impl Future<Output = T>,
) -> Result<T, Mishap> {
    let outcome = tokio::time::timeout(deadline, AssertUnwindSafe(call).catch_unwind()).await;
    let outcome = outcome.map_err(|_| Mishap::Hung(deadline))?;
    outcome.map_err(|panic| Mishap::Panicked(text::panic_message(&*panic)))
}
