//! A consumer in a process of its own, which can be killed, crashed and measured.

use std::process::Stdio;

use lapin::types::AMQPValue;
use lapin_outbox::{Broker, Consumer, Delivery, HandlerError, ReliablePublisher};
use tokio::process::Child;

use super::{TestDb, World, ms, quick_retries, record, respawn, run, setting};

/// A header: how many attempts at handling the message fail.
pub const FAILS: &str = "fails";
/// A header: how many milliseconds handling the message takes. Otherwise it takes a few, or none.
pub const TAKES: &str = "takes";
/// A header: handling the message aborts the process.
pub const CRASHES: &str = "crashes";

/// A handler's work: it obeys [`FAILS`], [`TAKES`] and [`CRASHES`].
pub async fn obey_headers(delivery: Delivery) -> Result<(), HandlerError> {
    if delivery.header(CRASHES).is_some() {
        std::process::abort();
    }
    let number = |name| delivery.header(name).and_then(AMQPValue::as_long_long_int);
    tokio::time::sleep(ms(number(TAKES).unwrap_or(fastrand::i64(0..8)) as u64)).await;
    let failures = number(FAILS).unwrap_or(0);
    if i64::from(delivery.attempt()) <= failures { Err("not yet".into()) } else { Ok(()) }
}

/// Like [`run`], for a test that calls [`World::spawn_replica`]. That starts the same test again
/// in a new process, where this function runs the consumer in its place.
pub fn run_with_replicas<DB: TestDb>(test: impl AsyncFnOnce(&World<DB>)) {
    match std::env::var("ROLE") {
        Ok(queue) => tokio::runtime::Runtime::new().unwrap().block_on(consume::<DB>(queue)),
        Err(_) => run(test),
    }
}

async fn consume<DB: TestDb>(queue: String) {
    let outbox = DB::open(&setting("DATABASE_URL")).await;
    let builder = ReliablePublisher::builder(outbox, Broker::url(setting("AMQP_URL")).unwrap());
    let publisher = builder.lease(ms(2000)).start().await.unwrap();
    let builder = Consumer::builder(publisher, queue).retry_policy(quick_retries(3));
    let started = builder.start(|tx, delivery| {
        Box::pin(async move {
            let outcome = obey_headers(delivery.clone()).await;
            DB::run(tx, record::<DB>("effects", delivery.id().unwrap().as_bytes())).await?;
            outcome
        })
    });
    let _consumer = started.await.unwrap();
    std::future::pending::<()>().await;
}

impl<DB: TestDb> World<DB> {
    /// A process that consumes `queue` with [`obey_headers`] and three attempts, and records each
    /// id in `effects`. It runs until it is killed or dropped.
    pub fn spawn_replica(&self, queue: &str) -> Child {
        // The test harness names each test's thread after it.
        let mut replica = respawn(std::thread::current().name().unwrap(), &self.named(queue));
        replica.env("DATABASE_URL", &self.database_url).env("AMQP_URL", &self.url);
        replica.stdout(Stdio::null()).spawn().unwrap()
    }
}
