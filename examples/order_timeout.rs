//! Order, payment and timeout, end to end. An unpaid order is cancelled after a while, unless its
//! payment withdraws the timeout first:
//!
//!     scripts/with-services cargo run --example order_timeout

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lapin_outbox::sqlx::{self, Sqlite, SqliteConnection};
use lapin_outbox::{
    Broker, Consumer, Delivery, Exchange, HandlerError, Message, Outbox, Queue, ReliablePublisher,
    Topology,
};

/// A shop would say 30 minutes.
const TIME_TO_PAY: Duration = Duration::from_secs(2);
const EXCHANGE: &str = "example.shop";
const QUEUE: &str = "example.shop.orders";

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("AMQP_URL").context("set AMQP_URL, or use scripts/with-services")?;
    let folder = tempfile::tempdir()?;
    let outbox = Outbox::open_sqlite(folder.path().join("shop.db")).await?;
    outbox.migrate().await?;
    let create = "CREATE TABLE orders (id INTEGER PRIMARY KEY, state TEXT DEFAULT 'placed')";
    sqlx::query(create).execute(outbox.pool()).await?;

    let topology = Topology::new()
        .exchange(Exchange::topic(EXCHANGE))
        .queue(Queue::new(QUEUE).bind(EXCHANGE, "#").with_dead_letter_queue());
    let publisher = ReliablePublisher::builder(outbox.clone(), Broker::url(&url)?)
        .topology(topology)
        .start()
        .await?;
    let for_handler = outbox.clone();
    let consumer = Consumer::builder(publisher.clone(), QUEUE)
        .start(move |tx, delivery| Box::pin(handle(for_handler.clone(), tx, delivery)))
        .await?;

    place(&outbox, 1).await?;
    place(&outbox, 2).await?;
    // The payment service reports order 1, and a fault makes it do so twice.
    let paid = Message::json(EXCHANGE, "payment.received", &1)?;
    publisher.publish_all([paid.clone(), paid]).await?;

    while consumer.health().handled < 2 {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    consumer.shutdown(Duration::from_secs(10)).await?;
    publisher.shutdown(Duration::from_secs(10)).await?;
    let states = sqlx::query_scalar("SELECT state FROM orders ORDER BY id");
    let states: Vec<String> = states.fetch_all(outbox.pool()).await?;
    println!("in the end: {states:?}; duplicates dropped: {}", consumer.health().duplicates);
    ensure!(states == ["paid", "cancelled"]);
    Ok(())
}

/// A reference that the payment can work out again. Each timeout keeps an id of its own, or the
/// inbox would take one that is set a second time for a duplicate.
fn timeout_reference(order: i64) -> String {
    format!("order-{order}-timeout")
}

async fn place(outbox: &Outbox<Sqlite>, order: i64) -> Result<()> {
    let mut tx = outbox.begin().await?;
    sqlx::query("INSERT INTO orders (id) VALUES ($1)").bind(order).execute(&mut *tx).await?;
    let timeout = Message::json(EXCHANGE, "order.timed_out", &order)?;
    outbox
        .enqueue(&mut tx, timeout.with_reference(timeout_reference(order)).with_delay(TIME_TO_PAY))
        .await?;
    tx.commit().await?;
    println!("order {order} is placed, and has {TIME_TO_PAY:?} to be paid");
    Ok(())
}

/// Whichever comes first decides: a timeout that was already on its way finds the order paid.
async fn handle(
    outbox: Outbox<Sqlite>,
    tx: &mut SqliteConnection,
    delivery: &Delivery,
) -> Result<(), HandlerError> {
    let order: i64 = delivery.json()?;
    let state = match delivery.routing_key() {
        "payment.received" => "paid",
        "order.timed_out" => "cancelled",
        other => return Err(HandlerError::permanent(format!("unknown event {other}"))),
    };
    let update = sqlx::query("UPDATE orders SET state = $1 WHERE id = $2 AND state = 'placed'");
    if update.bind(state).bind(order).execute(&mut *tx).await?.rows_affected() == 1 {
        outbox.cancel_by_reference(tx, &timeout_reference(order)).await?;
        println!("order {order} is {state}");
    }
    Ok(())
}
