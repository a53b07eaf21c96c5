//! Enqueues with SeaORM. Order 1 is committed, and order 2 is rolled back.
//!
//!     DATABASE_URL=postgres://... cargo run --bin sea_orm QUEUE

use anyhow::{Context, Result};
use lapin_outbox::{Message, SqlOutbox};
use sea_orm::{ConnectionTrait, Database, DatabaseBackend::Postgres, Statement, TransactionTrait};

#[tokio::main]
async fn main() -> Result<()> {
    let queue = std::env::args().nth(1).context("name a queue")?;
    let db = Database::connect(std::env::var("DATABASE_URL").context("set DATABASE_URL")?).await?;
    db.execute_unprepared("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY)").await?;
    let outbox = SqlOutbox::postgres();

    for order in [1, 2] {
        let tx = db.begin().await?;
        let sql = "INSERT INTO orders (id) VALUES ($1)";
        tx.execute_raw(Statement::from_sql_and_values(Postgres, sql, [order.into()])).await?;

        let insert = outbox.statement(Message::json("", &queue, &order)?)?;
        let values = [insert.fields.into(), insert.properties.into(), insert.body.into()];
        tx.execute_raw(Statement::from_sql_and_values(Postgres, &*insert.sql, values)).await?;

        if order == 1 { tx.commit().await? } else { tx.rollback().await? }
    }
    Ok(())
}
