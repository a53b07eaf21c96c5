//! One test's own outbox and exchange.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::time::Duration;

use futures_util::FutureExt;
use lapin_outbox::{
    Archiver, Broker, BrokerState, DeadLetter, Filter, Found, Message, Outbox, PublisherBuilder,
    ReliablePublisher, RetryPolicy, SqlOutbox, State, Stats,
};

use super::{PATIENCE, Proxy, Rabbit, TestDb, ms, setting, unique_name, until};

pub struct World<DB: TestDb> {
    pub outbox: Outbox<DB>,
    pub database_url: String,
    rabbit: Rabbit,
}

impl<DB: TestDb> Deref for World<DB> {
    type Target = Rabbit;

    fn deref(&self) -> &Rabbit {
        &self.rabbit
    }
}

/// Runs `test` in a new world, and shows the relay's logs if it fails.
pub fn run<DB: TestDb>(test: impl AsyncFnOnce(&World<DB>)) {
    show_logs();
    in_world(test);
}

/// Like [`run`], but the database has no tables yet.
pub fn run_unmigrated<DB: TestDb>(test: impl AsyncFnOnce(&World<DB>)) {
    show_logs();
    in_this_world(World::unmigrated(), PATIENCE * 10, test);
}

fn show_logs() {
    let logs = tracing_subscriber::EnvFilter::try_from_default_env();
    let logs = logs.unwrap_or_else(|_| "lapin_outbox=info".into());
    let _ = tracing_subscriber::fmt().with_env_filter(logs).with_test_writer().try_init();
}

/// Runs `test` in a new world, and clears that away whatever happens.
pub fn in_world<DB: TestDb>(test: impl AsyncFnOnce(&World<DB>)) {
    in_this_world(World::new(), PATIENCE * 10, test);
}

/// Like [`in_world`], with a choice of world and of when the test counts as hung.
pub fn in_this_world<DB: TestDb>(
    world: impl Future<Output = World<DB>>,
    limit: Duration,
    test: impl AsyncFnOnce(&World<DB>),
) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let world = world.await;
        let outcome = AssertUnwindSafe(test(&world)).catch_unwind();
        let outcome = tokio::time::timeout(limit, outcome).await;
        world.destroy().await;
        outcome.expect("the test hung").unwrap_or_else(|panic| resume_unwind(panic));
    });
}

/// Retries every 20 ms.
pub fn quick_retries(attempts: u32) -> RetryPolicy {
    RetryPolicy::ladder([ms(20)]).with_max_attempts(attempts)
}

/// Waits longer than any test does.
pub fn hourly_retries() -> RetryPolicy {
    RetryPolicy::ladder([ms(3_600_000)]).with_max_attempts(9)
}

/// Starts a publisher, and waits until it is connected.
pub async fn connected<DB: TestDb>(builder: PublisherBuilder<DB>) -> ReliablePublisher<DB> {
    let publisher = builder.start().await.unwrap();
    until("it connects", async || publisher.health().broker == BrokerState::Connected).await;
    publisher
}

impl<DB: TestDb> World<DB> {
    pub async fn new() -> Self {
        let world = Self::unmigrated().await;
        world.outbox.migrate().await.unwrap();
        world
    }

    async fn unmigrated() -> Self {
        let name = unique_name();
        let rabbit = Rabbit::new(&setting("AMQP_URL"), &name).await;
        let database_url = DB::create(&name).await;
        let outbox = DB::open(&database_url).await;
        Self { outbox, database_url, rabbit }
    }

    /// The same names, on servers that the test has started and will remove.
    pub async fn elsewhere(&self, database_url: &str, amqp_url: &str) -> Self {
        let outbox = DB::open(database_url).await;
        outbox.migrate().await.unwrap();
        Self {
            outbox,
            database_url: database_url.into(),
            rabbit: Rabbit::new(amqp_url, &self.name).await,
        }
    }

    pub async fn destroy(self) {
        drop(self.outbox);
        DB::destroy(&self.rabbit.name).await;
        self.rabbit.destroy().await;
    }

    pub fn message(&self, key: &str, id: impl ToString) -> Message {
        Message::new(&self.name, key, id.to_string()).with_id(id.to_string())
    }

    pub fn messages(&self, key: &str, ids: std::ops::Range<usize>) -> Vec<Message> {
        ids.map(|id| self.message(key, id)).collect()
    }

    /// A message with an ordering key, whose id and body are `KEY STEP`.
    pub fn step(&self, routing_key: &str, key: impl ToString, step: usize) -> Message {
        let key = key.to_string();
        self.message(routing_key, format!("{key} {step}")).with_ordering_key(key)
    }

    /// Enqueues and commits. Returns whether the message's idempotency key was taken.
    pub async fn is_duplicate(&self, message: Message) -> bool {
        let mut tx = self.outbox.begin().await.unwrap();
        let enqueued = self.outbox.enqueue(&mut tx, message).await.unwrap();
        tx.commit().await.unwrap();
        enqueued.is_duplicate()
    }

    /// Enqueues and commits.
    pub async fn enqueue(&self, messages: impl IntoIterator<Item = Message>) {
        let mut tx = self.outbox.begin().await.unwrap();
        self.outbox.enqueue_all(&mut tx, messages).await.unwrap();
        tx.commit().await.unwrap();
    }

    /// Enqueues as a program with another driver would.
    pub async fn enqueue_by_statement(&self, message: Message) {
        let outbox = if DB::POSTGRES { SqlOutbox::postgres() } else { SqlOutbox::sqlite() };
        let mut conn = self.outbox.pool().acquire().await.unwrap();
        DB::run_statement(&mut conn, outbox.statement(message).unwrap()).await;
    }

    pub fn builder(&self) -> PublisherBuilder<DB> {
        self.builder_at(&self.url)
    }

    pub fn builder_at(&self, url: &str) -> PublisherBuilder<DB> {
        ReliablePublisher::builder(self.outbox.clone(), Broker::url(url).unwrap())
    }

    /// A relay with a pool of its own.
    pub async fn other_builder_at(&self, url: &str) -> PublisherBuilder<DB> {
        ReliablePublisher::builder(DB::open(&self.database_url).await, Broker::url(url).unwrap())
    }

    pub async fn start(&self) -> ReliablePublisher<DB> {
        connected(self.builder()).await
    }

    pub fn archiver(&self, queue: &str) -> Archiver<DB> {
        Archiver::new(self.outbox.clone(), Broker::url(&self.url).unwrap(), self.named(queue))
    }

    pub async fn proxy(&self) -> Proxy {
        Proxy::amqp(&self.url).await
    }

    pub async fn stats(&self) -> Stats {
        self.outbox.stats().await.unwrap()
    }

    pub async fn until_pending(&self, pending: u64) {
        until(&format!("{pending} are pending"), async || self.stats().await.pending == pending)
            .await;
    }

    pub async fn drained(&self) {
        self.until_pending(0).await;
    }

    /// Everything that matches, a few at a time.
    pub async fn find(&self, filter: Filter) -> Vec<Found> {
        let (mut found, mut next) = (Vec::new(), Some(filter));
        while let Some(filter) = next {
            let page = self.outbox.find(filter, 7).await.unwrap();
            found.extend(page.messages);
            next = page.next;
        }
        found
    }

    pub async fn find_ids(&self, filter: Filter) -> Vec<String> {
        self.find(filter).await.into_iter().map(|found| found.id).collect()
    }

    pub async fn until_state(&self, state: State, count: u64) {
        let holds = async || self.outbox.count(Filter::all().state(state)).await.unwrap() == count;
        until(&format!("{count} are {state}"), holds).await;
    }

    /// Has a relay fail these once, and leaves them due again in an hour.
    pub async fn leave_retrying(&self, messages: Vec<Message>) {
        let count = self.outbox.count(Filter::all().state(State::Retrying)).await.unwrap();
        let count = count + messages.len() as u64;
        self.enqueue(messages).await;
        let relay = connected(self.builder().retry_policy(hourly_retries())).await;
        self.until_state(State::Retrying, count).await;
        relay.shutdown(PATIENCE).await.unwrap();
    }

    pub async fn dead(&self) -> Vec<DeadLetter> {
        let (mut letters, mut next) = (Vec::new(), Some(Filter::all()));
        while let Some(filter) = next {
            let page = self.outbox.dead_letters().list(filter, 1000).await.unwrap();
            letters.extend(page.letters);
            next = page.next;
        }
        letters
    }

    pub async fn dead_ids(&self) -> Vec<String> {
        self.dead().await.iter().map(|letter| letter.message.id().to_owned()).collect()
    }

    pub async fn until_dead(&self, letters: u64) {
        until(&format!("{letters} are dead"), async || self.stats().await.dead == letters).await;
    }

    pub async fn sql(&self, sql: impl Into<String>) {
        DB::run(&mut self.outbox.pool().acquire().await.unwrap(), sql.into()).await.unwrap();
    }

    pub async fn ints(&self, sql: impl Into<String>) -> Vec<i64> {
        DB::ints(&mut self.outbox.pool().acquire().await.unwrap(), sql.into()).await
    }

    pub async fn count(&self, from: &str) -> i64 {
        self.ints(format!("SELECT count(*) FROM {from}")).await[0]
    }

    /// Waits until a relay has claimed this many rows.
    pub async fn until_claimed(&self, rows: i64) {
        let claimed = async || self.count("outbox_messages WHERE token > 0").await == rows;
        until(&format!("{rows} are claimed"), claimed).await;
    }

    /// Keeps the database from cleaning up after anything newer, until the transaction ends.
    pub async fn old_snapshot(&self) -> sqlx::Transaction<'static, DB> {
        let mut tx = self.outbox.pool().begin().await.unwrap();
        let isolation =
            if DB::POSTGRES { "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;" } else { "" };
        DB::run(&mut tx, format!("{isolation} SELECT count(*) FROM outbox_schema")).await.unwrap();
        tx
    }

    /// Keeps every relay from writing until the transaction ends.
    pub async fn lock_table(&self) -> sqlx::Transaction<'static, DB> {
        let mut tx = DB::open(&self.database_url).await.begin().await.unwrap();
        if DB::POSTGRES {
            DB::run(&mut tx, "LOCK outbox_messages IN EXCLUSIVE MODE".into()).await.unwrap();
        }
        tx
    }
}
