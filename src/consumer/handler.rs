//! Calls a consumer's handler.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::BoxFuture;
use tokio::sync::Mutex;

use super::ConsumerConfig;
use super::engine::{Call, Sign};
use super::intake::incoming;
use super::observer::Observer;
use crate::broker::subscription::Ack;
use crate::claims::split::{Fate, call_in_halves};
use crate::error::{Error, HandlerError};
use crate::model::delivery::Delivery;
use crate::model::failure::Reason;
use crate::store::callback::{Callback, Called};
use crate::store::inbox::{Fate as Stored, Receipt};
use crate::store::job::Token;
use crate::store::{Database, Store};
use crate::telemetry::database::Use;
use crate::telemetry::{meter, trace};
use crate::tuning::HANDLER_FAILURES;
use crate::util::backoff::insist;
use crate::util::user_code::guarded;
use crate::util::{millis, text};

type Handling<'a> = BoxFuture<'a, Result<(), HandlerError>>;
type InTransaction<DB> = dyn for<'a> Fn(&'a mut <DB as sqlx::Database>::Connection, &'a [Delivery]) -> Handling<'a>
    + Send
    + Sync;

pub(super) enum Handler<DB: Database> {
    WithInbox(Box<InTransaction<DB>>),
    Plain(Box<dyn Fn(Delivery) -> Handling<'static> + Send + Sync>),
}

/// An `async fn` that can be a handler: see [`async_handler`].
pub trait AsyncHandler<'a, C: 'a, D: ?Sized + 'a>: Fn(&'a mut C, &'a D) -> Self::Future {
    /// What the function returns.
    type Future: Future<Output = Result<(), HandlerError>> + Send + 'a;
}

impl<'a, C: 'a, D: ?Sized + 'a, F, Fut> AsyncHandler<'a, C, D> for F
where
    F: Fn(&'a mut C, &'a D) -> Fut,
    Fut: Future<Output = Result<(), HandlerError>> + Send + 'a,
{
    type Future = Fut;
}

/// Makes a plain `async fn` a handler for `start` or `start_batch`, with no `Box::pin`.
///
/// ```
/// # #[cfg(feature = "postgres")] {
/// use lapin_outbox::sqlx::{self, PgConnection, Postgres};
/// use lapin_outbox::{Consumer, ConsumerBuilder, Delivery, Error, HandlerError, async_handler};
///
/// async fn bill(tx: &mut PgConnection, delivery: &Delivery) -> Result<(), HandlerError> {
///     let cents: i64 = delivery.json()?;
///     sqlx::query("UPDATE accounts SET balance = balance - $1").bind(cents).execute(tx).await?;
///     Ok(())
/// }
///
/// async fn start(builder: ConsumerBuilder<Postgres>) -> Result<Consumer, Error> {
///     builder.start(async_handler(bill)).await
/// }
/// # }
/// ```
pub fn async_handler<C: 'static, D: ?Sized + 'static>(
    function: impl for<'a> AsyncHandler<'a, C, D> + Send + Sync + 'static,
) -> impl for<'a> Fn(&'a mut C, &'a D) -> BoxFuture<'a, Result<(), HandlerError>> + Send + Sync + 'static
{
    move |tx, delivery| Box::pin(function(tx, delivery))
}

/// What a consumer's tasks share.
pub(super) struct Context<DB: Database> {
    pub(super) store: Arc<Store<DB>>,
    pub(super) config: Arc<ConsumerConfig>,
    pub(super) handler: Handler<DB>,
    pub(super) observer: Arc<Observer>,
}

impl<DB: Database> Context<DB> {
    /// Calls the handler on stored rows, and returns each row's fate.
    pub(super) async fn handle_rows(&self, call: Call, token: Token) -> Vec<(i64, Fate)> {
        // The suspects of two consumers in one process must not be blamed for each other's crashes.
        static SUSPECT: Mutex<()> = Mutex::const_new(());
        let seqs: &Vec<_> = &call.rows.iter().map(|row| row.position.seq).collect();
        let (rows, began, database_time) = (&call.rows, Instant::now(), call.database_time);
        let mut _alone = None;
        if let Some(crashes) = call.crashes {
            _alone = Some(SUSPECT.lock().await);
            self.insist(|| self.store.expect_crash(seqs[0], token, crashes)).await;
        }
        let restore = |row: &crate::store::job::Claimed| {
            Delivery::restored(&row.message, row.attempts, row.history.clone())
        };
        let deliveries: &Vec<_> = &call.rows.iter().map(restore).collect();
        let keys: Vec<_> = deliveries.iter().map(Delivery::ordering_key).collect();
        let call = |taken: Vec<usize>| async move {
            // A deadline may pass during an earlier call. The row's next claim then buries it.
            let now = database_time + millis::of(began.elapsed());
            if taken.iter().any(|index| rows[*index].message.has_expired(now)) {
                return Called::Lost;
            }
            if taken.len() == seqs.len() {
                return self.call(seqs, deliveries, token).await;
            }
            let (seqs, part): (Vec<_>, Vec<_>) =
                taken.iter().map(|index| (seqs[*index], deliveries[*index].clone())).unzip();
            self.call(&seqs, &part, token).await
        };
        let (fates, _) =
            call_in_halves(&keys, call, |failures| failures >= HANDLER_FAILURES.failures).await;
        seqs.iter().copied().zip(fates).collect()
    }

    /// Calls the handler on a delivery that is not stored. Acks it once it is handled, or stored for a
    /// retry or as a dead letter, however long the database is down: giving it back would count
    /// towards the queue's delivery limit.
    pub(super) async fn handle_directly(&self, delivery: Delivery, ack: Ack) -> Sign {
        let mut sign = Sign::Works;
        if let Called::Failed(error) =
            self.call(&[], std::slice::from_ref(&delivery), Token::NEVER_CLAIMED).await
        {
            sign = Sign::of(&error, delivery.attempt());
            let retry =
                self.config.retry_after(&error, delivery.attempt(), &mut fastrand::Rng::new());
            let mut copy = incoming(&delivery, false);
            copy.bury(&self.config.inbox, Reason::HandlerFailed, text::clean(error));
            if let (Stored::Dead { failed, .. }, Some(_)) = (&copy.fate, retry) {
                copy.fate = Stored::Handle {
                    attempts: failed.attempts,
                    history: failed.history.clone(),
                    retry_after: retry,
                };
            }
            let batch = [copy];
            if let Receipt::Stored { stored, .. } =
                self.insist(|| self.store.receive(&self.config.inbox, None, &batch)).await
            {
                self.observer.stored(&stored, 0);
            }
        }
        ack.this_one().await;
        sign
    }

    async fn call(&self, seqs: &[i64], deliveries: &[Delivery], token: Token) -> Called {
        let (deadline, began) = (self.config.handler_timeout, Instant::now());
        let calling = async {
            let called = match &self.handler {
                Handler::WithInbox(handler) => {
                    let callback = Callback::Handler(deadline);
                    self.insist(|| {
                        self.store.call_and_delete(callback, seqs, token, |tx| {
                            handler(tx.conn, deliveries)
                        })
                    })
                    .await
                }
                Handler::Plain(handler) => {
                    let outcome =
                        guarded(deadline, async { handler(deliveries[0].clone()).await }).await;
                    outcome
                        .unwrap_or_else(|mishap| Err(mishap.into()))
                        .map_or_else(Called::Failed, |()| Called::Committed)
                }
            };
            match &called {
                Called::Committed => self.observer.handled(deliveries),
                Called::Failed(error) => trace::failed(Reason::HandlerFailed, error),
                Called::Lost => {}
            }
            called
        };
        let called = trace::processing(&self.config.inbox.queue, deliveries, calling).await;
        self.observer.meter.time(meter::HANDLER_TIME, [began.elapsed()]);
        called
    }

    async fn insist<T, F: Future<Output = Result<T, Error>>>(&self, work: impl FnMut() -> F) -> T {
        let errors = &self.observer.database;
        let value = insist(work, |error| errors.note(Use::Callback, Some(error))).await;
        errors.note(Use::Callback, None);
        value
    }
}
