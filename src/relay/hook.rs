//! Calls the confirm hook, in the transaction that deletes the confirmed rows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use crate::claims::split::{Fate, call_in_halves};
use crate::error::BoxError;
use crate::message::Message;
use crate::store::callback::{Callback, Called};
use crate::store::job::Token;
use crate::store::{Database, Store};
use crate::telemetry::database::{DatabaseErrors, Use};
use crate::tuning::HOOK_SEARCH;
use crate::util::text;

pub(crate) type Hook<DB> = dyn for<'a> Fn(
        &'a mut <DB as sqlx::Database>::Connection,
        &'a [&'a Message],
    ) -> BoxFuture<'a, Result<(), BoxError>>
    + Send
    + Sync;

/// How the hook fared with one batch.
pub(crate) struct HookOutcome {
    pub(crate) fates: Vec<(i64, Fate)>,
    /// What it last said, if it failed.
    pub(crate) error: Option<String>,
}

pub(crate) async fn call_hook<DB: Database>(
    store: &Store<DB>,
    hook: &Hook<DB>,
    batch: &[(i64, Arc<Message>)],
    token: Token,
    errors: &DatabaseErrors,
) -> HookOutcome {
    let (began, is_database_down) = (Instant::now(), &AtomicBool::new(false));
    let call = |taken: Vec<usize>| async move {
        let (seqs, messages): (Vec<_>, Vec<_>) =
            taken.iter().map(|index| (batch[*index].0, &*batch[*index].1)).unzip();
        let messages = &messages;
        let called = store.call_and_delete(Callback::Hook, &seqs, token, |tx| {
            Box::pin(async move { Ok(hook(tx.conn, messages).await?) })
        });
        let called = errors.check(Use::Callback, called.await);
        is_database_down.store(called.is_none(), Relaxed);
        called.unwrap_or(Called::Lost)
    };
    let give_up = |_| is_database_down.load(Relaxed) || began.elapsed() >= HOOK_SEARCH;
    let (fates, batch_error) = call_in_halves(&vec![None; batch.len()], call, give_up).await;
    let own_error = fates.iter().rev().find_map(|fate| match fate {
        Fate::Failed(error) => Some(error),
        Fate::Done | Fate::Skipped => None,
    });
    let error = own_error.or(batch_error.as_ref()).map(text::clean);
    HookOutcome { fates: batch.iter().map(|(seq, _)| *seq).zip(fates).collect(), error }
}
