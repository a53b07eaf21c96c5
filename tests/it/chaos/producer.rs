//! One producer process. Its lanes each store a numbered series, through `enqueue` and `publish`.

use futures_util::future::join_all;
use lapin_outbox::{BoxError, Broker, Message, ReliablePublisher};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

pub const LANES: usize = 4;

/// The ordering keys of each lane.
pub const KEYS: usize = 50;

/// Half of a lane's messages have one of its keys.
pub fn key_of(number: usize) -> Option<usize> {
    Some(number % (2 * KEYS)).filter(|key| *key < KEYS)
}

struct Lane<'a, DB: TestDb> {
    publisher: &'a ReliablePublisher<DB>,
    exchange: &'a str,
    index: usize,
    next: usize,
    random: fastrand::Rng,
}

/// Stores as many more in each lane as each line of its input says.
pub async fn run<DB: TestDb>(role: &str) {
    let [seed, index, exchange] = role.split(' ').collect::<Vec<_>>()[..] else { panic!("{role}") };
    let (seed, index): (u64, usize) = (seed.parse().unwrap(), index.parse().unwrap());
    let (outbox, broker) =
        (DB::open(&setting("DATABASE_URL")).await, Broker::url(setting("AMQP_URL")).unwrap());
    let publisher = &ReliablePublisher::builder(outbox, broker).start().await.unwrap();
    let lane = |index| Lane {
        publisher,
        exchange,
        index,
        next: 0,
        random: fastrand::Rng::with_seed(seed << 8 | index as u64),
    };
    let mut lanes: Vec<_> = (index * LANES..(index + 1) * LANES).map(lane).collect();
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(share) = orders.next_line().await.unwrap() {
        join_all(lanes.iter_mut().map(|lane| lane.store(share.parse().unwrap()))).await;
        println!("stored");
    }
}

impl<DB: TestDb> Lane<'_, DB> {
    async fn store(&mut self, count: usize) {
        let end = self.next + count;
        while self.next < end {
            let size = if self.random.bool() { 1 } else { self.random.usize(1..80) };
            let numbers = self.next..end.min(self.next + size);
            // After an error it stores them again under the same ids, as the docs advise.
            match self.try_store(numbers.clone()).await {
                Ok(()) => self.next = numbers.end,
                Err(_) => tokio::time::sleep(ms(50)).await,
            }
        }
    }

    async fn try_store(&mut self, numbers: std::ops::Range<usize>) -> Result<(), BoxError> {
        let (lane, exchange, outbox) = (self.index, self.exchange, self.publisher.outbox());
        let messages = numbers.map(|number| {
            let message =
                Message::new(exchange, "q", vec![0; 64]).with_id(format!("{lane} {number}"));
            key_of(number)
                .into_iter()
                .fold(message, |m, key| m.with_ordering_key(format!("{lane} {key}")))
        });
        if self.random.bool() {
            self.publisher.publish_all(messages).await?;
            return Ok(());
        }
        if self.random.u8(..20) == 0 {
            let mut tx = outbox.begin().await?;
            outbox.enqueue(&mut tx, Message::new(exchange, "q", "").with_id("rolled back")).await?;
            tx.rollback().await?;
        }
        let mut tx = outbox.begin().await?;
        outbox.enqueue_all(&mut tx, messages).await?;
        if self.random.u8(..) == 0 {
            tokio::time::sleep(ms(300)).await; // the late commit
        }
        Ok(tx.commit().await?)
    }
}
