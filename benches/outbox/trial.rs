//! Runs one job once, in this process, and prints its figures.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::options::BasicPublishOptions;
use lapin::{Confirmation, Connection};
use lapin_outbox::{
    Broker, Message, Outbox, PublisherBuilder, ReliablePublisher, Setting, SqlOutbox,
};
use sqlx::Pool;
use sqlx::pool::PoolOptions;
use tokio::time::sleep;

use crate::measure::{Figures, Stopwatch};
use crate::support::*;
use crate::workloads::{Ballast, Extra, Job, Kind, Writer};

const WRITERS: usize = 16;

/// Makes a job's messages. Each id ends in the message's number, and is as long as a UUID.
#[derive(Clone)]
struct Source {
    job: Job,
    exchange: String,
    routing_key: String,
    body: Bytes,
}

impl Source {
    fn message(&self, number: usize) -> Message {
        let key = match self.job.extra {
            Extra::UniqueRoutingKey => number.to_string(),
            _ => self.routing_key.clone(),
        };
        let message =
            Message::new(&self.exchange, key, self.body.clone()).with_id(format!("{number:036}"));
        match self.job.extra {
            Extra::OrderingKeys(keys) => {
                let key = format!("key-{}", number % keys);
                // Bare lapin fills a consumer's queue, and must send what the relay would.
                match self.job.kind {
                    Kind::Consume(_) => message.with_header("x-outbox-ordering-key", key),
                    _ => message.with_ordering_key(key),
                }
            }
            Extra::Delay(millis) => message.with_delay(ms(millis)),
            Extra::IdempotencyKey => message.with_idempotency_key(format!("key-{number}")),
            Extra::Headers(count) => {
                (0..count).fold(message, |m, n| m.with_header(format!("h{n}"), "value"))
            }
            _ => message,
        }
    }
}

pub struct Trial<'a, DB: TestDb> {
    pub w: &'a World<DB>,
    pub job: Job,
    source: Source,
    amqp_url: String,
    database_url: String,
}

pub fn run<DB: TestDb>(job: &str) {
    let job: Job = serde_json::from_str(job).unwrap();
    in_world(async |w: &World<DB>| {
        w.queue_with("q", [("x-queue-type", text(if job.quorum { "quorum" } else { "classic" }))])
            .await;
        let body = std::iter::repeat_with(|| fastrand::u8(..)).take(job.body).collect();
        let mut source = Source { job, exchange: String::new(), routing_key: w.named("q"), body };
        if job.extra == Extra::UniqueRoutingKey {
            w.bind("q", &w.name, "#").await;
            source.exchange = w.name.clone();
        }
        let (mut amqp_url, mut database_url, mut links) =
            (w.url.clone(), w.database_url.clone(), Vec::new());
        for url in [&mut amqp_url, &mut database_url] {
            if job.distant && !url.starts_with("sqlite") {
                let link = Proxy::tcp(url).await;
                link.set(|faults| faults.delay = ms(2));
                url.clone_from(&link.url);
                links.push(link);
            }
        }
        let figures = Trial { w, job, source, amqp_url, database_url }.measure().await;
        println!("{}", serde_json::to_string(&figures).unwrap());
    });
}

/// The relay of the `other_process` jobs. It runs until it is killed.
pub fn relay<DB: TestDb>(url: &str) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let broker = Broker::url(setting("AMQP_URL")).unwrap();
        let _relay = ReliablePublisher::builder(DB::open(url).await, broker).start().await.unwrap();
        std::future::pending::<()>().await;
    });
}

async fn until_settled<DB: TestDb>(publisher: &ReliablePublisher<DB>, messages: usize) {
    while publisher.health().confirmed < messages as u64 {
        sleep(ms(2)).await;
    }
}

/// Shares the numbers below `count` out among `tasks`.
async fn in_tasks<F>(tasks: usize, count: usize, work: impl Fn(usize) -> F + Clone + Send + 'static)
where
    F: Future<Output = ()> + Send,
{
    let next = Arc::new(AtomicUsize::new(0));
    let tasks = (0..tasks).map(|_| {
        let (next, work) = (next.clone(), work.clone());
        tokio::spawn(async move {
            while let Some(number) = Some(next.fetch_add(1, Relaxed)).filter(|n| *n < count) {
                work(number).await;
            }
        })
    });
    try_join_all(tasks).await.unwrap();
}

/// A business row and a message.
async fn transact<DB: TestDb>(outbox: Outbox<DB>, message: Message, writer: Writer) {
    static SQL_OUTBOX: OnceLock<SqlOutbox> = OnceLock::new();
    static INSERT: OnceLock<String> = OnceLock::new();
    let mut tx = outbox.begin().await.unwrap();
    DB::add_row(&mut tx, "INSERT INTO orders (data) VALUES ($1)", b"1").await;
    match writer {
        Writer::Library => drop(outbox.enqueue(&mut tx, message).await.unwrap()),
        Writer::Sql => {
            let sql = INSERT.get_or_init(|| {
                let queue = message.routing_key();
                format!("INSERT INTO outbox_enqueue (routing_key, body) VALUES ('{queue}', $1)")
            });
            DB::add_row(&mut tx, sql, message.body()).await;
        }
        Writer::AnyDriver => {
            let outbox = SQL_OUTBOX.get_or_init(if DB::POSTGRES {
                SqlOutbox::postgres
            } else {
                SqlOutbox::sqlite
            });
            DB::run_statement(&mut tx, outbox.statement(message).unwrap()).await;
        }
        Writer::PlainRows => {
            DB::add_row(&mut tx, "INSERT INTO plain (data) VALUES ($1)", message.body()).await
        }
    }
    tx.commit().await.unwrap();
}

impl<DB: TestDb> Trial<'_, DB> {
    async fn measure(&self) -> Figures {
        let columns = if DB::POSTGRES {
            "id BIGSERIAL PRIMARY KEY, data BYTEA"
        } else {
            "id INTEGER PRIMARY KEY, data BLOB"
        };
        self.w
            .sql(format!("CREATE TABLE orders ({columns}); CREATE TABLE plain ({columns})"))
            .await;
        let figures = match self.job.kind {
            Kind::Bare(unconfirmed) => self.bare(unconfirmed).await,
            Kind::Drain => self.drain().await,
            Kind::Publish { tasks, batch } => self.publish(tasks, batch).await,
            Kind::Commits(writer) => return self.transactions(writer).await,
            Kind::Transactions(writer) => self.transactions(writer).await,
            Kind::InsertSelect => return self.insert_select().await,
            Kind::Latency { gap, other_process } => {
                return self.latency(ms(gap), other_process).await;
            }
            Kind::Consume(reader) => return self.consume(reader).await,
            Kind::ReadAndDelete => return self.read_and_delete().await,
            Kind::Idle => self.idle().await,
        };
        assert_eq!(self.w.depth("q").await, self.job.messages, "the queue's length is wrong");
        if self.job.kind == Kind::Transactions(Writer::Sql) {
            // The database chose these ids.
            let ids = HashSet::<_>::from_iter(self.w.take_ids("q").await);
            assert_eq!(ids.len(), self.job.messages, "some came twice");
        } else {
            self.arrivals().await;
        }
        figures
    }

    /// Reads every message, checks that none came twice or out of its key's order, and says when each came.
    async fn arrivals(&self) -> Vec<Instant> {
        let mut arrivals = vec![None; self.job.messages];
        let mut consumer = self.w.consume("q").await.take(self.job.messages);
        while let Some(delivery) = consumer.try_next().await.unwrap() {
            let number: usize = id_of(&delivery).parse().unwrap();
            assert!(arrivals[number].replace(Instant::now()).is_none(), "{number} came twice");
            if let (Extra::OrderingKeys(keys), true) = (self.job.extra, self.job.uses_database()) {
                assert!(number < keys || arrivals[number - keys].is_some(), "{number} came early");
            }
        }
        arrivals.into_iter().map(Option::unwrap).collect()
    }

    /// Open before the clock starts, and with no ping on acquire, like the rivals' pools.
    pub async fn pool(&self, size: u32) -> Pool<DB> {
        if !DB::POSTGRES {
            return self.w.outbox.pool().clone();
        }
        let options = PoolOptions::new().min_connections(size).max_connections(size);
        options.test_before_acquire(false).connect(&self.database_url).await.unwrap()
    }

    pub async fn builder(&self, outbox: &Outbox<DB>) -> PublisherBuilder<DB> {
        let builder =
            ReliablePublisher::builder(outbox.clone(), Broker::url(&self.amqp_url).unwrap());
        let builder = builder.relay_pool(self.pool(4).await);
        if self.job.extra != Extra::ConfirmHook {
            return builder;
        }
        builder.on_confirmed(|tx, _| {
            Box::pin(async {
                DB::add_row(tx, "INSERT INTO orders (data) VALUES ($1)", b"1").await;
                Ok(())
            })
        })
    }

    pub async fn bare(&self, unconfirmed: usize) -> Figures {
        let connection = Connection::connect(&self.amqp_url, Default::default()).await.unwrap();
        let channel = &connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        // Built beforehand, as a backlog is.
        let messages: Vec<_> =
            (0..self.job.messages).map(|number| self.source.message(number)).collect();
        let stopwatch = Stopwatch::start();
        let sends = stream::iter(&messages).for_each_concurrent(unconfirmed, async |message| {
            let (exchange, key) = (message.exchange().into(), message.routing_key().into());
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            let properties = message.properties().clone().with_message_id(message.id().into());
            let sent =
                channel.basic_publish(exchange, key, options, message.body(), properties).await;
            assert!(matches!(sent.unwrap().await, Ok(Confirmation::Ack(None))));
        });
        sends.await;
        stopwatch.stop(self.job.messages)
    }

    async fn fill(&self, count: usize, message: impl Fn(usize) -> Message) {
        let batch = ((1 << 20) / self.job.body).clamp(1, 2000);
        for first in (0..count).step_by(batch) {
            self.w.enqueue((first..count.min(first + batch)).map(&message)).await;
        }
    }

    /// Returns the old snapshot, if that is the ballast.
    async fn add_ballast(&self) -> Option<sqlx::Transaction<'static, DB>> {
        let w = self.w;
        let to = |exchange: &str, key: &str| Message::new(exchange, key, self.source.body.clone());
        match self.job.ballast {
            Ballast::None => {}
            Ballast::Scheduled => {
                self.fill(1_000_000, |_| to("", "").with_delay(ms(7 * 86_400_000))).await
            }
            Ballast::MissingExchange => self.fill(100_000, |_| to(&w.named("missing"), "")).await,
            Ballast::FullQueue => {
                w.short_queue("full", 0).await;
                self.fill(100_000, |_| to(&w.name, "full")).await;
            }
            Ballast::Parked => {
                self.fill(1_000_001, |_| to(&w.name, "nowhere").with_ordering_key("parked")).await;
                let relay = connected(w.builder().retry_policy(quick_retries(1))).await;
                until("the key is parked", async || relay.health().dead_lettered == 1).await;
                relay.shutdown(PATIENCE).await.unwrap();
            }
            Ballast::OldSnapshot => {
                let snapshot = w.old_snapshot().await;
                self.fill(400_000, |_| to(&w.name, "nowhere").allow_unroutable()).await;
                let relay = w.start().await;
                until_settled(&relay, 400_000).await;
                relay.shutdown(PATIENCE).await.unwrap();
                return Some(snapshot);
            }
        }
        None
    }

    async fn drain(&self) -> Figures {
        let _snapshot = self.add_ballast().await;
        self.fill(self.job.messages, |number| self.source.message(number)).await;
        if DB::POSTGRES {
            self.w.sql("ANALYZE outbox_messages").await;
        }
        let keep_sent = (self.job.extra == Extra::KeepSent).then_some(ms(86_400_000));
        self.w.outbox.set(Setting::KeepSent(keep_sent)).await.unwrap();
        let builder = self.builder(&self.w.outbox).await;
        let stopwatch = Stopwatch::start();
        let figures = self.settle(builder.start().await.unwrap(), stopwatch).await;
        let kept = self.w.count("outbox_sent").await as usize;
        assert_eq!(kept, keep_sent.map_or(0, |_| self.job.messages));
        figures
    }

    async fn read_and_delete(&self) -> Figures {
        self.fill(self.job.messages, |number| self.source.message(number)).await;
        // As many bytes at a time as a claim takes.
        let batch = ((2 << 20) / self.job.body).max(1);
        let stopwatch = Stopwatch::start();
        for first in (0..self.job.messages).step_by(batch) {
            let rows =
                format!("FROM outbox_messages WHERE seq BETWEEN {first} + 1 AND {first} + {batch}");
            let mut conn = self.w.outbox.pool().acquire().await.unwrap();
            assert!(!DB::blobs(&mut conn, format!("SELECT body {rows}")).await.is_empty());
            DB::run(&mut conn, format!("DELETE {rows}")).await.unwrap();
        }
        stopwatch.stop(self.job.messages)
    }

    async fn settle(&self, publisher: ReliablePublisher<DB>, stopwatch: Stopwatch) -> Figures {
        until_settled(&publisher, self.job.messages).await;
        let figures = stopwatch.stop(self.job.messages);
        publisher.shutdown(ms(2000)).await.unwrap();
        figures
    }

    async fn publish(&self, tasks: usize, batch: usize) -> Figures {
        let publisher = connected(self.builder(&self.w.outbox).await).await;
        let (shared, stopwatch) =
            (Arc::new((publisher.clone(), self.source.clone())), Stopwatch::start());
        in_tasks(tasks, self.job.messages / batch, move |index| {
            let shared = shared.clone();
            async move {
                let messages =
                    (index * batch..(index + 1) * batch).map(|number| shared.1.message(number));
                shared.0.publish_all(messages).await.unwrap();
            }
        })
        .await;
        self.settle(publisher, stopwatch).await
    }

    async fn transactions(&self, writer: Writer) -> Figures {
        let (outbox, source) = (Outbox::new(self.pool(WRITERS as u32).await), self.source.clone());
        let publisher = if self.job.kind == Kind::Commits(writer) {
            None
        } else {
            Some(connected(self.builder(&outbox).await).await)
        };
        let stopwatch = Stopwatch::start();
        in_tasks(WRITERS, self.job.messages, move |n| {
            transact(outbox.clone(), source.message(n), writer)
        })
        .await;
        match publisher {
            Some(publisher) => self.settle(publisher, stopwatch).await,
            None => stopwatch.stop(self.job.messages),
        }
    }

    async fn insert_select(&self) -> Figures {
        let (count, body) = (self.job.messages, DB::blob(&self.source.body));
        let key = if self.job.extra == Extra::IdempotencyKey { "'key-' || n" } else { "NULL" };
        let sql = format!(
            "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
             INSERT INTO outbox_enqueue (routing_key, body, idempotency_key) SELECT 'q', {body}, {key} FROM numbers"
        );
        let stopwatch = Stopwatch::start();
        self.w.sql(sql).await;
        let figures = stopwatch.stop(count);
        assert_eq!(self.w.count("outbox_messages").await, count as i64);
        figures
    }

    async fn latency(&self, gap: Duration, other_process: bool) -> Figures {
        let outbox = Outbox::new(self.pool(WRITERS as u32).await);
        let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
        command.args(["relay", &self.database_url]).kill_on_drop(true);
        let _process = other_process.then(|| command.spawn().unwrap());
        let _relay =
            if other_process { None } else { Some(connected(self.builder(&outbox).await).await) };
        let warm_up = Message::new(&self.w.name, "nowhere", "").allow_unroutable();
        transact(outbox.clone(), warm_up, Writer::Library).await;
        self.w.drained().await;

        let commit_on_time = async {
            let (mut tick, mut commits) = (tokio::time::interval(gap), Vec::new());
            for number in 0..self.job.messages {
                tick.tick().await;
                let commit = transact(outbox.clone(), self.source.message(number), Writer::Library);
                commits
                    .push(tokio::spawn(futures_util::FutureExt::map(commit, |()| Instant::now())));
            }
            try_join_all(commits).await.unwrap()
        };
        let stopwatch = Stopwatch::start();
        let (arrivals, commits) = tokio::join!(self.arrivals(), commit_on_time);
        let delay = self.source.message(0).delay().unwrap_or_default();
        let mut waits: Vec<_> =
            arrivals.into_iter().zip(commits).map(|(came, went)| came - (went + delay)).collect();
        waits.sort();
        let percentile = |percent: usize| waits[waits.len() * percent / 100].as_secs_f64() * 1e3;
        Figures {
            per_s: 0.0,
            p50_ms: percentile(50),
            p99_ms: percentile(99),
            ..stopwatch.stop(waits.len())
        }
    }

    async fn idle(&self) -> Figures {
        let _relay = connected(self.builder(&self.w.outbox).await).await;
        let stopwatch = Stopwatch::start();
        sleep(Duration::from_secs(10)).await;
        stopwatch.stop(0)
    }
}
