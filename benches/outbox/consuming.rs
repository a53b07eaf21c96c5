//! Times the emptying of a queue: by a consumer, by an archiver, and by hand.

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use lapin::Connection;
use lapin_outbox::{Archiver, Broker, Consumer, Outbox};
use tokio::time::sleep;

use crate::measure::{Figures, Stopwatch};
use crate::support::*;
use crate::trial::Trial;
use crate::workloads::Reader;

/// The hand-written loop's prefetch and handlers.
const PREFETCH: u16 = 64;
const HANDLERS: usize = 8;
const EFFECT: &str = "INSERT INTO orders (data) VALUES ($1)";

/// How the hand-written loop records an id.
fn record<DB: TestDb>() -> &'static str {
    if DB::POSTGRES {
        "INSERT INTO outbox_inbox (consumer, id, expires_at)
         VALUES ('q', encode($1, 'escape'), CAST(date_part('epoch', statement_timestamp()) * 1000 AS BIGINT) + 604800000)
         ON CONFLICT (consumer, id) DO NOTHING"
    } else {
        "INSERT INTO outbox_inbox (consumer, id, expires_at)
         VALUES ('q', CAST($1 AS TEXT), CAST(unixepoch('subsec') * 1000 AS INTEGER) + 604800000)
         ON CONFLICT (consumer, id) DO NOTHING"
    }
}

impl<DB: TestDb> Trial<'_, DB> {
    pub async fn consume(&self, reader: Reader) -> Figures {
        self.bare(1000).await;
        let (w, messages) = (self.w, self.job.messages);
        let outbox = Outbox::new(self.pool(10).await);
        let builder = Consumer::builder(connected(self.builder(&outbox).await).await, w.named("q"));
        let stopwatch = Stopwatch::start();
        let (figures, table) = match reader {
            Reader::ByHand { inbox } => {
                self.by_hand(inbox.then_some(&outbox)).await;
                (stopwatch.stop(messages), inbox.then_some("orders"))
            }
            Reader::Consumer { .. } | Reader::Batches => {
                let inbox = reader != Reader::Consumer { inbox: false };
                let consumer = if reader == Reader::Batches {
                    let started = builder.start_batch(|tx, deliveries| {
                        let rows = vec![format!("({})", DB::blob(b"1")); deliveries.len()];
                        let sql = format!("INSERT INTO orders (data) VALUES {}", rows.join(","));
                        Box::pin(async { Ok(DB::run(tx, sql).await?) })
                    });
                    started.await.unwrap()
                } else if inbox {
                    let started =
                        builder.start(|tx, _| Box::pin(DB::add_row(tx, EFFECT, b"1").map(Ok)));
                    started.await.unwrap()
                } else {
                    builder.start_without_inbox(async |_| Ok(())).await.unwrap()
                };
                while consumer.health().handled < messages as u64 {
                    sleep(ms(2)).await;
                }
                let figures = stopwatch.stop(messages);
                consumer.shutdown(PATIENCE).await.unwrap();
                (figures, inbox.then_some("orders"))
            }
            Reader::Archiver => {
                let archiver = Archiver::new(outbox, Broker::url(&w.url).unwrap(), w.named("q"));
                let all = until("all is archived", async || archiver.archived() == messages as u64);
                archiver.run_until(all).await.unwrap();
                (stopwatch.stop(messages), Some("outbox_dead_letters"))
            }
        };
        assert_eq!(w.depth("q").await, 0, "some were not acked");
        if let Some(table) = table {
            assert_eq!(w.count(table).await as usize, messages);
        }
        figures
    }

    /// Plain lapin, and with an outbox the same SQL in plain transactions.
    async fn by_hand(&self, outbox: Option<&Outbox<DB>>) {
        let connection = Connection::connect(&self.w.url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.basic_qos(PREFETCH, Default::default()).await.unwrap();
        let (queue, (options, arguments)) = (self.w.named("q").into(), Default::default());
        let deliveries = channel.basic_consume(queue, "".into(), options, arguments).await.unwrap();
        let handled = deliveries.take(self.job.messages).try_for_each_concurrent(
            HANDLERS,
            async |delivery| {
                if let Some(outbox) = outbox {
                    let mut tx = outbox.begin().await.unwrap();
                    DB::add_row(&mut tx, record::<DB>(), id_of(&delivery).as_bytes()).await;
                    DB::add_row(&mut tx, EFFECT, b"1").await;
                    tx.commit().await.unwrap();
                }
                delivery.ack(Default::default()).await.map(drop)
            },
        );
        handled.await.unwrap();
        connection.close(200, "done".into()).await.unwrap();
    }
}
