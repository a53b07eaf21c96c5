//! One consumer process, which adds each message to a ledger, and the audit of that ledger.
//!
//! The ledger only grows, so handlers never wait for each other's rows. A row is numbered inside
//! its handler's transaction, which makes those numbers the order of the effects.

use std::fmt;
use std::time::Instant;

use lapin_outbox::{Broker, Consumer, Message, ReliablePublisher};

use super::producer::KEYS;
use crate::support::*;

on_both!(the_audit_notices_each_kind_of_wrong);

pub const QUEUE: &str = "ledger";
pub const CRASHING_ID: &str = "crashing";

pub async fn open<DB: TestDb>(w: &World<DB>) {
    w.quorum_queue(QUEUE).await;
    w.bind(QUEUE, &w.name, "q").await;
    let position = position_column::<DB>();
    w.sql(format!("CREATE TABLE ledger ({position}, lane BIGINT, number BIGINT)")).await;
}

/// It goes to the consumers' queue alone, and has no ordering key for its dead letter to park.
pub fn crashing_message<DB: TestDb>(w: &World<DB>) -> Message {
    w.message(QUEUE, CRASHING_ID)
}

/// Runs until it is killed, or meets the crashing message.
pub async fn run<DB: TestDb>(queue: &str) {
    let outbox = DB::open(&setting("DATABASE_URL")).await;
    let publisher = ReliablePublisher::builder(outbox, Broker::url(setting("AMQP_URL")).unwrap());
    let builder = Consumer::builder(publisher.start().await.unwrap(), queue);
    let started = builder.retry_policy(quick_retries(1000)).start(|tx, delivery| {
        Box::pin(async move {
            if delivery.id() == Some(CRASHING_ID) {
                std::process::abort();
            }
            let (lane, number) = delivery.id().and_then(|id| id.split_once(' ')).ok_or("no id")?;
            let entry = format!("({}, {})", lane.parse::<u32>()?, number.parse::<u32>()?);
            DB::run(tx, format!("INSERT INTO ledger (lane, number) VALUES {entry}")).await?;
            if fastrand::u8(..100) == 0 { Err("fails after its write".into()) } else { Ok(()) }
        })
    });
    let _consumer = started.await.unwrap();
    std::future::pending::<()>().await;
}

/// About how many effects there have been, at no cost.
pub async fn newest_position<DB: TestDb>(w: &World<DB>) -> usize {
    w.ints("SELECT coalesce(max(position), 0) FROM ledger").await[0] as usize
}

/// Waits until the consumers have finished, or have long been stuck; the audit tells which.
/// Meanwhile it calls `restart`, for those that have crashed.
pub async fn until_handled<DB: TestDb>(
    w: &World<DB>,
    messages: usize,
    mut restart: impl AsyncFnMut(),
) {
    let newest = async || newest_position(w).await;
    let (mut position, mut moved_at) = (0, Instant::now());
    within(super::LONGEST_RUN, "all is handled", async || {
        restart().await;
        let before = std::mem::replace(&mut position, newest().await);
        if position > before {
            moved_at = Instant::now();
            return false;
        }
        // The costly counts come last.
        moved_at.elapsed() > PATIENCE * 2
            || position >= messages
                && w.depth(QUEUE).await == 0
                && w.count("outbox_dead_letters").await > 0
                && w.count("outbox_messages").await == 0
                && w.count("ledger").await as usize >= messages
    })
    .await;
    throughout(ms(2000), "the last duplicates change nothing", async || newest().await == position)
        .await;
}

#[derive(Debug, PartialEq)]
pub struct Audit {
    pub lost: i64,
    pub repeated: i64,
    /// Effects that directly follow a later one of their ordering key.
    pub out_of_order: i64,
    /// A message's amount is its number in its lane, plus one.
    pub total: i64,
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lost, repeated, out_of_order, total } = self;
        write!(f, "effects lost {lost}, repeated {repeated}, out of order {out_of_order}; ")?;
        write!(f, "the ledger holds {total}")
    }
}

pub async fn audit<DB: TestDb>(w: &World<DB>, messages: usize) -> Audit {
    let distinct = w.count("(SELECT DISTINCT lane, number FROM ledger) AS messages").await;
    // As in `producer::key_of`.
    let key = format!("number % {}", 2 * KEYS);
    let out_of_order = format!(
        "(SELECT number, lag(number) OVER (PARTITION BY lane, {key} ORDER BY position) AS previous
          FROM ledger WHERE {key} < {KEYS}) AS keyed
         WHERE previous > number"
    );
    Audit {
        lost: messages as i64 - distinct,
        repeated: w.count("ledger").await - distinct,
        out_of_order: w.count(&out_of_order).await,
        total: w.ints("SELECT CAST(coalesce(sum(number + 1), 0) AS BIGINT) FROM ledger").await[0],
    }
}

async fn the_audit_notices_each_kind_of_wrong<DB: TestDb>(w: &World<DB>) {
    open(w).await;
    // 100 and 0 share a key, but only within a lane. 151 and 51 have none.
    let entries = "(0, 100), (1, 0), (0, 0), (0, 0), (0, 151), (0, 51)";
    w.sql(format!("INSERT INTO ledger (lane, number) VALUES {entries}")).await;
    assert_eq!(audit(w, 400).await, Audit { lost: 395, repeated: 1, out_of_order: 1, total: 308 });
}
