//! Enqueues with sqlx 0.8. Order 1 is committed, and order 2 is rolled back.
//!
//!     DATABASE_URL=postgres://... cargo run --bin sqlx_0_8 QUEUE

use anyhow::{Context, Result};
use lapin_outbox::{Message, SqlOutbox};

#[tokio::main]
async fn main() -> Result<()> {
    let queue = std::env::args().nth(1).context("name a queue")?;
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL")?;
    let pool = sqlx::PgPool::connect(&url).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY)")
        .execute(&pool)
        .await?;
    let outbox = SqlOutbox::postgres();

    for order in [1, 2] {
        let mut tx = pool.begin().await?;
        sqlx::query("INSERT INTO orders (id) VALUES ($1)").bind(order).execute(&mut *tx).await?;

        let insert = outbox.statement(Message::json("", &queue, &order)?)?;
        let query = sqlx::query(&insert.sql).bind(insert.fields).bind(insert.properties);
        query.bind(insert.body).execute(&mut *tx).await?;

        if order == 1 { tx.commit().await? } else { tx.rollback().await? }
    }
    Ok(())
}
