//! What is timed, and against what.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// Bare lapin, with this many messages unconfirmed at once.
    Bare(usize),
    /// From starting a relay until a backlog is confirmed and deleted.
    Drain,
    /// Tasks call `publish_all` with batches of a size, until all is confirmed and deleted.
    Publish {
        tasks: usize,
        batch: usize,
    },
    /// 16 writers commit a business row and a message, until all is confirmed and deleted.
    Transactions(Writer),
    /// The same writers, with no relay.
    Commits(Writer),
    /// One `INSERT … SELECT` into `outbox_enqueue`, with no relay.
    InsertSelect,
    /// From commit to consumer, with this many milliseconds between commits.
    Latency {
        gap: u64,
        other_process: bool,
    },
    /// Empties a queue that is full beforehand.
    Consume(Reader),
    /// Only the database's share of a drain: reads the bodies and deletes the rows.
    ReadAndDelete,
    Idle,
}

/// How a transaction stores its message.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Writer {
    Library,
    /// An `INSERT` into `outbox_enqueue`.
    Sql,
    /// A statement from `SqlOutbox`.
    AnyDriver,
    /// A plain row in place of the message.
    PlainRows,
}

/// With the inbox, each message is recorded and adds a business row. Without, it is only acked.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Reader {
    ByHand {
        inbox: bool,
    },
    Consumer {
        inbox: bool,
    },
    /// `start_batch`, whose handler adds all of its business rows with one statement.
    Batches,
    Archiver,
}

/// What else is in the outbox, or has passed through it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Ballast {
    None,
    OldSnapshot,
    Scheduled,
    Parked,
    MissingExchange,
    FullQueue,
}

/// What each message has besides its body.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Extra {
    None,
    OrderingKeys(usize),
    IdempotencyKey,
    Headers(usize),
    UniqueRoutingKey,
    ConfirmHook,
    /// The setting `keep-sent` is on, and keeps all that is timed.
    KeepSent,
    /// In milliseconds. Latency then counts from when the message is due.
    Delay(u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    pub kind: Kind,
    pub messages: usize,
    pub body: usize,
    pub quorum: bool,
    /// Whether the links to the broker and to Postgres take 2 ms each way.
    pub distant: bool,
    pub extra: Extra,
    pub ballast: Ballast,
}

impl Job {
    pub fn uses_database(&self) -> bool {
        !matches!(self.kind, Kind::Bare(_))
    }
}

#[derive(Clone)]
pub struct Workload {
    pub name: &'static str,
    pub job: Job,
    pub baseline: Option<Job>,
    /// Arguments for `benches/rivals/run`: each rival at its best settings for this workload.
    pub rivals: &'static [&'static str],
}

const DRAIN_RIVALS: &[&str] = &[
    "modkit drain profile=high_throughput batch=5000 partitions=1 pace_ms=0",
    "txoutbox drain n=20000 lean=1 batch=500 processes=2",
    "hexeract drain n=8000 workers=16 batch=100 cycle_ms=0",
    "outbox-core drain n=30000 managers=32",
];
const PUBLISH_RIVALS: &[&str] = &[
    "modkit publish secs=2 profile=high_throughput batch=1000 pace_ms=50",
    "txoutbox publish secs=2 lean=1 batch=500 processes=2 poll_ms=50",
    "hexeract publish secs=2 workers=16 batch=100",
    "outbox-core publish secs=2 managers=4",
];
const TRANSACTION_RIVALS: &[&str] = &[
    "modkit transactions secs=2 profile=high_throughput batch=1000 pace_ms=50",
    "txoutbox transactions secs=2 lean=1 batch=500 processes=2 poll_ms=50",
    "hexeract transactions secs=2 workers=16 batch=100",
    "outbox-core transactions secs=2 managers=4",
];
const LATENCY_RIVALS: &[&str] = &[
    "modkit latency profile=low_latency",
    "txoutbox latency lean=1 wake=1",
    "hexeract latency workers=2 poll_ms=1 cycle_ms=0",
    "outbox-core latency",
];

pub fn all() -> Vec<Workload> {
    let drain = Job {
        kind: Kind::Drain,
        messages: 100_000,
        body: 256,
        quorum: false,
        distant: false,
        extra: Extra::None,
        ballast: Ballast::None,
    };
    let beside =
        |name, job, baseline| Workload { name, job, baseline: Some(baseline), rivals: &[] };
    let beside_bare = |name, job| beside(name, job, Job { kind: Kind::Bare(1000), ..job });
    let beside_drain = |name, job| beside(name, job, drain);
    let alone = |name, job| Workload { name, job, baseline: None, rivals: &[] };
    let publish = |tasks, batch| Job { kind: Kind::Publish { tasks, batch }, ..drain };
    let transactions = |writer| Job { kind: Kind::Transactions(writer), messages: 12_000, ..drain };
    let commits = |writer| Job { kind: Kind::Commits(writer), ..transactions(writer) };
    let insert_select = |name, extra| {
        let job = |messages| Job { kind: Kind::InsertSelect, messages, extra, ..drain };
        beside(name, job(1_000_000), job(100_000))
    };
    let latency = |gap, messages, other_process| Job {
        kind: Kind::Latency { gap, other_process },
        messages,
        ..drain
    };
    let keyed = Job { extra: Extra::OrderingKeys(1000), ..drain };
    let one_key = Job { messages: 3000, extra: Extra::OrderingKeys(1), ..drain };
    let [body_16k, body_1m] = [(15_000, 16 << 10), (300, 1 << 20)].map(|(messages, body)| Job {
        messages,
        body,
        ..drain
    });
    let beside_database = |name, job| beside(name, job, Job { kind: Kind::ReadAndDelete, ..job });
    let consume = |name, job: Job, messages, reader, inbox| {
        let by = |reader, messages| Job { kind: Kind::Consume(reader), messages, ..job };
        // Batches need more messages to be timed well than the loop has time for.
        let by_hand = if inbox { 10_000 } else { messages };
        beside(name, by(reader, messages), by(Reader::ByHand { inbox }, by_hand))
    };
    vec![
        Workload { rivals: DRAIN_RIVALS, ..beside_bare("drain", drain) },
        beside_bare("drain-quorum", Job { quorum: true, ..drain }),
        beside_drain("drain-million", Job { messages: 1_000_000, ..drain }),
        Workload { rivals: PUBLISH_RIVALS, ..beside_bare("publish-64", publish(64, 1)) },
        beside_bare("publish-1000", publish(1000, 1)),
        beside_bare("publish-all", publish(1, 1000)),
        Workload {
            rivals: TRANSACTION_RIVALS,
            ..beside("transactions", transactions(Writer::Library), commits(Writer::PlainRows))
        },
        beside("transactions-sql", transactions(Writer::Sql), transactions(Writer::Library)),
        beside(
            "transactions-driver",
            transactions(Writer::AnyDriver),
            transactions(Writer::Library),
        ),
        beside("commits-sql", commits(Writer::Sql), commits(Writer::Library)),
        insert_select("insert-select", Extra::None),
        insert_select("insert-select-idempotent", Extra::IdempotencyKey),
        Workload { rivals: LATENCY_RIVALS, ..alone("latency", latency(5, 1000, false)) },
        alone("latency-remote", latency(5, 1000, true)),
        alone("latency-remote-idle", latency(1037, 8, true)),
        alone("latency-delayed", Job { extra: Extra::Delay(500), ..latency(437, 20, false) }),
        beside_drain("keys-1000", keyed),
        beside("keys-1", one_key, Job { kind: Kind::Bare(1), ..one_key }),
        beside_bare("body-16k", body_16k),
        beside_bare("body-1m", body_1m),
        beside_database("body-16k-database", body_16k),
        beside_database("body-1m-database", body_1m),
        beside_drain("old-snapshot", Job { ballast: Ballast::OldSnapshot, ..drain }),
        beside_drain("scheduled", Job { ballast: Ballast::Scheduled, ..drain }),
        beside_drain("parked", Job { ballast: Ballast::Parked, ..drain }),
        beside("parked-keys", Job { ballast: Ballast::Parked, ..keyed }, keyed),
        beside_drain("missing-exchange", Job { ballast: Ballast::MissingExchange, ..drain }),
        beside_drain("full-queue", Job { ballast: Ballast::FullQueue, ..drain }),
        beside_bare("distant", Job { distant: true, ..drain }),
        alone("idle", Job { kind: Kind::Idle, messages: 0, ..drain }),
        beside(
            "idempotency",
            Job { extra: Extra::IdempotencyKey, ..publish(64, 1) },
            publish(64, 1),
        ),
        beside_drain("hook", Job { extra: Extra::ConfirmHook, ..drain }),
        beside_drain("keep-sent", Job { extra: Extra::KeepSent, ..drain }),
        beside_bare("headers", Job { messages: 30_000, extra: Extra::Headers(30), ..drain }),
        beside_bare("unique-routes", Job { extra: Extra::UniqueRoutingKey, ..drain }),
        consume("consume-inbox", drain, 10_000, Reader::Consumer { inbox: true }, true),
        consume("consume-keys", keyed, 10_000, Reader::Consumer { inbox: true }, true),
        consume("consume-batch", drain, 50_000, Reader::Batches, true),
        consume("consume-batch-keys", keyed, 50_000, Reader::Batches, true),
        consume("consume", drain, 50_000, Reader::Consumer { inbox: false }, false),
        consume("archive", drain, 50_000, Reader::Archiver, false),
    ]
}
