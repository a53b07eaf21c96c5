//! Handlers and confirm hooks that record, in their transaction, what they were given.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use lapin_outbox::{BoxError, Consumer, ConsumerBuilder, Delivery, HandlerError, PublisherBuilder};
use parking_lot::Mutex;

use super::{TestDb, World, obey_headers, quick_retries, until};

/// A consumer whose handler adds each body to the table `effects`.
pub struct Recorder {
    consumer: Consumer,
    calls: Arc<Mutex<Vec<Delivery>>>,
    mended: Arc<AtomicBool>,
}

impl Recorder {
    /// The handler does `work`, writes its row, and then returns what `work` did. So the rows are
    /// in the order in which handlers finished, and a failure has something to roll back.
    pub async fn start<DB: TestDb, F>(
        builder: ConsumerBuilder<DB>,
        work: impl Fn(Delivery) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let seen = calls.clone();
        let started = builder.start(move |tx, delivery| {
            seen.lock().push(delivery.clone());
            let work = work(delivery.clone());
            Box::pin(async move {
                let outcome = work.await;
                DB::run(tx, record::<DB>("effects", delivery.body())).await?;
                outcome
            })
        });
        Self { consumer: started.await.unwrap(), calls, mended: Arc::default() }
    }

    /// The handler does [`obey_headers`]. Then it fails with any error that `fault` returns, until
    /// [`mend`](Self::mend) is called.
    pub async fn broken<DB: TestDb>(
        builder: ConsumerBuilder<DB>,
        fault: impl Fn(&Delivery) -> Option<HandlerError> + Send + Sync + 'static,
    ) -> Self {
        let mended = Arc::new(AtomicBool::new(false));
        let is_mended = mended.clone();
        let recorder = Self::start(builder, move |delivery| {
            let error = fault(&delivery).filter(|_| !is_mended.load(SeqCst));
            async move { obey_headers(delivery).await.and(error.map_or(Ok(()), Err)) }
        });
        Self { mended, ..recorder.await }
    }

    pub fn mend(&self) {
        self.mended.store(true, SeqCst);
    }

    /// What the handler has been called with, whether or not that took effect.
    pub fn calls(&self) -> Vec<Delivery> {
        self.calls.lock().clone()
    }

    pub fn calls_with(&self, id: &str) -> Vec<Delivery> {
        self.calls().into_iter().filter(|delivery| delivery.id() == Some(id)).collect()
    }
}

impl Deref for Recorder {
    type Target = Consumer;

    fn deref(&self) -> &Consumer {
        &self.consumer
    }
}

/// The statement that adds `body` to a table made by [`World::create_records`].
pub fn record<DB: TestDb>(table: &str, body: &[u8]) -> String {
    format!("INSERT INTO {table} (body) VALUES ({})", DB::blob(body))
}

/// The definition of a column that numbers rows as they are inserted.
pub fn position_column<DB: TestDb>() -> String {
    format!("position {} PRIMARY KEY", if DB::POSTGRES { "BIGSERIAL" } else { "INTEGER" })
}

/// Adds a confirm hook that does `work` with the ids, and then adds them to the table `hooked`.
pub fn with_hook<DB: TestDb, F>(
    builder: PublisherBuilder<DB>,
    work: impl Fn(Vec<String>) -> F + Send + Sync + 'static,
) -> PublisherBuilder<DB>
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    builder.on_confirmed(move |tx, messages| {
        let work = work(messages.iter().map(|message| message.id().to_owned()).collect());
        Box::pin(async move {
            work.await?;
            for message in messages {
                DB::run(tx, record::<DB>("hooked", message.id().as_bytes())).await?;
            }
            Ok(())
        })
    })
}

impl<DB: TestDb> World<DB> {
    /// Creates the tables `effects` and `hooked`.
    pub async fn create_records(&self) {
        let (position, bytes) =
            (position_column::<DB>(), if DB::POSTGRES { "BYTEA" } else { "BLOB" });
        for table in ["effects", "hooked"] {
            self.sql(format!("CREATE TABLE {table} ({position}, body {bytes})")).await;
        }
    }

    /// A consumer with a pool and a publisher of its own, which retries quickly.
    pub async fn consumer(&self, queue: &str) -> ConsumerBuilder<DB> {
        let publisher = self.other_builder_at(&self.url).await.start().await.unwrap();
        Consumer::builder(publisher, self.named(queue)).retry_policy(quick_retries(10))
    }

    /// The bodies that have taken effect, in order.
    pub async fn effects(&self) -> Vec<String> {
        self.records("effects").await
    }

    pub async fn until_effects(&self, at_least: usize) {
        let holds = async || self.count("effects").await as usize >= at_least;
        until(&format!("{at_least} have taken effect"), holds).await;
    }

    /// The ids that the confirm hook has committed, in order.
    pub async fn hooked(&self) -> Vec<String> {
        self.records("hooked").await
    }

    async fn records(&self, table: &str) -> Vec<String> {
        let sql = format!("SELECT body FROM {table} ORDER BY position");
        let bodies = DB::blobs(&mut self.outbox.pool().acquire().await.unwrap(), sql).await;
        bodies.into_iter().map(|body| String::from_utf8(body).unwrap()).collect()
    }
}
