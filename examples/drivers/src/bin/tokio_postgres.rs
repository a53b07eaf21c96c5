//! Enqueues with tokio-postgres. Order 1 is committed, and order 2 is rolled back.
//!
//!     DATABASE_URL=postgres://... cargo run --bin tokio_postgres QUEUE

use anyhow::{Context, Result};
use lapin_outbox::{Message, SqlOutbox};

#[tokio::main]
async fn main() -> Result<()> {
    let queue = std::env::args().nth(1).context("name a queue")?;
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL")?;
    let (mut client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    client.execute("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY)", &[]).await?;
    let outbox = SqlOutbox::postgres();

    for order in [1, 2] {
        let tx = client.transaction().await?;
        tx.execute("INSERT INTO orders (id) VALUES ($1)", &[&order]).await?;

        let insert = outbox.statement(Message::json("", &queue, &order)?)?;
        tx.execute(&*insert.sql, &[&insert.fields, &insert.properties, &insert.body]).await?;

        if order == 1 { tx.commit().await? } else { tx.rollback().await? }
    }
    Ok(())
}
